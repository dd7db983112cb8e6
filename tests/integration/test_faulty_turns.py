"""Turns that block, exit their process or carry large payloads, and their effect on concurrent turns."""

import asyncio
import contextlib
import ctypes
import os
import sqlite3
import threading
import time

import psutil
import pytest
import pytest_asyncio

from raybus import Agent, App, Context, Message, State, on
from tests.support.effect_log import EffectLog
from tests.support.polling import wait_until
from tests.support.processes import get_load_factor, get_running_pids

pytestmark = pytest.mark.asyncio(loop_scope="module")


class Job(Message):
    name: str
    seconds: float = 0


class Sleep(Job): ...


class HoldGil(Job): ...


class SyncSleep(Job): ...


class CrashRequest(Job): ...


class Insert(Job): ...


class Batched(Job): ...


class Done(Message):
    name: str


class Payload(Message):
    text: str


class EchoRequest(Payload): ...


class EchoReply(Payload): ...


class Left(Payload): ...


class Right(Payload): ...


class TurnCount(State):
    count: int = 0


def hold_gil(seconds):
    ctypes.PyDLL(None).usleep(int(seconds * 1e6))


class Blocker(Agent):
    def __init__(self, directory: str) -> None:
        self.effects = EffectLog(directory)

    def work(self, job, turn_count, block):
        self.effects.append(job.name, time.time())
        block(job.seconds)
        turn_count.count += 1
        return Done(name=job.name)


class Sleeper(Blocker):
    @on
    async def sleep(self, job: Sleep, turn_count: TurnCount) -> Done:
        await asyncio.sleep(0.2)
        return self.work(job, turn_count, time.sleep)


class GilHolder(Blocker):
    @on
    async def block_with_gil(self, job: HoldGil, turn_count: TurnCount) -> Done:
        await asyncio.sleep(0.2)
        return self.work(job, turn_count, hold_gil)


class SyncAgent(Blocker):
    def __init__(self, directory: str) -> None:
        super().__init__(directory)
        self.db = sqlite3.connect(":memory:")

    def start(self) -> None:
        self.db.execute("CREATE TABLE names (name)")

    def stop(self) -> None:
        self.db.close()
        self.effects.append("closed")

    @on
    def wait(self, job: SyncSleep, turn_count: TurnCount) -> Done:
        return self.work(job, turn_count, time.sleep)

    @on
    def insert(self, job: Insert) -> Done:
        self.db.execute("INSERT INTO names VALUES (?)", [job.name])
        return Done(name=str(threading.get_ident()))


class GeneralAgent(Agent):
    @on
    async def exit_on_poison(self, request: CrashRequest) -> Done:
        await asyncio.sleep(request.seconds)
        if request.name == "poison":
            os._exit(1)
        return Done(name=request.name)

    @on
    async def split(self, payload: Payload, ctx: Context) -> tuple[Left, Right]:
        for _ in range(10):
            ctx.stream(payload.text[:10_000])
        reply = await ctx.ask(EchoRequest(text=payload.text), EchoReply)
        return Left(text=reply.text), Right(text="")

    @on
    async def echo(self, echo_request: EchoRequest) -> EchoReply:
        return EchoReply(text=echo_request.text)

    @on
    async def join(self, left: Left, right: Right) -> Done:
        return Done(name=str(len(left.text)))


class BatchAgent(Blocker):
    @on(max_batch_size=16)
    def run_jobs(self, jobs: list[Batched], turn_count: TurnCount) -> list[Done]:
        if any(job.name == "poison" for job in jobs):
            os._exit(1)
        return [self.work(job, turn_count, time.sleep) for job in jobs]


AGENT_NAMES_BY_JOB_TYPE = {Sleep: "sleeper", SyncSleep: "sync_agent", HoldGil: "gil_holder"}


@pytest.fixture(scope="module")
def effects(tmp_path_factory):
    return EffectLog(tmp_path_factory.mktemp("notes"))


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def system(ray_cluster, effects):
    blockers = (agent.options(timeout=1).bind(str(effects.directory)) for agent in (Sleeper, GilHolder, SyncAgent))
    app = App("faulty", *blockers, GeneralAgent, BatchAgent.bind(str(effects.directory)), outputs=[Done])
    async with app.start(effects.directory / "journal") as system:
        yield system
    assert effects.count("closed") == 1


async def check_agents_concurrently(check):
    async with asyncio.TaskGroup() as tasks:
        for job_type, agent in AGENT_NAMES_BY_JOB_TYPE.items():
            tasks.create_task(check(job_type, agent))


async def test_memory_does_not_grow_with_the_runs_that_have_ended(system):
    async def measure_rss_megabytes(run_count):
        payloads = (Payload(text=f"{n:>100000}") for n in range(run_count))
        async with contextlib.aclosing(system.map(payloads, concurrency=10)) as results:
            assert {result.output.name async for result in results} == {"100000"}
        pids = {**await get_running_pids(system), "driver": os.getpid()}
        return {
            name: psutil.Process(pids[name]).memory_info().rss / 1e6 for name in ("broker", "general_agent", "driver")
        }

    early_rss, late_rss = await measure_rss_megabytes(200), await measure_rss_megabytes(1_800)
    assert all(late_rss[name] - early_rss[name] < 30 for name in early_rss), (early_rss, late_rss)


async def test_sync_agent_is_constructed_and_run_on_one_thread(system):
    results = await asyncio.gather(*(system.run(Insert(name=str(n))) for n in range(200)))
    assert len({result.output.name for result in results}) == 1


async def test_turns_within_their_timeout_are_not_stopped_regardless_of_total_blocking_time(system, effects):
    async def check(job_type, agent):
        jobs = [job_type(name=f"slow-{agent}-{n}", seconds=0.45) for n in range(12)]
        results = await asyncio.gather(*map(system.run, jobs))
        assert [result.output.name for result in results] == [job.name for job in jobs]
        assert [effects.count(job.name) for job in jobs] == [1] * len(jobs)

    pids_before = await get_running_pids(system)
    await check_agents_concurrently(check)
    assert await get_running_pids(system) == pids_before


async def test_turn_that_blocks_past_its_timeout_is_stopped_and_other_turns_finish(system, effects):
    async def check(job_type, agent):
        def run_other_turns():
            return asyncio.gather(*(system.run(job_type(name=f"good-{agent}")) for _ in range(50)))

        earlier_runs = run_other_turns()
        blocking_run = asyncio.ensure_future(system.run(job_type(name=f"bad-{agent}", seconds=10), agent, check=False))
        later_runs = run_other_turns()
        result = await blocking_run
        attempt_times = effects.read_lines(f"bad-{agent}")
        assert time.time() - float(attempt_times[0]) < (20 if job_type is HoldGil else 3) * get_load_factor()
        # A process whose GIL is held cannot be inspected, so the turn is found by isolating the crash candidates.
        assert len(attempt_times) <= (4 if job_type is HoldGil else 1)
        assert ([error.reason for error in result.errors], result.outputs) == (["timeout"], [])
        assert [other_result.status for other_result in await earlier_runs + await later_runs] == ["done"] * 100
        assert await system.state(agent, agent, TurnCount) == TurnCount()

    await check_agents_concurrently(check)


async def test_poison_messages_become_dead_letters_and_app_keeps_running(system):
    """The poison messages cause more restarts than `max_restarts` allows."""
    requests = [CrashRequest(name="poison" if n in (50, 120) else "good", seconds=0.05) for n in range(202)]
    results = await asyncio.gather(*(system.run(request, check=False) for request in requests))

    assert sum(result.status == "done" for result in results) == 200
    dead_letters = [(dead_letter.run, dead_letter.failure.reason) for dead_letter in await system.dead_letters()]
    assert {entry for entry in dead_letters if entry[1] != "timeout"} == {(results[n].id, "crash") for n in (50, 120)}
    assert sum(restart.child == "general_agent" for restart in await system.restarts()) > 5
    assert (await system.run(CrashRequest(name="good"))).status == "done"


async def test_event_that_kills_the_process_of_its_batch_fails_alone(system):
    jobs = [Batched(name="poison" if n == 5 else "batched") for n in range(16)]
    results = await asyncio.gather(*(system.run(job, "batch", check=False) for job in jobs))
    assert [[error.reason for error in result.errors] for result in results] == [
        ["crash"] * (n == 5) for n in range(16)
    ]
    assert await system.state(BatchAgent, "batch", TurnCount) == TurnCount(count=15)


async def test_cancelled_blocking_call_does_not_hold_up_the_next_run(system, effects):
    run = await system.publish(Batched(name="cancelled", seconds=250), "cancel")
    await wait_until(lambda: effects.count("cancelled"))
    await run.cancel()
    assert (await asyncio.wait_for(system.run(Batched(name="next"), "cancel"), 60)).output.name == "next"
    assert await system.state(BatchAgent, "cancel", TurnCount) == TurnCount(count=1)
