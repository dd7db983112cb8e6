"""raybus running the Pydantic AI chat with `llm.run`, and streaming its chunks to the caller."""

from pathlib import Path

from raybus import Agent, App, Context, Message, State, llm, on
from systems.pydantic_ai import build_assistant
from systems.raybus_streaming import start_streaming_app
from workloads import CHAT_EXCHANGE_COUNT, Workload


class Question(Message):
    text: str


class Answer(Message):
    text: str


class ChatState(State):
    history: llm.History = llm.History()


class Assistant(Agent):
    def __init__(self) -> None:
        self.assistant = build_assistant()

    @on
    async def answer(self, question: Question, state: ChatState, ctx: Context) -> Answer:
        result = await llm.run(ctx, self.assistant, question.text, history=state.history)
        state.history.trim(CHAT_EXCHANGE_COUNT)
        return Answer(text=result.output)


def start_chat(workload: Workload, directory: Path):
    return start_streaming_app(App("bench", Assistant, outputs=[Answer]), Question, workload, directory)
