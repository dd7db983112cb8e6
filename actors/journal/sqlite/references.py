"""Finds and redacts the name of a session or a user in the records of other sessions' runs."""

from collections.abc import Iterator
from functools import cache
from zlib import crc32

from raybus.actors.journal.interface import redact_origin
from raybus.actors.journal.sqlite.reader import SqliteReader
from raybus.actors.protocol import records as r
from raybus.actors.user_keys import USER_KEY_PREFIX, find_user_tenant

RECORDS_PER_STEP = 10_000
"""Records indexed between two commits."""


def _iter_referenced_names(record: r.RunRecord) -> Iterator[str]:
    """Yield the sessions that `record` mentions, and the default tenants of the users that it mentions."""
    if type(record) is r.RunStarted and record.origin is not None:
        yield record.origin.root_session
        if user_tenant := find_user_tenant(record.origin.root_session):
            yield user_tenant
    if (tenant := getattr(record, "tenant", None)) and tenant.startswith(USER_KEY_PREFIX):
        yield tenant
    for event in getattr(record, "events", ()):
        if event.session is not None:
            yield event.session


class ReferenceIndex:
    """A temporary table from the checksum of a name to the records that mention it.

    It is filled only when a session is deleted, so it adds no cost to turns.
    """

    def __init__(self, reader: SqliteReader) -> None:
        self._reader = reader
        self._db = reader.db
        self._indexed_seq: int | None = None
        """The last record in the index, or None if the table must be rebuilt."""

    def invalidate(self) -> None:
        """Rebuild the table on its next use. Call this after a rollback."""
        self._indexed_seq = None

    def extend(self) -> bool:
        """Index up to `RECORDS_PER_STEP` new records. Return whether the index is complete."""
        if self._indexed_seq is None:
            self._db.execute(
                "CREATE TEMP TABLE IF NOT EXISTS mentions (seq INTEGER, checksum INTEGER, PRIMARY KEY (seq, checksum))"
            )
            self._db.execute("CREATE INDEX IF NOT EXISTS temp.mentions_by_checksum ON mentions (checksum)")
            self._db.execute("DELETE FROM mentions")
            self._indexed_seq = 0
        mentions, record_count, seq = [], 0, self._indexed_seq
        for seq, record in self._reader.iter_numbered_records(
            "seq > ? ORDER BY seq LIMIT ?", (self._indexed_seq, RECORDS_PER_STEP)
        ):
            record_count += 1
            mentions += [(seq, crc32(name.encode())) for name in _iter_referenced_names(record)]
        self._db.executemany("INSERT OR IGNORE INTO mentions VALUES (?, ?)", mentions)
        self._indexed_seq = seq
        return record_count < RECORDS_PER_STEP

    def remove_runs(self, run_ids_json: str) -> None:
        """Call before deleting the records of the runs in the JSON array `run_ids_json`."""
        if self._indexed_seq is None:
            return
        is_removed = "run IN (SELECT value FROM json_each(?))"
        self._db.execute(
            f"DELETE FROM mentions WHERE seq IN (SELECT seq FROM records WHERE {is_removed})", [run_ids_json]
        )
        # SQLite reuses the numbers above the highest that remains.
        query = f"SELECT seq FROM records WHERE NOT {is_removed} ORDER BY seq DESC LIMIT 1"
        remaining = self._db.execute(query, [run_ids_json]).fetchall()
        self._indexed_seq = min(self._indexed_seq, remaining[0][0] if remaining else 0)

    def _iter_mentions(self, name: str) -> Iterator[tuple[int, r.RunRecord]]:
        """Yield the number and the content of each record that mentions `name`, or a name with the same checksum."""
        while not self.extend():
            pass
        query = "SELECT seq FROM mentions WHERE checksum = ? ORDER BY seq"
        for seq_row in self._db.execute(query, [crc32(name.encode())]).fetchall():
            ((seq, record),) = self._reader.iter_numbered_records("seq = ?", seq_row)
            yield seq, record

    def list_undelivered_messages(self, session: str) -> list[tuple[str, int]]:
        """As `Journal.list_undelivered_messages`."""
        list_finished_deliveries = cache(self._list_finished_deliveries)
        return [
            (record.run, event.id + 1)
            for _, record in self._iter_mentions(session)
            for event in getattr(record, "events", ())
            if event.session == session
            and (finished_ids := list_finished_deliveries(record.run)) is not None
            and event.id + 1 not in finished_ids
        ]

    def find_user_redactions(self, tenant: str, pseudonym: str) -> Iterator[tuple[int, r.RunRecord]]:
        """Yield the number and the redacted form of each record that names the user whose default is `tenant`."""
        for seq, record in self._iter_mentions(tenant):
            is_changed = False
            if isinstance(record, r.RunStarted | r.UsageRecorded) and record.tenant == tenant:
                record.tenant, is_changed = pseudonym, True
            if (
                type(record) is r.RunStarted
                and record.origin
                and find_user_tenant(record.origin.root_session) == tenant
            ):
                record.origin, is_changed = redact_origin(record.origin), True
            if is_changed:
                yield seq, record

    def find_redactions(self, session: str) -> Iterator[tuple[int, r.RunRecord]]:
        """Yield the number and the redacted form of each record from which `session` can be removed."""
        run_id, finished_ids = None, None
        for seq, record in self._iter_mentions(session):
            is_changed = False
            if type(record) is r.RunStarted and record.origin and record.origin.root_session == session:
                record.origin, is_changed = redact_origin(record.origin), True
            for event in getattr(record, "events", ()):
                if event.session == session:
                    if run_id != record.run:
                        run_id, finished_ids = record.run, self._list_finished_deliveries(record.run)
                    if finished_ids is None or event.id + 1 in finished_ids:
                        event.session, event.payload, is_changed = None, b"{}", True
            if is_changed:
                yield seq, record

    def _list_finished_deliveries(self, run_id: str) -> set[int] | None:
        """Return the deliveries that can never run again, or None for all of them, in a cancelled run."""
        if self._reader.list_runs(id=run_id, status="cancelled"):
            return None
        return self.list_completed_deliveries(run_id)

    def list_completed_deliveries(self, run_id: str) -> set[int]:
        """Return the deliveries of a run that have committed, and have not been reopened since."""
        completed_ids: set[int] = set()
        for _, record in self._reader.iter_numbered_records("run = ? ORDER BY seq", (run_id,)):
            if type(record) is r.DeliveryCompleted:
                completed_ids.add(record.delivery)
            elif type(record) is r.Reopened:
                completed_ids.difference_update(record.reruns)
        return completed_ids
