"""Selects the dead letters to retry or discard. A discarded one has no row in the journal's `letters` table."""

from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from raybus.actors.broker.execution import dead_letters
from raybus.actors.broker.state.model import Delivery, RunState
from raybus.actors.journal.interface import JournalReader
from raybus.actors.protocol.dead_letter_selection import DeadLetterFilter, DeadLetterMatches
from raybus.actors.protocol.records import RunRetried
from raybus.actors.protocol.run_status import CANCELLED
from raybus.actors.protocol.wire import MatchDeadLetters

_PAGE_SIZE = 500
"""The rows that one query scans, which bounds its delay to turns."""


def match_dead_letters(journal: JournalReader, query: MatchDeadLetters, now: float) -> DeadLetterMatches:
    """Return the matches in the page that follows `query.after_row_id`."""
    keys = journal.scan_dead_letters(query.filter, query.after_row_id, _PAGE_SIZE)
    ids_by_run: dict[str, list[int]] = {}
    for key in keys:
        if key.is_match:
            ids_by_run.setdefault(key.run, []).append(key.id)
    return DeadLetterMatches(ids_by_run, keys[-1].row_id if len(keys) == _PAGE_SIZE else None, now)


def find_retry(journal: JournalReader, run_id: str, token: str) -> RunRetried | None:
    """Return the run's retry that has the idempotency token `token`, if any."""
    records = journal.iter_records(run_id)
    return next((record for record in records if isinstance(record, RunRetried) and record.token == token), None)


def select_for_retry(
    journal: JournalReader, run: RunState, dead_letter_filter: DeadLetterFilter
) -> tuple[tuple[int, ...], int]:
    """Return the ids of the dead letters of `run` to reopen, and how many of them match `dead_letter_filter`.

    The others depend on a match: those of incomplete joins, those that hold a turn that asked for it, and the handled
    ones that ended an ask of a retried turn.
    """
    run_filter = replace(dead_letter_filter, run=run.id)
    is_match_by_id = {key.id: key.is_match for key in journal.scan_dead_letters(run_filter, 0, None)}
    candidates = {
        dead_letter_id: deliveries
        for dead_letter_id, deliveries in run.retryable_deliveries.items()
        if dead_letter_id in is_match_by_id
        and (run.status != CANCELLED or run.dead_letters[dead_letter_id].is_observer)
    }
    selected_ids = {dead_letter_id for dead_letter_id in candidates if is_match_by_id[dead_letter_id]}
    match_count = len(selected_ids)
    if pending_ids := [entry_id for entry_id in selected_ids if not run.dead_letters[entry_id].is_observer]:
        pending_ids += (entry_id for entry_id in candidates if run.dead_letters[entry_id].reason == "join")
        ids_by_delivery = {delivery: entry_id for entry_id, group in candidates.items() for delivery in group}
        selected_ids.update(pending_ids)
        while pending_ids:
            entry_id = pending_ids.pop()
            # A `no_reply` dead letter has the id of its ask.
            for asker in _iter_askers(run, [entry_id, *(delivery.event.scope for delivery in candidates[entry_id])]):
                if (asker_entry_id := ids_by_delivery.get(asker)) and asker_entry_id not in selected_ids:
                    selected_ids.add(asker_entry_id)
                    pending_ids.append(asker_entry_id)
    unhandled_ids = [dead_letter_id for dead_letter_id in candidates if dead_letter_id in selected_ids]
    deliveries = [delivery for dead_letter_id in unhandled_ids for delivery in candidates[dead_letter_id]]
    return (*unhandled_ids, *dead_letters.find_caught_dead_letters(run, deliveries)), match_count


def _iter_askers(run: RunState, scope_ids: Iterable[int]) -> Iterator[Delivery]:
    for scope_id in set(scope_ids):
        scope = run.scopes.get(scope_id)
        while scope is not None:
            yield scope.asker
            scope = scope.parent
