"""The driver and all its Ray processes receive SIGKILL together. Another process then starts on the journal."""

import asyncio
import contextlib
import json
import select

import psutil
import pytest
import pytest_asyncio

from raybus import AlreadyAnswered, JournalError
from tests.apps import crash_recovery
from tests.apps.crash_recovery import Approval, Decision, Downstream, Finished, FirstStage, NumberLog, Upstream
from tests.support.effect_log import EffectLog
from tests.support.processes import get_process_tree, kill_all, spawn_script, wait_until_exited

# The tests that use `ray_cluster` run in one process, so `crash_report` is created once.
pytestmark = [pytest.mark.asyncio(loop_scope="module"), pytest.mark.usefixtures("ray_cluster")]


@pytest.fixture(scope="module")
def effects(tmp_path_factory):
    return EffectLog(tmp_path_factory.mktemp("recovery"))


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def crash_report(effects):
    """The JSON that the killed driver printed, its pid, and the error of a second start while it was alive."""
    with spawn_script(
        "-m", "tests.apps.crash_recovery", effects.directory, env={"RAY_ADDRESS": "local"}, stderr=None
    ) as driver:
        assert select.select([driver.stdout], [], [], 150)[0]
        line = driver.stdout.readline()
        processes = get_process_tree(driver.pid)
        # Suspend all processes first, so that none observes the death of another.
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.suspend()
        try:
            with pytest.raises(JournalError) as raised:
                async with crash_recovery.build_app(effects.directory).start():
                    pass
        finally:
            kill_all(processes)
        await wait_until_exited(processes)
    return {**json.loads(line), "pid": driver.pid, "lock_error": str(raised.value)}


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def system(ray_cluster, effects, crash_report):
    async with crash_recovery.build_app(effects.directory).start() as system:
        await system.publish(FirstStage(name="new"), "new", id="new")
        yield system


async def get_result(system, run_id):
    return await (await system.get(run_id)).result(check=False)


async def test_start_on_locked_journal_reports_lock_owner(crash_report):
    assert (
        f"locked by the app 'recovery' in 'crash_recovery.py', process {crash_report['pid']} "
        in crash_report["lock_error"]
    )


async def test_ten_thousand_runs_all_end_and_change_each_state_once(system, effects, crash_report):
    assert len(await system.runs("running")) >= crash_recovery.SESSION_COUNT
    effects.append("deposits.finish")
    results = await asyncio.gather(*(get_result(system, run_id) for run_id in crash_report["deposits"]))
    await crash_recovery.check_deposits(system, "deposits", results)


@pytest.mark.parametrize("name", ["staged", "new"])
async def test_each_turn_commits_once_in_resumed_run_and_in_run_published_at_startup(system, effects, name):
    effects.append(f"{name}.release")
    result = await get_result(system, name)
    assert (result.outputs, result.steps, effects.count(f"{name}.first")) == ([Finished(name=name)], 2, 1)
    assert [(await system.state(agent, name, NumberLog)).numbers for agent in (Upstream, Downstream)] == [[1], [2]]


async def test_human_request_keeps_its_id_and_its_turn_repeats_no_step(system, effects, crash_report):
    (request,) = await system.requests(Approval, (await system.get("asked")).session)
    assert request.id == crash_report["asked"]
    await system.answer(request.id, Decision(name="yes"))
    assert (await get_result(system, "asked")).outputs == [Finished(name="yes")]
    assert [effects.count(f"asked.{name}") for name in ("call", "effect", "approved")] == [1, 1, 1]


async def test_partial_join_fires_once_after_human_answer(system, effects):
    request = await crash_recovery.wait_for_request(system, await system.get("joined"))
    await system.answer(request.id, Decision(name="signed"))
    result = await get_result(system, "joined")
    assert (result.status, result.outputs) == ("done", [Finished(name="signed")])
    assert (effects.count("joined.draft"), effects.count("joined.join")) == (1, 1)


async def test_accepted_answer_remains_the_only_answer(system, effects, crash_report):
    request, accepted = crash_report["answered"]
    with pytest.raises(AlreadyAnswered):
        await system.answer(request, Decision(name="again"))
    assert (await get_result(system, "answered")).outputs == [Finished(name=accepted)]
    assert effects.read_lines("answered.approved") == [accepted]


async def test_a_cancelled_chain_of_asks_stays_cancelled(system, effects):
    assert (await get_result(system, "cancelled")).status == "cancelled"
    assert await (await system.get("cancelled")).waits_for() == []
    assert effects.count("cancelled.call") == 3
