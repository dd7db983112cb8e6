"""Validates the arguments of `System`, and parses the JSON input of the command line and the gateway."""

from codecs import BOM_UTF8
from typing import Any

from raybus.actors.errors import InvalidValue, NotFound
from raybus.actors.messages import Event, Message, State
from raybus.actors.protocol.plan import Plan
from raybus.actors.protocol.schedules import FALLBACK_TOPIC_PREFIX
from raybus.actors.protocol.wire import OutgoingMessage
from raybus.actors.serialization import get_codec, parse_external_json
from raybus.actors.topics import ERROR_PREFIX, check_pattern, check_user_topic, matches_pattern
from raybus.actors.type_hints import is_subclass
from raybus.actors.validation import require_int, suggest_closest
from raybus.client.results import MessageTypes
from raybus.supervision.specs.application import AppSpec


def validate_event(encoded: OutgoingMessage, message_types: MessageTypes) -> None:
    """Validate an encoded `Event` and re-encode it as its topic's class, if `message_types` has that class.

    A payload with inline blobs is only validated. The first turn that passes such a blob on stores it.
    """
    if (message_type := message_types.get(encoded.topic)) is not None:
        codec = get_codec(message_type)
        payload = codec.dump(message := codec.load_strict(encoded.payload))
        if not (codec.find_blobs and codec.find_blobs(message)):
            encoded.payload, encoded.is_unvalidated = payload, False


def require_routed_class(message: object, topic: str, spec: AppSpec) -> None:
    """Raise `TypeError` if no handler, observer or output of the app matches `topic`."""
    patterns = sorted(spec.build_plan().list_input_patterns(observers=True))
    if not any(matches_pattern(pattern, topic) for pattern in patterns):
        hint = suggest_closest(topic, patterns) or f" It takes {', '.join(patterns)}."
        raise TypeError(f"Nothing in the app {spec.name!r} takes a {type(message).__name__} ({topic!r}).{hint}")


def require_state_type(state_type: object) -> None:
    if not is_subclass(state_type, State):
        raise TypeError(f"system.state takes the agent's State subclass last, not {state_type!r:.80}.")


def resolve_pattern(pattern: str | type[Message]) -> str:
    if isinstance(pattern, type) and is_subclass(pattern, Message):
        return pattern.__topic__
    return check_pattern(pattern)  # type: ignore[arg-type]


def validate_limit(limit: int | None) -> int | None:
    return None if limit is None else require_int("limit", limit, minimum=0)


def list_routed_patterns(plan: Plan) -> list[str]:
    """Return the patterns on which a caller can publish."""
    internal_prefixes = (ERROR_PREFIX, FALLBACK_TOPIC_PREFIX, "$")
    return [
        pattern for pattern in plan.list_input_patterns(observers=False) if not pattern.startswith(internal_prefixes)
    ]


def require_routed_topic(topic: str, plan: Plan) -> str:
    """Return `topic` if a caller can publish on it. Raise `NotFound` otherwise."""
    patterns = list_routed_patterns(plan)
    if not any(matches_pattern(pattern, topic) for pattern in patterns):
        hint = suggest_closest(topic, patterns) or f" It takes {', '.join(patterns)}."
        raise NotFound(f"Nothing in the app takes the topic {topic!r:.80}.{hint}")
    return check_user_topic(topic)


def parse_document(data: bytes) -> Any:
    return parse_external_json(data)


def parse_fields(data: bytes) -> dict[str, Any]:
    """Parse a JSON object without a message class. Raise `InvalidValue` if `data` is not one."""
    _require_json_object(data, None)
    fields: dict[str, Any] = parse_document(data)
    return fields


def parse_message(topic: str, message_type: type[Message] | None, data: bytes) -> Message | Event:
    """Parse and validate a message for `topic`. Return an `Event` if `message_type` is None or has another topic."""
    if message_type is not None:
        try:
            message = get_codec(message_type).load_strict(data)
        except InvalidValue:
            _require_json_object(data, message_type)
            raise
        if message_type.__topic__ == topic:
            return message
    return Event(topic=topic, payload=parse_fields(data))


def _require_json_object(data: bytes, message_type: type[Message] | None) -> None:
    if not data.removeprefix(BOM_UTF8).lstrip().startswith(b"{"):
        example = ", ".join(f'"{name}": ...' for name in (message_type.model_fields if message_type else ["field"]))
        name = message_type.__name__ if message_type else "The message"
        raise InvalidValue(f"{name} must be a JSON object, as in {{{example}}}.") from None
