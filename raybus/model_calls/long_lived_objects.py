"""Finds the objects that outlive a turn, which other turns and sessions share."""

import gc
import sys
from collections import deque
from collections.abc import Collection, Iterable
from functools import cache
from itertools import islice
from types import FunctionType, ModuleType
from typing import Any, Final

from raybus.model_calls.object_snapshots import SCALAR_TYPES, copy_members

_MAX_VALUE_COUNT: Final = 2_000
_MAX_SMALL_MEMBER_COUNT: Final = 100
"""A larger container is searched last, since it could use up `_MAX_VALUE_COUNT` alone."""
_CACHED_FUNCTION_TYPE: Final = type(cache(int))


def find_long_lived_ids(values: Iterable[object]) -> set[int]:
    """Return the ids of `values` and, breadth first, of the first objects that they refer to."""
    found: dict[int, object] = {id(value): value for value in values}
    pending, large_groups = deque(found.values()), deque[Collection[object]]()
    while (pending or large_groups) and (budget := _MAX_VALUE_COUNT - len(found)) > 0:
        if not pending:
            members = large_groups.popleft()
        elif len(members := _get_referents(pending.popleft())) > _MAX_SMALL_MEMBER_COUNT:
            large_groups.append(members)
            continue
        for member in list(islice(members, budget)):
            if type(member) not in SCALAR_TYPES and id(member) not in found:
                found[id(member)] = member
                pending.append(member)
    return set(found)


def _get_referents(value: Any) -> Collection[object]:
    """Return the members of a container, or the variables of a module, a class or a function of the application."""
    value_type = type(value)
    if issubclass(value_type, ModuleType | type):
        if _is_library(value.__name__ if issubclass(value_type, ModuleType) else value.__module__):
            return ()
        return [member for name, member in vars(value).copy().items() if not name.startswith("__")]
    if value_type is FunctionType:
        if _is_library(value.__module__):
            return ()
        return [*map(value.__globals__.get, value.__code__.co_names), *gc.get_referents(*value.__closure__ or ())]
    if value_type is _CACHED_FUNCTION_TYPE:
        return () if _is_library(getattr(value, "__module__", None)) else gc.get_referents(value)
    members = value if issubclass(value_type, dict | list | tuple | deque) else copy_members(value) or ()
    return members.values() if isinstance(members, dict) else members


@cache
def _is_library(module_name: object) -> bool:
    package = str(module_name or "builtins").partition(".")[0]
    path = getattr(sys.modules.get(package), "__file__", None) or ""
    return (
        package == "raybus" or package in sys.stdlib_module_names or "site-packages" in path or "dist-packages" in path
    )
