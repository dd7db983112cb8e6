"""Opens any journal backend in one process, and builds records to write to it."""

import contextlib
import sqlite3

from raybus.actors.clock import Clock
from raybus.actors.protocol import records as r
from raybus.client.system import System, open_system
from raybus.cluster.journal.factory import lock_journal, open_journal
from raybus.supervision.controller.in_process import run_in_process


@contextlib.asynccontextmanager
async def open_shards(location, shard_count=1, app_name="bank"):
    """Lock a journal and yield its open shards, as one start of an app does."""
    async with lock_journal(location, app_name, shard_count) as lock, contextlib.AsyncExitStack() as stack:
        journals = []
        for shard in range(shard_count):
            journals.append(await open_journal(lock.connection_string, shard, shard_count))
            stack.push_async_callback(journals[-1].close)
        yield journals


@contextlib.asynccontextmanager
async def run_app(app, location):
    async with (
        open_shards(location, app.spec.shards, app.name) as journals,
        run_in_process(app.spec, journals, Clock()) as deployment,
        open_system(System(deployment, app.spec, Clock())) as system,
    ):
        yield system


def make_started_record(run_id, session=None, payload=b"{}", time=1.0):
    return r.RunStarted(run_id, time, r.Envelope(1, "deposit", payload, ("clerk.check",), time), session)


def make_ended_record(run_id, time=2.0):
    return r.RunStatusChanged(run_id, time, "done", 1, 0, False)


def make_state_record(run_id, session, state):
    return r.DeliveryCompleted(run_id, 1.5, 2, [], state=(session, "keeper", state))


def make_failed_record(run_id):
    return r.DeliveryFailed(run_id, 1.5, 2, r.DeadLetterEntry(2, "error", b"{}"))


def dump_journals(*journals):
    """Return all stored rows, in an order that is independent of the shard count."""
    queries = {
        "runs": "SELECT * FROM runs",
        "letters": "SELECT * FROM letters",
        "cells": "SELECT * FROM cells WHERE owner <> ''",
    }
    journals = [getattr(journal, "local", journal) for journal in journals]  # A remote journal's rows are in its view.
    rows = {
        name: sorted(row for journal in journals for row in journal.db.execute(query))
        for name, query in queries.items()
    }
    journal_run_pairs = (
        (journal, run) for journal in journals for (run,) in journal.db.execute("SELECT DISTINCT run FROM records")
    )
    return rows | {"records": {run: journal.list_records(run) for journal, run in journal_run_pairs}}


def execute_sql(path, statement):
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as db:
        db.execute(statement)
