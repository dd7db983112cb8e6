"""The steady traffic of `operations.py`: orders with state and an ask, and refunds that wait for an approval."""

import asyncio
import contextlib
import itertools
import secrets
import time
from collections import Counter
from collections.abc import AsyncIterator

from hosts import WAIT_TIMEOUT_SECONDS
from operations_app import Account, Approval, Cashier, Decision, Order, Payout, Receipt, Refund
from raybus import System

SESSION_COUNT = 10
ORDER_INTERVAL_SECONDS = 0.02
APPROVAL_LOOP_COUNT = 8
APPROVAL_OPEN_SECONDS = 4.0


class Traffic:
    """Sends orders on a fixed schedule, whatever their latency. A wrong result raises `AssertionError`."""

    def __init__(self, system: System) -> None:
        self.order_counts = Counter[str]()
        self.approval_count = 0
        self.max_delay_seconds = 0.0
        self.expected_version: int | None = None
        """The only version that may handle an order that is sent now and ends before this value changes."""
        self._system = system
        self._session_prefix = secrets.token_hex(4)
        self._is_running = True

    @classmethod
    @contextlib.asynccontextmanager
    async def run(cls, system: System) -> AsyncIterator["Traffic"]:
        """Send traffic during the block. Then wait for every result, and check the stored state."""
        traffic = cls(system)
        await traffic.fetch_versions()
        async with asyncio.timeout(None) as timeout, asyncio.TaskGroup() as tasks:
            tasks.create_task(traffic._send_orders(tasks))
            for index in range(APPROVAL_LOOP_COUNT):
                tasks.create_task(traffic._send_refunds(index))
            yield traffic
            traffic._is_running = False
            timeout.reschedule(asyncio.get_running_loop().time() + WAIT_TIMEOUT_SECONDS)
        for session, expected_count in traffic.order_counts.items():
            assert (await system.state(Cashier, session, Account)).order_count == expected_count, session
        assert not await system.dead_letters() and not await system.requests()

    async def fetch_versions(self) -> set[int]:
        """Return the versions that handle new orders, of which there are enough to reach every replica."""
        async with asyncio.timeout(WAIT_TIMEOUT_SECONDS):
            results = await asyncio.gather(*(self._system.run(Order(number=0)) for _ in range(20)))
        return {version for result in results for version in result.one(Receipt).versions}

    async def _send_orders(self, tasks: asyncio.TaskGroup) -> None:
        started_at = time.monotonic()
        for index in itertools.takewhile(lambda _: self._is_running, itertools.count()):
            due_at = started_at + index * ORDER_INTERVAL_SECONDS
            await asyncio.sleep(due_at - time.monotonic())
            tasks.create_task(self._run_order(f"{self._session_prefix}-{index % SESSION_COUNT}", due_at))

    async def _run_order(self, session: str, due_at: float) -> None:
        number, expected_version = self.order_counts[session], self.expected_version
        self.order_counts[session] += 1
        receipt = (await self._system.run(Order(number=number), session)).one(Receipt)
        self.max_delay_seconds = max(self.max_delay_seconds, time.monotonic() - due_at)
        assert (receipt.earlier_order_count, receipt.cents) == (number, 7 * number), (session, number, receipt)
        if expected_version is not None and expected_version == self.expected_version:
            assert receipt.versions == {expected_version}, (expected_version, receipt)

    async def _send_refunds(self, index: int) -> None:
        system, session = self._system, f"{self._session_prefix}-refunds-{index}"
        await asyncio.sleep(APPROVAL_OPEN_SECONDS * index / APPROVAL_LOOP_COUNT)
        for number in itertools.takewhile(lambda _: self._is_running, itertools.count()):
            run = await system.publish(Refund(number=number), session)
            await asyncio.sleep(APPROVAL_OPEN_SECONDS)
            while not (requests := await system.requests(Approval, session)):
                await asyncio.sleep(0.1)
            assert [request.message.number for request in requests] == [number], requests
            answered_at = time.monotonic()
            await system.answer(requests[0].id, Decision(number=number))
            assert (await run.result()).one(Payout).number == number
            self.max_delay_seconds = max(self.max_delay_seconds, time.monotonic() - answered_at)
            self.approval_count += 1
