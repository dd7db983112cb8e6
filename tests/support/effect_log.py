"""Records side effects in files, which survive a killed process."""

import asyncio
from pathlib import Path

from tests.support.polling import wait_until


class EffectLog:
    """Append-only lists of lines, one file in `directory` for each name. Any process can read and append."""

    def __init__(self, directory):
        self.directory = Path(directory)
        self._polling_tasks = {}

    def append(self, name, text=""):
        with open(self.directory / name, "a") as file:
            file.write(f"{text}\n")

    def read_lines(self, name):
        path = self.directory / name
        return path.read_text().splitlines() if path.exists() else []

    def count(self, name):
        return len(self.read_lines(name))

    async def wait_for_count(self, name, count=1):
        await wait_until(lambda: self.count(name) >= count, timeout=60)

    async def wait_for_signal(self, name):
        """Wait until `name` has an entry. Concurrent callers share one polling task."""
        if name not in self._polling_tasks:
            self._polling_tasks[name] = asyncio.ensure_future(wait_until(lambda: self.count(name), timeout=180))
        await asyncio.shield(self._polling_tasks[name])
