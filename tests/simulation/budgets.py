"""Simulates tenants that exhaust their budgets under faults, and checks them against the provider's own count."""

import asyncio
from collections import Counter
from random import Random

from raybus import Agent, App, Budget, Context, Limits, Message, on
from raybus.actors.protocol.usage import ModelUsage, UsageReport
from raybus.actors.replica.runtime.spending import MeteredRequest
from tests.simulation.single_app import NullModel, SingleAppSimulator

TENANTS = ("acme", "zenith", None)
MAX_TOKENS = 200
_MAX_REQUEST_TOKENS = 25
_RUN_COUNT = 30


class Order(Message):
    requests: list[tuple[int, int, float]]
    """For each concurrent request: its reserved tokens, its actual tokens and its duration in seconds."""
    is_metered: bool
    fails: bool


class Customer(Agent):
    def __init__(self, simulator):
        self.simulator = simulator

    @on
    async def place_order(self, order: Order, ctx: Context) -> None:
        send_request = self._send_metered_request if order.is_metered else self._send_plain_request
        async with asyncio.TaskGroup() as tasks:
            for request in order.requests:
                tasks.create_task(send_request(ctx, *request))
        if order.fails:
            raise RuntimeError("The order is scripted to fail.")

    async def _send_plain_request(self, ctx, reserved_tokens, tokens, seconds):
        await ctx.reserve(reserved_tokens)
        await self.simulator.charge(ctx.tenant, tokens, seconds)
        ctx.spend(tokens)

    async def _send_metered_request(self, ctx, reserved_tokens, tokens, seconds):
        request, report = MeteredRequest(ctx), None
        try:
            await request.reserve(_build_report(reserved_tokens))
            await request.start(_build_report(tokens))
            report = _build_report(tokens)
            await self.simulator.charge(ctx.tenant, tokens, seconds)
        finally:
            request.finish(report)


def _build_report(tokens):
    return UsageReport(ModelUsage("model", input_tokens=tokens, request_count=1))


class BudgetSimulator(SingleAppSimulator):
    def __init__(self, seed, fault_free_record_count=None):
        super().__init__(seed, fault_free_record_count)
        self.model = NullModel(busy_agent="customer")
        self._charged_tokens = Counter()

    async def charge(self, tenant, tokens, seconds):
        """Act as the provider, which charges for a request when it arrives."""
        self._charged_tokens[tenant] += tokens
        self.require(self._charged_tokens[tenant] <= MAX_TOKENS, "a budget was exceeded:", self._charged_tokens)
        await asyncio.sleep(seconds)

    def build_app(self):
        shard_count = Random(f"budgets {self.scenario.seed}").randint(1, 3)
        return App(
            "budgets", Customer.options(replicas=2, retries=1).bind(self), budget=Budget(max_tokens=MAX_TOKENS),
            limits=Limits(timeout=60), shards=shard_count, max_restarts=1_000, within=1,
        )  # fmt: skip

    async def run_callers(self):
        return await asyncio.gather(*(self._place_order(index) for index in range(_RUN_COUNT)))

    async def _place_order(self, index):
        random = Random(f"order {self.scenario.seed} {index}")
        reservations = [random.randint(1, _MAX_REQUEST_TOKENS) for _ in range(random.randint(1, 3))]
        requests = [(tokens, random.randint(tokens // 2, tokens), random.choice((0, 0.05))) for tokens in reservations]
        order = Order(requests=requests, is_metered=random.random() < 0.5, fails=random.random() < 0.1)
        await asyncio.sleep(random.choice((0, 0, 0.1, 1)))
        run = await self.system.publish(order, f"session-{index}", f"order-{index}", tenant=random.choice(TENANTS))
        if order.is_metered and random.random() < 0.3:
            await asyncio.sleep(0.021)
            await run.cancel()
        return await run.result(check=False)

    async def check_results(self, results):
        reasons = {error.reason for result in results for error in result.errors}
        self.covered_features.update(["failure: budget"] * ("budget" in reasons))
        usage = await self.system.get_usage()
        runs = [await self.system.get(result.id) for result in results]
        run_tokens = sum([(await run.result(check=False)).usage.total_tokens for run in runs])
        self.require(usage.total_tokens == run_tokens, "the ledger differs from the runs:", usage, run_tokens)
        if self.faults.is_fault_free:
            self.require(
                usage.total_tokens == self._charged_tokens.total(), "usage differs from the provider's:", usage
            )
        for journal in self.journals:
            accounts = journal.broker_context.accounts.by_tenant.values()
            leftovers = [account.tenant for account in accounts if account.queue or account.reserved.tokens]
            self.require(not leftovers, "reservations outlived their runs:", leftovers)
