"""Measures the cost of runs that wait for a human or a timer: memory, CPU, and restart time."""

import argparse
import asyncio
import logging
import sys
import time
from datetime import timedelta

import psutil

from raybus import Agent, App, Context, Human, Message, System, on
from scratch import create_scratch_directory

WAIT_KINDS = ("message", "ask", "timer")
MAX_BROKER_MEMORY_MB = 300
MAX_IDLE_CPU_SHARE = 0.01
MAX_RESTART_SECONDS = 10
PUBLISH_BATCH_SIZE = 2_000


class Claim(Message):
    wait_kind: str
    text: str


class Approval(Message):
    text: str


class Decision(Message):
    approved: bool


class Reminder(Message):
    text: str


class Outcome(Message):
    approved: bool


class Clerk(Agent):
    @on
    async def handle_claim(self, claim: Claim, ctx: Context) -> Approval | Outcome | None:
        if claim.wait_kind == "message":
            return Approval(text=claim.text)
        if claim.wait_kind == "ask":
            return Outcome(approved=(await ctx.ask(Approval(text=claim.text), Decision)).approved)
        ctx.publish(Reminder(text=claim.text), delay=timedelta(days=7))
        return None

    @on
    async def handle_decision(self, decision: Decision) -> Outcome:
        return Outcome(approved=decision.approved)

    @on
    async def handle_reminder(self, reminder: Reminder) -> None: ...


app = App("waiting", Clerk, Human(Approval, Decision), outputs=[Outcome])


async def get_broker_process(system: System) -> psutil.Process:
    return psutil.Process((await system.get_tree()).children[0].pid)


async def start_waiting_runs(system: System, wait_kind: str, run_count: int) -> None:
    for first_number in range(0, run_count, PUBLISH_BATCH_SIZE):
        numbers = range(first_number, min(first_number + PUBLISH_BATCH_SIZE, run_count))
        await asyncio.gather(
            *(system.publish(Claim(wait_kind=wait_kind, text=f"{n:>100}"), session=str(n)) for n in numbers)
        )
    await wait_until_idle(system)


async def wait_until_idle(system: System) -> None:
    while await system.runs("running", limit=1):
        await asyncio.sleep(0.2)


async def measure_cpu_share(process: psutil.Process, seconds: float) -> float:
    """Return the fraction of one core that `process` uses over the next `seconds`."""
    cpu_before = sum(process.cpu_times()[:2])
    await asyncio.sleep(seconds)
    return (sum(process.cpu_times()[:2]) - cpu_before) / seconds


async def check_waiting_runs(system: System, wait_kind: str, run_count: int) -> None:
    if (waiting_count := len(await system.runs("waiting"))) != run_count:
        sys.exit(f"{waiting_count:,} of {run_count:,} runs are waiting after the restart.")
    for session in {"0", str(run_count - 1)} if wait_kind != "timer" else ():
        (request,) = await system.requests(Approval, session)
        await system.answer(request.id, Decision(approved=True))
        if (result := await (await system.get(request.run)).result()).output != Outcome(approved=True):
            sys.exit(f"An answered run ended as {result!r}.")


async def measure_wait_kind(wait_kind: str, run_count: int, idle_seconds: float) -> bool:
    """Print the row for `wait_kind`, and return whether every target was met."""
    with create_scratch_directory() as journal:
        async with app.start(journal) as system:
            broker = await get_broker_process(system)
            baseline_cpu_share = await measure_cpu_share(broker, idle_seconds)
            await start_waiting_runs(system, wait_kind, run_count)
            await asyncio.sleep(1)
            cpu_share, memory_mb = await measure_cpu_share(broker, idle_seconds), broker.memory_info().rss / 1e6
        started_at = time.monotonic()
        async with app.start(journal) as system:
            await system.runs(limit=1)
            restart_seconds = time.monotonic() - started_at
            await wait_until_idle(system)
            restart_memory_mb = (await get_broker_process(system)).memory_info().rss / 1e6
            await check_waiting_runs(system, wait_kind, run_count)
    print(
        f"{wait_kind:10}{memory_mb:10.0f}{restart_memory_mb:17.0f}{cpu_share:10.1%}"
        f"{baseline_cpu_share:14.1%}{restart_seconds:11.1f}",
        flush=True,
    )
    return (
        max(memory_mb, restart_memory_mb) < MAX_BROKER_MEMORY_MB
        and cpu_share - baseline_cpu_share < MAX_IDLE_CPU_SHARE
        and restart_seconds < MAX_RESTART_SECONDS
    )


async def main(options: argparse.Namespace) -> int:
    print(f"{options.runs:,} waiting runs, each in its own named session. A restart includes the start of Ray.")
    print(
        f"{'waits by':10}{'broker MB':>10}{'MB at a restart':>17}{'idle CPU':>10}{'with no runs':>14}{'restart s':>11}"
    )
    targets_met = [await measure_wait_kind(wait_kind, options.runs, options.idle) for wait_kind in options.ways]
    return 0 if all(targets_met) else 1


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=100_000)
    parser.add_argument("--idle", type=float, default=5, help="seconds for which to measure the CPU")
    parser.add_argument("--ways", nargs="+", choices=WAIT_KINDS, default=WAIT_KINDS)
    logging.basicConfig(level="ERROR")
    sys.exit(asyncio.run(main(parser.parse_args())))
