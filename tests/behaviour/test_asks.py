"""`ctx.ask` and `ctx.gather`: replies, failures, nesting and deadlock detection."""

import asyncio

import pytest

from raybus import Agent, Context, Failed, Failure, Human, Limits, Message, on
from tests.apps.basic import Echo, Extra, FallbackAgent, NumberLog, Out, Ping, Pong, Start
from tests.support.systems import create_events, get_failure_reasons, start_system


class Asker(Agent):
    @on
    async def handle(self, message: Start, ctx: Context) -> Out:
        return Out(n=(await ctx.ask(Ping(n=message.n), Pong)).n)


class UnreliableEcho(Agent):
    @on
    async def echo(self, ping: Ping) -> Pong | None:
        if ping.n == 1:
            raise ValueError("n=1 is rejected")
        await asyncio.sleep(0.002 * (5 - ping.n))
        return Pong(n=ping.n) if ping.n != 2 else None


async def test_reply_is_delivered_only_to_asker_and_observers():
    observed_numbers = []

    class Subscriber(Agent):
        @on
        async def handle(self, message: Pong) -> Extra:
            return Extra()

        @on(observe=True)
        async def observe(self, message: Pong) -> None:
            observed_numbers.append(message.n)

    async with start_system(
        Asker, Echo, Echo.options(name="second_echo"), Subscriber, outputs=[Out, Extra, Pong]
    ) as system:
        result = await system.run(Start(n=4))
    assert (result.outputs, result.steps, observed_numbers) == ([Out(n=4)], 3, [4, 4])


async def test_gather_preserves_order_and_can_return_failures():
    class Gatherer(Agent):
        @on
        async def handle(self, message: Start, ctx: Context) -> Out:
            replies = await ctx.gather([Ping(n=n) for n in range(5)], Pong, return_exceptions=bool(message.n))
            return Out(
                text=" ".join(reply.failure.reason if isinstance(reply, Failed) else str(reply.n) for reply in replies)
            )

    async with start_system(Gatherer, UnreliableEcho) as system:
        caught_result, raised_result = await system.run(Start(n=1)), await system.run(Start(), check=False)
    assert (caught_result.status, caught_result.output.text) == ("degraded", "0 error no_reply 3 4")
    assert (raised_result.status, get_failure_reasons(raised_result)) == ("failed", ["error"])


@pytest.mark.parametrize(("callee", "reason"), [([], "unrouted"), ([UnreliableEcho], "no_reply")])
async def test_ask_fails_immediately_when_no_reply_is_possible(callee, reason):
    async with start_system(Asker, *callee) as system:
        result = await system.run(Start(n=2), check=False)
        assert (result.status, get_failure_reasons(result), len(await system.dead_letters())) == ("failed", [reason], 1)


class Descend(Message):
    depth: int


class RecursiveAsker(Agent):
    @on
    async def descend(self, message: Descend, ctx: Context) -> Out:
        if not message.depth:
            return Out()
        if message.depth < 0:
            return await ctx.ask(Ping(n=1) if message.depth == -1 else Descend(depth=message.depth + 1), Out)
        return Out(n=(await ctx.ask(Descend(depth=message.depth - 1), Out)).n + 1)


async def test_asks_nest_to_any_depth_with_concurrency_1():
    async with start_system(
        RecursiveAsker.options(concurrency=1), limits=Limits(max_hops=None, max_steps=None)
    ) as system:
        assert (await system.run(Descend(depth=1500))).output.n == 1500


async def test_uncaught_failure_propagates_through_asks_and_is_stored_and_published_once():
    failed_agents = []

    class FailureListener(Agent):
        @on
        async def record_failure(self, failure: Failure) -> None:
            failed_agents.append(failure.agent)

    async with start_system(RecursiveAsker, UnreliableEcho, FailureListener) as system:
        result = await system.run(Descend(depth=-3), check=False)
        assert (result.status, get_failure_reasons(result), failed_agents) == ("failed", ["error"], ["unreliable_echo"])
        assert (
            "descend -> recursive_asker, descend -> recursive_asker, ping -> unreliable_echo" in result.errors[0].detail
        )


async def test_fallback_output_replaces_the_reply():
    class CacheFallback(Agent):
        @on("error.ping")
        async def read_cache(self, failure: Failure) -> Pong:
            return Pong(n=-failure.payload["n"])

    async with start_system(Asker, UnreliableEcho, CacheFallback) as system:
        result = await system.run(Start(n=1))
    assert (result.status, result.output) == ("degraded", Out(n=-1))


async def test_second_attempt_does_not_receive_reply_to_a_different_ask():
    events, asked_numbers = create_events(), []

    class ChangingAsker(Agent):
        @on
        async def handle(self, message: Start, ctx: Context) -> Out:
            first_reply = await ctx.ask(Ping(n=0), Pong)
            reply = await ctx.ask(Ping(n=ctx.attempt), Pong)
            events["asked"].set()
            if ctx.attempt == 1:
                await events["never"].wait()
            return Out(n=first_reply.n + reply.n)

    class RecordingEcho(Agent):
        @on
        async def echo(self, ping: Ping) -> Pong:
            asked_numbers.append(ping.n)
            return Pong(n=ping.n * 10)

    async with start_system(ChangingAsker, RecordingEcho) as system:
        run = await system.publish(Start())
        await events["asked"].wait()
        await system.crash(ChangingAsker)
        assert ((await run.result()).output.n, asked_numbers) == (20, [0, 1, 2])


async def test_cancelled_ask_withdraws_its_human_request():
    class TimedAsker(Agent):
        @on
        async def handle(self, message: Start, ctx: Context) -> Out:
            try:
                await asyncio.wait_for(ctx.ask(Ping(), Pong), 0.01)
            except TimeoutError:
                return Out(text="timed out")

    async with start_system(TimedAsker, Human(Ping, Pong)) as system:
        assert (await system.run(Start())).output.text == "timed out"
        assert await system.requests() == []


@pytest.mark.slow
async def test_ten_thousand_reentrant_asks_complete():
    class Caller(Agent):
        @on
        async def handle(self, message: Start, ctx: Context) -> Out:
            return Out(n=(await ctx.ask(Ping(n=message.n), Pong)).n)

        @on
        async def serve(self, message: Extra) -> Descend:
            return Descend(depth=message.n)

    class Relay(Agent):
        @on
        async def relay(self, message: Ping, ctx: Context) -> Pong:
            return Pong(n=(await ctx.ask(Extra(n=message.n), Descend)).depth)

    async with start_system(Caller, Relay) as system:
        results = await asyncio.gather(*(system.run(Start(n=n)) for n in range(10_000)))
    assert [result.output.n for result in results] == list(range(10_000))


class Route(Message):
    """A message that each agent forwards by asking the first of `remaining_agents`."""

    remaining_agents: str


def make_relay_agents(names, is_stateful, before_ask=None):
    async def ask_next(ctx, message):
        if before_ask is not None:
            await before_ask(message)
        return (
            await ctx.ask(ROUTE_TYPES[message.remaining_agents[0]](remaining_agents=message.remaining_agents[1:]), Out)
            if message.remaining_agents
            else Out(text="end")
        )

    def make_relay_agent(name):
        message_type = ROUTE_TYPES[name]

        class StatefulRelay(Agent):
            @on
            async def handle(self, message: message_type, log: NumberLog, ctx: Context) -> Out:
                return await ask_next(ctx, message)

        class StatelessRelay(Agent):
            @on
            async def handle(self, message: message_type, ctx: Context) -> Out:
                return await ask_next(ctx, message)

        return (StatefulRelay if is_stateful else StatelessRelay).options(name=name)

    return [make_relay_agent(name) for name in names]


ROUTE_TYPES = {name: type(f"To{name.upper()}", (Route,), {}) for name in "abc"}


@pytest.mark.parametrize(("route", "cycle"), [("a", "a -> a"), ("ba", "a -> b -> a"), ("bc", None)])
@pytest.mark.parametrize("is_stateful", [True, False])
async def test_wait_cycle_fails_immediately_and_names_its_agents(route, cycle, is_stateful):
    async with start_system(*make_relay_agents("abc", is_stateful)) as system:
        result = await system.run(ROUTE_TYPES["a"](remaining_agents=route), session="s", check=False)
    if is_stateful and cycle:
        assert (result.status, get_failure_reasons(result)) == ("failed", ["deadlock"])
        assert f"waits: {cycle}." in result.errors[0].detail
    else:
        assert (result.status, result.output.text) == ("done", "end")


async def test_wait_cycle_across_runs_fails_only_the_last_ask():
    barrier = asyncio.Barrier(2)

    async def wait_for_both(message):
        if message.remaining_agents:
            await barrier.wait()

    async with start_system(*make_relay_agents("ab", True, wait_for_both)) as system:
        runs = (
            system.run(ROUTE_TYPES[first_name](remaining_agents=second_name), session="s", check=False)
            for first_name, second_name in ("ab", "ba")
        )
        results = await asyncio.gather(*runs)
    assert sorted((result.status, *get_failure_reasons(result)) for result in results) == [
        ("done",),
        ("failed", "deadlock"),
    ]


@pytest.mark.parametrize("session_count", [50, pytest.param(5000, marks=pytest.mark.slow)])
async def test_every_deadlocked_session_receives_fallback_output(session_count):
    async with start_system(*make_relay_agents("abc", True), FallbackAgent) as system:
        runs = (system.run(ROUTE_TYPES["a"](remaining_agents="bca"), session=str(n)) for n in range(session_count))
        results = await asyncio.gather(*runs)
    assert {(result.status, result.output.text) for result in results} == {("degraded", "deadlock")}


async def test_fallback_runs_in_agent_that_awaits_a_reply():
    class Planner(Agent):
        @on
        async def handle(self, message: Start, log: NumberLog, ctx: Context) -> Out:
            return Out(n=(await ctx.ask(Ping(n=1), Pong)).n)

        @on
        async def handle_failure(self, failure: Failure, log: NumberLog) -> Out:
            return Out(text=failure.reason)

    async with start_system(Planner, UnreliableEcho) as system:
        result = await system.run(Start())
    assert (result.status, result.outputs) == ("degraded", [Out(text="error")])


async def test_asker_gets_the_callees_failure_even_if_a_fallback_fails_first():
    fallback_failed = asyncio.Event()

    class Middle(Agent):
        @on
        async def handle(self, ping: Ping, ctx: Context) -> Pong:
            try:
                return await ctx.ask(Extra(), Pong)
            finally:
                await fallback_failed.wait()

    class Silent(Agent):
        @on
        async def handle(self, extra: Extra) -> None:
            pass

    class BrokenFallback(Agent):
        @on
        async def handle(self, failure: Failure) -> None:
            fallback_failed.set()
            raise ConnectionError

    class Caller(Agent):
        @on
        async def handle(self, message: Start, ctx: Context) -> Out:
            (failed,) = await ctx.gather([Ping()], Pong, return_exceptions=True)
            return Out(text=failed.failure.reason)

    async with start_system(Caller, Middle, Silent, BrokenFallback) as system:
        assert (await system.run(Start(), check=False)).output.text == "no_reply"
