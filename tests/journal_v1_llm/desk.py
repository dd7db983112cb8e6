"""An app with an open `llm.run`. Under commit bbb9e52, `python -m tests.journal_v1_llm.desk DIRECTORY` wrote `stored`.

That journal stands for users' journals. If its test fails, fix raybus and leave the journal as it is.
"""

import asyncio
import sys
from dataclasses import dataclass, field
from datetime import date

import pydantic_ai
from pydantic_ai import BinaryContent, ModelRetry, RunContext, Tool, ToolReturn
from pydantic_ai.exceptions import ModelHTTPError, ModelServerError, ToolFailed
from pydantic_ai.messages import FilePart, ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.toolsets import FunctionToolset

from raybus import Agent, App, Context, Human, Message, llm, on, testing

PICTURE = BinaryContent(b"\x89PNG\xff\xfe", media_type="image/png")


class Question(Message):
    text: str


class Answer(Message):
    text: str


class Approval(Message):
    key: str


class Decision(Message):
    approved: bool


@dataclass
class CallLog:
    fails_first_request: bool = False
    calls: list[str] = field(default_factory=list)
    last_messages: list = field(default_factory=list)


def create_app(log: CallLog) -> App:
    async def respond(messages, info):
        log.calls.append("model")
        log.last_messages = messages
        if log.fails_first_request and len(log.calls) == 1:
            raise ModelHTTPError.for_category(ModelServerError, status_code=503, model_name="desk")
        if len(messages) == 1:
            calls = [ToolCallPart("look_up", {"kind": kind}) for kind in ("value", "picture", "retry", "failure")]
            return ModelResponse(parts=[FilePart(PICTURE), *calls, ToolCallPart("bank_pay", {"day": "2020-01-02"})])
        if not any(part.part_kind == "tool-call" and part.tool_name == "refund" for part in messages[-2].parts):
            return ModelResponse(parts=[ToolCallPart("refund", {})])
        return ModelResponse(parts=[TextPart(messages[-1].parts[-1].content)])

    async def look_up(kind: str) -> object:
        log.calls.append(kind)
        if kind in ("retry", "failure"):
            raise ModelRetry("Try another.") if kind == "retry" else ToolFailed("Not found.")
        return {"count": 2} if kind == "value" else ToolReturn("See it.", content=[PICTURE])

    async def pay(day: date, cents: int = 900) -> str:
        log.calls.append("pay")
        return "paid"

    def get_key(ctx: Context) -> str:
        log.calls.append("get_key")
        return ctx.key

    async def refund(run: RunContext[Context]) -> str:
        ctx = run.deps
        await ctx.ask(Approval(key=f"{ctx.key} {await ctx.once('key', get_key, ctx)}"), Decision)
        return ctx.key

    bank = FunctionToolset([Tool(pay, metadata={"raybus": "once"})]).prefixed("bank")
    agent = pydantic_ai.Agent(
        FunctionModel(respond, model_name="desk"),
        instructions="Be brief.",
        system_prompt="You work at a help desk.",
        model_settings={"max_tokens": 300, "timeout": 5},
        tools=[look_up, refund],
        toolsets=[lambda _: bank],
    )

    class Desk(Agent):
        @on
        async def answer(self, question: Question, ctx: Context) -> Answer:
            return Answer(text=(await llm.run(ctx, agent, question.text, deps=ctx, stream=False)).output)

    return App("desk", Desk, Human(Approval, Decision), outputs=[Answer])


async def write_journal(directory: str) -> None:
    log = CallLog(fails_first_request=True)
    async with testing.start(create_app(log), journal=directory) as system:
        run = await system.publish(Question(text="Refund order 1001."), id="refund")
        await system.settle()
        print(await run.status(), log.calls)


if __name__ == "__main__":
    asyncio.run(write_journal(sys.argv[1]))
