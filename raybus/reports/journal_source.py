"""Executes a broker's queries directly on a journal directory, whether or not its app is running.

This module imports neither Ray nor pydantic, and replays only the runs that a query concerns.
"""

import sqlite3
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import cached_property
from typing import Any, TypeVar

import msgspec

from raybus.actors.broker.requests.queries import QueryHandler, list_stored_runs
from raybus.actors.broker.requests.wait_descriptions import describe_wait, describe_wait_from_journal
from raybus.actors.broker.state.projection import RunProjection
from raybus.actors.broker.state.routing import RoutingTable
from raybus.actors.errors import JournalError, NotFound
from raybus.actors.journal.interface import PLAN_CELL
from raybus.actors.journal.location import is_directory_location
from raybus.actors.journal.sqlite.directory import list_shard_paths
from raybus.actors.journal.sqlite.reader import SqliteReader
from raybus.actors.journal.sqlite.schema import check_database, make_read_error, open_for_reading
from raybus.actors.protocol import wire
from raybus.actors.protocol.plan import Plan
from raybus.actors.protocol.records import RunRecord
from raybus.actors.protocol.views import MailboxStats, RunRow, ShardStats

T = TypeVar("T")


class ShardReader:
    """Executes queries on the journal of one shard. `is_live` is whether a broker is writing to it."""

    def __init__(self, journal: SqliteReader, plan: Plan, is_live: bool) -> None:
        self._journal = journal
        self._plan = plan
        self._describe_wait = describe_wait_from_journal if is_live else describe_wait

    def _build_projection(self, records: Iterable[RunRecord]) -> RunProjection:
        projection = RunProjection(RoutingTable(self._plan))
        projection.replay_records(records, self._journal.location)
        projection.evict_finished_runs()
        return projection

    @cached_property
    def _full_projection(self) -> RunProjection:
        return self._build_projection(self._journal.iter_live_records())

    def _select_projection(self, query: wire.Query[Any]) -> RunProjection:
        """Return a projection of the open runs that affect `query`. Only runs of one session wait for each other."""
        journal = self._journal
        if isinstance(query, wire.GetRunHistory | wire.ListWaits):
            sessions = [row.session for row in _filter_open_runs(journal.list_runs(id=query.run))]
            return self._build_projection(journal.iter_live_session_records(sessions[0]) if sessions else ())
        if isinstance(query, wire.ListRuns):
            return self._build_projection(
                record
                for row in _filter_open_runs(list_stored_runs(journal, query))
                for record in journal.list_records(row.id)
            )
        if isinstance(query, wire.ListHumanRequests) and query.session is not None:
            return self._build_projection(journal.iter_live_session_records(query.session))
        if isinstance(query, wire.GetShardCounts) or (
            isinstance(query, wire.ListHumanRequests) and any(agent.human for agent in self._plan.agents)
        ):
            return self._full_projection
        return self._build_projection(())

    def has_named_state(self) -> bool:
        """Return whether any agent has state in a named session of this shard."""
        return bool(self._journal.get_stateful_agents())

    def execute_query(self, query: wire.Query[T]) -> T:
        """Execute `query` on one snapshot, and release that at once, since it blocks a live broker's checkpoints."""
        self._journal.db.execute("BEGIN")
        try:
            handler = QueryHandler(
                self._select_projection(query), self._journal, time.time, describe=self._describe_wait
            )
            return handler.execute(query)
        except sqlite3.DatabaseError as error:
            raise make_read_error(self._journal.location, error) from None
        finally:
            self._journal.db.rollback()

    def get_stats(self) -> ShardStats:
        mailbox_stats = {
            name: MailboxStats(queued=mailbox.depth, busy=0, turns=0, failures=0, tokens=0, seconds=0)
            for name, mailbox in self._full_projection.mailboxes.items()
        }
        return ShardStats(mailboxes=mailbox_stats, run_count=len(self._full_projection.runs), is_settled=True)


def _filter_open_runs(rows: list[RunRow]) -> list[RunRow]:
    return [row for row in rows if row.ended is None]


class JournalSource:
    """Implements `raybus.reports.ReportSource`."""

    def __init__(self, shard_readers: list[ShardReader], plan: Plan) -> None:
        self.shard_readers = shard_readers
        self.shard_count = len(shard_readers)
        self._plan = plan

    async def get_plan(self) -> Plan:
        return self._plan

    async def query_shard(self, shard: int, query: wire.Query[T]) -> T:
        return self.shard_readers[shard].execute_query(query)


@contextmanager
def open_journal_source(directory: str, *, is_live: bool = False) -> Iterator[JournalSource]:
    """Open the journal in `directory` for a short series of queries. `is_live` is whether its app is running.

    Raises `NotFound` if the directory has no journal, and `JournalError` if `directory` is a server URL.
    """
    if not is_directory_location(directory):
        raise JournalError("Only a journal in a directory can be read while its app is stopped. Start the app first.")
    with ExitStack() as stack:
        journals = []
        for path in list_shard_paths(directory):
            connection = stack.enter_context(closing(open_for_reading(path)))
            if check_database(connection, path):
                journals.append(SqliteReader(connection, path))
        if not (journals and (encoded_plan := journals[0].get_cell(PLAN_CELL, "", ""))):
            raise NotFound(
                f"There is no journal in {directory}. Run the app first, or pass the directory that it used."
            )
        plan = msgspec.msgpack.decode(encoded_plan, type=Plan)
        yield JournalSource([ShardReader(journal, plan, is_live) for journal in journals], plan)
