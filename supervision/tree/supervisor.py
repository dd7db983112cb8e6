"""A running supervisor: starts, monitors, restarts and stops its children to match its configuration."""

import asyncio
from collections.abc import Callable

from raybus.actors.async_utils import BackgroundTasks, ChangeNotifier, cancel_and_wait
from raybus.supervision.policies.restart import RestartBackoff, RestartIntensity, select_siblings
from raybus.supervision.tree.health_monitor import HealthMonitor, SupervisorEnvironment
from raybus.supervision.tree.lifecycle import (
    STOPPED_EXIT,
    ExitReason,
    ProcessFailure,
    ProcessFailureError,
    describe_error,
)
from raybus.supervision.tree.topology import DRIVER_ID, ChildId, ReplicaSet, SupervisorConfig

GRACE_PERIOD_SECONDS = 5.0
ESCALATION_KIND = "SystemStopped"
"""The failure kind of a supervisor that has exceeded its restart limit."""


class _ChildState:
    def __init__(self, child_id: ChildId, initial_backoff_seconds: float) -> None:
        self.id = child_id
        self.backoff = RestartBackoff(initial_backoff_seconds)
        self.monitor_task: asyncio.Task[None] | None = None
        self.monitor: HealthMonitor | None = None
        self.has_started = False
        """The child has started at least once under the current `monitor_task`, so later siblings may start."""
        self.started_at: float | None = None
        """The monotonic time at which the current process started."""
        self.is_restart_pending = False
        """The strategy requires `_reconcile` to stop and restart the child."""
        self.first_failed_at: float | None = None


class SupervisorService:
    """The `Service` of a supervisor.

    Each child has a monitor task that restarts only that child. An operation that depends on the start order (the
    first start, a restart by strategy, a new configuration) marks the children and runs `_reconcile` from the start.
    """

    stalled_seconds = 0.0
    _config: SupervisorConfig
    _intensity: RestartIntensity

    def __init__(self, supervisor_id: ChildId, environment: SupervisorEnvironment) -> None:
        self._id = supervisor_id
        self._environment = environment
        self._registry = environment.registry
        self._clock = environment.clock
        self._children: dict[ChildId, _ChildState] = {}
        self._changes = ChangeNotifier()
        self._tasks = BackgroundTasks(on_error=lambda error: self._escalate_failure(describe_error(error)))
        self._reconcile_task: asyncio.Task[None] | None = None
        self._on_failure: Callable[[ProcessFailure], None] | None = None
        self._failure: ProcessFailure | None = None
        self._is_ready = False
        self._has_adopted_children = False

    async def start(self, on_failure: Callable[[ProcessFailure], None]) -> None:
        if not self._on_failure:
            self._on_failure = on_failure
            self._tasks.start(self._watch_config())
        await self._changes.wait_until(lambda: self._is_ready or self._failure)
        if self._failure and not self._is_ready:
            raise ProcessFailureError(self._failure)

    async def stop(self, grace_period: float) -> None:
        await self._tasks.close()
        if self._children:
            for replica_set in reversed(self._config.replica_sets):
                children = self._get_children(replica_set)
                await asyncio.gather(*(self._stop_child(child, grace_period) for child in children))

    async def abort(self) -> None:
        await self._tasks.close()

    def _get_children(self, replica_set: ReplicaSet) -> list[_ChildState]:
        return [self._children[child_id] for child_id in replica_set.child_ids]

    async def _watch_config(self) -> None:
        """Adopt the children of an earlier process of this supervisor, then apply each new configuration."""
        started_ids = await self._registry.list_started_children(self._id)
        config = await self._registry.wait_for_config(self._id, None)
        self._intensity = RestartIntensity(config.max_restarts, config.window_seconds)
        self._apply_config(config)
        self._has_adopted_children = bool(started_ids)
        for child in self._children.values():
            if child.id in started_ids:
                child.has_started = True
                child.monitor_task = self._tasks.start(self._monitor_child(child))
        while True:
            self._schedule_reconcile()
            previous_config, config = config, await self._registry.wait_for_config(self._id, config)
            if (config.max_restarts, config.window_seconds) != (
                previous_config.max_restarts,
                previous_config.window_seconds,
            ):
                self._intensity = RestartIntensity(config.max_restarts, config.window_seconds)
            self._apply_config(config)

    def _apply_config(self, config: SupervisorConfig) -> None:
        """Switch to `config`. The controller stops the children that `config` omits."""
        previous_children, self._config = self._children, config
        backoff_seconds = self._environment.initial_backoff_seconds
        self._children = {
            child_id: previous_children.get(child_id) or _ChildState(child_id, backoff_seconds)
            for child_id in config.child_ids
        }
        for child in previous_children.values():
            if child.monitor_task and child.id not in self._children:
                child.monitor_task.cancel()

    def _schedule_reconcile(self, delay_seconds: float = 0.0) -> None:
        if self._reconcile_task:
            self._reconcile_task.cancel()
        if not self._failure:
            self._reconcile_task = self._tasks.start(self._reconcile(delay_seconds))

    async def _reconcile(self, delay_seconds: float) -> None:
        """Stop the children marked for restart in reverse order, wait `delay_seconds`, and start all in order."""
        for replica_set in reversed(self._config.replica_sets):
            if marked_children := [child for child in self._get_children(replica_set) if child.is_restart_pending]:
                await asyncio.gather(*(self._stop_child(child, GRACE_PERIOD_SECONDS) for child in marked_children))
        if delay_seconds:
            await self._clock.sleep(delay_seconds)
        for replica_set in self._config.replica_sets:
            await self._start_replica_set(replica_set)
        self._is_ready = True
        self._changes.notify()

    async def _start_replica_set(self, replica_set: ReplicaSet) -> None:
        children = self._get_children(replica_set)
        for child in children:
            child.monitor_task = child.monitor_task or self._tasks.start(self._monitor_child(child))
        required_children = children[: replica_set.min_started_count]
        await self._changes.wait_until(lambda: all(child.has_started for child in required_children))

    async def _stop_child(self, child: _ChildState, grace_period: float) -> None:
        if child.monitor_task:
            await cancel_and_wait(child.monitor_task)
        if monitor := child.monitor:
            # A replica can run turns before its start is reported. One that has not connected to a broker may be
            # blocked in its constructor, and is killed without a grace period.
            is_graceful = (
                child.started_at is not None
                or child.id.kind != "agent"
                or (await self._registry.get_health(monitor.process_id)).seconds_since_last_message is not None
            )
            exit_reason = await monitor.stop_process(grace_period) if is_graceful else STOPPED_EXIT
            await self._registry.release_process(monitor.process_id, exit_reason, include_descendants=True)
        child.monitor_task = child.monitor = child.started_at = None
        child.has_started = child.is_restart_pending = False

    async def _monitor_child(self, child: _ChildState) -> None:
        """Run and restart `child` until its failure is escalated or its restart is passed to `_reconcile`."""
        while True:
            exit_reason = await self._run_child(child)
            was_running = child.started_at is not None
            uptime_seconds = 0.0 if child.started_at is None else self._clock.monotonic() - child.started_at
            child.started_at = None
            restart = await self._prepare_restart(child, exit_reason, was_running)
            if not restart or child.id not in self._children:
                continue
            cause, is_counted = restart
            is_provisional = any(
                replica_set.is_provisional and child.id in replica_set.child_ids
                for replica_set in self._config.replica_sets
            )
            is_counted = is_counted and not is_provisional
            if is_counted and (failure := self._check_escalation(child, exit_reason, cause)):
                self._escalate_failure(failure)
                return
            has_escalated = child.id.kind == "supervisor" and exit_reason.failure is not None
            await self._registry.record_restart(child.id, self._id, cause, is_counted, has_escalated)
            # No backoff while a poison message is isolated, because it would delay the valid messages behind it.
            is_isolating = was_running and not is_counted and child.id.kind == "agent"
            delay_seconds = 0.0 if is_isolating else child.backoff.record_failure(uptime_seconds)
            affects_siblings = was_running and not is_provisional and (has_escalated or child.id.kind == "agent")
            if affects_siblings and self._restart_siblings(child, delay_seconds):
                return
            if delay_seconds:
                await self._clock.sleep(delay_seconds)

    async def _run_child(self, child: _ChildState) -> ExitReason:
        if not child.monitor:
            try:
                process_id = await self._registry.acquire_process(child.id)
            except ProcessFailureError as error:
                return ExitReason(error.failure.message, is_counted=True, failure=error.failure)
            child.monitor = HealthMonitor(self._environment, child.id, process_id)
        is_adopted = (
            self._has_adopted_children and (await self._registry.get_health(child.monitor.process_id)).is_running
        )
        if not is_adopted and (exit_reason := await child.monitor.start_process()):
            return exit_reason
        child.started_at = self._clock.monotonic()
        await self._registry.mark_running(child.monitor.process_id)
        child.has_started = True
        self._changes.notify()
        return await child.monitor.wait_for_exit()

    async def _prepare_restart(
        self, child: _ChildState, exit_reason: ExitReason, was_running: bool
    ) -> tuple[str, bool] | None:
        """Release the child's process. Return the cause and whether it counts, or `None` for a stale process."""
        monitor, is_supervisor = child.monitor, child.id.kind == "supervisor"
        if not monitor or (exit_reason.failure and not was_running and not is_supervisor):
            # A start that raised is retried in the same process, which avoids spawning another.
            return exit_reason.cause, bool(exit_reason.is_counted)
        has_escalated = is_supervisor and exit_reason.failure is not None
        if has_escalated:
            await monitor.stop_process(0 if self._id == DRIVER_ID else GRACE_PERIOD_SECONDS)
        result = await self._registry.release_process(
            monitor.process_id, exit_reason, include_descendants=has_escalated
        )
        child.monitor = None
        if result == "stale":
            return None
        if result == "node_lost":
            return "its node has died", False
        if exit_reason.is_counted is not None:
            return exit_reason.cause, exit_reason.is_counted
        return exit_reason.cause, result == "idle" and not is_supervisor

    def _check_escalation(self, child: _ChildState, exit_reason: ExitReason, cause: str) -> ProcessFailure | None:
        """Count a restart of `child`. Return the failure to escalate, or `None` if the restart is allowed."""
        config, failure, now = self._config, exit_reason.failure, self._clock.monotonic()
        is_first_start = not (self._is_ready or self._has_adopted_children or child.has_started)
        if failure and child.id.kind != "agent" and (is_first_start or self._id == DRIVER_ID):
            return failure
        if failure and child.id.kind == "broker" and failure.kind == "JournalError":
            return failure  # A new broker could not detect that the journal has lost data.
        if child.first_failed_at is None:
            child.first_failed_at = now
        child_label, window_label = f"{child.id.kind} {str(child.id)!r}", f"within={config.window_seconds:g} s"
        if not self._intensity.admit_restart(now):
            reason = f"it exceeded max_restarts={config.max_restarts} {window_label} when {child_label} failed"
        elif is_first_start and now - child.first_failed_at > config.window_seconds:
            # With a high `max_restarts`, backoff alone can keep the restart rate under the limit indefinitely.
            reason = f"{child_label} has failed to start for longer than {window_label}"
        else:
            return None
        return ProcessFailure(ESCALATION_KIND, f"Supervisor {self._id.name!r} stopped, because {reason}: {cause}")

    def _restart_siblings(self, failed_child: _ChildState, delay_seconds: float) -> bool:
        """Restart `failed_child` with the siblings that the strategy selects. Return False if it selects none."""
        replica_sets = [
            replica_set
            for replica_set in self._config.replica_sets
            if all(child_id.kind != "broker" for child_id in replica_set.child_ids)
        ]
        failed_index = next(
            (index for index, replica_set in enumerate(replica_sets) if failed_child.id in replica_set.child_ids), None
        )
        if failed_index is None:
            return False
        strategy = self._config.strategy
        siblings = [
            child
            for index in select_siblings(strategy, len(replica_sets), failed_index)
            for child in self._get_children(replica_sets[index])
            if child is not failed_child and child.monitor_task and not replica_sets[index].is_provisional
        ]
        if not siblings:
            return False
        cause = f"{strategy} after the failure of {str(failed_child.id)!r}"
        for child in siblings:
            if not child.is_restart_pending:
                child.is_restart_pending = True
                self._tasks.start(
                    self._registry.record_restart(child.id, self._id, cause, is_counted=False, include_descendants=True)
                )
        failed_child.is_restart_pending = True
        self._schedule_reconcile(delay_seconds)
        return True

    def _escalate_failure(self, failure: ProcessFailure) -> None:
        """Stop restarting children, and report `failure` to the parent, which then stops this supervisor."""
        if self._failure:
            return
        self._failure = failure
        for task in (self._reconcile_task, *(child.monitor_task for child in self._children.values())):
            if task:
                task.cancel()
        self._changes.notify()
        if self._is_ready and self._on_failure:
            self._on_failure(failure)
