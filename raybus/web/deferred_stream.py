"""A streaming response that is sent after FastAPI has returned.

While a response streams inside FastAPI, its middleware and its task group hold over 100 objects. With 1,000 open
streams, a full garbage collection of those would stop every request for more than 100 ms.
"""

import asyncio
from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import aclosing
from typing import Final

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

STREAMS_SCOPE_KEY: Final = "raybus.deferred_streams"
"""The key of a list in the ASGI scope. The gateway sends each `DeferredStream` that a route has added to it."""


async def _expire_on_disconnect(receive: Receive, timeout: asyncio.Timeout) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    timeout.reschedule(0)


class DeferredStream(Response):
    """A response with status 200 and the server-sent events that `body_iterator` yields.

    If the gateway ends the body early, it sends `encode_error(status_code, detail)` last.
    """

    media_type = "text/event-stream"

    def __init__(
        self,
        body_iterator: AsyncGenerator[bytes],
        headers: Mapping[str, str],
        encode_error: Callable[[int, str], bytes] = lambda *_: b"",
    ) -> None:
        self.encode_error = encode_error
        self.status_code, self.background = 200, None
        self._body_iterator = body_iterator
        self.init_headers(headers)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope[STREAMS_SCOPE_KEY].append(self)

    async def send_response(self, receive: Receive, send: Send) -> None:
        """Send the response until its body ends or the client disconnects."""
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        try:
            async with aclosing(self._body_iterator), asyncio.timeout(None) as timeout:
                listener = asyncio.create_task(_expire_on_disconnect(receive, timeout))
                try:
                    async for data in self._body_iterator:
                        await send({"type": "http.response.body", "body": data, "more_body": True})
                finally:
                    listener.cancel()
        except TimeoutError:
            if not timeout.expired():
                raise
        await send({"type": "http.response.body"})
