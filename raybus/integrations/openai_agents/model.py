"""The model that the SDK's runner gets within `run_agent`. Each of its requests is a step."""

import functools
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any

from agents import (
    Agent,
    FunctionTool,
    Model,
    ModelResponse,
    ModelRetryAdvice,
    ModelRetryAdviceRequest,
    ModelSettings,
    RunConfig,
)
from agents.items import TResponseStreamEvent
from agents.models.fake_id import FAKE_RESPONSES_ID
from agents.run_internal.model_turn import _tool_waits_for_runner
from openai.types import responses

from raybus.actors.errors import WiringError
from raybus.actors.replica.runtime.operations import Operation, run_operation
from raybus.actors.serialization import compute_fingerprint
from raybus.integrations.openai_agents.metered_model import MeteredSender, get_model_name
from raybus.integrations.openai_agents.requests import ModelRequest, decode_response
from raybus.integrations.openai_agents.scope import Scope
from raybus.model_calls.metering import RequestMeter
from raybus.model_calls.records import run_model_request


def get_recorded_model(scope: Scope, original: Callable[..., Model], agent: Agent[Any], config: RunConfig) -> Model:
    """Return the model of `agent`, wrapped in a `RecordedModel`."""
    return RecordedModel(original(agent, config), scope, agent, config)


class RecordedModel(Model):
    """Returns the recorded response to a request, or else sends it to `model` and records the response."""

    def __init__(self, model: Model, scope: Scope, agent: Agent[Any], config: RunConfig) -> None:
        self._model = model
        self._scope = scope
        self._agent = agent
        self._config = config

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def get_default_model_settings(self) -> ModelSettings | None:
        return self._model.get_default_model_settings()

    def get_retry_advice(self, request: ModelRetryAdviceRequest) -> ModelRetryAdvice | None:
        return self._model.get_retry_advice(request)

    def _get_request_settings(self, settings: ModelSettings, **options: Any) -> ModelSettings:
        return self._model._get_request_settings(settings, **options)

    async def _cleanup_on_run_end(self, owner: object) -> None:
        await self._model._cleanup_on_run_end(owner)

    async def get_response(self, *args: Any, **kwargs: Any) -> ModelResponse:
        return await self._run_request(ModelRequest(*args, **kwargs))

    async def stream_response(self, *args: Any, **kwargs: Any) -> AsyncIterator[TResponseStreamEvent]:
        """Serve a `Runner.run_streamed` within a tool. Its events follow the complete response."""
        for event in _generate_events(await self._run_request(ModelRequest(*args, **kwargs))):
            yield event

    async def _run_request(self, request: ModelRequest) -> ModelResponse:
        scope, run, agent = self._scope, self._scope.run, self._agent
        _check_tools(request, agent.name)
        is_streamed = scope.is_streamed(self._config)
        has_text = is_streamed and (request.output_schema is None or request.output_schema.is_plain_text())
        is_guarded = bool(run.has_unchecked_input or agent.output_guardrails or self._config.output_guardrails)
        if scope.is_top_level(self._config):
            run.has_unchecked_input = False
            if not is_guarded:
                run.flush_text()
        meter = RequestMeter(run.policy, streams_text=has_text and not is_guarded)
        sender = MeteredSender(self._model, request, meter, is_streaming=is_streamed)
        if not scope.can_record():
            return decode_response(await sender.send_request())
        record, is_replayed = await self._run_step(request, sender)
        response = decode_response(record)
        # On a replay, this attempt's chunks replace those of the attempt that made the record.
        if has_text and (is_guarded or is_replayed):
            run.buffered_texts.append("".join(part.text for _, _, part in _iterate_text_parts(response)))
            if not is_guarded:
                run.flush_text()
        # A final output may yet be rejected by a guardrail.
        is_final = not any(item.type in ("function_call", "mcp_approval_request") for item in response.output)
        if (recorder := scope.get_recorder(self._config)) is not None:
            run.unchecked_items = response.to_input_items() if is_guarded and is_final else ()
            if not run.unchecked_items:
                await recorder.record_items(response.to_input_items())
        return response

    async def _run_step(self, request: ModelRequest, sender: MeteredSender) -> tuple[str, bool]:
        run, model_name = self._scope.run, get_model_name(self._model)
        conversation = compute_fingerprint(request.input_json, request.previous_response_id)
        step = Operation(
            kind="step",
            name="model",
            function=sender.send_request,
            result_type=str,
            identity={"agent": self._agent.name, "conversation": conversation},
            variant=(model_name, request.configuration["instructions"], request.configuration["tools"]),
            format_1_arguments=(self._agent.name, conversation),
            encode_arguments=lambda: request.encode_arguments(model_name, self._agent.name),
        )
        keys: list[str] = []
        if self._scope.call is None:
            run.request_count += 1
            keys = run.exchanges.get_exchange(run.request_count).request_keys
        return await run_model_request(run.policy.ctx, step, functools.partial(run_operation, run.policy.ctx), keys)


def _check_tools(request: ModelRequest, agent_name: str) -> None:
    for tool in request.tools:
        if _tool_waits_for_runner(tool) and not isinstance(tool, FunctionTool):
            raise WiringError(
                f"The agent {agent_name!r} has a {type(tool).__name__}, whose calls run_agent cannot record, so a "
                "crash would repeat them. Replace it with a function tool."
            )


def _iterate_text_parts(response: ModelResponse) -> Iterator[tuple[int, int, responses.ResponseOutputText]]:
    """Yield each text of `response`, after the index of its item and its index in that item."""
    for output_index, item in enumerate(response.output):
        for content_index, part in enumerate(item.content if item.type == "message" else ()):
            if part.type == "output_text":
                yield output_index, content_index, part


def _generate_events(response: ModelResponse) -> Iterator[TResponseStreamEvent]:
    text_parts, usage = list(_iterate_text_parts(response)), response.usage
    for sequence_number, (output_index, content_index, part) in enumerate(text_parts):
        yield responses.ResponseTextDeltaEvent(
            type="response.output_text.delta",
            delta=part.text,
            item_id=getattr(response.output[output_index], "id", FAKE_RESPONSES_ID),
            output_index=output_index,
            content_index=content_index,
            logprobs=[],
            sequence_number=sequence_number,
        )
    completed_response = responses.Response.model_construct(
        id=response.response_id or FAKE_RESPONSES_ID,
        output=response.output,
        usage=responses.ResponseUsage.model_construct(
            **{name: getattr(usage, name, None) for name in responses.ResponseUsage.model_fields}
        ),
    )
    yield responses.ResponseCompletedEvent(
        type="response.completed", response=completed_response, sequence_number=len(text_parts)
    )
