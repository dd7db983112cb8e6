"""The frame format: a four-byte length, then a batch as a msgpack array. A length of zero closes the connection."""

import struct
from collections.abc import Callable, Iterator
from typing import Any

import msgspec

MAX_FRAME_BYTES = 1 << 30
"""The maximum size of a frame's body, and therefore of one item."""
SPLIT_THRESHOLD_BYTES = 256 << 10
"""A frame ends with the item that reaches this size. A larger one would leave the CPU's cache while it is copied."""

_LENGTH_PREFIX = struct.Struct("!I")
CLOSE_FRAME = _LENGTH_PREFIX.pack(0)

_HEADER = struct.Struct("!IBI")
"""The length prefix, and the header of a msgpack array with a 32-bit item count."""
_ARRAY_32_MARKER = 0xDD

_encode_into = msgspec.msgpack.Encoder().encode_into

InvalidItemHandler = Callable[[msgspec.Raw, msgspec.ValidationError], Any]
"""Returns the replacement for an item that fails validation, or raises the error to close the connection."""


class ProtocolError(ConnectionError):
    """The data violates the transport protocol, so the connection must be closed."""


def encode_frame(items: Iterator[Any]) -> bytearray | None:
    """Consume and encode one frame's worth of `items`. Return `None` if there are none.

    Raises `ProtocolError` if the frame exceeds `MAX_FRAME_BYTES`.
    """
    frame, item_count = bytearray(_HEADER.size), 0
    for item in items:
        _encode_into(item, frame, -1)
        item_count += 1
        if len(frame) >= SPLIT_THRESHOLD_BYTES:
            break
    if not item_count:
        return None
    body_size = len(frame) - _LENGTH_PREFIX.size
    if body_size > MAX_FRAME_BYTES:
        raise _make_size_error(body_size)
    _HEADER.pack_into(frame, 0, body_size, _ARRAY_32_MARKER, item_count)
    return frame


def _make_size_error(size_bytes: int) -> ProtocolError:
    return ProtocolError(f"a frame of {size_bytes:,} bytes exceeds the limit of {MAX_FRAME_BYTES:,} bytes")


class FrameDecoder:
    """Decodes batches of `item_type` from a byte stream, regardless of its chunk boundaries."""

    def __init__(self, item_type: Any, on_invalid_item: InvalidItemHandler | None = None) -> None:
        self._item_type = item_type
        self._on_invalid_item = on_invalid_item
        self._decode = msgspec.msgpack.Decoder(list[item_type]).decode
        self._buffer = bytearray()

    def feed(self, data: bytes) -> Iterator[list[Any] | None]:
        """Yield each batch that `data` completes, and `None` for a close frame. Raises `ProtocolError`."""
        buffer = self._buffer
        buffer += data
        while len(buffer) >= _LENGTH_PREFIX.size:
            (body_size,) = _LENGTH_PREFIX.unpack_from(buffer)
            if body_size > MAX_FRAME_BYTES:
                raise _make_size_error(body_size)
            frame_end = _LENGTH_PREFIX.size + body_size
            if len(buffer) < frame_end:
                return
            try:
                try:
                    batch = self._decode(memoryview(buffer)[_LENGTH_PREFIX.size : frame_end]) if body_size else None
                except msgspec.ValidationError:
                    body = buffer[_LENGTH_PREFIX.size : frame_end]
                    batch = [self._decode_item(item) for item in msgspec.msgpack.decode(body, type=list[msgspec.Raw])]
            except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
                raise ProtocolError(f"a frame cannot be decoded: {str(error)[:200]!r}") from None
            del buffer[:frame_end]
            yield batch

    def _decode_item(self, encoded: msgspec.Raw) -> Any:
        try:
            return msgspec.msgpack.decode(encoded, type=self._item_type)
        except msgspec.ValidationError as error:
            if self._on_invalid_item is None:
                raise
            return self._on_invalid_item(encoded, error)
