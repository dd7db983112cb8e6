"""Ends a stream or a long poll whose credentials have expired or been revoked."""

import asyncio
import time
from collections.abc import Awaitable, Callable

from starlette.exceptions import HTTPException
from starlette.types import Message, Send

from raybus.web.principal import Principal

REAUTHENTICATION_SECONDS = 5.0
"""The maximum age of the authentication under which a response's data is sent."""


class AuthorizedSender:
    """Passes messages to `send` while `identify` returns the name and the role of `principal`.

    Otherwise it drops them, sets `is_revoked`, and expires `request_timeout`, which cancels the request.
    """

    def __init__(
        self,
        send: Send,
        principal: Principal,
        identify: Callable[[], Awaitable[Principal | None]],
        request_timeout: asyncio.Timeout,
    ) -> None:
        self.is_revoked = False
        self._send = send
        self._principal = principal
        self._identify = identify
        self._request_timeout = request_timeout
        self._authenticated_at = time.monotonic()

    async def send(self, message: Message) -> None:
        """Send an ASGI `message`. Only a status of 200 and the parts of a streamed body need valid credentials."""
        is_stale = time.monotonic() - self._authenticated_at >= REAUTHENTICATION_SECONDS
        if is_stale and not self.is_revoked and (message.get("more_body") or message.get("status") == 200):
            await self._authenticate()
        if not self.is_revoked:
            await self._send(message)

    async def _authenticate(self) -> None:
        try:
            principal = await self._identify()
        except HTTPException:
            principal = None
        if principal is not None and (principal.name, principal.role) == (self._principal.name, self._principal.role):
            self._authenticated_at = time.monotonic()
        else:
            self.is_revoked = True
            if not self._request_timeout.expired():
                self._request_timeout.reschedule(0)
