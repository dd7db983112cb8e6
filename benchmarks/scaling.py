"""Measures how an app scales with hosts, with shards, and with the number of its agents.

The hosts are network namespaces on this machine, so that part needs root. They share its cores.
"""

import argparse
import asyncio
import itertools
import shutil
import sys
import time
import types
from pathlib import Path

import psutil

from raybus import Agent, App, Event, Limits, Message, on
from scratch import create_scratch_directory

TURN_SECONDS = 0.05
CONCURRENCY = 20
MIN_SCALING_EFFICIENCY = 0.9
MAX_START_SECONDS = 60
WARM_UP_SECONDS = 1.0


class Task(Message):
    number: int


class Done(Message):
    number: int


class Waiter(Agent):
    @on
    async def wait(self, task: Task) -> Done:
        await asyncio.sleep(TURN_SECONDS)
        return Done(number=task.number)


class Echo(Agent):
    @on
    async def echo(self, task: Task) -> Done:
        return Done(number=task.number)


def generate_tasks(seconds):
    deadline = time.monotonic() + seconds
    return (Task(number=n) for n in itertools.takewhile(lambda _: time.monotonic() < deadline, itertools.count()))


async def run_load(system, seconds, concurrency):
    """Keep `concurrency` runs in flight for `seconds`, check each answer, and return the completion times."""
    completion_times = []
    async for result in system.map(generate_tasks(seconds), concurrency=concurrency):
        assert result.one(Done).number == len(completion_times)
        completion_times.append(time.monotonic())
    return completion_times


async def measure_on_head_node(replica_count, seconds):
    app = App("hosts", Waiter.options(replicas=replica_count, concurrency=CONCURRENCY), outputs=[Done])
    async with app.start() as system:
        assert len({agent.node for agent in await system.agents()}) == replica_count
        window_start = time.monotonic() + WARM_UP_SECONDS
        completion_times = await run_load(system, WARM_UP_SECONDS + seconds, 4 * replica_count * CONCURRENCY)
    print(
        "rate",
        sum(window_start <= completed_at < window_start + seconds for completed_at in completion_times) / seconds,
    )


def benchmark_hosts(options):
    sys.path.append(str(Path(__file__).parent.parent))
    from tests.support import namespace_cluster

    if not namespace_cluster.is_supported():
        print("Not measured: hosts need root, iproute2 and Linux namespaces.")
        return False
    print(f"One replica a host, {CONCURRENCY} concurrent turns in each, {TURN_SECONDS * 1000:g} ms a turn")
    print(f"{'hosts':>6}{'turns/s':>10}{'of linear':>11}{'of ideal':>10}")
    rates_per_host = []
    with namespace_cluster.NamespaceCluster() as cluster:
        for host_count in range(1, options.hosts + 1):
            cluster.add_host(*(["--include-dashboard=false"] if host_count == 1 else []))
            shutil.copy(__file__, cluster.head.directory / "job.py")
            shutil.copy(Path(__file__).with_name("scratch.py"), cluster.head.directory)
            output = cluster.head.check_output(
                "python", "job.py", "--replicas", host_count, "--seconds", options.seconds
            )
            rates_per_host.append(float(output.rpartition("rate ")[2].split()[0]) / host_count)
            share_of_linear, share_of_ideal = (
                rates_per_host[-1] / rates_per_host[0],
                rates_per_host[-1] * TURN_SECONDS / CONCURRENCY,
            )
            print(
                f"{host_count:6}{rates_per_host[-1] * host_count:10,.0f}{share_of_linear:11.1%}{share_of_ideal:10.1%}"
            )
    return min(rates_per_host) >= MIN_SCALING_EFFICIENCY * rates_per_host[0]


async def measure_shards(shard_count, seconds, directory):
    async with App("shards", Echo, outputs=[Done], shards=shard_count).start(directory, "local") as system:
        brokers = [psutil.Process(node.pid) for node in (await system.get_tree()).children if node.kind == "broker"]

        def get_cpu_seconds():
            return sum(sum(broker.cpu_times()[:2]) for broker in brokers)

        await run_load(system, WARM_UP_SECONDS, 1000 * shard_count)
        cpu_before, started_at = get_cpu_seconds(), time.monotonic()
        turn_count = len(await run_load(system, seconds, 1000 * shard_count))
        return turn_count / (time.monotonic() - started_at), (get_cpu_seconds() - cpu_before) / turn_count


def benchmark_shards(options):
    print("Runs of one turn, 1,000 open on each shard, with the journal in a directory")
    print(f"{'shards':>6}{'turns/s':>10}{'broker µs/turn':>16}{'projected turns/s, a core for each broker':>44}")
    for shard_count in range(1, options.shards + 1):
        with create_scratch_directory() as directory:
            rate, cpu_seconds_per_turn = asyncio.run(measure_shards(shard_count, options.seconds, directory))
        print(
            f"{shard_count:6}{rate:10,.0f}{cpu_seconds_per_turn * 1e6:16.1f}{shard_count / cpu_seconds_per_turn:44,.0f}"
        )
    return True


def build_stage_agent(number):
    """Return a new agent class that handles topic `stage.{number}` and publishes the next topic."""

    @on(f"stage.{number}")
    async def step(self, event: Event) -> Event:
        return Event(topic=f"stage.{number + 1}", payload={"sum": event.payload["sum"] + number})

    return types.new_class(f"Stage{number}", (Agent,), exec_body=lambda body: body.update(step=step))


async def measure_agents(agent_count, directory):
    app = App(
        "agents",
        *map(build_stage_agent, range(agent_count)),
        outputs=[f"stage.{agent_count}"],
        limits=Limits(max_hops=agent_count),
    )
    started_at = time.monotonic()
    async with app.start(directory, "local") as system:
        ready_at = time.monotonic()
        result = await system.run(Event(topic="stage.0", payload={"sum": 0}))
        assert (result.output.payload["sum"], result.steps) == (sum(range(agent_count)), agent_count)
        finished_at = time.monotonic()
    return ready_at - started_at, finished_at - ready_at, time.monotonic() - finished_at


def benchmark_agents(options):
    with create_scratch_directory() as directory:
        start_seconds, run_seconds, stop_seconds = asyncio.run(measure_agents(options.agents, directory))
    print(f"{'agents':>6}{'start, with Ray':>17}{'a run through all':>19}{'stop':>8}")
    print(f"{options.agents:6}{start_seconds:15.1f} s{run_seconds:17.2f} s{stop_seconds:6.1f} s")
    return start_seconds < MAX_START_SECONDS


BENCHMARKS = {"hosts": benchmark_hosts, "shards": benchmark_shards, "agents": benchmark_agents}
"""Each function prints its table, and returns whether the target was met."""

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=BENCHMARKS)
    parser.add_argument("--hosts", type=int, default=4)
    parser.add_argument("--shards", type=int, default=4)
    parser.add_argument("--agents", type=int, default=100)
    parser.add_argument("--seconds", type=float, default=5, help="for each measurement of a rate")
    parser.add_argument("--replicas", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.replicas:
        sys.exit(asyncio.run(measure_on_head_node(options.replicas, options.seconds)))
    print(f"On {psutil.cpu_count()} cores")
    missed_targets = []
    for name in [options.only] if options.only else BENCHMARKS:
        print(flush=True)
        if not BENCHMARKS[name](options):
            missed_targets.append(name)
    sys.exit(f"\nTargets missed: {', '.join(missed_targets)}." if missed_targets else 0)
