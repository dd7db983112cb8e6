"""Computes an agent's replica count from samples of its backlog."""

import math

SCALE_UP_SAMPLE_COUNT = 2
"""The number of consecutive samples that must require more replicas before scaling up."""
SCALE_DOWN_SAMPLE_COUNT = 30
"""The number of consecutive samples that must require fewer replicas before scaling down."""


class AutoscalingPolicy:
    """The scaling state of one agent."""

    def __init__(self) -> None:
        self._overload_sample_count = 0
        self._underload_samples: list[int] = []

    def compute_replica_count(self, *, current_count: int, queued_count: int, busy_count: int, concurrency: int) -> int:
        """Record one sample of queued and busy turns, and return the desired replica count.

        Scaling up at most doubles `current_count`. Scaling down selects the highest count that a sample required.
        """
        required_count = math.ceil((queued_count + busy_count) / concurrency)
        self._overload_sample_count = self._overload_sample_count + 1 if required_count > current_count else 0
        self._underload_samples = [*self._underload_samples, required_count] if required_count < current_count else []
        if self._overload_sample_count >= SCALE_UP_SAMPLE_COUNT:
            self._overload_sample_count = 0
            return min(required_count, max(1, 2 * current_count))
        if len(self._underload_samples) >= SCALE_DOWN_SAMPLE_COUNT:
            peak_count, self._underload_samples = max(self._underload_samples), []
            return peak_count
        return current_count
