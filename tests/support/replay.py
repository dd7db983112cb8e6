"""Helpers for the tests of replay."""

import asyncio

from raybus import Agent, Context, on
from tests.apps.basic import Out, Start
from tests.support.systems import start_system


class PaymentProvider:
    """Drops a charge whose idempotency key it has seen, and returns the first receipt for that key."""

    def __init__(self):
        self._subjects_by_key = {}

    @property
    def charges(self):
        return list(self._subjects_by_key.values())

    def charge(self, key, subject):
        return f"receipt:{self._subjects_by_key.setdefault(key, subject)}"


async def yield_to_loop(pass_count):
    for _ in range(pass_count):
        await asyncio.sleep(0)


def make_worker(handle, *, fail_first_attempt=True):
    """Return an agent that awaits `handle(ctx)` and outputs the text that it returns."""

    class Worker(Agent):
        @on
        async def work(self, message: Start, ctx: Context) -> Out | None:
            text = await handle(ctx)
            if fail_first_attempt and ctx.attempt == 1:
                raise ConnectionError("The first attempt fails.")
            return None if text is None else Out(text=text)

    return Worker


async def run_with_retry(handle, *, fail_first_attempt=True):
    async with start_system(make_worker(handle, fail_first_attempt=fail_first_attempt).options(retries=1)) as system:
        return await system.run(Start(), check=False)
