"""A client that lacks the job's classes. Each JSON line on stdin calls a method, whose result is a line on stdout."""

import asyncio
import contextlib
import itertools
import json
import sys
import time
from collections import Counter

import msgspec

from raybus import Agent, Event, Limits, connect, on

SESSION_COUNT = 12
TURN_TIMEOUT_SECONDS = 1.5


class ExtraAgent(Agent):
    @on("parcel")
    async def check(self, event: Event) -> None:
        await asyncio.sleep(0.05)


def walk_tree(node):
    yield node
    for child in node.children:
        yield from walk_tree(child)


class RemoteClient:
    def __init__(self, system):
        self.system = system
        self.runs = {}
        self._load_ids = itertools.count()

    async def publish(self, topic, payload):
        run = await self.system.publish(Event(topic=topic, payload=payload))
        self.runs[run.id] = run
        return run.id

    async def get_output(self, run_id):
        return (await self.runs.pop(run_id).result()).output.payload

    async def count_runs(self):
        return len(await self.system.runs())

    async def count_busy_turns(self):
        return sum(
            mailbox_stats.busy
            for shard_stats in await self.system.get_shard_stats()
            for mailbox_stats in shard_stats.mailboxes.values()
        )

    async def get_node_ids(self, name):
        """Return the node of each running process of this name."""
        return [
            node.node
            for node in walk_tree(await self.system.get_tree())
            if (node.name, node.status) == (name, "running")
        ]

    async def get_restarts(self):
        return msgspec.to_builtins(await self.system.restarts())

    async def add_extra_agent(self, options):
        await self.system.add(ExtraAgent.options(**options))

    async def start_adding_extra_agent(self, options):
        self._add_task = asyncio.create_task(self.add_extra_agent(options))

    async def finish_adding_extra_agent(self):
        await self._add_task

    async def remove(self, name):
        await self.system.remove(name)

    async def scale(self, name, replicas):
        await self.system.scale(name, tuple(replicas))

    async def start_tasks(self, count):
        async def run_tasks():
            results = self.system.map(Event(topic="task", payload={}) for _ in range(count))
            return Counter([result.status async for result in results])

        self._task_batch = asyncio.create_task(run_tasks())

    async def finish_tasks(self):
        return await self._task_batch

    async def start_load(self):
        """Start publishing parcels in several sessions, bounces that exceed `max_hops`, and hangs that time out."""
        self._is_loading, load_id = True, next(self._load_ids)
        self._stats = {
            "parcels": Counter(),
            "hosts": Counter(),
            "bounces": Counter(),
            "hangs": Counter(),
            "mismatches": [],
        }
        senders = [self._send_parcels(f"{time.time()}-{load_id}-{number}") for number in range(SESSION_COUNT)]
        senders += [self._exceed_limit("bounces", Event(topic="bounce", payload={"count": 0}), None) for _ in range(4)]
        senders += [
            self._exceed_limit("hangs", Event(topic="hang", payload={}), Limits(timeout=TURN_TIMEOUT_SECONDS))
            for _ in range(4)
        ]
        self._load_task = asyncio.gather(*senders)

    async def get_load_stats(self):
        if self._load_task.done():
            await self._load_task
        return self._stats

    async def finish_load(self):
        self._is_loading = False
        await self._load_task
        return {**self._stats, "open": len(await self.system.runs("running"))}

    async def _send_parcels(self, session):
        number = 0
        while self._is_loading:
            number += 1
            result = await self.system.run(Event(topic="parcel", payload={"number": number}), session)
            receipt = result.output.payload
            self._stats["parcels"][f"{result.steps} steps"] += 1
            self._stats["hosts"].update(receipt["hosts"])
            if (receipt["count"], receipt["total"], len(result.outputs)) != (number, number * (number + 1) // 2, 1):
                self._stats["mismatches"].append([session, number, receipt])

    async def _exceed_limit(self, stats_key, event, limits):
        while self._is_loading:
            result = await self.system.run(event, limits=limits, check=False)
            self._stats[stats_key][f"{[failure.reason for failure in result.errors]} after {result.steps}"] += 1


async def main():
    response_stream = sys.stdout
    with contextlib.redirect_stdout(sys.stderr):
        async with connect("cluster_job") as system:
            client = RemoteClient(system)
            while line := await asyncio.to_thread(sys.stdin.readline):
                method, *arguments = json.loads(line)
                try:
                    response = {"result": await getattr(client, method)(*arguments)}
                except Exception as error:
                    response = {"error": f"{type(error).__name__}: {error}"}
                print(json.dumps(response), file=response_stream, flush=True)


asyncio.run(main())
