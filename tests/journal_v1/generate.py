"""Generates the journal in `stored`, as `kill -9` would leave it: `python -m tests.journal_v1.generate DIRECTORY`.

The stored journal represents users' journals. If its test fails, fix raybus and do not regenerate it.
"""

import asyncio
import contextlib
import shutil
import sqlite3
import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

from raybus import testing
from tests.journal_v1 import shop
from tests.support.polling import wait_until


async def publish_runs(system, world):
    async def run_until_status(status, run_id, message, session=None):
        run = await system.publish(message, session, run_id)

        async def has_status():
            return await run.status() == status

        await wait_until(has_status)

    await run_until_status("done", "state", shop.Add(text="apple"), "ann")
    await run_until_status("done", "spawned", shop.Spawn(text="fig"))
    await run_until_status("failed", "letter", shop.Broken())
    await run_until_status("waiting", "dormant", shop.Petition())
    await system.advance(601)
    with patch("raybus.actors.broker.state.passivation.MAX_RESIDENT_WAITING_RUNS", 0):
        await run_until_status("waiting", "timer", shop.Remind())
        await system.settle()
    await run_until_status("waiting", "request", shop.Approval(text="request"))
    for text in ("one", "two"):
        await run_until_status("done", f"observed-{text}", shop.Audited(text=text), "ann")
    with patch("raybus.actors.broker.outbox_relay.OutboxRelay.on_items"):
        for run_id, message, session in (
            ("backoff", shop.Flaky(), None),
            ("spawn", shop.Spawn(text="lime"), None),
            ("running", shop.Add(text="pear"), "ann"),
            ("queued", shop.Add(text="plum"), "ann"),
            ("ask", shop.Survey(), None),
            ("steps", shop.Build(), None),
            ("once", shop.Charge(), None),
            ("join", shop.Split(), None),
        ):
            await system.publish(message, session, run_id)
            await system.advance(0)
    assert world.stuck == 6, world.stuck


async def main(output_directory):
    world = shop.World(making=True)
    output_directory.mkdir()
    with (
        tempfile.TemporaryDirectory() as journal_directory,
        patch("time.time", lambda: shop.MADE),  # With the clock stopped, a backoff never expires.
        patch("traceback.StackSummary.format", return_value=[]),  # Frames contain local paths.
    ):
        async with testing.start(shop.shop(world), journal=journal_directory) as system:
            await publish_runs(system, world)
            shutil.copyfile(Path(journal_directory, "journal.json"), output_directory / "journal.json")
            for shard_path in Path(journal_directory).glob("*.db"):
                with contextlib.closing(sqlite3.connect(shard_path)) as db:
                    db.execute("VACUUM INTO ?", [str(output_directory / shard_path.name)])


if __name__ == "__main__":
    asyncio.run(main(Path(sys.argv[1])))
