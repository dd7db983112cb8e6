"""Converts a client's text or JSON to the answer of a request to a person."""

from dataclasses import dataclass
from typing import Any

from raybus.actors.errors import InvalidValue
from raybus.actors.messages import Message
from raybus.client.validation import parse_fields
from raybus.web.openapi import build_message_schema
from raybus.web.protocols.message_mapping import find_text_field, parse_data
from raybus.web.protocols.tasks import InputRequest


@dataclass(frozen=True)
class Answer:
    """A valid answer to `request`, which has not been sent."""

    request: InputRequest
    topic: str
    payload: dict[str, Any]


def build_answer_schemas(request: InputRequest) -> dict[str, dict[str, Any]]:
    """Return the JSON Schema of each topic that is valid as an answer."""
    return {
        topic: build_message_schema(message_type) if message_type else {"type": "object"}
        for topic, message_type in request.answer_types.items()
    }


def parse_answer(request: InputRequest, content: object, topic: object = None) -> Answer:
    """Return `content`, a string or a JSON object, as an answer to `request`.

    Raises `InvalidValue` unless `content` is valid for `topic` or, without `topic`, for exactly one answer type.
    """
    topics = [candidate for candidate in request.answer_types if topic in (None, candidate)]
    if not topics:
        raise InvalidValue(f"topic must be {' or '.join(request.answer_types)}, got {topic!r:.80}.")
    answers, errors = [], []
    for candidate in topics:
        try:
            answers.append(Answer(request, candidate, parse_payload(request.answer_types[candidate], content)))
        except InvalidValue as error:
            errors.append(str(error))
    if len(answers) > 1:
        valid_topics = " and ".join(answer.topic for answer in answers)
        raise InvalidValue(f'The answer is valid as {valid_topics}. Name one as "topic" in its metadata.')
    if not answers:
        raise InvalidValue("\n".join(errors))
    return answers[0]


def parse_payload(message_type: type[Message] | None, content: object) -> dict[str, Any]:
    """Return the fields in `content`, which are validated unless `message_type` is `None`. Raises `InvalidValue`."""
    if isinstance(content, str):
        content = _parse_answer_text(message_type, content)
    if not isinstance(content, dict):
        raise InvalidValue(f"An answer must be a JSON object, got {content!r:.80}.")
    if message_type is not None:
        parse_data([message_type], content)
    return content


def _parse_answer_text(message_type: type[Message] | None, text: str) -> dict[str, Any]:
    fields = message_type.model_fields if message_type else {}
    field_name = find_text_field(message_type) if message_type else None
    # The text "no" must not fill an optional `reason` and leave `approved` at its default.
    if field_name is not None and (fields[field_name].is_required() or len(fields) == 1):
        return {field_name: text}
    try:
        return parse_fields(text.encode())
    except InvalidValue:
        example = ", ".join(f'"{name}": ...' for name in fields)
        raise InvalidValue(f"The answer must be a JSON object, as in {{{example}}}, got {text!r:.80}.") from None
