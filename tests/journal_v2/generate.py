"""Generates the journals in `stored`, as `kill -9` would leave them: `python -m tests.journal_v2.generate DIRECTORY`.

They represent users' journals. If their tests fail, fix raybus and do not regenerate them.
"""

import asyncio
import contextlib
import shutil
import sqlite3
import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

from raybus import Blob, testing
from tests.journal_v1 import generate as format_1
from tests.journal_v1 import shop
from tests.journal_v2 import archive


async def publish_archive_runs(system, world):
    await system.advance(shop.DAY)
    for number in range(3):
        await system.run(archive.AddPage(number=number), "ada", f"page-{number}")
    order = await system.publish(archive.Order(text="hardback"), id="order", tenant="acme")
    await system.settle()
    await order.fork("1", message=archive.Order(text="paperback"))
    await system.run(archive.Search(text="first"), id="search-first")
    await system.settle()
    await system.publish(archive.Search(text="second"), id="search-second", tenant="acme", priority=5)
    for text in ("a", "b"):
        await system.publish(archive.Index(text=text), "catalog", f"index-{text}")
    await system.publish(archive.AddPage(number=3), "ada", "page-3")
    await system.publish(archive.Scan(content=Blob.from_bytes(archive.SCAN)), id="scan")
    await system.publish(archive.Draft(pages=[archive.make_page(0)]), id="draft")
    await system.advance(0)
    assert world.stuck == 3, world.stuck


async def write_journal(build_app, publish_runs, output_directory):
    world = shop.World(making=True)
    with tempfile.TemporaryDirectory() as journal_directory:
        async with testing.start(build_app(world), journal=journal_directory) as system:
            await publish_runs(system, world)
            ignored_files = shutil.ignore_patterns("*.db*", "*.lock", "*.commit", "holder")
            shutil.copytree(journal_directory, output_directory, ignore=ignored_files)
            for shard_path in Path(journal_directory).glob("*.db"):
                with contextlib.closing(sqlite3.connect(shard_path)) as db:
                    db.execute("VACUUM INTO ?", [str(output_directory / shard_path.name)])


async def main(output_directory):
    with (
        patch("time.time", lambda: shop.MADE),  # With the clock stopped, a backoff never expires.
        patch("traceback.StackSummary.format", return_value=[]),  # Frames contain local paths.
    ):
        await write_journal(shop.shop, format_1.publish_runs, output_directory / "shop")
        await write_journal(archive.build_app, publish_archive_runs, output_directory / "archive")


if __name__ == "__main__":
    asyncio.run(main(Path(sys.argv[1])))
