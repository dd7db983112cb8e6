"""The traceback of a tool's exception, which passes through about a hundred frames of Pydantic AI."""

import pydantic_ai

from raybus import Agent, App, Context, Message, llm, on, testing
from raybus.actors.text import summarize_traceback


class Question(Message):
    text: str


def read_moisture(depth: int) -> int:
    return read_moisture(depth + 1) if depth < 2 else {}["peppers"]


class Gardener(Agent):
    @on
    async def answer(self, question: Question, ctx: Context) -> None:
        try:
            await llm.run(ctx, pydantic_ai.Agent("test", tools=[read_moisture]), question.text)
        except KeyError as error:
            raise LookupError("no such bed") from error


async def test_traceback_keeps_all_user_frames_and_collapses_framework_frames():
    async with testing.start(App("greenhouse", Gardener)) as system:
        (failure,) = (await system.run(Question(text="Is it dry?"), check=False)).errors
    assert (failure.detail.count(", in answer\n"), failure.detail.count(", in read_moisture\n")) == (2, 3)
    assert "framework frames omitted]" in failure.detail and "KeyError: 'peppers'" in failure.detail
    assert failure.detail.count('  File "') < 20
    assert summarize_traceback(failure.detail) == "LookupError: no such bed"
