"""Chooses and injects faults. Each is scheduled at a count of written records, so that it occurs under load."""

from collections import Counter
from random import Random

from raybus.supervision.tree.topology import iterate_descendants

KILL_REASON = "killed by the simulation"

_FAULT_KINDS = (*("record", "agent") * 2, "broker", "supervisor", "connection", "connections", "stall", "everything")
_INSPECTIONS_PER_RUN = 12


class FaultInjector:
    def __init__(self, simulator, fault_free_record_count):
        """`fault_free_record_count` is the count of records that the seed writes without faults.

        `None` disables faults.
        """
        self.random = random = Random(f"faults {simulator.scenario.seed}")
        self.is_fault_free = fault_free_record_count is None
        self.kill_counts = Counter()
        self.record_count = 0
        self.is_enabled = False
        self._simulator = simulator
        self._scheduled_faults = []
        self._max_latency_seconds = self._max_sync_seconds = self._inspections_per_record = 0
        if fault_free_record_count is not None:
            kinds = random.choice((_FAULT_KINDS, _FAULT_KINDS, random.sample(_FAULT_KINDS, 2)))
            self._scheduled_faults = [
                (random.randint(1, fault_free_record_count), random.choice(kinds)) for _ in range(random.randint(1, 8))
            ]
            self._scheduled_faults.sort(reverse=True)
            self._max_latency_seconds = random.choice((0, 0, 0.002, 0.03))
            self._max_sync_seconds = random.choice((0, 0.002, 0.05))
            self._inspections_per_record = _INSPECTIONS_PER_RUN / fault_free_record_count
            simulator.covered_features.update(
                ["fault: slow links"] * bool(self._max_latency_seconds),
                ["fault: slow syncs"] * bool(self._max_sync_seconds),
            )

    def sample_latency(self):
        return self._max_latency_seconds and self._max_latency_seconds * self.random.random() ** 3

    def sample_sync_seconds(self):
        return self._max_sync_seconds and self._max_sync_seconds * self.random.random()

    def should_inspect(self, record_count):
        return self.random.random() < self._inspections_per_record * record_count

    def stop(self):
        self._scheduled_faults = []

    def on_records_written(self, record_count):
        """Inject the faults that are due, and return whether the broker that wrote the records crashes now."""
        self.record_count += record_count
        should_crash = False
        while self.is_enabled and self._scheduled_faults and self._scheduled_faults[-1][0] <= self.record_count:
            kind = self._scheduled_faults.pop()[1]
            self._simulator.covered_features.add(f"fault: {kind}")
            if kind == "record":
                should_crash = True
            else:
                self._simulator.loop.call_later(self.random.choice((0, 0.001, 0.03)), self._inject_fault, kind)
        return should_crash

    def _inject_fault(self, kind):
        simulator, random = self._simulator, self.random
        if kind == "stall":
            for connection in simulator.connections:
                if random.random() < 0.7:
                    connection.stall()
            return
        if kind.startswith("connection"):
            connections = list(simulator.connections)
            for connection in (
                connections if kind == "connections" else random.sample(connections, min(3, len(connections)))
            ):
                connection.disconnect(random)
            return
        registry, root = simulator.deployment.registry, simulator.deployment.root_id
        child_ids = [
            child_id
            for child_id in (root, *iterate_descendants(registry.topology, root))
            if kind in (child_id.kind, "everything")
        ]
        if kind != "everything":
            busy_agents = simulator.model.get_busy_agents()
            child_ids = [
                random.choice(
                    [child_id for child_id in child_ids if kind == "agent" and child_id.name in busy_agents]
                    or child_ids
                )
            ]
        for child_id in child_ids:
            if process := registry.get_process(child_id):
                self.kill_counts[child_id.name] += 1
                self.kill_process(process.id)

    def kill_process(self, process_id):
        """Kill the process, and drop every message that it sends from now on."""
        simulator = self._simulator
        for connection in simulator.connections:
            connection.is_muted |= connection.replica == process_id
        simulator.start_task(simulator.deployment.environment.get_handle(process_id).kill(KILL_REASON))
