"""The requests that a client sends to a broker, apart from queries."""

from typing import Literal

from raybus.actors.protocol.dead_letter_selection import DeadLetterFilter
from raybus.actors.protocol.plan import LimitOverrides
from raybus.actors.protocol.records import Envelope, RunOrigin, RunStarted
from raybus.actors.protocol.schedules import ScheduleFiring
from raybus.actors.protocol.wire.base import BrokerRequest, OutgoingMessage

IfBusy = Literal["queue", "interrupt", "reject"]
"""What a publish does if its session has open runs."""


class StartRun(BrokerRequest, tag="P"):
    """Starts a run, unless it exists. With `wait`, the response is a `RunResultResponse`."""

    run: str
    topic: str
    payload: bytes
    wait: bool
    is_new_id: bool
    """Whether `run` was just generated and never sent before, so that the broker need not look it up."""
    session: str | None = None
    limits: LimitOverrides | None = None
    is_unvalidated: bool = False
    trace: str = ""
    block: bool = True
    """Whether to wait while a mailbox is full, instead of failing with `Overloaded`."""
    hop: int = 0
    source: str = ""
    origin: RunOrigin | None = None
    skip_payload_check: bool = False
    """Set if the client has verified that an existing run has this same message, although the bytes may differ."""
    sender_max_hops: int | None = None
    """An external sender's `max_hops`, which applies only if it is lower than the run's."""
    has_blobs: bool = False
    """Whether the metadata of `payload` lists blobs, which the shard must already have."""
    tenant: str | None = None
    priority: int = 0
    if_busy: IfBusy = "queue"


class StartScheduledRun(StartRun, tag=True, kw_only=True):
    """Starts the run of `firing` for the schedule's `replica`. It succeeds without effect if either is out of date."""

    firing: ScheduleFiring
    replica: str


class SkipFiring(BrokerRequest):
    """Records `firing` like `StartScheduledRun`, without a run."""

    firing: ScheduleFiring
    replica: str


class StartFork(BrokerRequest):
    """Starts the run of `record` in a new session, unless it exists. The broker sets its times and routes its event."""

    record: RunStarted
    states: dict[str, bytes]
    """By agent."""
    join_inputs: list[Envelope]
    """The source's events from other branches, each addressed to one join."""


class AwaitRun(BrokerRequest):
    """Waits for a run to end. The response is a `RunResultResponse`."""

    run: str


class StreamRun(BrokerRequest):
    """Streams a run: `EventNotification` and `ChunkNotification` messages, then a `RunResultResponse`.

    A `SuccessResponse` ends the request early. It has the `record_offset` with which the client continues, or
    `None` for the same one.
    """

    run: str
    record_offset: int = 0
    """The number of the run's records to skip."""
    cursor: tuple[int, int, int] = (0, 0, 0)
    """The last event id, and the epoch and number of the last chunk, that the client has."""


class SubscribeTopic(BrokerRequest):
    """Subscribes to `pattern`. `EventNotification` messages follow the response."""

    pattern: str


class CancelRequest(BrokerRequest):
    """Cancels the pending request whose id is `call`. There is no response."""

    run: str = ""


class CancelRun(BrokerRequest):
    """Cancels a run, unless it has ended. The result is whether the finalization of one of its turns is pending."""

    run: str
    awaits_finalization: bool = False


class RetryRun(BrokerRequest):
    """Resumes an ended run from its dead letters that match `filter`. Returns their count."""

    run: str
    token: str
    """An idempotency token."""
    limits: LimitOverrides | None = None
    allow_divergence: bool = False
    filter: DeadLetterFilter = DeadLetterFilter()


class DiscardDeadLetters(BrokerRequest):
    """Deletes dead letters, which are then neither listed nor retried."""

    ids_by_run: dict[str, list[int]]


class GetResultSchema(BrokerRequest):
    """Returns the JSON Schema of the result of a `once` that is in doubt, or `b""` if the schema is unknown."""

    run: str
    name: str


class ResolveStep(BrokerRequest):
    """Sets the outcome of a `once` that is in doubt."""

    run: str
    name: str
    result: bytes | None
    """`None` allows the step to start again."""
    token: str
    """An idempotency token."""


class AwaitOnce(BrokerRequest):
    """Returns the record of a `once`, or `None` if it never started, as soon as no replica is running it."""

    run: str
    delivery: int
    key: str
    replica: str
    """The requester, in the format of `StepRecord.owner`."""


class RecordLateStep(BrokerRequest):
    """Stores or deletes the record of a step whose turn has lost its lease."""

    run: str
    delivery: int
    key: str
    value: bytes
    is_deleted: bool


class AnswerHumanRequest(BrokerRequest):
    """Completes the human request `delivery` with `message`."""

    run: str
    delivery: int
    message: OutgoingMessage
    token: str
    """An idempotency token, which distinguishes a resent request from a second answer."""
    answered_by: str | None = None


class ReserveRunId(BrokerRequest):
    """Fails if `run` is bound to another session. Every shard gets this request, and the id's owner shard binds it."""

    run: str
    session: str | None


class AcquireSpawnPermit(BrokerRequest):
    """Counts the run `child` against its root's `max_spawns`, which is `limit`. Returns whether it may start."""

    origin: RunOrigin
    child: str
    limit: int


class AcquireRatePermit(BrokerRequest):
    """Acquires `units` of the rate `name`, and returns a `rates.RateGrant`. Shard 0 holds all rates."""

    name: str
    units: int
    session: str = ""
    tenant: str | None = None
    priority: int = 0
    wait: bool = False
    """Whether to wait in the rate's queue if no permit is free. Otherwise the grant is then empty."""
    renews: int = 0
    """The id of an unused permit that this one replaces. Such a request goes to the front of the queue."""


class GetBudgetUse(BrokerRequest):
    """Returns the shard's `usage.BudgetUse` for each of `tenants`."""

    tenants: list[str]


class DeleteSession(BrokerRequest):
    """Deletes one shard's data of a session. Returns whether spawned runs in other shards may refer to the session."""

    session: str
    cancel: bool = False
    """Whether to cancel the session's open runs, instead of failing."""
    scrub: bool = False
    """If set, nothing is deleted, and the bytes of earlier deletions are erased from storage."""


class AnonymizeUser(BrokerRequest):
    """Renames a user's default `tenant` to `pseudonym` in one shard. Returns whether any run referred to the user."""

    tenant: str
    pseudonym: str


class AdvanceBackup(BrokerRequest):
    """Executes one phase of the backup `token`. A `read` returns the next chunk, or `None` after the last."""

    token: str
    phase: Literal["pause", "open", "resume", "read", "end"]


class ReplayEvents(BrokerRequest):
    """Delivers one page of stored events to an observer. Returns the event count and the next cursor."""

    pattern: str
    agent: str
    since: float
    cursor: tuple[int, int] | None


class HoldBlobs(BrokerRequest):
    """Makes `run`, or an upload if that is empty, hold blobs in `session`. Returns the ids that must be uploaded."""

    run: str
    session: str
    blob_ids: list[str]
    delivery: int = 0
    """The turn or human request of `run` that is going to commit references to them."""


class WriteBlobChunk(BrokerRequest):
    """Stores the chunk at `position` of a blob that has a holder."""

    blob_id: str
    position: int
    data: bytes


class ReadBlobChunk(BrokerRequest):
    """Returns the chunk at `position` of a blob."""

    blob_id: str
    position: int


class FindBlob(BrokerRequest):
    """Returns whether a blob has a holder in the shard."""

    blob_id: str


FromClient = (
    StartRun | StartScheduledRun | SkipFiring | StartFork | AwaitRun | StreamRun | SubscribeTopic | CancelRequest
    | CancelRun | RetryRun | DiscardDeadLetters | GetResultSchema | ResolveStep | AwaitOnce | RecordLateStep
    | AnswerHumanRequest | ReserveRunId | AcquireSpawnPermit | AcquireRatePermit | GetBudgetUse | DeleteSession
    | AnonymizeUser | AdvanceBackup | ReplayEvents | HoldBlobs | WriteBlobChunk | ReadBlobChunk | FindBlob
)  # fmt: skip
