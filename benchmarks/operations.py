"""Deploys, drains nodes and fails over on three hosts, under steady traffic from a `connect` client.

Exits with status 1 if a request fails, is lost, is doubled or leaves its order, or if a time exceeds its limit.
"""

import argparse
import asyncio
import random
import sys
import time

from msgspec.structs import replace

from hosts import WAIT_TIMEOUT_SECONDS, RemoteHosts, get_remote_hosts, iter_nodes, run_on_head
from operations_app import APP_NAME
from operations_traffic import Traffic
from raybus import System, connect
from raybus.supervision.controller.deployment import TreeNode

HOST_COUNT = 3
MAX_DELAY_SECONDS = 1.0
MAX_TAKEOVER_SECONDS = 15.0
PARTS_BY_JOURNAL = {"redis": ("deploys", "kills", "drains", "redis"), "nats": ("nats",)}
KILL_TARGETS = ("old agent", "new agent", "broker", "pricing", APP_NAME, "deploy command", "driver")


class OperationsTrial:
    """Has one method for each part. `exceeded_limits` has the labels of the times that were too long."""

    def __init__(self, system: System, hosts: RemoteHosts, traffic: Traffic) -> None:
        self.exceeded_limits: list[str] = []
        self._system, self._hosts, self._traffic = system, hosts, traffic

    async def run_deploys(self, deploy_count: int) -> None:
        traffic = self._traffic
        traffic.max_delay_seconds, started_at = 0.0, time.monotonic()
        for version in range(1, deploy_count + 1):
            for deployed_version in (version, 0):
                traffic.expected_version = None
                status, output = await self._hosts.deploy_version(deployed_version)
                assert status == 0, output
                traffic.expected_version = deployed_version
                assert await traffic.fetch_versions() == {deployed_version}
        traffic.expected_version = None
        print(f"{2 * deploy_count} deploys and rollbacks took {time.monotonic() - started_at:.0f} s")
        assert not await self._system.restarts()
        self._report_time("worst delay during deploys", traffic.max_delay_seconds, MAX_DELAY_SECONDS)

    async def run_kills(self, seed: int) -> None:
        rng = random.Random(seed)
        for new_version, target in enumerate(KILL_TARGETS, 1000):
            (old_version,), old_nodes = await self._traffic.fetch_versions(), await self._wait_for_nodes()
            deploy_task = asyncio.ensure_future(self._hosts.deploy_version(new_version))
            new_nodes = []
            while not new_nodes:
                assert not deploy_task.done(), deploy_task.result()
                new_nodes = [node for node in await self._list_nodes() if node.pid and node not in old_nodes]
                await asyncio.sleep(0.02)
            await asyncio.sleep(rng.uniform(0, 0.5))
            if target == "driver":
                await self._hosts.kill_driver(await self._hosts.wait_for_owner())
            elif target == "deploy command":
                await self._hosts.kill_deploy_command()
            else:
                nodes = new_nodes if target == "new agent" else old_nodes
                victim = rng.choice([node for node in nodes if target.split()[-1] in (node.name, node.kind)])
                await self._hosts.send_signal(victim.node, victim.pid, "KILL")
            status, output = await deploy_task
            assert status == 0 or target in ("driver", "deploy command"), output
            await self._wait_for_nodes(lambda nodes, old_nodes=old_nodes: len(nodes) == len(old_nodes))
            versions = await self._traffic.fetch_versions()
            assert versions == {new_version} or (status and versions == {old_version}), (target, versions)
            print(f"kill of {target!r} during a deploy left the {'new' if new_version in versions else 'old'} version")
        await self._hosts.restore_hosts()

    async def run_drains(self) -> None:
        system, hosts = self._system, self._hosts
        for label in ("the standby's node", "the driver's node"):
            await self._wait_for_nodes()
            owner_id, (_, *node_ids) = await hosts.wait_for_owner(), await hosts.list_node_ids()
            node_id = next(node_id for node_id in node_ids if (node_id == owner_id) == (label == "the driver's node"))
            await system.scale("cashier", 1)
            await system.scale("cashier", 3)
            assert node_id in {agent.node for agent in await system.agents()}
            restarts_before, self._traffic.max_delay_seconds = await system.restarts(), 0.0
            await hosts.drain_node(node_id)
            drained_at = time.monotonic()
            await self._wait_for_nodes(
                lambda nodes, node_id=node_id: all(node.node != node_id for node in nodes if node.kind == "agent")
            )
            print(f"replicas left {label} in {time.monotonic() - drained_at:.1f} s")
            await system.scale("cashier", 4)
            assert node_id not in {agent.node for agent in await system.agents()}
            await system.scale("cashier", 3)
            assert await system.restarts() == restarts_before
            self._report_time(f"worst delay while {label} drains", self._traffic.max_delay_seconds, MAX_DELAY_SECONDS)
            await hosts.kill_host(node_id)
            await self._traffic.fetch_versions()
            await hosts.restore_hosts()

    async def run_takeovers(self, journal_kind: str) -> None:
        hosts = self._hosts
        for label, kill in (("kill -9 of the driver", hosts.kill_driver), ("loss of its host", hosts.kill_host)):
            await self._wait_for_nodes()
            owner_id = await hosts.wait_for_owner()
            killed_at = time.monotonic()
            await kill(owner_id)
            assert await hosts.wait_for_owner() != owner_id
            self._report_time(f"{journal_kind}, {label}: standby serves", time.monotonic() - killed_at)
            await self._traffic.fetch_versions()
            self._report_time(f"{journal_kind}, {label}: caller has a result", time.monotonic() - killed_at)
            await hosts.restore_hosts()

    def _report_time(self, label: str, seconds: float, limit_seconds: float = MAX_TAKEOVER_SECONDS) -> None:
        print(f"{label:56}{seconds:6.2f} s (limit {limit_seconds:g} s)")
        if seconds > limit_seconds:
            self.exceeded_limits.append(label)

    async def _list_nodes(self) -> list[TreeNode]:
        return [replace(node, children=()) for node in iter_nodes(await self._system.get_tree())]

    async def _wait_for_nodes(self, condition=lambda nodes: True) -> list[TreeNode]:
        """Return the nodes of the supervision tree, once all are running and `condition` accepts them."""
        async with asyncio.timeout(WAIT_TIMEOUT_SECONDS):
            while True:
                nodes = await self._list_nodes()
                if all(node.status == "running" for node in nodes) and condition(nodes):
                    return nodes
                await asyncio.sleep(0.1)


async def main(options: argparse.Namespace, hosts: RemoteHosts) -> int:
    exceeded_limits = []
    for journal_kind, journal_parts in PARTS_BY_JOURNAL.items():
        if not (parts := [part for part in journal_parts if part in options.parts]):
            continue
        await hosts.start_app(journal_kind)
        async with connect(APP_NAME) as system, Traffic.run(system) as traffic:
            trial = OperationsTrial(system, hosts, traffic)
            if "deploys" in parts:
                await trial.run_deploys(options.deploys)
            if "kills" in parts:
                await trial.run_kills(options.seed)
            if "drains" in parts:
                await trial.run_drains()
            if journal_kind in parts:
                await trial.run_takeovers(journal_kind)
        order_count = traffic.order_counts.total()
        print(f"{journal_kind}: {order_count:,} orders and {traffic.approval_count} approvals, each once and in order")
        exceeded_limits += trial.exceeded_limits
    for label in exceeded_limits:
        print(f"Over the limit: {label}", file=sys.stderr)
    return 1 if exceeded_limits else 0


if __name__ == "__main__":
    all_parts = [part for parts in PARTS_BY_JOURNAL.values() for part in parts]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=all_parts, default=all_parts, help="redis and nats fail over")
    parser.add_argument("--deploys", type=int, default=20, help="each is followed by a rollback")
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    remote_hosts = get_remote_hosts()
    sys.exit(asyncio.run(main(arguments, remote_hosts)) if remote_hosts else run_on_head(HOST_COUNT, "operations_app"))
