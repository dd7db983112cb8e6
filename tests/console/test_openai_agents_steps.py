"""The steps of an OpenAI Agents SDK agent on a run's page."""

from playwright.async_api import expect

from raybus.integrations.openai_agents import ToolApproval, ToolDecision
from tests.apps.openai_support_desk import REQUEST_COUNT, Ticket, build_app, build_reply
from tests.console.support import MARKUP, browser_loop, expect_no_markup
from tests.support.mock_llm_server import server as server
from tests.support.polling import wait_until

pytestmark = browser_loop


async def test_responses_api_items_are_shown_as_a_conversation(open_console, server, tmp_path):
    server.script += [build_reply] * REQUEST_COUNT
    async with open_console(build_app(server.url, tmp_path)) as (system, page):
        run = await system.publish(Ticket(text=f"{MARKUP} It is broken."))
        (request,) = await wait_until(lambda: system.requests(ToolApproval))
        await system.answer(request.id, ToolDecision(approved=True))
        await run.result()
        await page.goto(f"/#/runs/{run.id}")
        first_step = page.locator(".step").first
        await expect(first_step.locator(".message > small")).to_have_text(
            ["instructions", "user", "model", "tool call"]
        )
        await expect(first_step.locator("[data-role='user']")).to_contain_text("It is broken.")
        await expect(first_step.locator(".tool-name")).to_have_text("transfer_to_billing")
        await expect(page.locator(".step").last.locator(".message > small")).to_have_text(["instructions", "model"])
        await expect(page.locator(".step").last).to_contain_text("You are refunded")
        await expect_no_markup(page)
