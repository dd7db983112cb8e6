"""Executes a scenario once for each crash point, and reports the first execution that fails."""

import asyncio
import contextlib
import inspect
import traceback
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING

from raybus.actors.errors import RaybusError
from raybus.recovery.differences import describe_differences
from raybus.recovery.injection import CrashInjector
from raybus.recovery.operations import CrashPoint, Operation

if TYPE_CHECKING:
    from raybus.testing import TestSystem

Scenario = Callable[["TestSystem"], Awaitable[object]]
SystemFactory = Callable[[CrashInjector], AbstractAsyncContextManager["TestSystem"]]

_DIAGNOSIS_TIMEOUT_SECONDS = 1.0
"""The time for a scenario to end after a replay failure or a cancellation, and for the query of its open runs."""
_MAX_LISTED_ITEMS = 10


@dataclass
class _Execution:
    injector: CrashInjector
    failure: str | None = None
    error: BaseException | None = None


class RecoveryChecker:
    """Checks one scenario. `timeout` is in real seconds, for each execution."""

    def __init__(self, start_system: SystemFactory, scenario: Scenario, timeout: float) -> None:
        self._start_system = start_system
        self._scenario = scenario
        self._timeout = timeout

    async def check_all_points(self) -> list[str]:
        """Return the descriptions of the crash points that were checked, or raise `AssertionError`."""
        baseline = await self._execute_baseline()
        if baseline.failure is not None:
            raise AssertionError(f"The scenario fails without any crash. {baseline.failure}") from baseline.error
        known_operations = {operation.position_key: operation for operation in baseline.injector.operations}
        if not known_operations:
            raise AssertionError(
                "The scenario published nothing, so there is no crash point to check. "
                "It must use the system that it receives as its argument."
            )
        checked_points: list[str] = []
        operations = list(known_operations.values())
        # The second pass covers operations that only some executions have. A fixed count guarantees termination.
        for _ in range(2):
            discovered: list[Operation] = []
            for point in (CrashPoint(operation, *crash) for operation in operations for crash in operation.crashes):
                for match_by_position in (False, True):
                    injector = CrashInjector(point, match_by_position=match_by_position)
                    execution = await self._execute_scenario(injector, baseline)
                    if execution.failure is not None:
                        raise await self._build_error(execution, baseline, len(checked_points)) from execution.error
                    new_operations = {
                        operation.position_key: operation
                        for operation in injector.operations
                        if operation.position_key not in known_operations
                    }
                    known_operations |= new_operations
                    discovered += new_operations.values()
                    if injector.crash_point is not None:
                        checked_points.append(str(injector.crash_point))
                    if injector.crash_task is not None:
                        break
            operations = discovered
        return checked_points

    async def _execute_baseline(self) -> _Execution:
        return await self._execute_scenario(CrashInjector(None), None)

    async def _build_error(self, execution: _Execution, baseline: _Execution, passed_count: int) -> AssertionError:
        point = execution.injector.crash_point
        if point is not None and passed_count == 0 and (repetition := await self._execute_baseline()).failure:
            point, execution = None, repetition
        if point is None:
            return AssertionError(
                "The scenario passed once, and then failed without any crash. It runs many times, so it must reset "
                f"its fakes and counters when it starts, and must not depend on timing. {execution.failure}"
            )
        differences = list(describe_differences(execution.injector.log, baseline.injector.log))
        lines = [f"Recovery fails when {point}.", execution.failure or "", *differences[:_MAX_LISTED_ITEMS]]
        return AssertionError("\n".join([*lines, f"Crash points that passed before this one: {passed_count}."]))

    async def _execute_scenario(self, injector: CrashInjector, baseline: _Execution | None) -> _Execution:
        execution = _Execution(injector)
        # A scenario that provokes such a failure without a crash asserts on it itself.
        forbids_replay_failure = baseline is not None and not baseline.injector.has_replay_failure.is_set()
        async with self._start_system(injector) as system:
            if not inspect.isawaitable(awaitable := self._scenario(system)):
                raise TypeError(f"scenario must be an `async def scenario(system)`, but it returned {awaitable!r:.80}.")
            scenario_task = asyncio.create_task(self._run_to_completion(system, injector, awaitable))
            tasks: list[asyncio.Task[object]] = [scenario_task]
            if forbids_replay_failure:
                tasks.append(asyncio.create_task(injector.has_replay_failure.wait()))
            try:
                finished_tasks, _ = await asyncio.wait(
                    tasks, timeout=self._timeout, return_when=asyncio.FIRST_COMPLETED
                )
                if not finished_tasks:
                    execution.failure = await self._describe_timeout(system, scenario_task)
                elif (await asyncio.wait([scenario_task], timeout=_DIAGNOSIS_TIMEOUT_SECONDS))[0]:
                    execution.error = _get_exception(scenario_task)
            finally:
                tasks += [injector.crash_task] if injector.crash_task else []
                for task in tasks:
                    task.cancel()
                await asyncio.wait(tasks, timeout=_DIAGNOSIS_TIMEOUT_SECONDS)
            lines = [execution.failure] if execution.failure else []
            if execution.error is not None:
                lines.append(f"The scenario raised {''.join(traceback.format_exception_only(execution.error))}".strip())
            for turn in injector.log.turns.values() if forbids_replay_failure else ():
                if failure := turn.replay_failure:
                    lines.append(f"The {turn} failed as {failure.reason}: {failure.detail}".strip())
            execution.failure = "\n".join(lines) or None
        return execution

    async def _run_to_completion(
        self, system: "TestSystem", injector: CrashInjector, awaitable: Awaitable[object]
    ) -> None:
        await awaitable
        await system.advance(0)  # Turns that the scenario did not wait for have crash points too.
        if injector.crash_task is not None:
            await injector.crash_task

    async def _describe_timeout(self, system: "TestSystem", scenario_task: "asyncio.Task[None]") -> str:
        lines = [f"The scenario did not finish within timeout={self._timeout:g} seconds."]
        if frame := _find_suspended_frame(scenario_task):
            lines.append(f"It waits at {frame.filename}:{frame.lineno}: {frame.line}")
        with contextlib.suppress(TimeoutError, RaybusError):
            async with asyncio.timeout(_DIAGNOSIS_TIMEOUT_SECONDS):
                for run in await system.runs(limit=_MAX_LISTED_ITEMS):
                    reasons = await run.waits_for()
                    lines += [f"In run {run.id!r}, {reason}." for reason in reasons[:_MAX_LISTED_ITEMS]]
        return "\n".join(lines)


def _get_exception(task: "asyncio.Task[None]") -> BaseException | None:
    try:
        return task.exception()
    except asyncio.CancelledError as error:
        return error


def _find_suspended_frame(task: "asyncio.Task[None]") -> traceback.FrameSummary | None:
    """Return the line of the scenario at which `task`, a call of `_run_to_completion`, is suspended."""
    frame = getattr(getattr(task.get_coro(), "cr_await", None), "cr_frame", None)
    return traceback.extract_stack(frame, limit=1)[0] if frame else None
