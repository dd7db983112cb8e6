"""Starts forks, and finds the sessions that were forked from a session."""

from msgspec import msgpack
from msgspec.structs import replace

from raybus.actors.broker.context import BrokerContext
from raybus.actors.broker.execution.timers import TimerService
from raybus.actors.broker.state.routing import TargetKind
from raybus.actors.errors import InvalidArgument, check_payload_size
from raybus.actors.journal.interface import FORK_CELL, STATE_CELL, JournalReader
from raybus.actors.protocol.blobs import find_blob_references
from raybus.actors.protocol.forks import ForkOrigin
from raybus.actors.protocol.plan import validate_limit_overrides
from raybus.actors.protocol.records import (
    MAX_INITIAL_COUNTER,
    BlobHoldersUpdated,
    CellsUpdated,
    Envelope,
    EventsReplayed,
    RunStarted,
)
from raybus.actors.protocol.step_records import decode_step_record
from raybus.actors.protocol.wire import StartFork
from raybus.actors.sharding import get_session_name

_KEY_PAGE_SIZE = 10_000


def start_fork(context: BrokerContext, timers: TimerService, request: StartFork) -> None:
    """Commit the states and the first events of a fork in one write, unless its run exists.

    Raises `InvalidArgument` if its session is in use, and `TooLarge` if its message exceeds `max_bytes`.
    """
    record, journal, now = request.record, context.journal, context.now
    events = (record.event, *request.join_inputs)
    has_addresses = all(join_input.to for join_input in request.join_inputs)
    if record.fork is None or not has_addresses or any(event.scope or event.answers for event in events):
        raise InvalidArgument("A fork needs a source, and events that are outside any ask. Use `run.fork`.")
    if not all(0 <= number <= MAX_INITIAL_COUNTER for event in events for number in (event.id, event.hop)):
        raise InvalidArgument(f"A forked event's id and hop must be from 0 to {MAX_INITIAL_COUNTER}. Use `run.fork`.")
    validate_limit_overrides(record.limits)
    _validate_step_records(record.fork)
    if context.find_run(record.run) is not None:
        return
    session, event = get_session_name(record.run, record.session), record.event
    owners = [owner for kind in (STATE_CELL, FORK_CELL) for owner, _ in journal.list_cell_keys(kind, (session, ""), 1)]
    if session in owners or journal.list_runs(session=session, limit=1):
        raise InvalidArgument(f"A fork needs a new session, and session={session!r} is in use. Choose another name.")
    max_bytes = context.projection.resolve_limits(record.limits).max_bytes
    if error := check_payload_size(event.topic, len(event.payload), max_bytes):
        raise error
    context.append_record(CellsUpdated(session, now, FORK_CELL, dict.fromkeys(record.fork.sessions, b"")))
    context.append_record(CellsUpdated(session, now, STATE_CELL, dict(request.states)))
    for agent, data in (*request.states.items(), ("", msgpack.encode((record, request.join_inputs)))):
        if blob_ids := sorted(filter(journal.has_blob, find_blob_references(data))):
            context.append_record(BlobHoldersUpdated(record.run, now, session, blob_ids, agent=agent))
    route = context.routing.get_route(event.topic)
    event = replace(event, to=route.addresses, flags=event.flags | route.flags, time=now)
    run = context.commit(replace(record, time=now, event=event))
    if join_inputs := _select_join_inputs(context, record, request.join_inputs, run.next_id):
        context.commit(EventsReplayed(run.id, now, join_inputs))
    timers.deadlines.schedule_deadline(run)


def _validate_step_records(origin: ForkOrigin) -> None:
    """Reject a record that does not decode. Once it is journaled, it would crash the broker after every restart."""
    for turn in origin.turns:
        for key, value in (turn.step_records | turn.keyed_steps).items():
            try:
                decode_step_record(key, value)
            except (ValueError, SyntaxError) as error:
                raise InvalidArgument(f"The fork's step {key!r:.80} is malformed: {error}. Use `run.fork`.") from None


def _select_join_inputs(
    context: BrokerContext, record: RunStarted, candidates: list[Envelope], first_id: int
) -> list[Envelope]:
    """Return those of `candidates`, each for one join, whose join the forked event can reach in the current plan."""
    targets = context.routing.find_downstream_targets([record.event.topic]) if candidates else []
    join_addresses = {target.address for target in targets if target.kind is TargetKind.JOIN}
    events = [event for event in candidates if event.to[0] in join_addresses]
    return [replace(event, id=first_id + 2 * index, time=context.now) for index, event in enumerate(events)]


def list_fork_sessions(journal: JournalReader, source_session: str) -> list[str]:
    """Return the sessions in `journal` that were forked from `source_session`."""
    sessions: list[str] = []
    after = None
    while keys := journal.list_cell_keys(FORK_CELL, after, _KEY_PAGE_SIZE):
        sessions += [session for session, source in keys if source == source_session]
        after = keys[-1]
    return sessions
