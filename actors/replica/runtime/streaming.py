"""Buffers a turn's chunks, so that `ctx.retract` can resend them without the retracted ones."""

import heapq
import itertools
import threading
import weakref
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from raybus.actors.protocol.wire import OutgoingMessage, StreamChunk

_MAX_BUFFER_BYTES = 2 * 2**20
_CHUNK_OVERHEAD_BYTES = 100


class _BufferedChunk(NamedTuple):
    sequence_number: int
    frame_prefix: str
    """The prefix of the frame that streamed it."""
    content: str | OutgoingMessage
    size_bytes: int


class _RecentChunks:
    """The most recent chunks of one kind."""

    def __init__(self) -> None:
        self.chunks: deque[_BufferedChunk] = deque()
        self._size_bytes = 0

    def append(self, chunk: _BufferedChunk) -> None:
        self.chunks.append(chunk)
        self._size_bytes += chunk.size_bytes
        while self._size_bytes > _MAX_BUFFER_BYTES:
            self._size_bytes -= self.chunks.popleft().size_bytes

    def remove_frame(self, frame_prefix: str) -> None:
        self.chunks = deque(chunk for chunk in self.chunks if not chunk.frame_prefix.startswith(frame_prefix))
        self._size_bytes = sum(chunk.size_bytes for chunk in self.chunks)


class StreamBuffer:
    """Sends the chunks of one attempt. Text and messages are bounded separately, so that neither evicts the other."""

    def __init__(self, lease: int, send: Callable[[StreamChunk], None]) -> None:
        self._lease = lease
        # The runtime references this buffer, and a cycle would keep the turn's payloads until the next collection.
        self._weak_send = weakref.WeakMethod(send)
        self._revision = 0
        self._sequence_numbers = itertools.count()
        self._texts = _RecentChunks()
        self._messages = _RecentChunks()
        self._lock = threading.Lock()

    def _send(self, content: str | OutgoingMessage, checkpoint: str = "") -> None:
        if send := self._weak_send():
            if isinstance(content, str):
                send(StreamChunk(self._lease, content, self._revision, "", b"", checkpoint))
            else:
                send(StreamChunk(self._lease, "", self._revision, content.topic, content.payload))

    def append(self, frame_prefix: str, content: str | OutgoingMessage, checkpoint: str = "") -> None:
        recent, size = (
            (self._texts, len(content)) if isinstance(content, str) else (self._messages, len(content.payload))
        )
        with self._lock:
            self._send(content, checkpoint)
            recent.append(
                _BufferedChunk(next(self._sequence_numbers), frame_prefix, content, size + _CHUNK_OVERHEAD_BYTES)
            )

    def retract(self, frame_prefix: str) -> None:
        """Resend what remains under a new revision, starting with a text chunk. Consecutive texts are joined."""
        with self._lock:
            self._texts.remove_frame(frame_prefix)
            self._messages.remove_frame(frame_prefix)
            self._revision += 1
            texts = [""]
            for chunk in heapq.merge(self._texts.chunks, self._messages.chunks):
                if isinstance(chunk.content, str):
                    texts.append(chunk.content)
                    continue
                if texts:
                    self._send("".join(texts))
                    texts.clear()
                self._send(chunk.content)
            if texts:
                self._send("".join(texts))
