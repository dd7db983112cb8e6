"""A gateway's process runs full garbage collections from a timer."""

import gc
import weakref

from raybus.web import gc_scheduling
from tests.support.polling import wait_until


class Cycle:
    def __init__(self):
        self.parent = self


async def test_old_cycle_is_collected_by_the_timer_and_not_by_allocations(monkeypatch):
    monkeypatch.setattr(gc_scheduling, "FULL_COLLECTION_INTERVAL_SECONDS", 0.001)
    monkeypatch.setattr(gc, "unfreeze", lambda: None)  # The test process has frozen its own objects.
    thresholds = gc.get_threshold()
    with gc_scheduling.schedule_full_collections():
        gc.set_threshold(10, 1)
        cycle = Cycle()
        reference = weakref.ref(cycle)
        gc.collect()
        del cycle
        allocations = [[] for _ in range(100_000)]
        assert reference() is not None
        del allocations
        await wait_until(lambda: reference() is None)
    assert gc.get_threshold() == thresholds
