"""Execution order within a session: one queue for each agent in each session."""

from collections import OrderedDict, deque
from itertools import chain

from raybus.actors.broker.state.model import Delivery, SessionQueue
from raybus.actors.protocol.run_status import WAITING

MAX_SESSION_BACKLOG = 1_000
"""The number of runs that a session may have queued at one agent before its external publishes block."""
_OBSERVER_GROUP = ""
_OBSERVER_DELIVERIES_PER_RUN = 10
"""The number of queued observer deliveries that count as one run towards `MAX_SESSION_BACKLOG`."""


def _get_group(delivery: Delivery) -> str:
    return _OBSERVER_GROUP if delivery.target.is_observer else delivery.run.id


class SessionQueues:
    """Decides which deliveries may run. The caller moves them to their mailboxes."""

    def __init__(self) -> None:
        self._queues: dict[tuple[str, str], SessionQueue] = {}
        self._backlogged_queues: dict[str, set[SessionQueue]] = {}

    def __len__(self) -> int:
        return len(self._queues)

    def __contains__(self, key: tuple[str, str]) -> bool:
        return key in self._queues

    def has_handler_deliveries(self, key: tuple[str, str]) -> bool:
        """Return whether the existing queue `key` has a delivery that is not for an observer."""
        queue = self._queues[key]
        return any(group != _OBSERVER_GROUP for group in chain([queue.active_group], queue.waiting or ()))

    def is_backlogged(self, session: str) -> bool:
        """Return whether a queue of `session` has reached `MAX_SESSION_BACKLOG`."""
        return session in self._backlogged_queues

    def add_delivery(self, delivery: Delivery) -> bool:
        """Append `delivery` to its queue. Return whether it may run now."""
        target, group = delivery.target, _get_group(delivery)
        key = (target.queue_name, delivery.run.session)
        queue = self._queues.get(key)
        if queue is None:
            delivery.session_queue = self._queues[key] = SessionQueue(key, group, target.is_exclusive, {delivery: None})
            return True
        delivery.session_queue = queue
        if next(iter(queue.active)).run.status == WAITING:
            delivery.run.is_blocked = True
        if queue.waiting is None:
            queue.waiting = OrderedDict()
        queue.waiting.setdefault(group, deque()).append(delivery)
        return bool(self._activate_waiting(queue))  # An append unblocks no other delivery.

    def remove_delivery(self, delivery: Delivery, queue: SessionQueue) -> list[Delivery] | None:
        """Remove `delivery` from `queue`. Return the deliveries that this unblocks."""
        delivery.session_queue = None
        if delivery in queue.active:
            del queue.active[delivery]
        elif queue.waiting:
            group = _get_group(delivery)
            queue.waiting[group].remove(delivery)
            if not queue.waiting[group]:
                del queue.waiting[group]
        unblocked = None if queue.waiting is None else self._activate_waiting(queue)
        if not queue.active:
            del self._queues[queue.key]
        return unblocked

    def _activate_waiting(self, queue: SessionQueue) -> list[Delivery]:
        """Move the deliveries that may run to `queue.active` and return them. Update the session's backlog."""
        waiting = queue.waiting
        assert waiting is not None
        activated = []
        if waiting and not queue.active and queue.active_group not in waiting:
            queue.active_group = next(iter(waiting))
        if candidates := waiting.get(queue.active_group):
            while candidates and not (queue.active and (queue.is_exclusive or candidates[0].target.is_exclusive)):
                delivery = candidates.popleft()
                queue.active[delivery] = None
                queue.is_exclusive = delivery.target.is_exclusive
                activated.append(delivery)
            if not candidates:
                del waiting[queue.active_group]
        session = queue.key[1]
        if _OBSERVER_GROUP in waiting:
            backlog = len(waiting[_OBSERVER_GROUP]) // _OBSERVER_DELIVERIES_PER_RUN
        else:
            backlog = len(waiting)
        if backlog >= MAX_SESSION_BACKLOG:
            self._backlogged_queues.setdefault(session, set()).add(queue)
        elif backlogged_queues := self._backlogged_queues.get(session):
            backlogged_queues.discard(queue)
            if not backlogged_queues:
                del self._backlogged_queues[session]
        return activated
