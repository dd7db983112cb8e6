"""Stores a shard's large records in files. SQLite would write them twice: to the WAL and to the database."""

import os
import secrets
import sys
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from raybus.actors.journal.sqlite import pack_files
from raybus.actors.journal.sqlite.manifest import fsync_directory

_MIN_BLOB_BYTES = 256 * 2**10
"""From this size on, creating a file costs less than the second write."""
MIN_PACKED_BYTES = 4 * 2**10
"""A smaller record always stays in its row."""
_MAX_PACK_ID = 2**63 // pack_files.MAX_RECORD_COUNT
_ALL_PACK_INDEXES = frozenset(range(pack_files.MAX_RECORD_COUNT))

_open_private = partial(os.open, mode=0o600)


def _split_packed_id(blob_id: int) -> tuple[int, int]:
    """Return the id of the pack and the index within it that a negative `blob_id` refers to."""
    return divmod(~blob_id, pack_files.MAX_RECORD_COUNT)


class BlobStore:
    """The immutable blobs of the database `shard_path`.

    A blob is valid once a committed row has its id. It is synced before that commit. A blob with a negative id
    is a part of a pack, and any other has its own file.
    """

    def __init__(self, shard_path: Path) -> None:
        self._directory = shard_path.with_suffix(".large")
        self.unsynced_paths: list[Path] = []

    def _get_path(self, blob_id: int) -> Path:
        return self._directory / f"{blob_id:016x}"

    def _get_pack_path(self, pack_id: int) -> Path:
        return self._directory / f"{pack_id:013x}.pack"

    def read(self, blob_id: int) -> bytes:
        """Return a blob's content. Raises `OSError`."""
        if blob_id >= 0:
            return self._get_path(blob_id).read_bytes()
        pack_id, index = _split_packed_id(blob_id)
        return pack_files.read_record(self._get_pack_path(pack_id), index)

    def has_file(self, blob_id: int) -> bool:
        """Return whether the file of a blob from `put` exists."""
        return self._get_path(blob_id).is_file()

    def put(self, data: bytes) -> bytes | int:
        """Return the value to store in the row: `data` if it is small, and otherwise the id of a new blob."""
        if len(data) < _MIN_BLOB_BYTES:
            return data
        blob_id = secrets.randbits(63)
        self._create_file(self._get_path(blob_id), data)
        return blob_id

    def put_batch(self, values: Sequence[bytes]) -> list[bytes | int]:
        """Return the result of `put` for each of `values`, but store the smaller ones in packs if they are many."""
        results = [self.put(data) for data in values]
        positions = [position for position, result in enumerate(results) if not isinstance(result, int)]
        for start in range(0, len(positions), pack_files.MAX_RECORD_COUNT):
            packed_positions = positions[start : start + pack_files.MAX_RECORD_COUNT]
            records = [values[position] for position in packed_positions]
            if sum(map(len, records)) >= _MIN_BLOB_BYTES:
                pack_id = secrets.randbelow(_MAX_PACK_ID)
                self._create_file(self._get_pack_path(pack_id), pack_files.encode_pack(records))
                for index, position in enumerate(packed_positions):
                    results[position] = ~(pack_id * pack_files.MAX_RECORD_COUNT + index)
        return results

    def _create_file(self, path: Path, data: bytes) -> None:
        if not self._directory.is_dir():
            self._directory.mkdir(mode=0o700)
            fsync_directory(self._directory.parent)
        with open(path, "xb", opener=_open_private) as file:
            file.write(data)
        self.unsynced_paths.append(path)

    def sync(self) -> None:
        """Make the blobs that were created since the last call durable."""
        if paths := self.unsynced_paths:
            self.unsynced_paths = []
            for path in paths:
                with path.open("r+b") as file:
                    os.fsync(file.fileno())
                    if sys.platform == "linux":  # Blobs are rarely read again, so free their page cache.
                        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            fsync_directory(self._directory)

    def sync_directory(self) -> None:
        """Make the deletion of blobs durable."""
        if self._directory.is_dir():
            fsync_directory(self._directory)

    def remove(self, blob_ids: Iterable[int]) -> None:
        """Delete the given blobs, if they exist."""
        paths, indexes_by_pack = self._locate_blobs(blob_ids)
        for path in paths:
            path.unlink(missing_ok=True)
        for path, indexes in indexes_by_pack.items():
            with suppress(FileNotFoundError):
                pack_files.retain_records(path, _ALL_PACK_INDEXES - indexes)

    def delete_orphans(self, referenced_ids: Iterable[int]) -> None:
        """Delete the blobs that a crash left behind, whose rows were never committed or have been deleted."""
        paths, indexes_by_pack = self._locate_blobs(referenced_ids)
        for path in set(self._directory.glob("[0-9a-f]" * 16)) - paths:
            path.unlink()
        for path in self._directory.glob("*.pack"):
            pack_files.retain_records(path, indexes_by_pack.get(path, ()))

    def _locate_blobs(self, blob_ids: Iterable[int]) -> tuple[set[Path], dict[Path, set[int]]]:
        """Return the paths of the blobs that have their own file, and the indexes of the others in each pack."""
        paths, indexes_by_pack_id = set(), defaultdict(set)
        for blob_id in blob_ids:
            if blob_id >= 0:
                paths.add(self._get_path(blob_id))
            else:
                pack_id, index = _split_packed_id(blob_id)
                indexes_by_pack_id[pack_id].add(index)
        return paths, {self._get_pack_path(pack_id): indexes for pack_id, indexes in indexes_by_pack_id.items()}
