"""Measures a pipeline's turns per second on raybus with a synced journal, on AutoGen, and with plain Ray calls.

python benchmarks/throughput.py --agents 4 --payload 200
ray job submit --working-dir benchmarks -- python throughput.py --replicas 4 --shards 2 --work 0.05 --alone
"""

import argparse
import dataclasses
from importlib.util import find_spec

import trial
from raybus import Limits
from systems import apps, raybus_adapters
from workloads import build_pipeline_workload


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--agents", type=int, default=4)
    parser.add_argument("--replicas", type=int, default=1, help="of each agent")
    parser.add_argument("--shards", type=int, default=1)
    parser.add_argument("--payload", type=int, default=200, help="bytes in a message")
    parser.add_argument("--work", type=float, default=0, help="seconds that each turn waits, as for a model")
    parser.add_argument("--journal", help="a directory or URL; by default a temporary directory")
    parser.add_argument("--in-flight", type=int, nargs="+", help="concurrency levels; the fastest is reported")
    parser.add_argument("--seconds", type=float, default=3, help="for each round")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--alone", action="store_true", help="measure only raybus")
    options = parser.parse_args()

    workload = build_pipeline_workload(options.agents, options.payload, options.work)
    workload = dataclasses.replace(workload, in_flight=tuple(options.in_flight or workload.in_flight))
    limits = Limits(max_hops=max(options.agents, Limits().max_hops))
    app = apps.build_app(
        workload, apps.build_pipeline(workload, replica_count=options.replicas), shards=options.shards, limits=limits
    )
    systems = {
        "raybus": lambda workload, directory: raybus_adapters.open_system(
            workload, app.start(options.journal or directory)
        )
    }
    if not options.alone:
        if find_spec("autogen_core"):
            systems["AutoGen, in process"] = trial.load_adapter("autogen.start_in_process")
        else:
            print("AutoGen is not installed, and is skipped: pip install autogen-core")
        systems["one Ray call for each event"] = trial.load_adapter("baselines.start_ray_actors")

    print(f"{'':28}{'turns/s':>9}{'range':>19}{'in flight':>11}{'hop p50':>10}{'hop p99':>10}{'raybus is':>11}")
    raybus_rate = None
    for name, start_system in systems.items():
        measurement = trial.measure_in_process(
            start_system, workload, options.seconds, options.rounds, include_latency=True
        )
        raybus_rate = raybus_rate or measurement.rate
        rate_range = f"{measurement.min_rate:,.0f}-{measurement.max_rate:,.0f}"
        p50, p99 = measurement.idle_latency_ms
        ratio = raybus_rate / measurement.rate
        print(
            f"{name:28}{measurement.rate:9,.0f}{rate_range:>19}{measurement.in_flight:11,}"
            f"{p50:7.2f} ms{p99:7.2f} ms{ratio:10.1f}x",
            flush=True,
        )


if __name__ == "__main__":
    main()
