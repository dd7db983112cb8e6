"""Reads the exit status of a process that is not a child, which Ray does not report. It needs Linux 6.15 or later."""

import asyncio
import contextlib
import fcntl
import os
import signal
import struct
import sys
import weakref
from pathlib import Path

_PIDFD_GET_INFO = 0xC040FF0B
_PIDFD_INFO_EXIT = 1 << 3
_PIDFD_INFO = struct.Struct("Q52xi")
"""The `mask` and the `exit_code` of Linux's `struct pidfd_info`."""
_POLL_SECONDS = 0.005
_MAX_POLL_COUNT = 50
"""The status appears when Ray reaps the process, which can be just after it reports the death."""


def get_pid_namespace() -> str:
    """Return a value that two processes share if their pids mean the same, or an empty string if it is unknown."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text() + os.readlink("/proc/self/ns/pid")
    except OSError:
        return ""


class ExitStatusReader:
    """Holds a pidfd of the live process `pid`, if that is in this process's `pid_namespace`."""

    def __init__(self, pid: int, pid_namespace: str) -> None:
        self._pidfd: int | None = None
        if sys.platform == "linux" and pid_namespace and pid_namespace == get_pid_namespace():
            with contextlib.suppress(OSError, AttributeError):  # Some builds of Python lack `pidfd_open`.
                self._pidfd = os.pidfd_open(pid)
                weakref.finalize(self, os.close, self._pidfd)

    async def describe_exit(self) -> str | None:
        """Return the signal or the exit code that ended the process, as a clause, or `None` if it is unknown."""
        if self._pidfd is None:
            return None
        for _ in range(_MAX_POLL_COUNT):
            try:
                info = fcntl.ioctl(self._pidfd, _PIDFD_GET_INFO, _PIDFD_INFO.pack(_PIDFD_INFO_EXIT, 0))
            except OSError:
                return None
            mask, wait_status = _PIDFD_INFO.unpack(info)
            if mask & _PIDFD_INFO_EXIT:
                return _format_exit_code(os.waitstatus_to_exitcode(wait_status))
            await asyncio.sleep(_POLL_SECONDS)
        return None


def _format_exit_code(exit_code: int) -> str:
    if exit_code >= 0:
        return f"its process exited with code {exit_code}"
    name = signal.Signals(-exit_code).name if -exit_code in set(signal.Signals) else str(-exit_code)
    return f"its process was killed by signal {name}"
