"""Executes runs with state, asks and joins on Ray while it kills and suspends the app's processes at random.

With `--hosts`, it also deploys, drains nodes, partitions and kills hosts, and kills the driver, which has a standby.
The journal is then on Redis or NATS, and the load comes from a `connect` client.

Every tenth session also has a large state, large messages and blobs, which the journal stores as deltas and chunks.
The client computes the expected result of every run and the expected state of every session, and exits with status 1 on
any difference.
"""

import argparse
import asyncio
import contextlib
import logging
import sqlite3
import statistics
import sys
import time
from collections import Counter
from pathlib import Path

from chaos_app import APP_NAME, build_app
from chaos_injector import FaultInjector
from chaos_load import HANG_TIMEOUT_SECONDS, ChaosLoad
from chaos_schedule import generate_faults
from hosts import RemoteHosts, get_remote_hosts, run_on_head
from raybus import System, connect
from raybus.actors.journal.sqlite.reader import SqliteReader
from raybus.actors.protocol.records import list_events
from scratch import create_scratch_directory

MAX_RECOVERY_SECONDS = 1.5
"""The limit on an agent's median recovery time, and on any other agent's turn during that recovery."""
PROGRESS_INTERVAL_SECONDS = 30
KEEP_SECONDS = 60
"""The retention of ended runs on several hosts, which bounds the journal server's memory."""


def count_stored_values(journal: Path) -> Counter[str]:
    """Count the state deltas, message deltas and blobs in the directory `journal` of a stopped app."""
    counts = Counter[str]()
    for path in journal.glob("*.db"):
        with contextlib.closing(sqlite3.connect(path)) as db:
            query = "SELECT count(*) FROM cells WHERE kind = 'version' AND key NOT GLOB '* 0'"
            counts["state deltas"] += db.execute(query).fetchone()[0]
            records = SqliteReader(db, path).iter_numbered_records("1 ORDER BY seq", ())
            counts["message deltas"] += sum(bool(event.delta) for _, record in records for event in list_events(record))
            counts["blobs"] += db.execute("SELECT count(DISTINCT blob) FROM blob_chunks").fetchone()[0]
    return counts


def print_row(name: str, value: object) -> None:
    print(f"{name:40}{value}", flush=True)


async def print_progress(load: ChaosLoad, injector: FaultInjector) -> None:
    for interval_count in range(1, sys.maxsize):
        await asyncio.sleep(PROGRESS_INTERVAL_SECONDS)
        counts = f"{load.finished_count:,} runs, {injector.fault_counts.total()} faults"
        print_row(
            f"after {interval_count * PROGRESS_INTERVAL_SECONDS} s", f"{counts}, {load.violation_count} violations"
        )


def report_recoveries(load: ChaosLoad, injector: FaultInjector, *, is_timed: bool) -> None:
    timings = {
        "kill to next committed turn": injector.recovery_seconds,
        "slowest other turn meanwhile": injector.other_turn_seconds,
    }
    for name, seconds in timings.items():
        print_row(name, f"p50 {statistics.median(seconds):.2f} s, max {max(seconds):.2f} s, over {len(seconds)} kills")
    if is_timed and statistics.median(injector.recovery_seconds) > MAX_RECOVERY_SECONDS:
        load.add_violation(f"Agents took over {MAX_RECOVERY_SECONDS} s to recover.")
    if is_timed and max(injector.other_turn_seconds) > MAX_RECOVERY_SECONDS:
        load.add_violation(f"Another agent stalled for over {MAX_RECOVERY_SECONDS} s during a restart.")


async def run_trial(system: System, hosts: RemoteHosts | None, options: argparse.Namespace) -> ChaosLoad:
    """Run the load and the faults, and print the figures, also after an error or Ctrl-C."""
    load = ChaosLoad(system, options.runs)
    injector = FaultInjector(system, load, hosts)
    faults = generate_faults(options.seed, options.faults, has_hosts=hosts is not None)
    started_at, progress_task = time.monotonic(), asyncio.create_task(print_progress(load, injector))
    try:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(load.run_orders())
            tasks.create_task(injector.inject_faults(faults, tasks))
    except* TimeoutError as errors:
        load.add_violation(f"Timed out: {errors.exceptions!r}. Supervision tree: {await system.get_tree()}")
    finally:
        progress_task.cancel()
        print_row("runs ended", f"{load.finished_count:,} of {options.runs:,} in {time.monotonic() - started_at:.0f} s")
        print_row("longest time without a result", f"{load.max_stall_seconds:.1f} s")
        for label, count in sorted(injector.fault_counts.items()):
            print_row(label, count)
        if hosts:
            print_row("deploys that had to be repeated", injector.interrupted_deploy_count)
            print_row("versions that produced results", len(load.versions))
    await load.check_final_state()
    if injector.recovery_seconds:
        report_recoveries(load, injector, is_timed=options.timed)
    return load


async def main(options: argparse.Namespace, hosts: RemoteHosts | None) -> int:
    if hosts:
        await hosts.start_app(options.journal)
        async with connect(APP_NAME) as system:
            # Overlapping outages can exceed the 30 s after which a call raises, which would end the load.
            system._client.response_timeout = HANG_TIMEOUT_SECONDS
            load = await run_trial(system, hosts, options)
    else:
        with create_scratch_directory() as journal:
            async with build_app(options.shards, None).start(journal) as system:
                load = await run_trial(system, None, options)
                print_row("restarts", len(await system.restarts()))
            for name, count in count_stored_values(journal).items():
                print_row(f"{name} in the journal", f"{count:,}")
                if not count:
                    load.add_violation(f"The journal has no {name}. Raise --runs.")
    print_row("violations", load.violation_count)
    for violation in load.violations:
        print(violation, file=sys.stderr)
    return 1 if load.violation_count else 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=100_000)
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--shards", type=int, default=1)
    parser.add_argument("--hosts", type=int, default=1, help="1, or at least 3: a head, a driver and a standby")
    parser.add_argument("--journal", choices=("redis", "nats"), default="redis", help="the server for several hosts")
    parser.add_argument("--untimed", dest="timed", action="store_false", help="do not count slowness as a violation")
    parser.add_argument("--verbose", action="store_true", help="log every restart")
    arguments = parser.parse_args()
    logging.basicConfig(level="WARNING" if arguments.verbose else "ERROR", format="%(asctime)s %(message)s")
    if arguments.hosts != 1 and arguments.hosts < 3:
        parser.error(f"--hosts must be 1 or at least 3, got {arguments.hosts}.")
    remote_hosts = get_remote_hosts()
    if arguments.hosts > 1 and not remote_hosts:
        sys.exit(run_on_head(arguments.hosts, "chaos_app", arguments.shards, KEEP_SECONDS))
    sys.exit(asyncio.run(main(arguments, remote_hosts)))
