"""A two-turn app that tests send signals to: `python -m tests.apps.signal_target DIRECTORY run|loop|start`."""

import asyncio
import os
import sys

from raybus import Agent, App, Message, on
from tests.support.effect_log import EffectLog

RUN_ID = "interrupted"


class Request(Message): ...


class Intermediate(Message): ...


class Response(Message): ...


class Worker(Agent):
    def __init__(self, directory: str) -> None:
        self.effects = EffectLog(directory)

    async def start(self) -> None:
        self.effects.append("starting", os.getpid())
        await self.effects.wait_for_signal("may start")

    async def stop(self) -> None:
        self.effects.append("stopped")

    @on
    async def run_first_turn(self, request: Request) -> Intermediate:
        self.effects.append("first turn")
        await self.effects.wait_for_signal("may finish turn")
        return Intermediate()

    @on
    async def run_second_turn(self, intermediate: Intermediate) -> Response:
        self.effects.append("second turn")
        return Response()


def build_app(directory):
    return App("signal_target", Worker.bind(str(directory)), outputs=[Response], journal=f"{directory}/journal")


async def run_in_event_loop(app):
    app.run(Request(), id=RUN_ID)


async def run_in_context_manager(app):
    async with app.start() as system:
        await system.run(Request(), id=RUN_ID)


if __name__ == "__main__":
    app = build_app(sys.argv[1])
    if sys.argv[2] == "run":
        app.run(Request(), id=RUN_ID)
    else:
        asyncio.run({"loop": run_in_event_loop, "start": run_in_context_manager}[sys.argv[2]](app))
