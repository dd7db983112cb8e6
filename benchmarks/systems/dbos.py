"""DBOS on its default SQLite database: workflows whose steps are each recorded."""

import asyncio
import contextlib
from pathlib import Path

from dbos import DBOS
from pydantic import BaseModel

from harness import SystemUnderTest
from texts import derive_text
from workloads import ASK_DEPTH, BRANCH_COUNT, SUBSCRIBER_COUNT, Workload


class Job(BaseModel):
    n: int
    text: str


@DBOS.step()
async def add_amount(job: Job, amount: int) -> Job:
    return Job(n=job.n + amount, text=job.text)


@DBOS.workflow()
async def run_pipeline(job: Job, turn_count: int) -> int:
    for _ in range(turn_count):
        job = await add_amount(job, 1)
    return job.n


@DBOS.step()
async def write_document(job: Job) -> Job:
    return Job(n=job.n + len(job.text), text=derive_text(job.text))


@DBOS.workflow()
async def run_documents(job: Job, turn_count: int) -> int:
    for _ in range(turn_count):
        job = await write_document(job)
    return job.n


@DBOS.workflow()
async def run_fan_out(job: Job, amounts: list[int]) -> int:
    return sum(result.n for result in await asyncio.gather(*(add_amount(job, amount) for amount in amounts)))


@DBOS.workflow()
async def run_nested(job: Job, depth: int) -> int:
    return (await run_nested(job, depth - 1) if depth else job.n) + 1


@contextlib.asynccontextmanager
async def start_workflows(workload: Workload, directory: Path):
    DBOS(config={"name": "bench", "system_database_url": f"sqlite:///{directory}/dbos.db", "log_level": "ERROR"})
    DBOS.launch()
    workflow, argument = {
        "broadcast": (run_fan_out, [0] * SUBSCRIBER_COUNT),
        "fanout": (run_fan_out, list(range(BRANCH_COUNT))),
        "documents": (run_documents, workload.turns),
        "asks": (run_nested, ASK_DEPTH),
    }.get(workload.shape, (run_pipeline, workload.turns))
    texts = workload.iterate_texts()
    yield SystemUnderTest(
        lambda session, n: workflow(Job(n=n, text=next(texts)), argument),
        max_in_flight=8 if workload.shape == "fanout" else 16,
    )
    await asyncio.to_thread(DBOS.destroy)
