"""Keeps the garbage collector's pauses short, and out of bursts of requests, in a process that serves the gateway."""

import asyncio
import contextlib
import gc
from collections.abc import Iterator

FULL_COLLECTION_INTERVAL_SECONDS = 10.0
_MAX_THRESHOLD = 2**31 - 1


@contextlib.contextmanager
def schedule_full_collections() -> Iterator[None]:
    """During the block, run full collections from a timer, and only over the objects that are created in it.

    A full collection takes about 200 ms for the imported modules, and 40 ms for 1,000 open streams. By default, it is
    triggered by allocations, and so when a burst of connections already delays other requests.
    """
    loop, thresholds = asyncio.get_running_loop(), gc.get_threshold()
    timer: asyncio.TimerHandle

    def collect_garbage() -> None:
        nonlocal timer
        if gc.isenabled():
            gc.collect()
        timer = loop.call_later(FULL_COLLECTION_INTERVAL_SECONDS, collect_garbage)

    timer = loop.call_later(FULL_COLLECTION_INTERVAL_SECONDS, collect_garbage)
    gc.freeze()
    gc.set_threshold(*thresholds[:2], _MAX_THRESHOLD)
    try:
        yield
    finally:
        timer.cancel()
        gc.set_threshold(*thresholds)
        gc.unfreeze()
