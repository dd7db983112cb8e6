"""Parallel tools of `run_agent` that change the same context object, across a crash."""

import asyncio
import threading
from dataclasses import dataclass, field

import agents
import pytest

from raybus.integrations.openai_agents import run_agent
from tests.apps.basic import Start
from tests.apps.openai_support_desk import create_model
from tests.support.mock_llm_server import Reply
from tests.support.mock_llm_server import server as server
from tests.support.polling import wait_until
from tests.support.replay import make_worker, run_with_retry, yield_to_loop
from tests.support.systems import start_system


@dataclass
class Trip:
    flights: list[str] = field(default_factory=list)
    hotels: list[str] = field(default_factory=list)


def create_handler(server, tools, **options):
    server.script = server.script or [Reply("", [(tool.name, {}) for tool in tools]), "Booked."]
    agent = agents.Agent(name="Planner", model=create_model(server.url), tools=tools)

    async def handle(ctx):
        trip = Trip()
        await run_agent(ctx, agent, "Plan my trip.", context=trip, **options)
        return f"{trip.flights} {trip.hotels}"

    return handle


async def run_with_crash(server, tools, may_finish):
    """Crash the agent once `book_hotel` has been recorded, and then set `may_finish`."""

    async def has_finished_hotel():
        return any(step.name == "tool book_hotel" and step.status == "done" for step in await run.list_steps())

    async with start_system(make_worker(create_handler(server, tools), fail_first_attempt=False)) as system:
        run = await system.publish(Start())
        await wait_until(has_finished_hotel)
        await system.crash("worker")
        may_finish.set()
        return await run.result(check=False)


@pytest.mark.parametrize("has_early_change", [True, False])
@pytest.mark.parametrize("hotel_field", ["hotels", "flights"])
async def test_interrupted_tool_changes_the_context_once(server, has_early_change, hotel_field):
    hotel_started, flight_started, may_finish = asyncio.Event(), asyncio.Event(), asyncio.Event()

    @agents.function_tool
    async def book_hotel(run: agents.RunContextWrapper[Trip]) -> None:
        hotel_started.set()
        await flight_started.wait()
        getattr(run.context, hotel_field).append("Ritz")

    @agents.function_tool
    async def book_flight(run: agents.RunContextWrapper[Trip]) -> None:
        await hotel_started.wait()
        run.context.flights += ["LH 400"] * has_early_change
        flight_started.set()
        await may_finish.wait()
        run.context.flights += ["LH 400"] * (not has_early_change)

    result = await run_with_crash(server, [book_hotel, book_flight], may_finish)
    if hotel_field == "hotels":
        assert result.output.text == "['LH 400'] ['Ritz']"
    elif has_early_change:
        assert result.output.text == "['LH 400', 'Ritz'] []"
    else:
        assert result.output.text == "['Ritz', 'LH 400'] []"


async def test_parallel_assignments_to_one_attribute_are_replayed_in_their_order(server):
    hotel_started, flight_started, may_finish = asyncio.Event(), asyncio.Event(), asyncio.Event()

    @agents.function_tool
    async def book_hotel(run: agents.RunContextWrapper[Trip]) -> None:
        hotel_started.set()
        await flight_started.wait()
        run.context.flights = [*run.context.flights, "Ritz"]

    @agents.function_tool
    async def book_flight(run: agents.RunContextWrapper[Trip]) -> None:
        await hotel_started.wait()
        run.context.flights = [*run.context.flights, "LH 400"]
        flight_started.set()
        await may_finish.wait()
        await yield_to_loop(1)
        run.context.flights = [*run.context.flights, "LH 401"]

    result = await run_with_crash(server, [book_hotel, book_flight], may_finish)
    assert result.output.text == "['LH 400', 'Ritz', 'LH 401'] []"


async def test_change_by_a_synchronous_tool_is_not_recorded_with_a_parallel_tool(server):
    hotel_started, flight_started, may_finish = threading.Event(), threading.Event(), threading.Event()

    @agents.function_tool
    def book_hotel() -> None:
        hotel_started.set()
        flight_started.wait(60)

    @agents.function_tool
    def book_flight(run: agents.RunContextWrapper[Trip]) -> None:
        hotel_started.wait(60)
        run.context.flights.append("LH 400")
        flight_started.set()
        may_finish.wait(60)

    assert (await run_with_crash(server, [book_hotel, book_flight], may_finish)).output.text == "['LH 400'] []"


@pytest.mark.parametrize("hotel_field", ["hotels", "flights"])
@pytest.mark.parametrize("is_async", [(False, False), (True, False), (False, True)])
async def test_synchronous_tool_that_takes_the_context_has_only_its_own_changes(server, hotel_field, is_async):
    flight_started, may_finish = threading.Event(), threading.Event()

    def book_hotel(run: agents.RunContextWrapper[Trip]) -> None:
        flight_started.wait(0.05)  # It expires unless the two calls overlap.
        getattr(run.context, hotel_field).append("Ritz")

    def book_flight(run: agents.RunContextWrapper[Trip]) -> None:
        run.context.flights.append("LH 400")
        flight_started.set()
        may_finish.wait(60)

    def create_tool(function, is_async):
        async def call_function(run: agents.RunContextWrapper[Trip]) -> None:
            await asyncio.to_thread(function, run)

        return agents.function_tool(call_function if is_async else function, name_override=function.__name__)

    result = await run_with_crash(server, list(map(create_tool, (book_hotel, book_flight), is_async)), may_finish)
    assert result.output.text == ("['LH 400'] ['Ritz']" if hotel_field == "hotels" else "['Ritz', 'LH 400'] []")


async def test_parallel_tools_can_each_run_an_agent_with_a_synchronous_tool(server):
    barrier = asyncio.Barrier(2)

    @agents.function_tool
    def book_hotel(run: agents.RunContextWrapper[Trip]) -> None:
        run.context.hotels.append("Ritz")

    @agents.function_tool
    async def ask_clerk(run: agents.RunContextWrapper[Trip]) -> None:
        await barrier.wait()
        await agents.Runner.run(clerk, "Book.", context=run.context)

    def build_reply(request):
        return "Booked." if request["messages"][-1]["role"] == "tool" else Reply("", [("book_hotel", {})])

    clerk = agents.Agent(name="Clerk", model=create_model(server.url), tools=[book_hotel])
    server.script = [Reply("", [("ask_clerk", {})] * 2), *[build_reply] * 5]
    result = await run_with_retry(create_handler(server, [ask_clerk]), fail_first_attempt=False)
    assert result.output.text == "[] ['Ritz', 'Ritz']"


async def test_change_by_a_repeated_tool_is_not_recorded_with_a_parallel_tool(server):
    hotel_started, flight_finished = asyncio.Event(), asyncio.Event()

    @agents.function_tool
    async def book_hotel(run: agents.RunContextWrapper[Trip]) -> None:
        hotel_started.set()
        await flight_finished.wait()
        run.context.hotels.append("Ritz")

    @agents.function_tool
    async def book_flight(run: agents.RunContextWrapper[Trip]) -> None:
        await hotel_started.wait()
        await yield_to_loop(50)
        run.context.flights.append("LH 400")
        flight_finished.set()

    handle = create_handler(server, [book_hotel, book_flight], tool_modes={"book_flight": "repeat"})
    assert (await run_with_retry(handle)).output.text == "['LH 400'] ['Ritz']"


async def test_interrupted_agent_tool_restores_the_changes_of_its_finished_calls(server):
    may_finish = asyncio.Event()

    @agents.function_tool
    async def book_hotel(run: agents.RunContextWrapper[Trip]) -> None:
        run.context.hotels.append("Ritz")

    @agents.function_tool
    async def book_flight(run: agents.RunContextWrapper[Trip]) -> None:
        run.context.flights.append("LH 400")
        await may_finish.wait()

    clerk = agents.Agent(name="Clerk", model=create_model(server.url), tools=[book_hotel, book_flight])
    server.script = [
        Reply("", [("ask_clerk", {"input": "Book."})]),
        Reply("", [("book_hotel", {}), ("book_flight", {})]),
    ]
    server.script += ["Booked."] * 2
    result = await run_with_crash(server, [clerk.as_tool("ask_clerk", "Books trips.")], may_finish)
    assert result.output.text == "['LH 400'] ['Ritz']"
