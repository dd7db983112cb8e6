"""Records each firing of a schedule in the same commit as its run, so that it outlasts the run's purge.

A schedule's position is its latest firing in any shard. The cells have no owner, so `forget` leaves them, and
resharding copies them to every shard. A firing's key includes its time, so those copies do not overwrite each other.
"""

from collections.abc import Callable
from datetime import UTC, datetime

from msgspec import msgpack
from msgspec.structs import replace

from raybus.actors.broker.context import BrokerContext
from raybus.actors.broker.execution.replica_registry import ReplicaRegistry
from raybus.actors.broker.requests.outcomes import NO_RESPONSE
from raybus.actors.broker.state.connection import PeerState
from raybus.actors.journal.interface import FIRING_CELL, SCHEDULE_CELL, JournalReader
from raybus.actors.protocol.records import CellsUpdated
from raybus.actors.protocol.schedules import ScheduleActivation, ScheduleFiring, ScheduleRow
from raybus.actors.protocol.wire import SkipFiring, StartRun, StartScheduledRun


def _read_activations(journal: JournalReader) -> dict[str, ScheduleActivation]:
    activations = (msgpack.decode(value, type=ScheduleActivation) for value in journal.list_cells(SCHEDULE_CELL, ""))
    return {activation.name: activation for activation in activations}


def _read_firings(journal: JournalReader) -> list[ScheduleFiring]:
    """Return the stored firings of all schedules, oldest first."""
    firings = (msgpack.decode(value, type=ScheduleFiring) for value in journal.list_cells(FIRING_CELL, ""))
    return sorted(firings, key=lambda firing: firing.scheduled_at)


def _format_cell_key(firing: ScheduleFiring) -> str:
    return f"{firing.name}/{firing.scheduled_at.astimezone(UTC).isoformat()}"


def list_schedule_rows(journal: JournalReader) -> list[ScheduleRow]:
    """Return the state of each schedule in the shard of `journal`."""
    last_firings = {firing.name: firing for firing in _read_firings(journal)}
    return [ScheduleRow(activation, last_firings.get(name)) for name, activation in _read_activations(journal).items()]


class ScheduleHandler:
    """Handles the requests of schedules' agents. `open_run` commits a run, and responds to its request.

    A firing is ignored if it is recorded already, or unless its sender is the sole current replica of its schedule.
    A successor that has awaited that status in every shard therefore reads a position that is final.
    """

    def __init__(
        self, context: BrokerContext, replicas: ReplicaRegistry, open_run: Callable[[PeerState, StartRun], None]
    ) -> None:
        self._context = context
        self._replicas = replicas
        self._open_run = open_run

    def apply_plan(self) -> None:
        """Activate the schedules that the plan adds or changes, and delete the cells of those that it lacks."""
        context, rules = self._context, self._context.routing.plan.schedules
        activations, now = _read_activations(context.journal), datetime.fromtimestamp(context.now, UTC)
        cells: dict[str, bytes | None] = dict.fromkeys(activations.keys() - rules.keys())
        for name, rule in rules.items():
            if (previous := activations.get(name)) is None or previous.rule != rule:
                activation = ScheduleActivation(name, rule, now, previous and replace(previous, previous=None))
                cells[name] = msgpack.encode(activation)
        if cells:
            removed_firings = (firing for firing in _read_firings(context.journal) if firing.name not in rules)
            self._write_cells(FIRING_CELL, dict.fromkeys(map(_format_cell_key, removed_firings)))
            self._write_cells(SCHEDULE_CELL, cells)

    def start_run(self, peer: PeerState, request: StartScheduledRun) -> object:
        """Start the run of a firing. A full mailbox does not block it, since its schedule already bounds the rate."""
        if not (cells := self._build_firing_cells(request.firing, request.replica)):
            return None
        self._open_run(peer, request)
        if self._context.find_run(request.run):  # Otherwise the request was rejected.
            self._write_cells(FIRING_CELL, cells)
        return NO_RESPONSE

    def skip_firing(self, _: PeerState, request: SkipFiring) -> None:
        """Record a firing that starts no run."""
        self._write_cells(FIRING_CELL, self._build_firing_cells(request.firing, request.replica))

    def _build_firing_cells(self, firing: ScheduleFiring, replica_id: str) -> dict[str, bytes | None]:
        """Return the updates that replace the earlier firings with `firing`, or none if it must be ignored."""
        if firing.name not in self._context.routing.plan.schedules or not self._replicas.is_sole_replica(replica_id):
            return {}
        stored_firings = [stored for stored in _read_firings(self._context.journal) if stored.name == firing.name]
        if stored_firings and stored_firings[-1].scheduled_at >= firing.scheduled_at:
            return {}
        return {
            **dict.fromkeys(map(_format_cell_key, stored_firings)),
            _format_cell_key(firing): msgpack.encode(firing),
        }

    def _write_cells(self, kind: str, cells: dict[str, bytes | None]) -> None:
        if cells:
            self._context.append_record(CellsUpdated("", self._context.now, kind, cells))
