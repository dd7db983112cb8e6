"""Records the nodes, tool calls and model requests of a graph as nested steps."""

from __future__ import annotations

import asyncio
import json
from collections.abc import Callable, Coroutine, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from raybus.actors.agents.context import Context
from raybus.actors.errors import InDoubt, InvalidValue
from raybus.actors.replica.runtime.operations import Operation, discard_on_failure, run_operation
from raybus.actors.serialization import compute_fingerprint
from raybus.integrations.langgraph.cancelled_runs import NodeRecorder
from raybus.integrations.langgraph.chunks import ChunkWriter, RecordedChunk
from raybus.integrations.langgraph.messages import InterruptHandler
from raybus.integrations.langgraph.references import decode_result, encode_result
from raybus.integrations.langgraph.run_saver import RunSaver
from raybus.model_calls.approvals import ApprovalTypes
from raybus.model_calls.change_tracker import ChangeTracker, Writer
from raybus.model_calls.metering import RequestPolicy
from raybus.model_calls.records import encode_json, run_model_request
from raybus.model_calls.rejections import ExchangeLog

_REJECTION_ERRORS = (ValueError, LookupError, InvalidValue)
"""The errors that parsing a response, or routing by it, raises. Replaying that response would fail again."""

current_scope: ContextVar[Scope | None] = ContextVar("raybus_graph_scope", default=None)


@dataclass(kw_only=True)
class GraphRun:
    """What the steps of one `run_graph` call share."""

    ctx: Context
    saver: RunSaver
    policy: RequestPolicy
    chunk_writer: ChunkWriter
    approval: ApprovalTypes | None
    on_interrupt: InterruptHandler | None
    recorder: NodeRecorder | None
    change_tracker: ChangeTracker
    is_finished: bool = False
    """Whether the graph has returned. A task that it has left running is no longer recorded."""
    in_doubt_error: InDoubt | None = None
    """Fails every later step, since a graph's own error handling would repeat the effect."""


@dataclass(kw_only=True)
class GraphStep:
    """A node, a tool call or a model request. See `Operation` for the fields that it shares with that class."""

    name: str
    function: Callable[[Scope], Coroutine[Any, Any, Any]]
    """Takes the step's own scope, and returns a value that LangGraph's serializer can encode."""
    describe_result: Callable[[Any], Mapping[str, Any]]
    """Returns the JSON fields from which `Run.list_steps` takes the result."""
    identity: Mapping[str, str]
    encode_arguments: Callable[[], bytes]
    variant: object = None
    kind: Literal["step", "once"] = "step"
    may_read_key: bool = False
    resolve_result: Callable[[Any], Any] | None = None
    """Converts the result that `resolve_step` was given."""


class StepResult(NamedTuple):
    value: Any
    record: str
    is_new: bool
    """Whether this call has run the function. If not, an earlier attempt or an earlier pass has."""
    is_repeated: bool = False
    """Whether an earlier pass of this attempt has returned it, and has streamed its chunks."""
    key: str = ""
    """The key of a node's or a tool's record, unless `is_repeated`."""


class _StoreChange(NamedTuple):
    table: str
    key: str
    text: str
    previous_text: str | None


class _StartedStep(NamedTuple):
    group: tuple[str, ...]
    variant: object
    record: asyncio.Future[str | None]
    """None if the step has failed."""


@dataclass
class Scope:
    """The inside of one step, or of the whole run. After an interrupt, its function runs again in another pass."""

    run: GraphRun
    input_hash: str = ""
    """Set only in the scope of the whole run."""
    graph_state: object = None
    """The input of the enclosing node."""
    chunks: list[RecordedChunk] = field(default_factory=list)
    returned_calls: dict[str, str] = field(default_factory=dict)
    """The tool's name by call id, for the calls whose result the enclosing node has yet to stream."""
    invocations: dict[int, Any] = field(default_factory=dict)
    """The graph invocations of this pass, for `nodes`."""
    _changes: list[_StoreChange] = field(default_factory=list)
    _steps: list[_StartedStep] = field(default_factory=list)
    _earlier_steps: dict[tuple[str, ...], list[_StartedStep]] = field(default_factory=dict)
    _exchanges: ExchangeLog = field(default_factory=ExchangeLog)
    _request_count: int = 0

    def write_chunk(self, *chunk: object) -> None:
        """Stream a `RecordedChunk`, and keep it for this scope's record."""
        if self.run.chunk_writer.is_enabled:
            self.chunks.append(chunk)
            self.run.chunk_writer.write_chunk(chunk)

    def record_change(self, table: str, key: str, text: str) -> None:
        """Keep an entry that a subgraph is about to store, since a replay of this step does not run the subgraph."""
        self._changes.append(_StoreChange(table, key, text, getattr(self.run.saver.store, table).get(key)))

    def mark_effect(self) -> None:
        """Keep the model responses so far, even if this step fails."""
        self._exchanges.get_exchange(self._request_count).effect_count += 1

    def start_pass(self) -> None:
        """Prepare to run the function again. Its steps then get the results of the previous passes."""
        for change in reversed(self._changes):
            table = getattr(self.run.saver.store, change.table)
            if change.previous_text is None:
                table.pop(change.key, None)
            else:
                table[change.key] = change.previous_text
        for step in reversed(self._steps):
            self._earlier_steps.setdefault(step.group, []).insert(0, step)
        self._changes, self._steps, self.invocations = [], [], {}

    async def run_step(self, step: GraphStep) -> StepResult:
        """Return the result of `step`: that of an earlier pass, that of an earlier attempt, or a new one."""
        if self.run.in_doubt_error is not None:
            raise self.run.in_doubt_error
        group = (step.name, *step.identity.values())
        while candidates := self._earlier_steps.get(group):
            earlier = next((each for each in candidates if each.variant == step.variant), candidates[0])
            candidates.remove(earlier)
            self._steps.append(earlier)
            # The interrupt may have left it running in a sibling task.
            if (record := await asyncio.shield(earlier.record)) is not None:
                return self._load_record(record, is_repeated=True)
        started, record = _StartedStep(group, step.variant, self.run.policy.loop.create_future()), None
        self._steps.append(started)
        try:
            result = await self._record_step(step)
            record = result.record
            return result
        except InDoubt as error:
            if step.kind == "once":
                self.run.in_doubt_error = error
            raise
        finally:
            started.record.set_result(record)

    async def _record_step(self, step: GraphStep) -> StepResult:
        ctx, tracker, values = self.run.ctx, self.run.change_tracker, []
        writer = None if step.name == "model" else _create_writer(step.name, *step.identity.values(), step.variant)

        async def execute_step() -> str:
            scope = Scope(self.run, graph_state=self.graph_state)
            token = current_scope.set(scope)
            try:
                call = step.function(scope)
                values.append(await (call if writer is None else tracker.run_function(writer, call)))
                if self.run.in_doubt_error is not None:
                    raise self.run.in_doubt_error
                return scope._encode_record(step, values[0], None if writer is None else tracker.encode_changes(writer))
            except _REJECTION_ERRORS as error:
                discard_on_failure(ctx, error, scope._exchanges.list_rejected_keys())
                raise
            finally:
                current_scope.reset(token)
                self.chunks += scope.chunks
                self.returned_calls |= scope.returned_calls
                self._changes += scope._changes

        operation = Operation(
            kind=step.kind,
            name=step.name,
            function=execute_step,
            result_type=str,
            identity=step.identity,
            variant=step.variant,
            may_read_key=step.may_read_key,
            encode_arguments=step.encode_arguments,
        )
        if (resolve_result := step.resolve_result) is not None:
            operation.resolution = (Any, lambda value: Scope(self.run)._encode_record(step, resolve_result(value)))
        if step.name == "model":
            self._request_count += 1
            keys = self._exchanges.get_exchange(self._request_count).request_keys
            record, _ = await run_model_request(ctx, operation, lambda each: run_operation(ctx, each), keys)
        else:
            self.mark_effect()
            record = await run_operation(ctx, operation)
        if writer is not None:
            tracker.complete_step(writer, {} if values else json.loads(record), is_replayed=not values)
        result = StepResult(values[0], record, True) if values else self._load_record(record, is_repeated=False)
        return result._replace(key=operation.key)

    def _encode_record(self, step: GraphStep, value: object, change_fields: Mapping[str, Any] | None = None) -> str:
        data = encode_result(self.run.saver, value, f"The result of the step {step.name!r}")
        changes = [change[:3] for change in self._changes]
        fields = {**step.describe_result(value), "data": data, "chunks": self.chunks, "changes": changes}
        return encode_json({**fields, **(change_fields or {})})

    def _load_record(self, record: str, *, is_repeated: bool) -> StepResult:
        fields = json.loads(record)
        for table, key, text in fields["changes"]:
            self.record_change(table, key, text)
            getattr(self.run.saver.store, table)[key] = text
        for chunk in () if is_repeated else fields["chunks"]:
            self.write_chunk(*chunk)
        return StepResult(decode_result(self.run.saver, fields["data"]), record, False, is_repeated)


def _create_writer(name: str, *identity: object) -> Writer:
    """LangGraph runs the function of each node and tool in a task or a thread of its own."""
    return Writer(name, compute_fingerprint(name, *identity), is_threaded=True)


@contextmanager
def leave_scope() -> Iterator[None]:
    """Turn the hooks off in the block, so that a model that wraps another counts once."""
    token = current_scope.set(None)
    try:
        yield
    finally:
        current_scope.reset(token)


def get_active_scope() -> Scope | None:
    """Return the scope of the calling code, or None outside a graph that `run_graph` is running."""
    scope = current_scope.get()
    return None if scope is None or scope.run.is_finished else scope
