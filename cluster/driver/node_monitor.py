"""Tracks the nodes that Ray reports as alive and that cannot take an actor: unreachable and draining ones."""

import asyncio
import contextlib
import logging
from collections.abc import Iterable

from ray.exceptions import RayError

from raybus.actors.async_utils import BackgroundTasks
from raybus.cluster.bootstrap.ray_internals import list_draining_node_ids
from raybus.cluster.driver.placement import NodeInfo, find_live_node

log = logging.getLogger("raybus")

CONNECT_TIMEOUT_SECONDS = 2.0
"""A node's kernel accepts a TCP connection within this time regardless of the node's load."""
STARTUP_PROBE_TIMEOUT_SECONDS = 0.5
"""The same timeout when an app starts, where a wrong result only selects other nodes."""
MAX_CONCURRENT_PROBES = 100
PROBE_INTERVAL_SECONDS = 2.0


class NodeMonitor:
    """Maintains `unreachable_ids`, and probes each of those nodes in one of `tasks`."""

    def __init__(self, tasks: BackgroundTasks) -> None:
        self.unreachable_ids: frozenset[str] = frozenset()
        self.draining_ids: frozenset[str] = frozenset()
        self._tasks = tasks

    async def refresh_draining_ids(self) -> frozenset[str]:
        """Update and return `draining_ids`."""
        with contextlib.suppress(RayError):
            self.draining_ids = await asyncio.to_thread(list_draining_node_ids)
        return self.draining_ids

    def mark_unreachable(self, node_id: str) -> None:
        """Treat the node as unreachable until it accepts a connection, or Ray declares it dead."""
        if node_id not in self.unreachable_ids:
            self.unreachable_ids |= {node_id}
            self._tasks.start(self._wait_for_recovery(node_id))

    async def is_unreachable(self, node_id: str) -> bool:
        """Return whether the node is unreachable, probing it unless it is already marked."""
        if node_id not in self.unreachable_ids:
            node = await find_live_node(node_id)
            if not node or not await _probe_node(node):
                self.mark_unreachable(node_id)
        return node_id in self.unreachable_ids

    async def probe_nodes(self, nodes: Iterable[NodeInfo]) -> None:
        """Mark those of `nodes` that are unreachable. Ray reports a lost node as alive for about a minute."""

        async def probe_node(node: NodeInfo) -> None:
            async with semaphore:
                if not await _probe_node(node, STARTUP_PROBE_TIMEOUT_SECONDS):
                    self.mark_unreachable(node.id)

        semaphore = asyncio.Semaphore(MAX_CONCURRENT_PROBES)
        await asyncio.gather(*map(probe_node, nodes))

    async def _wait_for_recovery(self, node_id: str) -> None:
        while True:
            await asyncio.sleep(PROBE_INTERVAL_SECONDS)
            if not (node := await find_live_node(node_id)):
                break
            if await _probe_node(node):
                log.info("The node at %s is reachable again.", node.raylet_address[0])
                break
        self.unreachable_ids -= {node_id}


async def _probe_node(node: NodeInfo, timeout_seconds: float = CONNECT_TIMEOUT_SECONDS) -> bool:
    """Return whether the node's raylet port accepts a TCP connection."""
    try:
        async with asyncio.timeout(timeout_seconds):
            transport, _ = await asyncio.get_running_loop().create_connection(asyncio.Protocol, *node.raylet_address)
    except OSError:
        return False
    transport.close()
    return True
