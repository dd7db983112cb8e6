"""Monitors one child process, and distinguishes a slow process from a dead, hung or partitioned one."""

import asyncio
import functools
from collections.abc import Callable, Coroutine
from typing import Any

from msgspec import Struct

from raybus.actors.async_utils import cancel_and_wait, run_with_timeout, wait_for_any
from raybus.actors.clock import Clock
from raybus.supervision.tree.lifecycle import (
    RESTART_REQUEST_KIND,
    STOPPED_EXIT,
    ExitReason,
    HealthStatus,
    ProcessDiedError,
    ProcessFailure,
    ProcessHandle,
    ProcessStatus,
    RegistryClient,
)
from raybus.supervision.tree.topology import ChildId

LIVENESS_CHECK_INTERVAL_SECONDS = 0.5
HANG_TIMEOUT_SECONDS = 10.0
"""The time for which a process without leases may be unresponsive."""
STARTUP_HANG_TIMEOUT_SECONDS = 300.0
"""The same timeout for an agent's constructor, which may hold the GIL while it loads a large model."""
CLEANUP_TIMEOUT_SECONDS = 5.0
"""The time after the grace period that is allowed for an agent's `stop()` or a broker's last commit."""


class SupervisorEnvironment(Struct, frozen=True):
    """The platform-specific dependencies of a supervisor."""

    registry: RegistryClient
    get_handle: Callable[[str], ProcessHandle]
    """Returns the handle for a process id."""
    clock: Clock
    heartbeat_interval: float | None
    """The time in seconds within which a live process responds. `None` if processes cannot hang."""
    initial_backoff_seconds: float


def compute_hang_timeout(health: HealthStatus) -> float | None:
    """Return the seconds for which a running process may be unresponsive or stalled, or `None` for no limit."""
    if health.max_turn_timeout is None:
        return None
    return health.max_turn_timeout + 1 if health.lease_count else HANG_TIMEOUT_SECONDS


class HealthMonitor:
    """Starts, polls and stops the process `process_id` of the child `child_id`."""

    def __init__(self, environment: SupervisorEnvironment, child_id: ChildId, process_id: str) -> None:
        self.process_id = process_id
        self._environment = environment
        self._child_id = child_id
        self._handle = environment.get_handle(process_id)

    async def start_process(self) -> ExitReason | None:
        """Return `None` once the process has started, or the reason why it has not."""
        return await self._poll_process(self._handle.start, is_starting=True)

    async def wait_for_exit(self) -> ExitReason:
        """Wait until the process stops, fails, dies or hangs."""
        return await self._poll_process(self._handle.poll_status) or STOPPED_EXIT

    async def stop_process(self, grace_period: float) -> ExitReason:
        """Request a stop with `grace_period` seconds, and wait for it. The wait for a supervisor has no timeout."""
        timeout = None if self._child_id.kind == "supervisor" else grace_period + CLEANUP_TIMEOUT_SECONDS
        polling = self._poll_process(functools.partial(self._handle.stop, grace_period))
        return await run_with_timeout(self._environment.clock, timeout, polling) or STOPPED_EXIT

    async def _poll_process(
        self, request_status: Callable[[], Coroutine[Any, Any, ProcessStatus]], *, is_starting: bool = False
    ) -> ExitReason | None:
        """Repeat `request_status` until it reports completion (`None`) or the process fails."""
        clock = self._environment.clock
        while True:
            request = asyncio.create_task(request_status())
            try:
                await wait_for_any(clock, self._environment.heartbeat_interval, request)
                # Intervals are summed instead of reading the clock, so a pause of this process is not seen as a hang.
                unresponsive_seconds = 0.0
                while not await wait_for_any(clock, LIVENESS_CHECK_INTERVAL_SECONDS, request):
                    unresponsive_seconds += LIVENESS_CHECK_INTERVAL_SECONDS
                    exit_reason = await self._check_liveness(unresponsive_seconds, is_starting)
                    if exit_reason and not request.done():
                        return exit_reason
                status = request.result()
            except ProcessDiedError as error:
                return ExitReason(str(error), "crash", error.is_counted)
            finally:
                await cancel_and_wait(request)
            if status.failure:
                return self._classify_failure(status.failure)
            if status.is_done:
                return None
            if status.stalled_seconds > 1:
                exit_reason = await self._check_liveness(status.stalled_seconds, is_starting)
                if exit_reason:
                    return exit_reason

    def _classify_failure(self, failure: ProcessFailure) -> ExitReason:
        is_journal_outage = self._child_id.kind == "broker" and failure.kind == "JournalUnavailable"
        is_counted = not is_journal_outage and failure.kind != RESTART_REQUEST_KIND
        return ExitReason(failure.message, is_counted=is_counted, failure=failure)

    async def _check_liveness(self, unresponsive_seconds: float, is_starting: bool) -> ExitReason | None:
        health = await self._environment.registry.get_health(self.process_id)
        if health.is_partitioned:
            return ExitReason("its node cannot be reached", is_counted=False)
        if health.seconds_since_last_message is not None:
            unresponsive_seconds = min(unresponsive_seconds, health.seconds_since_last_message)
        # A replica connects to the brokers only after its constructor has returned.
        is_constructing_agent = (
            is_starting and self._child_id.kind == "agent" and health.seconds_since_last_message is None
        )
        timeout = STARTUP_HANG_TIMEOUT_SECONDS if is_constructing_agent else compute_hang_timeout(health)
        if timeout is None or unresponsive_seconds <= timeout:
            return None
        return ExitReason(f"it did not respond for {unresponsive_seconds:.0f} s", "hang")
