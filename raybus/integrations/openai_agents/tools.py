"""Runs tool calls and hand-offs as steps. Each hook takes the current scope and the SDK's function that it wraps."""

import copy
import functools
import inspect
import json
from collections.abc import Callable, Coroutine
from contextlib import nullcontext
from typing import Any

from agents import Agent, FunctionTool, FunctionToolResult, Handoff, RunContextWrapper, ToolApprovalItem, UserError
from agents.agent_tool_state import get_agent_tool_state_scope, peek_agent_tool_run_result
from agents.tool import ToolOriginType, _FunctionToolInvocationResult, get_function_tool_origin
from agents.tool_context import ToolContext
from openai.types.responses import ResponseFunctionToolCall

from raybus.actors.errors import RaybusError, WiringError
from raybus.actors.replica.runtime.operations import (
    Operation,
    count_outgoing_messages,
    pin_position,
    report_step_error,
    run_operation,
)
from raybus.actors.serialization.arguments import encode_arguments
from raybus.integrations.openai_agents.approvals import decide_call, parse_arguments
from raybus.integrations.openai_agents.cancelled_exchanges import build_result_item
from raybus.integrations.openai_agents.scope import AgentRun, RunningCall, Scope, enter_scope
from raybus.integrations.openai_agents.tool_outputs import decode_output, encode_output
from raybus.model_calls.approvals import get_denial_message
from raybus.model_calls.change_tracker import CHANGES_FIELD, Writer
from raybus.model_calls.records import encode_json
from raybus.model_calls.tool_chunks import stream_tool_call, stream_tool_error, stream_tool_result

_Original = Callable[..., Coroutine[Any, Any, Any]]


async def run_tool_call(
    scope: Scope, original: _Original, executor: Any, *, tool_call: ResponseFunctionToolCall, **options: Any
) -> Any:
    """Run a call with its approval and its guardrails, and stream it.

    The approval does not interrupt the SDK's run, so that one within an agent tool is a part of that tool's step.
    """
    run, call, ctx = scope.run, RunningCall(scope.get_recorder(executor.config)), scope.run.policy.ctx
    message_count = count_outgoing_messages(ctx)
    is_streamed, denial_message = scope.is_streamed(executor.config), None
    if scope.call is None:
        run.exchanges.get_exchange(run.request_count).effect_count += 1
    if is_streamed:
        stream_tool_call(ctx, tool_call.call_id, tool_call.name, parse_arguments(tool_call.arguments))
    try:
        with enter_scope(Scope(run, call)):
            result = await original(executor, tool_call=tool_call, **options)
            item = result.run_item if isinstance(result, FunctionToolResult) else None
            if isinstance(item, ToolApprovalItem) and scope.can_record():
                decision = await decide_call(run, item, executor.context_wrapper)
                call.approved_arguments = None if decision.arguments is None else json.dumps(decision.arguments)
                denial_message = None if decision.approved else get_denial_message(decision)
                result = await original(executor, tool_call=tool_call, **options)
    except UserError as error:
        if isinstance(error.__cause__, RaybusError):  # Its type decides how the turn fails.
            raise error.__cause__ from None
        raise
    output = result.output if isinstance(result, FunctionToolResult) else result
    if call.recorder is not None:
        # The executor has no item yet for a call that was denied or refused, whose output is a message.
        run_item = executor.output_items_by_tool_run.get(id(options["task_state"].tool_run))
        await call.recorder.record_result(
            tool_call.call_id,
            build_result_item(tool_call.call_id, output) if run_item is None else run_item.raw_item,
            has_pending_changes=call.has_changed_context or count_outgoing_messages(ctx) > message_count,
        )
    if is_streamed and (denial_message or call.has_failed):
        stream_tool_error(ctx, tool_call.call_id, tool_call.name, denial_message or "The tool failed.")
    elif is_streamed:
        stream_tool_result(ctx, tool_call.call_id, tool_call.name, output)
    return result


async def check_tool_input(scope: Scope, original: _Original, *, tool_context: ToolContext[Any], **options: Any) -> Any:
    """Run a call's input guardrails, on the approver's arguments if those have replaced the model's."""
    tool_call = tool_context.tool_call
    if scope.call is not None and tool_call is not None and (arguments := scope.call.approved_arguments) is not None:
        tool_context.tool_arguments = arguments
        tool_context.tool_call = tool_call.model_copy(update={"arguments": arguments})
    try:
        return await original(tool_context=tool_context, **options)
    finally:
        tool_context.tool_call = tool_call  # The SDK finds the result of an agent tool by this object.


async def invoke_tool(
    scope: Scope,
    original: _Original,
    *,
    function_tool: FunctionTool,
    context: ToolContext[Any],
    arguments: str,
    **options: Any,
) -> Any:
    """Return the recorded outcome of a tool's function, or call it, with its timeout and its error handler."""
    call, ctx = scope.call, scope.run.policy.ctx
    assert call is not None
    if call.approved_arguments is not None:
        arguments = call.approved_arguments
        context._function_tool_arguments = None  # The SDK has parsed the model's arguments into it.
    invoke = functools.partial(original, function_tool=function_tool, context=context, arguments=arguments, **options)
    if call.recorder is not None:
        has_guardrail = bool(function_tool.tool_output_guardrails)
        await call.recorder.record_start(context.tool_call_id, has_output_guardrail=has_guardrail)
    if not scope.can_record():
        return await invoke()
    writer = _create_writer(function_tool, context.tool_call_id)
    if scope.run.tool_modes.get(function_tool.name) == "repeat":
        call.has_changed_context = True
        return await _repeat_call(scope.run, writer, context, invoke)

    async def call_tool() -> dict[str, Any]:
        with pin_position(ctx) if function_tool._is_agent_tool else nullcontext():
            outcome = await invoke()
        if function_tool._is_agent_tool:
            _check_agent_finished(function_tool, context)
        if outcome.timed_out:
            report_step_error(ctx, TimeoutError(f"The tool exceeded its timeout of {function_tool.timeout_seconds} s."))
        flags = {
            "has_failed": call.has_failed or outcome.timed_out,
            "is_sdk_error": outcome.is_sdk_generated_error,
            "is_timed_out": outcome.timed_out,
        }
        fields = encode_output(function_tool, context, outcome.output, is_error=flags["has_failed"])
        return fields | {name: True for name, is_set in flags.items() if is_set}

    record = await _run_call_step(scope.run, writer, arguments, context, call_tool)
    call.has_failed, call.has_changed_context = "has_failed" in record, CHANGES_FIELD in record
    return _FunctionToolInvocationResult(
        decode_output(function_tool, context, record),
        is_sdk_generated_error="is_sdk_error" in record,
        timed_out="is_timed_out" in record,
    )


def _create_writer(tool: FunctionTool, call_id: str) -> Writer:
    """An agent tool changes the context object only through the calls within it, and an MCP tool not at all."""
    origin = get_function_tool_origin(tool)
    if tool._is_agent_tool or (origin is not None and origin.type is ToolOriginType.MCP):
        return Writer(tool.name, call_id, takes_context=False)
    if (function := getattr(tool, "__wrapped__", None)) is None:
        return Writer(tool.name, call_id)
    first_parameter = next(iter(inspect.signature(function).parameters), None)
    takes_context = first_parameter not in (None, *tool.params_json_schema.get("properties", ()))
    return Writer(tool.name, call_id, takes_context, is_threaded=not inspect.iscoroutinefunction(function))


def _check_agent_finished(tool: FunctionTool, context: ToolContext[Any]) -> None:
    """Raise `WiringError` if the agent of `tool` was interrupted, since its record would lack the state to resume."""
    assert context.tool_call is not None
    result = peek_agent_tool_run_result(context.tool_call, scope_id=get_agent_tool_state_scope(context))
    if result is not None and result.interruptions:
        raise WiringError(
            f"A hosted MCP tool within the agent tool {tool.name!r} needs approval, which run_agent cannot request "
            "there. Give the HostedMCPTool an on_approval_request, or reach its agent by a hand-off."
        )


async def handle_tool_error(scope: Scope, original: _Original, *, error: BaseException, **options: Any) -> Any:
    """Return what the model is told about a tool's `error`, or None to raise it.

    An error of raybus is always raised: a model that is told of an `InDoubt` would repeat the effect.
    """
    if isinstance(error, RaybusError):
        return None
    message = await original(error=error, **options)
    if message is not None and scope.call is not None and isinstance(error, Exception):
        scope.call.has_failed = True
        if scope.can_record():
            report_step_error(scope.run.policy.ctx, error)
    return message


async def get_recorded_handoffs(scope: Scope, original: _Original, *args: Any) -> list[Handoff[Any, Any]]:
    """Return copies of an agent's hand-offs, whose callbacks are steps."""
    handoffs = []
    for handoff in await original(*args):
        recorded_handoff = copy.copy(handoff)
        if scope.can_record():
            recorded_handoff.on_invoke_handoff = functools.partial(_invoke_handoff, scope, handoff)
        handoffs.append(recorded_handoff)
    return handoffs


async def _invoke_handoff(
    scope: Scope, handoff: Handoff[Any, Any], context: RunContextWrapper[Any], arguments: str
) -> Agent[Any]:
    run, writer = scope.run, Writer(handoff.tool_name, handoff.tool_name)
    targets: list[Any] = [handoff._agent_ref and handoff._agent_ref(), *handoff.target_agents]

    async def call_handoff() -> dict[str, Any]:
        targets.insert(0, await handoff.on_invoke_handoff(context, arguments))
        return {"result": targets[0].name}

    if run.tool_modes.get(handoff.tool_name) == "repeat":
        record = await _repeat_call(run, writer, context, call_handoff)
    else:
        record = await _run_call_step(run, writer, arguments, context, call_handoff)
    target = next((agent for agent in targets if agent is not None and agent.name == record["result"]), None)
    # Only its callback can supply an agent that a custom hand-off does not declare.
    agent: Agent[Any] = target or await handoff.on_invoke_handoff(context, arguments)
    if scope.call is None and run.recorder is not None:
        await run.recorder.record_handoff(handoff.tool_name, handoff.get_transfer_message(agent))
    return agent


async def _repeat_call(run: AgentRun, writer: Writer, context: RunContextWrapper[Any], function: _Original) -> Any:
    """Return the result of `function`, which is not recorded."""
    tracker, queue = run.get_tracker(context.context)
    async with queue.admit_writer(writer):
        return await tracker.run_function(writer, function())


async def _run_call_step(
    run: AgentRun,
    writer: Writer,
    arguments_text: str,
    context: RunContextWrapper[Any],
    function: Callable[[], Coroutine[Any, Any, dict[str, Any]]],
) -> dict[str, Any]:
    """Return the recorded fields of `function`. A replay also restores its changes to the state and the context."""
    name, (tracker, queue) = writer.name, run.get_tracker(context.context)

    async def create_record() -> str:
        fields = await tracker.run_function(writer, function())
        return encode_json({"kind": "tool_return", **fields, **tracker.encode_changes(writer)})

    arguments = parse_arguments(arguments_text)
    step = Operation(
        kind="once" if run.tool_modes.get(name) == "once" else "step",
        name=f"tool {name}",
        function=create_record,
        result_type=str,
        identity={"arguments": arguments},
        variant=context.tool_call_id if isinstance(context, ToolContext) else None,
        format_1_arguments=(arguments,),
        may_read_key=True,
        encode_arguments=lambda: encode_arguments(arguments),
        resolution=(Any, lambda result: encode_json({"kind": "tool_return", "result": result})),
    )
    async with queue.admit_writer(writer):
        record: dict[str, Any] = json.loads(await run_operation(run.policy.ctx, step))
        tracker.complete_step(writer, record, is_replayed=step.is_replayed)
    return record
