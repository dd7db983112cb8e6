"""Reads the tool records of runs that were opened with journal format 1."""

import json
from typing import Any, Literal

ToolRecord = tuple[Literal["value", "return", "retry", "failed", "result"], str]
"""A kind and its text. Format 1 wrote the first four; "result" holds today's record in such a run."""


def upgrade_tool_record(record: ToolRecord) -> Any:
    """Return `record` as the JSON value of Pydantic AI's `CallToolResult`."""
    kind, text = record
    if kind == "retry":
        return {"kind": "model_retry", "message": text}
    if kind == "failed":
        return {"kind": "tool_failed", "message": text}
    if kind == "result":
        return json.loads(text)
    (tool_return,) = json.loads(text)
    if kind == "return":
        return {"kind": "tool_return", "result": tool_return}
    return {"kind": "tool_content_result", "result": tool_return["return_value"]}
