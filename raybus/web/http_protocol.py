"""A uvicorn protocol that lets other requests overtake a burst of requests for streams.

Parsing a request and starting its task takes about 60 µs, so 1,000 at once would stall the event loop before the
gateway could queue them.
"""

import asyncio
import re
from collections import deque
from collections.abc import Callable

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

_STREAM_REQUEST_PATTERN = re.compile(rb"GET \S{1,8000}/events[ ?]")


def create_protocol_class() -> type[asyncio.Protocol]:
    """Return a protocol for one server. Its connections parse one request for a stream in each pass of the loop."""
    parse_calls: deque[Callable[[], None]] = deque()

    def parse_next_request() -> None:
        parse = parse_calls.popleft()
        if parse_calls:
            asyncio.get_running_loop().call_soon(parse_next_request)
        parse()

    class DeferringProtocol(HttpToolsProtocol):
        _deferred_data = b""

        def data_received(self, data: bytes | memoryview) -> None:
            if self._deferred_data or not _STREAM_REQUEST_PATTERN.match(data):
                self._parse_deferred_data()
                super().data_received(data)
                return
            self._deferred_data = bytes(data)
            if not parse_calls:
                self.loop.call_soon(parse_next_request)
            parse_calls.append(self._parse_deferred_data)

        def _parse_deferred_data(self) -> None:
            if data := self._deferred_data:
                self._deferred_data = b""
                super().data_received(data)

    return DeferringProtocol
