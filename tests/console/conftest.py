import contextlib
import shutil

import pytest_asyncio
from playwright.async_api import async_playwright, expect

from raybus import testing
from raybus.web import listen
from tests.support.preconditions import skip_unless

CHROMIUM_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--no-first-run",
    "--disable-sync",
]
# A toast is removed after a few seconds, which a slow machine can take to look for it.
RECORD_TOASTS_SCRIPT = """
window.toastTexts = [];
new MutationObserver((mutations) => {
  const nodes = mutations.filter(({ target }) => target.id === "toasts").flatMap(({ addedNodes }) => [...addedNodes]);
  toastTexts.push(...nodes.map((node) => node.textContent));
}).observe(document, { childList: true, subtree: true });
"""


@pytest_asyncio.fixture(scope="package", loop_scope="package")
async def browser():
    # The headless shell has the same engine, and does not build a browser window for each test.
    chromium_path = shutil.which("chromium-headless-shell") or shutil.which("chromium")
    skip_unless(chromium_path, "neither chromium-headless-shell nor chromium is on the PATH")
    expect.set_options(timeout=30_000)
    async with async_playwright() as playwright:
        yield await playwright.chromium.launch(executable_path=chromium_path, args=CHROMIUM_FLAGS)


@pytest_asyncio.fixture(loop_scope="package")
async def open_console(browser):
    @contextlib.asynccontextmanager
    async def open_console(app, token=None, journal=None, authenticate=None, **context_options):
        """Yield a system and a page. Fail on a script error, a CSP violation or a request to another origin."""
        page_errors = []
        async with (
            testing.start(app, journal=journal) as system,
            listen(system, port=0, token=token, authenticate=authenticate) as url,
            await browser.new_context(base_url=url, **context_options) as context,
        ):
            await context.add_init_script(RECORD_TOASTS_SCRIPT)
            page = await context.new_page()
            page.on("pageerror", page_errors.append)
            page.on("request", lambda request: request.url.startswith(url) or page_errors.append(request.url))
            page.on("console", lambda entry: "Failed to load" in entry.text or page_errors.append(entry.text))
            page.on("dialog", lambda dialog: dialog.accept())
            try:
                yield system, page
            finally:
                assert not page_errors

    return open_console
