"""Turns the SDK's approval items into requests to a `Human`."""

import json
from typing import Any

from agents import RunContextWrapper, RunResult, RunState, ToolApprovalItem

from raybus.actors.errors import WiringError
from raybus.integrations.openai_agents.cancelled_exchanges import build_approval_item
from raybus.integrations.openai_agents.scope import AgentRun
from raybus.model_calls.approvals import get_denial_message, request_approval
from raybus.model_calls.tool_messages import ToolDecision


def parse_arguments(text: str | None) -> dict[str, Any]:
    """Return the arguments of a tool call. If the model's `text` is no JSON object, it is the value of `input`."""
    try:
        arguments = json.loads(text or "{}")
    except ValueError:
        arguments = None
    return arguments if isinstance(arguments, dict) else {"input": text}


async def decide_call(run: AgentRun, item: ToolApprovalItem, context: RunContextWrapper[Any]) -> ToolDecision:
    """Ask the human about the call of a function tool, and apply the decision to `context`."""
    decision = await _request_decision(run, item)
    if decision.approved:
        context.approve_tool(item)
    else:
        context.reject_tool(item, rejection_message=get_denial_message(decision))
    return decision


async def resolve_interruptions(run: AgentRun, result: RunResult) -> RunState[Any]:
    """Ask the human about the calls of hosted MCP tools that have interrupted `result`. Return the state to resume."""
    state = result.to_state()
    run.exchanges.get_exchange(run.request_count).effect_count += 1
    for item in result.interruptions:
        decision = await _request_decision(run, item)
        is_approved = decision.approved and decision.arguments in (None, parse_arguments(item.arguments))
        if run.recorder is not None and (request_id := item.call_id):
            await run.recorder.record_result(request_id, build_approval_item(request_id, is_approved=is_approved))
        if is_approved:
            state.approve(item)
        elif not decision.approved:
            state.reject(item, rejection_message=get_denial_message(decision))
        else:  # The provider runs the call, and takes no other arguments.
            arguments = json.dumps(decision.arguments)
            state.reject(item, rejection_message=f"The call was denied. Repeat it with these arguments: {arguments}")
    return state


async def _request_decision(run: AgentRun, item: ToolApprovalItem) -> ToolDecision:
    if run.approval is None:
        raise WiringError(
            f"The tool {item.name!r} needs approval. Pass approval=(ToolApproval, ToolDecision) to run_agent, and add "
            "Human(ToolApproval, ToolDecision) to the app."
        )
    arguments = parse_arguments(item.arguments)
    return await request_approval(run.policy.ctx, run.approval, item.call_id or "", item.name or "", arguments)
