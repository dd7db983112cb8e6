"""An app on Ray survives a crash of its journal's server, and the journal survives a crash of the whole cluster."""

import contextlib
import subprocess
import tempfile
from pathlib import Path

import psutil
import pytest

from tests.support.processes import get_process_tree, kill_all, spawn_script
from tests.support.servers import NatsServer, RedisServer

SCRIPT = Path(__file__).parents[1] / "scripts" / "load_and_resume.py"
PASSWORD = "s3cret-of-the-journal"


@contextlib.contextmanager
def start_cluster(url, *arguments):
    """Yield a driver with its own Ray and empty directories, then check that they contain no view or password."""
    with tempfile.TemporaryDirectory(prefix="rb", dir="/tmp", ignore_cleanup_errors=True) as directory:
        env = {"RAYBUS_JOURNAL": url, "RAY_TMPDIR": directory, "TMPDIR": directory, "XDG_DATA_HOME": directory}
        with (
            open(f"{directory}/stderr", "w") as stderr_file,
            spawn_script(SCRIPT, *arguments, env=env, stderr=stderr_file) as driver,
        ):
            try:
                yield driver
            finally:
                print(Path(stderr_file.name).read_text())
        files = [path for path in Path(directory).rglob("*") if path.is_file()]
        assert not [path for path in files if "view.db" in path.name or PASSWORD.encode() in path.read_bytes()]


def wait_for_accepted_count(driver: subprocess.Popen, min_count):
    for line in driver.stdout:
        if (accepted_count := int(line.split()[1])) >= min_count:
            return accepted_count
    raise AssertionError("The driver exited before it reached min_count.")


@pytest.mark.parametrize("server_class", [RedisServer, NatsServer])
def test_runs_complete_exactly_once_after_server_and_cluster_crashes(server_class, tmp_path):
    with server_class(tmp_path, password=PASSWORD) as server:
        with start_cluster(server.url, "load") as driver:
            accepted_count = wait_for_accepted_count(driver, 500)
            server.kill()
            server.start()
            accepted_count = wait_for_accepted_count(driver, accepted_count + 1500)
            processes = get_process_tree(driver.pid)
            kill_all(processes)
            accepted_count = max(
                [accepted_count, *(int(line.split()[1]) for line in driver.stdout if line.endswith("\n"))]
            )
            psutil.wait_procs(processes[:1])
        with start_cluster(server.url, "resume", accepted_count) as driver:
            assert driver.stdout.readline() == "verified\n"
            server.delete_data()
            server.start()
            assert "restarted empty" in driver.communicate("\n", 60)[0]
