"""Executes the read-only requests. They need only a projection and its journal, so they also work offline."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from typing import Any, TypeVar

from msgspec import json
from msgspec.structs import replace

from raybus.actors.broker.requests.dead_letter_selection import match_dead_letters
from raybus.actors.broker.requests.forks import list_fork_sessions
from raybus.actors.broker.requests.past_states import read_past_states
from raybus.actors.broker.requests.schedules import list_schedule_rows
from raybus.actors.broker.requests.stored_work import read_open_event_page, read_state_page
from raybus.actors.broker.requests.wait_descriptions import describe_wait
from raybus.actors.broker.state.model import Delivery, RunState
from raybus.actors.broker.state.passivation import PassivationManager
from raybus.actors.broker.state.payload_store import load_event
from raybus.actors.broker.state.projection import RunProjection
from raybus.actors.broker.state.routing import TargetKind
from raybus.actors.errors import NotFound
from raybus.actors.journal.argument_chains import read_arguments
from raybus.actors.journal.interface import JournalReader
from raybus.actors.journal.restart_cells import read_restarts
from raybus.actors.journal.state_versions import read_state
from raybus.actors.journal.usage_ledger import iter_usage_rows
from raybus.actors.protocol import wire
from raybus.actors.protocol.addresses import OUTBOX_ADDRESS, is_internal_agent
from raybus.actors.protocol.dead_letter_selection import DeadLetterGroupRow, DeadLetterMatches
from raybus.actors.protocol.records import Envelope, RunRecord
from raybus.actors.protocol.run_status import RUNNING, WAITING
from raybus.actors.protocol.schedules import ScheduleRow
from raybus.actors.protocol.size_limits import ITEM_OVERHEAD_BYTES, PAGE_BYTES, take_page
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
    make_run_not_found_error,
    measure_record,
)

T = TypeVar("T")

_MAX_LISTED_RUNS = PAGE_BYTES // ITEM_OVERHEAD_BYTES + 1
_MAX_LISTED_WAITS = 100
_MAX_LISTED_TOPICS = 20
"""For each handler, in `ShardCounts.learned`."""


class QueryHandler:
    """Executes each `wire.Query` against `projection` and `journal`.

    `get_time` returns the current UTC time. `passivation` adds the runs that are not in `projection`.
    `describe` formats what a delivery waits for at a given time.
    """

    def __init__(
        self,
        projection: RunProjection,
        journal: JournalReader,
        get_time: Callable[[], float],
        passivation: PassivationManager | None = None,
        describe: Callable[[RunProjection, Delivery, float], str] = describe_wait,
    ) -> None:
        self._projection = projection
        self._journal = journal
        self._get_time = get_time
        self._passivation = passivation
        self._describe_wait = describe

    def execute(self, query: wire.Query[T]) -> T:
        """Return the result of `query`."""
        result: T = _QUERY_METHODS[type(query)](self, query)
        return result

    def _get_app_name(self, _: wire.GetAppName) -> str:
        return self._projection.routing.plan.app

    def _get_oldest_spawn_time(self, _: wire.GetOldestSpawnTime) -> float:
        return find_oldest_spawn_time(self._projection)

    def _list_runs(self, query: wire.ListRuns) -> list[RunRow]:
        rows = list_stored_runs(self._journal, query)
        for row in rows:
            if run := self._projection.runs.get(row.id):
                row.steps, row.tokens = run.steps, run.tokens
        return rows

    def _get_run_records(self, query: wire.GetRunRecords) -> tuple[list[RunRecord], int | None]:
        records, _ = take_page(self._journal.iter_records(query.run, query.offset), measure_record)
        return records, self._projection.routing.plan.limits.max_hops

    def _get_run_history(self, query: wire.GetRunHistory) -> RunHistory | None:
        if not (rows := self._list_runs(wire.ListRuns(id=query.run))):
            return None
        records, has_more = take_page(self._journal.iter_records(query.run, query.offset), measure_record)
        if has_more:
            return RunHistory(rows[0], records, {}, has_more)
        run = self._projection.runs.get(query.run)
        deliveries = [*run.list_pending_deliveries(), *run.observer_deliveries.values()] if run else []
        waits = {
            delivery.id: self._describe_wait(self._projection, delivery, self._get_time()) for delivery in deliveries
        }
        return RunHistory(rows[0], records, waits)

    def _get_step_arguments(self, query: wire.GetStepArguments) -> bytes:
        if not self._journal.list_runs(id=query.run):
            raise make_run_not_found_error(query.run)
        return read_arguments(self._journal, query.session, query.version)

    def _get_past_states(self, query: wire.GetPastStates) -> dict[str, bytes]:
        return read_past_states(self._journal, self._projection.routing.plan, self._get_time(), query)

    def _list_fork_sessions(self, query: wire.ListForkSessions) -> list[str]:
        return list_fork_sessions(self._journal, query.session)

    def _list_waits(self, query: wire.ListWaits) -> list[str]:
        run = self._projection.runs.get(query.run)
        deliveries = run.list_pending_deliveries()[:_MAX_LISTED_WAITS] if run else []
        return [self._describe_wait(self._projection, delivery, self._get_time()) for delivery in deliveries]

    def _list_sessions(self, query: wire.ListSessions) -> list[SessionRow]:
        return self._journal.list_sessions(query.prefix, query.after, query.limit)

    def _list_dead_letters(self, query: wire.ListDeadLetters) -> list[DeadLetterRow]:
        return self._journal.list_dead_letters(query.limit, query.before_row_id, query.unhandled_only, query.filter)

    def _group_dead_letters(self, _: wire.GroupDeadLetters) -> list[DeadLetterGroupRow]:
        return self._journal.group_dead_letters()

    def _list_restarts(self, _: wire.ListRestarts) -> list[RestartInfo]:
        return read_restarts(self._journal)

    def _list_usage(self, query: wire.ListUsage) -> list[UsageRow]:
        now = self._get_time()
        rows = iter_usage_rows(self._journal, tenant=query.tenant, since=query.since, now=now, after=query.after)
        return list(islice(rows, query.limit))

    def _match_dead_letters(self, query: wire.MatchDeadLetters) -> DeadLetterMatches:
        return match_dead_letters(self._journal, query, self._get_time())

    def _select_running_runs(self, query: wire.SelectRunningRuns) -> list[str]:
        return [run.id for run in map(self._projection.runs.get, query.run_ids) if run and run.status == RUNNING]

    def _list_schedules(self, _: wire.ListSchedules) -> list[ScheduleRow]:
        return list_schedule_rows(self._journal)

    def _get_agent_state(self, query: wire.GetAgentState) -> bytes | None:
        agent_names = [agent.name for agent in self._projection.routing.plan.agents]
        if query.agent not in agent_names:
            raise NotFound(f"The app has no agent named {query.agent!r}. Pass one of {', '.join(agent_names)}.")
        return read_state(self._journal, query.session, query.agent)

    def _list_human_requests(self, query: wire.ListHumanRequests) -> list[HumanRequestRow]:
        runs_by_id, passivation = self._projection.runs, self._passivation
        run_ids = None if query.run is None else [query.run]
        if query.keys is not None:
            run_ids = list(dict.fromkeys(run_id for run_id, _ in query.keys))
        runs = runs_by_id.values() if run_ids is None else filter(None, map(runs_by_id.get, run_ids))
        passivated = passivation.iter_human_requests(query.session, run_ids) if passivation else ()
        resident = (
            (delivery.run.id, delivery.run.session, delivery.target, delivery.id, delivery.event, delivery.due_at)
            for delivery in _iter_human_requests(runs)
            if query.session in (None, delivery.run.session)
        )
        rows = (
            HumanRequestRow(run_id, session, delivery_id, event, target.answer_topics, expires=due_at or None)
            for run_id, session, target, delivery_id, event, due_at in chain(passivated, resident)
            if query.topic in (None, event.topic, target.handler.alias)
            and (query.search is None or _contains_text(query.search, run_id, session, event))
        )
        if query.keys is not None:
            keys = set(query.keys)
            return [replace(row, event=load_event(row.event)) for row in rows if (row.run, row.delivery) in keys]
        limited_rows = islice(rows, query.offset, None if query.limit is None else query.offset + query.limit)
        page, _ = take_page(limited_rows, lambda row: len(row.event.payload))
        return [replace(row, event=load_event(row.event)) for row in page] + [
            replace(row, event=replace(row.event, payload=b""), omitted_bytes=len(row.event.payload))
            for row in limited_rows
        ]

    def _list_stored_states(self, query: wire.ListStoredStates) -> StatePage:
        return read_state_page(self._journal, query)

    def _list_open_events(self, query: wire.ListOpenEvents) -> OpenEventPage:
        return read_open_event_page(self._projection, self._journal, query)

    def _get_shard_counts(self, _: wire.GetShardCounts) -> ShardCounts:
        runs = self._projection.runs.values()
        status_counts = Counter([run.status for run in runs])
        request_counts = Counter([delivery.target.agent.name for delivery in _iter_human_requests(runs)])
        if passivation := self._passivation:
            status_counts[WAITING] += passivation.waiting_run_count
            for target, delivery_count in passivation.count_pending_deliveries().items():
                if target.kind is TargetKind.HUMAN:
                    request_counts[target.agent.name] += delivery_count
        all_targets = self._projection.routing.targets.values()
        targets = [target for target in all_targets if not is_internal_agent(target.agent.name)]
        learned_topics = [
            (target.address, topic)
            for target in targets
            for topic in sorted(target.output_topics.difference(target.handler.emits))[:_MAX_LISTED_TOPICS]
        ]
        return ShardCounts(
            running=status_counts[RUNNING],
            waiting=status_counts[WAITING],
            dead_letter_count=self._journal.count_unhandled_dead_letters(),
            requests=dict(request_counts),
            learned=learned_topics,
            reply_topics=[(target.address, topic) for target in targets for topic in sorted(target.reply_topics)],
            turn_counts={target.address: target.turn_count for target in targets},
        )


_QUERY_METHODS: dict[type, Callable[[QueryHandler, Any], Any]] = {
    wire.GetAppName: QueryHandler._get_app_name,
    wire.GetOldestSpawnTime: QueryHandler._get_oldest_spawn_time,
    wire.ListRuns: QueryHandler._list_runs,
    wire.GetRunRecords: QueryHandler._get_run_records,
    wire.GetRunHistory: QueryHandler._get_run_history,
    wire.ListSessions: QueryHandler._list_sessions,
    wire.ListUsage: QueryHandler._list_usage,
    wire.GetStepArguments: QueryHandler._get_step_arguments,
    wire.GetPastStates: QueryHandler._get_past_states,
    wire.ListForkSessions: QueryHandler._list_fork_sessions,
    wire.GroupDeadLetters: QueryHandler._group_dead_letters,
    wire.ListRestarts: QueryHandler._list_restarts,
    wire.ListWaits: QueryHandler._list_waits,
    wire.ListDeadLetters: QueryHandler._list_dead_letters,
    wire.MatchDeadLetters: QueryHandler._match_dead_letters,
    wire.SelectRunningRuns: QueryHandler._select_running_runs,
    wire.ListSchedules: QueryHandler._list_schedules,
    wire.GetAgentState: QueryHandler._get_agent_state,
    wire.ListHumanRequests: QueryHandler._list_human_requests,
    wire.GetShardCounts: QueryHandler._get_shard_counts,
    wire.ListStoredStates: QueryHandler._list_stored_states,
    wire.ListOpenEvents: QueryHandler._list_open_events,
}


def list_stored_runs(journal: JournalReader, query: wire.ListRuns) -> list[RunRow]:
    """Return the rows of `journal` that match `query`. The `steps` and `tokens` of an open run may be out of date."""
    return journal.list_runs(
        id=query.id,
        status=query.status,
        session=query.session,
        topic=query.topic,
        search=query.search,
        id_prefix=query.id_prefix,
        before_row_id=query.before_row_id,
        limit=_MAX_LISTED_RUNS if query.limit is None else min(query.limit, _MAX_LISTED_RUNS),
    )


def find_oldest_spawn_time(projection: RunProjection) -> float:
    """Return the UTC time of the oldest message in the outbox, or infinity if the outbox is empty."""
    deliveries = (delivery for run in projection.runs.values() for delivery in run.open_deliveries.values())
    return min(
        (delivery.event.time for delivery in deliveries if delivery.target.address == OUTBOX_ADDRESS), default=math.inf
    )


def _contains_text(text: str, run_id: str, session: str, event: Envelope) -> bool:
    text = text.casefold()
    if text in run_id.casefold() or text in session.casefold():
        return True
    return json.encode(text).decode()[1:-1] in load_event(event).payload.decode(errors="replace").casefold()


def _iter_human_requests(runs: Iterable[RunState]) -> Iterator[Delivery]:
    return (
        delivery
        for run in runs
        if run.scheduled_deliveries
        for delivery in run.scheduled_deliveries.values()
        if delivery.target.kind is TargetKind.HUMAN
    )
