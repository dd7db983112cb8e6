"""Deltas between the encoded versions of an agent's state, and the reference by which the journal names a version."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import accumulate
from typing import Final

import msgspec
from msgspec import Struct

MIN_VERSIONED_BYTES = 8 * 1024
"""A smaller state is sent and stored whole, which costs less than a delta."""

Delta = list[bytes | tuple[int, int]]
"""The pieces of a version, in order: literal bytes, or the `(start, stop)` of a slice of the previous version."""

_REFERENCE_PREFIX: Final = b"\0"
"""No encoded state begins with it, because JSON cannot."""

_Pieces = list[bytes | range]


class StateVersion(Struct, array_like=True, gc=False, frozen=True):
    """Identifies one version of a state. A chain is a snapshot, at index 0, and the deltas that follow it."""

    chain: int
    index: int
    size: int
    """The length of the encoded state, in bytes."""
    checksum: int
    """A checksum of the state's JSON, for loop detection."""
    chain_bytes: int
    """The cost of reading the chain up to this version."""


_encode: Final = msgspec.msgpack.Encoder().encode
_decode_version: Final = msgspec.msgpack.Decoder(StateVersion).decode


encode_delta: Final = _encode
decode_delta: Final = msgspec.msgpack.Decoder(Delta).decode


def encode_reference(version: StateVersion) -> bytes:
    """Return the value that is stored in place of the state of `version`."""
    return _REFERENCE_PREFIX + _encode(version)


def is_reference(stored: bytes | None) -> bool:
    """Return whether `stored` is a result of `encode_reference`."""
    return stored is not None and stored[:1] == _REFERENCE_PREFIX


def decode_reference(stored: bytes | None) -> StateVersion | None:
    """Return the version that `stored` refers to, or `None` if `stored` is absent or is a whole state."""
    return _decode_version(stored[1:]) if stored and not stored[0] else None


def apply_deltas(base: bytes, deltas: Sequence[Delta]) -> bytes:
    """Return `base` after each of `deltas` in turn. They are merged in pairs, so no intermediate version is built."""
    layers: list[_Pieces] = [[base]]
    layers += ([piece if isinstance(piece, bytes) else range(*piece) for piece in delta] for delta in deltas)
    while len(layers) > 1:
        unpaired = layers[-1:] if len(layers) % 2 else []
        layers = [*map(_merge_layers, layers[::2], layers[1::2]), *unpaired]
    return b"".join(layers[0])  # type: ignore[arg-type]  # Every range has been resolved against `base`.


def _merge_layers(earlier: _Pieces, later: _Pieces) -> _Pieces:
    """Return `later` with each range replaced by the pieces of `earlier` that it covers."""
    offsets = [0, *accumulate(map(len, earlier))]
    merged: _Pieces = []
    for piece in later:
        if isinstance(piece, bytes):
            merged.append(piece)
        elif piece:
            first, last = bisect_right(offsets, piece.start) - 1, bisect_left(offsets, piece.stop) - 1
            merged.append(earlier[first][piece.start - offsets[first] : piece.stop - offsets[first]])
            if last > first:
                merged += earlier[first + 1 : last]
                merged.append(earlier[last][: piece.stop - offsets[last]])
    return merged
