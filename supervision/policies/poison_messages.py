"""Crash attribution: identifies the event that crashes a replica, without failing the other events in flight."""

import math

from raybus.actors.broker.hooks import FailureCause
from raybus.actors.broker.state.model import Delivery

MAX_CRASH_COUNT = 3
_ISOLATION_GROUP_COUNT = 8


def split_isolation_groups(candidates: list[Delivery]) -> list[list[Delivery]]:
    """Split the deliveries that were in flight at a crash into groups, each of which is retried in isolation.

    Most crashes are not caused by an event, so after a first crash the result is empty and all candidates are retried
    normally. By the second crash, every turn that finished before the poison message has been reported, so the first
    remaining candidate gets its own group.
    """
    if len(candidates) == 1:
        return [candidates]
    if not any(candidate.crash_exposure_count for candidate in candidates):
        return []
    first_candidate, *others = sorted(candidates, key=lambda candidate: -candidate.crash_exposure_count)
    group_size = math.ceil(len(others) / _ISOLATION_GROUP_COUNT)
    return [[first_candidate], *(others[offset : offset + group_size] for offset in range(0, len(others), group_size))]


def check_crash_limit(delivery: Delivery) -> FailureCause | None:
    """Return a failure if the crash that `delivery` has just caused in isolation reaches `MAX_CRASH_COUNT`."""
    if delivery.crash_count + 1 < MAX_CRASH_COUNT:
        return None
    return FailureCause(
        "crash",
        f"The process of {delivery.target.agent.name} died {MAX_CRASH_COUNT} times while it handled only this event. "
        "Check its handler for an exit, a segmentation fault or memory exhaustion.",
    )
