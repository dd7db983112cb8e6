"""A broker's commits grow with its backlog, up to a limit."""

import asyncio

import pytest

from raybus import Agent, App, Message, on
from raybus.actors.clock import Clock
from raybus.actors.journal.sqlite.writer import create_memory_journal
from raybus.actors.protocol.records import RunStarted
from raybus.client.system import System, open_system
from raybus.supervision.controller.in_process import run_in_process


class Ticket(Message):
    pass


class Clerk(Agent):
    @on
    async def close_ticket(self, ticket: Ticket) -> None:
        pass


@pytest.mark.parametrize(("run_count", "expected_count"), [(200, 200), (1_024, 512), (2_600, 1_024)])
async def test_first_commit_takes_half_of_a_backlog_within_limits(monkeypatch, run_count, expected_count):
    app, journal, started_counts = App("desk", Clerk), create_memory_journal(), []
    write = journal.write

    def count_and_write(records):
        started_counts.append(sum(type(record) is RunStarted for record in records))
        write(records)

    monkeypatch.setattr(journal, "write", count_and_write)
    async with (
        run_in_process(app.spec, [journal], Clock()) as deployment,
        open_system(System(deployment, app.spec, Clock())) as system,
    ):
        await system.run(Ticket())
        started_counts.clear()
        await asyncio.gather(*(system.run(Ticket()) for _ in range(run_count)))
    assert next(filter(None, started_counts)) == expected_count
    assert sum(started_counts) == run_count
