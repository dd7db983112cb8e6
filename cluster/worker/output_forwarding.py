"""Forwards a worker's standard output, standard error and log records to the driver.

A subprocess or a C library bypasses `sys.stdout` and `sys.stderr`. Ray redirects file descriptors 1 and 2 to log files,
which this module tails. A pipe would deadlock once a library filled it while holding the GIL.
"""

import asyncio
import codecs
import contextlib
import ctypes
import io
import os
import sys
import threading
from typing import Any, Literal

from raybus.actors.async_utils import ChangeNotifier
from raybus.cluster.transport.rpc import RpcClient
from raybus.cluster.worker.log_forwarding import LogConfig, LogForwarder

StreamName = Literal["stdout", "stderr"]

MAX_CHUNK_LENGTH = 1 << 16
MAX_UNACKNOWLEDGED_LENGTH = 1 << 20
"""The number of characters in flight above which a writer blocks, as it would on a full pipe."""
TAIL_INTERVAL_SECONDS = 0.2
_CALL_OVERHEAD_LENGTH = 1_000
"""Added to each call's length, because the driver's cost for a small chunk is dominated by the call."""
_OVERLAP_BYTES = 256


class OutputForwarder:
    """Replaces this process's standard streams and log handlers. Create it on the event loop of `client`."""

    def __init__(self, client: RpcClient) -> None:
        self._client = client
        self._loop = asyncio.get_running_loop()
        self._loop_thread_id = threading.get_ident()
        self._is_forked_child = False
        self._unacknowledged_length = 0
        self._changes = ChangeNotifier()
        self._original_streams = sys.stdout, sys.stderr
        self._tailers: dict[StreamName, FileTailer] = {}
        self._streams = [
            io.TextIOWrapper(
                _ForwardingStream(self, name, descriptor), "utf-8", "backslashreplace", "\n", line_buffering=True
            )
            for name, descriptor in (("stdout", 1), ("stderr", 2))
        ]

    def install(self, log_config: LogConfig) -> None:
        """Start forwarding `sys.stdout`, `sys.stderr`, and the log records that the driver's `log_config` enables."""
        sys.stdout, sys.stderr = self._streams
        self._log_forwarder = LogForwarder(
            log_config, lambda record: self.send_call(len(record), "emit_log_record", record)
        )
        self._log_forwarder.install()
        # A forked child has no running event loop to send on.
        if sys.platform != "win32":
            os.register_at_fork(after_in_child=self._uninstall_after_fork)

    def tail_files(self, stdout_path: str, stderr_path: str) -> None:
        """Forward whatever is appended to the two files, for the lifetime of this process."""
        self._tailers = {"stdout": FileTailer(stdout_path), "stderr": FileTailer(stderr_path)}
        self._tail_task = asyncio.create_task(self._poll_files())

    async def flush(self) -> None:
        """Wait until the driver has written all output so far."""
        for stream in self._streams:
            if not stream.closed:
                stream.flush()
        await asyncio.to_thread(_flush_c_streams)
        await self._forward_appended_text()
        await self._changes.wait_until(lambda: not self._unacknowledged_length)

    def send_call(self, length: int, method: str, *arguments: object) -> None:
        """Call the driver's `method` with `length` characters of output, from any thread.

        Returns once the request is written to the socket, so that output just before a crash is not lost.
        """
        if self._is_forked_child:
            return
        if threading.get_ident() == self._loop_thread_id:
            self._send_immediately(length, method, arguments)
        else:
            sending = self._send_with_backpressure(length, method, arguments)
            asyncio.run_coroutine_threadsafe(sending, self._loop).result()

    async def _poll_files(self) -> None:
        while True:
            await asyncio.sleep(TAIL_INTERVAL_SECONDS)
            await self._forward_appended_text()

    async def _forward_appended_text(self) -> None:
        for stream_name, tailer in self._tailers.items():
            while text := tailer.read(MAX_CHUNK_LENGTH):
                self._send_immediately(len(text), "write_output", (stream_name, text))
                await self._wait_for_capacity()

    async def _wait_for_capacity(self) -> None:
        await self._changes.wait_until(lambda: self._unacknowledged_length < MAX_UNACKNOWLEDGED_LENGTH)

    async def _send_with_backpressure(self, length: int, method: str, arguments: tuple[object, ...]) -> None:
        await self._wait_for_capacity()
        self._send_immediately(length, method, arguments)

    def _send_immediately(self, length: int, method: str, arguments: tuple[object, ...]) -> None:
        length += _CALL_OVERHEAD_LENGTH

        def on_acknowledged(_: object) -> None:
            self._unacknowledged_length -= length
            self._changes.notify()

        self._client.send_request(method, *arguments).add_done_callback(on_acknowledged)
        self._unacknowledged_length += length

    def _uninstall_after_fork(self) -> None:
        sys.stdout, sys.stderr = self._original_streams
        self._log_forwarder.uninstall()
        self._is_forked_child = True


class _ForwardingStream(io.BufferedIOBase):
    def __init__(self, forwarder: OutputForwarder, stream_name: str, descriptor: int) -> None:
        self.name = f"<{stream_name}>"
        self._forwarder = forwarder
        self._stream_name = stream_name
        self._descriptor = descriptor

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._descriptor

    def write(self, buffer: Any) -> int:
        data = bytes(buffer)
        text = data.decode(errors="backslashreplace")
        for offset in range(0, len(text), MAX_CHUNK_LENGTH):
            chunk = text[offset : offset + MAX_CHUNK_LENGTH]
            self._forwarder.send_call(len(chunk), "write_output", self._stream_name, chunk)
        return len(data)


class FileTailer:
    """Reads the text that is appended to the file at `path` after this object's creation."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._offset = 0
        self._overlap = b""
        """The bytes before `_offset`. If they change, the file was truncated, as by `echo > /dev/stderr`."""
        self._decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")
        self.read(-1)

    def read(self, max_bytes: int) -> str:
        """Return the text of up to `max_bytes` new bytes, which is empty if there are none or the file is missing."""
        try:
            with open(self._path, "rb") as file:
                file.seek(self._offset - len(self._overlap))
                if file.read(len(self._overlap)) != self._overlap:
                    self._offset, self._overlap = file.seek(0), b""
                data = file.read(max_bytes)
        except OSError:
            return ""
        self._offset += len(data)
        self._overlap = (self._overlap + data)[-_OVERLAP_BYTES:]
        return self._decoder.decode(data)


def write_to_stream(stream_name: StreamName, text: str) -> None:
    """Write a worker's `text` to this process's stream. The text is dropped if the stream is closed."""
    with contextlib.suppress(OSError, ValueError):
        stream = getattr(sys, stream_name)
        encoding = getattr(stream, "encoding", None) or "utf-8"
        print(text.encode(encoding, "backslashreplace").decode(encoding), end="", file=stream, flush=True)


def _flush_c_streams() -> None:
    """Flush C's stdio buffers, which are otherwise lost when Ray kills the process. This call can block."""
    if sys.platform != "win32":
        ctypes.CDLL(None).fflush(None)
