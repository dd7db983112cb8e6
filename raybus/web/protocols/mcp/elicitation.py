"""Presents a request to a person as an elicitation form, and applies the responses."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Final

from mcp import types
from pydantic import ValidationError

from raybus.actors.errors import AlreadyAnswered, InvalidValue
from raybus.actors.messages import Message
from raybus.client.validation import parse_document
from raybus.web.callers import Caller
from raybus.web.openapi import build_message_schema
from raybus.web.protocols.tasks import InputRequest, Task

_TOPIC_KEY: Final = "answer"
"""The form's field that selects one of several answer types. The other keys then have the form `topic.field`."""
_PAYLOAD_KEY: Final = "json"
"""The only field of an answer type whose class this process has not imported."""

_PRIMITIVE_TYPES: Final = ("string", "boolean", "integer", "number")
_FORM_KEYWORDS: Final = (
    "type",
    "title",
    "description",
    "default",
    "enum",
    "minimum",
    "maximum",
    "minLength",
    "maxLength",
)
_FORM_FORMATS: Final = ("date", "date-time", "email", "uri")


@dataclass(frozen=True)
class _FormField:
    schema: dict[str, Any]
    is_required: bool
    is_json: bool
    """Whether the value is entered as JSON text, because a form has only primitive fields."""


def _build_field(schema: dict[str, Any], definitions: dict[str, Any], is_required: bool) -> _FormField:
    """Return the form's field for the JSON Schema of one field of a message."""
    variants = [
        definitions[variant["$ref"].rpartition("/")[2]] if "$ref" in variant else variant
        for variant in schema.get("anyOf", [schema])
        if variant.get("type") != "null"
    ]
    plain_strings = [variant for variant in variants if variant.get("type") == "string" and "enum" not in variant]
    variant: dict[str, Any] = variants[0] if len(variants) == 1 else next(iter(plain_strings), {})
    merged = {key: value for key, value in (variant | schema).items() if value is not None}
    if "const" in merged:
        merged["enum"] = [merged["const"]]
    if merged.get("type") in (("string",) if "enum" in merged else _PRIMITIVE_TYPES):
        keywords = (*_FORM_KEYWORDS, "format") if merged.get("format") in _FORM_FORMATS else _FORM_KEYWORDS
        field_schema = {key: merged[key] for key in keywords if key in merged}
        if merged["type"] == "string" and not isinstance(merged.get("default", ""), str):
            del field_schema["default"]
        return _FormField(field_schema, is_required, is_json=False)
    expected = json.dumps(variant or {"anyOf": variants}, ensure_ascii=False)
    description = f"{schema.get('description', '')} JSON with the schema {expected}".strip()
    return _FormField({"type": "string", "description": description}, is_required, is_json=True)


def _build_fields(message_type: type[Message] | None) -> dict[str, _FormField]:
    if message_type is None:
        return {_PAYLOAD_KEY: _build_field({"type": "object"}, {}, is_required=True)}
    schema = build_object_schema(message_type)
    return {
        name: _build_field(field_schema, schema.get("$defs", {}), name in schema.get("required", ()))
        for name, field_schema in schema.get("properties", {}).items()
    }


def build_object_schema(message_type: type[Message]) -> dict[str, Any]:
    """Return the JSON Schema of `message_type` with its properties at the top level, also if it is recursive."""
    schema = build_message_schema(message_type)
    if "$ref" in schema:
        schema |= schema["$defs"][schema.pop("$ref").rpartition("/")[2]]
    return schema


def _build_form_schema(request: InputRequest) -> dict[str, Any]:
    fields_by_topic = {topic: _build_fields(message_type) for topic, message_type in request.answer_types.items()}
    if len(fields_by_topic) == 1:
        (fields,) = fields_by_topic.values()
    else:
        fields = {_TOPIC_KEY: _FormField({"type": "string", "enum": [*fields_by_topic]}, True, False)} | {
            f"{topic}.{name}": _FormField(field.schema | {"title": f"{topic}: {name}"}, False, field.is_json)
            for topic, topic_fields in fields_by_topic.items()
            for name, field in topic_fields.items()
        }
    return {
        "type": "object",
        "properties": {key: field.schema for key, field in fields.items()},
        "required": [key for key, field in fields.items() if field.is_required],
    }


def build_input_requests(requests: Sequence[InputRequest]) -> types.InputRequests:
    """Return an elicitation for each of `requests`, by the request's id."""
    return {
        request.id: types.ElicitRequest(
            params=types.ElicitRequestFormParams(message=request.text, requested_schema=_build_form_schema(request))
        )
        for request in requests
    }


def _parse_form(request: InputRequest, content: Mapping[str, Any]) -> tuple[dict[str, Any], str]:
    """Return the payload and the topic of the answer in a submitted form. Raises `InvalidValue`."""
    topic, *other_topics = request.answer_types
    if other_topics:
        topic = content.get(_TOPIC_KEY, "")
        if topic not in (topics := [*request.answer_types]):
            raise InvalidValue(f"{_TOPIC_KEY} must be {' or '.join(topics)}, got {topic!r:.80}.")
        other_prefixes = tuple(f"{other_topic}." for other_topic in topics)
        content = {
            key.rpartition(".")[2]: value
            for key, value in content.items()
            if key.rpartition(".")[0] == topic or not (key == _TOPIC_KEY or key.startswith(other_prefixes))
        }
    message_type, payload = request.answer_types[topic], dict(content)
    for name, field in _build_fields(message_type).items():
        if field.is_json and isinstance(text := payload.get(name), str):
            del payload[name]
            if text.strip():
                payload[name] = _parse_json_field(name, text)
    if message_type is not None:
        return payload, topic
    if not isinstance(fields := payload.get(_PAYLOAD_KEY), dict):
        raise InvalidValue(f"{_PAYLOAD_KEY} must be a JSON object, got {fields!r:.80}.")
    return fields, topic


def _parse_json_field(name: str, text: str) -> object:
    try:
        return parse_document(text.encode())
    except InvalidValue:
        raise InvalidValue(f"{name} must be JSON text, got {text!r:.80}. Put a string in double quotes.") from None


async def apply_responses(caller: Caller, task: Task, responses: Mapping[str, object]) -> bool:
    """Answer the open requests of `task` that have a key in `responses`, and return whether a form was dismissed.

    A dismissed request stays open, as does one with an invalid answer, for which `InvalidValue` is raised.
    """
    if not responses:
        return False
    caller.require_approver()
    is_dismissed = False
    for request in await task.list_requests():
        if request.id not in responses:
            continue
        try:
            response = types.ElicitResult.model_validate(responses[request.id])
        except ValidationError:
            raise InvalidValue(
                f'The response to {request.id!r} must be an elicitation result, as in {{"action": "accept", '
                '"content": {...}}, with no nested object in content.'
            ) from None
        with suppress(AlreadyAnswered):
            if response.action == "accept":
                await task.answer(request, *_parse_form(request, response.content or {}))
            elif response.action == "decline":
                await task.decline(request)
            else:
                is_dismissed = True
    return is_dismissed
