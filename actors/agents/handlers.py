"""`@on`, and the definition of a handler that its signature gives."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar, overload

from raybus.actors import type_hints
from raybus.actors.errors import InvalidValue, WiringError
from raybus.actors.messages import Event, Failure, Message, RunEnded, State
from raybus.actors.protocol.plan import HandlerPlan, InputPlan
from raybus.actors.topics import ERROR_PREFIX, check_pattern
from raybus.actors.type_hints import format_annotation, is_subclass
from raybus.actors.validation import require_duration, require_int

F = TypeVar("F", bound=Callable[..., Any])

_METADATA_ATTRIBUTE = "__raybus_on__"
_DEFAULT_BATCH_TIMEOUT_SECONDS = 0.05


@dataclass(frozen=True)
class HandlerInput:
    """One message parameter of a handler."""

    name: str
    patterns: tuple[str, ...]
    types: Mapping[str, type[Message]]
    """The message types, by topic."""
    fallback_type: type[Message] | None = None
    """The type for a topic that is not in `types`."""
    is_list: bool = False
    is_optional: bool = False
    is_typed: bool = False
    """Whether the parameter needs a message type, and so cannot receive an untyped `Event`."""

    def get_message_type(self, topic: str) -> type[Message] | None:
        """Return the type to decode an event of `topic` as, or `None` if the handler takes the `Event` itself."""
        message_type = self.get_declared_type(topic)
        if message_type is None and self.is_typed:
            names = [format_annotation(declared_type) for declared_type in self.types.values()]
            raise InvalidValue(
                f"This {topic!r} was stored for a handler that now takes {' | '.join(names)}. After a rename, keep "
                f'the stored topic with `class {names[0]}(Message, topic="{topic}")`, and retry the run.'
            )
        return message_type

    def get_declared_type(self, topic: str) -> type[Message] | None:
        return self.types.get(Failure.__topic__ if topic.startswith(ERROR_PREFIX) else topic, self.fallback_type)


@dataclass(frozen=True)
class HandlerDefinition:
    """A method marked with `@on`. Its parameters are passed by keyword."""

    name: str
    inputs: tuple[HandlerInput, ...]
    state_parameter: tuple[str, type[State]] | None = None
    """The parameter that takes the state, and its class."""
    context_parameter: str | None = None
    """The parameter that takes the context."""
    is_sync: bool = False
    """Whether it is a synchronous `def`, which runs in a thread."""
    emits: tuple[type[Message], ...] = ()
    observe: bool = False
    ordered: bool = False
    topics: tuple[str, ...] = ()
    """The topics that it publishes on, besides those of `emits`."""
    asks: tuple[type[Message], ...] | None = None
    """Every reply type that it may ask for, if those are known."""
    max_batch_size: int = 0
    """If nonzero, it is a batch handler: its one input describes the elements of its list parameter."""
    batch_timeout: float = 0
    is_outbound: bool = False
    """See `HandlerPlan.is_outbound`."""
    referenced_topics: tuple[str, ...] = ()
    """See `HandlerPlan.referenced_topics`."""

    def build_plan(self) -> HandlerPlan:
        return HandlerPlan(
            self.name,
            tuple(
                InputPlan(handler_input.name, handler_input.patterns, handler_input.is_list, handler_input.is_optional)
                for handler_input in self.inputs
            ),
            emits=(*(message_type.__topic__ for message_type in self.emits), *self.topics),
            observe=self.observe,
            stateful=self.state_parameter is not None,
            ordered=self.ordered,
            max_batch_size=self.max_batch_size,
            batch_timeout=self.batch_timeout,
            is_outbound=self.is_outbound,
            referenced_topics=self.referenced_topics,
        )


@dataclass(frozen=True)
class HandlerMetadata:
    patterns: tuple[str, ...]
    observe: bool
    ordered: bool
    hints: Mapping[str, Any]
    """The annotations, resolved at decoration: later their scope may be gone, or in another process."""
    max_batch_size: int
    batch_timeout: float


@overload
def on(handler: F, /) -> F: ...
@overload
def on(
    *patterns: str,
    observe: bool = False,
    ordered: bool = False,
    max_batch_size: int | None = None,
    batch_timeout: float | timedelta | None = None,
) -> Callable[[F], F]: ...
def on(
    *patterns: Any,
    observe: bool = False,
    ordered: bool = False,
    max_batch_size: int | None = None,
    batch_timeout: float | timedelta | None = None,
) -> Any:
    """Mark a method as a handler of the message types in its annotations, or of the topics in `patterns`.

    An observer (`observe=True`) gets every matching event but cannot publish, delay a run or fail it. With
    `ordered=True` the handler takes one event of a session at a time.

    With `max_batch_size`, the handler takes a list of up to that many messages, from any runs, and returns a list of
    the same length. An event waits at most `batch_timeout` seconds (0.05 by default) for its batch to fill.

    Raises `WiringError` if the decorated object is not an ordinary method, and `ValueError` for a malformed pattern,
    `max_batch_size` or `batch_timeout`.
    """
    batch_options = _validate_batch_options(max_batch_size, batch_timeout)

    def metadata(function: F) -> F:
        if isinstance(function, staticmethod | classmethod) or not callable(function):
            raise WiringError(f"@on goes on an ordinary method, one that takes self, not on {function!r}.")
        if get_metadata(function):
            raise WiringError(f'{function.__qualname__} has @on twice. Give one all patterns: @on("a", "b").')
        hints = type_hints.get_resolvable_annotations(function)
        setattr(function, _METADATA_ATTRIBUTE, HandlerMetadata(patterns, observe, ordered, hints, *batch_options))
        return function

    if len(patterns) == 1 and (inspect.isroutine(patterns[0]) or hasattr(patterns[0], "__wrapped__")):
        function, patterns = patterns[0], ()
        return metadata(function)
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise WiringError(
                f"@on takes patterns as strings, not {format_annotation(pattern)}. "
                "To subscribe to a message type, use a bare @on and annotate a parameter with the type."
            )
        check_pattern(pattern)
    patterns = tuple(dict.fromkeys(patterns))
    return metadata


def _validate_batch_options(max_batch_size: object, batch_timeout: object) -> tuple[int, float]:
    """Return both options in their normal form, which is zero for an ordinary handler."""
    if max_batch_size is None:
        if batch_timeout is not None:
            raise ValueError(f"batch_timeout={batch_timeout!r} applies only to a batch handler. Add max_batch_size=.")
        return 0, 0
    timeout = _DEFAULT_BATCH_TIMEOUT_SECONDS if batch_timeout is None else batch_timeout
    return require_int("max_batch_size", max_batch_size), require_duration("batch_timeout", timeout, allow_zero=True)


def index_by_topic(types: Iterable[type[Message]]) -> dict[str, type[Message]]:
    """Return message classes by topic. Raises `WiringError` if two have the same topic."""
    types_by_topic: dict[str, type[Message]] = {}
    for message_type in types:
        if (first_type := types_by_topic.setdefault(message_type.__topic__, message_type)) is not message_type:
            first_name, second_name = (
                f"{named_type.__module__}.{named_type.__qualname__}" for named_type in (first_type, message_type)
            )
            advice = (
                "It was defined twice, as when a notebook's cell runs again: define its agents again too."
                if first_name == second_name
                else f"Rename one, or give it a topic of its own: class {format_annotation(message_type)}(Message, "
                'topic="...").'
            )
            raise WiringError(
                f"Two classes have the topic {message_type.__topic__!r}: {first_name} and {second_name}. {advice}"
            )
    return types_by_topic


def is_message_type(hint: Any) -> bool:
    """Return whether `hint` is a message class with a topic."""
    return is_subclass(hint, Message) and hint is not Message and not is_subclass(hint, Event)


def is_builtin_message_type(message_type: type[Message]) -> bool:
    """Return whether only raybus publishes messages of this class."""
    return issubclass(message_type, Failure | RunEnded)


def get_metadata(member: object) -> HandlerMetadata | None:
    function = member.__func__ if isinstance(member, staticmethod | classmethod) else member
    metadata = inspect.getattr_static(function, _METADATA_ATTRIBUTE, None)
    return metadata if isinstance(metadata, HandlerMetadata) else None
