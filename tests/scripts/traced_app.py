"""A run through three actors, of which the middle one kills itself on its first attempt."""

import asyncio
import os
import signal
import sys
from urllib.request import urlopen

from opentelemetry import trace

from raybus import Agent, App, Context, Message, on


class Order(Message):
    secret: str


class Picked(Message):
    pass


class Packed(Message):
    pass


class Sent(Message):
    pass


def work(name):
    with trace.get_tracer("shop").start_as_current_span(name):
        pass


class Picker(Agent):
    @on
    async def pick(self, order: Order, ctx: Context) -> Picked:
        work("pick")
        ctx.spend(7)
        return Picked()


class Packer(Agent):
    @on
    async def pack(self, picked: Picked, ctx: Context) -> Packed:
        work(f"pack {ctx.attempt}")
        if ctx.attempt == 1:
            trace.get_tracer_provider().force_flush()
            os.kill(os.getpid(), signal.SIGKILL)
        return Packed()


class Sender(Agent):
    @on
    def send(self, packed: Packed) -> Sent:
        work("post")
        return Sent()


async def main():
    async with App("shop", Picker, Packer, Sender, outputs=[Sent]).start() as system:
        await system.run(Order(secret="hunter2"))
        if port := os.environ.get("OTEL_EXPORTER_PROMETHEUS_PORT"):
            with urlopen(f"http://localhost:{port}/metrics") as response:
                print(response.read().decode())
        if "kill-broker" in sys.argv:
            os.kill((await system._deployment.get_tree()).children[0].pid, signal.SIGKILL)
            await system.runs()


asyncio.run(main())
