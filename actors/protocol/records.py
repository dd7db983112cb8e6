"""The journal's records. Each stores an outcome, so applying one never routes, checks a limit or reads a clock.

Records are stored as msgpack arrays, so a field may only be added, at the end and with a default. Times are UTC
timestamps in seconds. An `int` field named after an event, a delivery or an ask holds its id within the run.
"""

from typing import Final

from msgspec import Struct

from raybus.actors.protocol.checkpoints import CheckpointEntry
from raybus.actors.protocol.forks import ForkOrigin
from raybus.actors.protocol.plan import RUN_ENDED_TOPIC, LimitOverrides
from raybus.actors.protocol.state_deltas import StateVersion
from raybus.actors.protocol.usage import ModelUsage, OpenCharge

FLAG_OUTPUT: Final = 1
"""The event is returned to the run's caller."""
FLAG_DEFERRED: Final = 2
"""The event only wraps a message for a timer or for another session, and is not published on the bus."""
FLAG_UNVALIDATED: Final = 4
"""The payload was given as a dict, and has not been validated against its message type."""
FLAG_NEW_CHAIN: Final = 8
"""The event starts a new causal chain: it comes from a timer or from a human's answer."""

Branch = tuple[tuple[int, int], ...]
"""For each fan-out among an event's ancestors: the id of the turn or ask that fanned out, and the index within it."""

MAX_INITIAL_COUNTER = 2**62
"""Bounds the id and hop of a run's first event. Later events increment them, and must fit in 64 bits."""


class StoredStruct(Struct, array_like=True, gc=False):
    """The base of the structs that the journal stores as arrays."""


class PayloadDelta(StoredStruct):
    """The difference between an event's payload and that of the earlier event `base`."""

    base: int
    checksum: int
    """The CRC-32 of the payload."""
    pieces: bytes
    """An encoded `state_deltas.Delta`."""


class Envelope(StoredStruct):
    """An event. Its deliveries have consecutive ids from `id + 1`, in the order of `to`."""

    id: int
    topic: str
    payload: bytes
    to: tuple[str, ...]
    """The addresses of its handlers. See `addresses.format_handler_address`."""
    time: float
    source: str = ""
    parent: int = 0
    hop: int = 0
    flags: int = 0
    scope: int = 0
    """The ask that caused the event, as the id of the ask's own event."""
    branch: Branch = ()
    answers: int = 0
    """The ask to which the event is the reply."""
    trace: str = ""
    dead_letter_id: int = 0
    """For a `Failure`: the dead letter that it reports."""
    fallback_hop_limit: int = 0
    """The hop at which a fallback has used up its extra turns."""
    due: float = 0
    """For a deferred message: the time at which its timer fires."""
    session: str | None = None
    """For a deferred message: the session in which it starts a run."""
    alias: int = 0
    """For a copy that was made to reach further handlers: the id of the original event."""
    delta: PayloadDelta | None = None
    """If set, the journal stores it in place of `payload`."""


class DeadLetterEntry(StoredStruct):
    """A dead letter. Its `id` is that of the delivery that failed."""

    id: int
    reason: str
    failure: bytes
    """The `Failure`, as JSON. See `failure_payload`."""
    is_observer: bool = False


class RunOrigin(StoredStruct):
    """The ancestry of a run that another run spawned."""

    root: str
    """The id of the ancestor that an external publish started."""
    root_session: str
    parent: str
    """The public id of the event whose turn spawned the run."""


class StateChange(StoredStruct):
    """The effect of a turn on its state. A retry needs it to rerun the turn without applying that effect twice."""

    is_changed: bool
    checksum: int = 0
    """The CRC-32 of the state after the turn."""
    previous: bytes | None = None
    """The stored state before the turn: empty if the session had none, `None` if it was not recorded."""
    reference: bytes | None = None
    """For a large state, in place of `checksum`: the reference to its version after the turn."""


class StepDetails(StoredStruct):
    """What `Run.list_steps` shows of one execution of a step, beyond its record. Only the first has the arguments."""

    elapsed_seconds: float
    """The time since the step started."""
    kind: str = ""
    """`model` or `tool`, for an adapter's step."""
    error: str | None = None
    """`None` until the step's function has ended, and then empty unless it failed."""
    arguments: bytes | None = None
    """JSON or, with `base`, an encoded `state_deltas.Delta`."""
    base: str = ""
    """The key of the attempt's earlier step to whose arguments the delta applies."""
    version: StateVersion | None = None
    """Replaces large `arguments`. See `journal.argument_chains`."""
    is_reused: bool = False
    """Whether a fork took the step's record from its source."""


class Record(StoredStruct):
    """The base of all records."""

    run: str
    time: float


class RunStarted(Record, tag=1):
    """A run starts with its entry event."""

    event: Envelope
    session: str | None = None
    limits: LimitOverrides | None = None
    origin: RunOrigin | None = None
    trace: str = ""
    """The traceparent of the caller's span, if the run is traced."""
    format: int = 1
    """The journal format under which the run was started. Its step keys are derived as in that format."""
    tenant: str | None = None
    priority: int = 0
    fork: ForkOrigin | None = None


class DeliveryCompleted(Record, tag=2):
    """A turn commits, a human answers or a timer fires: the delivery closes and its events are published."""

    delivery: int
    events: list[Envelope]
    turn_checksum: int = 0
    """A checksum of the turn's handler, message and state. Zero if no turn ran."""
    state: tuple[str, str, bytes] | None = None
    """The session, the agent and the new stored state. The journal stores it as a cell, outside the record."""
    handled: tuple[int, ...] = ()
    """The ids of the dead letters that the delivery has handled."""
    token: str = ""
    """The idempotency token of a human's answer, so that a resent request is not a second answer."""
    state_change: StateChange | None = None
    """Set for a stateful turn that commits inside an ask without replying to it."""
    input_state: bytes | None = None
    """For a stateful turn: the stored state before it, or empty if there was none. See `journal.state_versions`."""
    state_delta: bytes | None = None
    """The snapshot or delta that `state` refers to. The journal stores it as a cell, outside the record."""
    attempt_seconds: float | None = None
    """The time since the current attempt was dispatched, or `None` if no turn is running. Other records have it too."""
    answered_by: str | None = None
    """For a human's answer: the name that its sender gave."""


class DeliveryFailed(Record, tag=3):
    """A delivery closes with a new dead letter, or propagates the dead letter of its ask, given by id."""

    delivery: int
    dead_letter: DeadLetterEntry | int
    events: list[Envelope] = []
    turn_checksum: int = 0
    handled: tuple[int, ...] = ()
    input_state: bytes | None = None
    """As in `DeliveryCompleted`, if the broker has dispatched the turn."""
    attempt_seconds: float | None = None


class RetryScheduled(Record, tag=4):
    """An attempt ends without closing its delivery. The next starts at `due` or, if `is_suspended`, on a reply."""

    delivery: int
    due: float = 0
    is_failure: bool = False
    is_crash: bool = False
    is_suspended: bool = False
    reason: str = ""
    detail: str = ""
    """With `is_failure`: the error message or traceback."""
    turn_checksum: int = 0
    attempt_seconds: float | None = None


class ProgressRecorded(Record, tag=5):
    """A running turn has recorded a step or spent tokens. With neither, the record only marks the turn as started."""

    delivery: int
    key: str = ""
    value: bytes | None = None
    tokens: int = 0
    turn_checksum: int = 0
    step: str = ""
    """The key of the step that spent `tokens`."""
    has_effect: bool = False
    """Whether the step is a `once`, or has read `ctx.key`."""
    attempt_seconds: float | None = None
    details: StepDetails | None = None
    """Describes the step `key`. It may come without a `value`."""


class AskStarted(Record, tag=6):
    """A running turn publishes `event`, and waits for a reply on one of the topics in `replies`."""

    delivery: int
    key: str
    replies: tuple[str, ...]
    event: Envelope
    turn_checksum: int
    position: str = ""
    """The position of the ask in the turn's task tree."""
    attempt_seconds: float | None = None


class AskFailed(Record, tag=7):
    """An ask can no longer get a reply, because of a new dead letter or an earlier one, given by id."""

    scope: int
    dead_letter: DeadLetterEntry | int
    events: list[Envelope] = []


class JoinFired(Record, tag=8):
    """The buffered deliveries in `parts` close, and `delivery` replaces them, unless it is zero."""

    delivery: int
    parts: tuple[int, ...]
    branch: Branch = ()
    shared_inputs: tuple[int, ...] = ()
    """The parts that stay buffered, because other branches may share them."""
    replaces: int = 0
    """The deferred delivery of an incomplete set, whose step records and asks the new delivery inherits."""


class RunLimitExceeded(Record, tag=9):
    """A run-wide limit closes every open delivery of the run."""

    dead_letter: DeadLetterEntry
    events: list[Envelope]
    steps: int


class EventsReplayed(Record, tag=10):
    """Copies of stored events are delivered to observers or, at the start of a fork, to joins."""

    events: list[Envelope]


class RunRetried(Record, tag=11):
    """The run resumes from its unhandled dead letters."""

    dead_letter_ids: tuple[int, ...]
    status: str
    limits: LimitOverrides | None = None
    token: str = ""
    """The idempotency token of the `retry` call."""
    is_staged: bool = False
    """Whether deferrals and reruns follow, as `Reopened` records. False in journal format 1."""
    waived: tuple[int, ...] = ()
    """The diverged deliveries that may follow their new path."""
    withdrawn_asks: tuple[int, ...] = ()
    """Their unanswered human requests, which stay closed. The new path repeats those that it still needs."""
    match_count: int = 0
    """How many of `dead_letter_ids` matched the request's filter, for the response to a resent request."""


class RunStatusChanged(Record, tag=12):
    """The run's status changes. The status `cancelled` closes every open delivery but `finalized_ids`."""

    status: str
    steps: int
    tokens: int
    is_live: bool
    """Whether the broker still has work for the run, if only for observers."""
    elapsed: float = 0
    """The seconds so far that count towards the run's deadline."""
    events: list[Envelope] = []
    finalized_ids: tuple[int, ...] = ()
    """The deliveries of a cancelled run whose next attempt is a finalization. See `checkpoints`."""


class CellsUpdated(Record, tag=13):
    """Cells that belong to no run are written; `run` holds their owner. A value of `None` deletes a cell."""

    kind: str
    cells: dict[str, bytes | None]


class SessionDeleted(Record, tag=14):
    """The state and the ended runs of the session named in `run` are deleted."""


class AgentStateDeleted(Record, tag=15):
    """The state of the agent named in `run` is deleted in every session."""


class JoinReopened(Record, tag=16):
    """A join that fired without a failed branch buffers `parts` again, because a retry has completed that branch."""

    delivery: int
    parts: tuple[int, ...]


class StepsUpdated(Record, tag=17):
    """Step records of an open or failed turn change outside an attempt. A value of `None` deletes a step record."""

    delivery: int
    cells: dict[str, bytes | None]
    token: str = ""
    """The idempotency token of the `resolve_step` call."""


class Reopened(Record, tag=18):
    """A later stage of a retry starts."""

    resumed: tuple[int, ...] = ()
    """The deferred deliveries that run now."""
    discarded: tuple[int, ...] = ()
    """The deferred deliveries that close, because a join with a more complete set has superseded them."""
    scope: int = 0
    """The ask that `reruns` belong to or, without `reruns`, whose deferred work its asker now waits for."""
    reruns: tuple[int, ...] = ()
    """The committed turns that run again, because the ask had no reply."""
    dead_letter_ids: tuple[int, ...] = ()
    """The handled dead letters that ended the asks of `reruns`."""


class BlobChunkWritten(Record, tag=21):
    """The chunk at `position` of the blob whose id is in `run` is stored."""

    position: int
    data: bytes


class BlobHoldersUpdated(Record, tag=22):
    """Blobs gain or lose a holder in `session`: the state of `agent`, else `run`, else an upload, if both are empty."""

    session: str
    added: list[str]
    removed: list[str] = []
    """The blobs that left the state. `run` holds them instead, since earlier versions of the state refer to them."""
    agent: str = ""
    delivery: int = 0
    """The turn or human request of `run` that uploads `added`, before the record that refers to them exists."""


class UsageRecorded(Record, tag=23):
    """A turn's spending begins or is counted. The journal also adds `usage` to the ledger of `tenant`.

    `run` is empty if the run has been deleted, and `delivery` is zero if the turn had ended.
    """

    delivery: int
    tenant: str = ""
    usage: ModelUsage | None = None
    closed: tuple[int, ...] = ()
    """The call ids of the open charges that end."""
    opened: tuple[int, OpenCharge] | None = None
    """A call id and its new charge."""
    step: str = ""
    """The key of the step that spent `usage`, followed by `/`."""


class DeadLettersDiscarded(Record, tag=24):
    """Dead letters of `run` are deleted from the journal's list. The run's records and result do not change."""

    dead_letter_ids: list[int]


class SourceTurnsMatched(Record, tag=25):
    """Deliveries of a fork are paired with the turns of its source."""

    matches: list[tuple[int, int, int | None, int]]
    """For each: its id, that of its event, its index in `ForkOrigin.turns` or `None`, and the match level."""


class CheckpointWritten(Record, tag=26):
    """`entry` replaces the entries from `index` onwards in the checkpoint `key` of a turn."""

    delivery: int
    key: str
    index: int
    entry: CheckpointEntry


class UserAnonymized(Record, tag=27):
    """The gateway user whose default tenant is named in `run` is erased. That tenant is renamed to `pseudonym`."""

    pseudonym: str


RunRecord = (
    RunStarted | DeliveryCompleted | DeliveryFailed | RetryScheduled | ProgressRecorded | AskStarted | AskFailed
    | JoinFired | JoinReopened | RunLimitExceeded | EventsReplayed | RunRetried | StepsUpdated | Reopened
    | RunStatusChanged | UsageRecorded
    | SourceTurnsMatched | CheckpointWritten
)  # fmt: skip
AttemptRecord = DeliveryCompleted | DeliveryFailed | RetryScheduled | ProgressRecorded | AskStarted
AnyRecord = (
    RunRecord | CellsUpdated | SessionDeleted | AgentStateDeleted | BlobChunkWritten | BlobHoldersUpdated
    | DeadLettersDiscarded | UserAnonymized
)  # fmt: skip


def list_events(record: AnyRecord) -> list[Envelope]:
    """Return all events of `record`."""
    return [record.event] if isinstance(record, (RunStarted, AskStarted)) else getattr(record, "events", [])


def get_published_events(record: AnyRecord) -> list[Envelope]:
    """Return the events that `record` publishes on the bus."""
    events = list_events(record)
    return [
        event for event in events if not (event.flags & FLAG_DEFERRED or event.alias or event.topic == RUN_ENDED_TOPIC)
    ]
