"""A model conversation that can be stored in a `State`."""

from collections.abc import Mapping, Sequence
from typing import ClassVar

import msgspec
from pydantic import BaseModel
from pydantic_ai.messages import ModelMessage, ModelMessagesTypeAdapter
from pydantic_core import PydanticSerializationError

from raybus.actors.blob import Blob, load_content
from raybus.actors.errors import InvalidValue
from raybus.actors.serialization.change_detection import IS_SUPPORTED, take_snapshot
from raybus.actors.validation import require_int
from raybus.llm import history_files
from raybus.llm.message_cache import DecodedEntry, MessageCache, filter_unchanged


class History(BaseModel):
    """A conversation with a model, for a field of a `State`. `llm.run(..., history=)` reads and extends it."""

    __format_2_fields__: ClassVar[tuple[str, ...]] = ("files",)

    entries: list[str] = []
    """Each message as Pydantic AI's own JSON, which its later versions can read."""
    files: dict[str, Blob] = {}
    """The content of the large files in `entries`, by the placeholder that replaces their data there."""

    @property
    def messages(self) -> list[ModelMessage]:
        """A copy of the messages. Assign to it to change them.

        The `data` of a file of 16 KiB or more raises `RuntimeError` until it is loaded, by `load_files`, `llm.run`
        or `system.state`.
        """
        return _load_messages(self.entries, self.files)

    @messages.setter
    def messages(self, messages: Sequence[ModelMessage]) -> None:
        messages = list(messages)
        _store_messages(self, messages, [None] * len(messages))

    async def load_files(self) -> None:
        """Read the files from the journal, so that `messages` has their data. Raises what `Blob.read_bytes` raises."""
        for placeholder, blob in list(self.files.items()):
            self.files[placeholder] = await load_content(blob)

    async def __preload_blobs__(self) -> None:
        await self.load_files()

    def trim(self, prompts: int) -> None:
        """Keep only the last `prompts` user prompts, the messages that followed them, and the system prompts."""
        prompts, outlines = require_int("prompts", prompts), list(map(_decode_outline, self.entries))
        start_indexes = [index for index, outline in enumerate(outlines) if outline.can_start_conversation()]
        if len(start_indexes) <= prompts:
            return
        start = start_indexes[-prompts]
        *dropped, first = _load_messages(self.entries[: start + 1], self.files)
        system_parts = [part for message in dropped for part in message.parts if part.part_kind == "system-prompt"]
        assert first.kind == "request"
        first.parts = [*system_parts, *first.parts]
        extractor = history_files.FileExtractor(self.files)
        entries = [_encode_with_blobs(0, first, extractor)]
        for entry in self.entries[start + 1 :]:
            if history_files.may_have_large_file(entry, has_blobs=bool(self.files)):
                entries.append(_encode_with_blobs(len(entries), _load_messages([entry], self.files)[0], extractor))
            else:
                entries.append(entry)
        self.entries, self.files = entries, extractor.files


class _PartOutline(msgspec.Struct):
    part_kind: str = ""
    tool_name: str | None = None


class _MessageOutline(msgspec.Struct):
    """The fields of a message that `trim` reads, which decode much faster than the message."""

    parts: list[_PartOutline]

    def can_start_conversation(self) -> bool:
        """Return whether the message can be the first: providers reject a tool result without its call."""
        has_tool_result = any(part.tool_name for part in self.parts)
        return not has_tool_result and any(part.part_kind == "user-prompt" for part in self.parts)


_decode_outline = msgspec.json.Decoder(_MessageOutline).decode


class HistoryUpdate:
    """Decodes `history` as `messages`, and later stores the result of a run without encoding those again.

    Messages that an earlier run has left in `cache` are not decoded again.
    """

    def __init__(self, history: History, cache: MessageCache | None = None) -> None:
        self._history = history
        self._cache = cache = cache or MessageCache()
        self._decoded_entries: list[DecodedEntry] = []
        self.messages: list[ModelMessage] = []
        cached_by_entry = cache.take_messages(history.entries)
        cached = [cached_by_entry.pop(entry, None) for entry in history.entries]
        missing_entries = [entry for entry, decoded in zip(history.entries, cached, strict=True) if decoded is None]
        new_pairs = zip(missing_entries, _load_messages(missing_entries, history.files), strict=True)
        for decoded in cached:
            entry, message = decoded[:2] if decoded else next(new_pairs)
            self.messages.append(message)
            if decoded := decoded or self._track_message(entry, message):
                self._decoded_entries.append(decoded)

    def _track_message(self, entry: str, message: ModelMessage) -> DecodedEntry | None:
        if not IS_SUPPORTED or history_files.may_have_large_file(entry, has_blobs=bool(self._history.files)):
            return None
        snapshot = take_snapshot(message)
        return None if snapshot is None else DecodedEntry(entry, message, snapshot)

    def get_entries_by_message_id(self) -> dict[int, str]:
        """Return the JSON of each of `messages` that has not been modified, by the `id` of the object."""
        return {id(decoded.message): decoded.entry for decoded in filter_unchanged(self._decoded_entries)}

    def commit(self, messages: Sequence[ModelMessage]) -> None:
        """Replace the history by `messages`. Raises `InvalidValue` if one cannot be stored."""
        # A history processor may have modified a message in place.
        unchanged_by_id = {id(decoded.message): decoded for decoded in filter_unchanged(self._decoded_entries)}
        matches = [unchanged_by_id.pop(id(message), None) for message in messages]
        _store_messages(self._history, messages, [decoded and decoded.entry for decoded in matches])
        self._cache.put_messages(list(filter(None, matches)))


def _load_messages(entries: Sequence[str], files: Mapping[str, Blob]) -> list[ModelMessage]:
    messages = _decode_entries(entries)
    for entry, message in zip(entries, messages, strict=True):
        if history_files.has_placeholder(entry):
            history_files.restore_files(message, files)
    return messages


def _decode_entries(entries: Sequence[str]) -> list[ModelMessage]:
    return ModelMessagesTypeAdapter.validate_json(f"[{','.join(entries)}]")


def _store_messages(history: History, messages: Sequence[ModelMessage], known_entries: Sequence[str | None]) -> None:
    extractor = history_files.FileExtractor(history.files)
    history.entries = [
        entry or _encode_with_blobs(index, message, extractor)
        for index, (message, entry) in enumerate(zip(messages, known_entries, strict=True))
    ]
    history.files = extractor.files


def encode_entry(message: ModelMessage) -> str:
    """Return the JSON that a history has for `message`, with placeholders for large files. Raises `InvalidValue`."""
    return _encode_with_blobs(0, message, history_files.FileExtractor({}))


def _encode_with_blobs(index: int, message: ModelMessage, extractor: history_files.FileExtractor) -> str:
    with extractor.replace_files(message) as blobs:
        entry = _encode_message(index, message)
    # A file within a value that loads as plain JSON could not be restored, so it stays inline.
    if blobs and history_files.count_placeholders(_decode_entries([entry])[0]) != len(blobs):
        return _encode_message(index, message)
    extractor.files.update(blobs)
    return entry


def _encode_message(index: int, message: ModelMessage) -> str:
    try:
        return ModelMessagesTypeAdapter.dump_json([message]).decode()[1:-1]
    except PydanticSerializationError as error:
        parts = ", ".join(
            f"{part.part_kind} {getattr(part, 'tool_name', None) or ''}".strip() for part in message.parts
        )
        raise InvalidValue(f"llm.History cannot store messages[{index}] ({parts}): {error}") from None
