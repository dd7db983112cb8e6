"""The NATS log backend. Each log is a JetStream stream with one subject."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator
from typing import Self

from nats.aio.client import Client
from nats.errors import Error
from nats.js import JetStreamContext
from nats.js.api import DiscardPolicy, Header, RetentionPolicy, StorageType, StreamConfig, StreamInfo
from nats.js.errors import APIError, NoStreamResponseError, NotFoundError, ServiceUnavailableError

from raybus.actors.errors import JournalError
from raybus.cluster.journal.backend import REQUEST_TIMEOUT_SECONDS, make_unavailable_error
from raybus.cluster.server_clients import connect_nats, get_nats_replica_count, preserve_cancellation
from raybus.cluster.server_urls import ServerConfigurationError, parse_server_url

_WRONG_SEQUENCE_ERROR_CODES = (10071, 10164)
_REPLICA_COUNT_ERROR_CODES = (10005, 10023, 10074)
"""The cluster has too few suitable servers or resources, or the server is not in a cluster."""
_HEADER_BYTES = 256
_LEADER_CATCH_UP_SECONDS = 2.0
"""The time that a newly elected leader gets to apply the entries that its predecessor acknowledged."""
_LEADER_POLL_SECONDS = 0.05
_DISCONNECT_POLL_SECONDS = 0.25
"""The interval for checking whether a request's connection has closed, which the client does not report."""


def _get_stream_name(name: str) -> str:
    return "raybus_" + name.replace(":", "_")


def _get_subject(name: str) -> str:
    return "_raybus.journal." + _get_stream_name(name)


def _can_drop_entries(config: StreamConfig) -> bool:
    has_size_limit = any((limit or 0) > 0 for limit in (config.max_msgs, config.max_bytes))
    return (
        config.storage != StorageType.FILE
        or config.retention != RetentionPolicy.LIMITS
        or bool(config.max_age)
        or (config.max_msgs_per_subject or 0) > 0
        or (has_size_limit and config.discard != DiscardPolicy.NEW)
    )


async def _find_stream(jetstream: JetStreamContext, name: str) -> StreamInfo | None:
    try:
        info = await jetstream.stream_info(_get_stream_name(name))
    except NotFoundError:
        return None
    if info.cluster and info.cluster.replicas and not info.cluster.leader:  # Any replica responds, however stale.
        raise OSError(f"the stream {_get_stream_name(name)} has no leader")
    return info


class NatsLogBackend:
    """Implements `LogBackend`."""

    segment_bytes = 8 * 2**20
    """The largest message block of a file store."""

    def __init__(self, client: Client, url: str) -> None:
        self._client = client
        self._url = url
        self._reconnect_lock = asyncio.Lock()
        server_url = parse_server_url(url)
        self._has_replicas_option = "replicas" in server_url.options
        self._replica_count = get_nats_replica_count(url, client)
        """The replica count of new streams. Without the option, it follows the last stream that was opened."""
        self._appended_seq_by_name: dict[str, int] = {}
        self.location = server_url.location
        self.max_entry_bytes = min(client.max_payload - _HEADER_BYTES, 2**19)

    @classmethod
    async def connect(cls, url: str) -> Self:
        """Connect to `url`. Raise `JournalUnavailable` if JetStream is disabled."""
        backend = cls(await connect_nats(url), url)
        try:
            async with backend._open_jetstream() as jetstream:
                try:
                    await jetstream.account_info()
                except ServiceUnavailableError:
                    raise OSError(
                        "JetStream is disabled or has no leader. Start the server with -js, restart it if its disk "
                        "was full, or start a majority of its cluster"
                    ) from None
        except BaseException:
            await backend.close()
            raise
        return backend

    @contextlib.asynccontextmanager
    async def _open_jetstream(self) -> AsyncIterator[JetStreamContext]:
        try:
            if self._client.is_closed:
                async with self._reconnect_lock:
                    if self._client.is_closed:
                        self._client = await connect_nats(self._url, self._client)
            client, loop = self._client, asyncio.get_running_loop()
            async with asyncio.timeout(REQUEST_TIMEOUT_SECONDS) as deadline:
                poll_timer: asyncio.TimerHandle

                def check_connection() -> None:
                    nonlocal poll_timer
                    if not client.is_closed:
                        poll_timer = loop.call_later(_DISCONNECT_POLL_SECONDS, check_connection)
                    elif not deadline.expired():
                        deadline.reschedule(0)

                poll_timer = loop.call_later(_DISCONNECT_POLL_SECONDS, check_connection)
                try:
                    with preserve_cancellation():
                        yield client.jetstream(timeout=REQUEST_TIMEOUT_SECONDS)
                finally:
                    poll_timer.cancel()
        except (Error, OSError, ServerConfigurationError) as error:
            raise make_unavailable_error(self.location, error) from None

    async def append(self, name: str, expected_last_seq: int, entry: bytes) -> bool:
        async with self._open_jetstream() as jetstream:
            if not expected_last_seq or name not in self._appended_seq_by_name:
                await self._configure_stream(jetstream, name, may_create=not expected_last_seq)
            try:
                await jetstream.publish(
                    _get_subject(name), entry, headers={Header.EXPECTED_LAST_SEQUENCE.value: str(expected_last_seq)}
                )
            except NoStreamResponseError:
                return False
            except APIError as error:
                if error.err_code in _WRONG_SEQUENCE_ERROR_CODES:
                    return False
                raise
        self._appended_seq_by_name[name] = expected_last_seq + 1
        return True

    async def _configure_stream(self, jetstream: JetStreamContext, name: str, *, may_create: bool) -> None:
        """Create the stream if it is missing, or apply the `replicas` option. Its other settings stay as they are."""
        info = await _find_stream(jetstream, name)
        try:
            if info is None and may_create:
                await jetstream.add_stream(
                    name=_get_stream_name(name),
                    subjects=[_get_subject(name)],
                    storage=StorageType.FILE,
                    discard=DiscardPolicy.NEW,
                    num_replicas=self._replica_count,
                )
            elif info and self._has_replicas_option and info.config.num_replicas != self._replica_count:
                await jetstream.update_stream(info.config.evolve(num_replicas=self._replica_count))
        except APIError as error:
            if error.err_code not in _REPLICA_COUNT_ERROR_CODES:
                raise
            raise JournalError(
                f"Server {self.location} cannot store {self._replica_count} replicas of the journal: "
                f"{error.description}. Start more JetStream servers, or put a lower ?replicas= in the URL."
            ) from None

    async def get_last_seq(self, name: str) -> int:
        deadline = time.monotonic() + _LEADER_CATCH_UP_SECONDS
        while True:
            async with self._open_jetstream() as jetstream:
                info = await _find_stream(jetstream, name)
            if info is None:
                return 0
            replica_count = info.config.num_replicas or 1
            is_behind = replica_count > 1 and info.state.last_seq < self._appended_seq_by_name.get(name, 0)
            if not is_behind or time.monotonic() > deadline:
                break
            await asyncio.sleep(_LEADER_POLL_SECONDS)
        if _can_drop_entries(info.config):
            raise JournalError(
                f"The stream {_get_stream_name(name)} on {self.location} may drop entries. Give it file storage, "
                "`limits` retention, `discard: new`, and no limit on age or on messages per subject."
            )
        if not self._has_replicas_option:
            self._replica_count = replica_count
        return info.state.last_seq

    async def read(self, name: str, first_seq: int, last_seq: int) -> list[bytes]:
        async with self._open_jetstream() as jetstream:
            requests = (jetstream.get_msg(_get_stream_name(name), seq) for seq in range(first_seq, last_seq + 1))
            entries = []
            for response in await asyncio.gather(*requests, return_exceptions=True):
                if not isinstance(response, BaseException):
                    entries.append(response.data or b"")
                elif not isinstance(response, NotFoundError):
                    raise response
        return entries

    async def trim(self, name: str, first_seq: int) -> None:
        if first_seq > 1:  # To the server, seq=1 purges nothing and seq=0 purges everything.
            async with self._open_jetstream() as jetstream:
                await jetstream.purge_stream(_get_stream_name(name), seq=first_seq)

    async def compact(self) -> None:
        """Nothing to do: a purge has already unlinked the message blocks that it emptied."""

    async def delete(self, name: str) -> None:
        async with self._open_jetstream() as jetstream:
            with contextlib.suppress(NotFoundError):
                await jetstream.delete_stream(_get_stream_name(name))

    async def close(self) -> None:
        with contextlib.suppress(Error, OSError):
            await self._client.close()
