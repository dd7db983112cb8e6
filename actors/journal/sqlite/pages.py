"""Zeroes the unused bytes of a SQLite database in place, and empties its write-ahead log (WAL).

`secure_delete` is not enough: `FAST` skips free pages, and even `ON` leaves copies of cells in the unallocated area of
a rebalanced page. `VACUUM` would rewrite the whole database. The layout is that of https://sqlite.org/fileformat2.html.
Only bytes that SQLite never interprets are changed, so a crash or a concurrent reader sees the same rows.
"""

import os
import sqlite3
import struct
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import lru_cache
from pathlib import Path

PAGES_PER_STEP = 4_096
"""Pages examined between two commits."""

# Page types in the pointer map, which `auto_vacuum` maintains.
_ROOT, _FREE, _FIRST_OVERFLOW, _LATER_OVERFLOW, _NON_ROOT = range(1, 6)
# The first byte of a b-tree page.
_INDEX_INTERIOR, _TABLE_INTERIOR, _INDEX_LEAF, _TABLE_LEAF = 2, 5, 10, 13

_LOCK_BYTE_OFFSET = 2**30
_DATABASE_HEADER_BYTES = 100
WAL_HEADER_BYTES = 32
FRAME_HEADER_BYTES = 24

_ByteRange = tuple[int, int]


def _read_uint(data: bytes, offset: int, size: int = 4) -> int:
    return int.from_bytes(data[offset : offset + size])


def _read_varint(data: bytes, offset: int) -> tuple[int, int]:
    """Return the value at `offset` and the offset after it. Sizes and row ids here never need the ninth byte."""
    value = 0
    while data[offset] & 0x80:
        value = value << 7 | data[offset] & 0x7F
        offset += 1
    return value << 7 | data[offset], offset + 1


def read_at(descriptor: int, offset: int, size: int) -> bytes:
    """Return up to `size` bytes from `offset` of a file."""
    os.lseek(descriptor, offset, os.SEEK_SET)
    return os.read(descriptor, size)


class _DatabaseFile:
    """The pages of a fully checkpointed database. Valid until the next commit."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        header = read_at(descriptor, 0, _DATABASE_HEADER_BYTES)
        self.page_size = _read_uint(header, 16, 2)
        if self.page_size < 512 or header[20] or not _read_uint(header, 52):
            raise sqlite3.DatabaseError("expected auto_vacuum, no reserved bytes and page_size <= 32768")
        self.page_count = os.fstat(descriptor).st_size // self.page_size
        self._lock_page = _LOCK_BYTE_OFFSET // self.page_size + 1
        self._map_interval = self.page_size // 5 + 1
        self._read_map_page = lru_cache(64)(self._read_page)
        self._get_overflow_sizes = lru_cache(64)(self._read_overflow_sizes)
        self._trunk_pages: set[int] = set()
        trunk = _read_uint(header, 32)
        while trunk and trunk not in self._trunk_pages:
            self._trunk_pages.add(trunk)
            trunk = _read_uint(read_at(descriptor, (trunk - 1) * self.page_size, 4), 0)

    def _read_page(self, page_number: int) -> bytes:
        return read_at(self._descriptor, (page_number - 1) * self.page_size, self.page_size)

    def _get_map_page(self, page_number: int) -> int:
        map_page = (page_number - 2) // self._map_interval * self._map_interval + 2
        return map_page + (map_page == self._lock_page)

    def _get_map_entry(self, page_number: int) -> tuple[int, int]:
        """Return a page's type and its parent page. The type is 0 for a page that holds no rows by design."""
        if page_number == 1:
            return _ROOT, 0
        map_page = self._get_map_page(page_number)
        if page_number in (map_page, self._lock_page) or page_number > self.page_count:
            return 0, 0
        entries, offset = self._read_map_page(map_page), 5 * (page_number - map_page - 1)
        return entries[offset], _read_uint(entries, offset + 1)

    def list_free_pages(self, map_page: int) -> list[int]:
        """Return the free pages that `map_page` describes, or none if it is not a pointer map page."""
        if map_page == 1 or map_page != self._get_map_page(map_page):
            return []
        page_numbers = range(map_page + 1, map_page + self._map_interval)
        return [page_number for page_number in page_numbers if self._get_map_entry(page_number)[0] == _FREE]

    def zero_unused_bytes(self, page_number: int) -> None:
        page_type, _ = self._get_map_entry(page_number)
        if not page_type:
            return
        page = self._read_page(page_number)
        for start, end in self._find_unused_ranges(page_number, page_type, page):
            if start < end <= self.page_size and page[start:end] != (zeros := bytes(end - start)):
                os.lseek(self._descriptor, (page_number - 1) * self.page_size + start, os.SEEK_SET)
                os.write(self._descriptor, zeros)

    def _find_unused_ranges(self, page_number: int, page_type: int, page: bytes) -> Iterator[_ByteRange]:
        if page_type == _FREE:
            yield 8 + 4 * _read_uint(page, 4) if page_number in self._trunk_pages else 0, self.page_size
        elif page_type in (_ROOT, _NON_ROOT):
            header = _DATABASE_HEADER_BYTES if page_number == 1 else 0
            yield self._locate_cell_pointers(page, header)[1], _read_uint(page, header + 5, 2)
            previous, freeblock = 0, _read_uint(page, header + 1, 2)
            while freeblock > previous:
                yield freeblock + 4, freeblock + _read_uint(page, freeblock + 2, 2)
                previous, freeblock = freeblock, _read_uint(page, freeblock, 2)
        elif not _read_uint(page, 0):  # The last page of an overflow chain can be partly unused.
            yield 4 + (self._get_chain_size(page_number) - 1) % (self.page_size - 4) + 1, self.page_size

    @staticmethod
    def _locate_cell_pointers(page: bytes, header: int) -> _ByteRange:
        if page[header] not in (_INDEX_INTERIOR, _TABLE_INTERIOR, _INDEX_LEAF, _TABLE_LEAF):
            raise sqlite3.DatabaseError(f"invalid b-tree page type {page[header]}")
        start = header + (8 if page[header] in (_INDEX_LEAF, _TABLE_LEAF) else 12)
        return start, start + 2 * _read_uint(page, header + 3, 2)

    def _get_chain_size(self, page_number: int) -> int:
        """Return the payload bytes in the overflow chain that includes page `page_number`."""
        for _ in range(self.page_count):
            page_type, parent = self._get_map_entry(page_number)
            if page_type == _FIRST_OVERFLOW and (size := self._get_overflow_sizes(parent).get(page_number)):
                return size
            if page_type != _LATER_OVERFLOW:
                break
            page_number = parent
        raise sqlite3.DatabaseError(f"overflow page {page_number} belongs to no cell")

    def _read_overflow_sizes(self, page_number: int) -> dict[int, int]:
        """Map the first overflow page of each cell of a b-tree page to the payload bytes in its chain."""
        page, header = self._read_page(page_number), _DATABASE_HEADER_BYTES if page_number == 1 else 0
        is_table = page[header] == _TABLE_LEAF
        max_local = self.page_size - 35 if is_table else (self.page_size - 12) * 64 // 255 - 23
        min_local = (self.page_size - 12) * 32 // 255 - 23
        sizes = {}
        for (cell,) in struct.iter_unpack(">H", page[slice(*self._locate_cell_pointers(page, header))]):
            payload_size, offset = _read_varint(page, cell + 4 * (page[header] == _INDEX_INTERIOR))
            if payload_size > max_local:
                if is_table:
                    _, offset = _read_varint(page, offset)
                local_size = min_local + (payload_size - min_local) % (self.page_size - 4)
                local_size = local_size if local_size <= max_local else min_local
                sizes[_read_uint(page, offset + local_size)] = payload_size - local_size
        return sizes


class PageScrubber:
    """Scrubs the database of `db`, its only writer, in passes of several steps.

    A pass examines the pages that changed since the previous one. It examines every page if those are unknown: the
    first time, and after SQLite has restarted the WAL by itself.
    """

    def __init__(self, db: sqlite3.Connection, path: Path) -> None:
        self._db = db
        with ExitStack() as stack:
            self._database = stack.enter_context(path.open("r+b", buffering=0)).fileno()
            self._wal = stack.enter_context(path.with_name(f"{path.name}-wal").open("r+b", buffering=0)).fileno()
            self._files = stack.pop_all()
        self._changed_pages: set[int] | None = None
        self._next_salt: int | None = None
        """The salt that the WAL has if it has not been restarted since this object truncated it."""
        self._remaining_pages: Sequence[int] = ()

    @property
    def is_mid_pass(self) -> bool:
        return bool(self._remaining_pages)

    def run_step(self) -> bool:
        """Begin or continue a pass, outside any transaction. Return False if a reader blocks the checkpoint."""
        try:
            if not self._truncate_wal():
                return False
            self._scrub_next_pages()
        except BaseException:
            self.reset()
            raise
        return True

    def reset(self) -> None:
        """Abandon the current pass. The next one examines every page."""
        self._changed_pages, self._remaining_pages = None, ()

    def _scrub_next_pages(self) -> None:
        file = _DatabaseFile(self._database)
        if not self._remaining_pages:
            changed, self._changed_pages = self._changed_pages, set()
            if changed is None:
                self._remaining_pages = range(1, file.page_count + 1)
            else:  # Freeing a page writes its pointer map entry, and not the page.
                self._remaining_pages = sorted(changed.union(*map(file.list_free_pages, changed)))
        try:
            for page_number in self._remaining_pages[:PAGES_PER_STEP]:
                file.zero_unused_bytes(page_number)
            os.fsync(self._database)
        finally:
            self._db.execute("PRAGMA shrink_memory")  # A cached page would restore its old bytes.
        self._remaining_pages = self._remaining_pages[PAGES_PER_STEP:]

    def _truncate_wal(self) -> bool:
        header = read_at(self._wal, 0, WAL_HEADER_BYTES)
        if not header:
            return True
        ((busy_timeout,),) = self._db.execute("PRAGMA busy_timeout").fetchall()
        self._db.execute("PRAGMA busy_timeout = 0")
        try:
            is_blocked, frame_count, copied_count = self._db.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()[0]
            if is_blocked or copied_count < frame_count:
                return False
            frame_size = FRAME_HEADER_BYTES + _read_uint(header, 8)
            offsets = range(WAL_HEADER_BYTES, WAL_HEADER_BYTES + frame_count * frame_size, frame_size)
            written_pages = {_read_uint(read_at(self._wal, offset, 4), 0) for offset in offsets}
            if self._db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()[0][0]:
                return False
        finally:
            self._db.execute(f"PRAGMA busy_timeout = {busy_timeout}")
        salt = _read_uint(header, 16)
        if self._changed_pages is not None and salt == self._next_salt:
            self._changed_pages |= written_pages
        else:
            self._changed_pages = None
        self._next_salt = (salt + 1) % 2**32
        os.fsync(self._wal)
        return True

    def close(self) -> None:
        """Call after closing `db`: closing any descriptor of a database drops the process's locks on it."""
        self._files.close()
