"""How a tool's output is stored, such that the model reads the same text in every attempt."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, get_type_hints

from agents import FunctionTool, ItemHelpers
from agents.tool_context import ToolContext
from pydantic_core import to_jsonable_python

from raybus.actors.errors import InvalidValue
from raybus.actors.text import escape_surrogates
from raybus.model_calls.stored_values import decode_value, encode_value


def encode_output(tool: FunctionTool, context: ToolContext[Any], output: object, *, is_error: bool) -> dict[str, Any]:
    """Return the record fields of `output`: the `result` for the model, and its `value` if a known type restores it."""
    if isinstance(output, str):
        return {"result": escape_surrogates(output)}
    content = str(output) if is_error else _format_output(tool, context, output)
    if not isinstance(content, str):  # The SDK also accepts its text, image and file outputs as dicts.
        return {"result": to_jsonable_python(output, exclude_none=True)}
    fields = {"result": escape_surrogates(content)}
    for type_source, annotation in _get_output_types(tool, context).items():
        with suppress(InvalidValue):
            value = encode_value(annotation, output)
            if _format_output(tool, context, decode_value(annotation, value)) == content:
                return fields | {"type_source": type_source, "value": value}
    return fields


def decode_output(tool: FunctionTool, context: ToolContext[Any], record: Mapping[str, Any]) -> object:
    """Return the output in `record`. It is the model's text if it has no value, or if its type has changed since."""
    if "value" in record:
        with suppress(InvalidValue, KeyError):
            output = decode_value(_get_output_types(tool, context)[record["type_source"]], record["value"])
            if _format_output(tool, context, output) == record["result"]:
                return output
    return record["result"]


def _format_output(tool: FunctionTool, context: ToolContext[Any], output: object) -> object:
    assert context.tool_call is not None
    return ItemHelpers.tool_call_output_item(
        context.tool_call,
        output,
        output_json_schema=tool.output_json_schema,
        output_type_adapter=tool._output_type_adapter,
    )["output"]


def _get_output_types(tool: FunctionTool, context: ToolContext[Any]) -> dict[str, Any]:
    """Return the types that the output of `tool` may have, by where each is declared."""
    types: dict[str, Any] = {}
    with suppress(AttributeError, KeyError, NameError, TypeError):
        types["function"] = get_type_hints(tool.__wrapped__)["return"]
    for source, agent in (("agent tool", tool._agent_instance), ("calling agent", context.agent)):
        if (output_type := getattr(agent, "output_type", None)) is not None:
            types[source] = output_type
    return types | {"json": Any}
