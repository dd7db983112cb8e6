"""Authenticates a request, and checks its `Host` and `Origin` against DNS rebinding and cross-site requests."""

import hmac
import inspect
import logging
import re
from collections.abc import Awaitable, Callable, Iterable
from functools import lru_cache
from ipaddress import IPv4Address, IPv6Address, ip_address

from fastapi import Request
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.types import Scope

from raybus.web.principal import Principal

Authenticate = Callable[[Request], Principal | Awaitable[Principal | None] | None]

_logger = logging.getLogger("raybus")

_HOST_HEADER_PATTERN = re.compile(r"(?:\[(.+)\]|([^:]+))(?::[0-9]*)?")


@lru_cache(256)
def _parse_ip_address(host: str) -> IPv4Address | IPv6Address | None:
    try:
        address = ip_address(host)
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address


def is_loopback(host: str) -> bool:
    """Return whether `host` is `localhost` or a loopback IP address."""
    address = _parse_ip_address(host)
    return host == "localhost" if address is None else address.is_loopback


def check_token(token: str | None) -> None:
    """Raise `ValueError` if `token` cannot be sent as a bearer token."""
    if token is not None and not re.fullmatch(r"[!-~]+", token):
        raise ValueError("token must be non-empty ASCII without spaces. Generate one with `openssl rand -hex 24`.")


def _to_lowercase_set(names: Iterable[str]) -> set[str]:
    return {name.lower() for name in ([names] if isinstance(names, str) else names)}


class AccessControl:
    """Decides whether a request may reach the gateway, and as whom. `gateway` describes the parameters."""

    def __init__(
        self,
        *,
        token: str | None,
        authenticate: Authenticate | None,
        hosts: Iterable[str],
        origins: Iterable[str],
        guarded: bool,
    ) -> None:
        check_token(token)
        if not (authenticate is None or callable(authenticate)):
            raise TypeError(f"authenticate must be a function of the request, got {authenticate!r:.80}.")
        self._token = None if token is None else token.encode()
        self._authenticate = authenticate
        self._allowed_hosts = _to_lowercase_set(hosts)
        self.allowed_origins = _to_lowercase_set(origins)
        self.requires_credentials = token is not None or authenticate is not None
        self._allows_remote_clients = guarded or self.requires_credentials

    def _is_allowed_host(self, host_header: str) -> bool:
        match = _HOST_HEADER_PATTERN.fullmatch(host_header)
        hostname = (match[1] or match[2]) if match else ""
        if is_loopback(hostname) or hostname in self._allowed_hosts:
            return True
        # DNS rebinding needs a host name, so an IP address is safe.
        return self._allows_remote_clients and _parse_ip_address(hostname) is not None

    def check_addresses(self, headers: dict[bytes, bytes], server_address: str) -> None:
        """Raise `HTTPException` unless the `Host`, the `Origin` and the local `server_address` are allowed."""
        if (
            not self._allows_remote_clients
            and _parse_ip_address(server_address) is not None
            and not is_loopback(server_address)
        ):
            detail = "Without a token, the gateway accepts requests only on loopback. Set one with token=."
            raise HTTPException(403, detail)
        host = headers.get(b"host", b"").decode("latin-1").lower()
        if not self._is_allowed_host(host):
            detail = f"Host {host!r:.100} is not allowed. If it is yours, add it to hosts= or --allow-host."
            raise HTTPException(403, detail)
        if b"origin" in headers:
            origin = headers[b"origin"].decode("latin-1").lower()
            if origin not in (f"http://{host}", f"https://{host}") and origin not in self.allowed_origins:
                detail = f"Origin {origin!r:.100} is not allowed. If it is yours, add it to origins= or --allow-origin."
                raise HTTPException(403, detail)

    async def identify_principal(self, scope: Scope, headers: dict[bytes, bytes]) -> Principal | None:
        """Return the principal of a request, or `None` for the token's holder. Raises `HTTPException` to deny it."""
        if self._token is not None:
            scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
            if scheme.lower() == b"bearer" and hmac.compare_digest(token.strip(), self._token):
                return None
        if self._authenticate is None:
            detail = "The token is missing or invalid. Send it as `Authorization: Bearer <token>`."
        elif principal := await _call_authenticate(self._authenticate, Request(scope)):
            return principal
        else:
            detail = "The credentials are missing or invalid."
        raise HTTPException(401, detail, {"WWW-Authenticate": "Bearer"})


async def _call_authenticate(authenticate: Authenticate, request: Request) -> Principal | None:
    """Call `authenticate`, in a thread unless it is async. An error other than `HTTPException` becomes status 500."""
    try:
        is_async = inspect.iscoroutinefunction(authenticate)
        result = authenticate(request) if is_async else await run_in_threadpool(lambda: authenticate(request))
        principal = await result if inspect.isawaitable(result) else result
        if not isinstance(principal, Principal | None):
            raise TypeError(f"authenticate must return a Principal or None, got {type(principal).__name__}.")
    except HTTPException:
        raise
    except Exception:
        _logger.exception("The gateway denied a request because its authenticate function failed.")
        raise HTTPException(500, "The credentials could not be checked. The gateway's log has the cause.") from None
    return principal
