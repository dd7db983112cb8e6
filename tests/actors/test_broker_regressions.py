"""Minimal reproductions of race conditions and edge cases in the broker."""

import asyncio
import contextlib

import pytest

from raybus import Agent, Context, Failed, Failure, Human, InDoubt, Message, Supervisor, on
from raybus.actors.broker.outbox_relay import OutboxRelay
from raybus.actors.broker.state.connection import PeerState
from raybus.actors.broker.state_machine import BrokerStateMachine
from raybus.actors.journal.sqlite.writer import create_memory_journal
from raybus.actors.protocol import wire
from raybus.actors.protocol.plan import AgentPlan, HandlerPlan, InputPlan, Plan
from raybus.actors.sharding import get_shard
from raybus.supervision.policies.limit_checks import DefaultSupervisionPolicy
from tests.apps.basic import Extra, NumberLog, Out, Ping, Pong, Start
from tests.support.polling import wait_until
from tests.support.systems import create_events, get_failure_reasons, start_system

SHARD_0_SESSION, SHARD_1_SESSION = (
    next(name for name in map(str, range(99)) if get_shard(name, 2) == shard) for shard in range(2)
)
"""A session in each of two shards."""


@pytest.fixture
async def broker():
    journal, agent = create_memory_journal(), AgentPlan("echo", (HandlerPlan("echo", (InputPlan("ping", ("ping",)),)),))
    yield BrokerStateMachine(Plan("test", (agent,)), 0, journal, DefaultSupervisionPolicy(), 0)
    await journal.close()


def send_messages(broker, peer, *messages):
    broker.receive(peer, list(messages))
    broker.advance()


def build_start_request(run_id, is_new_id=True):
    return wire.StartRun(1, run_id, "ping", b"{}", wait=False, is_new_id=is_new_id)


def test_publish_overtaken_by_its_resend_starts_no_second_run(broker):
    old_peer, new_peer, replica = PeerState(), PeerState(), PeerState()
    send_messages(broker, replica, wire.RegisterReplica("echo", "r", 1))
    send_messages(broker, new_peer, build_start_request("run", is_new_id=False))
    send_messages(broker, replica, wire.CompleteTurn(replica.send_buffer.pop().lease, []))
    send_messages(broker, old_peer, build_start_request("run"))
    assert (replica.send_buffer, old_peer.send_buffer) == ([], [wire.SuccessResponse(1)])


def test_late_registration_on_dropped_connection_keeps_new_connection_registered(broker):
    old_peer, new_peer = PeerState(), PeerState()
    send_messages(broker, new_peer, wire.RegisterReplica("echo", "r", 1))
    send_messages(broker, old_peer, wire.RegisterReplica("echo", "r", 1))
    broker.disconnect(old_peer)
    send_messages(broker, PeerState(), build_start_request("run"))
    assert [turn.run for turn in new_peer.send_buffer] == ["run"]


def test_empty_mailbox_retains_no_cancelled_run(broker):
    send_messages(
        broker,
        PeerState(),
        build_start_request("open"),
        build_start_request("cancelled"),
        wire.CancelRun(2, "cancelled"),
    )
    send_messages(broker, PeerState(), wire.RegisterReplica("echo", "r", 1))
    mailbox = broker.context.mailboxes["echo"]
    assert (mailbox.depth, list(mailbox._queue.sole_flow)) == (0, [])


async def test_join_waits_for_part_blocked_by_join_of_another_run():
    gates = create_events()

    class SlowTask(Message): ...

    class Recorder(Agent):
        @on
        async def record(self, ping: Ping, log: NumberLog, ctx: Context) -> Pong:
            if ping.n == 1:
                await ctx.ask(Extra(), Out)
            return Pong(n=ping.n)

    class Splitter(Agent):
        @on
        async def split(self, message: Start) -> tuple[Ping, SlowTask | Pong]:
            return Ping(n=message.n), SlowTask() if message.n == 1 else Pong(n=3)

    class SlowWorker(Agent):
        @on
        async def wait_for_gate(self, _: SlowTask) -> None:
            await gates["queued"].wait()

    class Collector(Agent):
        @on
        async def gather(self, extras: list[Extra]) -> Out:
            return Out()

    class Adder(Agent):
        @on
        async def add_numbers(self, pongs: list[Pong]) -> Out:
            return Out(n=sum(pong.n for pong in pongs))

    async def is_waiting_for(run, text):
        return any(text in description for description in await run.waits_for())

    async with start_system(Recorder, Splitter, SlowWorker, Collector, Adder) as system:
        first_run = await system.publish(Start(n=1), session="s")
        await wait_until(lambda: is_waiting_for(first_run, "rest of its join"))
        run = await system.publish(Start(n=2), session="s")
        await wait_until(lambda: is_waiting_for(run, "waits for recorder"))
        gates["queued"].set()
        assert [out.n for out in (await run.result()).outputs] == [5]


def test_mutually_blocked_joins_of_two_runs_do_not_deadlock():
    def build_agent_plan(name, **handlers):
        plans = (
            HandlerPlan(topic, (InputPlan("m", (topic,), many=many),), ordered=not many)
            for topic, many in handlers.items()
        )
        return AgentPlan(name, tuple(plans))

    agents = build_agent_plan("one", a=False), build_agent_plan("two", b=False), build_agent_plan("join", part=True)
    fan = AgentPlan("fan", (HandlerPlan("fan", (InputPlan("m", ("fan",)),)),))
    journal = create_memory_journal()
    broker, peers = BrokerStateMachine(Plan("test", (*agents, fan)), 0, journal, DefaultSupervisionPolicy(), 0), {}
    for name in ("one", "two", "join", "fan"):
        send_messages(broker, peers.setdefault(name, PeerState()), wire.RegisterReplica(name, name, 10))
    # Each run blocks one session queue while it asks a join, and has another event in the other run's queue.
    for run_id, topics in (("first", "ab"), ("second", "ba")):
        send_messages(
            broker, PeerState(), wire.StartRun(1, run_id, "fan", b"{}", wait=False, is_new_id=True, session="s")
        )
        messages = [wire.OutgoingMessage(topics[0], b"{}"), wire.OutgoingMessage(topics[1], b"{}", delay=1)]
        send_messages(broker, peers["fan"], wire.CompleteTurn(peers["fan"].send_buffer.pop().lease, messages))
    broker.context.now = 2
    broker.advance()
    for name in ("one", "two"):
        assert not peers["join"].send_buffer
        send_messages(
            broker,
            peers[name],
            wire.StartAsk(peers[name].send_buffer.pop().lease, 1, "key", wire.OutgoingMessage("part", b"{}"), ("sum",)),
        )
    journal.db.close()
    assert len(peers["join"].send_buffer) == 1


async def test_retry_resumes_from_failure_that_asker_wrapped():
    charges, is_fixed = [], asyncio.Event()

    class Asker(Agent):
        @on
        async def ask(self, _: Start, ctx: Context) -> Out:
            try:
                return Out(n=(await ctx.ask(Ping(), Pong)).n)
            except Failed as failed:
                raise RuntimeError("The order failed.") from failed

    class Shop(Agent):
        @on
        async def charge(self, _: Ping) -> Extra:
            charges.append(1)
            return Extra()

        @on
        async def ship(self, _: Extra) -> Pong:
            assert is_fixed.is_set()
            return Pong(n=7)

    async with start_system(Asker, Shop) as system:
        run = await system.publish(Start())
        assert get_failure_reasons(await run.result(check=False)) == ["error", "error"]
        is_fixed.set()
        await run.retry()
        result = await run.result()
        assert (result.status, result.output.n, charges, await system.dead_letters()) == ("done", 7, [1], [])


async def test_successful_retry_does_not_rerun_failed_fallback():
    is_fixed = asyncio.Event()

    class Worker(Agent):
        @on
        async def work(self, _: Start) -> Out:
            assert is_fixed.is_set()
            return Out(text="answer")

        @on
        async def handle_failure(self, _: Failure) -> Out:
            assert is_fixed.is_set()
            return Out(text="apology")

    async with start_system(Worker) as system:
        run = await system.publish(Start())
        assert get_failure_reasons(await run.result(check=False)) == ["error", "error"]
        is_fixed.set()
        await run.retry()
        assert [out.text for out in (await run.result()).outputs] == ["answer"]


async def test_poison_message_is_isolated_while_another_shard_has_slow_turn():
    crash_tasks = []

    class Worker(Agent):
        @on
        async def work(self, message: Start) -> Out:
            if message.n:
                crash_tasks.append(asyncio.create_task(system.crash("worker")))
                await asyncio.Event().wait()
            await asyncio.sleep(0.3)
            return Out()

    async with start_system(Worker, shards=2) as system, asyncio.timeout(60):
        results = await asyncio.gather(
            system.run(Start(), SHARD_0_SESSION), system.run(Start(n=1), SHARD_1_SESSION, check=False)
        )
        await asyncio.gather(*crash_tasks)
    assert [get_failure_reasons(result) for result in results] == [[], ["crash"]]
    assert len(crash_tasks) <= 6


async def test_crash_is_not_attributed_to_waiting_turn_in_another_shard():
    crash_tasks = []

    class Worker(Agent):
        @on
        async def work(self, message: Start, ctx: Context) -> Out:
            if message.n:
                crash_tasks.append(asyncio.create_task(system.crash("worker")))
                await asyncio.Event().wait()
            return Out(n=(await ctx.ask(Ping(), Pong)).n)

    async with start_system(Worker, Human(Ping, Pong), shards=2) as system:
        waiting_run = await system.publish(Start(), SHARD_0_SESSION)
        await system.settle()
        assert get_failure_reasons(await system.run(Start(n=1), SHARD_1_SESSION, check=False)) == ["crash"]
        await asyncio.gather(*crash_tasks)
        (request,) = await system.requests(Ping)
        await system.answer(request.id, Pong(n=4))
        assert (await waiting_run.result()).output.n == 4


async def test_child_is_restarted_after_supervisor_dies_while_stopping_it():
    gates, starts = create_events(), []

    class First(Agent):
        @on
        async def work(self, _: Ping) -> None: ...

    class Second(Agent):
        async def start(self):
            starts.append(1)

        async def stop(self):
            gates["stopping"].set()
            await gates["may_stop"].wait()

        @on
        async def work(self, _: Start) -> Out:
            return Out()

    async with start_system(Supervisor("team", First, Second, strategy="one_for_all")) as system:
        deployment = system._deployment
        (team,) = (child_id for child_id in deployment.registry.topology if child_id.name == "team")
        crash_task = asyncio.create_task(system.crash("first"))
        await gates["stopping"].wait()
        await deployment.environment.get_handle(deployment.registry.get_process(team).id).kill("it was killed")
        gates["may_stop"].set()
        async with asyncio.timeout(60):
            await crash_task
            await system.run(Start())
    assert len(starts) == 2


async def test_turn_waiting_for_human_survives_repeated_crashes():
    class Worker(Agent):
        @on
        async def work(self, _: Start, ctx: Context) -> Out:
            return Out(n=(await ctx.ask(Ping(), Pong)).n)

    async with start_system(Worker, Human(Ping, Pong)) as system:
        run = await system.publish(Start())
        for _ in range(5):
            await system.settle()
            await system.crash("worker")
        (request,) = await system.requests(Ping)
        await system.answer(request.id, Pong(n=4))
        assert (await run.result()).output.n == 4


async def test_retry_repeats_no_turn_of_ask_aborted_after_failure():
    charges, gates = [], create_events()

    class Asker(Agent):
        @on
        async def ask(self, _: Start, ctx: Context) -> Out:
            ask_task = asyncio.create_task(ctx.ask(Ping(), Pong))
            await gates["fallback_ran"].wait()
            assert gates["is_fixed"].is_set()
            return Out(n=(await ask_task).n)

    class Shop(Agent):
        @on
        async def charge(self, _: Ping) -> Extra:
            charges.append(1)
            return Extra()

        @on
        async def ship(self, _: Extra) -> Pong:
            assert gates["is_fixed"].is_set()
            return Pong(n=7)

        @on("error.extra")
        async def remind(self, _: Failure, ctx: Context) -> None:
            ctx.publish(Out(text="sorry"), delay=3600)

    async with start_system(Asker, Shop) as system:
        run = await system.publish(Start())

        async def is_reminder_scheduled():
            return any("timer" in description for description in await run.waits_for())

        await wait_until(is_reminder_scheduled)
        gates["fallback_ran"].set()
        await run.result(check=False)
        gates["is_fixed"].set()
        await run.retry()
        await system.advance(3600)
        await run.result()
    assert charges == [1]


async def test_spawned_run_is_retained_until_parent_records_its_start(monkeypatch):
    started_run_ids, relayed_turns = [], []
    forward_message = OutboxRelay._forward_message

    async def drop_first_report(relay, turn):
        relayed_turns.append(turn)
        await (forward_message(relay, turn) if len(relayed_turns) > 1 else relay._start_child_run(turn))

    class Worker(Agent):
        @on
        async def spawn(self, _: Start, ctx: Context) -> None:
            ctx.publish(Ping(), session=SHARD_1_SESSION)

        @on
        async def record_start(self, _: Ping, ctx: Context) -> None:
            started_run_ids.append(ctx.run)

    monkeypatch.setattr(OutboxRelay, "_forward_message", drop_first_report)
    async with start_system(Worker, shards=2, keep=60) as system:
        parent = await system.publish(Start(), SHARD_0_SESSION)
        await wait_until(lambda: started_run_ids)
        await system.advance(120)
        await system.crash("broker")
        await parent.result()
        await system.settle()
        assert (len(relayed_turns), len(started_run_ids)) == (2, 1)
        await system.advance(120)
        assert await system.runs() == []


@pytest.mark.parametrize("error_type", [GeneratorExit, SystemExit, asyncio.CancelledError, BaseException])
@pytest.mark.parametrize("message_type", [Start, Ping, Pong])
async def test_handler_raising_base_exception_fails_immediately(error_type, message_type):
    def raise_error():
        raise error_type

    class Worker(Agent):
        @on
        async def raise_on_loop(self, _: Start) -> None:
            raise_error()

        @on
        def raise_in_thread(self, _: Ping) -> None:
            raise_error()

        @on
        async def raise_in_step(self, _: Pong, ctx: Context) -> None:
            await ctx.step("raise_error", raise_error)

    async with start_system(Worker) as system, asyncio.timeout(5):
        results = await asyncio.gather(*(system.run(message_type(), check=False) for _ in range(2)))
    assert [get_failure_reasons(result) for result in results] == [["error"]] * 2
    assert error_type.__name__ in results[0].errors[0].detail


@pytest.mark.parametrize(
    ("caught_types", "step_name", "expected_charge_count"), [((InDoubt,), "charge", 1), ((), "charge again", 2)]
)
async def test_once_stays_in_doubt_on_retry_until_caught_or_renamed(caught_types, step_name, expected_charge_count):
    charges, handler_config = [], {"caught_types": (), "step_name": "charge"}

    async def charge() -> None:
        charges.append(1)
        if len(charges) == 1:
            raise ConnectionError

    class Worker(Agent):
        @on
        async def order(self, _: Start, ctx: Context) -> None:
            with contextlib.suppress(*handler_config["caught_types"]):
                await ctx.once(handler_config["step_name"], charge)

    async with start_system(Worker) as system:
        run = await system.publish(Start())
        await run.result(check=False)
        await run.retry()
        (failure,) = (await run.result(check=False)).errors
        assert (failure.reason, "catch InDoubt" in failure.detail) == ("in_doubt", True)
        handler_config.update(caught_types=caught_types, step_name=step_name)
        await run.retry()
        assert ((await run.result()).status, len(charges)) == ("done", expected_charge_count)
