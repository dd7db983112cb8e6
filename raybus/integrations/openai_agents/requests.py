"""A model request of the SDK and its response, as the arguments and the record of a step."""

import json
import re
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, cast

import msgspec
from agents import (
    AgentOutputSchemaBase,
    FunctionTool,
    Handoff,
    HostedMCPTool,
    ModelResponse,
    ModelSettings,
    ModelTracing,
    Tool,
    TResponseInputItem,
)
from agents.usage import deserialize_usage, serialize_usage
from openai._models import construct_type
from openai.types.responses import ResponseOutputItem, ResponsePromptParam
from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from raybus.actors.serialization.arguments import describe_arguments
from raybus.model_calls.metering import BYTES_PER_TOKEN
from raybus.model_calls.records import encode_json, join_surrogate_pairs

_TRANSPORT_SETTINGS = frozenset({"extra_headers", "extra_query", "retry", "timeout"})
_RESPONSE_FIELDS = ("response_id", "request_id", "raw_usage", "checkpoint_reason", "end_turn")
_ENCODED_CONTENT = re.compile(r'"(?:image_url|file_data|encrypted_content|data)":"[^"]*"')
"""A field whose length does not indicate its token count."""
_TOKENS_PER_ENCODED_CONTENT = 1000


@dataclass
class ModelRequest:
    """The arguments of `Model.get_response`."""

    system_instructions: str | None
    input: str | list[TResponseInputItem]
    model_settings: ModelSettings
    tools: list[Tool]
    output_schema: AgentOutputSchemaBase | None
    handoffs: list[Handoff[Any, Any]]
    tracing: ModelTracing
    previous_response_id: str | None = None
    conversation_id: str | None = None
    prompt: ResponsePromptParam | None = None

    def get_arguments(self) -> dict[str, Any]:
        """Return the arguments by name."""
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def has_hosted_mcp(self) -> bool:
        """Return whether the provider can call an MCP server while it responds."""
        return any(isinstance(tool, HostedMCPTool) for tool in self.tools)

    @cached_property
    def input_json(self) -> str:
        """The conversation."""
        return encode_json(to_jsonable_python(self.input, serialize_unknown=True))

    @cached_property
    def configuration(self) -> dict[str, Any]:
        """What the request has beyond the conversation, without secrets."""
        schema = self.output_schema
        configuration = {
            "settings": {
                field.name: value
                for field in fields(self.model_settings)
                if field.name not in _TRANSPORT_SETTINGS
                and (value := getattr(self.model_settings, field.name)) is not None
            },
            "tools": [*map(_describe_tool, self.tools), *map(_describe_handoff, self.handoffs)],
            "output_schema": None if schema is None or schema.is_plain_text() else schema.json_schema(),
            "prompt": self.prompt,
            "previous_response_id": self.previous_response_id,
            "conversation_id": self.conversation_id,
            "instructions": [self.system_instructions] if self.system_instructions else [],
        }
        return describe_arguments(configuration, schema_names=("tools", "output_schema"))

    def encode_arguments(self, model_name: str, agent_name: str) -> bytes:
        """Return the JSON for `Run.list_steps`. The conversation is last, so that the next request extends it."""
        prefix = msgspec.json.encode({"model": model_name, "agent": agent_name, **self.configuration})[:-1]
        return b"".join((prefix, b',"messages":', self.input_json.encode(), b"}"))

    def estimate_tokens(self) -> int:
        """Estimate the input tokens."""
        text, encoded_count = _ENCODED_CONTENT.subn("", self.input_json)
        byte_count = len(text.encode()) + len(msgspec.json.encode(self.configuration))
        return byte_count // BYTES_PER_TOKEN + encoded_count * _TOKENS_PER_ENCODED_CONTENT


def _describe_tool(tool: Tool) -> dict[str, object]:
    if isinstance(tool, FunctionTool):
        return {"name": tool.name, "description": tool.description, "parameters": tool.params_json_schema}
    return {"name": tool.name}  # The configuration of a hosted tool can contain credentials.


def _describe_handoff(handoff: Handoff[Any, Any]) -> dict[str, object]:
    return {"name": handoff.tool_name, "description": handoff.tool_description, "parameters": handoff.input_json_schema}


def encode_response(response: ModelResponse, model_name: str) -> str:
    """Return the record of `response`. Raises `InvalidValue` if it has a lone surrogate."""
    output = [
        item.model_dump(by_alias=True, exclude_unset=True, warnings=False) if isinstance(item, BaseModel) else item
        for item in response._ordered_output()
    ]
    record = {"output": output, "usage": serialize_usage(response.usage)}
    record |= {name: value for name in _RESPONSE_FIELDS if (value := getattr(response, name)) is not None}
    text = json.dumps(record, ensure_ascii=False, separators=(",", ":"), default=to_jsonable_python)
    return join_surrogate_pairs(text, model_name, "its output")


def decode_response(text: str) -> ModelResponse:
    """Return the response that `encode_response` stored. As in the OpenAI client, its items are not validated."""
    record = json.loads(text)
    output = [
        cast(ResponseOutputItem, construct_type(value=item, type_=ResponseOutputItem)) for item in record["output"]
    ]
    return ModelResponse._from_provider_output(
        output=output, usage=deserialize_usage(record["usage"]), **{name: record.get(name) for name in _RESPONSE_FIELDS}
    )
