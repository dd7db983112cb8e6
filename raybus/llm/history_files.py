"""Moves the data of a history's large files into blobs, and back. A placeholder replaces it in the message's JSON."""

import re
from base64 import b64encode
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any, Final

from pydantic_ai.messages import BinaryContent, ModelMessage

from raybus.actors.blob import Blob, get_blob_id, get_local_content
from raybus.actors.errors import InvalidValue

_MIN_BLOB_BYTES: Final = 16 * 2**10
_PLACEHOLDER_PREFIX: Final = b"raybus-blob:"
"""Its length is a multiple of 3, so the base64 of every placeholder starts with the base64 of this prefix."""
_PLACEHOLDER: Final = re.compile(_PLACEHOLDER_PREFIX + rb"[0-9a-f]{64}:(\d{1,10})")
_ENCODED_PREFIX: Final = b64encode(_PLACEHOLDER_PREFIX).decode()


class _UnloadedFile:
    """Mixed into the class of a file whose data is only in the journal, so that the placeholder reaches no model."""

    blob: Blob
    loaded_type: type[BinaryContent]

    @property
    def data(self) -> bytes:
        raise RuntimeError(
            "The data of this file is in the journal. Call `await history.load_files()` before reading "
            "history.messages."
        )

    def __repr__(self) -> str:
        return f"{self.loaded_type.__name__}(data={self.blob!r}, media_type={vars(self)['media_type']!r})"

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(self) == vars(other)

    __hash__ = None  # type: ignore[assignment]


@cache
def _get_unloaded_type(loaded_type: type[BinaryContent]) -> Any:
    return type(loaded_type.__name__, (_UnloadedFile, loaded_type), {"loaded_type": loaded_type})


def _list_files(message: ModelMessage) -> list[BinaryContent]:
    pending: list[Any] = [getattr(part, name, None) for part in message.parts for name in ("content", "audio")]
    for value in pending:
        if isinstance(value, list | tuple | dict):
            pending += value.values() if isinstance(value, dict) else value
    return [value for value in pending if isinstance(value, BinaryContent)]


def has_placeholder(entry: str) -> bool:
    """Return False if the JSON `entry` certainly has no placeholder."""
    return _ENCODED_PREFIX in entry


def may_have_large_file(entry: str, *, has_blobs: bool) -> bool:
    """Return False if the JSON `entry` certainly has no large file, whether inline or as a placeholder."""
    return (has_blobs and has_placeholder(entry)) or (len(entry) >= _MIN_BLOB_BYTES and '"kind":"binary"' in entry)


def count_placeholders(message: ModelMessage) -> int:
    return sum(file.data.startswith(_PLACEHOLDER_PREFIX) for file in _list_files(message))


def restore_files(message: ModelMessage, blobs: Mapping[str, Blob]) -> None:
    """Replace the placeholders in a newly decoded `message` by their data, or mark their files as unloaded."""
    for file in _list_files(message):
        if not file.data.startswith(_PLACEHOLDER_PREFIX):
            continue
        if (blob := blobs.get(file.data.decode("latin-1"))) is None:
            if (match := _PLACEHOLDER.fullmatch(file.data)) and int(match[1]) >= _MIN_BLOB_BYTES:
                raise InvalidValue(
                    "This History has entries that refer to files which it does not hold. To copy a history, use "
                    "history.model_copy(deep=True) or assign its messages, not History(entries=...)."
                )
            continue
        if (content := get_local_content(blob)) is None:
            loaded_type: type = type(file)
            vars(file)["blob"], file.__class__ = blob, _get_unloaded_type(loaded_type)
        else:
            file.data = content
            file.__post_init__()  # Recognizes an identifier that was derived from the data.


class FileExtractor:
    """Creates the blobs for one update of a history, whose files so far are `earlier_blobs`."""

    def __init__(self, earlier_blobs: Mapping[str, Blob]) -> None:
        self.files: dict[str, Blob] = {}
        """The blobs of the updated history, by placeholder."""
        self._blobs_by_content_id = {id(get_local_content(blob)): blob for blob in earlier_blobs.values()}

    @contextmanager
    def replace_files(self, message: ModelMessage) -> Iterator[list[tuple[str, Blob]]]:
        """Within the block, the large files in `message` have placeholders. Yields each placeholder with its blob."""
        # The blobs are found first, since a file can occur twice.
        blobs = [(file, blob) for file in _list_files(message) if (blob := self._get_blob(file)) is not None]
        originals = [(file, type(file), vars(file).copy(), file.identifier) for file, _ in blobs]
        placeholders = [(_PLACEHOLDER_PREFIX.decode() + get_blob_id(blob), blob) for _, blob in blobs]
        try:
            for (file, file_type, _, identifier), (placeholder, _) in zip(originals, placeholders, strict=True):
                file.__class__ = getattr(file_type, "loaded_type", file_type)
                vars(file).pop("blob", None)
                vars(file).update(data=placeholder.encode(), _identifier=identifier)
            yield placeholders
        finally:
            for file, file_type, attributes, _ in originals:
                file.__class__ = file_type
                vars(file).update(attributes)

    def _get_blob(self, file: BinaryContent) -> Blob | None:
        if isinstance(file, _UnloadedFile):
            return file.blob
        # Data that looks like a placeholder becomes a blob too, so that it is never taken for one.
        if len(file.data) < _MIN_BLOB_BYTES and not file.data.startswith(_PLACEHOLDER_PREFIX):
            return None
        return self._blobs_by_content_id.get(id(file.data)) or Blob.from_bytes(file.data)
