"""Encodes a step's result with references to the stored items in it, so that a record does not grow with its thread."""

import copy
import os
from collections.abc import Callable
from dataclasses import replace
from itertools import groupby
from typing import Any

import msgspec
from langchain_core.messages import BaseMessage, RemoveMessage
from langgraph.types import Command, Overwrite, Send

from raybus.actors.serialization import compute_fingerprint
from raybus.integrations.langgraph.checkpoints import StoredChannel, build_ranges
from raybus.integrations.langgraph.run_saver import RunSaver
from raybus.integrations.langgraph.values import DecodedItem, decode_value, encode_value

_MAX_DEPTH = 8
_MARKER_BYTES = 8
_decode_reference = msgspec.json.Decoder(StoredChannel).decode


def _map_lists(value: Any, convert_list: Callable[[list[Any]], list[Any]], depth: int = 0) -> Any:
    """Return a copy of `value` in which `convert_list` has replaced each list, outermost first."""
    value_type, depth = type(value), depth + 1
    if depth > _MAX_DEPTH:
        return value
    if value_type is list or value_type is tuple:  # The serializer loads a tuple as a list.
        return [_map_lists(item, convert_list, depth) for item in convert_list(value)]
    if value_type is dict:
        return {key: _map_lists(item, convert_list, depth) for key, item in value.items()}
    if value_type is Command:
        update, goto = (_map_lists(field, convert_list, depth) for field in (value.update, value.goto))
        return replace(value, update=update, goto=goto)
    if value_type is Overwrite:
        return Overwrite(_map_lists(value.value, convert_list, depth))
    if value_type is Send:
        value = copy.copy(value)
        value.arg = _map_lists(value.arg, convert_list, depth)
    return value


def _get_series(pair: tuple[object, DecodedItem | None]) -> str | None:
    """Return the series of a stored item. A small scalar may be a stored item by coincidence, and counts as new."""
    value, item = pair
    is_new = item is None or not (item.snapshot.containers or (isinstance(value, str) and len(value) > 1))
    return None if is_new or item is None else item.key.partition(".")[0]


def _insert_references(saver: RunSaver, value: object, marker: bytes) -> Any:
    """Replace each run of stored items in the lists of `value` by bytes that start with `marker`."""

    def replace_items(values: list[Any]) -> list[Any]:
        items = saver.tracker.match_items(values)
        if not any(items):
            return values
        replaced: list[Any] = []
        for series, pairs in groupby(zip(values, items, strict=True), _get_series):
            if series is None:
                replaced += (value for value, _ in pairs)
            else:
                ranges = build_ranges([int(item.key[len(series) + 1 :]) for _, item in pairs if item])
                replaced.append(marker + msgspec.json.encode(StoredChannel(series, ranges, True)))
        return replaced

    return _map_lists(value, replace_items) if saver.tracker.has_items else value


def encode_result(saver: RunSaver, value: object, subject: str) -> str:
    """Return `value` as text. Raises `InvalidValue`, which names `subject`, if it cannot be stored."""
    marker = os.urandom(_MARKER_BYTES)  # No data in `value` can be mistaken for a reference.
    return marker.hex() + encode_value(saver.serde, _insert_references(saver, value, marker), subject)


def decode_result(saver: RunSaver, text: str) -> Any:
    """The inverse of `encode_result`, while the thread has the same stored items."""
    marker = bytes.fromhex(text[: 2 * _MARKER_BYTES])

    def load_items(values: list[Any]) -> list[Any]:
        loaded: list[Any] = []
        for value in values:
            if type(value) is bytes and value.startswith(marker):
                keys = _decode_reference(value[_MARKER_BYTES:]).list_keys()
                loaded += saver.tracker.load_items(saver.serde, keys, saver.store.items)
            else:
                loaded.append(value)
        return loaded

    return _map_lists(decode_value(saver.serde, text[2 * _MARKER_BYTES :]), load_items)


def hash_input(saver: RunSaver, value: object) -> str:
    """Return the hash of a graph's or a task's input, without the ids of messages, which are often random."""

    def describe_messages(values: list[Any]) -> list[Any]:
        return list(map(_describe_message, values))

    if isinstance(value, dict):
        value = {key: _describe_message(item) for key, item in value.items()}
    return compute_fingerprint(_map_lists(_insert_references(saver, [value], b""), describe_messages))


def _describe_message(value: object) -> object:
    if not isinstance(value, BaseMessage) or isinstance(value, RemoveMessage):
        return value
    return value.type, value.name, value.content, getattr(value, "tool_calls", None)
