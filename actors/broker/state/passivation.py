"""Passivation: evicts runs that wait for a timer, a human or a slow observer, and reloads them from the journal."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Iterator

import msgspec

from raybus.actors.broker.state.model import SUSPENDED, PassivatedRun, PendingSignature, RunState
from raybus.actors.broker.state.payload_store import load_event
from raybus.actors.broker.state.projection import RunProjection
from raybus.actors.broker.state.routing import RouteTarget, TargetKind
from raybus.actors.journal.interface import PASSIVATION_CELL, JournalReader, make_corruption_error
from raybus.actors.protocol.records import (
    AnyRecord,
    CellsUpdated,
    Envelope,
    JoinFired,
    RunRecord,
    RunStarted,
    StoredStruct,
)
from raybus.actors.protocol.run_status import TERMINAL_STATUSES, WAITING
from raybus.actors.sharding import get_session_name

MAX_RESIDENT_WAITING_RUNS = 2_000
"""The number of waiting runs that stay in memory. The least recently changed are evicted first."""


class _PassivationCell(StoredStruct):
    """The stored summary of a passivated run. It is an optimization: without it, recovery replays the run."""

    run: str
    session: str
    signature: PendingSignature
    due_at: float
    """The UTC time of its earliest timer or request expiry, or zero."""
    owns_queue: bool
    """Whether it is the active group of a session queue."""
    human_requests: list[tuple[str, int, Envelope, float]]
    """For each: target address, delivery id, event and expiry time."""
    observer_delivery_ids: tuple[int, ...] = ()
    """For an ended run: the id of the delivery for each item of `signature`."""
    observer_queue_names: tuple[str, ...] = ()
    """The `queue_name` of each of those deliveries' targets."""


_cell_decoder = msgspec.msgpack.Decoder(_PassivationCell)


class PassivationManager:
    """Tracks the passivated runs of a shard, and moves runs out of and back into the projection."""

    def __init__(
        self, projection: RunProjection, journal: JournalReader, append_record: Callable[[AnyRecord], None]
    ) -> None:
        self.runs: dict[str, PassivatedRun] = {}
        self.queue_owners: dict[str, str] = {}
        """For each session, the id of the passivated run that its other runs may have to queue behind."""
        self.observer_backlog = projection.deliveries.observer_backlog
        self.waiting_run_count = 0
        """The number of `runs` that have not ended."""
        self._ended_candidates: dict[RunState, None] = {}
        self._projection = projection
        self._journal = journal
        self._append_record = append_record
        self._targets = projection.routing.targets
        self._resident_run_ids: OrderedDict[str, None] = OrderedDict()
        self._interned_signatures: dict[PendingSignature, PendingSignature] = {}
        self._run_counts: Counter[PendingSignature] = Counter()

    def recover_runs(self) -> None:
        """Replay the live runs into the projection, except the passivated ones whose pending handlers are unchanged."""
        delivery_ids_by_run = {}
        for cell in map(self._decode_cell, self._journal.iter_cells(PASSIVATION_CELL)):
            if not self._matches_plan(cell):
                self._append_record(CellsUpdated(cell.session, 0, PASSIVATION_CELL, {cell.run: None}))
                continue
            self._register_run(cell)
            if cell.observer_delivery_ids:
                delivery_ids_by_run[cell.run] = cell.observer_delivery_ids
        self._projection.replay_records(self._iter_resident_records(delivery_ids_by_run), self._journal.location)
        self._projection.deliveries.load_run = self._load_run

    def _iter_resident_records(self, delivery_ids_by_run: dict[str, tuple[int, ...]]) -> Iterator[RunRecord]:
        """Yield the records to replay, and between them restore the backlog entries of the passivated runs.

        Each entry is added at the record that opened its delivery, which restores the order of interleaved runs.
        """
        pending_addresses: dict[str, dict[int, str]] = {}
        for record in self._journal.iter_live_records():
            if (run := self.runs.get(record.run)) is None:
                yield record
                continue
            if delivery_ids := delivery_ids_by_run.pop(run.id, None):
                pending_addresses[run.id] = dict(zip(delivery_ids, (item[0] for item in run.signature), strict=True))
            if addresses := pending_addresses.get(run.id):
                for delivery_id in _list_opened_delivery_ids(record):
                    if address := addresses.pop(delivery_id, None):
                        self.observer_backlog.add_entry(run.session, (run.id, delivery_id), self._targets[address])
                if not addresses:
                    del pending_addresses[run.id]

    def count_pending_deliveries(self) -> Counter[RouteTarget]:
        """Count the pending deliveries of the passivated runs by target."""
        delivery_counts: Counter[RouteTarget] = Counter()
        for signature, run_count in self._run_counts.items():
            for address, _ in signature:
                delivery_counts[self._targets[address]] += run_count
        return delivery_counts

    def iter_waiting_runs(self) -> Iterator[PassivatedRun]:
        """Yield the passivated runs that have not ended."""
        return (run for run in self.runs.values() if not self._list_observers(run.signature))

    def iter_human_requests(
        self, session: str | None, run_ids: list[str] | None
    ) -> Iterator[tuple[str, str, RouteTarget, int, Envelope, float]]:
        """Yield run id, session, target, delivery id, event and expiry time of each request.

        `session` and `run_ids` are filters, unless they are `None`.
        """
        signatures_with_requests = {
            signature
            for signature in self._interned_signatures
            if any(self._targets[address].kind is TargetKind.HUMAN for address, _ in signature)
        }
        if not signatures_with_requests:
            return
        for run in self.runs.values() if run_ids is None else filter(None, map(self.runs.get, run_ids)):
            if session in (None, run.session) and run.signature in signatures_with_requests:
                cell = self._decode_cell(self._journal.get_cell(PASSIVATION_CELL, run.session, run.id) or b"")
                for address, delivery_id, event, expires_at in cell.human_requests:
                    yield run.id, run.session, self._targets[address], delivery_id, event, expires_at

    def find_blocking_run(self, record: RunRecord) -> str:
        """Return the id of the run to activate before `record` is applied, or an empty string."""
        if type(record) is RunStarted:
            return self.queue_owners.get(get_session_name(record.run, record.session), "")
        return self.queue_owners.get(self._projection.runs[record.run].session, "")

    def add_candidate(self, run: RunState) -> None:
        """Register a waiting `run` as the most recently changed candidate for passivation."""
        self._resident_run_ids[run.id] = None
        self._resident_run_ids.move_to_end(run.id)

    def add_ended_candidate(self, run: RunState) -> None:
        """Register a `run` that has ended, and still has deliveries to observers."""
        self._ended_candidates[run] = None
        self.observer_backlog.needs_balancing = True

    def passivate_ended_runs(self) -> None:
        """Passivate the ended candidates whose observers are behind. All records must be flushed."""
        candidates, self._ended_candidates = self._ended_candidates, {}
        for run in candidates:
            if (
                run.observer_deliveries
                and not (run.is_evicted or run.open_deliveries)
                and run.status in TERMINAL_STATUSES
                and self.observer_backlog.should_passivate(run)
            ):
                queued = [delivery for delivery in run.observer_deliveries.values() if delivery.session_queue]
                self._passivate_run(run)
                self.observer_backlog.prepend_deliveries(queued)
        self.observer_backlog.needs_balancing = bool(self.observer_backlog.entries)

    def passivate_excess_runs(self) -> bool:
        """Passivate the oldest candidates, and return whether there was an excess. All records must be flushed."""
        has_excess = len(self._resident_run_ids) > MAX_RESIDENT_WAITING_RUNS
        while len(self._resident_run_ids) > MAX_RESIDENT_WAITING_RUNS:
            run = self._projection.runs.get(self._resident_run_ids.popitem(last=False)[0])
            if run is not None and self._can_passivate(run):
                self._passivate_run(run)
        return has_excess

    def activate_run(self, run_id: str) -> RunState:
        """Replay a passivated run into the projection. Raises `JournalError` if its records are missing or corrupt."""
        passivated_run = self.runs.pop(run_id)
        passivated_run.is_activated = True
        session, signature = passivated_run.session, passivated_run.signature
        self.waiting_run_count -= not self._list_observers(signature)
        self._run_counts[signature] -= 1
        if not self._run_counts[signature]:
            del self._run_counts[signature], self._interned_signatures[signature]
        if self.queue_owners.get(session) == run_id:
            del self.queue_owners[session]
        with self.observer_backlog.preserve_entries():
            self._projection.replay_records(self._journal.iter_records(run_id), self._journal.location)
        if (run := self._projection.runs.get(run_id)) is None:
            raise make_corruption_error(self._journal.location, f"passivated run {run_id!r} has no records")
        run.chunk_count, run.waiters = passivated_run.chunk_count, passivated_run.waiters
        self._append_record(CellsUpdated(session, run.updated_at, PASSIVATION_CELL, {run_id: None}))
        return run

    def _load_run(self, run_id: str, observer_name: str) -> RunState:
        if run_id in self.runs:
            self.activate_run(run_id).activated_for = observer_name
        return self._projection.runs[run_id]

    def _decode_cell(self, encoded_cell: bytes) -> _PassivationCell:
        try:
            return _cell_decoder.decode(encoded_cell)
        except (ValueError, TypeError) as error:
            detail = f"the cell of a passivated run cannot be decoded: {error}"
            raise make_corruption_error(self._journal.location, detail) from None

    def _matches_plan(self, cell: _PassivationCell) -> bool:
        if tuple(target.queue_name for target in self._list_observers(cell.signature)) != cell.observer_queue_names:
            return False
        return all(self._targets[address].signature_hash == stored_hash for address, stored_hash in cell.signature)

    def _list_observers(self, signature: PendingSignature) -> list[RouteTarget]:
        """Return the observers in `signature`, which only an ended run has."""
        targets = (self._targets[address] for address, _ in signature)
        return [target for target in targets if target.is_observer]

    def _can_passivate(self, run: RunState) -> bool:
        if run.status != WAITING or run.observer_deliveries or run.pending_violation or run.has_pending_reservations:
            return False
        for delivery in run.open_deliveries.values():
            queue = delivery.session_queue
            if delivery.state is not SUSPENDED or (queue and (queue.waiting or run.session in self.queue_owners)):
                return False
        return True

    def _passivate_run(self, run: RunState) -> None:
        pending = [*run.list_pending_deliveries(), *run.observer_deliveries.values()]
        scheduled = run.scheduled_deliveries.values()
        cell = _PassivationCell(
            run=run.id,
            session=run.session,
            signature=tuple((delivery.target.address, delivery.target.signature_hash) for delivery in pending),
            due_at=min((delivery.due_at for delivery in scheduled if delivery.due_at), default=0),
            owns_queue=any(delivery.session_queue for delivery in run.open_deliveries.values()),
            human_requests=[
                (delivery.target.address, delivery.id, load_event(delivery.event), delivery.due_at)
                for delivery in scheduled
                if delivery.target.kind is TargetKind.HUMAN
            ],
            observer_delivery_ids=tuple(run.observer_deliveries),
            observer_queue_names=tuple(delivery.target.queue_name for delivery in run.observer_deliveries.values()),
        )
        cells: dict[str, bytes | None] = {run.id: msgspec.msgpack.encode(cell)}
        self._append_record(CellsUpdated(run.session, run.updated_at, PASSIVATION_CELL, cells))
        passivated_run = self._register_run(cell)
        passivated_run.chunk_count, passivated_run.waiters = run.chunk_count, run.waiters
        with self.observer_backlog.preserve_entries():
            self._projection.evict_waiting_run(run)

    def _register_run(self, cell: _PassivationCell) -> PassivatedRun:
        signature = self._interned_signatures.setdefault(cell.signature, cell.signature)
        self._run_counts[signature] += 1
        self.waiting_run_count += not cell.observer_delivery_ids
        passivated_run = self.runs[cell.run] = PassivatedRun(cell.run, cell.session, signature)
        if cell.owns_queue:
            self.queue_owners[cell.session] = cell.run
        if cell.due_at:
            self._projection.deliveries.timer_queue.schedule(cell.due_at, passivated_run)
        return passivated_run


def _list_opened_delivery_ids(record: RunRecord) -> list[int]:
    """Return the ids of the deliveries that `record` creates, in order."""
    if isinstance(record, JoinFired):
        return [record.delivery]
    events: Iterable[Envelope] = [record.event] if hasattr(record, "event") else getattr(record, "events", ())
    return [event.id + offset for event in events for offset in range(1, len(event.to) + 1)]
