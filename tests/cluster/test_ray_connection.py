import contextlib
import ipaddress
import json
import os
import select
import signal
import socket
import stat
import tempfile
from pathlib import Path

import psutil
import pytest
import ray

from raybus.actors.errors import RaybusError
from raybus.cluster.bootstrap.ray_connection import (
    _start_local_cluster,
    connect_to_ray,
    get_node_id,
    list_local_addresses,
)
from tests.support.paths import REPOSITORY_ROOT
from tests.support.polling import wait_until
from tests.support.processes import get_process_tree, is_alive, kill_all, run_script, spawn_script

PROBE_SCRIPT = REPOSITORY_ROOT / "tests/scripts/ray_connection_probe.py"


@pytest.fixture
def ray_temp_directory():
    """A directory whose path is short enough for Ray's Unix sockets."""
    with tempfile.TemporaryDirectory(dir="/tmp") as directory:
        yield Path(directory)


def read_probe_report(driver):
    line = driver.stdout.readline()
    assert line, driver.stderr.read()
    return json.loads(line)


def test_local_cluster_is_loopback_only_prints_nothing_survives_sigint_and_cleans_up(tmp_path, ray_temp_directory):
    directories = [tmp_path / name for name in ("home", "source", "working")]
    home_directory, source_directory, working_directory = directories
    for directory in directories:
        directory.mkdir()
    for directory in (source_directory, working_directory):
        (directory / "user_module.py").touch()
    orphaned_directory = ray_temp_directory / "raybus-ray-orphaned" / "r"
    orphaned_directory.mkdir(parents=True)
    (orphaned_directory / "session_latest").symlink_to(orphaned_directory)
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        environment = {
            **dict.fromkeys(name for name in os.environ if name.startswith("RAY_") or "proxy" in name.lower()),
            **dict.fromkeys(("http_proxy", "https_proxy"), f"http://127.0.0.1:{proxy.getsockname()[1]}"),
            "HOME": home_directory,
            "RAY_TMPDIR": ray_temp_directory,
        }
        arguments = ("-Wdefault", PROBE_SCRIPT, "main", source_directory, "user_module")
        with spawn_script(*arguments, env=environment, cwd=working_directory) as driver:
            expected_report = [str(source_directory / "user_module.py"), str(home_directory), "127.0.0.1"]
            assert read_probe_report(driver)[:3] == expected_report
            processes = [process for process in get_process_tree(driver.pid) if is_alive(process)]
            listening_addresses = {
                ipaddress.ip_address(connection.laddr.ip.removeprefix("::ffff:"))
                for process in processes
                for connection in process.net_connections()
                if connection.status == psutil.CONN_LISTEN
            }
            assert {address.is_loopback for address in listening_addresses} == {True}
            os.killpg(driver.pid, signal.SIGINT)
            assert driver.communicate() == ("", "")
            assert driver.returncode == 0
            assert not any(map(is_alive, processes))
        assert select.select([proxy], [], [], 0) == ([], [], [])
    assert [*home_directory.iterdir(), *ray_temp_directory.iterdir()] == []


async def test_local_cluster_outlives_its_starting_thread_but_not_a_killed_driver(ray_temp_directory):
    environment = {"RAY_TMPDIR": ray_temp_directory}
    with spawn_script(PROBE_SCRIPT, "worker", ray_temp_directory, "json", env=environment) as driver:
        read_probe_report(driver)
        processes = get_process_tree(driver.pid)
        assert "raylet" in [process.name() for process in processes if is_alive(process)]
        driver.kill()
        try:
            await wait_until(lambda: not any(map(is_alive, processes)))
        finally:
            kill_all(processes)
    assert not list(ray_temp_directory.iterdir())


def test_cluster_keeps_running_after_another_process_disconnects(ray_cluster, ray_temp_directory):
    address = ray.get_runtime_context().gcs_address
    assert address in list_local_addresses()
    arguments = (PROBE_SCRIPT, "main", ray_temp_directory, "tests.support")
    result = run_script(*arguments, env={"RAY_ADDRESS": address}, input="\n")
    assert (result.returncode, result.stderr) == (0, "")
    assert json.loads(result.stdout)[3] == get_node_id()
    assert ray.get(ray.remote(num_cpus=0)(get_node_id).remote()) == get_node_id()


def test_directory_with_the_token_and_the_sockets_is_private(ray_cluster, isolate_environment):
    address = ray.get_runtime_context().gcs_address
    (token_path,) = [
        path for path in Path(isolate_environment).glob("raybus-ray-*/contact") if f'"{address}"' in path.read_text()
    ]
    assert stat.S_IMODE(token_path.parent.stat().st_mode) == 0o700


def test_connected_process_cannot_join_another_cluster(ray_cluster):
    with pytest.raises(RaybusError, match="already connected"), connect_to_ray("127.0.0.1:1"):
        pass
    with connect_to_ray(ray.get_runtime_context().gcs_address):
        pass
    assert ray.is_initialized()


JOIN_STARTED_CLUSTER_SCRIPT = """
import ray
from ray.cluster_utils import Cluster
from raybus.cluster.bootstrap.local_head import disable_dashboard_agent
from raybus.cluster.bootstrap.ray_connection import connect_to_ray, get_node_id, list_local_addresses

disable_dashboard_agent()
head = Cluster(initialize_head=True, head_node_args={"include_dashboard": False, "num_cpus": 0}).head_node
ray._private.utils.write_ray_address(head.gcs_address)
with connect_to_ray(None):
    assert get_node_id() == head.node_id and not list_local_addresses()
assert not ray.is_initialized()
ray.init()
with connect_to_ray(None):
    assert get_node_id() == head.node_id
assert ray.is_initialized()
ray.shutdown()
head.kill_all_processes(check_alive=False)
"""


def test_started_cluster_and_existing_connection_are_left_unchanged(ray_temp_directory):
    environment = {"RAY_TMPDIR": ray_temp_directory, "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    result = run_script("-c", JOIN_STARTED_CLUSTER_SCRIPT, env=environment)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    ("address", "expected_message"),
    [
        ("ray://127.0.0.1:10001", "ray job submit"),
        ("http://127.0.0.1:8265", "host:port"),
        ("head", "host:port"),
        ("127.0.0.1:{closed_port}", "Cannot connect to a Ray cluster"),
        ("auto", "ray start"),
    ],
)
def test_unusable_address_is_rejected_immediately(address, expected_message, ray_temp_directory, monkeypatch):
    monkeypatch.setattr(ray, "is_initialized", lambda: False)
    monkeypatch.setenv("RAY_TMPDIR", str(ray_temp_directory))
    with socket.socket() as closed_socket:
        closed_socket.bind(("127.0.0.1", 0))
        address = address.format(closed_port=closed_socket.getsockname()[1])
        with pytest.raises(RaybusError, match=expected_message), connect_to_ray(address):
            pass


@pytest.mark.parametrize(
    ("load_per_cpu", "expected_attempt_count", "expected_error"),
    [(0.5, 1, "Traceback"), (8, 3, "^Ray did not start in time, with a load average of .* reported: timed out$")],
)
def test_failed_local_start_is_retried_under_load(monkeypatch, load_per_cpu, expected_attempt_count, expected_error):
    attempts = []

    def fail_to_start():
        attempts.append(None)
        raise RaybusError("The local Ray cluster failed to start:\nTraceback (most recent call last):\ntimed out\n")

    monkeypatch.setattr("raybus.cluster.bootstrap.ray_connection._run_local_head", fail_to_start)
    monkeypatch.setattr(psutil, "getloadavg", lambda: [load_per_cpu * os.cpu_count()])
    with pytest.raises(RaybusError, match=expected_error):
        _start_local_cluster(contextlib.ExitStack())
    assert len(attempts) == expected_attempt_count
