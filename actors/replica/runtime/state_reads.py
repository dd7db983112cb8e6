"""Implements `ctx.get_state`."""

from typing import Any

from raybus.actors.agents.agent import Agent, AgentSpec
from raybus.actors.messages import State
from raybus.actors.protocol.wire import GetAgentState
from raybus.actors.replica.runtime.steps import Step
from raybus.actors.replica.runtime.turn_runtime import TurnRuntime
from raybus.actors.serialization import compute_fingerprint, get_codec, load_state
from raybus.actors.sharding import get_shard
from raybus.actors.topics import to_snake_case
from raybus.actors.type_hints import is_subclass
from raybus.actors.validation import require_key

_STEP_NAME = "ctx.get_state"
"""It is part of the step's key, and therefore of the journal format."""


def _get_agent_name(agent: object) -> str:
    if isinstance(agent, type) and issubclass(agent, Agent):
        return to_snake_case(agent.__name__)
    if isinstance(agent, AgentSpec):
        return agent.name
    if not isinstance(agent, str):
        raise TypeError(f"ctx.get_state takes an agent's class or name first, got {agent!r:.80}.")
    return require_key("agent", agent)


async def get_state(runtime: TurnRuntime, agent: object, session: str, state_type: Any) -> Any:
    """Query the shard of `session` within a step, so that every attempt gets the same value."""
    runtime.check_callable()
    query = GetAgentState(agent=_get_agent_name(agent), session=require_key("session", session))
    if not is_subclass(state_type, State):
        raise TypeError(f"ctx.get_state takes the agent's State subclass last, got {state_type!r:.80}.")
    client, timeouts = runtime.client, runtime.scheduler.timeouts

    async def read_state() -> Any:
        timeouts.pause(runtime.turn)  # The restart of another shard's broker must not time this turn out.
        try:
            encoded_state = await client.query_shard(get_shard(session, client.shard_count), query)
        finally:
            timeouts.resume(runtime.turn)
        return load_state(state_type, encoded_state)[0]

    identity = {"agent": query.agent, "session": query.session, "state type": state_type.__name__}
    step = Step(
        runtime,
        kind="step",
        name=_STEP_NAME,
        identity_hash=compute_fingerprint(identity),
        get_parts=lambda: identity,
        function=read_state,
        is_async=True,
        codec=get_codec(state_type),
    )
    return await step.run()
