"""Checks that cost does not grow with use: a soak test, ten times the usual sizes, and an idle app.

Usage: python benchmarks/growth.py --turns 10_000_000
"""

import argparse
import asyncio
import statistics
import time
from pathlib import Path

import psutil
import uvloop

from harness import check_answer, get_disk_bytes, get_memory_mb
from raybus import Agent, App, Event, Limits, on
from raybus.cluster.bootstrap.ray_connection import connect_to_ray
from scratch import create_scratch_directory
from systems import apps
from systems.apps import Done, Job
from workloads import build_pipeline_workload


async def _run_batch(system, run_count: int) -> None:
    n, texts = 0, build_pipeline_workload().iterate_texts()
    async for result in system.map(Job(n=n, text=next(texts)) for n in range(run_count)):
        check_answer(result.output.n, n + 4)
        n += 1


async def _measure_cpu_share(processes: list[psutil.Process], seconds: float) -> float:
    def get_cpu_seconds() -> float:
        return sum(sum(process.cpu_times()[:2]) for process in processes)

    cpu_before = get_cpu_seconds()
    await asyncio.sleep(seconds)
    return (get_cpu_seconds() - cpu_before) / seconds


async def run_soak_test(turn_count: int, directory: Path) -> None:
    workload, interval_count = build_pipeline_workload(), 10
    print(f"{'turns':>12}{'turns/s':>10}{'memory, MB':>12}{'journal, MB':>13}")
    async with apps.build_app(workload, keep=2).start(directory) as system:
        for interval in range(1, interval_count + 1):
            started_at = time.perf_counter()
            await _run_batch(system, turn_count // interval_count // workload.turns)
            rate = turn_count / interval_count / (time.perf_counter() - started_at)
            print(
                f"{turn_count // interval_count * interval:12,}{rate:10,.0f}"
                f"{get_memory_mb():12,.0f}{get_disk_bytes(directory) / 1e6:13,.0f}",
                flush=True,
            )


async def measure_idle_cpu(directory: Path, seconds: float) -> None:
    """Compare the CPU use of an idle app with that of as many empty actors on the same Ray instance."""
    import ray

    def list_process_tree() -> list[psutil.Process]:
        return [psutil.Process(), *psutil.Process().children(recursive=True)]

    class EmptyActor:
        def ping(self) -> None: ...

    with connect_to_ray(None):
        async with apps.build_default_app().start(directory) as system:
            await _run_batch(system, 100)
            await asyncio.sleep(seconds / 2)
            app_cpu_share = await _measure_cpu_share(list_process_tree(), seconds)
            actor_count = sum(
                process.name().startswith("ray::") and "IDLE" not in process.name() for process in list_process_tree()
            )
        actors = [ray.remote(num_cpus=0)(EmptyActor).remote() for _ in range(actor_count)]
        await asyncio.gather(*(actor.ping.remote() for actor in actors))
        await asyncio.sleep(seconds / 2)
        ray_cpu_share = await _measure_cpu_share(list_process_tree(), seconds)
    print(f"\nIdle: {app_cpu_share:.1%} of a core, against {ray_cpu_share:.1%} for Ray with {actor_count} bare actors.")


def build_patterns_case(size: int):
    class PatternMatcher(Agent):
        @on(*(f"tenant{index}.*" for index in range(size)))
        async def handle_job(self, job: Job) -> Done:
            return Done(n=job.n, text="")

    async def run_load(system) -> None:
        events = (Event(topic=f"tenant{n}.job", payload={"n": n, "text": ""}) for n in range(size))
        check_answer(sum([result.output.n async for result in system.map(events)]), sum(range(size)))

    return App("bench", PatternMatcher, outputs=[Done]), run_load


def build_sessions_case(size: int):
    async def run_load(system) -> None:
        jobs = (Job(n=0, text=str(n)) for n in range(size))
        check_answer(
            sum([result.output.n async for result in system.map(jobs, session=lambda job: job.text)]), 4 * size
        )

    return apps.build_app(
        build_pipeline_workload(), apps.build_pipeline(build_pipeline_workload(), apps.build_counting_agent)
    ), run_load


def build_backlog_case(size: int):
    async def run_load(system) -> None:
        results = await asyncio.gather(*(system.run(Job(n=0, text="")) for _ in range(size)))
        check_answer(sum(result.output.n for result in results), 4 * size)

    return apps.build_default_app(), run_load


def build_fan_out_case(size: int):
    async def run_load(system) -> None:
        check_answer((await system.run(Job(n=0, text=""))).output.n, sum(range(size)))

    return apps.build_app(
        build_pipeline_workload(), apps.build_fanout(build_pipeline_workload(), size), limits=Limits(max_steps=None)
    ), run_load


SCALING_CASES = {
    "patterns": build_patterns_case,
    "sessions": build_sessions_case,
    "backlog": build_backlog_case,
    "fan_out": build_fan_out_case,
}
"""Each function takes a size, and returns an app and the coroutine function that loads it."""


async def _measure_item_cost(build_case, size: int) -> float:
    """Return the microseconds per item for `size` items, in a newly started app."""
    app, run_load = build_case(size)
    with create_scratch_directory() as directory:
        async with app.start(directory) as system:
            started_at = time.perf_counter()
            await run_load(system)
            return (time.perf_counter() - started_at) / size * 1e6


async def compare_sizes(size: int, round_count: int) -> None:
    print(f"\n{'Microseconds each':20}{size:10,}{10 * size:10,}")
    with connect_to_ray(None):
        for name, build_case in SCALING_CASES.items():
            pairs = [
                (await _measure_item_cost(build_case, size), await _measure_item_cost(build_case, 10 * size))
                for _ in range(round_count)
            ]
            small_size_cost, large_size_cost = map(statistics.median, zip(*pairs, strict=True))
            print(f"{name:20}{small_size_cost:10,.0f}{large_size_cost:10,.0f}", flush=True)


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--turns", type=int, default=10_000_000)
    parser.add_argument("--size", type=int, default=10_000, help="patterns, sessions, backlog and fan-out")
    parser.add_argument("--rounds", type=int, default=3, help="of each size")
    parser.add_argument("--idle", type=float, default=15, help="seconds")
    options = parser.parse_args()
    with create_scratch_directory() as directory:
        if options.turns:
            await run_soak_test(options.turns, directory / "soak")
        if options.idle:
            await measure_idle_cpu(directory / "idle", options.idle)
    if options.size:
        await compare_sizes(options.size, options.rounds)


if __name__ == "__main__":
    uvloop.run(main())
