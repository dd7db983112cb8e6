"""The content of Pydantic AI messages without their timestamps and ids, for step identity and token estimates."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields, is_dataclass
from functools import cache
from typing import Any

import msgspec
from pydantic_ai import messages as parts
from pydantic_ai.messages import BinaryContent, FileUrl, ModelMessage, ModelRequest, ModelResponse
from pydantic_ai.models import Model, ModelRequestParameters
from pydantic_ai.settings import ModelSettings

from raybus.actors.serialization import compute_fingerprint
from raybus.model_calls.metering import BYTES_PER_TOKEN

# Journal format 1 hashed `describe_request` and `describe_settings`, so their output must not change.
_UNSENT_FIELDS = frozenset({"timestamp", "tool_call_id", "metadata", "part_kind", "provider_name", "provider_details"})
_TRANSPORT_SETTINGS = frozenset({"timeout", "request_timeout", "max_retries", "extra_headers"})

_CONFIGURATION_PARTS = (
    parts.SystemPromptPart,
    parts.InstructionBaselinePart,
    parts.InstructionDeltaPart,
    parts.ModelSettingsDeltaPart,
    parts.ToolAvailabilityDeltaPart,
    parts.CapabilityPart,
)
"""The parts in which a history holds instructions, system prompts, tool definitions and settings."""
_CONVERSATION_FIELDS = ("part_kind", "content", "tool_name", "args", "outcome", "transcript", "audio")
"""Listed by name, so that a field which a later Pydantic AI adds does not change the identity of a request."""
_CONTENT_INDEX = _CONVERSATION_FIELDS.index("content")

_TOKENS_PER_FILE = 1000

_encode_canonical = msgspec.msgpack.Encoder(enc_hook=compute_fingerprint, order="sorted").encode


_list_sent_fields: Callable[[type], tuple[str, ...]] = cache(
    lambda part_type: tuple(field.name for field in fields(part_type) if field.name not in _UNSENT_FIELDS)
)


def describe_conversation(messages: Sequence[ModelMessage]) -> list[Any]:
    """Return the prompts, responses and tool results in `messages`, which identify a request."""
    return [
        [getattr(part, name, None) for name in _CONVERSATION_FIELDS]
        for message in messages
        for part in message.parts
        if not isinstance(part, _CONFIGURATION_PARTS)
    ]


def hash_conversation(messages: Sequence[ModelMessage]) -> str:
    """Return a hash of `describe_conversation`, which takes no Python code for each value of a tool's JSON."""
    digest = hashlib.sha256()
    for values in describe_conversation(messages):
        content = values[_CONTENT_INDEX]
        # A fingerprint omits the default fields of a file or a URL, to which a later Pydantic AI may add.
        if type(content) is not str and any(map(is_dataclass, content if isinstance(content, list) else [content])):
            values[_CONTENT_INDEX] = [compute_fingerprint(content)]
        try:
            digest.update(_encode_canonical(values))
        except (TypeError, ValueError, OverflowError, RecursionError):
            digest.update(_encode_canonical(compute_fingerprint(values)))
    return digest.hexdigest()


def describe_configuration(messages: Sequence[ModelMessage], parameters: ModelRequestParameters) -> list[Any]:
    """Return what `describe_request` has beyond the conversation."""
    configuration = [part for message in messages for part in message.parts if isinstance(part, _CONFIGURATION_PARTS)]
    return [list(map(_describe_part, configuration)), describe_request((), parameters)]


def describe_argument(value: Any) -> Any:
    """Return an argument of a Pydantic AI operation, with every message in it reduced to its conversation."""
    if isinstance(value, ModelRequest | ModelResponse):
        return describe_conversation([value])
    if isinstance(messages := getattr(value, "messages", None), list):  # A request context.
        return describe_argument(messages)
    if isinstance(value, list | tuple):
        return [describe_argument(item) for item in value]
    if isinstance(value, dict):
        return {key: describe_argument(item) for key, item in value.items()}
    return value


def describe_parts(messages: Sequence[ModelMessage]) -> list[Any]:
    """Return all parts of `messages`, with only the fields that the model reads."""
    return [_describe_part(part) for message in messages for part in message.parts]


def _describe_part(part: object) -> dict[str, Any]:
    return {name: getattr(part, name) for name in _list_sent_fields(type(part))}


def describe_request(messages: Sequence[ModelMessage], parameters: ModelRequestParameters) -> list[Any]:
    """Return all that the model reads: the messages, its instructions, its tools and the output schema."""
    tools = [*parameters.function_tools, *parameters.output_tools]
    return [
        describe_parts(messages),
        [part.content for part in parameters.instruction_parts or ()],
        [(tool.name, tool.description, tool.parameters_json_schema) for tool in tools],
        parameters.native_tools,
        parameters.output_object,
    ]


def describe_settings(model: Model, settings: ModelSettings | None) -> dict[str, Any]:
    """Return the settings of a request to `model` that can affect its response."""
    merged: dict[str, Any] = {**(model.settings or {}), **(settings or {})}
    return {name: value for name, value in merged.items() if name not in _TRANSPORT_SETTINGS}


def estimate_tokens(content: object) -> int:
    """Estimate the token count of text, or of the result of a `describe_` function."""
    return -(-_count_bytes(content) // BYTES_PER_TOKEN)


def estimate_request_tokens(messages: Sequence[ModelMessage], parameters: ModelRequestParameters) -> int:
    """Return `estimate_tokens` of `describe_request`, without building that for `messages`."""
    byte_count = _count_bytes(describe_request((), parameters))
    for message in messages:
        for part in message.parts:
            for name in _list_sent_fields(type(part)):
                if (value := getattr(part, name)) is not None:
                    byte_count += len(name) + _count_bytes(value)
    return -(-byte_count // BYTES_PER_TOKEN)


def _count_bytes(value: object) -> int:
    if isinstance(value, str):
        return len(value) if value.isascii() else len(value.encode(errors="replace"))
    if isinstance(value, BinaryContent | FileUrl):
        return _TOKENS_PER_FILE * BYTES_PER_TOKEN
    if isinstance(value, Mapping):
        return sum(_count_bytes(key) + _count_bytes(item) for key, item in value.items() if item is not None)
    if isinstance(value, list | tuple):
        return sum(map(_count_bytes, value))
    if is_dataclass(value):
        return _count_bytes(vars(value))
    return 0 if value is None else BYTES_PER_TOKEN
