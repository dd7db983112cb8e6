"""Builds the `StepDetails` that `Run.list_steps` shows. No later attempt reads them."""

from __future__ import annotations

import traceback
from typing import TYPE_CHECKING

from msgspec.structs import replace

from raybus.actors.journal.argument_chains import build_argument_delta
from raybus.actors.protocol.payload_deltas import MIN_DELTA_PAYLOAD_BYTES
from raybus.actors.protocol.records import StepDetails
from raybus.actors.protocol.step_records import StepRecord, encode_step_record
from raybus.actors.protocol.wire import RecordStep, ReportStep
from raybus.actors.sized_cache import SizedCache
from raybus.actors.text import escape_control_characters, truncate_middle

if TYPE_CHECKING:
    from raybus.actors.clock import Clock
    from raybus.actors.replica.runtime.matching import Call
    from raybus.actors.replica.runtime.turn_runtime import TurnRuntime

_REPORT_DELAY_SECONDS = 0.25
"""A running step is reported within this time. A faster one usually needs no record but that of its result."""
_MAX_ERROR_LENGTH = 4_000


def format_step_error(error: BaseException) -> str:
    """Return the type and message of `error`, or an empty string for a cancellation."""
    if not isinstance(error, Exception):
        return ""
    errors = (error, *error.exceptions) if isinstance(error, ExceptionGroup) else (error,)
    text = "".join(line for member in errors for line in traceback.format_exception_only(member))
    return escape_control_characters(truncate_middle(text.rstrip(), _MAX_ERROR_LENGTH))


class StepReporter:
    """Reports one execution of `call`. `arguments` is their JSON, or `None` if they are not recorded."""

    __slots__ = ("_arguments", "_call", "_kind", "_runtime", "_started_at", "error", "is_reported")

    def __init__(self, runtime: TurnRuntime, call: Call, kind: str, arguments: bytes | None) -> None:
        self._runtime = runtime
        self._call = call
        self._kind = kind
        self._arguments = arguments
        self._started_at = runtime.client.clock.monotonic()
        self.is_reported = False
        self.error: str | None = None
        """`None` until the step's function has ended, and then empty unless it failed."""

    def build_details(self) -> StepDetails:
        """Return the details to send now. Only the first have the arguments."""
        arguments, self._arguments, self.is_reported = self._arguments, None, True
        elapsed_seconds = self._runtime.client.clock.monotonic() - self._started_at
        details = StepDetails(elapsed_seconds, self._kind, self.error, arguments)
        if arguments is not None and len(arguments) >= MIN_DELTA_PAYLOAD_BYTES:
            self._apply_delta(details, arguments)
        return details

    def _apply_delta(self, details: StepDetails, arguments: bytes) -> None:
        """Refer to the previous step of this name in the same task, if `arguments` mostly repeat its arguments."""
        runtime, record = self._runtime, self._call.record
        if runtime.previous_arguments is None:
            runtime.previous_arguments = SizedCache()
        series = (record.parent, record.position.partition("|")[0], record.name)
        previous = runtime.previous_arguments.get(series)
        if previous is not None and (delta := build_argument_delta(previous[1], arguments)) is not None:
            details.base, details.arguments = previous[0], delta
        runtime.previous_arguments.put(series, (self._call.key, arguments), len(arguments))

    def report_reuse(self, record: StepRecord) -> None:
        """Store `record`, which a fork has taken from its source, as that of the call."""
        if self._kind == "model":  # The source's request may have had other instructions.
            self._arguments = None
        self.error, request = "", self._runtime.request
        details = self.build_details()
        details.is_reused, record = True, replace(record, parent=self._call.record.parent)
        self._runtime.turn.send(
            RecordStep(request.lease, 0, self._call.key, encode_step_record(record), False, details)
        )

    def send_details(self) -> None:
        """Send the details without a step record."""
        self._runtime.turn.send(ReportStep(self._runtime.request.lease, self._call.key, self.build_details()))


class RunningSteps:
    """Reports the slow steps of one connection with one timer, so that a cancel, a timeout or a crash shows them."""

    def __init__(self) -> None:
        self.reporters: dict[StepReporter, None] = {}
        self._is_timer_set = False

    def add_step(self, reporter: StepReporter, clock: Clock) -> None:
        """Register a step that is starting. Remove it from `reporters` when it ends."""
        self.reporters[reporter] = None
        if not self._is_timer_set:
            self._is_timer_set = True
            clock.call_later(_REPORT_DELAY_SECONDS, self.report_steps)

    def report_steps(self) -> None:
        """Report the running steps that have no record yet."""
        reporters, self.reporters, self._is_timer_set = self.reporters, {}, False
        for reporter in reporters:
            if not reporter.is_reported:
                reporter.send_details()
