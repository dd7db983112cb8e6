"""Loads and dumps agent state, preserving the stored fields that only other versions of its class declare."""

from typing import Any, TypeVar

from pydantic import BaseModel
from pydantic_core import to_json

from raybus.actors.protocol.metadata import SEPARATOR
from raybus.actors.serialization.codecs import get_codec, load_untyped
from raybus.actors.serialization.evolution import ObjectNode, Path, UnknownEntry

S = TypeVar("S", bound=BaseModel)


class UnknownFields:
    """Stored fields that a state's classes do not declare.

    Each stays attached to the object that it was loaded for, wherever a handler moves that object. If another instance
    of its class replaces the object in a field or dict, as after `model_copy`, the fields transfer to that instance.
    """

    def __init__(self, entries: list[UnknownEntry]) -> None:
        self._entries = entries

    def format_values(self) -> str:
        """Return the stored values of the unknown fields as text."""
        return repr([fields for _, _, fields in self._entries])

    def restore(self, state: BaseModel, stored: Any) -> None:
        """Add the unknown fields to `stored`, the parsed JSON of `state`."""
        nodes = list(get_codec(type(state)).walk_objects(state, stored))
        by_id = {id(node.value): node for node in nodes}
        owner_ids = {id(entry.value) for entry in self._entries}
        by_path: dict[tuple[type, Path], ObjectNode] = {
            (type(node.value), node.path): node
            for node in nodes
            if node.path is not None and id(node.value) not in owner_ids
        }
        for value, path, fields in self._entries:
            if node := by_id.get(id(value)) or by_path.get((type(value), path)):
                node.stored.update(fields | node.stored)


def load_state(state_type: type[S], data: bytes | None) -> tuple[S, UnknownFields | None]:
    """Decode `data` as a `state_type`, or create the default state if it is `None`.

    Also returns the unknown fields, to pass to `dump_state`. Raises `InvalidValue` if `data` does not match the type.
    """
    if data is None:
        return state_type(), None
    state, entries = get_codec(state_type).load_with_unknown_fields(data)
    return state, UnknownFields(entries) if entries else None


def dump_state(state: BaseModel, unknown_fields: UnknownFields | None) -> bytes:
    """Return the stored form of `state` with `unknown_fields`. Raise `InvalidValue` if it would not round-trip."""
    data = get_codec(type(state)).dump(state)
    if unknown_fields is None:
        return data
    body, separator, trailer = data.partition(SEPARATOR)
    stored = load_untyped(body)
    unknown_fields.restore(state, stored)
    return to_json(stored) + separator + trailer
