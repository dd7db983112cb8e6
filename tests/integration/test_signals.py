"""A driver receives SIGINT, SIGTERM or SIGKILL."""

import contextlib
import os
import signal
from subprocess import TimeoutExpired

import psutil
import pytest
import ray

from tests.apps import signal_target
from tests.support.effect_log import EffectLog
from tests.support.polling import wait_until
from tests.support.processes import filter_stderr, get_process_tree, spawn_script, wait_until_exited

SIGTERM_EXIT_CODE = 128 + signal.SIGTERM


@pytest.fixture
def effects(tmp_path):
    return EffectLog(tmp_path)


def spawn_driver(effects, mode, address):
    return spawn_script("-m", "tests.apps.signal_target", effects.directory, mode, env={"RAY_ADDRESS": address})


def list_actor_names():
    return [
        actor["name"] for actor in ray.util.list_named_actors(all_namespaces=True) if "signal_target/" in actor["name"]
    ]


@contextlib.asynccontextmanager
async def start_driver_in_first_turn(effects, mode, address):
    """Yield a driver on the shared Ray cluster, and assert on exit that none of its actors remains."""
    effects.append("may start")
    with spawn_driver(effects, mode, address) as process:
        await effects.wait_for_count("first turn")
        agent_process = psutil.Process(int(effects.read_lines("starting")[0]))
        assert len(list_actor_names()) >= 3
        yield process
        await wait_until_exited([agent_process])
        await wait_until(lambda: not list_actor_names())


@pytest.mark.parametrize("mode", ["run", "loop"])
async def test_sigint_in_app_run_cancels_the_run(ray_address, effects, mode):
    async with start_driver_in_first_turn(effects, mode, ray_address) as process:
        os.killpg(process.pid, signal.SIGINT)
        _, stderr = process.communicate(timeout=60)
    assert (process.returncode, stderr.splitlines()[-1]) == (-signal.SIGINT, "KeyboardInterrupt")
    assert (effects.count("stopped"), effects.count("second turn")) == (1, 0)
    async with signal_target.build_app(effects.directory).start() as system:
        assert await (await system.get(signal_target.RUN_ID)).status() == "cancelled"


@pytest.mark.parametrize("mode", ["run", "start"])
async def test_sigterm_commits_running_turn_and_leaves_remaining_turns_in_journal(ray_address, effects, mode):
    async with start_driver_in_first_turn(effects, mode, ray_address) as process:
        process.terminate()
        with pytest.raises(TimeoutExpired):
            process.wait(1.5)
        effects.append("may finish turn")
        stdout, stderr = process.communicate(timeout=60)
    assert (process.returncode, stdout, filter_stderr(stderr)) == (SIGTERM_EXIT_CODE, "", "")
    assert [effects.count(name) for name in ("first turn", "second turn", "stopped")] == [1, 0, 1]
    async with signal_target.build_app(effects.directory).start() as system:
        assert (await (await system.get(signal_target.RUN_ID)).result()).output == signal_target.Response()
    assert [effects.count(name) for name in ("first turn", "second turn")] == [1, 1]


async def test_no_actor_outlives_a_killed_driver(ray_address, effects):
    async with start_driver_in_first_turn(effects, "start", ray_address) as process:
        process.kill()


@pytest.mark.parametrize(
    ("phase", "mode", "signal_number", "expected_exit_code"),
    [
        ("ray", "run", signal.SIGTERM, SIGTERM_EXIT_CODE),
        ("ray", "start", signal.SIGINT, -signal.SIGINT),
        ("agent", "run", signal.SIGINT, -signal.SIGINT),
        ("agent", "start", signal.SIGTERM, SIGTERM_EXIT_CODE),
    ],
)
async def test_signal_during_startup_stops_driver_and_its_local_ray(
    effects, phase, mode, signal_number, expected_exit_code
):
    with spawn_driver(effects, mode, "local") as process:
        await wait_until(
            lambda: len(get_process_tree(process.pid)) > 2 if phase == "ray" else effects.count("starting"), 60
        )
        processes = get_process_tree(process.pid)
        os.killpg(process.pid, signal_number)
        _, stderr = process.communicate(timeout=60)
        await wait_until_exited(processes)
    assert process.returncode == expected_exit_code
    assert filter_stderr(stderr).splitlines()[-1:] == (["KeyboardInterrupt"] if signal_number == signal.SIGINT else [])
