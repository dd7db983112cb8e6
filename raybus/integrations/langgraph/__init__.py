"""LangGraph graphs inside a turn. Each node, tool call and model request is a step."""

from typing import Any, cast

from raybus.actors.text import format_install_hint

try:
    from langgraph.pregel import Pregel
except ModuleNotFoundError as error:
    raise ImportError(
        f"raybus.integrations.langgraph needs the langgraph extra ({error}). {format_install_hint('langgraph')}"
    ) from None

from langchain_core.runnables import RunnableConfig
from langgraph.graph.state import CompiledStateGraph
from langgraph.types import Command

from raybus.actors.agents.context import Context
from raybus.actors.replica.runtime.operations import get_derived_values, has_concurrent_tasks
from raybus.actors.validation import require_int
from raybus.integrations.langgraph.cancelled_runs import create_recorder, restore_cancelled_runs
from raybus.integrations.langgraph.checkpoints import Checkpoints
from raybus.integrations.langgraph.chunks import ChunkWriter
from raybus.integrations.langgraph.hooks import install_hooks
from raybus.integrations.langgraph.internals import CONFIG_KEY_CHECKPOINTER, apply_allowlist
from raybus.integrations.langgraph.messages import InterruptAnswer, InterruptHandler, InterruptRequest
from raybus.integrations.langgraph.references import hash_input
from raybus.integrations.langgraph.run_saver import RunSaver
from raybus.integrations.langgraph.saver import JournalSaver
from raybus.integrations.langgraph.scopes import GraphRun, Scope, current_scope
from raybus.integrations.langgraph.threads import prepare_loop
from raybus.integrations.langgraph.values import ItemCache, ItemTracker
from raybus.model_calls.approvals import ApprovalTypes, validate_approval_types
from raybus.model_calls.change_tracker import ChangeTracker
from raybus.model_calls.metering import RequestPolicy
from raybus.model_calls.tool_messages import ToolApproval, ToolCall, ToolDecision, ToolResult

__all__ = [
    "Checkpoints",
    "InterruptAnswer",
    "InterruptRequest",
    "JournalSaver",
    "ToolApproval",
    "ToolCall",
    "ToolDecision",
    "ToolResult",
    "get_context",
    "run_graph",
]

install_hooks()


async def run_graph(
    ctx: Context,
    graph: Pregel[Any, Any, Any, Any],
    input: Any,
    config: RunnableConfig | None = None,
    *,
    checkpoints: Checkpoints | None = None,
    approval: ApprovalTypes | None = None,
    on_interrupt: InterruptHandler | None = None,
    rate: str | None = None,
    stream: bool = True,
    tries: int = 5,
    **options: Any,
) -> Any:
    """Return `graph.ainvoke(input, config, **options)`, so that a later attempt repeats no finished step.

    `checkpoints` has the session's thread, and replaces the graph's own checkpointer. Without it, the thread is new.
    `interrupt()` asks `Human(InterruptRequest, InterruptAnswer)`, or returns the result of `on_interrupt(request)`.
    With `approval`, those of LangChain's `HumanInTheLoopMiddleware` become requests of that pair of classes instead.
    Each model request takes one unit of the app's `rate`, and is sent at most `tries` times. With `stream`, text and
    tool calls are sent to the run's readers as chunks. Raises what the graph raises, `InvalidValue` if a result or a
    checkpoint cannot be stored, and `WiringError` if a replay cannot restore a change to the state or the context.
    """
    configurable = (config or {}).get("configurable") or {}
    _validate_arguments(ctx, graph, checkpoints, configurable, options)
    thread_id = str(configurable.get("thread_id", ctx.session))
    if checkpoints is None:
        saver = _create_saver(ctx, graph, Checkpoints(), ItemCache())
    else:
        if checkpoints.cancelled_runs:
            await restore_cancelled_runs(graph, _create_saver(ctx, graph, checkpoints, ItemCache()), thread_id)
        saver = _create_saver(ctx, graph, checkpoints, get_derived_values(ctx, ItemCache))
    # After a cancel, a run that continues an earlier one starts again from that one's checkpoint.
    is_restorable = isinstance(graph, CompiledStateGraph) and not isinstance(input, Command | None)
    policy = RequestPolicy(ctx, rate, require_int("tries", tries))
    run = GraphRun(
        ctx=ctx,
        saver=saver,
        policy=policy,
        chunk_writer=ChunkWriter(policy, is_enabled=stream),
        approval=None if approval is None else validate_approval_types(approval),
        on_interrupt=on_interrupt,
        recorder=create_recorder(ctx, saver, thread_id) if checkpoints is not None and is_restorable else None,
        change_tracker=ChangeTracker(
            ctx,
            {"context": options.get("context"), "configurable": configurable or None},
            has_concurrent_tasks=has_concurrent_tasks(ctx),
            repeat_advice="return the value in the graph's state and assign it after run_graph",
            excluded=saver.store,
        ),
    )
    configurable = {**configurable, "thread_id": thread_id, CONFIG_KEY_CHECKPOINTER: saver}
    prepare_loop(policy.loop)
    token = current_scope.set(Scope(run, hash_input(saver, {"thread": saver.get_thread(thread_id), "input": input})))
    try:
        # The steps make the run durable, so it needs only its last checkpoint.
        output = await graph.ainvoke(
            input, {**(config or {}), "configurable": configurable}, **options, durability="exit"
        )
    finally:
        current_scope.reset(token)
        saver.finish_run(thread_id)
    run.is_finished = True
    run.change_tracker.finish_run()
    return output


def get_context() -> Context:
    """Return the turn's `Context`, in a node or a tool of a graph that `run_graph` runs. A tool has its own `key`."""
    if (scope := current_scope.get()) is None:
        raise RuntimeError("get_context() works only in a node or a tool of a graph that run_graph is running.")
    return scope.run.ctx


def _create_saver(ctx: Context, graph: Pregel[Any, Any, Any, Any], store: Checkpoints, cache: ItemCache) -> RunSaver:
    serde = getattr(graph.checkpointer, "serde", None)
    return cast(
        RunSaver, apply_allowlist(graph, RunSaver(store, ctx.session, serde, ItemTracker(cache), _record_change))
    )


def _record_change(table: str, key: str, text: str) -> None:
    if (scope := current_scope.get()) is not None:
        scope.record_change(table, key, text)


def _validate_arguments(
    ctx: object, graph: object, checkpoints: object, configurable: dict[str, Any], options: dict[str, Any]
) -> None:
    if not isinstance(ctx, Context) or not isinstance(graph, Pregel):
        raise TypeError(
            "run_graph takes the handler's Context, then a compiled graph: run_graph(ctx, builder.compile(), input)."
        )
    if checkpoints is None and "thread_id" in configurable:
        raise TypeError("config has a thread_id, but no thread is stored without checkpoints=. Pass a State's field.")
    if checkpoints is not None and not isinstance(checkpoints, Checkpoints):
        raise TypeError(f"checkpoints must be a Checkpoints field of a State, got a {type(checkpoints).__name__}.")
    if checkpoints is not None and graph.checkpointer is False:
        raise TypeError("checkpoints= has no effect on a graph that is compiled with checkpointer=False. Remove one.")
    if configurable.get("checkpoint_id"):
        raise ValueError(
            "run_graph keeps only a thread's latest checkpoint, so it takes no checkpoint_id. Use run.fork."
        )
    if "durability" in options:
        raise TypeError("run_graph takes no durability: each node is journaled before the next one starts.")
