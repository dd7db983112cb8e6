"""Finds the app that a command targets: a running app, or else the journal of a stopped one."""

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import click

from raybus.actors.errors import NotFound
from raybus.actors.journal.location import get_data_directory, is_directory_location, resolve_location
from raybus.actors.journal.sqlite.directory import is_locked, is_locked_locally, list_shard_paths
from raybus.actors.text import escape_control_characters
from raybus.actors.validation import require_name, suggest_closest
from raybus.reports.journal_source import JournalSource, open_journal_source

if TYPE_CHECKING:
    from raybus.client.system import System

AccessMode = Literal["journal", "prefer_running", "require_running"]
"""A command reads only the journal, or reads more if the app is running, or requires a running app."""


async def _list_running_apps(address: str | None) -> list[str]:
    """Return the names of the running apps. Importing Ray takes a second, so skip it if no cluster can be joined."""
    import psutil

    has_address = address or os.environ.get("RAY_ADDRESS")
    process_names = (process.info["name"] for process in psutil.process_iter(["name"]))
    if not (has_address or any(name in ("raylet", "raylet.exe") for name in process_names)):
        return []
    from raybus.cluster.client import discovery

    return await asyncio.to_thread(discovery.list_running_apps, address)


def _require_single_app(app_names: list[str], state: Literal["running", "stored"]) -> str:
    if len(app_names) > 1:
        raise click.UsageError(
            f"Several apps are {state}: {', '.join(app_names)}. Choose one with --app or RAYBUS_APP."
        )
    return app_names[0]


def _describe_not_running(app_name: str | None) -> str:
    return f"The app {app_name!r} is not running" if app_name else "No app is running"


def _select_stored_app(app_name: str | None) -> str:
    """Return the name of the target app, among those with a journal in the default location. Raises `NotFound`."""
    data_directory = get_data_directory()
    if os.environ.get("RAYBUS_JOURNAL") or (app_name and (data_directory / app_name).exists()):
        return app_name or ""
    stored_names = sorted(path.name for path in data_directory.glob("*") if list_shard_paths(str(path)))
    prefix = f"{_describe_not_running(app_name)}, and {data_directory} has no journal"
    journal_hint = "Specify another directory with --journal."
    if not stored_names:
        raise NotFound(f"{prefix}. {journal_hint}")
    if app_name:
        hint = suggest_closest(app_name, stored_names) or f" Stored apps: {', '.join(stored_names)}. {journal_hint}"
        raise NotFound(f"{prefix} for it.{hint}")
    return _require_single_app(stored_names, "stored")


def _find_local_live_journal(app_name: str | None, journal: str | None, address: str | None) -> str | None:
    """Return the journal directory of the target app, if its lock shows that the app runs on this machine."""
    if address and not journal:
        return None
    if app_name or journal or os.environ.get("RAYBUS_JOURNAL"):
        locations = [resolve_location(app_name or "", journal)]
    else:
        locations = [str(path) for path in sorted(get_data_directory().glob("*"))]
    locked_directories = {
        Path(location).name: location
        for location in locations
        if is_directory_location(location) and is_locked_locally(Path(location))
    }
    return locked_directories[_require_single_app(list(locked_directories), "running")] if locked_directories else None


@asynccontextmanager
async def open_app(
    *, app_name: str | None, journal: str | None, address: str | None, access_mode: AccessMode
) -> AsyncIterator["System | JournalSource"]:
    """Open the target app for the duration of the context.

    An explicit `journal` identifies the app, regardless of which other apps are running.
    Raises `NotFound` if no app matches, and `click.UsageError` if several do.
    """
    if app_name is not None:
        require_name("an app", app_name)
    if access_mode == "journal" and (location := _find_local_live_journal(app_name, journal, address)):
        with open_journal_source(location, is_live=True) as source:
            if app_name in (None, (await source.get_plan()).app):
                yield source
                return
    running_names = [] if journal and is_directory_location(journal) else await _list_running_apps(address)
    if not (app_name in running_names if app_name else running_names):
        if access_mode == "require_running" and not journal:
            running_list = f" Running apps: {', '.join(running_names)}." if running_names else ""
            raise NotFound(
                f"{_describe_not_running(app_name)}, and this command requires a running app. "
                f"Start it with `raybus serve FILE`.{running_list}"
            )
        location = resolve_location((app_name or "") if journal else _select_stored_app(app_name), journal)
        is_live = is_directory_location(location) and is_locked(Path(location))
        with open_journal_source(location, is_live=is_live) as source:
            stored_name = (await source.get_plan()).app
            if app_name not in (None, stored_name):
                raise NotFound(f"The journal {location} belongs to the app {stored_name!r}, not to {app_name!r}.")
            if not (is_live and journal and stored_name in await _list_running_apps(address)):
                if access_mode != "require_running":
                    state = "is unreachable" if is_live else "is not running"
                    notice = f"The app {stored_name!r} {state}. Reading its journal, {location}."
                    click.echo(escape_control_characters(notice), err=True)
                if access_mode == "journal":
                    yield source
                    return
                from raybus.offline import open_stopped_system

                async with open_stopped_system(source) as system:
                    yield system
                return
            app_name = stored_name
    from raybus.app import connect

    async with connect(app_name or _require_single_app(running_names, "running"), address) as connected_system:
        yield connected_system
