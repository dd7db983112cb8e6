"""Streams a run as server-sent events. An event id is a cursor into the run, so a client can resume exactly."""

import re
from collections.abc import AsyncGenerator
from contextlib import aclosing
from functools import partial

import msgspec
from fastapi import Response

from raybus.actors.errors import InvalidArgument
from raybus.actors.messages import Chunk, Event, Gap
from raybus.actors.serialization import load_untyped
from raybus.actors.serialization.envelopes import encode_message
from raybus.client.subscriptions import StreamCursor
from raybus.web.caller_run import CallerRun
from raybus.web.callers import Caller
from raybus.web.deferred_stream import DeferredStream

_END_EVENT_ID = "end"
_KEEP_ALIVE_INTERVAL_SECONDS = 15.0


async def build_stream_response(caller: Caller, run_id: str, last_event_id: str | None) -> Response:
    """Return the stream of `run_id` after `last_event_id`. Raises `InvalidArgument` if that id is malformed."""
    run = await caller.get_run(run_id)
    if last_event_id == _END_EVENT_ID:
        return Response(status_code=204)  # Status 204 stops an `EventSource` from reconnecting.
    if last_event_id and not re.fullmatch(r"[0-9]{1,18}(-[0-9]{1,18}){2}", last_event_id):
        raise InvalidArgument(f"Last-Event-ID must be the id of an event in this stream, got {last_event_id!r:.80}.")
    cursor = StreamCursor(*map(int, last_event_id.split("-"))) if last_event_id else StreamCursor()
    summary = await run.get_summary()
    # An operator's frames are not redacted, so the run's owner must not share their feed.
    key = (run.stored_id, caller.is_operator, summary["started"], summary["ended"])
    multiplexer, is_final = caller.backend.stream_multiplexer, summary["ended"] is not None
    body_iterator = multiplexer.iter_data(key, partial(_iter_frames, run), cursor, is_final=is_final)
    return DeferredStream(body_iterator, {"X-Accel-Buffering": "no"})


def _encode_frame(event_id: str, event_name: str, data: bytes) -> bytes:
    return b"id: %b\nevent: %b\ndata: %b\n\n" % (event_id.encode(), event_name.encode(), data)


def _encode_item(item: Event | Chunk | Gap) -> bytes:
    if isinstance(item, Event):
        return item.model_dump_json().encode()
    if isinstance(item, Gap):
        return msgspec.json.encode(item)
    fields: dict[str, object] = {"text": item.text, "agent": item.agent, "event": item.event, "attempt": item.attempt}
    if item.data is not None:
        encoded = encode_message(item.data)
        event = Event(topic=encoded.topic, payload=load_untyped(encoded.payload))
        fields["data"] = msgspec.Raw(event.model_dump_json(include={"topic", "payload"}))
    return msgspec.json.encode(fields)


async def _iter_frames(run: CallerRun, start_cursor: StreamCursor) -> AsyncGenerator[tuple[StreamCursor | None, bytes]]:
    async with aclosing(run.stream_from(start_cursor, _KEEP_ALIVE_INTERVAL_SECONDS)) as stream:
        async for cursor, item in stream:
            if item is None:
                yield None, b":\n\n"  # A comment frame keeps an idle connection open.
                continue
            yield cursor, _encode_frame("-".join(map(str, cursor)), type(item).__name__.lower(), _encode_item(item))
    result = await run.result()
    yield None, _encode_frame(_END_EVENT_ID, "end", msgspec.json.encode(result.view))
