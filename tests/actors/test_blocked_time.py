"""The accounting of the time for which a replica's event loop was blocked."""

from types import SimpleNamespace

from raybus.actors.replica.timeouts import TimeoutManager


async def test_slow_scan_of_the_turns_does_not_cause_further_scans():
    now, scan_count = 0.0, 0

    class SlowTurns(dict):
        def __iter__(self):
            nonlocal now, scan_count
            now, scan_count = now + 0.5, scan_count + 1
            return super().__iter__()

    timeouts = TimeoutManager(SimpleNamespace(monotonic=lambda: now), on_timeout=None, on_loop_blocked=None)
    timeouts.running_turns, timeouts.is_idle = SlowTurns(), True
    timeouts.wake_watchdog()
    now += 2
    for _ in range(100):
        timeouts.account_blocked_time()
    assert (scan_count, timeouts.blocked_seconds) == (1, 2.5)
