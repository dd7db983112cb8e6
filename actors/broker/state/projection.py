"""The in-memory state that the journal's records produce. Live commits and recovery share `apply_record`."""

from collections.abc import Callable, Iterable
from typing import Any

from msgspec.structs import replace

from raybus.actors.broker.state import retry_selection
from raybus.actors.broker.state.agent_runtime import AgentMetrics, AgentRuntime
from raybus.actors.broker.state.deliveries import DeliveryTracker, free_step_records
from raybus.actors.broker.state.fork_state import ForkState
from raybus.actors.broker.state.mailbox import Mailbox
from raybus.actors.broker.state.model import (
    BACKOFF,
    CLOSED,
    FALLBACK_TURN_COUNT,
    AskScope,
    CheckpointState,
    Delivery,
    PriorCommit,
    RunState,
    find_open_scope,
)
from raybus.actors.broker.state.open_run_index import OpenRunIndex
from raybus.actors.broker.state.payload_store import PayloadStore
from raybus.actors.broker.state.routing import RouteTarget, RoutingTable, TargetKind
from raybus.actors.journal.interface import make_corruption_error
from raybus.actors.protocol import records
from raybus.actors.protocol.plan import LimitOverrides, Plan, ResolvedLimits
from raybus.actors.protocol.run_status import CANCELLED, RUNNING, TERMINAL_STATUSES
from raybus.actors.protocol.usage import Amount, add_usage
from raybus.actors.sharding import get_session_name


class RunProjection:
    """The runs of one shard that have work left, and the agents that their deliveries are queued for."""

    def __init__(self, routing: RoutingTable) -> None:
        self.routing = routing
        self.runs: dict[str, RunState] = {}
        self.agents: dict[str, AgentRuntime] = {}
        self.mailboxes: dict[str, Mailbox] = {}
        """The mailbox of each of `agents`. Both are keyed by agent name, and updated in place."""
        self._sync_agents()
        self.deliveries = DeliveryTracker(routing, self.mailboxes, self.runs)
        self.open_runs: OpenRunIndex | None = None
        """Updated once it has been set."""
        self._finished_runs: list[RunState] = []
        self._appliers: dict[type, Callable[[RunState, Any], None]] = {
            records.DeliveryCompleted: self._complete_delivery,
            records.RunStatusChanged: self._change_status,
            records.DeliveryFailed: self._fail_delivery,
            records.RetryScheduled: self._schedule_retry,
            records.ProgressRecorded: self._record_progress,
            records.UsageRecorded: self._record_usage,
            records.StepsUpdated: self._update_steps,
            records.AskStarted: self._start_ask,
            records.AskFailed: self._fail_ask,
            records.JoinFired: self._fire_join,
            records.JoinReopened: self._reopen_join,
            records.RunLimitExceeded: self._stop_run,
            records.EventsReplayed: self._add_root_events,
            records.RunRetried: self._retry_run,
            records.SourceTurnsMatched: _match_source_turns,
            records.Reopened: self._continue_retry,
            records.CheckpointWritten: _write_checkpoint,
        }

    def apply_record(self, record: records.RunRecord) -> RunState:
        """Apply `record`, and return its run."""
        if type(record) is records.RunStarted:
            return self._start_run(record)
        run = self.runs[record.run]
        run.updated_at = record.time
        self._appliers[type(record)](run, record)
        return run

    def replay_records(self, stored_records: Iterable[records.RunRecord], location: object) -> None:
        """Apply records of the journal at `location`. Raises `JournalError` if they are inconsistent."""
        for record in stored_records:
            try:
                self.apply_record(record)
            except (LookupError, AssertionError, TypeError, ValueError) as error:
                detail = f"a record of run {record.run!r} is inconsistent with the records before it"
                raise make_corruption_error(location, detail) from error

    def install_plan(self, plan: Plan) -> bool:
        """Switch to `plan`, and return whether a target has become obsolete. Remaining agents keep their mailboxes."""
        changed_agents = self.routing.install_plan(plan)
        self._sync_agents()
        for name, agent in self.agents.items():
            agent.set_plan(self.routing.agent_plans[name], keeps_batches=name not in changed_agents)
        return bool(changed_agents)

    def get_metrics(self, target: RouteTarget) -> AgentMetrics:
        """Return the metrics of the agent of `target`, or a detached instance if `target` is not in the plan."""
        agent = self.agents.get(target.agent_name)
        return AgentMetrics() if agent is None or target.kind is TargetKind.MISSING else agent.metrics

    def resolve_limits(self, overrides: LimitOverrides | None) -> ResolvedLimits:
        """Return the plan's limits with `overrides` applied."""
        limits = self.routing.plan.limits
        return replace(limits, **overrides) if overrides else limits

    def evict_finished_runs(self) -> None:
        """Remove the runs that have no work left. They remain in the journal."""
        for run in self._finished_runs:
            if not run.is_live:
                self.runs.pop(run.id, None)
                if run.scopes or run.retryable_deliveries:
                    _break_reference_cycles(run)
        self._finished_runs.clear()

    def evict_waiting_run(self, run: RunState) -> None:
        """Remove `run` and its deliveries without a record. A replay of its records restores them."""
        for delivery in (*run.list_pending_deliveries(), *run.observer_deliveries.values()):
            self.deliveries.close_delivery(delivery)
        run.is_evicted = True
        _break_reference_cycles(self.runs.pop(run.id))

    def _sync_agents(self) -> None:
        agent_plans = self.routing.agent_plans
        for name in self.agents.keys() - agent_plans.keys():
            del self.agents[name], self.mailboxes[name]
        for name, agent_plan in agent_plans.items():
            if name not in self.agents:
                self.mailboxes[name] = Mailbox(agent_plan)
                self.agents[name] = AgentRuntime(self.mailboxes[name])

    def _start_run(self, record: records.RunStarted) -> RunState:
        run_id, session, overrides, time = record.run, record.session, record.limits, record.time
        run = self.runs[run_id] = RunState(
            run_id, get_session_name(run_id, session), session is not None, record.event,
            self.resolve_limits(overrides), overrides, record.origin, time, time, record.format,
            record.tenant, record.priority,
        )  # fmt: skip
        if record.fork is not None:
            run.fork = ForkState(record.fork)
        if self.open_runs is not None:
            self.open_runs.update_run(run)
        self.deliveries.add_events(run, (record.event,))
        return run

    def _complete_delivery(self, run: RunState, record: records.DeliveryCompleted) -> None:
        delivery = run.open_deliveries.get(record.delivery) or run.get_delivery(record.delivery)
        # The new deliveries are added first, so that the run stays the active group of the session queue.
        self.deliveries.add_events(run, record.events, delivery, record.turn_checksum)
        self.deliveries.close_delivery(delivery)
        if record.turn_checksum:
            run.steps += 1
            delivery.turn_checksum = record.turn_checksum
        if record.token:
            run.mark_effect(delivery)
        if record.handled:
            _mark_handled(run, record.handled)
        if delivery.asks or delivery.event.scope:
            aborted = self.deliveries.abort_deliveries(self.deliveries.abort_asks(delivery)) if delivery.asks else []
            scope = delivery.scope
            if scope is not None and record.turn_checksum and scope.id == delivery.event.scope:
                prior_events = delivery.prior_commit.events if delivery.prior_commit else []
                delivery.prior_commit = PriorCommit(prior_events + record.events, record.state_change, aborted)
                scope.committed_turns = scope.committed_turns or {}
                scope.committed_turns[delivery.id] = delivery
            elif delivery.asks or delivery.step_records:
                free_step_records([delivery])

    def _fail_delivery(self, run: RunState, record: records.DeliveryFailed) -> None:
        delivery = run.get_delivery(record.delivery)
        dead_letter_id = _register_dead_letter(run, record.dead_letter, self.deliveries.payloads)
        self.deliveries.add_events(run, record.events, delivery, record.turn_checksum)
        if (scope := delivery.scope) is not None:
            # A fallback races with the failure that it handles, so its own failure must not decide the ask's.
            is_fallback = bool(delivery.event.dead_letter_id)
            if not scope.dead_letter_id or (scope.is_fallback_failure and not is_fallback):
                scope.dead_letter_id, scope.is_fallback_failure = dead_letter_id, is_fallback
        aborted = self.deliveries.abort_deliveries([delivery])
        run.aborted_turn_count -= bool(delivery.turn_checksum)
        if dead_letter_id in run.retryable_deliveries:
            run.retryable_deliveries[dead_letter_id] += aborted
        else:
            (run.handled_deliveries or {})[dead_letter_id] += aborted
        if record.turn_checksum:
            run.steps += 1
        _mark_handled(run, record.handled)

    def _schedule_retry(self, run: RunState, record: records.RetryScheduled) -> None:
        delivery = run.get_delivery(record.delivery)
        delivery.attempt += 1
        delivery.failure_count += record.is_failure
        delivery.crash_count += record.is_crash
        delivery.is_start_recorded = False
        _restore_turn_checksum(delivery, record.turn_checksum)
        if record.is_failure:
            delivery.tokens_by_step = None
        self.deliveries.schedule_attempt(delivery, record.due, is_suspended=record.is_suspended)

    def _mark_started(self, run: RunState, record: records.ProgressRecorded | records.AskStarted) -> Delivery:
        """Return the delivery of `record`, which shows that its turn has started and that any backoff has ended."""
        delivery = run.get_delivery(record.delivery)
        delivery.is_start_recorded = True
        _restore_turn_checksum(delivery, record.turn_checksum)
        if delivery.state is BACKOFF:
            self.deliveries.enqueue_delivery(delivery)
        return delivery

    def _record_progress(self, run: RunState, record: records.ProgressRecorded) -> None:
        delivery = self._mark_started(run, record)
        run.tokens += record.tokens
        if record.step:
            tokens_by_step = delivery.tokens_by_step = delivery.tokens_by_step or {}
            tokens_by_step[record.step] = tokens_by_step.get(record.step, 0) + record.tokens
        if record.value is not None:
            step_records = delivery.step_records = delivery.step_records or {}
            step_records.pop(record.key, None)  # The dict's order is the order in which the steps finished.
            step_records[record.key] = record.value
            if record.has_effect or not record.value:
                run.mark_effect(delivery)

    def _record_usage(self, run: RunState, record: records.UsageRecorded) -> None:
        if record.usage is not None:
            run.usage = run.usage or {}
            add_usage(run.usage, record.usage)
            run.cost = (Amount(cost=run.cost) + record.usage.amount).cost
        if record.opened is not None:
            call_id, charge = record.opened
            run.open_charges = run.open_charges or {}
            run.open_charges.setdefault(record.delivery, {})[call_id] = charge
        for call_id in record.closed:
            assert run.open_charges is not None
            del run.open_charges[record.delivery][call_id]
            if not run.open_charges[record.delivery]:
                del run.open_charges[record.delivery]

    def _update_steps(self, run: RunState, record: records.StepsUpdated) -> None:
        delivery = run.find_delivery_with_records(record.delivery)
        assert delivery is not None
        step_records = delivery.step_records = delivery.step_records or {}
        for key, value in record.cells.items():
            step_records.pop(key, None)
            if value is not None:
                step_records[key] = value
        if not run.is_live:
            self._finished_runs.append(run)

    def _start_ask(self, run: RunState, record: records.AskStarted) -> None:
        asker, event = self._mark_started(run, record), record.event
        if asker.asks is None:
            asker.asks = {}
        parent = run.scopes.get(asker.event.scope)
        scope = AskScope(event.id, asker, event, record.replies, parent, position=record.position)
        asker.asks[record.key] = run.scopes[event.id] = scope
        self.deliveries.dirty_scopes[scope] = None
        self.deliveries.add_events(run, (event,), asker, record.turn_checksum)

    def _fail_ask(self, run: RunState, record: records.AskFailed) -> None:
        scope = run.scopes[record.scope]
        scope.dead_letter_id = _register_dead_letter(run, record.dead_letter, self.deliveries.payloads)
        self.deliveries.close_scope(scope, None)
        self.deliveries.add_events(run, record.events, scope.asker)

    def _fire_join(self, run: RunState, record: records.JoinFired) -> None:
        parts = [run.get_delivery(part_id) for part_id in record.parts]
        if record.delivery:
            joined_delivery = _build_joined_delivery(run, record, parts)
            run.next_id = record.delivery + 1
            self.deliveries.open_delivery(joined_delivery)
            if record.replaces:
                self._transfer_records(run.buffered_deliveries[record.replaces], joined_delivery)
            if run.retryable_deliveries:
                run.partial_joins = run.partial_joins or {}
                run.partial_joins[joined_delivery.id] = joined_delivery
        shared_ids = set(record.shared_inputs)
        for part in parts:
            if part.id in shared_ids:
                part.is_shared = True
            else:
                self.deliveries.close_delivery(part)

    def _transfer_records(self, source: Delivery, destination: Delivery) -> None:
        """Close the deferred delivery of a partial join, and move its step records and asks to its replacement."""
        self.deliveries.close_delivery(source)
        destination.attempt = source.attempt
        destination.step_records, destination.asks = source.step_records, source.asks
        source.step_records = source.asks = None
        for scope in (destination.asks or {}).values():
            scope.asker = destination

    def _reopen_join(self, run: RunState, record: records.JoinReopened) -> None:
        joined_delivery = (run.partial_joins or {}).pop(record.delivery)
        run.reopened_joins += (joined_delivery,)
        reopened_part_ids = set(record.parts)
        for part in joined_delivery.parts or ():
            if part.id in reopened_part_ids:
                part.is_shared = False
                self._reopen_delivery(part)

    def _stop_run(self, run: RunState, record: records.RunLimitExceeded) -> None:
        aborted = self.deliveries.abort_deliveries(run.list_pending_deliveries())
        run.retryable_deliveries[_register_dead_letter(run, record.dead_letter, self.deliveries.payloads)] = aborted
        run.steps, run.aborted_turn_count = record.steps, 0
        run.fallback_step_limit = record.steps + FALLBACK_TURN_COUNT
        run.next_id = record.dead_letter.id + 1
        self._add_root_events(run, record)

    def _add_root_events(
        self, run: RunState, record: records.EventsReplayed | records.RunLimitExceeded | records.RunStatusChanged
    ) -> None:
        """Add the events of `record`, which no delivery has caused."""
        run.is_live = True
        self.deliveries.add_events(run, record.events)

    def _change_status(self, run: RunState, record: records.RunStatusChanged) -> None:
        if record.status == CANCELLED:
            for delivery_id in record.finalized_ids:
                self.deliveries.start_finalization(run.get_delivery(delivery_id))
            pending_deliveries = run.list_pending_deliveries()
            self.deliveries.abort_deliveries(
                [delivery for delivery in pending_deliveries if not delivery.is_finalizing]
            )
        if record.status in TERMINAL_STATUSES:
            run.aborted_turn_count = 0
        if record.events:
            self._add_root_events(run, record)
        run.status, run.steps, run.is_live = record.status, record.steps, record.is_live
        run.elapsed_seconds, run.running_since, run.paused_seconds = record.elapsed, record.time, 0
        if self.open_runs is not None:
            self.open_runs.update_run(run)
        if not record.is_live:
            self._finished_runs.append(run)

    def _retry_run(self, run: RunState, record: records.RunRetried) -> None:
        scopes, deliveries = retry_selection.pop_dead_letters(
            run, record.dead_letter_ids, {}, is_staged=record.is_staged
        )
        run.status, run.is_live = record.status, True
        if self.open_runs is not None:
            self.open_runs.update_run(run)
        run.fallback_step_limit, run.first_id_after_retry = 0, run.next_id
        run.overrides, run.limits = record.limits, self.resolve_limits(record.limits)
        if record.status == RUNNING:
            run.elapsed_seconds, run.running_since = 0, record.time
        if withdrawn_asks := record.withdrawn_asks:
            scopes = [scope for scope in scopes if scope.id not in withdrawn_asks]
            deliveries = [delivery for delivery in deliveries if delivery.event.scope not in withdrawn_asks]
        deferred = retry_selection.select_deferred(run, deliveries) if record.is_staged else set()
        if deferred:
            scopes, deliveries = retry_selection.defer_asks(run, deferred, scopes, deliveries)
        self._reopen_work(scopes, deliveries, deferred)
        for delivery in deliveries:
            if delivery.id in record.waived:
                delivery.waived_keys = (*(delivery.step_records or ()), *(delivery.asks or ()))

    def _continue_retry(self, run: RunState, record: records.Reopened) -> None:
        self.deliveries.abort_deliveries([run.buffered_deliveries[delivery_id] for delivery_id in record.discarded])
        for delivery_id in record.resumed:
            delivery = run.buffered_deliveries[delivery_id]
            self.deliveries.close_delivery(delivery)
            self.deliveries.open_delivery(delivery)
        if not record.scope:
            return
        scope = run.scopes[record.scope]
        if record.reruns:
            assert scope.committed_turns and scope.rerun_ids
            scope.rerun_ids.difference_update(record.reruns)
            reopened = {}
            for turn_id in record.reruns:
                turn = scope.committed_turns.pop(turn_id)
                assert turn.prior_commit is not None
                reopened.update({delivery.id: delivery for delivery in (turn, *turn.prior_commit.aborted_deliveries)})
            scopes, deliveries = retry_selection.pop_dead_letters(run, record.dead_letter_ids, reopened, is_staged=True)
        else:
            assert scope.deferred_work is not None
            (scopes, deliveries), scope.deferred_work = scope.deferred_work, None
        self._reopen_work(scopes, deliveries, deferred=set())

    def _reopen_work(self, scopes: list[AskScope], deliveries: list[Delivery], deferred: set[Delivery]) -> None:
        for scope in scopes:
            scope.is_open, scope.dead_letter_id = True, 0
            self.deliveries.dirty_scopes[scope] = None
        for delivery in deliveries:
            assert delivery.state is CLOSED
            self._reopen_delivery(delivery, is_deferred=delivery in deferred)

    def _reopen_delivery(self, delivery: Delivery, *, is_deferred: bool = False) -> None:
        delivery.target = self.routing.targets[delivery.target.address]
        delivery.scope = find_open_scope(delivery.run.scopes.get(delivery.event.scope))
        delivery.attempt += 1
        delivery.due_at = 0
        delivery.turn_checksum = delivery.failure_count = delivery.crash_count = delivery.crash_exposure_count = 0
        delivery.is_start_recorded, delivery.tokens_by_step = False, None
        if asks := delivery.asks:  # An aborted ask that has nothing to reopen is dropped, so the turn makes it again.
            dead_letters = delivery.run.dead_letters
            delivery.asks = {
                key: ask
                for key, ask in asks.items()
                if ask.is_open or ask.reply or ask.deferred_work or ask.dead_letter_id in dead_letters
            }
        if is_deferred:
            self.deliveries.defer_delivery(delivery)
        else:
            self.deliveries.open_delivery(delivery)


def _build_joined_delivery(run: RunState, record: records.JoinFired, parts: list[Delivery]) -> Delivery:
    """Return the delivery for a join's inputs. It continues the causal chain of the latest of `parts`."""
    latest = max(parts, key=lambda part: (part.chain_start_id, part.event.hop, part.id))
    scope = max((part.scope for part in parts if part.scope), key=lambda part_scope: part_scope.id, default=None)
    event = replace(
        latest.event,
        branch=record.branch,
        scope=max(part.event.scope for part in parts) if scope is None else scope.id,
        fallback_hop_limit=max(part.event.fallback_hop_limit for part in parts),
    )
    return Delivery(
        id=record.delivery,
        run=run,
        event=event,
        target=latest.target,
        causal_checksums=latest.causal_checksums,
        causal_path=latest.causal_path,
        scope=scope,
        parts=parts,
    )


def _match_source_turns(run: RunState, record: records.SourceTurnsMatched) -> None:
    assert run.fork is not None
    for match in record.matches:
        run.fork.add_match(*match)


def _write_checkpoint(run: RunState, record: records.CheckpointWritten) -> None:
    delivery = run.get_delivery(record.delivery)
    delivery.checkpoints = delivery.checkpoints or {}
    checkpoint = delivery.checkpoints.setdefault(record.key, CheckpointState())
    checkpoint.entries[record.index :] = [record.entry]
    checkpoint.texts = []


def _restore_turn_checksum(delivery: Delivery, turn_checksum: int) -> None:
    """Count a turn as started during a replay. For a live record, the dispatch has already done so."""
    if turn_checksum and not delivery.turn_checksum:
        delivery.turn_checksum = turn_checksum
        delivery.run.started_turn_count += 1


def _register_dead_letter(run: RunState, dead_letter: records.DeadLetterEntry | int, payloads: PayloadStore) -> int:
    """Add `dead_letter` to `run`, unless it is the id of an existing one. Return its id."""
    if isinstance(dead_letter, int):
        return dead_letter
    run.dead_letters[dead_letter.id] = replace(dead_letter, failure=payloads.hold_payload(dead_letter.failure))
    run.retryable_deliveries[dead_letter.id] = []
    return dead_letter.id


def _mark_handled(run: RunState, dead_letter_ids: tuple[int, ...]) -> None:
    for dead_letter_id in dead_letter_ids:
        if dead_letter_id in run.retryable_deliveries:
            run.handled_deliveries = run.handled_deliveries or {}
            run.handled_deliveries[dead_letter_id] = run.retryable_deliveries.pop(dead_letter_id)


def _break_reference_cycles(run: RunState) -> None:
    """Let reference counting free the payloads of `run`, without waiting for a garbage collection."""
    for scope in run.scopes.values():
        scope.is_open, scope.asker.asks = False, None
        scope.committed_turns = scope.deferred_work = None
    run.scopes.clear()
    run.retryable_deliveries.clear()
    run.handled_deliveries, run.partial_joins, run.reopened_joins = None, None, ()
