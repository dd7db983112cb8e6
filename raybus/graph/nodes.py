"""The run-time part of a graph: adapts users' functions to the handlers of an agent."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum
from functools import partial
from typing import Any, Final

from raybus.actors import type_hints
from raybus.actors.agents.agent import Agent
from raybus.actors.agents.context import Context
from raybus.actors.errors import InvalidValue, RaybusError, WiringError
from raybus.actors.messages import Failed, Failure, Message
from raybus.actors.protocol.wire import OutgoingMessage
from raybus.actors.serialization import dump_untyped, get_codec
from raybus.actors.serialization.envelopes import encode_message_for_topic
from raybus.actors.validation import suggest_closest


class End(Enum):
    """The type of `END`."""

    END = "END"

    def __repr__(self) -> str:
        return "END"


END: Final = End.END
"""The edge target that ends a graph."""

DONE: Final = "done"
"""The name of `END` in topics: a graph publishes its result on `<graph>.done`."""


def get_display_name(value: object) -> str:
    """Return the name of a function, or the truncated `repr` of any other value."""
    while isinstance(value, partial):
        value = value.func
    return str(getattr(value, "__name__", None) or f"{value!r:.80}")


class UserFunction:
    """A user's sync or async function, which accepts `parameter_names` positionally and optionally a `Context`."""

    reply_types: tuple[type[Message], ...] | None = None
    """The reply types of all asks that the function can make, or None if they are unknown."""

    def __init__(self, function: Callable[..., Any], *parameter_names: str) -> None:
        expected = f"({', '.join(parameter_names)}) or ({', '.join(parameter_names)}, ctx: Context)"
        if isinstance(function, type) or not callable(function):
            raise WiringError(f"{get_display_name(function)} is not a function. Pass one that takes {expected}.")
        signature, annotations = type_hints.signature(function), type_hints.get_resolvable_annotations(function)
        extra_names = list(signature.parameters)[len(parameter_names) :]
        self.context_parameter = next(
            (name for name in extra_names if name == "ctx" or type_hints.is_subclass(annotations.get(name), Context)),
            None,
        )
        self.is_sync = not any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))
        self.function = function
        try:
            signature.bind(*parameter_names, **self._build_keywords(None))
        except TypeError as error:
            raise WiringError(f"{get_display_name(function)} must take {expected}: {error}.") from None

    def _build_keywords(self, ctx: Context | None) -> dict[str, Context | None]:
        return {} if self.context_parameter is None else {self.context_parameter: ctx}

    def __call__(self, convert_result: Callable[[Any], Any], ctx: Context | None, *arguments: object) -> Any:
        """Call the function and apply `convert_result` to its result. Return an awaitable if the function does."""
        result = self.function(*arguments, **self._build_keywords(ctx))
        return _await_and_convert(result, convert_result) if inspect.isawaitable(result) else convert_result(result)


async def _await_and_convert(awaitable: Any, convert_result: Callable[[Any], Any]) -> Any:
    return convert_result(await awaitable)


@dataclass(frozen=True)
class NodeRegistry:
    """Looks up a graph's nodes by name or by function."""

    graph_name: str
    message_type: type[Message]
    functions: Mapping[str, object]
    """The function of each node by name, or None for a human node."""

    def get_topic(self, node_name: str) -> str:
        return f"{self.graph_name}.{node_name}"

    def find_nodes(self, target: object) -> list[str]:
        """Return the names of the nodes that `target`, a name, a function or `END`, refers to."""
        if target is END:
            return [DONE]
        if isinstance(target, str):
            return [name for name in self.functions if name == target]
        return [name for name, function in self.functions.items() if callable(target) and function == target]

    def resolve_target(self, target: object, error_prefix: str) -> str:
        """Return the name of the node that `target` refers to. Raise `WiringError` unless there is exactly one."""
        node_names = self.find_nodes(target)
        if len(node_names) == 1:
            return node_names[0]
        target_name = get_display_name(target)
        if node_names:
            raise WiringError(
                f"{error_prefix} {target_name}, which matches the nodes {' and '.join(node_names)}. "
                "Use one of those names."
            )
        hint = suggest_closest(target_name.strip("'"), self.functions)
        raise WiringError(
            f"{error_prefix} {target_name}, which is not a node of the graph {self.graph_name!r}."
            + (hint or f" Use END or one of {', '.join(self.functions)}.")
        )

    def list_route_targets(self, route: Callable[..., object]) -> list[str]:
        """Return the nodes that the code of `route` references, or all nodes if it references none."""
        referenced = {name for value in _iter_referenced_values(route) for name in self.find_nodes(value)}
        return [name for name in (*self.functions, DONE) if name in referenced or not referenced]

    def validate_result(self, node_name: str, result: object) -> Message:
        """Return `result`. Raise `InvalidValue` unless it has the graph's message type."""
        if not isinstance(result, self.message_type):
            raise InvalidValue(
                f"The node {node_name!r} returned {result!r:.80}. Return the {self.message_type.__name__}."
            )
        return result


def _iter_referenced_values(function: Callable[..., object]) -> Iterator[object]:
    if inspect.isfunction(function):
        code = function.__code__
        yield from code.co_consts
        yield from (END if name == "END" else function.__globals__.get(name) for name in code.co_names)
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # The variable is not assigned yet.
                yield cell.cell_contents


class NodeAskError(RaybusError):
    """An ask failed, and the node that made it did not catch the failure."""


@dataclass(frozen=True)
class NodeHandler:
    """The handler of one node: calls its function, and publishes the result along its edge."""

    registry: NodeRegistry
    node_name: str
    function: UserFunction | None
    """None for the handler that routes the answer of a human node."""
    edge: str | Callable[[Any], object]
    """The name of the next node, or the route function that selects it."""
    has_fallback: bool

    def __call__(self, work: Message, ctx: Context | None = None) -> Any:
        if self.function is None:
            return self._route_result(work)
        result = self.function(self._route_result, ctx, work)
        return self._wrap_ask_failure(result) if self.has_fallback and inspect.isawaitable(result) else result

    async def _wrap_ask_failure(self, awaitable: Any) -> Any:
        """Replace an ask's failure, whose payload is the question, with one whose payload is the node's message."""
        try:
            return await awaitable
        except Failed as error:
            raise NodeAskError(f"An ask of the node {self.node_name!r} failed: {error}") from None

    def _route_result(self, result: object) -> OutgoingMessage:
        registry, target = self.registry, self.edge
        message = registry.validate_result(self.node_name, result)
        if not isinstance(target, str):
            target = registry.resolve_target(target(message), f"The route of {self.node_name!r} returned")
        return encode_message_for_topic(registry.get_topic(target), registry.message_type, message)


@dataclass(frozen=True)
class FallbackHandler:
    """The handler of a graph's failures: calls the fallback function, and publishes its result as the graph's."""

    registry: NodeRegistry
    function: UserFunction
    node_by_topic: Mapping[str, str]
    """Node names by input topic. Any other topic is the one that starts the graph."""
    agent_names: Sequence[str]

    def __call__(self, failure: Failure, ctx: Context | None = None) -> Any:
        if failure.agent not in self.agent_names:  # An agent outside the graph handles that topic too.
            return None if self.function.is_sync else _return_none()
        message = get_codec(self.registry.message_type).load(dump_untyped(failure.payload))
        failure.agent = self.node_by_topic.get(failure.topic) or next(iter(self.registry.functions))
        return self.function(self._encode_result, ctx, message, failure)

    def _encode_result(self, result: object) -> OutgoingMessage | None:
        if result is None:
            return None
        registry = self.registry
        message = registry.validate_result("fallback", result)
        return encode_message_for_topic(registry.get_topic(DONE), registry.message_type, message)


async def _return_none() -> None:
    return None


class GraphAgent(Agent):
    """The agent that hosts some of a graph's nodes, each as one handler."""

    def __init__(self, handlers: Mapping[str, NodeHandler | FallbackHandler]) -> None:
        vars(self).update(handlers)
