"""The steps of a run, and the state around one of its turns."""

import contextlib
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, Literal, cast

import msgspec

from raybus.actors.errors import InvalidArgument, NotFound
from raybus.actors.protocol import records
from raybus.actors.protocol.addresses import format_event_id, parse_handler_address
from raybus.actors.protocol.size_limits import ITEM_OVERHEAD_BYTES, PAGE_BYTES
from raybus.actors.protocol.state_deltas import Delta, apply_deltas, decode_delta
from raybus.actors.protocol.step_records import FINISHED, ONCE, format_in_doubt_id
from raybus.actors.protocol.wire import GetPastStates, GetStepArguments
from raybus.actors.sized_cache import SizedCache
from raybus.actors.validation import require_int
from raybus.reports import schemas
from raybus.reports.paging import ShardSource
from raybus.reports.run_index import RunIndex, StepEntry, read_run_index
from raybus.reports.usage import Usage, sum_usage

_TOOL_RESULT_KINDS = ("tool_return", "tool_content_result")


@dataclass(frozen=True, kw_only=True)
class StepInfo:
    """One execution of a step, or one ask. A step that a later attempt replays from its record is listed once."""

    id: str
    """Unique within the run. `Run.fork` takes it as `step`."""
    parent: str | None
    """The id of the enclosing step."""
    agent: str
    event: str
    """The id of the event that its turn handles."""
    attempt: int
    kind: Literal["step", "once", "ask", "model", "tool"]
    name: str
    status: Literal["running", "done", "failed", "interrupted", "in_doubt"]
    arguments: Any
    """JSON values by parameter name, the message of an ask, or the request of a model. `None` if not recorded."""
    arguments_hash: str
    """The hash that identifies the call, which is kept with `record_arguments=False` too."""
    result: Any
    """A JSON value."""
    error: str | None
    usage: Usage
    """Excludes the usage of the steps inside it."""
    started_at: datetime | None
    duration: float | None
    """In seconds. `None` if it has not ended, or in journal format 1."""
    is_reused: bool
    """Whether a fork took its result from the source run."""


class StepReader:
    """Reads the arguments of the steps in `index` from `source`."""

    def __init__(self, source: ShardSource, index: RunIndex) -> None:
        self._source = source
        self._index = index
        self._resolved_arguments = SizedCache[bytes]()

    async def read_arguments(self, step: StepEntry) -> bytes | None:
        """Return the JSON of the arguments of `step`, or `None` if they were not recorded."""
        if step.question is not None:
            return step.question.payload
        deltas: list[Delta] = []
        base = step
        while (arguments := self._resolved_arguments.get(base)) is None:
            if (details := base.first_details) is None:
                return None
            if details.version is not None:
                row = self._index.row
                query = GetStepArguments(run=row.id, session=row.session, version=details.version)
                arguments = await self._source.query_shard(self._index.shard, query)
                break
            if (arguments := details.arguments) is None:
                return None
            if base.base is None:
                break
            deltas.append(decode_delta(arguments))
            base = base.base
        arguments = apply_deltas(arguments, deltas[::-1])
        self._resolved_arguments.put(step, arguments, len(arguments))
        return arguments

    def build_info(self, step: StepEntry, arguments: Any, result: Any) -> StepInfo:
        """Return the description of `step`, with the decoded `arguments` and `result`."""
        index, start, end = self._index, step.started_at, step.ended_at
        status = self._get_status(step)
        if end is None and status != "running":
            end = step.attempt.ended_at
        return StepInfo(
            id=step.id,
            parent=step.parent.id if step.parent else None,
            agent=parse_handler_address(index.addresses[step.delivery]).agent,
            event=format_event_id(index.row.id, index.get_event_id(step.delivery)),
            attempt=step.attempt.number,
            kind=cast(Any, step.kind or step.record.kind),
            name=step.record.name,
            status=status,
            arguments=arguments,
            arguments_hash=step.key.rpartition("#")[0].rpartition(":")[2].rpartition("/")[2],
            result=result,
            error=step.error,
            usage=sum_usage(step.usages),
            started_at=None if start is None else datetime.fromtimestamp(start, UTC),
            duration=None if start is None or end is None else end - start,
            is_reused=step.first_details is not None and step.first_details.is_reused,
        )

    def _get_status(self, step: StepEntry) -> schemas.StepStatus:
        record = step.record
        if step.question is not None:
            is_open = self._index.is_open(step)
            return "done" if step.reply else "failed" if step.error else "running" if is_open else "interrupted"
        if step.ended_at is None and step.attempt.status == "running":
            return "running"
        if record.is_in_doubt and step.has_record and not step.is_discarded:
            return "in_doubt"
        if record.resolution is not None:
            return "done"
        return "failed" if step.error else "done" if record.status == FINISHED else "interrupted"


def get_step_result(step: StepEntry) -> bytes | None:
    """Return the JSON of the result of `step`, or `None` if it has none."""
    record = step.record
    if step.question is not None:
        return step.reply.payload if step.reply else None
    if record.resolution is not None or record.status != FINISHED:
        return record.resolution
    if step.kind:  # An adapter's record is a string of JSON, in which it wraps the framework's own value.
        with contextlib.suppress(msgspec.DecodeError, TypeError):
            fields = msgspec.json.decode(text := schemas.decode_payload(record.result), type=dict[str, msgspec.Raw])
            if step.kind == "model":
                return bytes(fields.get("response", text.encode()))
            is_returned = msgspec.json.decode(fields.get("kind", b"null")) in _TOOL_RESULT_KINDS
            return bytes(fields.get("result", b"null")) if is_returned else text.encode()
    return record.result


async def list_steps(source: ShardSource, run_id: str, shard: int | None = None) -> list[StepInfo]:
    """Return all steps of a run, which is in `shard` if that is given. Raises `NotFound` if there is no such run."""
    index = await read_run_index(source, run_id, shard)
    reader, infos = StepReader(source, index), []
    for step in index.steps:
        payloads = (await reader.read_arguments(step), get_step_result(step))
        infos.append(reader.build_info(step, *(data and schemas.decode_payload(data) for data in payloads)))
    return infos


async def read_step_page(
    source: ShardSource,
    run_id: str,
    *,
    turn: int | None = None,
    id: str | None = None,
    cursor: str | None = None,
    limit: int | None = None,
    clip: int | None = None,
    max_bytes: int | None = PAGE_BYTES,
) -> schemas.StepPage:
    """Return a page of a run's steps that match the filters `turn`, a node of its causal tree, and `id`.

    It has at most `limit` steps, and ends with the one at which their payloads reach `max_bytes` after clipping.
    `cursor` is the `next` of the previous page. Raises `NotFound` if there is no such run.
    """
    if cursor is not None and not (cursor.isascii() and cursor.isdigit() and len(cursor) < 16):
        raise InvalidArgument(f"{cursor!r:.80} is not a cursor. Pass the `next` of the previous page.")
    limit, start = None if limit is None else require_int("limit", limit), int(cursor or 0)
    index = await read_run_index(source, run_id)
    reader, total_bytes = StepReader(source, index), 0
    views: list[schemas.StepView] = []
    for position, step in enumerate(index.steps[start:], start):
        if turn not in (None, step.delivery) or id not in (None, step.id):
            continue
        if len(views) == limit or (max_bytes is not None and total_bytes >= max_bytes):
            return {"steps": views, "next": str(position)}
        payloads = (await reader.read_arguments(step), get_step_result(step))
        arguments, result = (schemas.build_payload_view(data, clip) if data else None for data in payloads)
        views.append(_build_step_view(step, reader.build_info(step, arguments, result)))
        total_bytes += sum(min(len(data), len(data) if clip is None else clip) for data in payloads if data)
        total_bytes += len(step.error or "") + ITEM_OVERHEAD_BYTES
    return {"steps": views, "next": None}


def _build_step_view(step: StepEntry, info: StepInfo) -> schemas.StepView:
    is_in_doubt = info.status == "in_doubt" and step.record.kind == ONCE
    return {
        "id": info.id,
        "parent": info.parent,
        "turn": step.delivery,
        "agent": info.agent,
        "event": info.event,
        "attempt": info.attempt,
        "kind": info.kind,
        "name": info.name,
        "status": info.status,
        "arguments": info.arguments,
        "arguments_hash": info.arguments_hash,
        "result": info.result,
        "error": info.error,
        "usage": schemas.build_usage_view(info.usage),
        "started_at": None if step.started_at is None else schemas.format_timestamp(step.started_at),
        "duration": info.duration,
        "is_reused": info.is_reused,
        "resolve_name": format_in_doubt_id(info.name, step.delivery, step.key) if is_in_doubt else None,
    }


async def read_turn_state(source: ShardSource, run_id: str, turn: int, clip: int | None = None) -> schemas.TurnState:
    """Return the state before and after `turn`, a node of the run's causal tree.

    Raises `NotFound` unless that turn takes a `State` and has committed or failed.
    """
    index = await read_run_index(source, run_id)
    outcomes = [outcome for outcome in index.iter_outcomes() if outcome[1].delivery == turn]
    if not (outcomes := [outcome for outcome in outcomes if outcome[1].input_state is not None]):
        raise NotFound(f"Run {run_id!r} has no state for turn={turn}. Choose an ended turn that takes a State.")
    agent, (offset, record) = parse_handler_address(index.addresses[turn]).agent, outcomes[-1]

    async def read_state(known_states: dict[str, bytes | None]) -> schemas.PayloadView | None:
        query = GetPastStates(
            run=run_id, session=index.row.session, offset=offset, agents=[agent], known_states=known_states
        )
        state = (await source.query_shard(index.shard, query)).get(agent)
        return None if state is None else schemas.build_payload_view(state, clip)

    before = await read_state({agent: record.input_state})
    try:
        after = await read_state({}) if isinstance(record, records.DeliveryCompleted) else before
    except NotFound:
        return {"agent": agent, "before": before, "after": None, "is_after_purged": True}
    return {"agent": agent, "before": before, "after": after, "is_after_purged": False}
