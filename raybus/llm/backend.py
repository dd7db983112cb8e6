"""Runs the operations of Pydantic AI's durable execution interface as steps of a turn."""

import json
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from pydantic_ai import RunContext
from pydantic_ai.durable_exec import (
    JSON_CODEC,
    CapabilityOperationId,
    DurableOperation,
    DurableOperationBackend,
    DurableOperationId,
    ModelCancelSuspendedResponseId,
    ModelCompactMessagesId,
    ModelCountTokensId,
    ModelRequestId,
    ModelRequestParams,
    ToolsetCallToolId,
    ToolsetCallToolParams,
    ToolsetGetToolsId,
    ToolsetGetToolsParams,
    ToolsetValidateToolArgumentsId,
    durable_unit_scope,
    record_durable_unit,
)
from pydantic_ai.messages import ModelMessage, ModelResponse, TextPart
from pydantic_ai.models import Model
from pydantic_ai.tools import ToolDefinition
from pydantic_ai.toolsets import ToolsetTool

from raybus.actors.replica.runtime.operations import (
    Operation,
    has_step_effect,
    is_format_1_run,
    run_operation,
)
from raybus.actors.serialization import compute_fingerprint
from raybus.actors.serialization.arguments import encode_arguments
from raybus.actors.validation import require_choice
from raybus.llm import format_1, request_content
from raybus.llm.history import HistoryUpdate
from raybus.llm.metered_model import create_meter
from raybus.llm.recorded_requests import encode_request
from raybus.model_calls.change_tracker import CHANGES_FIELD, ChangeTracker, Writer
from raybus.model_calls.metering import RequestPolicy
from raybus.model_calls.records import TOOL_MODES, encode_json, run_model_request
from raybus.model_calls.rejections import ExchangeLog

_PayloadFactory = Callable[[], Coroutine[Any, Any, Any]]

_RETRY_RESULT_KINDS = ("model_retry", "validation_error")
_NON_IDENTITY_PARAMETERS = frozenset(
    {"run_context", "model_id", "model_settings", "model_request_parameters", "instructions", "create_token", "ref"}
)
_MODEL_STEP_NAMES = {
    ModelCountTokensId: "model token count",
    ModelCompactMessagesId: "model compaction",
    ModelCancelSuspendedResponseId: "model cancellation",
}


def get_tool_mode(definition: ToolDefinition) -> str:
    """Return "step", "once" or "repeat". Raise `ValueError` if the tool's metadata names another mode."""
    mode: str = (definition.metadata or {}).get("raybus", "repeat" if definition.durable is False else "step")
    require_choice(f"The 'raybus' metadata of the tool {definition.name!r}", mode, TOOL_MODES)
    return mode


def create_writer(tool: ToolsetTool[Any], run: RunContext[Any]) -> Writer:
    """Return the `Writer` for the current call of `tool`."""
    source_tool: object = tool
    while hasattr(source_tool, "source_tool"):  # A combined toolset wraps the tools of its members.
        source_tool = source_tool.source_tool
    return Writer(tool.tool_def.name, run.tool_call_id or "", is_threaded=not getattr(source_tool, "is_async", True))


@dataclass
class _BoundOperation:
    backend: "StepBackend"
    operation: DurableOperation[Any, Any, Any]

    async def __call__(self, params: Any, *, config: object | None = None) -> Any:
        return await self.backend.execute_operation(self.operation, params)


class StepBackend(DurableOperationBackend[Mapping[str, Any]]):
    """Chooses the name, identity and record of each operation in one agent run."""

    def __init__(self, policy: RequestPolicy, tracker: ChangeTracker, *, is_streaming: bool) -> None:
        self.policy = policy
        self.tracker = tracker
        self.is_streaming = is_streaming
        self.is_format_1 = is_format_1_run(policy.ctx)
        self.exchanges = ExchangeLog()
        self.listing_keys: list[str] = []
        self.models: dict[str | None, Model] = {}
        """The model instances that the run has used, by the `model_id` in an operation's parameters."""
        self.conversation: Sequence[ModelMessage] = ()
        """The messages of the current request, before they are adapted to a particular model."""
        self.history_update: HistoryUpdate | None = None
        self._primary_request: object = None
        """The current request as it was first made, before any fallback."""

    def bind(self, operation: DurableOperation[Any, Any, Any]) -> Any:
        return _BoundOperation(self, operation)

    def registrations(self) -> Sequence[Callable[..., object]]:
        return ()

    def execution_attempt(self) -> int:
        return self.policy.ctx.attempt

    def config_for_tool(
        self, operation: DurableOperation[Any, Any, Any], *, tool: object | None, tool_name: str
    ) -> Mapping[str, Any] | Literal[False]:
        """Return False for a call that is no step. A dynamic toolset's call already runs within one."""
        assert isinstance(tool, ToolsetTool)
        is_dynamic = getattr(operation.operation_id, "toolset_kind", None) == "dynamic"
        return False if is_dynamic or get_tool_mode(tool.tool_def) == "repeat" else {}

    async def execute_operation(self, operation: DurableOperation[Any, Any, Any], params: Any) -> Any:
        """Return the result of `operation`, from its record if an earlier attempt of the turn left one."""

        async def create_payload() -> Any:
            with durable_unit_scope():
                payload: Any = operation.result_codec.dump(await operation.handler(params))
            if isinstance(params, ToolsetCallToolParams) and payload["kind"] in _RETRY_RESULT_KINDS:
                payload["has_effect"] = has_step_effect(self.policy.ctx)
            return payload

        async def run_handler() -> str:
            return encode_json(await create_payload())

        operation_id = operation.operation_id
        if isinstance(operation_id, ModelRequestId):
            return await self._request_model(params, run_handler, operation.result_codec.load)
        if isinstance(operation_id, ToolsetCallToolId):
            payload = await self._call_tool(params, create_payload)
        elif self.is_format_1:  # A new step would change the keys of the steps nested in it.
            payload = json.loads(await run_handler())
        elif isinstance(operation_id, ToolsetValidateToolArgumentsId):
            payload = await self._validate_arguments(params, create_payload)
        elif isinstance(operation_id, ToolsetGetToolsId):
            payload = await self._list_tools(operation_id, params, create_payload)
        else:
            arguments = {name: value for name, value in vars(params).items() if name not in _NON_IDENTITY_PARAMETERS}
            identity = request_content.describe_argument(arguments)
            _, payload = await self._run_user_code(_get_step_name(operation_id), create_payload, identity)
        return operation.result_codec.load(payload)

    async def _run_step(self, step: Operation[Any]) -> Any:
        record = await run_operation(self.policy.ctx, step)
        record_durable_unit(executed=not step.is_replayed)
        return record

    async def _run_user_code(
        self, name: str, create_payload: _PayloadFactory, identity: dict[str, Any]
    ) -> tuple[Operation[str], Any]:
        """Run an operation that is no tool call, and that may change the state or `deps`. Return its step too."""
        writer = Writer(name, f"{name} {compute_fingerprint(identity)}")

        async def create_record() -> str:
            payload = await self.tracker.run_function(writer, create_payload())
            change_fields = self.tracker.encode_changes(writer)
            return encode_json({**change_fields, "payload": payload} if change_fields else payload)

        step = Operation[str](kind="step", name=name, function=create_record, result_type=str, identity=identity)
        record = json.loads(await self._run_step(step))
        has_changes = isinstance(record, dict) and record.keys() == {CHANGES_FIELD, "payload"}
        self.tracker.complete_step(writer, record if has_changes else {}, is_replayed=step.is_replayed)
        return step, record["payload"] if has_changes else record

    async def _request_model(
        self, params: ModelRequestParams, run_handler: Callable[[], Awaitable[str]], load_result: Callable[[Any], Any]
    ) -> Any:
        model, parameters = self.models[params.model_id], params.model_request_parameters
        request = (
            model.model_id,
            request_content.describe_request(params.messages, parameters)
            if self.is_format_1
            else request_content.describe_configuration(self.conversation, parameters),
            request_content.describe_settings(model, params.model_settings),
        )
        if params.attempt == 1:
            self._primary_request = request
        step = Operation(
            kind="step",
            name="model",
            function=run_handler,
            result_type=str,
            identity={"conversation": request_content.hash_conversation(self.conversation)},
            variant=self._primary_request,
            format_1_arguments=request,
            encode_arguments=lambda: encode_request(model, params, self.history_update),
        )
        keys = self.exchanges.get_exchange(params.run_context.run_step).request_keys
        record, is_replayed = await run_model_request(self.policy.ctx, step, self._run_step, keys)
        result = load_result(json.loads(record))
        if is_replayed:  # This attempt's chunks replace those of the attempt that made the record.
            response: ModelResponse = getattr(result, "response", result)
            meter = create_meter(self.policy, parameters, is_streaming=self.is_streaming)
            meter.stream_text("".join(part.content for part in response.parts if isinstance(part, TextPart)))
            meter.accept_text()
        return result

    async def _call_tool(self, params: ToolsetCallToolParams, create_payload: _PayloadFactory) -> Any:
        assert params.tool is not None
        writer = create_writer(params.tool, params.ctx)

        def create_record(text: str) -> Any:
            return ("result", text) if self.is_format_1 else text

        def resolve_result(value: Any) -> Any:
            return create_record(encode_json({"kind": "tool_content_result", "result": JSON_CODEC.dump(Any, value)}))

        async def call_tool() -> Any:
            payload = await self.tracker.run_function(writer, create_payload())
            return create_record(encode_json(payload | self.tracker.encode_changes(writer)))

        step = Operation(
            kind="once" if get_tool_mode(params.tool.tool_def) == "once" else "step",
            name=f"tool {params.name}",
            function=call_tool,
            result_type=format_1.ToolRecord if self.is_format_1 else str,
            identity=_describe_tool_call(params),
            variant=params.ctx.tool_call_id,
            format_1_arguments=(params.tool_args,),
            may_read_key=True,
            encode_arguments=lambda: encode_arguments(params.tool_args),
            resolution=(Any, resolve_result),
        )
        record = await self._run_step(step)
        payload = format_1.upgrade_tool_record(record) if self.is_format_1 else json.loads(record)
        self.tracker.complete_step(writer, payload, is_replayed=step.is_replayed)
        payload.pop(CHANGES_FIELD, None)
        self._log_retry(params.ctx, step, payload)
        return payload

    async def _validate_arguments(self, params: ToolsetCallToolParams, create_payload: _PayloadFactory) -> Any:
        step, payload = await self._run_user_code(
            f"validate {params.name}", create_payload, _describe_tool_call(params)
        )
        self._log_retry(params.ctx, step, payload)
        return payload

    async def _list_tools(
        self, operation_id: ToolsetGetToolsId, params: ToolsetGetToolsParams, create_payload: _PayloadFactory
    ) -> Any:
        identity = {"prompt": params.ctx.prompt, "run_step": params.ctx.run_step}
        step, payload = await self._run_user_code(f"list tools {operation_id.toolset_id}", create_payload, identity)
        self.exchanges.get_exchange(params.ctx.run_step).request_keys.append(step.key)
        self.listing_keys.append(step.key)
        return payload

    def _log_retry(self, run: RunContext[Any], step: Operation[Any], payload: Any) -> None:
        if payload["kind"] in _RETRY_RESULT_KINDS:
            exchange = self.exchanges.get_exchange(run.run_step)
            exchange.retry_keys.append(step.key)
            exchange.effect_count += payload.pop("has_effect", False)


def _get_step_name(operation_id: DurableOperationId) -> str:
    if isinstance(operation_id, CapabilityOperationId):
        return f"capability {operation_id.capability_id}.{operation_id.operation}"
    return _MODEL_STEP_NAMES.get(type(operation_id), type(operation_id).__name__)


def _describe_tool_call(params: ToolsetCallToolParams) -> dict[str, Any]:
    """Return the identity of a tool call. The call after an approval is not the call that asked for it."""
    return {"arguments": params.tool_args, "approval": params.ctx.tool_call_approved}
