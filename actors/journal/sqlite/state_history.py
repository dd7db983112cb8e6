"""Finds the states that a session had at a past record, from the `input_state` of the turns that followed it."""

from collections.abc import Callable, Collection, Iterator
from sqlite3 import Connection
from typing import NamedTuple

from raybus.actors.journal.interface import STATE_CELL, PastState
from raybus.actors.protocol import records as r
from raybus.actors.protocol.addresses import iter_delivery_addresses, parse_handler_address
from raybus.actors.protocol.views import make_run_not_found_error
from raybus.actors.sharding import ANONYMOUS_SESSION_PREFIX

_SELECT_RUNS = (
    "SELECT id, started FROM runs WHERE {} AND coalesce(+ended >= :time, 1) AND started <= :last_change ORDER BY rowid"
)


class _Commit(NamedTuple):
    seq: int
    record: r.DeliveryCompleted


class StateHistory:
    """Reads `db`. `query_records` yields the `seq` and the stored form of each record that meets a SQL condition."""

    def __init__(
        self, db: Connection, query_records: Callable[[str, tuple[object, ...]], Iterator[tuple[int, r.RunRecord]]]
    ) -> None:
        self._db = db
        self._query_records = query_records

    def find_past_states(
        self, session: str, run: str, offset: int, agents: Collection[str], stateful_addresses: Collection[str]
    ) -> dict[str, PastState]:
        """Implement `JournalReader.find_past_states`."""
        points = list(self._query_records("run = ? ORDER BY seq LIMIT 1 OFFSET ?", (run, offset)))
        if not points:
            raise make_run_not_found_error(run)
        point_seq, time = points[0][0], points[0][1].time
        rows = self._db.execute("SELECT key, time FROM cells WHERE kind = ? AND owner = ?", (STATE_CELL, session))
        change_times = {agent: changed_at for agent, changed_at in rows if agent in agents and changed_at >= time}
        if not change_times:
            return {}
        is_anonymous = session.startswith(ANONYMOUS_SESSION_PREFIX)
        query = _SELECT_RUNS.format("(session = :name OR id = substr(:name, 5))" if is_anonymous else "session = :name")
        parameters = {"name": session, "time": time, "last_change": max(change_times.values())}
        commits: dict[str, _Commit] = {}
        for run_id, started_at in self._db.execute(query, parameters):
            if len(commits) == len(change_times) and all(started_at > found.record.time for found in commits.values()):
                break
            for agent, commit in self._iter_commits(run_id, stateful_addresses):
                if agent in change_times and point_seq < commit.seq <= commits.get(agent, commit).seq:
                    commits[agent] = commit
        # Without a commit, a later change was made by a run that has been purged.
        states = {agent: PastState(None, "", time) for agent, changed_at in change_times.items() if changed_at > time}
        return states | {
            agent: PastState(record.input_state, record.run, time) for agent, (_, record) in commits.items()
        }

    def _iter_commits(self, run: str, stateful_addresses: Collection[str]) -> Iterator[tuple[str, _Commit]]:
        """Yield the agent and the commit of each stateful turn of `run`."""
        addresses: dict[int, str] = {}
        is_format_1 = False
        for seq, record in self._query_records("run = ? ORDER BY seq", (run,)):
            addresses.update(iter_delivery_addresses(record, addresses))
            if type(record) is r.RunStarted:
                is_format_1 = record.format == 1
            elif type(record) is r.DeliveryCompleted:
                address = addresses[record.delivery]
                if record.input_state is not None or (is_format_1 and address in stateful_addresses):
                    yield parse_handler_address(address).agent, _Commit(seq, record)
