"""raybus passing a `Blob` along a pipeline. With one agent, this is the cost of storing it."""

import contextlib
import itertools
import types
from pathlib import Path

from harness import SystemUnderTest, check_answer
from raybus import Agent, App, Blob, Message, on
from texts import generate_words
from workloads import BLOB_BYTES, Workload


class Document(Message):
    n: int
    file: Blob


def _build_agent(input_type, output_type):
    class Forwarder(Agent):
        @on
        async def work(self, document: input_type) -> output_type:
            return output_type(n=document.n + document.file.size, file=document.file)

    return Forwarder.options(name=input_type.__topic__)


@contextlib.asynccontextmanager
async def start_blob_pipeline(workload: Workload, directory: Path):
    message_types = [Document, *(types.new_class(f"Stage{index}", (Document,)) for index in range(workload.turns))]
    agents = itertools.starmap(_build_agent, itertools.pairwise(message_types))
    # Blobs are stored by content, so each one starts with its own serial number.
    content = generate_words(BLOB_BYTES - 8).encode()
    contents = (serial_number.to_bytes(8) + content for serial_number in itertools.count())
    async with App("bench", *agents, outputs=[message_types[-1]]).start(directory) as system:

        async def run(session: str, n: int) -> int:
            return (await system.run(Document(n=n, file=Blob.from_bytes(next(contents))))).output.n

        data = next(contents)
        output = (await system.run(Document(n=0, file=Blob.from_bytes(data)))).output
        check_answer(await output.file.read_bytes() == data, True)
        yield SystemUnderTest(run, run_count=1)
