"""A travel app with a streaming model, a tool, state, an effect and a schedule, for the console's pages."""

import asyncio
import json
from dataclasses import dataclass, field
from datetime import timedelta

import pydantic_ai
from pydantic_ai.models.function import DeltaToolCall, FunctionModel

from raybus import Agent, App, Context, Message, Schedule, State, llm, on


class Inquiry(Message):
    text: str


class Itinerary(Message):
    text: str


class Booking(Message):
    city: str


class Confirmation(Message):
    code: str


class Cleanup(Message): ...


class Trips(State):
    inquiries: list[str] = []


@dataclass
class Controls:
    """What a test sets and observes."""

    may_finish: asyncio.Event = field(default_factory=asyncio.Event)
    failure_count: int = 0
    booking_count: int = 0


def get_forecast(city: str) -> dict[str, int]:
    """Return the weather in a city."""
    return {"celsius": len(city)}


class Planner(Agent):
    def __init__(self, controls: Controls) -> None:
        async def stream_response(messages, info):
            city = messages[0].parts[-1].content.split()[-1]
            if len(messages) == 1:
                yield {0: DeltaToolCall("get_forecast", json.dumps({"city": city}))}
                return
            yield f"Pack a coat for {city}.\n"
            await controls.may_finish.wait()
            yield "Take the night train."

        model = FunctionModel(stream_function=stream_response, model_name="planner-1")
        self.agent = pydantic_ai.Agent(model, instructions="You plan short trips.", tools=[get_forecast])
        self.controls = controls

    @on
    async def plan_trip(self, inquiry: Inquiry, trips: Trips, ctx: Context) -> Itinerary:
        if self.controls.failure_count:
            self.controls.failure_count -= 1
            raise TimeoutError("the timetable did not load")
        trips.inquiries.append(inquiry.text)
        return Itinerary(text=(await llm.run(ctx, self.agent, inquiry.text)).output)


class Clerk(Agent):
    def __init__(self, controls: Controls) -> None:
        self.controls = controls

    @on
    async def book_hotel(self, booking: Booking, ctx: Context) -> Confirmation:
        async def reserve_room(city: str) -> str:
            self.controls.booking_count += 1
            await self.controls.may_finish.wait()
            return f"{city}-{self.controls.booking_count}"

        return Confirmation(code=await ctx.once("reserve", reserve_room, booking.city))

    @on
    async def remove_old_bookings(self, cleanup: Cleanup) -> None: ...


def build_app(controls, **options):
    schedule = Schedule("cleanup", Cleanup(), every=timedelta(hours=1))
    agents = Planner.options(retries=1).bind(controls), Clerk.bind(controls)
    return App("travel", *agents, schedule, outputs=[Itinerary, Confirmation], **options)
