"""The app-wide quotas, each of which one shard owns: spawn counts and run ids."""

from raybus.actors.broker.context import BrokerContext
from raybus.actors.broker.state.connection import PeerState
from raybus.actors.errors import make_id_conflict_error
from raybus.actors.journal.interface import CLAIM_CELL, SPAWN_COUNT_CELL
from raybus.actors.protocol.records import CellsUpdated
from raybus.actors.protocol.wire import AcquireSpawnPermit, ReserveRunId
from raybus.actors.sharding import get_session_name, get_shard


class QuotaManager:
    """Grants the quotas that `shard` owns, and stores their use in cells."""

    def __init__(self, context: BrokerContext, shard: int) -> None:
        self._context = context
        self._shard = shard

    def acquire_spawn_permit(self, _: PeerState, request: AcquireSpawnPermit) -> bool:
        """Return whether `request.child` may start. A child is counted only once, even if the request is repeated."""
        context, session, root_run_id = self._context, request.origin.root_session, request.origin.root
        if context.journal.get_cell(SPAWN_COUNT_CELL, session, request.child) is not None:
            return True
        spawn_count = int(context.journal.get_cell(SPAWN_COUNT_CELL, session, root_run_id) or 0)
        if spawn_count >= request.limit:
            return False
        cells: dict[str, bytes | None] = {root_run_id: b"%d" % (spawn_count + 1), request.child: b""}
        context.append_record(CellsUpdated(session, context.now, SPAWN_COUNT_CELL, cells))
        return True

    def reserve_run_id(self, _: PeerState, request: ReserveRunId) -> None:
        """Bind `request.run` to its session, if this shard owns the id.

        Raises `RunIdConflict` if the id is bound to another session.
        """
        context = self._context
        session, cell_owner = get_session_name(request.run, request.session), get_session_name(request.run, None)
        bound_sessions = {row.session for row in context.journal.list_runs(id=request.run)}
        is_owner_shard = get_shard(cell_owner, context.routing.plan.shards) == self._shard
        if is_owner_shard and (claim := context.journal.get_cell(CLAIM_CELL, cell_owner, "")) is not None:
            bound_sessions.add(claim.decode())
        if bound_sessions - {session}:
            raise make_id_conflict_error(request.run, "session")
        if is_owner_shard and not bound_sessions:
            context.append_record(CellsUpdated(cell_owner, context.now, CLAIM_CELL, {"": session.encode()}))
