"""`testing.check_recovery` passes correct apps, and reports the crash point and the cause for incorrect ones."""

import asyncio
import contextlib
import itertools
import time
import uuid

import pytest

from raybus import Agent, App, Context, Human, Message, RunFailed, State, Supervisor, on, testing


class Purchase(Message):
    cents: int = 500


class Confirmation(Message):
    total: int = 0


class ApprovalRequest(Message):
    text: str


class ApprovalDecision(Message):
    approved: bool


class Account(State):
    total: int = 0


def build_app(handle_purchase, *children, **options):
    """Return an app whose agent `checkout` calls `handle_purchase(purchase, account, ctx)`."""

    class Checkout(Agent):
        @on
        async def purchase(self, purchase: Purchase, account: Account, ctx: Context) -> Confirmation:
            await handle_purchase(purchase, account, ctx)
            return Confirmation(total=account.total)

    return App("store", Checkout, *children, outputs=[Confirmation], **options)


class Provider:
    def __init__(self):
        self.charges = []

    async def charge(self, cents, reference=None):
        self.charges.append(cents)
        await asyncio.sleep(0.001)

    async def expect_one_charge(self, system):
        self.charges.clear()
        await system.run(Purchase())
        assert self.charges == [500]


async def do_nothing(*arguments):
    pass


async def run_purchase(system):
    await system.run(Purchase())


async def approve_purchase(system):
    run = await system.publish(Purchase())
    await system.settle()
    (request,) = await system.requests(ApprovalRequest)
    await system.answer(request.id, ApprovalDecision(approved=True))
    await run.result()


async def get_failure(app, scenario, **options):
    with pytest.raises(AssertionError) as raised:
        await testing.check_recovery(app, scenario, **options)
    return raised.value


async def test_each_reported_point_restarts_its_process_exactly_once(caplog):
    provider, restarted = Provider(), []

    async def handle_purchase(purchase, account, ctx):
        await ctx.step("quote", do_nothing, purchase.cents)
        await ctx.ask(ApprovalRequest(text="Charge?"), ApprovalDecision)
        await ctx.once("charge", provider.charge, purchase.cents)

    async def scenario(system):
        provider.charges.clear()
        await approve_purchase(system)
        await system.settle()
        assert provider.charges == [500]
        restarted.append([restart.child for restart in await system.restarts()])

    points = await testing.check_recovery(
        build_app(handle_purchase, Human(ApprovalRequest, ApprovalDecision)), scenario
    )

    agent, broker = "agent 'checkout'", "the broker"
    all_crashes = list(itertools.product([agent, broker], ["before", "after"]))
    expected = [
        ("it commits the publish of 'purchase' (number 1)", all_crashes[2:]),
        ("the result of step 'quote' is recorded", all_crashes),
        ("the ask 'approval_request' is recorded", all_crashes),
        ("it commits a human's answer 'approval_decision' (number 1)", all_crashes[2:]),
        ("it receives the reply to the ask 'approval_request'", all_crashes[:1]),
        ("once 'charge' starts", all_crashes[::2]),
        ("the result of once 'charge' is recorded", all_crashes[1::2]),
        ("the commit", all_crashes),
    ]
    assert [point.partition(" in handler 'purchase' of agent 'checkout'")[0] for point in points] == [
        f"{process} crashes {timing} {operation}" for operation, crashes in expected for process, timing in crashes
    ]
    assert restarted == [[]] + [["broker" if point.startswith(broker) else "checkout"] for point in points]
    assert caplog.records == []


async def test_an_effect_outside_a_step_fails_before_the_commit():
    provider = Provider()

    async def handle_purchase(purchase, account, ctx):
        await provider.charge(purchase.cents)

    error = await get_failure(build_app(handle_purchase), provider.expect_one_charge)
    assert str(error).startswith(
        "Recovery fails when agent 'checkout' crashes before the commit in handler 'purchase' of agent 'checkout'"
    )
    assert "[500, 500]" in str(error.__cause__)


async def test_a_step_needs_an_idempotency_key_for_its_effect():
    provider, charges_by_key = Provider(), {}

    async def charge_without_key(purchase, account, ctx):
        await ctx.step("charge", provider.charge, purchase.cents)

    async def charge_with_key(purchase, account, ctx):
        await ctx.step("charge", lambda: charges_by_key.setdefault(ctx.key, purchase.cents))

    async def expect_one_key(system):
        charges_by_key.clear()
        await system.run(Purchase())
        assert len(charges_by_key) == 1

    error = await get_failure(build_app(charge_without_key), provider.expect_one_charge)
    assert "agent 'checkout' crashes before the result of step 'charge' is recorded" in str(error)
    assert len(await testing.check_recovery(build_app(charge_with_key), expect_one_key)) == 10


@pytest.mark.parametrize("make_reference", [time.time_ns, lambda: uuid.uuid4().hex], ids=["time", "uuid"])
async def test_a_once_with_a_nondeterministic_argument_is_named(make_reference):
    provider = Provider()

    async def handle_purchase(purchase, account, ctx):
        await ctx.once("charge", provider.charge, purchase.cents, reference=make_reference())

    error = await get_failure(build_app(handle_purchase), provider.expect_one_charge)
    assert "agent 'checkout' crashes after the result of once 'charge' is recorded" in str(error)
    assert "failed as in_doubt" in str(error)
    assert "reference" in str(error).partition("failed as in_doubt")[2]
    assert isinstance(error.__cause__, RunFailed)


async def test_a_replay_failure_is_reported_though_the_scenario_asserts_nothing():
    async def handle_purchase(purchase, account, ctx):
        await ctx.once("charge", do_nothing, uuid.uuid4().hex)

    error = await get_failure(build_app(handle_purchase), lambda system: system.publish(Purchase()))
    assert "failed as in_doubt" in str(error)
    assert error.__cause__ is None


async def test_a_human_request_that_contains_the_time_is_named():
    async def handle_purchase(purchase, account, ctx):
        await ctx.ask(ApprovalRequest(text=f"Requested at {time.time_ns()}"), ApprovalDecision)

    error = await get_failure(build_app(handle_purchase, Human(ApprovalRequest, ApprovalDecision)), approve_purchase)
    assert "agent 'checkout' crashes after the ask 'approval_request' is recorded" in str(error)
    assert "failed as diverged" in str(error)
    assert "field text" in str(error)


async def test_a_changed_ask_to_an_agent_is_named_with_its_values():
    received_texts = []

    class Approver(Agent):
        @on
        async def approve(self, request: ApprovalRequest) -> ApprovalDecision:
            received_texts.append(request.text)
            return ApprovalDecision(approved=True)

    async def handle_purchase(purchase, account, ctx):
        await ctx.ask(ApprovalRequest(text=f"Attempt {ctx.attempt}"), ApprovalDecision)

    async def scenario(system):
        received_texts.clear()
        await system.run(Purchase())
        assert len(set(received_texts)) == 1

    message = str(await get_failure(build_app(handle_purchase, Approver), scenario))
    assert "The ask 'approval_request' in handler 'purchase'" in message
    assert "differed between attempts: field 'text' was 'Attempt 1', then 'Attempt 2'." in message


async def test_a_step_that_changes_state_fails_after_its_record():
    async def handle_purchase(purchase, account, ctx):
        async def add_to_total():
            account.total += purchase.cents

        await ctx.step("add", add_to_total)

    async def scenario(system):
        assert (await system.run(Purchase(), session="ada")).output.total == 500

    error = await get_failure(build_app(handle_purchase), scenario)
    assert "agent 'checkout' crashes after the result of step 'add' is recorded" in str(error)
    assert "differs from the state without a crash: field 'total' was 500, then 0." in str(error)


async def test_only_the_step_that_changed_is_named_and_not_a_loop():
    references = []

    async def reserve_stock(reference):
        references.append(reference)

    async def handle_purchase(purchase, account, ctx):
        await ctx.step("reserve", reserve_stock, reference=uuid.uuid4().hex)
        for index in range(3):
            await ctx.step("fetch", do_nothing, index)

    async def scenario(system):
        references.clear()
        await system.run(Purchase())
        assert len(references) == 1

    message = str(await get_failure(build_app(handle_purchase), scenario))
    (difference,) = [line for line in message.splitlines() if "differed between attempts" in line]
    assert difference.startswith("The step 'reserve' in handler 'purchase'")


async def test_a_step_whose_name_is_random_is_still_crashed():
    provider = Provider()

    async def handle_purchase(purchase, account, ctx):
        await ctx.step(f"charge {uuid.uuid4()}", provider.charge, purchase.cents)

    message = str(await get_failure(build_app(handle_purchase), provider.expect_one_charge))
    assert "crashes before the result of step 'charge " in message
    assert "was called only by a later attempt" in message


@pytest.mark.parametrize("shard_count", [1, 3])
async def test_concurrent_and_nested_onces_are_never_interrupted(shard_count):
    provider = Provider()

    async def handle_purchase(purchase, account, ctx):
        async def charge_after_quote(cents):
            await ctx.step("quote", do_nothing, cents)
            await provider.charge(cents)

        await asyncio.gather(ctx.once("charge", charge_after_quote, purchase.cents), ctx.step("log", do_nothing))
        account.total += purchase.cents

    async def scenario(system):
        provider.charges.clear()
        results = await asyncio.gather(*(system.run(Purchase(cents=n), session=f"user-{n}") for n in (1, 2, 3)))
        assert [result.output.total for result in results] == sorted(provider.charges) == [1, 2, 3]

    points = await testing.check_recovery(build_app(handle_purchase, shards=shard_count), scenario)
    assert len(points) == 3 * (2 + 4 + 4 + 4)
    assert not any("quote" in point for point in points)


async def test_a_once_that_raises_and_is_caught_passes():
    async def decline_card():
        raise ConnectionError("declined")

    async def handle_purchase(purchase, account, ctx):
        with contextlib.suppress(ConnectionError):
            await ctx.once("charge", decline_card)
        await ctx.step("log", do_nothing)

    assert await testing.check_recovery(build_app(handle_purchase), run_purchase)


async def test_a_once_that_waits_for_a_human_is_never_interrupted():
    provider = Provider()

    async def handle_purchase(purchase, account, ctx):
        async def charge_if_approved():
            await ctx.ask(ApprovalRequest(text="Charge?"), ApprovalDecision)
            await provider.charge(purchase.cents)

        await ctx.once("charge", charge_if_approved)

    async def scenario(system):
        provider.charges.clear()
        await approve_purchase(system)
        assert provider.charges == [500]

    app = build_app(handle_purchase, Human(ApprovalRequest, ApprovalDecision))
    assert await testing.check_recovery(app, scenario)


async def test_a_scenario_may_crash_retry_and_cancel_by_itself():
    is_available = False

    async def handle_purchase(purchase, account, ctx):
        if not is_available:
            raise ConnectionError("unavailable")
        await ctx.ask(ApprovalRequest(text="Charge?"), ApprovalDecision)

    async def scenario(system):
        nonlocal is_available
        is_available = False
        run = await system.publish(Purchase())
        assert (await run.result(check=False)).status == "failed"
        is_available = True
        await run.retry()
        await system.crash("checkout")
        await system.settle()
        assert len(await system.requests()) == 1
        await run.cancel()
        assert await run.status() == "cancelled"

    points = await testing.check_recovery(
        build_app(handle_purchase, Human(ApprovalRequest, ApprovalDecision)), scenario
    )
    for operation in ("a failed attempt is recorded", "a call of retry()", "a call of cancel()"):
        assert any(operation in point for point in points)


async def test_timers_other_sessions_replicas_and_sibling_restarts_recover():
    class Scheduler(Agent):
        @on
        async def schedule(self, purchase: Purchase, ctx: Context) -> None:
            ctx.publish(Confirmation(total=purchase.cents), delay=3600, session="ledger")

    class Ledger(Agent):
        @on
        async def add(self, confirmation: Confirmation, account: Account) -> None:
            account.total += confirmation.total

    async def scenario(system):
        await system.publish(Purchase(), session="ada")
        await system.advance(3601)
        assert (await system.state(Ledger, "ledger", Account)).total == 500

    team = Supervisor("team", Scheduler.options(replicas=2), Ledger, strategy="one_for_all")
    points = await testing.check_recovery(App("store", team, shards=2), scenario)
    assert "the broker crashes after it commits the publish of 'confirmation' (number 1)" in points
    assert len(points) == 12


async def test_a_point_that_the_first_execution_lacks_is_checked():
    execution_indexes, step_count = itertools.count(), 0

    async def handle_purchase(purchase, account, ctx):
        for index in range(step_count):
            await ctx.step(f"page {index}", do_nothing)

    async def scenario(system):
        nonlocal step_count
        step_count = 1 + next(execution_indexes) % 2
        await system.run(Purchase())

    points = await testing.check_recovery(build_app(handle_purchase), scenario)
    assert sum("step 'page 1'" in point for point in points) == 4


async def test_a_scenario_that_grows_on_every_execution_terminates():
    execution_indexes = itertools.count(1)

    async def scenario(system):
        for _ in range(1 + next(execution_indexes) // 4):
            await system.run(Purchase())

    assert len(await testing.check_recovery(build_app(do_nothing), scenario)) >= 6


async def test_a_hang_after_a_crash_names_the_point_and_what_is_awaited():
    async def handle_purchase(purchase, account, ctx):
        if ctx.attempt > 1:
            await ctx.ask(ApprovalRequest(text="Charge again?"), ApprovalDecision)

    app = build_app(handle_purchase, Human(ApprovalRequest, ApprovalDecision))
    message = str(await get_failure(app, run_purchase, timeout=1))
    assert "agent 'checkout' crashes before the commit" in message
    assert "did not finish within timeout=1 seconds" in message
    assert "await system.run(Purchase())" in message
    assert "a human has to answer 'approval_request'" in message


async def test_a_failure_without_a_crash_is_reported_as_such():
    async def scenario(system):
        pytest.fail("wrong total")

    error = await get_failure(build_app(do_nothing), scenario)
    assert str(error).startswith("The scenario fails without any crash.")
    assert isinstance(error.__cause__, pytest.fail.Exception)


async def test_a_failure_from_fakes_that_are_not_reset_is_not_attributed_to_a_crash():
    results = []

    async def scenario(system):
        results.append(await system.run(Purchase()))
        assert len(results) == 1

    assert "passed once, and then failed without any crash" in str(await get_failure(build_app(do_nothing), scenario))


async def test_a_scenario_that_publishes_nothing_fails():
    assert "published nothing" in str(await get_failure(build_app(do_nothing), do_nothing))


async def test_replace_swaps_an_agent_in_every_execution():
    class FakeCheckout(Agent):
        @on
        async def confirm(self, purchase: Purchase) -> Confirmation:
            return Confirmation(total=7)

    async def scenario(system):
        assert (await system.run(Purchase())).output.total == 7

    assert len(await testing.check_recovery(build_app(do_nothing), scenario, replace={"checkout": FakeCheckout})) == 6


@pytest.mark.parametrize(
    ("make_arguments", "error_type", "expected_text"),
    [
        (lambda: {"app": run_purchase}, TypeError, "app must be an App"),
        (lambda: {"scenario": None}, TypeError, "scenario must be an `async def"),
        (lambda: {"scenario": run_purchase(None)}, TypeError, "got a coroutine"),
        (lambda: {"scenario": lambda: None}, TypeError, "must take the system"),
        (lambda: {"scenario": lambda system: None}, TypeError, "but it returned None"),
        (lambda: {"timeout": 0}, ValueError, "timeout must be more than 0"),
        (lambda: {"replace": [Agent]}, TypeError, "replace must be a mapping"),
    ],
)
async def test_an_invalid_argument_is_rejected(make_arguments, error_type, expected_text):
    with pytest.raises(error_type, match=expected_text):
        await testing.check_recovery(**{"app": build_app(do_nothing), "scenario": run_purchase} | make_arguments())
