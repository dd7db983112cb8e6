"""Resolves `journal=` to a location, and builds the messages about a location that all backends share."""

import logging
import os
import re
import socket
import sys
from pathlib import Path

import platformdirs

from raybus.actors.errors import JournalError
from raybus.actors.journal.interface import FORMAT_VERSION
from raybus.actors.text import escape_control_characters

log = logging.getLogger("raybus")

MEMORY = "memory"
JOB_DIRECTORY_PATTERN = re.compile(r".*/runtime_resources/working_dir_files/[^/]+/*")


class JournalLockedError(JournalError):
    """Another system owns the journal."""


class OwnershipLostError(JournalError):
    """Another system has taken the journal over from this one."""


def get_data_directory() -> Path:
    """Return the default parent directory of journals."""
    return platformdirs.user_data_path("raybus")


def resolve_location(app: str, journal: str | os.PathLike[str] | None) -> str:
    """Return `MEMORY`, a server URL or an absolute directory path. Raise `JournalError` if `journal` is empty.

    If `journal` is `None`, this uses `RAYBUS_JOURNAL`, or else the directory named `app` in the data directory.
    """
    if journal is None:
        journal = os.environ.get("RAYBUS_JOURNAL") or get_data_directory() / app
    if not journal:
        raise JournalError('journal="" is an empty string. Pass a directory, "memory" or a URL, or omit it.')
    if isinstance(journal, str) and not is_directory_location(journal):
        return journal
    directory = str(Path(journal).expanduser().absolute())
    if job_match := JOB_DIRECTORY_PATTERN.match(directory):
        directory = str(get_data_directory() / ".jobs" / app / directory[job_match.end() :])
        log.warning("Ray deletes a job's working directory, so journal=%r is stored in %s.", str(journal), directory)
    return directory


def is_directory_location(location: str) -> bool:
    """Return whether `location` is a path, and not `MEMORY` or a server URL."""
    return location != MEMORY and "://" not in location


def describe_owner(app: str) -> str:
    """Describe this process as the owner of a journal's lock. The text ends with the host name."""
    script = Path(sys.argv[0]).name if sys.argv else "python"
    return f"the app {app!r} in {script!r}, process {os.getpid()} on {socket.gethostname()}"


def make_locked_error(location: object, owner: str, app: str) -> JournalLockedError:
    """Return the error for a start of `app` on a journal that `owner` has locked."""
    return JournalLockedError(
        f"Journal {location} is locked by {escape_control_characters(owner)}. Stop that system, connect to it with "
        f"raybus.connect({app!r}), wait for it with standby=True, or give this one its own journal with journal= or "
        "RAYBUS_JOURNAL."
    )


def log_upgrade(location: object, stored_format: int) -> None:
    """Warn that the journal is being upgraded from `stored_format`."""
    log.warning(
        "Upgrading journal %s from format %d to %d. Earlier releases cannot open it.",
        location, stored_format, FORMAT_VERSION,
    )  # fmt: skip


def log_resharding(location: object, stored_shard_count: int, shard_count: int) -> None:
    """Warn that the journal is being resharded."""
    log.warning("Resharding journal %s from shards=%d to shards=%d.", location, stored_shard_count, shard_count)
