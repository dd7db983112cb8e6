"""The responses and notifications that a broker sends to a client."""

from raybus.actors.protocol.records import DeadLetterEntry, Envelope, RunOrigin
from raybus.actors.protocol.usage import ModelUsage
from raybus.actors.protocol.wire.base import WireMessage


class SuccessResponse(WireMessage, tag="A"):
    """The result of a request."""

    call: int
    body: bytes = b"\xc0"
    """The result as msgpack, `None` by default."""


class ErrorResponse(WireMessage):
    """The exception that a request raised. `errors.rebuild_error` reconstructs it."""

    call: int
    error_type: str
    message: str

    @classmethod
    def from_error(cls, call: int, error: Exception) -> "ErrorResponse":
        """Return the response that fails the request `call` with `error`."""
        return cls(call, type(error).__name__, str(error))


class RunResultResponse(WireMessage, tag="E"):
    """The result of a run that has ended."""

    call: int
    session: str
    status: str
    steps: int
    tokens: int
    outputs: list[Envelope]
    dead_letters: list[DeadLetterEntry] = []
    usage: tuple[ModelUsage, ...] = ()


class RunResultPart(WireMessage):
    """Outputs and dead letters that precede those in the `RunResultResponse` for `call`."""

    call: int
    outputs: list[Envelope]
    dead_letters: list[DeadLetterEntry]


class EventNotification(WireMessage):
    """An event for a `StreamRun` or `SubscribeTopic` request."""

    call: int
    run: str
    session: str
    event: Envelope
    max_hops: int | None
    origin: RunOrigin | None = None


class ChunkNotification(WireMessage):
    """A chunk of streamed text, or a streamed message, for a `StreamRun` request."""

    call: int
    number: int
    """Increases through a run, so that a reader can detect duplicates and gaps."""
    text: str
    agent: str
    event: int
    attempt: int
    epoch: int
    """Identifies the broker process that assigned `number`."""
    revision: int = 0
    topic: str = ""
    payload: bytes = b""


ToClient = SuccessResponse | ErrorResponse | RunResultResponse | RunResultPart | EventNotification | ChunkNotification
