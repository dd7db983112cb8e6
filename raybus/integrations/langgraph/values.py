"""Encodes a graph's values as text, with LangGraph's serializer, and reuses the decoded items of long lists."""

from binascii import a2b_base64, b2a_base64
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from langgraph.checkpoint.serde.base import SerializerProtocol

from raybus.actors.errors import InvalidValue
from raybus.actors.serialization.change_detection import IS_SUPPORTED, Snapshot, find_changed_snapshots, take_snapshot
from raybus.integrations.langgraph.internals import resolve_script_classes


def encode_value(serde: SerializerProtocol, value: object, subject: str) -> str:
    """Return `value` as text. Raises `InvalidValue`, which names `subject`, if `serde` cannot encode it."""
    try:
        encoding, data = serde.dumps_typed(value)
    except TypeError as error:
        raise InvalidValue(
            f"{subject} cannot be stored: {error}. Use values that LangGraph's checkpoint serializer supports."
        ) from None
    return f"{encoding}:{b2a_base64(data, newline=False).decode()}"


def decode_value(serde: SerializerProtocol, text: str) -> Any:
    """The inverse of `encode_value`."""
    encoding, _, data = text.rpartition(":")
    with resolve_script_classes():
        return serde.loads_typed((encoding, a2b_base64(data)))


class DecodedItem(NamedTuple):
    """An item of a stored list, under `key` in `Checkpoints.items`."""

    key: str
    text: str
    value: Any
    snapshot: Snapshot


class ItemCache:
    """The decoded items that a replica keeps with a session's cached state, between turns."""

    def __init__(self) -> None:
        self.items: dict[str, DecodedItem] = {}
        self.memory_bytes = 0


class ItemTracker:
    """Decodes the items that one run loads, and recognizes them later unless they have been modified."""

    def __init__(self, cache: ItemCache) -> None:
        self._cache = cache
        self._reusable_items, cache.items = cache.items, {}
        self._items_by_id: dict[int, DecodedItem] = {}
        self._loaded_items: dict[str, DecodedItem] = {}

    @property
    def has_items(self) -> bool:
        return bool(self._items_by_id)

    def load_items(self, serde: SerializerProtocol, keys: Sequence[str], texts: Mapping[str, str]) -> list[Any]:
        """Return the values under `keys` of `texts`. No value is returned twice."""
        cached_items = [self._reusable_items.pop(key, None) for key in keys]
        values = []
        for key, item in zip(keys, _drop_modified(cached_items), strict=True):
            if item is None or item.text != texts[key]:
                value = decode_value(serde, texts[key])
                if not IS_SUPPORTED or (snapshot := take_snapshot(value)) is None:
                    values.append(value)
                    continue
                item = DecodedItem(key, texts[key], value, snapshot)
            self._loaded_items[key] = self._items_by_id[id(item.value)] = item
            values.append(item.value)
        return values

    def match_items(self, values: Iterable[object]) -> list[DecodedItem | None]:
        """Return, for each of `values`, the loaded item that it is, or None if it is new or modified."""
        return _drop_modified(list(map(self._items_by_id.get, map(id, values))))

    def release_items(self, texts: Mapping[str, str]) -> None:
        """Give the cache the items that are still in `texts`, for the session's next turn."""
        items = self._cache.items | self._reusable_items | self._loaded_items
        self._cache.items = {key: item for key, item in items.items() if key in texts}
        self._cache.memory_bytes = sum([item.snapshot.memory_bytes for item in self._cache.items.values()])


def _drop_modified(items: list[DecodedItem | None]) -> list[DecodedItem | None]:
    modified = find_changed_snapshots([item.snapshot for item in items if item is not None])
    return [None if item is None or item.snapshot in modified else item for item in items] if modified else items
