"""Runs each call of a LangChain tool as a step."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

from langchain_core.messages import ToolMessage
from langchain_core.runnables import RunnableConfig, ensure_config
from langchain_core.tools import BaseTool
from langgraph.errors import GraphBubbleUp, GraphInterrupt
from langgraph.types import Command

from raybus.actors.serialization import compute_fingerprint
from raybus.actors.serialization.arguments import describe_arguments, encode_arguments
from raybus.actors.validation import require_choice
from raybus.integrations.langgraph import internals
from raybus.integrations.langgraph.interrupts import run_passes
from raybus.integrations.langgraph.scopes import GraphStep, Scope, StepResult
from raybus.integrations.langgraph.threads import AsyncCall
from raybus.model_calls.records import TOOL_MODES

_FAILURE_MESSAGE = "The tool call failed."


def _get_tool_mode(tool: BaseTool) -> str:
    mode: str = (tool.metadata or {}).get("raybus", "step")
    require_choice(f"The 'raybus' metadata of the tool {tool.name!r}", mode, TOOL_MODES)
    return mode


async def run_tool(scope: Scope, call: AsyncCall, tool: BaseTool, tool_input: Any, *args: Any, **options: Any) -> Any:
    """Stand in for `call`, which is `BaseTool.run` or `BaseTool.arun`."""
    mode, call_id = _get_tool_mode(tool), options.get("tool_call_id")
    config = ensure_config(options.get("config"))
    config["configurable"] = ensure_config()["configurable"] | config["configurable"]
    is_dict = isinstance(tool_input, dict)
    arguments = internals.filter_injected_arguments(tool, tool_input) if is_dict else {"input": tool_input}
    arguments_hash = compute_fingerprint(arguments)
    is_announced = False

    def announce_call() -> None:
        nonlocal is_announced
        if call_id is not None and not is_announced:
            is_announced = True
            scope.write_chunk("call", call_id, tool.name, describe_arguments(arguments))

    async def call_tool(scratchpad: object) -> Any:
        announce_call()
        configurable = {**config["configurable"], internals.CONFIG_KEY_SCRATCHPAD: scratchpad}
        pass_config: RunnableConfig = {**config, "configurable": configurable}
        return await call(tool, tool_input, *args, **options | {"config": pass_config})

    create_step = partial(
        GraphStep,
        name=f"tool {tool.name}",
        variant=call_id,
        may_read_key=True,
        encode_arguments=lambda: encode_arguments(arguments),
        describe_result=lambda output: {"kind": "tool_return", "result": _describe_output(output)},
    )
    results: list[StepResult] = []

    async def run_once_pass(scratchpad: Any) -> Any:
        """Each pass is its own `once`, so that none is running, and in doubt after a crash, while a human decides."""

        async def catch_interrupt(_: Scope) -> tuple[Any, Any]:
            try:
                return await call_tool(scratchpad), None
            except GraphInterrupt as signal:
                return None, signal.args[0]

        step = create_step(
            kind="once",
            function=catch_interrupt,
            identity={"arguments": arguments_hash, "answers": compute_fingerprint(scratchpad.resume)},
            describe_result=lambda pair: {"kind": "tool_return", "result": _describe_output(pair[0])},
            resolve_result=lambda value: (
                internals.format_tool_output(value, None, call_id, tool.name, "success"),
                None,
            ),
        )
        results.append(await scope.run_step(step))
        output, interrupts = results[-1].value
        if interrupts is not None:
            raise GraphInterrupt(interrupts)
        return output

    try:
        if mode == "repeat":
            scope.mark_effect()
            output = await run_passes(scope, tool.name, config, call_tool, f"{arguments_hash} {call_id}")
        elif mode == "once":
            output = await run_passes(scope, tool.name, config, run_once_pass, f"{arguments_hash} {call_id}")
        else:
            function = partial(run_passes, source=tool.name, config=config, run_pass=call_tool)
            results.append(await scope.run_step(create_step(function=function, identity={"arguments": arguments_hash})))
            output = results[-1].value
    except Exception as error:
        if is_announced and not isinstance(error, GraphBubbleUp):
            scope.write_chunk("error", call_id, tool.name, _FAILURE_MESSAGE)
        raise
    if call_id is not None and not (results and results[-1].is_repeated):
        announce_call()
        scope.returned_calls[call_id] = tool.name
    return output


def stream_tool_results(scope: Scope, outputs: Iterable[object]) -> None:
    """Stream the results of a node's tool calls as its `outputs` have them, since middleware may have redacted one."""
    if not scope.returned_calls:
        return
    messages = {message.tool_call_id: message for message in _iter_tool_messages(outputs)}
    for call_id, tool_name in scope.returned_calls.items():
        if (message := messages.get(call_id)) is not None and message.status == "error":
            scope.write_chunk("error", call_id, tool_name, _FAILURE_MESSAGE)
        else:
            scope.write_chunk("result", call_id, tool_name, _describe_output(message))
    scope.returned_calls.clear()


def _iter_tool_messages(values: Iterable[object]) -> Iterator[ToolMessage]:
    for value in values:
        if isinstance(value, Command) and isinstance(value.update, dict):
            yield from _iter_tool_messages(value.update.values())
        else:
            yield from (
                item for item in (value if isinstance(value, list) else [value]) if isinstance(item, ToolMessage)
            )


def run_blocking_tool(scope: Scope, function: Callable[..., Any], tool: BaseTool, *args: Any, **options: Any) -> Any:
    """Run a tool call that blocks the event loop. Only the enclosing node's record covers it."""
    if _get_tool_mode(tool) == "once":
        raise RuntimeError(
            f"An async function calls the once tool {tool.name!r} with invoke(), which blocks the event loop, so the "
            "call cannot be recorded. Use `await tool.ainvoke(...)`."
        )
    scope.mark_effect()
    return function(tool, *args, **options)


def _describe_output(output: object) -> Any:
    """Return the JSON of what the model is told. A `Command` may also have the graph's state, which is not shown."""
    if isinstance(output, Command):
        messages = output.update.get("messages") if isinstance(output.update, dict) else None
        output = messages[-1] if isinstance(messages, list) and messages else None
    return describe_arguments({"result": output.content if isinstance(output, ToolMessage) else output})["result"]
