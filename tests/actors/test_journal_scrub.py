"""Scrubbing removes every deleted byte from a shard's files, and changes no row."""

import contextlib
import random
import re
import sqlite3

import pytest

from raybus.actors.journal.sqlite import pages
from raybus.actors.journal.sqlite.writer import create_memory_journal
from raybus.actors.protocol import records as r
from tests.support.journals import dump_journals, make_ended_record, make_started_record, make_state_record, open_shards

MARKER = re.compile(rb"<(\d{5})>")


def find_markers(directory):
    return {int(number) for path in directory.glob("*.db*") for number in set(MARKER.findall(path.read_bytes()))}


async def write_runs(journal, generator, session_names, run_count):
    for _ in range(run_count):
        number = generator.choice(list(session_names))
        run_id, session = f"{generator.getrandbits(48):x}<{number:05}>", session_names[number]
        payload, state = (b"<%05d>%57s" % (number, b"") * generator.choice([1, 2, 7, 62, 66, 130]) for _ in range(2))
        journal.write(
            [
                make_started_record(run_id, session, payload),
                make_state_record(run_id, session, state),
                make_ended_record(run_id),
            ]
        )
    await journal.sync()


@pytest.mark.parametrize("seed", range(2))
async def test_scrub_interleaved_with_writes_erases_deleted_sessions_only(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(pages, "PAGES_PER_STEP", 150)
    generator = random.Random(seed)
    session_names = {number: f"<{number:05}>".ljust(generator.choice([7, 7, 30, 1024]), "x") for number in range(120)}
    unscrubbed = create_memory_journal()
    async with open_shards(str(tmp_path)) as (journal,):
        write = journal.write
        monkeypatch.setattr(journal, "write", lambda records: (write(records), unscrubbed.write(records)))
        journal.db.execute(f"PRAGMA wal_autocheckpoint = {(4000, 100)[seed % 2]}")
        for _ in range(5):
            await write_runs(journal, generator, session_names, 80)
            for number in generator.sample(list(session_names), 8):
                journal.write([r.SessionDeleted(session_names.pop(number), 3.0)])
            await journal.sync()
            while journal.scrub() is not None:
                await write_runs(journal, generator, session_names, 3)
            assert find_markers(tmp_path) <= set(session_names)
            await write_runs(journal, generator, session_names, 30)
            assert find_markers(tmp_path) <= set(session_names)
    async with open_shards(str(tmp_path)) as (journal,):
        assert journal.db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        assert dump_journals(journal) == dump_journals(unscrubbed)
    await unscrubbed.close()


async def test_pass_abandoned_by_rollback_is_not_continued(tmp_path, monkeypatch):
    monkeypatch.setattr(pages, "PAGES_PER_STEP", 20)
    async with open_shards(str(tmp_path)) as (journal,):
        await write_runs(journal, random.Random(0), {1: "<00001>"}, 60)
        assert [journal.scrub() for _ in range(3)] == [0, 0, 0]
        journal.write([r.SessionDeleted("<00001>", 3.0)])
        await journal.sync()
        journal.rollback()
        while journal.scrub() is not None:
            pass
        assert find_markers(tmp_path) == set()


async def test_consecutive_scrubs_examine_only_changed_pages(tmp_path, monkeypatch):
    examined_pages, zero_unused_bytes = [], pages._DatabaseFile.zero_unused_bytes
    monkeypatch.setattr(
        pages._DatabaseFile,
        "zero_unused_bytes",
        lambda file, number: (examined_pages.append(number), zero_unused_bytes(file, number)),
    )
    session_names = {number: f"<{number:05}>" for number in range(1000)}
    async with open_shards(str(tmp_path)) as (journal,):
        await write_runs(journal, random.Random(0), session_names, 1500)
        page_counts = []
        for number in range(6):
            examined_pages.clear()
            journal.write([r.SessionDeleted(session_names[number], 3.0)])
            await journal.sync()
            while journal.scrub() is not None:
                pass
            page_counts.append(len(examined_pages))
            assert number not in find_markers(tmp_path)
    assert max(page_counts[2:]) < page_counts[0] / 5


async def test_scrub_erases_free_pages_left_without_secure_delete(tmp_path):
    async with open_shards(str(tmp_path)) as (journal,):
        await write_runs(journal, random.Random(0), {1: "<00001>"}, 200)
    with contextlib.closing(sqlite3.connect(tmp_path / "shard-0-of-1.db")) as db:
        db.executescript("PRAGMA secure_delete = OFF; DELETE FROM records; DELETE FROM runs; DELETE FROM cells")
    assert find_markers(tmp_path) == {1}
    async with open_shards(str(tmp_path)) as (journal,):
        while journal.scrub() is not None:
            pass
        assert find_markers(tmp_path) == set()
