"""When `forget_user` returns, no file of the journal contains the user's name, and none does later."""

import asyncio
from contextlib import suppress

import pytest

from raybus import Agent, App, Budget, Context, Human, Message, Rate, on, testing
from raybus.client import erasure
from tests.behaviour.test_forget import find_leaks, wait_until_runs_end
from tests.behaviour.test_forget import storage as storage
from tests.support.journals import run_app
from tests.support.polling import wait_until

pytestmark = pytest.mark.usefixtures("short_heartbeat_interval")

USER = "ilse-brandvold"
TENANT = f"@user:{USER}"


class Claim(Message):
    tokens: int = 100


class Refund(Message):
    tokens: int


class Review(Message):
    pass


class Decision(Message):
    pass


class Clerk(Agent):
    @on
    async def file_claim(self, claim: Claim, ctx: Context) -> None:
        await ctx.throttle("model")
        ctx.spend(claim.tokens, model="small")
        ctx.publish(Refund(tokens=10), session=f"refunds-{claim.tokens}")

    @on
    async def pay_refund(self, refund: Refund, ctx: Context) -> None:
        await ctx.ask(Review(), Decision)
        await ctx.throttle("model")
        await ctx.reserve(refund.tokens)
        ctx.spend(refund.tokens, model="small")


def build_app(**options):
    rates = {"model": Rate(100, per_tenant=True)}
    return App("claims", Clerk, Human(Review, Decision), rates=rates, budget=Budget(max_tokens=150), **options)


def publish_as_user(system, message, key, tenant=TENANT):
    return system.publish(message, id=f"{TENANT}:{key}", tenant=tenant)


async def test_name_is_erased_from_usage_permits_and_spawned_runs(storage):
    location, directory = storage
    async with run_app(build_app(shards=2), location) as system:
        await (await publish_as_user(system, Claim(), "first")).result()
        await system.run(Claim(tokens=1), tenant=f"{TENANT[:-1]}e")
        await wait_until_runs_end(system)
        assert await system.forget_user(USER) == 1
        assert find_leaks(directory, [USER]) == []
        for request in await system.requests():
            await system.answer(request.id, Decision())
        assert [(await run.result()).status for run in await system.runs()] == ["done"] * 3
        assert find_leaks(directory, [USER]) == []
    async with run_app(build_app(shards=2), location) as system:
        assert (await system.get_usage()).total_tokens == 121
        assert (await system.get_usage(f"{TENANT[:-1]}e")).total_tokens == 11
        assert (await system.get_usage(TENANT)).total_tokens == 0


@pytest.mark.parametrize("tenant", [TENANT, "acme"])
async def test_name_is_erased_from_a_run_that_outlives_its_purged_root(tmp_path, tenant):
    async with testing.start(build_app(keep=60), journal=tmp_path) as system:
        await (await publish_as_user(system, Claim(), "first", tenant)).result()
        await system.advance(600)
        assert await system.forget_user(USER) == 0
        assert find_leaks(tmp_path, [USER]) == []
        assert len(await system.requests()) == 1
        assert (await system.get_usage("acme")).total_tokens == (100 if tenant == "acme" else 0)


async def test_budget_starts_again_and_its_dead_letter_has_no_name(tmp_path):
    async with testing.start(build_app(), journal=tmp_path) as system:
        await (await publish_as_user(system, Claim(tokens=145), "first")).result()
        await system.answer((await wait_until(system.requests))[0].id, Decision())
        await system.settle()
        assert [letter.failure.reason for letter in await system.dead_letters()] == ["budget"]
        await system.forget_user(USER)
        assert find_leaks(tmp_path, [USER]) == []
        assert (await (await publish_as_user(system, Claim(tokens=145), "second")).result()).status == "done"


async def test_turns_that_spend_during_or_after_the_call_do_not_restore_the_name(tmp_path):
    started_count, is_audit_released, is_forgotten = 0, asyncio.Event(), asyncio.Event()

    class Audit(Message):
        is_spawned: bool

    class Auditor(Agent):
        @on
        async def spawn_audit(self, claim: Claim, ctx: Context) -> None:
            ctx.publish(Audit(is_spawned=True), session="audits")

        @on
        async def run_audit(self, audit: Audit, ctx: Context) -> None:
            nonlocal started_count
            started_count += 1
            with suppress(asyncio.CancelledError):
                await is_audit_released.wait()
            if not audit.is_spawned:
                await is_forgotten.wait()
            ctx.spend(1)

    async with testing.start(App("audits", Auditor), journal=tmp_path) as system:
        await publish_as_user(system, Claim(), "first")
        await publish_as_user(system, Audit(is_spawned=False), "second")
        await wait_until(lambda: started_count == 2)
        erasure_task = asyncio.create_task(system.forget_user(USER))
        while len(await system.runs()) > 1:
            await asyncio.sleep(0)
        is_audit_released.set()
        await erasure_task
        is_forgotten.set()
        while (await system.get_usage()).total_tokens < 2:
            await asyncio.sleep(0)
        assert len(await system.runs(status="done")) == 1
        assert find_leaks(tmp_path, [USER]) == []


async def test_active_spawned_run_causes_a_timeout_after_the_sessions_are_erased(tmp_path, monkeypatch):
    has_started, may_finish = asyncio.Event(), asyncio.Event()

    class Note(Message):
        text: str

    class Archivist(Agent):
        @on
        async def request_review(self, note: Note, ctx: Context) -> None:
            ctx.publish(Review(), session="reviews")

        @on
        async def run_review(self, review: Review) -> None:
            has_started.set()
            await may_finish.wait()

    async with testing.start(App("notes", Archivist), journal=tmp_path) as system:
        await publish_as_user(system, Note(text="allergic to walnuts"), "first")
        await has_started.wait()
        with monkeypatch.context() as patch:
            patch.setattr(erasure, "_ANONYMIZATION_TIMEOUT_SECONDS", 0.01)
            with pytest.raises(TimeoutError, match="call forget_user again"):
                await system.forget_user(USER)
        assert find_leaks(tmp_path, ["walnuts"]) == []
        may_finish.set()
        await system.forget_user(USER)
        assert find_leaks(tmp_path, [USER]) == []
