"""Runs an app from blocking code, for `App.run` and the command line: threads, Ctrl-C and SIGTERM."""

import asyncio
import contextvars
import logging
import os
import signal
import threading
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress
from typing import Any, TypeVar

from raybus import reports
from raybus.actors.messages import Event, Message
from raybus.actors.protocol.wire import IfBusy
from raybus.client.results import Result
from raybus.client.system import System
from raybus.supervision.specs.limits import Limits

T = TypeVar("T")

_SIGTERM_EXIT_CODE = 128 + signal.SIGTERM
_RAY_JOB_GRACE_SECONDS = 1.5
"""`ray job stop` sends SIGKILL three seconds after SIGTERM."""
_CANCEL_TIMEOUT_SECONDS = 10
_POLL_INTERVAL_SECONDS = 0.5

log = logging.getLogger("raybus")


class _ShutdownState:
    """The signal that is stopping the process. `App.run` reads it from its loop's thread."""

    signal: int | None = None


_shutdown_state: contextvars.ContextVar[_ShutdownState] = contextvars.ContextVar("raybus_shutdown_state")


def was_interrupted() -> bool:
    """Return whether Ctrl-C cancelled the task that `run_blocking` runs."""
    return _shutdown_state.get().signal == signal.SIGINT


@contextmanager
def _handle_sigterm(callback: Callable[[], object]) -> Iterator[_ShutdownState]:
    """Call `callback` on the first SIGTERM, unless the program has installed its own handler."""
    shutdown = _shutdown_state.get(None) or _ShutdownState()
    previous_handler = signal.getsignal(signal.SIGTERM)
    # Ray's handler only exits.
    is_unhandled = previous_handler is signal.SIG_DFL or getattr(previous_handler, "__module__", "").startswith("ray.")
    if not is_unhandled or threading.current_thread() is not threading.main_thread():
        yield shutdown
        return

    def handle_signal(*_: object) -> None:
        if shutdown.signal is None:
            shutdown.signal = signal.SIGTERM
            callback()

    signal.signal(signal.SIGTERM, handle_signal)
    try:
        yield shutdown
    finally:
        if signal.getsignal(signal.SIGTERM) is handle_signal:
            signal.signal(signal.SIGTERM, previous_handler)


@contextmanager
def stop_on_sigterm() -> Iterator[Callable[[float], float]]:
    """On SIGTERM, cancel the current task, and raise `SystemExit` once the block has unwound.

    Yields a function that limits a grace period, in seconds, to the time that the sender of the signal waits.
    """
    task, loop = asyncio.current_task(), asyncio.get_running_loop()
    assert task is not None
    with _handle_sigterm(lambda: loop.call_soon_threadsafe(task.cancel)) as shutdown:

        def limit_grace_period(grace_period: float) -> float:
            is_ray_job_stop = shutdown.signal == signal.SIGTERM and "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ
            return min(grace_period, _RAY_JOB_GRACE_SECONDS) if is_ray_job_stop else grace_period

        try:
            yield limit_grace_period
        except asyncio.CancelledError:
            if shutdown.signal == signal.SIGTERM:
                raise SystemExit(_SIGTERM_EXIT_CODE) from None
            raise


@contextmanager
def _raise_on_sigint() -> Iterator[None]:
    """Make Ctrl-C raise at once. Under `asyncio.run` it only cancels a task, on the loop that this thread blocks."""
    previous_handler = signal.getsignal(signal.SIGINT)
    handler_owner = getattr(getattr(previous_handler, "func", None), "__self__", None)
    with ExitStack() as stack:
        if isinstance(handler_owner, asyncio.Runner) and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGINT, signal.default_int_handler)
            stack.callback(signal.signal, signal.SIGINT, previous_handler)
        yield


def run_blocking(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run `coroutine` on a new event loop in another thread, so the calling thread may already have a loop.

    Ctrl-C and SIGTERM cancel it and wait for it to unwind. A second Ctrl-C does not wait.
    """
    from raybus.cluster.event_loops import create_event_loop

    loop, finished = create_event_loop(), threading.Event()
    runner = asyncio.Runner(loop_factory=lambda: loop)

    def cancel_task() -> None:
        with suppress(RuntimeError):  # The loop has just closed.
            loop.call_soon_threadsafe(task.cancel)

    def run_loop() -> None:
        try:
            with runner, suppress(BaseException):  # The task keeps its exception.
                runner.get_loop().run_until_complete(task)
        finally:
            finished.set()

    context = contextvars.copy_context()
    task = loop.create_task(coroutine, context=context)
    with _handle_sigterm(cancel_task) as shutdown, _raise_on_sigint():
        context.run(_shutdown_state.set, shutdown)
        threading.Thread(target=run_loop, name="raybus-app", daemon=True).start()
        try:
            finished.wait()
        except KeyboardInterrupt:
            shutdown.signal = signal.SIGINT
            cancel_task()
            finished.wait()
            raise
    return task.result()


async def warn_on_human_request(system: System, emit_warning: Callable[[str], object]) -> None:
    """Warn once that a run waits for a human answer, since a blocked caller would otherwise appear to hang."""
    if any(agent.human for agent in (await system.get_plan()).agents):
        while not (requests := await reports.requests(system, limit=1, clip=0)):
            await asyncio.sleep(_POLL_INTERVAL_SECONDS)
        emit_warning(
            "A run waits for a human. In another terminal, see `raybus requests` and then "
            f"`raybus answer {requests[0]['id']} JSON`."
        )


@asynccontextmanager
async def run_in_background(coroutine: Coroutine[Any, Any, None]) -> AsyncIterator[None]:
    """Run `coroutine` as a task for the duration of the block, and ignore its exceptions."""
    task = asyncio.create_task(coroutine)
    try:
        yield
    finally:
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)


async def run_or_cancel(
    system: System,
    message: Message | Event,
    session: str | None,
    id: str | None = None,
    limits: Limits | None = None,
    *,
    tenant: str | None = None,
    priority: int = 0,
    if_busy: IfBusy = "queue",
) -> Result:
    """Run `message` under `run_blocking`, where Ctrl-C cancels the run."""
    publish_task = asyncio.ensure_future(
        system.publish(message, session, id, limits, tenant=tenant, priority=priority, if_busy=if_busy)
    )
    try:
        return await (await asyncio.shield(publish_task)).result(check=False)
    except asyncio.CancelledError:
        if was_interrupted():
            with suppress(TimeoutError):
                async with asyncio.timeout(_CANCEL_TIMEOUT_SECONDS):
                    await (run := await publish_task).cancel()
                    log.warning("Ctrl-C has cancelled the run %r.", run.id)
        publish_task.cancel()
        raise
