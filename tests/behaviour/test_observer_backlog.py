"""The backlog of a hung observer blocks no publish, waits on disk, and keeps each session's order."""

import asyncio
import json
from collections import defaultdict
from random import Random

import pytest

from raybus import Agent, App, Context, Overloaded, State, on, testing
from raybus.actors.broker.state.passivation import PassivationManager
from raybus.actors.protocol.metadata import strip_metadata
from raybus.actors.protocol.records import get_published_events
from tests.apps.basic import Out, Ping, Start
from tests.support.polling import wait_until

MAX_RESIDENT_RUNS = 25


@pytest.fixture
def managers(monkeypatch):
    """The `PassivationManager` of each broker that has started."""
    managers, initialize = [], PassivationManager.__init__
    monkeypatch.setattr(
        PassivationManager, "__init__", lambda self, *args: (managers.append(self), initialize(self, *args))[1]
    )
    return managers


class Chat:
    """An app whose observer hangs in `hung_sessions`, or in all sessions, until `is_released` is set."""

    def __init__(self, hung_sessions=None, concurrency=1):
        self.observed, self.expected = defaultdict(list), defaultdict(list)
        self.is_released = asyncio.Event()
        chat = self

        class Echo(Agent):
            @on
            async def echo(self, message: Ping) -> Out:
                return Out(n=message.n)

        class Auditor(Agent):
            @on(observe=True)
            async def record_event(self, event: Ping | Out, ctx: Context) -> None:
                if hung_sessions is None or ctx.session in hung_sessions:
                    await chat.is_released.wait()
                chat.observed[ctx.session].append((type(event), event.n))

        self.echo = Echo
        self.app = App("chat", Echo, Auditor.options(concurrency=concurrency, mailbox=20), outputs=[Out])

    async def publish_runs(self, system, session_count, run_count):
        runs = []
        for n in range(run_count):
            for session in (f"s{index}" for index in range(session_count)):
                runs.append(await system.publish(Ping(n=n), session, block=False))
                await runs[-1].result()
                self.expected[session] += [(Ping, n), (Out, n)]
        return runs

    async def check_recovery(self, system, manager):
        self.is_released.set()
        await system.settle()
        assert self.observed == self.expected
        backlog = manager.observer_backlog
        assert not (manager.runs or backlog.entries or backlog.waiting_keys or backlog.changed_keys)
        assert not any([*backlog._queued_counts.values(), *backlog._queued_bytes.values()])


@pytest.mark.parametrize("crashes_broker", [False, True])
@pytest.mark.parametrize(("session_count", "run_count"), [(40, 4), (1, 100)])
async def test_hung_observer_blocks_no_session_and_keeps_few_runs_resident(
    managers, session_count, run_count, crashes_broker
):
    chat = Chat()
    async with testing.start(chat.app) as system:
        runs = await chat.publish_runs(system, session_count, run_count)
        if crashes_broker:
            await system.crash("broker")
        for run in runs[::-3]:  # A read reloads the run, which must not change its position.
            await (await system.get(run.id)).result()
        await chat.publish_runs(system, session_count, 1)
        assert len(managers[-1]._projection.runs) < MAX_RESIDENT_RUNS
        await chat.check_recovery(system, managers[-1])


@pytest.mark.parametrize("crashes_broker", [False, True])
async def test_interleaved_runs_keep_their_event_order(managers, crashes_broker):
    chat = Chat()
    async with testing.start(chat.app) as system:
        await chat.publish_runs(system, 30, 1)
        runs = await asyncio.gather(*(system.publish(Ping(n=n), "s29") for n in range(1, 30)))
        await asyncio.gather(*(run.result() for run in runs))
        records = managers[-1]._journal.iter_live_session_records("s29")
        chat.expected["s29"] = [
            (Ping if event.id == 1 else Out, json.loads(strip_metadata(event.payload))["n"])
            for record in records
            for event in get_published_events(record)
        ]
        assert chat.expected["s29"][2:4] == [(Ping, 1), (Ping, 2)]
        if crashes_broker:
            await system.crash("broker")
            await chat.publish_runs(system, 1, 1)
        await chat.check_recovery(system, managers[-1])


async def test_one_hung_session_does_not_delay_the_observation_of_others(managers):
    chat = Chat(hung_sessions={"s0"}, concurrency=4)
    async with testing.start(chat.app) as system:
        await chat.publish_runs(system, 1, 30)
        await chat.publish_runs(system, 3, 5)
        await wait_until(lambda: all(chat.observed[session] == chat.expected[session] for session in ("s1", "s2")))
        await chat.check_recovery(system, managers[-1])


async def test_forget_waits_for_the_backlog_of_its_session(managers):
    chat = Chat()
    async with testing.start(chat.app) as system:
        await chat.publish_runs(system, 30, 3)
        forget_task = asyncio.create_task(system.forget("s29"))
        await chat.publish_runs(system, 2, 1)
        assert not forget_task.done()
        chat.is_released.set()
        await forget_task
        assert chat.observed["s29"] == chat.expected["s29"]
        assert not await system.runs(session="s29")
        await chat.check_recovery(system, managers[-1])


async def test_backlog_moves_to_a_deployed_observer_in_order(managers):
    chat = Chat()

    class Auditor(Agent):
        @on(observe=True)
        async def record_event(self, event: Ping | Out | Start, ctx: Context) -> None:
            chat.observed[ctx.session].append((type(event), event.n))

    async with testing.start(chat.app) as system:
        await chat.publish_runs(system, 30, 3)
        await system.deploy(App("chat", chat.echo, Auditor.options(mailbox=20), outputs=[Out]))
        await chat.check_recovery(system, managers[-1])


@pytest.mark.parametrize("is_released_before_stop", [False, True])
async def test_backlog_survives_a_graceful_stop(managers, tmp_path, is_released_before_stop):
    chat = Chat()
    async with testing.start(chat.app, journal=tmp_path) as system:
        await chat.publish_runs(system, 30, 3)
        if is_released_before_stop:
            system._in_process_deployment.grace_period = 60  # The stop ends as soon as the backlog is empty.
            chat.is_released.set()
    assert chat.observed == (chat.expected if is_released_before_stop else {})
    async with testing.start(chat.app, journal=tmp_path) as system:
        await chat.publish_runs(system, 30, 1)
        await chat.check_recovery(system, managers[-1])


class Total(State):
    n: int = 0


class Sink(Agent):
    @on
    async def discard(self, message: Ping) -> None: ...


@pytest.mark.parametrize("crashes_broker", [False, True])
async def test_handler_does_not_overtake_an_observer_that_shares_its_state(managers, crashes_broker):
    is_released = asyncio.Event()

    class Accumulator(Agent):
        @on(observe=True)
        async def add_value(self, event: Ping, total: Total) -> None:
            await is_released.wait()
            total.n += event.n

        @on
        async def get_total(self, message: Start, total: Total) -> Out:
            return Out(n=total.n)

    app = App("totals", Sink, Accumulator.options(concurrency=1, mailbox=20), outputs=[Out])
    async with testing.start(app) as system:
        for n in range(90):
            await (await system.publish(Ping(n=n), f"s{n % 30}", block=False)).result()
        if crashes_broker:
            await system.crash("broker")
        run = await system.publish(Start(n=0), "s29")
        assert len(managers[-1]._projection.runs) < MAX_RESIDENT_RUNS
        is_released.set()
        assert (await run.result()).output == Out(n=29 + 59 + 89)
        await system.settle()
        assert not managers[-1].runs


async def test_handlers_behind_a_hung_observer_do_not_block_runs_that_their_agent_only_observes(managers):
    is_released = asyncio.Event()

    class Accumulator(Agent):
        @on(observe=True)
        async def add_value(self, event: Ping | Start, total: Total) -> None:
            await is_released.wait()
            total.n += event.n

        @on
        async def read_total(self, message: Start, total: Total) -> None: ...

    async with testing.start(App("totals", Sink, Accumulator.options(concurrency=1, mailbox=8))) as system:
        with pytest.raises(Overloaded):
            for n in range(20):
                await (await system.publish(Ping(n=1), f"waiting{n}", block=False)).result()
                await system.publish(Start(n=0), f"waiting{n}", block=False)
        assert n > 7
        for n in range(60):
            await (await system.publish(Ping(n=n), f"s{n % 30}", block=False)).result()
        assert len(managers[-1]._projection.runs) < 2 * MAX_RESIDENT_RUNS
        is_released.set()
        await system.settle()
        assert [(await system.state(Accumulator, f"s{n}", Total)).n for n in range(30)] == list(range(30, 90, 2))


@pytest.mark.parametrize("seed", range(4))
async def test_random_operations_keep_the_order_of_an_observer_and_a_handler_that_share_state(managers, seed):
    random, permits = Random(seed), asyncio.Semaphore(0)

    class History(State):
        values: list[int] = []

    class Sink(Agent):
        @on
        async def discard(self, message: Ping) -> None: ...

    class Recorder(Agent):
        @on(observe=True)
        async def record_event(self, event: Ping | Start, history: History) -> None:
            await permits.acquire()
            history.values.append(event.n)

        @on
        async def record_start(self, message: Start, history: History) -> None:
            history.values.append(-message.n)

    expected, runs = defaultdict(list), []
    async with testing.start(App("history", Sink, Recorder.options(concurrency=1, mailbox=8))) as system:
        for n in range(1, 80):
            session, choice = f"s{random.randrange(12)}", random.random()
            is_start = choice < 0.1 or (session not in expected and choice < 0.5)
            publish_task = asyncio.create_task(system.publish((Start if is_start else Ping)(n=n), session))
            # Handlers that wait for the observer can fill the mailbox, and so block the publish.
            while not (await asyncio.wait([publish_task], timeout=0.02))[0]:
                permits.release()
            runs.append(publish_task.result())
            expected[session] += [-n, n] if is_start else [n]
            if choice > 0.95:
                await system.crash("broker")
            elif choice > 0.8:
                await system.get(random.choice(runs).id)
            elif choice > 0.6:
                permits.release()
        for _ in range(200):
            permits.release()
        await system.settle()
        for session, values in expected.items():
            actual = (await system.state(Recorder, session, History)).values
            assert [n for n in actual if n > 0] == [n for n in values if n > 0]
            assert sorted(actual) == sorted(values)
            for index, n in enumerate(actual):  # Each handler runs after the observations of all earlier runs.
                assert n > 0 or all(later >= -n for later in actual[index:] if later > 0)
        assert not (managers[-1].runs or managers[-1].observer_backlog.entries)
