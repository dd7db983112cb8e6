"""`system.check_deploy` names what new code could not load or handle, and changes nothing."""

import asyncio

import pytest
from pydantic import Field

from raybus import Agent, App, Context, Human, Message, State, WiringError, on, testing


def build_app(*, order_fields=None, cart_fields=None, approval_fields=None, reminder_topic="check.reminder", **options):
    """Return one version of an app. Each `*_fields` maps a field's name to its annotation and its default."""

    def define(name, base_class, fields, **class_options):
        namespace = {field: default for field, (_, default) in fields.items() if default is not ...}
        annotations = {field: annotation for field, (annotation, _) in fields.items()}
        return type(name, (base_class,), {**namespace, "__annotations__": annotations}, **class_options)

    Order = define("Order", Message, order_fields or {"action": (str, "")}, topic="check.order")
    Approval = define("Approval", Message, approval_fields or {"amount": (int, 5)}, topic="check.approval")
    Reminder = define("Reminder", Message, {}, topic=reminder_topic)
    Cart = define("Cart", State, cart_fields or {"total": (int, 0)})

    class Decision(Message, topic="check.decision"):
        pass

    class Shop(Agent):
        @on
        async def take_order(self, order: Order, cart: Cart, ctx: Context) -> None:
            for name in Cart.model_fields:
                setattr(cart, name, 120)
            if order.action == "ask":
                await ctx.ask(Approval(amount=7), Decision)
            elif order.action == "remind":
                ctx.publish(Reminder(), delay=3_600)
            elif order.action == "block":
                await asyncio.Event().wait()

        @on
        async def remind(self, reminder: Reminder) -> None:
            pass

    shop = Shop.options(name=options.pop("agent_name", "shop"))
    app = App("store", shop, Human(Approval, Decision, name=options.pop("human_name", "manager")), **options)
    app.order_class = Order
    return app


@pytest.fixture(params=["resident", "passivated"])
async def system(request, monkeypatch):
    if request.param == "passivated":
        monkeypatch.setattr("raybus.actors.broker.state.passivation.MAX_RESIDENT_WAITING_RUNS", 0)
        monkeypatch.setattr("raybus.actors.broker.execution.timers.MAX_UNSUSPENDED_RUNS", 0)
    app = build_app(shards=2)
    async with testing.start(app) as system:
        await system.run(app.order_class(), session="ada")
        await system.run(app.order_class())  # No turn can load this state again.
        await system.publish(app.order_class(action="ask"), session="bob", id="asking")
        await system.publish(app.order_class(action="remind"), session="eve", id="reminding")
        await system.settle()
        yield system


def summarize(check):
    return sorted((problem.kind, problem.agent, problem.run or problem.session) for problem in check.problems)


STATE_PROBLEMS = [("state", "shop", "ada"), ("state", "shop", "eve")]


@pytest.mark.parametrize(
    ("changes", "expected_problems", "expected_text"),
    [
        ({}, [], ""),
        ({"cart_fields": {"sum": (int, Field(0, validation_alias="total"))}}, [], ""),
        ({"cart_fields": {"sum": (int, 0)}}, STATE_PROBLEMS, "total"),
        ({"cart_fields": {"total": (int, Field(0, le=100))}}, STATE_PROBLEMS, "100"),
        ({"order_fields": {"action": (str, ""), "sku": (str, ...)}}, [("event", "shop", "asking")], "sku"),
        ({"approval_fields": {"amount": (list[int], ...)}}, [("request", "manager", "asking")], "amount"),
        ({"reminder_topic": "check.notice"}, [("event", "", "reminding")], "no handler takes it"),
        ({"human_name": "director"}, [("request", "manager", "asking")], "no longer has 'manager'"),
        ({"agent_name": "till"}, [("event", "shop", "asking"), *STATE_PROBLEMS], "discard=['shop']"),
        ({"agent_name": "till", "discard": ["shop"]}, [], ""),
    ],
)
async def test_problems_are_listed_and_stop_a_deploy(system, changes, expected_problems, expected_text):
    app, plan = build_app(shards=2, **changes), await system.get_plan()
    check = await system.check_deploy(app)
    assert (summarize(check), check.state_count, check.event_count) == (expected_problems, 2, 3)
    assert all(expected_text in str(problem) for problem in check.problems)
    if expected_problems:
        with pytest.raises(WiringError, match=f"cannot load or handle {len(expected_problems)} of .*force=True"):
            await system.deploy(app)
        assert (await system.get_plan(), await system.dead_letters()) == (plan, [])
    await system.deploy(app, force=True)
    assert await system.get_plan() == app.spec.plan


async def test_every_page_is_read_and_the_list_is_bounded(monkeypatch):
    for name in ("STATES", "RUNS", "EVENTS"):
        monkeypatch.setattr(f"raybus.actors.broker.requests.stored_work._MAX_PAGE_{name}", 3)
    monkeypatch.setattr("raybus.client.deploy_check.MAX_LISTED_PROBLEMS", 25)
    app = build_app()
    async with testing.start(app) as system:
        for index in range(10):
            await system.run(app.order_class(), session=f"s{index}")
            await system.publish(app.order_class(action="ask"), session=f"s{index}")
        await system.settle()
        required_field = {"sku": (str, ...)}
        check = await system.check_deploy(
            build_app(order_fields=required_field, approval_fields=required_field, cart_fields={"sum": (int, 0)})
        )
    assert (check.state_count, check.event_count, check.problem_count) == (10, 20, 30)
    assert len(set(check.problems)) == 25


async def test_substitutes_of_the_test_system_survive_a_deploy():
    app, handled_actions = build_app(), []

    class FakeShop(Agent):
        @on
        async def take_order(self, order: app.order_class) -> None:
            handled_actions.append(order.action)

    async with testing.start(app, replace={"shop": FakeShop}) as system:
        await system.deploy(app)
        await system.run(app.order_class(action="block"))
    assert handled_actions == ["block"]
