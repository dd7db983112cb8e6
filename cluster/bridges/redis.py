"""The bridge backend for Redis Streams, with one stream for each direction."""

import time
from typing import Any

from redis.exceptions import NoPermissionError, ResponseError

from raybus.cluster.bridges.backend import FETCH_BATCH_SIZE, FETCH_TIMEOUT_SECONDS, BridgeConfig, InboundEntry
from raybus.cluster.server_clients import connect_redis, find_redis_durability_problem
from raybus.cluster.server_urls import ServerConfigurationError, parse_server_url, redact_url

_EVENT_FIELD = b"event"


def _parse_id(entry_id: bytes) -> tuple[int, int]:
    milliseconds, _, sequence = entry_id.partition(b"-")
    return int(milliseconds), int(sequence)


class RedisBridgeBackend:
    """Implements `BridgeBackend`."""

    def __init__(self, client: Any, config: BridgeConfig) -> None:
        self._client = client
        self._config = config
        self._inbound_key, self._outbound_key = f"{config.prefix}:in", f"{config.prefix}:out"
        self._cursor = "0"
        self._fetched_ids: list[str] = []

    async def create_streams(self) -> bool:
        client, config, was_created = self._client, self._config, False
        if config.is_durable and parse_server_url(config.url).options.get("durable") != "false":
            await self._check_durability()
        if config.outbound_patterns and not await client.exists(self._outbound_key):
            was_created = True
            async with client.pipeline() as pipeline:  # Redis has no command that only creates an empty stream.
                pipeline.xgroup_create(self._outbound_key, config.consumer_name, "$", mkstream=True)
                await pipeline.xgroup_destroy(self._outbound_key, config.consumer_name).execute()
        if config.inbound_patterns:
            try:
                was_created = await client.xgroup_create(self._inbound_key, config.consumer_name, "0", mkstream=True)
            except ResponseError as error:
                if "BUSYGROUP" not in str(error):
                    raise
        return was_created

    async def _check_durability(self) -> None:
        problem: str | None
        try:
            info = await self._client.info()
        except NoPermissionError:
            problem = "does not report its persistence settings. Allow this user the INFO command"
        else:
            if not (problem := find_redis_durability_problem(info)):
                return
        raise ServerConfigurationError(
            f"The server {redact_url(self._config.url)} {problem}, or accept the risk with Bridge(durable=False)."
        )

    async def fetch_entries(self) -> list[InboundEntry]:
        consumer_name = self._config.consumer_name
        reply = await self._client.xreadgroup(
            consumer_name,
            consumer_name,
            {self._inbound_key: self._cursor},
            count=FETCH_BATCH_SIZE,
            block=FETCH_TIMEOUT_SECONDS * 1000,
        )
        entries = [
            InboundEntry(entry_id.decode(), (fields or {}).get(_EVENT_FIELD))
            for _, stream_entries in reply or ()
            for entry_id, fields in stream_entries
        ]
        self._fetched_ids = [entry.id for entry in entries]
        if not entries:
            self._cursor = ">"
        return entries

    async def acknowledge_entries(self) -> None:
        if self._fetched_ids:
            await self._client.xack(self._inbound_key, self._config.consumer_name, *self._fetched_ids)

    async def maintain_streams(self) -> None:
        """Trim the entries that are older than the retention time, on the inbound stream only if they were read."""
        client, config = self._client, self._config
        cutoff_id = (max(0, int((time.time() - config.retention_seconds) * 1000)), 0)
        if config.outbound_patterns:
            await self._trim_stream(self._outbound_key, cutoff_id)
        if config.inbound_patterns:
            for group in await client.xinfo_groups(self._inbound_key):
                if group["name"].decode() == config.consumer_name:
                    milliseconds, sequence = _parse_id(group["last-delivered-id"])
                    first_pending_id = (await client.xpending(self._inbound_key, config.consumer_name))["min"]
                    first_unread_id = _parse_id(first_pending_id) if first_pending_id else (milliseconds, sequence + 1)
                    await self._trim_stream(self._inbound_key, min(cutoff_id, first_unread_id))

    async def _trim_stream(self, key: str, first_retained_id: tuple[int, int]) -> None:
        await self._client.xtrim(key, minid="-".join(map(str, first_retained_id)), approximate=False)

    async def send_entry(self, topic: str, data: bytes) -> None:
        if await self._client.xadd(self._outbound_key, {_EVENT_FIELD: data}, nomkstream=True) is None:
            raise ConnectionError(f"the stream {self._outbound_key} does not exist")

    async def close(self) -> None:
        await self._client.aclose()


async def connect(config: BridgeConfig, previous_backend: RedisBridgeBackend | None) -> RedisBridgeBackend:
    return RedisBridgeBackend(await connect_redis(config.url), config)
