"""`result.usage`, `system.get_usage`, prices and `Limits(max_cost=)`."""

import asyncio
import contextlib
import decimal
from datetime import timedelta
from decimal import Decimal

import pytest

from raybus import Agent, App, Budget, Context, Limits, Message, Price, Usage, on, testing
from raybus.reports import usage as usage_reports


class Charge(Message):
    tokens: int = 10
    cost: float | None = None
    model: str | None = None
    output_tokens: int = 0
    cached_tokens: int = 0


class Job(Message):
    pass


class Spender(Agent):
    @on
    async def charge(self, charge: Charge, ctx: Context) -> None:
        ctx.spend(**charge.model_dump())


def build_app(handle, retries=0, **options):
    class Worker(Agent):
        @on
        async def work(self, _: Job, ctx: Context) -> None:
            await handle(ctx)

    return App("usage", Worker.options(retries=retries), Spender, **options)


async def test_costs_add_exactly_by_model_under_any_decimal_context():
    async def spend_on_two_models(ctx):
        for _ in range(3):
            ctx.spend(100, cost=0.1, model="large", output_tokens=40, cached_tokens=10)
        ctx.spend(7, cost=Decimal("0.000000125"), model="small")
        ctx.spend(0)

    with decimal.localcontext(prec=2):
        async with testing.start(build_app(spend_on_two_models)) as system:
            result = await system.run(Job())
            assert result.usage == await system.get_usage() == (await (await system.get(result.id)).result()).usage
    assert result.usage == Usage(
        187, 120, 30, 4, Decimal("0.300000125"),
        {"large": Usage(180, 120, 30, 3, Decimal("0.3")), "small": Usage(7, 0, 0, 1, Decimal("0.000000125"))},
    )  # fmt: skip
    assert result.usage.total_tokens == result.tokens


@pytest.mark.parametrize(
    ("model", "expected_cost"),
    [("gpt-4o", "0.006"), ("openai:gpt-4o", "0.006"), ("own", "0.00114"), ("gpt-4o-mini", "0.0004"), ("new", None)],
)
async def test_model_is_priced_by_the_app_or_else_by_the_price_list(model, expected_cost):
    prices = {"own": Price(input=0.5, output=2, cached=0.1), "gpt-4o-mini": Price(input=0, output=1)}
    async with testing.start(App("usage", Spender, prices=prices)) as system:
        result = await system.run(Charge(tokens=1400, model=model, output_tokens=400, cached_tokens=400))
    assert result.usage.cost == (expected_cost and Decimal(expected_cost))


async def test_failed_attempts_count_and_a_replayed_step_does_not():
    async def fail_twice(ctx):
        async def call_model() -> None:
            ctx.spend(100, cost=1)

        await ctx.step("model", call_model)
        ctx.spend(1)
        assert ctx.attempt == 3

    async with testing.start(build_app(fail_twice, retries=2)) as system:
        usage = (await system.run(Job())).usage
    assert (usage.total_tokens, usage.request_count, usage.cost) == (103, 4, 1)


async def test_spending_counts_after_its_run_is_cancelled():
    started, spent = asyncio.Event(), asyncio.Event()

    async def spend_when_cancelled(ctx):
        try:
            started.set()
            await asyncio.Event().wait()
        finally:
            ctx.spend(30, cost=0.5)
            spent.set()

    async with testing.start(build_app(spend_when_cancelled)) as system:
        run = await system.publish(Job(), tenant="acme")
        await started.wait()
        await run.cancel()
        await spent.wait()
        await system.settle()
        assert (await system.get_usage("acme")).cost == (await run.result(check=False)).usage.cost == Decimal("0.5")


async def test_usage_outlives_purge_forget_and_resharding_without_naming_a_session(tmp_path):
    def start_system(shards):
        return testing.start(App("usage", Spender, shards=shards, keep=60), journal=tmp_path)

    run_count = 0
    for shards in (3, 1, 2, 3):
        async with start_system(shards) as system:
            for index in range(6):
                await system.run(Charge(cost=0.01, model="m"), session=f"private-{index}", tenant="acme")
                await system.run(Charge(tokens=1))
            run_count += 6
            assert (await system.get_usage("acme", since=timedelta(hours=1))).cost == Decimal("0.01") * run_count
    async with start_system(3) as system:
        await system.advance(120)
        assert await system.runs() == []
        for session in ("acme", *(f"private-{index}" for index in range(6))):
            await system.forget(session)
        assert (await system.get_usage("acme")).total_tokens == 240
        assert (await system.get_usage()).total_tokens == 264
        assert await system.get_usage("acm") == Usage()
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and b"private-" in path.read_bytes()]


async def test_since_is_exact_for_a_day_and_hourly_after_that():
    async with testing.start(App("usage", Spender, keep=None)) as system:
        for tokens, gap_seconds in [(1, 3 * 86_400), (10, 2 * 86_400), (100, 5), (1000, 5)]:
            await system.run(Charge(tokens=tokens))
            await system.advance(gap_seconds)
        ages = [timedelta(seconds=2), timedelta(seconds=8), timedelta(days=1), timedelta(days=3), timedelta(days=6)]
        assert [(await system.get_usage(since=age)).total_tokens for age in ages] == [0, 1000, 1100, 1110, 1111]


async def test_pages_of_several_shards_add_up(monkeypatch):
    monkeypatch.setattr(usage_reports, "_PAGE_SIZE", 2)
    async with testing.start(App("usage", Spender, shards=3)) as system:
        for index in range(40):
            await system.run(Charge(tokens=index, model="m" * (index % 3 + 1)), tenant="t" * (index % 4 + 1))
        usage = await system.get_usage()
    assert {model: entry.total_tokens for model, entry in usage.by_model.items()} == {
        "m" * (offset + 1): sum(range(offset, 40, 3)) for offset in range(3)
    }


async def test_max_cost_is_reserved_like_tokens_and_can_be_raised():
    paid_count = 0

    async def pay_ten_times(ctx):
        async def pay(index: int) -> None:
            nonlocal paid_count
            await ctx.reserve(0, cost=0.1)
            await asyncio.sleep(0.001)
            paid_count += 1
            ctx.spend(5, cost=0.1)

        await asyncio.gather(*(ctx.step("pay", pay, index) for index in range(10)))

    async with testing.start(build_app(pay_ten_times, limits=Limits(max_cost=0.3))) as system:
        run = await system.publish(Job())
        result = await run.result(check=False)
        assert ([error.reason for error in result.errors], paid_count) == (["cost"], 3)
        assert "$0.3 spent (max_cost=0.3)" in result.errors[0].detail
        await run.retry(Limits(max_cost=Decimal(1)))
        assert ((await run.result()).usage.cost, paid_count) == (1, 10)


async def test_no_turn_starts_once_max_cost_is_spent():
    async def overspend(ctx):
        ctx.spend(1, cost=2)
        ctx.publish(Charge())

    async with testing.start(build_app(overspend)) as system:
        result = await system.run(Job(), limits=Limits(max_cost=2), check=False)
    assert ([error.reason for error in result.errors], result.tokens) == (["cost"], 1)


@pytest.mark.parametrize("options", [{"limits": Limits(max_cost=5)}, {"budget": Budget(max_cost=5)}])
async def test_cost_limit_with_an_unpriced_model_is_an_error(options):
    async def reserve_unpriced(ctx):
        with contextlib.suppress(Exception):
            await ctx.reserve(10, model="homemade")
        ctx.spend(10)

    async with testing.start(build_app(reserve_unpriced, **options)) as system:
        for message, expected_tokens in [(Job(), 0), (Charge(model="homemade"), 10)]:
            result = await system.run(message, check=False)
            assert (result.status, result.tokens) == ("failed", expected_tokens)
            assert "'homemade' has no known price" in result.errors[0].detail
            assert "App(prices=" in result.errors[0].detail


@pytest.mark.parametrize(
    ("build", "expected_message"),
    [
        (lambda: Budget(max_cost=-1), "max_cost of a Budget must be from 0"),
        (lambda: Budget(max_cost=float("nan")), "max_cost of a Budget must be from 0"),
        (lambda: Budget(max_cost="5"), "max_cost of a Budget must be a number of dollars"),
        (lambda: Budget(max_tokens=-1), "max_tokens of a Budget must be at least 0"),
        (lambda: Budget(max_tokens=1, per=0), "per of a Budget must be more than 0"),
        (lambda: Limits(max_cost=0), "max_cost must be more than 0"),
        (lambda: Price(input=1, output=-1), "output of a Price must be from 0"),
        (lambda: App("usage", Spender, budget=5), "budget must be a Budget"),
        (lambda: App("usage", Spender, prices={"m": (1, 2)}), "prices must map"),
        (lambda: App("usage", Spender, budgets=Budget()), "Did you mean 'budget'"),
    ],
)
def test_invalid_setting_is_rejected(build, expected_message):
    with pytest.raises((ValueError, TypeError), match=expected_message):
        build()


@pytest.mark.parametrize("fields", [{"cost": -1}, {"output_tokens": 11}, {"cached_tokens": 11}, {"model": "a\nb"}])
async def test_invalid_spending_fails_the_turn(fields):
    async with testing.start(App("usage", Spender)) as system:
        result = await system.run(Charge(**fields), check=False)
    assert (result.status, result.usage) == ("failed", Usage())
    assert next(iter(fields)) in result.errors[0].detail
