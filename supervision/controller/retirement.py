"""Stops the processes that the topology no longer has, after their turns have finished."""

import asyncio
import contextlib
import itertools

from raybus.actors.async_utils import BackgroundTasks, cancel_and_wait, wait_for_any
from raybus.actors.backoff import compute_backoff
from raybus.actors.client.broker_client import BrokerClient
from raybus.actors.errors import JournalUnavailable
from raybus.actors.protocol.wire import RetireReplica
from raybus.supervision.controller.desired_state import DesiredState
from raybus.supervision.controller.process_registry import ProcessEntry, ProcessRegistry
from raybus.supervision.tree.health_monitor import HealthMonitor, SupervisorEnvironment
from raybus.supervision.tree.lifecycle import STOPPED_EXIT
from raybus.supervision.tree.supervisor import GRACE_PERIOD_SECONDS

_MAX_POLL_SECONDS = 1.0


class ProcessRetirement:
    """Runs each stop in one of `tasks`. `pending_count` is the number of stops that have not finished."""

    def __init__(
        self,
        *,
        registry: ProcessRegistry,
        environment: SupervisorEnvironment,
        broker_client: BrokerClient,
        tasks: BackgroundTasks,
    ) -> None:
        self.pending_count = 0
        self._registry = registry
        self._environment = environment
        self._broker_client = broker_client
        self._tasks = tasks

    def stop_processes(self, entries: list[ProcessEntry], state: DesiredState) -> "asyncio.Task[None]":
        """Return the task that stops `entries`, which `state` was the last to have."""
        self.pending_count += 1
        return self._tasks.start(self._stop_processes(entries, state))

    async def sleep_between_polls(self, poll_index: int) -> None:
        initial_seconds = self._environment.initial_backoff_seconds
        await self._environment.clock.sleep(
            compute_backoff(poll_index, initial_seconds=initial_seconds, max_seconds=_MAX_POLL_SECONDS)
        )

    async def _stop_processes(self, entries: list[ProcessEntry], state: DesiredState) -> None:
        """Drain all replicas at once. Stop them in reverse start order, those of one agent concurrently."""
        try:
            terminated_flags = await asyncio.gather(*(self._drain_process(entry, state) for entry in entries))
            for name in dict.fromkeys(entry.child_id.name for entry in reversed(entries)):
                await asyncio.gather(
                    *(
                        self._stop_process(entry)
                        for entry, is_terminated in zip(entries, terminated_flags, strict=True)
                        if entry.child_id.name == name and not is_terminated
                    )
                )
        finally:
            self.pending_count -= 1

    def _create_monitor(self, entry: ProcessEntry) -> HealthMonitor | None:
        """Return `None` unless `entry` is a running replica."""
        if entry.child_id.kind == "agent" and entry.is_running and entry.process:
            return HealthMonitor(self._environment, entry.child_id, entry.process.id)
        return None

    async def _stop_process(self, entry: ProcessEntry) -> None:
        monitor = self._create_monitor(entry)
        exit_reason = await monitor.stop_process(GRACE_PERIOD_SECONDS) if monitor else STOPPED_EXIT
        await self._registry.terminate_process(entry, exit_reason)

    async def _drain_process(self, entry: ProcessEntry, state: DesiredState) -> bool:
        """Wait until the process has no lease. Return whether it has had to be terminated instead."""
        member = state.find_member(entry.child_id)
        if not (monitor := self._create_monitor(entry)):
            return False
        if member and hasattr(getattr(member.spec, "cls", None), "__raybus_attach__"):
            # A bridge's send waits for its server indefinitely, and its successor reads nothing until it has stopped.
            await self._stop_process(entry)
            return True
        exit_task = asyncio.create_task(monitor.wait_for_exit())
        drain_task = asyncio.create_task(self._drain_replica(monitor.process_id))
        try:
            await wait_for_any(self._environment.clock, None, exit_task, drain_task)
            if has_failed := exit_task.done():
                await self._registry.terminate_process(entry, exit_task.result())
            return has_failed
        finally:
            await cancel_and_wait(exit_task, drain_task)

    async def _drain_replica(self, process_id: str) -> None:
        for poll_index in itertools.count():
            with contextlib.suppress(JournalUnavailable):
                if not any(await self._broker_client.call_all(RetireReplica(0, process_id), int)):
                    return
            await self.sleep_between_polls(poll_index)
