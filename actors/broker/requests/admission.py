"""Admission control: starts the runs that clients publish, and blocks them while a reachable mailbox is full."""

import re
from collections import OrderedDict

from msgspec import Struct
from msgspec.structs import replace

from raybus.actors.broker.context import BrokerContext
from raybus.actors.broker.execution.timers import TimerService
from raybus.actors.broker.requests.blobs import hold_entry_blobs
from raybus.actors.broker.requests.busy_sessions import BusySessionPolicy, make_busy_error
from raybus.actors.broker.state.connection import PeerState
from raybus.actors.broker.state.fair_queue import FlowKey
from raybus.actors.broker.state.mailbox import Mailbox
from raybus.actors.broker.state.model import RunState
from raybus.actors.broker.state.occupancy import SessionKey
from raybus.actors.broker.state.payload_store import load_payload
from raybus.actors.broker.state.results import send_result
from raybus.actors.errors import Overloaded, check_payload_size, make_id_conflict_error
from raybus.actors.journal.interface import FORMAT_VERSION
from raybus.actors.protocol.plan import validate_limit_overrides
from raybus.actors.protocol.records import FLAG_UNVALIDATED, MAX_INITIAL_COUNTER, Envelope, RunStarted
from raybus.actors.protocol.run_status import TERMINAL_STATUSES
from raybus.actors.protocol.wire import ErrorResponse, StartRun, SuccessResponse
from raybus.actors.sharding import get_session_name
from raybus.actors.validation import require_optional_key, require_priority

_TRACEPARENT = re.compile(r"[0-9a-f]{2}-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}")

_Blocker = tuple[Mailbox, FlowKey | SessionKey] | bool
"""A mailbox and the load in it that blocks a request, or else whether the request's session is backlogged."""


class _BlockedSession(Struct):
    requests: OrderedDict[tuple[PeerState, int], StartRun]
    """By connection and call id, oldest first."""
    blocker: _Blocker = True


def add_result_waiter(run: RunState, peer: PeerState, call: int) -> None:
    """Respond to the request `call` of `peer` with the result of `run`, now or when the run ends."""
    if run.status in TERMINAL_STATUSES:
        send_result(peer, run, call)
    elif run.waiters is None:
        run.waiters = [(peer, call)]
    else:
        run.waiters = [*(waiter for waiter in run.waiters if waiter[0].is_connected), (peer, call)]


class AdmissionController:
    """Applies backpressure to `StartRun` requests.

    The blocked requests of a session keep their order. The session waits for one full mailbox, or for its own backlog.
    """

    def __init__(self, context: BrokerContext, timers: TimerService, busy_sessions: BusySessionPolicy) -> None:
        self._busy_sessions = busy_sessions
        self._context = context
        self._timers = timers
        self._blocked_sessions: dict[str, _BlockedSession] = {}
        self._sessions_by_request: dict[tuple[PeerState, int], str] = {}
        """The session of each blocked request, by connection and call id."""
        self._blocking_mailboxes: dict[Mailbox, None] = {}
        self._backlogged_sessions: dict[str, None] = {}
        self._last_resending_peer = 0
        """The sequence number of the latest connection on which a resent request may have overtaken its original."""

    def start_run(self, peer: PeerState, request: StartRun) -> None:
        """Start the run of `request`, or block or reject the request if there is no capacity for it."""
        is_session_blocked = request.session in self._blocked_sessions
        blocker = None if request.origin else is_session_blocked or self._find_blocker(request)
        if not blocker or (not request.is_new_id and self._context.find_run(request.run)):
            self.open_run(peer, request)
        elif request.if_busy != "queue" and (is_session_blocked or self._busy_sessions.is_busy(request)):
            self._resolve_busy_session(peer, request)
        elif not request.block:
            queue = f"The mailbox of {blocker[0].agent.name}" if blocker is not True else "The session's queue"
            _reject_request(peer, request, Overloaded(f"{queue} is full. Try again shortly."))
        else:
            session = get_session_name(request.run, request.session)
            if session not in self._blocked_sessions:
                self._blocked_sessions[session] = _BlockedSession(OrderedDict())
                self._block_session(session, blocker)
            payload = self._context.deliveries.payloads.hold_payload(request.payload)
            self._blocked_sessions[session].requests[peer, request.call] = replace(request, payload=payload)
            self._sessions_by_request[peer, request.call] = session

    def _resolve_busy_session(self, peer: PeerState, request: StartRun) -> None:
        """Handle `if_busy` without capacity. An interrupt needs none, since it replaces the session's other runs."""
        if request.if_busy == "reject":
            _reject_request(peer, request, make_busy_error())
            return
        blocked_session = self._blocked_sessions.get(request.session or "")
        for (blocked_peer, call), blocked in list(blocked_session.requests.items() if blocked_session else ()):
            self.cancel_request(blocked_peer, call)
            self.open_run(blocked_peer, replace(blocked, payload=load_payload(blocked.payload)))
        self.open_run(peer, request)

    def cancel_request(self, peer: PeerState, call: int) -> None:
        """Drop the request `call` of `peer`, if it is blocked."""
        if (session := self._sessions_by_request.pop((peer, call), None)) is None:
            return
        blocked_session = self._blocked_sessions[session]
        del blocked_session.requests[peer, call]
        if blocked_session.requests:
            return
        del self._blocked_sessions[session]
        if isinstance(blocked_session.blocker, tuple):
            mailbox, key = blocked_session.blocker
            del mailbox.blocked_sessions[key][session]
            self._remove_empty_entries(mailbox, key)
        else:
            del self._backlogged_sessions[session]

    def on_disconnect(self, peer: PeerState) -> None:
        """Drop the blocked requests of `peer`."""
        for call in [call for sender, call in self._sessions_by_request if sender is peer]:
            self.cancel_request(peer, call)

    def admit_blocked_publishes(self) -> None:
        """Start the runs of the blocked requests for which there is capacity now."""
        if not self._blocked_sessions:
            return
        is_backlogged = self._context.deliveries.session_queues.is_backlogged
        for session in [session for session in self._backlogged_sessions if not is_backlogged(session)]:
            del self._backlogged_sessions[session]
            self._admit_session(session)
        for mailbox in list(self._blocking_mailboxes):
            released_keys, mailbox.released_keys = mailbox.released_keys, {}
            for key in released_keys:
                sessions = mailbox.blocked_sessions[key]
                while sessions and not mailbox.is_blocking(key):
                    self._admit_session(sessions.popitem(last=False)[0])
                self._remove_empty_entries(mailbox, key)

    def _remove_empty_entries(self, mailbox: Mailbox, key: FlowKey | SessionKey) -> None:
        if not mailbox.blocked_sessions[key]:
            del mailbox.blocked_sessions[key]
            mailbox.released_keys.pop(key, None)
        if not mailbox.blocked_sessions:
            del self._blocking_mailboxes[mailbox]

    def _admit_session(self, session: str) -> None:
        requests = self._blocked_sessions[session].requests
        while requests:
            (peer, call), request = next(iter(requests.items()))
            if blocker := self._find_blocker(request):
                self._block_session(session, blocker)
                return
            del requests[peer, call], self._sessions_by_request[peer, call]
            self.open_run(peer, replace(request, payload=load_payload(request.payload)))
        del self._blocked_sessions[session]

    def _block_session(self, session: str, blocker: _Blocker) -> None:
        self._blocked_sessions[session].blocker = blocker
        if isinstance(blocker, tuple):
            mailbox, key = blocker
            mailbox.blocked_sessions.setdefault(key, OrderedDict())[session] = None
            self._blocking_mailboxes[mailbox] = None
        else:
            self._backlogged_sessions[session] = None

    def _find_blocker(self, request: StartRun) -> _Blocker:
        mailboxes = self._context.mailboxes
        for agent_name, is_observer in self._context.routing.find_blocking_agents(request.topic).items():
            mailbox = mailboxes[agent_name]
            if (
                (mailbox.depth or mailbox.throttled_count)
                and (key := mailbox.find_blocking_key(request.priority, request.tenant, request.session))
                # An observer's events wait in its backlog if the mailbox is full, but not if its turns are throttled.
                and (not is_observer or mailbox.is_blocked_by_throttled_turns(key))
            ):
                return mailbox, key
        return request.session is not None and self._context.deliveries.session_queues.is_backlogged(request.session)

    def open_run(self, peer: PeerState, request: StartRun) -> None:
        """Commit a new run, or match `request` to the existing run of its id, and respond."""
        context = self._context
        is_new_id = request.is_new_id and peer.sequence_number >= self._last_resending_peer
        run = None if is_new_id else context.find_run(request.run)
        if run is None:
            if not (request.is_new_id or request.origin):
                self._last_resending_peer = max(self._last_resending_peer, peer.sequence_number)
            overrides = request.limits
            has_options = overrides or request.trace or request.priority or request.hop or request.tenant is not None
            if has_options and (option_error := _check_options(request)):
                _reject_request(peer, request, option_error)
                return
            limits = context.projection.resolve_limits(overrides)
            if error := check_payload_size(request.topic, len(request.payload), limits.max_bytes):
                _reject_request(peer, request, error)
                return
            if request.if_busy == "reject" and self._busy_sessions.is_busy(request):
                _reject_request(peer, request, make_busy_error())
                return
            if request.has_blobs and (blob_error := hold_entry_blobs(context, request)):
                _reject_request(peer, request, blob_error)
                return
            if request.if_busy == "interrupt":
                self._busy_sessions.interrupt_session(request)
            if request.sender_max_hops and (limits.max_hops is None or request.sender_max_hops < limits.max_hops):
                overrides = {**(overrides or {}), "max_hops": request.sender_max_hops}
            addresses, flags, _ = context.routing.get_route(request.topic)
            flags |= FLAG_UNVALIDATED * request.is_unvalidated
            # The arguments are positional because this is the hot path.
            event = Envelope(
                1, request.topic, request.payload, addresses, context.now, request.source, 0, request.hop, flags
            )
            event.trace = request.trace
            run = context.commit(
                RunStarted(
                    request.run, context.now, event, request.session, overrides, request.origin, "", FORMAT_VERSION,
                    request.tenant, request.priority,
                )
            )  # fmt: skip
            self._timers.deadlines.schedule_deadline(run)
        elif run.session != get_session_name(request.run, request.session):
            _reject_request(peer, request, make_id_conflict_error(request.run, "session"))
            return
        elif not request.skip_payload_check and (
            run.entry_event.topic != request.topic or run.entry_event.payload != request.payload
        ):
            _reject_request(peer, request, make_id_conflict_error(request.run, "message"))
            return
        if request.wait:
            add_result_waiter(run, peer, request.call)
        else:
            peer.send_buffer.append(SuccessResponse(request.call))


def _check_options(request: StartRun) -> ValueError | None:
    """Return the error for a malformed `limits`, `tenant`, `priority`, `hop` or `trace` of `request`, if any."""
    try:
        validate_limit_overrides(request.limits)
        require_optional_key("tenant", request.tenant)
        require_priority(request.priority)
    except ValueError as error:
        return error
    if not 0 <= request.hop <= MAX_INITIAL_COUNTER:
        return ValueError(f"hop must be from 0 to {MAX_INITIAL_COUNTER}, got {request.hop}.")
    if request.trace and not _TRACEPARENT.match(request.trace):
        return ValueError(f"trace must start with a W3C traceparent, got {request.trace!r:.80}.")
    return None


def _reject_request(peer: PeerState, request: StartRun, error: Exception) -> None:
    peer.send_buffer.append(ErrorResponse.from_error(request.call, error))
