"""Serves the gateway on its own port, with uvicorn."""

import asyncio
import logging
import socket
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager

import uvicorn

from raybus.actors.errors import RaybusError
from raybus.actors.validation import require_int
from raybus.client.system import System
from raybus.web.access_control import Authenticate, check_token, is_loopback
from raybus.web.asgi import gateway, normalize_root_path
from raybus.web.gc_scheduling import schedule_full_collections
from raybus.web.http_protocol import create_protocol_class
from raybus.web.protocols import ServedTypes

PORT = 8470
"""The default TCP port."""
_SHUTDOWN_GRACE_SECONDS = 1.0
_SHUTDOWN_TIMEOUT_SECONDS = 5
"""After this, uvicorn drops the connections of clients that have not read their last response."""
_KEEP_ALIVE_TIMEOUT_SECONDS = 75
"""Exceeds the idle timeouts of common clients and proxies, so that no request races with the connection's close."""

_logger = logging.getLogger("raybus")


class _EmbeddedServer(uvicorn.Server):
    """A uvicorn server that installs no signal handlers. The app's own handlers cancel the serving task."""

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield


def check_address(
    host: str, port: int, token: str | None, root_path: str = "", *, has_authenticate: bool = False
) -> None:
    """Raise `ValueError` if `serve` would reject these arguments, so that a program can fail before starting an app."""
    require_int("port", port, minimum=0, maximum=65_535)
    check_token(token)
    normalize_root_path(root_path)
    if token is None and not has_authenticate and not is_loopback(host):
        raise ValueError(
            f"host={host!r} is not a loopback address, so the gateway requires a token. "
            "Set one with token=, or with RAYBUS_TOKEN for `raybus serve`, or pass authenticate=."
        )


def _bind_socket(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise RaybusError(f"Cannot listen on {host} port {port}: {error.strerror}. Choose another port.") from None
    # Accepted connections inherit this option. asyncio sets it only on sockets that it creates itself.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


@asynccontextmanager
async def listen(
    system: System,
    host: str = "127.0.0.1",
    port: int = PORT,
    token: str | None = None,
    *,
    hosts: Iterable[str] = (),
    origins: Iterable[str] = (),
    root_path: str = "",
    authenticate: Authenticate | None = None,
    mcp: ServedTypes = None,
    a2a: ServedTypes = None,
    ag_ui: ServedTypes = None,
    deploy_arguments: Sequence[str] = (),
) -> AsyncIterator[str]:
    """Serve the gateway and the console for the duration of the context, and yield their URL.

    The parameters that are not listed here are those of `gateway`.

    Args:
        system: The running system to serve.
        host: The address to bind.
        port: The TCP port to bind. With 0, the operating system selects a free port.
        token: An operator's bearer token. It or `authenticate` is required unless `host` is a loopback address.
        deploy_arguments: The arguments of `raybus deploy` for `POST /deploy`. Without any, that operation is refused.

    Raises:
        ValueError: `port` or `token` is invalid, or `host` requires a token.
        RaybusError: The address cannot be bound.
    """
    check_address(host, port, token, has_authenticate=authenticate is not None)
    allowed_hosts = [hosts] if isinstance(hosts, str) else [*hosts]
    if not is_loopback(host):
        allowed_hosts += [host, socket.gethostname()]
    asgi_app = gateway(
        system,
        token=token,
        hosts=allowed_hosts,
        origins=origins,
        root_path=root_path,
        authenticate=authenticate,
        mcp=mcp,
        a2a=a2a,
        ag_ui=ag_ui,
    )
    asgi_app.enable_deploys(deploy_arguments)
    config = uvicorn.Config(
        asgi_app,
        http=create_protocol_class(),
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        server_header=False,
        proxy_headers=False,
        timeout_graceful_shutdown=_SHUTDOWN_TIMEOUT_SECONDS,
        timeout_keep_alive=_KEEP_ALIVE_TIMEOUT_SECONDS,
    )
    server = _EmbeddedServer(config)
    with _bind_socket(host, port) as listener:
        url = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        async with asgi_app.lifespan():
            server_task = asyncio.create_task(server.serve([listener]))
            try:
                yield url
            finally:
                server.should_exit = True
                asgi_app.cancel_requests_after(_SHUTDOWN_GRACE_SECONDS)
                await server_task


async def serve(
    system: System,
    host: str = "127.0.0.1",
    port: int = PORT,
    token: str | None = None,
    *,
    hosts: Iterable[str] = (),
    origins: Iterable[str] = (),
    root_path: str = "",
    authenticate: Authenticate | None = None,
    mcp: ServedTypes = None,
    a2a: ServedTypes = None,
    ag_ui: ServedTypes = None,
    deploy_arguments: Sequence[str] = (),
    ready: Callable[[str], object] | None = None,
) -> None:
    """Serve the gateway and the console until SIGTERM or Ctrl-C.

    `ready` is called with the URL once the port is bound. The other parameters are those of `listen`.
    Raises the errors of `listen` and of `System.serve`.
    """
    async with listen(
        system,
        host,
        port,
        token,
        hosts=hosts,
        origins=origins,
        root_path=root_path,
        authenticate=authenticate,
        mcp=mcp,
        a2a=a2a,
        ag_ui=ag_ui,
        deploy_arguments=deploy_arguments,
    ) as url:
        _logger.info("Serving the console and the gateway at %s", url)
        if ready is not None:
            ready(url)
        with schedule_full_collections():
            await system.serve()
