"""The stored form of a session's LangGraph threads, in which each item of a list is stored once."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import msgspec
from pydantic import BaseModel


class CancelledRun(BaseModel):
    """The records of the nodes that a cancelled `run_graph` had finished, in order. The first one has its input."""

    thread: str
    items_hash: str
    """Identifies the stored items that `records` can refer to."""
    records: list[str]


class Checkpoints(BaseModel):
    """LangGraph threads, for a field of a `State`. `run_graph(..., checkpoints=)` reads and extends it.

    The threads are in flat dicts of text, so that the journal stores only the entries that a turn has changed.
    """

    checkpoints: dict[str, str] = {}
    """Each `StoredCheckpoint` as JSON, by its `CheckpointKey`, oldest first."""
    writes: dict[str, str] = {}
    """The pending writes of a checkpoint, by its `CheckpointKey`: one `StoredWrite` in each line."""
    items: dict[str, str] = {}
    """The encoded values of channels, by `SERIES.NUMBER`."""
    cancelled_runs: list[CancelledRun] = []
    """What the next `run_graph` on each thread adds to it first."""


class CheckpointKey(NamedTuple):
    thread: str
    namespace: str
    id: str

    def encode(self) -> str:
        return encode_struct(self)


class StoredChannel(msgspec.Struct, array_like=True):
    """The value of a channel: the items of `series` whose numbers are in `ranges`."""

    series: str
    ranges: list[tuple[int, int]]
    is_list: bool
    """If false, the value is the only item."""

    def list_numbers(self) -> list[int]:
        return [number for start, stop in self.ranges for number in range(start, stop)]

    def list_keys(self) -> list[str]:
        return [f"{self.series}.{number}" for number in self.list_numbers()]


class StoredCheckpoint(msgspec.Struct, array_like=True):
    parent_id: str | None
    checkpoint: str
    """The encoded checkpoint, without its channels' values."""
    metadata: str
    channels: dict[str, StoredChannel]


class StoredWrite(msgspec.Struct, array_like=True):
    task_path: str
    task_id: str
    index: int
    channel: str
    value: str


decode_key = msgspec.json.Decoder(CheckpointKey).decode
decode_checkpoint = msgspec.json.Decoder(StoredCheckpoint).decode
_decode_writes = msgspec.json.Decoder(StoredWrite).decode_lines


def encode_struct(value: object) -> str:
    return msgspec.json.encode(value).decode()


def list_keys(store: Checkpoints) -> list[CheckpointKey]:
    """Return the keys of all checkpoints, newest first. The order does not depend on any host's clock."""
    return list(map(decode_key, reversed(list(store.checkpoints))))


def find_checkpoint(store: Checkpoints, key: CheckpointKey) -> StoredCheckpoint | None:
    text = store.checkpoints.get(key.encode())
    return None if text is None else decode_checkpoint(text)


def iterate_ancestors(store: Checkpoints, key: CheckpointKey) -> Iterator[tuple[CheckpointKey, StoredCheckpoint]]:
    """Yield the checkpoint under `key`, and then its ancestors."""
    while (stored := find_checkpoint(store, key)) is not None:
        yield key, stored
        key = key._replace(id=stored.parent_id or "")


def list_writes(store: Checkpoints, key: CheckpointKey) -> list[StoredWrite]:
    """Return a checkpoint's writes in LangGraph's order. Only one with a negative index replaces an earlier one."""
    writes: dict[tuple[str, int], StoredWrite] = {}
    for write in _decode_writes(store.writes.get(key.encode(), "")):
        if write.index < 0 or (write.task_id, write.index) not in writes:
            writes[write.task_id, write.index] = write
    return sorted(writes.values(), key=lambda write: (write.task_path, write.task_id, write.index))


def match_texts(
    store: Checkpoints, series: str, texts: Sequence[str], previous: StoredChannel | None
) -> tuple[list[tuple[int, int]], dict[str, str]]:
    """Return the ranges of a channel that has `texts`, and the items to add for those that `previous` lacks."""
    old_numbers = previous.list_numbers() if previous else []
    old_texts = [store.items[key] for key in previous.list_keys()] if previous else []
    old_indexes = dict(zip(reversed(old_texts), range(len(old_texts) - 1, -1, -1), strict=True))
    numbers, new_items, cursor, new_number = [], {}, 0, max(old_numbers, default=-1)
    for text in texts:
        # Matching only forwards keeps the ranges few, even if the list has many equal items.
        index = cursor if cursor < len(old_texts) and old_texts[cursor] == text else old_indexes.get(text, -1)
        if index >= cursor:
            numbers.append(old_numbers[index])
            cursor = index + 1
            continue
        new_number += 1
        while f"{series}.{new_number}" in store.items:  # Another branch of the thread has this number.
            new_number += 1
        new_items[f"{series}.{new_number}"] = text
        numbers.append(new_number)
    return build_ranges(numbers), new_items


def build_ranges(numbers: Sequence[int]) -> list[tuple[int, int]]:
    """Return the start and stop of each run of consecutive `numbers`."""
    ranges, start = [], 0
    for index in range(1, len(numbers) + 1):
        if index == len(numbers) or numbers[index] != numbers[index - 1] + 1:
            ranges.append((numbers[start], numbers[index - 1] + 1))
            start = index
    return ranges


def delete_checkpoints(store: Checkpoints, keys: Iterable[CheckpointKey]) -> None:
    """Delete the checkpoints under `keys`, their writes, and the items that no other checkpoint has."""
    unused_numbers: defaultdict[str, set[int]] = defaultdict(set)
    for key in keys:
        store.writes.pop(key.encode(), None)
        for channel in decode_checkpoint(store.checkpoints.pop(key.encode())).channels.values():
            unused_numbers[channel.series].update(channel.list_numbers())
    for text in store.checkpoints.values() if unused_numbers else ():
        for channel in decode_checkpoint(text).channels.values():
            if numbers := unused_numbers.get(channel.series):
                numbers.difference_update(channel.list_numbers())
    for series, numbers in unused_numbers.items():
        for number in numbers:
            del store.items[f"{series}.{number}"]
