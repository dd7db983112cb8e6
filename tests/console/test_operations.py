"""The pages for dead letters, sessions, usage, schedules and restarts."""

import asyncio
from collections import Counter
from decimal import Decimal

from playwright.async_api import expect

from raybus import Agent, App, Context, Message, on, testing
from tests.apps import travel_desk
from tests.console.support import MARKUP, browser_loop, click_button, expect_no_markup, poll_now, read_toast

pytestmark = browser_loop


class Charge(Message):
    cents: int


def build_billing(outage, attempt_counts):
    class Billing(Agent):
        @on
        async def charge_card(self, charge: Charge, ctx: Context) -> None:
            async def call_bank():
                raise ConnectionError(f"the bank refused {charge.cents} {MARKUP}")

            attempt_counts[charge.cents] += 1
            if charge.cents < 0:
                raise ValueError("a negative amount")
            if outage.is_set():
                async with asyncio.TaskGroup() as tasks:
                    tasks.create_task(call_bank())
            ctx.spend(charge.cents, cost=Decimal("0.25"), model="ledger-1")

    return App("billing", Billing, shards=2)


async def test_dead_letters_are_grouped_by_cause_and_retried_or_discarded_in_bulk(open_console):
    outage, attempt_counts = asyncio.Event(), Counter()
    async with open_console(build_billing(outage, attempt_counts)) as (system, page):
        outage.set()
        for amounts in (range(-3, 0), range(200)):
            await asyncio.gather(*(system.run(Charge(cents=cents), check=False) for cents in amounts))
        await page.goto("/#/dead-letters")
        await expect(page.locator(".group b")).to_have_text(["200", "3"])
        await expect(page.locator(".group .preview").first).to_contain_text("ConnectionError: the bank refused")
        await page.locator(".group > a").last.click()
        await expect(page.locator(".entry .preview")).to_have_text(["ValueError: a negative amount"] * 3)
        await page.get_by_role("link", name="Show all causes").click()
        await expect(page.locator(".entry .preview").first).to_contain_text("ConnectionError: the bank refused")
        await expect_no_markup(page)

        outage.clear()
        await click_button(page, "Retry all")
        assert "Reopened 200 dead letters" in await read_toast(page)
        await system.settle()
        assert attempt_counts == {cents: 1 if cents < 0 else 2 for cents in range(-3, 200)}
        await page.locator(".group", has_text="ValueError").get_by_role("button", name="Discard all").click()
        assert await read_toast(page) == "Discarded 3 dead letters."
        assert (await system.dead_letters(), len(await system.runs("done"))) == ([], 200)


async def test_rows_stay_under_the_pointer_and_an_open_traceback_stays_open(open_console):
    outage, attempt_counts = asyncio.Event(), Counter()
    async with open_console(build_billing(outage, attempt_counts)) as (system, page):
        outage.set()
        for cents in range(3):
            await system.run(Charge(cents=cents), id=f"r{cents}", check=False)
        await page.goto("/#/dead-letters")
        await page.locator(".entry .preview").last.click()
        await expect(page.locator(".traceback")).to_be_visible()  # The `toggle` event follows the click asynchronously.
        await page.reload()
        await expect(page.locator(".traceback")).to_contain_text("the bank refused 0")

        outage.clear()
        await page.evaluate("performance.now = () => 0")  # The list's hold on its rows cannot expire on a slow machine.
        box = await page.get_by_role("button", name="Retry", exact=True).first.bounding_box()
        await page.mouse.click(box["x"] + 5, box["y"] + 5)
        assert await read_toast(page) == "The retry of r2 has ended as done."
        await expect(page.locator("nav b")).to_have_text("2")
        await page.mouse.click(box["x"] + 5, box["y"] + 5)
        await page.mouse.move(0, 0)
        await poll_now(page)
        await expect(page.locator(".entry a.id")).to_have_text(["r1", "r0"])
        await expect(page.locator(".traceback")).to_contain_text("the bank refused 0")
        assert attempt_counts == {0: 1, 1: 1, 2: 2}


async def test_usage_is_listed_by_tenant_and_model(open_console):
    async with open_console(build_billing(asyncio.Event(), Counter())) as (system, page):
        for tenant in ("acme", "acme", MARKUP):
            await system.run(Charge(cents=100), tenant=tenant)
        await page.goto("/#/usage?period=24h")
        await expect(page.locator(".tile").first).to_contain_text("$0.75")
        await expect_no_markup(page)
        await page.get_by_role("link", name="acme").click()
        await expect(page.locator("tbody").last.locator("td")).to_contain_text(["acme", "ledger-1", "2", "$0.50"])
        await expect(page.locator(".tile").first).to_contain_text("$0.50")


async def test_session_is_found_read_and_erased_and_schedules_are_listed(open_console):
    controls = travel_desk.Controls()
    controls.may_finish.set()
    async with open_console(travel_desk.build_app(controls)) as (system, page):
        for session in ("ada/1", "grace"):
            await system.run(travel_desk.Inquiry(text=f"{MARKUP} Oslo"), session=session)
        await page.goto("/#/sessions")
        await page.get_by_label("Name starts with").fill("ad")
        await expect(page.locator("tbody a")).to_have_text(["ada/1"])
        await page.get_by_role("link", name="ada/1").click()
        await expect_no_markup(page)
        await click_button(page, "Erase session")
        await expect(page.locator("tbody a")).to_have_text(["grace"])
        assert await system.state("planner", "ada/1", travel_desk.Trips) == travel_desk.Trips()

        await system.advance(3_600)
        await page.get_by_role("link", name="Schedules").click()
        await expect(page.get_by_role("row", name="cleanup")).to_contain_text("every 1.0 h")
        await expect(page.locator("tbody .pill")).to_have_text("done")


async def test_restart_cause_is_shown_after_the_app_restarts(open_console, tmp_path):
    app = build_billing(asyncio.Event(), Counter())
    async with testing.start(app, journal=tmp_path) as system:
        await system.crash("billing")
        await system.run(Charge(cents=1))
    async with open_console(app, journal=tmp_path) as (system, page):
        await page.goto("/#/supervisors")
        await expect(page.locator(".entry .preview")).to_have_text(["a crash was injected"])
