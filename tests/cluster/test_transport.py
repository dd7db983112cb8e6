import asyncio
import contextlib
import functools
import itertools
import json
import platform
import re
import shutil
import socket
import struct
import subprocess

import pytest
import uvloop
from hypothesis import given
from hypothesis import strategies as st

from raybus.actors.protocol.wire import CancelTurn, RecordStep, SetPrefetchLimit, StreamChunk, ToBroker
from raybus.cluster.transport import connection, endpoints, framing
from raybus.cluster.transport.endpoints import Address, connect, listen
from raybus.cluster.transport.framing import FrameDecoder, ProtocolError, encode_frame
from raybus.cluster.transport.handshake import Handshake
from tests.support.paths import REPOSITORY_ROOT
from tests.support.polling import wait_until
from tests.support.preconditions import can_create_network_namespace, skip_unless
from tests.support.processes import run_script

SECRET = b"secret"
MEGABYTE_ITEM = RecordStep(1, 0, "", bytes(1 << 20))

loop_errors = []
"""The contexts passed to the event loop's exception handler. A test must remove the ones that it expects."""


def run_on_both_loops(test):
    """Decorate an async test to run on asyncio's loop and on uvloop, and to fail if `loop_errors` is not empty."""

    async def run_with_error_handler(**fixtures):
        asyncio.get_running_loop().set_exception_handler(lambda _, context: loop_errors.append(context))
        await test(**fixtures)

    @functools.wraps(test)
    def run_test(**fixtures):
        for loop_factory in (asyncio.SelectorEventLoop, uvloop.new_event_loop):
            loop_errors.clear()
            if "caplog" in fixtures:
                fixtures["caplog"].clear()
            with asyncio.Runner(loop_factory=loop_factory) as runner:
                runner.run(run_with_error_handler(**fixtures))
            assert not loop_errors

    return run_test


class RecordingListener:
    def __init__(self, channel):
        self.channel = channel
        self.batches = []
        self.drain_count = self.close_count = 0

    def on_items(self, items):
        self.batches.append(items)

    def on_drained(self):
        self.drain_count += 1

    def on_closed(self):
        self.close_count += 1


class ListenerList(list):
    """A listener factory that stores the listeners it creates."""

    def __call__(self, channel):
        self.append(RecordingListener(channel))
        return self[-1]


@contextlib.asynccontextmanager
async def start_server():
    listeners = ListenerList()
    async with contextlib.AsyncExitStack() as stack:
        server = await listen("127.0.0.1", SECRET, ToBroker, listeners)
        stack.push_async_callback(server.close)
        yield server.address, listeners


@contextlib.asynccontextmanager
async def open_connection_pair():
    async with start_server() as (address, listeners):
        await connect(address, SECRET, ToBroker, listeners)
        server, client = listeners
        yield client, server
    await wait_until(lambda: client.close_count)
    assert (client.close_count, server.close_count) == (1, 1)


@contextlib.asynccontextmanager
async def open_raw_connection(address, *, authenticate=True):
    reader, writer = await asyncio.open_connection(address.host, address.port)
    try:
        handshake, remaining_data = Handshake(SECRET, is_client=True), None
        if authenticate:
            writer.write(handshake.hello_message)
        while authenticate and remaining_data is None:
            reply, remaining_data = handshake.feed(await reader.read(100))
            writer.write(reply)
        yield reader, writer
    finally:
        writer.transport.abort()


ITEMS = st.builds(SetPrefetchLimit, st.integers(0, 2**40)) | st.builds(StreamChunk, st.integers(0, 9), st.text())


@given(st.lists(st.lists(ITEMS, min_size=1)), st.lists(st.integers(0, 400)))
def test_batches_round_trip_for_any_chunk_boundaries(batches, split_offsets):
    stream = b"".join(encode_frame(iter(batch)) for batch in batches)
    chunks = [stream[start:end] for start, end in itertools.pairwise([0, *sorted(split_offsets), None])]
    decoder = FrameDecoder(ToBroker)
    assert [batch for chunk in chunks for batch in decoder.feed(chunk)] == batches


@given(st.lists(ITEMS, min_size=1), st.integers(0, 99), st.binary(min_size=1))
def test_corrupt_frame_yields_valid_items_or_protocol_error(batch, offset, corrupt_bytes):
    body = bytes(encode_frame(iter(batch)))[4:]
    body = body[:offset] + corrupt_bytes + body[offset + len(corrupt_bytes) :]
    with contextlib.suppress(ProtocolError):
        (decoded_batch,) = FrameDecoder(ToBroker).feed(struct.pack("!I", len(body)) + body)
        assert all(isinstance(item, ToBroker) for item in decoded_batch)


def test_replayed_handshake_is_rejected():
    client, server = Handshake(SECRET, is_client=True), Handshake(SECRET, is_client=False)
    recorded_bytes = client.hello_message + client.feed(server.hello_message)[0]
    assert [server.feed(bytes([byte]))[1] for byte in recorded_bytes][-2:] == [None, b""]
    with pytest.raises(ProtocolError, match="secret"):
        Handshake(SECRET, is_client=False).feed(recorded_bytes)


def test_reflected_handshake_is_rejected():
    client = Handshake(SECRET, is_client=True)
    digest, _ = client.feed(client.hello_message)
    with pytest.raises(ProtocolError, match="secret"):
        client.feed(digest)


@run_on_both_loops
async def test_batches_arrive_in_order_in_both_directions():
    async with open_connection_pair() as (client, server):
        batches = [[SetPrefetchLimit(index), StreamChunk(index, "é")] for index in range(100)]
        for batch in batches:
            client.channel.send(batch)
            server.channel.send(batch)
        await wait_until(lambda: client.batches == server.batches == batches)


@run_on_both_loops
async def test_large_batch_is_split_and_congests_the_channel_until_read():
    async with open_connection_pair() as (client, server):
        batch = [RecordStep(index, 0, "", bytes(64 << 10)) for index in range(20)]
        batch.append(StreamChunk(1, "x" * (17 << 20)))
        client.channel.send(batch)
        assert client.channel.is_congested
        await wait_until(lambda: sum(map(len, server.batches)) == len(batch) and client.drain_count)
        assert [len(received_batch) for received_batch in server.batches] == [4, 4, 4, 4, 4, 1]
        assert [item for received_batch in server.batches for item in received_batch] == batch
        assert not client.channel.is_congested


@run_on_both_loops
async def test_close_delivers_pending_data_while_the_peer_keeps_sending():
    async with open_connection_pair() as (client, server):
        server.on_items = lambda items: (server.batches.append(items), server.channel.send([MEGABYTE_ITEM]))
        for _ in range(10):
            client.channel.send([MEGABYTE_ITEM])
        client.channel.close()
        client.channel.send([SetPrefetchLimit(1)])
        assert not client.close_count
        await wait_until(lambda: server.close_count)
        assert server.batches == [[MEGABYTE_ITEM]] * 10


@run_on_both_loops
async def test_close_times_out_if_the_peer_never_reads(monkeypatch):
    monkeypatch.setattr(connection, "LINGER_SECONDS", 0.05)
    async with start_server() as (address, listeners), open_raw_connection(address):
        listeners[0].channel.close()
        await wait_until(lambda: listeners[0].close_count)


@run_on_both_loops
async def test_wrong_secret_is_rejected_before_a_listener_is_created():
    async with start_server() as (address, listeners):
        with pytest.raises(ConnectionRefusedError, match="same secret"):
            await connect(address, b"other", ToBroker, listeners)
        assert not listeners
    with pytest.raises(ConnectionRefusedError):
        await connect(address, SECRET, ToBroker, listeners)


@pytest.mark.parametrize("data", [b"", b"GET / HTTP/1.1\r\n\r\n", bytes(encode_frame(iter([SetPrefetchLimit(1)])))])
@run_on_both_loops
async def test_unauthenticated_peer_is_disconnected(data, monkeypatch):
    monkeypatch.setattr(connection, "HANDSHAKE_TIMEOUT_SECONDS", 60 if data else 0.05)
    async with start_server() as (address, listeners), open_raw_connection(address, authenticate=False) as streams:
        reader, writer = streams
        writer.write(data)
        await asyncio.wait_for(reader.read(), 30)
        assert not listeners


@run_on_both_loops
async def test_connect_times_out_if_the_server_never_responds(monkeypatch):
    monkeypatch.setattr(endpoints, "HANDSHAKE_TIMEOUT_SECONDS", 0.05)
    with socket.create_server(("127.0.0.1", 0)) as server_socket, pytest.raises(OSError, match="did not respond"):
        await connect(Address(*server_socket.getsockname()), SECRET, ToBroker, ListenerList())


@pytest.mark.parametrize(
    ("frame", "expected_reason"),
    [
        (struct.pack("!I", framing.MAX_FRAME_BYTES + 1), "exceeds the limit"),
        (b"\0\0\0\1\xc1", "cannot be decoded"),
        (b"\0\0\0\5\xdd\xff\xff\xff\xff", "cannot be decoded"),
        (bytes(encode_frame(iter([CancelTurn(1)]))), "cannot be decoded"),
    ],
)
@run_on_both_loops
async def test_invalid_frame_closes_the_connection_with_one_warning(frame, expected_reason, caplog):
    async with start_server() as (address, listeners), open_raw_connection(address) as (_, writer):
        writer.write(bytes(encode_frame(iter([SetPrefetchLimit(1)]))) + frame + frame)
        await wait_until(lambda: listeners[0].close_count)
        assert listeners[0].batches == [[SetPrefetchLimit(1)]]
    (warning,) = caplog.messages
    assert expected_reason in warning


@run_on_both_loops
async def test_oversized_item_is_not_sent(monkeypatch, caplog):
    monkeypatch.setattr(framing, "MAX_FRAME_BYTES", 1000)
    async with open_connection_pair() as (client, server):
        client.channel.send([MEGABYTE_ITEM])
        await wait_until(lambda: server.close_count)
    (warning,) = caplog.messages
    assert "exceeds the limit" in warning


@run_on_both_loops
async def test_write_buffer_overflow_aborts_the_connection(monkeypatch, caplog):
    monkeypatch.setattr(connection, "MAX_WRITE_BUFFER_BYTES", 4 << 20)
    async with start_server() as (address, listeners), open_raw_connection(address):
        for _ in range(64):
            listeners[0].channel.send([MEGABYTE_ITEM])
        await wait_until(lambda: listeners[0].close_count)
    (warning,) = caplog.messages
    assert "unread" in warning


@run_on_both_loops
async def test_listener_error_closes_the_connection_and_reaches_the_exception_handler():
    error = OSError("disk full")

    def raise_error(items):
        raise error

    async with open_connection_pair() as (client, server):
        server.on_items = raise_error
        client.channel.send([SetPrefetchLimit(1)])
        client.channel.send([SetPrefetchLimit(2)])
        await wait_until(lambda: client.close_count)
    assert loop_errors.pop()["exception"] is error


@run_on_both_loops
async def test_listen_uses_the_configured_port_range(monkeypatch):
    monkeypatch.delenv("RAYBUS_PORTS", raising=False)
    async with start_server() as (first_address, _):
        monkeypatch.setenv("RAYBUS_PORTS", f"{first_address.port}-{first_address.port}")
        with pytest.raises(OSError, match="Widen RAYBUS_PORTS"):
            await listen("127.0.0.1", SECRET, ToBroker, ListenerList())
    async with start_server() as (second_address, _):
        assert second_address == first_address


@pytest.mark.parametrize("port_range", ["80", "9-1", "0-5", "1-70000", "a-b"])
async def test_invalid_port_range_is_named(port_range, monkeypatch):
    monkeypatch.setenv("RAYBUS_PORTS", port_range)
    with pytest.raises(ValueError, match=f"RAYBUS_PORTS is '{port_range}'"):
        await listen("127.0.0.1", SECRET, ToBroker, ListenerList())


@pytest.fixture
def enable_tls(tmp_path, monkeypatch):
    """Return a function that enables Ray's TLS variables, with a new certificate authority on each call."""
    skip_unless(shutil.which("openssl"), "needs openssl")
    key_path, certificate_path = tmp_path / "key", tmp_path / "certificate"

    def enable_tls():
        command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=ray"
        arguments = [*command.split(), "-keyout", key_path, "-out", certificate_path]
        subprocess.run(arguments, check=True, capture_output=True)
        monkeypatch.setenv("RAY_USE_TLS", "1")
        monkeypatch.setenv("RAY_TLS_SERVER_KEY", str(key_path))
        monkeypatch.setenv("RAY_TLS_SERVER_CERT", str(certificate_path))
        monkeypatch.setenv("RAY_TLS_CA_CERT", str(certificate_path))

    return enable_tls


@run_on_both_loops
async def test_transport_uses_tls_when_ray_does(enable_tls, monkeypatch):
    enable_tls()
    async with open_connection_pair() as (client, server):
        for _ in range(20):
            client.channel.send([MEGABYTE_ITEM])
        assert client.channel.is_congested
        await wait_until(lambda: client.drain_count)
        client.channel.close()
        await wait_until(lambda: server.close_count)
        assert server.batches == [[MEGABYTE_ITEM]] * 20
    async with start_server() as (address, listeners):
        enable_tls()
        with pytest.raises(OSError, match="CERTIFICATE_VERIFY_FAILED"):
            await connect(address, SECRET, ToBroker, listeners)
        monkeypatch.setenv("RAY_USE_TLS", "0")
        with pytest.raises(OSError, match="TLS setting"):
            await connect(address, SECRET, ToBroker, listeners)
        assert not listeners


async def test_missing_certificate_variable_is_named(monkeypatch):
    monkeypatch.setenv("RAY_USE_TLS", "1")
    monkeypatch.delenv("RAY_TLS_CA_CERT", raising=False)
    with pytest.raises(ValueError, match="RAY_TLS_CA_CERT"):
        await listen("127.0.0.1", SECRET, ToBroker, ListenerList())


def test_stopped_peer_stays_connected_and_partition_is_detected():
    skip_unless(can_create_network_namespace(), "needs root and iproute2, for network namespaces")
    result = run_script(REPOSITORY_ROOT / "tests/scripts/network_partition.py", prefix=["unshare", "--net"])
    assert result.returncode == 0, result.stderr
    detection_seconds = json.loads(result.stdout)
    assert min(detection_seconds.values()) > 0
    if tuple(map(int, re.findall(r"\d+", platform.release())[:2])) < (6, 15):
        del detection_seconds["full"]
    assert max(detection_seconds.values()) < 10
