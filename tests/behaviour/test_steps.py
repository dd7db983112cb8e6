"""`ctx.step` and `ctx.once`: replay after a crash, idempotency keys and token accounting."""

import asyncio
import contextlib
import socket
from datetime import UTC, datetime
from functools import partial

import pytest

from raybus import Agent, Context, Human, Limits, on
from tests.apps.basic import Out, Ping, Pong, Start
from tests.support.systems import create_events, get_failure_reasons, start_system


@pytest.mark.parametrize("crash_target", ["worker", "broker"])
async def test_finished_steps_and_requests_are_not_repeated_after_a_crash(crash_target):
    calls = []

    class Worker(Agent):
        @on
        async def handle(self, message: Start, ctx: Context) -> Out:
            async def call_model(prompt: str) -> datetime:
                calls.append(prompt)
                ctx.spend(7)
                ctx.publish(Out(text="from a step"))
                return datetime(2030, 1, len(calls), tzinfo=UTC)

            first, second = await ctx.step("model", call_model, "a"), await ctx.step("model", call_model, "a")
            await ctx.once("charge", calls.append, "charge")
            return Out(n=(await ctx.ask(Ping(), Pong)).n + first.day + second.day)

    async with start_system(Worker, Human(Ping, Pong)) as system:
        run = await system.publish(Start())
        await system.settle()
        (request,) = await system.requests(Ping)
        await system.crash(crash_target)
        await system.settle()
        assert await system.requests(Ping) == [request]
        await system.answer(request.id, Pong(n=10))
        result = await run.result()
    assert (calls, result.tokens) == (["a", "a", "charge"], 14)
    assert result.outputs == [Out(text="from a step"), Out(text="from a step"), Out(n=13)]


async def test_each_step_has_its_own_key_on_every_attempt():
    keys = []

    class Worker(Agent):
        @on
        async def handle(self, message: Start, ctx: Context) -> None:
            keys.append(ctx.key)

            async def write() -> None:
                keys.append(ctx.key)
                raise ConnectionError

            for _ in range(2):
                with contextlib.suppress(ConnectionError):
                    await ctx.step("write", write)
            if ctx.attempt == 1:
                raise RuntimeError

    async with start_system(Worker.options(retries=1)) as system:
        await system.run(Start())
        await system.run(Start())
    assert keys[:3] == keys[3:6]
    assert len(set(keys)) == 6


async def test_partial_with_changed_arguments_does_not_replay_previous_result():
    class Worker(Agent):
        @on
        async def handle(self, message: Start, ctx: Context) -> Out:
            text = await ctx.step("model", partial(str.upper, f"prompt {ctx.attempt}"))
            if ctx.attempt == 1:
                raise RuntimeError
            return Out(text=text)

    async with start_system(Worker.options(retries=1)) as system:
        assert (await system.run(Start())).output.text == "PROMPT 2"


@pytest.mark.parametrize(("is_interrupted", "expected_detail"), [(True, "did not finish"), (False, "other arguments")])
async def test_once_never_starts_twice(is_interrupted, expected_detail):
    events, charges = create_events(), []

    async def charge(amount):
        charges.append(amount)
        if is_interrupted:
            events["started"].set()
            await events["never"].wait()

    class Billing(Agent):
        @on
        async def handle(self, message: Start, ctx: Context) -> None:
            await ctx.once("charge", charge, 1 if is_interrupted else ctx.attempt)
            events["started"].set()
            await events["never"].wait()

    async with start_system(Billing) as system:
        run = await system.publish(Start())
        await events["started"].wait()
        await system.crash(Billing)
        result = await run.result(check=False)
    assert (charges, get_failure_reasons(result)) == ([1], ["in_doubt"])
    assert expected_detail in result.errors[0].detail


def open_socket() -> socket.socket:
    raise AssertionError("open_socket must not be called.")


@pytest.mark.parametrize(
    ("call", "reason", "expected_text"),
    [
        (lambda ctx: ctx.step("open", open_socket), "invalid", "'open' was not started"),
        (lambda ctx: ctx.step("make", lambda: object()), "invalid", "result of the step 'make'"),
        (lambda ctx: ctx.step("called", 5), "error", "the function and then its arguments"),
        (lambda ctx: ctx.throttle("opnai"), "error", "There is no rate 'opnai'"),
        (lambda ctx: ctx.ask(Ping()), "error", "needs the Message subclass of its reply"),
        (lambda ctx: ctx.publish(Out(), delay="1h"), "error", "delay must be a number of seconds"),
        (lambda ctx: ctx.spend(-1), "error", "tokens must be at least 0"),
    ],
)
async def test_invalid_context_call_fails_with_specific_error(call, reason, expected_text):
    class Caller(Agent):
        @on
        async def handle(self, message: Start, ctx: Context) -> None:
            await call(ctx)

    async with start_system(Caller) as system:
        (failure,) = (await system.run(Start(), check=False)).errors
    assert failure.reason == reason
    assert expected_text in failure.detail


async def test_tokens_count_even_if_the_step_or_the_turn_fails():
    class Spender(Agent):
        @on
        async def handle(self, message: Start, ctx: Context) -> None:
            async def call():
                ctx.spend(10)
                if message.n:
                    await asyncio.Event().wait()
                raise ConnectionError

            ctx.spend(1)
            await ctx.step("call", call)

    async with start_system(Spender) as system:
        results = [await system.run(Start(n=0), check=False)]
        results.append(await system.run(Start(n=1), check=False, limits=Limits(timeout=0.2)))
    assert [(result.tokens, *get_failure_reasons(result)) for result in results] == [(11, "error"), (11, "timeout")]
