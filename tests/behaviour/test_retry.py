"""Retries that must do more than reopen a dead letter: incomplete joins, and asks that had no reply."""

import contextlib
import itertools

import msgspec
import pytest

from raybus import Agent, Context, Failed, Human, Message, on
from raybus.actors.broker.execution import reruns
from raybus.actors.broker.requests import commands
from raybus.actors.protocol import records
from tests.apps.basic import Extra, NumberLog, Out, Ping, Pong, Start
from tests.support.polling import wait_until
from tests.support.systems import get_failure_reasons, start_system


class Total(Message):
    n: int


class Question(Message):
    pass


class Answer(Message):
    pass


class Split(Agent):
    @on
    async def split(self, message: Start) -> list[Ping]:
        return [Ping(n=n) for n in range(1, message.n + 1)]


class Asker(Agent):
    @on
    async def ask(self, message: Start, ctx: Context) -> Out:
        return Out(n=(await ctx.ask(Ping(n=message.n), Pong)).n)


def make_branch(failing_numbers):
    class Branch(Agent):
        @on
        async def echo(self, ping: Ping) -> Pong:
            if ping.n in failing_numbers:
                raise ConnectionError
            return Pong(n=ping.n)

    return Branch


async def publish_failing(system, message, session=None):
    run = await system.publish(message, session)
    assert (await run.result(check=False)).status == "failed"
    return run


async def retry_run(system, run, **options):
    """Restart the broker on both sides of the retry, so that its records must replay."""
    await system.crash("broker")
    await run.retry(**options)
    result = await run.result(check=False)
    await system.crash("broker")
    assert (await run.result(check=False)).status == result.status
    return result


@pytest.mark.parametrize("failing_numbers", [{1, 2, 3}, {2}])
async def test_failed_join_fires_once_with_complete_set_and_keeps_step_records(failing_numbers):
    failing_numbers, input_sets, charges = set(failing_numbers), [], []

    class Sum(Agent):
        @on
        async def add(self, _: Start, pongs: list[Pong], ctx: Context) -> Out:
            input_sets.append([pong.n for pong in pongs])
            await ctx.once("charge", charges.append, 1)
            return Out(n=pongs[0].n + pongs[1].n + pongs[2].n)

    async with start_system(Split, make_branch(failing_numbers), Sum) as system:
        run = await publish_failing(system, Start(n=3))
        failing_numbers.clear()
        result = await retry_run(system, run)
        assert (result.status, result.outputs, await system.dead_letters()) == ("done", [Out(n=6)], [])
    assert (input_sets[1:], charges) == ([[1, 2, 3]], [1])


async def test_failed_join_keeps_its_key_while_branches_still_fail():
    failing_numbers, keys = {1, 2}, []

    class Maximum(Agent):
        @on
        async def select(self, _: Start, pongs: list[Pong], ctx: Context) -> Out:
            keys.append(ctx.key)
            return Out(n=max(pong.n for pong in pongs))

    async with start_system(Split, make_branch(failing_numbers), Maximum) as system:
        run = await publish_failing(system, Start(n=2))
        assert get_failure_reasons(await retry_run(system, run)) == ["error"] * 3
        assert keys == [keys[0]] * 2
        failing_numbers.clear()
        result = await retry_run(system, run)
    assert (result.status, result.outputs) == ("done", [Out(n=2)])


async def test_join_that_failed_on_missing_optional_input_gets_it():
    failing_numbers = {1}

    class Pair(Agent):
        @on
        async def add(self, ping: Ping, pong: Pong | None = None) -> Out:
            return Out(n=ping.n + pong.n)

    async with start_system(make_branch(failing_numbers), Pair) as system:
        run = await publish_failing(system, Ping(n=1))
        failing_numbers.clear()
        result = await retry_run(system, run)
    assert (result.status, result.outputs) == ("done", [Out(n=2)])


@pytest.mark.parametrize("consumer", ["turn", "join", "callee"])
async def test_failure_downstream_of_incomplete_join_is_superseded(consumer):
    failing_numbers, divisors = {1, 2}, []

    def divide(total):
        divisors.append(total.n)
        return 6 // total.n

    class Sum(Agent):
        @on
        async def add(self, _: Start, pongs: list[Pong], ctx: Context) -> Total | Out:
            total = Total(n=sum(pong.n for pong in pongs))
            return Out(n=(await ctx.ask(total, Extra)).n) if consumer == "callee" else total

    class Turn(Agent):
        @on
        async def divide(self, total: Total) -> Out | Extra:
            return (Extra if consumer == "callee" else Out)(n=divide(total))

    class Join(Agent):
        @on
        async def divide(self, _: Start, totals: list[Total]) -> Out:
            (total,) = totals
            return Out(n=divide(total))

    async with start_system(Split, make_branch(failing_numbers), Sum, Join if consumer == "join" else Turn) as system:
        run = await publish_failing(system, Start(n=2))
        failing_numbers.clear()
        result = await retry_run(system, run)
    assert (result.status, result.outputs, divisors) == ("done", [Out(n=2)], [0, 3])


async def test_replacement_join_resumes_the_failed_callee_of_the_same_ask():
    failing_numbers, charges = {1}, []

    class Sum(Agent):
        @on
        async def add(self, _: Start, pongs: list[Pong], ctx: Context) -> Out:
            await ctx.ask(Question(), Answer)
            return Out(n=len(pongs))

    class Shop(Agent):
        @on
        async def sell(self, _: Question, ctx: Context) -> Answer:
            await ctx.once("charge", charges.append, 1)
            if failing_numbers:
                raise ConnectionError
            return Answer()

    async with start_system(Split, make_branch(failing_numbers), Sum, Shop) as system:
        run = await publish_failing(system, Start(n=2))
        failing_numbers.clear()
        result = await retry_run(system, run)
    assert (result.status, result.outputs, charges) == ("done", [Out(n=2)], [1])


async def test_rerun_keeps_steps_asks_key_and_commits_nothing_twice():
    is_fixed, calls, keys = [], [], []

    class Callee(Agent):
        @on
        async def work(self, ping: Ping, log: NumberLog, ctx: Context) -> Pong | None:
            keys.append(ctx.key)
            await ctx.step("read", calls.append, "step")
            await ctx.once("charge", calls.append, "once")
            await ctx.ask(Question(), Answer)
            log.numbers.append(ping.n)
            ctx.publish(Out(text="receipt"))
            return Pong(n=len(log.numbers)) if is_fixed else None

    async with start_system(Asker, Callee, Human(Question, Answer)) as system:
        run = await system.publish(Start(n=7), "s")
        await wait_until(system.requests)
        await system.answer((await system.requests())[0].id, Answer())
        assert get_failure_reasons(await run.result(check=False)) == ["no_reply"]
        assert get_failure_reasons(await retry_run(system, run)) == ["no_reply"]
        is_fixed.append(True)
        result = await retry_run(system, run)
        assert (result.status, result.outputs) == ("done", [Out(text="receipt"), Out(n=1)])
        assert ((await system.state(Callee, "s", NumberLog)).numbers, await system.dead_letters()) == ([7], [])
    assert (calls, keys) == (["step", "once"], [keys[0]] * 3)


@pytest.mark.parametrize(
    ("fixed_agent", "expected_turns"), [("last", ["last"]), ("first", ["last", "first"])]
)  # fmt: skip
async def test_chain_is_rerun_backwards_until_one_turn_replies(fixed_agent, expected_turns):
    fixed_agents, turns = set(), []

    def run_turn(name, ctx):
        turns.append(name)
        if name in fixed_agents:
            ctx.publish(Pong(n=5))

    class Chain(Agent):
        @on
        async def first(self, _: Ping, ctx: Context) -> Extra:
            run_turn("first", ctx)
            return Extra()

        @on
        async def last(self, _: Extra, ctx: Context) -> None:
            run_turn("last", ctx)

    async with start_system(Asker, Chain) as system:
        run = await publish_failing(system, Start())
        fixed_agents.add(fixed_agent)
        result = await retry_run(system, run)
    assert (result.status, result.outputs, turns[2:]) == ("done", [Out(n=5)], expected_turns)


@pytest.mark.parametrize("caught_types", [(), (Failed,)])
async def test_rerun_reaches_the_callee_of_a_nested_ask(caught_types):
    is_fixed = []

    class Middle(Agent):
        @on
        async def relay(self, _: Ping, ctx: Context) -> Pong | None:
            with contextlib.suppress(*caught_types):
                return Pong(n=(await ctx.ask(Question(), Extra)).n)

    class Callee(Agent):
        @on
        async def work(self, _: Question) -> Extra | None:
            return Extra(n=4) if is_fixed else None

    async with start_system(Asker, Middle, Callee) as system:
        run = await publish_failing(system, Start())
        is_fixed.append(True)
        result = await retry_run(system, run)
        assert (result.status, result.outputs, await system.dead_letters()) == ("done", [Out(n=4)], [])


def make_stateful_callee(code):
    class Callee(Agent):
        @on
        async def work(self, _: Ping, log: NumberLog) -> Pong | None:
            log.numbers.append(code["value"])
            return Pong(n=len(log.numbers)) if code["replies"] else None

        @on
        async def append(self, extra: Extra, log: NumberLog) -> None:
            log.numbers.append(extra.n)

    return Callee


@pytest.mark.parametrize(
    ("value", "has_later_turn", "expected_reasons", "expected_state"),
    [(1, True, [], [0, 1, 9]), (2, False, [], [0, 2]), (2, True, ["diverged"], [0, 1, 9])],
)
async def test_rerun_applies_its_state_change_once(value, has_later_turn, expected_reasons, expected_state):
    code = {"value": 1, "replies": False}
    async with start_system(Asker, make_stateful_callee(code)) as system:
        await system.run(Extra(n=0), "s")
        run = await publish_failing(system, Start(), "s")
        if has_later_turn:
            await system.run(Extra(n=9), "s")
        code.update(value=value, replies=True)
        result = await retry_run(system, run)
        assert (get_failure_reasons(result), (await system.state("callee", "s", NumberLog)).numbers) == (
            expected_reasons,
            expected_state,
        )
    assert result.outputs == ([] if expected_reasons else [Out(n=2)])


async def test_rerun_without_recorded_previous_state_does_not_change_state(monkeypatch):
    monkeypatch.setattr(reruns, "build_state_change", lambda *_: None)  # As in journal format 1.
    code = {"value": 1, "replies": False}
    async with start_system(Asker, make_stateful_callee(code)) as system:
        run = await publish_failing(system, Start(), "s")
        code["replies"] = True
        assert get_failure_reasons(await retry_run(system, run)) == ["diverged"]
        assert (await system.state("callee", "s", NumberLog)).numbers == [1]


async def test_rerun_that_changes_a_published_message_diverges():
    counter = itertools.count()

    class Callee(Agent):
        @on
        async def work(self, _: Ping, ctx: Context) -> Pong | None:
            ctx.publish(Out(n=(n := next(counter))))
            return Pong(n=9) if n else None

    async with start_system(Asker, Callee) as system:
        run = await publish_failing(system, Start())
        result = await retry_run(system, run)
        assert (get_failure_reasons(result), result.outputs) == (["diverged"], [Out(n=0)])
        assert "'out' with another payload" in result.errors[0].detail


async def test_format_1_retry_record_replays_without_rerun_or_deferral(monkeypatch):
    def build_format_1_record(*args, **kwargs):
        fields = msgspec.structs.astuple(records.RunRetried(*args, **kwargs))
        return msgspec.msgpack.decode(msgspec.msgpack.encode([11, *fields[:6]]), type=records.RunRetried)

    turns = []

    class Callee(Agent):
        @on
        async def work(self, _: Ping) -> Pong | None:
            turns.append(1)
            return Pong(n=3) if len(turns) > 1 else None

    async with start_system(Asker, Callee) as system:
        run = await publish_failing(system, Start())
        with monkeypatch.context() as patch:
            patch.setattr(commands, "RunRetried", build_format_1_record)
            assert (get_failure_reasons(await retry_run(system, run)), turns) == (["no_reply"], [1])
        assert (await retry_run(system, run)).outputs == [Out(n=3)]
