"""`python -m tests.simulation FIRST COUNT` runs seeds, and prints the failing ones and the feature coverage."""

import argparse
import gc
import time
from collections import Counter

from tests.simulation.result_checks import simulate
from tests.simulation.scenario import PAYMENT_SHARE


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.simulation")
    parser.add_argument("first", type=int)
    parser.add_argument("count", type=int)
    parser.add_argument("--payment-share", type=float, default=PAYMENT_SHARE, help="fraction of nondeterministic jobs")
    arguments = parser.parse_args()
    gc.freeze()  # Otherwise every full garbage collection traverses all imported modules.
    gc.set_threshold(10_000)
    seed_counts, failed_seeds, inspection_count, compared_count = Counter(), [], 0, 0
    for finished_count, seed in enumerate(range(arguments.first, arguments.first + arguments.count), 1):
        try:
            report = simulate(seed, arguments.payment_share)
        except Exception as error:
            failed_seeds.append(seed)
            command = f"python -m tests.simulation {seed} 1 --payment-share {arguments.payment_share}"
            print(f"Seed {seed} failed: {error}\nReplay it with: {command}", flush=True)
            if arguments.count == 1:
                raise
        else:
            seed_counts.update(report.covered_features)
            inspection_count += report.inspection_count
            compared_count += report.compared_count
        if finished_count % 1_000 == 0:
            print(f"{finished_count:,} seeds so far, {len(failed_seeds)} failed", flush=True)
    for feature, seed_count in sorted(seed_counts.items()):
        print(f"{seed_count:7,}  {feature}")
    print(f"{inspection_count:,} projections rebuilt, {compared_count:,} results compared with fault-free runs.")
    print(
        f"{len(failed_seeds)} of {arguments.count:,} seeds failed, in {time.process_time():.0f} s of CPU.",
        *failed_seeds,
    )
    return bool(failed_seeds)


raise SystemExit(main())
