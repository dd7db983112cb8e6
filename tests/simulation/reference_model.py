"""A model of the durable records that shares no logic with `RunProjection`.

The brokers' messages are checked against it.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from hashlib import blake2b

import msgspec

from raybus.actors.protocol import records, wire
from raybus.actors.protocol.metadata import strip_metadata
from raybus.actors.protocol.state_deltas import decode_reference
from raybus.actors.protocol.step_records import FINISHED, decode_step_record
from tests.simulation import batches
from tests.simulation.agents import MAX_HOPS
from tests.simulation.scenario import MAX_BYTES, RATE, STATEFUL_AGENTS

TERMINAL_STATUSES = ("done", "degraded", "failed", "cancelled")
FALLBACK_EXTRA_STEPS = 10
_PENDING_OUTCOMES = ("open", "unknown")


def _apply_delta(base, delta):
    return b"".join(piece if type(piece) is bytes else base[slice(*piece)] for piece in msgspec.msgpack.decode(delta))


def decode_json(payload):
    return msgspec.json.decode(strip_metadata(payload))


@dataclass(eq=False)
class DeliveryModel:
    """The delivery of an event, or of a join's events, to one handler."""

    run: "RunModel"
    id: int
    handler: str
    events: list
    scope: int
    outcome: str = "open"
    """`open`, `committed`, `dead` or `withdrawn`, or `unknown` if a retry may have reopened the delivery."""
    lease: tuple | None = None
    is_started: bool = False
    is_rerun: bool = False
    asks: dict = field(default_factory=dict)
    cells: dict = field(default_factory=dict)
    """The latest step record under each key."""

    @property
    def agent(self):
        return self.handler.partition(".")[0]

    @property
    def is_stateful(self):
        return self.agent in STATEFUL_AGENTS and self.handler.endswith(".work")

    @property
    def is_ordered(self):
        return self.is_stateful or not any(event.scope for event in self.events)


@dataclass(eq=False)
class RunModel:
    id: str
    session: str
    node: object
    limits: dict
    origin: records.RunOrigin | None
    status: str = "running"
    is_live: bool = True
    steps: int = 0
    tokens: int = 0
    turn_count: int = 0
    is_stopped: bool = False
    is_retried: bool = False
    deliveries: dict = field(default_factory=dict)
    events: dict = field(default_factory=dict)
    asks: dict = field(default_factory=dict)
    """The asking delivery of each unanswered ask, by scope id."""
    withdrawn_asks: set = field(default_factory=set)
    parent_scopes: dict = field(default_factory=dict)
    dead_letters: dict = field(default_factory=dict)
    handled: set = field(default_factory=set)
    failures: list = field(default_factory=list)
    """Every failure, including those whose dead letter a retry has removed."""

    def get_outputs(self):
        return [event for event in self.events.values() if event.flags & records.FLAG_OUTPUT]

    def get_pending_deliveries(self, outcomes=("open",)):
        return [
            delivery
            for delivery in self.deliveries.values()
            if delivery.outcome in outcomes and delivery.handler[0] != "~"
        ]

    def find_open_ask(self, scope):
        while scope and scope not in self.asks:
            scope = self.parent_scopes[scope]
        return scope


class ReferenceModel:
    def __init__(self, simulator):
        self.runs = {}
        self.event_logs = defaultdict(list)
        self._states = {}
        """The encoded state of each agent and session."""
        self.rate_permit_times = {}
        self.completed_leases = set()
        self.pending_leases = set()
        """The deliveries whose `StartTurn` waits for a sync, or was sent on a connection that had just closed."""
        self.digest = blake2b()
        self._simulator = simulator
        self._require = simulator.require
        self._session_queues = defaultdict(dict)
        self._record_handlers = {
            records.DeliveryCompleted: self._apply_delivery_completed,
            records.DeliveryFailed: self._apply_delivery_failed,
            records.RetryScheduled: self._apply_retry_scheduled,
            records.ProgressRecorded: self._apply_progress_recorded,
            records.StepsUpdated: self._apply_steps_updated,
            records.AskStarted: self._apply_ask_started,
            records.AskFailed: self._apply_ask_failed,
            records.JoinFired: self._apply_join_fired,
            records.JoinReopened: self._apply_join_reopened,
            records.RunLimitExceeded: self._apply_run_limit_exceeded,
            records.RunStatusChanged: self._apply_run_status_changed,
            records.RunRetried: self._apply_run_retried,
            records.Reopened: self._apply_reopened,
        }

    def get_busy_agents(self):
        return {
            delivery.agent
            for session_queue in self._session_queues.values()
            for delivery in session_queue
            if delivery.lease
        }

    def _apply_rate_cells(self, record):
        for key, permit in record.cells.items():
            if permit is not None:
                self.rate_permit_times[key] = msgspec.msgpack.decode(permit)[1]
            elif record.time - self.rate_permit_times[key] < RATE[1] - 1e-5:  # An unused permit is renewed.
                del self.rate_permit_times[key]

    def apply_durable_record(self, record):
        self.digest.update(f"{type(record).__name__} {record.run} {record.time}".encode())
        if isinstance(record, records.BlobChunkWritten | records.BlobHoldersUpdated | records.UsageRecorded):
            return
        if isinstance(record, records.CellsUpdated):
            if record.kind == "rate":
                self._apply_rate_cells(record)
            return
        if isinstance(record, records.RunStarted):
            self._require(record.run not in self.runs, "a run was started twice:", record.run)
            node = self._simulator.scenario.nodes[decode_json(record.event.payload)["node"]]
            session = record.session or f"run:{record.run}"
            self.runs[record.run] = RunModel(record.run, session, node, record.limits or {}, record.origin)
        run = self.runs[record.run]
        self._simulator.covered_features.add(f"record: {type(record).__name__}")
        for event in [record.event] if hasattr(record, "event") else getattr(record, "events", ()):
            self._add_event(run, event, record)
        if isinstance(dead_letter := getattr(record, "dead_letter", None), records.DeadLetterEntry):
            self._require(dead_letter.id not in run.dead_letters, "a dead letter was recorded twice:", record)
            run.dead_letters[dead_letter.id] = dead_letter
            run.failures.append(decode_json(dead_letter.failure))
        run.handled.update(getattr(record, "handled", ()))
        if apply_record := self._record_handlers.get(type(record)):
            apply_record(run, record)

    def _add_event(self, run, event, record):
        self._require(event.id not in run.events and event.id not in run.deliveries, "an id was used twice:", record)
        self._require(
            event.dead_letter_id or len(event.payload) <= MAX_BYTES, "max_bytes was exceeded:", run.id, event.id
        )
        if event.delta:
            self._simulator.covered_features.add("message: delta")
            payload = _apply_delta(run.events[event.delta.base].payload, event.delta.pieces)
            self._require(payload == event.payload, "a delta does not give its message:", run.id, event.id)
        run.events[event.id] = event
        if event.answers:
            self._require(run.asks.pop(event.answers, None), "an ask had two replies:", record)
        for delivery_id, handler in enumerate(event.to, event.id + 1):
            self._add_delivery(DeliveryModel(run, delivery_id, handler, [event], event.scope))
            if handler.startswith("human"):
                self._simulator.schedule_human_answer(run, delivery_id, decode_json(event.payload))

    def _add_delivery(self, delivery):
        delivery.run.deliveries[delivery.id] = delivery
        self._session_queues[delivery.agent, delivery.run.session][delivery] = None

    def _close_delivery(self, delivery, outcome):
        run = delivery.run
        self._require(
            delivery.outcome in _PENDING_OUTCOMES,
            f"a {delivery.outcome} delivery is now {outcome}:",
            run.id,
            delivery.id,
        )
        delivery.outcome, delivery.lease, delivery.is_started = outcome, None, False
        self._session_queues[delivery.agent, run.session].pop(delivery, None)
        if ask_scopes := [scope for scope, asker in run.asks.items() if asker is delivery]:
            for other in run.get_pending_deliveries(_PENDING_OUTCOMES):
                if other.outcome in _PENDING_OUTCOMES and run.find_open_ask(other.scope) in ask_scopes:
                    self._simulator.covered_features.add("ask: abandoned")
                    self._close_delivery(other, "withdrawn")

    def _count_turn(self, run, record):
        run.turn_count += bool(record.turn_checksum)
        if (limit := run.limits.get("max_steps")) and not run.is_retried:
            self._require(
                run.turn_count <= limit + FALLBACK_EXTRA_STEPS * run.is_stopped, "max_steps was exceeded:", run.id
            )

    def _apply_delivery_completed(self, run, record):
        delivery = run.deliveries[record.delivery]
        event, delivery_key = delivery.events[0], (run.id, delivery.id)
        if delivery.handler == "@timer.fire":
            self._require(record.time >= event.due, "a timer fired early:", delivery_key)
        elif record.turn_checksum or delivery.handler[0] == "~":
            self._require(delivery.lease in self.completed_leases, "a fenced attempt committed:", delivery_key)
        if delivery.is_rerun:
            self._require(not record.state, "a rerun changed state again:", delivery_key)
        elif delivery.is_stateful:
            event_log = self.event_logs[delivery.agent, run.session]
            event_log.append(f"{run.id}/{event.id}")
            if record.state or delivery.agent not in batches.BATCH_AGENTS:  # A batch's last record has the state.
                stored_log = record.state and decode_json(self._apply_state(record))["events"]
                self._require(stored_log == event_log, "state is not the committed turns:", stored_log, event_log)
        if delivery.agent in batches.BATCH_AGENTS:
            for other in self._session_queues[delivery.agent, run.session]:
                self._check_run_order(delivery, other)
        self._count_turn(run, record)
        self._close_delivery(delivery, "committed")

    def _apply_state(self, record):
        session, agent, state = record.state
        if version := decode_reference(state):
            state = record.state_delta
            if version.index:
                state = _apply_delta(self._states[agent, session], record.state_delta)
            self._simulator.covered_features.add("state: delta" if version.index else "state: snapshot")
        self._states[agent, session] = state
        return state

    def _apply_delivery_failed(self, run, record):
        self._count_turn(run, record)
        self._close_delivery(run.deliveries[record.delivery], "dead")

    def _apply_retry_scheduled(self, run, record):
        run.deliveries[record.delivery].lease = None
        self._simulator.covered_features.update(
            f"attempt: {flag_name}"
            for flag_name in ("is_failure", "is_crash", "is_suspended")
            if getattr(record, flag_name)
        )

    def _apply_progress_recorded(self, run, record):
        delivery = run.deliveries[record.delivery]
        is_start_record = (run.id, delivery.id) in self.pending_leases and not (record.key or record.tokens)
        self._require(delivery.lease or is_start_record, "a fenced attempt recorded progress:", record)
        if record.value is not None:
            self._store_step(delivery, record.key, record.value)
        run.tokens += record.tokens
        if (limit := run.limits.get("max_tokens")) and not run.is_stopped:
            self._require(run.tokens <= limit, "max_tokens was exceeded:", run.id)

    def _store_step(self, delivery, key, value):
        earlier_value = delivery.cells.pop(key, None)
        if value is not None:
            delivery.cells[key] = value
        if earlier_value is not None and (earlier := decode_step_record(key, earlier_value)).status == FINISHED:
            step = value and decode_step_record(key, value)
            is_unchanged = step and (step.status, step.result) == (FINISHED, earlier.result)
            self._require(is_unchanged, "a finished step ran again:", delivery.run.id, delivery.id, key)

    def _apply_steps_updated(self, run, record):
        for key, value in record.cells.items():
            self._store_step(run.deliveries[record.delivery], key, value)

    def _apply_ask_started(self, run, record):
        asker = run.deliveries[record.delivery]
        self._require(asker.lease, "a fenced attempt started an ask:", record)
        is_withdrawn = asker.asks.get(record.key) in run.withdrawn_asks
        self._require(record.key not in asker.asks or is_withdrawn, "an ask was started twice:", record)
        asker.asks[record.key] = record.event.id
        run.asks[record.event.id], run.parent_scopes[record.event.id] = asker, asker.scope
        if asker.scope:
            self._simulator.covered_features.add("ask: nested")

    def _apply_ask_failed(self, run, record):
        pending_ids = [
            delivery.id
            for delivery in run.get_pending_deliveries()
            if run.find_open_ask(delivery.scope) == record.scope
        ]
        self._require(not pending_ids, "an ask failed while deliveries were pending in its scope:", record, pending_ids)

    def _apply_join_fired(self, run, record):
        parts = [run.deliveries[delivery_id] for delivery_id in record.parts]
        for part in parts:
            if part.id in record.shared_inputs:
                self._require(part.outcome in _PENDING_OUTCOMES, "a join shared a closed input:", record)
            else:
                self._close_delivery(part, "committed")
        if record.delivery:
            scope = max(run.find_open_ask(part.scope) for part in parts)
            self._add_delivery(
                DeliveryModel(run, record.delivery, parts[0].handler, [part.events[0] for part in parts], scope)
            )
            self._simulator.covered_features.update(["join: in an ask"] * bool(scope))

    def _apply_join_reopened(self, run, record):
        self._require(run.is_retried, "a join was reopened without a retry:", record)
        for delivery_id in record.parts:
            self._require(run.deliveries[delivery_id].outcome != "open", "a join input was buffered twice:", record)
            run.deliveries[delivery_id].outcome = "open"

    def _withdraw_all(self, run, retained_events):
        for delivery in run.get_pending_deliveries(_PENDING_OUTCOMES):
            if delivery.outcome in _PENDING_OUTCOMES and delivery.events[0] not in retained_events:
                self._close_delivery(delivery, "withdrawn")

    def _apply_run_limit_exceeded(self, run, record):
        if record.dead_letter.reason == "steps" and not (run.is_stopped or run.is_retried):
            self._require(record.steps == run.limits.get("max_steps"), "max_steps is not exact:", record)
        run.is_stopped = True
        self._withdraw_all(run, record.events)

    def _apply_run_status_changed(self, run, record):
        if record.status == "cancelled":
            self._withdraw_all(run, ())
        if record.status in TERMINAL_STATUSES:
            open_ids = [delivery.id for delivery in run.deliveries.values() if delivery.outcome == "open"]
            self._require(
                not (run.get_pending_deliveries() if record.is_live else open_ids),
                "a run ended with open deliveries:",
                run.id,
                open_ids,
            )
            self._require(record.tokens == run.tokens, "tokens were miscounted:", record)
        self._simulator.covered_features.add(f"status: {record.status}")
        run.status, run.is_live, run.steps = record.status, record.is_live, record.steps

    def _apply_run_retried(self, run, record):
        run.status, run.is_live, run.is_retried, run.limits = record.status, True, True, record.limits or {}
        run.withdrawn_asks.update(record.withdrawn_asks)
        for dead_letter_id in record.dead_letter_ids:
            run.handled.discard(dead_letter_id)
            if run.dead_letters.pop(dead_letter_id).reason == "join":
                for delivery in run.deliveries.values():
                    if (
                        delivery.handler == run.deliveries[dead_letter_id].handler
                        and delivery.events[0] in run.deliveries[dead_letter_id].events
                    ):
                        delivery.outcome = "unknown"
        for delivery in run.deliveries.values():
            if delivery.outcome in ("dead", "withdrawn"):
                delivery.outcome = "unknown"

    def _apply_reopened(self, run, record):
        self._require(run.is_retried, "a turn was reopened without a retry:", record)
        for entry_id in record.discarded:
            self._close_delivery(run.deliveries[entry_id], "withdrawn")
        for entry_id in record.dead_letter_ids:
            run.handled.discard(entry_id)
            del run.dead_letters[entry_id]
        for entry_id in record.reruns:
            delivery = run.deliveries[entry_id]
            self._require(
                delivery.outcome == "committed" and delivery.scope in run.asks, "a rerun has no cause:", record
            )
            delivery.outcome, delivery.is_rerun = "open", True
        for delivery in run.deliveries.values() if record.reruns else ():
            if delivery.outcome in ("dead", "withdrawn"):
                delivery.outcome = "unknown"

    def check_sent_message(self, connection, message, request):
        """Check that `message` from a broker depends only on durable records.

        `request` is the request that it answers.
        """
        message_type, require = type(message), self._require
        if message_type is wire.StartTurn:
            self._check_dispatch(connection, message)
            job = self.runs[message.run].node.job
            require((message.tenant, message.priority) == (job.tenant, job.priority), "a wrong tenant:", message)
            if job.tenant and job.priority:
                self._simulator.covered_features.add("caller: tenant and priority")
        elif message_type is wire.StartBatch:
            batches.check_batch(self._simulator, message, connection.agent)
            for start_turn in (message, *message.other_turns):
                self._check_dispatch(connection, start_turn, is_successor=start_turn is not message)
        elif message_type is wire.EventNotification:
            require(
                message.event.id in self.runs[message.run].events, "an event was sent before it was durable:", message
            )
        elif message_type is wire.RunResultResponse:
            run = self.runs.get(request.run)
            require(run and run.status == message.status, "a result was sent before it was durable:", message)
        elif message_type is wire.SuccessResponse and type(request) is wire.StartRun:
            require(request.run in self.runs, "a publish was accepted before it was durable:", request)

    def _check_dispatch(self, connection, start_turn, is_successor=False):
        """`is_successor` marks a later turn of a batch, which is sent without the state and checked at its commit."""
        run, events = self.runs.get(start_turn.run), [event.id for event in start_turn.joined or [start_turn.event]]
        matches = [
            delivery
            for delivery in (run.deliveries.values() if run else ())
            if delivery.handler.lstrip("~") == f"{connection.agent}.{start_turn.handler}"
            and delivery.outcome != "committed"
            and [event.id for event in delivery.events] == events
        ]
        self._require(matches, "a dispatched delivery is not durable, or is committed:", start_turn)
        if not matches:
            return
        delivery, event = matches[-1], start_turn.event
        self.pending_leases.discard((run.id, delivery.id))
        if delivery.outcome not in _PENDING_OUTCOMES:  # Closed in the batch that dispatched it. A CancelTurn follows.
            return
        delivery.lease, delivery.is_started = (connection, start_turn.lease), not is_successor
        session_queue = self._session_queues[delivery.agent, run.session]
        session_queue[delivery] = None
        if delivery.handler[0] == "~":
            oldest_delivery = next(iter(session_queue))
            self._require(
                oldest_delivery is delivery or delivery.outcome == "unknown",
                "an observer got events out of order:",
                start_turn,
            )
            return
        limit = run.limits.get("max_hops", MAX_HOPS)
        self._require(
            limit is None or event.hop < max(limit, event.fallback_hop_limit), "max_hops was exceeded:", start_turn
        )
        if is_successor:
            return
        if start_turn.cached_lease:  # The handler's commit shows whether it had the right state.
            self._simulator.covered_features.add("state: cached")
        elif delivery.is_stateful and not delivery.is_rerun:
            dispatched_log = decode_json(start_turn.state)["events"] if start_turn.state else []
            self._require(
                dispatched_log == self.event_logs[delivery.agent, run.session],
                "a turn saw state that is not durable:",
                start_turn,
            )
        if delivery.is_ordered:
            self._check_order(delivery, session_queue)

    def _check_order(self, delivery, session_queue):
        for other in session_queue:
            if other is delivery or not other.is_ordered:
                continue
            delivery_keys = (delivery.run.id, delivery.id), (other.run.id, other.id)
            if other.is_started:
                may_overlap = other.run is delivery.run and not (delivery.is_stateful or other.is_stateful)
                self._require(may_overlap, "two turns overlap in a session:", *delivery_keys)
            else:
                self._check_run_order(delivery, other)

    def _check_run_order(self, delivery, other):
        """Check that `other`, which is open in the same session queue, is not the entry event of an earlier run."""
        # A retry, which makes the outcome unknown, puts a delivery at the end of the queue.
        if delivery is not other and delivery.id == other.id == 2 and delivery.outcome == other.outcome == "open":
            order = list(self.runs)
            self._require(
                order.index(delivery.run.id) < order.index(other.run.id),
                "runs are out of order in a session:",
                delivery.run.id,
                other.run.id,
            )

    def count_child_runs(self):
        return Counter(run.origin.parent for run in self.runs.values() if run.origin)
