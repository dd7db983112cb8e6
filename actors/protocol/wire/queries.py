"""The read-only requests, which a journal can also answer without a running broker."""

from typing import Any, Generic, TypeVar, get_args

from raybus.actors.protocol.dead_letter_selection import DeadLetterFilter, DeadLetterGroupRow, DeadLetterMatches
from raybus.actors.protocol.records import RunRecord
from raybus.actors.protocol.schedules import ScheduleRow
from raybus.actors.protocol.state_deltas import StateVersion
from raybus.actors.protocol.stored_work import OpenEventPage, StatePage
from raybus.actors.protocol.usage import UsageRow
from raybus.actors.protocol.views import (
    DeadLetterRow,
    HumanRequestRow,
    RestartInfo,
    RunHistory,
    RunRow,
    SessionRow,
    ShardCounts,
)
from raybus.actors.protocol.wire.base import BrokerRequest

ResultT = TypeVar("ResultT")


class Query(BrokerRequest, Generic[ResultT]):
    """The base of the read-only requests. The type argument is the type of the result."""

    call: int = 0

    @classmethod
    def get_result_type(cls) -> Any:
        """Return the type argument with which this class subclasses `Query`."""
        return get_args(vars(cls)["__orig_bases__"][0])[0]


class GetAppName(Query[str]):
    """Returns the name of the app."""


class GetOldestSpawnTime(Query[float]):
    """Returns the time of the oldest message in the shard's outbox, or infinity if the outbox is empty."""


class ListRuns(Query[list[RunRow]], kw_only=True):
    """Returns one page of the runs that match every filter that is not `None`, newest first."""

    id: str | None = None
    status: str | None = None
    session: str | None = None
    topic: str | None = None
    search: str | None = None
    """Text in the id, the session or the topic."""
    id_prefix: str | None = None
    before_row_id: int | None = None
    limit: int | None = None


class GetRunRecords(Query[tuple[list[RunRecord], int | None]], kw_only=True):
    """Returns one page of the records of a run from `offset`, and the app's `max_hops`."""

    run: str
    offset: int = 0


class GetRunHistory(Query[RunHistory | None], kw_only=True):
    """Returns one page of a run's history from the record at `offset`, or `None` if the shard does not have the run."""

    run: str
    offset: int = 0


class GetStepArguments(Query[bytes], kw_only=True):
    """Returns the JSON at `version`, to which a step of `run` refers."""

    run: str
    session: str
    version: StateVersion


class GetPastStates(Query[dict[str, bytes]], kw_only=True):
    """Returns the encoded states that `session` had after the record at `offset` of `run`, by agent."""

    run: str
    session: str
    offset: int
    agents: list[str] | None = None
    """By default, every agent that takes a `State`."""
    known_states: dict[str, bytes | None] = {}
    """By agent: the `input_state` of a turn, to return instead."""


class ListForkSessions(Query[list[str]], kw_only=True):
    """Returns the shard's sessions that were forked from `session`."""

    session: str


class ListWaits(Query[list[str]], kw_only=True):
    """Returns a description of what each open delivery of a run waits for."""

    run: str


class ListDeadLetters(Query[list[DeadLetterRow]], kw_only=True):
    """Returns one page of dead letters, newest first."""

    unhandled_only: bool = False
    filter: DeadLetterFilter | None = None
    before_row_id: int | None = None
    limit: int | None = None


class GroupDeadLetters(Query[list[DeadLetterGroupRow]]):
    """Returns the counts of the newest unhandled dead letters, by cause."""


class ListRestarts(Query[list[RestartInfo]]):
    """Returns the stored restarts, oldest first. Shard 0 has them all."""


class MatchDeadLetters(Query[DeadLetterMatches], kw_only=True):
    """Returns the matches of `filter` in one page of the unhandled dead letters, oldest first."""

    filter: DeadLetterFilter
    after_row_id: int


class SelectRunningRuns(Query[list[str]], kw_only=True):
    """Returns those of `run_ids` whose status is `running`."""

    run_ids: list[str]


class ListSchedules(Query[list[ScheduleRow]]):
    """Returns the shard's state of each schedule."""


class GetAgentState(Query[bytes | None], kw_only=True):
    """Returns the committed state of `agent` in `session`, or `None` if it has none."""

    session: str
    agent: str


class ListSessions(Query[list[SessionRow]], kw_only=True):
    """Returns up to `limit` named sessions that start with `prefix` and sort after `after`, in order of name."""

    prefix: str
    after: str
    limit: int


class ListHumanRequests(Query[list[HumanRequestRow]], kw_only=True):
    """Returns the open human requests that match every filter that is not `None`, those of the oldest runs first."""

    topic: str | None = None
    session: str | None = None
    run: str | None = None
    limit: int | None = None
    search: str | None = None
    """Text in the payload, the run id or the session, in any case."""
    offset: int = 0
    """The number of matches to skip."""
    keys: list[tuple[str, int]] | None = None
    """The run and delivery ids of the requests to return, all with their payloads."""


class ListStoredStates(Query[StatePage]):
    """Returns the page of agent states after `cursor`."""

    cursor: tuple[str, str] | None = None


class ListOpenEvents(Query[OpenEventPage]):
    """Returns the page at `cursor` of the open events in the runs that have `status`."""

    status: str = ""
    cursor: tuple[int, int] | None = None


class ListUsage(Query[list[UsageRow]], kw_only=True):
    """Returns up to `limit` rows of usage from the Unix time `since`, by tenant and model, that sort after `after`."""

    tenant: str | None
    since: float
    after: tuple[str, str] | None
    limit: int


class GetShardCounts(Query[ShardCounts]):
    """Returns the counts of the shard's open work."""


AnyQuery = (
    GetAppName | GetOldestSpawnTime | ListRuns | GetRunRecords | GetRunHistory | ListWaits | ListDeadLetters
    | GetAgentState | ListHumanRequests | GetShardCounts | ListUsage | ListStoredStates | ListOpenEvents
    | ListSessions | GroupDeadLetters | ListRestarts
    | MatchDeadLetters | SelectRunningRuns | ListSchedules
    | GetStepArguments | GetPastStates | ListForkSessions
)  # fmt: skip
