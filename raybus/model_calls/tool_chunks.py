"""Streams tool calls and their results as chunks. End users may read them, so they are bounded and have no secrets."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import msgspec

from raybus.actors.agents.context import Context
from raybus.actors.errors import InvalidValue, TooLarge
from raybus.actors.serialization.arguments import describe_arguments
from raybus.actors.text import escape_surrogates, truncate_middle
from raybus.model_calls.tool_messages import ToolCall, ToolResult

MAX_VALUE_LENGTH = 16_384
"""A result or an argument whose JSON is longer than this many characters is streamed as a truncated string."""


def stream_tool_call(ctx: Context, call_id: str, tool_name: str, arguments: Mapping[str, Any]) -> None:
    """Stream a `ToolCall`."""
    described = {escape_surrogates(name): _truncate(value) for name, value in describe_arguments(arguments).items()}
    _stream_message(ctx, ToolCall(id=call_id, name=tool_name, arguments=described))


def stream_tool_result(ctx: Context, call_id: str, tool_name: str, result: object) -> None:
    """Stream the `ToolResult` of a call that has returned `result`."""
    described = _truncate(describe_arguments({"result": result})["result"])
    _stream_message(ctx, ToolResult(id=call_id, name=tool_name, result=described))


def stream_tool_error(ctx: Context, call_id: str, tool_name: str, error: str) -> None:
    """Stream the `ToolResult` of a call that has failed. `error` must not be an exception's text or traceback."""
    _stream_message(ctx, ToolResult(id=call_id, name=tool_name, error=_truncate(escape_surrogates(error))))


def _truncate(value: Any) -> Any:
    text = value if isinstance(value, str) else msgspec.json.encode(value).decode()
    return value if len(text) <= MAX_VALUE_LENGTH else truncate_middle(text, MAX_VALUE_LENGTH)


def _stream_message(ctx: Context, message: ToolCall | ToolResult) -> None:
    # A chunk is a preview, so one that exceeds the run's `max_bytes` or cannot be encoded must not fail the turn.
    with suppress(TooLarge, InvalidValue):
        ctx.stream(message)
