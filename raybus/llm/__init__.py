"""Pydantic AI agents inside a turn. Each model request and tool call is a step."""

from collections.abc import Sequence
from typing import Any, TypeVar

from raybus.actors.text import format_install_hint

try:
    import openai as _openai  # noqa: F401
    import pydantic_ai
except ModuleNotFoundError as error:
    raise ImportError(f"raybus.llm needs the llm extra ({error}). {format_install_hint('llm')}") from None

from pydantic_ai.agent import AbstractAgent, AgentRunResult
from pydantic_ai.capabilities import RetryOnModelErrors
from pydantic_ai.durable_exec import replay_scope
from pydantic_ai.exceptions import FallbackExceptionGroup, UnexpectedModelBehavior, UsageLimitExceeded, UserError
from pydantic_ai.messages import UserContent

from raybus.actors.agents.context import Context
from raybus.actors.errors import InvalidValue
from raybus.actors.replica.runtime.operations import (
    discard_on_failure,
    get_derived_values,
    has_concurrent_tasks,
    pin_position,
)
from raybus.actors.validation import require_int
from raybus.llm.backend import StepBackend
from raybus.llm.cancelled_exchanges import add_missing_system_prompt, create_recorder
from raybus.llm.delegation import meter_delegates
from raybus.llm.durability import TurnDurability
from raybus.llm.history import History, HistoryUpdate
from raybus.llm.message_cache import MessageCache
from raybus.llm.progress import ApprovalHandler, ProgressReporter
from raybus.model_calls.approvals import ApprovalTypes, validate_approval_types
from raybus.model_calls.change_tracker import ChangeTracker
from raybus.model_calls.metering import RequestPolicy
from raybus.model_calls.tool_messages import ToolApproval, ToolCall, ToolDecision, ToolResult

__all__ = ["History", "ToolApproval", "ToolCall", "ToolDecision", "ToolResult", "run"]

T = TypeVar("T")

# Otherwise each replica prints the banner at every restart.
pydantic_ai.BANNER_ENABLED = False

_REJECTION_ERRORS = (UnexpectedModelBehavior, FallbackExceptionGroup, UsageLimitExceeded, InvalidValue)
"""The errors that the content of a response can cause, so that replaying it would fail again."""


async def run(
    ctx: Context,
    agent: AbstractAgent[Any, T],
    prompt: str | Sequence[UserContent] | None = None,
    *,
    history: History | None = None,
    rate: str | None = None,
    stream: bool = True,
    tries: int = 5,
    approval: ApprovalTypes | None = None,
    **options: Any,
) -> AgentRunResult[T]:
    """Run a Pydantic AI agent in this turn, so that a later attempt repeats no finished request or tool call.

    `history` is the conversation so far, and is extended with this exchange. Each request takes one unit of the
    app's `rate`, and is sent at most `tries` times. `options`, such as `deps` and `model_settings`, go to `agent.run`.
    With `stream`, text, tool calls and their results are sent to the run's readers as chunks. With `approval`, the
    request and answer classes of a `Human`, that human decides each call of a tool that needs approval. If the run is
    cancelled, a `history` in the handler's state keeps the exchange so far.

    Raises what `agent.run` raises, `Failed` if a request for approval expires, `InvalidValue` if a response, a tool
    result or the history cannot be stored, and `WiringError` if a replay cannot restore a tool's change.
    """
    if not isinstance(ctx, Context) or not isinstance(agent, AbstractAgent):
        raise TypeError("llm.run takes the handler's Context, then a pydantic_ai.Agent: llm.run(ctx, agent, prompt).")
    approval = None if approval is None else validate_approval_types(approval)
    history_update = recorder = None
    if history is not None:
        if not isinstance(history, History):
            raise TypeError("history= takes an llm.History. For a list of messages, use message_history=.")
        if "message_history" in options or "conversation" in options:
            raise TypeError("Give llm.run only one of history=, message_history= and conversation=.")
        await history.load_files()
        history_update = HistoryUpdate(history, get_derived_values(ctx, MessageCache))
        options["message_history"] = history_update.messages
        recorder = create_recorder(ctx, history)
    policy = RequestPolicy(ctx, rate, require_int("tries", tries))
    tracker = ChangeTracker(
        ctx,
        {"deps": options.get("deps")},
        has_concurrent_tasks=has_concurrent_tasks(ctx),
        repeat_advice="give the tool metadata={'raybus': 'repeat'} to run it in every attempt",
    )
    backend = StepBackend(policy, tracker, is_streaming=stream)
    backend.history_update = history_update
    reporter = ProgressReporter(ctx, recorder, tracker, stream)
    capabilities: list[Any] = [
        *([reporter] if stream or recorder is not None else ()),
        *(options.pop("capabilities", None) or ()),
        # Turns off the retries inside the provider's client, which no rate or budget would see.
        RetryOnModelErrors(max_attempts=1),
    ]
    if approval is not None:
        capabilities.append(ApprovalHandler(approval, reporter))
    if recorder is not None:
        policy.checkpoint = recorder.checkpoint
        if prompt is not None:
            await recorder.record_prompt(prompt)
    if history_update is not None:
        await add_missing_system_prompt(history_update.messages, agent, options)
    capabilities.append(TurnDurability(backend, capabilities))
    options.setdefault("infer_name", False)
    try:
        with pin_position(ctx), replay_scope(), meter_delegates(policy):
            result: AgentRunResult[T] = await agent.run(prompt, capabilities=capabilities, **options)
        tracker.finish_run()
        if history_update is not None:
            history_update.commit(result.all_messages())
    except _REJECTION_ERRORS as error:
        discard_on_failure(ctx, error, backend.exchanges.list_rejected_keys())
        raise
    except UserError as error:  # Pydantic AI rejects a tool that no longer matches its recorded listing.
        discard_on_failure(ctx, error, backend.listing_keys)
        raise
    return result
