import asyncio
import contextlib
import threading

import pytest

from raybus.cluster.event_loops import run_in_background
from tests.support.polling import wait_until

EXPECTED_EVENTS = ["enter outer", "enter context", "exit context", "exit outer"]


@contextlib.contextmanager
def record_events(events, name):
    events.append(f"enter {name}")
    try:
        yield
    finally:
        events.append(f"exit {name}")


async def run_context(events, on_enter=None, on_exit=None):
    """Enter and exit a context through `run_in_background`, and return the thread on which it ran."""

    @contextlib.asynccontextmanager
    async def open_context():
        with record_events(events, "context"):
            await (on_enter() if on_enter else asyncio.sleep(0))
            yield threading.current_thread()
            await (on_exit() if on_exit else asyncio.sleep(0))

    async with run_in_background("background", open_context(), record_events(events, "outer")) as thread:
        return thread


async def raise_error():
    raise OSError("disk full")


async def test_context_runs_on_a_thread_that_ends_on_exit():
    thread = await run_context(events := [])
    assert events == EXPECTED_EVENTS and thread.name == "background"
    await wait_until(lambda: not thread.is_alive())


@pytest.mark.parametrize("failing_hook", ["on_enter", "on_exit"])
async def test_error_is_raised_after_both_contexts_have_exited(failing_hook):
    with pytest.raises(OSError, match="disk full"):
        await run_context(events := [], **{failing_hook: raise_error})
    assert events == EXPECTED_EVENTS


async def test_cancellation_during_enter_exits_both_contexts_before_it_propagates():
    task = asyncio.create_task(run_context(events := [], on_enter=lambda: asyncio.Event().wait()))
    await wait_until(lambda: "enter context" in events)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert events == EXPECTED_EVENTS
