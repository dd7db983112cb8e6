"""The child's side of `ProcessHandle`."""

import asyncio
from typing import Any

from raybus.actors.async_utils import BackgroundTasks, cancel_and_wait, wait_for_any
from raybus.actors.clock import Clock
from raybus.supervision.tree.lifecycle import (
    RESTART_REQUEST_KIND,
    ProcessDiedError,
    ProcessFailure,
    ProcessStatus,
    Service,
    describe_error,
)


class ServiceRunner:
    """Implements `ProcessHandle` for a service in this process.

    A call returns within `heartbeat_interval` seconds. If that is `None`, a call waits until the status changes.
    """

    def __init__(self, service: Service, clock: Clock, heartbeat_interval: float | None) -> None:
        self._service = service
        self._clock = clock
        self._heartbeat_interval = heartbeat_interval
        self._loop = asyncio.get_running_loop()
        self._tasks = BackgroundTasks()
        self._start_task: asyncio.Task[ProcessFailure | None] | None = None
        self._stop_task: asyncio.Task[None] | None = None
        self._failure: asyncio.Future[ProcessFailure] = self._loop.create_future()
        self._kill_arguments: asyncio.Future[tuple[str, bool | None]] = self._loop.create_future()

    async def start(self) -> ProcessStatus:
        self._check_alive()
        if self._stop_task:
            # An earlier supervisor requested the stop and died. `poll_status` reports it to the current one.
            return ProcessStatus(is_done=True)
        start_task = self._start_task = self._start_task or self._tasks.start(self._start_service())
        if not await self._wait_one_heartbeat(start_task) or start_task.cancelled():
            return ProcessStatus()
        if failure := start_task.result():
            self._start_task = None
        return ProcessStatus(is_done=not failure, failure=failure)

    async def poll_status(self) -> ProcessStatus:
        stop_task = self._stop_task
        await self._wait_one_heartbeat(self._failure, *[stop_task] if stop_task else ())
        return self._build_status(is_done=stop_task is not None and stop_task.done())

    async def stop(self, grace_period: float) -> ProcessStatus:
        self._check_alive()
        if not self._stop_task:
            self._stop_task = self._tasks.start(self._stop_service(grace_period))
            if self._failure.done() and self._failure.result().kind != RESTART_REQUEST_KIND:
                self._failure = self._loop.create_future()
        await self._wait_one_heartbeat(self._stop_task, self._failure)
        return self._build_status(is_done=self._stop_task.done())

    async def kill(self, cause: str, is_counted: bool | None = None) -> None:
        """Abort the service. Pending and later calls raise `ProcessDiedError(cause, is_counted)`."""
        if not self._kill_arguments.done():
            self._kill_arguments.set_result((cause, is_counted))
            await asyncio.gather(self._service.abort(), self._tasks.close())

    async def _start_service(self) -> ProcessFailure | None:
        try:
            await self._service.start(self._report_failure)
        except (Exception, SystemExit) as error:
            return describe_error(error)
        return None

    async def _stop_service(self, grace_period: float) -> None:
        if self._start_task:
            await cancel_and_wait(self._start_task)
        await self._service.stop(grace_period)

    def _report_failure(self, failure: ProcessFailure) -> None:
        def set_first_failure() -> None:
            if not self._failure.done():
                self._failure.set_result(failure)

        self._loop.call_soon_threadsafe(set_first_failure)

    def _build_status(self, *, is_done: bool) -> ProcessStatus:
        failure = self._failure.result() if self._failure.done() else None
        return ProcessStatus(is_done, failure, self._service.stalled_seconds)

    async def _wait_one_heartbeat(self, *futures: "asyncio.Future[Any]") -> bool:
        """Return whether one of `futures` is done within the heartbeat interval. Raises `ProcessDiedError`."""
        await wait_for_any(self._clock, self._heartbeat_interval, self._kill_arguments, *futures)
        self._check_alive()
        return any(future.done() for future in futures)

    def _check_alive(self) -> None:
        if self._kill_arguments.done():
            raise ProcessDiedError(*self._kill_arguments.result())
