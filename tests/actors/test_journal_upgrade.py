"""A format-1 journal opens without data loss and is marked format 2 atomically, in a directory and on a server."""

import asyncio
import contextlib
import itertools
import json
import os
import shutil
import sqlite3
import time
from functools import partial
from pathlib import Path

import msgspec
import pytest

from raybus import App, JournalError, WiringError, offline, testing
from raybus.actors.clock import Clock
from raybus.actors.journal import interface
from raybus.actors.journal.sqlite import manifest
from raybus.actors.journal.sqlite.reader import SqliteReader
from raybus.actors.journal.sqlite.schema import open_for_reading
from raybus.cluster.journal.factory import lock_journal, open_backend
from raybus.cluster.journal.fenced_log import FencedLog
from raybus.supervision.controller.preflight import check_wiring
from tests.actors.test_journal_format import FORMAT_1_DIRECTORY
from tests.apps.bank import Clerk, DepositLog, Keeper, Receipt, build_bank_app
from tests.journal_v1 import shop
from tests.support.journals import dump_journals, execute_sql, open_shards, run_app

pytestmark = pytest.mark.usefixtures("short_heartbeat_interval")

STORED_LOGS = msgspec.msgpack.decode((Path(__file__).parents[1] / "journal_v1_logs" / "logs.msgpack").read_bytes())
LOG_RUN_IDS = {"before-snapshot", "failed", "after-snapshot", "other-shard", "timer"}


class InjectedCrash(BaseException):
    pass


@pytest.fixture
def directory(tmp_path):
    return shutil.copytree(FORMAT_1_DIRECTORY, tmp_path / "journal")


@pytest.fixture(params=["redis", "nats"])
def server(request):
    return request.getfixturevalue(f"{request.param}_server")


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir() if path.suffix in (".db", ".json")}


def read_directory_formats(directory):
    formats = [json.loads((directory / "journal.json").read_text())["format"]]
    for path in sorted(directory.glob("*.db")):
        with contextlib.closing(sqlite3.connect(path)) as db:
            formats.append(db.execute("PRAGMA user_version").fetchone()[0])
    return formats


async def restore_logs(url):
    async with contextlib.AsyncExitStack() as stack:
        backend = await open_backend(url)
        stack.push_async_callback(backend.close)
        for name, (last_seq, entries) in STORED_LOGS.items():
            await backend.delete(name)
            trimmed_count = last_seq - len(entries)
            for index, entry in enumerate([b"trimmed"] * trimmed_count + entries):
                assert await backend.append(name, index, entry)
            await backend.trim(name, trimmed_count + 1)


async def read_log_formats(url):
    backend = await open_backend(url)
    try:
        return [(await FencedLog.open(backend, name)).format for name in STORED_LOGS]
    finally:
        await backend.close()


async def test_start_upgrades_directory_and_format_1_reader_rejects_it(directory, monkeypatch):
    assert read_directory_formats(directory) == [1, 1, 1]
    async with testing.start(shop.shop(shop.World(), 2), journal=directory):
        pass
    assert read_directory_formats(directory) == [2, 2, 2]
    monkeypatch.setattr(interface, "FORMAT_VERSION", 1)
    with pytest.raises(JournalError, match="has format 2"):
        manifest.read_manifest(directory)


async def test_offline_read_changes_neither_format(directory):
    app_name, run_ids = manifest.read_manifest(directory).app, []
    for _ in range(2):
        expected = read_files(directory)
        async with offline.read(app_name, directory) as system:
            run_ids.append({run.id for run in await system.runs()})
        assert read_files(directory) == expected
        async with open_shards(str(directory), 2, app_name):
            pass
    assert run_ids[0] == run_ids[1] >= {"state", "timer", "letter"}


@pytest.mark.parametrize("shard_count", [2, 3])
async def test_wiring_error_leaves_directory_unchanged(directory, shard_count):
    for path in directory.glob("*.db"):  # As 0.1.0 leaves them. The frozen copies were vacuumed out of WAL mode.
        execute_sql(path, "PRAGMA journal_mode = WAL")
    expected = read_files(directory)
    app = App(manifest.read_manifest(directory).app, Clerk, Keeper, outputs=[Receipt], shards=shard_count)
    for start in (partial(testing.start, app), app.start):
        with pytest.raises(WiringError, match="open work"):
            async with start(journal=directory):
                pass
        assert read_files(directory) == expected


async def test_directory_is_intact_after_crash_at_each_fsync(tmp_path, directory, monkeypatch):
    app_name, fsync, formats = manifest.read_manifest(directory).app, os.fsync, set()
    async with open_shards(str(directory), 2, app_name) as journals:
        expected = dump_journals(*journals)
    for crash_index in range(3):
        copy, call_indexes = shutil.copytree(FORMAT_1_DIRECTORY, tmp_path / str(crash_index)), itertools.count()

        def crash_or_sync(descriptor, crash_index=crash_index, call_indexes=call_indexes):
            if next(call_indexes) == crash_index:
                raise InjectedCrash
            fsync(descriptor)

        with monkeypatch.context() as patch, pytest.raises(InjectedCrash):
            patch.setattr(os, "fsync", crash_or_sync)
            async with open_shards(str(copy), 2, app_name):
                pass
        formats.add(tuple(read_directory_formats(copy)))
        async with open_shards(str(copy), 2, app_name) as journals:
            assert dump_journals(*journals) == expected
        assert read_directory_formats(copy) == [2, 2, 2]
    assert formats == {(1, 1, 1), (2, 1, 1)}


@pytest.mark.parametrize("shard_count", [2, 3])
async def test_directory_is_intact_after_kill_at_each_statement(tmp_path, directory, monkeypatch, shard_count):
    """Each distinct set of files that exists before a SQL statement or an `fsync` is what a kill there leaves."""
    app_name, connect, fsync, images = manifest.read_manifest(directory).app, sqlite3.connect, os.fsync, set()

    def capture_files(*_):
        paths = [path for path in sorted(directory.iterdir()) if path.suffix != ".db-shm"]  # That index is rebuilt.
        images.add(tuple((path.name, path.read_bytes()) for path in paths))

    def connect_with_trace(*arguments, **options):
        db = connect(*arguments, **options)
        db.set_trace_callback(capture_files)
        return db

    with monkeypatch.context() as patch:
        patch.setattr(sqlite3, "connect", connect_with_trace)
        patch.setattr(os, "fsync", lambda descriptor: (capture_files(), fsync(descriptor)))
        async with open_shards(str(directory), shard_count, app_name):
            pass
    with contextlib.ExitStack() as stack:
        readers = [
            SqliteReader(stack.enter_context(contextlib.closing(open_for_reading(path))), path)
            for path in FORMAT_1_DIRECTORY.glob("*.db")
        ]
        expected = dump_journals(*readers)
    assert len(images) > 10
    for index, image in enumerate(images):
        (copy := tmp_path / str(index)).mkdir()
        for name, content in image:
            (copy / name).write_bytes(content)
        async with open_shards(str(copy), shard_count, app_name) as journals:
            assert dump_journals(*journals) == expected
        assert read_directory_formats(copy) == [2] * (1 + shard_count)


async def test_released_logs_resume_and_format_1_reader_rejects_them(server, monkeypatch):
    await restore_logs(server.url)
    assert await read_log_formats(server.url) == [1, 1, 1]
    async with open_shards(server.url, 2) as journals:
        (timer_row,) = (row for journal in journals for row in journal.list_runs(id="timer"))
    offset_seconds = timer_row.started + 7200 - time.monotonic()
    monkeypatch.setattr(Clock, "utc", staticmethod(lambda: time.monotonic() + offset_seconds))
    async with run_app(build_bank_app(shards=2, keep=None), server.url) as system, asyncio.timeout(30):
        assert (await (await system.get("timer")).result()).output.seen == [1, 3, 5]
        assert {run.id for run in await system.runs()} == LOG_RUN_IDS
        assert (await system.state(Keeper, "dan", DepositLog)).seen == [4]
        assert [dead_letter.run for dead_letter in await system.dead_letters()] == ["failed"]
    assert await read_log_formats(server.url) == [2, 2, 2]
    monkeypatch.setattr(interface, "FORMAT_VERSION", 1)
    with pytest.raises(JournalError, match="has format 2"):
        async with lock_journal(server.url, "bank", 2):
            pass


async def test_wiring_error_leaves_logs_in_format_1(server):
    await restore_logs(server.url)
    with pytest.raises(WiringError, match="keeper"):
        plan = App("bank", Clerk, outputs=["checked"], shards=2).spec.build_plan()
        async with lock_journal(server.url, "bank", 2, partial(check_wiring, plan)):
            pass
    assert await read_log_formats(server.url) == [1, 1, 1]


async def test_logs_are_intact_after_crash_at_each_append(server, monkeypatch):
    monkeypatch.setattr("raybus.cluster.journal.ownership.LEASE_TIMEOUT_SECONDS", 0.05)
    append, head_formats = FencedLog._append, set()
    await restore_logs(server.url)
    async with open_shards(server.url, 2) as journals:
        expected = dump_journals(*journals)
    assert set(expected["records"]) == LOG_RUN_IDS
    for append_limit in itertools.count():
        await restore_logs(server.url)
        call_indexes = itertools.count()

        async def crash_or_append(log, entry, append_limit=append_limit, call_indexes=call_indexes):
            if next(call_indexes) >= append_limit:
                raise JournalError("injected crash")
            await append(log, entry)

        with monkeypatch.context() as patch, contextlib.suppress(JournalError):
            patch.setattr(FencedLog, "_append", crash_or_append)
            patch.setattr("raybus.cluster.journal.ownership.HEARTBEAT_INTERVAL_SECONDS", 60)
            async with open_shards(server.url, 2):
                pass
        head_format, *shard_formats = await read_log_formats(server.url)
        assert head_format >= max(shard_formats)
        head_formats.add(head_format)
        async with open_shards(server.url, 2) as journals:
            assert dump_journals(*journals) == expected
        if next(call_indexes) <= append_limit:  # The upgrade ended before the crash.
            break
    assert head_formats == {1, 2}
