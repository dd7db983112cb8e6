"""OpenAI Agents SDK agents inside a turn. Each model request, tool call and hand-off is a step."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal

from raybus.actors.text import format_install_hint

try:
    import agents
except ModuleNotFoundError as error:
    raise ImportError(
        f"raybus.integrations.openai_agents needs the openai-agents extra ({error}). "
        f"{format_install_hint('openai-agents')}"
    ) from None

from raybus.actors.agents.context import Context
from raybus.actors.errors import InvalidValue
from raybus.actors.replica.runtime.operations import discard_on_failure, has_concurrent_tasks, pin_position
from raybus.actors.validation import require_choice, require_int
from raybus.integrations.openai_agents.approvals import resolve_interruptions
from raybus.integrations.openai_agents.cancelled_exchanges import create_recorder
from raybus.integrations.openai_agents.history import History, HistorySession
from raybus.integrations.openai_agents.hooks import install_hooks
from raybus.integrations.openai_agents.scope import AgentRun, Scope, enter_scope
from raybus.model_calls.approvals import ApprovalTypes, validate_approval_types
from raybus.model_calls.metering import RequestPolicy
from raybus.model_calls.records import TOOL_MODES
from raybus.model_calls.tool_messages import ToolApproval, ToolCall, ToolDecision, ToolResult

__all__ = ["History", "ToolApproval", "ToolCall", "ToolDecision", "ToolResult", "run_agent"]

_REJECTION_ERRORS = (agents.ModelBehaviorError, agents.ModelRefusalError, agents.MaxTurnsExceeded, InvalidValue)
"""The errors that the content of a response can cause, so that replaying it would fail again."""


async def run_agent(
    ctx: Context,
    agent: agents.Agent[Any],
    input: str | list[agents.TResponseInputItem],
    *,
    history: History | None = None,
    approval: ApprovalTypes | None = None,
    tool_modes: Mapping[str, Literal["step", "once", "repeat"]] | None = None,
    rate: str | None = None,
    stream: bool = True,
    tries: int = 5,
    tracing: bool = False,
    run_config: agents.RunConfig | dict[str, Any] | None = None,
    **options: Any,
) -> agents.RunResult:
    """Run an OpenAI Agents SDK agent in this turn, so that a later attempt repeats no finished request or tool call.

    `history` is the conversation so far, and is extended with this exchange, in part if the run is cancelled.
    `approval` is the request class and the answer class of the `Human` who approves tool calls. `tool_modes` has the
    mode of each tool, by name, that is not a plain step.
    Each request takes one unit of the app's `rate`, and is sent at most `tries` times. With `stream`,
    text and tool calls are sent to the run's readers as chunks. The SDK exports its traces only with `tracing`.
    `run_config` and `options`, such as `context` and `max_turns`, go to `Runner.run`.

    Raises what `Runner.run` raises, `WiringError` if a call needs a missing `approval`, a tool cannot be recorded or a
    replay cannot restore its change, and `InvalidValue` if a response cannot be stored.
    """
    if not isinstance(ctx, Context) or not isinstance(agent, agents.Agent) or not isinstance(input, str | list):
        raise TypeError("run_agent takes the handler's Context, an agents.Agent, and a string or a list of items.")
    if options.pop("session", None) is not None:
        raise TypeError(
            "run_agent takes no session=, to which every attempt of the turn would add its items again. "
            "Put an openai_agents.History in the agent's State, and pass it as history=."
        )
    if not isinstance(history, History | None):
        raise TypeError(f"history= takes an openai_agents.History, got {type(history).__qualname__}.")
    for tool_name, mode in (tool_modes or {}).items():
        require_choice(f"tool_modes[{tool_name!r}]", mode, TOOL_MODES)
    config = run_config if isinstance(run_config, agents.RunConfig) else agents.RunConfig(**run_config or {})
    run = AgentRun(
        policy=RequestPolicy(ctx, rate, require_int("tries", tries)),
        config=replace(config, tracing_disabled=config.tracing_disabled or not tracing),
        approval=None if approval is None else validate_approval_types(approval),
        tool_modes=tool_modes or {},
        is_streaming=stream,
        has_concurrent_tasks=has_concurrent_tasks(ctx),
        recorder=None if history is None else create_recorder(ctx, history),
        has_unchecked_input=any(
            guardrail.run_in_parallel for guardrail in (*agent.input_guardrails, *(config.input_guardrails or ()))
        ),
    )
    options.update(run_config=run.config, session=None if history is None else HistorySession(history, ctx.session))
    if run.recorder is not None:
        run.policy.checkpoint = run.recorder.checkpoint
        await run.recorder.record_items(agents.ItemHelpers.input_to_new_input_list(input))
    install_hooks()
    try:
        with pin_position(ctx), enter_scope(Scope(run)):
            result = await agents.Runner.run(agent, input, **options)
            options.pop("context", None)  # The SDK's run state has it.
            while result.interruptions:
                result = await agents.Runner.run(agent, await resolve_interruptions(run, result), **options)
    except _REJECTION_ERRORS as error:
        discard_on_failure(ctx, error, run.exchanges.list_rejected_keys())
        raise
    run.finish_trackers()
    run.flush_text()
    if run.recorder is not None and run.unchecked_items:
        await run.recorder.record_items(run.unchecked_items)
    return result
