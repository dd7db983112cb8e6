"""Stores and logs recent restarts."""

import logging
from collections import Counter, deque

from raybus.actors.clock import Clock
from raybus.actors.log_throttling import WINDOW_SECONDS, LogThrottle
from raybus.actors.protocol.views import MAX_RESTART_COUNT, RestartInfo
from raybus.actors.text import truncate_middle

log = logging.getLogger("raybus")

MAX_CAUSE_LENGTH = 20_000
MAX_LINES_PER_WINDOW = 10
"""The number of restarts that are logged individually."""


class RestartHistory:
    """The last `MAX_RESTART_COUNT` restarts, oldest first in `entries`."""

    def __init__(self, clock: Clock) -> None:
        self.entries: deque[RestartInfo] = deque(maxlen=MAX_RESTART_COUNT)
        self.unstored_entries: deque[RestartInfo] = deque(maxlen=MAX_RESTART_COUNT)
        """The entries that the journal does not have yet."""
        self._clock = clock
        self._throttle = LogThrottle(clock, max_line_count=MAX_LINES_PER_WINDOW, on_window_end=self._on_window_end)
        self._logged_causes: set[str] = set()

    def record_restart(self, child: str, supervisor: str, cause: str, is_counted: bool) -> None:
        """Store the restart of `child` by `supervisor`, and log it if the throttle admits it."""
        cause = truncate_middle(cause, MAX_CAUSE_LENGTH)
        self.entries.append(RestartInfo(self._clock.utc(), child, supervisor, cause, is_counted))
        self.unstored_entries.append(self.entries[-1])
        if self._throttle.admit_line(child):
            # Within a window, a repeated traceback is reduced to its last line.
            logged_cause = cause.rpartition("\n")[2] if cause in self._logged_causes else cause
            self._logged_causes.add(cause)
            log.warning("Supervisor %r restarts %r: %s", supervisor, child, logged_cause)

    def restore_entries(self, stored_entries: list[RestartInfo]) -> None:
        """Insert the restarts from earlier starts of the app before those of this one."""
        self.entries = deque([*stored_entries, *self.entries], maxlen=MAX_RESTART_COUNT)

    def flush_log(self) -> None:
        """Log the counts of suppressed restarts now."""
        self._throttle.end_window()

    def _on_window_end(self, suppressed_counts: Counter[str]) -> None:
        self._logged_causes.clear()
        if suppressed_counts:
            top_counts = suppressed_counts.most_common(MAX_LINES_PER_WINDOW)
            summary = ", ".join(f"{child}: {count}" for child, count in top_counts)
            log.warning("%d more restarts within %g s (%s)", suppressed_counts.total(), WINDOW_SECONDS, summary)
