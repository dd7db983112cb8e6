"""Wraps the memory journal with slow syncs, and with crashes that keep a random prefix of the unsynced writes."""

import asyncio
import functools

import msgspec

from raybus.actors.errors import JournalUnavailable
from raybus.actors.journal.sqlite.writer import create_memory_journal
from raybus.actors.protocol.records import AnyRecord
from raybus.actors.protocol.wire import StartTurn
from tests.simulation import batches, state_invariants

POWER_FAILURE_MESSAGE = "simulated power failure"

_decode_records = msgspec.msgpack.Decoder(list[AnyRecord]).decode


class FaultyJournal:
    def __init__(self, simulator):
        self.journal = create_memory_journal()
        self.broker_context = None
        """The context of the broker that currently uses this journal."""
        self._simulator = simulator
        self._unsynced_entries = []
        self._pending_leases = set()

    def __getattr__(self, name):
        return getattr(self.journal, name)

    def write(self, records):
        simulator = self._simulator
        self.journal.write(records)
        self._unsynced_entries += _decode_records(msgspec.msgpack.encode(records))
        self._collect_pending_leases()
        if self.broker_context and simulator.faults.should_inspect(len(records)):
            state_invariants.check_recovery_matches(simulator, self.broker_context.projection, self.journal)
        if simulator.faults.on_records_written(len(records)):
            raise JournalUnavailable(POWER_FAILURE_MESSAGE)

    def _collect_pending_leases(self):
        for agent in self.broker_context.agents.values() if self.broker_context else ():
            for replica in agent.pool.replicas:
                lease_ids = (message.lease for message in replica.peer.send_buffer if isinstance(message, StartTurn))
                leases = filter(None, map(replica.leases.get, lease_ids))
                deliveries = (delivery for lease in leases for delivery in lease.members or [lease.delivery])
                self._pending_leases.update((delivery.run.id, delivery.id) for delivery in deliveries)

    def purge(self, before, now):
        self._unsynced_entries.append(functools.partial(self.journal.purge, before, now))
        return self._unsynced_entries[-1]()

    async def sync(self):
        self._collect_pending_leases()
        if self._unsynced_entries and (seconds := self._simulator.faults.sample_sync_seconds()):
            await asyncio.sleep(seconds)
        await self.journal.sync()
        self._mark_durable(self._unsynced_entries)

    def rollback(self):
        self.broker_context = None
        self.journal.rollback()
        max_index = self._simulator.faults.random.randint(0, len(self._unsynced_entries))
        surviving_entries = self._unsynced_entries[: batches.find_tear_index(self._unsynced_entries, max_index)]
        if 0 < len(surviving_entries) < len(self._unsynced_entries):
            self._simulator.covered_features.add("fault: a torn batch")
        for entry in surviving_entries:
            entry() if callable(entry) else self.journal.write([entry])
        self.journal.db.commit()
        self._mark_durable(surviving_entries)
        self._pending_leases = set()

    def _mark_durable(self, entries):
        self._unsynced_entries, self._simulator.model.pending_leases = [], self._pending_leases
        for entry in entries:
            if not callable(entry):
                self._simulator.model.apply_durable_record(entry)
