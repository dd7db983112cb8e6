"""Routing by topic, observers, and validation of published messages."""

import asyncio
import threading
from contextvars import ContextVar

import pytest

from raybus import Agent, Context, Event, InvalidValue, Limits, Message, NotFound, RunEnded, RunFailed, TooLarge, on
from tests.apps.basic import Echo, Extra, NumberLog, Out, Ping, Pong, Start
from tests.support.systems import create_events, get_failure_reasons, start_system


class Hits(Message, topic="search.hits"):
    urls: list[str] = []


class Incrementer(Agent):
    @on
    async def increment(self, message: Start) -> Ping:
        return Ping(n=message.n + 1)


class Multiplier(Agent):
    @on
    async def multiply(self, message: Pong) -> Out:
        return Out(n=message.n * 10)


async def test_run_is_routed_by_topic_and_records_causal_path():
    async with start_system(Incrementer, Echo, Multiplier) as system:
        result = await system.run(Start(n=1))
        events = await (await system.get(result.id)).events()
    assert (result.status, result.steps, result.output, result.one(Out).n) == ("done", 3, Out(n=20), 20)
    assert [(event.topic, event.source, event.hop) for event in events] == [
        ("start", "", 0), ("ping", "incrementer", 1), ("pong", "echo", 2), ("out", "multiplier", 3),
    ]  # fmt: skip
    assert [event.parent for event in events] == [None, *(event.id for event in events[:-1])]
    with pytest.raises(LookupError, match="no Extra"):
        result.one(Extra)


async def test_event_matching_several_patterns_is_delivered_once():
    class MultiPattern(Agent):
        @on("search.*", "search.>", "*.hits")
        async def handle(self, event: Event) -> Out:
            return Out(text=event.payload["urls"][0])

    async with start_system(MultiPattern) as system:
        assert (await system.run(Hits(urls=["a"]))).outputs == [Out(text="a")]


async def test_failed_turn_discards_its_messages_and_state_changes():
    class PartialWriter(Agent):
        @on
        async def handle(self, message: Start, log: NumberLog, ctx: Context) -> None:
            log.numbers.append(message.n)
            ctx.publish(Out(n=message.n))
            if message.n == 2:
                raise RuntimeError("boom")

    async with start_system(PartialWriter) as system:
        await system.run(Start(n=1), session="s")
        with pytest.raises(RunFailed, match=r'(?s)raise RuntimeError\("boom"\).*RuntimeError: boom') as raised:
            await system.run(Start(n=2), session="s")
        assert raised.value.result.outputs == []
        assert (await system.state(PartialWriter, "s", NumberLog)).numbers == [1]
        assert (await system.state(PartialWriter, "other", NumberLog)).numbers == []


async def test_sync_handlers_run_on_the_constructor_thread():
    class SyncAgent(Agent):
        def __init__(self):
            self.thread_id = threading.get_ident()

        @on
        def handle(self, message: Start, ctx: Context) -> Out:
            ctx.spend(2)
            return Out(n=message.n, text=str(self.thread_id == threading.get_ident() != threading.main_thread().ident))

    async with start_system(SyncAgent) as system:
        results = [result async for result in system.map(Start(n=n) for n in range(300))]
    assert [(result.output, result.tokens) for result in results] == [(Out(n=n, text="True"), 2) for n in range(300)]


async def test_context_variables_do_not_leak_between_turns():
    user = ContextVar("user", default="anonymous")

    class VariableSetter(Agent):
        @on
        async def handle(self, message: Start) -> Out:
            previous_user = user.get()
            user.set(str(message.n))
            return Out(text=previous_user)

    async with start_system(VariableSetter) as system:
        assert {result.output.text async for result in system.map(Start(n=n) for n in range(50))} == {"anonymous"}


async def test_observers_receive_events_in_order_without_delaying_or_failing_run():
    observed, events = [], create_events()

    class Audit(Agent):
        @on(">", observe=True)
        async def observe(self, event: Event) -> None:
            await events["release"].wait()
            observed.append(event.topic)
            if event.topic == "ping":
                raise RuntimeError("observer failure")

        @on(observe=True)
        async def record_end(self, ended: RunEnded) -> None:
            observed.append((ended.status, ended.steps))

    async with start_system(Incrementer, Echo, Multiplier, Audit) as system:
        result = await system.run(Start())
        assert (result.status, result.steps, observed) == ("done", 3, [])
        await system.crash("broker")
        events["release"].set()
        await system.settle()
        assert observed == ["start", "ping", "pong", "out", ("done", 3)]
        assert [dead_letter.failure.agent for dead_letter in await system.dead_letters()] == ["audit"]
        assert (await (await system.get(result.id)).result()).errors == []


async def test_shutdown_waits_for_observers_and_running_turns():
    observed, events = [], create_events()

    class Slow(Agent):
        @on(observe=True)
        async def observe(self, message: Out) -> None:
            await asyncio.sleep(0.01)
            observed.append(message.n)

        @on
        async def work(self, message: Start) -> Out:
            events["started"].set()
            await asyncio.sleep(0.01)
            return Out(n=message.n)

        async def stop(self):
            observed.append("stopped")

    async with start_system(Slow) as system:
        await system.publish(Start(n=7))
        await events["started"].wait()
    assert observed == [7, "stopped"]


async def test_replay_delivers_stored_events_to_new_observer():
    observed = []

    class LateObserver(Agent):
        @on("pong", "out", observe=True)
        async def observe(self, event: Event) -> None:
            observed.append((event.id, event.payload["n"]))

    async with start_system(Incrementer, Echo, Multiplier) as system:
        results = [await system.run(Start(n=n)) for n in range(200)]
        await system.add(LateObserver)
        assert await system.replay("pong", to=LateObserver) == 200
        assert await system.replay("pong", to=LateObserver, since=2e10) == 0
        await system.settle()
        first_run_events = await (await system.get(results[0].id)).events()
    assert [n for _, n in observed] == list(range(1, 201))
    assert (observed[0][0], len(first_run_events)) == (first_run_events[2].id, 4)


async def test_subscription_yields_events_until_system_stops():
    async with start_system(Incrementer, Echo, Multiplier) as system:
        events = system.subscribe("pong")
        await system.run(Start(n=1))
        await system.run(Start(n=2))
    assert [event.payload async for event in events] == [{"n": 2}, {"n": 3}]


async def test_unrouted_event_becomes_dead_letter():
    async with start_system(Incrementer, Echo, Multiplier) as system:
        result = await system.run(Event(topic="statr", payload={}), check=False)
    assert (result.status, get_failure_reasons(result)) == ("failed", ["unrouted"])
    assert "Did you mean 'start'" in result.errors[0].detail


@pytest.mark.parametrize(
    ("message", "options", "error_type", "expected_text"),
    [
        ("hello", {}, TypeError, "A str is not a message"),
        (Start, {}, TypeError, "is a class"),
        (Extra(), {}, TypeError, "Nothing in the app 'test' takes a Extra"),
        (Event(topic="start", payload={"n": "x"}), {}, InvalidValue, "Start.n"),
        (Event(topic="start", payload={"m": 1}), {}, InvalidValue, "no such field"),
        (Start(n=10**12), {"limits": Limits(max_bytes=10)}, TooLarge, "max_bytes=10"),
        (Start(), {"session": 5}, TypeError, "session must be a string"),
        (Start(), {"id": ""}, ValueError, "id must have"),
        (Start(), {"id": "\ud800"}, ValueError, "lone surrogate"),
    ],
)
async def test_invalid_input_is_rejected_and_not_stored(message, options, error_type, expected_text):
    async with start_system(Incrementer, Echo, Multiplier) as system:
        with pytest.raises(error_type, match=expected_text):
            await system.run(message, **options)
        assert await system.runs() == []
        with pytest.raises(NotFound):
            await system.get("nothing")


@pytest.mark.parametrize(
    ("return_value", "reason", "expected_text"),
    [
        ("text", "invalid", "A str is not a message"),
        (Out.model_construct(n="x", text=""), "invalid", "Out.n"),
        (Out(text="x" * 200), "size", "max_bytes=100"),
    ],
)
async def test_invalid_or_oversized_return_value_fails_the_producing_turn(return_value, reason, expected_text):
    class Producer(Agent):
        @on
        async def handle(self, message: Start) -> Out:
            return return_value

    async with start_system(Producer, limits=Limits(max_bytes=100)) as system:
        (failure,) = (await system.run(Start(), check=False)).errors
    assert (failure.reason, failure.agent) == (reason, "producer")
    assert expected_text in failure.detail
