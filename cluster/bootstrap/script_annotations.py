"""Finds what the string annotations of a script's code refer to, which cloudpickle leaves out of a pickle."""

import contextlib
import dataclasses
import re
import sys
import typing
from collections.abc import Iterator
from types import CodeType, FunctionType, GenericAlias, ModuleType, UnionType
from typing import Any

from raybus.actors import type_checking_imports, type_hints

_IDENTIFIER = re.compile(r"(?<![\w.])[^\W\d]\w*")


def find_annotation_globals(function: FunctionType) -> dict[str, Any]:
    """Return the types and modules that string annotations in `function`, or in code nested in it, may name.

    The annotations of nested code are indistinguishable from other string constants, so the result is a superset.
    """
    globals_by_name: dict[str, Any] = {}
    pending: list[object] = [function.__code__, *type_hints.annotations(function).values()]
    while pending:
        for text in _iterate_strings(pending.pop()):
            for name in _IDENTIFIER.findall(text):
                if name not in globals_by_name and _is_type_or_module(value := function.__globals__.get(name)):
                    globals_by_name[name] = value
                    pending.append(value)  # An alias can contain forward references of its own.
    if imports := type_checking_imports.find_imports(function):
        globals_by_name[type_checking_imports.GLOBAL_NAME] = imports
    return globals_by_name


def resolve_class_annotations(cls: type) -> dict[str, Any]:
    """Return the evaluated form of each annotation of `cls` that contains a string and can be evaluated."""
    module_globals = getattr(sys.modules.get(cls.__module__), "__dict__", {})
    scope = module_globals | {cls.__name__: cls} | type_hints.get_type_parameters(cls)
    resolved: dict[str, Any] = {}
    for name, annotation in type_hints.annotations(cls).items():
        if any(_iterate_strings(annotation)):
            # One annotation at a time, so that a name imported under TYPE_CHECKING affects no other.
            holder = type(cls.__name__, (), {"__annotations__": {name: annotation}})
            with contextlib.suppress(Exception):
                resolved |= typing.get_type_hints(holder, dict(vars(cls)), scope, include_extras=True)
    return resolved


def set_annotation_global(function: FunctionType, name: str, value: object) -> None:
    """Make the global `name` visible to the annotations of the unpickled `function`."""
    function.__globals__.setdefault(name, value)


def set_class_annotation(cls: type, name: str, annotation: Any) -> None:
    """Replace a string annotation of the unpickled `cls`, whose module does not exist in this process."""
    cls.__annotations__ = type_hints.annotations(cls) | {name: annotation}
    field: dataclasses.Field[Any] | None = vars(cls).get("__dataclass_fields__", {}).get(name)
    if field is not None:
        field.type = annotation


def _iterate_strings(value: object) -> Iterator[str]:
    """Yield the strings in an annotation, or among the constants of a code object."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, typing.ForwardRef):
        yield value.__forward_arg__
    elif isinstance(value, CodeType):
        yield from _iterate_strings(value.co_consts)
    else:
        for item in value if isinstance(value, tuple | list) else typing.get_args(value):
            yield from _iterate_strings(item)


def _is_type_or_module(value: object) -> bool:
    value_type = type(value)  # `isinstance` would evaluate a lazy proxy.
    return issubclass(value_type, (type, ModuleType, GenericAlias, UnionType)) or (
        value_type.__module__ in ("typing", "typing_extensions")
    )
