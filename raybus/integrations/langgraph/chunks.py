"""Streams a graph's text and tool calls. A node's record keeps them, so that a later attempt can stream them again."""

import threading
from collections.abc import Sequence
from typing import Any, TypeAlias

from raybus.model_calls import tool_chunks
from raybus.model_calls.metering import RequestMeter, RequestPolicy, stream_complete_text

RecordedChunk: TypeAlias = Sequence[Any]
"""`("text", text)`, or a key of `_TOOL_STREAMERS` and the JSON arguments of that function."""

_TOOL_STREAMERS: dict[str, Any] = {
    "call": tool_chunks.stream_tool_call,
    "result": tool_chunks.stream_tool_result,
    "error": tool_chunks.stream_tool_error,
}


class ChunkWriter:
    """Streams one response at a time, so that the texts of parallel branches do not interleave."""

    def __init__(self, policy: RequestPolicy, *, is_enabled: bool) -> None:
        self.is_enabled = is_enabled
        self._policy = policy
        self._streaming_meter: RequestMeter | None = None
        self._pending_texts: list[str] = []
        self._lock = threading.Lock()

    def acquire_stream(self, meter: RequestMeter) -> bool:
        """From any thread: return whether `meter` may stream its text as it arrives, until `release_stream`."""
        with self._lock:
            self._streaming_meter = self._streaming_meter or meter
            return self._streaming_meter is meter

    def release_stream(self, meter: RequestMeter) -> None:
        """Stream the responses that have finished while `meter` was streaming, if it was."""
        with self._lock:
            if self._streaming_meter is meter:
                meter.accept_text()
                self._streaming_meter = None
                self._flush_texts()

    def write_chunk(self, chunk: RecordedChunk) -> None:
        if not self.is_enabled:
            return
        if chunk[0] != "text":
            _TOOL_STREAMERS[chunk[0]](self._policy.ctx, *chunk[1:])
            return
        with self._lock:
            self._pending_texts.append(chunk[1])
            if self._streaming_meter is None:
                self._flush_texts()

    def _flush_texts(self) -> None:
        for text in self._pending_texts:
            stream_complete_text(self._policy, text)
        self._pending_texts.clear()
