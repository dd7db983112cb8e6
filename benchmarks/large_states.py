"""Measures what large states cost: `memory` for many sessions, `writes` to the journal, and CPU for a `history`."""

import argparse
import asyncio
import gc
import sqlite3
import statistics
import time
from contextlib import closing
from pathlib import Path

import psutil

from harness import check_answer
from raybus import Agent, App, Context, Limits, Message, State, on, testing
from scratch import create_scratch_directory
from texts import derive_text, generate_words
from workloads import ENTRY_BYTES, Entry, append_exchange


class Exchange(Message):
    entry_count: int


class Appended(Message):
    total_count: int


class Conversation(State):
    entries: list[Entry] = []


class Chat(Agent):
    @on
    async def append(self, exchange: Exchange, conversation: Conversation) -> Appended:
        entries = conversation.entries
        question = derive_text(entries[-1].content) if entries else generate_words(ENTRY_BYTES)
        return Appended(total_count=append_exchange(entries, question, exchange.entry_count))


def list_workers() -> list[psutil.Process]:
    """Return the Ray actors that this process has started: the broker, the replica and the supervisor."""
    return [process for process in psutil.Process().children(recursive=True) if process.name().startswith("ray::Work")]


async def run_turns(system, session: int, entry_count: int, turn_numbers: range) -> None:
    for turn_number in turn_numbers:
        result = await system.run(Exchange(entry_count=entry_count), session=str(session))
        check_answer(result.output.total_count, entry_count + 2 * (turn_number + 1))


async def measure_memory(session_count: int, directory: Path) -> None:
    """Create sessions of 100 KB. Every tenth gets a second turn, which decodes its items into the cache."""
    async with App("memory", Chat, outputs=[Appended]).start(directory) as system:
        sessions = iter(range(session_count))

        async def create_sessions() -> None:
            for session in sessions:
                await run_turns(system, session, 50, range(1 if session % 10 else 2))

        await asyncio.gather(*(create_sessions() for _ in range(256)))
        statuses = [Path(f"/proc/{process.pid}/status").read_text() for process in list_workers()]
        peaks = sorted((int(status.split("VmHWM:")[1].split()[0]) // 1024 for status in statuses), reverse=True)
        print(f"{session_count:,} sessions of 100 KB: peak resident MiB of each process {peaks}")


async def measure_writes(session_count: int, directory: Path) -> None:
    """Run turns that add 4 KB to states of 5 MB, too few for a snapshot, which adds half of that, amortized."""
    entry_count, turn_count = 5_000_000 // ENTRY_BYTES, 100

    def count_bytes() -> tuple[int, int]:
        (wal_path,) = directory.rglob("*-wal")
        with closing(sqlite3.connect(f"file:{str(wal_path).removesuffix('-wal')}?mode=ro", uri=True)) as db:
            (stored_bytes,) = db.execute(
                "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
            ).fetchone()
        stored_bytes += sum(path.stat().st_size for path in directory.rglob("*.large/*"))
        return stored_bytes, sum(process.io_counters().write_bytes for process in list_workers())

    async with App("writes", Chat, outputs=[Appended]).start(directory) as system:
        counts = []
        for turn_numbers in (range(20), range(20, 20 + turn_count)):
            await asyncio.gather(
                *(run_turns(system, index, entry_count, turn_numbers) for index in range(session_count))
            )
            counts.append(count_bytes())
        stored, written = (
            (after - before) // (session_count * turn_count) for before, after in zip(*counts, strict=True)
        )
        print(f"A turn that adds {2 * ENTRY_BYTES:,} bytes stores {stored:,}, and writes {written:,} to the disk")


async def measure_history(message_count: int, directory: Path) -> None:
    """Compare `llm.run` with Pydantic AI alone, on a model that takes no time."""
    import pydantic_ai
    from pydantic_ai import messages as parts
    from pydantic_ai.models.function import FunctionModel

    from raybus import llm

    async def respond(messages, info) -> parts.ModelResponse:
        return parts.ModelResponse([parts.TextPart(str(len(messages)))], usage=pydantic_ai.RequestUsage(input_tokens=1))

    agent, adapter = pydantic_ai.Agent(FunctionModel(respond)), parts.ModelMessagesTypeAdapter
    initial_messages = [
        parts.ModelResponse([parts.TextPart(text)]) if index % 2 else parts.ModelRequest([parts.UserPromptPart(text)])
        for index, text in enumerate(generate_words(1_500, seed) for seed in range(message_count))
    ]
    messages, encoded = initial_messages, adapter.dump_json(initial_messages)

    class Transcript(State):
        history: llm.History = llm.History()

    class Assistant(Agent):
        @on
        async def reply(self, exchange: Exchange, transcript: Transcript, ctx: Context) -> Appended:
            if not transcript.history.entries:
                transcript.history.messages = initial_messages
            result = await llm.run(ctx, agent, "Go on.", history=transcript.history, stream=False)
            return Appended(total_count=int(result.output))

    async def run_in_memory() -> int:
        nonlocal messages
        result = await agent.run("Go on.", message_history=messages)
        messages = result.all_messages()
        return int(result.output)

    async def run_from_json() -> int:
        nonlocal encoded
        result = await agent.run("Go on.", message_history=adapter.validate_json(encoded))
        encoded = result.all_messages_json()
        return int(result.output)

    async def run_on_raybus() -> int:
        return (await system.run(Exchange(entry_count=0), session="chat")).output.total_count

    seconds = {run_in_memory: [], run_from_json: [], run_on_raybus: []}
    gc.set_threshold(50_000)  # As in a replica.
    async with testing.start(App("history", Assistant, outputs=[Appended], limits=Limits(max_tokens=10**9))) as system:
        for turn_number in range(13):
            for run_turn, samples in seconds.items():
                started_at = time.process_time()
                check_answer(await run_turn(), message_count + 2 * turn_number + 1)
                samples.append(time.process_time() - started_at)
    medians = (f"{run.__name__} {statistics.median(samples[2:]) * 1000:.1f}" for run, samples in seconds.items())
    print(f"Milliseconds of CPU for a turn on {len(encoded) / 1e6:.1f} MB: {', '.join(medians)}")


MEASUREMENTS = {"memory": measure_memory, "writes": measure_writes, "history": measure_history}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measurement", choices=MEASUREMENTS)
    parser.add_argument("count", type=int, help="the number of sessions or, for history, an even number of messages")
    arguments = parser.parse_args()
    with create_scratch_directory() as scratch_directory:
        asyncio.run(MEASUREMENTS[arguments.measurement](arguments.count, scratch_directory))
