"""Starts the servers that a system under test needs, on loopback, and sends HTTP requests to them."""

import asyncio
import contextlib
import os
import re
import socket
import sys
from collections.abc import AsyncIterator
from pathlib import Path
from urllib.parse import urlsplit

import msgspec

BENCHMARKS_DIRECTORY = Path(__file__).parent
_START_TIMEOUT_SECONDS = 120


def find_free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextlib.asynccontextmanager
async def run_server(*command: object, port: int, environment: dict[str, str] | None = None) -> AsyncIterator[None]:
    """Run `command` for the duration of the context, which is entered once `port` accepts connections on loopback.

    `environment` is added to this process's variables.
    """
    process = await asyncio.create_subprocess_exec(
        *map(str, command),
        stdout=asyncio.subprocess.DEVNULL,
        stderr=asyncio.subprocess.DEVNULL,
        cwd=BENCHMARKS_DIRECTORY,
        env=os.environ | (environment or {}),
    )
    try:
        async with asyncio.timeout(_START_TIMEOUT_SECONDS):
            while True:
                with contextlib.suppress(OSError):
                    (await asyncio.open_connection("127.0.0.1", port))[1].close()
                    break
                if process.returncode is not None:
                    raise RuntimeError(f"{command[0]} exited with code {process.returncode}")
                await asyncio.sleep(0.05)
        yield
    finally:
        if process.returncode is None:
            process.terminate()
        await process.wait()


@contextlib.asynccontextmanager
async def run_module(module_name: str, *arguments: object) -> AsyncIterator[str]:
    """Run a Python module that prints a line once it is ready and exits on a line of input, and yield that line."""
    pipe, command = asyncio.subprocess.PIPE, map(str, (sys.executable, "-m", module_name, *arguments))
    process = await asyncio.create_subprocess_exec(*command, cwd=BENCHMARKS_DIRECTORY, stdin=pipe, stdout=pipe)
    try:
        yield (await process.stdout.readline()).decode().strip()
    finally:
        await process.communicate(b"\n")


@contextlib.asynccontextmanager
async def run_nats_server(directory: Path) -> AsyncIterator[str]:
    port = find_free_port()
    async with run_server("nats-server", "-a", "127.0.0.1", "-p", port, "-js", "-sd", directory, port=port):
        yield f"nats://127.0.0.1:{port}"


@contextlib.asynccontextmanager
async def run_redis_server(directory: Path) -> AsyncIterator[str]:
    port = find_free_port()
    durability_options = ("--appendonly", "yes", "--appendfsync", "always", "--save", "")
    async with run_server(
        "redis-server", "--bind", "127.0.0.1", "--port", port, "--dir", directory, *durability_options, port=port
    ):
        yield f"redis://127.0.0.1:{port}"


class JsonClient:
    """Posts JSON on keep-alive connections. It uses raw streams, since it shares the server's CPUs."""

    def __init__(self, url: str) -> None:
        self._address = urlsplit(url)
        self._idle_connections: list[tuple[asyncio.StreamReader, asyncio.StreamWriter]] = []

    async def post(self, path: str, value: object):
        """Send `value` to `path` and return the decoded response. Raises `RuntimeError` unless its status is 2xx."""
        idle_connections, address = self._idle_connections, self._address
        while idle_connections and idle_connections[-1][0].at_eof():  # The server closes idle connections.
            idle_connections.pop()[1].close()
        reader, writer = (
            idle_connections.pop()
            if idle_connections
            else await asyncio.open_connection(address.hostname, address.port)
        )
        body = msgspec.json.encode(value)
        request_head = (
            f"POST {path} HTTP/1.1\r\nHost: {address.netloc}\r\nContent-Type: application/json\r\n"
            f"Content-Length: {len(body)}\r\n\r\n"
        )
        writer.write(request_head.encode() + body)
        response_head = await reader.readuntil(b"\r\n\r\n")
        response_body = await reader.readexactly(int(re.search(rb"content-length: (\d+)", response_head)[1]))
        idle_connections.append((reader, writer))
        if not response_head.startswith(b"HTTP/1.1 2"):
            raise RuntimeError(f"POST {path} returned {response_head.splitlines()[0]!r}: {response_body[:500]!r}")
        return msgspec.json.decode(response_body)

    def close(self) -> None:
        for _, writer in self._idle_connections:
            writer.close()
