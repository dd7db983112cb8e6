"""The state that all components of a broker share, and the commit path for records."""

from collections.abc import Iterable
from itertools import chain

from raybus.actors.broker.hooks import FailureLogEntry, RecordInterceptor, SupervisionPolicy
from raybus.actors.broker.state.erasure import ErasureScheduler
from raybus.actors.broker.state.model import Delivery, RunState
from raybus.actors.broker.state.passivation import PassivationManager
from raybus.actors.broker.state.projection import RunProjection
from raybus.actors.broker.state.routing import RoutingTable
from raybus.actors.broker.state.subscriptions import SubscriptionRegistry
from raybus.actors.broker.state.tenant_accounts import TenantAccounts
from raybus.actors.journal.interface import Journal
from raybus.actors.protocol.plan import Plan
from raybus.actors.protocol.records import AnyRecord, RunRecord
from raybus.actors.protocol.state_deltas import StateVersion
from raybus.actors.protocol.views import make_run_not_found_error
from raybus.actors.sized_cache import SizedCache


class BrokerContext:
    """Holds a shard's projection, journal and current time. Journaled state changes only through `commit`."""

    def __init__(self, plan: Plan, journal: Journal, policy: SupervisionPolicy, epoch: int) -> None:
        """Recover the projection from `journal`. `epoch` distinguishes this broker's chunks from its predecessors'."""
        self.journal = journal
        self.policy = policy
        self._unflushed_records: list[AnyRecord] = []
        self.routing = RoutingTable(plan)
        self.projection = RunProjection(self.routing)
        self.passivation = PassivationManager(self.projection, journal, self.append_record)
        self.passivation.recover_runs()
        self.agents = self.projection.agents
        self.mailboxes = self.projection.mailboxes
        self.deliveries = self.projection.deliveries
        self.subscriptions = SubscriptionRegistry(epoch)
        self.accounts = TenantAccounts(journal)
        self.erasure = ErasureScheduler(journal, self.append_record, self.deliveries.timer_queue)
        self.argument_heads = SizedCache[tuple[StateVersion, bytes]]()
        """The latest version of recent chains of step arguments, by session and chain."""
        self.now = 0.0
        """UTC seconds, for records and timers."""
        self.uptime = 0.0
        """Monotonic seconds, for durations."""
        self.dirty_runs: dict[RunState, None] = {}
        """The runs that have changed since they were last reconciled."""
        self.failure_log: list[FailureLogEntry] = []
        self.interceptor: RecordInterceptor | None = None
        self._empty_routing = RoutingTable(Plan(plan.app, (), limits=plan.limits))

    def commit(self, record: RunRecord) -> RunState:
        """Apply `record` to the projection and buffer it for the journal. Return its run."""
        if self.passivation.queue_owners:
            self.activate_run(self.passivation.find_blocking_run(record))
        interceptor = self.interceptor
        run = self.projection.apply_record(record) if interceptor is None else interceptor.apply_record(record)
        self._unflushed_records.append(record)
        self.dirty_runs[run] = None
        return run

    def commit_to_run(self, run: RunState, record: RunRecord) -> None:
        """Commit `record` to a run from `find_run`, which may not be in the projection."""
        self.projection.runs[run.id] = run
        self.commit(record)

    def append_record(self, record: AnyRecord) -> None:
        """Buffer a record that belongs to no run."""
        self._unflushed_records.append(record)

    def flush_records(self) -> None:
        """Write the buffered records to the journal, so that reads see them. They are durable after its next sync."""
        if records := self._unflushed_records:
            self._unflushed_records = []
            self.subscriptions.notify_subscribers(records, self.projection.runs)
            self.journal.write(records)
            self.projection.evict_finished_runs()

    def get_trace_context(self, delivery: Delivery) -> str:
        """Return the traceparent of the current attempt of `delivery`."""
        return delivery.event.trace if self.interceptor is None else self.interceptor.get_trace_context(delivery)

    def activate_run(self, run_id: object) -> None:
        """Reload the run `run_id` into the projection if it is passivated."""
        if isinstance(run_id, str) and run_id in self.passivation.runs:
            self.dirty_runs[self.passivation.activate_run(run_id)] = None

    def balance_observer_backlog(self) -> None:
        """Admit the backlogged deliveries for which there is capacity, and passivate the ended runs of the others."""
        self.flush_records()
        self._admit_observer_deliveries()
        self.passivation.passivate_ended_runs()
        self._admit_observer_deliveries()  # Passivation adds entries for the queues that handlers share.

    def _admit_observer_deliveries(self) -> None:
        for key, entry in self.passivation.observer_backlog.iter_admissible_entries():
            run = self.deliveries.admit_entry(key, entry)
            assert run is not None
            self.dirty_runs[run] = None

    def find_run(self, run_id: str) -> RunState | None:
        """Return a run from the projection or, if it has no work left, a copy that is rebuilt from its records."""
        self.activate_run(run_id)
        run = self.projection.runs.get(run_id)
        return self.rebuild_run(run_id, self.journal.iter_records(run_id)) if run is None else run

    def rebuild_run(self, run_id: str, records: Iterable[RunRecord]) -> RunState | None:
        """Return the run that `records` produce, outside the projection, or `None` if there are none."""
        records = iter(records)
        if (first_record := next(records, None)) is None:
            return None
        projection = RunProjection(self._empty_routing)
        projection.replay_records(chain([first_record], records), self.journal.location)
        return projection.runs.get(run_id)

    def get_run(self, run_id: str) -> RunState:
        """Return the result of `find_run`. Raises `NotFound` if there is no such run."""
        run = self.find_run(run_id)
        if run is None:
            raise make_run_not_found_error(run_id)
        return run
