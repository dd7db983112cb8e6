"""Reads a shard's states and open events in pages that are small enough not to delay its turns."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

from msgspec.structs import replace

from raybus.actors.broker.state.model import RunState
from raybus.actors.broker.state.payload_store import load_event
from raybus.actors.broker.state.projection import RunProjection
from raybus.actors.broker.state.routing import TargetKind
from raybus.actors.errors import JournalError
from raybus.actors.journal.interface import STATE_CELL, JournalReader
from raybus.actors.journal.state_versions import read_state
from raybus.actors.protocol import wire
from raybus.actors.protocol.addresses import OUTBOX_AGENT
from raybus.actors.protocol.run_status import TERMINAL_STATUSES, WAITING
from raybus.actors.protocol.stored_work import OpenEvent, OpenEventPage, StatePage, StoredState
from raybus.actors.sharding import ANONYMOUS_SESSION_PREFIX

_MAX_PAGE_STATES = 500
_MAX_PAGE_RUNS = 100
_MAX_PAGE_EVENTS = 2_000
_MAX_PAGE_BYTES = 2**20


def read_state_page(journal: JournalReader, query: wire.ListStoredStates) -> StatePage:
    """Leave out the states that no turn can load: those of ended runs without a named session, and corrupt ones."""
    keys, states, size_bytes = journal.list_cell_keys(STATE_CELL, query.cursor, _MAX_PAGE_STATES), [], 0
    for session, agent in keys:
        if session.startswith(ANONYMOUS_SESSION_PREFIX):
            rows = journal.list_runs(id=session.removeprefix(ANONYMOUS_SESSION_PREFIX))
            if not rows or rows[0].status in TERMINAL_STATUSES:
                continue
        with suppress(JournalError):
            data = read_state(journal, session, agent) or b""
            states.append(StoredState(session, agent, data))
            if (size_bytes := size_bytes + len(data)) >= _MAX_PAGE_BYTES:
                return StatePage(states, (session, agent))
    return StatePage(states, keys[-1] if len(keys) == _MAX_PAGE_STATES else None)


def _iter_open_events(run: RunState) -> Iterator[OpenEvent]:
    is_waiting = run.status == WAITING
    for delivery in (*run.list_pending_deliveries(), *run.observer_deliveries.values()):
        target = delivery.target
        is_unrouted_yet = target.kind is TargetKind.TIMER or target.agent_name == OUTBOX_AGENT
        for part in delivery.parts or [delivery]:
            if is_unrouted_yet:
                yield OpenEvent(run.id, run.session, "timer", "", part.event, is_waiting)
            elif target.kind is TargetKind.HUMAN:
                yield OpenEvent(run.id, run.session, "request", target.address, part.event, is_waiting)
            else:
                yield OpenEvent(run.id, run.session, "event", target.address, part.event, is_waiting)
        for ask in (delivery.asks or {}).values():
            if ask.reply is not None:
                yield OpenEvent(run.id, run.session, "reply", target.address, ask.reply, is_waiting)


def read_open_event_page(
    projection: RunProjection, journal: JournalReader, query: wire.ListOpenEvents
) -> OpenEventPage:
    """A passivated run is replayed into a separate projection, and so stays passivated."""
    before_row_id, skipped_count = query.cursor or (None, 0)
    rows = journal.list_runs(status=query.status, before_row_id=before_row_id, limit=_MAX_PAGE_RUNS)
    events: list[OpenEvent] = []
    size_bytes = 0
    for row in rows:
        if (run := projection.runs.get(row.id)) is None:
            copy = RunProjection(projection.routing)
            copy.replay_records(journal.iter_records(row.id), journal.location)
            run = copy.runs[row.id]
        first_index = skipped_count if row.row_id + 1 == before_row_id else 0
        for index, open_event in islice(enumerate(_iter_open_events(run)), first_index, None):
            if len(events) == _MAX_PAGE_EVENTS or size_bytes >= _MAX_PAGE_BYTES:
                return OpenEventPage(events, (row.row_id + 1, index))
            events.append(replace(open_event, event=load_event(open_event.event)))
            size_bytes += len(open_event.event.payload)
    return OpenEventPage(events, (rows[-1].row_id, 0) if len(rows) == _MAX_PAGE_RUNS else None)
