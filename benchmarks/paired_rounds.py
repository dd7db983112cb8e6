"""Measures two started systems in alternating rounds, so that a change in the machine's load affects both.

Each system runs in its own process, which is this file: it runs one round for each line of its input.
"""

import asyncio
import contextlib
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import uvloop

from harness import measure_round, warm_up
from scratch import create_scratch_directory
from trial import TrialError, load_adapter
from workloads import WORKLOADS

_REPLY_PREFIX = "reply:"
"""Separates a process's replies from whatever its system prints."""


class Contender(NamedTuple):
    adapter: str
    workload_name: str
    source_directory: Path = Path(__file__).resolve().parents[1]
    """The checkout from which raybus is imported."""


@contextlib.contextmanager
def _start_contender(contender: Contender, seconds: float) -> Iterator[Callable[[], float]]:
    """Start and warm up `contender`, and yield a function that runs one round and returns its turns per second."""
    process = subprocess.Popen(
        [sys.executable, __file__, contender.adapter, contender.workload_name, str(seconds)],
        env=os.environ | {"PYTHONPATH": str(contender.source_directory)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )
    failure = TrialError(f"{contender.adapter} failed on {contender.workload_name}; its traceback is above")

    def read_reply() -> str:
        for line in process.stdout:
            if line.startswith(_REPLY_PREFIX):
                return line.removeprefix(_REPLY_PREFIX)
        raise failure

    def run_round() -> float:
        print(file=process.stdin, flush=True)
        return float(read_reply())

    try:
        read_reply()
        yield run_round
    finally:
        process.communicate()
    if process.returncode:
        raise failure


def measure_pairs(first: Contender, second: Contender, round_count: int, seconds: float) -> list[tuple[float, float]]:
    """Return the turns per second of `first` and of `second` in each pair of rounds. Their order alternates."""
    with _start_contender(first, seconds) as run_first, _start_contender(second, seconds) as run_second:
        return [
            (run_second(), run_first())[::-1] if index % 2 else (run_first(), run_second())
            for index in range(round_count)
        ]


async def _serve_rounds(adapter: str, workload_name: str, seconds: float) -> None:
    workload = WORKLOADS[workload_name]
    with create_scratch_directory() as directory:
        async with load_adapter(adapter)(workload, directory) as system:
            in_flight = await warm_up(system, workload, workload.in_flight, seconds)
            print(f"{_REPLY_PREFIX}ready", flush=True)
            while await asyncio.to_thread(sys.stdin.readline):
                rate, _ = await measure_round(system, workload, in_flight, seconds)
                print(f"{_REPLY_PREFIX}{rate}", flush=True)


if __name__ == "__main__":
    uvloop.run(_serve_rounds(sys.argv[1], sys.argv[2], float(sys.argv[3])))
