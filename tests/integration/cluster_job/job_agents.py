"""The agents of the cluster job. A host receives this module only through the job's working directory."""

import asyncio
import os
import socket

import ray

from raybus import Agent, Message, State, on


class Parcel(Message):
    number: int


class Sorted(Message):
    number: int
    host: str


class Receipt(Message):
    count: int
    total: int
    hosts: list[str]


class Totals(State):
    count: int = 0
    total: int = 0


class Bounce(Message):
    count: int


class Hang(Message): ...


class Block(Message):
    until_generation: int


class Task(Message): ...


class Probe(Message): ...


class HostInfo(Message):
    host: str
    generation: int = 0
    resources: dict[str, float] = {}
    color: str = ""


class Sorter(Agent):
    def __init__(self, generation: int) -> None:
        self.generation = generation

    @on
    async def sort(self, parcel: Parcel) -> Sorted:
        await asyncio.sleep(0.05)
        return Sorted(number=parcel.number, host=socket.gethostname())

    @on
    async def record_parcel(self, parcel: Sorted, totals: Totals) -> Receipt:
        totals.count += 1
        totals.total += parcel.number
        await asyncio.sleep(0.05)
        return Receipt(count=totals.count, total=totals.total, hosts=[parcel.host, socket.gethostname()])

    @on
    async def republish(self, bounce: Bounce) -> Bounce:
        await asyncio.sleep(0.05)
        return Bounce(count=bounce.count + 1)

    @on
    async def hang_forever(self, hang: Hang) -> None:
        await asyncio.Event().wait()

    @on
    async def block_until_generation(self, block: Block) -> HostInfo:
        if self.generation < block.until_generation:
            await asyncio.Event().wait()
        return HostInfo(host=socket.gethostname(), generation=self.generation)


class ScalingWorker(Agent):
    @on
    async def work(self, task: Task) -> HostInfo:
        await asyncio.sleep(0.1)
        return HostInfo(host=socket.gethostname())


class Prober(Agent):
    @on
    async def describe_environment(self, probe: Probe) -> HostInfo:
        resources = ray.get_runtime_context().get_assigned_resources()
        return HostInfo(host=socket.gethostname(), resources=resources, color=os.environ["COLOR"])
