"""A replica's connection to one broker."""

from __future__ import annotations

import asyncio
from contextvars import Context
from typing import TYPE_CHECKING, Any

from raybus.actors.client.blob_transfer import BlobTransfer
from raybus.actors.protocol.channel import Channel
from raybus.actors.protocol.wire import (
    EvictState,
    GetReplicaStats,
    RequeueTurn,
    SetPrefetchLimit,
    StartBatch,
    StartTurn,
    SuccessResponse,
    TurnCallResult,
)
from raybus.actors.replica.runtime.late_records import LateRecordQueue
from raybus.actors.replica.runtime.step_reports import RunningSteps
from raybus.actors.replica.turn import Turn
from raybus.actors.replica.turn_order import insert_turn

if TYPE_CHECKING:
    from raybus.actors.replica.scheduler import TurnScheduler

_CHUNK_INTERVAL_SECONDS = 0.005
"""Chunks alone cause at most one write in this time. A write costs the replica, the broker and the reader a wakeup."""


class BrokerConnection:
    """One connection to a shard. When it closes, its turns are cancelled and the broker dispatches them again."""

    def __init__(
        self,
        shard: int,
        channel: Channel,
        scheduler: TurnScheduler,
        owner: str,
        late_records: LateRecordQueue,
        blob_transfer: BlobTransfer,
    ) -> None:
        self.blob_transfer = blob_transfer
        self.owner = owner
        """The replica, as `StepRecord.owner` names it."""
        self.late_records = late_records
        self.shard = shard
        self.channel = channel
        self.turns: dict[int, Turn] = {}
        self.running_steps = RunningSteps()
        self.prefetch_limit = 0
        self.disconnected = asyncio.Event()
        self.flushed = asyncio.Event()
        self.state_cache = scheduler.state_cache
        self._scheduler = scheduler
        self._outgoing: list[Any] = []
        self._is_flush_scheduled = False
        self._is_chunk_interval_open = False
        self._call_soon = scheduler.loop.call_soon
        self.create_future = scheduler.loop.create_future

    def send(self, item: object) -> None:
        """Queue `item`, to be sent in one batch with the others from this pass of the event loop."""
        if not self._is_flush_scheduled:
            self._is_flush_scheduled = True
            self._call_soon(self.flush)
        self._outgoing.append(item)

    def send_chunk(self, item: object) -> None:
        """Queue `item` like `send`. Shortly after another chunk, it waits for the next batch or the interval's end."""
        if self._is_chunk_interval_open:
            self._outgoing.append(item)
        else:
            self._open_chunk_interval()
            self.send(item)

    def _open_chunk_interval(self) -> None:
        self._is_chunk_interval_open = True
        # The turn's context variables would keep its state alive.
        self._scheduler.loop.call_later(_CHUNK_INTERVAL_SECONDS, self._end_chunk_interval, context=Context())

    def _end_chunk_interval(self) -> None:
        self._is_chunk_interval_open = False
        if self._outgoing:
            self._open_chunk_interval()
            self.flush()

    def flush(self) -> None:
        self._is_flush_scheduled = False
        if items := self._outgoing:
            self._outgoing = []
            self.channel.send(items)

    def set_prefetch_limit(self, limit: int) -> None:
        if limit != self.prefetch_limit:
            self.prefetch_limit = limit
            self.send(SetPrefetchLimit(limit))

    def request_flush_acknowledgement(self) -> None:
        """Make the broker set `flushed` once it has processed every item sent so far."""
        self.send(GetReplicaStats(0, ""))

    def on_items(self, items: list[Any]) -> None:
        scheduler, turns, queue = self._scheduler, self.turns, self._scheduler.queue
        for item in items:
            if type(item) is StartTurn or type(item) is StartBatch:
                turn = turns[item.lease] = Turn(item, self)
                if item.cached_lease:
                    turn.cached_state = self.state_cache.take_state(item.session, item.cached_lease)
                    if turn.cached_state is None:  # It was just evicted. The next dispatch includes the state.
                        turn.send_report(RequeueTurn(item.lease))
                        continue
                if queue and ((last := queue[-1].request).tenant != item.tenant or last.priority != item.priority):
                    insert_turn(queue, turn)
                else:
                    queue.append(turn)
            elif type(item) is EvictState:
                self.state_cache.take_state(item.session, item.lease)
            elif type(item) is SuccessResponse and item.call:
                self.late_records.acknowledge(item.call)
            elif type(item) is SuccessResponse:
                self.flushed.set()
            elif (open_turn := turns.get(item.lease)) is None:
                pass
            elif type(item) is TurnCallResult:
                open_turn.resolve_call(item)
            else:
                open_turn.is_revoked = True
                open_turn.cancel(cancel_once_steps=item.is_run_cancelled)
        scheduler.on_turns_queued()

    def on_drained(self) -> None:
        pass

    def on_closed(self) -> None:
        for turn in list(self.turns.values()):
            turn.cancel(cancel_once_steps=False)
        self.state_cache.evict_connection(self.send)
        self.disconnected.set()
        self.flushed.set()
