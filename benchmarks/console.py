"""Measures queries on a large journal, and pipeline throughput with and without an open console.

The console is simulated by sending the requests of its pages at their polling interval.
"""

import argparse
import asyncio
import contextlib
import gc
import logging
import statistics
import subprocess
import sys
import time

import httpx

from raybus import Agent, App, Context, Human, Message, Schedule, State, on, testing
from raybus.web import listen
from scratch import create_scratch_directory
from texts import generate_words

POLL_SECONDS = 2
STAGE_COUNT = 4
FAN_OUT_WIDTH = 999
CHAT_TURN_COUNT = 200
CHAT_STEP_COUNT = 20
PAGES = {
    "overview": [],
    "runs": ["runs"],
    "runs, failed": ["runs?status=failed"],
    "runs, cancelled (none)": ["runs?status=cancelled"],
    "runs, waiting": ["runs?status=waiting"],
    "runs, oldest page": ["runs?cursor=60"],
    "runs of a session": ["runs?session=first"],
    "runs of a rare topic": ["runs?topic=fan"],
    "runs of a session, done": ["runs?session=first&status=done"],
    "runs, search for a rare text": ["runs?search=wide"],
    "a run": ["runs?id=first", "runs/first?clip=4000", "runs/first/steps?turn=2", "runs/first/events"],
    "a run of 1,000 turns": ["runs?id=wide", "runs/wide?clip=4000", "runs/wide/steps?turn=2"],
    "a turn's steps and state": ["runs?id=chat", "runs/chat", "runs/chat/steps?turn=2", "runs/chat/turns/2/state"],
    "two runs compared": ["runs?id=first", "runs/first", "runs/first/steps", "runs/chat", "runs/chat/steps"],
    "dead letters": ["dead-letters?clip=1000", "dead-letters/groups"],
    "dead letters of a rare cause": ["dead-letters?clip=1000&agent=second_stage", "dead-letters/groups"],
    "inbox": ["inbox?clip=300", "requests/asked%2F2", "topics"],
    "inbox, search": ["inbox?clip=300&search=asked"],
    "new run": ["topics?publishable=true"],
    "sessions": ["sessions"],
    "a session": ["sessions/chat?clip=50000", "runs?session=chat"],
    "usage": ["usage"],
    "schedules": ["schedules"],
}
COMMANDS = ["runs", "runs --status failed", "runs --topic fan", "show first", "show wide"]


class Item(Message):
    n: int
    text: str = generate_words(200)


class Second(Item): ...


class Third(Item): ...


class Fourth(Item): ...


class Done(Item): ...


class Approval(Item): ...


class Fan(Message): ...


class Remark(Item): ...


class Spend(Message): ...


class Transcript(State):
    lines: list[str] = []


async def count_lines(lines: list[str], offset: int) -> int:
    return len(lines) + offset


class Chat(Agent):
    @on
    async def reply(self, remark: Remark, transcript: Transcript, ctx: Context) -> Done:
        transcript.lines.append(generate_words(1_000, remark.n))
        counts = [await ctx.step("count", count_lines, transcript.lines, offset) for offset in range(CHAT_STEP_COUNT)]
        return Done(n=counts[0])

    @on
    async def spend_tokens(self, request: Spend, ctx: Context) -> None:
        ctx.spend(100, model="embedding")


class FirstStage(Agent):
    @on
    async def increment(self, item: Item) -> Second:
        if item.n < 0:
            raise ValueError("a negative number")
        return Second(n=item.n + 1)

    @on
    async def fan_out(self, fan: Fan) -> list[Fourth]:
        return [Fourth(n=n) for n in range(FAN_OUT_WIDTH)]


class SecondStage(Agent):
    @on
    async def increment(self, item: Second) -> Third:
        return Third(n=item.n + 1)


class ThirdStage(Agent):
    @on
    async def increment(self, item: Third) -> Fourth:
        return Fourth(n=item.n + 1)


class FourthStage(Agent):
    @on
    async def increment(self, item: Fourth) -> Done:
        return Done(n=item.n + 1)


app = App(
    "console-benchmark", FirstStage, SecondStage, ThirdStage, FourthStage, Chat, Human(Approval, Done),
    Schedule("yearly", Fan(), cron="0 0 1 1 *"), outputs=[Done],
)  # fmt: skip


def check_condition(condition: object, description: object) -> None:
    if not condition:
        raise AssertionError(f"Check failed: {description}")


async def measure_pipeline(system, run_count: int) -> float:
    """Execute `run_count` runs, and return turns per second."""
    started_at, n = time.perf_counter(), 0
    async for result in system.map(Item(n=n) for n in range(run_count)):
        check_condition(result.output.n == n + STAGE_COUNT, result)
        n += 1
    return run_count * STAGE_COUNT / (time.perf_counter() - started_at)


async def populate_journal(journal: str, turn_count: int) -> None:
    """Write the journal. The queried runs are the oldest, which is the worst case for a scan from the newest."""
    run_count = turn_count // STAGE_COUNT
    async with testing.start(app, journal=journal) as system:
        await system.run(Item(n=0), id="first", session="first")
        await system.run(Fan(), id="wide")
        await system.publish(Approval(n=0), id="asked")
        for n in range(CHAT_TURN_COUNT):
            await system.run(Remark(n=n), "chat", id="chat" if n == CHAT_TURN_COUNT // 2 else None)
        await asyncio.gather(
            *(system.run(Spend(), session=f"user-{n}", tenant=f"tenant-{n % 100}") for n in range(run_count // 100))
        )
        await asyncio.gather(*(system.run(Item(n=-1), check=False) for _ in range(1 + run_count // 100)))
        await asyncio.gather(*(system.publish(Approval(n=n)) for n in range(run_count // 250)))
        await measure_pipeline(system, run_count)


def time_command(command_line: str, journal: str) -> float:
    started_at = time.perf_counter()
    arguments = [sys.executable, "-m", "raybus", *command_line.split(), "--app", app.name, "--journal", journal]
    check_condition(
        (process := subprocess.run(arguments, capture_output=True)).returncode == 0 and process.stdout, process
    )
    return time.perf_counter() - started_at


async def time_page_load(http: httpx.AsyncClient, page: str) -> float:
    started_at = time.perf_counter()
    for path in ("status", *PAGES[page]):
        (await http.get(path)).raise_for_status()
    return time.perf_counter() - started_at


async def measure_debugging(system, round_count: int) -> None:
    """Time `list_steps` and `fork`, and check their results."""
    chat, wide = await system.get("chat"), await system.get("wide")
    line_count, seconds = CHAT_TURN_COUNT // 2 + 1, []
    for _ in range(round_count):
        started_at = time.perf_counter()
        steps = await chat.list_steps()
        seconds.append(time.perf_counter() - started_at)
        check_condition([len(step.arguments["lines"]) for step in steps] == [line_count] * CHAT_STEP_COUNT, "the steps")
    print_row(f"list_steps, {CHAT_STEP_COUNT} steps of 100 KB", seconds)
    for name, run, event, expected in [
        ("a pipeline", await system.get("first"), "first/1", STAGE_COUNT),
        ("a chat with 100 KB of state", chat, "chat/1", line_count),
        ("a run of 1,000 turns", wide, (await wide.events())[8].id, 8),
    ]:
        seconds = []
        for _ in range(round_count):
            started_at = time.perf_counter()
            fork = await run.fork(event)
            seconds.append(time.perf_counter() - started_at)
            check_condition((await fork.result()).output.n == expected, f"the fork of {name}")
        print_row(f"fork of {name}", seconds)


@contextlib.asynccontextmanager
async def poll_console(http: httpx.AsyncClient):
    async def poll() -> None:
        while True:
            await time_page_load(http, "runs")
            await asyncio.sleep(POLL_SECONDS)

    async with asyncio.TaskGroup() as tasks:
        poller = tasks.create_task(poll())
        yield
        poller.cancel()


def print_row(name: str, seconds: list[float]) -> None:
    print(f"{name:<44}{statistics.median(seconds) * 1e3:>10,.1f}{max(seconds) * 1e3:>10,.1f}", flush=True)


async def main(options: argparse.Namespace, journal: str) -> None:
    await populate_journal(journal, options.turns)
    print(f"{f'ms, with {options.turns:,} turns in the journal':<44}{'median':>10}{'worst':>10}")
    for command_line in COMMANDS:
        print_row(
            f"raybus {command_line}, app stopped", [time_command(command_line, journal) for _ in range(options.rounds)]
        )
    async with (
        testing.start(app, journal=journal) if options.no_ray else app.start(journal) as system,
        listen(system, port=0) as url,
        httpx.AsyncClient(base_url=url, trust_env=False, timeout=60) as http,
    ):
        gc.freeze()  # As `raybus serve` does. Otherwise a full collection adds about 120 ms to some requests.
        check_condition((await http.get("runs/wide")).json()["steps"] == FAN_OUT_WIDTH + 1, "the steps of the wide run")
        check_condition(
            [run["id"] for run in (await http.get("runs?topic=fan")).json()["runs"]] == ["wide"], "runs by topic"
        )
        for command_line in [] if options.no_ray else ["runs", "show first"]:
            durations = [await asyncio.to_thread(time_command, command_line, journal) for _ in range(options.rounds)]
            print_row(f"raybus {command_line}, app running", durations)
        for page in PAGES:
            print_row(f"console: {page}", [await time_page_load(http, page) for _ in range(options.rounds)])
        await measure_debugging(system, options.rounds)
        await measure_pipeline(system, options.runs // 10)
        rates: dict[bool, list[float]] = {False: [], True: []}
        for round_index in range(options.rounds):
            for is_console_open in (False, True) if round_index % 2 else (True, False):
                async with poll_console(http) if is_console_open else contextlib.nullcontext():
                    rates[is_console_open].append(await measure_pipeline(system, options.runs))
    print(f"\n{'pipeline, turns/s':<44}{'median':>10}{'lowest':>10}{'highest':>10}")
    for is_console_open, round_rates in rates.items():
        name = "console open" if is_console_open else "no console"
        print(f"{name:<44}{statistics.median(round_rates):>10,.0f}{min(round_rates):>10,.0f}{max(round_rates):>10,.0f}")
    print(f"{'slowed by':<44}{1 - statistics.median(rates[True]) / statistics.median(rates[False]):>10.1%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=1_000_000, help="in the journal")
    parser.add_argument("--runs", type=int, default=50_000, help="in each round of the pipeline")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--no-ray", action="store_true", help="run the app in this process")
    logging.getLogger("raybus").setLevel(logging.CRITICAL)
    with create_scratch_directory() as directory:
        asyncio.run(main(parser.parse_args(), str(directory)))
