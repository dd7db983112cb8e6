"""Rate limiting for repeated log lines."""

from collections import Counter
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

from raybus.actors.clock import Clock, TimerHandle

KeyT = TypeVar("KeyT", bound=Hashable)

WINDOW_SECONDS = 10.0


class LogThrottle(Generic[KeyT]):
    """Allows `max_line_count` log lines per group in each window of `WINDOW_SECONDS`, and counts the rest.

    A window opens with its first line. When it closes, `on_window_end` receives the number of suppressed lines by key,
    which is empty if there were none.
    """

    def __init__(self, clock: Clock, *, max_line_count: int, on_window_end: Callable[[Counter[KeyT]], None]) -> None:
        self._clock = clock
        self._max_line_count = max_line_count
        self._on_window_end = on_window_end
        self._line_counts: Counter[Hashable] = Counter()
        self._suppressed_counts: Counter[KeyT] = Counter()
        self._timer: TimerHandle | None = None

    def admit_line(self, key: KeyT, *, group: Hashable = None) -> bool:
        """Count a line against the limit of `group`, and return whether to log it. If not, count it under `key`."""
        if self._timer is None:
            self._timer = self._clock.call_later(WINDOW_SECONDS, self.end_window)
        self._line_counts[group] += 1
        if self._line_counts[group] <= self._max_line_count:
            return True
        self._suppressed_counts[key] += 1
        return False

    def end_window(self) -> None:
        """Close the current window, if one is open. Call it at shutdown, so that no count is lost."""
        if self._timer is None:
            return
        self._timer.cancel()
        self._timer = None
        self._line_counts.clear()
        suppressed_counts, self._suppressed_counts = self._suppressed_counts, Counter()
        self._on_window_end(suppressed_counts)
