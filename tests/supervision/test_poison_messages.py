"""A poison message is isolated although a replica runs turns from every shard and each shard sees only its own."""

import asyncio

import pytest

from raybus import Agent, App, Message, on, testing


class Request(Message):
    index: int
    is_poison: bool


class Response(Message):
    index: int


@pytest.mark.parametrize("shard_count", [1, 4])
@pytest.mark.parametrize("poison_indexes", [{7}, {3, 4, 30}], ids=["one", "several"])
async def test_crashes_are_attributed_only_to_poison_messages(shard_count, poison_indexes):
    crashes = []

    class Worker(Agent):
        @on
        async def handle_request(self, request: Request) -> Response:
            if request.is_poison:
                if not crashes or crashes[-1][0] is not self:
                    crashes.append((self, asyncio.create_task(system.crash("worker"))))
                await asyncio.Event().wait()
            # Slower than a poison message, so that other turns are still running at each crash.
            await asyncio.sleep(0.02)
            return Response(index=request.index)

    async with testing.start(App("app", Worker, outputs=[Response], shards=shard_count)) as system:
        requests = [Request(index=index, is_poison=index in poison_indexes) for index in range(40)]
        results = [result async for result in system.map(requests, session=lambda request: f"user-{request.index}")]
        await asyncio.gather(*(task for _, task in crashes))
        for request, result in zip(requests, results, strict=True):
            if request.is_poison:
                assert [failure.reason for failure in result.errors] == ["crash"]
            else:
                assert (result.status, result.outputs) == ("done", [Response(index=request.index)])
