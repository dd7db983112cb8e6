"""What a broker buffers for a peer on a socket is bounded, whatever the peer does."""

import asyncio

import msgspec
import pytest

from raybus.actors.broker import peer_connection
from raybus.actors.broker.peer_connection import PeerConnection
from raybus.actors.broker.requests.commands import CommandHandler
from raybus.actors.client.broker_client import BrokerClient
from raybus.actors.clock import Clock
from raybus.actors.errors import Overloaded
from raybus.actors.protocol import wire
from raybus.client.subscriptions import StreamCursor, Subscription, stream_run
from raybus.cluster.transport.endpoints import connect
from tests.cluster.test_invalid_requests import SECRET, start_broker

MEGABYTE = 2**20
PAYLOAD = msgspec.json.encode({"text": "x" * MEGABYTE})


def start_run(client, index):
    return client.call(0, wire.StartRun(0, f"run-{index}", "ping", PAYLOAD, wait=False, is_new_id=True))


@pytest.fixture
def backlog_sizes(monkeypatch):
    """Receives the size of the unsent events of a connection after each flush."""
    sizes, flush = [], PeerConnection.flush

    def flush_and_measure(connection):
        is_too_far_behind = flush(connection)
        sizes.append(connection._unsent_event_bytes + connection.channel._transport.get_write_buffer_size())
        return is_too_far_behind

    monkeypatch.setattr(PeerConnection, "flush", flush_and_measure)
    return sizes


async def test_frozen_subscriber_is_dropped_and_told_why(monkeypatch, backlog_sizes):
    monkeypatch.setattr(peer_connection, "MAX_UNSENT_EVENT_BYTES", 4 * MEGABYTE)
    async with start_broker() as (address, publisher):
        client = BrokerClient(lambda _, factory: connect(address, SECRET, wire.FromBroker, factory), 1, Clock())
        subscription = Subscription(client, "ping")
        await client.call(0, wire.GetAppName())
        channel = client._connections[0]._channel
        channel.pause_reading()
        for index in range(40):
            await start_run(publisher, index)
        assert max(backlog_sizes) < 10 * MEGABYTE
        channel.resume_reading()
        run_ids = []
        with pytest.raises(Overloaded, match="An observer would lose nothing"):
            async for event in subscription:
                run_ids.append(event.run)
        assert run_ids == [f"run-{index}" for index in range(len(run_ids))]
        assert await client.query_shard(0, wire.GetAppName()) == "shop"
        await client.close()


async def test_broker_reads_one_window_ahead_of_its_commits(monkeypatch):
    monkeypatch.setattr(peer_connection, "READ_WINDOW_BYTES", MEGABYTE)
    received_counts, on_items = [], PeerConnection.on_items
    monkeypatch.setattr(
        PeerConnection, "on_items", lambda self, items: received_counts.append(len(items)) or on_items(self, items)
    )
    can_sync = asyncio.Event()

    async def sync_slowly(_):
        await can_sync.wait()

    async with start_broker() as (_, client):
        await client.call(0, wire.GetAppName())
        monkeypatch.setattr("raybus.actors.journal.sqlite.writer.SqliteJournal.sync", sync_slowly)
        responses = asyncio.gather(*(start_run(client, index) for index in range(40)))
        for _ in range(500):
            await asyncio.sleep(0)
        assert sum(received_counts) < 20
        assert client._connections[0]._channel._transport.get_write_buffer_size() < 8 * MEGABYTE
        can_sync.set()
        assert len(await responses) == 40


async def test_histories_are_read_one_at_a_time(monkeypatch):
    buffer_lengths, handle_request = [], CommandHandler.stream_run

    def handle_and_measure(handler, peer, request):
        buffer_lengths.append(len(peer.send_buffer))
        return handle_request(handler, peer, request)

    monkeypatch.setattr(CommandHandler, "stream_run", handle_and_measure)
    async with start_broker() as (_, client):
        await start_run(client, 0)
        streams = [stream_run(client, 0, "run-0", StreamCursor(), None, {}) for _ in range(20)]
        assert [event.run for _, event in await asyncio.gather(*map(anext, streams))] == ["run-0"] * 20
        assert buffer_lengths == [0] * 20
        for stream in streams:
            await stream.aclose()
