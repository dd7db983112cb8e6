"""The base of the simulations that run a fixed app, without a generated scenario or the reference model."""

import asyncio
import functools
from types import SimpleNamespace

from raybus import System
from raybus.client.system import open_system
from raybus.supervision.controller.in_process import run_in_process
from tests.simulation import network
from tests.simulation.faulty_journal import FaultyJournal
from tests.simulation.simulator import Simulator
from tests.simulation.virtual_time import VirtualClock

_TIMEOUT_SECONDS = 2_000


class NullModel:
    """Replaces the reference model, which knows only the scripted app. Faults target `busy_agent`."""

    def __init__(self, busy_agent):
        self.completed_leases = set()
        self._busy_agent = busy_agent

    def apply_durable_record(self, record):
        pass

    def check_sent_message(self, connection, message, request):
        pass

    def get_busy_agents(self):
        return {self._busy_agent}


class SingleAppSimulator(Simulator):
    """A subclass sets `model`, and defines `build_app`, `run_callers` and `check_results`."""

    def __init__(self, seed, fault_free_record_count=None):
        super().__init__(SimpleNamespace(seed=seed, jobs=[], has_memory_pressure=False), fault_free_record_count)

    @classmethod
    def run_seed(cls, seed):
        """Run `seed` without and with faults, and return the covered features. Raises `InvariantViolationError`."""
        fault_free = cls(seed).run()
        return fault_free.covered_features | cls(seed, fault_free.faults.record_count).run().covered_features

    async def _main(self):
        clock, app_spec = VirtualClock(self.loop), self.build_app().spec
        self.journals = [FaultyJournal(self) for _ in range(app_spec.shards)]
        wrap_connector = functools.partial(network.wrap_connector, self)
        async with (
            run_in_process(app_spec, self.journals, clock, wrap_connector) as self.deployment,
            open_system(System(self.deployment, app_spec, clock)) as self.system,
            asyncio.timeout(_TIMEOUT_SECONDS),
        ):
            self.faults.is_enabled = True
            results = await self.run_callers()
            self.faults.stop()
            await asyncio.sleep(30)
            await self.check_results(results)
            self.require(not self._get_unexpected_crashes(), "a process crashed without an injected fault")
