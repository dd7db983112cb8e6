"""The messages that describe a model's tool calls, to the readers of a stream and to the humans who approve them.

Their topics have a prefix, so that they do not collide with an app's own classes of the same names.
"""

from typing import Any

from raybus.actors.messages import Message


class ToolCall(Message, topic="llm.tool_call"):
    """A chunk: the model has called the tool `name`. `id` is the model's id of the call."""

    id: str
    name: str
    arguments: dict[str, Any] = {}


class ToolResult(Message, topic="llm.tool_result"):
    """A chunk: the call `id` has finished. `error` is set, instead of `result`, if it failed or was denied."""

    id: str
    name: str
    result: Any = None
    error: str | None = None


class ToolApproval(Message, topic="llm.tool_approval"):
    """A request to a human to approve the call `id` of the tool `name`."""

    id: str
    name: str
    arguments: dict[str, Any] = {}


class ToolDecision(Message, topic="llm.tool_decision"):
    """The answer to a `ToolApproval`."""

    approved: bool
    reason: str = ""
    """What the model is told about a denial."""
    arguments: dict[str, Any] | None = None
    """If set, an approved call runs with these arguments instead of the model's."""
