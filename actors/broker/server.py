"""A broker's I/O loop: receive messages, advance the state machine, sync the journal, and only then send."""

import asyncio
import logging
import math
from collections import deque
from itertools import islice
from typing import TYPE_CHECKING, Any

from raybus.actors import tracing
from raybus.actors.broker.budget_exchanger import BudgetExchanger
from raybus.actors.broker.failure_log import FailureLogger
from raybus.actors.broker.hooks import SupervisionPolicy
from raybus.actors.broker.outbox_relay import OutboxRelay
from raybus.actors.broker.peer_connection import MAX_BATCH_SIZE, PeerConnection
from raybus.actors.broker.retention import RetentionTask
from raybus.actors.broker.state_machine import BrokerStateMachine
from raybus.actors.client.broker_client import BrokerClient
from raybus.actors.clock import Clock, TimerHandle
from raybus.actors.journal.interface import Journal
from raybus.actors.protocol.channel import Channel, ChannelListener, Connector, connect_in_process
from raybus.actors.protocol.plan import Plan
from raybus.actors.protocol.run_status import TERMINAL_STATUSES

if TYPE_CHECKING:
    from raybus.actors.broker.telemetry.interceptor import TelemetryInterceptor

log = logging.getLogger("raybus")

_MIN_SLEEP_SECONDS = 0.001
_MAX_SLEEP_SECONDS = 3_600
_MIN_CLOCK_JUMP_SECONDS = 0.5
_MAX_MESSAGES_PER_COMMIT = 1_024


class BrokerServer:
    """Runs the broker of `shard` on the current event loop.

    `policy` makes the supervision decisions, and `connect` reaches the brokers of all shards. Call `start`, `serve`
    and `close`, in that order.
    """

    def __init__(
        self, plan: Plan, shard: int, journal: Journal, policy: SupervisionPolicy, connect: Connector, clock: Clock
    ) -> None:
        self._plan = plan
        self._shard = shard
        self._journal = journal
        self._policy = policy
        self._clock = clock
        self._client = BrokerClient(connect, plan.shards, clock, response_timeout=None)
        self._failure_logger = FailureLogger(clock)
        self._connections: dict[PeerConnection, None] = {}
        self._inbox: deque[tuple[PeerConnection, list[Any] | None]] = deque()
        self._wakeup_event = asyncio.Event()
        self._timer: TimerHandle | None = None
        self._timer_due_at = math.inf
        self._is_closed = False
        self._telemetry: TelemetryInterceptor | None = None

    async def start(self) -> None:
        """Recover from the journal, and make a first commit to verify that it is writable.

        Raises `WiringError` if the plan is incompatible with the journal, and `JournalError` if the journal fails.
        """
        now = self._clock.utc()
        self._clock_offset = now - self._clock.monotonic()
        self.state_machine = BrokerStateMachine(self._plan, self._shard, self._journal, self._policy, now)
        context = self.state_machine.context
        resident_run_count = sum(run.status not in TERMINAL_STATUSES for run in context.projection.runs.values())
        if open_run_count := resident_run_count + context.passivation.waiting_run_count:
            log.warning("Resuming %d open run%s from the journal.", open_run_count, "s" * (open_run_count > 1))
        context.flush_records()
        await self._journal.sync()
        if tracing.get_sdk_tracer_provider() or tracing.get_sdk_meter():
            from raybus.actors.broker.telemetry.interceptor import TelemetryInterceptor

            self._telemetry = TelemetryInterceptor(context)
        self._retention = RetentionTask(context, self._shard, self._client)

    def accept(self, channel: Channel) -> ChannelListener:
        """Return the listener for the new connection `channel`. A closed server closes the connection."""
        connection = PeerConnection(channel, self.enqueue_messages)
        if self._is_closed:
            asyncio.get_running_loop().call_soon(channel.close)
        else:
            self._connections[connection] = None
        return connection

    def enqueue_messages(self, connection: PeerConnection, messages: list[Any] | None) -> None:
        """Queue `messages` for the next iteration. `None` means that `connection` has closed."""
        self._inbox.append((connection, messages))
        self._wakeup_event.set()

    async def serve(self) -> None:
        """Run the loop until cancelled.

        After any error the projection may be ahead of the journal, so the server must be replaced.
        """
        try:
            async with asyncio.TaskGroup() as task_group:
                resumed = self.state_machine.backups.outbox_resumed
                connect_in_process(
                    self.accept, lambda channel: OutboxRelay(channel, self._shard, self._client, task_group, resumed)
                )
                task_group.create_task(self._retention.schedule_purges(self._wakeup_event.set))
                exchanger = BudgetExchanger(self.state_machine.budgets, self._shard, self._client)
                task_group.create_task(exchanger.run_exchanges(self._wakeup_event.set))
                if self._telemetry:
                    task_group.create_task(self._telemetry.run_export_loop(self._wakeup_event.set))
                try:
                    while True:
                        await self._run_iteration()
                finally:
                    self.state_machine.backups.end_backup()
                    self._client.abort()
        except ExceptionGroup as group:
            raise group.exceptions[0] from None

    async def _run_iteration(self) -> None:
        state_machine, context, inbox = self.state_machine, self.state_machine.context, self._inbox
        context.now, context.uptime = self._clock.utc(), self._clock.monotonic()
        if abs(jump_seconds := context.now - context.uptime - self._clock_offset) > _MIN_CLOCK_JUMP_SECONDS:
            self._clock_offset += jump_seconds
            self._timer_due_at = math.inf
            state_machine.on_clock_jump(jump_seconds)
        message_count, message_limit = 0, self._compute_message_limit()
        while inbox and message_count < message_limit:
            connection, messages = inbox.popleft()
            if messages is None:
                self._connections.pop(connection, None)
                state_machine.disconnect(connection.peer)
            else:
                state_machine.receive(connection.peer, messages)
                message_count += len(messages)
                if messages is connection.last_batch_of_window:
                    connection.resume_reading()
        state_machine.advance()
        if self._retention.is_due:
            self._retention.purge_expired_runs()

        await self._journal.sync()
        if self._telemetry:
            self._telemetry.on_journal_synced()
        for connection in self._connections:
            peer = connection.peer
            if peer.send_buffer and connection.flush():
                context.subscriptions.evict_peer(peer)
                connection.flush()
            if (peer.page_bytes or peer.postponed_reads) and not peer.is_congested:
                peer.page_bytes = 0
                if peer.postponed_reads:  # At the front, so that they precede any request that cancels them.
                    inbox.appendleft((connection, peer.take_postponed_reads()))
        if context.failure_log:
            self._failure_logger.log_failures(context.failure_log)
            context.failure_log.clear()

        if context.erasure.next_due <= context.now:
            context.erasure.run_step(context.now)

        due_at = min(state_machine.next_due, context.erasure.next_due)
        if inbox or due_at <= context.now or self._retention.is_due:
            await asyncio.sleep(0)
            return
        if due_at < self._timer_due_at:
            self._set_timer(due_at, context.now)
        self._journal.begin()  # Opens the next transaction while no turn is waiting for it.
        self._wakeup_event.clear()
        await self._wakeup_event.wait()

    def _compute_message_limit(self) -> int:
        """Return the number of messages after which the next commit takes no further batch from the inbox.

        A larger commit costs less for each message. It takes only half of a backlog: with all of it, the runs would
        advance in lockstep, and the other processes would idle meanwhile.
        """
        backlog_count = 0
        for _, messages in islice(self._inbox, 2 * _MAX_MESSAGES_PER_COMMIT):
            backlog_count += len(messages or ())
        return min(max(backlog_count // 2, MAX_BATCH_SIZE), _MAX_MESSAGES_PER_COMMIT)

    def _set_timer(self, due_at: float, now: float) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._timer_due_at = due_at
        delay_seconds = min(max(due_at - now, _MIN_SLEEP_SECONDS), _MAX_SLEEP_SECONDS)
        self._timer = self._clock.call_later(delay_seconds, self._on_timer)

    def _on_timer(self) -> None:
        self._timer_due_at = math.inf
        self._wakeup_event.set()

    async def close(self, *, keep_journal: bool = False) -> None:
        """Close the connections and the journal. With `keep_journal`, roll the journal back and leave it open."""
        self._is_closed = True
        if self._timer is not None:
            self._timer.cancel()
        for connection in list(self._connections):
            connection.close()
        self._failure_logger.flush()
        if keep_journal:
            self._journal.rollback()
        await self._client.close()
        if self._telemetry:
            await self._telemetry.close()
        if not keep_journal:
            await self._journal.close()
