"""`Run`, the handle of one run."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from secrets import token_hex
from typing import TypeVar

from raybus.actors.client.broker_client import BrokerClient
from raybus.actors.errors import InvalidValue, NotFound
from raybus.actors.messages import Chunk, Event, Gap, Message
from raybus.actors.protocol.records import RunRetried, RunStarted, get_published_events
from raybus.actors.protocol.views import RunRow, make_run_not_found_error
from raybus.actors.protocol.wire import (
    AwaitRun,
    CancelRun,
    GetResultSchema,
    GetRunRecords,
    ListRuns,
    ListWaits,
    Query,
    ResolveStep,
    RetryRun,
)
from raybus.actors.serialization import dump_untyped, load_untyped
from raybus.actors.serialization.envelopes import build_event
from raybus.actors.sharding import get_shard
from raybus.actors.validation import require_key
from raybus.client.forks import ForkSource, ForkStarter, JsonMessage, get_fork_source
from raybus.client.results import MessageTypes, Result
from raybus.client.subscriptions import StreamCursor, StreamItem, stream_run
from raybus.reports.steps import StepInfo, list_steps
from raybus.supervision.specs.limits import Limits, get_limit_overrides

T = TypeVar("T")

_NO_RESULT = object()

_FINALIZATION_TIMEOUT_SECONDS = 5


class Run:
    """The handle of a run: all the work that one publish from outside the app causes.

    `System.publish`, `System.get` and `System.runs` create it. Methods raise `NotFound` if the run has been deleted.
    """

    def __init__(
        self, client: BrokerClient, message_types: MessageTypes, fork_starter: ForkStarter, id: str, session: str
    ) -> None:
        self.id = id
        self.session = session
        self._client = client
        self._message_types = message_types
        self._fork_starter = fork_starter
        self._shard = get_shard(session, client.shard_count)

    def __repr__(self) -> str:
        return f"Run(id={self.id!r}, session={self.session!r})"

    async def _query_shard(self, query: Query[T]) -> T:
        return await self._client.query_shard(self._shard, query)

    async def result(self, check: bool = True) -> Result:
        """Wait for the run's result and return it. With `check`, raise `RunFailed` if it failed or was cancelled."""
        result = Result(self.id, await self._client.request(self._shard, AwaitRun(0, self.id)), self._message_types)
        return result.check() if check else result

    async def get_summary(self) -> RunRow:
        """Return the run's first topic, status, times, and its step and token counts so far."""
        rows = await self._query_shard(ListRuns(id=self.id))
        if not rows:
            raise make_run_not_found_error(self.id)
        return rows[0]

    async def status(self) -> str:
        """Return `running`, `waiting`, `done`, `degraded`, `failed` or `cancelled`."""
        return (await self.get_summary()).status

    async def waits_for(self) -> list[str]:
        """Return a description of what each open delivery of the run waits for."""
        return await self._query_shard(ListWaits(run=self.id))

    async def events(self) -> list[Event]:
        """Return the run's events so far, in commit order."""
        records, default_max_hops = await self._query_shard(GetRunRecords(run=self.id))
        page = records
        while page:
            page, _ = await self._query_shard(GetRunRecords(run=self.id, offset=len(records)))
            records += page
        if not records:
            await self.get_summary()  # Raises `NotFound` if the run has been deleted.
        events, max_hops, origin = [], default_max_hops, None
        for record in records:
            if isinstance(record, RunStarted):
                origin = record.origin
            if isinstance(record, RunStarted | RunRetried) and record.limits:
                max_hops = record.limits.get("max_hops", default_max_hops)  # type: ignore[assignment]
            events += [
                build_event(event, self.id, self.session, max_hops, origin) for event in get_published_events(record)
            ]
        return events

    async def list_steps(self) -> list[StepInfo]:
        """Return the run's steps, asks, model requests and tool calls so far, in the order in which they started."""
        return await list_steps(self._client, self.id, self._shard)

    async def fork(
        self,
        event: str | Event,
        step: str | StepInfo | None = None,
        message: Message | Event | JsonMessage | None = None,
        session: str | None = None,
        allow_effects: bool = False,
        *,
        id: str | None = None,
    ) -> "Run":
        """Start a new run that handles `event`, one of `events()` or its id, again on the current code.

        The fork has a new session, named `session` if that is given, with this session's state at that point. Earlier
        turns do not run. With `step`, one of `list_steps()` or its id or name, that turn's earlier steps return their
        records. `message` replaces the event's message. A `once` that this run finished returns its record, and any
        other fails as `effect_blocked` unless `allow_effects` is set. `id` is the fork's run id, so repeating the call
        with it returns the same fork.

        Raises `NotFound` for an unknown `event` or `step`, or if the state at that point is gone. Raises `TypeError` or
        `InvalidValue` if `message` is not of the event's type, and `ValueError` if `session` is in use, no handler
        takes the event, or `id` belongs to a run with other arguments.
        """
        event_id, step_id = (
            event.id if isinstance(event, Event) else event,
            step.id if isinstance(step, StepInfo) else step,
        )
        if not isinstance(event_id, str) or not isinstance(step_id, str | None):
            raise TypeError(f"run.fork takes the ids of an event and a step, got {event!r:.80} and {step!r:.80}.")
        if not isinstance(allow_effects, bool):
            raise TypeError(f"allow_effects must be True or False, got {allow_effects!r:.80}.")
        source = ForkSource(self.id, event_id, step_id, allow_effects)
        run_id, session = await self._fork_starter.start_fork(source, self._shard, message, session, id)
        return Run(self._client, self._message_types, self._fork_starter, run_id, session)

    async def get_fork_source(self) -> ForkSource | None:
        """Return the run, event and step from which this run was forked, or `None` if it is not a fork."""
        records, _ = await self._query_shard(GetRunRecords(run=self.id))
        if not (records and isinstance(start_record := records[0], RunStarted)):
            raise make_run_not_found_error(self.id)
        return get_fork_source(start_record)

    async def stream(self) -> AsyncGenerator[Event | Chunk | Gap, None]:
        """Yield the run's past events and recent chunks, and then new ones until it ends. A `Gap` marks lost chunks."""
        async with aclosing(self.stream_from(StreamCursor())) as items:
            async for _, item in items:
                if item is not None:
                    yield item

    def stream_from(
        self, after: StreamCursor, idle_timeout: float | None = None, *, outputs_only: bool = False
    ) -> AsyncGenerator[StreamItem]:
        """Like `stream`, but start after the cursor `after`, and yield each item with its cursor.

        The current cursor is yielded with None after `idle_timeout` seconds without an item, and when the run starts
        to wait. With `outputs_only`, an event that is not an output is replaced by None, with its own cursor.
        """
        return stream_run(self._client, self._shard, self.id, after, idle_timeout, self._message_types, outputs_only)

    async def cancel(self) -> None:
        """Cancel the run's turns, asks, timers and human requests. This has no effect on a run that has ended.

        If a turn was extending an `llm.History`, the call waits up to 5 seconds for the state to have its exchange.
        """
        if await self._client.call(self._shard, CancelRun(0, self.id), bool):
            with suppress(TimeoutError, NotFound):
                async with asyncio.timeout(_FINALIZATION_TIMEOUT_SECONDS):
                    await self._client.call(self._shard, CancelRun(0, self.id, awaits_finalization=True), bool)

    async def retry(self, limits: Limits | None = None, *, allow_divergence: bool = False) -> None:
        """Reopen the run at its unhandled dead letters. No finished step runs again.

        `limits` overrides the run's limits from now on. With `allow_divergence`, a turn that failed as `diverged`
        takes its new path. Raises `ValueError` if the run has not ended or has nothing to retry.
        """
        if not isinstance(allow_divergence, bool):
            raise TypeError(f"allow_divergence must be True or False, got {allow_divergence!r}.")
        await self._client.call(
            self._shard, RetryRun(0, self.id, token_hex(8), get_limit_overrides(limits), allow_divergence)
        )

    async def resolve_step(self, name: str, *, result: object = _NO_RESULT, rerun: bool = False) -> None:
        """Record the outcome of the `once` step `name`, which is in doubt. Then call `retry`.

        Pass `result` if the step took effect, or `rerun=True` if it did not and may start again. Raises `ValueError`
        if no such step is in doubt, or several are, and `InvalidValue` if `result` is not of the step's result type.
        """
        if not isinstance(rerun, bool) or rerun == (result is not _NO_RESULT):
            raise TypeError("resolve_step takes either result=, if the step took effect, or rerun=True, if it did not.")
        name, encoded_result = require_key("name", name), None
        if not rerun:
            schema = await self._client.call(self._shard, GetResultSchema(0, self.id, name), bytes)
            encoded_result = _encode_step_result(name, result, schema)
        await self._client.call(self._shard, ResolveStep(0, self.id, name, encoded_result, token_hex(8)))


def _encode_step_result(name: str, result: object, schema: bytes) -> bytes:
    """Return `result` as JSON. The caller may lack the step's function, so its type is checked by `schema`."""
    import jsonschema

    encoded_result = dump_untyped(result)
    try:
        jsonschema.validate(load_untyped(encoded_result), load_untyped(schema or b"{}"))
    except jsonschema.ValidationError as error:
        raise InvalidValue(
            f"result{error.json_path[1:]} does not match the result type of the step {name!r}: {error.message}. "
            "The step is still in doubt."
        ) from None
    return encoded_result
