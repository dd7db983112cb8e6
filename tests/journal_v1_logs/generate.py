"""Writes `logs.msgpack`: the entries, by log name, that raybus 0.1.0 stores on a server. Run it with that release.

Redis and NATS hold identical entries. The logs have a snapshot, batches after it, a purge and a forgotten session.
"""

import asyncio
import sys
import tempfile
from pathlib import Path

import msgspec

from raybus.actors import records as r
from raybus.actors.journal.schema import FORMAT
from raybus.cluster.logs import lease
from raybus.cluster.logs.store import open_store
from tests.journals import Deposit, bank, ended, opened, running, shards_of
from tests.servers import RedisServer


async def write_journal(url):
    async with running(bank(shards=2, keep=None), url) as system:
        await system.run(Deposit(n=1), session="ann", id="before-snapshot")
        await system.run(Deposit(n=2, note="bad"), session="bob", id="failed", check=False)
    async with shards_of(url, 2) as journals:
        for journal in journals:
            await journal.snapshot()
        journals[0].write([opened("purged"), ended("purged"), r.Forgot("nobody", 3.0)])
        journals[0].purge(5, 5)
        await journals[0].sync()
    async with running(bank(shards=2, keep=None), url) as system:
        await system.run(Deposit(n=3), session="ann", id="after-snapshot")
        await system.run(Deposit(n=4), session="dan", id="other-shard")
        run = await system.publish(Deposit(n=5, note="later"), session="ann", id="timer")
        while await run.status() != "waiting":
            await asyncio.sleep(0.01)


async def dump_logs(url):
    """Return each log's last sequence number and its untrimmed entries."""
    store = await open_store(url)
    _, head = await lease._read_head(store, "bank")
    logs = {}
    for name in ("bank:head", *head.shards):
        last = await store.last(name)
        logs[name] = (last, await store.read(name, 1, last))
    await store.close()
    return logs


if __name__ == "__main__":
    assert FORMAT == 1
    import traceback

    lease.this_system = lambda app: "the fixture generator"
    traceback.StackSummary.format = lambda *_, **__: []  # Frames contain local paths.
    with tempfile.TemporaryDirectory() as directory, RedisServer(Path(directory)) as server:
        asyncio.run(write_journal(server.url))
        Path(sys.argv[1]).write_bytes(msgspec.msgpack.encode(asyncio.run(dump_logs(server.url))))
