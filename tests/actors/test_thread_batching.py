"""Fast synchronous turns are sent to their thread in batches, and each behaves as if it had been sent separately."""

import asyncio
import contextvars
import threading
from collections import Counter

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from pydantic import field_serializer

from raybus import Agent, Limits, Message, on
from raybus.actors.replica import sync_turn_batch, thread_pool
from tests.apps.basic import NumberLog, Out, Start
from tests.support.polling import wait_until
from tests.support.systems import get_failure_reasons, start_system

RUN_COUNT = 300
BLOCKING_RUN_INDEX = 200


@pytest.fixture(autouse=True)
def _require_batching(monkeypatch):
    """Classify every call as fast regardless of machine load, and assert that some turns were batched."""
    advance_results, advance = [], sync_turn_batch.SyncTurnBatch._advance
    monkeypatch.setattr(thread_pool, "_FAST_CALL_SECONDS", 0.1)

    def record_advance(*arguments):
        advance_results.append(has_advanced := advance(*arguments))
        return has_advanced

    monkeypatch.setattr(sync_turn_batch.SyncTurnBatch, "_advance", record_advance)
    yield
    assert any(advance_results)


async def test_each_batched_turn_runs_once_on_one_thread_with_independent_outcome():
    calls, environments, marker, reused_outputs = Counter(), set(), contextvars.ContextVar("marker", default=0), []

    async def build_output_async(n):
        await asyncio.sleep(0)
        return Out(n=n)

    class SyncAgent(Agent):
        @on
        def handle_start(self, message: Start, log: NumberLog) -> Out:
            calls[message.n] += 1
            environments.add((threading.get_ident(), marker.get(), len(log.numbers)))
            marker.set(1)
            log.numbers.append(message.n)
            if message.n % 50 == 7:
                raise ValueError(message.n)
            reused_outputs[:] = [Out(n=message.n)]
            return (
                build_output_async(message.n)
                if message.n % 50 == 8
                else "no message"
                if message.n % 50 == 9
                else reused_outputs
            )

    async with start_system(SyncAgent) as system:
        results = await asyncio.gather(*(system.run(Start(n=n), f"s{n}", check=False) for n in range(RUN_COUNT)))
        states = [(await system.state(SyncAgent, f"s{n}", NumberLog)).numbers for n in range(RUN_COUNT)]
    failures = {7: ["error"], 9: ["invalid"]}
    assert [get_failure_reasons(result) or result.output.n for result in results] == [
        failures.get(n % 50, n) for n in range(RUN_COUNT)
    ]
    assert states == [[] if n % 50 in failures else [n] for n in range(RUN_COUNT)]
    assert (calls, [environment[1:] for environment in environments]) == (Counter(range(RUN_COUNT)), [(0, 0)])
    assert "raybus/actors" not in results[7].errors[0].detail


def define_blocking_agent(calls, release):
    class SyncAgent(Agent):
        @on
        def handle_start(self, message: Start) -> Out:
            calls.append(message.n)
            if message.n == BLOCKING_RUN_INDEX:
                release.wait(60)
            return Out(n=message.n)

    return SyncAgent


@pytest.mark.parametrize("should_cancel", [False, True])
async def test_slow_turn_releases_event_loop_and_keeps_its_slot(should_cancel):
    calls, release = [], threading.Event()
    async with start_system(define_blocking_agent(calls, release)) as system:
        runs = await asyncio.gather(*(system.publish(Start(n=n)) for n in range(RUN_COUNT)))
        assert (await runs[BLOCKING_RUN_INDEX - 1].result()).output.n == BLOCKING_RUN_INDEX - 1
        await wait_until(lambda: BLOCKING_RUN_INDEX in calls)
        if should_cancel:
            await runs[BLOCKING_RUN_INDEX].cancel()
        await system.advance(0)
        assert calls[-1] == BLOCKING_RUN_INDEX
        release.set()
        results = [await run.result(check=False) for run in runs]
    assert sorted(calls) == list(range(RUN_COUNT))
    assert [n for n, result in enumerate(results) if result.output != Out(n=n)] == [BLOCKING_RUN_INDEX] * should_cancel


async def test_only_the_turn_that_hangs_times_out():
    calls, release = [], threading.Event()
    async with start_system(define_blocking_agent(calls, release), limits=Limits(timeout=30)) as system:
        results = asyncio.gather(*(system.run(Start(n=n), check=False) for n in range(RUN_COUNT)))
        await wait_until(lambda: BLOCKING_RUN_INDEX in calls)
        await system.advance(31)
        failure_reasons = {n: get_failure_reasons(result) for n, result in enumerate(await results) if result.errors}
        release.set()
    assert (failure_reasons, sorted(calls)) == ({BLOCKING_RUN_INDEX: ["timeout"]}, list(range(RUN_COUNT)))


async def test_return_value_is_serialized_within_turn_context_and_timeout():
    currency, serializer_blocked, release = contextvars.ContextVar("currency"), threading.Event(), threading.Event()

    class Price(Message):
        n: int

        @field_serializer("n")
        def serialize_n(self, n):
            currency.get()
            # An unbatched turn is serialized on the event loop, where waiting would hang the test.
            if (
                n >= BLOCKING_RUN_INDEX
                and threading.current_thread() is not threading.main_thread()
                and not serializer_blocked.is_set()
            ):
                serializer_blocked.set()
                release.wait(10)
            return n

    class SyncAgent(Agent):
        @on
        def handle_start(self, message: Start) -> Price:
            return Price(n=message.n)

    currency.set("EUR")
    async with start_system(SyncAgent, outputs=[Price], limits=Limits(timeout=30)) as system:
        results = asyncio.gather(*(system.run(Start(n=n), check=False) for n in range(RUN_COUNT)))
        await wait_until(serializer_blocked.is_set)
        await system.advance(31)
        failure_reasons = [get_failure_reasons(result) for result in await results if result.errors]
        release.set()
    assert failure_reasons == [["timeout"]]


async def test_each_batched_turn_has_its_own_attempt_as_current_span(monkeypatch):
    exporter, provider, current_span_ids = InMemorySpanExporter(), TracerProvider(shutdown_on_exit=False), {}
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(trace, "_TRACER_PROVIDER", provider)

    class SyncAgent(Agent):
        @on
        def handle_start(self, message: Start) -> Out:
            current_span_ids[f"s{message.n}"] = trace.get_current_span().get_span_context().span_id
            return Out(n=message.n)

    async with start_system(SyncAgent) as system:
        await asyncio.gather(*(system.run(Start(n=n), f"s{n}") for n in range(100)))
    attempt_spans = [span for span in exporter.get_finished_spans() if span.name == "process start"]
    assert len(attempt_spans) == 100
    assert current_span_ids == {
        span.attributes["gen_ai.conversation.id"]: span.context.span_id for span in attempt_spans
    }
