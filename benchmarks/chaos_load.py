"""The load of `chaos.py`, and the checks of its results. Its memory does not grow with the number of runs."""

import asyncio
import functools
from collections.abc import AsyncIterator

from chaos_app import (
    RETAINED_NOTE_COUNT,
    TURNS_PER_RUN,
    Biller,
    Order,
    OrderHistory,
    OrderTaker,
    Packer,
    Receipt,
    read_label,
    update_checksum,
)
from raybus import Blob, Result, System
from raybus.actors.async_utils import ChangeNotifier
from texts import generate_words

MIN_RUNS_PER_SESSION = 50
MAX_SESSION_COUNT = 200
CONSECUTIVE_ORDER_COUNT = 10
"""A customer sends this many orders at once, so that they queue in its session."""
MAX_RUNS_IN_FLIGHT = 2_000
HANG_TIMEOUT_SECONDS = 120
"""The callers count as hung after this long without a result."""
MAX_STORED_VIOLATIONS = 20
LARGE_CUSTOMER_INTERVAL = 10
NOTE_CHARACTERS = 2_500
"""Enough for a message to be stored as a delta, and for a state to pass 100 KB."""


def build_note(customer: int, number: int) -> str:
    """Return the note of an order, which is empty for most customers."""
    if customer % LARGE_CUSTOMER_INTERVAL:
        return ""
    return generate_words(NOTE_CHARACTERS, number * MAX_SESSION_COUNT + customer)


class ChaosLoad:
    """Sends `run_count` orders, as far as `release_runs` allows, and collects violations."""

    def __init__(self, system: System, run_count: int) -> None:
        self.run_count = run_count
        self.released_count = 0
        self.finished_count = 0
        self.violation_count = 0
        self.violations: list[str] = []
        self.versions: set[int] = set()
        self.max_stall_seconds = 0.0
        self.progress = ChangeNotifier()
        self._system = system
        self._order_counts = [0] * min(-(-run_count // MIN_RUNS_PER_SESSION), MAX_SESSION_COUNT)
        self._open_orders: set[tuple[int, int]] = set()

    def add_violation(self, description: str) -> None:
        self.violation_count += 1
        if len(self.violations) < MAX_STORED_VIOLATIONS:
            self.violations.append(description)

    def release_runs(self, run_count: int) -> None:
        """Allow the first `run_count` orders to be sent."""
        self.released_count = run_count
        self.progress.notify()

    async def run_orders(self) -> None:
        """Raises `TimeoutError` after `HANG_TIMEOUT_SECONDS` without a result."""
        results = self._system.map(
            self._generate_orders(),
            concurrency=MAX_RUNS_IN_FLIGHT,
            ordered=False,
            session=lambda order: str(order.customer),
        )
        get_time = asyncio.get_running_loop().time
        async with asyncio.timeout(HANG_TIMEOUT_SECONDS) as hang_timeout:
            async for result in results:
                self._check_result(result)
                self.finished_count += 1
                deadline = get_time() + HANG_TIMEOUT_SECONDS
                self.max_stall_seconds = max(self.max_stall_seconds, deadline - hang_timeout.when())
                hang_timeout.reschedule(deadline)
                self.progress.notify()

    async def check_final_state(self) -> None:
        if self._open_orders:
            self.add_violation(f"{len(self._open_orders)} orders have no receipt, such as {min(self._open_orders)}.")
        for customer, order_count in enumerate(self._order_counts):
            numbers = range(order_count)
            notes = list(filter(None, (build_note(customer, number) for number in numbers[-RETAINED_NOTE_COUNT:])))
            checksum, last_note = functools.reduce(update_checksum, numbers, 0), "".join(notes[-1:])
            for agent, label_text in ((OrderTaker, last_note), (Packer, last_note), (Biller, last_note.upper())):
                history = await self._system.state(agent, str(customer), OrderHistory)
                if (history.order_count, history.checksum) != (order_count, checksum):
                    self.add_violation(
                        f"{agent.__name__} has {history.order_count} orders with checksum {history.checksum} in "
                        f"session {customer}, expected {order_count} with {checksum}."
                    )
                if history.notes != notes or await read_label(history.last_label) != label_text:
                    self.add_violation(f"{agent.__name__} has wrong notes or a wrong label in session {customer}.")
        for dead_letter in await self._system.dead_letters():
            self.add_violation(f"Dead letter: {dead_letter.failure}")

    async def _generate_orders(self) -> AsyncIterator[Order]:
        for index in range(self.run_count):
            if index >= self.released_count:
                await self.progress.wait_until(lambda index=index: index < self.released_count)
            customer = index // CONSECUTIVE_ORDER_COUNT % len(self._order_counts)
            number = self._order_counts[customer]
            self._order_counts[customer] += 1
            self._open_orders.add((customer, number))
            note = build_note(customer, number)
            label = Blob.from_bytes(note.encode()) if note else None
            yield Order(customer=customer, number=number, note=note, label=label)

    def _check_result(self, result: Result) -> None:
        if (result.status, result.steps, len(result.outputs)) != ("done", TURNS_PER_RUN, 1):
            self.add_violation(f"{result!r} {result.errors}")
            return
        receipt, customer = result.one(Receipt), int(result.session)
        number, note = receipt.charge, build_note(customer, receipt.charge)
        expected = Receipt(
            customer=result.session,
            parcel=number,
            charge=number,
            cents=7 * number,
            earlier_order_count=number,
            note=note,
            label_text=note.upper(),
            version=receipt.version,
        )
        if receipt != expected or (customer, number) not in self._open_orders:
            self.add_violation(f"Session {customer} got a wrong or a second receipt: {receipt!r:.300}")
        self._open_orders.discard((customer, number))
        self.versions.add(receipt.version)
