"""Restart policies: which siblings restart, how many restarts are allowed, and the delay before each."""

from collections import deque

from raybus.actors.backoff import compute_backoff

STABLE_UPTIME_SECONDS = 1.0
"""The uptime after which a child's backoff is reset."""
_MAX_BACKOFF_FACTOR = 50


def select_siblings(strategy: str, child_count: int, failed_index: int) -> range:
    """Return the indexes of the children that `strategy` restarts together with the child at `failed_index`.

    If the range contains `failed_index`, the other replicas of that child restart too.
    """
    match strategy:
        case "one_for_one":
            return range(0)
        case "one_for_all":
            return range(child_count)
        case "rest_for_one":
            return range(failed_index + 1, child_count)
    raise ValueError(f"strategy must be one_for_one, one_for_all or rest_for_one, got {strategy!r}.")


class RestartIntensity:
    """Allows `max_restarts` restarts in a sliding window of `window_seconds`, across a supervisor's children."""

    def __init__(self, max_restarts: int, window_seconds: float) -> None:
        self._max_restarts = max_restarts
        self._window_seconds = window_seconds
        self._restart_times: deque[float] = deque()

    def admit_restart(self, now: float) -> bool:
        """Record a restart at the monotonic time `now`. Return False if it exceeds the limit."""
        while self._restart_times and self._restart_times[0] <= now - self._window_seconds:
            self._restart_times.popleft()
        self._restart_times.append(now)
        return len(self._restart_times) <= self._max_restarts


class RestartBackoff:
    """The restart delays of one child: 0, then `initial_seconds`, doubling up to 50 times `initial_seconds`."""

    def __init__(self, initial_seconds: float) -> None:
        self._initial_seconds = initial_seconds
        self._failure_count = 0

    def record_failure(self, uptime_seconds: float) -> float:
        """Record a failure after `uptime_seconds`, and return the delay in seconds before the restart."""
        self._failure_count = 1 if uptime_seconds >= STABLE_UPTIME_SECONDS else self._failure_count + 1
        if self._failure_count == 1:
            return 0.0
        return compute_backoff(
            self._failure_count - 2,
            initial_seconds=self._initial_seconds,
            max_seconds=_MAX_BACKOFF_FACTOR * self._initial_seconds,
        )
