"""The messages between a broker and its replicas.

A lease identifies one attempt of one delivery on one connection. The broker ignores a message that cites a lease
which is no longer valid. That fences both a stale attempt and an attempt that an earlier broker dispatched.
"""

from msgspec import Struct

from raybus.actors.protocol.checkpoints import CheckpointEntry
from raybus.actors.protocol.forks import KeyInputs, SourceEffect
from raybus.actors.protocol.records import DeadLetterEntry, Envelope, StepDetails
from raybus.actors.protocol.usage import UsageReport
from raybus.actors.protocol.wire.base import OutgoingMessage, WireMessage

# From a replica to the broker


class RegisterReplica(WireMessage):
    """Makes the connection a consumer of the mailbox of `agent`."""

    agent: str
    replica: str
    prefetch_limit: int
    default_state: bytes = b""
    """The agent's state in a new session."""
    version: int = 0
    """The replica gets turns only while `Plan.versions` has this for its agent."""


class SetPrefetchLimit(WireMessage):
    """Sets how many turns the replica accepts, not counting those that wait for the broker."""

    limit: int


class StateSummary(Struct, array_like=True, gc=False):
    """Describes a large state after a turn. The replica has cached it."""

    size: int
    checksum: int
    delta: bytes | None = None
    """The encoded `Delta` from the turn's input, if the state has changed and is not sent whole."""


class CompleteTurn(WireMessage, tag="D"):
    """Commits a turn's messages and, unless it is `None`, its new `state`."""

    lease: int
    outgoing_messages: list[OutgoingMessage]
    state: bytes | None = None
    skipped_keys: tuple[str, ...] = ()
    """The asks and unfinished `once` steps of earlier attempts that this attempt did not reach."""
    state_summary: StateSummary | None = None
    state_blobs: tuple[list[str], list[str], list[str]] | None = None
    """The ids of the blobs that the state has gained, has lost and, for a turn inside an ask, has kept."""


class EvictState(WireMessage):
    """From a replica: it has evicted the state that `lease` left. From the broker: it must evict that of `session`."""

    session: str
    lease: int = 0


class FailTurn(WireMessage):
    """Reports that an attempt has failed."""

    lease: int
    reason: str
    detail: str
    dead_letter_id: int = 0
    """The dead letter of a `Failed` that the handler did not catch."""
    discarded_keys: tuple[str, ...] = ()
    """The step records that caused the failure. They are deleted, so that the next attempt makes progress."""


class CompleteBatch(CompleteTurn, tag=True):
    """Answers a `StartBatch`. Of the inherited fields, those of the state apply to the batch as a whole."""

    turn_reports: list[CompleteTurn | FailTurn] = []
    """One report for each turn, in order."""


class RequeueTurn(WireMessage):
    """Returns an unfinished turn to the mailbox."""

    lease: int
    is_started: bool = False


class MarkTurnExclusive(WireMessage):
    """Reports that the replica runs no other turn, of any shard, until this one ends or waits for the broker."""

    lease: int


class SetTurnThrottled(WireMessage):
    """Reports that a turn has released its slot to wait for `rate` or, with `None`, no longer waits."""

    lease: int
    rate: str | None


class StreamChunk(WireMessage):
    """Streams text, or a message, to the run's subscribers."""

    lease: int
    text: str
    revision: int = 0
    """The number of times that this attempt has restarted its text."""
    topic: str = ""
    """The topic of the message in `payload`. Empty for text."""
    payload: bytes = b""
    checkpoint: str = ""
    """The key of the checkpoint that `text` continues, if any."""


class WriteCheckpoint(WireMessage):
    """Sets the entry at `index` of the turn's checkpoint `key`. With `None`, it only discards the text after it."""

    lease: int
    key: str
    index: int
    entry: CheckpointEntry | None


class StartAsk(WireMessage):
    """Publishes `message`. The `TurnCallResult` carries a reply on one of the topics in `replies`, or a dead letter."""

    lease: int
    call: int
    key: str
    message: OutgoingMessage
    replies: tuple[str, ...]
    position: str = ""


class RecordStep(WireMessage):
    """Stores a step record. A `TurnCallResult` follows when it is durable, unless `call` is zero."""

    lease: int
    call: int
    key: str
    value: bytes
    has_effect: bool = False
    details: StepDetails | None = None


class ReportStep(WireMessage):
    """Stores the details of a step that has no new record."""

    lease: int
    key: str
    details: StepDetails


class RecordTokenUsage(WireMessage):
    """Counts `usage`, even if the lease has ended. With a `step`, `tokens` is this attempt's total for that step."""

    lease: int
    tokens: int
    request: int
    """The call id of the `StartModelRequest` that it reports on, or zero."""
    step: str
    usage: UsageReport | None = None
    reservations: tuple[int, ...] = ()
    """The call ids of the reservations that it releases."""
    is_estimate: bool = False
    """Whether this is the usage so far of a model request in flight. It counts only if the turn is aborted."""
    run: str = ""
    tenant: str | None = None


class ReserveTokens(WireMessage):
    """Reserves the tokens and the cost of `quote`. A `TurnCallResult` follows when they are granted."""

    lease: int
    call: int
    quote: UsageReport
    is_for_request: bool = False
    """Whether none of it is spent before a `StartModelRequest`."""


class FindSourceEffect(WireMessage):
    """In a fork, requests the source's effect with this `get_effect_identity`. A `TurnCallResult` follows."""

    lease: int
    call: int
    key: str
    variant: str


class StartModelRequest(WireMessage):
    """Announces a model request, under the call id `reservation`. A `TurnCallResult` follows when that is durable."""

    lease: int
    call: int
    reservation: int
    estimate: UsageReport


class ReportBlockedReservations(WireMessage):
    """Reports how many reservations a turn cannot release until one of its calls returns or the turn ends."""

    lease: int
    count: int
    asks: tuple[tuple[int, ...], ...] = ()
    """The call ids of each of the turn's waits for replies. The broker knows first when such a wait has ended."""


class CancelTurnCall(WireMessage):
    """Cancels the pending ask `call`, or the reservation `call`, even if that has been granted meanwhile."""

    lease: int
    call: int


# From the broker to a replica


class EarlierAsk(Struct, array_like=True, gc=False):
    """An ask that an earlier attempt of the turn made."""

    key: str
    topic: str
    position: str
    has_effect: bool
    payload: bytes
    """The asked message. It is sent only with `has_effect`, so that a failure can name the fields that differ."""


class ForkedTurn(Struct, array_like=True, gc=False):
    """Describes a turn of a fork."""

    allow_effects: bool
    key_inputs: KeyInputs | None = None
    """Those of the source's turn that it repeats, if there is one."""
    reused_keys: frozenset[str] = frozenset()
    """The `step_records` that come from that turn."""
    has_source_effects: bool = False
    """Whether any turn of this handler in the source has a `SourceEffect`."""


class StartTurn(WireMessage, tag="L"):
    """Dispatches one attempt of a delivery under a new lease."""

    lease: int
    handler: str
    run: str
    session: str
    event: Envelope
    attempt: int
    timeout: float | None
    """In seconds."""
    max_bytes: int | None
    max_hops: int | None
    state: bytes | None = None
    joined: list[Envelope] | None = None
    """For a join: the events of all its parts."""
    step_records: dict[str, bytes] | None = None
    is_crash_candidate: bool = False
    """Whether the delivery was in flight at a crash. The turns before it must be reported before it starts."""
    trace: str = ""
    """The traceparent for the spans that the handler creates."""
    delivery: int = 0
    format: int = 2
    """The journal format under which the run was started. It determines how step keys are derived."""
    asks: list[EarlierAsk] | None = None
    waived_keys: tuple[str, ...] | None = None
    """The steps and asks that this attempt need not reach, because of `allow_divergence`."""
    is_exclusive: bool = False
    """Whether no other turn may run concurrently, so that a crash can be attributed to this one."""
    cached_lease: int = 0
    """If set, `state` is omitted: it is the one that the turn of this lease left in the replica's cache."""
    accepts_delta: bool = False
    """Whether a changed state may be reported as a delta."""
    tenant: str | None = None
    priority: int = 0
    record_arguments: bool = True
    fork: ForkedTurn | None = None
    checkpoints: dict[str, list[CheckpointEntry]] | None = None
    """For a finalization: the checkpoints of the cancelled turn, by key."""


class StartBatch(StartTurn, tag=True):
    """Dispatches several turns of a batch handler under one lease. The inherited fields are those of the first."""

    other_turns: list[StartTurn] = []


class CancelTurn(WireMessage):
    """Revokes a lease."""

    lease: int
    is_run_cancelled: bool = False
    """A running `once` is interrupted only if this is set."""


class TurnCallResult(WireMessage):
    """The result of a `StartAsk`, `RecordStep`, `ReserveTokens`, `StartModelRequest` or `FindSourceEffect`."""

    lease: int
    call: int
    event: Envelope | None = None
    dead_letter: DeadLetterEntry | None = None
    source_effect: SourceEffect | None = None


FromReplica = (
    RegisterReplica | SetPrefetchLimit | CompleteTurn | CompleteBatch | FailTurn | RequeueTurn | EvictState
    | MarkTurnExclusive | SetTurnThrottled | StreamChunk | WriteCheckpoint | StartAsk | RecordStep | ReportStep
    | FindSourceEffect | RecordTokenUsage | ReserveTokens | StartModelRequest | ReportBlockedReservations
    | CancelTurnCall
)  # fmt: skip
ToReplica = StartTurn | StartBatch | CancelTurn | TurnCallResult | EvictState
