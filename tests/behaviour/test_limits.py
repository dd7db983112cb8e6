"""Limits on hops, steps, spawns, tokens and time, and the failures that they produce."""

import asyncio
import itertools
import logging

import pytest

from raybus import Agent, Context, Event, Failure, Limits, on
from tests.apps.basic import Extra, FallbackAgent, NumberLog, Out, Ping, Pong, Start
from tests.support.systems import create_events, get_failure_reasons, start_system


def make_ping_pong_agents(turns):
    class Left(Agent):
        @on
        async def reply(self, message: Ping) -> Pong:
            turns.append("left")
            return Pong(n=message.n + 1)

    class Right(Agent):
        @on
        async def reply(self, message: Pong) -> Ping:
            turns.append("right")
            return Ping(n=message.n + 1)

    return Left, Right


async def test_a_loop_is_found_whether_or_not_its_fields_are_set():
    class Repeater(Agent):
        @on
        async def repeat(self, message: Ping) -> Ping:
            return Ping(n=message.n)

    async with start_system(Repeater) as system:
        result = await system.run(Ping(), check=False)
    assert (result.steps, result.errors[0].reason) == (2, "loop")


async def test_tenth_hop_runs_and_eleventh_fails():
    turns = []
    async with start_system(*make_ping_pong_agents(turns)) as system:
        result = await system.run(Ping(), check=False)
        assert turns == ["left", "right"] * 5
        assert (result.status, result.steps, get_failure_reasons(result)) == ("failed", 10, ["hops"])
        (dead_letter,) = await system.dead_letters()
        assert (await system.run(Ping(), limits=Limits(max_hops=3), check=False)).steps == 3
    for expected_text in ("left was not run", "max_hops=10", "Limits(max_hops=)", "pong -> right, ping -> left"):
        assert expected_text in dead_letter.failure.detail


async def test_fallback_of_exceeded_limit_gets_ten_extra_turns_once():
    class Restart(Agent):
        @on
        async def restart(self, failure: Failure) -> Ping:
            return Ping(n=100)

    async with start_system(*make_ping_pong_agents([]), Restart) as system:
        hops_result = await system.run(Ping(), check=False)
        steps_result = await system.run(Ping(), check=False, limits=Limits(max_hops=None, max_steps=30))
    assert (hops_result.status, hops_result.steps, get_failure_reasons(hops_result)) == ("failed", 20, ["hops", "hops"])
    assert (steps_result.status, steps_result.steps, get_failure_reasons(steps_result)) == (
        "failed",
        40,
        ["steps", "steps"],
    )


async def test_failure_of_fallback_is_not_published():
    calls = []

    class Broken(Agent):
        @on
        async def handle(self, message: Start) -> None:
            raise ValueError("first")

        @on
        async def handle_failure(self, failure: Failure) -> Out:
            calls.append(failure)
            raise ValueError("second")

    async with start_system(Broken) as system:
        result = await system.run(Start(n=3), check=False)
        assert (result.status, len(await system.dead_letters())) == ("failed", 2)
    (failure,) = calls
    assert (failure.reason, failure.agent, failure.topic, failure.payload) == ("error", "broken", "start", {"n": 3})


async def test_cycle_with_changing_messages_is_not_a_loop():
    check_results = itertools.count(1)

    class Checker(Agent):
        @on
        async def check(self, message: Ping) -> Pong:
            return Pong(n=next(check_results))

    class Driver(Agent):
        @on
        async def drive(self, message: Pong) -> Ping | Out:
            return Ping() if message.n < 8 else Out(n=message.n)

    async with start_system(Checker, Driver, limits=Limits(max_hops=None)) as system:
        assert (await system.run(Ping())).output.n == 8


async def test_cycle_with_unchanged_messages_and_state_is_a_loop():
    class First(Agent):
        @on
        async def handle(self, message: Ping, log: NumberLog) -> Pong:
            return Pong()

    class Second(Agent):
        @on
        async def handle(self, message: Pong) -> Extra:
            return Extra()

    class Third(Agent):
        @on
        async def handle(self, message: Extra) -> Ping:
            return Ping()

    async with start_system(First, Second, Third, limits=Limits(max_hops=None)) as system:
        result = await system.run(Ping(), check=False)
    assert (result.steps, get_failure_reasons(result)) == (6, ["loop"])


@pytest.mark.parametrize("shards", [1, 3])
async def test_exponential_fan_out_stops_exactly_at_max_steps_or_max_spawns(shards):
    turns = []

    class Multiplier(Agent):
        @on
        async def fan_out_in_run(self, message: Ping) -> list[Ping]:
            turns.append(message.n)
            return [Ping(n=message.n * 10 + n) for n in range(1, 11)]

        @on
        async def fan_out_to_sessions(self, message: Pong, ctx: Context) -> None:
            for n in range(1, 11):
                ctx.publish(Pong(n=message.n * 10 + n), session=str(message.n * 10 + n))

    assert Limits().resolve_limits().max_spawns == 10_000
    limits = Limits(max_spawns=500)
    async with start_system(Multiplier, shards=shards, limits=limits) as system:
        result = await system.run(Ping(), check=False)
        assert (len(turns), result.steps, get_failure_reasons(result)) == (1000, 1000, ["steps"])
        await system.publish(Pong())
        assert (await system.run(Out())).status == "done"
        await system.settle()
        assert len(await system.runs()) == limits.max_spawns + 3
        assert {dead_letter.failure.reason for dead_letter in await system.dead_letters(limit=100)} == {"spawns"}


async def test_each_run_has_its_own_token_budget():
    def make_spender(input_type, output_type):
        class Spender(Agent):
            @on
            async def handle(self, message: input_type, ctx: Context) -> output_type:
                ctx.spend(100)
                return output_type()

        return Spender.options(name=input_type.__topic__)

    chain = make_spender(Start, Ping), make_spender(Ping, Pong), make_spender(Pong, Out)
    async with start_system(*chain, limits=Limits(max_tokens=500)) as system:
        results = await asyncio.gather(system.run(Start()), system.run(Start()))
        assert [(result.status, result.tokens) for result in results] == [("done", 300)] * 2
        run = await system.publish(Start(), limits=Limits(max_tokens=200))
        stopped_result = await run.result(check=False)
        assert (stopped_result.tokens, stopped_result.steps, get_failure_reasons(stopped_result)) == (
            200,
            2,
            ["tokens"],
        )
        await run.retry(Limits(max_tokens=300))
        resumed_result = await run.result()
        assert (resumed_result.status, resumed_result.tokens, resumed_result.steps) == ("done", 300, 3)


@pytest.mark.parametrize(
    ("tokens_per_branch", "expected_tokens", "expected_status"), [(100, 1000, "degraded"), (10, 200, "done")]
)
async def test_concurrent_reservations_do_not_exceed_max_tokens(tokens_per_branch, expected_tokens, expected_status):
    class FanOut(Agent):
        @on
        async def fan_out(self, message: Start) -> list[Ping]:
            return [Ping(n=n) for n in range(20)]

        @on
        async def work(self, message: Ping, ctx: Context) -> None:
            await ctx.reserve(100)
            await asyncio.sleep(0.001)
            ctx.spend(tokens_per_branch)

    async with start_system(FanOut, FallbackAgent, limits=Limits(max_tokens=1000)) as system:
        result = await system.run(Start())
    assert (result.tokens, result.status, get_failure_reasons(result)) == (
        expected_tokens,
        expected_status,
        ["tokens"] * (tokens_per_branch == 100),
    )


async def test_reservation_spent_by_finished_step_is_not_repeated():
    class Reserver(Agent):
        @on
        async def handle(self, message: Start, ctx: Context) -> Out:
            await ctx.reserve(80)
            await ctx.step("model", ctx.spend, 80)
            if ctx.attempt == 1:
                raise ConnectionError
            return Out()

    async with start_system(Reserver.options(retries=1), limits=Limits(max_tokens=100)) as system:
        assert (await system.run(Start())).tokens == 80


async def test_timed_out_turn_is_retried_then_passed_to_fallback():
    attempts = []

    class HangingAgent(Agent):
        @on
        async def handle(self, message: Start, ctx: Context) -> None:
            attempts.append(ctx.attempt)
            await asyncio.Event().wait()

    async with start_system(HangingAgent.options(retries=1), FallbackAgent) as system:
        run = await system.publish(Start())
        await system.advance(290)
        assert attempts == [1]
        await system.advance(320)
        result = await run.result()
    assert (attempts, result.status, result.output.text, result.errors[0].attempts) == (
        [1, 2],
        "degraded",
        "timeout",
        2,
    )
    assert "timeout=300" in result.errors[0].detail


async def test_deadline_stops_all_turns_with_one_failure():
    events = create_events()

    class Slow(Agent):
        @on
        async def fan_out(self, message: Start) -> list[Ping]:
            return [Ping(n=n) for n in range(3)]

        @on
        async def hang(self, message: Ping) -> None:
            try:
                await events["never"].wait()
            finally:
                events[message.n].set()

    async with start_system(Slow, FallbackAgent, limits=Limits(timeout=None)) as system:
        run = await system.publish(Start())
        await system.advance(86_000)
        assert await run.status() == "running"
        await system.advance(500)
        result = await run.result()
        await asyncio.gather(*(events[n].wait() for n in range(3)))
    assert (result.status, get_failure_reasons(result)) == ("degraded", ["deadline"])


async def test_restart_on_retries_with_new_agent_instance():
    class Client(Agent):
        def __init__(self):
            self.is_broken = not instances
            instances.append(self)

        @on
        async def handle(self, message: Start) -> Out:
            if self.is_broken:
                raise ConnectionError
            return Out()

    instances = []
    async with start_system(Client.options(retries=1, restart_on=(ConnectionError,))) as system:
        assert (await system.run(Start())).status == "done"
        (restart,) = await system.restarts()
    assert (len(instances), restart.counted) == (2, False)
    assert "ConnectionError" in restart.cause


async def test_failure_logs_are_escaped_and_throttled(caplog):
    class FailingAgent(Agent):
        @on("bad")
        async def handle(self, event: Event) -> None:
            raise ValueError("\x1b[2Jgone\ud800")

    with caplog.at_level(logging.ERROR, "raybus"):
        async with start_system(FailingAgent) as system:
            assert len([result async for result in system.map(Event(topic="bad") for _ in range(50))]) == 50
    assert len(caplog.messages) == 4
    assert r"ValueError: \x1b[2Jgone\ud800" in caplog.messages[0]
    assert "47 more times" in caplog.messages[3]


async def test_turn_of_cancelled_ask_counts_as_step():
    callee_started = asyncio.Event()

    class CancellingAsker(Agent):
        @on
        async def handle(self, message: Start, ctx: Context) -> Start:
            callee_started.clear()
            ask = asyncio.create_task(ctx.ask(Ping(n=message.n), Pong))
            await callee_started.wait()
            ask.cancel()
            return Start(n=message.n + 1)

        @on
        async def hang(self, message: Ping) -> None:
            started_numbers.append(message.n)
            callee_started.set()
            await asyncio.Event().wait()

    started_numbers = []
    async with start_system(CancellingAsker, limits=Limits(max_steps=6)) as system:
        result = await system.run(Start(), check=False)
    assert (started_numbers, result.steps, get_failure_reasons(result)) == ([0, 1, 2], 6, ["steps"])
