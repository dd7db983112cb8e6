"""Batch handlers: gathering, state, limits and wiring."""

import asyncio

import pytest

from raybus import Agent, App, Blob, Context, Event, Limits, Message, State, WiringError, on, testing
from raybus.actors.broker.state import open_batches
from tests.apps.basic import Extra, NumberLog, Out, Ping, Pong, Start
from tests.support.batches import list_results, publish_all
from tests.support.polling import wait_until
from tests.support.systems import get_failure_reasons, start_system

LONG_TIMEOUT_SECONDS = 600


@pytest.mark.parametrize("sessions", [[None], ["a"], ["a", "b", None]])
@pytest.mark.parametrize("is_sync", [False, True])
async def test_full_batches_start_at_once_and_each_run_gets_its_own_result(is_sync, sessions):
    batches = []

    def compute_doubles(self, starts: list[Start]) -> list[Out]:
        batches.append([start.n for start in starts])
        return [Out(n=2 * start.n) for start in starts]

    async def compute_doubles_async(self, starts: list[Start]) -> list[Out]:
        return compute_doubles(self, starts)

    class Doubler(Agent):
        double = on(max_batch_size=6, batch_timeout=LONG_TIMEOUT_SECONDS)(
            compute_doubles if is_sync else compute_doubles_async
        )

    async with start_system(Doubler) as system:
        results = []
        for offset in (0, 6):
            runs = [await system.publish(Start(n=offset + n), session=sessions[n % len(sessions)]) for n in range(6)]
            results += await list_results(runs)
    assert [sorted(batch) for batch in batches] == [list(range(6)), list(range(6, 12))]
    assert [(result.output.n, result.steps) for result in results] == [(2 * n, 1) for n in range(12)]


async def test_partial_batch_starts_after_batch_timeout_without_a_cancelled_event():
    batches = []

    class Sink(Agent):
        @on(max_batch_size=64, batch_timeout=LONG_TIMEOUT_SECONDS)
        async def store(self, starts: list[Start]) -> None:
            batches.append([start.n for start in starts])

    async with start_system(Sink) as system:
        runs = await publish_all(system, range(3))
        assert await runs[0].waits_for() == ["'start' waits for the next batch of sink"]
        await runs[0].cancel()
        assert not batches
        await system.advance(LONG_TIMEOUT_SECONDS)
        assert [result.status for result in await list_results(runs)] == ["cancelled", "done", "done"]
    assert batches == [[1, 2]]


async def test_element_is_none_a_message_or_a_list_of_messages():
    class Expander(Agent):
        @on("start", max_batch_size=3, batch_timeout=LONG_TIMEOUT_SECONDS)
        async def expand(self, events: list[Event]) -> list[Out | list[Out] | None]:
            return [[None, Out(text=event.run), [Out(), Out()]][event.payload["n"]] for event in events]

    async with start_system(Expander) as system:
        runs = [await system.publish(Event(topic="start", payload={"n": n})) for n in range(3)]
        results = await list_results(runs)
    assert [result.outputs for result in results] == [[], [Out(text=runs[1].id)], [Out(), Out()]]


async def test_batch_takes_one_slot_and_asks_from_the_same_agent_are_batched():
    sizes, running_batches = [], []

    class Mixed(Agent):
        @on
        async def ask_all(self, start: Start, ctx: Context) -> Out:
            replies = await ctx.gather([Ping(n=n) for n in range(start.n)], Pong)
            return Out(text=" ".join(str(reply.n) for reply in replies))

        @on(max_batch_size=8, batch_timeout=0.01)
        async def negate(self, pings: list[Ping]) -> list[Pong]:
            running_batches.append(pings)
            await asyncio.sleep(0.01)
            sizes.append((len(pings), len(running_batches)))
            running_batches.pop()
            return [Pong(n=-ping.n) for ping in pings]

    async with start_system(Mixed.options(concurrency=1)) as system:
        result = await system.run(Start(n=20), session="a")
    assert result.output.text == " ".join(str(-n) for n in range(20))
    assert sizes == [(8, 1), (8, 1), (4, 1)]


class Document(State):
    lines: list[str] = []


@pytest.mark.parametrize("line_bytes", [1, 5_000])
async def test_stateful_batch_has_one_session_in_order_and_stops_at_another_handler(line_bytes):
    batches = []

    class Editor(Agent):
        @on(max_batch_size=4)
        async def append(self, starts: list[Start], document: Document) -> list[Out]:
            batches.append([start.n for start in starts])
            document.lines += [str(start.n).ljust(line_bytes) for start in starts]
            return [Out(n=start.n) for start in starts]

        @on
        async def count(self, extra: Extra, document: Document) -> Out:
            return Out(n=len(document.lines))

    async with start_system(Editor.options(replicas=2)) as system:
        publishes = [
            system.publish(Extra() if n == 6 else Start(n=offset + n), session=session)
            for n in range(15)
            for session, offset in (("a", 0), ("b", 100))
        ]
        results = await list_results(await asyncio.gather(*publishes))
        document = await system.state(Editor, "b", Document)
    assert [result.output.n for result in results[::2]] == list(range(15))
    assert [int(line) for line in document.lines] == [100 + n for n in range(15) if n != 6]
    assert [batch for batch in batches if batch[0] < 100] == [[0, 1, 2, 3], [4, 5], [7, 8, 9, 10], [11, 12, 13, 14]]


async def test_higher_priority_does_not_wait_for_the_batches_that_other_sessions_have_opened():
    handled_numbers, may_return = [], asyncio.Event()

    class Recorder(Agent):
        @on(max_batch_size=2, batch_timeout=LONG_TIMEOUT_SECONDS)
        async def record(self, starts: list[Start], log: NumberLog) -> None:
            handled_numbers.append(starts[0].n)
            await may_return.wait()

    async with start_system(Recorder.options(concurrency=1, timeout=10 * LONG_TIMEOUT_SECONDS)) as system:
        await publish_all(system, range(50))
        await system.advance(LONG_TIMEOUT_SECONDS)
        await asyncio.gather(*(system.publish(Start(n=-1), session="urgent", priority=1) for _ in range(2)))
        may_return.set()
        await system.settle()
    assert handled_numbers.index(-1) <= 2
    assert sorted(handled_numbers) == list(range(-1, 50))


async def test_stateful_batch_is_applied_once_after_a_crash_at_any_point():
    class Recorder(Agent):
        @on(max_batch_size=3)
        async def record(self, starts: list[Start], log: NumberLog) -> list[Out]:
            log.numbers += [start.n for start in starts]
            return [Out(n=start.n) for start in starts]

    async def run_scenario(system):
        results = await list_results(await publish_all(system, range(3), session="a"))
        assert [result.output.n for result in results] == [0, 1, 2]
        assert (await system.state(Recorder, "a", NumberLog)).numbers == [0, 1, 2]

    crash_points = await testing.check_recovery(App("test", Recorder, outputs=[Out]), run_scenario)
    assert any("the commit" in point for point in crash_points)


async def test_observer_gets_batches_in_session_order():
    batches = []

    class Audit(Agent):
        @on(observe=True, max_batch_size=4, batch_timeout=LONG_TIMEOUT_SECONDS)
        async def record(self, starts: list[Start]) -> None:
            batches.append([start.n for start in starts])

    async with start_system(Audit, outputs=[Start]) as system:
        await list_results(await publish_all(system, range(8), session="a"))
        await wait_until(lambda: len(batches) == 2)
    assert batches == [[0, 1, 2, 3], [4, 5, 6, 7]]


@pytest.mark.parametrize("session", [None, "a"])
async def test_limits_and_loop_detection_apply_to_each_event(session):
    class Counter(Agent):
        @on(max_batch_size=8, batch_timeout=0.005)
        async def count_down(self, starts: list[Start], log: NumberLog) -> list[Start | Out]:
            return [Start(n=start.n - 1) if start.n > 0 else start if start.n else Out() for start in starts]

    class StatelessCounter(Agent):
        @on(max_batch_size=8, batch_timeout=0.005)
        async def count_down(self, starts: list[Start]) -> list[Start | Out]:
            return await Counter.count_down(self, starts, None)

    jobs = [(5, None), (-1, None), (50, None), (5, Limits(max_steps=3)), (5, None)]
    async with start_system(Counter if session else StatelessCounter) as system:
        results = await asyncio.gather(
            *(system.run(Start(n=n), session=session, limits=limits, check=False) for n, limits in jobs)
        )
    outcomes = [(get_failure_reasons(result), result.steps) for result in results]
    assert outcomes == [([], 6), (["loop"], 2), (["hops"], 10), (["steps"], 3), ([], 6)]


class Upload(Message):
    content: Blob


class Archive(State):
    contents: list[Blob] = []


async def test_each_run_and_the_state_hold_their_blobs():
    class Archiver(Agent):
        @on(max_batch_size=3, batch_timeout=LONG_TIMEOUT_SECONDS)
        async def archive(self, starts: list[Start], archive: Archive) -> list[Upload]:
            archive.contents += [Blob.from_bytes(b"state %d" % start.n) for start in starts]
            return [Upload(content=Blob.from_bytes(b"output %d" % start.n)) for start in starts]

    async with start_system(Archiver, outputs=[Upload]) as system:
        results = await list_results(await publish_all(system, range(3), session="a"))
        blobs = [result.output.content for result in results] + (await system.state(Archiver, "a", Archive)).contents
        contents = [await blob.read_bytes() for blob in blobs]
    assert contents == [b"%s %d" % (kind, n) for kind in (b"output", b"state") for n in range(3)]


async def test_batch_is_bounded_in_bytes(monkeypatch):
    monkeypatch.setattr(open_batches, "MAX_BATCH_PAYLOAD_BYTES", 2_000)
    sizes = []

    class Sink(Agent):
        @on(max_batch_size=64, batch_timeout=LONG_TIMEOUT_SECONDS)
        async def store(self, outs: list[Out]) -> None:
            sizes.append(len(outs))

    async with start_system(Sink, outputs=()) as system:
        await asyncio.gather(*(system.run(Out(text="x" * 1_000)) for _ in range(6)))
    assert sizes == [2, 2, 2]


def take_context(self, starts: list[Start], ctx: Context): ...
def take_two_lists(self, starts: list[Start], pings: list[Ping]): ...
def take_one_message(self, start: Start): ...
def return_one_message(self, starts: list[Start]) -> Out: ...
def return_floats(self, starts: list[Start]) -> list[float]: ...
def return_unrouted(self, starts: list[Start]) -> list[list[Pong] | ValueError]: ...


@pytest.mark.parametrize(
    ("method", "expected_text"),
    [
        (take_context, "'ctx' is the Context of one turn"),
        (take_two_lists, "cannot be a join of 'starts' and 'pings'"),
        (take_one_message, r"Annotate 'start' with list\[Start\]"),
        (return_one_message, r"Annotate it with list\[Out\]"),
        (return_floats, "returns float, which is not a message"),
        (return_unrouted, "returns Pong, but no handler takes"),
    ],
)
def test_invalid_signature_is_a_wiring_error(method, expected_text):
    with pytest.raises(WiringError, match=expected_text):
        App("test", type("Batcher", (Agent,), {"handle": on(max_batch_size=4)(method)}), outputs=[Out])


@pytest.mark.parametrize(
    ("options", "expected_text"),
    [
        ({"max_batch_size": 0}, "max_batch_size must be at least 1, not 0"),
        ({"max_batch_size": 2.5}, "max_batch_size must be an integer"),
        ({"max_batch_size": 2, "batch_timeout": -1}, "batch_timeout must be 0 or more"),
        ({"batch_timeout": 1}, "Add max_batch_size="),
    ],
)
def test_invalid_option_is_rejected(options, expected_text):
    with pytest.raises(ValueError, match=expected_text):
        on(**options)
