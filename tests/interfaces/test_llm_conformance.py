"""Pydantic AI's conformance suite for durable execution engines, run against `llm.run`."""

from dataclasses import dataclass, field

import pytest
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.durable_exec.conformance import DurableEngineSuite, EngineRun

from raybus import Agent, App, Context, Message, llm, on, testing
from raybus.actors.replica.runtime.operations import discard_on_failure, run_operation
from raybus.llm.durability import TurnDurability


class Prompt(Message):
    text: str


class RecoveryRequestedError(Exception):
    pass


class EnginePlaceholder(AbstractCapability):
    """Stands where the suite attaches an engine, since `llm.run` attaches the real one to each run."""

    engine_spec = TurnDurability.engine_spec


@dataclass
class Attempt:
    result: EngineRun
    step_keys: list = field(default_factory=list)


class TurnEngine:
    """Runs each agent in a turn that fails afterwards, so that retrying the run recovers it from the journal."""

    name = "raybus"

    def __init__(self, journal):
        self.journal = journal
        self.agent = None
        self.attempt = None
        self.recorded_keys = set()
        self.discarded_keys = None

    def start_system(engine):
        class Host(Agent):
            @on
            async def handle_prompt(self, prompt: Prompt, ctx: Context) -> None:
                await engine.handle_prompt(ctx, prompt.text)

        return testing.start(App("conformance", Host), journal=engine.journal)

    def durability(self):
        return EnginePlaceholder()

    async def run(self, agent, prompt):
        self.agent, self.attempt = agent, Attempt(EngineRun("", ""))
        self.recorded_keys.clear()
        async with self.start_system() as system:
            run = await system.publish(Prompt(text=prompt))
            await run.result(check=False)
        self.attempt.result.id = run.id
        return self.attempt.result

    async def recover(self, run, *, after=None):
        if after is not None:
            self.discarded_keys = self.attempt.step_keys[after:]
            self.recorded_keys.difference_update(self.discarded_keys)
            await self.retry_run(run.id)
        return await self.retry_run(run.id)

    async def retry_run(self, run_id):
        self.attempt = Attempt(EngineRun(run_id, ""))
        async with self.start_system() as system:
            run = await system.get(run_id)
            await run.retry()
            await run.result(check=False)
        return self.attempt.result

    async def handle_prompt(self, ctx, text):
        error = RecoveryRequestedError()
        if self.discarded_keys is not None:
            discard_on_failure(ctx, error, self.discarded_keys)
            self.discarded_keys = None
            raise error
        is_streaming = self.agent.model.stream_function is not None
        try:
            self.attempt.result.output = (await llm.run(ctx, self.agent, text, stream=is_streaming)).output
        except Exception as run_error:
            self.attempt.result.output = run_error
        raise error

    async def log_operation(self, ctx, operation):
        record = await run_operation(ctx, operation)
        if record is None:
            self.attempt.result.failed.append(operation.name)
            return None
        assert operation.is_replayed == (operation.key in self.recorded_keys), operation.name
        self.recorded_keys.add(operation.key)
        self.attempt.result.units.append(operation.name)
        self.attempt.step_keys.append(operation.key)
        return record


class TestTurnEngine(DurableEngineSuite):
    @pytest.fixture
    def anyio_backend(self):
        return "asyncio"

    @pytest.fixture
    def engine(self, monkeypatch, tmp_path_factory):
        engine = TurnEngine(tmp_path_factory.mktemp("journal"))
        monkeypatch.setattr("raybus.llm.backend.run_operation", engine.log_operation)
        return engine
