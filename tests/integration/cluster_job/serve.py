"""A job that serves until it is stopped: `serve.py GENERATION SHARD_COUNT [JOURNAL]`."""

import asyncio
import sys

from job_agents import HostInfo, Prober, Receipt, ScalingWorker, Sorter

from raybus import App


async def main(generation, shard_count, journal=None):
    app = App(
        "cluster_job",
        Sorter.options(replicas=3).bind(int(generation)),
        ScalingWorker.options(replicas=(1, 8), concurrency=1),
        Prober.options(num_cpus=0.25, resources={"probe_device": 1}, runtime_env={"env_vars": {"COLOR": "teal"}}),
        outputs=[Receipt, HostInfo],
        shards=int(shard_count),
        # The loss of a host must not count toward max_restarts.
        max_restarts=0,
    )
    async with app.start(journal) as system:
        print("The app is running.")
        await system.serve()


asyncio.run(main(*sys.argv[1:]))
