"""The broker's in-memory entities: runs, deliveries, ask scopes and leases.

They refer to each other, so they share one module. `JournaledRun` and `JournaledDelivery` have the fields that a replay
of the journal restores. Their subclasses add the transient fields, which a restart of the broker resets.
"""

from __future__ import annotations

import math
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from decimal import Decimal
from enum import Enum, auto
from typing import Final, NamedTuple

from msgspec import Struct, field

from raybus.actors.broker.state.connection import PeerState
from raybus.actors.broker.state.fork_state import ForkState
from raybus.actors.broker.state.routing import RouteTarget
from raybus.actors.protocol.checkpoints import CheckpointEntry
from raybus.actors.protocol.plan import LimitOverrides, ResolvedLimits
from raybus.actors.protocol.records import Branch, DeadLetterEntry, Envelope, RunOrigin, StateChange
from raybus.actors.protocol.run_status import RUNNING
from raybus.actors.protocol.usage import ZERO_AMOUNT, ZERO_COST, Amount, ModelUsage, OpenCharge

FALLBACK_TURN_COUNT: Final = 10
"""The additional turns that a fallback may use after a limit violation."""
MAX_ACTIVE_INPUT_BYTES = 256 * 2**20
"""A replica whose active leases have this much input gets no further turns, regardless of its concurrency."""


class DeliveryState(Enum):
    """The lifecycle state of a delivery. Only the module `deliveries` assigns it."""

    BLOCKED = auto()
    """Waiting behind other deliveries in its session queue."""
    READY = auto()
    """In its agent's mailbox."""
    LEASED = auto()
    """Dispatched to a replica."""
    BACKOFF = auto()
    """Waiting for the time of its next attempt."""
    SUSPENDED = auto()
    """Its turn was evicted from the replica, and runs again when one of its asks ends."""
    WITHHELD = auto()
    """Out of the mailbox and not leased: a batch is filling, a crash is being isolated, a limit or a drain applies."""
    BUFFERED = auto()
    """An input of a join that has not fired."""
    DEFERRED = auto()
    """Reopened by a retry that may still extend the join upstream of it. Held in `buffered_deliveries` until then."""
    SCHEDULED = auto()
    """A timer or a human request."""
    UNROUTED = auto()
    """The current plan has no handler with its address."""
    CLOSED = auto()


BLOCKED, READY, LEASED, BACKOFF, SUSPENDED, WITHHELD, BUFFERED, DEFERRED, SCHEDULED, UNROUTED, CLOSED = DeliveryState

CausalPath = tuple[str, str, "CausalPath | None"]
"""A linked list of the turns that caused a delivery, newest first: agent, topic and tail."""

PendingSignature = tuple[tuple[str, int], ...]
"""For each pending delivery of a run: the `address` and `signature_hash` of its target."""


class PriorCommit(Struct):
    """What a turn has committed inside an ask that has no reply, and must not commit again in a rerun."""

    events: list[Envelope]
    state_change: StateChange | None
    """`None` for a stateless turn and in journal format 1."""
    aborted_deliveries: list[Delivery]
    """The deliveries of its open asks, which the commit closed."""


class CheckpointState(Struct):
    """One checkpoint of a turn."""

    entries: list[CheckpointEntry] = []
    texts: list[str] | None = None
    """Transient: the text streamed after the last entry, or `None` while a later attempt has not reached that entry."""


class JournaledDelivery(Struct, eq=False):
    """The fields of a delivery that follow from the journal's records."""

    id: int
    run: RunState
    event: Envelope
    target: RouteTarget
    causal_checksums: tuple[int, ...]
    """The checksums of the turns that caused it, after the negated id of the event that restarted the chain, if any."""
    causal_path: CausalPath | None
    scope: AskScope | None
    """The innermost open ask that it may reply to."""
    state: DeliveryState = CLOSED
    """`LEASED`, `WITHHELD` and the end of a backoff have no record: a replay gives the state before them."""
    session_queue: SessionQueue | None = None
    turn_checksum: int = 0
    """Covers the handler, message and state. Set at dispatch, and journaled with the turn's first record."""
    attempt: int = 1
    failure_count: int = 0
    crash_count: int = 0
    is_start_recorded: bool = False
    """Whether the journal shows that the current attempt has started."""
    due_at: float = 0
    """The UTC time at which its timer fires, its request expires or its backoff ends, or zero."""
    step_records: dict[str, bytes] | None = None
    tokens_by_step: dict[str, int] | None = None
    """The tokens charged for each step, which are not charged again when the turn reruns after a crash."""
    asks: dict[str, AskScope] | None = None
    parts: list[Delivery] | None = None
    """The inputs of a join that has fired."""
    is_shared: bool = False
    """Whether a join in a descendant branch has used this input."""
    prior_commit: PriorCommit | None = None
    waived_keys: tuple[str, ...] | None = None
    """The steps and asks that `allow_divergence` permits it to skip."""
    checkpoints: dict[str, CheckpointState] | None = None
    is_finalizing: bool = False
    """Whether its run is cancelled, and it is open only for its finalization. See `protocol.checkpoints`."""


class Delivery(JournaledDelivery, eq=False):
    """An event that one handler has to process. The fields that this class adds are transient."""

    lease: Lease | None = None
    leased_at: float = 0
    """The monotonic time of its latest dispatch. Telemetry reads it after the lease has ended."""
    traceparent: str = ""
    """The span of its latest dispatch, if its run is traced. Written and read only by telemetry."""
    token_estimates: dict[str, int] | None = None
    """The tokens that model requests in flight have used so far, by step."""
    crash_exposure_count: int = 0
    """The number of replica crashes during which it was a crash candidate."""
    input_state: bytes | None = None
    """For a stateful turn: the stored state at its latest dispatch, or empty if there was none."""
    split_size: int = 0
    """After its batch has failed: the maximum size of its next batch. Otherwise zero."""

    def __repr__(self) -> str:
        return f"<{self.run.id}/{self.id} {self.event.topic} to {self.target.address}, {self.state.name}>"

    def measure_input_bytes(self) -> int:
        """Return the size of its messages and step records."""
        payload_bytes = sum(len(part.event.payload) for part in self.parts or [self])
        return payload_bytes + sum(map(len, (self.step_records or {}).values()))

    @property
    def chain_start_id(self) -> int:
        """The id of the event with which a timer or a human started its causal chain, or zero."""
        return max(-self.causal_checksums[0], 0) if self.causal_checksums else 0

    @property
    def is_resumed(self) -> bool:
        """Whether its turn had started and is repeated without having failed, as after a crash."""
        return not self.failure_count and bool(self.turn_checksum or self.step_records)

    @property
    def timeout(self) -> float | None:
        """The timeout of its turn, in seconds."""
        return self.target.agent.timeout or self.run.limits.timeout

    @property
    def rate_wait(self) -> RateWait | None:
        """The `rate_wait` of its lease, if it has one."""
        return None if self.lease is None else self.lease.rate_wait

    @property
    def pending_calls(self) -> dict[int, AskScope | int] | None:
        """The `pending_calls` of its lease, if it has one."""
        return None if self.lease is None else self.lease.pending_calls


class RateWait(NamedTuple):
    """A turn's wait for the rate `name`."""

    name: str
    end: Callable[[], None]
    """Reverts the accounting of the wait. It must be called if the lease ends first."""


class Lease(Struct, eq=False):
    """One attempt of a delivery on a replica. Transient, and written only by `leases` and `token_budget`."""

    id: int
    delivery: Delivery
    replica: ReplicaState
    agent_state_bytes: int
    pending_calls: dict[int, AskScope | int] | None = None
    """What the turn waits for, by call id: an ask, or a number of tokens."""
    reservations: dict[int, Reservation] | None = None
    """By call id, whether pending or granted."""
    granted_count: int = 0
    """The number of `reservations` that the run's limits have granted."""
    budget_wait_count: int = 0
    """The number of those that wait for the tenant's budget."""
    blocked_count: int = 0
    """The number of those that belong to tasks which wait for the broker."""
    blocking_calls: tuple[tuple[int, ...], ...] = ()
    """For each of those tasks, the ids of the calls that it waits for."""
    members: list[Delivery] | None = None
    """For a batch of several turns: all of them, in order. `delivery` is then the first that still has this lease."""
    rate_wait: RateWait | None = None
    """Written only by `throttled_turns`."""
    input_bytes: int = 0
    """The size of its messages and step records. Small ones are not counted."""

    @property
    def has_running_reservation(self) -> bool:
        """Whether a task that has a reservation is running, and so may be spending."""
        return self.granted_count - self.budget_wait_count > self.blocked_count


class Reservation(Struct, eq=False):
    """Tokens and cost that a turn has asked to reserve. Transient."""

    lease: Lease
    call_id: int
    amount: Amount
    is_for_request: bool
    """Whether none of it is spent before a `StartModelRequest`."""
    has_account: bool = False
    """Whether it waits for its tenant's budget, or is reserved there."""


class CachedVersion(Struct, gc=False):
    """The version of a session's state that the turn of `lease` has left in the cache of its replica."""

    lease: int
    stored_state: bytes


class ReplicaState(Struct, eq=False):
    """A registered replica and its leases. Transient."""

    id: str
    agent_name: str
    peer: PeerState
    prefetch_limit: int
    """The maximum of `active_lease_count`."""
    leases: dict[int, Lease] = {}
    active_lease_count: int = 0
    """The number of its leases that have no pending call."""
    exclusive_lease_id: int = 0
    """The lease whose turn is the only one running on the replica, or zero."""
    cached_versions: dict[str, CachedVersion] = {}
    """By session. Written only by `agent_states`."""
    version: int = 0
    default_state: bytes = b""
    requested_limit: int = 0
    """Its `prefetch_limit` while it has the current version and is not retired. Otherwise that is zero."""
    is_retired: bool = False
    active_input_bytes: int = 0
    """The `input_bytes` of its leases that have no pending call. The others may be waiting for a further turn."""

    @property
    def is_saturated(self) -> bool:
        """Whether it can take no more bytes for now."""
        return self.peer.is_congested or self.active_input_bytes >= MAX_ACTIVE_INPUT_BYTES


class SessionQueue(Struct, eq=False):
    """The deliveries of one session to one agent, in execution order."""

    key: tuple[str, str]
    """The target's `queue_name` and the session."""
    active_group: str
    """The id of the run whose deliveries are active. An observer's queue has the one group "", so it is FIFO."""
    is_exclusive: bool
    active: dict[Delivery, None]
    waiting: OrderedDict[str, deque[Delivery]] | None = None


class AskScope(Struct, eq=False):
    """An ask, and the open deliveries that may still reply to it. All fields but `call_id` are journaled."""

    id: int
    asker: Delivery
    question: Envelope
    reply_topics: tuple[str, ...]
    parent: AskScope | None
    members: dict[int, Delivery] = {}
    is_open: bool = True
    reply: Envelope | None = None
    dead_letter_id: int = 0
    """The first failure within it, or zero. A fallback's own failure is replaced by a later one."""
    is_fallback_failure: bool = False
    call_id: int = 0
    """The id of the call with which the asker's current attempt waits for it."""
    committed_turns: dict[int, Delivery] | None = None
    """The turns that have committed within it, with their step records, for as long as a retry could rerun them."""
    rerun_ids: set[int] | None = None
    """The ids of the `committed_turns` that a retry has not rerun yet."""
    deferred_work: tuple[list[AskScope], list[Delivery]] | None = None
    """The asks and deliveries that reopen when its deferred asker makes this ask again."""
    position: str = ""
    """Its position in the task tree of the asker's turn."""
    has_effect: bool = False
    """Whether it has caused a human request, a `once` or a step that read `ctx.key`."""

    def __repr__(self) -> str:
        return f"<ask {self.asker.run.id}/{self.id}>"


def find_open_scope(scope: AskScope | None) -> AskScope | None:
    """Return the innermost open ask among `scope` and its ancestors."""
    while scope is not None and not scope.is_open:
        scope = scope.parent
    return scope


class TokenBudget(Struct):
    """The token reservations of a run. Transient, and written only by the module `token_budget`."""

    reserved: Amount = ZERO_AMOUNT
    holders: OrderedDict[Lease, None] = field(default_factory=OrderedDict)
    """The leases that have a part of `reserved`."""
    pending_reservations: OrderedDict[Reservation, None] = field(default_factory=OrderedDict)
    """In request order. A plain dict would take linear time to find its first key after many deletions."""


class PendingViolation(NamedTuple):
    """A violation of a run-level limit, with the first delivery that the limit rejected."""

    delivery: Delivery
    reason: str
    detail: str


class JournaledRun(Struct, eq=False):
    """The fields of a run that follow from the journal's records. Times are UTC seconds."""

    id: str
    session: str
    has_named_session: bool
    entry_event: Envelope
    limits: ResolvedLimits
    overrides: LimitOverrides | None
    origin: RunOrigin | None
    running_since: float
    """When it last entered the status `running`. `elapsed_seconds` is its running time before that."""
    updated_at: float
    journal_format: int
    tenant: str | None = None
    priority: int = 0
    next_id: int = 1
    """Events, deliveries and dead letters share one sequence of ids."""
    status: str = RUNNING
    is_live: bool = True
    """Whether it has work left, if only for observers."""
    steps: int = 0
    tokens: int = 0
    elapsed_seconds: float = 0
    fallback_step_limit: int = 0
    """After a limit has stopped the run: the step count at which its fallback is stopped too. Otherwise zero."""
    open_deliveries: dict[int, Delivery] = {}
    buffered_deliveries: dict[int, Delivery] = {}
    scheduled_deliveries: dict[int, Delivery] = {}
    observer_deliveries: dict[int, Delivery] = {}
    outputs: list[Envelope] = []
    join_buffers: dict[tuple[str, Branch], dict[int, Delivery]] = {}
    """The `BUFFERED` deliveries, indexed by target address and branch."""
    scopes: dict[int, AskScope] = {}
    dead_letters: dict[int, DeadLetterEntry] = {}
    retryable_deliveries: dict[int, list[Delivery]] = {}
    """For each unhandled dead letter, the deliveries that a retry reopens."""
    handled_deliveries: dict[int, list[Delivery]] | None = None
    """The same for each handled dead letter. A retry reopens these only together with their asker."""
    partial_joins: dict[int, Delivery] | None = None
    """The joins that fired while a failure was unhandled, and so may lack the input of the failed branch."""
    first_id_after_retry: int = 0
    """The value of `next_id` at the latest retry."""
    reopened_joins: tuple[Delivery, ...] = ()
    """The partial joins that have been reopened."""
    started_turn_count: int = 0
    """Turns that have started and not ended. A replay restores those that have a record."""
    aborted_turn_count: int = 0
    """Turns that were aborted with their askers, and are not in `steps` yet."""
    usage: dict[str, ModelUsage] | None = None
    """By model."""
    cost: Decimal = ZERO_COST
    open_charges: dict[int, dict[int, OpenCharge]] | None = None
    """By delivery id and call id."""
    fork: ForkState | None = None


class RunState(JournaledRun, eq=False):
    """A run in the broker's memory. The fields that this class adds are transient."""

    is_blocked: bool = False
    """Whether it has queued behind a run that waits for a timer or a human, and so may be waiting too."""
    is_evicted: bool = False
    """Whether passivation has removed this object from the projection. Activation creates a new object."""
    chunk_count: int = 0
    is_traced: bool | None = None
    """Whether it has spans, or `None` until telemetry has checked."""
    budget: TokenBudget | None = None
    """Created by its first reservation."""
    has_budget_figures: bool = False
    """Whether its tenant's spending in the other shards has been read since it was loaded."""
    pending_violation: PendingViolation | None = None
    """Stops the run once its turns in flight have ended."""
    waiters: list[tuple[PeerState, int]] | None = None
    """The peers that wait for its result, each with a call id."""
    paused_seconds: float = 0
    """The time since `running_since` that a rate has taken, and that does not count towards its deadline."""
    deadline_timer_at: float = math.inf
    """The UTC time of its earliest pending deadline timer."""
    queued_observer_count: int = 0
    """The number of its deliveries in the session queues that only observers use."""
    activated_for: str = ""
    """The observer for which it was reloaded from the observers' backlog."""

    def __repr__(self) -> str:
        return f"<run {self.id}, {self.status}>"

    @property
    def total_step_count(self) -> int:
        """The number of turns that have started, whether or not they have ended."""
        return self.steps + self.started_turn_count + self.aborted_turn_count

    @property
    def has_pending_reservations(self) -> bool:
        return self.budget is not None and bool(self.budget.pending_reservations)

    def get_delivery(self, delivery_id: int) -> Delivery:
        """Return a delivery that is not closed. Raises `KeyError` if there is none with `delivery_id`."""
        return (
            self.open_deliveries.get(delivery_id)
            or self.observer_deliveries.get(delivery_id)
            or self.scheduled_deliveries.get(delivery_id)
            or self.buffered_deliveries[delivery_id]
        )

    def iter_retryable(self) -> Iterator[Delivery]:
        """Yield the failed and aborted deliveries that a retry can reopen."""
        for deliveries in (*self.retryable_deliveries.values(), *(self.handled_deliveries or {}).values()):
            yield from deliveries

    def find_delivery_with_records(self, delivery_id: int) -> Delivery | None:
        """Return a delivery that is open or retryable, and so still has its step records."""
        return (
            self.open_deliveries.get(delivery_id)
            or self.observer_deliveries.get(delivery_id)
            or next((delivery for delivery in self.iter_retryable() if delivery.id == delivery_id), None)
        )

    def mark_effect(self, cause: Delivery) -> None:
        """Set `has_effect` on every ask that led to `cause`."""
        scope = self.scopes.get(cause.event.scope)
        while scope is not None and not scope.has_effect:
            scope.has_effect, scope = True, scope.parent

    def list_pending_deliveries(self) -> list[Delivery]:
        """Return the deliveries that prevent the run from ending. Those to observers do not."""
        return [*self.open_deliveries.values(), *self.buffered_deliveries.values(), *self.scheduled_deliveries.values()]


class PassivatedRun(Struct, eq=False, gc=False):
    """What stays in memory of a passivated run."""

    id: str
    session: str
    signature: PendingSignature
    chunk_count: int = 0
    waiters: list[tuple[PeerState, int]] | None = None
    is_activated: bool = False
    """Whether the run has been reloaded, which makes this object's timer obsolete."""
