import asyncio
import json
import math
import time
from contextlib import asynccontextmanager
from datetime import timedelta
from unittest import mock

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from raybus import Agent, App, Bridge, Context, Event, Failure, InvalidValue, Limits, Message, RaybusError, on, testing
from raybus.actors.errors import WiringError
from raybus.actors.serialization import get_codec, load_untyped
from raybus.actors.tracing import parse_traceparent
from raybus.actors.validation import require_key
from raybus.cluster.bridges import envelope, nats_retention
from raybus.cluster.bridges.backend import BridgeConfig
from raybus.cluster.bridges.inbound import InboundConsumer
from raybus.cluster.server_clients import connect_nats, connect_redis
from tests.support.paths import REPOSITORY_ROOT
from tests.support.polling import wait_until
from tests.support.processes import spawn_script
from tests.support.servers import NatsServer, RedisServer

TRACEPARENT = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"


class Ping(Message, topic="bridged.ping"):
    n: int


class Pong(Message, topic="bridged.pong"):
    n: int


class PongHandler(Agent):
    def __init__(self, record_event):
        self.record_event = record_event

    @on
    async def handle_pong(self, pong: Pong, ctx: Context) -> Ping:
        self.record_event(ctx.event)
        return Ping(n=pong.n)


def build_entry(n, **fields):
    fields = {"event_id": f"e{n}", "event_type": "bridged.pong", "session_id": "s", "payload": {"n": n}, **fields}
    return json.dumps(fields).encode()


class ExternalClient:
    """A client of either server that does not use raybus."""

    def __init__(self, server):
        self.server, self.url, self.is_redis = server, server.url, isinstance(server, RedisServer)

    @asynccontextmanager
    async def connect(self):
        client = await (connect_redis if self.is_redis else connect_nats)(self.url)
        try:
            yield client if self.is_redis else client.jetstream()
        finally:
            await (client.aclose if self.is_redis else client.close)()

    async def send(self, *entries, topic="bridged.pong"):
        async with self.connect() as client:
            if not self.is_redis and not await client.streams_info():
                await client.add_stream(name="ours", subjects=["shop.>"])
            for data in entries:
                await (
                    client.xadd("shop:in", {"event": data}) if self.is_redis else client.publish(f"shop.{topic}", data)
                )

    async def list_received(self):
        async with self.connect() as client:
            if self.is_redis:
                return [json.loads(fields[b"event"]) for _, fields in await client.xrange("shop:out")]
            (info,) = await client.streams_info()
            stored = [await client.get_msg(info.config.name, n + 1) for n in range(info.state.last_seq)]
            return [json.loads(message.data) for message in stored if message.headers]

    async def is_all_acknowledged(self):
        async with self.connect() as client:
            if self.is_redis:
                (group,) = await client.xinfo_groups("shop:in")
                return not group["pending"] and not group["lag"]
            (stream,) = await client.streams_info()
            info = await client.consumer_info(stream.config.name, "shop-bridge")
            return not info.num_ack_pending and not info.num_pending


@pytest.fixture(params=["redis_server", "nats_server"])
def external(request):
    return ExternalClient(request.getfixturevalue(request.param))


def build_app(url, inbound="bridged.pong", outbound="bridged.ping", **options):
    handled_events = []
    agent_spec = PongHandler.bind(lambda event: handled_events.append(event))
    return App("shop", agent_spec, Bridge(url, inbound=[inbound], outbound=[outbound]), **options), handled_events


def list_numbers(events):
    return [(event["payload"] if isinstance(event, dict) else event.payload)["n"] for event in events]


async def wait_until_drained(system, external):
    await wait_until(external.is_all_acknowledged)
    await system.settle()


@pytest.mark.parametrize("shards", [1, 2])
async def test_entries_before_and_after_start_run_in_order_and_malformed_entry_is_dead_lettered(external, shards):
    app, handled_events = build_app(external.url, shards=shards)
    await external.send(*map(build_entry, range(10)))
    async with testing.start(app) as system:
        await external.send(build_entry(10), build_entry(11), b"not JSON", build_entry(12), build_entry(13))
        await wait_until_drained(system, external)
        (dead_letter,) = await system.dead_letters()
        assert len(await system.runs("done")) == 14
    assert list_numbers(handled_events) == list_numbers(await external.list_received()) == list(range(14))
    assert (dead_letter.failure.reason, dead_letter.failure.payload["text"]) == ("invalid", "not JSON")
    assert "is malformed. JSON is malformed" in dead_letter.failure.detail


async def test_fork_sends_only_new_events_and_only_if_effects_are_allowed(redis_server):
    external = ExternalClient(redis_server)
    app, _ = build_app(external.url, inbound="bridged.other")
    async with testing.start(app) as system:
        run = await system.publish(Pong(n=1))
        await run.result()
        fork, reasons = run, []
        for number, allow_effects in [(1, False), (1, True), (2, False), (2, True), (2, True), (1, True)]:
            fork = await fork.fork("1", message=Pong(n=number), allow_effects=allow_effects)
            reasons.append([error.reason for error in (await fork.result(check=False)).errors])
    assert list_numbers(await external.list_received()) == [1, 2]
    assert reasons == [[], [], ["effect_blocked"], [], [], []]


async def test_envelope_fields_round_trip_and_duplicate_id_is_ignored(external):
    app, handled_events = build_app(external.url)
    full_entry = build_entry(
        1, source_agent="go", hop_count=3, max_hops=7, traceparent=TRACEPARENT, timestamp=1, extra=True
    )
    async with testing.start(app) as system:
        await external.send(
            full_entry, full_entry, build_entry(2, event_id="e1"), build_entry(3, event_id="e1", session_id="other")
        )
        await wait_until_drained(system, external)
        assert [run.id for run in await system.runs()] == ["bridge:e1"]
        ping = (await (await system.get("bridge:e1")).events())[-1]
    assert [(e.source, e.session, e.hop, e.max_hops) for e in handled_events] == [("go", "s", 3, 7)]
    assert await external.list_received() == [
        {
            "event_id": ping.id,
            "trace_id": TRACEPARENT[3:35],
            "session_id": "s",
            "source_agent": "pong_handler",
            "event_type": "bridged.ping",
            "hop_count": 4,
            "max_hops": 7,
            "timestamp": pytest.approx(time.time() * 1000, abs=120_000),
            "payload": {"n": 1},
            "traceparent": ping.traceparent,
        }
    ]


async def test_trace_id_of_any_format_round_trips(redis_server):
    external = ExternalClient(redis_server)
    app, handled_events = build_app(external.url)
    ids = ["tr-1 é", "0AF76519-16CD-43DD-8448-EB211C80319C", TRACEPARENT[3:35], "beside a traceparent"]
    traceparents = [None, None, None, TRACEPARENT]
    await external.send(*(build_entry(n, trace_id=ids[n], traceparent=traceparents[n]) for n in range(4)))
    async with testing.start(app) as system:
        await wait_until_drained(system, external)
    sent = await external.list_received()
    assert [event["trace_id"] for event in sent] == ids
    assert [event["traceparent"][:36] for event in sent[1:]] == [TRACEPARENT[:36]] * 3
    assert {len(event["traceparent"]) for event in sent} == {len(event.traceparent) for event in handled_events} == {55}


def test_unrouted_outputs_are_detected_in_app_with_bridge():
    class UnroutedAgent(Agent):
        @on
        async def handle_pong(self, pong: Pong) -> Ping:
            return Ping(n=pong.n)

    with pytest.raises(WiringError, match="handle_pong returns Ping, but no handler takes"):
        App("shop", UnroutedAgent, Bridge("redis://127.0.0.1:1", outbound="other"))


@pytest.mark.parametrize(("app_max_hops", "expected"), [(5, [3, 5, 5]), (None, [3, 1000, None])])
async def test_an_entry_can_lower_the_hop_limit_and_cannot_raise_it(redis_server, app_max_hops, expected):
    external = ExternalClient(redis_server)
    app, handled_events = build_app(external.url, limits=Limits(max_hops=app_max_hops))
    await external.send(build_entry(1, max_hops=3), build_entry(2, max_hops=1000), build_entry(3, max_hops=None))
    async with testing.start(app) as system:
        await wait_until_drained(system, external)
    assert [event.max_hops for event in handled_events] == expected


async def test_loop_through_external_agent_is_stopped_by_hop_limit(external):
    app, handled_events = build_app(external.url)
    async with testing.start(app) as system:
        with spawn_script(REPOSITORY_ROOT / "tests/scripts/external_agent.py", external.url):
            await system.run(Pong(n=0), session="loop", limits=Limits(max_hops=6))
            (dead_letter,) = await wait_until(system.dead_letters, timeout=90)
    assert [(event.source, event.hop, event.session) for event in handled_events] == [
        ("", 0, "loop"),
        ("external", 2, "loop"),
        ("external", 4, "loop"),
    ]
    assert (dead_letter.failure.reason, dead_letter.failure.payload) == ("hops", {"n": 3})
    assert len({event["trace_id"] for event in await external.list_received()}) == 1


async def test_events_are_not_echoed_and_unrouted_entry_is_dead_lettered(external):
    app, handled_events = build_app(external.url, "bridged.*", "bridged.*")
    async with testing.start(app) as system:
        await external.send(build_entry(1))
        await external.send(build_entry(2, event_type="bridged.unrouted"), topic="bridged.unrouted")
        await external.send(build_entry(3, event_type="secret"))
        await wait_until(external.list_received)
        await wait_until_drained(system, external)
        details = sorted(dead_letter.failure.detail for dead_letter in await system.dead_letters())
        assert len(await system.runs()) == 3
    assert [event["event_type"] for event in await external.list_received()] == ["bridged.ping"]
    assert list_numbers(handled_events) == [1]
    assert "No handler takes 'bridged.unrouted'" in details[0]
    assert "'secret'" in details[1]


async def test_entries_not_journaled_before_crash_are_redelivered_in_order(external, monkeypatch):
    app, handled_events = build_app(external.url)
    publish_entries, is_blocked = InboundConsumer.publish_entries, asyncio.Event()

    async def block_first_publish(consumer, entries):
        if entries and not is_blocked.is_set():
            is_blocked.set()
            await asyncio.Event().wait()
        await publish_entries(consumer, entries)

    monkeypatch.setattr(InboundConsumer, "publish_entries", block_first_publish)
    await external.send(build_entry(0), build_entry(1))
    async with testing.start(app) as system:
        await is_blocked.wait()
        assert not await external.is_all_acknowledged()
        await external.send(build_entry(2))
        await system.crash("bridge")
        await wait_until(lambda: len(handled_events) == 3)
    assert list_numbers(handled_events) == [0, 1, 2]


async def test_events_are_sent_in_order_after_server_outage_and_bridge_restart(external, tmp_path):
    app, _ = build_app(external.url)
    async with testing.start(app, journal=tmp_path) as system:
        external.server.kill()
        ids = [(await system.publish(Ping(n=n), session="s")).id for n in range(5)]
        await system.crash("bridge")
        external.server.start()
        assert (await (await system.get(ids[-1])).result()).status == "done"
    assert [event["event_id"] for event in await external.list_received()] == [f"{run_id}/1" for run_id in ids]


async def test_server_data_loss_is_logged_and_streams_are_recreated(external, caplog):
    app, handled_events = build_app(external.url)
    async with testing.start(app) as system:
        await external.send(build_entry(1))
        await wait_until_drained(system, external)
        external.server.delete_data()
        external.server.start()
        await wait_until(lambda: "unread entries are lost" in caplog.text)
        await external.send(build_entry(2))
        await wait_until_drained(system, external)
    assert (list_numbers(handled_events), list_numbers(await external.list_received())) == ([1, 2], [2])


async def test_oversized_entry_or_event_is_dead_lettered_without_blocking_others(nats_server):
    external = ExternalClient(nats_server)
    app, handled_events = build_app(external.url, outbound="bridged.*", limits=Limits(max_bytes=100))
    async with testing.start(app) as system:
        await external.send(build_entry(1, payload={"n": "x" * 100}), build_entry(2))
        await wait_until_drained(system, external)
        for payload in ({"n": "x" * 2**20}, {"n": math.nan}):
            await system.run(Event(topic="bridged.any", payload=payload), limits=Limits(max_bytes=None), check=False)
        inbound, outbound = (dead_letter.failure.detail for dead_letter in await system.dead_letters())
    assert ("over max_bytes=100" in inbound, "max_payload" in outbound) == (True, True)
    assert (list_numbers(handled_events), list_numbers(await external.list_received())) == ([2], [2, "NaN"])


async def test_write_rejection_is_logged_once_and_loses_no_event(redis_server, caplog):
    external = ExternalClient(redis_server)
    app = App("shop", Bridge(external.url, outbound=[Ping]))
    async with testing.start(app) as system, external.connect() as client:
        await client.config_set("maxmemory", 1)
        run = await system.publish(Ping(n=1))

        async def has_three_rejections():
            return (await client.info("errorstats")).get("errorstat_OOM", {}).get("count", 0) >= 3

        await wait_until(has_three_rejections)
        await client.config_set("maxmemory", 0)
        await run.result()
    assert (caplog.text.count("keeps retrying"), caplog.text.count("again"), "maxmemory" in caplog.text) == (1, 1, True)
    assert list_numbers(await external.list_received()) == [1]


async def assert_requires_durable_false(server, expected_hint):
    with pytest.raises(RaybusError, match=rf"{expected_hint}.*Bridge\(durable=False\)"):
        async with testing.start(App("shop", Bridge(server.url, outbound=[Ping]), max_restarts=0)):
            pass
    async with testing.start(App("shop", Bridge(server.url, outbound=[Ping], durable=False))) as system:
        await system.run(Ping(n=1))
    assert list_numbers(await ExternalClient(server).list_received()) == [1]


@pytest.mark.parametrize(
    ("arguments", "expected_hint"),
    [
        ("--appendonly no", "appendonly yes"),
        ("--maxmemory-policy allkeys-lru", "noeviction"),
        ("--user default on nopass ~* +@all -info", "INFO"),
    ],
)
async def test_non_durable_redis_is_rejected(arguments, expected_hint, tmp_path):
    with RedisServer(tmp_path, *arguments.split()) as server:
        await assert_requires_durable_false(server, expected_hint)


async def test_nats_stream_with_memory_storage_is_rejected(nats_server):
    async with ExternalClient(nats_server).connect() as client:
        await client.add_stream(name="ours", subjects=["shop.>"], storage="memory")
    await assert_requires_durable_false(nats_server, "file storage")


async def add_streams(server, **options_by_name):
    async with ExternalClient(server).connect() as client:
        for name, options in options_by_name.items():
            await client.add_stream(name=name, **options)


@pytest.mark.parametrize(("retention", "expected_error"), [("workqueue", "separate streams"), ("interest", "durable")])
async def test_nats_stream_that_would_delete_sent_events_is_rejected(nats_server, retention, expected_error):
    await add_streams(nats_server, ours={"subjects": ["shop.>"], "retention": retention})
    with pytest.raises(RaybusError, match=f"ours .* would lose sent events.*{expected_error}"):
        async with testing.start(build_app(nats_server.url, max_restarts=0)[0]):
            pass


async def test_every_nats_stream_under_the_prefix_is_read(nats_server, monkeypatch):
    monkeypatch.setattr("raybus.cluster.bridges.agent.MAINTENANCE_INTERVAL_SECONDS", 0.02)
    await add_streams(
        nats_server,
        first={"subjects": ["shop.first.>"], "retention": "workqueue"},
        second={"subjects": ["shop.second.*", "other.>"]},
        replies={"subjects": ["shop.bridged.ping"], "retention": "workqueue"},
    )

    class Forwarder(Agent):
        @on("*.pong")
        async def forward(self, event: Event) -> Ping:
            return Ping(n=event.payload["n"])

    external = ExternalClient(nats_server)
    app = App("shop", Forwarder, Bridge(external.url, inbound="*.pong", outbound=[Ping]))
    async with testing.start(app), external.connect() as client:
        await add_streams(nats_server, late={"subjects": ["shop.late.>"]})
        for n, topic in enumerate(["first.pong", "second.pong", "late.pong", "first.pong"]):
            await external.send(build_entry(n, event_type=topic), topic=topic)

        async def has_all_replies():
            return (await client.stream_info("replies")).state.messages == 4

        await wait_until(has_all_replies)
        replies = [json.loads((await client.get_msg("replies", seq)).data) for seq in range(1, 5)]
    assert sorted(list_numbers(replies)) == [0, 1, 2, 3]


async def test_event_that_no_nats_stream_accepts_is_dead_lettered_without_blocking_its_session(nats_server):
    await add_streams(nats_server, ours={"subjects": ["shop.bridged.*"], "max_msg_size": 2_000})
    async with testing.start(App("shop", Bridge(nats_server.url, outbound=["bridged.*", "other.*"]))) as system:
        for topic, text in [("bridged.any", "x" * 3_000), ("other.any", "x"), ("bridged.any", "x")]:
            await system.run(Event(topic=topic, payload={"n": text}), session="s", check=False)
        too_large, unstored = (dead_letter.failure.detail for dead_letter in await system.dead_letters())
    assert ("max_msg_size" in too_large, "stores the subject shop.other.any" in unstored) == (True, True)
    assert list_numbers(await ExternalClient(nats_server).list_received()) == ["x"]


async def purge_as_other_bridge(client, retention_seconds):
    config = BridgeConfig(
        url="",
        prefix="shop",
        inbound_patterns=(),
        outbound_patterns=(">",),
        retention_seconds=retention_seconds,
        is_durable=True,
    )
    await nats_retention.purge_expired_messages(client, config, "shop_bridge")


async def test_nats_stream_is_purged_except_for_unread_messages(nats_server, monkeypatch):
    monkeypatch.setattr("raybus.cluster.bridges.agent.MAINTENANCE_INTERVAL_SECONDS", 0.02)
    external, handled_events = ExternalClient(nats_server), []

    def start_app():
        bridge = Bridge(external.url, inbound=[Pong], outbound=[Ping], keep=0.125)
        return testing.start(App("shop", PongHandler.bind(lambda event: handled_events.append(event)), bridge))

    async def has_message_count(expected_count):
        return (await client.stream_info("shop_bridge")).state.messages == expected_count

    await add_streams(nats_server, shop_bridge={"subjects": ["shop.>"], "max_age": 0.125})  # As 0.1.0 created it.
    async with external.connect() as client:
        async with start_app():
            assert not (await client.stream_info("shop_bridge")).config.max_age
        await external.send(build_entry(1), build_entry(2))
        await purge_as_other_bridge(client, retention_seconds=0)
        assert await has_message_count(2)
        async with start_app():
            await wait_until(lambda: len(handled_events) == 2)
            await wait_until(lambda: has_message_count(0))
    assert list_numbers(handled_events) == [1, 2]


async def test_nats_purge_retains_recent_messages(nats_server):
    await add_streams(nats_server, shop_bridge={"subjects": ["shop.>"]})
    async with ExternalClient(nats_server).connect() as client:
        for _ in range(9):
            await client.publish("shop.bridged.ping", b"{}")
        await client.delete_msg("shop_bridge", 5)
        cutoff = (await client.get_msg("shop_bridge", 7)).time
        with mock.patch.object(nats_retention, "datetime", **{"now.return_value": cutoff + timedelta(seconds=60)}):
            await purge_as_other_bridge(client, retention_seconds=60)
        assert (await client.stream_info("shop_bridge")).state.first_seq == 7


async def test_quiet_redis_streams_are_trimmed_except_for_unread_entries(redis_server, monkeypatch):
    monkeypatch.setattr("raybus.cluster.bridges.agent.MAINTENANCE_INTERVAL_SECONDS", 0.02)
    external, may_publish, publish_entries = (
        ExternalClient(redis_server),
        asyncio.Event(),
        InboundConsumer.publish_entries,
    )

    async def publish_later(consumer, entries):
        await may_publish.wait()
        await publish_entries(consumer, entries)

    async def has_lengths(*expected_lengths):
        return (await client.xlen("shop:in"), await client.xlen("shop:out")) == expected_lengths

    monkeypatch.setattr(InboundConsumer, "publish_entries", publish_later)
    handled_events = []
    bridge = Bridge(external.url, inbound=[Pong], outbound=[Ping], keep=0.05)
    app = App("shop", PongHandler.bind(lambda event: handled_events.append(event)), bridge)
    async with testing.start(app) as system, external.connect() as client:
        await external.send(build_entry(1), build_entry(2))
        await system.run(Ping(n=0))
        await wait_until(lambda: has_lengths(2, 0))
        may_publish.set()
        await wait_until_drained(system, external)
        await wait_until(lambda: has_lengths(0, 0))
    assert list_numbers(handled_events) == [1, 2]


@pytest.mark.parametrize("server_class", [RedisServer, NatsServer])
async def test_password_authenticates_and_is_never_exposed(server_class, tmp_path, caplog):
    caplog.set_level("DEBUG", "raybus")
    with server_class(tmp_path, password="hunter2") as server:
        app, _ = build_app(server.url)
        with pytest.raises(RaybusError, match="rejected the password") as raised:
            async with testing.start(build_app(server.url.replace("hunter2", "hunter3"))[0]):
                pass
        async with testing.start(app) as system:
            await system.run(Ping(n=1))
            server.kill()
            await wait_until(lambda: "keeps retrying" in caplog.text)
    exposed_values = [caplog.text, raised.value, app.spec, app.spec.agents[1].args, app.spec.groups]
    assert "hunter" not in repr(exposed_values)


@pytest.mark.parametrize(
    ("url", "options", "error"),
    [
        ("amqp://u:hunter2@host", {"inbound": "a"}, "amqp://host has an unknown scheme"),
        ("redis://host", {}, "needs patterns"),
        ("redis://host", {"outbound": ["a b"]}, "has a space"),
        ("nats://host", {"inbound": [Ping], "prefix": "a.*"}, "wildcard"),
        ("nats://host", {"inbound": [Ping], "replicas": 2}, "no option 'replicas'"),
    ],
)
def test_invalid_bridge_argument_is_rejected(url, options, error):
    with pytest.raises((RaybusError, ValueError, TypeError), match=error):
        Bridge(url, **options)


def build_nested_entry(depth):
    return build_entry(0, payload="@").replace(b'"@"', b'{"a":' * depth + b"1" + b"}" * depth)


json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters(), max_size=8),
    lambda children: st.lists(children, max_size=3) | st.dictionaries(st.text(max_size=3), children, max_size=3),
    max_leaves=5,
)
modified_entries = st.dictionaries(
    st.sampled_from(envelope.BridgeEnvelope.__struct_fields__), json_values, max_size=2
).map(lambda fields: build_entry(0, **fields))
corrupted_entries = st.builds(
    lambda data, offset, noise: data[:offset] + noise + data[offset:], modified_entries, st.integers(0, 99), st.binary()
)


@given(modified_entries | corrupted_entries | st.binary())
@example(build_entry(0, payload={"a": "\ud800"}))
@example(build_entry(0, source_agent="\ud800"))
@example(build_entry(0, payload={"a": "@"}).replace(b"@", b"\xff"))
@example(build_entry(0, payload={"a": "@"}).replace(b'"@"', b"9" * 5000))
@example(build_entry(0, traceparent=TRACEPARENT + "\n", trace_id="t-1"))
@example(build_nested_entry(envelope.MAX_PAYLOAD_DEPTH))
def test_entry_is_rejected_as_invalid_or_is_safe_to_journal_and_load(data):
    try:
        parsed = envelope.parse_envelope(data)
    except InvalidValue as error:
        assert 0 < len(str(error).encode()) < 3000
        return
    payload = bytes(parsed.payload)
    assert load_untyped(payload) == json.loads(data)["payload"]
    assert get_codec(Failure).load(b'{"reason":"invalid","payload":%s}' % payload).payload == load_untyped(payload)
    assert Event(topic=parsed.event_type, hop=parsed.hop_count or 0).hop >= 0
    assert require_key("id", f"{'b' * 200}:{parsed.event_id}")
    assert not parsed.build_trace() or parse_traceparent(parsed.build_trace()).is_valid


@pytest.mark.parametrize(
    ("data", "error"),
    [
        (build_nested_entry(envelope.MAX_PAYLOAD_DEPTH + 1), "nested more than 100"),
        (build_nested_entry(1_000_000), "nested more than 100"),
        (b" " * envelope.MAX_ENTRY_BYTES + build_entry(0), "the maximum is"),
        (build_entry(0, hop_count="3"), r"got `str` - at `\$.hop_count`"),
        (build_entry(0, hop_count=-1), "hop_count"),
        (build_entry(0, payload=[1]), "must be a JSON object"),
        (build_entry(0, event_type="error.x"), "kept for failures"),
        (build_entry(0, event_id=""), "event_id must have"),
        (build_entry(0).decode().encode("utf-16"), "UTF-8"),
        (build_entry(0, unknown="@").replace(b"@", b"\x80"), "UTF-8"),
        (b"{}", "missing required field"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_malformed_entry_error_names_the_cause(data, error):
    with pytest.raises(InvalidValue, match=error):
        envelope.parse_envelope(data)


def test_entry_may_have_bom_crlf_maximum_depth_and_invalid_traceparent():
    assert envelope.parse_envelope(b"\xef\xbb\xbf" + build_entry(1).replace(b", ", b",\r\n") + b"\r\n").event_id == "e1"
    assert envelope.parse_envelope(build_nested_entry(envelope.MAX_PAYLOAD_DEPTH)).event_id == "e0"
    uuid = "0AF76519-16CD-43DD-8448-EB211C80319C"
    assert (
        envelope.parse_envelope(build_entry(1, trace_id=uuid, traceparent="junk")).build_trace()[:36]
        == TRACEPARENT[:36]
    )
