import os
import re
import subprocess
import sys

import pytest

from raybus.cluster.worker.exit_status import ExitStatusReader, get_pid_namespace

HAS_EXIT_INFO = sys.platform == "linux" and tuple(map(int, re.findall(r"\d+", os.uname().release)[:2])) >= (6, 15)


@pytest.mark.parametrize(
    ("command", "expected_cause"),
    [("exit 3", "its process exited with code 3"), ("kill -KILL $$", "its process was killed by signal SIGKILL")],
)
async def test_exit_status_is_read_after_the_process_is_reaped(command, expected_cause):
    with subprocess.Popen(["sh", "-c", f"read line; {command}"], stdin=subprocess.PIPE) as process:
        reader = ExitStatusReader(process.pid, get_pid_namespace())
        remote_reader = ExitStatusReader(process.pid, "another host")
    assert await reader.describe_exit() == (expected_cause if HAS_EXIT_INFO else None)
    assert await remote_reader.describe_exit() is None
