"""Describes a request to a LangChain chat model: its identity, its size and its JSON."""

from collections.abc import Mapping, Sequence
from hashlib import blake2b
from typing import Any

import msgspec
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import BaseMessage

from raybus.actors.serialization.arguments import describe_arguments
from raybus.integrations.langgraph.internals import list_model_parameters
from raybus.model_calls.metering import BYTES_PER_TOKEN
from raybus.model_calls.records import encode_json

_MEDIA_BLOCK_TYPES = frozenset({"image", "image_url", "audio", "input_audio", "video", "file", "document"})
_MEDIA_BLOCK_TOKENS = 1000
"""The estimate for a file, whose length says little about its tokens."""

_encode_json = msgspec.json.Encoder(enc_hook=lambda value: describe_arguments({"": value})[""]).encode


class ModelRequest:
    """A request of `messages` to `model`, with the keyword arguments `options`."""

    def __init__(
        self, model: BaseChatModel, messages: Sequence[BaseMessage], stop: list[str] | None, options: Mapping[str, Any]
    ) -> None:
        parameters = list_model_parameters(model, stop, options)
        tools = parameters.pop("tools", ())
        self._configuration = _encode_json(describe_arguments({"settings": parameters, "tools": tools}, ("tools",)))
        self._messages = list(map(_encode_message, messages))
        conversation, instructions = blake2b(digest_size=16), blake2b(self._configuration, digest_size=16)
        self.input_tokens = len(self._configuration) // BYTES_PER_TOKEN
        for message, data in zip(messages, self._messages, strict=True):
            (instructions if message.type == "system" else conversation).update(data)
            self.input_tokens += estimate_tokens(message, len(data))
        self.conversation_hash = conversation.hexdigest()
        self.configuration_hash = instructions.hexdigest()
        """Covers the system messages, the tools and the settings, which are no part of the request's identity."""

    def encode_arguments(self) -> bytes:
        """The messages come last, so that the next request of a conversation extends these bytes."""
        return b"".join((self._configuration[:-1], b',"messages":[', b",".join(self._messages), b"]}"))


def describe_message(message: BaseMessage) -> dict[str, Any]:
    """Return what a provider receives of `message`."""
    fields, attributes = {"role": message.type, "content": message.content}, vars(message)
    for name in ("name", "tool_calls", "tool_call_id"):
        if attributes.get(name):
            fields[name] = attributes[name]
    return fields


def _encode_message(message: BaseMessage) -> bytes:
    try:
        return _encode_json(describe_message(message))
    except UnicodeEncodeError:
        return encode_json(describe_arguments(describe_message(message))).encode()


def estimate_tokens(message: BaseMessage, size_bytes: int | None = None) -> int:
    """Estimate the tokens of `message`, whose JSON has `size_bytes`."""
    size_bytes = size_bytes or len(_encode_message(message))
    for block in message.content if type(message.content) is list else ():
        if isinstance(block, dict) and block.get("type") in _MEDIA_BLOCK_TYPES:
            size_bytes += _MEDIA_BLOCK_TOKENS * BYTES_PER_TOKEN - len(_encode_json(block))
    return size_bytes // BYTES_PER_TOKEN + 1
