import pytest
from playwright.async_api import expect

from tests.support.polling import wait_until

MARKUP = '<img src=x onerror="document.title=1"><b>bold</b>'
PHONE_VIEWPORT = {"width": 390, "height": 760}

browser_loop = pytest.mark.asyncio(loop_scope="package")


async def poll_now(page):
    """Make the console refresh as it does when its tab becomes visible, without waiting for its timer."""
    await page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")


async def set_tab_hidden(page, is_hidden):
    await page.evaluate(
        "value => { Object.defineProperty(document, 'hidden', {value, configurable: true}) }", is_hidden
    )
    await poll_now(page)


async def lose_response(route):
    await route.fetch()
    await route.abort()


async def click_button(page, name):
    await page.get_by_role("button", name=name, exact=True).first.click()


async def read_toast(page):
    """Wait for the next toast, and return its text."""
    return await wait_until(lambda: page.evaluate("toastTexts.shift()"))


async def expect_no_markup(page):
    await expect(page.locator("main")).to_contain_text(MARKUP)
    await expect(page.locator("main img")).to_have_count(0)


def get_property(page, name):
    return page.locator(".summary .properties > div", has=page.get_by_text(name, exact=True)).locator("dd")
