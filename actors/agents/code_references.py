"""Finds the message classes that a handler's code refers to, which it may publish with `ctx`."""

import contextlib
import inspect
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

from raybus.actors.agents.handlers import is_message_type


def find_referenced_topics(agent_class: type, function: Any) -> tuple[str, ...]:
    """Return the topics of the message classes in `function`, and in the functions of its module that it refers to."""
    handler = inspect.unwrap(function)
    topics: set[str] = set()
    visited: set[FunctionType] = set()
    pending = [handler]
    while pending:
        value = pending.pop()
        if type(value) in (staticmethod, classmethod):  # `isinstance` would evaluate a lazy proxy.
            pending.append(value.__func__)
        elif type(value) is FunctionType:
            if value not in visited and value.__module__ == handler.__module__:
                visited.add(value)
                pending += _iter_referenced_values(agent_class, value)
        elif issubclass(type(value), type) and is_message_type(value):
            topics.add(value.__topic__)
    return tuple(sorted(filter(None, topics)))


def _iter_referenced_values(agent_class: type, function: FunctionType) -> Iterator[object]:
    """Yield what the names in `function` are bound to in its closure, its module, imported modules and the agent."""
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # The variable is not assigned yet.
            yield cell.cell_contents
    names = set(_iter_names(function.__code__))
    namespaces = [function.__globals__, *map(vars, agent_class.__mro__)]
    namespaces += [vars(value) for value in map(function.__globals__.get, names) if type(value) is ModuleType]
    for namespace in namespaces:
        yield from (namespace[name] for name in names if name in namespace)


def _iter_names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iter_names(constant)
