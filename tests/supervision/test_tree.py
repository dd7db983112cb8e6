"""The supervision tree in one process, with real brokers and replicas."""

import asyncio
import contextlib
import itertools
import logging

import pytest

from raybus.actors.agents.agent import Agent
from raybus.actors.agents.handlers import on
from raybus.actors.async_utils import cancel_and_wait
from raybus.actors.client.broker_client import BrokerClient
from raybus.actors.clock import Clock
from raybus.actors.errors import JournalUnavailable, NotFound, RaybusError, SystemStopped, WiringError
from raybus.actors.journal.sqlite.writer import create_memory_journal
from raybus.actors.messages import Message, State
from raybus.actors.protocol.wire import StartRun
from raybus.supervision.controller import autoscaler
from raybus.supervision.controller.in_process import run_in_process
from raybus.supervision.specs.application import AppSpec
from raybus.supervision.specs.supervisor import Supervisor
from raybus.supervision.tree.health_monitor import HealthMonitor, SupervisorEnvironment
from raybus.supervision.tree.lifecycle import HealthStatus, ProcessStatus
from raybus.supervision.tree.services import BrokerService, ReplicaService
from raybus.supervision.tree.topology import ChildId
from tests.support.polling import wait_until


class Ping(Message):
    pass


class Increment(Message):
    pass


class CounterState(State):
    count: int = 0


class RecordingAgent(Agent):
    """Appends `+name` on start and `-name` on stop to `lifecycle_log`. Its first `failure_count` starts raise."""

    def __init__(self, name, lifecycle_log, failure_count=0):
        self.name, self.lifecycle_log, self.failure_count = name, lifecycle_log, failure_count

    async def start(self):
        self.lifecycle_log.append(f"+{self.name}")
        if self.lifecycle_log.count(f"+{self.name}") <= self.failure_count:
            raise ConnectionError("database unavailable")

    async def stop(self):
        self.lifecycle_log.append(f"-{self.name}")

    @on
    async def handle_ping(self, ping: Ping) -> None:
        pass


class BlockingAgent(Agent):
    """Adds an item to `started_turns` when a turn starts, and blocks the turn until `unblock_event` is set."""

    def __init__(self, started_turns, unblock_event):
        self.started_turns, self.unblock_event = started_turns, unblock_event

    @on
    async def handle_increment(self, increment: Increment, counter: CounterState) -> None:
        self.started_turns.put_nowait(None)
        await self.unblock_event.wait()
        counter.count += 1


class AcceleratedClock(Clock):
    def call_later(self, seconds, callback):
        return super().call_later(seconds / 1_000, callback)


@pytest.fixture
def lifecycle_log():
    return []


@pytest.fixture
def make_agent(lifecycle_log):
    def make_agent(name, failure_count=0, **options):
        return RecordingAgent.options(name=name, **options).bind(name, lifecycle_log, failure_count)

    return make_agent


@pytest.fixture
async def journal():
    journal = create_memory_journal()
    yield journal
    await journal.close()


@pytest.fixture
def start_app(journal):
    @contextlib.asynccontextmanager
    async def start_app(*children, **options):
        async with run_in_process(AppSpec.create("app", *children, **options), [journal], Clock()) as app:
            client, run_numbers = BrokerClient(app.connect_to_broker, 1, Clock()), itertools.count()

            def start_run(topic, session=None):
                request = StartRun(0, f"run{next(run_numbers)}", topic, b"{}", True, True, session)
                return asyncio.create_task(client.request(0, request))

            app.start_run = start_run
            try:
                yield app
            finally:
                await client.close()

    return start_app


async def get_restart_counts(app):
    return {replica.name: replica.restarts for replica in await app.list_replicas()}


async def test_children_start_in_order_and_stop_in_reverse(start_app, make_agent, lifecycle_log):
    inner = Supervisor("inner", make_agent("b"), make_agent("c"))
    async with start_app(make_agent("a"), inner, make_agent("d")) as app:
        assert lifecycle_log == ["+a", "+b", "+c", "+d"]
        tree = await app.get_tree()
        assert [(node.kind, node.name, node.status) for node in tree.children] == [
            ("broker", "broker", "running"),
            ("agent", "a", "running"),
            ("supervisor", "inner", "running"),
            ("agent", "d", "running"),
        ]
    assert lifecycle_log[4:] == ["-d", "-c", "-b", "-a"]


@pytest.mark.parametrize(
    ("strategy", "crashed_name", "expected_log"),
    [
        ("one_for_one", "a", "+a"),
        ("one_for_one", "b", "+b"),
        ("one_for_one", "c", "+c"),
        ("one_for_all", "a", "-c -b +a +b +c"),
        ("one_for_all", "b", "-c -a +a +b +c"),
        ("one_for_all", "c", "-b -a +a +b +c"),
        ("rest_for_one", "a", "-c -b +a +b +c"),
        ("rest_for_one", "b", "-c +b +c"),
        ("rest_for_one", "c", "+c"),
    ],
)
@pytest.mark.parametrize("is_escalated", [False, True])
async def test_strategy_restarts_selected_siblings_in_order(
    start_app, make_agent, lifecycle_log, strategy, crashed_name, expected_log, is_escalated
):
    children = [make_agent(name) for name in "abc"]
    if is_escalated:
        children = [Supervisor(f"parent_{child.name}", child, max_restarts=0) for child in children]
    async with start_app(*children, strategy=strategy) as app:
        lifecycle_log.clear()
        await app.crash(crashed_name, counted=True)
        assert " ".join(lifecycle_log) == expected_log
        assert await get_restart_counts(app) == {name: int(f"+{name}" in expected_log) for name in "abc"}
        counted = [(restart.child, restart.supervisor) for restart in await app.list_restarts() if restart.counted]
        assert counted == [(f"parent_{crashed_name}" if is_escalated else crashed_name, "app")]
        assert (await app.start_run("ping")).status == "done"


async def test_escalation_restarts_the_subtree_and_finally_stops_the_app(start_app, make_agent, lifecycle_log):
    inner = Supervisor("inner", make_agent("a"), make_agent("b"), max_restarts=1)
    async with start_app(inner, make_agent("c"), max_restarts=1) as app:
        lifecycle_log.clear()
        for _ in range(3):
            await app.crash("a", counted=True)
        assert lifecycle_log == ["+a", "-b", "+a", "+b", "+a"]
        with pytest.raises(SystemStopped, match=r"'app' stopped.*max_restarts=1.*'inner' stopped.*'a' failed"):
            await app.crash("a", counted=True)
        assert isinstance(await app.wait_for_failure(), SystemStopped)
    assert lifecycle_log[5:] == ["-b", "-c"]


@pytest.mark.parametrize("crashed_name", ["inner", "root", "broker"])
async def test_supervisor_or_broker_crash_restarts_no_agent(start_app, make_agent, lifecycle_log, crashed_name):
    inner = Supervisor("inner", make_agent("a"), make_agent("b"), strategy="one_for_all")
    async with start_app(inner, make_agent("c"), strategy="one_for_all") as app:
        await app.crash(crashed_name)
        assert lifecycle_log == ["+a", "+b", "+c"]
        assert (await app.start_run("ping")).status == "done"
        await app.crash("a")
        assert lifecycle_log[3:] == ["-b", "+a", "+b"]


async def test_child_that_crashes_with_its_supervisors_is_restarted(start_app, make_agent, lifecycle_log):
    async with start_app(Supervisor("inner", make_agent("a"), make_agent("b"))) as app:
        await asyncio.gather(*map(app.crash, ("root", "inner", "broker", "a")))
        assert lifecycle_log == ["+a", "+b", "+a"]
        assert (await app.start_run("ping")).status == "done"


@pytest.mark.parametrize(("crashed_name", "service_type"), [("a", ReplicaService), ("broker", BrokerService)])
async def test_running_child_with_unreported_start_is_stopped_gracefully(
    start_app, make_agent, monkeypatch, crashed_name, service_type
):
    original_start, original_stop, stopped_services = HealthMonitor.start_process, service_type.stop, []

    async def start_without_returning(monitor):
        await original_start(monitor)
        await asyncio.Event().wait()

    async def record_stop(service, grace_period):
        stopped_services.append(service)
        await original_stop(service, grace_period)

    async with start_app(make_agent("a")) as app:
        monkeypatch.setattr(HealthMonitor, "start_process", start_without_returning)
        monkeypatch.setattr(service_type, "stop", record_stop)
        crash_task = asyncio.create_task(app.crash(crashed_name))
        await wait_until(app.list_restarts)
        await app.start_run("ping")
        await cancel_and_wait(crash_task)
    assert len(stopped_services) == 1


async def test_one_replica_restarts_without_the_others(start_app, make_agent):
    async with start_app(make_agent("a", replicas=3)) as app:
        await app.crash("a", index=1)
        assert [replica.restarts for replica in await app.list_replicas()] == [0, 1, 0]
        with pytest.raises(NotFound, match="'unknown'"):
            await app.crash("unknown")


async def test_failed_start_is_retried(start_app, make_agent, lifecycle_log):
    async with start_app(make_agent("a", failure_count=2), make_agent("b"), strategy="one_for_all") as app:
        assert lifecycle_log == ["+a", "+a", "+a", "+b"]
        restarts = await app.list_restarts()
        assert [(info.counted, "database unavailable" in info.cause) for info in restarts] == [(True, True)] * 2


async def test_permanent_start_failure_reports_its_traceback_and_leaks_no_task(start_app, make_agent, lifecycle_log):
    initial_tasks = asyncio.all_tasks()
    inner = Supervisor("inner", make_agent("b", failure_count=99), max_restarts=2)
    with pytest.raises(SystemStopped, match=r"(?s)could not start.*Traceback.*ConnectionError: database unavailable"):
        async with start_app(make_agent("a"), inner):
            pass
    assert lifecycle_log == ["+a", "+b", "+b", "+b", "-a"]
    assert asyncio.all_tasks() == initial_tasks


async def test_permanent_start_failure_escalates_despite_high_max_restarts(start_app, make_agent):
    with pytest.raises(SystemStopped, match=r"(?s)failed to start for longer than.*database unavailable"):
        async with start_app(make_agent("a", failure_count=10**9), max_restarts=1_000, within=0.02):
            pass


async def test_broker_wiring_error_is_raised_before_any_agent_starts(start_app, make_agent, lifecycle_log):
    unblock_event = asyncio.Event()
    unblock_event.set()
    async with start_app(BlockingAgent.bind(asyncio.Queue(), unblock_event)) as app:
        await app.start_run("increment", session="ann")
    with pytest.raises(WiringError, match=r"^The journal has .* 'blocking_agent'"):
        async with start_app(make_agent("a")):
            pass
    assert lifecycle_log == []


async def test_broker_restart_during_journal_outage_is_not_counted(start_app, make_agent, journal, monkeypatch):
    async with start_app(make_agent("a"), max_restarts=0) as app:
        original_sync, remaining_failures = journal.sync, iter(range(4))

        async def sync_with_failures():
            if next(remaining_failures, None) is not None:
                raise JournalUnavailable("The disk is full.")
            await original_sync()

        monkeypatch.setattr(journal, "sync", sync_with_failures)
        assert (await app.start_run("ping")).status == "done"
        restarts = await app.list_restarts()
        assert [(restart.cause, restart.counted) for restart in restarts] == [("The disk is full.", False)] * 4


async def test_replica_crash_is_counted_only_without_leases(start_app):
    started_turns, unblock_event = asyncio.Queue(), asyncio.Event()
    async with start_app(BlockingAgent.bind(started_turns, unblock_event)) as app:
        run = app.start_run("increment")
        await started_turns.get()
        await app.crash("blocking_agent", counted=None)
        unblock_event.set()
        assert (await run).status == "done"
        await app.crash("blocking_agent", counted=None)
        assert [restart.counted for restart in await app.list_restarts()] == [False, True]


async def test_restart_on_restart_is_not_counted(start_app):
    class FailingAgent(Agent):
        @on
        async def handle_ping(self, ping: Ping) -> None:
            raise MemoryError("out of GPU memory")

    async with start_app(FailingAgent.options(restart_on=MemoryError), max_restarts=0) as app:
        assert (await app.start_run("ping")).status == "failed"
        await app.wait_until(lambda: app.registry.history.entries)
        [restart] = await app.list_restarts()
        assert "MemoryError" in restart.cause
        assert not restart.counted


async def test_reconfiguration_survives_root_and_broker_crashes(start_app, make_agent):
    unblock_event = asyncio.Event()
    unblock_event.set()
    async with start_app(make_agent("a"), BlockingAgent.bind(asyncio.Queue(), unblock_event)) as app:
        await app.start_run("increment", session="ann")
        await app.add_child(Supervisor("added", make_agent("b")))
        await app.scale_agent("a", 3)
        await app.remove_child("blocking_agent")
        await app.crash("root")
        await app.crash("broker")
        assert [replica.name for replica in await app.list_replicas()] == ["a", "a", "a", "b"]
        assert [agent.name for agent in (await app.get_plan()).agents] == ["a", "b"]
        assert (await app.start_run("ping")).steps == 2
        assert (await app.start_run("increment")).status == "failed"
        await app.remove_child("added")
        assert (await app.start_run("ping")).steps == 1


@pytest.mark.parametrize(
    "reconfigure",
    [lambda app: app.remove_child("blocking_agent"), lambda app: app.scale_agent("blocking_agent", 1)],
    ids=["remove", "scale"],
)
async def test_removed_replica_finishes_its_turn(start_app, reconfigure):
    started_turns, unblock_event = asyncio.Queue(), asyncio.Event()
    async with start_app(BlockingAgent.options(replicas=2, concurrency=1).bind(started_turns, unblock_event)) as app:
        runs = [app.start_run("increment") for _ in range(2)]
        for _ in runs:
            await started_turns.get()
        reconfigure_task = asyncio.create_task(reconfigure(app))
        assert not (await asyncio.wait([reconfigure_task], timeout=0.02))[0]
        unblock_event.set()
        await reconfigure_task
        assert [(await run).status for run in runs] == ["done", "done"]
        assert started_turns.empty()


@pytest.mark.parametrize("is_nested", [False, True])
async def test_failed_add_child_leaves_the_app_unchanged(start_app, make_agent, is_nested):
    async with start_app(make_agent("a"), strategy="one_for_all") as app:
        failing_agent = make_agent("b", failure_count=99)
        with pytest.raises(RaybusError, match="database unavailable"):
            await app.add_child(Supervisor("added", failing_agent) if is_nested else failing_agent)
        assert await get_restart_counts(app) == {"a": 0}
        assert (await app.start_run("ping")).steps == 1
        await app.add_child(make_agent("b"))
        assert (await app.start_run("ping")).steps == 2


async def test_autoscaler_scales_up_and_down_with_the_backlog(start_app, monkeypatch):
    monkeypatch.setattr(autoscaler, "SAMPLE_INTERVAL_SECONDS", 0.001)
    started_turns, unblock_event = asyncio.Queue(), asyncio.Event()
    agent = BlockingAgent.options(replicas=(1, 3), concurrency=1).bind(started_turns, unblock_event)
    async with start_app(agent) as app:
        runs = [app.start_run("increment") for _ in range(9)]
        for _ in range(3):
            await started_turns.get()
        assert len(await app.list_replicas()) == 3
        unblock_event.set()
        assert {(await run).status for run in runs} == {"done"}
        await app.wait_until(lambda: not app.registry.get_process(ChildId("agent", "blocking_agent", 1)))
        assert len(await app.list_replicas()) == 1


async def test_restart_log_is_throttled(start_app, make_agent, caplog):
    with caplog.at_level(logging.WARNING, "raybus"):
        async with start_app(make_agent("a")) as app:
            for _ in range(25):
                await app.crash("a")
    assert caplog.messages == [
        *["Supervisor 'app' restarts 'a': a crash was injected"] * 10,
        "15 more restarts within 10 s (a: 15)",
    ]


async def test_adopted_replica_that_is_frozen_counts_as_running(start_app, make_agent):
    async with start_app(make_agent("a"), make_agent("b"), strategy="one_for_all") as app:
        runner = app.registry.get_process(ChildId("agent", "a")).runner
        runner.start = asyncio.Event().wait  # A frozen process responds to no call.
        await app.crash("root")
        await app.crash("a")
        assert await get_restart_counts(app) == {"a": 1, "b": 1}


class UnresponsiveProcess:
    """A fake `ProcessHandle` that never responds or reports `stalled_seconds`, and its fake `RegistryClient`."""

    def __init__(self, health, stalled_seconds):
        self.health, self.stalled_seconds = health, stalled_seconds
        self.health_check_count = 0
        self.max_checks_reached = asyncio.Event()

    async def poll_status(self):
        if not self.stalled_seconds:
            await asyncio.Event().wait()
        return ProcessStatus(stalled_seconds=self.stalled_seconds)

    async def get_health(self, process_id):
        self.health_check_count += 1
        if self.health_check_count == 50:
            self.max_checks_reached.set()
        return self.health


@pytest.mark.parametrize(
    ("health", "stalled_seconds", "expected"),
    [
        (HealthStatus(is_partitioned=False), 0, ("hang", 21)),
        (HealthStatus(is_partitioned=False, lease_count=1, max_turn_timeout=3), 0, ("hang", 9)),
        (HealthStatus(is_partitioned=False, lease_count=1, max_turn_timeout=3), 4.5, ("hang", 1)),
        (HealthStatus(is_partitioned=False, lease_count=1, max_turn_timeout=3), 3.5, None),
        (HealthStatus(is_partitioned=False, lease_count=1, max_turn_timeout=None), 0, None),
        (
            HealthStatus(is_partitioned=False, lease_count=1, max_turn_timeout=3, seconds_since_last_message=0.5),
            0,
            None,
        ),
        (HealthStatus(is_partitioned=True, lease_count=1, max_turn_timeout=None), 0, ("no_fault", 1)),
    ],
)
async def test_unresponsive_replica_is_terminated_only_after_its_hang_timeout(health, stalled_seconds, expected):
    process = UnresponsiveProcess(health, stalled_seconds)
    environment = SupervisorEnvironment(
        registry=process,
        get_handle=lambda _: process,
        clock=AcceleratedClock(),
        heartbeat_interval=2,
        initial_backoff_seconds=0,
    )
    exit_task = asyncio.create_task(HealthMonitor(environment, ChildId("agent", "a"), "a#1").wait_for_exit())
    max_checks_task = asyncio.create_task(process.max_checks_reached.wait())
    await asyncio.wait([exit_task, max_checks_task], return_when=asyncio.FIRST_COMPLETED)
    actual = (exit_task.result().termination_kind, process.health_check_count) if exit_task.done() else None
    assert actual == expected
    await cancel_and_wait(exit_task, max_checks_task)
