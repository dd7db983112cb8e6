"""Replaces the functions through which LangGraph runs tasks, and LangChain runs tools and models.

A graph's models and tools may be created anywhere, and LangChain's callbacks can neither skip nor delay a call. Outside
`run_graph`, each replacement only calls the original.
"""

import asyncio
from collections.abc import Callable, Coroutine
from functools import partial, wraps
from inspect import iscoroutinefunction, isfunction
from typing import Any

from langchain_core.embeddings import Embeddings
from langchain_core.language_models import BaseChatModel
from langchain_core.runnables.config import ContextThreadPoolExecutor
from langchain_core.tools import BaseTool, StructuredTool, Tool

from raybus.integrations.langgraph import embeddings, models, nodes, threads, tools
from raybus.integrations.langgraph.internals import task_runner
from raybus.integrations.langgraph.scopes import get_active_scope

_Function = Callable[..., Any]
_Handler = Callable[..., Coroutine[Any, Any, Any]]


def _replace_function(owner: object, name: str, wrap_function: Callable[[_Function], _Function]) -> None:
    original = getattr(owner, name)
    setattr(owner, name, wraps(original)(wrap_function(original)))


def _wrap_async(handler: _Handler, original: _Function) -> _Function:
    async def run_async(*args: Any, **options: Any) -> Any:
        if (scope := get_active_scope()) is None:
            return await original(*args, **options)
        loop = scope.run.policy.loop
        if asyncio.get_running_loop() is loop:
            return await handler(scope, original, *args, **options)
        return await threads.run_from_other_loop(loop, lambda call: handler(scope, call, *args, **options), original)

    return run_async


def _wrap_sync(handler: _Handler, blocking_handler: _Function, original: _Function) -> _Function:
    def run_sync(*args: Any, **options: Any) -> Any:
        if (scope := get_active_scope()) is None:
            return original(*args, **options)
        loop = scope.run.policy.loop
        if threads.get_blocked_loop() is loop:
            return blocking_handler(scope, original, *args, **options)
        return threads.run_from_thread(loop, lambda call: handler(scope, call, *args, **options), original)

    return run_sync


def _wrap_should_stream(original: _Function) -> _Function:
    def should_stream(model: BaseChatModel, **options: Any) -> Any:
        if get_active_scope() is not None:  # `stream` and `astream` then yield the result of `invoke` or `ainvoke`.
            return False
        return original(model, **({"stream": True, **options} if models.streaming_model.get() is model else options))

    return should_stream


def _wrap_tool_ainvoke(original: _Function) -> _Function:
    async def invoke_tool(tool: BaseTool, *args: Any, **options: Any) -> Any:
        # The original would hold a thread for a synchronous tool, even while that waits for a human.
        return await (original if get_active_scope() is None else BaseTool.ainvoke)(tool, *args, **options)

    return invoke_tool


def _wrap_submit(original: _Function) -> _Function:
    def submit_function(executor: object, function: _Function, /, *args: Any, **options: Any) -> Any:
        if get_active_scope() is not None:
            function = threads.propagate_blocked_loop(function)
        return original(executor, function, *args, **options)

    return submit_function


def _wrap_embeddings_class(embeddings_class: type[Any]) -> None:
    """Replace the methods that `embeddings_class` and its subclasses define. `Embeddings` has none that all call."""
    for name in embeddings.METHOD_NAMES:
        if isfunction(vars(embeddings_class).get(name)):
            wrap_sync = partial(_wrap_sync, embeddings.run_embeddings, embeddings.run_blocking_embeddings)
            _replace_function(embeddings_class, name, wrap_sync)
        if iscoroutinefunction(vars(embeddings_class).get(f"a{name}")):
            _replace_function(embeddings_class, f"a{name}", partial(_wrap_async, embeddings.run_embeddings))
    for subclass in embeddings_class.__subclasses__():
        _wrap_embeddings_class(subclass)


def _init_embeddings_subclass(subclass: type[Embeddings], /, **options: Any) -> None:
    super(Embeddings, subclass).__init_subclass__(**options)
    _wrap_embeddings_class(subclass)


def install_hooks() -> None:
    """Replace the functions. Call it once in a process."""
    for owner, async_name, sync_name, handler, blocking_handler in (
        (task_runner, "arun_with_retry", "run_with_retry", nodes.run_node, nodes.run_blocking_node),
        (BaseTool, "arun", "run", tools.run_tool, tools.run_blocking_tool),
        (BaseChatModel, "_agenerate_with_cache", "_generate_with_cache", models.run_model, models.run_blocking_model),
    ):
        _replace_function(owner, async_name, partial(_wrap_async, handler))
        _replace_function(owner, sync_name, partial(_wrap_sync, handler, blocking_handler))
    _replace_function(BaseChatModel, "_should_stream", _wrap_should_stream)
    _replace_function(StructuredTool, "ainvoke", _wrap_tool_ainvoke)
    _replace_function(Tool, "ainvoke", _wrap_tool_ainvoke)
    _replace_function(ContextThreadPoolExecutor, "submit", _wrap_submit)
    _wrap_embeddings_class(Embeddings)
    Embeddings.__init_subclass__ = classmethod(_init_embeddings_subclass)  # type: ignore[assignment]
