"""Tunes memory management in a broker or replica. Periodic garbage collection is cheaper under load than thresholds."""

import asyncio
import gc
import itertools

_COLLECTION_INTERVAL_SECONDS = 1.0
_COLLECTIONS_PER_FULL_COLLECTION = 60
_MIN_ALLOCATIONS_TO_COLLECT = 500
"""A process with fewer new objects is idle, and skips the collection."""
_MMAP_THRESHOLD_BYTES = 16 << 20


def tune_garbage_collector(*, loop_may_block: bool) -> None:
    """Switch to periodic collection. Call it on the service's event loop, after the service has started.

    With `loop_may_block`, the timer may be late, so an allocation threshold triggers collections too.
    """
    # Freeing this block raises glibc's mmap threshold to its size. Otherwise each large payload maps new pages.
    bytes(_MMAP_THRESHOLD_BYTES)
    # The objects that exist now live as long as the process, so the collector need not traverse them again.
    gc.freeze()
    gc.set_threshold(50_000 if loop_may_block else 0, 20, 20)
    loop, collection_numbers = asyncio.get_running_loop(), itertools.count(1)

    def collect_garbage() -> None:
        # A small reference cycle can retain large payloads, which an allocation threshold would not detect.
        if gc.isenabled() and gc.get_count()[0] > _MIN_ALLOCATIONS_TO_COLLECT:
            gc.collect(1 if next(collection_numbers) % _COLLECTIONS_PER_FULL_COLLECTION else 2)
        loop.call_later(_COLLECTION_INTERVAL_SECONDS, collect_garbage)

    loop.call_later(_COLLECTION_INTERVAL_SECONDS, collect_garbage)
