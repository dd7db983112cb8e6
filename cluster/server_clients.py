"""Connects to Redis and NATS, with URLs that may contain passwords.

Neither client retries a command or reconnects implicitly, since a retried write may be applied twice.
"""

import asyncio
import contextlib
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote, urlencode, urlsplit

from raybus.actors.errors import RaybusError
from raybus.cluster.server_urls import ServerConfigurationError, ServerUrl, parse_server_url

if TYPE_CHECKING:
    from nats.aio.client import Client
    from redis.asyncio import Redis

CONNECT_TIMEOUT_SECONDS = 5
REPLY_TIMEOUT_SECONDS = 15
"""A Redis command fails if its reply takes longer, so a `BLOCK` must be shorter."""

_REDIS_OUTAGE_PREFIXES = ("MISCONF", "BUSY")
"""The error replies to `PING` of a server that cannot save or runs a script. Both states can end."""
_NATS_CLUSTER_REPLICA_COUNT = 3


class ServerUnreachableError(RaybusError, ConnectionError):
    """The server does not respond. A retry may succeed."""


@contextlib.contextmanager
def preserve_cancellation() -> Iterator[None]:
    """Re-raise a cancellation that the block swallowed.

    Both clients use `asyncio.wait_for`, which can swallow one on Python 3.11.
    """
    task = asyncio.current_task()
    assert task is not None
    initial_cancel_count = task.cancelling()
    try:
        yield
    finally:
        if task.cancelling() > initial_cancel_count:
            raise asyncio.CancelledError


def _make_connection_error(location: str, error: BaseException, *, is_auth_error: bool) -> RaybusError:
    if is_auth_error:
        return ServerConfigurationError(
            f"Server {location} rejected the password, or requires one. Put it in the URL: scheme://user:password@host"
        )
    if "CERTIFICATE_VERIFY_FAILED" in str(error):
        return ServerConfigurationError(
            f"Server {location} has a certificate that is not trusted ({error}). "
            "Pass its certificate authority's file in the URL: ?ssl_ca_certs=/path/to/ca.pem"
        )
    cause = str(error) or type(error).__name__
    return ServerUnreachableError(f"Cannot connect to {location}: {cause}. Start the server, or fix the URL.")


def _make_aborting_connection_class(base_class: Any) -> Any:
    """Return a subclass of `base_class` that aborts its transport after an error.

    redis-py would leave a TLS shutdown in progress, and the socket stays open if the event loop stops first.
    """

    class AbortingConnection(base_class):  # type: ignore[misc]
        async def disconnect(self, nowait: bool = False, *args: Any, **kwargs: Any) -> None:
            if nowait and self._writer is not None:
                self._writer.transport.abort()
            await super().disconnect(nowait, *args, **kwargs)

    return AbortingConnection


async def connect_redis(url: str) -> "Redis":
    """Return a client that has passed a `PING`, uses RESP2 and returns bytes. Close it with `aclose`.

    After a failed command, the next one opens a new connection. Raises `ServerConfigurationError` or
    `ServerUnreachableError`.
    """
    server_url = parse_server_url(url)
    server_url.build_tls_context()  # redis-py would report an unreadable file as a failed connection.
    from redis.asyncio import Redis
    from redis.exceptions import AuthenticationError, MasterDownError, RedisError, ResponseError

    client: Redis = Redis.from_url(
        f"{url.partition('?')[0]}?{urlencode(server_url.tls_options)}",
        protocol=2,
        socket_connect_timeout=CONNECT_TIMEOUT_SECONDS,
        socket_timeout=REPLY_TIMEOUT_SECONDS,
        socket_keepalive=True,
    )
    pool = client.connection_pool
    pool.connection_class = _make_aborting_connection_class(pool.connection_class)
    try:
        with preserve_cancellation():
            await client.execute_command("PING")  # type: ignore[no-untyped-call]
    except BaseException as error:
        await client.aclose()
        if isinstance(error, MasterDownError) or str(error).startswith(_REDIS_OUTAGE_PREFIXES):
            raise ServerUnreachableError(f"Server {server_url.location} rejects commands: {error}") from None
        if isinstance(error, ResponseError):
            raise ServerConfigurationError(
                f"Server {server_url.location} rejected the connection: {error}. Fix the URL, or the user's ACL."
            ) from None
        if isinstance(error, RedisError | OSError):
            is_auth_error = isinstance(error, AuthenticationError)
            raise _make_connection_error(server_url.location, error, is_auth_error=is_auth_error) from None
        raise
    return client


def find_redis_durability_problem(info: Mapping[str, Any], *, requires_aof: bool = True) -> str | None:
    """Return how a server with this `INFO` reply can lose writes and how to fix that, or `None` if it is durable.

    The text continues a sentence whose subject is the server, and has no final period.
    """
    if requires_aof and not info.get("aof_enabled"):
        return "would lose acknowledged writes if it were killed. Set `appendonly yes` in its configuration"
    if (policy := info.get("maxmemory_policy", "")).startswith("allkeys"):
        return f"may evict data under maxmemory-policy {policy}. Set `maxmemory-policy noeviction` in its configuration"
    return None


async def connect_nats(url: str, previous_client: "Client | None" = None) -> "Client":
    """Return a client of the first server that responds. Close it with `close`.

    The candidates are the hosts in `url`, and then the servers that `previous_client` knew of. The client never
    reconnects: once it `is_closed`, create another. Raises `ServerConfigurationError` or `ServerUnreachableError`.
    """
    server_url = parse_server_url(url)
    discovered_hosts = [server.netloc for server in previous_client.servers] if previous_client else []
    *hosts, last_host = dict.fromkeys([*server_url.hosts, *discovered_hosts])
    for host in hosts:
        with contextlib.suppress(ServerUnreachableError):
            return await _connect_nats_host(server_url, host)
    return await _connect_nats_host(server_url, last_host)


def get_nats_replica_count(url: str, client: "Client") -> int:
    """Return the replica count for a new stream: the `replicas` option, or by default 3 in a cluster of that size."""
    server_url = parse_server_url(url)
    is_cluster = max(len(server_url.hosts), len(client.servers)) >= _NATS_CLUSTER_REPLICA_COUNT
    return int(server_url.options.get("replicas", _NATS_CLUSTER_REPLICA_COUNT if is_cluster else 1))


async def _connect_nats_host(url: ServerUrl, host: str) -> "Client":
    """A user without a password is sent as a token."""
    from nats.aio.client import Client
    from nats.errors import Error

    user, _, password = map(unquote, url.credentials.partition(":"))
    credentials: dict[str, Any] = (
        {"user": user, "password": password} if user and password else {"token": user or password or None}
    )
    errors: list[Exception] = []

    async def record_error(error: Exception) -> None:
        errors[:] = [error]

    client = Client()
    try:
        with preserve_cancellation():
            await client.connect(
                f"{url.scheme}://{host}{'' if urlsplit(f'//{host}').port else ':4222'}",
                error_cb=record_error,
                tls=url.build_tls_context(),
                # A cluster advertises IP addresses, which its certificates do not name.
                tls_hostname=None if host in url.hosts else urlsplit(f"//{url.hosts[0]}").hostname,
                verbose=True,  # Otherwise a rejected login surfaces only as a broken pipe.
                allow_reconnect=False,
                max_reconnect_attempts=1,
                reconnect_time_wait=0,
                connect_timeout=CONNECT_TIMEOUT_SECONDS,
                ping_interval=10,
                **credentials,
            )
    except BaseException as error:
        with contextlib.suppress(Exception):
            await client.close()
        if isinstance(error, Error | OSError):
            cause = errors[0] if errors else error
            is_auth_error = "authorization" in str(cause).lower()
            raise _make_connection_error(url.location, cause, is_auth_error=is_auth_error) from None
        raise
    return client
