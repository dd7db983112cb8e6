"""Every use of a private API of LangGraph or LangChain. Importing this module fails if one of them is missing."""

import importlib
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from functools import lru_cache
from itertools import count
from types import SimpleNamespace
from typing import Any, cast

from langchain_core.language_models import BaseChatModel
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import BaseTool
from langgraph.channels import UntrackedValue
from langgraph.types import PregelExecutableTask, Send

from raybus.actors.serialization.typed_json import resolve_class

try:
    from langchain_core.tools.base import _format_output as format_tool_output
    from langgraph._internal._constants import (
        CONFIG_KEY_CHECKPOINTER,
        CONFIG_KEY_READ,
        CONFIG_KEY_SCRATCHPAD,
        PUSH,
        RESUME,
        RETURN,
    )
    from langgraph._internal._scratchpad import PregelScratchpad
    from langgraph.checkpoint.serde import jsonplus
    from langgraph.pregel import Pregel
    from langgraph.pregel import _runner as task_runner
    from langgraph.pregel._algo import sanitize_untracked_values_in_send
    from langgraph.pregel._messages import ensure_message_ids
    from langgraph.pregel._retry import _checkpoint_ns_for_parent_command as get_parent_namespace

    apply_allowlist = Pregel._apply_checkpointer_allowlist
    _REQUIRED_ATTRIBUTES = (
        BaseChatModel._agenerate_with_cache,
        BaseChatModel._generate_with_cache,
        BaseChatModel._get_invocation_params,
        BaseChatModel._requires_finish_signal,
        BaseChatModel._should_stream,
        BaseTool._filter_injected_args,
        *(getattr(task_runner, name) for name in ("arun_with_retry", "run_with_retry")),
    )
except (ImportError, AttributeError) as error:
    raise ImportError(
        f"raybus needs a private API that this version of LangGraph or LangChain lacks ({error}). "
        "Install langgraph 1.3 and langchain-core 1.9."
    ) from None

__all__ = [
    "CONFIG_KEY_CHECKPOINTER",
    "CONFIG_KEY_SCRATCHPAD",
    "RETURN",
    "apply_allowlist",
    "format_tool_output",
    "get_parent_namespace",
    "task_runner",
]


def get_channels(task: PregelExecutableTask) -> Mapping[str, Any]:
    """Return the channels of the graph invocation that `task` belongs to."""
    return cast(Mapping[str, Any], task.config["configurable"][CONFIG_KEY_READ].args[1])


def is_function_call(task: PregelExecutableTask) -> bool:
    """Return whether `task` is a call of a `@task` function."""
    return task.path[0] == PUSH and task.path[-1] is True


def finalize_writes(task: PregelExecutableTask) -> list[tuple[str, Any]]:
    """Give the messages that `task` has written their ids, and return the writes that a checkpoint would store."""
    channels, writes = get_channels(task), [write for write in task.writes if write[0] != RESUME]
    ensure_message_ids(channels, writes)
    task.writes.clear()
    task.writes.extend(writes)
    return [
        (name, sanitize_untracked_values_in_send(value, channels) if isinstance(value, Send) else value)
        for name, value in writes
        if not isinstance(channels.get(name), UntrackedValue)
    ]


def list_model_parameters(model: BaseChatModel, stop: list[str] | None, options: Mapping[str, Any]) -> dict[str, Any]:
    return model._get_invocation_params(stop=stop, **options)


def has_finish_signal(model: BaseChatModel) -> bool:
    """Return whether the protocol of `model` ends each complete stream with a finish reason."""
    return type(model)._requires_finish_signal is not BaseChatModel._requires_finish_signal


def filter_injected_arguments(tool: BaseTool, arguments: dict[str, Any]) -> dict[str, Any]:
    return tool._filter_injected_args(arguments)


def _create_detached_scratchpad() -> PregelScratchpad:
    """Return a scratchpad for a tool that is called outside a node, as by `on_interrupt`."""
    counters = {name: count().__next__ for name in ("call_counter", "interrupt_counter", "subgraph_counter")}
    return PregelScratchpad(step=0, stop=0, get_null_resume=lambda _: None, resume=[], **counters)


class ScratchpadFactory:
    """Creates the scratchpad of each pass of a node or a tool, from which `interrupt()` takes its answers."""

    def __init__(self, config: RunnableConfig) -> None:
        self._scratchpad = config["configurable"].get(CONFIG_KEY_SCRATCHPAD) or _create_detached_scratchpad()
        self._subgraph_numbers: list[int] = []

    def create_scratchpad(self, answers: Sequence[Any]) -> Any:
        """Each pass gives its subgraphs the same numbers, which are part of their checkpoints' namespaces."""
        repeated_numbers = iter(list(self._subgraph_numbers))

        def get_subgraph_number() -> int:
            if (number := next(repeated_numbers, None)) is None:
                self._subgraph_numbers.append(number := self._scratchpad.subgraph_counter())
            return number

        return replace(
            self._scratchpad,
            resume=list(answers),
            interrupt_counter=count().__next__,
            subgraph_counter=get_subgraph_number,
        )


_is_decoding: ContextVar[bool] = ContextVar("raybus_is_decoding", default=False)
_resolve_class_cached = lru_cache(maxsize=1024)(resolve_class)


class _ClassResolver:
    """Stands for a module, and also finds the classes that were pickled by value, which are in no module."""

    def __init__(self, module_name: str) -> None:
        self._module_name = module_name

    def __getattr__(self, name: str) -> Any:
        module = sys.modules.get(self._module_name)
        return getattr(module, name, None) or _resolve_class_cached(f"{self._module_name}:{name}")


def _import_module(name: str) -> object:
    return _ClassResolver(name) if _is_decoding.get() else importlib.import_module(name)


@contextmanager
def resolve_script_classes() -> Iterator[None]:
    """Let LangGraph's serializer load instances of the classes of an app's script, which it would return as dicts."""
    token = _is_decoding.set(True)
    try:
        yield
    finally:
        _is_decoding.reset(token)


vars(jsonplus)["importlib"] = SimpleNamespace(import_module=_import_module)
