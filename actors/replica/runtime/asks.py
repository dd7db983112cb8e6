"""Implements `ctx.ask` and `ctx.gather`."""

import asyncio
from collections.abc import Iterable
from functools import lru_cache, partial
from hashlib import blake2b
from itertools import chain
from typing import Any

from msgspec import msgpack

from raybus.actors import type_hints
from raybus.actors.messages import Event, Failed, Failure, Message
from raybus.actors.protocol.blobs import BlobContents
from raybus.actors.protocol.metadata import strip_metadata
from raybus.actors.protocol.step_records import ASK, StepRecord
from raybus.actors.protocol.wire import OutgoingMessage, StartAsk, TurnCallResult
from raybus.actors.replica.runtime.matching import Call
from raybus.actors.replica.runtime.replay import label_payload_fields
from raybus.actors.replica.runtime.turn_runtime import TurnRuntime
from raybus.actors.replica.turn_blobs import add_message_blobs, store_turn_blobs
from raybus.actors.serialization import compute_fingerprint, get_codec, load_untyped
from raybus.actors.serialization.envelopes import TopicOverride, decode_message
from raybus.actors.serialization.fingerprint import get_identifying_fields

ReplyTypes = dict[str, type[Message]]


async def ask(runtime: TurnRuntime, message: object, replies: tuple[Any, ...]) -> Any:
    runtime.check_callable()
    reply_types = _index_reply_types(replies)
    (request,) = await _prepare_asks(runtime, (message,), reply_types)
    try:
        outcome = _decode_outcome(
            await runtime.wait_for_broker(runtime.turn.call(request), (request.call,)), reply_types
        )
    finally:
        runtime.turn.cancel_call(request.call)
    if isinstance(outcome, Failed):
        raise outcome
    return outcome


async def gather(runtime: TurnRuntime, messages: Iterable[object], reply: Any, return_exceptions: bool) -> list[Any]:
    runtime.check_callable()
    if isinstance(messages, Message | Event):
        raise TypeError("ctx.gather takes a list of messages. For a single one, use ctx.ask.")
    if not isinstance(return_exceptions, bool):
        raise TypeError("ctx.gather takes several types of reply as a tuple, as in ctx.gather(questions, (Yes, No)).")
    reply_types, turn = _index_reply_types((reply,)), runtime.turn
    requests = await _prepare_asks(runtime, messages, reply_types)
    if not requests:
        return []
    futures = [turn.call(request) for request in requests]
    completion: asyncio.Future[TurnCallResult | None] = asyncio.get_running_loop().create_future()
    pending_count = len(futures)

    def on_result(future: "asyncio.Future[TurnCallResult]") -> None:
        nonlocal pending_count
        pending_count -= 1
        if completion.done():
            pass
        elif future.cancelled():
            completion.cancel()
        elif future.result().dead_letter is not None and not return_exceptions:
            completion.set_result(future.result())
        elif not pending_count:
            completion.set_result(None)

    for future in futures:
        future.add_done_callback(on_result)
    try:
        failed_result = await runtime.wait_for_broker(completion, tuple(request.call for request in requests))
    finally:
        for request in requests if pending_count else ():
            turn.cancel_call(request.call)
    if failed_result is not None:
        raise _decode_outcome(failed_result, reply_types)
    return [_decode_outcome(future.result(), reply_types) for future in futures]


async def _prepare_asks(runtime: TurnRuntime, messages: Iterable[object], reply_types: ReplyTypes) -> list[StartAsk]:
    """Return the requests for `messages`, each under the key of the earlier attempt's ask that it repeats, if any."""
    frame, replay, replies = runtime.get_current_frame(), runtime.replay, tuple(sorted(reply_types))
    frame.mark_effect()
    asks, unmatched_calls = [], []
    blob_contents: BlobContents = {}
    for message in messages:
        outgoing = runtime.encode_outgoing(message)
        if type(outgoing) is not OutgoingMessage:
            add_message_blobs(blob_contents, [outgoing])
        group = frame.prefix + _hash_question(runtime.request.format, message, outgoing, replies)
        ask = StartAsk(runtime.request.lease, 0, "", outgoing, replies, frame.allocate_position(group))
        asks.append(ask)
        if replay is None:
            ask.key = f"{group}#{frame.count_occurrence(group)}"
            continue
        record = StepRecord(b"", kind=ASK, name=outgoing.topic, parent=frame.prefix, position=ask.position)
        call = Call(group, record, partial(label_payload_fields, outgoing.payload))
        if replay.claim_exact(call, frame):
            ask.key = call.key
        else:
            unmatched_calls.append((ask, call))
    for ask, call in unmatched_calls:
        assert replay is not None
        await replay.claim_inexact(call, frame)
        ask.key = call.key
    if blob_contents:
        await store_turn_blobs(runtime.turn, blob_contents)
    return asks


def _hash_question(journal_format: int, message: object, outgoing: OutgoingMessage, replies: tuple[str, ...]) -> str:
    content = strip_metadata(outgoing.payload)
    if journal_format == 1:
        return blake2b(msgpack.encode((outgoing.topic, content, replies)), digest_size=12).hexdigest()
    if isinstance(message, TopicOverride):
        message = message.message
    fields = (get_identifying_fields(message) or {}) if isinstance(message, Message) else load_untyped(content)
    return compute_fingerprint(outgoing.topic, *replies, *chain.from_iterable(sorted(fields.items())))


def _flatten_reply_types(reply: Any) -> list[Any]:
    if isinstance(reply, type):
        return [reply]
    if isinstance(reply, tuple):
        return [reply_type for member in reply for reply_type in _flatten_reply_types(member)]
    return type_hints.get_union_members(reply)


def _index_reply_types(replies: tuple[Any, ...]) -> ReplyTypes:
    if len(replies) == 1 and isinstance(reply_type := replies[0], type):
        return _index_single_reply_type(reply_type)
    return _validate_reply_types(replies)


@lru_cache(maxsize=256)
def _index_single_reply_type(reply_type: type) -> ReplyTypes:
    return _validate_reply_types((reply_type,))


def _validate_reply_types(replies: tuple[Any, ...]) -> ReplyTypes:
    reply_types = _flatten_reply_types(replies)
    if not reply_types or not all(
        type_hints.is_subclass(reply_type, Message) and reply_type not in (Message, Failure)
        for reply_type in reply_types
    ):
        raise TypeError("An ask needs the Message subclass of its reply, as in ctx.ask(Question(...), Answer).")
    return {reply_type.__topic__: reply_type for reply_type in reply_types}


def _decode_outcome(reply: TurnCallResult, reply_types: ReplyTypes) -> Any:
    if reply.event is not None:
        return decode_message(reply.event, reply_types[reply.event.topic])
    assert reply.dead_letter is not None
    return Failed(get_codec(Failure).load(reply.dead_letter.failure), reply.dead_letter.id)
