"""Wraps the SDK's internal functions, since it has no interface for durable execution.

Copies of the agents would miss those that guardrails and tools run, and the tools of MCP servers. Outside `run_agent`,
each wrapper only calls the original. The extra pins the SDK's minor version, in which these names are stable.
"""

import functools
from collections.abc import Callable
from typing import Any

from agents import OpenAIChatCompletionsModel, tool
from agents.run_internal import tool_execution, turn_input

from raybus.integrations.openai_agents import model, tools
from raybus.integrations.openai_agents.scope import current_scope


@functools.cache
def install_hooks() -> None:
    """Install the wrappers, once in a process."""
    _wrap_function(turn_input, "get_model", model.get_recorded_model)
    _wrap_function(turn_input, "get_handoffs", tools.get_recorded_handoffs)
    _wrap_function(tool_execution._FunctionToolBatchExecutor, "_run_single_tool", tools.run_tool_call)
    _wrap_function(tool_execution, "_execute_tool_input_guardrails", tools.check_tool_input)
    _wrap_function(tool_execution, "_invoke_function_tool_with_metadata", tools.invoke_tool)
    _wrap_function(tool, "maybe_invoke_function_tool_failure_error_function", tools.handle_tool_error)
    # A proxy can end a broken stream cleanly, and the SDK checks for that only on OpenAI's own endpoint.
    _wrap_function(OpenAIChatCompletionsModel, "_stream_requires_finish_reason", lambda *args, **kwargs: True)


def _wrap_function(owner: object, name: str, hook: Callable[..., Any]) -> None:
    """Within `run_agent`, have `owner.name(...)` call `hook(scope, original, ...)`."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def call_function(*args: Any, **kwargs: Any) -> Any:
        scope = current_scope.get()
        return original(*args, **kwargs) if scope is None else hook(scope, original, *args, **kwargs)

    is_static = isinstance(vars(owner)[name], staticmethod)
    setattr(owner, name, staticmethod(call_function) if is_static else call_function)
