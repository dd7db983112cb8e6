"""Retries and discards many dead letters in one process, and measures the longest stall and the growth in memory.

Usage: python benchmarks/dead_letters.py [COUNT]
"""

import asyncio
import logging
import sys
import tempfile
import time
from collections import Counter

import psutil

from raybus import Agent, App, Message, on, testing


class Order(Message):
    number: int


class Billing(Agent):
    is_down = True
    charge_counts = Counter()

    @on
    async def charge(self, order: Order) -> None:
        if Billing.is_down:
            raise ConnectionError("the provider is down")
        Billing.charge_counts[order.number] += 1


async def measure_operation(name, operation, expected_count):
    """Await `operation`. A stall is the CPU time of one iteration of the event loop, which the broker shares."""
    process, task = psutil.Process(), asyncio.create_task(operation)
    initial_rss = peak_rss = process.memory_info().rss
    started_at = previous_time = time.thread_time()
    max_stall_seconds = 0
    while not task.done():
        await asyncio.sleep(0)
        now = time.thread_time()
        max_stall_seconds, previous_time = max(max_stall_seconds, now - previous_time), now
        peak_rss = max(peak_rss, process.memory_info().rss)
    assert task.result() == expected_count, task.result()
    print(
        f"{name}: {expected_count:,} dead letters, {previous_time - started_at:.1f} s of CPU, "
        f"longest stall {max_stall_seconds * 1e3:.0f} ms, memory +{(peak_rss - initial_rss) / 2**20:.0f} MiB",
        flush=True,
    )


async def main(count):
    logging.disable(logging.ERROR)
    with tempfile.TemporaryDirectory() as directory:
        async with testing.start(App("shop", Billing), journal=directory) as system:
            async for _ in system.map(Order(number=number) for number in range(count)):
                pass
            await system.create_backup(f"{directory}/copy")
            await measure_operation("discard", system.discard_dead_letters(agent=Billing), count)
            assert await system.dead_letters() == []
        Billing.is_down = False
        async with testing.start(App("shop", Billing), journal=f"{directory}/copy") as system:
            await measure_operation("retry", system.retry_dead_letters(agent=Billing), count)
            await system.settle()
            assert await system.dead_letters() == []
    assert Billing.charge_counts == Counter(range(count))


if __name__ == "__main__":
    asyncio.run(main(int(sys.argv[1]) if len(sys.argv) > 1 else 50_000))
