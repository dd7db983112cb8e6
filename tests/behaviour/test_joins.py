"""Joins: how inputs are grouped, when a join fires, and what a retry does to it."""

import asyncio

import pytest

from raybus import Agent, Context, Event, Human, Limits, Message, on
from tests.apps.basic import Extra, Out, Ping, Pong, Start
from tests.support.systems import create_events, get_failure_reasons, start_system


class FanOut(Agent):
    @on
    async def fan_out(self, message: Start) -> list[Ping]:
        return [Ping(n=n) for n in range(message.n)]


class ReverseOrderEcho(Agent):
    @on
    async def echo(self, message: Ping) -> Pong:
        await asyncio.sleep(0.002 * max(0, 4 - message.n))
        return Pong(n=message.n)


class Concatenator(Agent):
    @on
    async def concatenate(self, pongs: list[Pong]) -> Out:
        return Out(text=" ".join(str(pong.n) for pong in pongs))


class Multiplier(Agent):
    @on
    async def produce_extra(self, message: Ping) -> Extra | None:
        return Extra(n=message.n * 10) if message.n != 3 else None


class Pair(Agent):
    @on
    async def add_pair(self, pong: Pong, extra: Extra) -> Out:
        return Out(n=pong.n + extra.n)


async def test_list_input_receives_all_messages_in_branch_order():
    async with start_system(FanOut, ReverseOrderEcho, Concatenator) as system:
        results = await asyncio.gather(system.run(Start(n=4)), system.run(Start(n=1)), system.run(Start(n=0)))
    assert [[output.text for output in result.outputs] for result in results] == [["0 1 2 3"], ["0"], []]


async def test_single_inputs_pair_within_branch_and_missing_input_is_named():
    async with start_system(FanOut, ReverseOrderEcho, Multiplier, Pair) as system:
        result = await system.run(Start(n=4), check=False)
    assert (sorted(output.n for output in result.outputs), get_failure_reasons(result)) == ([0, 11, 22], ["join"])
    assert "'extra' (parameter extra)" in result.errors[0].detail


async def test_join_fires_without_missing_optional_input():
    class OptionalPair(Agent):
        @on
        async def add_pair(self, pong: Pong, extra: Extra | None = None) -> Out:
            return Out(n=pong.n + (extra.n if extra else 100))

    async with start_system(FanOut, ReverseOrderEcho, Multiplier, OptionalPair) as system:
        assert sorted(output.n for output in (await system.run(Start(n=4))).outputs) == [0, 11, 22, 103]


async def test_branches_share_an_ancestor_message():
    class Config(Agent):
        @on
        async def handle(self, message: Start) -> Extra:
            return Extra(n=100)

    async with start_system(FanOut, Config, ReverseOrderEcho, Pair) as system:
        assert [output.n for output in (await system.run(Start(n=3))).outputs] == [100, 101, 102]


class Item(Message):
    n: int


class Part(Message):
    total: int


async def test_nested_fan_outs_are_joined_innermost_first():
    class Split(Agent):
        @on
        async def split(self, message: Ping) -> list[Item]:
            return [Item(n=message.n * 10 + n) for n in range(message.n)]

    class NestedSum(Agent):
        @on
        async def sum_parts(self, start: Start, parts: list[Part]) -> Out:
            return Out(n=start.n, text=str([sum_items.total for sum_items in parts]))

        @on
        async def sum_items(self, ping: Ping, items: list[Item]) -> Part:
            return Part(total=sum(item.n for item in items))

    async with start_system(FanOut, Split, NestedSum) as system:
        assert (await system.run(Start(n=4))).outputs == [Out(n=4, text="[0, 10, 41, 93]")]


async def test_join_in_loop_fires_once_per_iteration():
    class LoopingSum(Agent):
        @on
        async def sum_pongs(self, pongs: list[Pong]) -> Start | Out:
            return Start(n=len(pongs) + 1) if len(pongs) < 4 else Out(n=len(pongs))

    async with start_system(FanOut, ReverseOrderEcho, LoopingSum, limits=Limits(max_hops=12)) as system:
        result = await system.run(Start(n=1))
    assert (result.outputs, result.steps) == ([Out(n=4)], 4 * 2 + 10)


async def test_each_ask_joins_its_own_fan_out():
    class Asker(Agent):
        @on
        async def handle(self, message: Extra, ctx: Context) -> Out:
            return Out(text="|".join(output.text for output in await ctx.gather([Start(n=2), Start(n=3)], Out)))

    async with start_system(Asker, FanOut, ReverseOrderEcho, Concatenator) as system:
        assert (await system.run(Extra())).outputs == [Out(text="0 1|0 1 2")]


@pytest.mark.parametrize("crash_target", ["broker", "pair"])
async def test_join_waits_for_human_answer_across_crash(crash_target):
    async with start_system(ReverseOrderEcho, Human(Ping, Extra), Pair) as system:
        run = await system.publish(Ping(n=5))
        await system.settle()
        await system.crash(crash_target)
        assert await run.status() == "waiting"
        assert any("rest of its join" in line for line in await run.waits_for())
        (request,) = await system.requests(Ping)
        await system.answer(request.id, Extra(n=2))
        result = await run.result()
    assert (result.outputs, result.steps) == ([Out(n=7)], 2)


async def test_repeated_producer_does_not_fill_another_input():
    events, late_flags_at_join = create_events(), []

    class Producer(Agent):
        @on
        async def produce(self, message: Start, ctx: Context) -> Ping:
            ctx.publish(Pong())
            events["started"].set()
            if ctx.attempt == 1:
                await events["never"].wait()
            return Ping()

    class LateProducer(Agent):
        @on
        async def produce(self, message: Start) -> Extra:
            await events["late"].wait()
            return Extra()

        @on
        async def join(self, ping: Ping, pong: Pong, extra: Extra) -> None:
            late_flags_at_join.append(events["late"].is_set())

    async with start_system(Producer, LateProducer) as system:
        pings = system.subscribe("ping")
        run = await system.publish(Start())
        await events["started"].wait()
        await system.crash(Producer)
        await anext(pings)
        events["late"].set()
        await run.result()
    assert late_flags_at_join == [True]


async def test_retry_completes_join_whose_producer_failed():
    is_failing = [True]

    class Flaky(Agent):
        @on
        async def produce_extra(self, message: Ping) -> Extra:
            if is_failing:
                raise ConnectionError
            return Extra(n=10)

    async with start_system(ReverseOrderEcho, Flaky, Pair) as system:
        run = await system.publish(Ping(n=5))
        assert get_failure_reasons(await run.result(check=False)) == ["error", "join"]
        is_failing.clear()
        await run.retry()
        result = await run.result()
        assert (result.status, result.outputs, await system.dead_letters()) == ("done", [Out(n=15)], [])


def make_flaky_agent(failing_numbers):
    class Flaky(Agent):
        @on
        async def echo(self, message: Item) -> Pong:
            if message.n in failing_numbers:
                raise ConnectionError
            return Pong(n=message.n)

    return Flaky


async def collect_outputs_around_retry(failing_numbers, message, *children):
    async with start_system(make_flaky_agent(failing_numbers), *children) as system:
        run = await system.publish(message)
        outputs_before = (await run.result(check=False)).outputs
        failing_numbers.clear()
        await system.crash("broker")
        await run.retry()
        return [output.text for output in outputs_before], [
            output.text for output in (await run.result()).outputs[len(outputs_before) :]
        ]


@pytest.mark.parametrize(("item_count", "failing_numbers", "expected_partial"), [(2, {0}, "1"), (4, {1, 2}, "0 3")])
async def test_list_join_fires_with_complete_inputs_after_retry(item_count, failing_numbers, expected_partial):
    class Split(Agent):
        @on
        async def split(self, message: Start) -> list[Item]:
            return [Item(n=n) for n in range(message.n)]

    expected_complete = " ".join(map(str, range(item_count)))
    assert await collect_outputs_around_retry(set(failing_numbers), Start(n=item_count), Split, Concatenator) == (
        [expected_partial],
        [expected_complete],
    )


async def test_retry_replaces_only_partial_results_in_downstream_joins():
    joined_numbers = []

    class Split(Agent):
        @on
        async def split(self, message: Ping) -> list[Item]:
            return [Item(n=message.n * 10 + n) for n in range(2)]

        @on
        async def sum_pongs(self, ping: Ping, pongs: list[Pong]) -> Part:
            joined_numbers.append(ping.n)
            return Part(total=sum(pong.n for pong in pongs))

        @on
        async def sum_parts(self, start: Start, parts: list[Part]) -> Out:
            return Out(text=str([part.total for part in parts]))

    outputs = await collect_outputs_around_retry({11}, Start(n=3), FanOut, Split)
    assert (outputs, joined_numbers) == ((["[1, 10, 41]"], ["[1, 21, 41]"]), [0, 1, 2, 1])


class Fork(Agent):
    @on
    async def fork(self, message: Start) -> list[Pong | Ping]:
        return [Pong(n=1), Ping(n=2), Ping(n=3)]


class Subtotal(Agent):
    @on
    async def add(self, pings: list[Ping], ctx: Context) -> None:
        ctx.publish(Pong(n=sum(ping.n for ping in pings)))


class Total(Agent):
    @on
    async def add(self, pongs: list[Pong]) -> Out:
        return Out(n=sum(pong.n for pong in pongs))


class UndeclaredTotal(Agent):
    @on
    async def add(self, pongs: list[Pong], ctx: Context) -> None:
        ctx.publish(Out(n=sum(pong.n for pong in pongs)))


def build_pongs(pings):
    return [Pong(n=ping.n) for ping in pings]


class IndirectSubtotal(Agent):
    @on
    async def add(self, pings: list[Ping], ctx: Context) -> None:
        self.publish_pongs(ctx, pings)

    @staticmethod
    def publish_pongs(ctx, pings):
        for pong in build_pongs(pings):
            ctx.publish(pong)


class DynamicSubtotal(Agent):
    @on
    async def add(self, pings: list[Ping], ctx: Context) -> None:
        ctx.publish(Event(topic="pong", payload={"n": sum(ping.n for ping in pings)}))


@pytest.mark.parametrize("step", [1, -1])
@pytest.mark.parametrize("total", [Total, UndeclaredTotal])
@pytest.mark.parametrize("subtotal", [Subtotal, IndirectSubtotal])
async def test_upstream_join_using_ctx_publish_fires_first_in_first_run(subtotal, total, step):
    async with start_system(Fork, *(subtotal, total)[::step]) as system:
        assert [output.n for output in (await system.run(Start())).outputs] == [6]


async def test_learned_join_order_survives_broker_crash():
    async with start_system(Fork, UndeclaredTotal, DynamicSubtotal) as system:
        await system.run(Ping())
        await system.crash("broker")
        assert [output.n for output in (await system.run(Start())).outputs] == [6]
