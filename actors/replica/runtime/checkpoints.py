"""Writes the checkpoints of a turn, and applies them to a state. See `protocol.checkpoints`."""

import json
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import fields, is_dataclass
from functools import reduce
from typing import Any, NamedTuple, cast

from pydantic import BaseModel

from raybus.actors.agents.context import Context
from raybus.actors.protocol.checkpoints import TEXT_IDENTITY, CheckpointEntry
from raybus.actors.protocol.step_records import StepRecord
from raybus.actors.protocol.wire import WriteCheckpoint
from raybus.actors.replica.runtime.handler_runtime import HandlerRuntime
from raybus.actors.replica.turn_blobs import store_turn_blobs
from raybus.actors.serialization import get_codec
from raybus.actors.serialization.fingerprint import PRIMITIVE_TYPES

_StatePath = tuple[str | int, ...]
"""The field names, keys and indexes that lead from a state to a value in it."""


class CancelledProgress(NamedTuple):
    """What a cancelled turn has left for one checkpoint."""

    entries: list[bytes]
    """The JSON of each model that was appended."""
    text: str
    """The text that was streamed after the last of them."""
    once_records: list[StepRecord]
    """The records of the turn's `once` steps, none of which is running any more."""
    step_records: Mapping[str, bytes]
    """All of the turn's records as they were stored when its finalization started, by key."""


FINALIZERS: dict[str, Callable[[Any, CancelledProgress], object]] = {}
"""By a name that journals store. Each takes a committed value, or `None` if it is absent, and returns the new value."""


class Checkpoint:
    """Journals the progress towards a new version of one value in the turn's state."""

    def __init__(self, runtime: HandlerRuntime, key: str) -> None:
        self._runtime = runtime
        self._key = key
        self._entry_count = 0
        self._is_truncated = False

    async def append_entry(self, identity: str, entry: BaseModel) -> None:
        """Append `entry`, without waiting for the journal. An entry that exceeds `max_bytes` ends the checkpoint."""
        runtime, codec = self._runtime, get_codec(type(entry))
        value, max_bytes = codec.dump(entry), runtime.request.max_bytes
        if max_bytes is not None and len(value) > max_bytes:
            self._is_truncated = True
        if self._is_truncated:
            return
        if codec.find_blobs is not None and (blob_contents := codec.find_blobs(entry)):
            await store_turn_blobs(runtime.turn, blob_contents)
        runtime.send(
            WriteCheckpoint(runtime.request.lease, self._key, self._entry_count, CheckpointEntry(identity, value))
        )
        self._entry_count += 1

    def stream_text(self, text: str) -> None:
        """Stream `text` as `ctx.stream` does, and keep it until the next entry."""
        self._runtime.stream(text, "" if self._is_truncated else self._key)

    def discard_text(self) -> None:
        """Discard the text since the last entry."""
        self._runtime.send(WriteCheckpoint(self._runtime.request.lease, self._key, self._entry_count - 1, None))


def open_checkpoint(ctx: Context, value: BaseModel, finalizer_name: str) -> Checkpoint | None:
    """Return a new checkpoint for `value`, or `None` if that object is not in the turn's state."""
    runtime = cast(HandlerRuntime, ctx._runtime)
    if runtime.state is None or runtime.is_observer or (path := _find_path(runtime.state, value)) is None:
        return None
    occurrence = runtime.root_frame.count_occurrence((finalizer_name, path))
    return Checkpoint(runtime, json.dumps([finalizer_name, path, occurrence], separators=(",", ":")))


def apply_checkpoints(
    state: BaseModel,
    checkpoints: Mapping[str, Sequence[CheckpointEntry]],
    once_records: list[StepRecord],
    step_records: Mapping[str, bytes],
) -> None:
    """Update `state` with the finalizer of each checkpoint. One whose container `state` lacks is skipped."""
    for key, entries in checkpoints.items():
        finalizer_name, (*container_path, label), _ = json.loads(key)
        container = reduce(_get_child, container_path, cast(Any, state))
        current_value = _get_child(container, label)
        if current_value is None and not (isinstance(container, dict) or label in dict(_iter_children(container))):
            continue
        values = [entry.value for entry in entries if entry.identity != TEXT_IDENTITY]
        text = entries[-1].value.decode() if entries[-1].identity == TEXT_IDENTITY else ""
        new_value = FINALIZERS[finalizer_name](
            current_value, CancelledProgress(values, text, once_records, step_records)
        )
        if new_value is current_value:
            continue
        if isinstance(container, dict | list):
            container[label] = new_value
        else:
            setattr(container, label, new_value)


def _iter_children(container: object) -> Iterable[tuple[str | int, object]]:
    if isinstance(container, dict):
        return ((key if type(key) is int else str(key), child) for key, child in container.items())
    if isinstance(container, list | tuple):
        return enumerate(container)
    if is_dataclass(container):
        return ((field.name, getattr(container, field.name)) for field in fields(container))
    return vars(container).items() if isinstance(container, BaseModel) else ()


def _get_child(container: object, label: str | int) -> Any:
    return next((child for child_label, child in _iter_children(container) if child_label == label), None)


def _find_path(state: BaseModel, value: object) -> _StatePath | None:
    """Search breadth first, since the value is nearly always a field of the state itself."""
    queue: deque[tuple[_StatePath, object]] = deque([((), state)])
    while queue:
        path, container = queue.popleft()
        for label, child in _iter_children(container):
            if child is value:
                return (*path, label)
            if type(child) not in PRIMITIVE_TYPES:
                queue.append(((*path, label), child))
    return None
