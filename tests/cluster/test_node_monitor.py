"""A starting app does not wait for a lost node that Ray still reports as alive."""

import socket

from raybus.actors.async_utils import BackgroundTasks
from raybus.cluster.driver.node_monitor import NodeMonitor
from raybus.cluster.driver.placement import NodeInfo
from tests.support.ports import find_free_port


async def test_probe_marks_only_the_node_that_accepts_no_connection():
    monitor = NodeMonitor(tasks := BackgroundTasks())
    with socket.create_server(("127.0.0.1", 0)) as raylet:
        addresses = {"live": raylet.getsockname(), "lost": ("127.0.0.1", find_free_port())}
        await monitor.probe_nodes(NodeInfo(name, {}, raylet_address=address) for name, address in addresses.items())
    await tasks.close()
    assert monitor.unreachable_ids == {"lost"}
