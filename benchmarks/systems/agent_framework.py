"""Microsoft Agent Framework: a workflow of executors, without checkpoints."""

import contextlib
from pathlib import Path
from typing import Never

from agent_framework import Executor, WorkflowBuilder, WorkflowContext, handler
from pydantic import BaseModel

from harness import SystemUnderTest
from workloads import Workload


class Job(BaseModel):
    n: int
    text: str


class ForwardingExecutor(Executor):
    @handler
    async def increment(self, job: Job, ctx: WorkflowContext[Job]) -> None:
        await ctx.send_message(Job(n=job.n + 1, text=job.text))


class OutputExecutor(Executor):
    @handler
    async def increment(self, job: Job, ctx: WorkflowContext[Never, Job]) -> None:
        await ctx.yield_output(Job(n=job.n + 1, text=job.text))


@contextlib.asynccontextmanager
async def start_workflow(workload: Workload, directory: Path):
    idle_workflows, texts = [], workload.iterate_texts()

    def build_workflow():
        executors = [
            *(ForwardingExecutor(id=f"n{index}") for index in range(workload.turns - 1)),
            OutputExecutor(id="last"),
        ]
        return WorkflowBuilder(start_executor=executors[0], output_from=[executors[-1]]).add_chain(executors).build()

    async def run(session: str, n: int) -> int:
        workflow = (
            idle_workflows.pop() if idle_workflows else build_workflow()
        )  # A workflow executes one run at a time.
        (output,) = (await workflow.run(Job(n=n, text=next(texts)))).get_outputs()
        idle_workflows.append(workflow)
        return output.n

    yield SystemUnderTest(run, max_in_flight=256)
