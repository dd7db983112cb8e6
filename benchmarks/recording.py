"""Measures the CPU time that recording step arguments adds. The broker and the replicas run in this process."""

import argparse
import asyncio
import contextlib
import statistics
import time

from raybus import Agent, App, Chunk, Context, Message, on, testing
from scratch import create_scratch_directory
from systems.raybus_chat import Answer, Assistant, Question
from workloads import WORKLOADS, parse_chat_reply

CHAT_COUNT = 4
STEP_RUN_COUNT = 500


class Number(Message):
    n: int


class Sum(Message):
    n: int


async def increment(n: int) -> int:
    return n + 1


class Adder(Agent):
    @on
    async def add(self, number: Number, ctx: Context) -> Sum:
        return Sum(n=await ctx.step("add", increment, number.n))


async def run_chats(system, round_index: int, texts) -> int:
    """Add one exchange to each chat of the `chat` workload, and return the number of turns."""

    async def run_chat(session: str) -> None:
        run = await system.publish(Question(text=next(texts)), session)
        reply = parse_chat_reply([item.text async for item in run.stream() if isinstance(item, Chunk)])
        assert reply == WORKLOADS["chat"].get_expected_answer(round_index), reply

    await asyncio.gather(*(run_chat(f"chat-{index}") for index in range(CHAT_COUNT)))
    return CHAT_COUNT


async def run_steps(system, round_index: int, texts) -> int:
    sums = [result.output.n async for result in system.map(Number(n=n) for n in range(STEP_RUN_COUNT))]
    assert sums == list(range(1, STEP_RUN_COUNT + 1))
    return STEP_RUN_COUNT


async def compare_settings(name: str, run_round, round_count: int) -> None:
    """Alternate rounds with and without recording, and print the median CPU time of a turn."""
    warmup_count, texts = WORKLOADS["chat"].warmup_run_count, WORKLOADS["chat"].iterate_texts()
    seconds: dict[bool, list[float]] = {False: [], True: []}
    async with contextlib.AsyncExitStack() as stack:
        systems = {}
        for is_recording in seconds:
            app = App("recording", Assistant, Adder, outputs=[Answer, Sum], record_arguments=is_recording)
            directory = stack.enter_context(create_scratch_directory())
            systems[is_recording] = await stack.enter_async_context(testing.start(app, journal=directory))
        for round_index in range(warmup_count + round_count):
            for is_recording in (False, True) if round_index % 2 else (True, False):
                started_at = time.process_time()
                turn_count = await run_round(systems[is_recording], round_index, texts)
                seconds[is_recording].append((time.process_time() - started_at) / turn_count)
        for is_recording, system in systems.items():
            steps = await (await system.runs(limit=1))[0].list_steps()
            assert {step.arguments is not None for step in steps} == {is_recording}
    hashed, recorded = (statistics.median(seconds[is_recording][warmup_count:]) for is_recording in (False, True))
    print(f"{name:<12}{hashed * 1e6:>14,.0f}{recorded * 1e6:>14,.0f}{recorded / hashed - 1:>10.1%}", flush=True)


async def main(round_count: int) -> None:
    print(f"{'µs a turn':<12}{'hashes only':>14}{'recorded':>14}{'added':>10}")
    await compare_settings("chat", run_chats, round_count)
    await compare_settings("one step", run_steps, round_count)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=40)
    asyncio.run(main(parser.parse_args().rounds))
