"""Runs one workload on one system, checks every answer, and measures throughput, latency and resource use."""

import asyncio
import contextlib
import itertools
import statistics
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import astuple, dataclass, field, replace
from pathlib import Path

import psutil

from workloads import RunFunction, Workload

_trial_ids = itertools.count()


@dataclass
class SystemUnderTest:
    """A started system. `run_count` counts the runs that it has completed."""

    run: RunFunction
    max_in_flight: int | None = None
    run_batch: Callable[[float, int], Awaitable[int]] | None = None
    """Replaces concurrent calls of `run`. Takes a deadline and a concurrency, and returns the count of checked runs."""
    run_count: int = 0
    session_run_counts: Counter[str] = field(default_factory=Counter)
    """The runs so far in each session that outlasts a round."""


@dataclass
class Measurement:
    rate: float
    """Turns per second: the median of the rounds, which range from `min_rate` to `max_rate`."""
    min_rate: float
    max_rate: float
    in_flight: int
    cpu_microseconds: float
    """CPU time per turn, summed over the machine."""
    memory_mb: float
    """Proportional set size of this process and its descendants."""
    journal_bytes: float
    """Bytes on disk per turn."""
    startup_seconds: float
    idle_latency_ms: tuple[float, float] | None = None
    """Latency per hop with one run in flight, at p50 and p99."""
    loaded_latency_ms: tuple[float, float] | None = None
    """Latency per hop when runs arrive at a constant rate, half of the peak rate."""

    @classmethod
    def from_passes(cls, passes: list["Measurement"]) -> "Measurement":
        """Return the median of each field, with the rate range of all rounds."""

        def get_median(values):
            values = [value for value in values if value is not None]  # Only some passes measure latency.
            if values and isinstance(values[0], list | tuple):
                return tuple(map(get_median, zip(*values, strict=True)))
            return statistics.median(values) if values else None

        medians = cls(*get_median([astuple(measurement) for measurement in passes]))
        return replace(
            medians,
            min_rate=min(measurement.min_rate for measurement in passes),
            max_rate=max(measurement.max_rate for measurement in passes),
        )


def check_answer(actual: int, expected: int) -> None:
    if actual != expected:
        raise AssertionError(f"Wrong answer: expected {expected}, got {actual}")


async def _run_closed_loop(system: SystemUnderTest, workload: Workload, in_flight: int, deadline: float) -> int:
    trial_id, answers = next(_trial_ids), []

    async def run_caller(caller_index: int) -> None:
        session = f"t{trial_id}" if workload.is_single_session else f"t{trial_id}c{caller_index}"
        if workload.warmup_run_count:
            session = f"c{caller_index}"
        for n in itertools.count(system.session_run_counts[session]):
            answers.append(answer := await system.run(session, n))
            if not workload.is_single_session:
                check_answer(answer, workload.get_expected_answer(n))
            if time.perf_counter() > deadline:
                break
        if workload.warmup_run_count:
            system.session_run_counts[session] = n + 1

    await asyncio.gather(*map(run_caller, range(in_flight)))
    if workload.is_single_session:
        for n, answer in enumerate(sorted(answers)):
            check_answer(answer, workload.get_expected_answer(n))
    return len(answers)


def _get_cpu_seconds() -> float:
    times = psutil.cpu_times()
    return times.user + times.nice + times.system + getattr(times, "softirq", 0)


async def measure_round(
    system: SystemUnderTest, workload: Workload, in_flight: int, seconds: float
) -> tuple[float, float]:
    """Return turns per second and CPU microseconds per turn. The time includes draining the runs in flight."""
    cpu_before, started_at = _get_cpu_seconds(), time.perf_counter()
    deadline = started_at + max(seconds, 3 * workload.turns * workload.wait_seconds)
    run_count = await (
        system.run_batch(deadline, in_flight)
        if system.run_batch
        else _run_closed_loop(system, workload, in_flight, deadline)
    )
    system.run_count += run_count
    turn_count = run_count * workload.turns
    return turn_count / (time.perf_counter() - started_at), (_get_cpu_seconds() - cpu_before) / turn_count * 1e6


async def warm_up(
    system: SystemUnderTest, workload: Workload, concurrency_levels: Sequence[int], seconds: float
) -> int:
    """Bring `system` to its steady state, and return the fastest of the ascending `concurrency_levels`.

    Each level runs for `seconds`. The search ends at the first level that is a fifth slower than an earlier one.
    """
    levels = sorted({min(level, system.max_in_flight or level) for level in concurrency_levels})
    for _ in range(workload.warmup_run_count):
        await measure_round(system, workload, levels[0], 0)
    await measure_round(system, workload, levels[0], seconds)
    if len(levels) == 1:
        return levels[0]
    rates: dict[int, float] = {}
    for level in levels:
        rates[level], _ = await measure_round(system, workload, level, seconds)
        if rates[level] < 0.8 * max(rates.values()):
            break
    return max(rates, key=rates.__getitem__)


def _get_hop_latency_ms(durations: list[float], workload: Workload) -> tuple[float, float]:
    percentiles = statistics.quantiles(durations, n=100, method="inclusive")
    return percentiles[49] / workload.turns * 1e3, percentiles[98] / workload.turns * 1e3


async def _time_run(system: SystemUnderTest, workload: Workload, session: str, scheduled_at: float) -> float:
    check_answer(await system.run(session, 0), workload.get_expected_answer(0))
    system.run_count += 1
    return time.perf_counter() - scheduled_at


async def _measure_idle_latency(system: SystemUnderTest, workload: Workload, seconds: float) -> tuple[float, float]:
    trial_id, deadline, durations = next(_trial_ids), time.perf_counter() + seconds, []
    while len(durations) < 2 or time.perf_counter() < deadline:
        durations.append(await _time_run(system, workload, f"t{trial_id}r{len(durations)}", time.perf_counter()))
    return _get_hop_latency_ms(durations, workload)


async def _measure_loaded_latency(
    system: SystemUnderTest, workload: Workload, rate: float, seconds: float
) -> tuple[float, float]:
    """Measure each run from its scheduled start, so that queueing delay counts as latency."""
    trial_id, started_at, interval = next(_trial_ids), time.perf_counter(), workload.turns / rate
    durations: list[float] = []

    async def record_duration(run_index: int, scheduled_at: float) -> None:
        durations.append(await _time_run(system, workload, f"t{trial_id}r{run_index}", scheduled_at))

    async with asyncio.TaskGroup() as tasks:
        for run_index in range(max(2, int(seconds / interval))):
            scheduled_at = started_at + run_index * interval
            while (delay := scheduled_at - time.perf_counter()) > 0:
                await asyncio.sleep(max(delay, 0.001))
            tasks.create_task(record_duration(run_index, scheduled_at))
    return _get_hop_latency_ms(durations, workload)


def get_memory_mb() -> float:
    total, current_process = 0, psutil.Process()
    for process in [current_process, *current_process.children(recursive=True)]:
        with contextlib.suppress(psutil.Error):
            info = process.memory_full_info()
            total += getattr(info, "pss", info.uss)
    return total / 1e6


def get_disk_bytes(directory: Path) -> int:
    """Return the size of `directory`, excluding SQLite's write-ahead logs, which are reused and do not grow."""
    return sum(
        path.stat().st_size for path in directory.rglob("*") if path.is_file() and not path.name.endswith("-wal")
    )


async def measure_system(
    start_system: Callable[[Workload, Path], contextlib.AbstractAsyncContextManager[SystemUnderTest]],
    workload: Workload,
    directory: Path,
    seconds: float,
    round_count: int,
    include_latency: bool,
) -> Measurement:
    """Find the concurrency at which the system is fastest, and measure it at that concurrency."""
    started_at = time.perf_counter()
    async with start_system(workload, directory) as system:
        startup_seconds = time.perf_counter() - started_at
        best_concurrency = await warm_up(system, workload, workload.in_flight, seconds / 3)
        # Filling the sessions is not part of a turn's cost.
        excluded_bytes, excluded_run_count = (
            (get_disk_bytes(directory), system.run_count) if workload.warmup_run_count else (0, 0)
        )
        round_rates, round_cpu_microseconds = zip(
            *[await measure_round(system, workload, best_concurrency, seconds) for _ in range(round_count)],
            strict=True,
        )
        rate = statistics.median(round_rates)
        measurement = Measurement(
            rate=rate,
            min_rate=min(round_rates),
            max_rate=max(round_rates),
            in_flight=best_concurrency,
            cpu_microseconds=statistics.median(round_cpu_microseconds),
            memory_mb=get_memory_mb(),
            journal_bytes=0,
            startup_seconds=startup_seconds,
        )
        if include_latency:
            measurement.idle_latency_ms = await _measure_idle_latency(system, workload, seconds)
            measurement.loaded_latency_ms = await _measure_loaded_latency(system, workload, rate / 2, seconds)
    turn_count = (system.run_count - excluded_run_count) * workload.turns
    measurement.journal_bytes = (get_disk_bytes(directory) - excluded_bytes) / turn_count
    return measurement


@dataclass(slots=True)
class _PendingRun:
    future: asyncio.Future[int]
    missing_reply_count: int
    total: int = 0


class ReplyTracker:
    """Correlates each run with its final messages, for systems that have no request-reply call."""

    def __init__(self) -> None:
        self._ids = itertools.count()
        self._pending_runs: dict[int, _PendingRun] = {}

    def register_run(self, reply_count: int = 1) -> tuple[int, asyncio.Future[int]]:
        """Return a new run id, and a future that resolves to the sum of that run's `reply_count` replies."""
        run_id, future = next(self._ids), asyncio.get_running_loop().create_future()
        self._pending_runs[run_id] = _PendingRun(future, reply_count)
        return run_id, future

    def record_reply(self, run_id: int, value: int) -> None:
        pending_run = self._pending_runs[run_id]
        pending_run.missing_reply_count -= 1
        pending_run.total += value
        if not pending_run.missing_reply_count:
            self._pending_runs.pop(run_id).future.set_result(pending_run.total)
