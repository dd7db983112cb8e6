"""Builds the list argument of a batch handler, and one report for each element of its result."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from raybus.actors.agents.handlers import HandlerDefinition
from raybus.actors.errors import InvalidValue, TooLarge
from raybus.actors.protocol.wire import CompleteBatch, CompleteTurn, FailTurn, StartBatch
from raybus.actors.replica.invoker import HandlerInvoker, build_failure_report, decode_input
from raybus.actors.replica.runtime.captures import CaptureReader
from raybus.actors.replica.runtime.handler_runtime import HandlerRuntime
from raybus.actors.replica.turn import Turn
from raybus.actors.serialization import UnknownFields

_MAX_REPORT_BYTES = 64 * 2**20
"""A batch whose messages exceed this size in total is split, so that its report fits in a frame."""


class BatchInvoker(HandlerInvoker):
    """Binds a batch handler to the agent instance. A `StartTurn` is a batch of one.

    Whatever it raises for a `StartBatch` makes the broker split that batch.
    """

    def __init__(
        self,
        handler: HandlerDefinition,
        agent: object,
        create_runtime: Callable[[CaptureReader, Turn, bool], HandlerRuntime],
    ) -> None:
        super().__init__(handler, agent, create_runtime)
        self._element_invoker = HandlerInvoker(replace(handler, state_parameter=None), agent, create_runtime)

    def build_arguments(self, turn: Turn) -> tuple[dict[str, Any], UnknownFields | None]:
        arguments, unknown_fields = super().build_arguments(turn)
        handler_input, request = self.handler.inputs[0], turn.request
        messages = arguments[handler_input.name] = [arguments[handler_input.name]]
        if isinstance(request, StartBatch):
            messages += [decode_input(handler_input, other.event, other) for other in request.other_turns]
        return arguments, unknown_fields

    def build_report(
        self, turn: Turn, return_value: object, arguments: dict[str, Any], unknown_fields: UnknownFields | None
    ) -> CompleteTurn:
        request = turn.request
        if not isinstance(request, StartBatch):
            (result,) = self._list_results(return_value, 1)
            if isinstance(result, Exception):
                raise result
            return super().build_report(turn, result, arguments, unknown_fields)
        element_turns = [Turn(element, turn.connection) for element in (request, *request.other_turns)]
        results = self._list_results(return_value, len(element_turns))
        reports = list(map(self._build_element_report, element_turns, results))
        size_bytes = sum(
            len(message.payload)
            for report in reports
            if isinstance(report, CompleteTurn)
            for message in report.outgoing_messages
        )
        if size_bytes > _MAX_REPORT_BYTES:
            raise TooLarge(f"The batch's messages have {size_bytes:,} bytes; the maximum is {_MAX_REPORT_BYTES:,}.")
        state_report = super().build_report(turn, None, arguments, unknown_fields)
        _assign_blob_holders(turn, element_turns)
        return CompleteBatch(
            lease=request.lease,
            outgoing_messages=[],
            state=state_report.state,
            state_summary=state_report.state_summary,
            state_blobs=state_report.state_blobs,
            turn_reports=reports,
        )

    def _list_results(self, return_value: object, expected_count: int) -> list[Any] | tuple[Any, ...]:
        """Return one result for each event. Raises `InvalidValue` unless `return_value` has `expected_count`."""
        if return_value is None and not self.handler.emits:
            return [None] * expected_count
        if not isinstance(return_value, list | tuple):
            actual = "None" if return_value is None else f"a {type(return_value).__name__}"
        elif len(return_value) != expected_count:
            actual = f"a list of length {len(return_value)}"
        else:
            return return_value
        raise InvalidValue(
            f"{self._qualified_name} returned {actual} for a batch of length {expected_count}. A batch handler returns "
            "a list of the same length, in the same order. Use None for an event that has no result, and a nested "
            "list for several."
        )

    def _build_element_report(self, element_turn: Turn, result: object) -> CompleteTurn | FailTurn:
        """Return the report of one event. With `State`, raise its failure, since the state may include its changes."""
        try:
            if isinstance(result, Exception):
                raise result
            return self._element_invoker.build_report(element_turn, result, {}, None)
        except Exception as error:
            if self.handler.state_parameter is not None:
                raise
            element_turn.unstored_blobs = None
            return build_failure_report(element_turn.request.lease, error)


def _assign_blob_holders(turn: Turn, element_turns: list[Turn]) -> None:
    """Make `turn` store the blobs of each message for that message's run, and the state's for the last run."""
    if turn.unstored_blobs:
        state_turn = Turn(element_turns[-1].request, turn.connection)
        state_turn.unstored_blobs = turn.unstored_blobs
        element_turns = [*element_turns, state_turn]
    if holders := [element_turn for element_turn in element_turns if element_turn.unstored_blobs]:
        turn.blob_holders, turn.unstored_blobs = holders, holders[0].unstored_blobs
