"""Sends a request of the SDK within the run's budgets and rate, streams its text and retries transient errors."""

from contextlib import aclosing
from dataclasses import replace
from typing import Any, cast

from agents import Model, ModelBehaviorError, ModelResponse, ModelRetryAdviceRequest, Usage
from agents.items import TResponseOutputItem
from agents.models._response_terminal import response_error_event_failure_error, response_terminal_failure_error
from agents.models._retry_runtime import provider_managed_retries_disabled
from agents.models.fake_id import normalize_response_id
from agents.usage import _extract_raw_usage_snapshot, _response_usage_to_usage

from raybus.integrations.openai_agents.requests import ModelRequest, encode_response
from raybus.model_calls.metering import BYTES_PER_TOKEN, RequestMeter, compute_retry_delay

_TRUNCATED_STREAM_MESSAGE = "stream ended before"
"""A part of the message of a `ModelBehaviorError` for a stream without an end, which has no class of its own."""
_POSITIONAL_STREAM_ARGUMENT_COUNT = 7
"""The SDK passes these to `Model.stream_response` by position, so a custom model may have renamed them."""


def get_model_name(model: Model) -> str:
    """Return the name under which the usage of `model` is counted and priced."""
    name = getattr(model, "model", None)
    return name if isinstance(name, str) else type(model).__name__


class MeteredSender:
    """Sends one `request` to `model`."""

    def __init__(self, model: Model, request: ModelRequest, meter: RequestMeter, *, is_streaming: bool) -> None:
        self._model = model
        self._name = get_model_name(model)
        self._request = request
        self._meter = meter
        self._is_streaming = is_streaming
        self._output_length = 0

    async def send_request(self) -> str:
        """Return the record of the response."""
        # No rate or budget would see the retries inside the provider's client.
        with provider_managed_retries_disabled(True):
            record = await self._meter.send_with_retries(self._name, lambda _: self._send_once(), self._get_retry_delay)
        self._meter.accept_text()
        return record

    async def _send_once(self) -> str:
        request, self._output_length = self._request, 0
        input_tokens = request.estimate_tokens()
        async with self._meter.admit_request(self._name, "", input_tokens, request.model_settings.max_tokens) as usage:
            reported_usage: Usage | None = None
            try:
                response = await (self._read_stream() if self._is_streaming else self._get_response())
                reported_usage = response.usage
                record = encode_response(response, self._name)
                self._output_length = self._output_length or len(record)
                return record
            except ModelBehaviorError as error:
                reported_usage = error._terminal_usage
                raise
            finally:
                if reported_usage is not None and reported_usage.total_tokens:
                    details = reported_usage.input_tokens_details
                    write_tokens = getattr(details, "cache_write_tokens", 0)
                    usage.set_tokens(
                        reported_usage.input_tokens,
                        reported_usage.output_tokens,
                        details.cached_tokens,
                        {"cache_write_tokens": write_tokens} if write_tokens else None,
                    )
                elif self._output_length:  # Without the provider's figures, an estimate keeps the budget binding.
                    usage.set_tokens(input_tokens, -(-self._output_length // BYTES_PER_TOKEN))

    async def _get_response(self) -> ModelResponse:
        return await self._model.get_response(**self._request.get_arguments())

    async def _read_stream(self) -> ModelResponse:
        settings = self._request.model_settings
        if settings.include_usage is None:  # The SDK asks only OpenAI's own endpoint for the usage of a stream.
            settings = replace(settings, include_usage=True)
        kwargs: dict[str, Any] = self._request.get_arguments() | {"model_settings": settings}
        args = [kwargs.pop(name) for name in list(kwargs)[:_POSITIONAL_STREAM_ARGUMENT_COUNT]]
        finished_items: list[TResponseOutputItem] = []
        last_event: Any = None
        async with aclosing(cast(Any, self._model.stream_response(*args, **kwargs))) as events:
            async for event in events:
                if isinstance(delta := getattr(event, "delta", None), str):
                    self._output_length += len(delta)
                    self._meter.count_output(delta)
                if event.type == "response.output_text.delta":
                    self._meter.stream_text(event.delta)
                elif event.type == "response.output_item.done":
                    finished_items.append(event.item)
                elif event.type in ("error", "response.error"):
                    raise response_error_event_failure_error(event.type, event)
                elif event.type in ("response.completed", "response.incomplete", "response.failed"):
                    last_event = event
        if last_event is None:
            raise ModelBehaviorError(
                f"The {_TRUNCATED_STREAM_MESSAGE} the model {self._name!r} completed its response."
            )
        response, control = last_event.response, getattr(last_event, "_agents_control", None)
        checkpoint_reason = control.checkpoint_reason if control else None
        if last_event.type != "response.completed" and not checkpoint_reason:
            raise response_terminal_failure_error(last_event.type, response)
        return ModelResponse._from_provider_output(
            output=response.output or finished_items,
            usage=_response_usage_to_usage(response.usage) if response.usage else Usage(requests=1),
            response_id=normalize_response_id(response.id),
            request_id=getattr(response, "_request_id", None),
            raw_usage=_extract_raw_usage_snapshot(response) if settings.preserve_raw_usage else None,
            checkpoint_reason=checkpoint_reason,
            end_turn=control.end_turn if control else None,
        )

    def _get_retry_delay(self, error: Exception, attempt: int) -> float | None:
        request = self._request
        # The provider may have run a hosted MCP tool before the failure, so only a rejected request is sent again.
        if request.has_hosted_mcp() and getattr(error, "status_code", None) != 429:
            return None
        if isinstance(error, ModelBehaviorError) and _TRUNCATED_STREAM_MESSAGE in str(error):
            error.add_note("If this server never sends the end of a stream, pass stream=False to run_agent.")
            return compute_retry_delay(attempt, None)
        advice = self._model.get_retry_advice(
            ModelRetryAdviceRequest(
                error, attempt, self._is_streaming, request.previous_response_id, request.conversation_id
            )
        )
        return compute_retry_delay(attempt, advice.retry_after) if advice and advice.suggested else None
