"""Copies a running app's journal, through its brokers, to a directory on the caller's host."""

import asyncio
import os
import shutil
import sqlite3
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from secrets import token_hex
from typing import Any

from raybus.actors.client.broker_client import BrokerClient
from raybus.actors.errors import JournalError, RaybusError
from raybus.actors.journal.location import is_directory_location
from raybus.actors.journal.sqlite.directory import LOCK_FILE_NAME, create_directory_lock, get_shard_path
from raybus.actors.journal.sqlite.manifest import fsync_directory, write_manifest
from raybus.actors.journal.sqlite.snapshot import SnapshotWriter
from raybus.actors.protocol.wire import AdvanceBackup

_CHUNK_TYPE: Any = bytes | None
_END_TIMEOUT_SECONDS = 5


async def create_backup(client: BrokerClient, app: str, path: str | os.PathLike[str]) -> None:
    """Implement `System.create_backup` for the app named `app`."""
    if not os.fspath(path) or (isinstance(path, str) and not is_directory_location(path)):
        raise ValueError("A backup's path must name a directory, and cannot be empty, a URL or 'memory'.")
    client.raise_if_closed()
    directory = Path(path).expanduser().absolute()
    try:
        with _reserve_directory(directory):
            await _copy_shards(client, directory)
            write_manifest(directory, app, client.shard_count)  # Without it, no start accepts a partial copy.
            fsync_directory(directory.parent)
    except (OSError, sqlite3.Error) as error:
        raise JournalError(
            f"Cannot write a backup to {directory}: {error}. Fix its permissions, free some space or pass another path."
        ) from None


@contextmanager
def _reserve_directory(directory: Path) -> Iterator[None]:
    """Lock a new or empty `directory` for the block. If the block fails, remove what it has written."""
    in_use_error = JournalError(
        f"Cannot write a backup to {directory}: the path is in use. Pass a new path or an empty directory."
    )
    is_new = not os.path.lexists(directory)
    if not is_new and (not directory.is_dir() or any(directory.iterdir())):
        raise in_use_error
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    try:
        (directory / LOCK_FILE_NAME).touch(mode=0o600, exist_ok=False)
    except FileExistsError:
        raise in_use_error from None
    with create_directory_lock(directory):
        try:
            yield
        except BaseException:
            for child in directory.iterdir():
                shutil.rmtree(child) if child.is_dir() else child.unlink()
            if is_new:
                directory.rmdir()
            raise


async def _copy_shards(client: BrokerClient, directory: Path) -> None:
    shards, token = range(client.shard_count), token_hex(8)
    with ExitStack() as stack:
        writers = [
            stack.enter_context(closing(SnapshotWriter(get_shard_path(str(directory), shard, len(shards)))))
            for shard in shards
        ]
        # Leaving the executor waits for its write, so that a cancellation cannot close a writer that is in use.
        executor = stack.enter_context(ThreadPoolExecutor(1, "raybus-backup"))

        async def run_in_thread(function: Callable[..., None], *args: object) -> None:
            await asyncio.get_running_loop().run_in_executor(executor, function, *args)

        try:
            # Shard 0 is first, so that it decides between concurrent backups.
            await client.call(0, AdvanceBackup(0, token, "pause"))
            for phase in ("pause", "open", "resume"):
                await client.call_all(AdvanceBackup(0, token, phase))
            unfinished_shards = list(shards)
            while unfinished_shards:  # Round-robin, so that no shard's snapshot reaches its idle timeout.
                for shard in list(unfinished_shards):
                    if chunk := await client.call(shard, AdvanceBackup(0, token, "read"), _CHUNK_TYPE):
                        await run_in_thread(writers[shard].write_chunk, chunk)
                    else:
                        unfinished_shards.remove(shard)
                        await client.call(shard, AdvanceBackup(0, token, "end"))
        except BaseException:
            with suppress(RaybusError, TimeoutError):
                await asyncio.wait_for(client.call_all(AdvanceBackup(0, token, "end")), _END_TIMEOUT_SECONDS)
            raise
        for writer in writers:
            await run_in_thread(writer.finish)
