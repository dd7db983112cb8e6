"""Runs that wait: timers, spawned runs, human requests and rate limits."""

import asyncio
from datetime import timedelta

import pytest

from raybus import Agent, AlreadyAnswered, Context, Event, Human, InvalidValue, Limits, NotFound, Rate, on
from tests.apps.basic import Extra, FallbackAgent, NumberLog, Out, Ping, Pong, Start
from tests.support.systems import get_failure_reasons, start_system


class Ticker(Agent):
    @on
    async def tick(self, message: Start, log: NumberLog, ctx: Context) -> Out | None:
        log.numbers.append(message.n)
        if message.n <= 0:
            return Out(n=len(log.numbers))
        ctx.publish(Start(n=message.n - 1), delay=timedelta(days=1))


async def test_timers_are_durable_start_new_chains_and_do_not_block_session():
    async with start_system(Ticker, limits=Limits(max_hops=2, deadline=60)) as system:
        run = await system.publish(Start(n=20), session="s")
        await system.advance(timedelta(days=2.5))
        await system.crash("broker")
        assert (await system.run(Start(n=-1), session="s")).output.n == 4
        assert await run.status() == "waiting"
        assert (await run.waits_for())[0].startswith("a timer publishes 'start' in 43")
        await system.advance(timedelta(days=18))
        assert (await run.result()).output.n == 22


@pytest.mark.parametrize("shards", [1, 3])
async def test_turn_spawns_runs_in_other_sessions_once_and_in_order(shards):
    class Sender(Agent):
        @on
        async def handle(self, message: Start, ctx: Context) -> None:
            for n in range(message.n, message.n + 3):
                for session in "xyz":
                    ctx.publish(Ping(n=n), session=session)
            ctx.publish(Ping(n=-1), session="later", delay=60)

    class Recorder(Agent):
        @on
        async def record(self, message: Ping, log: NumberLog, ctx: Context) -> None:
            assert (ctx.event.hop, ctx.event.max_hops, ctx.event.source) == (message.n >= 0, 7, "sender")
            log.numbers.append(message.n)

    async with start_system(Sender, Recorder, shards=shards) as system:
        for n in (0, 3, 6):
            await system.publish(Start(n=n), session="s", limits=Limits(max_hops=7))
            await system.crash("broker")
        await system.settle()
        assert [(await system.state(Recorder, session, NumberLog)).numbers for session in "xyz"] == [list(range(9))] * 3
        assert await system.runs(session="later") == []
        await system.advance(61)
        assert (await system.state(Recorder, "later", NumberLog)).numbers == [-1] * 3


class Approver(Agent):
    def __init__(self, effects):
        self.effects = effects

    @on
    async def handle(self, message: Start, ctx: Context) -> Out:
        decision = await ctx.ask(Ping(n=message.n), Pong)
        await ctx.step("refund", self.effects.append, decision.n)
        return Out(n=decision.n)


async def test_only_one_of_two_concurrent_answers_is_accepted():
    effects = []
    async with start_system(Approver.bind(effects), Human(Ping, Pong)) as system:
        run = await system.publish(Start(n=3), session="s")
        await system.settle()
        (request,) = await system.requests(Ping, session="s")
        assert (request.run, request.message, await system.requests(session="other")) == (run.id, Ping(n=3), [])
        answers = (system.answer(request.id, Pong(n=n)) for n in (1, 2))
        first, second = await asyncio.gather(*answers, return_exceptions=True)
        assert (first, type(second)) == (None, AlreadyAnswered)
        assert (await run.result()).output.n == 1
        await system.crash("broker")
        with pytest.raises(AlreadyAnswered):
            await system.answer(request.id, Pong(n=3))
    assert effects == [1]


async def test_invalid_answer_leaves_request_open():
    async with start_system(Approver.bind([]), Human(Ping, Pong)) as system:
        run = await system.publish(Start())
        await system.settle()
        (request,) = await system.requests()
        with pytest.raises(TypeError, match="takes 'pong' as its answer"):
            await system.answer(request.id, Extra())
        with pytest.raises(InvalidValue, match=r"Pong\.n"):
            await system.answer(request.id, Event(topic="pong", payload={"n": "yes"}))
        for unknown_id in ("nonsense", f"{run.id}/2", f"{run.id}/99", "other/4"):
            with pytest.raises(NotFound, match="no request"):
                await system.answer(unknown_id, Pong())
        assert await system.requests() == [request]


async def test_a_request_expires_and_a_fallback_can_answer():
    async with start_system(Approver.bind([]), Human(Ping, Pong, timeout=3600), FallbackAgent) as system:
        run = await system.publish(Start())
        await system.advance(3590)
        assert await run.status() == "waiting"
        await system.advance(20)
        result = await run.result()
        assert (result.status, result.output.text, await system.requests()) == ("degraded", "expired", [])


async def test_long_waiting_turn_is_suspended_and_resumed_by_answer():
    attempts = []

    class WaitingAsker(Agent):
        @on
        async def handle(self, message: Start, ctx: Context) -> Out:
            try:
                return Out(n=(await ctx.ask(Ping(), Pong)).n)
            finally:
                attempts.append(ctx.attempt)

    async with start_system(WaitingAsker, Human(Ping, Pong), limits=Limits(timeout=5, deadline=60)) as system:
        run = await system.publish(Start())
        await system.advance(timedelta(days=3))
        await system.crash("broker")
        await system.settle()
        assert attempts == [1]
        await system.answer((await system.requests())[0].id, Pong(n=4))
        assert ((await run.result()).output.n, attempts) == (4, [1, 2])


async def test_run_blocked_by_human_request_reports_waiting_and_pauses_its_deadline():
    class StatefulAsker(Agent):
        @on
        async def handle(self, message: Start, log: NumberLog, ctx: Context) -> Out:
            return Out(n=(await ctx.ask(Ping(), Pong)).n if message.n else 0)

    async with start_system(StatefulAsker, Human(Ping, Pong), limits=Limits(deadline=100)) as system:
        first, second = [await system.publish(Start(n=n), session="s") for n in (1, 0)]
        await system.advance(500)
        assert await second.status() == "waiting"
        assert await second.waits_for() == [f"'start' waits for stateful_asker to finish 'start' of run {first.id}"]
        await system.answer((await system.requests())[0].id, Pong())
        assert get_failure_reasons(await second.result()) == []


async def test_rate_is_shared_by_replicas_and_shards_and_survives_broker_crash():
    granted_amounts = []

    class ThrottledAgent(Agent):
        @on
        async def handle(self, message: Start, ctx: Context) -> None:
            await ctx.throttle("api", message.n)
            granted_amounts.append(message.n)

    async with start_system(
        ThrottledAgent.options(replicas=2, timeout=5), rates={"api": Rate(4, per=60)}, shards=2
    ) as system:
        await asyncio.gather(*(system.run(Start(n=2)) for _ in range(2)))
        await system.crash("broker")
        runs = [await system.publish(Start(n=1)) for _ in range(6)]
        await system.advance(50)
        assert granted_amounts == [2, 2]
        await system.advance(20)
        assert granted_amounts == [2, 2, 1, 1, 1, 1]
        await system.advance(60)
        assert [await run.status() for run in runs] == ["done"] * 6
        assert "can never grant 5" in (await system.run(Start(n=5), check=False)).errors[0].detail
