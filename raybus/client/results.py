"""The values that a `System` returns: run results, replicas, dead letters and human requests."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from typing import Any, Generic, TypeVar, cast

from msgspec.structs import replace

from raybus.actors.errors import InvalidValue, RaybusError
from raybus.actors.messages import Event, Failure, Message, find_known_type
from raybus.actors.protocol.records import Envelope
from raybus.actors.protocol.wire import RunResultResponse
from raybus.actors.serialization import get_codec
from raybus.actors.serialization.envelopes import build_event, decode_message
from raybus.actors.serialization.shared_strings import Segments, join_segments, split_payload
from raybus.actors.text import escape_control_characters
from raybus.actors.type_hints import is_subclass
from raybus.reports.schemas import RunResultView, build_result_view
from raybus.reports.usage import Usage, sum_usage

M = TypeVar("M", bound=Message)
T = TypeVar("T")

MessageTypes = Mapping[str, type[Message]]

_MAX_DISPLAYED_FAILURES = 3
_MAX_DUPLICATED_BYTES = 16 * 2**20
"""After outputs of this total size, each encoded output shares its long strings with its decoded message."""


def decode_envelope(envelope: Envelope, run: str, session: str, message_types: MessageTypes) -> Message | Event:
    """Return the message in `envelope`, as an `Event` if this process has no class for its topic."""
    message_type = message_types.get(envelope.topic) or find_known_type(envelope.topic)
    return build_event(envelope, run, session, None) if message_type is None else _decode_as(envelope, message_type)


def _decode_as(envelope: Envelope, message_type: type[M]) -> M:
    try:
        return decode_message(envelope, message_type)
    except InvalidValue as error:
        source = envelope.source or "the caller"
        raise InvalidValue(
            f"The {envelope.topic!r} from {source} is not a valid {message_type.__name__}. {error}"
        ) from None


def get_message_topic(message_type: object, function_name: str) -> str:
    if not is_subclass(message_type, Message):
        raise TypeError(f"{function_name} takes a Message subclass, not {message_type!r:.80}.")
    return cast(type[Message], message_type).__topic__


class Result:
    """The result of a run that has ended.

    `status` is `done`, `degraded` (every failure was handled), `failed` or `cancelled`. `steps` is the number of turns
    that the run used, and `tokens` the number of tokens that they spent.
    """

    _segments_by_index: dict[int, Segments] | None = None
    """The payloads that have been removed from `_response.outputs`."""

    def __init__(self, id: str, response: RunResultResponse, message_types: MessageTypes) -> None:
        self.id = id
        self.session = response.session
        self.status = response.status
        self.steps = response.steps
        self.tokens = response.tokens
        self._response = response
        self._message_types = message_types
        self._outputs: list[Any] | None = None

    @property
    def outputs(self) -> list[Any]:
        """The messages that matched the app's `outputs`, in the order that they were committed."""
        if self._outputs is None:
            envelopes = self._response.outputs
            if len(envelopes) == 1:  # The usual case, on the path of every run.
                self._outputs = [decode_envelope(envelopes[0], self.id, self.session, self._message_types)]
            else:
                self._outputs = self._decode_outputs()
        return self._outputs

    def _decode_outputs(self) -> list[Message | Event]:
        outputs: list[Message | Event] = []
        size_bytes = 0
        for envelope in self._response.outputs:
            if size_bytes > _MAX_DUPLICATED_BYTES:
                outputs.append(self._decode_and_deduplicate(len(outputs)))
            else:
                size_bytes += len(envelope.payload)
                outputs.append(decode_envelope(envelope, self.id, self.session, self._message_types))
        return outputs

    def _decode_and_deduplicate(self, index: int) -> Message | Event:
        envelope = self._load_envelope(index)
        message = decode_envelope(envelope, self.id, self.session, self._message_types)
        if segments := split_payload(envelope.payload, message):
            self._segments_by_index = self._segments_by_index or {}
            self._segments_by_index[index] = segments
            self._response.outputs[index] = replace(envelope, payload=b"")
        return message

    def _load_envelope(self, index: int) -> Envelope:
        envelope = self._response.outputs[index]
        if self._segments_by_index and index in self._segments_by_index:
            return replace(envelope, payload=join_segments(self._segments_by_index[index]))
        return envelope

    @property
    def output(self) -> Any:
        """The last output, or None."""
        outputs = self.outputs
        return outputs[-1] if outputs else None

    @cached_property
    def usage(self) -> Usage:
        """The tokens, requests and cost of the run. The runs that it has started in other sessions have their own."""
        return sum_usage(self._response.usage)

    @cached_property
    def errors(self) -> list[Failure]:
        """The run's failures, handled or not."""
        return [get_codec(Failure).load(dead_letter.failure) for dead_letter in self._response.dead_letters]

    def one(self, kind: type[M]) -> M:
        """Return the last output of the message class `kind`. Raises `LookupError` if there is none."""
        topic = get_message_topic(kind, "result.one")
        for index in reversed(range(len(self._response.outputs))):
            envelope = self._response.outputs[index]
            if topic in (envelope.topic, self._message_types.get(envelope.topic, Message).__topic__):
                return _decode_as(self._load_envelope(index), kind)
        topics = sorted({envelope.topic for envelope in self._response.outputs})
        raise LookupError(
            f"The run {self.id!r} is {self.status} with no {kind.__name__}. "
            f"Its outputs: {', '.join(topics) or 'none'}. Is {kind.__name__} in the app's outputs=?"
        )

    def to_dict(self) -> RunResultView:
        """Return the result as a dict that serializes to strict JSON."""
        response = self._response
        if self._segments_by_index:
            response = replace(response, outputs=list(map(self._load_envelope, range(len(response.outputs)))))
        return build_result_view(self.id, response)

    def check(self) -> "Result":
        """Return this result, or raise `RunFailed` if the run failed or was cancelled."""
        if self.status == "failed" or self.status == "cancelled":
            raise RunFailed(self)
        return self

    def __repr__(self) -> str:
        errors = f", errors={[error.reason for error in self.errors]}" if self.errors else ""
        try:
            output = self.output
        except InvalidValue as error:
            output = error
        return f"Result(id={self.id!r}, status={self.status!r}, output={output!r}, steps={self.steps}{errors})"


class RunFailed(RaybusError):
    """A run failed or was cancelled. `result` has its outputs so far, and its failures."""

    def __init__(self, result: Result) -> None:
        super().__init__(result)
        self.result = result

    def __str__(self) -> str:
        result = self.result
        lines = [f"The run {result.id!r} {'failed' if result.status == 'failed' else 'was cancelled'}."]
        lines += (escape_control_characters(str(error)) for error in result.errors[:_MAX_DISPLAYED_FAILURES])
        if (omitted_count := len(result.errors) - _MAX_DISPLAYED_FAILURES) > 0:
            lines.append(f"There are {omitted_count} more in result.errors.")
        return "\n".join(lines)


@dataclass(frozen=True)
class AgentInfo:
    """One replica of an agent. `queued` counts the events in the mailbox that all its replicas share."""

    name: str
    pid: int
    node: str
    restarts: int
    queued: int


@dataclass(frozen=True)
class SessionInfo:
    """A named session. `updated_at` is the time of its last state change, or of its newest run's start or end."""

    name: str
    updated_at: datetime


@dataclass(frozen=True)
class DeadLetter:
    """A failure in the run whose id is `run`. `handled` is whether an error handler or an asker handled it."""

    run: str
    failure: Failure
    handled: bool
    time: datetime


@dataclass(frozen=True)
class Request(Generic[T]):
    """A message that waits for a human answer. Pass `id` to `System.answer` before `expires`, if that is set."""

    id: str
    run: str
    session: str
    message: T
    expires: datetime | None
