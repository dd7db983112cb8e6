"""One execution of a scenario: the app on simulated processes, with its callers and humans."""

import asyncio
import contextlib
import functools
from unittest.mock import patch

from raybus import AlreadyAnswered, Event, Limits, System
from raybus.actors.broker.execution import timers
from raybus.actors.protocol.metadata import strip_metadata
from raybus.client.system import open_system
from raybus.supervision.controller.in_process import run_in_process
from tests.simulation import agents, network, state_invariants
from tests.simulation.fault_injection import KILL_REASON, FaultInjector
from tests.simulation.faulty_journal import POWER_FAILURE_MESSAGE, FaultyJournal
from tests.simulation.provider import Provider
from tests.simulation.reference_model import TERMINAL_STATUSES, ReferenceModel
from tests.simulation.virtual_time import InvariantViolationError, VirtualClock, VirtualLoop

_QUIESCENCE_SECONDS = 400
"""After this long, only work that waits for a long timer or a slow human remains."""
_SIMULATION_TIMEOUT_SECONDS = 40_000
_EXPECTED_CAUSES = (KILL_REASON, POWER_FAILURE_MESSAGE, "it was stopped", "one_for_all after", "rest_for_one after")


class Simulator:
    def __init__(self, scenario, fault_free_record_count=None):
        """See `FaultInjector` for `fault_free_record_count`."""
        self.scenario = scenario
        self.loop = VirtualLoop()
        self.require = self.loop.require
        self.covered_features = set()
        self.inspection_count = 0
        self.faults = FaultInjector(self, fault_free_record_count)
        self.model = ReferenceModel(self)
        self.connections = {}
        self.journals = []
        self.deployment = None
        self.root_run_ids = {}
        """The id of each job's run, by the id of its first node."""
        self.fixed_run_ids = set()
        self.started_once_calls = set()
        self.providers = {job.program.id: Provider(self, job.program) for job in scenario.jobs if job.program}
        self.throttle_times = []
        self._idempotency_keys = {}
        self._tasks = []

    def run(self):
        try:
            max_run_count = 0 if self.scenario.has_memory_pressure else timers.MAX_UNSUSPENDED_RUNS
            with (
                patch.object(timers, "MAX_UNSUSPENDED_RUNS", max_run_count),
                asyncio.Runner(loop_factory=lambda: self.loop) as runner,
            ):
                try:
                    runner.run(self._main())
                finally:
                    self.loop.raises_violations = False
            if self.loop.violations:
                raise InvariantViolationError(self.loop.violations[0])
        except InvariantViolationError as violation:
            while isinstance(violation.__context__, InvariantViolationError):
                violation = violation.__context__
            raise InvariantViolationError("\n".join([str(violation), *self._get_unexpected_crashes()[:1]])) from None
        finally:
            for journal in self.journals:
                journal.db.close()
        return self

    def _get_unexpected_crashes(self):
        causes = [restart.cause for restart in self.deployment.registry.history.entries] if self.deployment else []
        return [cause for cause in causes if not any(expected in cause for expected in _EXPECTED_CAUSES)]

    def start_task(self, coroutine):
        def report_exception(task):
            if not task.cancelled() and task.exception():
                self.loop.call_exception_handler({"message": "a caller raised", "exception": task.exception()})

        self._tasks.append(task := self.loop.create_task(coroutine))
        task.add_done_callback(report_exception)

    async def _main(self):
        clock, app_spec = VirtualClock(self.loop), agents.build_app(self).spec
        self.journals = [FaultyJournal(self) for _ in range(app_spec.shards)]
        async with (
            run_in_process(
                app_spec, self.journals, clock, functools.partial(network.wrap_connector, self)
            ) as self.deployment,
            open_system(System(self.deployment, app_spec, clock)) as self.system,
        ):
            # The default prefix of run ids is random, and the id determines the shard.
            assert self.system.publisher._id_prefix
            self.system.publisher._id_prefix = "fresh"
            self.faults.is_enabled = True
            for job in self.scenario.jobs:
                self.start_task(self._run_job(job))
            await asyncio.sleep(_QUIESCENCE_SECONDS)
            for journal in self.journals:
                state_invariants.check_waits(self, journal.broker_context.projection)
            while any(run.is_live for run in self.model.runs.values()) or not all(task.done() for task in self._tasks):
                pending_deliveries = [
                    run.list_pending_deliveries()
                    for journal in self.journals
                    if journal.broker_context
                    for run in journal.broker_context.projection.runs.values()
                ]
                self.require(
                    self.loop.time() < _SIMULATION_TIMEOUT_SECONDS,
                    "a run or its caller never ended:",
                    pending_deliveries,
                )
                await asyncio.sleep(_QUIESCENCE_SECONDS)
            self.faults.stop()
            await self._check_final_state()

    async def _check_final_state(self):
        system, model, retention_seconds = self.system, self.model, self.scenario.keep
        if retention_seconds:
            await asyncio.sleep(retention_seconds * 1.2)
        for journal in self.journals:
            state_invariants.check_empty(self, journal.broker_context.projection)
        retained_ids = {
            run.id for run in model.runs.values() if not retention_seconds or run.dead_letters.keys() - run.handled
        }
        stored_ids = {run.id for run in await system.runs()}
        self.require(stored_ids == retained_ids, "the journal has the wrong runs:", stored_ids, retained_ids)
        self.covered_features.update(["retention: purged"] * (len(retained_ids) < len(model.runs)))
        dead_letters = sorted((dead_letter.run, dead_letter.handled) for dead_letter in await system.dead_letters())
        expected = sorted(
            (run_id, dead_letter in model.runs[run_id].handled)
            for run_id in retained_ids
            for dead_letter in model.runs[run_id].dead_letters
        )
        self.require(dead_letters == expected, "the journal has the wrong dead letters:", dead_letters, expected)
        state_count = 0
        for (agent, session), event_log in model.event_logs.items():
            is_purged = session.startswith("run:") and session[4:] not in retained_ids
            state = await system.state(agent, session, agents.EventLog)
            self.require(
                state.events == ([] if is_purged else event_log), "the stored state is wrong:", state, event_log
            )
            await agents.check_state_blob(self, state)
            state_count += state.last_event is not None
        state_invariants.check_blob_holders(self, state_count, retained_ids)
        self.require(not self._get_unexpected_crashes(), "a process crashed without an injected fault")

    async def _run_job(self, job):
        await asyncio.sleep(job.start_delay)
        arguments = agents.make_job_message(job.entry), job.session, job.id, Limits(**job.limits)
        run = await self.system.publish(*arguments, tenant=job.tenant, priority=job.priority)
        self.root_run_ids[job.entry.id] = run.id
        if job.cancel_delay is not None:
            self.start_task(self._cancel_after(run, job.cancel_delay))
        if job.is_published_twice and job.id:
            self.covered_features.add("caller: the same id")
            with contextlib.suppress(ValueError):
                await self.system.publish(arguments[0], "other-session", job.id)
                self.require(False, "a run id was accepted for a second session:", job.id)
            self._check_result(await self.system.run(*arguments, check=False))
        if job.is_streamed:
            await self._check_stream(run)
        if job.program:
            await self.providers[job.program.id].recover_run(run)
        self._check_result(result := await run.result(check=False))
        if job.should_retry and result.status == "failed":
            self.fixed_run_ids.add(run.id)
            await run.retry(Limits(**dict.fromkeys(job.limits.keys() - {"max_hops"})))
            self._check_result(await run.result(check=False))

    async def _cancel_after(self, run, delay):
        await asyncio.sleep(delay)
        await run.cancel()

    async def _check_stream(self, run):
        self.covered_features.add("caller: stream")
        streamed_ids = [item.id async for item in run.stream() if isinstance(item, Event)]
        stored_ids = [event.id for event in await run.events()]
        self.require(streamed_ids == stored_ids, "a stream lost or repeated events:", streamed_ids, stored_ids)

    def _check_result(self, result):
        run = self.model.runs[result.id]
        actual = (
            result.status,
            result.steps,
            result.tokens,
            [output.model_dump_json().encode() for output in result.outputs],
        )
        expected = run.status, run.steps, run.tokens, [strip_metadata(event.payload) for event in run.get_outputs()]
        self.require(
            actual == expected and run.status in TERMINAL_STATUSES,
            "a result differs from the journal:",
            actual,
            expected,
        )

    def schedule_human_answer(self, run, delivery_id, request):
        """Answer `request` after `request["index"]` hundredths of a second, or never if the index is -1."""
        if provider := self.providers.get(request["node"]):
            self.start_task(self._approve_payment(run, delivery_id, provider.add_effect(request["round_index"])))
        elif request["index"] >= 0:
            self.start_task(self._answer_request(run, delivery_id, request))

    async def _approve_payment(self, run, delivery_id, receipt):
        """Answer with `receipt`. A request that a failure has withdrawn is answered once a retry reopens it."""
        program = run.node.job.program
        await asyncio.sleep(program.answer_delay)
        while run.deliveries[delivery_id].outcome != "committed" and run.status != "done":
            with contextlib.suppress(AlreadyAnswered):
                await self.system.answer(f"{run.id}/{delivery_id}", agents.Decision(node=program.id, memo=receipt))
                return
            await asyncio.sleep(1)

    async def _answer_request(self, run, delivery_id, request):
        await asyncio.sleep(request["index"] / 100)
        request_id, delivery = f"{run.id}/{delivery_id}", run.deliveries[delivery_id]
        decision = agents.Decision(**request)
        listed_ids = [pending.id for pending in await self.system.requests(agents.Approval)]
        self.require(request_id in listed_ids or delivery.outcome != "open", "a request is not listed:", request_id)
        answers = [self.system.answer(request_id, decision) for _ in range(1 + request["node"] % 2)]
        outcomes = await asyncio.gather(*answers, return_exceptions=True)
        accepted_count = outcomes.count(None)
        rejected_count = sum(isinstance(outcome, AlreadyAnswered) for outcome in outcomes)
        self.require(accepted_count + rejected_count == len(outcomes), "an answer failed:", outcomes)
        self.require(
            accepted_count == (delivery.outcome == "committed"),
            "answers were miscounted:",
            request_id,
            outcomes,
            delivery.outcome,
        )
        self.covered_features.update(
            ["human: answered"] * accepted_count, ["human: a second answer"] * (accepted_count and rejected_count)
        )

    def check_idempotency_key(self, ctx, node, call_site):
        call_id = ctx.run, ctx.event.id, node.id, call_site
        key = self._idempotency_keys.setdefault(call_id, ctx.key)
        self.require(key == ctx.key or node.agent == "joiner", "a key changed between attempts:", call_id)

    def is_replica_alive(self, replica_id):
        registry = self.deployment.registry
        processes = (registry.get_process(child_id) for child_id in registry._entries)
        return any(process and process.id == replica_id for process in processes)

    def crash_replica_of(self, agent):
        for child_id in self.deployment.registry._entries:
            process = self.deployment.registry.get_process(child_id)
            replica = process and getattr(process.runner._service, "_replica", None)
            if replica and replica._agent is agent:
                self.faults.kill_process(process.id)
