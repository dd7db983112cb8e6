"""The gateway as an ASGI app."""

import asyncio
import re
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from functools import cache, partial
from urllib.parse import unquote

from fastapi import FastAPI, Request, Response
from opentelemetry import context, propagate, trace
from starlette.datastructures import State
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from raybus.app import App
from raybus.client.system import System
from raybus.web import console_files, routes
from raybus.web.access_control import AccessControl, Authenticate
from raybus.web.authorized_sender import AuthorizedSender
from raybus.web.backend import Backend, get_route_path
from raybus.web.callers import CALLER_SCOPE_KEY, Caller
from raybus.web.deferred_stream import STREAMS_SCOPE_KEY, DeferredStream
from raybus.web.principal import Role
from raybus.web.protocols import Protocols, ServedTypes
from raybus.web.responses import HANDLED_ERROR_TYPES, build_error_response, convert_error
from raybus.web.routers import add_operations

SystemSource = System | App | Callable[[], AbstractAsyncContextManager[System]]

_ROOT_PATH_PATTERN = re.compile(r"(/[\w.~-]+)*/?", re.ASCII)
_STOPPING_DETAIL = "The gateway is stopping. Retry the request, with the same Idempotency-Key if it had one."
_REVOKED_DETAIL = (
    "The credentials are no longer valid, or could not be checked. The run continues, so read it with valid ones."
)


def _add_common_headers(headers: Sequence[tuple[bytes, bytes]]) -> list[tuple[bytes, bytes]]:
    """Return a response's `headers` with `nosniff`, and with `no-store` unless it has set a `max-age`."""
    is_cacheable = any(name == b"cache-control" and b"max-age" in value for name, value in headers)
    cache_headers = [] if is_cacheable else [(b"cache-control", b"no-store")]
    return [*headers, (b"x-content-type-options", b"nosniff"), *cache_headers]


def _add_root_path(scope: Scope, root_path: str) -> Scope:
    """Return `scope` as if the gateway were mounted under `root_path`. A proxy may or may not have removed it."""
    scope = {**scope, "root_path": root_path + scope.get("root_path", "")}
    if not f"{scope['path']}/".startswith(f"{root_path}/"):
        scope["path"] = root_path + scope["path"]
        scope["raw_path"] = root_path.encode() + (scope.get("raw_path") or b"")
    return scope


def normalize_root_path(root_path: str) -> str:
    """Return `root_path` without a final slash, or raise `ValueError` if it is not an absolute URL path."""
    if not (isinstance(root_path, str) and _ROOT_PATH_PATTERN.fullmatch(root_path)):
        raise ValueError(f"root_path must be a URL path such as '/agents', got {root_path!r:.80}.")
    return root_path.removesuffix("/")


class Gateway:
    """An ASGI app that serves the HTTP API and the console. Create one with `gateway`."""

    def __init__(
        self, source: SystemSource, access_control: AccessControl, protocols: Protocols, root_path: str
    ) -> None:
        self._root_path = normalize_root_path(root_path)
        self._start_system = None if isinstance(source, System) else source.start if isinstance(source, App) else source
        self._backend = Backend(source if isinstance(source, System) else None)
        self._access_control = access_control
        self._protocols = protocols
        self._public_paths = {*console_files.FILES_BY_PATH, "/health", *protocols.public_paths}
        self._unnamed_operator = Caller(self._backend)
        self._request_timeouts: set[asyncio.Timeout] = set()
        self._shutdown_deadline: float | None = None
        self._state = State(
            {"backend": self._backend, "has_token": access_control.requires_credentials, "deploy_arguments": ()}
        )
        self._get_api = cache(self._build_api)
        self._handle_http: ASGIApp = self._handle_request
        if access_control.allowed_origins:
            self._handle_http = CORSMiddleware(
                self._handle_request,
                allow_origins=access_control.allowed_origins,
                allow_methods=["*"],
                allow_headers=["*"],
                allow_credentials=True,
                expose_headers=["Location", "Retry-After", "WWW-Authenticate"],
            )

    def _build_api(self, role: Role) -> FastAPI:
        api = FastAPI(
            openapi_url=None,
            lifespan=self.lifespan,
            redirect_slashes=False,
            exception_handlers=dict.fromkeys(HANDLED_ERROR_TYPES, self._handle_error),
            generate_unique_id_function=lambda route: route.name,
            # Only POST is traced, because the console's polling would create a trace every two seconds.
            telemetry={"exclude": lambda scope: scope.get("method") != "POST", "operation_spans": False},
        )
        api.state = self._state
        add_operations(api, role)
        api.router.routes += self._protocols.routes
        return api

    @property
    def system(self) -> System:
        """The running system, for use in the host app's routes. Raises `SystemStopped` before `lifespan` starts it."""
        return self._backend.system

    @asynccontextmanager
    async def lifespan(self, _: object = None) -> AsyncIterator[None]:
        """Run the app for the duration of the context.

        A mounted ASGI app receives no lifespan events, so pass this method to the host app: `FastAPI(lifespan=...)`.
        """
        async with AsyncExitStack() as stack:
            if self._start_system is not None:
                self._backend.set_system(await stack.enter_async_context(self._start_system()))
            yield

    def enable_deploys(self, arguments: Sequence[str]) -> None:
        """Make the deploy operations run `raybus deploy` with `arguments`, which name the app's file."""
        self._state.deploy_arguments = arguments

    def cancel_requests_after(self, delay_seconds: float) -> None:
        """Cancel all requests and streams after `delay_seconds`, including later ones. Their runs continue."""
        self._shutdown_deadline = asyncio.get_running_loop().time() + delay_seconds
        for request_timeout in self._request_timeouts:
            if not request_timeout.expired():
                request_timeout.reschedule(self._shutdown_deadline)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("path", "").endswith("/events"):
            await self._backend.stream_multiplexer.wait_for_admission()
        await (self._handle_http if scope["type"] == "http" else self._get_api("operator"))(scope, receive, send)

    async def _identify_caller(self, scope: Scope, headers: dict[bytes, bytes]) -> Caller | None:
        """Return the caller, or `None` on a path that is exempt from credentials. Raises `HTTPException`."""
        self._access_control.check_addresses(headers, (scope.get("server") or [""])[0])
        if not self._access_control.requires_credentials:
            return self._unnamed_operator
        if get_route_path(scope) in self._public_paths:
            return None
        principal = await self._access_control.identify_principal(scope, headers)
        return self._unnamed_operator if principal is None else Caller(self._backend, principal)

    def _build_error_response(self, scope: Scope, error: HTTPException) -> Response:
        arguments = error.status_code, str(error.detail), error.headers
        return self._protocols.build_error_response(get_route_path(scope), *arguments) or build_error_response(
            *arguments
        )

    async def _handle_error(self, request: Request, error: Exception) -> Response:
        return self._build_error_response(request.scope, convert_error(request, error))

    async def _handle_request(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._root_path:
            scope = _add_root_path(scope, self._root_path)
        headers, is_response_started = dict(scope["headers"]), False

        async def send_with_headers(message: Message) -> None:
            nonlocal is_response_started
            if not is_response_started:
                is_response_started, message["headers"] = True, _add_common_headers(message["headers"])
            await send(message)

        try:
            caller = await self._identify_caller(scope, headers)
        except HTTPException as error:
            return await self._build_error_response(scope, error)(scope, receive, send_with_headers)
        streams: list[DeferredStream] = []
        api = self._get_api("user" if caller is None else caller.principal.role)
        request_timeout = asyncio.timeout_at(self._shutdown_deadline)
        sender = None
        if caller is not None and caller is not self._unnamed_operator:
            identify = partial(self._access_control.identify_principal, scope, headers)
            sender = AuthorizedSender(send_with_headers, caller.principal, identify, request_timeout)
        send_response = send_with_headers if sender is None else sender.send
        raw_path = (scope.get("raw_path") or b"").replace(b"%2f", b"%2F")
        if b"%2F" in raw_path:
            scope = {**scope, "path": unquote(raw_path.replace(b"%2F", routes.SLASH_PLACEHOLDER.encode()))}
        context_token = None
        if b"traceparent" in headers and not trace.get_current_span().get_span_context().is_valid:
            context_token = context.attach(propagate.extract(Request(scope).headers))
        try:
            async with request_timeout:
                self._request_timeouts.add(request_timeout)
                await api({**scope, CALLER_SCOPE_KEY: caller, STREAMS_SCOPE_KEY: streams}, receive, send_response)
                for stream in streams:
                    await stream.send_response(receive, send_response)
        except TimeoutError:
            if not request_timeout.expired():
                raise
            status_code, detail = 503, _STOPPING_DETAIL
        else:
            if sender is None or not sender.is_revoked:
                return
        finally:
            self._request_timeouts.discard(request_timeout)
            if context_token is not None:
                context.detach(context_token)
        if sender is not None and sender.is_revoked:
            status_code, detail = 403, _REVOKED_DETAIL  # After a 401, many clients would publish the message again.
        if is_response_started:
            last_frame = streams[0].encode_error(status_code, detail) if streams else b""
            await send({"type": "http.response.body", "body": last_frame})
        else:
            response = self._build_error_response(scope, HTTPException(status_code, detail))
            await response(scope, receive, send_with_headers)


def gateway(
    source: SystemSource,
    *,
    token: str | None = None,
    hosts: Iterable[str] = (),
    origins: Iterable[str] = (),
    guarded: bool = False,
    root_path: str = "",
    authenticate: Authenticate | None = None,
    mcp: ServedTypes = None,
    a2a: ServedTypes = None,
    ag_ui: ServedTypes = None,
) -> Gateway:
    """Return an ASGI app that serves the HTTP API and the console.

    Args:
        source: A running `System`, an `App`, or a function that opens a system, such as `lambda: connect(name)`.
        token: An operator's bearer token. Without it or `authenticate`, the gateway accepts requests only on loopback.
        hosts: Additional host names to accept in the `Host` header.
        origins: Additional origins to accept in the `Origin` header. They get CORS headers.
        guarded: Whether the host app authenticates requests. If so, any address is served without a token.
        root_path: The path prefix under which a proxy exposes the gateway, such as `/agents`.
        authenticate: A function, sync or async, that returns the `Principal` of a request, or `None` to deny it.
        mcp: The message type, or types, to serve as MCP tools at `/mcp`.
        a2a: The message type, or types, to serve as the skills of an A2A agent.
        ag_ui: The message type, or types, to serve at `/ag-ui`.

    Raises:
        TypeError: An argument has another type.
        ModuleNotFoundError: The extra of a served protocol is not installed.
        ValueError: `token` is empty, or contains a space or a non-ASCII character, or `root_path` is not a path.
    """
    if not (isinstance(source, System | App) or callable(source)) or hasattr(source, "__aenter__"):
        raise TypeError(f"source must be an App, a System or a function such as app.start, got {source!r:.80}.")
    access_control = AccessControl(
        token=token, authenticate=authenticate, hosts=hosts, origins=origins, guarded=guarded
    )
    return Gateway(source, access_control, Protocols(mcp=mcp, a2a=a2a, ag_ui=ag_ui), root_path)
