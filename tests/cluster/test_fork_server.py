"""The workers of a local cluster are forks of one process, and behave as workers that the raylet starts itself."""

import os
import random
import socket
import stat
import subprocess
import sys
from pathlib import Path

import psutil
import pydantic_ai.models.openai
import pytest
import ray

from raybus.cluster.bootstrap import fork_client
from tests.support.processes import wait_until_exited

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux uses the fork server")


@pytest.fixture
def start_probe(ray_cluster):
    @ray.remote(num_cpus=0)
    class Probe:
        def call(self, function):
            return function()

    return lambda **options: Probe.options(**options).remote()


async def get_process(probe):
    return psutil.Process(await probe.call.remote(os.getpid))


def is_forked(process):
    return any(argument.endswith("fork_server.py") for argument in process.parent().cmdline())


async def test_forks_have_raybus_and_the_drivers_sdk_imported_and_share_no_random_state(start_probe):
    def draw_random_values():
        import numpy

        return random.random(), numpy.random.random(), ray.put(None).hex()

    sdk_module_name = pydantic_ai.models.openai.__name__
    probes = [start_probe(), start_probe()]
    for probe in probes:
        assert is_forked(process := await get_process(probe))
        assert process.parent().num_threads() == 1
        assert await probe.call.remote(lambda: "raybus.actors.replica.replica" in sys.modules)
        assert await probe.call.remote(lambda: sdk_module_name in sys.modules)
    first_values, second_values = [await probe.call.remote(draw_random_values) for probe in probes]
    assert not set(first_values) & set(second_values)


async def test_killed_fork_leaves_neither_its_child_nor_its_client(start_probe):
    probe = start_probe()
    worker = await get_process(probe)
    worker_id = await probe.call.remote(lambda: ray.get_runtime_context().get_worker_id())
    raylet = psutil.Process(int(await probe.call.remote(lambda: os.environ["RAY_RAYLET_PID"])))
    (client,) = [child for child in raylet.children() if f"--worker-id={worker_id}" in child.cmdline()]
    child = psutil.Process(await probe.call.remote(lambda: subprocess.Popen(["sleep", "600"]).pid))
    worker.kill()
    await wait_until_exited([worker, client, child])


async def test_socket_is_in_a_private_directory(start_probe):
    socket_path = Path(await start_probe().call.remote(lambda: os.environ[fork_client.SOCKET_VARIABLE]))
    assert socket_path.is_socket() and stat.S_IMODE(socket_path.parent.stat().st_mode) == 0o700


async def test_worker_with_runtime_env_starts_a_new_interpreter(start_probe):
    probe = start_probe(runtime_env={"env_vars": {"PYTHONINTMAXSTRDIGITS": "1234"}})
    assert not is_forked(await get_process(probe))
    assert await probe.call.remote(lambda: sys.flags.int_max_str_digits) == 1234


def test_client_reports_that_the_server_has_exited(isolate_environment, monkeypatch):
    socket_path = os.path.join(isolate_environment, "exited")
    socket.create_server(socket_path, family=socket.AF_UNIX).close()
    monkeypatch.setenv(fork_client.SOCKET_VARIABLE, socket_path)
    assert not fork_client.run_in_fork()
