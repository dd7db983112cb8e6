"""Measures one system on one workload in a separate process, and prints the measurement as JSON."""

import dataclasses
import importlib
import json
import subprocess
import sys
from typing import NamedTuple

import uvloop

from harness import Measurement, measure_system
from scratch import create_scratch_directory
from workloads import WORKLOADS, Workload

_TRIAL_TIMEOUT_SECONDS = 300


class TrialError(Exception):
    """A system failed to start, gave a wrong answer, or did not finish."""


class TrialSpec(NamedTuple):
    adapter: str
    workload_name: str
    seconds: float
    round_count: int
    include_latency: bool
    in_flight: int | None
    """The concurrency to measure at, or None to search the workload's levels for the fastest."""


def measure_in_process(
    start_system, workload: Workload, seconds: float, round_count: int, include_latency: bool
) -> Measurement:
    with create_scratch_directory() as directory:
        return uvloop.run(measure_system(start_system, workload, directory, seconds, round_count, include_latency))


def load_adapter(adapter: str):
    """Return the function that starts a system, given as `module.function` under `systems`."""
    module_name, function_name = adapter.split(".")
    return getattr(importlib.import_module(f"systems.{module_name}"), function_name)


def measure_in_subprocess(spec: TrialSpec) -> Measurement:
    """Run the trial in a new process. Raises `TrialError` if that fails."""
    return Measurement(**run_script([__file__, json.dumps(spec)], f"{spec.adapter} on {spec.workload_name}"))


def run_script(arguments: list[str], description: str):
    """Run Python with `arguments`, and return the JSON on its last line of output. Raises `TrialError`."""
    command = [sys.executable, *arguments]
    try:
        process = subprocess.run(command, capture_output=True, text=True, timeout=_TRIAL_TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired as error:
        raise TrialError(f"{description} did not finish in {error.timeout} s") from error
    if process.returncode:
        raise TrialError(f"{description} failed:\n{process.stderr[-3000:]}")
    return json.loads(process.stdout.splitlines()[-1])


def main() -> None:
    spec = TrialSpec(*json.loads(sys.argv[1]))
    workload = WORKLOADS[spec.workload_name]
    if spec.in_flight:
        workload = dataclasses.replace(workload, in_flight=(spec.in_flight,))
    measurement = measure_in_process(
        load_adapter(spec.adapter), workload, spec.seconds, spec.round_count, spec.include_latency
    )
    print(json.dumps(dataclasses.asdict(measurement)))


if __name__ == "__main__":
    main()
