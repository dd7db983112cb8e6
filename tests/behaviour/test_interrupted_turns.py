"""An interrupted turn still counts toward its run's tokens and steps."""

import asyncio

import pytest

from raybus import Agent, Context, Human, Limits, on
from tests.apps.basic import Extra, Out, Ping, Pong, Start
from tests.support.systems import create_events, get_failure_reasons, start_system


def make_spender(events, method_name="step"):
    class Spender(Agent):
        @on
        async def spend(self, _: Ping, ctx: Context) -> Pong:
            async def call() -> None:
                ctx.spend(10)
                events["spent"].set()
                await events["finish"].wait()

            await getattr(ctx, method_name)("call", call)
            return Pong()

    return Spender


def make_cancelling_asker(events):
    class CancellingAsker(Agent):
        @on
        async def handle(self, _: Start, ctx: Context) -> Extra:
            ask = asyncio.create_task(ctx.ask(Ping(), Pong))
            await events["cancel ask"].wait()
            ask.cancel()
            return Extra()

    return CancellingAsker


async def wait_for_token_usage(system, events):
    """Wait until the step has called `ctx.spend` and the broker has recorded the tokens."""
    await events["spent"].wait()
    await system.advance(0)


@pytest.mark.parametrize(
    ("interruption", "expected_status"), [("cancel", "cancelled"), ("deadline", "failed"), ("kill", "failed")]
)
async def test_tokens_of_interrupted_step_are_counted(interruption, expected_status):
    events = create_events()
    async with start_system(make_spender(events, "once"), outputs=[Pong], limits=Limits(deadline=60)) as system:
        run = await system.publish(Ping())
        await wait_for_token_usage(system, events)
        interrupt_functions = {
            "cancel": run.cancel,
            "deadline": lambda: system.advance(61),
            "kill": lambda: system.crash("spender"),
        }
        await interrupt_functions[interruption]()
        result = await run.result(check=False)
        await system.crash("broker")
        assert (result.status, result.tokens, (await run.result(check=False)).tokens) == (expected_status, 10, 10)


@pytest.mark.parametrize("crash_target", ["spender", "broker"])
async def test_tokens_of_step_repeated_after_crash_are_counted_once(crash_target):
    events = create_events()
    async with start_system(make_spender(events), outputs=[Pong]) as system:
        run = await system.publish(Ping())
        await wait_for_token_usage(system, events)
        await system.crash(crash_target)
        events["finish"].set()
        assert (await run.result()).tokens == 10


async def test_cancelled_callee_turn_and_its_tokens_count_after_broker_crash():
    events = create_events()

    async with start_system(make_cancelling_asker(events), make_spender(events), Human(Extra, Out)) as system:
        run = await system.publish(Start())
        await wait_for_token_usage(system, events)
        events["cancel ask"].set()
        await system.settle()
        await system.crash("broker")
        (request,) = await system.requests(Extra)
        await system.answer(request.id, Out())
        result = await run.result()
    assert (result.steps, result.tokens) == (2, 10)


async def test_turns_in_flight_at_max_steps_stay_admitted_after_broker_crash():
    events, started = create_events(), set()

    class FanOut(Agent):
        @on
        async def fan_out(self, _: Start) -> list[Ping]:
            await events["slow"].wait()
            return [Ping(n=n) for n in range(9)]

        @on
        async def work(self, ping: Ping) -> None:
            started.add(ping.n)
            events[len(started)].set()
            await events["crashed"].wait()

    class Slow(Agent):
        @on
        async def work(self, _: Start) -> None:
            started.add("slow")
            events["slow"].set()
            await events["crashed"].wait()

    async with start_system(FanOut, Slow, limits=Limits(max_steps=5)) as system:
        run = await system.publish(Start())
        await events[4].wait()
        await system.crash("broker")
        events["crashed"].set()
        result = await run.result(check=False)
    assert (started, result.steps, get_failure_reasons(result)) == ({"slow", 0, 1, 2}, 5, ["steps"])


async def test_callee_turn_cancelled_before_any_record_counts_after_broker_crash():
    events = create_events()

    class HangingAgent(Agent):
        @on
        async def hang(self, _: Ping) -> None:
            events["cancel ask"].set()
            await events["never"].wait()

    async with start_system(make_cancelling_asker(events), HangingAgent, Human(Extra, Out)) as system:
        run = await system.publish(Start())
        await system.settle()
        await system.crash("broker")
        (request,) = await system.requests(Extra)
        await system.answer(request.id, Out())
        assert (await run.result()).steps == 2


async def test_tokens_of_failing_step_are_counted_on_every_attempt():
    class Flaky(Agent):
        @on
        async def handle(self, _: Start, ctx: Context) -> None:
            def call() -> None:
                ctx.spend(10)
                raise ConnectionError

            await ctx.step("call", call)

    async with start_system(Flaky.options(retries=1)) as system:
        run = await system.publish(Start())
        assert (await run.result(check=False)).tokens == 20
        await run.retry()
        assert (await run.result(check=False)).tokens == 40
