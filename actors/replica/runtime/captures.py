"""What a step's function brings along besides its arguments: closure variables, defaults and its bound object.

An immutable capture is part of the call's identity. A mutable one may be the very thing that separates two calls (a
customer's dict) or may have changed since the last attempt (a list of results), so it is only a tie-breaker.
"""

import dis
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import is_dataclass
from functools import cached_property, lru_cache, partial
from itertools import islice
from types import CellType, CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

from pydantic import BaseModel

from raybus.actors.messages import State
from raybus.actors.protocol.step_records import DEEP_LABEL_SUFFIX
from raybus.actors.replica.runtime.frames import StepFrame
from raybus.actors.serialization import compute_fingerprint
from raybus.actors.serialization.fingerprint import (
    IMMUTABLE_SCALAR_TYPES,
    PRIMITIVE_TYPES,
    get_identifying_fields,
    is_data,
)
from raybus.actors.serialization.json_encoders import SEQUENCE_TYPES, SET_TYPES, get_field_values

_MAX_SAMPLED_VALUES = 64
_MAX_SAMPLED_LENGTH = 1_000
"""A tie-breaker hashes only this many values and characters of each, so its cost does not grow with the object."""
_MAX_DEEP_VALUES = 256
_MAX_DEEP_LENGTH = 100_000
_MAX_DEPTH = 8
_MUTABLE = "<mutable>"


class Captures:
    """The captures of one call, by label."""

    def __init__(self) -> None:
        self.immutable: dict[str, object] = {}
        self.variant: dict[str, str] = {}
        self.shared_labels: list[str] = []
        self.distinct_labels: list[str] = []
        self.outer_labels: list[str] = []
        self.has_context = False


class CaptureReader:
    """Reads the captures of one handler's steps."""

    def __init__(self, handler: Callable[..., Any], agent: object, context_type: type) -> None:
        self._handler = handler
        self._agent = agent
        self._context_type = context_type

    @cached_property
    def _outer_cells(self) -> dict[int, CellType]:
        """The closure cells that exist before any turn. Like globals, they can change between attempts."""
        cells: dict[int, CellType] = {}
        level: dict[int, Any] = {id(value): value for value in (self._handler, self._agent)}
        for _ in range(_MAX_DEPTH):
            members: list[object] = []
            for value in level.values():
                if isinstance(value, FunctionType):
                    cells.update((id(cell), cell) for cell in value.__closure__ or ())
                members += (member for _, member, _ in _iter_members(value))
                if not isinstance(value, type):
                    members += _get_instance_dict(value).values()
            level = {id(member): member for member in members if callable(member)}
        return cells

    def read(self, frame: StepFrame, function: Callable[..., Any], arguments: Mapping[str, object]) -> Captures:
        """Return the captures of `function`, and of those `arguments` that the argument hash knows only by type.

        `frame` is the turn's own frame.
        """
        captures = Captures()
        pending: deque[tuple[str, object, bool]] = deque([("", function, False)])
        pending += ((label, value, True) for label, value in arguments.items() if _holds_non_data(value))
        visited: set[int] = set()
        while pending:
            label, value, is_variable = pending.popleft()
            if isinstance(value, self._context_type):
                captures.has_context = True
            elif value is self._agent or isinstance(value, ModuleType):
                continue
            elif isinstance(value, FunctionType | MethodType | partial):
                if id(value) not in visited:
                    visited.add(id(value))
                    for name, member, cell in _iter_members(value):
                        member_label = f"{label}.{name}" if label else name
                        if is_outer := id(cell) in self._outer_cells:
                            captures.outer_labels.append(member_label)
                        pending.append((member_label, member, is_outer))
            else:
                self._add_value(captures, frame, function, label or "self", value, is_variable)
        return captures

    def _add_value(
        self, captures: Captures, frame: StepFrame, function: object, label: str, value: object, is_variable: bool
    ) -> None:
        if isinstance(value, IMMUTABLE_SCALAR_TYPES) and not is_variable:
            captures.immutable[label] = value
            return
        previous_captures = frame.previous_captures = frame.previous_captures or {}
        slot = (getattr(function, "__code__", None) or type(function), label)
        previous, deep_hash = previous_captures.get(slot, (_MUTABLE, ""))
        if previous is not _MUTABLE:
            (captures.shared_labels if previous is value else captures.distinct_labels).append(label)
        is_mutable_model = isinstance(value, BaseModel) and not value.model_config.get("frozen")
        if not (is_variable or (is_mutable_model and id(value) in map(id, self.list_long_lived_values()))):
            tuple_hashes = frame.tuple_hashes = frame.tuple_hashes or {}
            if (immutable_parts := _get_immutable_parts(value, _MAX_DEPTH, tuple_hashes)) is not _MUTABLE:
                captures.immutable[label] = compute_fingerprint(immutable_parts)
        if previous is not value:
            deep_hash = _hash_deep_sample(value)
        previous_captures[slot] = (value, deep_hash)
        captures.variant[label] = _hash_sample(value)
        captures.variant[label + DEEP_LABEL_SUFFIX] = deep_hash

    def list_long_lived_values(self) -> list[object]:
        """Return what the agent, the handler's module or an outer closure holds, as they do a client."""
        holders = (getattr(self._agent, "__dict__", {}), vars(type(self._agent)))
        held_values = [item for holder in holders for item in holder.values()]
        held_values += getattr(self._handler, "__globals__", {}).values()
        for cell in self._outer_cells.values():
            with suppress(ValueError):  # The variable is not assigned yet.
                held_values.append(cell.cell_contents)
        return held_values


def _holds_non_data(root: object) -> bool:
    """Return whether `root`, or one of the first values in it, is something that is hashed only by its name."""
    values = [root]
    for value in values:
        if callable(value) or not is_data(value):
            return True
        if not isinstance(value, IMMUTABLE_SCALAR_TYPES):
            fields = value if isinstance(value, dict) else get_field_values(value) or {}
            members = value if isinstance(value, (*SEQUENCE_TYPES, *SET_TYPES)) else fields.values()
            values += islice(members, _MAX_SAMPLED_VALUES - len(values))
    return False


def _iter_members(value: object) -> Iterator[tuple[str, object, CellType | None]]:
    """Yield the name, value and closure cell of everything that a callable carries with it."""
    if isinstance(value, MethodType):
        yield from (("self", value.__self__, None), ("method", value.__func__, None))
    elif isinstance(value, partial):
        named = {"function": value.func, **{str(index): item for index, item in enumerate(value.args)}}
        yield from ((name, member, None) for name, member in (named | value.keywords).items())
    elif isinstance(value, FunctionType):
        code = value.__code__
        for name, cell in zip(code.co_freevars, value.__closure__ or (), strict=True):
            if name not in _get_rebound_names(code):
                with suppress(ValueError):  # The variable is not assigned yet.
                    yield name, cell.cell_contents, cell
        # `lambda item=item:` is a capture. The defaults of a module's function are the same for every call.
        if "<locals>" in code.co_qualname:
            positional = zip(code.co_varnames[: code.co_argcount][::-1], (value.__defaults__ or ())[::-1], strict=False)
            yield from ((name, default, None) for name, default in (*positional, *(value.__kwdefaults__ or {}).items()))


@lru_cache(maxsize=1024)
def _get_rebound_names(code: CodeType) -> frozenset[str]:
    """Return the `nonlocal` variables that `code` assigns. They are its output, and do not identify a call."""
    names = {step.argval for step in dis.get_instructions(code) if step.opname in ("STORE_DEREF", "DELETE_DEREF")}
    return frozenset(names.union(*(_get_rebound_names(item) for item in code.co_consts if isinstance(item, CodeType))))


def _get_immutable_parts(value: Any, depth: int, tuple_hashes: dict[int, tuple[object, str]]) -> object:
    """Return `value` without the mutable containers in it. A model counts as a record, unless it is a `State`."""
    if isinstance(value, IMMUTABLE_SCALAR_TYPES):
        return value
    if depth and isinstance(value, tuple | frozenset):
        if id(value) not in tuple_hashes:
            items = [_get_immutable_parts(item, depth - 1, tuple_hashes) for item in value]
            tuple_hashes[id(value)] = (value, compute_fingerprint(items if isinstance(value, tuple) else value))
        return [tuple_hashes[id(value)][1]]
    is_frozen_dataclass = is_dataclass(type(value)) and type(value).__dataclass_params__.frozen
    if depth and (is_frozen_dataclass or (isinstance(value, BaseModel) and not isinstance(value, State))):
        fields = get_identifying_fields(value) or {}
        parts = {name: _get_immutable_parts(item, depth - 1, tuple_hashes) for name, item in fields.items()}
        return {name: part for name, part in parts.items() if part is not _MUTABLE}
    return _MUTABLE


def _hash_sample(root: object) -> str:
    """Hash the first values of `root`, breadth first. Only `root` itself is opened if it is not data."""
    values: list[object] = [root]
    sample: list[object] = []
    for value in values:
        members: Iterable[object] = ()
        if isinstance(value, str | bytes):
            sample += (len(value), value[:_MAX_SAMPLED_LENGTH])
        elif isinstance(value, IMMUTABLE_SCALAR_TYPES):
            sample.append(value)
        elif isinstance(value, (dict, *SEQUENCE_TYPES, *SET_TYPES)):
            sample.append(len(value))
            members = (part for item in value.items() for part in item) if isinstance(value, dict) else value
        else:
            members = (get_field_values(value) or (_get_instance_dict(value) if value is root else {})).values()
        with suppress(RuntimeError):  # Another thread has resized the container.
            values += islice(members, _MAX_SAMPLED_VALUES - len(values))
    return compute_fingerprint(*sample)[:16]


def _hash_deep_sample(root: object) -> str:
    """Hash more of `root` than `_hash_sample` does, with its slots and the public attributes of nested objects."""
    values: list[object] = [root]
    sample: list[object] = []
    for value in values:
        members: Iterable[object] = ()
        if isinstance(value, IMMUTABLE_SCALAR_TYPES):
            sample.append(value[:_MAX_DEEP_LENGTH] if isinstance(value, str | bytes) else value)
        elif isinstance(value, (dict, *SEQUENCE_TYPES)):
            members = value.values() if isinstance(value, dict) else value
        elif not isinstance(value, ModuleType):
            members = (member for name, member in _iter_attributes(value) if value is root or not name.startswith("_"))
        with suppress(RuntimeError):  # Another thread has resized the container.
            values += islice(members, _MAX_DEEP_VALUES - len(values))
    return compute_fingerprint(
        *(item if type(item) in PRIMITIVE_TYPES else compute_fingerprint(item) for item in sample)
    )[:16]


def _iter_attributes(value: object) -> Iterator[tuple[str, object]]:
    """Yield the instance attributes of `value`, without calling a property."""
    yield from ((name, member) for name, member in _get_instance_dict(value).items() if isinstance(name, str))
    for base in type(value).__mro__:
        for name, descriptor in vars(base).items() if "__slots__" in vars(base) else ():
            if isinstance(descriptor, MemberDescriptorType):
                with suppress(AttributeError):  # The slot is not assigned yet.
                    yield name, descriptor.__get__(value)


def _get_instance_dict(value: object) -> Mapping[Any, object]:
    """Return the instance's `__dict__`, or an empty one. No `__getattr__` runs, since a proxy's may raise."""
    try:
        return object.__getattribute__(value, "__dict__")  # type: ignore[no-any-return]
    except Exception:
        return {}
