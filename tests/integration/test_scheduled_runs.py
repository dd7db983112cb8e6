"""A schedule on Ray, across `kill -9` of its agent and a deploy through `connect`."""

import os
import signal
import sys
from datetime import datetime

import pytest

from raybus import Agent, App, Message, Schedule, connect, on
from tests.support.polling import wait_until


class Tick(Message):
    version: int
    scheduled_at: datetime


class Recorder(Agent):
    def __init__(self, path):
        self.path = path

    @on
    async def record_tick(self, tick: Tick) -> None:
        with self.path.open("a") as file:
            file.write(f"{tick.version} {tick.scheduled_at.isoformat()}\n")


def build_app(path, version):
    schedule = Schedule("tick", lambda time: Tick(version=version, scheduled_at=time), every=0.1, overlap="allow")
    return App("scheduled", Recorder.bind(path), schedule)


@pytest.fixture
def restore_modules(monkeypatch):
    """A deploy replaces the driver's modules, here `tests` and `examples`, which later tests have already imported."""
    monkeypatch.setattr(sys, "path", sys.path[:])
    original_modules = sys.modules.copy()
    yield
    sys.modules.update(original_modules)


async def test_schedule_survives_kill_and_deploy(ray_address, restore_modules, tmp_path):
    path = tmp_path / "ticks"
    path.touch()

    async def wait_for_ticks(version):
        def count_ticks():
            return sum(line.startswith(f"{version} ") for line in path.read_text().splitlines())

        initial_count = count_ticks()
        await wait_until(lambda: count_ticks() >= initial_count + 5, timeout=120)

    async with build_app(path, 1).start(tmp_path / "journal") as system, connect("scheduled", ray_address) as client:
        await wait_for_ticks(1)
        os.kill(next(agent.pid for agent in await system.agents() if agent.name == "tick"), signal.SIGKILL)
        await wait_for_ticks(1)
        await client.deploy(build_app(path, 2))
        await wait_for_ticks(2)
        (schedule,) = await client.list_schedules()
        assert (await (await client.get(schedule.last_run)).result()).status == "done"
        assert (await client.retry_dead_letters(), await client.discard_dead_letters()) == (0, 0)
    scheduled_times = [line.split()[1] for line in path.read_text().splitlines()]
    assert len(scheduled_times) == len(set(scheduled_times))
