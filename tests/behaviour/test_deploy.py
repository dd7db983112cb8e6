"""`system.deploy` moves a running app to new code without losing, repeating or reordering work."""

import asyncio
import itertools
import random

import pytest

from raybus import (
    Agent,
    App,
    Context,
    Human,
    Limits,
    Message,
    Rate,
    RaybusError,
    State,
    Supervisor,
    WiringError,
    on,
    testing,
)
from raybus.actors.clock import Clock
from raybus.client.system import System, open_system
from tests.support.polling import wait_until


class Order(Message, topic="deploy.order"):
    n: int = 0


class Quote(Message, topic="deploy.quote"):
    n: int
    version: str


class Invoice(Message, topic="deploy.invoice"):
    n: int
    versions: list[str]
    seen: list[int] = []


class Approval(Message, topic="deploy.approval"):
    n: int


class Decision(Message, topic="deploy.decision"):
    pass


class Ledger(State):
    seen: list[int] = []


class Gate:
    """Blocks the turns that pass through it until it is opened."""

    def __init__(self, is_open=False):
        self.entered, self.opened = asyncio.Queue(), asyncio.Event()
        if is_open:
            self.opened.set()

    async def pass_through(self):
        self.entered.put_nowait(None)
        await self.opened.wait()


class Versioned(Agent):
    def __init__(self, version, gate=None):
        self.version, self.gate = version, gate or Gate(is_open=True)


class Quoter(Versioned):
    @on
    async def quote(self, order: Order) -> Quote:
        await self.gate.pass_through()
        return Quote(n=order.n, version=self.version)


class Biller(Versioned):
    @on
    async def bill(self, quote: Quote) -> Invoice:
        await self.gate.pass_through()
        return Invoice(n=quote.n, versions=[quote.version, self.version])


class StatefulBiller(Versioned):
    @on
    async def bill(self, quote: Quote, ledger: Ledger) -> Invoice:
        await self.gate.pass_through()
        await asyncio.sleep(0)
        ledger.seen.append(quote.n)
        return Invoice(n=quote.n, versions=[quote.version, self.version], seen=ledger.seen)


class BatchBiller(Versioned):
    @on(max_batch_size=8, batch_timeout=0)
    async def bill(self, quotes: list[Quote], ledger: Ledger) -> list[Invoice]:
        ledger.seen += [quote.n for quote in quotes]
        return [Invoice(n=quote.n, versions=[quote.version, self.version]) for quote in quotes]


class RenamedHandlerBiller(Versioned):
    @on
    async def send_invoice(self, quote: Quote) -> Invoice:
        return Invoice(n=quote.n, versions=[quote.version, self.version])


class DirectBiller(Versioned):
    @on
    async def bill(self, order: Order) -> Invoice:
        return Invoice(n=order.n, versions=[self.version])


class Asker(Versioned):
    @on
    async def handle_order(self, order: Order, ctx: Context) -> Invoice:
        stamp = await ctx.once("stamp", lambda: self.stamp())
        await ctx.ask(Approval(n=order.n), Decision)
        return Invoice(n=order.n, versions=[stamp, self.version])

    def stamp(self) -> str:
        return self.version


class AutomaticApprover(Versioned):
    @on
    async def approve(self, approval: Approval) -> Decision:
        await self.gate.pass_through()
        return Decision()


def build_app(*children, name="shop", **options):
    return App(name, *children, outputs=[Invoice], **options)


def bind_biller(agent_class, version, gate=None, **options):
    return agent_class.options(name="biller", **options).bind(version, gate)


async def get_versions(run):
    return (await run.result()).output.versions


async def wait_for_replicas(system, *expected_names):
    async def has_expected_replicas():
        workers = system._deployment.registry._entries_by_process_id.values()
        return sorted(entry.child_id.name for entry in workers if entry.child_id.kind == "agent") == sorted(
            expected_names
        )

    await wait_until(has_expected_replicas)


async def test_turn_in_flight_finishes_on_old_code_and_keeps_its_sessions_order():
    gate = Gate()
    async with testing.start(build_app(Quoter.bind("v1"), bind_biller(StatefulBiller, "v1", gate))) as system:
        runs = [await system.publish(Order(n=n), session="s") for n in (1, 2)]
        await gate.entered.get()
        await system.deploy(build_app(Quoter.bind("v2"), bind_biller(StatefulBiller, "v2")))
        assert (await system.run(Order())).output.versions == ["v2", "v2"]
        last_run = await system.publish(Order(n=3), session="s")
        gate.opened.set()
        assert [await get_versions(run) for run in runs] == [["v1", "v1"], ["v1", "v2"]]
        assert (await last_run.result()).output.seen == [1, 2, 3]
        await wait_for_replicas(system, "quoter", "biller")
        assert await system.restarts() == []


async def test_turn_that_waits_for_an_agent_finishes_on_old_code():
    gate = Gate()
    async with testing.start(build_app(Asker.bind("v1"), AutomaticApprover.bind("v1", gate))) as system:
        run = await system.publish(Order())
        await gate.entered.get()
        await system.deploy(build_app(Asker.bind("v2"), AutomaticApprover.bind("v2")))
        await system.advance(10)
        gate.opened.set()
        assert await get_versions(run) == ["v1", "v1"]


async def test_turn_that_waits_for_a_person_resumes_on_new_code_without_a_second_request_or_effect():
    human = Human(Approval, Decision)
    async with testing.start(build_app(Asker.bind("v1"), human)) as system:
        run = await system.publish(Order())
        await system.settle()
        await system.deploy(build_app(Asker.bind("v2"), human))
        await wait_for_replicas(system, "asker")
        (request,) = await system.requests()
        await system.answer(request.id, Decision())
        assert await get_versions(run) == ["v1", "v2"]


async def test_removed_agent_handles_what_old_turns_send_it_and_then_stops():
    gate = Gate()
    async with testing.start(build_app(Quoter.bind("v1", gate), Biller.bind("v1"))) as system:
        run = await system.publish(Order())
        await gate.entered.get()
        await system.deploy(build_app(DirectBiller.bind("v2")))
        assert (await system.run(Order())).output.versions == ["v2"]
        gate.opened.set()
        assert await get_versions(run) == ["v1", "v1"]
        await wait_for_replicas(system, "direct_biller")
        assert [agent.name for agent in (await system.get_plan()).agents] == ["direct_biller"]


async def test_renamed_agent_does_not_handle_an_event_twice():
    gate = Gate()
    async with testing.start(build_app(Quoter.bind("v1"), Biller.bind("v1", gate))) as system:
        run = await system.publish(Order())
        await gate.entered.get()
        await system.deploy(build_app(Quoter.bind("v2"), Biller.options(name="cashier").bind("v2")))
        assert len((await system.run(Order())).outputs) == 1
        gate.opened.set()
        assert len((await run.result()).outputs) == 1


@pytest.mark.parametrize("new_class", [StatefulBiller, BatchBiller, RenamedHandlerBiller])
async def test_queued_events_move_to_a_handler_of_another_structure(new_class):
    class Splitter(Agent):
        @on
        async def split(self, order: Order) -> list[Quote]:
            return [Quote(n=n, version="") for n in range(order.n)]

    gate = Gate()
    async with testing.start(build_app(Splitter, bind_biller(Biller, "v1", gate, concurrency=1))) as system:
        run = await system.publish(Order(n=200))
        await gate.entered.get()
        await system.deploy(build_app(Splitter, bind_biller(new_class, "v2")))
        gate.opened.set()
        invoices = (await run.result()).outputs
        assert sorted(invoice.n for invoice in invoices) == list(range(200))
        new_numbers = sorted(invoice.n for invoice in invoices if invoice.versions[1] == "v2")
        assert len(new_numbers) > 100
        if new_class is not RenamedHandlerBiller:
            assert sorted((await system.state("biller", run.session, Ledger)).seen) == new_numbers


async def test_failed_old_turn_is_retried_on_the_new_handler():
    class FailingBiller(Versioned):
        @on
        async def bill(self, quote: Quote) -> Invoice:
            await self.gate.pass_through()
            raise ConnectionError("the old code's service is down")

    gate = Gate()
    async with testing.start(build_app(Quoter.bind("v1"), bind_biller(FailingBiller, "v1", gate, retries=1))) as system:
        run = await system.publish(Order(n=7))
        await gate.entered.get()
        await system.deploy(build_app(Quoter.bind("v2"), bind_biller(StatefulBiller, "v2")))
        gate.opened.set()
        await system.advance(60)
        assert (await run.result()).output.seen == [7]


async def test_limits_and_tree_change_and_survive_a_broker_restart():
    async with testing.start(build_app(Quoter.bind("v1"), Biller.bind("v1"))) as system:
        nested = Supervisor("billing", Biller.options(replicas=2).bind("v2"))
        await system.deploy(build_app(Quoter.bind("v2"), nested, limits=Limits(max_hops=1)))
        for crashed_child in ("billing", "biller", "broker"):
            await system.crash(crashed_child)
            with pytest.raises(RaybusError, match="max_hops=1"):
                await system.run(Order())
            assert (await system.run(Order(), limits=Limits(max_hops=2))).output.versions == ["v2", "v2"]
        assert [child.name for child in (await system.get_tree()).children[-1].children] == ["biller", "biller"]


async def test_changed_rate_applies_to_waiting_turns_and_counts_granted_permits():
    class ThrottledBiller(Agent):
        @on
        async def bill(self, order: Order, ctx: Context) -> Invoice:
            await ctx.throttle("model")
            return Invoice(n=order.n, versions=[])

    async with testing.start(build_app(ThrottledBiller, rates={"model": Rate(2, per=3_600)})) as system:
        for n in range(10):
            await system.publish(Order(n=n))
        await system.advance(1)
        await system.deploy(build_app(ThrottledBiller, rates={"model": Rate(5, per=3_600)}))
        await system.advance(1)
        assert len(await system.runs(status="done")) == 5


async def test_longer_retention_applies_at_once():
    async with testing.start(build_app(DirectBiller.bind("v1"), keep=100)) as system:
        await system.run(Order())
        await system.deploy(build_app(DirectBiller.bind("v2"), keep=None))
        await system.advance(1_000)
        assert len(await system.runs()) == 1


async def test_discard_deletes_a_removed_agents_state():
    async with testing.start(build_app(Quoter.bind("v1"), bind_biller(StatefulBiller, "v1"))) as system:
        await system.run(Order(n=1), session="s")
        await system.deploy(build_app(DirectBiller.bind("v2"), discard=["biller"]))
        await wait_for_replicas(system, "direct_biller")
        await system.deploy(build_app(Quoter.bind("v3"), bind_biller(StatefulBiller, "v3")))
        assert (await system.run(Order(n=2), session="s")).output.seen == [2]


class BrokenBiller(Biller):
    async def start(self):
        raise ConnectionError("no database")


@pytest.mark.parametrize(
    ("app", "error_type", "expected_error"),
    [
        (
            build_app(Quoter.bind("v2"), bind_biller(BrokenBiller, "v2")),
            RaybusError,
            r"(?s)changed nothing.*no database",
        ),
        (build_app(DirectBiller.bind("v2"), name="store"), WiringError, r"running app is 'shop'.*App\('store'\)"),
        (build_app(DirectBiller.bind("v2"), shards=2), WiringError, "Only a restart"),
        (Quoter, TypeError, "must be an App"),
    ],
)
async def test_rejected_deploy_leaves_the_app_unchanged(app, error_type, expected_error):
    async with testing.start(build_app(Quoter.bind("v1"), Biller.bind("v1"), max_restarts=0)) as system:
        with pytest.raises(error_type, match=expected_error):
            await system.deploy(app)
        assert (await system.run(Order())).output.versions == ["v1", "v1"]
        await wait_for_replicas(system, "quoter", "biller")


async def test_concurrent_deploy_is_rejected():
    class SlowStarter(DirectBiller):
        async def start(self):
            await self.gate.pass_through()

    gate = Gate()
    async with testing.start(build_app(DirectBiller.bind("v1"))) as system:
        first_deploy = asyncio.create_task(system.deploy(build_app(SlowStarter.bind("v2", gate))))
        await gate.entered.get()
        with pytest.raises(RaybusError, match="Another deploy of 'shop' is in progress"):
            await system.deploy(build_app(DirectBiller.bind("v3")))
        assert (await system.run(Order())).output.versions == ["v1"]
        gate.opened.set()
        await first_deploy
        assert (await system.run(Order())).output.versions == ["v2"]


async def test_removed_agent_can_be_added_after_a_broker_restart_by_another_client():
    async with (
        testing.start(build_app(DirectBiller.bind("v1"))) as owner,
        open_system(System(owner._deployment, None, Clock())) as client,
    ):
        await owner.remove("direct_biller")
        await owner.crash("broker")
        await client.add(DirectBiller.bind("v2"))
        await client.add(Biller.bind("v2"))
        assert (await owner.run(Order())).output.versions == ["v2"]
        assert (await owner.run(Quote(n=0, version=""))).output.versions == ["", "v2"]


async def test_replica_leaves_a_draining_node_after_its_replacement_has_started():
    gate = Gate()
    async with testing.start(build_app(Quoter.bind("v1", gate), Biller.bind("v1"), max_restarts=0)) as system:
        deployment = system._deployment
        run = await system.publish(Order())
        await gate.entered.get()
        (quoter,) = (worker for worker in deployment._workers.values() if worker.child_id.name == "quoter")
        quoter.node_id = "draining"

        def has_left():
            deployment._platform.draining_node_polls.put_nowait({"draining"})
            return deployment.registry.get_process(quoter.child_id) is None

        await wait_until(has_left)
        gate.opened.set()
        assert await get_versions(run) == ["v1", "v1"]
        await wait_for_replicas(system, "quoter", "biller")
        assert (gate.entered.qsize(), await system.restarts()) == (0, [])


@pytest.mark.parametrize("seed", range(6))
async def test_random_deploys_and_crashes_keep_each_sessions_order(seed):
    rng, shard_count, numbers = random.Random(seed), 1 + seed % 3, itertools.count()

    def build_version(version):
        agent_class = rng.choice([StatefulBiller, BatchBiller])
        biller = bind_biller(agent_class, version, replicas=rng.randint(1, 2), timeout=rng.choice([60, 90]))
        return build_app(Quoter.bind(version), rng.choice([biller, Supervisor("inner", biller)]), shards=shard_count)

    async def publish_continuously(session):
        runs = {}
        while not is_finished:
            number = next(numbers)
            runs[number] = await system.publish(Order(n=number), session=session)
        for run in runs.values():
            await run.result()
        assert (await system.state("biller", session, Ledger)).seen == list(runs)

    is_finished = False
    async with testing.start(build_version("v0")) as system, asyncio.TaskGroup() as tasks:
        for session in "abcd":
            tasks.create_task(publish_continuously(session))
        for version in range(1, 6):
            deploy_task = tasks.create_task(system.deploy(build_version(f"v{version}")))
            for _ in range(rng.randrange(60)):
                await asyncio.sleep(0)
            await system.crash(rng.choice(["broker", "root", "quoter", "biller"]))
            await deploy_task
            assert (await system.run(Order())).output.versions == [f"v{version}"] * 2
        is_finished = True
