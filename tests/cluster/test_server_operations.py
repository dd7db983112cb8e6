"""A journal on servers as they are operated: failed saves, ACLs, failovers, managed services and clusters."""

import asyncio
import contextlib

import pytest
from nats.js.errors import APIError
from redis.exceptions import ResponseError

from raybus import JournalError, JournalUnavailable
from raybus.cluster.journal.factory import lock_journal, open_backend
from raybus.cluster.server_clients import connect_nats, connect_redis
from tests.apps.bank import Deposit, build_bank_app
from tests.support.journals import make_started_record, open_shards, run_app
from tests.support.polling import wait_until
from tests.support.ports import find_free_port
from tests.support.servers import RedisServer, start_nats_cluster

pytestmark = pytest.mark.usefixtures("short_heartbeat_interval")


async def deposit(system, n):
    return (await system.run(Deposit(n=n), session="s")).output.seen


async def test_failed_redis_save_is_an_outage(redis_server):
    async def is_rejecting_commands():
        try:
            return not await client.ping()
        except ResponseError:
            return True

    async with await connect_redis(redis_server.url) as client, run_app(build_bank_app(), redis_server.url) as system:
        (redis_server.data_directory / "dump.rdb").mkdir()
        await client.config_set("save", "3600 1")
        await client.bgsave()
        await wait_until(is_rejecting_commands)
        with pytest.raises(JournalUnavailable, match="MISCONF"):  # The error of a broker that restarts meanwhile.
            await open_backend(redis_server.url)
        pending_deposit = asyncio.create_task(deposit(system, 1))
        (redis_server.data_directory / "dump.rdb").rmdir()
        await client.bgsave()
        assert await pending_deposit == [1]


@pytest.mark.parametrize("denied_command", ["info", "eval", "xadd"])
async def test_denied_redis_command_is_reported_with_sufficient_acl_rules(redis_server, denied_command, monkeypatch):
    monkeypatch.setattr("raybus.cluster.journal.fenced_log.APPEND_TIMEOUT_SECONDS", 0)
    url = redis_server.url.replace("://", "://app:s3cret@")
    async with await connect_redis(redis_server.url) as client:
        await client.execute_command("ACL SETUSER app on >s3cret ~* +@all", f"-{denied_command}")
        with pytest.raises(JournalError, match=rf"denied .* ACL rules .*\+{denied_command} ") as caught:
            async with lock_journal(url, "bank", 1):
                pass
        rules = str(caught.value).partition("ACL rules ")[2].split()
        await client.execute_command("ACL SETUSER app reset on >s3cret", *rules)
    for shard_count, expected in [(1, [1]), (2, [1, 1])]:
        async with run_app(build_bank_app(shards=shard_count), url) as system:
            assert await deposit(system, 1) == expected


async def test_journal_and_lease_follow_redis_failover_behind_one_address(tmp_path):
    async def is_replicated():
        return (await replica_client.info("replication"))["master_link_status"] == "up"

    async def is_lease_renewed():
        return await replica_client.get("raybus:{bank:head}:last") != last_heartbeat

    with (
        RedisServer(tmp_path / "primary", "--repl-diskless-sync-delay", 0) as primary,
        RedisServer(tmp_path / "replica", "--replicaof", "127.0.0.1", primary.port) as replica,
    ):
        async with (
            await connect_redis(primary.url) as primary_client,
            await connect_redis(replica.url) as replica_client,
            run_app(build_bank_app(), primary.url) as system,
        ):
            await wait_until(is_replicated)
            assert await deposit(system, 1) == [1]
            await primary_client.execute_command("FAILOVER")
            await wait_until(lambda: is_primary(replica_client))
            last_heartbeat = await replica_client.get("raybus:{bank:head}:last")
            # The address moves to the new primary, and the connections to the demoted server stay open.
            await primary_client.config_set("port", find_free_port())
            await replica_client.config_set("port", primary.port)
            await wait_until(is_lease_renewed)
            with pytest.raises(JournalError, match="is locked by"):
                async with lock_journal(primary.url, "bank", 1):
                    pass
            assert await deposit(system, 2) == [1, 2]


async def is_primary(client):
    return (await client.info("replication"))["role"] == "master"


async def test_redis_without_append_only_file_needs_an_explicit_option(tmp_path):
    with RedisServer(tmp_path, "--appendonly", "no") as server:
        with pytest.raises(JournalError, match=r"add \?durable=false to the URL.* loses every run"):
            await open_backend(server.url)
        for expected in ([1], [1, 1]):
            async with run_app(build_bank_app(), f"{server.url}?durable=false") as system:
                assert await deposit(system, 1) == expected


async def test_replicas_on_a_single_nats_server_are_rejected(nats_server):
    with pytest.raises(JournalError, match=r"cannot store 3 replicas.*\?replicas="):
        async with lock_journal(f"{nats_server.url}?replicas=3", "bank", 1):
            pass


async def list_streams(url):
    client = await connect_nats(url)
    try:
        return await client.jetstream().streams_info()
    finally:
        await client.close()


async def can_create_replicated_stream(url):
    client = await connect_nats(url)
    try:
        with contextlib.suppress(APIError, TimeoutError):
            jetstream = client.jetstream(timeout=0.5)
            await jetstream.add_stream(name="probe", num_replicas=3)
            return await jetstream.delete_stream("probe")
    finally:
        await client.close()


@pytest.mark.slow
async def test_journal_on_nats_cluster_keeps_its_replicas_and_survives_a_server(tmp_path):
    with start_nats_cluster(tmp_path) as servers:
        first_url, last_url = servers[0].url, servers[-1].url
        await wait_until(lambda: can_create_replicated_stream(first_url))
        for url, shard_count, expected_replica_count in [
            (first_url, 1, 3),
            (f"{first_url}?replicas=2", 1, 2),
            (first_url, 2, 2),
            (f"{first_url}?replicas=3", 1, 3),
        ]:
            async with open_shards(url, shard_count):
                replica_counts = [stream.config.num_replicas for stream in await list_streams(url)]
                assert replica_counts == [expected_replica_count] * (shard_count + 1)
        async with open_shards(first_url) as (journal,):
            journal.write([make_started_record("before")])
            await journal.sync()
            servers[0].kill()
            journal.write([make_started_record("after")])

            async def is_synced():
                with contextlib.suppress(JournalUnavailable):
                    await journal.sync()
                    return True

            await wait_until(is_synced, timeout=60)

        async def list_run_ids():
            with contextlib.suppress(JournalError):  # The ownership log may still be electing its leader.
                async with open_shards(f"{first_url},{last_url}") as (journal,):
                    return sorted(row.id for row in journal.list_runs())

        assert await wait_until(list_run_ids, timeout=60) == ["after", "before"]
