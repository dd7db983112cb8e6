"""Connecting to Redis and NATS."""

import traceback

import pytest

from raybus.cluster.server_clients import ServerUnreachableError, connect_nats, connect_redis
from raybus.cluster.server_urls import ServerConfigurationError, get_server_kind, redact_url
from tests.support.servers import NatsServer, RedisServer

PASSWORD = "s3cret/@#?%"


async def connect_and_close(url):
    if get_server_kind(url) == "redis":
        await (await connect_redis(url)).aclose()
    else:
        await (await connect_nats(url)).close()


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("redis://:s3cret@host:1/2", "redis://host:1/2"),
        ("nats://s3cret@[::1]:4222", "nats://[::1]:4222"),
        ("nats://s3cret@a:1,b,nats://c:3?replicas=3", "nats://a:1,b,nats://c:3"),
        ("nats://s3cret@a:1,nats://s3cret@b:2", "nats://..."),
        ("redis://me:s3@cret@host", "redis://host"),
        ("redis://host?password=s3cret", "redis://host"),
        ("redis://host?password=a@s3cret", "redis://..."),
        ("redis://me:12/s3cret@host", "redis://..."),
        ("redis://me:s3cret", "redis://..."),
        ("me:s3cret@host", "..."),
    ],
)
def test_redact_url_removes_password(url, expected):
    assert redact_url(url) == expected


@pytest.mark.parametrize("server_class", [RedisServer, NatsServer])
async def test_server_with_password_and_tls_rejects_invalid_urls(server_class, tmp_path):
    with server_class(tmp_path, password=PASSWORD, tls=True) as server:
        await connect_and_close(server.url)
        scheme, _, authority = server.url.partition("://")
        error_by_url = {
            server.url.replace("s3cret", "s3cret2"): "rejected the password",
            f"{scheme}://{authority.partition('@')[2]}": "requires one",
            server.url.partition("?")[0]: "not trusted",
            server.url + "x": "cannot be read",
            server.url + "&password=s3cret": "unknown option",
            server.url.replace(str(server.port), "99999"): "up to 65535",
        }
        for url, expected_error in error_by_url.items():
            with pytest.raises(ServerConfigurationError, match=expected_error) as caught:
                await connect_and_close(url)
            assert "s3cret" not in "".join(traceback.format_exception(caught.value))
    with pytest.raises(ServerUnreachableError, match=f"Cannot connect to .*{server.port}"):
        await connect_and_close(server.url)


def test_missing_client_error_includes_install_command(monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    with pytest.raises(ServerConfigurationError, match=r"pip install 'path/to/clone\[nats\]'"):
        get_server_kind("nats://host")


@pytest.mark.parametrize(
    ("url", "expected_error"),
    [
        ("redis://a,b", "malformed"),
        ("nats://a,b:99999", "up to 65535"),
        ("nats://a?replicas=0", "invalid value for replicas"),
        ("nats://a?durable=false", "unknown option"),
        ("redis://a?durable=no", "expected one of true, false"),
    ],
)
def test_invalid_url_is_rejected(url, expected_error):
    with pytest.raises(ServerConfigurationError, match=expected_error):
        get_server_kind(url)
