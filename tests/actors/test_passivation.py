"""Passivated runs behave like resident ones."""

import asyncio
import gc
from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest

from raybus import Agent, App, Context, Failed, Human, Message, State, WiringError, on, testing
from raybus.actors.broker.execution import timers
from raybus.actors.broker.state import passivation
from raybus.actors.broker.state.model import RunState
from tests.simulation import SEED_COUNT, state_invariants
from tests.simulation.result_checks import simulate


class NamedMessage(Message):
    name: str


class PublishRequest(NamedMessage): ...


class AskRequest(NamedMessage): ...


class StartTimer(NamedMessage): ...


class ApprovalRequest(NamedMessage): ...


class Approval(NamedMessage): ...


class TimerFired(NamedMessage): ...


class Finished(NamedMessage): ...


class NameLog(State):
    names: list[str] = []


class ApprovalAgent(Agent):
    @on
    async def publish_request(self, message: PublishRequest) -> ApprovalRequest:
        return ApprovalRequest(name=message.name)

    @on
    async def ask_human(self, message: AskRequest, log: NameLog, ctx: Context) -> Finished:
        log.names.append(message.name)
        try:
            return Finished(name=(await ctx.ask(ApprovalRequest(name=message.name), Approval)).name)
        except Failed as error:
            return Finished(name=error.failure.reason)

    @on
    async def start_timer(self, message: StartTimer, ctx: Context) -> None:
        ctx.publish(TimerFired(name=message.name), delay=5_000)

    @on
    async def finish_run(self, message: Approval | TimerFired, log: NameLog) -> Finished:
        log.names.append(message.name)
        return Finished(name=message.name)


def build_app(timeout=None, agent_name="approver"):
    human = Human(ApprovalRequest, Approval, timeout=timeout)
    return App("approvals", ApprovalAgent.options(name=agent_name), human, outputs=[Finished])


@pytest.fixture(autouse=True)
def passivate_immediately(monkeypatch):
    monkeypatch.setattr(passivation, "MAX_RESIDENT_WAITING_RUNS", 0)
    monkeypatch.setattr(timers, "MAX_UNSUSPENDED_RUNS", 0)


def find_resident_runs(runs):
    run_ids = {run.id for run in runs}
    run_states = (instance for instance in gc.get_objects() if type(instance) is RunState)
    return [state for state in run_states if state.id in run_ids and state.is_live and not state.is_evicted]


@asynccontextmanager
async def start_with_passivated_runs(app, *messages, crash_broker):
    async with testing.start(app) as system:
        runs = [await system.publish(message, message.name) for message in messages]
        await system.settle()
        if crash_broker:
            await system.crash("broker")
            await system.settle()
        assert not find_resident_runs(runs)
        yield system, runs


with_and_without_crash = pytest.mark.parametrize("crash_broker", [False, True])


@with_and_without_crash
async def test_human_requests_are_listed_answered_and_cancelled(crash_broker):
    messages = PublishRequest(name="a"), AskRequest(name="b"), AskRequest(name="c")
    async with start_with_passivated_runs(build_app(), *messages, crash_broker=crash_broker) as (system, runs):
        requests = await system.requests(ApprovalRequest)
        assert [(request.run, request.message.name) for request in requests] == [(run.id, run.session) for run in runs]
        assert await system.requests(ApprovalRequest, "b") == requests[1:2]
        assert any("a human has to answer" in line for line in await runs[0].waits_for())

        results = asyncio.gather(*(run.result(check=False) for run in runs))
        await system.settle()
        assert not find_resident_runs(runs)
        for request in requests[:2]:
            await system.answer(request.id, Approval(name="granted"))
        await runs[2].cancel()
        outcomes = [result.output or result.status for result in await results]
        assert outcomes == [Finished(name="granted"), Finished(name="granted"), "cancelled"]
        assert await system.requests() == []


@with_and_without_crash
async def test_timers_fire_and_requests_expire(crash_broker):
    app, messages = build_app(timeout=9_000), (StartTimer(name="a"), AskRequest(name="b"))
    async with start_with_passivated_runs(app, *messages, crash_broker=crash_broker) as (system, runs):
        await system.advance(4_000)
        assert [await run.status() for run in runs] == ["waiting", "waiting"]
        await system.advance(2_000)
        assert [await run.status() for run in runs] == ["done", "waiting"]
        await system.advance(4_000)
        assert [(await run.result()).output.name for run in runs] == ["a", "expired"]


async def test_simultaneous_timers_beyond_the_tick_limit_activate_each_run_once(monkeypatch):
    monkeypatch.setattr(timers, "_MAX_TIMERS_PER_TICK", 2)
    activate_run, activated_ids = passivation.PassivationManager.activate_run, []

    def record_activation(manager, run_id):
        assert run_id not in activated_ids
        activated_ids.append(run_id)
        return activate_run(manager, run_id)

    monkeypatch.setattr(passivation.PassivationManager, "activate_run", record_activation)
    async with testing.start(build_app()) as system:
        runs = await asyncio.gather(*(system.publish(StartTimer(name=name), name) for name in "abcdefg"))
        await system.settle()
        assert not find_resident_runs(runs)
        await system.advance(6_000)
        assert [(await run.result()).output.name for run in runs] == list("abcdefg")
    assert sorted(activated_ids) == sorted(run.id for run in runs)


@with_and_without_crash
async def test_later_run_in_session_queues_behind_passivated_turn(crash_broker):
    message = AskRequest(name="first")
    async with start_with_passivated_runs(build_app(), message, crash_broker=crash_broker) as (system, _):
        later_run = await system.publish(TimerFired(name="second"), "first")
        await system.settle()
        assert await later_run.status() == "waiting"
        (request,) = await system.requests()
        await system.answer(request.id, Approval(name="granted"))
        await later_run.result()
        assert await system.state(ApprovalAgent, "first", NameLog) == NameLog(names=["first", "second"])


async def test_changed_plan_applies_to_passivated_runs(tmp_path):
    async with testing.start(build_app(), journal=tmp_path) as system:
        run_id = (await system.publish(AskRequest(name="a"))).id
        await system.settle()
    with pytest.raises(WiringError, match="'approver'"):
        async with testing.start(build_app(agent_name="renamed"), journal=tmp_path):
            pass
    async with testing.start(build_app(timeout=60), journal=tmp_path) as system:
        await system.advance(100)
        assert (await (await system.get(run_id)).result()).output == Finished(name="expired")


@pytest.mark.slow
@pytest.mark.timeout(3 * SEED_COUNT)
def test_simulation_invariants_hold_when_every_waiting_run_is_passivated(monkeypatch):
    check_recovery_matches, passivated_ids = state_invariants.check_recovery_matches, set()

    def check_resident_runs(simulator, projection, journal):
        contexts = (shard_journal.broker_context for shard_journal in simulator.journals)
        (passivated_runs,) = (
            context.passivation.runs for context in contexts if context and context.projection is projection
        )
        passivated_ids.update(passivated_runs)
        resident_records = (record for record in journal.iter_live_records() if record.run not in passivated_runs)
        resident_journal = SimpleNamespace(iter_live_records=lambda: resident_records, location=journal.location)
        check_recovery_matches(simulator, projection, resident_journal)

    monkeypatch.setattr(state_invariants, "check_recovery_matches", check_resident_runs)
    # That check looks for timers and human requests in the projection, which has none of a passivated run.
    monkeypatch.setattr(state_invariants, "check_waits", lambda *_: None)
    for seed in range(SEED_COUNT // 4):
        simulate(seed)
    assert passivated_ids
