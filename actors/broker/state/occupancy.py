"""Decides whose publishes a full mailbox blocks."""

from typing import Final

from msgspec import Struct

from raybus.actors.broker.state.fair_queue import FlowKey
from raybus.actors.broker.state.model import Delivery

MAX_MAILBOX_BYTES: Final = 256 * 2**20
"""A mailbox with this many payload bytes is full, regardless of its depth."""
_MIN_FILLING_SESSIONS = 10
"""One session counts for at most the capacity divided by this, so that it cannot block other sessions."""

SessionKey = tuple[int, str | None, str]
"""A priority, a tenant and a session."""


class _Load(Struct, gc=False):
    count: int = 0
    size_bytes: int = 0


class Occupancy:
    """The count and size of a set of deliveries by flow and by session, against `capacity` deliveries."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._sessions: dict[SessionKey, _Load] = {}
        self._flows: dict[FlowKey, _Load] = {}
        self._total = _Load()
        """This and `_flows` sum the capped loads of sessions."""

    def set_capacity(self, capacity: int) -> None:
        """Change the capacity, on which the capped count of each session depends."""
        self._capacity = capacity
        for load in (self._total, *self._flows.values()):
            load.count = 0
        for (priority, tenant, _), session in self._sessions.items():
            count = self._cap_load(session)[0]
            self._flows[priority, tenant].count += count
            self._total.count += count

    def update(self, delivery: Delivery, change: int) -> None:
        """Add `delivery` if `change` is 1, and remove it if `change` is -1."""
        run = delivery.run
        flow_key, session_key = (run.priority, run.tenant), (run.priority, run.tenant, run.session)
        session = self._sessions.get(session_key) or self._sessions.setdefault(session_key, _Load())
        flow = self._flows.get(flow_key) or self._flows.setdefault(flow_key, _Load())
        previous_count, previous_bytes = self._cap_load(session)
        session.count += change
        session.size_bytes += change * len(delivery.event.payload)
        count, size_bytes = self._cap_load(session)
        for load in (flow, self._total):
            load.count += count - previous_count
            load.size_bytes += size_bytes - previous_bytes
        if not session.count:
            del self._sessions[session_key]
        if not flow.count:
            del self._flows[flow_key]

    def is_blocking(self, key: FlowKey | SessionKey) -> bool:
        """Return whether a session fills the capacity alone, or a flow has its equal share of a filled capacity."""
        if len(key) == 3:
            session = self._sessions.get(key)
            return session is not None and (session.count >= self._capacity or session.size_bytes >= MAX_MAILBOX_BYTES)
        flow, total, flow_count = self._flows.get(key), self._total, len(self._flows)
        return flow is not None and (
            min(total.count, flow.count * flow_count) >= self._capacity
            or min(total.size_bytes, flow.size_bytes * flow_count) >= MAX_MAILBOX_BYTES
        )

    def _cap_load(self, session: _Load) -> tuple[int, int]:
        """Return the count and the bytes with which `session` counts, which are at least those of one delivery."""
        if session.count <= 1:
            return session.count, session.size_bytes
        max_bytes = max(-(-MAX_MAILBOX_BYTES // _MIN_FILLING_SESSIONS), session.size_bytes // session.count)
        return min(session.count, -(-self._capacity // _MIN_FILLING_SESSIONS)), min(session.size_bytes, max_bytes)
