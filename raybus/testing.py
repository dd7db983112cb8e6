"""Runs an app in one process without Ray, with an in-memory journal and an adjustable clock."""

import asyncio
import contextlib
import inspect
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from datetime import timedelta
from functools import partial
from typing import Any

from raybus.actors.agents.agent import Agent, AgentSpec
from raybus.actors.clock import Clock, TimerHandle
from raybus.actors.journal.location import is_directory_location, resolve_location
from raybus.actors.journal.sqlite.directory import lock_directory, open_directory_shard
from raybus.actors.journal.sqlite.writer import create_memory_journal
from raybus.actors.protocol import wire as p
from raybus.actors.protocol.channel import Connector
from raybus.actors.protocol.views import ShardStats
from raybus.actors.validation import require_duration
from raybus.app import App, JournalLocation
from raybus.client.system import Deployable, System, open_system
from raybus.recovery.checker import RecoveryChecker
from raybus.recovery.injection import CrashInjector
from raybus.schedules.listing import list_schedules
from raybus.supervision.controller.in_process import InProcessDeployment, run_in_process
from raybus.supervision.controller.preflight import check_wiring
from raybus.supervision.specs.application import AgentKey, AppSpec

__all__ = ["TestSystem", "check_recovery", "start"]

_TURN_WAIT_TIMEOUT_SECONDS = 0.5
"""The real time that `advance` waits for turns to end, before it assumes that they wait for the clock."""
_GRACE_PERIOD_SECONDS = 1.0


class _AdjustableTimer:
    def __init__(self, clock: "_AdjustableClock", due_time: float, callback: Callable[[], object]) -> None:
        self.due_time = due_time
        self._clock = clock
        self._callback = callback
        self._schedule()

    def _schedule(self) -> None:
        self._handle = asyncio.get_running_loop().call_later(self.due_time - self._clock.monotonic(), self._fire)
        self._clock.timers[self] = None

    def _fire(self) -> None:
        del self._clock.timers[self]
        self._callback()

    def reschedule(self) -> None:
        self._handle.cancel()
        self._schedule()

    def cancel(self) -> None:
        self._handle.cancel()
        self._clock.timers.pop(self, None)


class _AdjustableClock(Clock):
    """Real time plus an offset, which `advance_by` increases."""

    def __init__(self) -> None:
        self.timers: dict[_AdjustableTimer, None] = {}
        self._offset_seconds = 0.0
        self.utc = lambda: time.time() + self._offset_seconds
        self.monotonic = lambda: time.monotonic() + self._offset_seconds

    def call_later(self, seconds: float, callback: Callable[[], object]) -> TimerHandle:
        return _AdjustableTimer(self, self.monotonic() + seconds, callback)

    def advance_by(self, seconds: float) -> None:
        self._offset_seconds += seconds
        for timer in list(self.timers):
            timer.reschedule()


class TestSystem(System):
    """A `System` whose clock and crashes a test controls. `start` creates it."""

    __test__ = False

    def __init__(self, deployment: InProcessDeployment, spec: AppSpec, clock: _AdjustableClock) -> None:
        super().__init__(deployment, spec, clock)
        self._in_process_deployment = deployment
        self._adjustable_clock = clock
        self._replacements: Mapping[Any, type[Agent] | AgentSpec] = {}

    def _get_deployed_spec(self, app: Deployable) -> AppSpec:
        """Keep the substitutes that `start` was given, for the agents that `app` still has."""
        spec = super()._get_deployed_spec(app)
        names = {agent.name for agent in spec.agents}
        return spec.replace_agents({name: agent for name, agent in self._replacements.items() if name in names})

    async def _poll_shard_stats(self, *, when_settled: bool = False) -> list[ShardStats]:
        return await self._client.call_all(p.GetShardStats(0, when_settled), ShardStats)

    async def settle(self) -> None:
        """Wait until all open runs wait only for timers or human answers."""
        await self._wait_for_due_firings()
        # A settled shard may still receive a run from another shard, so two consecutive polls must agree.
        previous_stats = None
        while (stats := await self._poll_shard_stats(when_settled=True)) != previous_stats:
            previous_stats = stats

    async def advance(self, seconds: float | timedelta) -> None:
        """Advance the clock by `seconds`. Raises `ValueError` if that is negative.

        Timers, schedules, expiries, timeouts and backoffs fire in order. The turns of each run before the next fires.
        """
        clock, remaining_seconds = self._adjustable_clock, require_duration("seconds", seconds, allow_zero=True)
        next_firing_time = await self._wait_for_due_firings()
        stalled_stats = await self._wait_for_turns(None)
        while remaining_seconds > 0:
            now = clock.monotonic()
            step_seconds = min(
                remaining_seconds,
                max(0, next_firing_time - clock.utc()),
                max(0, min((timer.due_time - now for timer in clock.timers), default=remaining_seconds)),
            )
            clock.advance_by(step_seconds)
            remaining_seconds -= step_seconds
            if next_firing_time <= clock.utc():
                next_firing_time = await self._wait_for_due_firings()
            stalled_stats = await self._wait_for_turns(stalled_stats)

    async def _wait_for_due_firings(self) -> float:
        """Wait until the schedules have started or skipped the runs that are due. Return the next firing's time."""
        now = self._clock.utc()
        while True:
            schedules = await list_schedules(self.query_shard, self.shard_count, now)
            next_time = min((schedule.next_at.timestamp() for schedule in schedules), default=math.inf)
            if next_time > now:
                return next_time
            await asyncio.sleep(0.001)

    async def _wait_for_turns(self, stalled_stats: list[ShardStats] | None) -> list[ShardStats] | None:
        """Wait for turns to end. If some do not, return the stats, to be passed as `stalled_stats` next time."""
        previous_stats, deadline = None, 0.0
        while True:
            await asyncio.sleep(0)
            stats = await self._poll_shard_stats()
            is_busy = any(
                mailbox.queued or mailbox.busy for shard_stats in stats for mailbox in shard_stats.mailboxes.values()
            )
            if stats != previous_stats:
                previous_stats, deadline = stats, time.monotonic() + _TURN_WAIT_TIMEOUT_SECONDS
            elif not is_busy:
                return None
            elif stats == stalled_stats or time.monotonic() > deadline:
                return stats
            else:
                await asyncio.sleep(0.001)

    async def crash(self, name: AgentKey) -> None:
        """Kill the agent or supervisor `name`, or `"broker"`, and return once it has restarted."""
        self._client.raise_if_closed()
        await self._in_process_deployment.crash(name if isinstance(name, str) else await self._resolve_agent_name(name))


@contextlib.asynccontextmanager
async def start(
    app: App, replace: Mapping[Any, type[Agent] | AgentSpec] | None = None, *, journal: JournalLocation | None = None
) -> AsyncIterator[TestSystem]:
    """Run `app` in this process within an `async with` block.

    `replace` maps agents, by class or name, to their substitutes. `journal` is a directory, for tests of restarts and
    upgrades; the default is a new in-memory journal. Raises `ValueError` if `journal` is a server URL.
    """
    async with _start_system(_build_spec(app, replace), journal) as system:
        system._replacements = {app.spec.get_agent(key).name: agent for key, agent in (replace or {}).items()}
        yield system


async def check_recovery(
    app: App,
    scenario: Callable[[TestSystem], Awaitable[object]],
    replace: Mapping[Any, type[Agent] | AgentSpec] | None = None,
    *,
    timeout: float | timedelta = 10,
) -> list[str]:
    """Run `scenario` without a crash, and then once for each point at which an agent or a broker can crash.

    `scenario` is an `async def scenario(system)` that drives `app` and asserts on the outcome. Each call gets a fresh
    system, and must reset the fakes that it asserts on. `replace` swaps agents, as for `start`. `timeout` limits each
    call, in real seconds. No process is crashed while a `ctx.once` runs in it, since that is `in_doubt` by design.

    Returns a description of each crash point that was checked. Raises `AssertionError` for the first point at which
    the scenario raises or times out, or a turn fails as `diverged` or `in_doubt`. Raises `TypeError` or `ValueError`
    for an invalid argument.
    """
    __tracebackhide__ = True  # pytest omits this frame from its report.
    if not isinstance(app, App):
        raise TypeError(f"app must be an App, got {app!r:.80}. Call check_recovery(app, scenario).")
    _validate_scenario(scenario)
    timeout_seconds, spec = require_duration("timeout", timeout), _build_spec(app, replace)

    @contextlib.asynccontextmanager
    async def start_system(injector: CrashInjector) -> AsyncIterator[TestSystem]:
        async with _start_system(spec, None, injector.wrap_connector) as system:
            injector.deployment = system._in_process_deployment
            system._in_process_deployment.grace_period = 0
            yield system

    return await RecoveryChecker(start_system, scenario, timeout_seconds).check_all_points()


def _validate_scenario(scenario: object) -> None:
    if inspect.iscoroutine(scenario):
        scenario.close()
        raise TypeError("scenario must be a function, got a coroutine. Pass `scenario`, not `scenario(...)`.")
    if not callable(scenario):
        raise TypeError(f"scenario must be an `async def scenario(system)`, got {scenario!r:.80}.")
    try:
        inspect.signature(scenario).bind(None)
    except TypeError as error:
        raise TypeError(f"scenario must take the system as its only required argument: {error}.") from None


def _build_spec(app: App, replace: Mapping[Any, type[Agent] | AgentSpec] | None) -> AppSpec:
    if replace is not None and not isinstance(replace, Mapping):
        raise TypeError(f"replace must be a mapping such as {{Mailer: FakeMailer}}, got {replace!r:.80}.")
    return app.spec.replace_agents(replace) if replace else app.spec


@contextlib.asynccontextmanager
async def _start_system(
    spec: AppSpec, journal: JournalLocation | None, wrap_connector: Callable[[Connector], Connector] | None = None
) -> AsyncIterator[TestSystem]:
    clock, shard_count = _AdjustableClock(), spec.shards
    async with contextlib.AsyncExitStack() as stack:
        directory = None if journal in (None, "memory") else resolve_location(spec.name, journal)
        if directory is not None:
            if not is_directory_location(directory):
                raise ValueError(
                    "journal must be a directory, got a server URL. For a server, use app.start(journal=)."
                )
            stack.enter_context(
                lock_directory(directory, spec.name, shard_count, partial(check_wiring, spec.build_plan()))
            )
        journals = []
        for shard in range(shard_count):
            journals.append(
                create_memory_journal() if directory is None else open_directory_shard(directory, shard, shard_count)
            )
            stack.push_async_callback(journals[-1].close)
        deployment = await stack.enter_async_context(run_in_process(spec, journals, clock, wrap_connector))
        deployment.grace_period = _GRACE_PERIOD_SECONDS
        yield await stack.enter_async_context(open_system(TestSystem(deployment, spec, clock)))
