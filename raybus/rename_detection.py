"""Detects a renamed app. A default journal is located by app name, so a rename would silently start a new one."""

import logging
import sqlite3
from contextlib import suppress
from pathlib import Path

from raybus.actors.errors import RaybusError
from raybus.actors.journal.location import get_data_directory
from raybus.actors.journal.sqlite import manifest
from raybus.actors.journal.sqlite.directory import is_locked
from raybus.actors.protocol.plan import Plan
from raybus.reports import journal_source

log = logging.getLogger("raybus")


async def warn_if_renamed(plan: Plan, location: str) -> None:
    """If `location` is a new default journal, warn of each stopped app that has the same agents, and runs or state."""
    new_directory = Path(location)
    if new_directory.parent != get_data_directory() or new_directory.exists():
        return
    agent_names = {agent.name for agent in plan.agents}
    for directory in sorted(new_directory.parent.glob("*/")):
        # An error in another app's journal must not prevent this app from starting.
        with (
            suppress(RaybusError, OSError, ValueError, sqlite3.Error),
            journal_source.open_journal_source(str(directory)) as source,
        ):
            old_plan = await source.get_plan()
            if {agent.name for agent in old_plan.agents} != agent_names or is_locked(directory):
                continue
            run_count = sum(reader.get_stats().run_count for reader in source.shard_readers)
            if run_count or any(reader.has_named_state() for reader in source.shard_readers):
                log.warning(
                    "%r starts on a new journal, and %r, which has the same agents, has %s. If you renamed the app, "
                    "take over its runs and state: stop it, replace %s with %s, and change the name in %s there.",
                    plan.app,
                    old_plan.app,
                    f"{run_count:,} open run{'s' * (run_count > 1)}" if run_count else "stored state",
                    new_directory,
                    directory,
                    manifest.MANIFEST_FILE_NAME,
                )
