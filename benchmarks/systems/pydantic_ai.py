"""Plain Pydantic AI: a streaming chat with a scripted model and a tool. Its history is in memory."""

import collections
import contextlib
import json
from pathlib import Path

from pydantic_ai import Agent
from pydantic_ai.messages import PartDeltaEvent, PartStartEvent, TextPart, TextPartDelta, ToolReturnPart, UserPromptPart
from pydantic_ai.models.function import DeltaToolCall, FunctionModel

from harness import SystemUnderTest
from workloads import CHAT_EXCHANGE_COUNT, Workload, parse_chat_reply, split_chat_reply


async def _stream_response(messages, info):
    prompts = [part.content for message in messages for part in message.parts if isinstance(part, UserPromptPart)]
    if isinstance(last_part := messages[-1].parts[-1], ToolReturnPart):
        for chunk in split_chat_reply(prompts[-1], last_part.content):
            yield chunk
    else:
        yield {0: DeltaToolCall("double_number", json.dumps({"number": len(prompts)}))}


async def double_number(number: int) -> int:
    """Return twice the number."""
    return 2 * number


def build_assistant() -> Agent:
    return Agent(FunctionModel(stream_function=_stream_response), name="assistant", tools=[double_number])


@contextlib.asynccontextmanager
async def start_chat(workload: Workload, directory: Path):
    assistant, texts = build_assistant(), workload.iterate_texts()
    exchanges = collections.defaultdict(lambda: collections.deque(maxlen=CHAT_EXCHANGE_COUNT))

    async def run(session: str, n: int) -> int:
        chunks = []

        async def collect_chunks(context, events) -> None:
            async for event in events:
                if isinstance(event, PartDeltaEvent) and isinstance(event.delta, TextPartDelta):
                    chunks.append(event.delta.content_delta)
                elif isinstance(event, PartStartEvent) and isinstance(event.part, TextPart):
                    chunks.append(event.part.content)

        history = [message for exchange in exchanges[session] for message in exchange]
        result = await assistant.run(next(texts), message_history=history, event_stream_handler=collect_chunks)
        exchanges[session].append(result.new_messages())
        return parse_chat_reply(chunks)

    yield SystemUnderTest(run)
