"""The results of queries to a broker or a journal."""

from msgspec import Struct, msgpack

from raybus.actors.errors import NotFound
from raybus.actors.protocol.records import Envelope, RunRecord

MAX_RESTART_COUNT = 1_000
"""The number of restarts that are kept."""


def make_run_not_found_error(run_id: str) -> NotFound:
    """Return the error for a `run_id` that the journal does not contain."""
    return NotFound(f"There is no run {run_id!r}. It never started, was forgotten, or ended longer ago than keep=.")


class ReplicaStats(Struct, frozen=True):
    """The state of one replica, as seen by one broker."""

    is_attached: bool
    """Whether its connection is open. That is true of a hung process, but not of one on a lost node."""
    busy_count: int
    """The number of its turns that are not waiting for the broker."""
    lease_count: int
    """The number of all its turns."""
    max_timeout: float | None
    """The longest timeout of those turns, in seconds: 0 if there are no turns, `None` if one has no timeout."""
    seconds_since_last_message: float


class MailboxStats(Struct, frozen=True):
    """The load of one agent in one shard. `turns`, `failures`, `tokens` and `seconds` count from the broker's start."""

    queued: int
    """The number of deliveries that are ready to run and not yet dispatched."""
    busy: int
    """The number of leased turns that are not waiting for the broker."""
    turns: int
    """The number of committed turns."""
    failures: int
    tokens: int
    seconds: float
    """The time from dispatch to commit, summed over `turns`."""
    throttled: int = 0
    """The number of leased turns that wait for a rate."""


class ShardStats(Struct, frozen=True):
    """The load of one shard."""

    mailboxes: dict[str, MailboxStats]
    """By agent name."""
    run_count: int
    """The number of live runs, including passivated ones."""
    is_settled: bool
    """Whether all remaining work waits for timers or human requests."""


class RunRow(Struct):
    """The summary of one run. `started` and `ended` are UTC timestamps in seconds."""

    id: str
    session: str
    topic: str
    status: str
    started: float
    ended: float | None
    steps: int
    tokens: int
    row_id: int = 0
    """Increases through a shard's journal, and serves as the pagination cursor."""


class SessionRow(Struct, frozen=True):
    """One named session. `updated_at` is a UTC timestamp in seconds."""

    name: str
    updated_at: float


class DeadLetterRow(Struct, frozen=True):
    """One stored dead letter."""

    run: str
    time: float
    failure: bytes
    """The `Failure`, as JSON."""
    handled: bool
    row_id: int = 0
    """Increases through a shard's journal, and serves as the pagination cursor."""


class HumanRequestRow(Struct, frozen=True):
    """One open request to a `Human`."""

    run: str
    session: str
    delivery: int
    event: Envelope
    answers: tuple[str, ...]
    """The topics that are accepted as an answer."""
    expires: float | None
    """A UTC timestamp in seconds, or `None` if the request has no timeout."""
    omitted_bytes: int = 0
    """If not zero, the size of the payload, which is left out of `event` because the page is full."""


class ShardCounts(Struct, frozen=True):
    """The open work of one shard, and the output topics that its broker has observed."""

    running: int
    waiting: int
    dead_letter_count: int
    """The number of unhandled dead letters."""
    requests: dict[str, int]
    """The number of open human requests, by the name of the `Human`."""
    learned: list[tuple[str, str]]
    """Pairs of a handler address and a topic that it has published or asked, but that its annotations omit."""
    reply_topics: list[tuple[str, str]] = []
    """Pairs of a handler address and a topic on which it has awaited a reply."""
    turn_counts: dict[str, int] = {}
    """The committed turns since the broker's start, by handler address."""


class RestartInfo(Struct, frozen=True):
    """One restart of `child` by `supervisor`, at the Unix time `time`. The journal stores it as a msgpack map."""

    time: float
    child: str
    supervisor: str
    cause: str
    counted: bool
    """Whether the restart counts towards the supervisor's `max_restarts`."""


class RunHistory(Struct, frozen=True):
    """One page of a run's records. On the last page, `row` and `waits` are consistent with all the records."""

    row: RunRow
    records: list[RunRecord]
    waits: dict[int, str]
    """A description of what each open delivery waits for, by delivery id."""
    has_more: bool = False


def measure_row(row: RunRow | DeadLetterRow) -> int:
    """Return the size of the payload in `row`."""
    return len(row.failure) if isinstance(row, DeadLetterRow) else 0


def measure_record(record: RunRecord) -> int:
    """Return the encoded size of `record`."""
    return len(msgpack.encode(record))
