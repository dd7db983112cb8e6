"""The messages with which `interrupt()` asks a `Human`."""

from collections.abc import Awaitable, Callable
from typing import Any, TypeAlias

from raybus.actors.messages import Message


class InterruptRequest(Message, topic="langgraph.interrupt_request"):
    """A call of `interrupt(value)` in the node or tool `source`."""

    source: str
    value: Any = None
    response_schema: dict[str, Any] | None = None
    """The JSON Schema of the answer's `value`, if the call has one."""
    error: str | None = None
    """Why the previous answer to this call was rejected."""


class InterruptAnswer(Message, topic="langgraph.interrupt_answer"):
    """The answer to an `InterruptRequest`. `interrupt()` returns `value`."""

    value: Any


InterruptHandler: TypeAlias = Callable[[InterruptRequest], Awaitable[Any]]
