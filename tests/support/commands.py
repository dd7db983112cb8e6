"""Invokes the `raybus` command against a system in the test's own process."""

import asyncio
import contextlib

import pytest
from click.testing import CliRunner

from raybus.cli import app_discovery, main


@contextlib.contextmanager
def connect_cli(system):
    """Yield an async function that runs a command line against `system`, and returns click's result."""
    loop = asyncio.get_running_loop()

    async def invoke_cli(command):
        return await asyncio.to_thread(CliRunner().invoke, main, command.split(), catch_exceptions=False)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(app_discovery, "open_app", lambda **_: contextlib.nullcontext(system))
        patch.setattr(asyncio, "run", lambda call: asyncio.run_coroutine_threadsafe(call, loop).result())
        yield invoke_cli
