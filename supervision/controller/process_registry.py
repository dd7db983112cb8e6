"""Maps each child of the supervision tree to its current process, and fences terminated replicas."""

import asyncio
import contextlib
import math
from collections import Counter
from collections.abc import Awaitable, Callable

from raybus.actors.async_utils import BackgroundTasks, ChangeNotifier, run_with_timeout, wait_for_any
from raybus.actors.client.broker_client import BrokerClient
from raybus.actors.clock import Clock
from raybus.actors.errors import RaybusError
from raybus.actors.protocol.views import ReplicaStats
from raybus.actors.protocol.wire import FenceReplica, GetReplicaStats
from raybus.actors.tracing import count_restart
from raybus.supervision.controller.deployment import ChildStatus, TreeNode
from raybus.supervision.controller.platform import Process
from raybus.supervision.controller.restart_history import RestartHistory
from raybus.supervision.tree.lifecycle import (
    STOPPED_EXIT,
    ExitReason,
    HealthStatus,
    ProcessFailureError,
    TerminationResult,
    describe_error,
)
from raybus.supervision.tree.topology import ChildId, SupervisorConfig, Topology, iterate_descendants, make_broker_id

BROKER_TIMEOUT_SECONDS = 1.0
"""The time for which an unresponsive broker may delay a restart."""


class ProcessEntry:
    """One process of the child `child_id`, from the start of its spawn to its termination."""

    def __init__(self, child_id: ChildId, spawn_task: "asyncio.Task[Process]") -> None:
        self.child_id = child_id
        self.spawn_task = spawn_task
        self.is_running = False

    @property
    def process(self) -> Process | None:
        """The process, or `None` if the spawn is pending or has failed."""
        task = self.spawn_task
        return task.result() if task.done() and not task.cancelled() and not task.exception() else None


class ProcessRegistry:
    """Implements `RegistryClient`. `changes` is notified whenever the topology or a child's status changes."""

    def __init__(
        self,
        spawn_process: Callable[[ChildId], Awaitable[Process]],
        broker_client: BrokerClient,
        shard_count: int,
        clock: Clock,
    ) -> None:
        self.topology: Topology = {}
        self.changes = ChangeNotifier()
        self.history = RestartHistory(clock)
        self.restart_counts: Counter[ChildId] = Counter()
        self.restart_causes: dict[ChildId, str] = {}
        """The cause of each child's latest restart."""
        self.is_stopping = False
        """If true, no replacement is spawned ahead of time for a released process."""
        self._spawn_process = spawn_process
        self._broker_client = broker_client
        self._shard_count = shard_count
        self._clock = clock
        self._tasks = BackgroundTasks()
        self._desired_ids: dict[ChildId, None] = {}
        self._started_ids: set[ChildId] = set()
        self._entries: dict[ChildId, ProcessEntry] = {}
        self._entries_by_process_id: dict[str, ProcessEntry] = {}
        self._termination_tasks: dict[asyncio.Task[TerminationResult], ChildId] = {}

    def set_topology(self, topology: Topology) -> list[ProcessEntry]:
        """Spawn processes for the children that `topology` adds. Return the entries that it removes, in start order."""
        previous_ids, self.topology = self._desired_ids, topology
        self._desired_ids = dict.fromkeys(iterate_descendants(topology, next(iter(topology))))
        for child_id in self._desired_ids:
            if child_id not in previous_ids:
                self._ensure_entry(child_id)
        removed_ids = [child_id for child_id in previous_ids if child_id not in self._desired_ids]
        for child_id in removed_ids:
            self._started_ids.discard(child_id)
            self.restart_counts.pop(child_id, None)
            self.restart_causes.pop(child_id, None)
        self.changes.notify()
        return [self._entries.pop(child_id) for child_id in removed_ids if child_id in self._entries]

    def get_process(self, child_id: ChildId) -> Process | None:
        """Return the child's current process, if it has been spawned."""
        return self._entries[child_id].process if child_id in self._entries else None

    def is_running(self, child_id: ChildId) -> bool:
        """Return whether the child's current process has started its service."""
        return child_id in self._entries and self._entries[child_id].is_running

    def build_tree_node(self, child_id: ChildId) -> TreeNode:
        """Return a snapshot of the child and its descendants."""
        process, config = self.get_process(child_id), self.topology.get(child_id)
        restart_count = self.restart_counts[child_id]
        pending_status: ChildStatus = "restarting" if restart_count or child_id in self._started_ids else "starting"
        return TreeNode(
            kind=child_id.kind,
            name=child_id.name,
            index=child_id.index,
            pid=process.pid if process else 0,
            node=process.node_id if process else "",
            status="running" if self.is_running(child_id) else pending_status,
            restarts=restart_count,
            strategy=config.strategy if config else None,
            children=tuple(map(self.build_tree_node, config.child_ids)) if config else (),
        )

    async def wait_for_config(self, supervisor_id: ChildId, known_config: SupervisorConfig | None) -> SupervisorConfig:
        await self.changes.wait_until(lambda: self.topology.get(supervisor_id, known_config) != known_config)
        return self.topology[supervisor_id]

    async def list_started_children(self, supervisor_id: ChildId) -> list[ChildId]:
        config = await self.wait_for_config(supervisor_id, None)
        return [child_id for child_id in config.child_ids if child_id in self._started_ids]

    async def acquire_process(self, child_id: ChildId) -> str:
        while True:
            await self.changes.wait_until(lambda: child_id in self._desired_ids)
            entry = self._ensure_entry(child_id)
            await wait_for_any(self._clock, None, entry.spawn_task)
            if self._entries.get(child_id) is entry:
                break
        if error := entry.spawn_task.exception():
            del self._entries[child_id]
            raise ProcessFailureError(describe_error(error))
        return entry.spawn_task.result().id

    async def mark_running(self, process_id: str) -> None:
        if entry := self._get_current_entry(process_id):
            entry.is_running = True
            self._started_ids.add(entry.child_id)
            self.changes.notify()

    async def get_health(self, process_id: str) -> HealthStatus:
        entry = self._entries_by_process_id.get(process_id)
        if not entry or entry.spawn_task.result().is_partitioned:
            return HealthStatus(is_partitioned=True)
        if entry.child_id.kind != "agent":
            return HealthStatus(is_partitioned=False, is_running=entry.is_running)
        shard_stats = await self._fetch_replica_stats(process_id)
        if shard_stats is None:
            return HealthStatus(is_partitioned=False, max_turn_timeout=None, is_running=entry.is_running)
        max_timeout = max(math.inf if stats.max_timeout is None else stats.max_timeout for stats in shard_stats)
        return HealthStatus(
            is_partitioned=False,
            is_running=entry.is_running,
            lease_count=sum(stats.lease_count for stats in shard_stats),
            max_turn_timeout=None if max_timeout == math.inf else max_timeout,
            seconds_since_last_message=min(
                (stats.seconds_since_last_message for stats in shard_stats if stats.is_attached), default=None
            ),
        )

    async def release_process(
        self, process_id: str, exit_reason: ExitReason, include_descendants: bool
    ) -> TerminationResult:
        entry = self._get_current_entry(process_id)
        if not entry:
            return "stale"
        child_ids = [entry.child_id]
        if include_descendants:
            child_ids += iterate_descendants(self.topology, entry.child_id)
            self._started_ids.difference_update(child_ids)
        termination_tasks = [
            self.terminate_process(
                self._entries.pop(child_id), exit_reason if child_id == entry.child_id else STOPPED_EXIT
            )
            for child_id in child_ids
            if child_id in self._entries
        ]
        # Spawns are scheduled after the terminations, whose first step reports dead processes and nodes to placement.
        for child_id in child_ids:
            if child_id.kind == "agent" and not self.is_stopping:
                self._ensure_entry(child_id)
        self.changes.notify()
        # Unlike a shielded `gather`, `wait` leaves no future whose exception is unretrieved if this call is cancelled.
        await asyncio.wait(termination_tasks)
        result, *_ = (task.result() for task in termination_tasks)
        return result

    async def record_restart(
        self, child_id: ChildId, supervisor_id: ChildId, cause: str, is_counted: bool, include_descendants: bool
    ) -> None:
        self.history.record_restart(str(child_id), supervisor_id.name, cause, is_counted)
        count_restart(child_id.name, supervisor_id.name)
        if child_id in self._desired_ids:
            self.restart_counts[child_id] += 1
            if include_descendants:
                self.restart_counts.update(iterate_descendants(self.topology, child_id))
            self.restart_causes[child_id] = cause
        self.changes.notify()

    async def wait_until_fenced(self, agent_name: str) -> None:
        """Wait until the brokers have revoked the leases of the agent's terminated replicas."""
        for task in [task for task, child_id in self._termination_tasks.items() if child_id.name == agent_name]:
            await wait_for_any(self._clock, None, task)

    def terminate_process(self, entry: ProcessEntry, exit_reason: ExitReason) -> "asyncio.Task[TerminationResult]":
        """Kill and fence the entry's process, in a task that continues even if the requesting supervisor dies."""
        task = self._tasks.start(self._kill_and_fence(entry, exit_reason))
        self._termination_tasks[task] = entry.child_id
        task.add_done_callback(self._termination_tasks.pop)
        return task

    async def close(self) -> None:
        """Kill all remaining processes."""
        self._desired_ids = {}
        await self._tasks.close()
        await asyncio.gather(*(entry.spawn_task.result().kill() for entry in self._entries_by_process_id.values()))
        self.history.flush_log()

    def _get_current_entry(self, process_id: str) -> ProcessEntry | None:
        """Return the entry of `process_id`, unless the process has been released."""
        entry = self._entries_by_process_id.get(process_id)
        return entry if entry and self._entries.get(entry.child_id) is entry else None

    def _ensure_entry(self, child_id: ChildId) -> ProcessEntry:
        """Return the child's entry, starting a spawn if it has none."""
        if child_id not in self._entries:

            async def spawn_and_index() -> Process:
                process = await self._spawn_process(child_id)
                self._entries_by_process_id[process.id] = entry
                return process

            entry = self._entries[child_id] = ProcessEntry(child_id, self._tasks.start(spawn_and_index()))
        return self._entries[child_id]

    async def _kill_and_fence(self, entry: ProcessEntry, exit_reason: ExitReason) -> TerminationResult:
        if not (process := entry.process):
            entry.spawn_task.cancel()
            return "idle"
        is_node_lost = exit_reason.termination_kind == "crash" and await process.is_node_dead()
        await process.kill()
        del self._entries_by_process_id[process.id]
        was_idle = entry.child_id.kind != "agent" or await self._fence_replica(
            process.id, STOPPED_EXIT if is_node_lost else exit_reason
        )
        return "node_lost" if is_node_lost else "idle" if was_idle else "busy"

    async def _fence_replica(self, process_id: str, exit_reason: ExitReason) -> bool:
        """Revoke a dead replica's leases on every shard. Return whether it is known to have had none."""
        termination_kind = exit_reason.termination_kind
        shard_stats = await self._fetch_replica_stats(process_id) if termination_kind != "no_fault" else None
        busy_count = sum(stats.busy_count for stats in shard_stats or ())
        lease_count = sum(stats.lease_count for stats in shard_stats or ())
        overdue_leases = exit_reason.failure.overdue_leases if exit_reason.failure else {}
        is_single_candidate = (busy_count or lease_count) == 1
        # Waiting turns are crash candidates only if no turn was busy on any shard, which one shard cannot determine.
        no_fault_shards = {
            shard for shard, stats in enumerate(shard_stats or ()) if busy_count and not stats.busy_count
        }
        awaited_tasks = []
        for shard in range(self._shard_count):
            shard_kind = "no_fault" if shard in no_fault_shards else termination_kind
            request = FenceReplica(0, process_id, shard_kind, is_single_candidate, overdue_leases.get(shard, ()))
            task = self._tasks.start(self._broker_client.call(shard, request))
            if self.is_running(make_broker_id(shard)):
                awaited_tasks.append(task)
        if awaited_tasks:
            await run_with_timeout(self._clock, BROKER_TIMEOUT_SECONDS, asyncio.wait(awaited_tasks))
        return shard_stats is not None and not lease_count

    async def _fetch_replica_stats(self, process_id: str) -> list[ReplicaStats] | None:
        """Return each shard's statistics for a replica, or `None` if a broker is unavailable."""
        if not all(self.is_running(make_broker_id(shard)) for shard in range(self._shard_count)):
            return None
        with contextlib.suppress(RaybusError):
            fetching = self._broker_client.call_all(GetReplicaStats(0, process_id), ReplicaStats)
            return await run_with_timeout(self._clock, BROKER_TIMEOUT_SECONDS, fetching)
        return None
