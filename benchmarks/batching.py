"""Measures batch handlers on Ray with a synced journal, and checks every answer.

python benchmarks/batching.py
python benchmarks/batching.py --case hot --passes 5
"""

import argparse
import dataclasses
import time
from importlib.util import find_spec

import trial
from harness import Measurement
from raybus import Agent, on
from systems import apps, raybus_adapters
from systems.apps import Done, Job, TurnCounter
from workloads import WORKLOADS, build_pipeline_workload

MAX_BATCH_SIZE = 64
CALL_SECONDS = 0.02
ITEM_SECONDS = 0.0001


def call_model(jobs: list[Job]) -> list[Done]:
    """Simulate a model that serves one call at a time, for a fixed time per call and per item."""
    time.sleep(CALL_SECONDS + ITEM_SECONDS * len(jobs))
    return [Done(n=job.n + 1, text=job.text) for job in jobs]


class SingleModel(Agent):
    @on
    def work(self, job: Job) -> Done:
        return call_model([job])[0]


class BatchModel(Agent):
    @on(max_batch_size=MAX_BATCH_SIZE)
    def work(self, jobs: list[Job]) -> list[Done]:
        return call_model(jobs)


def build_batch_counter(input_type, output_type, wait_seconds):
    """Return the agent of the `hot` workload as a batch handler. A batch takes what has queued, without waiting."""

    class Counter(Agent):
        @on(max_batch_size=MAX_BATCH_SIZE, batch_timeout=0)
        async def work(self, jobs: list[input_type], counter: TurnCounter) -> list[output_type]:
            results = []
            for job in jobs:
                counter.count += 1
                results.append(output_type(n=job.n + counter.count, text=job.text))
            return results

    return Counter.options()


def build_starter(agents=None):
    """Return a function that starts raybus with `agents`, or else with the workload's own."""
    return lambda workload, directory: raybus_adapters.open_system(
        workload, apps.build_app(workload, agents).start(directory)
    )


def list_model_systems():
    workload = build_pipeline_workload(agent_count=1)
    return {
        "one event for each call": (build_starter([SingleModel]), dataclasses.replace(workload, in_flight=(4,))),
        f"max_batch_size={MAX_BATCH_SIZE}": (
            build_starter([BatchModel]),
            dataclasses.replace(workload, in_flight=(4 * MAX_BATCH_SIZE,)),
        ),
    }


def list_hot_session_systems():
    workload, systems = WORKLOADS["hot"], {}
    if find_spec("autogen_core"):
        systems["AutoGen, in process"] = (trial.load_adapter("autogen.start_in_process"), workload)
    else:
        print("AutoGen is not installed, and is skipped: pip install autogen-core")
    systems["one event for each call"] = (build_starter(), workload)
    batch_agents = apps.build_pipeline(workload, build_batch_counter)
    systems[f"max_batch_size={MAX_BATCH_SIZE}"] = (build_starter(batch_agents), workload)
    return systems


CASES = {
    "model": ("20 ms a call plus 0.1 ms an item", list_model_systems),
    "hot": ("one hot session with state", list_hot_session_systems),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--case", choices=CASES, help="by default all")
    parser.add_argument("--seconds", type=float, default=1.5, help="for each of a pass's three rounds")
    parser.add_argument("--passes", type=int, default=2, help="the systems of a case alternate this many times")
    options = parser.parse_args()

    for title, list_systems in [CASES[options.case]] if options.case else CASES.values():
        systems = list_systems()
        passes = {name: [] for name in systems}
        for _ in range(options.passes):
            for name, (start_system, workload) in systems.items():
                passes[name].append(
                    trial.measure_in_process(start_system, workload, options.seconds, 3, include_latency=False)
                )
        measurements = {name: Measurement.from_passes(system_passes) for name, system_passes in passes.items()}
        baseline_rate = next(iter(measurements.values())).rate
        print(f"{title:34}{'turns/s':>9}{'range':>17}{'in flight':>11}{'ratio':>9}")
        for name, measurement in measurements.items():
            rate_range = f"{measurement.min_rate:,.0f}-{measurement.max_rate:,.0f}"
            print(
                f"  {name:32}{measurement.rate:9,.0f}{rate_range:>17}{measurement.in_flight:11,}"
                f"{measurement.rate / baseline_rate:8.2f}x",
                flush=True,
            )


if __name__ == "__main__":
    main()
