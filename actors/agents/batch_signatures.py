"""Checks the signature of a batch handler, and reduces it to that of one element."""

import operator
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from types import NoneType
from typing import Any, get_args, get_origin

from raybus.actors.agents.handlers import HandlerInput, is_message_type
from raybus.actors.errors import WiringError
from raybus.actors.type_hints import format_annotation, get_union_members, is_subclass


def get_element_input(qualified_name: str, inputs: list[HandlerInput], context_parameters: list[str]) -> HandlerInput:
    """Return the input for one element of the list parameter. Raises `WiringError` for any other parameters."""
    explanation = f"{qualified_name} has max_batch_size"
    if context_parameters:
        raise WiringError(
            f"{explanation}, so one call serves many runs, but {context_parameters[0]!r} is the Context of one turn. "
            "Remove it, and make those calls in an ordinary handler that asks this one."
        )
    if len(inputs) > 1:
        names = " and ".join(repr(handler_input.name) for handler_input in inputs)
        raise WiringError(
            f"{explanation}, so it cannot be a join of {names}. Take one list, such as list[A | B], or join them in "
            "another handler."
        )
    if not inputs[0].is_list:
        type_names = " | ".join(map(format_annotation, inputs[0].types.values())) or "Event"
        raise WiringError(f"{explanation}, so it takes a list. Annotate {inputs[0].name!r} with list[{type_names}].")
    return replace(inputs[0], is_list=False, is_optional=False)


def get_element_hint(qualified_name: str, return_hint: Any) -> Any:
    """Return the annotation of the result for one event, without exceptions. Raises `WiringError` unless a list."""
    elements: list[Any] = []
    for member in get_union_members(return_hint):
        if (get_origin(member) or member) in (list, tuple, Sequence):
            elements += [element for item in get_args(member) if item is not ... for element in get_union_members(item)]
        elif is_message_type(member):
            raise WiringError(
                f"{qualified_name} has max_batch_size, so it returns one result for each event, not one "
                f"{format_annotation(member)}. Annotate it with list[{format_annotation(member)}]."
            )
        else:
            elements.append(member)
    return reduce(operator.or_, (element for element in elements if not is_subclass(element, Exception)), NoneType)
