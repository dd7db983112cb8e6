"""Pickles the functions and classes of a script by value, with their globals, annotations and notebook cells."""

import contextlib
import contextvars
import dataclasses
import functools
import importlib
import io
import linecache
import pickle
import sys
import threading
import typing
from collections import deque
from collections.abc import Callable, Mapping
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from pydantic import BaseModel
from ray import cloudpickle

from raybus.cluster.bootstrap import script_annotations

_LOCK_FACTORIES: dict[type, Callable[[], object]] = {
    type(threading.Lock()): threading.Lock,
    type(threading.RLock()): threading.RLock,
}
_CACHE_WRAPPER_TYPE = type(functools.cache(len))


class UnpicklableError(Exception):
    """`error` stopped the pickler. `variable` describes the variable that caused it, or is `None` if unknown."""

    def __init__(self, error: Exception, variable: str | None) -> None:
        super().__init__(error, variable)
        self.error = error
        self.variable = variable


class _Variable(NamedTuple):
    """A value that a function or class refers to."""

    kind: str
    name: str
    owner: str
    value: object


class _Patch(NamedTuple):
    """The call `apply(owner, name, value)`, which restores an annotation after `owner` is unpickled."""

    apply: Callable[[Any, str, Any], None]
    owner: object
    name: str
    value: object


def dumps(root: object) -> bytes:
    """Pickle `root` for `pickle.loads` in a process that lacks the script. Raise `UnpicklableError` on failure."""
    imports: dict[int, tuple[Any, ...]] = {}
    omitted: set[tuple[str, int]] = set()
    # A pickler cannot continue after an error, so each one that has a remedy starts another pass.
    while True:
        file = io.BytesIO()
        pickler = _ScriptPickler(file, imports)
        patch = None
        try:
            pickler.dump(root)
            # Patches follow the root, so that they add no reference cycle to a class that is still being unpickled.
            while pickler.patches:
                patch = pickler.patches.popleft()
                if (patch.name, id(patch.owner)) not in omitted:
                    pickler.dump(tuple(patch))
            pickler.dump(None)
        except Exception as error:
            variable = pickler.find_unpicklable_variable()
            if variable and id(variable.value) not in imports and (reduction := _reduce_to_import(variable.value)):
                imports[id(variable.value)] = reduction
            elif patch is not None:  # Only an annotation needs the value, and it may never be evaluated.
                omitted.add((patch.name, id(patch.owner)))
            else:
                raise UnpicklableError(error, variable and _describe_variable(variable)) from error
        else:
            return pickle.dumps(_Bundle(file.getvalue(), pickler.cells))


def is_picklable(value: object) -> bool:
    """Return whether `value` can be pickled, disregarding the functions and classes that it refers to."""
    return _ShallowPickler(io.BytesIO(), {}).try_dump(value)


class _ScriptPickler(cloudpickle.Pickler):
    """`imports` has the reduction, by `id`, of each object that the unpickling process imports."""

    def __init__(self, file: io.BytesIO, imports: Mapping[int, tuple[Any, ...]]) -> None:
        super().__init__(file)  # type: ignore[no-untyped-call]
        self.patches: deque[_Patch] = deque()
        self.cells: dict[str, Any] = {}
        """The `linecache` entries of notebook cells, which have no file and so no modification time."""
        self._imports = imports
        self._variables: list[_Variable] = []
        self._global_ids: set[int] = set()

    def dump(self, obj: object) -> None:
        super().dump(obj)  # type: ignore[no-untyped-call]

    def find_unpicklable_variable(self) -> _Variable | None:
        """Return the variable whose own value made `dump` fail."""
        for variable in reversed(self._variables):
            pickler = _ShallowPickler(io.BytesIO(), self._imports)
            pickler._global_ids = self._global_ids
            if not pickler.try_dump(variable.value):
                return variable
        return None

    def reducer_override(self, obj: Any) -> Any:
        if id(obj) in self._imports:
            return self._imports[id(obj)]
        if issubclass(type(obj), type):
            return self._reduce_class(obj)
        if type(obj) is FunctionType:
            return self._reduce_function(obj)
        if type(obj) is CodeType:
            match linecache.cache.get(obj.co_filename):
                case (_, None, _, _) as cell:
                    self.cells[obj.co_filename] = cell
        # A lock inside another object stays unpicklable: the copy of a queue or a client would be disconnected.
        if id(obj) in self._global_ids and (reduction := _reduce_process_local(obj)):
            return _reduce_to_import(obj) or reduction
        return NotImplemented if type(obj) in self.dispatch_table else _reduce_definition(obj)

    def _reduce_function(self, function: FunctionType) -> Any:
        reduction = super().reducer_override(function)  # type: ignore[no-untyped-call]
        if reduction is NotImplemented:
            return reduction
        _, slots = reduction[2]
        owner = function.__qualname__
        self._global_ids.update(map(id, slots["__globals__"].values()))
        self._variables += (_Variable("global", name, owner, value) for name, value in slots["__globals__"].items())
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # The cell is empty.
                self._variables.append(_Variable("closure variable", name, owner, cell.cell_contents))
        positional_names = function.__code__.co_varnames[: function.__code__.co_argcount]
        defaults = dict(zip(reversed(positional_names), reversed(function.__defaults__ or ()), strict=False))
        for name, value in (defaults | (function.__kwdefaults__ or {})).items():
            self._variables.append(_Variable("default of the parameter", name, owner, value))
        for name, value in script_annotations.find_annotation_globals(function).items():
            self.patches.append(_Patch(script_annotations.set_annotation_global, function, name, value))
        return reduction

    def _reduce_class(self, cls: type) -> Any:
        is_model = BaseModel in cls.__mro__
        if is_model and _is_script_module(cls.__module__):
            # Only this process can resolve the forward references of a model that has not been used yet.
            typing.cast(type[BaseModel], cls).model_rebuild(raise_errors=False, _parent_namespace_depth=0)
        reduction = super().reducer_override(cls)  # type: ignore[no-untyped-call]
        if reduction is NotImplemented or len(reduction) == 2:
            return reduction
        attributes, _ = reduction[2]
        self._variables += (_Variable("attribute", name, cls.__qualname__, value) for name, value in attributes.items())
        if not is_model:
            for name, annotation in script_annotations.resolve_class_annotations(cls).items():
                self.patches.append(_Patch(script_annotations.set_class_annotation, cls, name, annotation))
        return reduction


class _ShallowPickler(_ScriptPickler):
    """Tests one value. Functions and classes are replaced by a placeholder, so the output cannot be unpickled."""

    def try_dump(self, value: object) -> bool:
        try:
            self.dump(value)
        except Exception:
            return False
        return True

    def _reduce_function(self, function: FunctionType) -> Any:
        return object, ()

    def _reduce_class(self, cls: type) -> Any:
        return NotImplemented if cls is object else (object, ())


def _describe_variable(variable: _Variable) -> str:
    return f"The {variable.kind} {variable.name!r} of {variable.owner}, a {type(variable.value).__name__},"


def _is_script_module(name: object) -> bool:
    """Return whether the module `name` is pickled by value, so that other processes do not import it."""
    return name in ("__main__", "__mp_main__") or name in cloudpickle.list_registry_pickle_by_value()


def _reduce_process_local(value: object) -> tuple[Any, ...] | None:
    """Reduce a lock, context variable or thread-local to a new one, as importing its module would create."""
    if type(value) in _LOCK_FACTORIES:
        return _LOCK_FACTORIES[type(value)], ()
    if type(value) is threading.local and not vars(value):
        return threading.local, ()
    if type(value) is contextvars.ContextVar:
        try:
            return functools.partial(contextvars.ContextVar, default=contextvars.Context().run(value.get)), (
                value.name,
            )
        except LookupError:
            return contextvars.ContextVar, (value.name,)
    return None


def _reduce_definition(value: Any) -> Any:
    """Reduce a definition that cloudpickle breaks, mostly by looking up its name in a script that is not there."""
    value_type: Any = type(value)
    if value is dataclasses.MISSING:  # With a copy of this sentinel, each field of a dataclass would have a default.
        return getattr, (dataclasses, "MISSING")
    if value_type is functools.cached_property:  # Before Python 3.12 it contains a lock.
        return value_type, (value.func,), {"attrname": value.attrname}
    if value_type is _CACHE_WRAPPER_TYPE and (_is_script_module(value.__module__) or "<" in value.__qualname__):
        attributes = {name: item for name, item in vars(value).items() if name != "cache_parameters"}
        return _create_cache_wrapper, (value.__wrapped__, value.cache_parameters()), attributes
    if value_type is typing.TypeVar or not _is_script_module(getattr(value, "__module__", None)):
        return NotImplemented
    if value_type is typing.NewType:
        return value_type, (value.__name__, value.__supertype__), {"__module__": value.__module__}
    if value_type in (typing.ParamSpec, typing.TypeVarTuple):
        return value_type, (value.__name__,)
    if value_type.__name__ == "TypeAliasType":
        constructor: Callable[..., object] = type(value)
        return functools.partial(constructor, type_params=value.__type_params__), (value.__name__, value.__value__)
    reduction = value.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
    if isinstance(reduction, str):
        raise pickle.PicklingError(f"it is pickled as the name {reduction!r}, which only the script's process defines")
    return reduction


def _create_cache_wrapper(function: Callable[..., Any], parameters: dict[str, Any]) -> object:
    return functools.lru_cache(**parameters)(function)


def _reduce_to_import(value: object) -> tuple[Any, ...] | None:
    """Reduce `value` to an import, if it is a global of an importable module."""
    for module_name, module in sys.modules.copy().items():
        if type(module) is ModuleType and vars(module).get("__file__") and not _is_script_module(module_name):
            for name, candidate in vars(module).copy().items():
                if candidate is value:
                    return _import_global, (module_name, name, type(value).__name__)
    return None


def _import_global(module_name: str, name: str, type_name: str) -> object:
    value = getattr(importlib.import_module(module_name), name, None)
    if type(value).__name__ != type_name:
        raise pickle.UnpicklingError(
            f"The global {module_name}.{name} is a {type_name} in the script, which cannot be pickled, but importing "
            f"{module_name} creates none. Create it at import, or in the agent's __init__ or start()."
        )
    return value


class _Bundle:
    """Unpickles as the root object of `data`."""

    def __init__(self, data: bytes, cells: dict[str, Any]) -> None:
        self._arguments = data, cells

    def __reduce__(self) -> tuple[Any, ...]:
        return _load_bundle, self._arguments


def _load_bundle(data: bytes, cells: dict[str, Any]) -> Any:
    linecache.cache.update(cells)
    unpickler = pickle.Unpickler(io.BytesIO(data))
    root = unpickler.load()
    for apply, owner, name, value in iter(unpickler.load, None):
        apply(owner, name, value)
    return root
