"""Kills one process of the pipeline under load, and measures how long the callers receive no results."""

import asyncio
import itertools
import time
from pathlib import Path

import psutil

from harness import check_answer
from scratch import create_scratch_directory
from systems import apps
from workloads import build_pipeline_workload

RUNS_IN_FLIGHT = 1_000


async def _measure_outage(node_kind: str, directory: Path) -> float:
    """Kill a process of `node_kind` halfway through the load, and return the longest interval between two results."""
    workload = build_pipeline_workload()
    async with apps.build_app(workload).start(directory) as system:
        run, result_times = apps.build_run_function(system, workload), []
        target_node = next(node for node in (await system.get_tree()).children if node.kind == node_kind)

        async def run_caller(caller_index: int) -> None:
            for n in range(20):
                if (caller_index, n) == (0, 10):
                    psutil.Process(target_node.pid).kill()
                check_answer(await run("", n), workload.get_expected_answer(n))
                result_times.append(time.perf_counter())

        await asyncio.gather(*map(run_caller, range(RUNS_IN_FLIGHT)))
        check_answer(len(await system.restarts()), 1)
    return max(after - before for before, after in itertools.pairwise(result_times))


async def measure_outages(node_kind: str, round_count: int) -> list[float]:
    """Return each round's outage in seconds.

    Each round starts a new app, since repeated failures increase the restart backoff.
    """
    with create_scratch_directory() as directory:
        return [await _measure_outage(node_kind, directory / str(round_index)) for round_index in range(round_count)]
