"""Allocates TCP ports for servers that a test kills and restarts."""

import contextlib
import os
import random
import socket

PORTS = range(20_000, 32_000)
"""Above Ray's worker ports and below the ephemeral range, so no other socket takes a stopped server's port."""


def find_free_port():
    """Return an unused loopback port that no other pytest-xdist worker can be given."""
    worker_index = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    worker_count = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1"))
    worker_ports = PORTS[worker_index % worker_count :: worker_count]
    for port in random.SystemRandom().sample(worker_ports, len(worker_ports)):
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise OSError(f"No port in {worker_ports} is free.")
