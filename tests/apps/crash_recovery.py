"""An app with one run for each kind of work that a crash can interrupt.

`python -m tests.apps.crash_recovery DIRECTORY` starts those runs, prints their ids as JSON and keeps serving.
"""

import asyncio
import json
import sys

from raybus import Agent, AlreadyAnswered, App, Context, Human, Message, State, Supervisor, on
from tests.support.effect_log import EffectLog
from tests.support.polling import wait_until

SESSION_COUNT, DEPOSITS_PER_SESSION = 1_000, 10


class NamedMessage(Message):
    """A message whose `name` is the prefix of its run's entries in the effect log."""

    name: str


class Purchase(NamedMessage): ...


class Approval(NamedMessage): ...


class Decision(NamedMessage): ...


class ChangingQuestion(NamedMessage): ...


class Lookup(NamedMessage): ...


class LookupResult(NamedMessage): ...


class Parent(NamedMessage): ...


class Child(NamedMessage): ...


class Grandchild(NamedMessage): ...


class FirstStage(NamedMessage): ...


class SecondStage(NamedMessage): ...


class Contract(NamedMessage): ...


class Draft(NamedMessage): ...


class Survey(NamedMessage): ...


class Soil(NamedMessage): ...


class Water(NamedMessage): ...


class Air(NamedMessage): ...


class Finished(NamedMessage): ...


class Deposit(NamedMessage):
    number: int


class Booking(NamedMessage):
    number: int


class NumberLog(State):
    numbers: list[int] = []


class LoggingAgent(Agent):
    def __init__(self, directory: str) -> None:
        self.effects = EffectLog(directory)


class Upstream(LoggingAgent):
    @on
    async def buy(self, purchase: Purchase, ctx: Context) -> Finished:
        name = purchase.name
        await ctx.step("call", self.effects.append, f"{name}.call")
        await ctx.step("effect", self.effects.append, f"{name}.effect")
        decision = await ctx.ask(Approval(name=name), Decision)
        self.effects.append(f"{name}.approved", decision.name)
        return Finished(name=decision.name)

    @on
    async def ask_changing_question(self, question: ChangingQuestion, ctx: Context) -> Finished:
        lookup_result = await ctx.ask(Lookup(name="x" if ctx.attempt == 1 else "y"), LookupResult)
        self.effects.append(f"{question.name}.found", lookup_result.name)
        await self.effects.wait_for_signal(f"{question.name}.release")
        return Finished(name=lookup_result.name)

    @on
    async def ask_child(self, parent: Parent, ctx: Context) -> Finished:
        return Finished(name=(await ctx.ask(Child(name=parent.name), LookupResult)).name)

    @on
    async def run_steps(self, grandchild: Grandchild, ctx: Context) -> Draft:
        async def call() -> None:
            self.effects.append(f"{grandchild.name}.call")
            # The third call blocks until it is cancelled, so the call count does not depend on timing.
            await asyncio.sleep(0.05 if self.effects.count(f"{grandchild.name}.call") != 3 else 600)

        try:
            for _ in range(20):
                await ctx.step("call", call)
        finally:
            self.effects.append(f"{grandchild.name}.exited")
        return Draft(name=grandchild.name)

    @on
    async def run_first_stage(self, first_stage: FirstStage, log: NumberLog) -> SecondStage:
        self.effects.append(f"{first_stage.name}.first")
        log.numbers.append(1)
        return SecondStage(name=first_stage.name)

    @on
    async def draft_contract(self, contract: Contract) -> tuple[Draft, Approval]:
        self.effects.append(f"{contract.name}.draft")
        return Draft(name=contract.name), Approval(name=contract.name)

    @on
    async def measure_soil(self, survey: Survey) -> Soil:
        self.effects.append(f"{survey.name}.soil")
        await self.effects.wait_for_signal(f"{survey.name}.release")
        return Soil(name=survey.name)

    @on
    async def record_deposit(self, deposit: Deposit, log: NumberLog) -> Booking:
        await self.effects.wait_for_signal(f"{deposit.name}.release")
        log.numbers.append(deposit.number)
        return Booking(name=deposit.name, number=deposit.number)


class Downstream(LoggingAgent):
    @on
    async def look_up(self, lookup: Lookup) -> LookupResult:
        return LookupResult(name=f"reply to {lookup.name}")

    @on
    async def ask_grandchild(self, child: Child, ctx: Context) -> LookupResult:
        return LookupResult(name=(await ctx.ask(Grandchild(name=child.name), Draft)).name)

    @on
    async def run_second_stage(self, second_stage: SecondStage, log: NumberLog) -> Finished:
        self.effects.append(f"{second_stage.name}.second")
        await self.effects.wait_for_signal(f"{second_stage.name}.release")
        log.numbers.append(2)
        return Finished(name=second_stage.name)

    @on
    async def sign(self, draft: Draft, decision: Decision) -> Finished:
        self.effects.append(f"{draft.name}.join")
        return Finished(name=decision.name)

    @on
    async def measure_water(self, survey: Survey) -> Water:
        return Water(name=survey.name)

    @on
    async def measure_air(self, survey: Survey) -> Air:
        await self.effects.wait_for_signal(f"{survey.name}.late")
        return Air(name=survey.name)

    @on
    async def join_measurements(self, soil: Soil, water: Water, air: Air) -> Finished:
        self.effects.append(f"{soil.name}.join")
        return Finished(name=soil.name)

    @on
    async def record_booking(self, booking: Booking, log: NumberLog) -> Finished:
        if booking.number == DEPOSITS_PER_SESSION - 1:
            await self.effects.wait_for_signal(f"{booking.name}.finish")
        log.numbers.append(booking.number)
        return Finished(name=booking.name)


def build_app(directory):
    return App(
        "recovery",
        Upstream.bind(str(directory)),
        Supervisor("nested", Downstream.bind(str(directory)), max_restarts=100),
        Human(Approval, Decision),
        outputs=[Finished],
        max_restarts=100,
        journal=f"{directory}/journal",
    )


async def wait_for_request(system, run):
    """Wait until `run` has a human request, and return the request."""
    (request,) = await wait_until(lambda: system.requests(Approval, run.session))
    return request


async def answer_twice(system, request):
    """Send two concurrent answers to `request`, and return the name of the accepted one."""
    names = ("yes", "no")
    answers = (system.answer(request.id, Decision(name=name)) for name in names)
    outcomes = await asyncio.gather(*answers, return_exceptions=True)
    assert {type(outcome) for outcome in outcomes} == {type(None), AlreadyAnswered}
    return names[outcomes.index(None)]


async def start_deposits(system, effects, name):
    """Publish 10,000 runs that are all open at the same time, and return them when the first has ended."""
    runs = await asyncio.gather(
        *(
            system.publish(Deposit(name=name, number=number), f"{name}-{session}")
            for number in range(DEPOSITS_PER_SESSION)
            for session in range(SESSION_COUNT)
        )
    )
    effects.append(f"{name}.release")
    await runs[0].result()
    return runs


async def check_deposits(system, name, results):
    assert [(result.status, result.steps, len(result.outputs)) for result in results] == [("done", 2, 1)] * 10_000
    logs = (
        system.state(agent, f"{name}-{n}", NumberLog) for agent in (Upstream, Downstream) for n in range(SESSION_COUNT)
    )
    assert await asyncio.gather(*logs) == [NumberLog(numbers=list(range(DEPOSITS_PER_SESSION)))] * 2 * SESSION_COUNT


async def main(directory):
    effects = EffectLog(directory)
    async with build_app(directory).start() as system:
        cancelled_run = await system.publish(Parent(name="cancelled"), id="cancelled")
        await effects.wait_for_count("cancelled.call", 3)
        await cancelled_run.cancel()
        await effects.wait_for_count("cancelled.exited")
        assert await cancelled_run.status() == "cancelled"

        answered_run = await system.publish(Purchase(name="answered"), id="answered")
        answered_request = await wait_for_request(system, answered_run)
        accepted_answer = await answer_twice(system, answered_request)
        await answered_run.result()

        open_request = await wait_for_request(system, await system.publish(Purchase(name="asked"), id="asked"))
        await wait_for_request(system, await system.publish(Contract(name="joined"), id="joined"))
        await system.publish(FirstStage(name="staged"), "staged", id="staged")
        await effects.wait_for_count("staged.second")

        deposit_run_ids = [run.id for run in await start_deposits(system, effects, "deposits")]
        print(
            json.dumps(
                {
                    "asked": open_request.id,
                    "answered": [answered_request.id, accepted_answer],
                    "deposits": deposit_run_ids,
                }
            )
        )
        await system.serve()


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
