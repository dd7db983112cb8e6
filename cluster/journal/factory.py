"""Selects the backend for a journal's location, to lock the journal for a system or open a shard for a broker."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Callable

from raybus.actors.errors import JournalError, JournalUnavailable
from raybus.actors.journal.interface import Journal, UpgradeCheck
from raybus.actors.journal.location import MEMORY, JournalLockedError, is_directory_location
from raybus.actors.journal.sqlite.directory import lock_directory, open_directory_shard
from raybus.actors.journal.sqlite.writer import create_memory_journal
from raybus.cluster.event_loops import run_in_background
from raybus.cluster.journal.backend import LogBackend
from raybus.cluster.journal.ownership import OwnershipLease, open_remote_shard
from raybus.cluster.server_clients import ServerUnreachableError
from raybus.cluster.server_urls import ServerConfigurationError, get_server_kind

log = logging.getLogger("raybus")

_STANDBY_RETRY_SECONDS = 0.25


class JournalLock:
    """A system's exclusive ownership of a journal."""

    def __init__(self, connection_string: str) -> None:
        self.connection_string = connection_string
        """The first argument of `open_journal`. It can contain a password."""
        self._loss_error: JournalError | None = None
        self._loss_callbacks: list[tuple[asyncio.AbstractEventLoop, Callable[[JournalError], object]]] = []

    def on_loss(self, callback: Callable[[JournalError], object]) -> None:
        """Call `callback` on the running loop if the server loses the journal's data, or another system takes over."""
        self._loss_callbacks.append((loop := asyncio.get_running_loop(), callback))
        if self._loss_error:
            loop.call_soon(callback, self._loss_error)

    def report_loss(self, error: JournalError) -> None:
        """Log `error` and pass it to the `on_loss` callbacks.

        The last one is first, so that a client gets `error` before the failure that it causes in the controller.
        """
        log.error("%s", error)
        self._loss_error = error
        for loop, callback in reversed(self._loss_callbacks):
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(callback, error)


async def open_backend(url: str) -> LogBackend:
    """Connect to the server at `url`. A backend is imported on first use, since its client library is optional.

    Raises `JournalUnavailable` if the server is unreachable, and `JournalError` if it or `url` is misconfigured.
    """
    try:
        if get_server_kind(url) == "redis":
            from raybus.cluster.journal.redis import RedisLogBackend

            return await RedisLogBackend.connect(url)
        from raybus.cluster.journal.nats import NatsLogBackend

        return await NatsLogBackend.connect(url)
    except ServerUnreachableError as error:
        raise JournalUnavailable(f"The journal cannot be reached. {error}") from None
    except ServerConfigurationError as error:
        raise JournalError(f"The journal cannot be opened. {error}") from None


@contextlib.asynccontextmanager
async def _lock_remote_journal(
    url: str, app: str, shard_count: int, check_upgrade: UpgradeCheck | None, is_standby: bool
) -> AsyncIterator[JournalLock]:
    async with contextlib.AsyncExitStack() as stack:
        backend = await open_backend(url)
        stack.push_async_callback(backend.close)
        lease = OwnershipLease(backend, app)
        await lease.acquire(is_standby=is_standby)
        stack.push_async_callback(lease.release)
        lock = JournalLock(f"{url}#{app}#{lease.token}")

        async def renew_lease() -> None:
            lock.report_loss(await lease.renew_until_lost())

        renewal_task = asyncio.create_task(renew_lease())
        stack.push_async_callback(asyncio.wait, [renewal_task])
        stack.callback(renewal_task.cancel)
        await lease.prepare_shards(shard_count, check_upgrade)
        yield lock


@contextlib.asynccontextmanager
async def lock_journal(
    location: str, app: str, shard_count: int, check_upgrade: UpgradeCheck | None = None, *, is_standby: bool = False
) -> AsyncIterator[JournalLock]:
    """Lock a journal for the block, after validating it, upgrading its format and resharding it to `shard_count`.

    Raises `JournalError` if it is corrupt. If it is locked or unreachable, a standby waits and others raise.
    """
    if location == MEMORY and is_standby:
        raise JournalError('standby=True needs a journal that two systems can open, got journal="memory".')
    async with contextlib.AsyncExitStack() as stack:

        async def acquire_lock(*, waits_for_owner: bool) -> JournalLock:
            if is_directory_location(location):
                stack.enter_context(lock_directory(location, app, shard_count, check_upgrade))
            elif location != MEMORY:
                remote_lock = _lock_remote_journal(location, app, shard_count, check_upgrade, waits_for_owner)
                return await stack.enter_async_context(run_in_background("raybus-lease", remote_lock))
            return JournalLock(location)

        reported_error_type: type | None = None
        while True:
            try:
                lock = await acquire_lock(waits_for_owner=reported_error_type is JournalLockedError)
                break
            except (JournalLockedError, JournalUnavailable) as error:
                if not is_standby:
                    raise
                if type(error) is not reported_error_type:
                    reason = "another system owns its journal." if isinstance(error, JournalLockedError) else error
                    log.warning("The app %r is on standby: %s", app, reason)
                reported_error_type = type(error)
            await asyncio.sleep(_STANDBY_RETRY_SECONDS)
        if reported_error_type:
            log.warning("The app %r has acquired its journal, and takes over.", app)
        yield lock


async def open_journal(connection_string: str, shard: int, shard_count: int) -> Journal:
    """Open one shard of a locked journal for its broker, excluding any earlier broker. Raises `JournalError`."""
    if connection_string == MEMORY:
        return create_memory_journal()
    if is_directory_location(connection_string):
        return await asyncio.to_thread(open_directory_shard, connection_string, shard, shard_count)
    url, app, token = connection_string.rsplit("#", 2)
    backend = await open_backend(url)
    try:
        return await open_remote_shard(backend, app, token, shard)
    except BaseException:
        await backend.close()
        raise
