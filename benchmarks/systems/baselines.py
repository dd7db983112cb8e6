"""Baselines without a framework or durability: one Ray call per event, and asyncio queues as the upper bound."""

import asyncio
import contextlib
from pathlib import Path

from pydantic import BaseModel

from harness import ReplyTracker, SystemUnderTest
from workloads import Workload


class Job(BaseModel):
    id: int = 0
    n: int
    text: str


@contextlib.asynccontextmanager
async def start_ray_actors(workload: Workload, directory: Path):
    import ray

    from raybus.cluster.bootstrap.ray_connection import connect_to_ray

    class Forwarder:
        async def increment(self, job: dict) -> dict:
            if workload.wait_seconds:
                await asyncio.sleep(workload.wait_seconds)
            return {"n": job["n"] + 1, "text": job["text"]}

    with connect_to_ray(None):
        actor_class = ray.remote(num_cpus=0, enable_task_events=False)(Forwarder)
        agents, texts = [actor_class.remote() for _ in range(workload.turns)], workload.iterate_texts()

        async def run(session: str, n: int) -> int:
            job = {"n": n, "text": next(texts)}
            for agent in agents:  # Ray passes each result directly to the next actor.
                job = agent.increment.remote(job)
            return (await job)["n"]

        await run("", 0)
        yield SystemUnderTest(run, max_in_flight=256)
        for agent in agents:
            ray.kill(agent)


@contextlib.asynccontextmanager
async def start_asyncio_queues(workload: Workload, directory: Path):
    reply_tracker, texts = ReplyTracker(), workload.iterate_texts()
    queues = [asyncio.Queue() for _ in range(workload.turns)]

    async def forward_jobs(inbox: asyncio.Queue, send) -> None:
        while job := await inbox.get():
            send(Job(id=job.id, n=job.n + 1, text=job.text))

    async def run(session: str, n: int) -> int:
        run_id, answer = reply_tracker.register_run()
        queues[0].put_nowait(Job(id=run_id, n=n, text=next(texts)))
        return await answer

    senders = [*(queue.put_nowait for queue in queues[1:]), lambda job: reply_tracker.record_reply(job.id, job.n)]
    async with asyncio.TaskGroup() as tasks:
        for queue, send in zip(queues, senders, strict=True):
            tasks.create_task(forward_jobs(queue, send))
        yield SystemUnderTest(run)
        for queue in queues:
            queue.put_nowait(None)
