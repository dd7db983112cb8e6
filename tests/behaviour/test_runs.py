"""The lifecycle of a run: ids, `map`, cancellation, retry, streams, retention and resumption under new code."""

import asyncio
import itertools
from datetime import timedelta

import pytest

from raybus import Agent, Chunk, Context, Event, Gap, Human, Message, NotFound, RunFailed, State, WiringError, on
from tests.apps.basic import Echo, Extra, NumberLog, Out, Ping, Pong, Start
from tests.support.systems import create_events, get_failure_reasons, start_system


def make_counter(calls):
    class Counter(Agent):
        @on
        async def handle(self, message: Start, log: NumberLog) -> Out:
            calls.append(message.n)
            if message.n < 0:
                raise ValueError
            log.numbers.append(message.n)
            return Out(n=message.n)

    return Counter


@pytest.mark.parametrize("shards", [1, 3])
async def test_duplicate_id_returns_existing_run(shards):
    calls = []
    async with start_system(make_counter(calls), shards=shards) as system:
        concurrent_results = await asyncio.gather(*(system.run(Start(n=1), session="s", id="job") for _ in range(3)))
        repeated_result = await system.run(Event(topic="start", payload={"n": 1}), session="s", id="job")
        assert ({result.output.n for result in (*concurrent_results, repeated_result)}, calls) == ({1}, [1])
        with pytest.raises(ValueError, match="another message"):
            await system.publish(Start(n=2), session="s", id="job")
        for session in (None, *"abcdef"):
            with pytest.raises(ValueError, match="another session"):
                await system.publish(Start(n=1), session=session, id="job")


@pytest.mark.parametrize("shards", [1, 2])
async def test_duplicate_id_matches_message_with_other_key_order_or_new_default(tmp_path, shards):
    class Old(Message, topic="runs_doc"):
        counts: dict[str, int]

    class New(Old, topic="runs_doc"):
        language: str = "en"

    def make_reader(message_type):
        class Reader(Agent):
            @on
            async def read(self, doc: message_type) -> Out:
                return Out(text=message_type.__name__)

        return Reader

    async with start_system(make_reader(Old), journal_directory=tmp_path, shards=shards) as system:
        await system.run(Old(counts={"a": 1, "b": 2}), id="doc")
        assert (await system.run(Old(counts={"b": 2, "a": 1}), id="doc")).output.text == "Old"
    async with start_system(make_reader(New), journal_directory=tmp_path, shards=shards) as system:
        equal_message = New(counts={"a": 1, "b": 2})
        assert [result.output.text async for result in system.map([equal_message], id=lambda _: "doc")] == ["Old"]
        with pytest.raises(ValueError, match="another message"):
            await anext(system.map([New(counts=equal_message.counts, language="de")], id=lambda _: "doc"))
        with pytest.raises(ValueError, match="another session"):
            await system.run(equal_message, session="other", id="doc")


async def test_map_reads_lazily_yields_failures_and_resumes_by_id(tmp_path):
    calls, read_numbers = [], []

    def generate_messages():
        for n in itertools.chain([-1], range(99)):
            read_numbers.append(n)
            yield Start(n=n)

    async with start_system(make_counter(calls), journal_directory=tmp_path) as system:
        results = system.map(generate_messages(), id=lambda message: f"doc{message.n}", concurrency=5)
        first_results = [await anext(results) for _ in range(10)]
        await results.aclose()
        assert len(read_numbers) <= 15
    async with start_system(make_counter(calls), journal_directory=tmp_path) as system:
        second_results = [
            result
            async for result in system.map(generate_messages(), id=lambda message: f"doc{message.n}", ordered=False)
        ]
    assert [result.status for result in first_results] == ["failed"] + ["done"] * 9
    assert (len(second_results), sorted(calls)) == (100, list(range(-1, 99)))


async def test_map_yields_while_its_source_waits_and_before_it_raises():
    result_received = asyncio.Event()

    async def generate_messages():
        yield Start(n=1)
        await result_received.wait()
        yield Start(n=2)
        yield "not a message"

    output_numbers = []
    async with start_system(make_counter([])) as system:
        with pytest.raises(TypeError, match="not a message"):
            async for result in system.map(generate_messages()):
                output_numbers.append(result.output.n)
                result_received.set()
    assert output_numbers == [1, 2]


async def test_cancel_propagates_to_asks_timers_and_human_requests():
    calls, events = [], create_events()

    class NestedAsker(Agent):
        @on
        async def ask_children(self, message: Start, ctx: Context) -> None:
            await ctx.gather([Ping(), Extra()], Out)

        @on
        async def ask_grandchild(self, message: Ping, ctx: Context) -> Out:
            return await ctx.ask(Pong(), Out)

        @on
        async def remind(self, message: Ping, ctx: Context) -> None:
            ctx.publish(Pong(), delay=60)

        @on
        async def run_steps(self, message: Pong, ctx: Context) -> None:
            for n in range(20):
                await ctx.step("call", self.call, n)

        async def call(self, n):
            calls.append(n)
            if n == 2:
                events["third"].set()
                await events["never"].wait()

    async with start_system(NestedAsker, Human(Extra, Out)) as system:
        run = await system.publish(Start())
        await events["third"].wait()
        await run.cancel()
        with pytest.raises(RunFailed, match="cancelled"):
            await run.result()
        await system.crash("broker")
        await system.advance(120)
        assert (await run.status(), await system.requests(), calls) == ("cancelled", [], [0, 1, 2])
        with pytest.raises(ValueError, match="nothing to retry"):
            await run.retry()


async def test_retry_resumes_inside_ask_without_repeating_finished_turns_or_steps():
    calls, is_failing = [], [True]

    class Chain(Agent):
        @on
        async def first(self, message: Start, ctx: Context) -> Out:
            await ctx.step("prepare", calls.append, "step")
            return await ctx.ask(Ping(), Out)

        @on
        async def second(self, message: Ping) -> Pong:
            calls.append("second")
            return Pong()

        @on
        async def third(self, message: Pong) -> Out:
            calls.append("third")
            if is_failing:
                raise ConnectionError
            return Out(n=3)

    async with start_system(Chain) as system:
        run = await system.get((await system.run(Start(), check=False)).id)
        await run.retry()
        assert get_failure_reasons(await run.result(check=False)) == ["error"]
        is_failing.clear()
        await system.crash("broker")
        await run.retry()
        result = await run.result()
        assert (result.status, result.outputs, await system.dead_letters()) == ("done", [Out(n=3)], [])
    assert calls == ["step", "second", "third", "third", "third"]


@pytest.mark.parametrize("exit_cause", ["timeout", "cancel", "raise"])
async def test_stream_yields_chunks_and_ends_with_run(exit_cause):
    class Streamer(Agent):
        @on
        async def handle(self, message: Start, ctx: Context) -> None:
            for text in "abc":
                ctx.stream(text)
            if exit_cause == "raise":
                raise RuntimeError
            await asyncio.Event().wait()

    async with start_system(Streamer.options(timeout=0.1 if exit_cause == "timeout" else 60)) as system:
        run, items = await system.publish(Start()), []
        async for item in run.stream():
            items.append(item)
            if exit_cause == "cancel" and len(items) == 4:
                await run.cancel()
        assert [item async for item in run.stream()] == items
    assert items[1:4] == [Chunk(text, "streamer", items[0].id, 1) for text in "abc"]
    assert [item.topic for item in items[4:]] == ["error.start"] * (exit_cause != "cancel")


async def test_stream_continues_after_crash_with_higher_attempt():
    class Streamer(Agent):
        @on
        async def handle(self, message: Start, ctx: Context) -> Out:
            ctx.stream("hello")
            if ctx.attempt == 1:
                await asyncio.Event().wait()
            return Out()

    async with start_system(Streamer) as system:
        items = []
        async for item in (await system.publish(Start())).stream():
            items.append(item.attempt if isinstance(item, Chunk) else item.topic)
            if len(items) == 2:
                await system.crash("broker")
    assert items == ["start", 1, 2, "out"]


async def test_slow_reader_loses_only_chunks_and_receives_gap():
    events = create_events()

    class FastStreamer(Agent):
        @on
        async def handle(self, message: Start, ctx: Context) -> Out:
            await events["release"].wait()
            for _ in range(300):
                ctx.stream("x" * 100_000)
            return Out()

    async with start_system(FastStreamer) as system:
        run = await system.publish(Start())
        stream = run.stream()
        await anext(stream)
        events["release"].set()
        await run.result()
        items = [item async for item in stream]
    lost_count = sum(item.lost for item in items if isinstance(item, Gap))
    assert 0 < lost_count == 300 - sum(isinstance(item, Chunk) for item in items)
    assert [item.topic for item in items if isinstance(item, Event)] == ["out"]


async def test_forget_removes_a_sessions_state_runs_and_dead_letters():
    agent = make_counter([])
    async with start_system(agent, Human(Ping, Out)) as system:
        for session, n in (("forgotten", 1), ("forgotten", -1), ("retained", 2)):
            await system.run(Start(n=n), session=session, check=False)
        waiting_run = await system.publish(Ping(), session="forgotten")
        with pytest.raises(ValueError, match="1 open runs"):
            await system.forget("forgotten")
        await waiting_run.cancel()
        await system.forget("forgotten")
        assert ([run.session for run in await system.runs()], await system.dead_letters()) == (["retained"], [])
        assert [(await system.state(agent, session, NumberLog)).numbers for session in ("forgotten", "retained")] == [
            [],
            [2],
        ]


async def test_retention_keeps_open_runs_dead_letters_and_named_session_state():
    agent = make_counter([])
    async with start_system(agent, Human(Ping, Out), keep=timedelta(hours=1)) as system:
        named_result, anonymous_result = await system.run(Start(n=1), session="s"), await system.run(Start(n=2))
        failed_result, waiting_run = await system.run(Start(n=-1), check=False), await system.publish(Ping())
        await system.advance(3000)
        assert (await system.state(agent, anonymous_result.session, NumberLog)).numbers == [2]
        await system.advance(1500)
        assert [run.id for run in await system.runs()] == [failed_result.id, waiting_run.id]
        assert [run.id for run in await system.runs("waiting")] == [waiting_run.id]
        assert [
            (await system.state(agent, result.session, NumberLog)).numbers
            for result in (named_result, anonymous_result)
        ] == [[1], []]
        with pytest.raises(NotFound, match="keep="):
            await system.get(named_result.id)


async def test_disk_space_of_purged_runs_is_reused(tmp_path):
    sizes = []
    for _ in range(4):
        async with start_system(DelayedPublisher, journal_directory=tmp_path, keep=60) as system:
            assert len([result async for result in system.map(Out(text="x" * 5000) for _ in range(500))]) == 500
            await system.advance(120)
        sizes.append(sum(file.stat().st_size for file in tmp_path.iterdir()))
    assert sizes[-1] < 1.2 * sizes[0]


class DelayedPublisher(Agent):
    @on
    async def handle(self, message: Start, ctx: Context) -> None:
        ctx.publish(Ping(n=message.n), delay=0)


async def create_open_run(journal_directory):
    """Leave a journal in which the agent `worker` has one open delivery, and state in the session `s`."""
    events = create_events()

    class StoredLog(NumberLog):
        total: int = 0

    class Worker(Agent):
        @on
        async def handle(self, message: Ping, log: StoredLog) -> None:
            log.numbers.append(message.n)
            if message.n == 2:
                events["started"].set()
                await events["never"].wait()

    async with start_system(Worker, journal_directory=journal_directory) as system:
        system._deployment.grace_period = 0
        await system.run(Ping(n=1), session="s")
        await system.publish(Ping(n=2), session="s", id="open")
        await events["started"].wait()


async def test_open_runs_resume_under_new_code_and_state_keeps_unknown_fields(tmp_path, caplog):
    class Totals(State):
        total: int = 0

    class Worker(Agent):
        @on
        async def renamed(self, message: Ping, totals: Totals) -> Out:
            totals.total += message.n
            return Out(n=totals.total)

    await create_open_run(tmp_path)
    async with start_system(Worker, journal_directory=tmp_path) as system:
        assert (await (await system.get("open")).result()).outputs == [Out(n=2)]
        assert (await system.state(Worker, "s", NumberLog)).numbers == [1]
    assert "Resuming 1 open run" in caplog.text


async def test_incompatible_state_fails_as_invalid_and_is_unchanged(tmp_path):
    class Changed(State):
        numbers: dict[str, int] = {}

    class Worker(Agent):
        @on
        async def handle(self, message: Ping, state: Changed) -> None: ...

    await create_open_run(tmp_path)
    async with start_system(Worker, journal_directory=tmp_path) as system:
        assert get_failure_reasons(await (await system.get("open")).result(check=False)) == ["invalid"]
        assert (await system.state(Worker, "s", NumberLog)).numbers == [1]


async def test_renamed_agent_is_rejected_until_its_deliveries_are_discarded(tmp_path):
    await create_open_run(tmp_path)
    with pytest.raises(WiringError, match=r"options\(name='worker'\).*discard=\['worker'\]"):
        async with start_system(DelayedPublisher, journal_directory=tmp_path):
            pass
    async with start_system(DelayedPublisher, journal_directory=tmp_path, discard=["worker"]) as system:
        assert get_failure_reasons(await (await system.get("open")).result(check=False)) == ["unrouted"]
    async with start_system(DelayedPublisher, journal_directory=tmp_path) as system:
        assert len(await system.dead_letters()) == 1


async def test_retry_is_routed_to_newly_added_handler():
    async with start_system(DelayedPublisher, outputs=[Pong]) as system:
        run = await system.publish(Start(n=5))
        assert get_failure_reasons(await run.result(check=False)) == ["unrouted"]
        await system.add(Echo)
        await run.retry()
        assert (await run.result()).outputs == [Pong(n=5)]
