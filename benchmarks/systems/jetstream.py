"""NATS JetStream with a file stream, which is written but not synced: FastStream, and hand-tuned consumers."""

import contextlib
from pathlib import Path

import nats
from nats.js.api import AckPolicy, ConsumerConfig
from pydantic import BaseModel

from harness import ReplyTracker, SystemUnderTest
from servers import run_nats_server
from workloads import Workload

_ACK_BATCH_SIZE = 512


class Job(BaseModel):
    id: int
    n: int
    text: str


@contextlib.asynccontextmanager
async def start_faststream(workload: Workload, directory: Path):
    from faststream.nats import JStream, NatsBroker

    reply_tracker, texts = ReplyTracker(), workload.iterate_texts()
    async with run_nats_server(directory) as url:
        broker, stream = NatsBroker(url, logger=None), JStream("jobs", subjects=["job.>"])

        def subscribe_stage(index: int) -> None:
            @broker.subscriber(f"job.{index}", stream=stream, durable=f"agent{index}", max_workers=64)
            @broker.publisher(f"job.{index + 1}" if index + 1 < workload.turns else "done")
            async def handle_job(job: Job) -> Job:
                return Job(id=job.id, n=job.n + 1, text=job.text)

        for index in range(workload.turns):
            subscribe_stage(index)

        @broker.subscriber("done")
        async def collect_result(job: Job) -> None:
            reply_tracker.record_reply(job.id, job.n)

        async def run(session: str, n: int) -> int:
            run_id, answer = reply_tracker.register_run()
            await broker.publish(Job(id=run_id, n=n, text=next(texts)), "job.0")
            return await answer

        await broker.start()
        yield SystemUnderTest(run, max_in_flight=256)
        await broker.stop()


@contextlib.asynccontextmanager
async def start_tuned_consumers(workload: Workload, directory: Path):
    """Start push consumers that publish without awaiting the stream's acknowledgement, and acknowledge in batches."""
    reply_tracker, texts = ReplyTracker(), workload.iterate_texts()
    async with run_nats_server(directory) as url:
        client = await nats.connect(url)
        stream = client.jetstream()
        await stream.add_stream(name="jobs", subjects=["job.>"])

        def build_handler(output_subject: str):
            message_count = 0

            async def handle_job(message) -> None:
                nonlocal message_count
                job = Job.model_validate_json(message.data)
                await client.publish(
                    output_subject, Job(id=job.id, n=job.n + 1, text=job.text).model_dump_json().encode()
                )
                message_count += 1
                if message_count % _ACK_BATCH_SIZE == 0:
                    await message.ack()

            return handle_job

        async def collect_result(message) -> None:
            job = Job.model_validate_json(message.data)
            reply_tracker.record_reply(job.id, job.n)

        for index in range(workload.turns):
            config = ConsumerConfig(ack_policy=AckPolicy.ALL, max_ack_pending=100_000, ack_wait=3_600)
            handler = build_handler(f"job.{index + 1}" if index + 1 < workload.turns else "done")
            await stream.subscribe(f"job.{index}", cb=handler, durable=f"agent{index}", config=config, manual_ack=True)
        await client.subscribe("done", cb=collect_result)

        async def run(session: str, n: int) -> int:
            run_id, answer = reply_tracker.register_run()
            await client.publish("job.0", Job(id=run_id, n=n, text=next(texts)).model_dump_json().encode())
            return await answer

        yield SystemUnderTest(run)
        await client.close()
