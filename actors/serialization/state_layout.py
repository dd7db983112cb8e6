"""Finds the lists and dicts of a `State` class, and splits its JSON at their items."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, Final

import msgspec
from pydantic import BaseModel

from raybus.actors.pydantic_internals import has_custom_post_init
from raybus.actors.serialization import core_schemas
from raybus.actors.serialization.codecs import get_codec
from raybus.actors.serialization.core_schemas import Schema

_UNCONSTRAINED_KEYS: Final = frozenset(
    {"type", "ref", "metadata", "strict", "fail_fast", "items_schema", "keys_schema", "values_schema"}
)
_USER_CODE_KEYS: Final = ("function", "serialization", "serialization_exclude_if", "custom_init", "post_init")

_decode_object: Final = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_decode_array: Final = msgspec.json.Decoder(list[msgspec.Raw]).decode
_encode_json: Final = msgspec.json.Encoder().encode


class CollectionField(msgspec.Struct, frozen=True):
    """A list, or a dict with string keys, in a state or in a model that is nested in it through fields."""

    path: tuple[str, ...]
    is_dict: bool
    is_cacheable: bool
    """Whether each item loads and dumps independently of the rest of the state, and runs no user code."""


class StateLayout:
    """The collections of the class `state_type`. Use `get_layout`, which caches instances."""

    def __init__(self, state_type: type[BaseModel]) -> None:
        self.state_type = state_type
        self.fields: list[CollectionField] = []
        codec = get_codec(state_type)
        self._definitions = core_schemas.get_definitions(codec.schema)
        self._field_tree = self._add_node(codec.schema, (), not codec.has_fallback_encoding, ()) or {}

    def _add_node(self, node: Schema, path: tuple[str, ...], is_cacheable: bool, ancestors: tuple[type, ...]) -> Any:
        """Return the `CollectionField` at `node`, a dict of such results for a model, or `None`."""
        kind = node["type"]
        is_cacheable = is_cacheable and "serialization" not in node and "function" not in node
        if kind == "definition-ref":
            return self._add_node(self._definitions[node["schema_ref"]], path, is_cacheable, ancestors)
        if kind in core_schemas.WRAPPER_KINDS or kind in ("definitions", "nullable"):
            is_cacheable = is_cacheable and kind != "custom-error" and "on_error" not in node
            return self._add_node(node["schema"], path, is_cacheable, ancestors)
        if kind == "list" or (kind == "dict" and node.get("keys_schema", {}).get("type", "any") in ("str", "any")):
            is_cacheable = is_cacheable and node.keys() <= _UNCONSTRAINED_KEYS and not self._runs_user_code(node)
            self.fields.append(CollectionField(path, kind == "dict", is_cacheable))
            return self.fields[-1]
        if kind != "model" or node.get("root_model") or node["cls"] in ancestors:
            return None
        is_cacheable = is_cacheable and not self._can_read_own_fields(node)
        children = {
            name: self._add_node(
                field["schema"],
                (*path, name),
                is_cacheable and not field.get("serialization_exclude"),
                (*ancestors, node["cls"]),
            )
            for name, field in core_schemas.get_class_fields(node).items()
        }
        return {name: child for name, child in children.items() if child} or None

    def _runs_user_code(self, schema: Schema) -> bool:
        return any(
            any(map(node.get, _USER_CODE_KEYS))
            or node.get("serialization_exclude")
            or node.get("init") is False
            or callable(node.get("discriminator"))
            for node in core_schemas.iterate_nodes(schema, self._definitions)
        )

    def _can_read_own_fields(self, model: Schema) -> bool:
        """Return whether loading or dumping `model` runs user code that has access to more than one of its fields."""
        if model.get("custom_init") or has_custom_post_init(model["cls"]) or model["schema"]["type"] != "model-fields":
            return True
        return any(
            node.get("function", {}).get("type") == "with-info"
            or node.get("serialization", {}).get("is_field_serializer")
            or node.get("serialization_exclude_if")
            or node.get("default_factory_takes_data")
            for node in core_schemas.iterate_nodes(model["schema"], self._definitions)
        )

    def split_json(self, body: bytes) -> tuple[list[bytes], list[list[bytes]]] | None:
        """Return the bytes before, between and after the items of `fields`, and the items of each field.

        An item of a dict includes its key. Returns `None` if `body` cannot be split, as when it contains `NaN`.
        """
        segments: list[bytes] = [b""]
        collections: list[list[bytes]] = []
        try:
            _split_value(body, self._field_tree, segments, collections)
        except (ValueError, RecursionError):
            return None
        if len(collections) == len(self.fields) and join_json(segments, collections) == body:
            return segments, collections
        return None

    def split_changed_json(self, body: bytes, segments: list[bytes]) -> tuple[list[bytes], list[list[bytes]]] | None:
        """Return `split_json(body)`, in half the time if `body` has the earlier `segments` around a single list."""
        prefix, suffix = segments[0], segments[-1]
        if len(segments) == 2 and prefix.endswith(b"[") and body.startswith(prefix) and body.endswith(suffix):
            array = body[len(prefix) - 1 : len(body) - len(suffix) + 1]
            try:
                items = list(map(bytes, _decode_array(array)))
            except (ValueError, RecursionError):
                return self.split_json(body)
            if sum(map(len, items)) + len(items) + 1 == len(array):  # It has no whitespace, and is not empty.
                return segments, [items]
        return self.split_json(body)


def _split_value(data: bytes, tree: Any, segments: list[bytes], collections: list[list[bytes]]) -> None:
    """Append the JSON `data` to `segments` and `collections`. `data` is empty for a field that is absent."""
    if type(tree) is dict:
        members = _decode_object(data) if data[:1] == b"{" else {}
        segments[-1] += b"{" if members else data
        pending_names = list(tree)
        for index, (name, member) in enumerate(members.items()):
            segments[-1] += b"%b%b:" % (b"," if index else b"", _encode_json(name))
            if name in pending_names:
                while (pending_name := pending_names.pop(0)) != name:
                    _split_value(b"", tree[pending_name], segments, collections)
                _split_value(bytes(member), tree[name], segments, collections)
            else:
                segments[-1] += member
        for name in pending_names:
            _split_value(b"", tree[name], segments, collections)
        segments[-1] += b"}" if members else b""
        return
    if data[:1] != (b"{" if tree.is_dict else b"["):
        collections.append([])
        segments.append(data)
        return
    if tree.is_dict:
        collections.append([_encode_json(key) + b":" + item for key, item in _decode_object(data).items()])
    else:
        collections.append(list(map(bytes, _decode_array(data))))
    segments[-1] += data[:1]
    segments.append(data[-1:])


def join_json(segments: list[bytes], collections: list[list[bytes]]) -> bytes:
    """The inverse of `StateLayout.split_json`."""
    parts = [segments[0]]
    for items, segment in zip(collections, segments[1:], strict=True):
        parts += (b",".join(items), segment)
    return b"".join(parts)


get_layout: Final[Callable[[type[BaseModel]], StateLayout]] = lru_cache(maxsize=1024)(StateLayout)
