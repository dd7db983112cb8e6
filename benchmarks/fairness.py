"""Measures on Ray how an agent and a rate share their capacity under a flood, and checks the results."""

import argparse
import asyncio
import logging
import sys
import time
from bisect import bisect_left
from collections import Counter
from collections.abc import Awaitable, Callable
from pathlib import Path

from raybus import Agent, App, Context, Message, Rate, System, on
from scratch import create_scratch_directory

CONCURRENCY = 8
TURN_SECONDS = 0.1
PERMIT_SECONDS = 0.25
PROBE_COUNT = 10
TENANT_COUNT = 1_000
TENANT_SHARE = 20
"""The turns or permits that each tenant should get in the measured period."""
MAX_SHARE_ERROR = 0.1
PUBLISH_BATCH_SIZE = 2_000


class Work(Message):
    units: int = 0
    seconds: float = 0
    gate: str = ""


class Probe(Message):
    units: int = 0


class Overtaken(Message):
    count: int


class ListTenants(Message):
    pass


class Served(Message):
    tenants: list[str | None]


class Worker(Agent):
    def __init__(self) -> None:
        self._start_times: list[float] = []
        self._tenants: list[str | None] = []

    @on
    async def do_work(self, work: Work, ctx: Context) -> None:
        while work.gate and not await asyncio.to_thread(Path(work.gate).exists):
            await asyncio.sleep(0.05)
        if work.units:
            await ctx.throttle("api", work.units)
        self._start_times.append(time.time())
        self._tenants.append(ctx.tenant)
        if work.seconds:
            await asyncio.sleep(work.seconds)

    @on
    async def count_overtaking_turns(self, probe: Probe, ctx: Context) -> Overtaken:
        """Return the number of `Work` turns that were served after the broker accepted `probe`."""
        if probe.units:
            await ctx.throttle("api", probe.units)
        return Overtaken(count=len(self._start_times) - bisect_left(self._start_times, ctx.event.time.timestamp()))

    @on
    async def list_tenants(self, _: ListTenants) -> Served:
        return Served(tenants=self._tenants)


def build_app(concurrency: int, shards: int, rate: Rate) -> App:
    worker = Worker.options(concurrency=concurrency, mailbox=1_000_000)
    return App("fairness", worker, outputs=[Overtaken, Served], rates={"api": rate}, shards=shards)


async def publish_work(system: System, work: Work, tenants: list[str]) -> None:
    for offset in range(0, len(tenants), PUBLISH_BATCH_SIZE):
        batch = tenants[offset : offset + PUBLISH_BATCH_SIZE]
        await asyncio.gather(*(system.publish(work, tenant=tenant) for tenant in batch))


async def count_waiting(system: System) -> tuple[int, int]:
    """Return the number of events in the worker's mailboxes, and of its turns that wait for the rate."""
    mailboxes = [stats.mailboxes["worker"] for stats in await system.get_shard_stats()]
    return sum(mailbox.queued for mailbox in mailboxes), sum(mailbox.throttled for mailbox in mailboxes)


async def has_active_turns(system: System) -> bool:
    mailboxes = [stats.mailboxes["worker"] for stats in await system.get_shard_stats()]
    return any(mailbox.queued or mailbox.busy for mailbox in mailboxes)


async def measure_flood(directory: Path, options: argparse.Namespace, at_rate: bool) -> bool:
    app = build_app(1_000 if at_rate else CONCURRENCY, options.shards, Rate(1, per=PERMIT_SECONDS))
    work, max_count = (Work(units=1), 1) if at_rate else (Work(seconds=TURN_SECONDS), CONCURRENCY)
    has_passed = True
    async with app.start(directory / "journal") as system:
        while (missing_count := options.events - sum(await count_waiting(system))) > 0:
            await publish_work(system, work, ["batch"] * (missing_count + 3_000))
        # Until the whole flood has reached the rate, `concurrency` turns are in flight, and a probe waits for them.
        while at_rate and await has_active_turns(system):
            await asyncio.sleep(0.2)
        for label, tenant, priority in (("higher priority", "batch", 1), ("another tenant", "chat", 0)):
            counts, durations = [], []
            for _ in range(PROBE_COUNT):
                await asyncio.sleep(1.3 * (PERMIT_SECONDS if at_rate else TURN_SECONDS))
                started_at = time.perf_counter()
                result = await system.run(Probe(units=work.units), tenant=tenant, priority=priority)
                durations.append(time.perf_counter() - started_at)
                counts.append(result.one(Overtaken).count)
            print(
                f"{(await count_waiting(system))[at_rate]:,} queued at {'a rate' if at_rate else 'an agent'}, {label}: "
                f"at most {max(counts)} served first ({max_count} can be in flight), {max(durations) * 1e3:.0f} ms"
            )
            has_passed &= max(counts) <= max_count
    return has_passed


async def measure_shares(directory: Path, options: argparse.Namespace, at_rate: bool) -> bool:
    """One tenant queues 10,000 events first, and then each tenant queues a little more than its share."""
    total_count, gate = TENANT_COUNT * TENANT_SHARE, directory / "gate"
    tenants = [f"tenant{index}" for index in range(TENANT_COUNT)]
    backlog = tenants[:1] * 10_000 + [tenant for tenant in tenants for _ in range(TENANT_SHARE + 5)]
    app = build_app(1_000 if at_rate else 1, options.shards, Rate(total_count, per=options.window))
    async with app.start(directory / "journal") as system:
        # A run without a tenant holds the whole rate, or each shard's only lease, while the backlog is published.
        if at_rate:
            await system.run(Work(units=total_count))
        else:
            await asyncio.gather(*(system.publish(Work(gate=str(gate))) for _ in range(20 * options.shards)))
        await publish_work(system, Work(units=int(at_rate)), backlog)
        gate.touch()
        served: list[str] = []
        while len(served) < total_count:
            await asyncio.sleep(1)
            served = list(filter(None, (await system.run(ListTenants(), priority=1)).one(Served).tenants))
    counts = Counter(served[:total_count])
    minimum, maximum = min(counts[tenant] for tenant in tenants), max(counts.values())
    print(
        f"{TENANT_COUNT:,} tenants at {'a rate' if at_rate else 'an agent'}: "
        f"each got {minimum} to {maximum} of the first {total_count:,}, for a share of {TENANT_SHARE}"
    )
    return max(TENANT_SHARE - minimum, maximum - TENANT_SHARE) <= TENANT_SHARE * MAX_SHARE_ERROR


CASES: dict[str, tuple[Callable[[Path, argparse.Namespace, bool], Awaitable[bool]], bool]] = {
    "agent_flood": (measure_flood, False),
    "rate_flood": (measure_flood, True),
    "agent_shares": (measure_shares, False),
    "rate_shares": (measure_shares, True),
}


async def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=list(CASES), default=list(CASES))
    parser.add_argument("--events", type=int, default=100_000, help="the size of the flood")
    parser.add_argument("--shards", type=int, default=1)
    parser.add_argument("--window", type=float, default=15, help="seconds in which rate_shares must queue its backlog")
    options = parser.parse_args()
    logging.getLogger("raybus").setLevel(logging.ERROR)
    failed_cases = []
    for name in options.cases:
        measure, at_rate = CASES[name]
        with create_scratch_directory() as directory:
            if not await measure(directory, options, at_rate):
                failed_cases.append(name)
    print(f"FAILED: {', '.join(failed_cases)}" if failed_cases else "All cases passed.")
    return int(bool(failed_cases))


if __name__ == "__main__":
    sys.exit(asyncio.run(main()))
