"""One event of a batch fails alone, and the state has exactly the events that committed."""

import asyncio
from collections import Counter

import pytest
from pydantic import field_validator

from raybus import Agent, Context, Event, Limits, Message, on
from tests.apps.basic import NumberLog, Out, Ping, Pong, Start
from tests.support.batches import list_results, publish_all
from tests.support.polling import wait_until
from tests.support.systems import get_failure_reasons, start_system

EVENT_COUNT = 16
POISON = 5
OTHER_NUMBERS = [n for n in range(EVENT_COUNT) if n != POISON]

each_kind_of_batch = pytest.mark.parametrize(
    ("is_stateful", "session"), [(False, None), (False, "a"), (True, "a")], ids=["stateless", "one session", "stateful"]
)


def define_agent(compute_results, is_stateful):
    """Return an agent whose batch handler calls `compute_results` with the numbers of its events."""

    class Stateless(Agent):
        @on(max_batch_size=EVENT_COUNT)
        async def handle(self, starts: list[Start]) -> list[Out | ValueError]:
            return await compute_results([start.n for start in starts])

    class Stateful(Agent):
        @on(max_batch_size=EVENT_COUNT)
        async def handle(self, starts: list[Start], log: NumberLog) -> list[Out | ValueError]:
            log.numbers += [start.n for start in starts]
            return await compute_results([start.n for start in starts])

    return (Stateful if is_stateful else Stateless).options(name="batcher")


async def check_others_committed(system, results, is_stateful):
    assert [result.output.n for result in results if result.status == "done"] == OTHER_NUMBERS
    assert {result.steps for result in results} == {1}
    if is_stateful:
        assert (await system.state("batcher", "a", NumberLog)).numbers == OTHER_NUMBERS


@each_kind_of_batch
@pytest.mark.parametrize(
    ("fault", "expected_reason", "expected_text", "max_call_count"),
    [
        ("raise", "error", "ValueError: poison", 9),
        ("return an exception", "error", "ValueError: poison", 9),
        ("return a string", "invalid", "not a serializable message", 9),
        ("return too many bytes", "size", "max_bytes=1000", 9),
        ("omit", "invalid", "returned a list of length 0 for a batch of length 1", 9),
        ("hang", "timeout", "timed out", EVENT_COUNT + 1),
    ],
)
async def test_poison_event_fails_alone(fault, expected_reason, expected_text, max_call_count, is_stateful, session):
    calls = []
    poison_results = {
        "return an exception": [ValueError("poison")],
        "return a string": ["text"],
        "return too many bytes": [Out(text="x" * 2_000)],
        "omit": [],
    }

    async def compute_results(numbers):
        calls.append(numbers)
        if POISON in numbers and fault == "raise":
            raise ValueError("poison")
        if POISON in numbers and fault == "hang":
            await asyncio.Event().wait()
        return [result for n in numbers for result in (poison_results[fault] if n == POISON else [Out(n=n)])]

    limits = Limits(max_bytes=1_000, timeout=0.1 if fault == "hang" else 60)
    async with start_system(define_agent(compute_results, is_stateful), limits=limits) as system:
        results = await list_results(await publish_all(system, range(EVENT_COUNT), session))
        await check_others_committed(system, results, is_stateful)
    (failure,) = results[POISON].errors
    assert (failure.reason, failure.attempts) == (expected_reason, 1)
    assert expected_text in failure.detail
    assert calls[0] == list(range(EVENT_COUNT))
    assert len(calls) <= (1 if fault.startswith("return") and not is_stateful else max_call_count)


@each_kind_of_batch
async def test_event_that_crashes_the_replica_fails_alone(is_stateful, session):
    crashes = []

    async def compute_results(numbers):
        if POISON in numbers:
            crashes.append(asyncio.create_task(system.crash("batcher")))
            await asyncio.Event().wait()
        return [Out(n=n) for n in numbers]

    async with start_system(define_agent(compute_results, is_stateful), max_restarts=20) as system:
        results = await list_results(await publish_all(system, range(EVENT_COUNT), session))
        await asyncio.gather(*crashes)
        await check_others_committed(system, results, is_stateful)
    assert get_failure_reasons(results[POISON]) == ["crash"]


@each_kind_of_batch
@pytest.mark.parametrize("first_number", [0, POISON])
async def test_run_that_is_cancelled_during_the_call_leaves_no_trace(first_number, is_stateful, session):
    calls, may_return = [], asyncio.Event()
    numbers = sorted(range(EVENT_COUNT), key=lambda n: n != first_number)

    async def compute_results(batch_numbers):
        calls.append(batch_numbers)
        await may_return.wait()
        return [Out(n=n) for n in batch_numbers]

    async with start_system(define_agent(compute_results, is_stateful)) as system:
        runs = await publish_all(system, numbers, session)
        await wait_until(lambda: calls)
        assert await runs[-1].waits_for() == ["batcher is handling 'start'"]
        await runs[numbers.index(POISON)].cancel()
        may_return.set()
        results = await list_results(runs)
        await check_others_committed(system, results, is_stateful)
    assert (results[numbers.index(POISON)].status, results[numbers.index(POISON)].outputs) == ("cancelled", [])
    assert calls == [numbers, *[OTHER_NUMBERS] * is_stateful]


@each_kind_of_batch
@pytest.mark.parametrize("should_raise", [False, True])
async def test_retries_count_only_an_events_own_failures_and_keep_session_order(should_raise, is_stateful, session):
    failure_counts, committed_numbers = Counter(), []

    class Collector(Agent):
        @on
        async def collect(self, out: Out) -> None:
            committed_numbers.append(out.n)

    async def compute_results(numbers):
        if POISON in numbers and (should_raise or is_stateful) and len(numbers) > 1:
            raise ValueError
        failure_counts[POISON] += POISON in numbers
        return [ValueError() if n == POISON and failure_counts[n] < 2 else Out(n=n) for n in numbers]

    async with start_system(define_agent(compute_results, is_stateful).options(retries=1), Collector) as system:
        results = await list_results(await publish_all(system, range(EVENT_COUNT), session))
    assert {result.status for result in results} == {"done"}
    assert (committed_numbers if session else sorted(committed_numbers)) == list(range(EVENT_COUNT))


async def test_event_that_does_not_load_fails_alone_and_no_other_is_handled_twice():
    handled_numbers = []

    class Checked(Message):
        n: int

        @field_validator("n")
        @classmethod
        def reject_poison(cls, n):
            if n == POISON and is_validator_enabled:
                raise ValueError("poison")
            return n

    class Batcher(Agent):
        @on(max_batch_size=EVENT_COUNT, batch_timeout=600)
        async def handle(self, messages: list[Checked]) -> list[Out]:
            handled_numbers.extend(message.n for message in messages)
            return [Out(n=message.n) for message in messages]

    is_validator_enabled = False
    async with start_system(Batcher) as system:
        runs = [await system.publish(Checked(n=n)) for n in range(EVENT_COUNT - 1)]
        is_validator_enabled = True
        runs.append(await system.publish(Event(topic=Checked.__topic__, payload={"n": EVENT_COUNT - 1})))
        results = await list_results(runs)
        await check_others_committed(system, results, is_stateful=False)
    assert get_failure_reasons(results[POISON]) == ["invalid"]
    assert sorted(handled_numbers) == OTHER_NUMBERS


async def test_split_is_logged_once_when_no_event_fails(caplog):
    async def compute_results(numbers):
        return [Out(n=numbers[0])]

    async with start_system(define_agent(compute_results, is_stateful=False)) as system:
        results = await list_results(await publish_all(system, range(4)))
    assert [result.output.n for result in results] == [0, 1, 2, 3]
    (message,) = caplog.messages
    assert "Stateless.handle returned a list of length 1 for a batch of length 4" in message


async def test_retry_after_no_reply_does_not_apply_a_batched_event_twice():
    class Asker(Agent):
        @on
        async def ask(self, start: Start, ctx: Context) -> Out:
            return Out(n=len(await ctx.gather([Ping(n=1), Ping(n=2)], Pong)))

    class Silent(Agent):
        @on(max_batch_size=2)
        async def record(self, pings: list[Ping], log: NumberLog) -> list[Pong | None]:
            log.numbers += [ping.n for ping in pings]
            return [None] * len(pings)

    async with start_system(Asker, Silent) as system:
        run = await system.publish(Start(), session="a")
        assert "no_reply" in get_failure_reasons(await run.result(check=False))
        await run.retry()
        assert "diverged" in get_failure_reasons(await run.result(check=False))
        assert (await system.state(Silent, "a", NumberLog)).numbers == [1, 2]
