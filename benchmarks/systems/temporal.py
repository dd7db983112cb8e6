"""Temporal's development server on a synced SQLite file: a workflow with an activity for each agent."""

import contextlib
import itertools
from datetime import timedelta
from pathlib import Path

from pydantic import BaseModel
from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.contrib.pydantic import pydantic_data_converter
from temporalio.worker import PollerBehaviorAutoscaling, Worker
from temporalio.worker.workflow_sandbox import SandboxedWorkflowRunner, SandboxRestrictions

from harness import SystemUnderTest
from servers import find_free_port, run_server
from texts import derive_text
from workloads import Workload

_TASK_QUEUE = "bench"


class Job(BaseModel):
    n: int
    text: str


@activity.defn
async def increment(job: Job) -> Job:
    return Job(n=job.n + 1, text=job.text)


@activity.defn
async def write_document(job: Job) -> Job:
    return Job(n=job.n + len(job.text), text=derive_text(job.text))


@workflow.defn
class Pipeline:
    @workflow.run
    async def run(self, job: Job, shape: str, turn_count: int, is_local: bool) -> Job:
        execute = workflow.execute_local_activity if is_local else workflow.execute_activity
        step = write_document if shape == "documents" else increment
        for _ in range(turn_count):
            job = await execute(step, job, start_to_close_timeout=timedelta(seconds=5))
        return job


@contextlib.asynccontextmanager
async def _start_worker(workload: Workload, directory: Path, is_local: bool):
    port, workflow_ids, texts = find_free_port(), itertools.count(), workload.iterate_texts()
    command = ("temporal", "server", "start-dev", "--headless", "--ip", "127.0.0.1", "--port", port)
    storage_options = (
        *("--db-filename", directory / "temporal.db"),
        *("--sqlite-pragma", "journal_mode=wal", "--sqlite-pragma", "synchronous=full"),
    )
    # One partition saves forwarding tasks to the partitions that the single worker polls.
    partition_options = (
        *("--dynamic-config-value", "matching.numTaskqueueReadPartitions=1"),
        *("--dynamic-config-value", "matching.numTaskqueueWritePartitions=1"),
    )
    # Passing modules through the sandbox saves importing them again for each workflow.
    runner = SandboxedWorkflowRunner(restrictions=SandboxRestrictions.default.with_passthrough_all_modules())
    async with run_server(*command, *storage_options, *partition_options, port=port):
        client = await Client.connect(f"127.0.0.1:{port}", data_converter=pydantic_data_converter)

        async def run(session: str, n: int) -> int:
            result = await client.execute_workflow(
                Pipeline.run,
                args=(Job(n=n, text=next(texts)), workload.shape, workload.turns, is_local),
                id=str(next(workflow_ids)),
                task_queue=_TASK_QUEUE,
                request_eager_start=True,
            )
            return result.n

        async with Worker(
            client,
            task_queue=_TASK_QUEUE,
            workflows=[Pipeline],
            activities=[increment, write_document],
            workflow_runner=runner,
            workflow_task_poller_behavior=PollerBehaviorAutoscaling(),
            activity_task_poller_behavior=PollerBehaviorAutoscaling(),
        ):
            await run("", 0)
            yield SystemUnderTest(run, max_in_flight=64 if is_local else 16, run_count=1)


def start_with_activities(workload: Workload, directory: Path):
    return _start_worker(workload, directory, is_local=False)


def start_with_local_activities(workload: Workload, directory: Path):
    """Local activities run in the workflow's worker, and their results are stored together when its task ends."""
    return _start_worker(workload, directory, is_local=True)
