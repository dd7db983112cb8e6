"""Turns a tool call that needs approval into a request to a `Human`."""

from collections.abc import Mapping
from typing import Any, TypeAlias

from raybus.actors.agents.context import Context
from raybus.actors.type_hints import is_subclass
from raybus.model_calls.tool_messages import ToolApproval, ToolDecision

ApprovalTypes: TypeAlias = tuple[type[ToolApproval], type[ToolDecision]]
"""The request class and the answer class of the `Human` who approves tool calls."""

_DEFAULT_DENIAL_MESSAGE = "The tool call was denied."


def validate_approval_types(approval: object) -> ApprovalTypes:
    """Return the value of an `approval=` option. Raises `TypeError` unless it is a usable pair of classes."""
    if not (
        isinstance(approval, tuple)
        and len(approval) == 2
        and is_subclass(approval[0], ToolApproval)
        and is_subclass(approval[1], ToolDecision)
    ):
        raise TypeError(f"approval must be (ToolApproval, ToolDecision), or subclasses of them, got {approval!r:.200}.")
    request_type, decision_type = approval
    for name, field in request_type.model_fields.items():
        if field.is_required() and name not in ToolApproval.model_fields:
            raise TypeError(
                f"approval: {request_type.__name__}.{name} has no default, and a tool call supplies only id, name and "
                "arguments. Give the field a default."
            )
    return request_type, decision_type


async def request_approval(
    ctx: Context, approval: ApprovalTypes, call_id: str, tool_name: str, arguments: Mapping[str, Any]
) -> ToolDecision:
    """Ask the human to approve one tool call, and return the decision. Raises `Failed` if none can arrive.

    `call_id` and the JSON `arguments` must come from a recorded response, so that every attempt makes the same request.
    """
    request_type, decision_type = approval
    return await ctx.ask(request_type(id=call_id, name=tool_name, arguments=dict(arguments)), decision_type)


def get_denial_message(decision: ToolDecision) -> str:
    """Return what the model is told about a call that `decision` denies."""
    return f"{_DEFAULT_DENIAL_MESSAGE} Reason: {decision.reason}" if decision.reason else _DEFAULT_DENIAL_MESSAGE
