"""The agent that waits for the times of one schedule, builds its messages and starts its runs."""

import asyncio
import contextlib
import inspect
import logging
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from zoneinfo import ZoneInfo

from raybus.actors.agents.agent import Agent
from raybus.actors.agents.context import Context
from raybus.actors.client.blob_transfer import BlobTransfer
from raybus.actors.client.broker_client import BrokerClient
from raybus.actors.messages import Event, Message
from raybus.actors.protocol import wire
from raybus.actors.protocol.run_status import TERMINAL_STATUSES
from raybus.actors.protocol.schedules import FALLBACK_TOPIC_PREFIX, ScheduleFiring
from raybus.actors.serialization import dump_untyped
from raybus.actors.serialization.envelopes import encode_message
from raybus.actors.sharding import get_session_name, get_shard
from raybus.schedules.listing import ScheduleInfo, list_schedules

log = logging.getLogger("raybus")

MessageSource = Message | Event | Callable[[datetime], Message | Event | Awaitable[Message | Event]]

_BUILD_TIMEOUT_SECONDS = 10.0
"""The time for which a message function may delay the start of its run."""
_POLL_SECONDS = 10.0
"""The longest wait, in real time. It bounds the delay of a firing after a jump of the wall clock."""


class ScheduleAgent(Agent):
    """Holds no position of its own: it reads that from the brokers before each firing."""

    def __init__(self, name: str, message: MessageSource, timezone: str, session: str | None, overlap: str) -> None:
        self._name = name
        self._message = message
        self._timezone = ZoneInfo(timezone)
        self._session = session
        self._overlap = overlap

    async def __raybus_attach__(self, client: BrokerClient, replica_id: str) -> asyncio.Task[None]:
        """Return the task that fires the schedule."""
        self._client, self._replica_id = client, replica_id
        self._blob_transfer = BlobTransfer(client)
        self._task = asyncio.create_task(self._run_schedule())
        return self._task

    async def stop(self) -> None:
        self._task.cancel()
        await asyncio.wait([self._task])

    async def _run_schedule(self) -> None:
        while not self._client.close_error:
            try:
                delay_seconds = await self._fire_if_due()
            except Exception:
                log.exception("The schedule %s could not fire, and keeps retrying.", self._name)
                delay_seconds = _POLL_SECONDS
            if delay_seconds > 0:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_POLL_SECONDS):
                        await self._client.clock.sleep(delay_seconds)

    async def _fire_if_due(self) -> float:
        """Start or skip the firing that is due, if any. Return the seconds to wait before the next call."""
        client = self._client
        await client.call_all(wire.AwaitSoleReplica(0, self._replica_id))
        now = client.clock.utc()
        schedules = await list_schedules(client.query_shard, client.shard_count, now)
        schedule = next((schedule for schedule in schedules if schedule.name == self._name), None)
        if schedule is None:  # A deploy has removed it.
            return _POLL_SECONDS
        if schedule.next_at.timestamp() > now:
            return schedule.next_at.timestamp() - client.clock.utc()
        if self._overlap == "skip" and schedule.last_run and await self._is_run_open(schedule.last_run):
            firing = ScheduleFiring(self._name, schedule.next_at, schedule.last_run)
            await client.call(0, wire.SkipFiring(0, firing, self._replica_id))
            log.warning(
                "The schedule %s skips its firing of %s, because its run %r is still open.",
                self._name, schedule.next_at.isoformat(), schedule.last_run,
            )  # fmt: skip
        else:
            await self._fire(schedule)
        return 0

    async def _is_run_open(self, run_id: str) -> bool:
        pages = await self._client.query_all_shards(wire.ListRuns(id=run_id))
        return any(row.status not in TERMINAL_STATUSES for rows in pages for row in rows)

    async def _fire(self, schedule: ScheduleInfo) -> None:
        scheduled_at = schedule.next_at.astimezone(UTC)
        timestamp = scheduled_at.isoformat().replace("+00:00", "Z")
        firing = ScheduleFiring(self._name, scheduled_at, last_run=f"{self._name}:{timestamp}")
        try:
            async with asyncio.timeout(_BUILD_TIMEOUT_SECONDS):
                message = await self._build_message(scheduled_at)
            await self._start_run(firing, encode_message(message))
        except Exception:  # `publish_message` repeats the work in a turn, whose failure is a dead letter.
            payload = dump_untyped({"scheduled_at": scheduled_at.isoformat()})
            await self._start_run(firing, wire.OutgoingMessage(FALLBACK_TOPIC_PREFIX + self._name, payload))

    async def _build_message(self, scheduled_at: datetime) -> Message | Event:
        if isinstance(self._message, Message | Event):
            return self._message
        message = await asyncio.to_thread(self._message, scheduled_at.astimezone(self._timezone))
        return await message if inspect.isawaitable(message) else message

    async def _start_run(self, firing: ScheduleFiring, message: wire.OutgoingMessage) -> None:
        request = wire.StartScheduledRun(
            0, firing.last_run, message.topic, message.payload, wait=False, is_new_id=False, session=self._session,
            is_unvalidated=message.is_unvalidated, source=self._name, firing=firing, replica=self._replica_id,
        )  # fmt: skip
        shard = get_shard(get_session_name(request.run, self._session), self._client.shard_count)
        blob_contents = message.blob_contents if isinstance(message, wire.MessageWithBlobs) else {}
        await self._blob_transfer.start_run(shard, request, blob_contents)

    async def publish_message(self, event: Event, ctx: Context) -> None:
        """Build and publish the message of a firing whose run had to start without it."""
        ctx.publish(await self._build_message(datetime.fromisoformat(event.payload["scheduled_at"])))
