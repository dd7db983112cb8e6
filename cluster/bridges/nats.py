"""The bridge backend for NATS JetStream. Any number of streams may store the subjects under a bridge's prefix."""

import asyncio

import msgspec
from nats.aio.client import Client
from nats.errors import NoRespondersError
from nats.js.api import DiscardPolicy, RetentionPolicy, StorageType, StreamConfig
from nats.js.errors import APIError, NoStreamResponseError

from raybus.actors.errors import InvalidValue
from raybus.actors.topics import patterns_overlap
from raybus.cluster.bridges.backend import FETCH_TIMEOUT_SECONDS, BridgeConfig, InboundEntry
from raybus.cluster.bridges.envelope import compute_digest
from raybus.cluster.bridges.nats_reader import SENDER_HEADER, StreamReader, get_sender_tag
from raybus.cluster.bridges.nats_retention import purge_expired_messages
from raybus.cluster.server_clients import REPLY_TIMEOUT_SECONDS, connect_nats, get_nats_replica_count
from raybus.cluster.server_urls import ServerConfigurationError, redact_url

_HEADER_RESERVE_BYTES = 1_024
"""An upper bound for the headers, which the server counts towards its `max_payload` and the client does not."""
_MESSAGE_TOO_LARGE_ERROR_CODE = 10054


class NatsBridgeBackend:
    """Implements `BridgeBackend`."""

    def __init__(self, client: Client, config: BridgeConfig) -> None:
        self._client = client
        self._jetstream = client.jetstream(timeout=REPLY_TIMEOUT_SECONDS)
        self._config = config
        self._all_subjects = f"{config.prefix}.>"
        self._own_stream_name = f"{config.prefix.replace('.', '_')}_bridge"
        self._stream_names: set[str] = set()
        self._fetch_tasks: dict[StreamReader, asyncio.Task[list[InboundEntry]] | None] = {}
        """Each reader's fetch, which can outlast a call of `fetch_entries` that another stream has ended."""
        self._unacknowledged_readers: list[StreamReader] = []

    async def _list_stream_names(self, subject: str) -> list[str]:
        """Return the streams that overlap `subject`. nats-py's own call returns only the first."""
        request = msgspec.json.encode({"subject": subject})
        try:
            reply = await self._client.request("$JS.API.STREAM.NAMES", request, REPLY_TIMEOUT_SECONDS)
        except NoRespondersError:
            raise ConnectionError("JetStream is disabled; start the server with --jetstream") from None
        response = msgspec.json.decode(reply.data)
        if "error" in response:
            raise ConnectionError(response["error"].get("description"))
        return response["streams"] or []

    async def create_streams(self) -> bool:
        config = self._config
        if was_created := not await self._list_stream_names(self._all_subjects):
            await self._jetstream.add_stream(
                name=self._own_stream_name,
                subjects=[self._all_subjects],
                discard=DiscardPolicy.NEW,
                num_replicas=get_nats_replica_count(config.url, self._client),
            )
        return await self._open_new_streams() or was_created

    async def maintain_streams(self) -> None:
        await self._open_new_streams()
        if self._own_stream_name in self._stream_names:
            await purge_expired_messages(self._jetstream, self._config, self._own_stream_name)

    async def _open_new_streams(self) -> bool:
        """Check each stream that is not open yet, and read it if it can have inbound entries.

        Returns whether a consumer was created.
        """
        was_created = False
        for name in set(await self._list_stream_names(self._all_subjects)) - self._stream_names:
            stream = (await self._jetstream.stream_info(name)).config
            if name == self._own_stream_name and stream.max_age == self._config.retention_seconds:
                await self._jetstream.update_stream(stream, max_age=0)  # Release 0.1.0 created it with that limit.
            has_inbound = self._stores_any(stream, self._config.inbound_patterns)
            if self._stores_any(stream, self._config.outbound_patterns):
                self._check_retention(stream, has_inbound=has_inbound)
            if has_inbound:
                reader = StreamReader(self._jetstream, self._config, name)
                was_created |= await reader.subscribe()
                self._fetch_tasks[reader] = None
            self._stream_names.add(name)
        return was_created

    def _stores_any(self, stream: StreamConfig, patterns: tuple[str, ...]) -> bool:
        return any(
            patterns_overlap(subject, f"{self._config.prefix}.{pattern}")
            for subject in stream.subjects or ()
            for pattern in patterns
        )

    def _check_retention(self, stream: StreamConfig, *, has_inbound: bool) -> None:
        """Raise `ServerConfigurationError` if `stream` would lose the events that are sent to it."""
        opt_out = "or accept the risk with Bridge(durable=False)"
        if stream.retention == RetentionPolicy.WORK_QUEUE and has_inbound:
            problem = (
                "as a work queue, since the bridge's own consumer would delete them. Give it `limits` retention, or "
                "put the inbound and the outbound subjects in separate streams"
            )
        elif self._config.is_durable and stream.retention == RetentionPolicy.INTEREST:
            problem = f"that no other consumer is waiting for. Give it `limits` retention, {opt_out}"
        elif self._config.is_durable and stream.storage == StorageType.MEMORY:
            problem = f"if its server were killed. Give it file storage, {opt_out}"
        else:
            return
        raise ServerConfigurationError(
            f"The stream {stream.name} on {redact_url(self._config.url)} would lose sent events {problem}."
        )

    async def fetch_entries(self) -> list[InboundEntry]:
        if not self._fetch_tasks:
            await asyncio.sleep(FETCH_TIMEOUT_SECONDS)
            return []
        tasks = {
            reader: task or asyncio.create_task(reader.fetch_entries()) for reader, task in self._fetch_tasks.items()
        }
        self._fetch_tasks.update(tasks)
        await asyncio.wait(tasks.values(), return_when=asyncio.FIRST_COMPLETED)
        self._unacknowledged_readers = [reader for reader, task in tasks.items() if task.done()]
        entries = [entry for reader in self._unacknowledged_readers for entry in tasks[reader].result()]
        self._fetch_tasks.update(dict.fromkeys(self._unacknowledged_readers))
        return entries

    async def acknowledge_entries(self) -> None:
        for reader in self._unacknowledged_readers:
            await reader.acknowledge_entries()

    async def send_entry(self, topic: str, data: bytes) -> None:
        def make_size_error(limit_name: str) -> InvalidValue:
            return InvalidValue(
                f"The {topic!r} event is {len(data):,} bytes, too large for {limit_name}. "
                "Increase that, or send a path or a URL instead."
            )

        if len(data) + _HEADER_RESERVE_BYTES > self._client.max_payload:
            raise make_size_error(f"the NATS server's max_payload of {self._client.max_payload:,}")
        subject = f"{self._config.prefix}.{topic}"
        headers = {"Nats-Msg-Id": compute_digest(data), SENDER_HEADER: get_sender_tag(self._config)}
        try:
            await self._jetstream.publish(subject, data, headers=headers)
        except NoStreamResponseError:
            # Without any stream, the next connection creates one.
            if await self._list_stream_names(subject) or not await self._list_stream_names(self._all_subjects):
                raise
            raise InvalidValue(
                f"No stream on {redact_url(self._config.url)} stores the subject {subject}. Add it to a stream."
            ) from None
        except APIError as error:
            if error.err_code == _MESSAGE_TOO_LARGE_ERROR_CODE:
                raise make_size_error("the max_msg_size of its NATS stream") from None
            raise

    async def close(self) -> None:
        tasks = [task for task in self._fetch_tasks.values() if task]
        for task in tasks:
            task.cancel()
        await asyncio.gather(self._client.close(), *tasks, return_exceptions=True)


async def connect(config: BridgeConfig, previous_backend: NatsBridgeBackend | None) -> NatsBridgeBackend:
    previous_client = previous_backend._client if previous_backend else None
    return NatsBridgeBackend(await connect_nats(config.url, previous_client), config)
