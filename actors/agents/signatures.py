"""Derives an agent class's handler definitions from the signatures of its `@on` methods."""

import inspect
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from types import NoneType
from typing import Any, Never, NoReturn, get_args, get_origin

from pydantic import BaseModel

from raybus.actors import type_hints
from raybus.actors.agents import batch_signatures
from raybus.actors.agents.code_references import find_referenced_topics
from raybus.actors.agents.context import Context
from raybus.actors.agents.handlers import (
    HandlerDefinition,
    HandlerInput,
    HandlerMetadata,
    get_metadata,
    index_by_topic,
    is_builtin_message_type,
    is_message_type,
)
from raybus.actors.errors import WiringError
from raybus.actors.messages import Event, Failure, Message, RunEnded, State
from raybus.actors.protocol.plan import RUN_ENDED_TOPIC
from raybus.actors.topics import ERROR_PREFIX, patterns_overlap
from raybus.actors.type_hints import format_annotation, get_union_members, is_subclass

_UNDECLARED_RETURN_TYPES = (NoneType, Any, object, NoReturn, Never)


def get_handlers(cls: type) -> tuple[HandlerDefinition, ...]:
    """Return an agent class's handlers, inherited ones first.

    An override stays a handler without an `@on` of its own. Setting the name to None removes the handler.
    """
    members: dict[str, Any] = {}
    metadata_by_name: dict[str, HandlerMetadata] = {}
    for base in reversed(cls.__mro__):
        members.update(vars(base))
        metadata_by_name.update(
            {name: metadata for name, member in vars(base).items() if (metadata := get_metadata(member))}
        )
    handlers = tuple(
        _inspect_handler(cls, name, members[name], metadata)
        for name, metadata in metadata_by_name.items()
        if members[name] is not None
    )
    if not handlers:
        raise WiringError(f"{cls.__name__} has no handler. Put @on above a method that takes a message.")
    states = dict.fromkeys(handler.state_parameter[1] for handler in handlers if handler.state_parameter)
    if len(states) > 1:
        raise WiringError(
            f"{cls.__name__} uses the State classes {' and '.join(map(format_annotation, states))}, but an agent "
            "has one. "
            "Merge them, or split the agent."
        )
    return handlers


def _iter_wrapped_functions(function: Any) -> Iterator[Any]:
    while function is not None:
        yield function
        function = getattr(function, "__wrapped__", None)


def _inspect_handler(cls: type, name: str, function: Any, metadata: HandlerMetadata) -> HandlerDefinition:
    qualified_name = f"{cls.__name__}.{name}"
    parameters = _get_parameters(qualified_name, name, function)
    annotations = _resolve_annotations(qualified_name, function, metadata)
    inputs: list[HandlerInput] = []
    states: list[tuple[str, type[State]]] = []
    contexts: list[str] = []
    for parameter in parameters:
        if parameter.name not in annotations:
            raise WiringError(
                f"{qualified_name} has no annotation on {parameter.name!r}. "
                "Annotate it with a message type, a State subclass or Context."
            )
        hint = annotations[parameter.name]
        if is_subclass(hint, Context):
            contexts.append(parameter.name)
        elif is_subclass(hint, State) and hint is not State:
            states.append((parameter.name, hint))
        else:
            inputs.append(_inspect_input(qualified_name, parameter, hint, metadata))
    if len(states) > 1 or len(contexts) > 1:
        raise WiringError(f"{qualified_name} takes {'a State' if states[1:] else 'the Context'} twice. Keep one.")
    if not inputs:
        raise WiringError(
            f"{qualified_name} takes no message, so nothing would call it. Add a parameter of a Message subclass, "
            'or take `event: Event` under @on("some.pattern").'
        )
    return_hint = annotations.get("return", NoneType)
    if metadata.max_batch_size:
        inputs = [batch_signatures.get_element_input(qualified_name, inputs, contexts)]
        return_hint = batch_signatures.get_element_hint(qualified_name, return_hint)
    elif len(inputs) > 1 or inputs[0].is_list:
        _check_join(qualified_name, inputs, parameters, annotations, metadata)
    else:
        inputs = [replace(inputs[0], is_optional=False)]
    return HandlerDefinition(
        name,
        tuple(inputs),
        state_parameter=states[0] if states else None,
        context_parameter=contexts[0] if contexts else None,
        is_sync=not any(map(inspect.iscoroutinefunction, _iter_wrapped_functions(function))),
        emits=_get_output_types(qualified_name, return_hint, metadata),
        observe=metadata.observe,
        ordered=metadata.ordered,
        referenced_topics=find_referenced_topics(cls, function) if contexts else (),
        max_batch_size=metadata.max_batch_size,
        batch_timeout=metadata.batch_timeout,
    )


def _get_parameters(qualified_name: str, name: str, function: Any) -> list[inspect.Parameter]:
    """Return the parameters after `self` of a method that can serve as a handler."""
    if name in ("start", "stop"):
        raise WiringError(f"{qualified_name} is called when the agent {name}s, so it cannot be a handler. Rename it.")
    if isinstance(function, staticmethod | classmethod) or not callable(function):
        raise WiringError(f"{qualified_name} is a handler, so it must be an ordinary method that takes self.")
    if any(
        inspect.isgeneratorfunction(layer) or inspect.isasyncgenfunction(layer)
        for layer in _iter_wrapped_functions(function)
    ):
        raise WiringError(
            f"{qualified_name} yields, but a turn's messages commit together. "
            "Return a list or call ctx.publish; for text as it comes, call ctx.stream."
        )
    parameters = list(type_hints.signature(function).parameters.values())
    if not parameters or (
        parameters[0].name != "self" and parameters[0].name in type_hints.get_signature_annotations(function)
    ):
        raise WiringError(f"{qualified_name} must take self and then a message.")
    for parameter in parameters[1:]:
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise WiringError(
                f"{qualified_name} has the {parameter.kind.description} parameter {parameter.name!r}, but a handler's "
                "arguments are passed by name. Use named parameters, and functools.wraps in a decorator."
            )
    return parameters[1:]


def _resolve_annotations(qualified_name: str, function: Any, metadata: HandlerMetadata) -> dict[str, Any]:
    """Return the resolved annotations. An override inherits those that it leaves out."""
    annotations = dict(metadata.hints)
    resolved_names = {"self", *(metadata.hints if get_metadata(function) is metadata else ())}
    for name, annotation in type_hints.get_signature_annotations(function).items():
        if name not in resolved_names:
            try:
                annotations[name] = type_hints.resolve_annotation(annotation, type_hints.get_annotation_scope(function))
            except Exception as error:
                text = getattr(annotation, "__forward_arg__", annotation)
                raise WiringError(
                    f"{qualified_name} has the annotation {text!r}, which cannot be read: {error}. Define or "
                    "import its types above the agent, and not under `if TYPE_CHECKING`."
                ) from None
    return annotations


def _inspect_input(
    qualified_name: str, parameter: inspect.Parameter, hint: Any, metadata: HandlerMetadata
) -> HandlerInput:
    members = [member for member in get_union_members(hint) if member is not NoneType]
    is_list = len(members) == 1 and get_origin(members[0]) in (list, Sequence) and bool(get_args(members[0]))
    if is_list:
        members = get_union_members(get_args(members[0])[0])
    if not members or not all(member is Event or is_message_type(member) for member in members):
        advice = _suggest_base_class(members, "Message or State") or (
            "A parameter is a Message subclass, a union or a list of them, an Event, a State subclass or Context. "
            "Pass anything else to bind()."
        )
        raise WiringError(f"{qualified_name} cannot be given `{parameter.name}: {format_annotation(hint)}`. {advice}")
    types = index_by_topic(member for member in members if member is not Event)
    if RUN_ENDED_TOPIC in types and not metadata.observe:
        raise WiringError(f"{qualified_name} takes RunEnded, which only observers get. Use @on(observe=True).")
    if Event in members and not metadata.patterns:
        raise WiringError(
            f'{qualified_name} takes an Event, which has no topic of its own. Name some, as in @on("search.*") or '
            '@on(">"). The envelope of a typed message is ctx.event.'
        )
    handler_input = HandlerInput(
        parameter.name, tuple(types), types, None, is_list, parameter.default is None, Event not in members
    )
    return _apply_patterns(qualified_name, handler_input, metadata.patterns) if metadata.patterns else handler_input


def _suggest_base_class(message_types: Iterable[Any], base: str) -> str:
    """Return advice if one of `message_types` is a plain pydantic model that should derive from `base`."""
    for message_type in message_types:
        if is_subclass(message_type, BaseModel) and not issubclass(message_type, Message | State | Event):
            return f"{format_annotation(message_type)} is a plain pydantic model: make it a subclass of {base}."
    return ""


def _apply_patterns(qualified_name: str, handler_input: HandlerInput, patterns: tuple[str, ...]) -> HandlerInput:
    """Subscribe a parameter to `patterns`, on each topic of which it must have a type."""
    message_types = [message_type for message_type in handler_input.types.values() if message_type is not RunEnded]
    if len(message_types) == 1 and handler_input.is_typed and not is_builtin_message_type(message_types[0]):
        handler_input = replace(handler_input, fallback_type=message_types[0])
    for pattern in patterns:
        if pattern.startswith(ERROR_PREFIX) and handler_input.is_typed and Failure not in message_types:
            raise WiringError(f"{qualified_name} takes {pattern!r}, where only failures go. Annotate it with Failure.")
        if handler_input.is_typed and handler_input.get_declared_type(pattern) is None:
            advice = (
                f"Failures are published on {ERROR_PREFIX + pattern!r}."
                if message_types == [Failure]
                else "Leave the pattern out, or add `| Event` to the annotation."
            )
            raise WiringError(
                f"{qualified_name} has no type in {handler_input.name!r} for events on {pattern!r}. {advice}"
            )
    return replace(
        handler_input, patterns=(*patterns, RUN_ENDED_TOPIC) if RUN_ENDED_TOPIC in handler_input.types else patterns
    )


def _check_join(
    qualified_name: str,
    inputs: list[HandlerInput],
    parameters: list[inspect.Parameter],
    types: dict[str, Any],
    metadata: HandlerMetadata,
) -> None:
    explanation = f"{qualified_name} is a join, since it takes several messages,"
    if metadata.observe:
        raise WiringError(f"{explanation} and an observer takes one at a time. Use one parameter, such as `A | B`.")
    if metadata.patterns:
        raise WiringError(f"{explanation} and its parameters' types give its topics. Leave the pattern out of @on.")
    defaults = {parameter.name: parameter.default for parameter in parameters}
    for index, handler_input in enumerate(inputs):
        has_default = defaults[handler_input.name] is not inspect.Parameter.empty
        if not (handler_input.is_list or handler_input.is_optional) and (
            has_default or NoneType in get_union_members(types[handler_input.name])
        ):
            raise WiringError(f"{explanation} and can go without {handler_input.name!r} only if its default is None.")
        for other_input in inputs[:index]:
            for topic, message_type in handler_input.types.items():
                if any(patterns_overlap(topic, pattern) for pattern in other_input.patterns):
                    raise WiringError(
                        f"{explanation} but {other_input.name!r} and {handler_input.name!r} both take {topic!r}, "
                        f"which is ambiguous. Use one parameter of list[{format_annotation(message_type)}]."
                    )


def _get_output_types(qualified_name: str, hint: Any, metadata: HandlerMetadata) -> tuple[type[Message], ...]:
    members: list[Any] = []
    for member in get_union_members(hint):
        if (get_origin(member) or member) in (list, tuple, Sequence):
            items = [item for item in get_args(member) if item is not ...] or [Message]
            members += [item_member for item in items for item_member in get_union_members(item)]
        else:
            members.append(member)
    members = [member for member in members if member not in _UNDECLARED_RETURN_TYPES]
    if members and metadata.observe:
        raise WiringError(
            f"{qualified_name} is an observer, which cannot publish, but it returns {format_annotation(hint)}. "
            "Return None, or leave out observe=True."
        )
    message_types = [member for member in members if member not in (Event, Message)]
    for message_type in message_types:
        if not is_message_type(message_type):
            advice = _suggest_base_class([message_type], "Message") or (
                "A handler returns None, a message, or a list or tuple of messages: "
                "put the value in a field of a Message subclass."
            )
            raise WiringError(
                f"{qualified_name} returns {format_annotation(message_type)}, which is not a message. {advice}"
            )
        if is_builtin_message_type(message_type):
            raise WiringError(
                f"{qualified_name} returns {format_annotation(message_type)}, which only raybus publishes. "
                "Return a message of your own, or raise an exception."
            )
    return tuple(index_by_topic(message_types).values())
