"""Holds many streaming chats at once through `raybus serve` on Ray, and reports the time to the first chunk.

Each chat is another user, who publishes a message and then reads its run's server-sent events on the same connection.
The benchmark fails unless every chunk arrives once and in order, and all chats are streaming at the same time.
"""

import argparse
import asyncio
import contextlib
import json
import resource
import sys
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass
from statistics import quantiles
from urllib.parse import SplitResult, urlsplit

import psutil
import uvloop
from fastapi import Request

from raybus import Agent, App, Context, Message, on
from raybus.web import Principal
from scratch import create_scratch_directory

MAX_CHAT_COUNT = 10_000


class Prompt(Message):
    chunk_count: int
    interval_seconds: float


class Reply(Message):
    user: str


class Assistant(Agent):
    @on
    async def stream_reply(self, prompt: Prompt, ctx: Context) -> Reply:
        for index in range(prompt.chunk_count):
            ctx.stream(f"{ctx.user} {index} {time.monotonic()}\n")
            await asyncio.sleep(prompt.interval_seconds)
        return Reply(user=ctx.user)


app = App("chats", Assistant.options(concurrency=MAX_CHAT_COUNT), outputs=[Reply])


async def authenticate(request: Request) -> Principal:
    return Principal(request.headers["authorization"].removeprefix("Bearer "), topics=[Prompt])


class WrongResultError(Exception):
    """A response or a chunk is not the expected one."""


def check_equal(actual: object, expected: object, description: str) -> None:
    if actual != expected:
        raise WrongResultError(f"{description}: expected {expected!r}, got {actual!r}")


@dataclass
class ChatTimes:
    """`first_chunk_at` and `last_chunk_at` are monotonic times. A delay is from `ctx.stream` to the client."""

    started_at: float
    first_chunk_at: float
    last_chunk_at: float
    chunk_delays: list[float]


class Connection:
    """A minimal HTTP/1.1 client, since the CPU of a full one would exceed the gateway's."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, user: str) -> None:
        self._reader, self._writer, self._user = reader, writer, user

    async def _send_request(self, method: str, path: str, body: str, expected_status: bytes) -> bytes:
        headers = f"Host: localhost\r\nAuthorization: Bearer {self._user}\r\nContent-Length: {len(body)}"
        self._writer.write(f"{method} {path} HTTP/1.1\r\n{headers}\r\n\r\n{body}".encode())
        head = await self._reader.readuntil(b"\r\n\r\n")
        check_equal(head.split()[1], expected_status, f"the status of {method} {path}")
        return head

    async def publish_prompt(self, prompt: Prompt) -> str:
        head = await self._send_request("POST", "/topics/prompt?session=chat", prompt.model_dump_json(), b"202")
        size_bytes = int(head.partition(b"content-length:")[2].split()[0])
        return json.loads(await self._reader.readexactly(size_bytes))["id"]

    async def iter_events(self, run_id: str) -> AsyncIterator[tuple[bytes, dict]]:
        await self._send_request("GET", f"/runs/{run_id}/events", "", b"200")
        remainder = b""
        while size_bytes := int(await self._reader.readline(), 16):
            *frames, remainder = (remainder + (await self._reader.readexactly(size_bytes + 2))[:-2]).split(b"\n\n")
            for frame in frames:
                if frame != b":":
                    _, name, data = frame.split(b"\n")
                    yield name.removeprefix(b"event: "), json.loads(data.removeprefix(b"data: "))


async def run_chat(address: SplitResult, user: str, prompt: Prompt, delay_seconds: float) -> ChatTimes:
    await asyncio.sleep(delay_seconds)
    started_at, arrival_times, delays, output = time.monotonic(), [], [], None
    reader, writer = await asyncio.open_connection(address.hostname, address.port)
    with contextlib.closing(writer):
        connection = Connection(reader, writer, user)
        async for name, data in connection.iter_events(await connection.publish_prompt(prompt)):
            if name == b"chunk":
                arrival_times.append(time.monotonic())
                owner, index, sent_at = data["text"].split()
                check_equal((owner, int(index)), (user, len(delays)), "the user and index of a chunk")
                delays.append(arrival_times[-1] - float(sent_at))
            elif name == b"end":
                output = data["output"]
    check_equal((len(delays), output), (prompt.chunk_count, {"user": user}), "the chunk count and the output")
    return ChatTimes(started_at, arrival_times[0], arrival_times[-1], delays)


@contextlib.asynccontextmanager
async def start_server() -> AsyncIterator[tuple[SplitResult, psutil.Process]]:
    with create_scratch_directory() as directory:
        arguments = ["serve", __file__, "--port", "0", "--authenticate", "authenticate", "--journal", str(directory)]
        server = await asyncio.create_subprocess_exec(
            sys.executable, "-m", "raybus", *arguments, stderr=asyncio.subprocess.PIPE
        )
        try:
            while b"gateway are at" not in (line := await server.stderr.readline()):
                if not line:
                    raise WrongResultError("raybus serve exited before it was ready")
                sys.stderr.write(line.decode())
            yield urlsplit(line.split()[-1].decode()), psutil.Process(server.pid)
        finally:
            if server.returncode is None:
                server.terminate()
            await server.communicate()


def get_percentiles_ms(durations: list[float]) -> list[float]:
    """Return the median and the 99th percentile."""
    percentiles = quantiles(durations, n=100, method="inclusive")
    return [percentiles[49] * 1_000, percentiles[98] * 1_000]


async def measure_chats(chat_count: int, prompt: Prompt, ramp_durations: list[float]) -> list[dict]:
    """Return one measurement for each of `ramp_durations`, the seconds over which the chats start."""
    measurements = []
    async with start_server() as (address, server):
        await run_chat(address, "warm-up", Prompt(chunk_count=1, interval_seconds=0), 0)
        for ramp_seconds in ramp_durations:
            initial_cpu_seconds = sum(server.cpu_times()[:2])
            chats = await asyncio.gather(
                *(run_chat(address, f"user{i}", prompt, ramp_seconds * i / chat_count) for i in range(chat_count))
            )
            first_end = min(chat.last_chunk_at for chat in chats)
            streaming_count = sum(chat.first_chunk_at < first_end for chat in chats)
            check_equal(streaming_count, chat_count, "the chats that were streaming before the first one ended")
            cpu_seconds = sum(server.cpu_times()[:2]) - initial_cpu_seconds
            measurements.append(
                {
                    "chat_count": chat_count,
                    "ramp_seconds": ramp_seconds,
                    "first_chunk_ms": get_percentiles_ms([chat.first_chunk_at - chat.started_at for chat in chats]),
                    "chunk_delay_ms": get_percentiles_ms([delay for chat in chats for delay in chat.chunk_delays]),
                    "gateway_cpu_microseconds": cpu_seconds * 1e6 / (chat_count * prompt.chunk_count),
                }
            )
    return measurements


def main() -> None:
    from report import format_chat_table  # `raybus serve` loads this file too, and needs none of that module's imports.

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chats", type=int, default=1_000, help=f"2 to {MAX_CHAT_COUNT:,}")
    parser.add_argument("--chunks", type=int, default=150, help="in each chat")
    parser.add_argument("--interval", type=float, default=0.1, help="seconds between the chunks of a chat")
    parser.add_argument("--ramp", type=float, nargs="+", default=[10, 0], help="seconds over which the chats start")
    parser.add_argument("--json", action="store_true", help="print the measurements as JSON")
    options = parser.parse_args()
    if not 2 <= options.chats <= MAX_CHAT_COUNT:
        parser.error(f"--chats must be from 2 to {MAX_CHAT_COUNT:,}")
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard_limit, 2 * MAX_CHAT_COUNT), hard_limit))
    prompt = Prompt(chunk_count=options.chunks, interval_seconds=options.interval)
    measurements = uvloop.run(measure_chats(options.chats, prompt, options.ramp))
    print(json.dumps(measurements) if options.json else format_chat_table(measurements))


if __name__ == "__main__":
    main()
