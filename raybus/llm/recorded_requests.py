"""Encodes a model request as the arguments of its step."""

import msgspec
from pydantic_ai.durable_exec import ModelRequestParams
from pydantic_ai.messages import ModelMessage
from pydantic_ai.models import Model
from pydantic_ai.tools import ToolDefinition

from raybus.actors.errors import InvalidValue
from raybus.actors.serialization.arguments import describe_arguments
from raybus.llm.history import HistoryUpdate, encode_entry
from raybus.llm.request_content import describe_settings


def encode_request(model: Model, params: ModelRequestParams, history_update: HistoryUpdate | None) -> bytes:
    """Return the JSON of the request `params` to `model`. `history_update` has the JSON of earlier messages.

    The messages come last, so that the next request of a conversation extends these bytes.
    """
    parameters = params.model_request_parameters
    configuration = describe_arguments(
        {
            "model": model.model_id,
            "settings": describe_settings(model, params.model_settings),
            "tools": list(map(_describe_tool, parameters.function_tools)),
            "native_tools": parameters.native_tools,
            "output_tools": list(map(_describe_tool, parameters.output_tools)),
            "output_object": parameters.output_object,
            "instructions": [part.content for part in parameters.instruction_parts or ()],
        },
        schema_names=("tools", "output_tools", "output_object"),
    )
    known_entries = history_update.get_entries_by_message_id() if history_update else {}
    entries = [known_entries.get(id(message)) or _encode_message(message) for message in params.messages]
    return b"".join((msgspec.json.encode(configuration)[:-1], b',"messages":[', ",".join(entries).encode(), b"]}"))


def _describe_tool(tool: ToolDefinition) -> dict[str, object]:
    return {"name": tool.name, "description": tool.description, "parameters": tool.parameters_json_schema}


def _encode_message(message: ModelMessage) -> str:
    try:
        return encode_entry(message)
    except InvalidValue:  # It holds an object that has no JSON, for example in its metadata.
        return msgspec.json.encode(describe_arguments({"message": message})["message"]).decode()
