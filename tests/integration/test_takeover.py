"""An owner that has lost its lease, as after a partition, stops, and its clients move to the new owner."""

import asyncio
import contextlib
from types import SimpleNamespace

import pytest
import ray

from raybus import Agent, App, JournalError, Message, State, SystemStopped, connect, on
from raybus.actors.journal.location import JournalLockedError
from raybus.cluster.client import discovery
from raybus.cluster.journal.factory import open_backend
from raybus.cluster.journal.ownership import OwnershipLease
from raybus.cluster.worker.stubs import RAY_NAMESPACE
from tests.support.polling import wait_until


async def take_lease(url, app_name):
    """Acquire and release the lease, as a standby does that has seen no heartbeat."""

    class ImmediateLease(OwnershipLease):
        async def _is_expired(self, log_names):
            return True

    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback((backend := await open_backend(url)).close)
        while True:
            with contextlib.suppress(JournalLockedError):  # A heartbeat came between the lease's read and its write.
                await (lease := ImmediateLease(backend, app_name)).acquire()
                return await lease.release()


def build_app(journal):
    """Return an app and a message for it. The classes are local, so they are pickled by value."""

    class Visit(Message): ...

    class Visited(Message):
        count: int

    class Visits(State):
        count: int = 0

    class Counter(Agent):
        @on
        async def count_visit(self, visit: Visit, visits: Visits) -> Visited:
            visits.count += 1
            return Visited(count=visits.count)

    return App("takeover", Counter, outputs=[Visited], journal=journal), Visit()


def count_actors(app_name):
    return sum(actor["name"].startswith(f"{app_name}/") for actor in ray.util.list_named_actors(all_namespaces=True))


async def test_idle_owner_stops_and_its_client_reconnects(ray_address, redis_server):
    app, visit = build_app(redis_server.url)
    async with app.start(address=ray_address) as old_owner, connect(app.name, ray_address) as client:
        assert (await client.run(visit, "s")).output.count == 1
        await wait_until(lambda: count_actors(app.name) == 4)  # The supervisor, broker, replica and standby worker.
        await take_lease(redis_server.url, app.name)
        with pytest.raises(SystemStopped, match="took over"):
            await old_owner.serve()
        with pytest.raises(JournalError, match="took over"):
            await old_owner.run(visit, "s")
        await wait_until(lambda: not count_actors(app.name))
        async with app.start(address=ray_address):
            assert (await client.run(visit, "s")).output.count == 2


async def test_discovery_finds_an_instance_that_starts_while_another_is_unresponsive(ray_address, monkeypatch):
    @ray.remote(num_cpus=0)
    class Worker:
        def __init__(self, port):
            self.port, self.contacted = port, asyncio.Event()

        async def contact(self):
            self.contacted.set()
            if not self.port:
                await asyncio.Event().wait()
            return SimpleNamespace(address=SimpleNamespace(host="127.0.0.1", port=self.port), secret=b"")

        async def wait_for_contact(self):
            await self.contacted.wait()

    monkeypatch.setattr(discovery, "ACTOR_RESPONSE_TIMEOUT_SECONDS", 60)
    workers = [Worker.options(name="moving/old/0", namespace=RAY_NAMESPACE).remote(0)]
    endpoint_task = asyncio.create_task(asyncio.to_thread(discovery.find_endpoint, "moving", ray_address))
    await workers[0].wait_for_contact.remote()
    workers.append(Worker.options(name="moving/new/0", namespace=RAY_NAMESPACE).remote(1234))
    try:
        assert (await endpoint_task).address.port == 1234
    finally:
        for worker in workers:
            ray.kill(worker)
