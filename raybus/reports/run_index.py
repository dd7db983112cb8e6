"""Reads all records of a run, and indexes its events, turns and steps."""

import asyncio
from collections.abc import Iterator
from dataclasses import dataclass, field

from raybus.actors.protocol import records
from raybus.actors.protocol.addresses import iter_delivery_addresses
from raybus.actors.protocol.forks import SourceTurn
from raybus.actors.protocol.step_records import ASK, FINISHED, ONCE, StepRecord, decode_step_record
from raybus.actors.protocol.usage import ModelUsage
from raybus.actors.protocol.views import RunRow, make_run_not_found_error
from raybus.actors.protocol.wire import GetRunHistory
from raybus.actors.validation import require_key
from raybus.reports.attempts import Attempt, AttemptTracker
from raybus.reports.paging import ShardSource


@dataclass(eq=False, slots=True)
class StepEntry:
    """One execution of a step, or one ask. Its times are UTC seconds."""

    id: str
    delivery: int
    attempt: Attempt
    key: str
    record: StepRecord
    parent: "StepEntry | None"
    kind: str = ""
    started_at: float | None = None
    ended_at: float | None = None
    error: str | None = None
    first_details: records.StepDetails | None = None
    """The details that have its arguments."""
    base: "StepEntry | None" = None
    """The step from whose arguments those are a delta."""
    usages: list[ModelUsage] = field(default_factory=list)
    question: records.Envelope | None = None
    reply: records.Envelope | None = None
    has_record: bool = False
    """False if it has only details. A `once` then never started."""
    is_discarded: bool = False
    """Whether its record was deleted, so that a later attempt runs it again."""


class RunIndex:
    """The contents of the run in `row`, which is in `shard`."""

    def __init__(self, shard: int, row: RunRow, run_records: list[records.RunRecord]) -> None:
        start_record = run_records[0]
        assert isinstance(start_record, records.RunStarted)
        self.shard = shard
        self.row = row
        self.records = run_records
        self.start_record = start_record
        self.addresses: dict[int, str] = {}
        """By delivery id."""
        self.inputs: dict[int, list[records.Envelope]] = {}
        """The event of each delivery, or those of a join."""
        self.join_ids: set[int] = set()
        """The deliveries of the joins that have fired."""
        self.source_turns: dict[int, SourceTurn] = {}
        """In a fork: the turn of its source that each delivery repeats."""
        self.steps: list[StepEntry] = []
        """In the order of their first records, with a step before those inside it."""
        self._tracker = AttemptTracker()
        self._steps_by_key: dict[tuple[int, str], StepEntry] = {}
        """The latest execution, by delivery id and key."""
        self._step_counts: dict[int, int] = {}
        self._asks: dict[int, StepEntry] = {}
        for record in run_records:
            self._apply_record(record)

    def get_event_id(self, delivery_id: int) -> int:
        """Return the id of the event that a delivery handles. For a join, it is the last of its inputs."""
        return max(event.alias or event.id for event in self.inputs[delivery_id])

    def iter_outcomes(self) -> Iterator[tuple[int, records.DeliveryCompleted | records.DeliveryFailed]]:
        """Yield the offset and the record of each commit and dead letter."""
        for offset, record in enumerate(self.records):
            if isinstance(record, records.DeliveryCompleted | records.DeliveryFailed):
                yield offset, record

    def is_open(self, step: StepEntry) -> bool:
        """Return whether the turn of `step` has neither committed, failed nor been stopped."""
        return self.row.ended is None and self._tracker.attempts[step.delivery][-1].status not in ("done", "stopped")

    def _apply_record(self, record: records.RunRecord) -> None:
        self._tracker.apply_record(record)
        match record:
            case records.ProgressRecorded(details=records.StepDetails(is_reused=True) as details):
                self._reuse_step(record, details)
            case records.SourceTurnsMatched() if origin := self.start_record.fork:
                self.source_turns |= {
                    delivery_id: origin.turns[index] for delivery_id, _, index, _ in record.matches if index is not None
                }
            case records.ProgressRecorded() if record.key:
                self._record_step(record.delivery, record.key, record.value, record.details, record.time)
            case records.StepsUpdated():
                for key, value in record.cells.items():
                    if value is not None:
                        self._record_step(record.delivery, key, value, None, record.time)
                    elif step := self._steps_by_key.get((record.delivery, key)):
                        step.is_discarded = True
            case records.UsageRecorded() if record.step and record.usage is not None:
                attempt = self._tracker.get_running_attempt(record.delivery)
                self._get_step(record.delivery, attempt, record.step.removesuffix("/")).usages.append(record.usage)
            case records.AskStarted():
                self._asks[record.event.id] = self._add_ask(record, record.event)
            case records.AskFailed():
                failure_id = record.dead_letter if isinstance(record.dead_letter, int) else record.dead_letter.id
                step = self._asks[record.scope]
                step.error, step.ended_at = ": ".join(self._tracker.failures[failure_id]), record.time
            case records.JoinFired() if record.delivery:
                self.join_ids.add(record.delivery)
                self.inputs[record.delivery] = [self.inputs[part_id][0] for part_id in record.parts]
        self.addresses.update(iter_delivery_addresses(record, self.addresses))
        for event in records.list_events(record):
            self.inputs.update((delivery_id, [event]) for delivery_id, _ in enumerate(event.to, event.id + 1))
            if event.answers:
                step = self._asks[event.answers]
                step.reply, step.error, step.ended_at = event, None, record.time

    def _add_ask(self, record: records.AskStarted | records.ProgressRecorded, question: records.Envelope) -> StepEntry:
        ask = StepRecord(b"", kind=ASK, name=question.topic, parent="".join(record.key.rpartition("/")[:2]))
        step = self._add_step(record.delivery, self._tracker.get_running_attempt(record.delivery), record.key, ask)
        step.question, step.started_at = question, record.time
        return step

    def _reuse_step(self, record: records.ProgressRecorded, details: records.StepDetails) -> None:
        if (record.delivery, record.key) in self._steps_by_key:  # Every attempt reports it.
            return
        source_turn = self.source_turns.get(record.delivery)
        if source_turn is None or (ask := source_turn.asks.get(record.key)) is None:
            self._record_step(record.delivery, record.key, record.value, details, record.time)
            return
        step = self._add_ask(record, records.Envelope(0, ask.topic, ask.payload, (), record.time))
        step.reply = records.Envelope(0, ask.reply_topic, ask.reply_payload, (), record.time, flags=ask.reply_flags)
        step.first_details, step.ended_at = details, record.time

    def _record_step(
        self, delivery_id: int, key: str, value: bytes | None, details: records.StepDetails | None, time: float
    ) -> None:
        step = self._steps_by_key.get((delivery_id, key))
        # Without details, a record may only annotate the execution of an earlier attempt.
        if details or step is None or not (step.record.kind == ONCE or step.record.status == FINISHED):
            attempts = self._tracker.attempts.get(delivery_id) or [self._tracker.get_running_attempt(delivery_id)]
            step = self._get_step(delivery_id, attempts[-1], key)
        if value is not None:
            step.record, step.has_record = decode_step_record(key, value), True
            if step.record.status == FINISHED and step.ended_at is None:
                step.ended_at = time
        if details is None:
            return
        if step.first_details is None:
            step.first_details, step.kind, step.started_at = details, details.kind, time - details.elapsed_seconds
            step.base = self._steps_by_key.get((delivery_id, details.base))
        if details.error is not None:
            step.error, step.ended_at = details.error or None, (step.started_at or 0) + details.elapsed_seconds

    def _get_step(self, delivery_id: int, attempt: Attempt, key: str) -> StepEntry:
        step = self._steps_by_key.get((delivery_id, key))
        if step is None or step.attempt is not attempt:
            step = self._add_step(delivery_id, attempt, key, decode_step_record(key, b""))
        return step

    def _add_step(self, delivery_id: int, attempt: Attempt, key: str, record: StepRecord) -> StepEntry:
        parent = self._get_step(delivery_id, attempt, record.parent[:-1]) if record.parent else None
        count = self._step_counts[delivery_id] = self._step_counts.get(delivery_id, 0) + 1
        step = StepEntry(f"{delivery_id}.{count}", delivery_id, attempt, key, record, parent)
        self._steps_by_key[delivery_id, key] = step
        self.steps.append(step)
        return step


async def read_run_index(source: ShardSource, run_id: str, shard: int | None = None) -> RunIndex:
    """Return the index of a run, which is in `shard` if that is given. Raises `NotFound` if there is no such run."""
    query = GetRunHistory(run=require_key("id", run_id))
    shards = range(source.shard_count) if shard is None else [shard]
    histories = await asyncio.gather(*(source.query_shard(index, query) for index in shards))
    shard, history = next(((index, page) for index, page in zip(shards, histories, strict=True) if page), (0, None))
    run_records: list[records.RunRecord] = []
    while history is not None:
        run_records += history.records
        if not history.has_more:
            return RunIndex(shard, history.row, run_records)
        history = await source.query_shard(shard, GetRunHistory(run=run_id, offset=len(run_records)))
    raise make_run_not_found_error(run_id)
