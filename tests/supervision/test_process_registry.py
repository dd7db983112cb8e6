"""`ProcessRegistry`, with processes whose kill never completes."""

import asyncio
import gc
from types import SimpleNamespace

from raybus.actors.async_utils import cancel_and_wait
from raybus.actors.clock import Clock
from raybus.supervision.controller.process_registry import ProcessRegistry
from raybus.supervision.tree.lifecycle import STOPPED_EXIT
from raybus.supervision.tree.topology import make_broker_id


async def test_release_that_is_cancelled_before_the_registry_closes_logs_nothing(caplog):
    is_killing = asyncio.Event()

    async def kill_process():
        if not is_killing.is_set():
            is_killing.set()
            await asyncio.Future()

    async def spawn_process(child_id):
        return SimpleNamespace(id="process", kill=kill_process)

    registry = ProcessRegistry(spawn_process, None, 1, Clock())
    await registry._ensure_entry(make_broker_id(0)).spawn_task
    release_task = asyncio.create_task(registry.release_process("process", STOPPED_EXIT, include_descendants=False))
    await is_killing.wait()
    await cancel_and_wait(release_task)
    assert registry._termination_tasks
    await registry.close()
    del release_task
    gc.collect(1)
    assert not caplog.messages
