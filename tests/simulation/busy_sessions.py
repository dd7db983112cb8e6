"""Simulates concurrent publishes with each `if_busy` policy under faults, and checks them against the records."""

import asyncio
import functools
from collections import defaultdict
from random import Random

from raybus import Agent, App, Context, Message, Overloaded, State, on
from raybus.actors.protocol import records
from tests.simulation.reference_model import TERMINAL_STATUSES, decode_json
from tests.simulation.single_app import NullModel, SingleAppSimulator

_RUN_COUNT = 20
_SESSIONS = ("a", "b")


class Prompt(Message):
    if_busy: str
    effect_seconds: float
    reply_seconds: float


class Transcript(State):
    run_ids: list[str] = []


class Responder(Agent):
    def __init__(self, simulator):
        self.simulator = simulator

    @on
    async def respond(self, prompt: Prompt, transcript: Transcript, ctx: Context) -> None:
        async def run_effect() -> None:
            await self.simulator.run_effect(ctx.run, ctx.session, prompt.effect_seconds)

        transcript.run_ids.append(ctx.run)
        await ctx.once("effect", run_effect)
        await asyncio.sleep(prompt.reply_seconds)


class _SessionModel(NullModel):
    """Tracks the runs of each session from the durable records."""

    def __init__(self, simulator):
        super().__init__(busy_agent="responder")
        self.policies_by_session = defaultdict(dict)
        """The `if_busy` of each run by its id, in the order in which the runs started."""
        self.statuses = {}
        self._require = simulator.require

    def apply_durable_record(self, record):
        if isinstance(record, records.RunStatusChanged):
            self.statuses[record.run] = record.status
        elif isinstance(record, records.RunStarted):
            if_busy = decode_json(record.event.payload)["if_busy"]
            open_ids = self.list_open_run_ids(record.session)
            self._require(record.run not in self.statuses, "a run was started twice:", record.run)
            self._require(if_busy == "queue" or not open_ids, "a run started in a busy session:", record.run, open_ids)
            self.policies_by_session[record.session][record.run] = if_busy
            self.statuses[record.run] = "running"

    def list_open_run_ids(self, session):
        run_ids = self.policies_by_session[session]
        return [run_id for run_id in run_ids if self.statuses[run_id] not in TERMINAL_STATUSES]


class BusySessionSimulator(SingleAppSimulator):
    def __init__(self, seed, fault_free_record_count=None):
        super().__init__(seed, fault_free_record_count)
        self.model = _SessionModel(self)
        self._sessions_with_effect = set()

    async def run_effect(self, run_id, session, seconds):
        """Act as an external service. Without faults, an interrupt neither cancels an effect nor overlaps it."""
        self.require(run_id not in self.started_once_calls, "a ctx.once effect started twice:", run_id)
        self.started_once_calls.add(run_id)
        is_exclusive = session not in self._sessions_with_effect
        self.require(is_exclusive or not self.faults.is_fault_free, "the previous effect has not finished:", run_id)
        self._sessions_with_effect.add(session)
        await asyncio.sleep(seconds)
        self._sessions_with_effect.discard(session)

    def build_app(self):
        random = Random(f"busy sessions {self.scenario.seed}")
        agent = Responder.options(replicas=random.randint(1, 2)).bind(self)
        return App("busy_sessions", agent, shards=random.randint(1, 2), max_restarts=1_000, within=1)

    async def run_callers(self):
        return await asyncio.gather(*(self._send_prompt(f"prompt-{index}") for index in range(_RUN_COUNT)))

    async def _send_prompt(self, run_id):
        """Return the result of the run, or `None` if the publish was rejected."""
        random = Random(f"{run_id} {self.scenario.seed}")
        if_busy, session = random.choice(("queue", "interrupt", "reject")), random.choice(_SESSIONS)
        prompt = Prompt(if_busy=if_busy, effect_seconds=random.choice((0, 0.15)), reply_seconds=random.choice((0, 0.2)))
        publish = functools.partial(self.system.publish, prompt, session, run_id, if_busy=if_busy)
        await asyncio.sleep(random.randint(0, 15) / 10)
        session_runs = self.model.policies_by_session[session]
        ended_count = len(session_runs) - len(self.model.list_open_run_ids(session))
        try:
            run = await publish()
        except Overloaded:
            self.covered_features.add("if_busy: rejected")
            was_busy = len(session_runs) > ended_count
            self.require(if_busy == "reject" and was_busy, "a publish was rejected without cause:", run_id)
            return None
        if random.random() < 0.3:
            self.covered_features.add("if_busy: the same id")
            await publish()
        return await run.result(check=False)

    async def check_results(self, results):
        statuses = {result.id: result.status for result in results if result}
        self.require(statuses == self.model.statuses, "the results differ from the journal:", self.model.statuses)
        for result in filter(None, results):
            reasons = {error.reason for error in result.errors}
            expected_reasons = set() if self.faults.is_fault_free else {"in_doubt", "crash"}
            self.require(reasons <= expected_reasons, "a failure has no cause:", result.id, reasons)
        for session, policies in self.model.policies_by_session.items():
            for index, run_id in enumerate(policies, 1):
                if statuses[run_id] == "cancelled":
                    self.covered_features.add("if_busy: interrupted")
                    is_followed = "interrupt" in list(policies.values())[index:]
                    self.require(is_followed, "a run was cancelled without a later interrupt:", run_id)
            committed_ids = (await self.system.state(Responder, session, Transcript)).run_ids
            done_ids = [run_id for run_id in policies if statuses[run_id] == "done"]
            self.require(committed_ids == done_ids, "state is not the finished runs:", committed_ids, done_ids)
