"""The caller of the streaming chat, for each raybus adapter that serves one."""

import contextlib
from pathlib import Path

from harness import SystemUnderTest
from raybus import App, Chunk, Message
from workloads import Workload, parse_chat_reply


@contextlib.asynccontextmanager
async def start_streaming_app(app: App, question_type: type[Message], workload: Workload, directory: Path):
    """Start `app`. Each run publishes a `question_type`, and reads the chunks of its reply."""
    texts = workload.iterate_texts()
    async with app.start(directory) as system:

        async def run(session: str, n: int) -> int:
            handle = await system.publish(question_type(text=next(texts)), session)
            return parse_chat_reply([item.text async for item in handle.stream() if isinstance(item, Chunk)])

        yield SystemUnderTest(run)
