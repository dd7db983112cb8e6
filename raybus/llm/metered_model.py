"""Pydantic AI models that send their requests through a `RequestMeter`."""

import copy
from collections.abc import AsyncGenerator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import replace
from typing import Any

from pydantic_ai import RunContext
from pydantic_ai.capabilities.retry_on_model_errors import TRANSIENT_MODEL_ERRORS
from pydantic_ai.exceptions import ModelConnectionError, ModelHTTPError
from pydantic_ai.messages import (
    ModelMessage,
    ModelResponse,
    PartDeltaEvent,
    PartStartEvent,
    TextPart,
    TextPartDelta,
    ThinkingPart,
)
from pydantic_ai.models import CompletedStreamedResponse, Model, ModelRequestParameters, StreamedResponse
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.openai import OpenAIStreamedResponse
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.settings import ModelSettings

from raybus.llm import request_content
from raybus.llm.pydantic_ai_internals import (
    SelfTimedModel,
    enforce_request_deadline,
    start_request_deadline,
    stream_under_deadline,
)
from raybus.model_calls.metering import RequestMeter, RequestPolicy, RequestUsage, compute_retry_delay
from raybus.model_calls.records import join_surrogate_pairs

_TEXT_FIELDS = ("content", "content_delta", "args", "args_delta")
"""The fields in which a part or a delta holds text, thinking or a tool's arguments."""
_PRICED_DETAILS = ("cache_write_tokens", "input_audio_tokens", "cache_audio_read_tokens", "output_audio_tokens")


class MeteredModel(SelfTimedModel):
    """Sends each request once, within the run's token budget and rate, and counts its tokens."""

    def __init__(self, wrapped: Model, meter: RequestMeter) -> None:
        super().__init__(wrapped)
        self._meter = meter

    async def request(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
    ) -> ModelResponse:
        input_tokens = request_content.estimate_request_tokens(messages, model_request_parameters)
        async with self._admit_request(input_tokens, model_settings) as usage:
            with enforce_request_deadline(start_request_deadline(self.wrapped, model_settings, stream=False)):
                response = await self.wrapped.request(messages, model_settings, model_request_parameters)
            _count_tokens(usage, response, input_tokens, is_complete=True)
            return response

    @asynccontextmanager
    async def request_stream(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
        run_context: RunContext[Any] | None = None,
    ) -> AsyncGenerator[StreamedResponse]:
        input_tokens = request_content.estimate_request_tokens(messages, model_request_parameters)
        async with (
            self._admit_request(input_tokens, model_settings) as usage,
            stream_under_deadline(
                start_request_deadline(self.wrapped, model_settings, stream=True),
                self.wrapped.request_stream(messages, model_settings, model_request_parameters, run_context),
            ) as stream,
        ):
            is_complete = False
            try:
                yield stream
                is_complete = True
            finally:
                _count_tokens(usage, stream.get(), input_tokens, is_complete=is_complete)

    def _admit_request(
        self, input_tokens: int, settings: ModelSettings | None
    ) -> AbstractAsyncContextManager[RequestUsage]:
        max_tokens = request_content.describe_settings(self.wrapped, settings).get("max_tokens")
        return self._meter.admit_request(self.model_name, self.system, input_tokens, max_tokens)


class StreamingModel(MeteredModel):
    """Serves `request` from a stream, whose text goes to the run's readers."""

    async def request(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
    ) -> ModelResponse:
        async with self.request_stream(messages, model_settings, model_request_parameters) as stream:
            async for event in stream:
                if type(event) is PartDeltaEvent and type(event.delta) is TextPartDelta:  # Nearly every event.
                    self._meter.count_output(event.delta.content_delta)
                    self._meter.stream_text(event.delta.content_delta)
                elif isinstance(event, PartStartEvent | PartDeltaEvent):
                    fragment = event.part if isinstance(event, PartStartEvent) else event.delta
                    text = "".join(
                        value for name in _TEXT_FIELDS if isinstance(value := getattr(fragment, name, 0), str)
                    )
                    self._meter.count_output(text)
                    if isinstance(fragment, TextPart | TextPartDelta):
                        self._meter.stream_text(text)
        response = stream.get()
        # A proxy can end a broken stream cleanly, and Pydantic AI takes that for a complete response.
        has_ended = "finish_reason" in (response.provider_details or {}) or response.usage.total_tokens
        if isinstance(stream, OpenAIStreamedResponse) and not has_ended:
            raise ModelConnectionError(
                self.model_name,
                "The stream ended with no finish reason or usage. If this server never sends them, pass stream=False.",
                phase="read",
            )
        return response


class RetryingModel(SelfTimedModel):
    """The model of an `llm.run`: meters each request, retries transient errors and returns complete responses."""

    def __init__(self, wrapped: Model, policy: RequestPolicy, *, is_streaming: bool) -> None:
        super().__init__(wrapped)
        self._policy = policy
        self._is_streaming = is_streaming

    async def request(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
    ) -> ModelResponse:
        meter = create_meter(self._policy, model_request_parameters, is_streaming=self._is_streaming)
        model_class = StreamingModel if self._is_streaming else MeteredModel
        model = wrap_provider_models(self.wrapped, lambda provider_model: model_class(provider_model, meter))

        async def send_request(timeout: float | None) -> ModelResponse:
            settings = model_settings
            if timeout is not None:
                settings = {**(model_settings or ModelSettings()), "request_timeout": timeout}
            return _join_surrogate_pairs(await model.request(messages, settings, model_request_parameters))

        # A FallbackModel has no deadline here: each of its models gets the full `request_timeout`.
        deadline = start_request_deadline(self.wrapped, model_settings, stream=False)
        timeout = None if deadline is None else deadline.timeout
        response = await meter.send_with_retries(self.model_name, send_request, _get_retry_delay, timeout)
        meter.accept_text()
        return response

    @asynccontextmanager
    async def request_stream(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
        run_context: RunContext[Any] | None = None,
    ) -> AsyncGenerator[StreamedResponse]:
        response = await self.request(messages, model_settings, model_request_parameters)
        yield CompletedStreamedResponse(response, model_request_parameters=model_request_parameters, replay_events=True)


def create_meter(policy: RequestPolicy, parameters: ModelRequestParameters, *, is_streaming: bool) -> RequestMeter:
    """Return the meter for one request. Structured output is not streamed."""
    return RequestMeter(policy, streams_text=is_streaming and parameters.output_object is None)


def wrap_provider_models(model: Model, wrap_model: Callable[[Model], Model]) -> Model:
    """Apply `wrap_model` to `model`, or to each model of the `FallbackModel` that it is or wraps.

    Each request of a `FallbackModel` is then metered and streamed separately, and its response handlers still apply.
    """
    innermost = model
    while isinstance(innermost, WrapperModel):
        innermost = innermost.wrapped
    if not isinstance(innermost, FallbackModel):
        return wrap_model(model)
    model = copy.copy(model)
    if isinstance(model, FallbackModel):
        model.models = [wrap_provider_models(candidate, wrap_model) for candidate in model.models]
    elif isinstance(model, WrapperModel):
        model.wrapped = wrap_provider_models(model.wrapped, wrap_model)
    return model


def _count_tokens(
    request_usage: RequestUsage, response: ModelResponse, estimated_input_tokens: int, *, is_complete: bool
) -> None:
    """Set the provider's figures. Where it gave no final ones, an estimate keeps the budget binding."""
    usage = response.usage
    input_tokens, output_tokens = usage.input_tokens, usage.output_tokens
    if not (is_complete and usage.total_tokens):
        input_tokens = input_tokens or estimated_input_tokens
        output_tokens = max(output_tokens, request_content.estimate_tokens(request_content.describe_parts([response])))
    details = {name: count for name in _PRICED_DETAILS if (count := getattr(usage, name, 0))}
    request_usage.set_tokens(input_tokens, output_tokens, usage.cache_read_tokens, details)


def _get_retry_delay(error: Exception, attempt: int) -> float | None:
    if isinstance(error, ExceptionGroup):  # Every model of a FallbackModel failed.
        delays = (_get_retry_delay(member, attempt) for member in error.exceptions)
        return min((delay for delay in delays if delay is not None), default=None)
    if not isinstance(error, TRANSIENT_MODEL_ERRORS):
        return None
    if isinstance(error, ModelHTTPError) and error.provider_retry_hint is False:
        return None
    return compute_retry_delay(attempt, error.retry_after)


def _join_surrogate_pairs(response: ModelResponse) -> ModelResponse:
    """Join the UTF-16 surrogate pairs that a stream split between chunks. Raise `InvalidValue` on a lone surrogate."""
    parts = list(response.parts)
    for index, part in enumerate(parts):
        if isinstance(part, TextPart | ThinkingPart) and not part.content.isascii():
            content = join_surrogate_pairs(part.content, response.model_name, f"parts[{index}]")
            parts[index] = replace(part, content=content)
    response.parts = parts
    return response
