"""Waits for a condition by polling."""

import asyncio
import inspect
import time


async def wait_until(predicate, timeout=30):
    """Poll the sync or async `predicate` for up to `timeout` seconds, and return its first truthy value."""
    deadline = time.monotonic() + timeout
    while True:
        value = predicate()
        if inspect.isawaitable(value):
            value = await value
        if value:
            return value
        if time.monotonic() > deadline:
            predicate_location = getattr(predicate, "__code__", predicate)
            raise AssertionError(f"The predicate returned {value!r} after timeout={timeout}s: {predicate_location}")
        await asyncio.sleep(0.02)
