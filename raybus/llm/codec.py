"""How the results of Pydantic AI's operations are stored."""

from typing import Any

from pydantic import ConfigDict, TypeAdapter
from pydantic_ai.durable_exec import JSON_CODEC, CallToolResult

from raybus.actors.errors import InvalidValue

_TOOL_RESULTS: TypeAdapter[list[Any]] = TypeAdapter(
    list[CallToolResult], config=ConfigDict(defer_build=True, ser_json_bytes="base64")
)


class ResultCodec:
    """Pydantic AI's JSON codec, except that a tool's result keeps the form in which a model is sent it."""

    def dump(self, tp: Any, value: Any) -> Any:
        """Return `value` of type `tp` as a JSON value. Raise `InvalidValue` if it has none."""
        try:
            if tp is CallToolResult:
                return _TOOL_RESULTS.dump_python([value], mode="json", by_alias=True)[0]
            return JSON_CODEC.dump(tp, value)
        except (TypeError, ValueError) as error:
            raise InvalidValue(f"A tool result or model response cannot be stored: {error}") from None

    def load(self, tp: Any, payload: Any) -> Any:
        return JSON_CODEC.load(tp, payload)
