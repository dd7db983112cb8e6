"""Implements the operations behind `Context`. A new `Context` call is added here."""

from datetime import timedelta
from functools import cached_property
from hashlib import blake2b

from msgspec import msgpack

from raybus.actors.errors import InvalidValue
from raybus.actors.messages import Event, Message
from raybus.actors.protocol.wire import MessageWithBlobs, OutgoingMessage
from raybus.actors.replica.runtime import asks, spending, state_reads, steps, throttling
from raybus.actors.replica.runtime.streaming import StreamBuffer
from raybus.actors.replica.runtime.turn_runtime import TurnRuntime, check_size
from raybus.actors.serialization.envelopes import encode_message
from raybus.actors.text import escape_control_characters
from raybus.actors.validation import require_duration, require_key


class HandlerRuntime(TurnRuntime):
    """The `ContextRuntime` of one attempt. The larger operations are functions in modules of their own."""

    ask = asks.ask
    gather = asks.gather
    run_step = steps.run_step
    get_state = state_reads.get_state
    spend_tokens = spending.spend_tokens
    reserve_tokens = spending.reserve_tokens
    wait_for_rate = throttling.wait_for_rate

    def compute_key(self) -> str:
        """Return `ctx.key`. Its inputs and their order are part of the journal format."""
        request, frame = self.request, self.get_current_frame()
        frame.mark_effect()
        if frame.on_key_read is not None:
            frame.on_key_read()
        events = [(event.alias or event.id, event.time) for event in request.joined or [request.event]]
        session, run = request.session, request.run
        if request.fork is not None and (source := frame.key_inputs or request.fork.key_inputs) is not None:
            session, run, events = source.session, source.run, source.events
        parts = (session, self.agent_name, request.handler, run, events, frame.key_path)
        return blake2b(msgpack.encode(parts), digest_size=16).hexdigest()

    def publish(self, message: object, delay: float | timedelta | None, session: str | None) -> None:
        outgoing = self.encode_outgoing(message)
        if delay is not None:
            outgoing.delay = 0 if _is_negative(delay) else require_duration("delay", delay, allow_zero=True)
        if session is not None:
            outgoing.session = require_key("session", session)
        self.get_current_frame().get_active_frame().outgoing_messages.append(outgoing)

    def stream(self, content: object, checkpoint: str = "") -> None:
        chunk = self._encode_text_chunk(content) if isinstance(content, str) else self._encode_message_chunk(content)
        self._stream_buffer.append(self.get_current_frame().prefix, chunk, checkpoint)

    def _encode_text_chunk(self, text: str) -> str:
        try:
            check_size("the chunk", text.encode(), self.request)
        except UnicodeEncodeError:
            text = escape_control_characters(text)
        return str.__str__(text)

    def _encode_message_chunk(self, message: object) -> OutgoingMessage:
        if not isinstance(message, Message | Event):
            raise TypeError(f"ctx.stream takes a string or a message, not a {type(message).__name__}.")
        outgoing = encode_message(message)
        if isinstance(outgoing, MessageWithBlobs):
            raise InvalidValue(
                f"ctx.stream cannot send a {type(message).__name__} that has a Blob, since chunks are not stored. "
                "Publish the message instead."
            )
        check_size("the chunk", outgoing.payload, self.request)
        return outgoing

    def retract(self) -> None:
        self._stream_buffer.retract(self.get_current_frame().prefix)

    @cached_property
    def _stream_buffer(self) -> StreamBuffer:
        return StreamBuffer(self.request.lease, self.send_chunk)


def _is_negative(delay: object) -> bool:
    delay_seconds = delay.total_seconds() if isinstance(delay, timedelta) else delay
    return isinstance(delay_seconds, int | float) and delay_seconds < 0
