"""Finds an app again after its connection is lost, in a child process: `rediscovery.py APP_NAME [ADDRESS]`.

That search calls actors on lost nodes. If Ray is shut down with such a call pending, it can terminate its process.
"""

import asyncio
import contextlib
import os
import sys
import time
from asyncio.subprocess import DEVNULL, PIPE

import ray
from msgspec import json

from raybus.actors.errors import NotFound, RaybusError
from raybus.cluster.client.discovery import find_endpoint
from raybus.cluster.transport.rpc import Endpoint

_SEARCH_SECONDS = 10.0
"""The time for which one child process repeats the search, which saves importing Ray for each attempt."""
_RETRY_SECONDS = 0.25


async def rediscover_endpoint(app_name: str, address: str | None) -> Endpoint:
    """Return the endpoint of the app's controller. Raises `RaybusError` if it is not found."""
    if ray.is_initialized():  # The search then uses this connection, and does not shut it down.
        return await asyncio.to_thread(find_endpoint, app_name, address)
    arguments = ("-P", "-m", __name__, app_name, *filter(None, [address]))
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    process = await asyncio.create_subprocess_exec(
        sys.executable, *arguments, stdin=DEVNULL, stdout=PIPE, stderr=DEVNULL, env=environment
    )
    try:
        output, _ = await process.communicate()
    finally:
        if process.returncode is None:
            process.kill()
            await process.wait()
    if process.returncode:
        raise NotFound(f"No app named {app_name!r} is running.")
    return json.decode(output.splitlines()[-1], type=Endpoint)


def main(app_name: str, address: str | None = None) -> int:
    """Print the endpoint as JSON and return 0, or return 1 after `_SEARCH_SECONDS`."""
    deadline = time.monotonic() + _SEARCH_SECONDS
    while time.monotonic() < deadline:
        with contextlib.suppress(RaybusError, OSError):
            print(json.encode(find_endpoint(app_name, address)).decode())
            return 0
        time.sleep(_RETRY_SECONDS)
    return 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
