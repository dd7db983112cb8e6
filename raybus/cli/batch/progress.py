"""Progress reporting for `raybus run`, on standard error."""

import asyncio
import sys
import time
from collections import Counter

import click

from raybus.actors.text import escape_control_characters

_UPDATE_INTERVAL_SECONDS = 0.5
_UPDATES_PER_LOG_LINE = 20
"""Without a terminal, each update needs a new line, so only one in this many is printed."""


class ProgressReporter:
    """Counts results and prints progress. With `quiet`, only warnings are printed."""

    def __init__(self, *, quiet: bool) -> None:
        self.status_counts: Counter[str] = Counter()
        self.invalid_line_count = 0
        self.resumed_count = 0
        """The number of messages that matched the checkpoint of the previous batch."""
        self._quiet = quiet
        self._started_at = time.monotonic()
        self._progress_line_length = 0

    @property
    def is_successful(self) -> bool:
        """Whether every line was valid, and no run failed or was cancelled."""
        return not (self.invalid_line_count or self.status_counts["failed"] or self.status_counts["cancelled"])

    def print_warning(self, text: str) -> None:
        """Print `text` over the progress line, even with `quiet`."""
        click.echo(escape_control_characters(text).ljust(self._progress_line_length), err=True)
        self._progress_line_length = 0

    def print_info(self, text: str) -> None:
        """Print `text` over the progress line, unless `quiet` is set."""
        if not self._quiet:
            self.print_warning(text)

    def print_summary(self) -> None:
        """Print the counts and the elapsed time, unless `quiet` is set."""
        self.print_info(self._format_summary())

    async def print_periodically(self, *, is_output_terminal: bool) -> None:
        """Print the counts until cancelled. They are updated in place only if the results go elsewhere."""
        is_in_place, update_count = sys.stderr.isatty() and not is_output_terminal, 0
        self._started_at = time.monotonic()
        while not self._quiet:
            await asyncio.sleep(_UPDATE_INTERVAL_SECONDS)
            update_count += 1
            if is_in_place:
                line = self._format_summary().ljust(self._progress_line_length)
                click.echo(line + "\r", nl=False, err=True)
                self._progress_line_length = len(line)
            elif update_count % _UPDATES_PER_LOG_LINE == 0:
                self.print_summary()

    def _format_summary(self) -> str:
        counts = [f"{count:,} {status}" for status, count in self.status_counts.items()] or ["0 done"]
        if self.invalid_line_count:
            counts.append(f"{self.invalid_line_count:,} invalid line{'s' if self.invalid_line_count > 1 else ''}")
        suffix = f" ({self.resumed_count:,} matched the earlier batch)" if self.resumed_count else ""
        return f"{', '.join(counts)} in {time.monotonic() - self._started_at:.1f} s{suffix}"
