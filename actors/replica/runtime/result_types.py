"""Derives the type and the codec of a step's result from the return annotation of its function."""

import dataclasses
import functools
import inspect
import operator
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from types import NoneType, UnionType
from typing import Any, Self, TypeVar, Union, get_args, get_origin

from pydantic import BaseModel
from typing_extensions import is_protocol

from raybus.actors import type_checking_imports, type_hints
from raybus.actors.errors import InvalidValue
from raybus.actors.serialization import Codec, get_codec
from raybus.actors.serialization.typed_json import TypedCodec

_Unresolved = TypeVar("_Unresolved")
"""The result type of a function whose return annotation cannot be evaluated."""


def get_result_codec(name: str, function: Callable[..., Any]) -> Codec[Any]:
    """Return the codec for the result of the step `name`. Raise `InvalidValue` if `function`'s return type has none."""
    result_type = get_result_type(name, function)
    try:
        try:
            return _create_codec_cached(result_type)
        except TypeError:  # `result_type` is not hashable.
            return _create_codec(result_type)
    except InvalidValue as error:
        raise InvalidValue(f"The step {name!r} was not started, since its result could not be kept. {error}") from None


def get_result_type(name: str, function: Callable[..., Any]) -> Any:
    """Return the declared result type of the step `name`, which calls `function`.

    It is `Any` without an annotation, and a type variable if the annotation cannot be evaluated.
    """
    while isinstance(function, functools.partial):
        function = function.func
    if isinstance(function, type):
        return function
    if inspect.isroutine(function):
        routine = inspect.unwrap(function)
    elif "__wrapped__" in getattr(function, "__dict__", ()):  # An RPC proxy would pass `hasattr` for any name.
        return get_result_type(name, vars(function)["__wrapped__"])
    else:
        routine = inspect.unwrap(type(function).__call__)
    annotation = type_hints.annotations(routine).get("return", Any)
    if isinstance(annotation, type):
        return annotation
    routine = getattr(routine, "__func__", routine)
    # In the cache, a closure would keep its turn's messages and state alive.
    result_type = (_resolve if getattr(routine, "__closure__", None) else _resolve_cached)(routine)
    if result_type is Self:
        owner = getattr(function, "__self__", None)
        return _Unresolved if owner is None else owner if isinstance(owner, type) else type(owner)
    return result_type


def _resolve(function: Any) -> Any:
    annotation, scope = type_hints.annotations(function)["return"], type_hints.get_annotation_scope(function)
    try:
        return _remove_streams(_unwrap_awaitable(type_hints.resolve_annotation(annotation, scope)))
    except Exception:  # It is valid only for a type checker, as is a name imported under TYPE_CHECKING.
        pass
    with suppress(Exception):
        result_type = _unwrap_awaitable(type_checking_imports.resolve(annotation, function, scope))
        # A library does not check such an annotation at run time, so it serves only to reject a step early.
        if all(
            member is NoneType or _is_unstorable_class(member) for member in type_hints.get_union_members(result_type)
        ):
            return result_type
    return _Unresolved


def _unwrap_awaitable(annotation: Any) -> Any:
    return get_args(annotation)[-1] if get_origin(annotation) in (Awaitable, Coroutine) else annotation


def _remove_streams(annotation: Any) -> Any:
    """Reduce `Completion | Stream[Chunk]`, the return type of a method with a `stream` parameter, to `Completion`."""
    if get_origin(annotation) not in (Union, UnionType):
        return annotation
    members = [
        member
        for member in get_args(annotation)
        if not any(hasattr(get_origin(member) or member, name) for name in ("__next__", "__anext__"))
    ]
    if len(members) == len(get_args(annotation)) or all(member is NoneType for member in members):
        return annotation
    return functools.reduce(operator.or_, members)


def _is_unstorable_class(annotation: Any) -> bool:
    """Return whether `annotation` is a concrete class that has no codec."""
    if not isinstance(annotation, type) or inspect.isabstract(annotation) or is_protocol(annotation):
        return False
    try:
        get_codec(annotation)
    except InvalidValue:
        return not issubclass(annotation, dict | tuple | BaseModel) and not dataclasses.is_dataclass(annotation)
    return False


def _create_codec(result_type: Any) -> Codec[Any]:
    if not type_hints.has_type_variable(result_type):
        return get_codec(result_type)
    try:
        return TypedCodec(result_type)
    except InvalidValue:
        if isinstance(result_type, TypeVar):  # Its bound, such as a protocol, has subtypes that can be stored.
            return TypedCodec(Any)
        raise


_resolve_cached: Callable[[Any], Any] = functools.lru_cache(maxsize=256)(_resolve)
_create_codec_cached: Callable[[Any], Codec[Any]] = functools.lru_cache(maxsize=4096)(_create_codec)
