"""Lets a turn overtake the prefetched turns of a lower priority, or of a tenant that fills the replica's queue."""

from collections import deque

from raybus.actors.replica.turn import Turn

_MAX_OVERTAKES_BY_PRIORITY = 9
_MAX_OVERTAKES_BY_TENANT = 1
"""How often one queued turn is overtaken, so that its priority or its tenant keeps its share."""


def insert_turn(queue: deque[Turn], turn: Turn) -> None:
    """Add `turn` to a `queue` whose last turn has another priority or tenant."""
    priority, last = turn.request.priority, queue[-1].request
    if priority > last.priority or (
        priority == last.priority and queue[-min(len(queue), 2)].request.tenant == last.tenant
    ):
        for index, queued in enumerate(queue):
            if queued.request.priority < priority:
                max_overtakes = _MAX_OVERTAKES_BY_PRIORITY
            elif queued.request.priority == priority == last.priority and queued.request.tenant == last.tenant:
                max_overtakes = _MAX_OVERTAKES_BY_TENANT
            else:
                continue
            if queued.overtake_count < max_overtakes:
                queued.overtake_count += 1
                queue.insert(index, turn)
                return
    queue.append(turn)
