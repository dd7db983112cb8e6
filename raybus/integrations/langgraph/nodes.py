"""Runs each task of a graph as a step, whose record has the task's writes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from hashlib import blake2b
from typing import Any

from langgraph.errors import GraphInterrupt, ParentCommand
from langgraph.types import Command, PregelExecutableTask

from raybus.integrations.langgraph import internals
from raybus.integrations.langgraph.interrupts import run_passes
from raybus.integrations.langgraph.references import hash_input
from raybus.integrations.langgraph.saved_containers import SavedContainers
from raybus.integrations.langgraph.scopes import GraphStep, Scope
from raybus.integrations.langgraph.threads import AsyncCall
from raybus.integrations.langgraph.tools import stream_tool_results


def _hash_text(text: str) -> str:
    return blake2b(text.encode(), digest_size=16).hexdigest()


@dataclass
class _Invocation:
    """One call of a graph. A node's identity covers the records of all earlier supersteps, which decide its input."""

    channels: Mapping[str, Any]
    """Keeps the `id` by which the invocation is found from being reused."""
    first_superstep: int
    superstep: int
    history_hash: str
    record_hashes: list[str] = field(default_factory=list)
    """Those of the current superstep's finished tasks."""

    def advance(self, superstep: int) -> None:
        if superstep != self.superstep:
            self.history_hash = _hash_text(" ".join([self.history_hash, *sorted(self.record_hashes)]))
            self.superstep, self.record_hashes = superstep, []


async def run_node(
    scope: Scope,
    call: AsyncCall,
    task: PregelExecutableTask,
    retry_policy: object,
    configurable: Mapping[str, Any] | None = None,
    **options: Any,
) -> Any:
    """Stand in for LangGraph's `call`, which runs `task` and leaves its writes in `task.writes`."""
    metadata, channels = task.config["metadata"], internals.get_channels(task)
    superstep: int = metadata["langgraph_step"]
    parent_namespace = internals.get_parent_namespace(metadata["langgraph_checkpoint_ns"])

    async def execute_task(node_scope: Scope) -> tuple[list[tuple[str, Any]], Command[Any] | None]:
        node_scope.graph_state, saved_input = task.input, SavedContainers(scope.run.saver, task.input)

        async def run_pass(scratchpad: object) -> None:
            overrides = {**(configurable or {}), internals.CONFIG_KEY_SCRATCHPAD: scratchpad}
            try:
                await call(task, retry_policy, configurable=overrides, **options)
            except GraphInterrupt:
                saved_input.restore()
                raise

        command = None
        try:
            await run_passes(node_scope, task.name, task.config, run_pass)
        except ParentCommand as signal:  # A namespace has ids that differ in each attempt.
            command = signal.args[0]
            command = replace(command, graph=Command.PARENT) if command.graph == parent_namespace else command
        writes = internals.finalize_writes(task)
        stream_tool_results(node_scope, [*(value for _, value in writes), command])
        return writes, command

    step = GraphStep(
        name=f"node {task.name}",
        function=execute_task,
        describe_result=lambda result: {"channels": [name for name, _ in result[0]]},
        identity={},
        encode_arguments=lambda: b'{"superstep":%d}' % superstep,
    )
    invocation = None
    if internals.is_function_call(task):
        step.variant = hash_input(scope.run.saver, task.input)
    else:
        new_invocation = _Invocation(channels, superstep, superstep, scope.input_hash)
        invocation = scope.invocations.setdefault(id(channels), new_invocation)
        invocation.advance(superstep)
        step.identity = {"graph history": f"{invocation.history_hash} {superstep} {task.path[:2]}"}
        if superstep == invocation.first_superstep and not scope.input_hash:  # It distinguishes concurrent subgraphs.
            step.variant = (sorted(channels), hash_input(scope.run.saver, task.input))
    result = await scope.run_step(step)
    if invocation is not None and task.cache_key is None:  # Another attempt may take it from LangGraph's cache.
        invocation.record_hashes.append(_hash_text(result.record))
    if invocation is not None and scope.input_hash and scope.run.recorder is not None:
        await scope.run.recorder.record_node(superstep, task.path, result.key)
    writes, command = result.value
    if not result.is_new:
        task.writes.clear()
        task.writes.extend(map(tuple, writes))
    if command is not None:
        raise ParentCommand(replace(command, graph=parent_namespace) if command.graph == Command.PARENT else command)
    return next((value for name, value in task.writes if name == internals.RETURN), None)


def run_blocking_node(scope: Scope, function: Callable[..., Any], task: Any, *args: Any, **options: Any) -> Any:
    """Run a task of a subgraph that blocks the event loop. Only the enclosing node's record covers it."""
    try:
        return function(task, *args, **options)
    except GraphInterrupt as signal:
        if not signal.args[0]:
            raise
        raise RuntimeError(
            f"The node {task.name!r} calls interrupt() in a subgraph that an async function runs with invoke(), which "
            "blocks the event loop. Use `await subgraph.ainvoke(...)`."
        ) from None
