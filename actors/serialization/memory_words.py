"""Records the machine words of live objects, and compares many of them at once. It never writes to memory.

A Python loop over cached objects waits for one cache miss after another, and increments the reference count of all
that it reads. NumPy gathers the same words with overlapping misses, in a tenth of the time.
"""

import ctypes
import struct
import sys
from collections.abc import Callable, Iterable
from functools import cache
from typing import Final

WORD_BYTES: Final = tuple.__itemsize__

_WORD_FORMAT: Final = "Q" if struct.calcsize("Q") == WORD_BYTES else "I"
_pack_pair: Final = struct.Struct(2 * _WORD_FORMAT).pack
_MIN_GATHERED_BYTES: Final = 64 * WORD_BYTES
"""A shorter record is compared without NumPy, so that a process with no large collection never imports it."""

# Both views begin at the second word of the address space, because NumPy replaces a null pointer.
_bytes: Final = memoryview((ctypes.c_char * (sys.maxsize + 1 - WORD_BYTES)).from_address(WORD_BYTES)).cast("B")
_words: Final = _bytes.cast(_WORD_FORMAT).toreadonly()


def read_bytes(address: int, length: int) -> bytes:
    """Return the `length` bytes at `address`, which must be within a live object."""
    return _bytes[address - WORD_BYTES : address - WORD_BYTES + length].tobytes()


def record_words(addresses: Iterable[int]) -> bytes:
    """Return the index and the value of the word at each of `addresses`. Such records may be concatenated."""
    return b"".join([_pack_pair(index := address // WORD_BYTES - 1, _words[index]) for address in addresses])


def have_words_changed(record: bytes | bytearray) -> bool:
    """Return whether a word differs from `record`. The caller must have kept the objects that contain them alive."""
    if len(record) < _MIN_GATHERED_BYTES:
        values = memoryview(record).cast(_WORD_FORMAT)
        return [_words[index] for index in values[::2]] != values[1::2].tolist()
    return _build_bulk_comparison()(record)


@cache
def _build_bulk_comparison() -> Callable[[bytes | bytearray], bool]:
    from numpy import frombuffer, intp

    words = frombuffer(_words, intp)
    word_type, gather_words = words.dtype, words.take

    def compare_words(record: bytes | bytearray) -> bool:
        pairs = frombuffer(record, word_type)
        return gather_words(pairs[::2]).tobytes() != pairs[1::2].tobytes()

    return compare_words
