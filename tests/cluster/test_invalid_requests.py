"""An invalid request, or a peer of another protocol version, fails alone while the broker keeps serving."""

import asyncio
import contextlib
import socket
from datetime import datetime
from typing import Literal, get_args, get_origin

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from raybus.actors.broker.server import BrokerServer
from raybus.actors.broker.state.connection import PeerState
from raybus.actors.broker.state_machine import BrokerStateMachine
from raybus.actors.client.broker_client import BrokerClient
from raybus.actors.clock import Clock
from raybus.actors.errors import RaybusError
from raybus.actors.journal.sqlite.writer import create_memory_journal
from raybus.actors.protocol import wire
from raybus.actors.protocol.forks import ForkOrigin, KeyInputs, SourceTurn
from raybus.actors.protocol.plan import AgentPlan, HandlerPlan, InputPlan, Plan
from raybus.actors.protocol.records import Envelope, RunStarted
from raybus.cluster.transport.endpoints import Address, connect, listen
from raybus.cluster.transport.framing import FrameDecoder, ProtocolError, encode_frame
from raybus.supervision.policies.limit_checks import DefaultSupervisionPolicy

SECRET = b"secret"
PING_INPUTS = (InputPlan("ping", ("ping",)),)
PLAN = Plan(
    "shop",
    (
        AgentPlan("echo", (HandlerPlan("echo", PING_INPUTS),)),
        AgentPlan("audit", (HandlerPlan("log", PING_INPUTS, observe=True),)),
    ),
    rates={"api": (2, 60)},
)


class GetWeather(wire.BrokerRequest):
    """A request that no broker knows."""


def build_start_request(run_id, **options):
    return wire.StartRun(0, run_id, "ping", b"{}", wait=False, is_new_id=False, **options)


@contextlib.asynccontextmanager
async def start_broker():
    """Yield the loopback address of a running broker, and a client of it."""

    async def connect_to_broker(_, listener_factory):
        await connect(listener.address, SECRET, wire.FromBroker, listener_factory)

    server = BrokerServer(PLAN, 0, create_memory_journal(), DefaultSupervisionPolicy(), connect_to_broker, Clock())
    await server.start()
    listener = await listen("127.0.0.1", SECRET, wire.ToBroker, server.accept, wire.parse_invalid_request)
    server_task = asyncio.create_task(server.serve())
    client = BrokerClient(connect_to_broker, 1, Clock())
    try:
        yield listener.address, client
        assert not server_task.done()
    finally:
        await client.close()
        server_task.cancel()
        await asyncio.wait([server_task])
        await server.close()
        await listener.close()


@pytest.mark.parametrize(
    ("invalid_request", "expected_message"),
    [
        (GetWeather(0), "'GetWeather' is unknown or malformed.*same raybus version"),
        (wire.ListRuns(limit="ten"), "'ListRuns' is unknown or malformed: Expected `int | null`, got `str`"),
        (wire.CancelRun(0, None), "'CancelRun' is unknown or malformed"),
        (wire.ListRuns(before_row_id=2**64 - 1), "too large"),
        (build_start_request("bad", limits={"max_hop": 3}), "unknown key 'max_hop'; expected one of max_hops"),
        (build_start_request("bad", limits={"max_bytes": 1e3}), "Expected `int | null`, got `float`"),
        (build_start_request("bad", hop=2**64 - 1), "hop must be from 0"),
        (build_start_request("bad", trace="trace"), "W3C traceparent, got 'trace'"),
        (wire.RetryRun(0, "before", "token", {"max_hop": 3}), "unknown key 'max_hop'"),
    ],
)
async def test_invalid_request_fails_without_affecting_its_batch(invalid_request, expected_message, caplog):
    async with start_broker() as (_, client):
        requests = (build_start_request("before"), invalid_request, build_start_request("after"))
        calls = (client.call(0, request) for request in requests)
        before, error, after = await asyncio.gather(*calls, return_exceptions=True)
        assert (before, after) == (None, None)
        with pytest.raises((ValueError, RaybusError), match=expected_message.replace("|", r"\|")):
            raise error
        assert [row.id for row in await client.query_shard(0, wire.ListRuns())] == ["after", "before"]
    assert not caplog.messages


@pytest.mark.parametrize("item", [wire.CompleteTurn(1, "messages"), ["GetWeather"], ["GetWeather", "id"], 7])
def test_invalid_item_without_request_id_is_a_protocol_error(item):
    frame = encode_frame(iter([item]))
    with pytest.raises(ProtocolError, match="cannot be decoded"):
        list(FrameDecoder(wire.ToBroker, wire.parse_invalid_request).feed(frame))


@contextlib.contextmanager
def create_state_machine():
    journal = create_memory_journal()
    with contextlib.closing(journal.db):
        yield BrokerStateMachine(PLAN, 0, journal, DefaultSupervisionPolicy(), 0)


def test_unknown_in_process_request_gets_error_response():
    with create_state_machine() as broker:
        broker.receive(peer := PeerState(), [GetWeather(7)])
    (response,) = peer.send_buffer
    assert (response.call, response.error_type) == (7, "ValueError")
    assert "'GetWeather' is unknown" in response.message


@pytest.mark.parametrize(
    ("event_id", "value", "expected_message"),
    [(1, b"\x93", "is malformed"), (1, b"\x07", "is malformed"), (2**64 - 1, b"", "must be from 0")],
)
def test_malformed_fork_is_rejected(event_id, value, expected_message):
    turn = SourceTurn("echo.echo", 0, 1, 0, KeyInputs("ada", "source", []), step_records={"once:'pay':0#1": value})
    origin = ForkOrigin("source", "1", None, False, sessions=["ada"], reply_topics=[], turns=[turn])
    record = RunStarted("fork", 0, Envelope(event_id, "ping", b"{}", (), 0), fork=origin)
    with create_state_machine() as broker:
        broker.receive(peer := PeerState(), [wire.StartFork(7, record, {}, [])])
        broker.advance()
    (response,) = peer.send_buffer
    assert expected_message in response.message


FIELD_VALUES = {
    str: st.sampled_from(
        ["", "open", "failed", "echo", "echo.echo", "audit", "audit.log", "api", "ping", "max_hops", ">", "a..*", "\0"]
    ),
    int: st.sampled_from([-(2**63), -1, 0, 1, 2, 2**63 - 1, 2**64 - 1]),
    float: st.sampled_from([-1.0, 0.0, 1.5, float("inf"), float("nan")]),
    bytes: st.sampled_from([b"", b"{}", b"\xc1"]),
    bool: st.booleans(),
    datetime: st.datetimes(),
    type(None): st.none(),
}


def build_strategy(annotation):
    """Return a strategy for values that have the type `annotation`, but are mostly out of range."""
    if annotation in FIELD_VALUES:
        return FIELD_VALUES[annotation]
    if isinstance(annotation, type) and issubclass(annotation, msgspec.Struct):
        fields = msgspec.structs.fields(annotation)
        required = {field.name: build_strategy(field.type) for field in fields if field.required}
        if "is_new_id" in required:  # The client's promise that it has just generated the id, which saves a lookup.
            required["is_new_id"] = st.just(False)
        optional = {field.name: build_strategy(field.type) for field in fields if not field.required}
        return st.fixed_dictionaries(required, optional=optional).map(lambda values: annotation(**values))
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Literal:
        return st.sampled_from(arguments)
    members = [build_strategy(argument) for argument in arguments if argument is not ...]
    if origin is dict:
        return st.dictionaries(*members, max_size=3)
    if origin is list or ... in arguments:
        return st.lists(*members, max_size=3).map(origin)
    if origin is tuple:
        return st.tuples(*members)
    assert members, f"FIELD_VALUES has no strategy for {annotation}."
    return st.one_of(members)


CLIENT_REQUEST_TYPES = [
    message_type
    for message_type in get_args(wire.ToBroker)
    if issubclass(message_type, wire.BrokerRequest) and message_type not in (wire.UpdatePlan, wire.FenceReplica)
]


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.lists(st.one_of([build_strategy(request_type) for request_type in CLIENT_REQUEST_TYPES]), max_size=8))
def test_out_of_range_requests_leave_broker_serving(requests):
    with create_state_machine() as broker:
        replica, client = PeerState(), PeerState()
        broker.receive(replica, [wire.RegisterReplica("echo", "replica", 2)])
        broker.receive(PeerState(), [build_start_request("failed"), build_start_request("open")])
        broker.advance()
        broker.receive(replica, [wire.FailTurn(replica.send_buffer[0].lease, "error", "")])
        for request in requests:
            broker.receive(PeerState(), [request])
            broker.advance()
        broker.receive(client, [wire.GetAppName(1)])
    assert client.send_buffer == [wire.SuccessResponse(1, msgspec.msgpack.encode("shop"))]


async def test_broker_names_version_of_incompatible_client(caplog):
    async with start_broker() as (address, client):
        reader, writer = await asyncio.open_connection(address.host, address.port)
        writer.write(b"raybus/1" + bytes(32))
        assert (await reader.read()).startswith(b"raybus/2")
        writer.close()
        assert await client.query_shard(0, wire.GetAppName()) == "shop"
    (message,) = caplog.messages
    assert "protocol version 1 (raybus 0.1.0), expected version 2" in message


@pytest.mark.parametrize("peer_version", [1, 3])
async def test_client_names_version_of_incompatible_server(peer_version):
    loop = asyncio.get_running_loop()
    with socket.create_server(("127.0.0.1", 0)) as server_socket:
        server_socket.setblocking(False)
        address = Address(*server_socket.getsockname())
        connect_task = asyncio.create_task(connect(address, SECRET, wire.FromBroker, None))
        peer_socket, _ = await loop.sock_accept(server_socket)
        with peer_socket:
            await loop.sock_sendall(peer_socket, b"raybus/%d" % peer_version + bytes(32))
            with pytest.raises(ConnectionRefusedError, match=f"protocol version {peer_version}.*expected version 2"):
                await connect_task
