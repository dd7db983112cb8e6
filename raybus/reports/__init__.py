"""The reports of the command line, the gateway and the console. `raybus.reports.schemas` has their result types.

`clip` is the size in bytes to which each payload is truncated. With `None`, payloads are complete.
"""

from __future__ import annotations

import asyncio
import re
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import aclosing
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from raybus.actors.errors import InvalidArgument, TooLarge
from raybus.actors.protocol.addresses import format_handler_address, parse_event_id
from raybus.actors.protocol.dead_letter_selection import DeadLetterFilter
from raybus.actors.protocol.plan import Plan
from raybus.actors.protocol.run_status import RUN_STATUSES
from raybus.actors.protocol.size_limits import describe_excess
from raybus.actors.protocol.views import (
    DeadLetterRow,
    RestartInfo,
    RunRow,
    ShardCounts,
    ShardStats,
    make_run_not_found_error,
)
from raybus.actors.protocol.wire import (
    GetRunHistory,
    GetShardCounts,
    ListDeadLetters,
    ListHumanRequests,
    ListRuns,
    Query,
)
from raybus.actors.topics import ERROR_PREFIX, is_topic, matches_pattern
from raybus.actors.validation import require_choice, require_int, require_key, require_optional_key, require_time
from raybus.reports import causal_tree, schemas
from raybus.reports.paging import MAX_ROW_ID, iter_human_requests, iter_newest_rows
from raybus.reports.usage import format_cursor, iter_usage_rows, parse_cursor, read_total_usage, sum_usage

if TYPE_CHECKING:  # These import pydantic, which would double the run time of `raybus runs`.
    from raybus.actors.messages import Event
    from raybus.supervision.controller.deployment import TreeNode

T = TypeVar("T")
R = TypeVar("R", RunRow, DeadLetterRow)

DEFAULT_PAGE_SIZE = 50
MAX_PAGE_PAYLOAD_BYTES = 64 * 2**20
"""A page of dead letters ends with the one whose payload, after clipping, reaches this total."""


class ReportSource(Protocol):
    """What the list and run reports query: a `System` or a `JournalSource`."""

    @property
    def shard_count(self) -> int: ...

    async def get_plan(self) -> Plan: ...

    async def query_shard(self, shard: int, query: Query[T]) -> T: ...


class SystemSource(ReportSource, Protocol):
    """The further members of `System` that `status` and `answer` use."""

    @property
    def is_live(self) -> bool: ...

    async def get_shard_stats(self) -> list[ShardStats]: ...

    async def get_tree(self) -> TreeNode: ...

    async def restarts(self) -> list[RestartInfo]: ...

    async def answer(self, request_id: str, message: Event, *, by: str | None, idempotency_key: str | None) -> None: ...


async def _query_all_shards(source: ReportSource, query: Query[T]) -> list[T]:
    return await asyncio.gather(*(source.query_shard(shard, query) for shard in range(source.shard_count)))


async def status(system: SystemSource) -> schemas.AppStatus:
    """Return the app's wiring, counts, mailboxes, supervision tree and latest restarts."""
    plan = await system.get_plan()
    shard_stats = await system.get_shard_stats()
    shard_counts = await _query_all_shards(system, GetShardCounts())
    processes = list(_iter_processes(await system.get_tree(), depth=0)) if system.is_live else []
    learned_outputs = [route for counts in shard_counts for route in counts.learned]
    return {
        "app": plan.app,
        "live": system.is_live,
        "shards": system.shard_count,
        "running": sum(counts.running for counts in shard_counts),
        "waiting": sum(counts.waiting for counts in shard_counts),
        "dead_letters": sum(counts.dead_letter_count for counts in shard_counts),
        "requests": sum(sum(counts.requests.values()) for counts in shard_counts),
        "agents": list(_iter_agent_views(plan, processes, shard_stats, shard_counts)),
        "entries": list_entry_topics(plan),
        "wiring": list_edges(plan, learned_outputs),
        "replies": _list_reply_edges(plan, learned_outputs, shard_counts),
        "tree": processes,
        "restarts": [
            {
                "time": schemas.format_timestamp(restart.time),
                "child": restart.child,
                "supervisor": restart.supervisor,
                "cause": restart.cause,
                "counted": restart.counted,
            }
            for restart in await system.restarts()
        ],
    }


def _iter_agent_views(
    plan: Plan, processes: list[schemas.Process], shard_stats: list[ShardStats], shard_counts: list[ShardCounts]
) -> Iterator[schemas.Agent]:
    replica_counts, restart_counts = Counter[str](), Counter[str]()
    turn_counts = sum((Counter(counts.turn_counts) for counts in shard_counts), Counter[str]())
    for process in processes:
        if process["kind"] == "agent":
            replica_counts[process["name"]] += 1
            restart_counts[process["name"]] += process["restarts"]
    for agent in plan.agents:
        mailboxes = [stats.mailboxes[agent.name] for stats in shard_stats if agent.name in stats.mailboxes]
        request_count = sum(counts.requests.get(agent.name, 0) for counts in shard_counts)
        yield {
            "name": agent.name,
            "human": agent.human,
            "handlers": [
                {
                    "name": handler.name,
                    "takes": list(handler.patterns),
                    "emits": list(handler.emits),
                    "observes": handler.observe,
                    "turns": turn_counts[format_handler_address(agent.name, handler.name, is_observer=handler.observe)],
                }
                for handler in agent.handlers
            ],
            "replicas": replica_counts[agent.name],
            "restarts": restart_counts[agent.name],
            "mailbox": agent.mailbox * plan.shards,
            "queued": sum(mailbox.queued for mailbox in mailboxes) + request_count,
            "busy": sum(mailbox.busy for mailbox in mailboxes),
            "turns": sum(mailbox.turns for mailbox in mailboxes),
            "failures": sum(mailbox.failures for mailbox in mailboxes),
            "tokens": sum(mailbox.tokens for mailbox in mailboxes),
            "seconds": sum(mailbox.seconds for mailbox in mailboxes),
        }


def _iter_processes(node: TreeNode, depth: int) -> Iterator[schemas.Process]:
    yield {
        "depth": depth,
        "kind": node.kind,
        "name": node.name,
        "index": node.index,
        "pid": node.pid,
        "node": node.node,
        "status": node.status,
        "restarts": node.restarts,
        "strategy": node.strategy,
    }
    for child in node.children:
        yield from _iter_processes(child, depth + 1)


def list_entry_topics(plan: Plan) -> list[str]:
    """Return the topics that are the input of a handler, and the declared output of none."""
    handlers = [handler for _, handler in plan.iter_handlers()]
    output_topics = {topic for handler in handlers for topic in handler.emits}
    input_patterns = (pattern for handler in handlers if not handler.observe for pattern in handler.patterns)
    entry_topics = [
        pattern
        for pattern in dict.fromkeys(input_patterns)
        if is_topic(pattern) and pattern not in output_topics and not pattern.startswith(ERROR_PREFIX)
    ]
    # A graph accepts its message on the topic of its class and on that of its first node. These are one entry.
    return [topic for topic in entry_topics if plan.aliases.get(topic) not in entry_topics]


def _list_outputs(plan: Plan, learned_outputs: Iterable[tuple[str, str]]) -> list[tuple[str, str]]:
    declared_outputs = [
        (format_handler_address(agent.name, handler.name), topic)
        for agent, handler in plan.iter_handlers()
        for topic in handler.emits
    ]
    return declared_outputs + sorted(set(learned_outputs))


def _list_reply_edges(
    plan: Plan, learned_outputs: list[tuple[str, str]], shard_counts: list[ShardCounts]
) -> list[schemas.Edge]:
    outputs = _list_outputs(plan, learned_outputs)
    return [
        {"source": source, "target": asker, "topic": topic, "observes": False}
        for asker, reply_topic in sorted({pair for counts in shard_counts for pair in counts.reply_topics})
        for source, topic in outputs
        if topic == reply_topic and source != asker
    ]


def list_edges(plan: Plan, learned_outputs: Iterable[tuple[str, str]] = ()) -> list[schemas.Edge]:
    """Return the edges that annotations declare, and those of `learned_outputs`, pairs of handler address and topic."""
    handlers = [(format_handler_address(agent.name, handler.name), handler) for agent, handler in plan.iter_handlers()]
    sources = _list_outputs(plan, learned_outputs)
    targets: list[tuple[str | None, str, bool]] = [
        *((address, pattern, handler.observe) for address, handler in handlers for pattern in handler.patterns),
        *((None, pattern, False) for pattern in plan.outputs),
    ]
    edges: dict[tuple[str | None, str | None, str, bool], None] = {}
    for target, pattern, is_observer in targets:
        matching_sources: list[tuple[str | None, str]] = [
            (address, topic) for address, topic in sources if matches_pattern(pattern, topic)
        ]
        for source, topic in matching_sources or [(None, pattern)]:
            if source or target:
                edges[source, target, topic, is_observer] = None
    return [
        {"source": source, "target": target, "topic": topic, "observes": is_observer}
        for source, target, topic, is_observer in edges
    ]


async def _read_page(
    source: ReportSource,
    query: Query[list[R]],
    get_time: Callable[[R], float],
    cursor: str | None,
    limit: int,
    build_view: Callable[[R], tuple[T, int]],
) -> tuple[list[T], str | None]:
    """Return the views of the `limit` newest rows of all shards after `cursor`, and the cursor of the next page.

    `build_view` also returns the view's size. A cursor has one row id for each shard, since rows can have equal times.
    """
    shard_cursors = [MAX_ROW_ID] * source.shard_count
    if cursor is not None:
        if not re.fullmatch(r"[0-9]{0,18}(-[0-9]{0,18})*", cursor) or cursor.count("-") + 1 != source.shard_count:
            raise InvalidArgument(f"{cursor!r:.80} is not a cursor. Pass the `next` of the previous page.")
        shard_cursors = [int(row_id or MAX_ROW_ID) for row_id in cursor.split("-")]
    fetch_count = require_int("limit", limit, maximum=MAX_ROW_ID) + 1
    views: list[T] = []
    total_bytes = 0
    async with aclosing(iter_newest_rows(source, query, get_time, fetch_count, shard_cursors[:])) as rows:
        async for shard, row in rows:
            if len(views) == limit or total_bytes >= MAX_PAGE_PAYLOAD_BYTES:
                return views, "-".join("" if row_id == MAX_ROW_ID else str(row_id) for row_id in shard_cursors)
            view, size_bytes = build_view(row)
            views.append(view)
            total_bytes += size_bytes
            shard_cursors[shard] = row.row_id
    return views, None


def _measure_view(view: schemas.PayloadView) -> int:
    return len(view["payload"]) if view["clipped"] else view["size"]


async def runs(
    system: ReportSource,
    *,
    status: str | None = None,
    session: str | None = None,
    topic: str | None = None,
    id: str | None = None,
    id_prefix: str | None = None,
    search: str | None = None,
    cursor: str | None = None,
    limit: int = DEFAULT_PAGE_SIZE,
) -> schemas.RunPage:
    """Return a page of at most `limit` runs that match the filters, newest first.

    `topic` is that of a run's first message, and `search` is text in its id, session or topic. `cursor` is the `next`
    of the previous page. Raises `ValueError` for an invalid argument.
    """
    if status is not None:
        require_choice("status", status, RUN_STATUSES)
    query = ListRuns(
        status=status,
        session=require_optional_key("session", session),
        topic=require_optional_key("topic", topic),
        id=require_optional_key("id", id),
        id_prefix=require_optional_key("id_prefix", id_prefix),
        search=require_optional_key("search", search),
    )
    views, next_cursor = await _read_page(
        system, query, lambda row: row.started, cursor, limit, lambda row: (schemas.build_run_summary(row), 0)
    )
    return {"runs": views, "next": next_cursor}


async def run(system: ReportSource, id: str, *, clip: int | None = None) -> schemas.RunReport:
    """Return the run `id` with its causal tree. Raises `NotFound` if there is no such run."""
    histories = await _query_all_shards(system, GetRunHistory(run=require_key("id", id)))
    shard = next((shard for shard, history in enumerate(histories) if history), 0)
    builder, record_count, history = None, 0, histories[shard]
    while history is not None:
        builder = builder or causal_tree.CausalTreeBuilder(history, await system.get_plan(), clip)
        builder.apply_page(history)
        if not history.has_more:
            return builder.build_report()
        record_count += len(history.records)
        history = await system.query_shard(shard, GetRunHistory(run=id, offset=record_count))
    raise make_run_not_found_error(id)


async def dead_letters(
    system: ReportSource,
    *,
    handled: bool = False,
    cause: DeadLetterFilter | None = None,
    cursor: str | None = None,
    limit: int = DEFAULT_PAGE_SIZE,
    clip: int | None = None,
) -> schemas.DeadLetterPage:
    """Return a page of unhandled dead letters, newest first. With `handled`, handled ones are included.

    `cause` selects by agent, reason, topic and exception type. `cursor` and `limit` are as for `runs`. A page is
    shorter if its payloads reach `MAX_PAGE_PAYLOAD_BYTES`.
    """

    def build_view(row: DeadLetterRow) -> tuple[schemas.DeadLetter, int]:
        view = schemas.build_failure_view(row.failure, row.time, row.handled, clip)
        return {"run": row.run, **view}, _measure_view(view)

    query = ListDeadLetters(unhandled_only=not handled, filter=cause)
    views, next_cursor = await _read_page(system, query, lambda row: row.time, cursor, limit, build_view)
    return {"dead_letters": views, "next": next_cursor}


async def requests(
    system: ReportSource,
    *,
    topic: str | None = None,
    session: str | None = None,
    run: str | None = None,
    limit: int | None = None,
    clip: int | None = None,
) -> list[schemas.Request]:
    """Return the open human requests that match the filters, oldest first, and at most `limit` of them.

    Raises `TooLarge` if their payloads, after clipping, exceed `MAX_TOTAL_BYTES`.
    """
    query = ListHumanRequests(
        topic=require_optional_key("topic", topic),
        session=require_optional_key("session", session),
        run=require_optional_key("id", run),
        limit=None if limit is None else require_int("limit", limit),
    )
    views: list[schemas.Request] = []
    total_bytes = 0
    async with aclosing(iter_human_requests(system, query)) as rows:
        async for row in rows:
            views.append(schemas.build_request_view(row, clip))
            total_bytes += _measure_view(views[-1])
            if error := describe_excess("the requests", total_bytes, "Lower limit, or set clip."):
                raise TooLarge(error)
    return sorted(views, key=lambda view: view["time"])[:limit]


async def list_usage(
    system: ReportSource,
    *,
    tenant: str | None = None,
    since: datetime | timedelta | float | None = None,
    cursor: str | None = None,
    limit: int = DEFAULT_PAGE_SIZE,
) -> schemas.UsagePage:
    """Return a page of usage by tenant and model. `tenant` and `since` are as for `System.get_usage`.

    `cursor` and `limit` are as for `runs`.
    """
    tenant, start_time = require_optional_key("tenant", tenant), require_time("since", since, time.time())
    limit, after = require_int("limit", limit), None if cursor is None else parse_cursor(cursor)
    page: schemas.UsagePage = {"usage": [], "total": None, "next": None}
    async with aclosing(iter_usage_rows(system.query_shard, system.shard_count, tenant, start_time, after)) as rows:
        async for row in rows:
            if len(page["usage"]) == limit:
                last_row = page["usage"][-1]
                page["next"] = format_cursor(last_row["tenant"] or "", last_row["model"])
                break
            figures = schemas.build_usage_figures(sum_usage([row.usage]))
            page["usage"].append({"tenant": row.tenant or None, "model": row.usage.model, **figures})
    if cursor is None:
        total = await read_total_usage(system.query_shard, system.shard_count, tenant, start_time)
        page["total"] = schemas.build_usage_view(total)
    return page


async def answer(
    system: SystemSource,
    request_id: str,
    payload: dict[str, Any],
    topic: str | None = None,
    *,
    by: str | None = None,
    idempotency_key: str | None = None,
) -> None:
    """Answer the human request `request_id` with the fields in `payload`, as `System.answer` does.

    `topic` is required if the request accepts several. Raises `ValueError` if it is then omitted, and otherwise what
    `System.answer` raises.
    """
    from raybus.actors.messages import Event

    if topic is None:
        run_id, _ = parse_event_id(request_id) or ("?", 0)
        open_requests = await requests(system, run=run_id, clip=0)
        # If the request is not open, the broker reports the reason for any topic.
        topic, *other_topics = next(
            (request["answers"] for request in open_requests if request["id"] == request_id), ["_"]
        )
        if other_topics:
            raise InvalidArgument(
                f"The request {request_id!r} takes {' or '.join([topic, *other_topics])}. Specify the topic."
            )
    await system.answer(request_id, Event(topic=topic, payload=payload), by=by, idempotency_key=idempotency_key)
