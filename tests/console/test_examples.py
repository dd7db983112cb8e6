"""Every example can be served by its file name alone."""

import sys

import pytest
from playwright.async_api import expect

from raybus.cli.app_loader import load_app
from tests.console.support import browser_loop
from tests.support.paths import REPOSITORY_ROOT

pytestmark = browser_loop


@pytest.mark.parametrize("path", sorted((REPOSITORY_ROOT / "examples").glob("*.py")), ids=lambda path: path.stem)
async def test_example_is_served_by_its_file_name(open_console, monkeypatch, tmp_path, path):
    monkeypatch.setattr(sys, "path", sys.path[:])
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    async with open_console(load_app(str(path))) as (system, page):
        await page.goto("/#/publish")
        await expect(page.locator(".brand strong")).to_have_text((await system.get_plan()).app)
        await expect(page.locator(".field textarea").first).to_be_visible()
