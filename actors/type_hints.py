"""Reads annotations, postponed ones included, in the scope where they were written."""

import inspect
import sys
from collections.abc import Callable
from contextlib import suppress
from types import FrameType, SimpleNamespace, UnionType
from typing import Any, TypeVar, Union, get_args, get_origin, get_type_hints

from raybus.actors.pydantic_internals import get_generic_metadata

if sys.version_info >= (3, 14):
    # An annotation may name what is defined further down, or only for type checkers, without quotes.
    from functools import partial

    from annotationlib import Format, get_annotations

    annotations = partial(get_annotations, format=Format.FORWARDREF)
    signature = partial(inspect.signature, annotation_format=Format.FORWARDREF)
else:
    annotations = inspect.get_annotations
    signature = inspect.signature


def get_annotation_scope(function: Callable[..., Any]) -> dict[str, Any]:
    """Return the names that a function's annotations can see now.

    Those of the class body and the functions around it are only there while these are running, or in its closure.
    """
    function = inspect.unwrap(function)
    module_globals = getattr(function, "__globals__", {})
    qualified_name = getattr(getattr(function, "__code__", None), "co_qualname", "")
    enclosing_frames: dict[str, FrameType] = {}
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_globals is module_globals and qualified_name.startswith(frame.f_code.co_qualname + "."):
            enclosing_frames.setdefault(frame.f_code.co_qualname, frame)
        frame = frame.f_back
    names = dict(module_globals)
    for _, enclosing_frame in sorted(enclosing_frames.items()):
        # A local that is assigned further down already hides the global of its name.
        for name in (*enclosing_frame.f_code.co_varnames, *enclosing_frame.f_code.co_cellvars):
            names.pop(name, None)
        names.update(enclosing_frame.f_locals)
    for index, cell in enumerate(getattr(function, "__closure__", None) or ()):
        with suppress(ValueError):  # The cell is empty.
            names[function.__code__.co_freevars[index]] = cell.cell_contents
    return names | get_type_parameters(function)


def get_type_parameters(owner: object) -> dict[str, Any]:
    """Return the type parameters that a function or class declares in brackets, by name."""
    return {parameter.__name__: parameter for parameter in getattr(owner, "__type_params__", ())}


def resolve_annotation(annotation: object, scope: dict[str, Any]) -> Any:
    """Return an annotation with its strings evaluated and without `Annotated`."""
    return get_type_hints(SimpleNamespace(__annotations__={"value": annotation}), scope, {})["value"]


def get_resolvable_annotations(function: Callable[..., Any]) -> dict[str, Any]:
    """Return those of a function's annotations that can be resolved now, by parameter or `return`."""
    scope, hints = get_annotation_scope(function), {}
    # Whatever fails here is tried again, and reported, when the agent is inspected.
    with suppress(NameError):
        for name, annotation in get_signature_annotations(function).items():
            with suppress(Exception):
                hints[name] = resolve_annotation(annotation, scope)
    return hints


def get_signature_annotations(function: Callable[..., Any]) -> dict[str, Any]:
    """Return a function's annotations as its signature gives them, which sees through decorators."""
    function_signature = signature(function)
    annotations_by_name = {name: parameter.annotation for name, parameter in function_signature.parameters.items()}
    annotations_by_name["return"] = function_signature.return_annotation
    return {
        name: annotation
        for name, annotation in annotations_by_name.items()
        if annotation is not function_signature.empty
    }


def get_union_members(hint: Any) -> list[Any]:
    """Return the members of a union, or else the hint alone."""
    if type(hint).__name__ == "TypeAliasType":
        return get_union_members(resolve_annotation(hint.__value__, {}))
    if get_origin(hint) in (Union, UnionType):
        return [member for argument in get_args(hint) for member in get_union_members(argument)]
    return [hint]


def has_type_variable(annotation: Any) -> bool:
    """Return whether `annotation` is or contains a type variable, or a generic class without its arguments."""
    if isinstance(annotation, type):
        generic = get_generic_metadata(annotation)
        return bool(generic["parameters"] if generic else getattr(annotation, "__parameters__", ()))
    return isinstance(annotation, TypeVar) or any(map(has_type_variable, get_args(annotation)))


def is_subclass(hint: Any, base: type) -> bool:
    """Return whether `hint` is the class `base` or a subclass of it."""
    return isinstance(hint, type) and base in hint.__mro__


def format_annotation(hint: Any) -> str:
    """Return `hint` formatted approximately as in source code."""
    return hint.__name__ if isinstance(hint, type) else repr(hint).removeprefix("typing.")
