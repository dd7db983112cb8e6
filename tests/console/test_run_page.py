"""A run's page: its conversation, streamed text, times, steps in doubt and forks."""

import asyncio
import re

from playwright.async_api import expect

from raybus import Agent, App, Context, on
from tests.apps.travel_desk import Booking, Controls, Inquiry, Trips, build_app
from tests.console.support import (
    MARKUP,
    browser_loop,
    click_button,
    expect_no_markup,
    get_property,
    lose_response,
    poll_now,
    set_tab_hidden,
)
from tests.support.polling import wait_until

pytestmark = browser_loop


async def test_turn_is_shown_live_as_a_conversation_with_attempts_and_state(open_console):
    controls = Controls(failure_count=1)
    async with open_console(build_app(controls), token="secret") as (system, page):
        run = await system.publish(Inquiry(text=f"{MARKUP} Oslo"), session="ada")
        await page.goto(f"/#/runs/{run.id}")
        await page.get_by_label("Token").fill("secret")
        await page.keyboard.press("Enter")
        streamed_text = page.locator(".stream .text:not(.payload *)")
        await expect(streamed_text).to_have_text("Pack a coat for Oslo.")
        await expect(page.locator(".stream .payload")).to_contain_text(["get_forecast"] * 2)
        await poll_now(page)
        await expect(page.locator("[data-role='tool call']")).to_contain_text("get_forecastcityOslo")
        await expect(page.locator("h1 .pill")).to_have_text("running")

        controls.may_finish.set()
        await expect(streamed_text).to_have_text("Pack a coat for Oslo. Take the night train.")
        await expect(page.locator(".step .kind")).to_have_text(["model", "tool", "model"])
        await expect(page.locator(".step .message > small")).to_have_text(
            ["instructions", "user", "tool call", "arguments", "result", "model"]
        )
        await expect(page.locator(".step .usage").first).to_contain_text(re.compile(r"\d+ in, \d+ out"))
        await expect(page.locator(".attempt").first).to_contain_text("TimeoutError: the timetable did not load")
        await expect(page.locator(".state-before")).to_contain_text("The default state")
        await expect(page.locator(".state-after")).to_contain_text("Oslo")
        await expect(get_property(page, "Turns")).to_have_text("1")
        await expect_no_markup(page)


async def test_streamed_text_is_completed_if_the_run_ends_while_the_tab_is_hidden(open_console):
    controls = Controls()
    async with open_console(build_app(controls)) as (system, page):
        run = await system.publish(Inquiry(text="Oslo"), session="ada")
        await page.goto(f"/#/runs/{run.id}")
        streamed_text = page.locator(".stream .text:not(.payload *)")
        await expect(streamed_text).to_have_text("Pack a coat for Oslo.")
        await set_tab_hidden(page, True)
        controls.may_finish.set()
        await run.result()

        await set_tab_hidden(page, False)
        await expect(streamed_text).to_have_text("Pack a coat for Oslo. Take the night train.")


async def test_streamed_text_follows_a_retry_that_ends_between_two_refreshes(open_console):
    texts = ["No rooms.", "Room 12."]

    class Hotel(Agent):
        @on
        async def book_room(self, booking: Booking, ctx: Context) -> None:
            ctx.stream(texts.pop(0))
            if texts:
                raise ConnectionError

    async with open_console(App("hotel", Hotel)) as (system, page):
        run = await system.publish(Booking(city="Oslo"))
        await run.result(check=False)
        await page.goto(f"/#/runs/{run.id}")
        await expect(page.locator(".stream .text")).to_have_text("No rooms.")
        await set_tab_hidden(page, True)
        await run.retry()
        await run.result()
        await set_tab_hidden(page, False)
        await expect(page.locator(".stream .text")).to_have_text("Room 12.")


async def test_times_include_a_cancelled_turn_and_exclude_the_pause_before_a_retry(open_console):
    started_cities, outage = [], asyncio.Event()

    class Hotel(Agent):
        @on
        async def book_room(self, booking: Booking) -> None:
            started_cities.append(booking.city)
            if booking.city == "slow":
                await asyncio.Event().wait()
            if outage.is_set():
                raise ConnectionError

    async with open_console(App("hotel", Hotel)) as (system, page):
        slow_run = await system.publish(Booking(city="slow"))
        await wait_until(lambda: started_cities)
        await system.advance(9)
        await slow_run.cancel()
        outage.set()
        retried_run = await system.publish(Booking(city="Oslo"))
        await retried_run.result(check=False)
        await system.advance(7_200)
        outage.clear()
        await retried_run.retry()
        await retried_run.result()

        await page.goto(f"/#/runs/{slow_run.id}")
        await expect(page.locator(".timeline-row .number")).to_have_text(re.compile(r"^(9|1\d)\.\d s$"))
        track, bar = [await page.locator(f".timeline-row {part}").first.bounding_box() for part in (".track", "i")]
        assert bar["width"] > 0.9 * track["width"]
        await page.goto(f"/#/runs/{retried_run.id}")
        await expect(get_property(page, "Idle before retry")).to_have_text("2.0 h")
        for duration in (get_property(page, "Took"), page.locator(".timeline-row .number").first):
            await expect(duration).to_have_text(re.compile(r" m?s$"))


async def test_step_in_doubt_is_resolved_without_a_second_effect(open_console):
    controls = Controls()
    async with open_console(build_app(controls)) as (system, page):
        run = await system.publish(Booking(city="Oslo"))
        await wait_until(lambda: controls.booking_count)
        await system.crash("clerk")
        await run.result(check=False)
        await page.goto(f"/#/runs/{run.id}")
        await page.get_by_label("Result of the step").fill('"room 12"')
        await click_button(page, "It took effect: record and retry")
        await expect(page.locator("h1 .pill")).to_have_text("done")
        assert ((await run.result()).output.code, controls.booking_count) == ("room 12", 1)


async def test_edited_turn_is_forked_and_compared_with_its_source(open_console):
    controls = Controls()
    controls.may_finish.set()
    async with open_console(build_app(controls)) as (system, page):
        source = await system.run(Inquiry(text="Oslo"), session="ada")
        await page.goto(f"/#/runs/{source.id}")
        await page.get_by_role("link", name="Edit and fork").click()
        await expect(page.get_by_label("Text")).to_have_value("Oslo")
        await page.get_by_label("Text").fill(f"{MARKUP} Bergen")
        await page.route("**/fork", lose_response, times=1)
        await click_button(page, "Fork and compare")
        await expect(page.locator("form .error")).to_contain_text("did not respond")
        await click_button(page, "Fork and compare")
        await expect(page.locator("h2 .pill")).to_have_text("output differs")
        await expect(page.locator(".comparison [data-role='model']")).to_contain_text(["for Oslo", "for Bergen"])
        await expect_no_markup(page)
        assert await system.state("planner", "ada", Trips) == Trips(inquiries=["Oslo"])
        assert len(await system.runs()) == 2
