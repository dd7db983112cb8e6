"""`App(budget=)` limits each tenant across runs, shards and restarts."""

import asyncio
from collections import Counter
from datetime import timedelta
from decimal import Decimal

import pytest

from raybus import Agent, App, Budget, Context, Failure, Limits, Message, on, testing
from raybus.actors.sharding import get_shard

pytestmark = pytest.mark.parametrize("shards", [1, 3])


class Purchase(Message):
    reserved: int = 0
    spent: int = 0
    nested: bool = False


class Receipt(Message):
    pass


class Provider:
    """Counts what each tenant is charged, and holds each request until `released` is set."""

    def __init__(self):
        self.charged = Counter()
        self.called = asyncio.Event()
        self.released = asyncio.Event()
        self.released.set()

    def start_system(self, budget, shards, *agents, journal=None, **options):
        provider = self

        class Buyer(Agent):
            @on
            async def buy(self, purchase: Purchase, ctx: Context) -> Receipt:
                if purchase.reserved:
                    await ctx.reserve(purchase.reserved, cost=purchase.reserved / 100)
                if purchase.nested:
                    await ctx.ask(Purchase(reserved=purchase.reserved), Receipt)
                provider.charged[ctx.tenant] += purchase.spent
                provider.called.set()
                await provider.released.wait()
                await asyncio.sleep(0.001)
                ctx.spend(purchase.spent, cost=purchase.spent / 100)
                return Receipt()

        app = App("budgets", Buyer, *agents, outputs=[Receipt], budget=budget, shards=shards, **options)
        return testing.start(app, **({} if journal is None else {"journal": journal}))


async def run_purchase(system, tenant="acme", **fields):
    """Return the reason of the run's failure, or else its status."""
    result = await system.run(Purchase(**fields), tenant=tenant, check=False)
    return result.errors[0].reason if result.errors else result.status


@pytest.mark.parametrize("budget", [Budget(max_tokens=200), Budget(max_cost=2)])
async def test_concurrent_runs_use_the_whole_budget_and_no_more(shards, budget):
    provider = Provider()
    async with provider.start_system(budget, shards) as system:
        tenants = ["acme", "zenith", None]
        outcomes = await asyncio.gather(
            *(run_purchase(system, tenant, reserved=20, spent=10) for tenant in tenants * 30)
        )
        assert Counter(outcomes) == {"done": 3 * 19, "budget": 3 * 11}
        assert provider.charged == dict.fromkeys(tenants, 190)
        assert (await system.get_usage("acme")).cost == Decimal("1.9")


async def test_unreserved_spending_stops_later_runs_until_it_leaves_the_window(shards, tmp_path):
    provider, budget = Provider(), Budget(max_tokens=100, per=timedelta(hours=1))
    async with provider.start_system(budget, 2, journal=tmp_path) as system:
        assert await run_purchase(system, spent=60) == "done"
    async with provider.start_system(budget, shards, journal=tmp_path) as system:
        await system.advance(1_800)
        assert [await run_purchase(system, spent=25) for _ in range(8)] == ["done"] * 2 + ["budget"] * 6
        assert await run_purchase(system, "zenith", spent=25) == "done"
        run = await system.publish(Purchase(reserved=50), tenant="acme")
        assert "the tenant 'acme' has spent 110 tokens" in (await run.result(check=False)).errors[0].detail
        await system.advance(1_801)
        assert await run_purchase(system, reserved=51) == "budget"
        await run.retry()
        assert (await run.result()).status == "done"


@pytest.mark.parametrize("target", ["buyer", "broker"])
async def test_reservation_that_is_lost_in_a_crash_stays_charged(shards, target):
    provider = Provider()
    provider.released.clear()
    async with provider.start_system(Budget(max_tokens=100), shards) as system:
        run = await system.publish(Purchase(reserved=60, spent=60), tenant="acme")
        await provider.called.wait()
        await system.crash(target)
        provider.released.set()
        assert [error.reason for error in (await run.result(check=False)).errors] == ["budget"]
        assert await run_purchase(system, reserved=40, spent=40) == "done"
        assert provider.charged == {"acme": 100}


async def test_cancelled_run_returns_its_reservation_to_a_waiting_run(shards):
    provider = Provider()
    provider.released.clear()
    async with provider.start_system(Budget(max_tokens=100), shards) as system:
        first = await system.publish(Purchase(reserved=80), session="a", tenant="acme")
        await provider.called.wait()
        provider.called.clear()
        second = await system.publish(Purchase(reserved=80), session="b", tenant="acme")
        assert await run_purchase(system, "zenith", reserved=101) == "budget"
        assert not provider.called.is_set()
        await first.cancel()
        provider.released.set()
        assert (await second.result()).status == "done"


async def test_reservation_that_its_asker_blocks_fails_without_a_timeout(shards):
    async with Provider().start_system(Budget(max_tokens=100), shards) as system, asyncio.timeout(10):
        assert await run_purchase(system, reserved=60, nested=True) == "budget"
        assert await run_purchase(system, reserved=50, nested=True) == "done"


async def test_runs_that_block_each_other_stop_after_the_turn_timeout(shards):
    entered = asyncio.Barrier(2)

    class Pair(Message):
        pass

    class Hoarder(Agent):
        @on
        async def hoard(self, _: Pair, ctx: Context) -> None:
            await ctx.reserve(40)
            await entered.wait()
            await ctx.reserve(40)

    async with Provider().start_system(Budget(max_tokens=100), shards, Hoarder, limits=Limits(timeout=0.2)) as system:
        results = await asyncio.gather(*(system.run(Pair(), session=session, check=False) for session in "ab"))
    assert {error.reason for result in results for error in result.errors} == {"budget"}


async def test_requests_in_flight_finish_before_the_budget_stops_their_run(shards):
    class Basket(Message):
        pass

    class Shopper(Agent):
        @on
        async def shop(self, _: Basket, ctx: Context) -> None:
            async def buy(tokens):
                await ctx.reserve(tokens)
                await asyncio.sleep(0.05)
                ctx.spend(tokens)

            await asyncio.gather(buy(40), buy(50), buy(101))

    async with Provider().start_system(Budget(max_tokens=100), shards, Shopper) as system:
        result = await system.run(Basket(), check=False)
    assert ([error.reason for error in result.errors], result.usage.total_tokens) == (["budget"], 90)


async def test_fallback_runs_but_cannot_reserve(shards):
    reasons = []

    class Fallback(Agent):
        @on
        async def apologize(self, failure: Failure, ctx: Context) -> Receipt:
            reasons.append(failure.reason)
            if failure.payload["reserved"]:
                await ctx.reserve(1)
            return Receipt()

    async with Provider().start_system(Budget(max_tokens=0), shards, Fallback) as system:
        results = [await system.run(Purchase(reserved=reserved), check=False) for reserved in (0, 1)]
    assert ([result.status for result in results], reasons) == (["degraded", "failed"], ["budget", "budget"])


async def test_each_event_of_a_batch_is_checked_against_the_current_spending_of_all_shards(shards):
    class Search(Message):
        pass

    class Lookup(Message):
        pass

    class Indexer(Agent):
        @on
        async def plan_search(self, _: Search) -> Lookup:
            return Lookup()

        @on(max_batch_size=2, batch_timeout=600)
        async def look_up(self, lookups: list[Lookup]) -> list[Receipt]:
            return [Receipt() for _ in lookups]

    async def complete_batch_of_other_tenant():
        await system.publish(Search(), sessions[0], tenant="zenith")
        await system.advance(1)
        run = await system.publish(Lookup(), sessions[1], tenant="acme")
        await system.advance(601)
        return (await run.result(check=False)).status

    names = [f"session{index}" for index in range(40)]
    sessions = [name for name in names if get_shard(name, shards) == 0]
    last_shard_session = next(name for name in names if get_shard(name, shards) == shards - 1)
    async with Provider().start_system(Budget(max_tokens=100, per=3_600), shards, Indexer) as system:
        await system.run(Purchase(spent=100), last_shard_session, tenant="acme")
        assert await complete_batch_of_other_tenant() == "failed"
        await system.advance(3_600)
        assert await complete_batch_of_other_tenant() == "done"
