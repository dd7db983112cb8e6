"""Records which system owns a journal on a server, and which logs are its shards.

Both are in the last entry of the journal's head log. The owner rewrites that entry as a heartbeat, so other systems
detect that it is alive without comparing clocks, and it detects at once if the server loses data.
"""

import asyncio
import contextlib
import logging
import secrets
from collections.abc import Awaitable, Callable

import msgspec
from msgspec.structs import replace

from raybus.actors.errors import JournalError, JournalUnavailable
from raybus.actors.journal.interface import FORMAT_VERSION, UpgradeCheck, make_corruption_error
from raybus.actors.journal.location import (
    OwnershipLostError,
    describe_owner,
    log_resharding,
    log_upgrade,
    make_locked_error,
)
from raybus.actors.journal.sqlite.resharding import copy_to_shards
from raybus.cluster.journal.backend import LogBackend
from raybus.cluster.journal.fenced_log import DataLossError, FencedError, FencedLog, LogEntryKind, make_data_loss_error
from raybus.cluster.journal.materialized_view import translate_view_errors
from raybus.cluster.journal.remote_journal import RemoteJournal

logger = logging.getLogger("raybus")

HEARTBEAT_INTERVAL_SECONDS = 0.5
LEASE_TIMEOUT_SECONDS = 6.0
"""The owner is presumed dead after this long without a write from it or its brokers."""
_RETAINED_HEARTBEAT_COUNT = 100
_RELEASE_TIMEOUT_SECONDS = 1
_DATA_LOSS_TOKEN = "lost"
"""The token that marks a journal without an owner, whose last owner detected data loss on the server."""


class OwnershipRecord(msgspec.Struct):
    """The data of an entry in the head log. The encoded field names are part of the format."""

    shard_logs: list[str] = msgspec.field(default_factory=list, name="shards")
    """The name of each shard's log."""
    obsolete_logs: list[str] = msgspec.field(default_factory=list, name="litter")
    """The logs to delete: the new ones of an uncommitted resharding, or the old ones of a committed one."""
    token: str = ""
    """The owner's token, which its brokers present. Empty if the journal has no owner."""
    owner: str = msgspec.field(default="", name="holder")


async def _read_ownership(backend: LogBackend, app: str) -> tuple[FencedLog, OwnershipRecord]:
    log = await FencedLog.open(backend, f"{app}:head")
    if log.last_entry is None:
        return log, OwnershipRecord()
    return log, msgspec.msgpack.decode(log.last_entry.data, type=OwnershipRecord)


def _make_takeover_error(location: str, record: OwnershipRecord) -> OwnershipLostError:
    return OwnershipLostError(
        f"This system no longer owns journal {location}: its lease expired, and "
        f"{record.owner or 'another system'} took over. The open runs continue there."
    )


async def _fence_log(backend: LogBackend, name: str, check_ownership: Callable[[], Awaitable[object]]) -> FencedLog:
    """Append an entry that makes the appends of the log's earlier writers fail.

    `check_ownership` runs between reading the log's end and appending after it, so a system that acquires the journal
    later also fences later.
    """
    while True:
        log = await FencedLog.open(backend, name)
        await check_ownership()
        if not log.last_seq:
            raise make_corruption_error(backend.location, f"the log {name} is missing")
        log.enqueue(LogEntryKind.FENCE)
        with contextlib.suppress(FencedError):
            await log.flush()
            return log


async def _run_in_thread(function: Callable[..., None], *arguments: object) -> None:
    """Call `function` without blocking the heartbeat. Cancellation waits for it, since it uses open databases."""
    call = asyncio.ensure_future(asyncio.to_thread(function, *arguments))
    try:
        await asyncio.shield(call)
    finally:
        await asyncio.wait([call])


async def open_remote_shard(backend: LogBackend, app: str, token: str, shard: int) -> RemoteJournal:
    """Open `shard` for a broker of the system whose lease has `token`. Raise `JournalError` if that lease is lost."""

    async def check_ownership() -> OwnershipRecord:
        log, record = await _read_ownership(backend, app)
        if not log.last_seq or record.token == _DATA_LOSS_TOKEN:
            raise make_data_loss_error(backend.location)
        if record.token != token:
            raise _make_takeover_error(backend.location, record)
        return record

    log = await _fence_log(backend, (await check_ownership()).shard_logs[shard], check_ownership)
    log.format = FORMAT_VERSION
    return await RemoteJournal.recover(log)


class OwnershipLease:
    """The exclusive ownership of the journal of `app` on `backend`, kept by heartbeats."""

    _log: FencedLog
    _record: OwnershipRecord

    def __init__(self, backend: LogBackend, app: str) -> None:
        self.token = secrets.token_hex(16)
        self._backend = backend
        self._app = app

    async def acquire(self, *, is_standby: bool = False) -> None:
        """Become the owner, first waiting for an existing lease to expire.

        If the lease is renewed, a standby keeps waiting, and any other start raises `JournalLockedError`.
        """
        backend = self._backend
        self._log, record = await _read_ownership(backend, self._app)
        # Brokers outlive the loss of their driver's host by some seconds, which would delay a takeover.
        while record.owner and not await self._is_expired([self._log.name, *(() if is_standby else record.shard_logs)]):
            self._log, record = await _read_ownership(backend, self._app)
            if record.owner and not is_standby:
                raise make_locked_error(backend.location, record.owner, self._app)
        self._record = record
        try:
            await self._write_record(token=self.token, owner=describe_owner(self._app))
        except FencedError:
            _, record = await _read_ownership(backend, self._app)
            raise make_locked_error(backend.location, record.owner or "another system", self._app) from None

    async def _is_expired(self, log_names: list[str]) -> bool:
        """Return False at the first write to one of `log_names`, and True after `LEASE_TIMEOUT_SECONDS` without one."""

        async def get_last_seqs() -> list[int]:
            return [await self._backend.get_last_seq(name) for name in log_names]

        initial_seqs = await get_last_seqs()
        for _ in range(round(LEASE_TIMEOUT_SECONDS / HEARTBEAT_INTERVAL_SECONDS)):
            await asyncio.sleep(HEARTBEAT_INTERVAL_SECONDS)
            if await get_last_seqs() != initial_seqs:
                return False
        return True

    async def _write_record(self, **changes: object) -> None:
        self._record = replace(self._record, **changes)
        self._log.enqueue(LogEntryKind.HEAD, msgspec.msgpack.encode(self._record))
        await self._log.flush()

    async def _upgrade_format(self, logs: list[FencedLog], check_upgrade: UpgradeCheck | None) -> None:
        """Upgrade to `FORMAT_VERSION`. The first head entry in that format is the commit."""
        if self._log.format == FORMAT_VERSION:
            return
        if check_upgrade is not None:
            for shard, log in enumerate(logs):
                journal = await RemoteJournal.recover(log)
                try:
                    await _run_in_thread(check_upgrade, shard, journal)
                finally:
                    await journal.close_view()
        log_upgrade(self._backend.location, self._log.format)
        self._log.format = FORMAT_VERSION
        await self._write_record()

    async def prepare_shards(self, shard_count: int, check_upgrade: UpgradeCheck | None = None) -> None:
        """Fence the brokers of earlier systems, upgrade the journal's format, and reshard it to `shard_count`."""
        backend, old_log_names = self._backend, self._record.shard_logs
        logs = [await _fence_log(backend, name, self._write_record) for name in old_log_names]
        await self._upgrade_format(logs, check_upgrade)
        await self._delete_obsolete_logs()
        if len(old_log_names) == shard_count:
            return
        if old_log_names:
            log_resharding(backend.location, len(old_log_names), shard_count)
        generation = secrets.token_hex(4)
        new_log_names = [f"{self._app}:{generation}:{shard}" for shard in range(shard_count)]
        async with contextlib.AsyncExitStack() as stack:
            sources, targets = [], []
            for log in logs:
                sources.append(await RemoteJournal.recover(log))
                stack.push_async_callback(sources[-1].close_view)
            for name in new_log_names:
                targets.append(RemoteJournal(FencedLog(backend, name)))
                stack.push_async_callback(targets[-1].close_view)
            with translate_view_errors(backend.location):
                await _run_in_thread(
                    copy_to_shards, [source.local for source in sources], [target.local for target in targets]
                )
            await self._write_record(obsolete_logs=new_log_names)
            for target in targets:
                await target.write_snapshot()
        await self._write_record(shard_logs=new_log_names, obsolete_logs=old_log_names)
        await self._delete_obsolete_logs()

    async def _delete_obsolete_logs(self) -> None:
        if obsolete_logs := self._record.obsolete_logs:
            for name in obsolete_logs:
                await self._backend.delete(name)
            await self._write_record(obsolete_logs=[])

    async def renew_until_lost(self) -> JournalError:
        """Write heartbeats until this system no longer owns the journal, then return the reason."""
        backend, log, first_retained_seq, is_unavailable = self._backend, self._log, 0, False
        while True:
            await asyncio.sleep(HEARTBEAT_INTERVAL_SECONDS)
            try:
                await (log.flush() if log.last_queued_seq > log.last_seq else self._write_record())
                if log.last_seq > first_retained_seq + 2 * _RETAINED_HEARTBEAT_COUNT or not first_retained_seq:
                    first_retained_seq = max(log.last_seq - _RETAINED_HEARTBEAT_COUNT, 1)
                    await backend.trim(log.name, first_retained_seq)
                is_unavailable = False
            except FencedError:
                with contextlib.suppress(JournalUnavailable):
                    return _make_takeover_error(backend.location, (await _read_ownership(backend, self._app))[1])
            except JournalUnavailable as error:
                if not is_unavailable:
                    logger.warning("%s", error)
                is_unavailable = True
            except JournalError as error:
                if isinstance(error, DataLossError):
                    with contextlib.suppress(JournalError):
                        await self._record_data_loss()
                return error

    async def _record_data_loss(self) -> None:
        """Invalidate the token. The server's older data has it too, so a restarted broker would resume there."""
        self._log, self._record = await _read_ownership(self._backend, self._app)
        if self._record.token == self.token:
            await self._write_record(token=_DATA_LOSS_TOKEN, owner="")

    async def release(self) -> None:
        """Clear the owner if the server responds, so that the next start need not wait for the lease to expire."""
        if self._record.token != self.token:
            return
        with contextlib.suppress(JournalError, TimeoutError):
            async with asyncio.timeout(_RELEASE_TIMEOUT_SECONDS):
                await self._write_record(token="", owner="")
