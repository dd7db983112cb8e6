"""Reads the other shards' use of the tenants' budgets, for `TenantBudgets`."""

import asyncio
import contextlib
from collections.abc import Callable

from raybus.actors.broker.execution.tenant_budgets import TenantBudgets
from raybus.actors.client.broker_client import BrokerClient
from raybus.actors.errors import RaybusError
from raybus.actors.protocol.usage import BudgetUse
from raybus.actors.protocol.wire import GetBudgetUse


class BudgetExchanger:
    """Executes the exchanges that `budgets`, of the broker of `shard`, requests. One waits while any shard is down."""

    def __init__(self, budgets: TenantBudgets, shard: int, client: BrokerClient) -> None:
        self._budgets = budgets
        self._client = client
        self._other_shards = [index for index in range(client.shard_count) if index != shard]
        self._requests: asyncio.Queue[list[str]] = asyncio.Queue()
        budgets.start_exchange = self._requests.put_nowait

    async def run_exchanges(self, wake_broker: Callable[[], None]) -> None:
        """Execute each requested exchange, store its result and call `wake_broker`."""
        with contextlib.suppress(RaybusError):  # The system has stopped.
            while True:
                tenants = await self._requests.get()
                results = await asyncio.gather(*(self._read_shard(shard, tenants) for shard in self._other_shards))
                self._budgets.exchange_result = [sum(uses, BudgetUse()) for uses in zip(*results, strict=True)]
                wake_broker()

    async def _read_shard(self, shard: int, tenants: list[str]) -> list[BudgetUse]:
        return await self._client.call(shard, GetBudgetUse(0, tenants), list[BudgetUse])
