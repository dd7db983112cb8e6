"""The capability that reports an agent run's progress, to the run's readers and to the history's checkpoint."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

from pydantic_ai import DeferredToolRequests, DeferredToolResults, RunContext, ToolApproved, ToolDenied
from pydantic_ai.capabilities import AbstractCapability, CapabilityOrdering, Instrumentation
from pydantic_ai.capabilities.abstract import leaf_capabilities
from pydantic_ai.exceptions import ToolFailedError, ToolRetryError
from pydantic_ai.messages import ModelResponse, ToolCallPart, ToolReturnPart
from pydantic_ai.models import ModelRequestContext
from pydantic_ai.tools import ToolDefinition

from raybus.actors.agents.context import Context
from raybus.actors.replica.runtime.operations import count_outgoing_messages
from raybus.llm.backend import get_tool_mode
from raybus.llm.cancelled_exchanges import ExchangeRecorder
from raybus.llm.durability import TurnDurability
from raybus.llm.pydantic_ai_internals import build_return_part
from raybus.model_calls.approvals import ApprovalTypes, get_denial_message, request_approval
from raybus.model_calls.change_tracker import ChangeTracker
from raybus.model_calls.tool_chunks import stream_tool_call, stream_tool_error, stream_tool_result

_ERRORS_BY_OUTCOME = {"denied": "The tool call was denied.", "skipped": "The tool call was skipped."}
_DEFAULT_ERROR = "The tool call failed."


@dataclass
class ProgressReporter(AbstractCapability[Any]):
    """Sees each message and tool result after all other capabilities, and so as the model does."""

    turn_context: Context
    recorder: ExchangeRecorder | None
    tracker: ChangeTracker
    is_streaming: bool
    _streamed_calls: dict[str, ToolCallPart] = field(default_factory=dict)
    """The calls that readers have received without a result, by id."""

    def get_ordering(self) -> CapabilityOrdering:
        return CapabilityOrdering(position="outermost")

    async def before_model_request(
        self, ctx: RunContext[Any], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        for part in ctx.messages[-1].parts if self._streamed_calls else ():
            if isinstance(part, ToolReturnPart):  # Pydantic AI builds some results outside the execution of the tool.
                self._stream_result(part)
        if self.recorder is not None:
            await self.recorder.record_request(ctx.messages)
        return request_context

    async def wrap_model_request(
        self,
        ctx: RunContext[Any],
        *,
        request_context: ModelRequestContext,
        handler: Callable[[ModelRequestContext], Awaitable[ModelResponse]],
    ) -> ModelResponse:
        response = await handler(request_context)
        if self.recorder is not None:
            await self.recorder.record_response(response)
        return response

    async def wrap_tool_execute(
        self,
        ctx: RunContext[Any],
        *,
        call: ToolCallPart,
        tool_def: ToolDefinition,
        args: dict[str, Any],
        handler: Callable[[dict[str, Any]], Awaitable[Any]],
    ) -> Any:
        self.report_call(call)
        mode, message_count = get_tool_mode(tool_def), count_outgoing_messages(self.turn_context)
        if self.recorder is not None and mode == "once":
            await self.recorder.record_once_start(call.tool_call_id, has_result_hook=_has_result_hook(ctx))
        try:
            result = await handler(args)
        except (ToolRetryError, ToolFailedError) as error:
            part = error.tool_retry if isinstance(error, ToolRetryError) else error.tool_failed
            if isinstance(part, ToolReturnPart):
                await self.report_result(part)
            raise
        has_changed_objects = mode == "repeat" or call.tool_call_id in self.tracker.changed_ids
        has_pending_changes = has_changed_objects or count_outgoing_messages(self.turn_context) > message_count
        await self.report_result(build_return_part(result, call), has_pending_changes=has_pending_changes)
        return result

    def report_call(self, call: ToolCallPart) -> None:
        """Stream `call`, unless its tool is private or it was streamed before its approval."""
        if self.is_streaming and call.ui_visibility != "private" and call.tool_call_id not in self._streamed_calls:
            self._streamed_calls[call.tool_call_id] = call
            stream_tool_call(self.turn_context, call.tool_call_id, call.tool_name, call.args_as_dict())

    async def report_result(self, part: ToolReturnPart, *, has_pending_changes: bool = False) -> None:
        """Stream and checkpoint the result of a call. `has_pending_changes` is as for `record_result`."""
        self._stream_result(part)
        if self.recorder is not None:
            await self.recorder.record_result(part, has_pending_changes=has_pending_changes)

    def _stream_result(self, part: ToolReturnPart) -> None:
        if (call := self._streamed_calls.pop(part.tool_call_id, None)) is None:
            return
        if part.outcome == "success":
            result = None if call.ui_visibility == "redacted" else part.content
            stream_tool_result(self.turn_context, call.tool_call_id, call.tool_name, result)
        else:
            error = _ERRORS_BY_OUTCOME.get(part.outcome, _DEFAULT_ERROR)
            stream_tool_error(self.turn_context, call.tool_call_id, call.tool_name, error)


def _has_result_hook(ctx: RunContext[Any]) -> bool:
    """Return whether a capability of the user may rewrite a tool's result, for example to redact it."""
    assert ctx.root_capability is not None
    return any(
        getattr(type(capability), hook_name) is not getattr(AbstractCapability, hook_name)
        for capability in leaf_capabilities(ctx.root_capability)
        if not isinstance(capability, ProgressReporter | TurnDurability | Instrumentation)
        for hook_name in ("wrap_tool_execute", "after_tool_execute")
    )


@dataclass
class ApprovalHandler(AbstractCapability[Any]):
    """Asks a `Human` about the calls that need approval and that no other capability has resolved."""

    approval: ApprovalTypes
    reporter: ProgressReporter

    async def handle_deferred_tool_calls(
        self, ctx: RunContext[Any], *, requests: DeferredToolRequests
    ) -> DeferredToolResults | None:
        if not requests.approvals:
            return None
        decisions = await asyncio.gather(*map(self._decide_call, requests.approvals))
        call_ids = (call.tool_call_id for call in requests.approvals)
        return DeferredToolResults(approvals=dict(zip(call_ids, decisions, strict=True)))

    async def _decide_call(self, call: ToolCallPart) -> ToolApproved | ToolDenied:
        self.reporter.report_call(call)
        decision = await request_approval(
            self.reporter.turn_context, self.approval, call.tool_call_id, call.tool_name, call.args_as_dict()
        )
        if decision.approved:
            return ToolApproved(override_args=decision.arguments)
        denial = ToolDenied(get_denial_message(decision))
        await self.reporter.report_result(build_return_part(denial, call))
        return denial
