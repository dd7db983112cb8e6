"""Golden bytes of what journals store, as raybus 0.1.0 wrote them. A rename must change none of them.

A stored structure may gain fields, at the end and with defaults, so each test checks that the golden bytes decode to
the expected value, and that today's encoding starts with the same fields. Never edit `stored_bytes.json`.
"""

import json
import sqlite3
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import msgspec
import pytest

from raybus import testing
from raybus.actors.broker.execution import learned_topics
from raybus.actors.broker.state import passivation, routing
from raybus.actors.journal import interface
from raybus.actors.journal.sqlite import manifest
from raybus.actors.journal.sqlite.deletion import PurgeOperation
from raybus.actors.protocol import addresses
from raybus.actors.protocol import records as r
from raybus.actors.protocol.plan import RUN_ENDED_TOPIC, AgentPlan, HandlerPlan, InputPlan, Plan, ResolvedLimits
from raybus.actors.protocol.wire import OutgoingMessage
from raybus.actors.sharding import get_session_name
from raybus.cluster.journal import fenced_log, nats, ownership, redis
from tests.actors.test_journal_format import FORMAT_1_DIRECTORY
from tests.apps.bank import Deposit, build_bank_app

GOLDEN = json.loads(Path(__file__).with_name("stored_bytes.json").read_text())

# Positional arguments with distinct values, so that reordering fields fails and renaming them does not.
EVENT = r.Envelope(1, "t", b"{}", ("a.h", "~o.h"), 1.5, "src", 2, 3, 4, 5, ((6, 7),), 8, "tr", 9, 10, 2.5, "s", 11)
DEAD_LETTER = r.DeadLetterEntry(12, "error", b"{}", True)
HANDLERS = (
    HandlerPlan("turn", (InputPlan("note", ("a.*",), False, True),), ("b",), False, True, True, ""),
    HandlerPlan("join", (InputPlan("left", ("b",), True, False), InputPlan("right", ("c",))), ("d",)),
    HandlerPlan("watch", (InputPlan("event", ("d",)),), (), True),
)
HUMAN_HANDLER = HandlerPlan("answer", (InputPlan("request", ("q",)),), ("r",), False, False, False, "alias")
PLAN = Plan(
    "app",
    (AgentPlan("a", HANDLERS, 1.5, 2, 3, "drop_oldest", False),
     AgentPlan("p", (HUMAN_HANDLER,), 9.5, 0, 4, "block", True)),
    ("d",), ResolvedLimits(1, 2, 3.5, 4, 5, 6, 7, 8.5), {"api": (9, 1.5)}, 10.5, 2, ("old",), ("u",), {"x": "y"},
)  # fmt: skip
VALUES = {
    "record 1": r.RunStarted("r", 0.5, EVENT, "s", {"max_hops": 3}, r.RunOrigin("root", "rs", "p/1"), "tr"),
    "record 2": r.DeliveryCompleted("r", 0.5, 2, [EVENT], 3, ("s", "a", b"{}"), (4,), "tok"),
    "record 3": r.DeliveryFailed("r", 0.5, 2, DEAD_LETTER, [EVENT], 3, (4,)),
    "record 4": r.RetryScheduled("r", 0.5, 2, 1.5, True, False, True, "reason", "detail", 3),
    "record 5": r.ProgressRecorded("r", 0.5, 2, "key", b"v", 3, 4, "step"),
    "record 6": r.AskStarted("r", 0.5, 2, "key", ("reply",), EVENT, 3),
    "record 7": r.AskFailed("r", 0.5, 2, 3, [EVENT]),
    "record 8": r.JoinFired("r", 0.5, 2, (3, 4), ((5, 6),), (4,)),
    "record 9": r.RunLimitExceeded("r", 0.5, DEAD_LETTER, [EVENT], 2),
    "record 10": r.EventsReplayed("r", 0.5, [EVENT]),
    "record 11": r.RunRetried("r", 0.5, (2,), "running", {"timeout": 1.5}, "tok"),
    "record 12": r.RunStatusChanged("r", 0.5, "done", 2, 3, True, 1.5, [EVENT]),
    "record 13": r.CellsUpdated("s", 0.5, "claim", {"k": b"v", "gone": None}),
    "record 14": r.SessionDeleted("s", 0.5),
    "record 15": r.AgentStateDeleted("a", 0.5),
    "record 16": r.JoinReopened("r", 0.5, 2, (3,)),
    "plan cell": PLAN,
    "passivation cell": passivation._PassivationCell("r", "s", (("a.h", 2),), 1.5, True, [("p.answer", 3, EVENT, 2.5)]),
    "outgoing message": OutgoingMessage("t", b"{}", True, 1.5, "s"),
    "lease head": ownership.OwnershipRecord(["app:1:0"], ["app:0:0"], "token", "owner"),
    "purge entry": PurgeOperation(["r"], {"claim": 1.5}),
    "log entry": fenced_log.LogEntry(fenced_log.LogEntryKind.ROWS, b"writer", 2, 3, True, b"data"),
    "manifest": manifest.Manifest(1, "app", 2),
}


def is_extension(current, golden):
    """Return whether `current` equals `golden`, apart from trailing array items and map keys."""
    if isinstance(golden, dict):
        return list(current)[: len(golden)] == list(golden) and all(is_extension(current[k], golden[k]) for k in golden)
    if isinstance(golden, list):
        return len(current) >= len(golden) and all(map(is_extension, current, golden))
    return current == golden


def compute_wiring_hashes():
    targets = routing.RoutingTable(PLAN).targets
    keys = ("a.turn", "a.join", "~a.watch", "p.answer", "@timer.fire", "@outbox.send", "@nobody.take", "removed.turn")
    return {key: targets[key].signature_hash for key in keys}


def read_schema(path):
    with closing(sqlite3.connect(f"{path.as_uri()}?immutable=1", uri=True)) as db:
        return dict(db.execute("SELECT name, sql FROM sqlite_master"))


@pytest.mark.parametrize("name", VALUES)
def test_golden_bytes_decode_and_encoding_only_extends_them(name):
    golden, value = bytes.fromhex(GOLDEN[name]), VALUES[name]
    assert msgspec.msgpack.decode(golden, type=r.AnyRecord if name.startswith("record") else type(value)) == value
    assert is_extension(msgspec.msgpack.decode(msgspec.msgpack.encode(value)), msgspec.msgpack.decode(golden))


def test_wiring_hashes_are_unchanged():
    assert compute_wiring_hashes() == GOLDEN["wiring hashes"]


def test_stored_constants_are_unchanged():
    assert (addresses.TIMER_ADDRESS, addresses.OUTBOX_ADDRESS, addresses.UNROUTED_ADDRESS) == (
        "@timer.fire",
        "@outbox.send",
        "@nobody.take",
    )
    assert (RUN_ENDED_TOPIC, get_session_name("id", None), ownership._DATA_LOSS_TOKEN) == (
        "$run_ended",
        "run:id",
        "lost",
    )
    assert (r.FLAG_OUTPUT, r.FLAG_DEFERRED, r.FLAG_UNVALIDATED, r.FLAG_NEW_CHAIN) == (1, 2, 4, 8)
    assert [
        fenced_log.LogEntryKind.FENCE,
        fenced_log.LogEntryKind.BATCH,
        fenced_log.LogEntryKind.ROWS,
        fenced_log.LogEntryKind.SNAPSHOT,
        fenced_log.LogEntryKind.HEAD,
    ] == [0, 1, 2, 3, 4]
    cell_kinds = (
        interface.STATE_CELL,
        interface.SPAWN_COUNT_CELL,
        interface.CLAIM_CELL,
        interface.RATE_CELL,
        interface.PLAN_CELL,
        interface.PASSIVATION_CELL,
        interface.SCRUB_CELL,
    )
    assert cell_kinds == ("state", "spawns", "claim", "rate", "plan", "stowed", "scrub")
    assert (interface.OUTPUT_TOPICS_CELL, interface.EXPORT_WATERMARK_CELL) == ("emits", "exported")
    assert redis._get_keys("app:head") == ("raybus:{app:head}", "raybus:{app:head}:last")
    assert (nats._get_stream_name("app:head"), nats._get_subject("app:head")) == (
        "raybus_app_head",
        "_raybus.journal.raybus_app_head",
    )


async def test_directory_schema_and_failure_json_are_unchanged(tmp_path):
    async with testing.start(build_bank_app(), journal=tmp_path) as system:
        await system.run(Deposit(n=1, note="bad"), id="failed", check=False)
    assert (tmp_path / "journal.json").read_text() == '{"format":2,"app":"bank","shards":1}\n'
    assert {"holder", "shard-0-of-1.db"} <= {path.name for path in tmp_path.iterdir()}
    assert (
        read_schema(FORMAT_1_DIRECTORY / "shard-0-of-2.db").items() <= read_schema(tmp_path / "shard-0-of-1.db").items()
    )
    with closing(sqlite3.connect(tmp_path / "shard-0-of-1.db")) as db:
        ((failure,),) = db.execute("SELECT failure FROM letters")
    assert list(json.loads(failure)) == ["reason", "agent", "topic", "event", "detail", "attempts", "payload"]


def test_emits_cell_is_unchanged():
    records, plan_routes = [], routing.RoutingTable(PLAN)
    learned_topics.record_output_topic(
        SimpleNamespace(routing=plan_routes, now=0.5, append_record=records.append),
        plan_routes.targets["a.turn"],
        "new",
    )
    value = msgspec.msgpack.encode(("a.turn", GOLDEN["wiring hashes"]["a.turn"], "new"))
    assert records == [r.CellsUpdated("", 0.5, "emits", {"a.turn new": value})]
