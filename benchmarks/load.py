"""Runs oversized but legal loads on Ray, at a tenth of their size and at full size, and compares CPU and memory.

Each measurement starts a new app. CPU is that of the caller, the broker and the replicas. Memory is the growth
of each one's peak resident set, which needs Linux.
"""

import argparse
import asyncio
import contextlib
import ctypes
import gc
import logging
import os
import signal
import subprocess
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import psutil
import uvloop

from raybus import Agent, App, Context, Limits, Message, Overloaded, System, connect, on
from raybus.cluster.bootstrap.ray_connection import connect_to_ray
from raybus.supervision.controller.deployment import TreeNode
from raybus.web import serve
from scratch import create_scratch_directory

MAX_CPU_RATIO = 12
MAX_RESPONSE_MS = 100
PART_BYTES = 15_500_000
DOCUMENT_BYTES = 1_000_000
CHUNK_COUNT = 5_000
MB = 1_000_000


class Split(Message):
    part_count: int
    is_joined: bool


class Section(Message):
    is_joined: bool


class Part(Message):
    text: str


class Chapter(Message):
    text: str


class Document(Message):
    text: str
    delay_seconds: float = 0
    is_rejected: bool = False


class Words(Message):
    items: list[str]


class Prompt(Message):
    release_path: str


class Length(Message):
    value: int


class Worker(Agent):
    @on
    async def split_book(self, split: Split) -> list[Section]:
        return [Section(is_joined=split.is_joined)] * split.part_count

    @on
    async def write_section(self, section: Section) -> Part | Chapter:
        return (Part if section.is_joined else Chapter)(text="x" * PART_BYTES)

    @on
    async def join_parts(self, parts: list[Part]) -> Length:
        return Length(value=sum(len(part.text) for part in parts))

    @on
    async def measure_document(self, document: Document) -> Length:
        if document.is_rejected:
            raise ValueError("The document is rejected.")
        await asyncio.sleep(document.delay_seconds)
        return Length(value=len(document.text))

    @on
    async def count_words(self, words: Words) -> Length:
        return Length(value=len(words.items))

    @on
    async def stream_words(self, prompt: Prompt, ctx: Context) -> Length:
        for index in range(CHUNK_COUNT):
            ctx.stream(f"word{index} ")
        while not os.path.exists(prompt.release_path):
            await asyncio.sleep(0.2)
        return Length(value=CHUNK_COUNT)


def build_app() -> App:
    return App("load", Worker.options(retries=0), outputs=[Chapter, Length], limits=Limits(timeout=None))


def check(condition: object, description: str) -> None:
    if not condition:
        raise SystemExit(f"Wrong result: expected {description}.")


def iter_documents(count: int, size_bytes: int = DOCUMENT_BYTES, **fields: object) -> Iterator[Document]:
    return (Document(text=f"{index:08}".ljust(size_bytes, "x"), **fields) for index in range(count))


@contextlib.asynccontextmanager
async def start_peer(*arguments: object) -> AsyncIterator[asyncio.subprocess.Process]:
    """Run one of the clients at the end of this file in a process whose cost is not measured."""
    process = await asyncio.create_subprocess_exec(
        sys.executable, __file__, "--peer", *map(str, arguments), stdout=subprocess.PIPE
    )
    try:
        yield process
    finally:
        if process.returncode is None:
            process.kill()
        await process.wait()


@contextlib.asynccontextmanager
async def start_gateway(system: System) -> AsyncIterator[str]:
    url: asyncio.Future[str] = asyncio.Future()
    async with asyncio.TaskGroup() as task_group:
        task = task_group.create_task(serve(system, port=0, ready=url.set_result))
        yield await url
        task.cancel()


async def read_peer_line(process: asyncio.subprocess.Process) -> str:
    assert process.stdout is not None
    return (await process.stdout.readline()).decode().strip()


# Each load takes its size in tenths, and returns the bytes of its own data and a remark.


async def run_join(system: System, tenths: int, _: Path) -> tuple[int, str]:
    result = await system.run(Split(part_count=7 * tenths, is_joined=True), check=False)
    if result.status == "done":
        check(result.output.value == 7 * tenths * PART_BYTES, "the length of all parts")
    else:
        check([error.reason for error in result.errors] == ["size"], "one size failure")
    return 7 * tenths * PART_BYTES, "done" if result.status == "done" else "failed as size"


async def run_result(system: System, tenths: int, _: Path) -> tuple[int, str]:
    result = await system.run(Split(part_count=7 * tenths, is_joined=False))
    check(result.status == "done" and len(result.output.text) == PART_BYTES, "whole outputs")
    check(len(result.outputs) == 7 * tenths, "every output")
    return 7 * tenths * PART_BYTES, ""


async def run_dead_letters(system: System, tenths: int, _: Path) -> tuple[int, str]:
    count = 5_000 * tenths
    async for _result in system.map(iter_documents(count, 22_000, is_rejected=True)):
        pass
    dead_letters = await system.dead_letters()
    check(len({letter.failure.payload["text"][:8] for letter in dead_letters}) == count, "every dead letter")
    return count * 22_000, ""


async def run_invalid_body(system: System, tenths: int, _: Path) -> tuple[int, str]:
    async with start_gateway(system) as url, start_peer("post", url, 750_000 * tenths) as client:
        body_bytes, seconds = (await read_peer_line(client)).split()
        return int(body_bytes), f"422 in {seconds} s"


async def run_map(system: System, tenths: int, _: Path) -> tuple[int, str]:
    lengths = [result.output.value async for result in system.map(iter_documents(100 * tenths))]
    check(lengths == [DOCUMENT_BYTES] * 100 * tenths, "every document's length")
    return 100 * tenths * DOCUMENT_BYTES, ""


async def run_session(system: System, tenths: int, _: Path) -> tuple[int, str]:
    await system.publish(Document(text="", delay_seconds=3_600), session="one", id="blocker")
    (document,) = iter_documents(1)
    results = asyncio.gather(*(system.run(document, session="one") for _ in range(90 * tenths)))
    await asyncio.sleep(0)
    await (await system.get("blocker")).cancel()  # The broker receives this after all the documents.
    check([result.output.value for result in await results] == [DOCUMENT_BYTES] * 90 * tenths, "every length")
    return 90 * tenths * DOCUMENT_BYTES, ""


async def run_frozen_subscriber(system: System, tenths: int, directory: Path) -> tuple[int, str]:
    async with start_peer("subscribe", 100 * tenths) as subscriber:
        check(await read_peer_line(subscriber) == "subscribed", "a subscriber")
        subscriber.send_signal(signal.SIGSTOP)
        data_bytes, _ = await run_map(system, tenths, directory)
        subscriber.send_signal(signal.SIGCONT)
        return data_bytes, await read_peer_line(subscriber)


async def run_stream_readers(system: System, tenths: int, directory: Path) -> tuple[int, str]:
    release_path = directory / "release"
    run = await system.publish(Prompt(release_path=str(release_path)))
    async with contextlib.aclosing(run.stream()) as items:
        async for item in items:
            if getattr(item, "text", "") == f"word{CHUNK_COUNT - 1} ":
                break
    async with start_gateway(system) as url, start_peer("probe", url, release_path) as prober:
        check(await read_peer_line(prober) == "probing", "a health probe")
        async with start_peer("read", url, run.id, 100 * tenths) as readers:
            received_bytes = int(await read_peer_line(readers))
            release_path.touch()
            slowest_ms, cpu_ms = map(float, (await read_peer_line(prober)).split())
    warning = "" if slowest_ms <= MAX_RESPONSE_MS else f", over {MAX_RESPONSE_MS} ms"
    return received_bytes, f"slowest other request {slowest_ms:.0f} ms{warning}; {cpu_ms:.0f} ms of event loop CPU"


LOADS: dict[str, Callable[[System, int, Path], Awaitable[tuple[int, str]]]] = {
    "join": run_join,
    "result": run_result,
    "dead_letters": run_dead_letters,
    "invalid_body": run_invalid_body,
    "map": run_map,
    "session": run_session,
    "frozen_subscriber": run_frozen_subscriber,
    "stream_readers": run_stream_readers,
}


async def send_request(
    url: str, method: str, path: str, body: bytes = b""
) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
    address = urlsplit(url)
    reader, writer = await asyncio.open_connection(address.hostname, address.port, limit=2**24)
    writer.write(f"{method} {path} HTTP/1.1\r\nHost: {address.netloc}\r\nContent-Length: {len(body)}\r\n\r\n".encode())
    writer.write(body)
    return reader, writer


async def post_invalid_body(url: str, item_count: str) -> None:
    body, started_at = b'{"items":[' + b"1," * int(item_count) + b"1]}", time.monotonic()
    reader, writer = await send_request(url, "POST", "/topics/words", body)
    check(b" 422 " in await reader.readline(), "status 422")
    writer.close()
    print(len(body), f"{time.monotonic() - started_at:.2f}", flush=True)
    await asyncio.Event().wait()


async def follow_documents(count: str) -> None:
    async with connect("load") as system:
        subscription = system.subscribe("document")
        await system.runs(limit=1)
        print("subscribed", flush=True)
        try:
            for _ in range(int(count)):
                await anext(subscription)
        except Overloaded:
            print("the subscriber got Overloaded", flush=True)
        else:
            print("the subscriber got every event", flush=True)


def get_main_thread_cpu_seconds(pid: int) -> float:
    return int(Path(f"/proc/{pid}/schedstat").read_text().split()[0]) / 1e9


async def probe_health(url: str, release_path: str) -> None:
    """Print the longest response time, and the most CPU time that the gateway's loop used during one request."""
    durations: list[float] = []
    cpu_durations: list[float] = []
    while not os.path.exists(release_path):
        started_at, initial_cpu_seconds = time.monotonic(), get_main_thread_cpu_seconds(os.getppid())
        reader, writer = await send_request(url, "GET", "/health")
        check(b" 200 " in await reader.readline(), "status 200")
        durations.append(time.monotonic() - started_at)
        cpu_durations.append(get_main_thread_cpu_seconds(os.getppid()) - initial_cpu_seconds)
        writer.close()
        if len(durations) == 1:
            print("probing", flush=True)
        await asyncio.sleep(0.05)
    print(max(durations[1:]) * 1_000, max(cpu_durations[1:]) * 1_000, flush=True)


async def read_streams(url: str, run_id: str, reader_count: str) -> None:
    async def read_stream() -> int:
        reader, writer = await send_request(url, "GET", f"/runs/{run_id}/events")
        data = await reader.readuntil(f"word{CHUNK_COUNT - 1} ".encode())
        check(data.count(b"event: chunk") == CHUNK_COUNT, "every chunk")
        writers.append(writer)
        return len(data)

    writers: list[asyncio.StreamWriter] = []
    print(sum(await asyncio.gather(*(read_stream() for _ in range(int(reader_count))))), flush=True)
    await asyncio.Event().wait()


PEERS: dict[str, Callable[..., Awaitable[None]]] = {
    "subscribe": follow_documents,
    "post": post_invalid_body,
    "probe": probe_health,
    "read": read_streams,
}


def iter_processes(node: TreeNode) -> Iterator[tuple[str, int]]:
    if node.kind in ("broker", "agent"):
        yield node.kind, node.pid
    for child in node.children:
        yield from iter_processes(child)


def reset_peak(pid: int) -> None:
    Path(f"/proc/{pid}/clear_refs").write_text("5")


def get_peak_bytes(pid: int) -> int:
    return int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024


def get_cpu_seconds(pids: dict[str, int]) -> float:
    return sum(sum(psutil.Process(pid).cpu_times()[:2]) for pid in pids.values())


async def measure_load(name: str, tenths: int) -> dict[str, Any]:
    logging.getLogger("raybus").setLevel(logging.CRITICAL)
    with create_scratch_directory() as directory:
        async with build_app().start(str(directory / "journal")) as system:
            await system.run(Words(items=[]))
            pids = {"caller": os.getpid(), **dict(iter_processes(await system.get_tree()))}
            gc.collect()
            ctypes.CDLL(None).malloc_trim(0)  # Returns the memory of earlier loads, so that its reuse is counted.
            for pid in pids.values():
                reset_peak(pid)
            initial_peaks = {role: get_peak_bytes(pid) for role, pid in pids.items()}
            initial_cpu_seconds = get_cpu_seconds(pids)
            data_bytes, remark = await LOADS[name](system, tenths, directory)
            cpu_seconds = get_cpu_seconds(pids) - initial_cpu_seconds
            check(not await system.restarts(), "no restart")
            peaks = {role: get_peak_bytes(pid) - initial_peaks[role] for role, pid in pids.items()}
            return {"cpu_seconds": cpu_seconds, "data_bytes": data_bytes, "remark": remark, **peaks}


def compare_sizes(name: str) -> bool:
    """Print the measurements of the load `name`, and return whether its CPU ratio is within `MAX_CPU_RATIO`."""
    # `raybus serve` runs on uvloop too.
    tenth, full = (uvloop.run(measure_load(name, tenths)) for tenths in (1, 10))
    cpu_ratio = full["cpu_seconds"] / tenth["cpu_seconds"]
    memory = ", ".join(
        f"{role} {tenth[role] / MB:.0f} -> {full[role] / MB:.0f} MB ({full[role] / full['data_bytes']:.2f}x)"
        for role in ("broker", "caller", "agent")
    )
    print(
        f"{name}: {full['data_bytes'] / MB:,.0f} MB of data. {full['remark']}\n"
        f"  CPU {tenth['cpu_seconds']:.2f} -> {full['cpu_seconds']:.2f} s ({cpu_ratio:.1f}x)\n"
        f"  peak memory, and its ratio to the data: {memory}",
        flush=True,
    )
    return bool(cpu_ratio <= MAX_CPU_RATIO)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("loads", nargs="*", default=list(LOADS), help=f"any of {', '.join(LOADS)}; all by default")
    parser.add_argument("--peer", nargs="+", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if unknown_names := set(arguments.loads) - LOADS.keys():
        parser.error(f"unknown load: {', '.join(sorted(unknown_names))}")
    if arguments.peer:
        asyncio.run(PEERS[arguments.peer[0]](*arguments.peer[1:]))
    else:
        with connect_to_ray(None):
            are_linear = [compare_sizes(name) for name in arguments.loads]
        sys.exit(not all(are_linear))


if __name__ == "__main__":
    main()
