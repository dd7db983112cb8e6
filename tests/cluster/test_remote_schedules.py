"""A journal on Redis or NATS keeps schedules' positions and discards across a restart with resharding."""

from datetime import UTC, datetime

import pytest

from raybus import Agent, App, Message, Schedule, on
from tests.support.journals import run_app
from tests.support.polling import wait_until


class Tick(Message):
    pass


class FailingAgent(Agent):
    @on
    async def handle_tick(self, tick: Tick) -> None:
        raise ConnectionError("the backend is down")


async def is_idle(system):
    (schedule,) = await system.list_schedules()
    return schedule.next_at > datetime.now(UTC) and not await system.runs("running")


@pytest.mark.usefixtures("short_heartbeat_interval")
@pytest.mark.parametrize("server_kind", ["redis", "nats"])
async def test_position_and_discard_survive_restart(request, server_kind):
    url = request.getfixturevalue(f"{server_kind}_server").url

    def build_app(shards, every):
        return App("ticks", FailingAgent, Schedule("tick", Tick(), every=every), shards=shards)

    async with run_app(build_app(1, every=0.05), url) as system:
        await wait_until(system.dead_letters)
        await system.deploy(build_app(1, every=3_600))
        await wait_until(lambda: is_idle(system))
        schedules = await system.list_schedules()
        assert await system.discard_dead_letters() == len(await system.runs())
    async with run_app(build_app(2, every=3_600), url) as system:
        assert schedules[0].last_run and await system.list_schedules() == schedules
        assert await system.dead_letters() == []
