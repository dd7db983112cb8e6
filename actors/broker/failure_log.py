"""Logs failed deliveries, throttled by agent and failure reason."""

import logging
from collections import Counter
from collections.abc import Iterable

from raybus.actors.broker.hooks import FailureLogEntry
from raybus.actors.clock import Clock
from raybus.actors.log_throttling import LogThrottle
from raybus.actors.text import escape_control_characters

log = logging.getLogger("raybus")

_MAX_LINES_PER_WINDOW = 3
"""The number of failures with the same agent and reason that are logged individually."""


class FailureLogger:
    """Logs the first failures of each agent and reason in full, and the rest as a count."""

    def __init__(self, clock: Clock) -> None:
        self._throttle = LogThrottle(clock, max_line_count=_MAX_LINES_PER_WINDOW, on_window_end=_log_summary)

    def log_failures(self, entries: Iterable[FailureLogEntry]) -> None:
        """Log each of `entries` that the throttle admits."""
        for run_id, agent, topic, reason, detail in entries:
            if self._throttle.admit_line((agent, reason), group=(agent, reason)):
                log.error(
                    "%s failed on %r (%s) in run %r: %s",
                    agent or "An event",
                    topic,
                    reason,
                    run_id,
                    escape_control_characters(detail),
                )

    def flush(self) -> None:
        """Log the counts of suppressed failures now."""
        self._throttle.end_window()


def _log_summary(suppressed_counts: Counter[tuple[str, str]]) -> None:
    for (agent, reason), count in suppressed_counts.items():
        log.error("%s failed %d more times (%s). The dead letters list each failure.", agent, count, reason)
