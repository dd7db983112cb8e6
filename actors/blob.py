"""`Blob`, the field type for bytes that are stored once and passed by reference."""

import hashlib
import mimetypes
import os
import re
from base64 import b64decode
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, Final, Self, final

from pydantic_core import PydanticSerializationUnexpectedValue, core_schema

from raybus.actors.errors import TooLarge
from raybus.actors.protocol import blob_sources
from raybus.actors.protocol.blobs import MAX_BLOB_BYTES, REFERENCE_KEY, format_blob_id

_INLINE_KEY: Final = "$base64"
_DIGEST_PATTERN = re.compile(r"[0-9a-f]{64}")
_MEDIA_TYPE_SCHEMA: Final = {"anyOf": [{"type": "string"}, {"type": "null"}]}

_is_loading_stored_value: ContextVar[bool] = ContextVar("raybus_is_loading_stored_value", default=False)


@final
class Blob:
    """Up to 256 MiB of immutable bytes, for a field of a message or a state, or for a step's result.

    The bytes are stored once by content, and the value that holds them carries only a reference. Two blobs are equal
    if their content and media type are.
    """

    __slots__ = ("_content", "_digest", "_media_type", "_size")
    _content: bytes | None
    _digest: str
    _media_type: str | None
    _size: int

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise TypeError("Create a Blob with Blob.from_bytes(data) or Blob.from_path(path).")

    @classmethod
    def from_bytes(cls, data: bytes | bytearray | memoryview, media_type: str | None = None) -> Self:
        """Return a blob with a copy of `data`. Raises `TooLarge` if `data` is over 256 MiB."""
        if not isinstance(data, bytes | bytearray | memoryview):
            raise TypeError(f"data must be bytes, got {type(data).__name__}. For text, pass text.encode().")
        if not isinstance(media_type, str | None):
            raise TypeError(f"media_type must be a string such as 'application/pdf', got {media_type!r:.80}.")
        _check_size("data", memoryview(data).nbytes)
        content = bytes(data)
        return cls._create(hashlib.sha256(content).hexdigest(), len(content), media_type, content)

    @classmethod
    def from_path(cls, path: str | os.PathLike[str], media_type: str | None = None) -> Self:
        """Read the file at `path` now. `media_type` defaults to the one that its extension implies.

        Raises `TooLarge` if the file is over 256 MiB, and `OSError` if it cannot be read.
        """
        path = os.fspath(path)
        with open(path, "rb") as file:
            size = os.fstat(file.fileno()).st_size
            _check_size(f"the file {path!r}", size)
            content = file.read(size + 1)
            if len(content) > size:  # A pipe, or a file that is growing.
                content += file.read(MAX_BLOB_BYTES - size)
        guessed_type, compression = mimetypes.guess_type(path)
        return cls.from_bytes(content, media_type or (None if compression else guessed_type))

    @classmethod
    def _create(cls, digest: str, size: int, media_type: str | None, content: bytes | None = None) -> Self:
        blob = object.__new__(cls)
        blob._digest, blob._size, blob._media_type, blob._content = digest, size, media_type, content
        return blob

    @property
    def size(self) -> int:
        """The length of the content in bytes."""
        return self._size

    @property
    def media_type(self) -> str | None:
        """The media type, such as `application/pdf`, or None."""
        return self._media_type

    async def read_bytes(self) -> bytes:
        """Return the content. A blob that was received is read from the journal on each call.

        Raises `NotFound` if it has been deleted, `JournalError` if it is corrupt, and `SystemStopped` if this process
        has no open system.
        """
        if self._content is not None or not self._size:
            return self._content or b""
        return await blob_sources.read_blob(get_blob_id(self))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Blob):
            return NotImplemented
        return (self._digest, self._size, self._media_type) == (other._digest, other._size, other._media_type)

    def __hash__(self) -> int:
        return hash((self._digest, self._media_type))

    def __repr__(self) -> str:
        # Step fingerprints hash this text, so it must not change.
        return f"Blob(sha256={self._digest!r}, size={self._size}, media_type={self._media_type!r})"

    def __deepcopy__(self, memo: object) -> Self:
        return self

    @classmethod
    def __get_pydantic_core_schema__(cls, source: object, handler: object) -> core_schema.CoreSchema:
        return core_schema.no_info_plain_validator_function(
            validate_external_blob,
            serialization=core_schema.plain_serializer_function_ser_schema(encode_reference, when_used="json"),
        )

    @classmethod
    def __get_pydantic_json_schema__(cls, schema: object, handler: Any) -> dict[str, Any]:
        properties: dict[str, Any] = (
            {_INLINE_KEY: {"type": "string", "contentEncoding": "base64"}}
            if handler.mode == "validation"
            else {REFERENCE_KEY: {"type": "string", "description": "SHA-256"}, "size": {"type": "integer"}}
        )
        return {
            "type": "object",
            "properties": properties | {"media_type": _MEDIA_TYPE_SCHEMA},
            "required": list(properties),
            "additionalProperties": False,
        }


def get_blob_id(blob: Blob) -> str:
    """Return the id under which the content of `blob` is stored."""
    return format_blob_id(blob._digest, blob._size)


def get_local_content(blob: Blob) -> bytes | None:
    """Return the content of a blob that this process created, or None for one that was loaded as a reference."""
    return blob._content


async def load_content(blob: Blob) -> Blob:
    """Return an equal blob that has its content in memory. Raises what `Blob.read_bytes` raises."""
    return Blob._create(blob._digest, blob._size, blob._media_type, await blob.read_bytes())


def validate_external_blob(value: object) -> Blob:
    """Accept a `Blob` or inline content. A reference is rejected, since it would give access to another's bytes."""
    if isinstance(value, Blob):
        return value
    inline_form = f'{{"{_INLINE_KEY}": "...", "media_type": "..."}}'
    if isinstance(value, dict) and REFERENCE_KEY in value:
        if _is_loading_stored_value.get() and (blob := _decode_reference(value)) is not None:
            return blob
        raise ValueError(f"a reference to a blob is not accepted as input; send its content as {inline_form}")
    if not (
        isinstance(value, dict)
        and value.keys() <= {_INLINE_KEY, "media_type"}
        and isinstance(value.get(_INLINE_KEY), str)
        and isinstance(value.get("media_type"), str | None)
    ):
        raise ValueError(f"expected Blob.from_bytes(...), or {inline_form} in JSON, got {type(value).__name__}")
    try:
        content = b64decode(value[_INLINE_KEY], validate=True)
    except ValueError as error:
        raise ValueError(f"{_INLINE_KEY} is not valid base64: {error}") from None
    return Blob.from_bytes(content, value.get("media_type"))


def validate_stored_blob(value: object) -> Blob:
    """Like `validate_external_blob`, and also accept a reference. Only for data that raybus itself has encoded."""
    return _decode_reference(value) or validate_external_blob(value)


def validate_stored_model(data: object, validate: Callable[[object], object]) -> object:
    """Accept references while `validate` calls a model's own `__init__`, which uses the class's own schema."""
    token = _is_loading_stored_value.set(True)
    try:
        return validate(data)
    finally:
        _is_loading_stored_value.reset(token)


def _decode_reference(value: object) -> Blob | None:
    match value:
        case {"$blob": str(digest), "size": int(size), "media_type": str() | None as media_type}:
            if _DIGEST_PATTERN.fullmatch(digest) and 0 <= size <= MAX_BLOB_BYTES:
                return Blob._create(digest, size, media_type)
    return None


def encode_reference(blob: object) -> dict[str, object]:
    """Return the JSON form of a `Blob`."""
    if not isinstance(blob, Blob):
        raise PydanticSerializationUnexpectedValue("expected a Blob")
    return {REFERENCE_KEY: blob._digest, "size": blob._size, "media_type": blob._media_type}


def _check_size(subject: str, size: int) -> None:
    if size > MAX_BLOB_BYTES:
        raise TooLarge(
            f"A Blob has at most {MAX_BLOB_BYTES:,} bytes (256 MiB), and {subject} has {size:,}. Split it into "
            "several blobs, or send a path or a URL."
        )
