"""The state transitions of deliveries. No other module assigns `Delivery.state`."""

from collections.abc import Callable, Iterable, Mapping

from msgspec.structs import replace

from raybus.actors.broker.state.mailbox import Mailbox
from raybus.actors.broker.state.model import (
    BACKOFF,
    BLOCKED,
    BUFFERED,
    CLOSED,
    DEFERRED,
    LEASED,
    READY,
    SCHEDULED,
    SUSPENDED,
    UNROUTED,
    WITHHELD,
    AskScope,
    CausalPath,
    Delivery,
    RunState,
    SessionQueue,
    find_open_scope,
)
from raybus.actors.broker.state.observer_backlog import BacklogEntry, ObserverBacklog, QueueKey, is_backlogged
from raybus.actors.broker.state.payload_store import MIN_HELD_BYTES, PayloadStore
from raybus.actors.broker.state.routing import RouteTarget, RoutingTable, TargetKind
from raybus.actors.broker.state.session_queues import SessionQueues
from raybus.actors.broker.state.timer_queue import TimerQueue
from raybus.actors.protocol.records import FLAG_NEW_CHAIN, FLAG_OUTPUT, Envelope

_MAX_CHAIN_LENGTH = 512
"""The number of earlier turns in a causal chain that loop detection considers."""


def free_step_records(deliveries: Iterable[Delivery]) -> None:
    """Free the step records and the asks' payloads of committed turns that no retry can rerun, and of their callees."""
    stack = list(deliveries)
    while stack:
        delivery = stack.pop()
        asks = delivery.asks
        delivery.asks = delivery.step_records = delivery.prior_commit = delivery.checkpoints = None
        if not asks:
            continue
        # The scopes stay until the run ends, since the work that they caused may still refer to them.
        asker = replace(delivery, event=_drop_payload(delivery.event), parts=None, input_state=None)
        for scope in asks.values():
            if scope.committed_turns:
                stack += scope.committed_turns.values()
            scope.reply = scope.committed_turns = scope.rerun_ids = scope.deferred_work = None
            scope.asker, scope.question = asker, _drop_payload(scope.question)


def _drop_payload(event: Envelope) -> Envelope:
    return replace(event, payload=b"{}", delta=None)


def _needs_session_queue(delivery: Delivery, target: RouteTarget) -> bool:
    is_unordered = target.is_unordered and not delivery.run.has_named_session
    return target.is_exclusive or not (delivery.event.scope or is_unordered)


class DeliveryTracker:
    """Performs each transition with its updates to the runs, mailboxes, session queues and timers.

    A transition that needs a follow-up decision adds its subject to one of the worklists, which `RunReconciler` drains.
    """

    def __init__(self, routing: RoutingTable, mailboxes: Mapping[str, Mailbox], runs: Mapping[str, RunState]) -> None:
        self._targets = routing.targets
        self._mailboxes = mailboxes
        self.session_queues = SessionQueues()
        self.observer_backlog = ObserverBacklog(mailboxes, self.session_queues)
        self.load_run: Callable[[str, str], RunState | None] = lambda run_id, _: runs.get(run_id)
        """Returns the run with an id, for the observer with a name. After recovery, it reloads passivated runs."""
        self.timer_queue = TimerQueue()
        self.payloads = PayloadStore()

        # Worklists.
        self.newly_unrouted: list[Delivery] = []
        self.with_obsolete_target: list[Delivery] = []
        """Deliveries whose turn was leased under an earlier plan, and must run again."""
        self.newly_buffered: list[Delivery] = []
        """Join inputs, each of which may complete its join."""
        self.dirty_scopes: dict[AskScope, None] = {}
        self.closed_scopes: list[AskScope] = []
        self.closed_while_leased: list[Delivery] = []
        self.extended_queues: dict[tuple[RouteTarget, SessionQueue], None] = {}
        """Where a delivery to a batch handler has been blocked. It may fill the batch of the queue's head."""

    def add_events(
        self, run: RunState, events: Iterable[Envelope], cause: Delivery | None = None, turn_checksum: int = 0
    ) -> None:
        """Open a delivery for each address of each of `events`.

        The deliveries continue the causal chain of `cause`. A nonzero `turn_checksum` adds the turn of `cause` to it.
        """
        cause_checksums: tuple[int, ...] = ()
        cause_path: CausalPath | None = None
        if cause is not None:
            cause_checksums, cause_path = cause.causal_checksums, cause.causal_path
            if turn_checksum:
                # Concatenation allocates less than unpacking, which builds a list first.
                cause_checksums = cause_checksums[-_MAX_CHAIN_LENGTH:] + (turn_checksum,)  # noqa: RUF005
                cause_path = (cause.target.agent_name, cause.event.topic, cause_path)
        for recorded_event in events:
            event = recorded_event
            if len(event.payload) >= MIN_HELD_BYTES:
                event = replace(event, payload=self.payloads.hold_payload(event.payload), delta=None)
                if run.entry_event is recorded_event:
                    run.entry_event = event
                elif event.scope == event.id:
                    run.scopes[event.id].question = event
            last_id, checksums, path = event.id, cause_checksums, cause_path
            if flags := event.flags:
                if flags & FLAG_OUTPUT:
                    run.outputs.append(event)
                if flags & FLAG_NEW_CHAIN:
                    checksums, path = (-event.id,), None
            scope = None
            if event.scope:
                if event.answers:
                    self.close_scope(run.scopes[event.answers], event)
                scope = find_open_scope(run.scopes[event.scope])
            for address in event.to:
                last_id += 1
                target = self._targets[address]
                delivery = Delivery(last_id, run, event, target, checksums, path, scope)
                if target.is_unordered and scope is None and not run.has_named_session:
                    run.open_deliveries[last_id] = delivery  # The fast path of `open_delivery`.
                    delivery.state = READY
                    self._mailboxes[target.agent_name].push(delivery)
                else:
                    self.open_delivery(delivery)
            run.next_id = last_id + 1

    def open_delivery(self, delivery: Delivery, bypasses_backlog: bool = False) -> None:
        """Add a new or closed `delivery` to its run, in the initial state for its kind of target.

        With `bypasses_backlog`, a delivery to an observer enters its session queue even if the observer is behind.
        """
        run, target, delivery_id = delivery.run, delivery.target, delivery.id
        kind = target.kind
        if target.is_observer:
            delivery.scope = None
        elif scope := delivery.scope:
            scope.members[delivery_id] = delivery
            self.dirty_scopes[scope] = None
        if kind is TargetKind.TURN or (kind is TargetKind.JOIN and delivery.parts):
            if target.is_observer:
                run.observer_deliveries[delivery_id] = delivery
                if not bypasses_backlog and self.observer_backlog.offer_delivery(delivery):
                    delivery.state = BLOCKED
                    return
                self.observer_backlog.on_delivery_queued(delivery)
            else:
                run.open_deliveries[delivery_id] = delivery
                if self.observer_backlog.entries and not self.observer_backlog.preserves_entries:
                    self.admit_all_entries((target.queue_name, run.session))
            if (target.is_exclusive or _needs_session_queue(delivery, target)) and not self.session_queues.add_delivery(
                delivery
            ):
                delivery.state = BLOCKED
                if target.max_batch_size and (queue := delivery.session_queue):
                    self.extended_queues[target, queue] = None
            else:
                delivery.state = READY
                self._mailboxes[target.agent_name].push(delivery)
        elif kind is TargetKind.JOIN:
            delivery.state = BUFFERED
            run.buffered_deliveries[delivery_id] = delivery
            run.join_buffers.setdefault((target.address, delivery.event.branch), {})[delivery_id] = delivery
            self.newly_buffered.append(delivery)
        elif kind is TargetKind.MISSING:
            delivery.state = UNROUTED
            (run.observer_deliveries if target.is_observer else run.open_deliveries)[delivery_id] = delivery
            self.newly_unrouted.append(delivery)
        else:
            delivery.state = SCHEDULED
            run.scheduled_deliveries[delivery_id] = delivery
            if kind is TargetKind.TIMER:
                delivery.due_at = delivery.event.due
            else:
                run.mark_effect(delivery)
                if target.agent.timeout is not None:
                    delivery.due_at = run.updated_at + target.agent.timeout
            if delivery.due_at:
                self.timer_queue.schedule(delivery.due_at, delivery)

    def admit_entry(self, key: QueueKey, entry: BacklogEntry) -> RunState | None:
        """Move the delivery of a backlog `entry` to its session queue. Return its run, or `None` if `load_run` does."""
        run_id, delivery_id = entry
        if (run := self.load_run(run_id, self.observer_backlog.entries[key][entry].agent_name)) is None:
            return None
        self.observer_backlog.remove_entry(key, entry)
        if is_backlogged(delivery := run.observer_deliveries[delivery_id]):
            delivery.target = self._targets[delivery.target.address]
            self.open_delivery(delivery, bypasses_backlog=True)
            if delivery.due_at:
                self.schedule_attempt(delivery, delivery.due_at, is_suspended=False)
        return run

    def admit_all_entries(self, key: QueueKey) -> list[RunState]:
        """Call `admit_entry` for the whole backlog of `key`, regardless of capacity. Return the runs."""
        entries = list(self.observer_backlog.entries.get(key, ()))
        return [run for entry in entries if (run := self.admit_entry(key, entry)) is not None]

    def retarget_delivery(self, delivery: Delivery) -> None:
        """Give an open `delivery` without a lease the current target at its address, keeping its position if it can."""
        if is_backlogged(delivery):
            return  # It gets the current target when it is admitted.
        old_target, queue, state = delivery.target, delivery.session_queue, delivery.state
        target = self._targets[old_target.address]
        if state is BLOCKED or state is DEFERRED or state is SCHEDULED:
            has_valid_position = True
        elif queue is not None:
            has_valid_position = len(queue.active) == 1 or not target.is_exclusive
        else:
            has_valid_position = state is not BUFFERED and not _needs_session_queue(delivery, target)
        is_same_queue = queue is None or queue.key[0] == target.queue_name
        if state is DEFERRED or (target.kind is old_target.kind and has_valid_position and is_same_queue):
            delivery.target = target
            if queue is not None and state is not BLOCKED:
                queue.is_exclusive = target.is_exclusive
            if state is WITHHELD:
                self.enqueue_delivery(delivery)
        else:
            self.close_delivery(delivery)
            delivery.run.started_turn_count += bool(delivery.turn_checksum)
            delivery.target = target
            self.open_delivery(delivery, bypasses_backlog=True)

    def defer_delivery(self, delivery: Delivery) -> None:
        """Open `delivery` without queueing it. It keeps its run and its ask open until it is resumed or discarded."""
        delivery.state = DEFERRED
        delivery.run.buffered_deliveries[delivery.id] = delivery
        if scope := delivery.scope:
            scope.members[delivery.id] = delivery

    def enqueue_delivery(self, delivery: Delivery) -> None:
        """Make an open `delivery` ready, and add it to its agent's mailbox."""
        if delivery.target.is_obsolete:
            delivery.state = WITHHELD
            self.with_obsolete_target.append(delivery)
            return
        delivery.state = READY
        self._mailboxes[delivery.target.agent_name].push(delivery)

    def release_deliveries(self, deliveries: Iterable[Delivery], *, withhold: bool = False) -> None:
        """Make each open turn of an ended batch blocked again or, if it may run, ready or with `withhold` withheld."""
        for delivery in deliveries:
            if delivery.session_queue is not None and delivery not in delivery.session_queue.active:
                delivery.state = BLOCKED
            elif withhold and not delivery.target.is_obsolete:
                delivery.state = WITHHELD
            else:
                self.enqueue_delivery(delivery)

    def withhold_delivery(self, delivery: Delivery) -> None:
        """Remove a ready `delivery` from its mailbox."""
        self._mailboxes[delivery.target.agent_name].remove(delivery)
        delivery.state = WITHHELD

    def mark_withheld(self, delivery: Delivery) -> None:
        """Set the state of a dequeued `delivery` that is not going to be leased."""
        delivery.state = WITHHELD

    def mark_leased(self, delivery: Delivery, turn_checksum: int) -> None:
        """Set the state of a dequeued `delivery`. `turn_checksum` is zero if the turn is not a step."""
        delivery.state = LEASED
        if turn_checksum:
            if not delivery.turn_checksum:
                delivery.run.started_turn_count += 1
            delivery.turn_checksum = turn_checksum

    def schedule_attempt(self, delivery: Delivery, due_at: float, *, is_suspended: bool) -> None:
        """Make `delivery` ready at the UTC time `due_at` or, with `is_suspended`, when an ask ends, or else now."""
        if delivery.state not in (READY, LEASED, WITHHELD, BACKOFF, SUSPENDED):
            if is_backlogged(delivery):
                delivery.due_at = due_at
            return  # Under a changed plan, a replayed delivery can be waiting for something else.
        if delivery.state is READY:
            self.withhold_delivery(delivery)
        delivery.due_at = due_at
        if due_at:
            delivery.state = BACKOFF
            self.timer_queue.schedule(due_at, delivery)
        elif is_suspended:
            delivery.state = SUSPENDED
        else:
            self.enqueue_delivery(delivery)

    def start_finalization(self, delivery: Delivery) -> None:
        """Detach `delivery` from its asks and make its finalization ready. It keeps its position in its session."""
        if scope := delivery.scope:
            del scope.members[delivery.id]
        self.abort_asks(delivery)
        delivery.run.started_turn_count -= bool(delivery.turn_checksum)
        delivery.scope = delivery.asks = None
        delivery.turn_checksum = delivery.failure_count = delivery.crash_count = 0
        delivery.attempt += 1
        delivery.is_finalizing, delivery.is_start_recorded = True, False
        self.schedule_attempt(delivery, 0, is_suspended=False)

    def close_delivery(self, delivery: Delivery) -> None:
        """Remove `delivery` from its run, mailbox, session queue and ask."""
        run, state, target = delivery.run, delivery.state, delivery.target
        if run.open_deliveries.pop(delivery.id, None) is None:
            if state is BUFFERED:
                buffer_key = (target.address, delivery.event.branch)
                del run.buffered_deliveries[delivery.id], run.join_buffers[buffer_key][delivery.id]
                if not run.join_buffers[buffer_key]:
                    del run.join_buffers[buffer_key]
            elif state is DEFERRED:
                del run.buffered_deliveries[delivery.id]
            elif state is SCHEDULED:
                del run.scheduled_deliveries[delivery.id]
            else:
                del run.observer_deliveries[delivery.id]
                self.observer_backlog.on_delivery_closing(delivery)
        if state is READY:
            self._mailboxes[target.agent_name].remove(delivery)
        delivery.state = CLOSED
        if delivery.turn_checksum:
            run.started_turn_count -= 1
        if delivery.lease is not None:
            self.closed_while_leased.append(delivery)
        queue = delivery.session_queue
        if queue is not None and (unblocked := self.session_queues.remove_delivery(delivery, queue)):
            for successor in unblocked:
                if successor.state is BLOCKED:  # Otherwise it is leased, in the batch of `delivery`.
                    self.enqueue_delivery(successor)
        if scope := delivery.scope:
            del scope.members[delivery.id]
            self.dirty_scopes[scope] = None

    def abort_deliveries(self, deliveries: list[Delivery]) -> list[Delivery]:
        """Close `deliveries` and, recursively, the members of their open asks. Return every delivery that closed."""
        aborted = []
        stack = deliveries[::-1]
        while stack:
            delivery = stack.pop()
            if delivery.state is not CLOSED:
                self.close_delivery(delivery)
                delivery.run.aborted_turn_count += bool(delivery.turn_checksum)
                aborted.append(delivery)
                stack += self.abort_asks(delivery)
        return aborted

    def abort_asks(self, asker: Delivery) -> list[Delivery]:
        """Close the open asks of a closed `asker`. Return their members, for `abort_deliveries`."""
        members: list[Delivery] = []
        for scope in (asker.asks or {}).values():
            if scope.is_open:
                scope.is_open = False
                members += scope.members.values()
        return members

    def close_scope(self, scope: AskScope, reply: Envelope | None) -> None:
        """End an ask with `reply`, or as failed with `None`. Its remaining members move to the enclosing open ask."""
        scope.is_open, scope.reply = False, reply
        if reply is not None and scope.committed_turns:
            free_step_records(scope.committed_turns.values())
            scope.committed_turns = scope.rerun_ids = None
        enclosing_scope = find_open_scope(scope.parent)
        for member in scope.members.values():
            member.scope = enclosing_scope
        if enclosing_scope is not None:
            enclosing_scope.members.update(scope.members)
        scope.members.clear()
        self.closed_scopes.append(scope)
        if scope.asker.state is SUSPENDED:
            self.enqueue_delivery(scope.asker)
