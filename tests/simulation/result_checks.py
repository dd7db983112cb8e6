"""Runs a seed without and with faults, and checks the results of its runs."""

import logging
from collections import Counter
from typing import NamedTuple

from tests.simulation.agents import MAX_HOPS
from tests.simulation.budgets import BudgetSimulator
from tests.simulation.busy_sessions import BusySessionSimulator
from tests.simulation.payments import SCRIPTED_ERROR
from tests.simulation.reference_model import TERMINAL_STATUSES, decode_json
from tests.simulation.scenario import PAYMENT_SHARE, RATE, STATEFUL_AGENTS, Scenario
from tests.simulation.simulator import Simulator
from tests.simulation.virtual_time import InvariantViolationError

_CRASH_LIMIT = 3
_SEEDS_PER_BUDGET_SIMULATION = 25
_SEEDS_PER_BUSY_SESSION_SIMULATION = 12
_TIMING_DEPENDENT_REASONS = {"in_doubt", "deadlock", "overflow"}
"""These failures depend on the timing of faults, or on concurrent runs."""


class SeedReport(NamedTuple):
    covered_features: set
    digest: str
    """A hash of every durable record's type, run and time."""
    inspection_count: int
    compared_count: int


def simulate(seed, payment_share=PAYMENT_SHARE):
    """Run a seed without faults and then with them. Raises `InvariantViolationError`."""
    logging.disable()
    try:
        scenario = Scenario(seed, payment_share)
        fault_free = _run_and_check(Simulator(scenario))
        faulty = _run_and_check(Simulator(scenario, fault_free.faults.record_count))
        if seed % _SEEDS_PER_BUDGET_SIMULATION == 0:
            faulty.covered_features |= BudgetSimulator.run_seed(seed)
        if seed % _SEEDS_PER_BUSY_SESSION_SIMULATION == 1:
            faulty.covered_features |= BusySessionSimulator.run_seed(seed)
    finally:
        logging.disable(logging.NOTSET)
    deterministic_jobs = [
        job for job in scenario.jobs if _is_deterministic(fault_free, job) and _is_deterministic(faulty, job)
    ]
    for job in deterministic_jobs:
        expected, actual = _summarize_result(fault_free, job), _summarize_result(faulty, job)
        _require(expected == actual, "faults changed a deterministic job's result:", job.entry.id, expected, actual)
    covered_features = faulty.covered_features | {f"shards: {scenario.shards}"}
    return SeedReport(
        covered_features, faulty.model.digest.hexdigest(), faulty.inspection_count, len(deterministic_jobs)
    )


def _require(condition, message, *details):
    if not condition:
        raise InvariantViolationError(" ".join([message, *map(repr, details)]))


def _run_and_check(simulator):
    try:
        simulator.run()
        for run in simulator.model.runs.values():
            _check_run(simulator, run)
        for job in simulator.scenario.jobs:
            _check_job(simulator, job)
        permit_times = simulator.model.rate_permit_times.values()
        for times in (permit_times, simulator.throttle_times * simulator.faults.is_fault_free):
            times = sorted(times)
            window_lengths = [last - first for first, last in zip(times, times[RATE[0] :], strict=False)]
            _require(min(window_lengths, default=RATE[1]) > RATE[1] - 1e-5, "a rate was exceeded:", times)
    except InvariantViolationError as violation:
        raise InvariantViolationError(
            f"{'without' if simulator.faults.is_fault_free else 'with'} faults, {violation}"
        ) from None
    return simulator


def _get_job_runs(simulator, job):
    return [run for run in simulator.model.runs.values() if run.node.job is job]


def _check_run(simulator, run):
    _require(run.status in TERMINAL_STATUSES and not run.is_live, "a run did not end:", run.id)
    dead_letter_ids = {
        dead_letter_id for dead_letter_id, dead_letter in run.dead_letters.items() if not dead_letter.is_observer
    }
    expected_status = "failed" if dead_letter_ids - run.handled else "degraded" if dead_letter_ids else "done"
    is_cancelled = run.status == "cancelled" and run.node.job.cancel_delay is not None
    _require(
        run.status == expected_status or is_cancelled,
        "a run has the wrong status:",
        run.id,
        run.status,
        expected_status,
    )
    for failure in run.failures:
        simulator.covered_features.add(f"failure: {failure['reason']}")
        _require(
            _is_failure_expected(simulator, run, failure),
            "a failure has no cause:",
            run.id,
            failure,
            run.node.job.program,
        )
    child_run_counts = simulator.model.count_child_runs()
    for parent in {event.parent for event in run.events.values() if "@outbox.send" in event.to}:
        sends = [delivery for delivery in run.deliveries.values() if delivery.handler == "@outbox.send"]
        outcomes = [delivery.outcome for delivery in sends if delivery.events[0].parent == parent]
        min_count, max_count = outcomes.count("committed"), len(outcomes) - outcomes.count("dead")
        _require(
            min_count <= child_run_counts[f"{run.id}/{parent}"] <= max_count,
            "a spawn was lost or repeated:",
            run.id,
            parent,
        )
    repeat_counts = Counter(
        delivery.events[0].payload for delivery in run.deliveries.values() if delivery.handler.endswith(".peek")
    )
    _require(max(repeat_counts.values(), default=0) <= 3, "max_repeats was exceeded:", run.id, repeat_counts)


def _is_failure_expected(simulator, run, failure):
    """Return whether the script or an injected fault explains `failure`."""
    reason, job, payload = failure["reason"], run.node.job, failure["payload"]
    if failure["agent"] in ("fallback", "audit") and reason == "error":
        return SCRIPTED_ERROR in failure["detail"]
    if reason in ("steps", "tokens", "deadline", "spawns"):
        return {"deadline": "deadline"}.get(reason, f"max_{reason}") in job.limits or run.is_stopped
    if reason == "crash" and simulator.faults.kill_counts[failure["agent"]] >= _CRASH_LIMIT:
        return True
    if job.program:
        return simulator.providers[job.program.id].is_failure_expected(failure)
    nodes = [node for node in simulator.scenario.nodes if node.job is job]
    node = simulator.scenario.nodes[payload.get("payload", payload)["node"]]
    # When the inputs of two joins are combined, the join runs the script of its first input.
    has_combined_joins = max(job.joins.values(), default=0) > 1

    def has_operation(*operations):
        return any(candidate.has_operation(*operations) for candidate in (nodes if has_combined_joins else [node]))

    return {
        "error": has_operation("fail", "flaky") and SCRIPTED_ERROR in failure["detail"],
        "timeout": has_operation("hang"),
        "crash": has_operation("poison"),
        "size": has_operation("send_oversized") or "size of the state" in failure["detail"],
        "unrouted": has_operation("send_unrouted"),
        "loop": has_operation("repeat_message"),
        "hops": "max_hops" in job.limits
        or (has_operation("exceed_hops", "repeat_message") and str(MAX_HOPS) in failure["detail"]),
        "overflow": node.agent == "lossy",
        "expired": payload.get("index") == -1 or run.is_retried,
        "in_doubt": has_operation("once")
        and (not simulator.faults.is_fault_free or run.is_retried or _has_poison_message(simulator)),
        "deadlock": node.agent in STATEFUL_AGENTS,
        "join": node.agent == "joiner" and (job.may_fail or len(run.failures) > 1),
        "no_reply": not node.script
        or has_combined_joins
        or (job.may_fail and (run.is_retried or len(run.failures) > 1)),
    }.get(reason)


def _has_poison_message(simulator):
    return any(node.has_operation("poison") for node in simulator.scenario.nodes)


def _check_job(simulator, job):
    job_runs = _get_job_runs(simulator, job)
    root_run_ids = [run.id for run in job_runs if not run.origin]
    _require(
        root_run_ids == [simulator.root_run_ids[job.entry.id]], "a publish did not start exactly one run:", root_run_ids
    )
    if job.program:
        outputs = [decode_json(event.payload) for event in job_runs[0].get_outputs()]
        simulator.providers[job.program.id].check_run(job_runs[0], outputs)
    if not any(run.is_retried for run in job_runs):
        _require(
            len(job_runs) - 1 <= job.limits.get("max_spawns", len(job_runs)), "max_spawns was exceeded:", root_run_ids
        )
    if not job.may_fail and _is_deterministic(simulator, job):
        simulator.covered_features.add("result: matches the script")
        outputs = _summarize_result(simulator, job)["outputs"]
        _require(outputs == job.outputs, "the outputs differ from the script's:", root_run_ids, outputs, job.outputs)


def _is_deterministic(simulator, job):
    failures = [failure for run in _get_job_runs(simulator, job) for failure in run.failures]
    has_reached_crash_limit = any(
        failure["reason"] == "crash" and simulator.faults.kill_counts[failure["agent"]] >= _CRASH_LIMIT
        for failure in failures
    )
    return not (
        job.is_order_dependent
        or has_reached_crash_limit
        or any(failure["reason"] in _TIMING_DEPENDENT_REASONS for failure in failures)
    )


def _summarize_result(simulator, job):
    job_runs = _get_job_runs(simulator, job)
    failures = [failure for run in job_runs for failure in run.failures if failure["agent"] != "audit"]
    outputs = [decode_json(event.payload) for run in job_runs for event in run.get_outputs()]
    # Tokens that are spent outside a step count again when the turn runs again.
    has_exact_tokens = not any(node.has_operation("spend") for node in simulator.scenario.nodes if node.job is job)
    return {
        "outputs": Counter(output["label"] for output in outputs if "label" in output),
        "failures": Counter((failure["reason"], failure["agent"]) for failure in failures),
        "runs": sorted((run.node.id, run.status, run.steps, run.tokens * has_exact_tokens) for run in job_runs),
    }
