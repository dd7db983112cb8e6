"""Signing in, moving between pages, lists and their filters, the wiring, and the connection state."""

import asyncio
import re

from playwright.async_api import expect

from raybus import Agent, App, Event, on
from raybus.graph import END, Graph
from tests.apps.help_desk import Approval, Ticket, build_app
from tests.console.support import (
    MARKUP,
    PHONE_VIEWPORT,
    browser_loop,
    click_button,
    expect_no_markup,
    poll_now,
    read_toast,
)
from tests.support.callers import authenticate

pytestmark = browser_loop


async def test_failed_run_is_found_retried_and_its_request_answered(open_console):
    outage = asyncio.Event()
    async with open_console(build_app(outage), token="secret") as (system, page):
        await system.run(Ticket(text="hello"), id="fine")
        outage.set()
        run = await system.publish(Ticket(text=f"invoice refund {MARKUP} \x1b[31m"), id="a/b #1")
        await system.settle()

        await page.goto("/")
        await page.get_by_label("Token").fill("secret")
        await page.keyboard.press("Enter")
        await page.get_by_role("link", name="Supervisors").click()
        await expect(page.get_by_role("row", name="research")).to_contain_text("one_for_all")
        await page.get_by_role("link", name="Runs").click()
        await page.get_by_role("link", name="failed").click()
        await expect(page.locator("tbody a")).to_have_text([run.id])
        await page.get_by_role("link", name=run.id).click()
        await expect(page.locator(".traceback")).to_contain_text(re.compile(r'desk\.py", line \d+, in find_account'))
        await expect(page.locator(".detail")).to_contain_text("<b>bold</b> \\u001b[31m")
        await page.locator(".timeline-row", has_text="triage").click()
        await expect(page.locator(".detail h2")).to_contain_text("triage.classify_ticket")
        await expect(page.locator(".attempt")).to_contain_text("ConnectionError: the billing service is down")

        await click_button(page, "Retry")
        assert "failed again. ConnectionError" in await read_toast(page)
        outage.clear()
        await click_button(page, "Retry")
        await page.mouse.move(0, 0)
        await page.locator(".timeline-row", has_text="manager").click()
        await page.get_by_role("link", name="Answer").first.click()
        await page.get_by_label("Yes").check()
        await page.get_by_label("Type of Limit").select_option("Integer")
        await page.get_by_label("Limit", exact=True).fill("-1")
        await click_button(page, "Send answer")
        await expect(page.locator(".error")).to_contain_text("Decision.limit")
        await page.get_by_label("Limit", exact=True).fill("50")
        await click_button(page, "Send answer")
        await page.get_by_role("link", name="Follow the run").click()
        await expect(page.locator("h1 .pill")).to_have_text("done")

        decision = (await run.result()).output.extra
        assert decision == {"approved": True, "priority": "normal", "limit": 50, "note": "", "tags": []}


async def test_approver_gets_only_the_inbox_and_a_user_is_not_admitted(open_console):
    async with open_console(build_app(), authenticate=authenticate) as (system, page):
        await system.publish(Ticket(text="refund"))
        await system.settle()
        await page.goto("/")
        await page.get_by_label("Token").fill("alice")
        await page.keyboard.press("Enter")
        await expect(page.locator(".error")).to_contain_text("not accepted")
        await page.get_by_label("Token").fill("carol")
        await page.keyboard.press("Enter")
        await expect(page.locator("nav a")).to_have_text(["Inbox"])
        await page.locator(".requests a").click()
        await page.get_by_label("Yes").check()
        await click_button(page, "Send answer")
        await expect(page.locator(".outcome")).to_contain_text("Answered by carol")


async def test_requests_and_runs_are_searched_filtered_and_paged(open_console):
    async with open_console(build_app(shards=2)) as (system, page):
        for index in range(120):
            draft = f'"Zoë" {MARKUP}' if index == 110 else f"draft {index}"
            await system.publish(Approval(draft=draft, amount=index), id=f"order_{index}", session=f"user-{index}")
        await page.goto("/#/inbox")
        previews = []
        for first_index in (0, 50, 100):
            await expect(page.locator(".requests .preview").first).to_contain_text(f"draft {first_index} ")
            previews += await page.locator(".requests .preview").all_text_contents()
            if first_index < 100:
                await page.get_by_role("link", name="Next").click()
        assert len(set(previews)) == len(previews) == 120
        await page.get_by_label("Search requests").fill('"ZOË"')
        await expect(page.locator(".requests > a")).to_have_count(1)
        await expect_no_markup(page)

        await page.goto("/#/runs")
        await page.get_by_label("Search ids").fill("R_10")
        await expect(page.locator("tbody tr")).to_have_count(11)
        await page.goto("/#/runs?topic=ticket")
        await expect(page.locator("main")).to_contain_text("No runs match")
        await system.run(Ticket(text="hello"), id="late")
        await expect(page.locator("tbody a")).to_have_text(["late"])


async def test_typed_answer_and_scroll_position_survive_refresh_back_and_reload(open_console):
    async with open_console(build_app()) as (system, page):
        for index in range(50):
            await system.publish(Approval(draft=f"draft {index}", amount=1), id=f"r{index}")
        await page.goto("/#/inbox")
        await page.get_by_text("draft 30").click()
        note = page.get_by_label("Note")
        await note.fill("half an ans")
        scroll_y = await page.evaluate("scrollY")
        assert scroll_y > 500

        await page.mouse.move(0, 0)  # Under the pointer, the row would stay until a later refresh.
        await (await system.get("r0")).cancel()
        await poll_now(page)
        await expect(page.locator("header")).to_contain_text("49 open requests")
        await expect(page.locator(".requests > a")).to_have_count(49)
        await page.keyboard.type("wer")
        await expect(note).to_have_value("half an answer")
        scroll_y = await page.evaluate("scrollY")

        await page.get_by_role("link", name="Supervisors").click()
        await expect(page.locator("h1")).to_have_text("Supervisors")
        for return_to_inbox in (page.go_back, page.reload):
            await return_to_inbox()
            await expect(note).to_have_value("half an answer")
            assert await page.evaluate("scrollY") == scroll_y


async def test_late_response_of_a_superseded_refresh_is_ignored(open_console):
    async with open_console(build_app()) as (system, page):
        await page.clock.install(time=0)
        await page.clock.pause_at(3_600)
        await page.goto("/#/inbox")
        await expect(page.locator("header")).to_contain_text("0 open requests")
        held_routes = asyncio.Queue()
        await page.route("**/status", held_routes.put)
        await poll_now(page)
        stale_route = await held_routes.get()
        stale_response = await stale_route.fetch()

        await system.publish(Approval(draft="a", amount=1))
        await poll_now(page)
        await (await held_routes.get()).continue_()
        await expect(page.locator("header")).to_contain_text("1 open request")
        async with page.expect_request_finished():
            await stale_route.fulfill(response=stale_response)
        await page.get_by_label("Search requests").fill(
            "a"
        )  # It renders the page, and the paused clock delays its refresh.
        await expect(page.locator("header")).to_contain_text("1 open request")


async def test_page_reports_a_hung_server_and_a_run_that_had_ended(open_console):
    async with open_console(build_app()) as (system, page):
        run = await system.publish(Approval(draft="a", amount=1))
        await page.clock.install()
        await page.goto(f"/#/runs/{run.id}")
        await expect(page.locator(".connection-state")).to_have_text("Live")
        hung_routes = []
        await page.route("**/status", lambda route: hung_routes.append(route))
        async with page.expect_request("**/status"):
            await poll_now(page)
        await page.clock.fast_forward(5_000)
        await expect(page.locator(".connection-state")).to_have_text("Not responding")
        await expect(page.locator("#error-banner")).to_contain_text("This page shows the state of")

        (request,) = await system.requests()
        await system.answer(request.id, Event(topic="decision", payload={"approved": True}))
        await run.result()
        await click_button(page, "Cancel run")
        assert await read_toast(page) == "The run had already ended as done."
        await page.unroute_all(behavior="ignoreErrors")
        await poll_now(page)
        await expect(page.locator(".connection-state")).to_have_text("Live")


async def test_request_that_another_approver_answered_shows_who_answered_what(open_console):
    async with open_console(build_app(), viewport=PHONE_VIEWPORT) as (system, page):
        for index in range(30):
            await system.publish(Approval(draft=f"line {index}\nsecond line", amount=1))
        await page.goto("/#/inbox")
        await page.get_by_text("line 0").click()
        await expect(page.locator(".detail .text")).to_be_in_viewport()
        assert await page.locator(".detail .text").inner_text() == "line 0\nsecond line"
        await page.get_by_label("Yes").check()

        request = (await system.requests())[0]
        await system.answer(request.id, Event(topic="decision", payload={"approved": False, "note": MARKUP}), by="Ada")
        await poll_now(page)
        await expect(page.locator(".outcome")).to_contain_text("Answered by Ada")
        await expect(page.locator(".detail")).to_contain_text("approvedfalse")
        await expect(page.locator(".detail form")).to_have_count(0)
        await expect_no_markup(page)


async def test_wiring_is_complete_and_zooms_and_each_graph_node_has_its_own_rate(open_console):
    class Tracer(Agent):
        @on(">", observe=True)
        async def trace_event(self, event: Event) -> None: ...

    async with open_console(build_app()) as (system, page):
        await system.add(Tracer)
        await system.run(Ticket(text="hello"))
        await page.goto("/")
        await expect(page.locator(".node")).to_have_count(8)
        await expect(page.locator(".reply-edge")).to_have_text(["account"])
        assert await page.locator(".observer-edge").count() >= 8
        label = page.locator(".node .name").first
        await page.set_viewport_size(PHONE_VIEWPORT)
        height = (await label.bounding_box())["height"]
        assert height >= 13
        await click_button(page, "Zoom in")
        assert (await label.bounding_box())["height"] > height * 1.15

    graph = Graph("review", Ticket)
    graph.add(lambda ticket: ticket, name="draft", route=lambda ticket: "escalate" if ticket.extra else END)
    graph.add(lambda ticket: ticket, name="escalate", then=END)
    async with open_console(App("review", graph, outputs=[Ticket])) as (system, page):
        await page.clock.install(time=0)
        await page.clock.pause_at(3_600)  # No refresh starts before `fast_forward`.
        await page.goto("/")
        await expect(page.locator(".node")).to_have_count(2)
        await asyncio.gather(*(system.run(Ticket(text="hello")) for _ in range(20)))
        await page.clock.fast_forward(6_000)
        await expect(page.locator(".node.active .name")).to_have_text(["draft"])
