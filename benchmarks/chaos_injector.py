"""Injects the faults of `chaos.py` into the processes of this machine, or into several hosts."""

import asyncio
import contextlib
import itertools
import os
import signal
import time
from collections import Counter

from chaos_app import SINGLE_REPLICA_AGENTS
from chaos_load import HANG_TIMEOUT_SECONDS, ChaosLoad
from chaos_schedule import ORPHAN_FREEZE, Fault
from hosts import RemoteHosts, iter_nodes
from raybus import Event, System, SystemStopped
from raybus.supervision.controller.deployment import TreeNode

PARTITION_TO_PAUSE_RATIO = 4
"""Partitions last up to 12 s, so some end before they are detected, and some after a standby has taken over."""


class FaultInjector:
    """Paces `load` so that each fault gets an equal share of the runs. Without `hosts`, it also times recoveries."""

    def __init__(self, system: System, load: ChaosLoad, hosts: RemoteHosts | None) -> None:
        self.fault_counts = Counter[str]()
        self.interrupted_deploy_count = 0
        self.recovery_seconds: list[float] = []
        self.other_turn_seconds: list[float] = []
        self._system, self._load, self._hosts = system, load, hosts
        self._affected_processes: set[tuple[str, int]] = set()
        self._versions = itertools.count(1)
        self._host_lock = asyncio.Lock()
        self._driver_fault_count = 0

    async def inject_faults(self, faults: list[Fault], tasks: asyncio.TaskGroup) -> None:
        load, is_overlapping, active_tasks = self._load, False, set()
        for number, fault in enumerate(faults, 1):
            previous_count, released_count = load.released_count, load.run_count * number // len(faults)
            load.release_runs(released_count)
            if not is_overlapping:
                threshold = previous_count + int(fault.delay_fraction * (released_count - previous_count))
                await load.progress.wait_until(lambda threshold=threshold: load.finished_count >= threshold)
            if fault.kind:
                parent, target = await self._wait_for_target(fault)
                self._affected_processes.add((target.node, target.pid))
                is_timed = not (self._hosts or active_tasks or fault.overlaps_next)
                task = tasks.create_task(self._inject_process_fault(fault, parent, target, is_timed))
            else:
                await self._host_lock.acquire()
                task = tasks.create_task(self._inject_cluster_fault(fault))
            self.fault_counts[fault.label] += 1
            active_tasks.add(task)
            task.add_done_callback(active_tasks.discard)
            if is_overlapping := fault.overlaps_next:
                await asyncio.sleep(fault.pause_seconds / 10)
            elif not self._hosts:
                await task
        load.release_runs(load.run_count)

    async def _wait_for_target(self, fault: Fault) -> tuple[TreeNode | None, TreeNode]:
        """Return a running process of the fault's kind that no other fault affects, after its supervisor."""
        async with asyncio.timeout(HANG_TIMEOUT_SECONDS):
            while True:
                root = await self._get_tree()
                pairs = [(None, root), *((parent, child) for parent in iter_nodes(root) for child in parent.children)]
                if candidates := [pair for pair in pairs if pair[1].kind == fault.kind and self._is_healthy(pair[1])]:
                    parent, target = candidates[fault.target_number % len(candidates)]
                    if fault.action != ORPHAN_FREEZE or self._is_healthy(parent):
                        return parent, target
                await asyncio.sleep(0.1)

    async def _get_tree(self) -> TreeNode:
        """With hosts, repeat a call that has timed out during a takeover. The caller has its own timeout."""
        while True:
            with contextlib.suppress(*([SystemStopped] if self._hosts else [])):
                return await self._system.get_tree()
            await asyncio.sleep(1)

    def _is_healthy(self, node: TreeNode) -> bool:
        return node.status == "running" and (node.node, node.pid) not in self._affected_processes

    async def _send_signal(self, node: TreeNode, signal_name: str) -> None:
        if self._hosts:
            await self._hosts.send_signal(node.node, node.pid, signal_name)
        else:
            with contextlib.suppress(ProcessLookupError):
                os.kill(node.pid, signal.Signals[f"SIG{signal_name}"])

    async def _inject_process_fault(
        self, fault: Fault, parent: TreeNode | None, target: TreeNode, is_timed: bool
    ) -> None:
        await self._send_signal(target, "KILL" if fault.action == "kill" else "STOP")
        if fault.action == "pause":
            await asyncio.sleep(fault.pause_seconds)
            await self._send_signal(target, "CONT")
            self._affected_processes.remove((target.node, target.pid))
            return
        if fault.action == ORPHAN_FREEZE:
            self._affected_processes.add((parent.node, parent.pid))
            await self._send_signal(parent, "KILL")
        elif fault.action == "kill" and target.name in SINGLE_REPLICA_AGENTS and is_timed:
            await self._measure_recovery(target.name)
        await self._wait_for_tree(lambda node: (node.node, node.pid) != (target.node, target.pid))

    async def _wait_for_tree(self, condition) -> None:
        """Wait until every node of the supervision tree satisfies `condition`."""
        async with asyncio.timeout(HANG_TIMEOUT_SECONDS):
            while not all(map(condition, iter_nodes(await self._get_tree()))):
                await asyncio.sleep(0.25)

    async def _inject_cluster_fault(self, fault: Fault) -> None:
        """Call it with `_host_lock` held. A deploy releases the lock at once, so any fault can interrupt it."""
        hosts = self._hosts
        if fault.action == "deploy":
            self._host_lock.release()
            return await self._deploy()
        owner_id, (_, *node_ids) = await hosts.wait_for_owner(), await hosts.list_node_ids()
        node_id = node_ids[fault.target_number % len(node_ids)] if "driver" not in fault.action else owner_id
        self._driver_fault_count += node_id == owner_id
        if fault.action == "kill driver":
            await hosts.kill_driver(node_id)
        elif fault.action == "partition host":
            await hosts.partition_host(node_id, PARTITION_TO_PAUSE_RATIO * fault.pause_seconds)
        else:
            if fault.action == "drain node":
                await hosts.drain_node(node_id)
                await self._wait_for_tree(lambda node: node.kind != "agent" or node.node != node_id)
            await hosts.kill_host(node_id)
        await hosts.restore_hosts()
        self._host_lock.release()

    async def _deploy(self) -> None:
        """Deploy the next version. Only a fault of the driver or another deploy may prevent that, and it is retried."""
        version = next(self._versions)
        async with asyncio.timeout(2 * HANG_TIMEOUT_SECONDS):
            while True:
                driver_fault_count = self._driver_fault_count
                status, output = await self._hosts.deploy_version(version)
                if not status:
                    return
                self.interrupted_deploy_count += 1
                if driver_fault_count == self._driver_fault_count and "Another deploy" not in output:
                    self._load.add_violation(f"The deploy of version {version} failed: {output[-1000:]}")
                    return
                async with self._host_lock:
                    pass

    async def _time_ping(self, agent: str) -> float:
        started_at = time.monotonic()
        await self._system.run(Event(topic=f"ping.{agent}", payload={}))
        return time.monotonic() - started_at

    async def _measure_recovery(self, agent: str) -> None:
        """Record an upper bound on the time to `agent`'s next commit: the ping queues behind its pending turns."""
        recovery_ping, max_other_seconds = asyncio.create_task(self._time_ping(agent)), 0.0
        while not recovery_ping.done():
            max_other_seconds = max(
                max_other_seconds,
                *await asyncio.gather(*(self._time_ping(other) for other in SINGLE_REPLICA_AGENTS if other != agent)),
            )
            await asyncio.wait([recovery_ping], timeout=0.02)
        self.recovery_seconds.append(recovery_ping.result())
        self.other_turn_seconds.append(max_other_seconds)
