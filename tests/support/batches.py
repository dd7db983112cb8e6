"""Publishes the events of a batch, and collects their results."""

import asyncio

from tests.apps.basic import Start


async def publish_all(system, numbers, session=None):
    """Publish a `Start` for each of `numbers`, in order and in one broker commit. Return the runs."""
    return await asyncio.gather(*(system.publish(Start(n=n), session=session) for n in numbers))


async def list_results(runs):
    return [await run.result(check=False) for run in runs]
