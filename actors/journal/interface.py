"""The interface between a broker and its journal, which every backend implements."""

from collections.abc import Callable, Collection, Iterator
from hashlib import blake2b
from typing import Final, NamedTuple, Protocol

from raybus.actors.errors import JournalError
from raybus.actors.protocol.dead_letter_selection import DeadLetterFilter, DeadLetterGroupRow, DeadLetterKey
from raybus.actors.protocol.records import AnyRecord, RunOrigin, RunRecord
from raybus.actors.protocol.views import DeadLetterRow, RunRow, SessionRow
from raybus.actors.sharding import ANONYMOUS_SESSION_PREFIX

FORMAT_VERSION = 2
"""The journal format that this release writes. It also reads every earlier one."""

# The kinds of cell. A cell is a value that is stored by (kind, owner, key). The strings are part of the format.
STATE_CELL: Final = "state"
SPAWN_COUNT_CELL: Final = "spawns"
CLAIM_CELL: Final = "claim"
RATE_CELL: Final = "rate"
FORK_CELL: Final = "fork"
"""Owned by the session of a fork. Its key is a session that the fork has copied data from."""
PLAN_CELL: Final = "plan"
PASSIVATION_CELL: Final = "stowed"
SCRUB_CELL: Final = "scrub"
SCHEDULE_CELL: Final = "schedule"
FIRING_CELL: Final = "firing"
RESTART_CELL: Final = "restart"
REPLY_TOPICS_CELL: Final = "replies"
OUTPUT_TOPICS_CELL: Final = "emits"
EXPORT_WATERMARK_CELL: Final = "exported"
USAGE_CELL: Final = "usage"
HOURLY_USAGE_CELL: Final = "usage_hourly"
RECENT_USAGE_CELL: Final = "usage_recent"
USAGE_LEDGER_CELLS: Final = (USAGE_CELL, HOURLY_USAGE_CELL, RECENT_USAGE_CELL)
"""The kinds whose owner is a tenant. See `usage_ledger`."""


class PastState(NamedTuple):
    """The state that an agent had at the Unix time `time`, as its next turn in `run` found it."""

    stored_state: bytes | None
    """`None` if that turn has been purged, or is of journal format 1."""
    run: str
    time: float


class JournalReader(Protocol):
    """The queries on one shard's journal. They see every write, whether or not it is synced."""

    location: object
    """The journal's path or redacted URL, for messages."""

    def iter_live_records(self) -> Iterator[RunRecord]:
        """Yield the records of the runs that have work left, in write order."""

    def list_records(self, run: str) -> list[RunRecord]:
        """Return the records of the run whose id is `run`, in write order."""

    def iter_records(self, run: str, offset: int = 0) -> Iterator[RunRecord]:
        """Like `list_records`, but read one record at a time, after skipping `offset` of them."""

    def get_cell(self, kind: str, owner: str, key: str) -> bytes | None:
        """Return the value of one cell, or `None` if it does not exist."""

    def list_cells(self, kind: str, owner: str) -> list[bytes]:
        """Return the values of the cells of `kind` that belong to `owner`."""

    def iter_cells(self, kind: str) -> Iterator[bytes]:
        """Yield the values of the cells of `kind`, for every owner."""

    def list_cell_keys(self, kind: str, after: tuple[str, str] | None, limit: int) -> list[tuple[str, str]]:
        """Return the owner and the key of up to `limit` cells of `kind`, in order, starting after `after`."""

    def list_cell_range(
        self, kind: str, start: tuple[str, str], end: tuple[str, str] | None, limit: int
    ) -> list[tuple[str, str, bytes]]:
        """Return owner, key and value of up to `limit` cells, in that order from `start` to just before `end`."""

    def find_past_states(
        self, session: str, run: str, offset: int, agents: Collection[str], stateful_addresses: Collection[str]
    ) -> dict[str, PastState]:
        """Return the states after the record at `offset` of `run`, for those of `agents` that have changed since.

        `stateful_addresses` identifies the stateful turns of format 1. Raises `NotFound` if there is no such record.
        """

    def get_stateful_agents(self) -> set[str]:
        """Return the agents that have state in a named session."""

    def list_runs(
        self, *, id: str | None = None, status: str | None = None, session: str | None = None,
        topic: str | None = None, before_row_id: int | None = None, limit: int | None = None, search: str | None = None,
        id_prefix: str | None = None,
    ) -> list[RunRow]:  # fmt: skip
        """Return up to `limit` runs that match every given filter, newest first.

        `search` is text in the id, the session or the topic, where ASCII letters match in either case.
        """

    def list_sessions(self, prefix: str, after: str, limit: int) -> list[SessionRow]:
        """Return, by name, up to `limit` named sessions with state or runs that have `prefix` and follow `after`."""

    def list_dead_letters(
        self, limit: int | None = None, before_row_id: int | None = None, unhandled_only: bool = False,
        dead_letter_filter: DeadLetterFilter | None = None,
    ) -> list[DeadLetterRow]:  # fmt: skip
        """Return up to `limit` dead letters, newest first, and at most one page of `PAGE_BYTES`.

        The `run` of `dead_letter_filter` is not applied.
        """

    def group_dead_letters(self) -> list[DeadLetterGroupRow]:
        """Count the newest `MAX_GROUPED_COUNT` unhandled dead letters by cause."""

    def scan_dead_letters(
        self, dead_letter_filter: DeadLetterFilter, after_row_id: int, limit: int | None
    ) -> list[DeadLetterKey]:
        """Return up to `limit` unhandled dead letters of the filter's run, or of any, and whether each matches."""

    def count_unhandled_dead_letters(self) -> int:
        """Return the number of dead letters that no handler has handled."""

    def read_page(self, cursor: tuple[int, int] | None, size: int) -> tuple[list[RunRecord], tuple[int, int] | None]:
        """Return up to `size` records after `cursor`, and the next cursor, which is `None` after the last page.

        A page also ends at `PAGE_BYTES`. Records that were written after the first page are excluded.
        """


class JournalSnapshot(Protocol):
    """One shard's contents at a fixed time, which later writes do not change."""

    def read_chunk(self) -> bytes | None:
        """Return the next chunk of the contents, or `None` after the last. Raises `JournalError`."""

    def close(self) -> None:
        """Release the snapshot."""


class Journal(JournalReader, Protocol):
    """One shard's journal. Writes accumulate in a transaction until `sync` or `rollback`."""

    def begin(self) -> None:
        """Open the transaction for the next `write`, which otherwise opens it."""

    def write(self, records: list[AnyRecord]) -> None:
        """Add `records` to the transaction."""

    async def sync(self) -> None:
        """Make every write before this call durable, or raise `JournalUnavailable`.

        A crash keeps all records of one `write` call or none, which makes the commit of a batch atomic.
        """

    def purge(self, before: float, now: float) -> bool:
        """Delete a batch of the runs that ended before the Unix time `before`. Return whether more remain."""

    def index_references(self) -> bool:
        """Index a batch of records for `list_descendants` and session deletion. Return whether all are indexed."""

    def list_descendants(self, session: str) -> list[str]:
        """Return the ids of the runs whose `RunOrigin.root_session` is `session`."""

    def list_undelivered_messages(self, session: str) -> list[tuple[str, int]]:
        """Return the run id and the delivery id of each message to `session` whose delivery has not completed."""

    def list_user_runs(self, tenant: str) -> list[str]:
        """Return the ids of the runs that have a user's default `tenant`, or descend from a session of that user."""

    def has_blob(self, blob_id: str) -> bool:
        """Return whether every chunk of a blob is stored."""

    def is_blob_held(self, blob_id: str) -> bool:
        """Return whether a run, a state or an upload holds a blob."""

    def read_blob_chunk(self, blob_id: str, position: int) -> bytes | None:
        """Return a chunk of a blob, or `None` if it is not stored. Raises `JournalError` if it is corrupt."""

    def scrub(self) -> float | None:
        """Begin or continue to erase the bytes of all deleted data. Call it directly after `sync`.

        Returns the seconds until the next call, or `None` when the pass is finished. Raises `JournalError`.
        """

    def open_snapshot(self) -> JournalSnapshot:
        """Return a snapshot that has every synced write. Only one may be open, and `scrub` waits for it."""

    async def close(self) -> None:
        """Close the journal, discarding unsynced writes."""

    def rollback(self) -> None:
        """Discard unsynced writes."""


UpgradeCheck = Callable[[int, Journal], None]
"""Called with each shard's index and journal before a format upgrade. An exception leaves the format unchanged."""


def make_corruption_error(location: object, cause: object) -> JournalError:
    """Return the error for a journal whose stored data is invalid."""
    return JournalError(
        f"Journal {location} is corrupt: {cause}. Restore it from a backup, or move it elsewhere "
        "to start with an empty journal."
    )


def check_format(version: int, location: object) -> None:
    """Raise `JournalError` if the stored format `version` is newer than `FORMAT_VERSION`."""
    if version > FORMAT_VERSION:
        raise JournalError(
            f"Journal {location} has format {version}, and this raybus reads up to format {FORMAT_VERSION}. "
            "Upgrade raybus, or choose another journal with journal= or RAYBUS_JOURNAL."
        )


def redact_origin(origin: RunOrigin) -> RunOrigin:
    """Replace the root run's id with its hash, and `root_session` with a name that then owns the `max_spawns` count."""
    digest = blake2b(origin.root.encode(), digest_size=12).hexdigest()
    parent_run_id, separator, event_id = origin.parent.rpartition("/")
    parent = digest + separator + event_id if parent_run_id == origin.root else origin.parent
    return RunOrigin(digest, ANONYMOUS_SESSION_PREFIX + digest, parent)
