"""Fuzzes patterns, journal records and log entries: each input is accepted, or rejected with the documented error."""

import asyncio
import contextlib
import re
import shutil
import sqlite3
import tempfile
from pathlib import Path
from unittest.mock import patch
from zlib import crc32

import msgspec
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from raybus import JournalError, RaybusError, testing
from raybus.actors.broker.server import BrokerServer
from raybus.actors.journal.interface import FORMAT_VERSION
from raybus.actors.journal.sqlite.schema import open_for_reading
from raybus.actors.topics import PatternIndex, check_pattern, check_topic, matches_pattern
from raybus.cluster.journal.fenced_log import FencedLog, LogEntryKind
from raybus.cluster.journal.remote_journal import RemoteJournal
from tests.actors.test_journal_format import FORMAT_1_DIRECTORY, finish_stored_runs
from tests.journal_v1 import shop
from tests.support.projection import rebuild_projection

SHARD_FILE_NAMES = sorted(path.name for path in FORMAT_1_DIRECTORY.glob("*.db"))
PLAN = shop.shop(shop.World()).spec.build_plan()

words = st.sampled_from(["a", "b", "*", ">", "error", "$a", "", "a*"]) | st.text(st.characters(), max_size=2)
dotted_names = st.lists(words, min_size=1, max_size=4).map(".".join)
topics = st.lists(st.sampled_from(["a", "b", "error", "é"]), min_size=1, max_size=4).map(".".join)


def filter_valid(check, texts):
    for text in texts:
        with contextlib.suppress(ValueError):
            yield check(text)


@given(st.lists(dotted_names, unique=True), st.lists(topics | dotted_names, min_size=1))
def test_valid_pattern_matches_same_topics_as_its_regular_expression(patterns, texts):
    index, expressions = PatternIndex(), {}
    for pattern in filter_valid(check_pattern, patterns):
        index.add(pattern, pattern)
        parts = ({"*": r"[^.]+", ">": ".+"}.get(word, re.escape(word)) for word in pattern.split("."))
        expressions[pattern] = r"\.".join(parts)
    for topic in filter_valid(check_topic, texts):
        expected = [pattern for pattern, expression in expressions.items() if re.fullmatch(expression, topic)]
        assert index.match(topic) == [pattern for pattern in expressions if matches_pattern(pattern, topic)] == expected


leaf_values = st.one_of(
    st.none(), st.booleans(), st.integers(0, 16), st.integers(-(2**63), 2**64 - 1), st.floats(), st.text(max_size=3),
    st.binary(max_size=3), st.lists(st.integers(0, 9), max_size=2), st.dictionaries(st.text(max_size=2), st.none()),
)  # fmt: skip


def mutate_value(draw, value):
    """Return the nested list `value` with one element replaced or removed."""
    if not (isinstance(value, list) and value):
        return draw(leaf_values)
    index = draw(st.integers(0, len(value) - 1))
    return [
        *value[:index],
        *([mutate_value(draw, value[index])] if draw(st.integers(0, 5)) else []),
        *value[index + 1 :],
    ]


def corrupt_bytes(draw, data):
    """Return the msgpack `data` with a few bytes or one decoded element changed."""
    if draw(st.booleans()):
        return msgspec.msgpack.encode(mutate_value(draw, msgspec.msgpack.decode(data)))
    index = draw(st.integers(0, len(data) - 1))
    return data[:index] + draw(st.binary(max_size=2)) + data[index + draw(st.integers(0, 2)) :]


async def resume_stored_runs(directory):
    """Finish the runs stored in `directory`. Return the errors raised, and the count of brokers started."""
    errors = []
    with patch.object(BrokerServer, "__init__", autospec=True, side_effect=BrokerServer.__init__) as broker_init:
        try:
            async with asyncio.timeout(60), testing.start(shop.shop(shop.World()), journal=directory) as system:
                await finish_stored_runs(system)
                for run in await system.runs():
                    await (await system.get(run.id)).events()
        except RaybusError as error:
            errors.append(error)
    return errors, broker_init.call_count


@settings(max_examples=15, phases=[Phase.generate])
@given(st.data())
def test_corrupt_record_is_reported_without_broker_restarts(data):
    with tempfile.TemporaryDirectory() as directory:
        shutil.copytree(FORMAT_1_DIRECTORY, directory, dirs_exist_ok=True)
        shard_path = Path(directory, data.draw(st.sampled_from(SHARD_FILE_NAMES)))
        with contextlib.closing(sqlite3.connect(shard_path, isolation_level=None)) as db:
            seq, original = data.draw(st.sampled_from(db.execute("SELECT seq, data FROM records").fetchall()))
            corrupted = corrupt_bytes(data.draw, original)
            db.execute("UPDATE records SET data = ? WHERE seq = ?", (corrupted, seq))
        errors, broker_count = asyncio.run(resume_stored_runs(directory))
    assert ["is corrupt" in str(error) for error in errors] == [True] * (corrupted != original), errors
    assert broker_count <= len(SHARD_FILE_NAMES)


class ListLogBackend:
    location, max_entry_bytes = "in a list", 1_000

    def __init__(self):
        self.entries = []

    async def append(self, name, after, entry):
        self.entries.append(entry)
        return True

    async def get_last_seq(self, name):
        return len(self.entries)

    async def read(self, name, first, last):
        return self.entries[first - 1 : last]

    async def trim(self, name, first):
        pass


def read_stored_rows():
    with contextlib.closing(open_for_reading(FORMAT_1_DIRECTORY / SHARD_FILE_NAMES[1])) as db:
        return db.execute("SELECT run, crc, data FROM records ORDER BY seq").fetchall()


async def corrupt_and_recover(draw):
    """Corrupt a log and recover from it.

    Checksums are recomputed, so that the corruption reaches the decoders and the projection.
    """
    rows, backend = read_stored_rows(), ListLogBackend()
    log = FencedLog(backend, "log")
    snapshot = msgspec.msgpack.encode(("records", ["run", "crc", "data"], rows[:1]))
    batches = [msgspec.msgpack.encode([[msgspec.Raw(data)]]) for *_, data in rows]
    bodies, layer = [snapshot, *batches], draw(st.sampled_from(["data", "order", "entry", "checksum"]))
    index = draw(st.integers(layer == "order", len(bodies) - 1))
    if layer == "data":
        bodies[index] = corrupt_bytes(draw, bodies[index])
    elif layer == "order":
        bodies[index] = draw(st.sampled_from(batches))
    log.enqueue(LogEntryKind.FENCE)
    log.enqueue(LogEntryKind.ROWS, bodies[0], rows_snapshot_seq=1)
    log.snapshot_seq = 1
    log.enqueue(LogEntryKind.SNAPSHOT)
    for body in bodies[1:]:
        log.enqueue(LogEntryKind.BATCH, body)
    await log.flush()
    if layer in ("entry", "checksum"):
        index = draw(st.integers(1, len(backend.entries) - 1))
        header, body = backend.entries[index][:5], corrupt_bytes(draw, backend.entries[index][5:])
        backend.entries[index] = (
            (crc32(body, FORMAT_VERSION).to_bytes(4) if layer == "entry" else header[:4]) + header[4:] + body
        )
    journal = await RemoteJournal.recover(await FencedLog.open(backend, "log"))
    try:
        return rebuild_projection(journal, PLAN)
    finally:
        await journal.close_view()


@given(st.data())
def test_corrupt_log_recovers_or_is_reported_as_corrupt(data):
    try:
        projection = asyncio.run(corrupt_and_recover(data.draw))
    except JournalError as error:
        assert "is corrupt" in str(error)
    else:
        assert all(run_id == run.id for run_id, run in projection.runs.items())
