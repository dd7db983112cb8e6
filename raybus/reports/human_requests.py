"""The reports on human requests: a page of open ones, one with its outcome, and the keys of a run's answers."""

import asyncio
import heapq
import re
from collections.abc import AsyncIterator
from itertools import islice
from typing import Literal

from msgspec.structs import replace
from typing_extensions import TypedDict

from raybus.actors.errors import InvalidArgument, NotFound
from raybus.actors.protocol import records
from raybus.actors.protocol.addresses import format_event_id, format_handler_address, parse_event_id
from raybus.actors.protocol.views import HumanRequestRow, RunHistory
from raybus.actors.protocol.wire import GetRunHistory, ListHumanRequests
from raybus.reports import ReportSource, schemas


class RequestPage(TypedDict):
    """Oldest first. `next` is the cursor of the following page, if there is one."""

    requests: list[schemas.Request]
    next: str | None


class Answer(schemas.PayloadView):
    """The answer to a request. `by` is the name that its sender gave, if any."""

    topic: str
    time: str
    by: str | None


class RequestDetails(schemas.Request):
    """A request in any state. `answers` is empty unless it is open."""

    state: Literal["open", "answered", "expired", "withdrawn"]
    answer: Answer | None


async def read_request_page(
    source: ReportSource, query: ListHumanRequests, *, cursor: str | None, limit: int, clip: int | None
) -> RequestPage:
    """Return up to `limit` open requests that match `query`. `cursor` has the count of earlier ones in each shard."""
    offsets = [0] * source.shard_count
    if cursor is not None:
        if not re.fullmatch("-".join(["[0-9]{1,9}"] * source.shard_count), cursor):
            raise InvalidArgument(f"{cursor!r:.80} is not a cursor. Pass the `next` of the previous page.")
        offsets = list(map(int, cursor.split("-")))

    async def read_shard(shard: int) -> list[tuple[int, HumanRequestRow]]:
        rows = await source.query_shard(shard, replace(query, offset=offsets[shard], limit=limit + 1))
        return [(shard, row) for row in rows]

    shard_rows = await asyncio.gather(*map(read_shard, range(source.shard_count)))
    views: list[schemas.Request] = []
    for shard, row in islice(heapq.merge(*shard_rows, key=lambda item: item[1].event.time), limit):
        offsets[shard] += 1
        complete_rows = (
            await source.query_shard(shard, _select_row(row.run, row.delivery)) if row.omitted_bytes else [row]
        )
        views += (schemas.build_request_view(complete_row, clip) for complete_row in complete_rows)
    has_more = sum(map(len, shard_rows)) > limit
    return {"requests": views, "next": "-".join(map(str, offsets)) if has_more else None}


def _select_row(run_id: str, delivery_id: int) -> ListHumanRequests:
    return ListHumanRequests(keys=[(run_id, delivery_id)])


async def read_request(source: ReportSource, request_id: str) -> RequestDetails:
    """Return the request `request_id`, whether or not it is open. Raises `NotFound` if there is none."""
    if parsed_id := parse_event_id(request_id):
        run_id, delivery_id = parsed_id
        for shard in range(source.shard_count):
            for row in await source.query_shard(shard, _select_row(run_id, delivery_id)):
                return {**schemas.build_request_view(row, None), "state": "open", "answer": None}
            if details := await _read_closed_request(source, shard, run_id, delivery_id):
                return details
    raise NotFound(f"There is no request {request_id!r:.200}. Its run may have been deleted.")


async def read_answer_keys(source: ReportSource, run_id: str) -> dict[str, str]:
    """Return the idempotency key of the answer to each request of a run, by id. It is empty if there is no answer."""
    keys_by_delivery: dict[int, str] = {}
    for shard in range(source.shard_count):
        async for record, rows in _iter_records(source, shard, run_id):
            keys_by_delivery.update((row.delivery, "") for row in rows)
            if isinstance(record, records.DeliveryCompleted) and record.token:
                keys_by_delivery[record.delivery] = record.token
    return {format_event_id(run_id, delivery_id): key for delivery_id, key in keys_by_delivery.items()}


async def _iter_records(
    source: ReportSource, shard: int, run_id: str
) -> AsyncIterator[tuple[records.RunRecord, list[HumanRequestRow]]]:
    """Yield each record of a run, with the human requests that it opens."""
    plan = await source.get_plan()
    human_addresses = {
        format_handler_address(agent.name, handler.name) for agent, handler in plan.iter_handlers() if agent.human
    }
    record_count = 0
    history: RunHistory | None
    while history := await source.query_shard(shard, GetRunHistory(run=run_id, offset=record_count)):
        for record in history.records:
            rows = [
                HumanRequestRow(run_id, history.row.session, delivery_id, event, (), None)
                for event in records.list_events(record)
                for delivery_id, address in enumerate(event.to, event.id + 1)
                if address in human_addresses
            ]
            yield record, rows
        if not history.has_more:
            break
        record_count += len(history.records)


async def _read_closed_request(
    source: ReportSource, shard: int, run_id: str, delivery_id: int
) -> RequestDetails | None:
    details: RequestDetails | None = None
    async for record, rows in _iter_records(source, shard, run_id):
        for row in rows:
            if row.delivery == delivery_id:
                details = {**schemas.build_request_view(row, None), "state": "withdrawn", "answer": None}
        if details and getattr(record, "delivery", None) == delivery_id:
            _apply_outcome(details, record)
    return details


def _apply_outcome(details: RequestDetails, record: records.RunRecord) -> None:
    if isinstance(record, records.DeliveryFailed):
        has_expired = isinstance(record.dead_letter, records.DeadLetterEntry) and record.dead_letter.reason == "expired"
        details["state"] = "expired" if has_expired else "withdrawn"
    elif isinstance(record, records.DeliveryCompleted) and record.events:
        details["state"] = "answered"
        details["answer"] = {
            **schemas.build_payload_view(record.events[0].payload, None),
            "topic": record.events[0].topic,
            "time": schemas.format_timestamp(record.time),
            "by": record.answered_by,
        }
