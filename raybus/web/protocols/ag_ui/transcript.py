"""Converts the updates of a task to the messages of an AG-UI client.

Every connection reads the updates from the task's start. A message's id is its turn and its index, so what the client
has from an earlier connection is compared with the updates, and only the difference is sent.
"""

import itertools
import json
from collections.abc import Iterable
from typing import Any

from ag_ui import core

from raybus.actors.messages import Gap
from raybus.model_calls.tool_messages import ToolCall, ToolResult
from raybus.web.protocols.ag_ui.client_messages import ClientMessages, Events
from raybus.web.protocols.message_mapping import find_payload_text
from raybus.web.protocols.tasks import Retraction, TaskOutput, TaskUpdate, TextDelta, TypedChunk

_MAX_COMPARED_TURNS = 64
"""An output is compared with the text of this many turns, those that have streamed most recently."""


def _format_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _build_function_call(payload: dict[str, Any]) -> core.FunctionCall:
    return core.FunctionCall(name=payload["name"], arguments=_format_json(payload["arguments"]))


def _list_message_ids(messages: ClientMessages, stream_id: str, start_index: int = 0) -> list[str]:
    message_ids = (f"{stream_id}/{index}" for index in itertools.count(start_index))
    return list(itertools.takewhile(messages.by_id.__contains__, message_ids))


class _TurnWriter:
    """Writes the chunks of one turn. A message is confirmed once this connection has read its chunks."""

    def __init__(self, messages: ClientMessages, stream_id: str) -> None:
        self._messages = messages
        self._stream_id = stream_id
        self._confirmed_count = 0
        self._text_id: str | None = None
        """The message that more text is appended to."""
        self._initial_text = ""
        """What the client had of that message."""
        self._confirmed_length = 0

    @property
    def _next_id(self) -> str:
        return f"{self._stream_id}/{self._confirmed_count}"

    def skip_lost_chunks(self, first_chunk: TextDelta | TypedChunk) -> None:
        """Confirm all that the client has, unless `first_chunk` shows that the turn has started again."""
        if isinstance(first_chunk, TextDelta):
            text = self._messages.get_text(self._next_id)
            is_restart = text is not None and first_chunk.text.startswith(text[: len(first_chunk.text)])
        elif is_restart := first_chunk.topic == ToolCall.__topic__:
            call = self._messages.get_tool_call(self._next_id)
            is_restart = call is not None and call.id == first_chunk.payload["id"]
        if not is_restart:
            self._confirmed_count = len(_list_message_ids(self._messages, self._stream_id))

    def remove_unconfirmed(self) -> Events:
        """Remove what the client has beyond the chunks that this connection has read."""
        texts_by_id = {}
        if self._text_id is not None and self._confirmed_length < len(self._initial_text):
            texts_by_id[self._text_id] = self._initial_text = self._initial_text[: self._confirmed_length]
        removed_ids = _list_message_ids(self._messages, self._stream_id, self._confirmed_count)
        if removed_ids or texts_by_id:
            yield from self._messages.revise(removed_ids, texts_by_id)

    def retract(self) -> Events:
        """Remove all messages of the turn."""
        self._confirmed_count, self._text_id = 0, None
        yield from self.remove_unconfirmed()

    def write_text(self, text: str) -> Events:
        if self._text_id is None:
            # Blank lines separate the text from that before a tool call, which is another message here.
            if self._confirmed_count and not (text := text.lstrip("\n")):
                return
            if (initial_text := self._messages.get_text(self._next_id)) is None:
                yield from self.remove_unconfirmed()
            self._text_id, self._initial_text, self._confirmed_length = self._next_id, initial_text or "", 0
            self._confirmed_count += 1
        known_text = self._initial_text[self._confirmed_length : self._confirmed_length + len(text)]
        if not text.startswith(known_text):
            yield from self.remove_unconfirmed()
            known_text = ""
        self._confirmed_length += len(text)
        if new_text := text[len(known_text) :]:
            yield from self._messages.append_text(self._text_id, new_text)

    def _end_text(self) -> Events:
        if self._text_id is not None:
            if self._confirmed_length < len(self._initial_text):
                yield from self.remove_unconfirmed()
            yield from self._messages.end_text(self._text_id)
            self._text_id = None

    def write_tool_call(self, payload: dict[str, Any], client_call_ids: dict[str, str]) -> Events:
        """Write a `ToolCall`, and record in `client_call_ids` the id by which the client knows it."""
        yield from self._end_text()
        function, call = _build_function_call(payload), self._messages.get_tool_call(self._next_id)
        if call is None or call.function != function or call.id not in (payload["id"], self._next_id):
            yield from self.remove_unconfirmed()
            # Some models reuse ids, and the client would overwrite the earlier call.
            call_id = self._next_id if self._messages.has_tool_call(payload["id"]) else payload["id"]
            yield from self._messages.add_tool_call(self._next_id, call := core.ToolCall(id=call_id, function=function))
        client_call_ids[payload["id"]] = call.id
        self._confirmed_count += 1

    def write_tool_result(self, payload: dict[str, Any], call_id: str) -> Events:
        yield from self._end_text()
        result = payload["result"] if payload["error"] is None else {"error": payload["error"]}
        content = result if isinstance(result, str) else _format_json(result)
        known = self._messages.by_id.get(self._next_id)
        if not (isinstance(known, core.ToolMessage) and (known.tool_call_id, known.content) == (call_id, content)):
            yield from self.remove_unconfirmed()
            yield from self._messages.add_tool_result(
                core.ToolMessage(id=self._next_id, tool_call_id=call_id, content=content)
            )
        self._confirmed_count += 1


class Transcript:
    """The messages of the task `task_id` among those of a client."""

    def __init__(self, messages: ClientMessages, task_id: str) -> None:
        self._messages = messages
        self._output_prefix = f"{task_id}/output/"
        self._writers: dict[str, _TurnWriter] = {}
        self._client_call_ids: dict[str, str] = {}
        self._has_gap = False
        self._unmatched_stream_ids = dict.fromkeys(
            message_id.rpartition("/")[0]
            for message_id in messages.by_id
            if message_id.startswith(f"{task_id}/") and not message_id.startswith(self._output_prefix)
        )
        """The turns whose text no output has repeated, in the order of their last chunks."""

    def get_client_call_id(self, call_id: str) -> str:
        """Return the id by which the client knows the model's last tool call with the id `call_id`."""
        return self._client_call_ids.get(call_id, call_id)

    def write_update(self, update: TaskUpdate) -> Events:
        """Yield the events of a chunk, a retraction or an output. Other updates have none."""
        if isinstance(update, TextDelta):
            yield from self._get_writer(update).write_text(update.text)
        elif isinstance(update, TypedChunk):
            yield from self._write_typed_chunk(update)
        elif isinstance(update, Retraction):
            yield from self._get_writer(update).retract()
        elif isinstance(update, TaskOutput):
            yield from self._write_output(update)
        elif isinstance(update, Gap):
            self._has_gap = True

    def finish(self) -> Events:
        """Yield the events that must precede the end of the AG-UI run."""
        yield from self._remove_unconfirmed(self._writers)
        yield from self._messages.end_all_texts()

    def _get_writer(self, update: TextDelta | TypedChunk | Retraction) -> _TurnWriter:
        if (writer := self._writers.get(update.stream_id)) is None:
            writer = self._writers[update.stream_id] = _TurnWriter(self._messages, update.stream_id)
            if self._has_gap and not isinstance(update, Retraction):
                writer.skip_lost_chunks(update)
        self._unmatched_stream_ids.pop(update.stream_id, None)
        self._unmatched_stream_ids[update.stream_id] = None
        return writer

    def _remove_unconfirmed(self, stream_ids: Iterable[str]) -> Events:
        """Remove the rest of an earlier, longer attempt. A turn whose chunks a restart has discarded is kept."""
        for stream_id in filter(self._writers.__contains__, stream_ids):
            yield from self._writers[stream_id].remove_unconfirmed()

    def _write_typed_chunk(self, chunk: TypedChunk) -> Events:
        if chunk.topic == ToolCall.__topic__:
            yield from self._get_writer(chunk).write_tool_call(chunk.payload, self._client_call_ids)
        elif chunk.topic != ToolResult.__topic__:
            yield core.CustomEvent(name=chunk.topic, value=chunk.payload)
        elif self._messages.has_tool_call(call_id := self.get_client_call_id(chunk.payload["id"])):
            yield from self._get_writer(chunk).write_tool_result(chunk.payload, call_id)

    def _write_output(self, output: TaskOutput) -> Events:
        if (text := find_payload_text(output.payload)) is None:
            yield core.CustomEvent(name=output.topic, value=output.payload)
            text = output.payload.get("text")
        message_id = f"{self._output_prefix}{output.index}"
        if not (isinstance(text, str) and text) or message_id in self._messages.by_id:
            return
        recent_stream_ids = list(itertools.islice(reversed(self._unmatched_stream_ids), _MAX_COMPARED_TURNS))
        yield from self._remove_unconfirmed(recent_stream_ids)
        stream_id, streamed_id = self._find_streamed_message(text, recent_stream_ids)
        if stream_id is None:
            yield from self._messages.append_text(message_id, text)
            yield from self._messages.end_text(message_id)
            return
        del self._unmatched_stream_ids[stream_id]
        if streamed_id is not None:
            yield from self._messages.revise((), {streamed_id: text})

    def _find_streamed_message(self, text: str, stream_ids: Iterable[str]) -> tuple[str | None, str | None]:
        """Return the turn that has streamed the output `text`, and its message if the client has only part of it."""
        partial_match: tuple[str | None, str | None] = None, None
        compact_text = None
        for stream_id in stream_ids:
            message_ids = _list_message_ids(self._messages, stream_id)
            texts_by_id = {id: "".join(part.split()) for id in message_ids if (part := self._messages.get_text(id))}
            if not texts_by_id:
                continue
            compact_text = compact_text or "".join(text.split())
            last_id, last_text = next(reversed(texts_by_id.items()))
            if compact_text in (last_text, "".join(texts_by_id.values())):
                return stream_id, None
            is_partial = self._has_gap if stream_id in self._writers else compact_text.startswith(last_text)
            if is_partial and last_id == message_ids[-1] and partial_match[0] is None:
                partial_match = stream_id, last_id
        return partial_match
