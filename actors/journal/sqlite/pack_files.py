"""The format of a pack: a file with several records of one commit, each of which can be erased by itself.

A pack has a 64-bit count, that many entries of a 32-bit offset and a 32-bit size, and then the records. All numbers are
big-endian. The entry of an erased record is zero.
"""

import mmap
import os
import struct
import sys
from collections.abc import Container, Sequence
from contextlib import suppress
from itertools import accumulate
from pathlib import Path
from typing import BinaryIO

MAX_RECORD_COUNT = 4_096

_COUNT_BYTES = 8
_ENTRY = struct.Struct(">II")


def encode_pack(records: Sequence[bytes]) -> bytes:
    """Return the content of a pack with `records`, which are not empty and are at most `MAX_RECORD_COUNT`."""
    sizes = [len(record) for record in records]
    offsets = accumulate(sizes, initial=_COUNT_BYTES + _ENTRY.size * len(records))
    return b"".join([len(records).to_bytes(_COUNT_BYTES), *map(_ENTRY.pack, offsets, sizes), *records])


def read_record(path: Path, index: int) -> bytes:
    """Return the record at `index` of the pack at `path`. The caller must verify its checksum. Raises `OSError`."""
    with path.open("rb") as file:
        file.seek(_COUNT_BYTES + _ENTRY.size * index)
        offset, size = _ENTRY.unpack(file.read(_ENTRY.size).ljust(_ENTRY.size, b"\0"))
        file.seek(offset)
        return file.read(min(size, os.fstat(file.fileno()).st_size))


def retain_records(path: Path, retained_indexes: Container[int]) -> None:
    """Durably erase the records that are not at `retained_indexes`. Delete the pack at `path` if none remains."""
    with path.open("r+b") as file:
        header_bytes = _ENTRY.size * min(int.from_bytes(file.read(_COUNT_BYTES)), MAX_RECORD_COUNT)
        entries = list(_ENTRY.iter_unpack(file.read(header_bytes).ljust(header_bytes, b"\0")))
        new_entries = [entry if index in retained_indexes else (0, 0) for index, entry in enumerate(entries)]
        retained_ranges = [(offset, offset + size) for offset, size in new_entries if size]
        if retained_ranges and new_entries != entries:
            file_size, gap_start = os.fstat(file.fileno()).st_size, _COUNT_BYTES + header_bytes
            for start, end in [*retained_ranges, (file_size, file_size)]:
                _erase_range(file, gap_start, min(start, file_size))
                gap_start = end
            file.flush()
            os.fsync(file.fileno())  # Before the entries change: a record with a zero entry is not erased again.
            file.seek(_COUNT_BYTES)
            file.writelines(_ENTRY.pack(*entry) for entry in new_entries)
    if not retained_ranges:
        path.unlink()


def _erase_range(file: BinaryIO, start: int, end: int) -> None:
    """Zero the bytes from `start` to `end`. The whole pages among them are deallocated, where that is supported."""
    ranges = [(start, end)]
    hole_start, hole_end = start + -start % mmap.PAGESIZE, end - end % mmap.PAGESIZE
    if sys.platform == "linux" and hole_start < hole_end:
        with suppress(OSError), mmap.mmap(file.fileno(), hole_end - hole_start, offset=hole_start) as pages:
            pages.madvise(mmap.MADV_REMOVE)
            ranges = [(start, hole_start), (hole_end, end)]
    for range_start, range_end in ranges:
        if range_start < range_end:
            file.seek(range_start)
            file.write(bytes(range_end - range_start))
