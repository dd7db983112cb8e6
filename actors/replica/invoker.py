"""Builds a handler's arguments from a `StartTurn`, and its report from its return value or exception."""

import os
import traceback
from collections.abc import Callable
from typing import Any

from pydantic import BaseModel

from raybus.actors.agents.context import Context
from raybus.actors.agents.handlers import HandlerDefinition, HandlerInput
from raybus.actors.errors import Diverged, EffectBlocked, InDoubt, InvalidValue, TooLarge
from raybus.actors.messages import Failed, State
from raybus.actors.protocol.records import FLAG_UNVALIDATED, Envelope
from raybus.actors.protocol.state_deltas import MIN_VERSIONED_BYTES, encode_delta
from raybus.actors.protocol.wire import CompleteTurn, FailTurn, OutgoingMessage, StartTurn, StateSummary
from raybus.actors.replica.runtime.captures import CaptureReader
from raybus.actors.replica.runtime.handler_runtime import HandlerRuntime
from raybus.actors.replica.runtime.turn_runtime import check_messages_size, check_size
from raybus.actors.replica.tracebacks import format_traceback
from raybus.actors.replica.turn import Turn
from raybus.actors.replica.turn_blobs import add_message_blobs, track_state_blobs
from raybus.actors.serialization import UnknownFields, dump_state, get_codec, load_state
from raybus.actors.serialization.cached_state import CachedState
from raybus.actors.serialization.envelopes import build_event, decode_message, encode_message
from raybus.actors.serialization.state_layout import get_layout
from raybus.actors.text import escape_control_characters, truncate_middle
from raybus.actors.topics import matches_pattern

_MAX_DETAIL_LENGTH = 20_000
_SEQUENCE_TYPES = (list, tuple)
"""Tested with `issubclass`, because a failing `isinstance` is slow on a model."""
_REASONS_BY_ERROR_TYPE: dict[type, str] = {
    InvalidValue: "invalid",
    TooLarge: "size",
    InDoubt: "in_doubt",
    Diverged: "diverged",
    EffectBlocked: "effect_blocked",
}
_PACKAGE_DIRECTORY = os.path.dirname(__file__)
_TRIMMED_PATHS = (
    _PACKAGE_DIRECTORY + os.sep,
    os.path.join(os.path.dirname(_PACKAGE_DIRECTORY), "agents", "context.py"),
)
"""Leading traceback frames in these paths are omitted: the replica package and `Context`."""


class HandlerInvoker:
    """Binds one handler to the agent instance of this replica."""

    def __init__(
        self,
        handler: HandlerDefinition,
        agent: object,
        create_runtime: Callable[[CaptureReader, Turn, bool], HandlerRuntime],
    ) -> None:
        self.handler = handler
        self.method: Callable[..., Any] = getattr(agent, handler.name)
        self.is_sync = handler.is_sync
        self.is_batchable = handler.is_sync and handler.context_parameter is None
        """Whether the handler is synchronous and takes no `Context`, and so never needs the event loop."""
        self._qualified_name = f"{type(agent).__name__}.{handler.name}"
        self._create_runtime = create_runtime
        self._capture_reader = CaptureReader(self.method, agent, Context)
        self._find_state_blobs = get_codec(handler.state_parameter[1]).find_blobs if handler.state_parameter else None
        first_input = handler.inputs[0]
        self._single_input = first_input if len(handler.inputs) == 1 and not first_input.is_list else None

    def build_arguments(self, turn: Turn) -> tuple[dict[str, Any], UnknownFields | None]:
        """Return the keyword arguments for `turn`, and the stored state fields that its class lacks."""
        request, handler, single_input, unknown_fields = turn.request, self.handler, self._single_input, None
        arguments: dict[str, Any] = (
            self._build_join_arguments(request)
            if single_input is None
            else {single_input.name: decode_input(single_input, request.event, request)}
        )
        if handler.state_parameter is not None:
            unknown_fields = self._add_state(turn, handler.state_parameter, arguments)
        if handler.context_parameter is not None:
            turn.runtime = runtime = self._create_runtime(self._capture_reader, turn, handler.observe)
            arguments[handler.context_parameter] = Context(runtime)
            if handler.state_parameter is not None:
                runtime.state = arguments[handler.state_parameter[0]]
        return arguments, unknown_fields

    def _add_state(
        self, turn: Turn, parameter: tuple[str, type[State]], arguments: dict[str, Any]
    ) -> UnknownFields | None:
        """Load the turn's state into `arguments`, and return the stored fields that its class lacks."""
        (name, state_type), encoded_state = parameter, turn.request.state
        if encoded_state is not None and len(encoded_state) >= MIN_VERSIONED_BYTES:
            turn.cached_state = CachedState(get_layout(state_type), encoded_state)
        if turn.cached_state is None:
            arguments[name], unknown_fields = load_state(state_type, encoded_state)
        else:
            arguments[name] = turn.cached_state.load()
            unknown_fields = turn.cached_state.unknown_fields
        if self._find_state_blobs is not None:
            turn.initial_state_blobs = self._find_state_blobs(arguments[name])
        return unknown_fields

    def _build_join_arguments(self, request: StartTurn) -> dict[str, Any]:
        events = request.joined or [request.event]
        topics = {event.topic for event in events}
        arguments: dict[str, Any] = {}
        for handler_input in self.handler.inputs:
            input_topics = {
                topic for topic in topics if any(matches_pattern(pattern, topic) for pattern in handler_input.patterns)
            }
            messages = [decode_input(handler_input, event, request) for event in events if event.topic in input_topics]
            arguments[handler_input.name] = messages if handler_input.is_list else messages[0] if messages else None
        return arguments

    def build_report(
        self, turn: Turn, return_value: Any, arguments: dict[str, Any], unknown_fields: UnknownFields | None
    ) -> CompleteTurn:
        """Encode the turn's messages and state, which it removes from `arguments`.

        Raises `InvalidValue`, `TooLarge` or `Diverged`.
        """
        request, handler = turn.request, self.handler
        outgoing_messages: list[OutgoingMessage] = []
        skipped_keys: tuple[str, ...] = ()
        if turn.runtime is not None:
            turn.runtime.state = None
            turn.runtime.check_awaited(self._qualified_name)
            if (replay := turn.runtime.replay) is not None:
                replay.check_reached("")
                skipped_keys = replay.list_skipped_keys()
            outgoing_messages = turn.runtime.root_frame.outgoing_messages
            turn.unstored_blobs = add_message_blobs({}, outgoing_messages) if outgoing_messages else None
        if return_value is not None:
            if handler.observe:
                raise InvalidValue(f"{self._qualified_name} is an observer, so it cannot publish. Return nothing.")
            for message in return_value if issubclass(type(return_value), _SEQUENCE_TYPES) else (return_value,):
                try:
                    outgoing = encode_message(message)
                except (TypeError, ValueError) as error:
                    raise InvalidValue(
                        f"The return value of {self._qualified_name} is not a serializable message. {error}"
                    ) from None
                check_size(outgoing.topic, outgoing.payload, request)
                outgoing_messages.append(outgoing)
                if type(outgoing) is not OutgoingMessage:
                    turn.unstored_blobs = add_message_blobs(turn.unstored_blobs or {}, [outgoing])
        if len(outgoing_messages) > 1:
            check_messages_size(outgoing_messages)
        if handler.state_parameter is None:
            return CompleteTurn(request.lease, outgoing_messages, None, skipped_keys)
        state = arguments.pop(handler.state_parameter[0])
        state_blobs = None
        if self._find_state_blobs is not None:
            state_blobs = track_state_blobs(turn, self._find_state_blobs(state), unknown_fields)
        if turn.cached_state is None:
            data = dump_state(state, unknown_fields)
            check_size("the state", data, request)
            if len(data) < MIN_VERSIONED_BYTES:
                return CompleteTurn(
                    request.lease,
                    outgoing_messages,
                    None if data == request.state else data,
                    skipped_keys,
                    None,
                    state_blobs,
                )
            turn.cached_state = CachedState(
                get_layout(handler.state_parameter[1]), request.state or b"", unknown_fields
            )
        new_state, summary = _update_cached_state(turn.cached_state, state, request)
        del state
        turn.cached_state.check_isolation()
        return CompleteTurn(request.lease, outgoing_messages, new_state, skipped_keys, summary, state_blobs)


def _update_cached_state(
    cached_state: CachedState, state: BaseModel, request: StartTurn
) -> tuple[bytes | None, StateSummary | None]:
    """Store `state` in `cached_state`, and return the `state` and `state_summary` of the turn's report."""
    delta = cached_state.update(state)
    check_size("the state", cached_state, request)
    if (size := len(cached_state)) < MIN_VERSIONED_BYTES:
        return cached_state.encode(), None
    summary = StateSummary(size, cached_state.compute_checksum())
    if delta is not None and request.accepts_delta:
        summary.delta = encode_delta(delta)
    return None if delta is None or request.accepts_delta else cached_state.encode(), summary


def decode_input(handler_input: HandlerInput, event: Envelope, request: StartTurn) -> object:
    """Return the argument that `handler_input` receives for `event`. Raises `InvalidValue`."""
    message_type = handler_input.types.get(event.topic) or handler_input.get_message_type(event.topic)
    if message_type is None:
        return build_event(event, request.run, request.session, request.max_hops)
    try:
        return decode_message(event, message_type)
    except InvalidValue as error:
        if event.flags & FLAG_UNVALIDATED:
            raise
        raise InvalidValue(
            f"{error}. If the class has changed since this message was stored, give each new field a default and each "
            'renamed field Field(validation_alias="old"). Then retry the run.'
        ) from None


def build_failure_report(lease: int, error: BaseException) -> FailTurn:
    """Describe an exception, with the part of its traceback that is in the user's code."""
    cause = error
    while isinstance(cause, BaseExceptionGroup) and cause.split((Failed, *_REASONS_BY_ERROR_TYPE))[1] is None:
        cause = cause.exceptions[0]
    if type(cause) in _REASONS_BY_ERROR_TYPE:
        error = cause
    traceback_entry = error.__traceback__
    while traceback_entry is not None and traceback_entry.tb_frame.f_code.co_filename.startswith(_TRIMMED_PATHS):
        traceback_entry = traceback_entry.tb_next
    reason = _REASONS_BY_ERROR_TYPE.get(type(error), "error")
    if reason == "error":
        detail = format_traceback(error, traceback_entry)
    else:
        frames = [
            frame
            for frame in traceback.extract_tb(traceback_entry)
            if not frame.filename.startswith(os.path.dirname(_PACKAGE_DIRECTORY))
        ]
        detail = "\n".join([str(error), *traceback.format_list(frames[-1:])])
    return FailTurn(
        lease,
        reason,
        escape_control_characters(truncate_middle(detail, _MAX_DETAIL_LENGTH)),
        cause.dead_letter_id if isinstance(cause, Failed) else 0,
    )
