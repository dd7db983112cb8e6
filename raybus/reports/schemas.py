"""The dicts that `raybus.reports` returns, which serialize to strict JSON. Times are ISO 8601, in UTC."""

import json
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any, Literal

import msgspec
from typing_extensions import TypedDict

from raybus.actors.protocol.addresses import format_event_id
from raybus.actors.protocol.failure_payload import split_failure_payload
from raybus.actors.protocol.metadata import strip_metadata
from raybus.actors.protocol.records import Envelope
from raybus.actors.protocol.usage import format_cost
from raybus.actors.protocol.views import HumanRequestRow, RunRow
from raybus.actors.protocol.wire import RunResultResponse
from raybus.reports.usage import Usage, sum_usage


class PayloadView(TypedDict):
    """A message's payload, of `size` bytes. If it is `clipped`, `payload` is a string with a prefix of its JSON."""

    payload: Any
    size: int
    clipped: bool


class FailureView(PayloadView):
    """A failure, with the payload of the message that failed."""

    reason: str
    agent: str
    topic: str
    event: str
    detail: str
    attempts: int
    time: str
    state: Literal["unhandled", "handled", "retried"]


class DeadLetter(FailureView):
    run: str


class DeadLetterPage(TypedDict):
    """Newest first. `next` is the cursor of the following page, if there is one."""

    dead_letters: list[DeadLetter]
    next: str | None


class RunSummary(TypedDict):
    id: str
    session: str
    topic: str
    status: str
    started: str
    ended: str | None
    seconds: float | None
    steps: int
    tokens: int


class RunPage(TypedDict):
    """Newest first. `next` is the cursor of the following page, if there is one."""

    runs: list[RunSummary]
    next: str | None


class Output(TypedDict):
    topic: str
    payload: Any


class RunError(TypedDict):
    reason: str
    agent: str
    topic: str
    event: str
    detail: str
    attempts: int
    payload: Any


class UsageFigures(TypedDict):
    """`cost` is a decimal number of US dollars, or null if a model has no known price."""

    input_tokens: int
    output_tokens: int
    cached_tokens: int
    request_count: int
    cost: str | None


class UsageView(UsageFigures):
    by_model: dict[str, UsageFigures]


class TenantUsage(UsageFigures):
    """The usage of one model by one tenant, or by the runs that have none."""

    tenant: str | None
    model: str


class UsagePage(TypedDict):
    """By tenant and model. `next` is the cursor of the following page. The first page has the `total` of all pages."""

    usage: list[TenantUsage]
    total: UsageView | None
    next: str | None


class RunResultView(TypedDict):
    """The result of a run. `output` is the payload of the last of `outputs`. `usage` is null if there is none."""

    id: str
    session: str
    status: str
    output: Any
    outputs: list[Output]
    errors: list[RunError]
    steps: int
    tokens: int
    usage: UsageView | None


NodeKind = Literal["turn", "join", "part", "person", "timer", "spawn", "observer", "output", "reply", "event"]


AttemptStatus = Literal["running", "done", "failed", "crashed", "suspended", "interrupted", "stopped"]
StepStatus = Literal["running", "done", "failed", "interrupted", "in_doubt"]


class AttemptView(TypedDict):
    """One attempt of a turn, from its dispatch to its end. `offset` is the seconds from the run's start to `started`.

    It is `suspended` when it leaves memory to wait for a reply, `interrupted` by a restart of the broker or a replica,
    and `stopped` with its run or its asker. `reason` and `detail` describe a failure. An unknown time is null.
    """

    attempt: int
    status: AttemptStatus
    started: str | None
    ended: str | None
    offset: float | None
    seconds: float | None
    reason: str | None
    detail: str | None


class StepView(TypedDict):
    """A step, an ask, a model request or a tool call. `turn` is the `id` of its node in the run's `tree`.

    `parent` is the id of the enclosing step, and `duration` is in seconds. `is_reused` marks a result that a fork took
    from its source. `resolve_name` is the name under which to resolve a step that is in doubt.
    """

    id: str
    parent: str | None
    turn: int
    agent: str
    event: str
    attempt: int
    kind: Literal["step", "once", "ask", "model", "tool"]
    name: str
    status: StepStatus
    arguments: PayloadView | None
    arguments_hash: str
    result: PayloadView | None
    error: str | None
    usage: UsageView
    started_at: str | None
    duration: float | None
    is_reused: bool
    resolve_name: str | None


class StepPage(TypedDict):
    """In order. `next` is the cursor of the following page, if there is one."""

    steps: list[StepView]
    next: str | None


class TurnState(TypedDict):
    """An agent's state around a turn. Null is the default state, unless `is_after_purged` says that it is unknown."""

    agent: str
    before: PayloadView | None
    after: PayloadView | None
    is_after_purged: bool


class CausalNode(PayloadView):
    """A node of a causal tree: the delivery of an event to a handler or, with no `agent`, an event without one.

    `offset` is the seconds from the run's start to the event, and `seconds` is from the event to the outcome,
    including time in the mailbox and excluding the run's `pauses`. A `part` is an input of a join, and a `join`
    lists its parts in `joins`.
    `attempts` has the times at which a turn ran, and omits a running attempt until it has written a record.
    """

    id: int
    parent: int | None
    depth: int
    kind: NodeKind
    event: str
    topic: str
    agent: str | None
    handler: str | None
    status: Literal["open", "done", "failed", "stopped"]
    asked: bool
    time: str
    offset: float
    seconds: float | None
    tries: int
    attempts: list[AttemptView]
    has_state: bool
    tokens: int
    failures: list[FailureView]
    waits_for: str | None
    joins: list[int]
    spawned: str | None


class ForkView(TypedDict):
    """The run from which a run was forked, with the arguments of that call."""

    run: str
    event: str
    step: str | None
    allow_effects: bool


class Pause(TypedDict):
    """The time between a run's end and its retry, from `offset` seconds after its start."""

    offset: float
    seconds: float


class RunReport(RunSummary):
    """One run. `tree` is in depth-first order, and `origin` is the event that started it from another run."""

    tenant: str | None
    priority: int
    usage: UsageView | None
    origin: str | None
    fork: ForkView | None
    trace_id: str | None
    retryable: bool
    pauses: list[Pause]
    waits_for: list[str]
    outputs: list[Output]
    tree: list[CausalNode]


class Request(PayloadView):
    """A message that waits for a human answer. `answers` lists the topics that are valid for the answer."""

    id: str
    run: str
    session: str
    topic: str
    time: str
    expires: str | None
    answers: list[str]


class Handler(TypedDict):
    name: str
    takes: list[str]
    emits: list[str]
    observes: bool
    turns: int


class Agent(TypedDict):
    """An agent or a `Human`. `turns`, `failures`, `tokens` and `seconds` count from the broker's last start."""

    name: str
    human: bool
    handlers: list[Handler]
    replicas: int
    restarts: int
    mailbox: int
    queued: int
    busy: int
    turns: int
    failures: int
    tokens: int
    seconds: float


class Edge(TypedDict):
    """The route of a topic between two handlers, each as `agent.handler`. `None` represents the caller."""

    source: str | None
    target: str | None
    topic: str
    observes: bool


class Process(TypedDict):
    """A node of the supervision tree, which is listed depth-first. `index` is the shard or the replica."""

    depth: int
    kind: str
    name: str
    index: int
    pid: int
    node: str
    status: str
    restarts: int
    strategy: str | None


class Restart(TypedDict):
    time: str
    child: str
    supervisor: str
    cause: str
    counted: bool


class AppCounts(TypedDict):
    """The counts of open runs, unhandled dead letters and open human requests."""

    running: int
    waiting: int
    dead_letters: int
    requests: int


class AppStatus(AppCounts):
    """The status of an app. Unless it is `live`, this is read from its journal, with no `tree`.

    `replies` has an edge from each handler that can reply to an ask to the handler that asked.
    """

    app: str
    live: bool
    shards: int
    agents: list[Agent]
    entries: list[str]
    wiring: list[Edge]
    replies: list[Edge]
    tree: list[Process]
    restarts: list[Restart]


def decode_payload(data: bytes) -> Any:
    """Decode a stored payload. NaN and the infinities, which JSON lacks, become strings that pydantic parses."""
    data = strip_metadata(data)
    try:
        return msgspec.json.decode(data)
    except msgspec.DecodeError:
        return json.loads(data, parse_constant=str)


@lru_cache(256)  # The records of one commit share their time.
def format_timestamp(time: float) -> str:
    return datetime.fromtimestamp(time, UTC).isoformat(timespec="microseconds")


def build_payload_view(data: bytes, clip: int | None) -> PayloadView:
    data = strip_metadata(data)
    if clip is not None and len(data) > clip:
        return {"payload": data[:clip].decode(errors="ignore"), "size": len(data), "clipped": True}
    return {"payload": decode_payload(data), "size": len(data), "clipped": False}


def build_failure_view(failure: bytes, time: float, handled: bool, clip: int | None) -> FailureView:
    header, payload = split_failure_payload(failure)
    view: FailureView = decode_payload(header) | build_payload_view(payload, clip)
    view["time"], view["state"] = format_timestamp(time), "handled" if handled else "unhandled"
    return view


def build_request_view(row: HumanRequestRow, clip: int | None) -> Request:
    return {
        "id": format_event_id(row.run, row.delivery),
        "run": row.run,
        "session": row.session,
        "topic": row.event.topic,
        "time": format_timestamp(row.event.time),
        "answers": list(row.answers),
        "expires": None if row.expires is None else format_timestamp(row.expires),
        **build_payload_view(row.event.payload, clip),
    }


def build_run_summary(row: RunRow) -> RunSummary:
    end_time = row.ended
    return {
        "id": row.id,
        "session": row.session,
        "topic": row.topic,
        "status": row.status,
        "started": format_timestamp(row.started),
        "ended": None if end_time is None else format_timestamp(end_time),
        "seconds": None if end_time is None else end_time - row.started,
        "steps": row.steps,
        "tokens": row.tokens,
    }


def build_output_view(event: Envelope, clip: int | None = None) -> Output:
    return {"topic": event.topic, "payload": build_payload_view(event.payload, clip)["payload"]}


def build_usage_figures(usage: Usage) -> UsageFigures:
    return {
        "input_tokens": usage.input_tokens,
        "output_tokens": usage.output_tokens,
        "cached_tokens": usage.cached_tokens,
        "request_count": usage.request_count,
        "cost": None if usage.cost is None else format_cost(usage.cost),
    }


def build_usage_view(total: Usage) -> UsageView:
    by_model = {model: build_usage_figures(usage) for model, usage in total.by_model.items()}
    return {**build_usage_figures(total), "by_model": by_model}


def build_result_view(run_id: str, response: RunResultResponse) -> RunResultView:
    outputs = [build_output_view(envelope) for envelope in response.outputs]
    return {
        "id": run_id,
        "session": response.session,
        "status": response.status,
        "output": outputs[-1]["payload"] if outputs else None,
        "outputs": outputs,
        "errors": [decode_payload(dead_letter.failure) for dead_letter in response.dead_letters],
        "steps": response.steps,
        "tokens": response.tokens,
        "usage": build_usage_view(sum_usage(response.usage)) if response.usage else None,
    }
