"""`if_busy` queues a run behind its session's open runs, interrupts them, or is rejected."""

import asyncio

import httpx
import pytest
from click.testing import CliRunner

from raybus import Agent, App, Context, Human, Message, Overloaded, State, on, testing
from raybus.actors.broker.state import passivation
from raybus.cli.app_commands import run_messages
from raybus.web import gateway
from tests.support.polling import wait_until
from tests.support.systems import create_events


class Say(Message):
    text: str


class Said(Message):
    texts: list[str]


class Confirm(Message):
    pass


class Confirmed(Message):
    pass


class Transcript(State):
    texts: list[str] = []


def build_app(events, log, **options):
    async def pay() -> str:
        events["paying"].set()
        await events["may pay"].wait()
        log.append("paid")
        return "receipt 7"

    class Chat(Agent):
        @on
        async def reply(self, say: Say, transcript: Transcript, ctx: Context) -> Said:
            log.append(say.text)
            transcript.texts.append(say.text)
            if say.text == "pay":
                await ctx.once("pay", pay)
            elif say.text == "confirm":
                await ctx.ask(Confirm(), Confirmed)
            elif say.text.startswith("slow"):
                events[say.text].set()
                await events["release"].wait()
            return Said(texts=transcript.texts)

    return App("support", Chat.options(**options), Human(Confirm, Confirmed), outputs=[Said])


async def test_interrupt_cancels_the_open_runs_of_only_its_session():
    events, log = create_events(), []
    async with testing.start(build_app(events, log)) as system:
        running = await system.publish(Say(text="slow 1"), "ada")
        queued = await system.publish(Say(text="queued"), "ada")
        other = await system.publish(Say(text="slow 2"), "bob")
        await events["slow 1"].wait()
        result = await system.run(Say(text="stop"), "ada", if_busy="interrupt")
        assert result.one(Said).texts == ["stop"]
        assert [await run.status() for run in (running, queued, other)] == ["cancelled", "cancelled", "running"]
        assert "queued" not in log


async def test_reject_raises_only_while_the_session_has_an_open_run():
    events = create_events()
    async with testing.start(build_app(events, [])) as system:
        first = await system.publish(Say(text="slow"), "ada", if_busy="reject")
        with pytest.raises(Overloaded, match='if_busy is "reject"'):
            await system.run(Say(text="second"), "ada", if_busy="reject")
        await system.run(Say(text="anonymous"), if_busy="reject")
        events["release"].set()
        await first.result()
        assert (await system.run(Say(text="third"), "ada", if_busy="reject")).one(Said).texts == ["slow", "third"]
        assert len(await system.runs(session="ada")) == 2


async def test_one_of_concurrent_rejecting_publishes_is_accepted():
    async with testing.start(build_app(create_events(), [])) as system:
        publishes = (system.publish(Say(text=f"slow {index}"), "ada", if_busy="reject") for index in range(20))
        outcomes = await asyncio.gather(*publishes, return_exceptions=True)
        assert sum(isinstance(outcome, Overloaded) for outcome in outcomes) == 19


@pytest.mark.parametrize("if_busy", ["interrupt", "reject"])
async def test_resent_publish_affects_no_run_even_after_a_broker_crash(if_busy):
    async with testing.start(build_app(create_events(), [])) as system:
        first = await system.publish(Say(text="slow"), "ada", id="m1", if_busy=if_busy)
        later = await system.publish(Say(text="later"), "ada")
        await system.crash("broker")
        assert (await system.publish(Say(text="slow"), "ada", id="m1", if_busy=if_busy)).id == first.id
        assert [await first.status(), await later.status()] == ["running", "running"]


async def test_waiting_run_is_busy_when_passivated_and_after_a_broker_crash(monkeypatch):
    monkeypatch.setattr(passivation, "MAX_RESIDENT_WAITING_RUNS", 0)
    async with testing.start(build_app(create_events(), [])) as system:
        waiting = await system.publish(Say(text="confirm"), "ada")
        await system.settle()
        await system.advance(3600)
        await system.crash("broker")
        with pytest.raises(Overloaded):
            await system.publish(Say(text="hello"), "ada", if_busy="reject")
        assert (await system.run(Say(text="stop"), "ada", if_busy="interrupt")).one(Said).texts == ["stop"]
        assert await waiting.status() == "cancelled"
        assert await system.requests() == []


@pytest.mark.parametrize("crashes_broker", [False, True])
async def test_running_once_finishes_and_is_recorded_before_the_interrupting_turn(crashes_broker):
    events, log = create_events(), []
    async with testing.start(build_app(events, log)) as system:
        paying = await system.publish(Say(text="pay"), "ada")
        await events["paying"].wait()
        interrupting = await system.publish(Say(text="stop"), "ada", if_busy="interrupt")
        assert await paying.status() == "cancelled"
        if crashes_broker:
            await system.crash("broker")
        await system.run(Say(text="other"), "bob")
        events["may pay"].set()
        assert (await interrupting.result()).one(Said).texts == ["stop"]
        assert log == ["pay", "other", "paid", "stop"]
        assert [(step.name, step.result) for step in await paying.list_steps()] == [("pay", "receipt 7")]
        assert (await paying.result(check=False)).steps == 1


async def test_interrupt_is_not_blocked_by_its_sessions_backlog(monkeypatch):
    monkeypatch.setattr("raybus.actors.broker.state.session_queues.MAX_SESSION_BACKLOG", 1)
    async with testing.start(build_app(create_events(), [])) as system:
        await system.publish(Say(text="slow"), "ada")
        await system.publish(Say(text="queued"), "ada")
        blocked = asyncio.create_task(system.run(Say(text="blocked"), "ada", check=False))
        await asyncio.sleep(0)
        with pytest.raises(Overloaded, match="if_busy"):
            await system.publish(Say(text="rejected"), "ada", if_busy="reject")
        assert (await system.run(Say(text="stop"), "ada", if_busy="interrupt")).one(Said).texts == ["stop"]
        assert (await blocked).status == "cancelled"


async def test_gateway_takes_if_busy():
    async with testing.start(build_app(create_events(), [])) as system:
        run = await system.publish(Say(text="slow"), "ada")
        async with httpx.AsyncClient(
            transport=httpx.ASGITransport(gateway(system)), base_url="http://127.0.0.1"
        ) as http:
            responses = [
                await http.post(f"/topics/say?session=ada&wait=30&if_busy={if_busy}", json={"text": "stop"})
                for if_busy in ("drop", "reject", "interrupt")
            ]
        assert [response.status_code for response in responses] == [422, 429, 200]
        assert await run.status() == "cancelled"


def test_command_line_interrupts_a_run_from_an_earlier_start(tmp_path, monkeypatch):
    app = build_app(create_events(), [])

    async def leave_run_waiting():
        async with testing.start(app, journal=tmp_path) as system:
            await system.publish(Say(text="confirm"), "ada")
            await system.settle()

    def run_command(if_busy):
        arguments = ["app.py", '{"text": "stop"}', "--topic", "say", "--session", "ada", "--if-busy", if_busy]
        return CliRunner().invoke(run_messages, arguments)

    asyncio.run(leave_run_waiting())
    monkeypatch.setattr("raybus.cli.app_loader.load_app", lambda _: app)
    monkeypatch.setattr(App, "start", lambda *_, **__: testing.start(app, journal=tmp_path))
    assert isinstance(run_command("reject").exception, Overloaded)
    assert '"texts":["stop"]' in run_command("interrupt").stdout


async def test_invalid_publish_interrupts_nothing():
    events = create_events()
    async with testing.start(build_app(events, [])) as system:
        run = await system.publish(Say(text="slow"), "ada", id="m1")
        with pytest.raises(ValueError, match="Did you mean 'interrupt'"):
            await system.publish(Say(text="stop"), "ada", if_busy="interupt")
        with pytest.raises(ValueError, match="m1"):
            await system.publish(Say(text="stop"), "ada", id="m1", if_busy="interrupt")
        await wait_until(events["slow"].is_set)
        assert await run.status() == "running"
