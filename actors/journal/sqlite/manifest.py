"""The file that records a journal directory's format, app and shard count. Replacing it commits a resharding."""

import json
import os
from pathlib import Path

import msgspec

from raybus.actors.errors import JournalError
from raybus.actors.journal.interface import FORMAT_VERSION, check_format, make_corruption_error

MANIFEST_FILE_NAME = "journal.json"


class _FormatHeader(msgspec.Struct):
    format: int


class Manifest(_FormatHeader):
    """The content of the manifest file. Its field names are part of the format."""

    app: str
    shards: int | None
    """`None` until the first start has created the shard files."""


def read_manifest(directory: Path) -> Manifest | None:
    """Return the manifest, or `None` if `directory` has no journal. Raise `JournalError` if it is unreadable."""
    try:
        fields = json.loads((directory / MANIFEST_FILE_NAME).read_bytes())
        check_format(msgspec.convert(fields, _FormatHeader).format, directory)
        manifest = msgspec.convert(fields, Manifest)
    except (FileNotFoundError, NotADirectoryError):
        if any(directory.glob("shard-*.db")):
            raise make_corruption_error(directory, f"{MANIFEST_FILE_NAME} is missing") from None
        return None
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise JournalError(
            f"Journal {directory} is corrupt: {MANIFEST_FILE_NAME} cannot be parsed: {error}. If you have edited that "
            "file, correct it. Otherwise restore it from a backup."
        ) from None
    if manifest.shards is not None and manifest.shards < 1:
        raise make_corruption_error(directory, f"{MANIFEST_FILE_NAME} has shards={manifest.shards}")
    return manifest


def write_manifest(directory: Path, app: str, shard_count: int | None) -> None:
    """Replace the manifest atomically, after making the existing entries of `directory` durable."""
    temporary_path = directory / f"{MANIFEST_FILE_NAME}.new"
    temporary_path.touch(mode=0o600)
    with temporary_path.open("wb") as file:
        file.write(msgspec.json.encode(Manifest(FORMAT_VERSION, app, shard_count)) + b"\n")
        file.flush()
        os.fsync(file.fileno())
    fsync_directory(directory)
    temporary_path.replace(directory / MANIFEST_FILE_NAME)
    fsync_directory(directory)


def fsync_directory(directory: Path) -> None:
    """Make the creation, renaming and deletion of files in `directory` durable."""
    if os.name == "posix":
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
