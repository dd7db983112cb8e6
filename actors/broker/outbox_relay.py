"""Drains a broker's outbox: starts the runs that turns have published into other sessions."""

import asyncio
from typing import Any

import msgspec

from raybus.actors.client.blob_transfer import BlobTransfer
from raybus.actors.client.broker_client import BrokerClient
from raybus.actors.errors import RaybusError
from raybus.actors.protocol.addresses import OUTBOX_AGENT, derive_child_run_id
from raybus.actors.protocol.channel import Channel
from raybus.actors.protocol.metadata import list_blob_ids
from raybus.actors.protocol.plan import LimitOverrides
from raybus.actors.protocol.records import FLAG_UNVALIDATED, RunOrigin
from raybus.actors.protocol.wire import AcquireSpawnPermit, CompleteTurn, FailTurn, RegisterReplica, StartRun, StartTurn
from raybus.actors.sharding import get_shard

_PREFETCH_LIMIT = 1_000
_decode_spawn_context = msgspec.msgpack.Decoder(tuple[RunOrigin, LimitOverrides | None, int | None]).decode


class OutboxRelay:
    """Acts as a replica of the broker of `shard` over `channel`, and as a `client` of every broker.

    A child run's id is derived from the event that spawns it, so a redelivery after a crash starts no second run.
    """

    def __init__(
        self, channel: Channel, shard: int, client: BrokerClient, task_group: asyncio.TaskGroup, resumed: asyncio.Event
    ) -> None:
        """A backup pauses the relay by clearing `resumed`."""
        self._resumed = resumed
        self._channel = channel
        self._client = client
        self._task_group = task_group
        self._blob_transfer = BlobTransfer(client, source_shard=shard)
        channel.send([RegisterReplica(agent=OUTBOX_AGENT, replica=OUTBOX_AGENT, prefetch_limit=_PREFETCH_LIMIT)])

    def on_items(self, items: list[Any]) -> None:
        """Start a task for each dispatched outbox message."""
        for message in items:
            if isinstance(message, StartTurn) and not self._client.close_error:
                self._task_group.create_task(self._forward_message(message))

    def on_drained(self) -> None:
        """Do nothing: an in-process channel is never congested."""

    def on_closed(self) -> None:
        """Do nothing: the broker's task group cancels the relay's tasks."""

    async def _wait_until_resumed(self) -> None:
        while not self._resumed.is_set():
            await self._resumed.wait()

    async def _forward_message(self, turn: StartTurn) -> None:
        await self._wait_until_resumed()
        try:
            report = await self._start_child_run(turn)
        except (RaybusError, ValueError) as error:
            if self._client.close_error:
                return
            report = FailTurn(turn.lease, reason="invalid", detail=str(error))
        await self._wait_until_resumed()
        self._channel.send([report])

    async def _start_child_run(self, turn: StartTurn) -> CompleteTurn | FailTurn:
        client, event = self._client, turn.event
        assert turn.step_records is not None
        assert event.session is not None
        origin, limits, max_spawns = _decode_spawn_context(turn.step_records[OUTBOX_AGENT])
        child_run_id = derive_child_run_id(turn.run, event)
        if max_spawns is not None:
            root_shard = get_shard(origin.root_session, client.shard_count)
            if not await client.call(root_shard, AcquireSpawnPermit(0, origin, child_run_id, max_spawns), bool):
                return FailTurn(turn.lease, reason="spawns", detail="")
        request = StartRun(
            0, child_run_id, event.topic, event.payload, wait=False, is_new_id=False, session=event.session,
            limits=limits, is_unvalidated=bool(event.flags & FLAG_UNVALIDATED), trace=event.trace, hop=event.hop,
            source=event.source, origin=origin, tenant=turn.tenant, priority=turn.priority,
        )  # fmt: skip
        shard, blob_ids = get_shard(event.session, client.shard_count), list_blob_ids(event.payload)
        if blob_ids or event.session in self._blob_transfer.uploading_sessions:
            await self._blob_transfer.start_run(shard, request, dict.fromkeys(blob_ids))
        else:
            await client.call(shard, request)
        return CompleteTurn(turn.lease, [])
