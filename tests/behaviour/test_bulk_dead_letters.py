"""Retries and discards of the dead letters that match a filter."""

import asyncio
from collections import Counter
from datetime import UTC, datetime, timedelta

import pytest

from raybus import Agent, App, Context, Limits, Message, NotFound, on, testing
from raybus.actors.broker.requests import dead_letter_selection
from raybus.client import dead_letter_operations
from tests.support.polling import wait_until


class Order(Message, topic="shop.order"):
    number: int = 0


class Refund(Message, topic="shop.refund"):
    pass


class Audit(Message):
    is_waiting: bool = False


class Receipt(Message):
    pass


class Parcel(Message):
    pass


class Summary(Message):
    pass


class Backend:
    """Counts the calls of each agent, and fails those of the agents in `outages`."""

    def __init__(self, *outages):
        self.outages, self.call_counts, self.order_numbers = set(outages), Counter(), []
        self.is_open = asyncio.Event()
        self.is_open.set()

    async def call(self, agent_name):
        self.call_counts[agent_name] += 1
        await self.is_open.wait()
        if agent_name in self.outages:
            raise ConnectionError(f"{agent_name} is down")


class BackendAgent(Agent):
    def __init__(self, backend):
        self.backend = backend


class Billing(BackendAgent):
    @on
    async def charge(self, message: Order | Refund) -> Receipt:
        await self.backend.call("billing")
        self.backend.order_numbers.append(getattr(message, "number", None))
        return Receipt()


class Shipping(BackendAgent):
    @on
    async def ship(self, order: Order) -> Parcel:
        await self.backend.call("shipping")
        return Parcel()


class Auditor(Agent):
    @on
    async def audit(self, audit: Audit, ctx: Context) -> None:
        ctx.publish(Refund())
        if audit.is_waiting:
            ctx.publish(Refund(), delay=86_400)


class Summarizer(Agent):
    @on
    async def summarize(self, receipt: Receipt, parcel: Parcel) -> Summary:
        return Summary()


def build_app(backend, *agents, **options):
    agents = agents or (Billing.bind(backend), Shipping.bind(backend), Auditor)
    return App("test", *agents, outputs=[Receipt, Parcel, Summary], **options)


@pytest.fixture(autouse=True)
def small_pages(monkeypatch):
    monkeypatch.setattr(dead_letter_selection, "_PAGE_SIZE", 3)


async def list_failures(system):
    return sorted((entry.run, entry.failure.agent) for entry in await system.dead_letters())


@pytest.mark.parametrize("operation", ["retry_dead_letters", "discard_dead_letters"])
@pytest.mark.parametrize(
    ("filters", "expected_matches"),
    [
        ({}, ["old/billing", "old/shipping", "new/billing", "new/shipping", "refund/billing"]),
        ({"run": "old"}, ["old/billing", "old/shipping"]),
        ({"agent": Shipping}, ["old/shipping", "new/shipping"]),
        ({"agent": "removed"}, []),
        ({"reason": "timeout"}, []),
        ({"topic": Refund, "reason": "error"}, ["refund/billing"]),
        ({"topic": "shop.*", "agent": "billing", "since": timedelta(minutes=30)}, ["new/billing", "refund/billing"]),
        ({"since": datetime(2200, 1, 1, tzinfo=UTC)}, []),
    ],
)
async def test_filters_select_dead_letters(operation, filters, expected_matches):
    backend = Backend("billing", "shipping")
    async with testing.start(build_app(backend, shards=2)) as system:
        await system.run(Order(), id="old", check=False)
        await system.advance(3_600)
        await system.run(Order(), id="new", check=False)
        await system.run(Refund(), id="refund", check=False)
        failures, backend.outages, backend.call_counts = await list_failures(system), set(), Counter()

        assert await getattr(system, operation)(**filters) == len(expected_matches)
        await system.settle()
        assert await list_failures(system) == [entry for entry in failures if "/".join(entry) not in expected_matches]
    expected_calls = [match.split("/")[1] for match in expected_matches if operation == "retry_dead_letters"]
    assert backend.call_counts == Counter(expected_calls)


async def test_dead_letter_that_fails_again_is_retried_once():
    backend = Backend("billing", "shipping")
    async with testing.start(build_app(backend)) as system:
        for number in range(10):
            await system.run(Order(number=number), check=False)
        assert await system.retry_dead_letters() == 20
        await system.settle()
        assert len(await system.dead_letters()) == 20
    assert backend.call_counts == {"billing": 20, "shipping": 20}


async def test_retry_is_oldest_first_and_bounds_running_runs(monkeypatch):
    monkeypatch.setattr(dead_letter_operations, "_MAX_RUNNING_RUNS", 6)
    backend = Backend("billing")
    async with testing.start(build_app(backend, Billing.bind(backend))) as system:
        for number in range(12):
            await system.run(Order(number=number), id=f"order-{number}", check=False)
        backend.outages.clear()
        backend.is_open.clear()
        retrying = asyncio.create_task(system.retry_dead_letters())
        await wait_until(lambda: backend.call_counts["billing"] == 12 + 6)
        assert not (await asyncio.wait([retrying], timeout=0.1))[0]
        assert len(await system.runs("running")) == 6
        backend.is_open.set()
        assert await retrying == 12
        await system.settle()
    assert backend.order_numbers == list(range(12))


async def test_filtered_retries_complete_a_join():
    backend = Backend("billing")
    async with testing.start(build_app(backend, Billing.bind(backend), Shipping.bind(backend), Summarizer)) as system:
        run = await system.publish(Order())
        await run.result(check=False)
        backend.outages.clear()
        assert await system.retry_dead_letters(agent=Billing) == 1
        assert (await run.result()).one(Summary) == Summary()
        assert await system.dead_letters() == []
    assert backend.call_counts == {"billing": 2, "shipping": 1}


async def test_filtered_retry_reopens_the_asker_that_a_limit_stopped():
    class Asker(Agent):
        @on
        async def audit(self, audit: Audit, ctx: Context) -> Summary:
            ctx.publish(Parcel())
            results = await asyncio.gather(ctx.ask(Refund(), Receipt), return_exceptions=True)
            if isinstance(results[0], Exception):
                await ctx.ask(Order(), Receipt)
            return Summary()

    backend = Backend("billing")
    app = build_app(backend, Billing.bind(backend), Asker, limits=Limits(max_steps=2))
    async with testing.start(app) as system:
        run = await system.publish(Audit())
        assert sorted(failure.reason for failure in (await run.result(check=False)).errors) == ["error", "steps"]
        assert await system.retry_dead_letters(reason="error") == 1
        await run.result(check=False)
        assert [entry.failure.reason for entry in await system.dead_letters()] == ["steps"]


async def test_cancelled_run_is_purged_once_its_dead_letter_is_discarded(tmp_path):
    backend = Backend("billing")
    async with testing.start(build_app(backend, keep=600), journal=tmp_path) as system:
        cancelled_run, open_run = [await system.publish(Audit(is_waiting=True)) for _ in range(2)]
        await system.settle()
        await cancelled_run.cancel()
        await system.advance(3_600)
        assert await system.retry_dead_letters() == 0
        assert await cancelled_run.status() == "cancelled"

        assert await system.discard_dead_letters(run=cancelled_run) == 1
        await system.advance(120)
        with pytest.raises(NotFound):
            await cancelled_run.status()
        assert await list_failures(system) == [(open_run.id, "billing")]


async def test_discarded_dead_letter_stays_in_the_result_and_is_never_retried(tmp_path):
    backend = Backend("billing", "shipping")
    async with testing.start(build_app(backend), journal=tmp_path) as system:
        await system.run(Order(), id="order", check=False)
        assert await system.discard_dead_letters(agent=Billing) == 1
    backend.outages.clear()
    async with testing.start(build_app(backend, shards=2), journal=tmp_path) as system:
        run = await system.get("order")
        await run.retry()
        result = await run.result(check=False)
        assert (result.status, [failure.agent for failure in result.errors]) == ("failed", ["billing"])
        assert await system.dead_letters() == []
        with pytest.raises(ValueError, match="nothing to retry"):
            await run.retry()
    assert backend.call_counts == {"billing": 1, "shipping": 2}


async def test_counts_are_exact_after_a_crash_at_every_point():
    backend = Backend("billing")

    async def scenario(system):
        await system.run(Refund(), check=False)
        assert await system.retry_dead_letters() == 1
        await system.settle()
        assert await system.discard_dead_letters() == 1
        assert await system.dead_letters() == []

    assert await testing.check_recovery(build_app(backend, Billing.bind(backend)), scenario)


@pytest.mark.parametrize("filters", [{"run": 7}, {"agent": ""}, {"topic": "shop.>.x"}, {"since": "yesterday"}])
async def test_invalid_filter_discards_nothing(filters):
    async with testing.start(build_app(Backend("billing"))) as system:
        await system.run(Refund(), check=False)
        with pytest.raises((TypeError, ValueError), match=r"run|agent|pattern|since"):
            await system.discard_dead_letters(**filters)
        assert len(await system.dead_letters()) == 1
