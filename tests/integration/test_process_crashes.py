"""One process of a running app receives SIGKILL."""

import asyncio

import pytest
import pytest_asyncio

from tests.apps import crash_recovery
from tests.apps.crash_recovery import ChangingQuestion, Decision, Finished, Purchase, Survey, wait_for_request
from tests.cluster.test_exit_status import HAS_EXIT_INFO
from tests.support.effect_log import EffectLog
from tests.support.paths import REPOSITORY_ROOT
from tests.support.polling import wait_until
from tests.support.processes import get_running_pids, kill_and_await_restart, run_script

shared_loop = pytest.mark.asyncio(loop_scope="module")


@pytest.fixture(scope="module")
def effects(tmp_path_factory):
    return EffectLog(tmp_path_factory.mktemp("recovery"))


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def system(ray_cluster, effects):
    async with crash_recovery.build_app(effects.directory).start() as system:
        yield system


@shared_loop
async def test_turn_killed_while_awaiting_human_repeats_no_step_or_request(system, effects):
    run = await system.publish(Purchase(name="purchase"))
    request = await wait_for_request(system, run)
    await kill_and_await_restart(system, "upstream")
    assert await system.requests() == [request]
    await system.answer(request.id, Decision(name="yes"))

    assert (await run.result()).outputs == [Finished(name="yes")]
    assert [effects.count(f"purchase.{name}") for name in ("call", "effect", "approved")] == [1, 1, 1]
    assert [event.topic for event in await run.events()].count("approval") == 1


@shared_loop
async def test_second_attempt_with_different_ask_does_not_receive_first_reply(system, effects):
    run = await system.publish(ChangingQuestion(name="changing"))
    await effects.wait_for_count("changing.found")
    await kill_and_await_restart(system, "upstream")
    effects.append("changing.release")

    assert (await run.result()).outputs == [Finished(name="reply to y")]
    assert effects.read_lines("changing.found") == ["reply to x", "reply to y"]


@shared_loop
async def test_join_waits_for_late_input_when_another_producer_is_killed_and_repeated(system, effects):
    async def has_two_inputs():
        return {"soil", "water"} <= {event.topic for event in await run.events()}

    run = await system.publish(Survey(name="survey"))
    await effects.wait_for_count("survey.soil")
    await kill_and_await_restart(system, "upstream")
    effects.append("survey.release")
    await wait_until(has_two_inputs)
    assert (effects.count("survey.soil"), effects.count("survey.join")) == (2, 0)

    effects.append("survey.late")
    assert (await run.result()).outputs == [Finished(name="survey")]
    assert effects.count("survey.join") == 1


@shared_loop
@pytest.mark.parametrize("crash_target", ["upstream", "broker"])
async def test_a_kill_among_ten_thousand_runs_loses_none_and_changes_each_state_once(system, effects, crash_target):
    runs = await crash_recovery.start_deposits(system, effects, crash_target)
    results = asyncio.gather(*(run.result() for run in runs))
    await kill_and_await_restart(system, crash_target)
    effects.append(f"{crash_target}.finish")
    await crash_recovery.check_deposits(system, crash_target, await results)


@shared_loop
@pytest.mark.parametrize("supervisor", ["nested", "recovery"])
async def test_a_killed_supervisor_adopts_its_children_and_restarts_them_afterwards(system, effects, supervisor):
    run = await system.publish(crash_recovery.FirstStage(name=supervisor))
    await effects.wait_for_count(f"{supervisor}.second")
    pids_before = await get_running_pids(system)
    await kill_and_await_restart(system, supervisor)
    assert {**await get_running_pids(system), supervisor: pids_before[supervisor]} == pids_before
    restart = (await system.restarts())[-1]
    expected_cause = "its process was killed by signal SIGKILL" if HAS_EXIT_INFO else "its process died"
    assert (restart.child, restart.cause) == (supervisor, expected_cause)

    effects.append(f"{supervisor}.release")
    await run.result()
    assert effects.count(f"{supervisor}.second") == 1
    await kill_and_await_restart(system, "downstream" if supervisor == "nested" else "upstream")
    assert (await system.run(crash_recovery.FirstStage(name=supervisor))).output == Finished(name=supervisor)


def test_chaos_benchmark_violates_no_invariant(ray_address):
    options = ("--runs", 3_000, "--faults", 8, "--seed", 1, "--untimed")
    process = run_script(
        REPOSITORY_ROOT / "benchmarks/chaos.py", *options, env={"RAY_ADDRESS": ray_address}, timeout=170
    )
    assert process.returncode == 0, process.stdout + process.stderr
    assert "3,000 of 3,000" in process.stdout
