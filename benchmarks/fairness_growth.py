"""Compares the CPU and memory of floods at mailboxes, observers, rates and token limits at sizes ten times apart.

Each measurement is a process of its own, which runs the broker, the replicas and the caller without Ray.
"""

import argparse
import asyncio
import logging
import resource
import sys
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ProcessPoolExecutor

from raybus import Agent, App, Context, Limits, Message, Rate, Run, on, testing
from raybus.cluster.worker.gc_tuning import tune_garbage_collector
from raybus.testing import TestSystem
from scratch import create_scratch_directory

MAX_CPU_RATIO = 12
BATCH_SIZE = 500
RESERVED_TOKENS = 100_000


class Call(Message):
    count: int = 1


class Split(Message):
    count: int


class Part(Message):
    pass


class Note(Message):
    text: str = ""


class Auction(Message):
    count: int


class Bid(Message):
    pass


class Bidder(Agent):
    @on
    async def open_auction(self, auction: Auction) -> list[Bid]:
        return [Bid()] * auction.count

    @on
    async def reserve_tokens(self, bid: Bid, ctx: Context) -> None:
        await ctx.reserve(RESERVED_TOKENS)
        ctx.spend(1)


class Caller(Agent):
    @on
    async def call_api(self, call: Call, ctx: Context) -> None:
        await asyncio.gather(*(ctx.throttle("api") for _ in range(call.count)))

    @on
    async def split_job(self, split: Split) -> list[Part]:
        return [Part()] * split.count

    @on
    async def accept_note(self, note: Note) -> None: ...


class Stuck(Agent):
    @on
    async def handle_part(self, part: Part) -> None:
        await asyncio.Event().wait()


class HungObserver(Agent):
    @on(observe=True)
    async def record_note(self, note: Note) -> None:
        await asyncio.Event().wait()


async def publish_many(system: TestSystem, message: Message, count: int) -> list[Run]:
    runs: list[Run] = []
    for offset in range(0, count, BATCH_SIZE):
        runs += await asyncio.gather(
            *(system.publish(message, block=False) for _ in range(min(BATCH_SIZE, count - offset)))
        )
    return runs


async def wait_for_throttled_count(system: TestSystem, count: int) -> None:
    while (await system.get_shard_stats())[0].mailboxes["caller"].throttled != count:
        await asyncio.sleep(0.05)


async def cancel_waiting_runs(system: TestSystem, size: int) -> None:
    runs = await publish_many(system, Call(), size + 500)
    await wait_for_throttled_count(system, size)
    for offset in range(0, len(runs), BATCH_SIZE):
        await asyncio.gather(*(run.cancel() for run in runs[offset : offset + BATCH_SIZE]))
    run = await system.publish(Call())
    await system.advance(3_601)
    assert await run.status() == "done"


async def overtake_throttled_calls(system: TestSystem, size: int) -> None:
    await system.publish(Call(count=size + 1_000))
    await wait_for_throttled_count(system, 1)
    run = await system.publish(Call())
    await wait_for_throttled_count(system, 2)
    await system.advance(3_601)
    assert await run.status() == "done"


async def publish_beside_fan_out(system: TestSystem, size: int) -> None:
    await system.publish(Split(count=size))
    while (await system.get_shard_stats())[0].mailboxes["stuck"].queued < size - 1:
        await asyncio.sleep(0.05)
    await publish_many(system, Part(), 100)


async def publish_to_hung_observer(system: TestSystem, size: int) -> None:
    for _ in range(size // BATCH_SIZE):
        await publish_many(system, Note(text="x" * 2_000), BATCH_SIZE)


async def jump_wall_clock(system: TestSystem, size: int) -> None:
    runs = await publish_many(system, Call(), size + 500)
    await wait_for_throttled_count(system, size)
    clock = system._adjustable_clock
    get_utc = clock.utc
    clock.utc = lambda: get_utc() + 2 * 86_400
    assert await runs[-1].status() == "running"
    await wait_for_throttled_count(system, size)


async def contend_for_tokens(system: TestSystem, size: int) -> None:
    result = await system.run(Auction(count=size), limits=Limits(max_tokens=10 * RESERVED_TOKENS + size))
    assert result.tokens == size


CASES: dict[str, tuple[Callable[[TestSystem, int], Awaitable[None]], int]] = {
    "cancelled_waiters": (cancel_waiting_runs, 5_000),
    "throttled_calls": (overtake_throttled_calls, 5_000),
    "fan_out": (publish_beside_fan_out, 12_000),
    "hung_observer": (publish_to_hung_observer, 11_000),
    "clock_jump": (jump_wall_clock, 2_000),
    "reservations": (contend_for_tokens, 2_000),
}


def measure_case(name: str, size: int) -> tuple[float, float]:
    """Return the CPU seconds of the case `name`, and the growth of the peak resident set in MB."""
    logging.getLogger("raybus").setLevel(logging.ERROR)
    app = App(
        "growth", Caller.options(mailbox=100_000), Stuck.options(concurrency=1), HungObserver.options(concurrency=1),
        Bidder.options(mailbox=100_000), rates={"api": Rate(500, per=3_600)},
        limits=Limits(max_steps=None, timeout=None),
    )  # fmt: skip

    async def run_case() -> tuple[float, float]:
        with create_scratch_directory() as directory:
            async with testing.start(app, journal=directory) as system:
                tune_garbage_collector(loop_may_block=False)  # As in a broker on Ray.
                initial_kb, started_at = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.process_time()
                await CASES[name][0](system, size)
                peak_kb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
                return time.process_time() - started_at, (peak_kb - initial_kb) / 1e3

    return asyncio.run(run_case())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=list(CASES), default=list(CASES))
    has_failed = False
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as executor:
        for name in parser.parse_args().cases:
            size = CASES[name][1]
            (small_cpu, small_mb), (large_cpu, large_mb) = executor.map(measure_case, [name] * 2, [size, 10 * size])
            print(
                f"{name}: {size:,} take {small_cpu:.2f} s and {small_mb:.0f} MB; "
                f"{10 * size:,} take {large_cpu:.2f} s ({large_cpu / small_cpu:.1f} times) and {large_mb:.0f} MB",
                flush=True,
            )
            has_failed |= large_cpu > MAX_CPU_RATIO * small_cpu
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
