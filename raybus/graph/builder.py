"""An explicit state machine, compiled to ordinary agents and topics."""

import inspect
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, Generic, TypeVar, Unpack

from raybus.actors.agents.agent import AgentSpec, Human
from raybus.actors.agents.context import Context
from raybus.actors.agents.handlers import HandlerDefinition, HandlerInput, is_builtin_message_type, is_message_type
from raybus.actors.agents.options import AgentOptions, AgentSettings
from raybus.actors.errors import WiringError
from raybus.actors.messages import Failure, Message, find_known_type
from raybus.actors.protocol.plan import AgentPlan, HandlerPlan, InputPlan
from raybus.actors.topics import ERROR_PREFIX, check_pattern, check_user_topic, matches_pattern, patterns_overlap
from raybus.actors.type_hints import format_annotation
from raybus.actors.validation import require_name
from raybus.graph.nodes import (
    DONE,
    End,
    FallbackHandler,
    GraphAgent,
    NodeHandler,
    NodeRegistry,
    UserFunction,
    get_display_name,
)
from raybus.graph.nodes import END as END
from raybus.supervision.specs import diagram
from raybus.supervision.specs.application import AppSpec
from raybus.supervision.specs.limits import Limits
from raybus.supervision.specs.supervisor import Child, ChildGroup

W = TypeVar("W", bound=Message)

NodeFunction = Callable[[W], W | Awaitable[W]] | Callable[[W, Context], W | Awaitable[W]]
FallbackFunction = (
    Callable[[W, Failure], W | Awaitable[W | None] | None]
    | Callable[[W, Failure, Context], W | Awaitable[W | None] | None]
)
EdgeTarget = Callable[..., Any] | str | End
"""A node's function, a node's name, or `END`."""

_SYNC_NODE_CONCURRENCY = 100
"""The number of concurrent turns in an agent that has a sync node."""


@dataclass(frozen=True)
class _NodeDefinition:
    name: str
    then: EdgeTarget
    route: Callable[[Any], object] | None
    function: UserFunction | None = None
    human: Human | None = None
    options: AgentOptions = field(default_factory=AgentOptions)


@dataclass(frozen=True, init=False)
class _HumanNode(Human):
    """A `Human` whose requests and answers use a graph's topics."""

    input_topics: tuple[str, ...]
    output_topic: str

    def __init__(self, human: Human, input_topics: tuple[str, ...], output_topic: str) -> None:
        vars(self).update(vars(human), answers=(), input_topics=input_topics, output_topic=output_topic)

    def build_plan(self) -> AgentPlan:
        request = InputPlan("request", self.input_topics)
        answer = HandlerPlan("answer", (request,), emits=(self.output_topic,), alias=self.request.__topic__)
        return AgentPlan(self.name, (answer,), timeout=self.timeout, human=True)


class Graph(ChildGroup, Generic[W]):
    """A state machine that passes one message from node to node, with a checkpoint after each node.

    The first node added is the entry. A message of the class `kind` starts the graph, or a message that matches the
    pattern `on` if that is given. The nodes share one agent, which is named `name` and has the settings `options`.
    Raises `TypeError` if `kind` is not a user-defined `Message` subclass.
    """

    def __init__(self, name: str, kind: type[W], *, on: str | None = None, **options: Unpack[AgentSettings]) -> None:
        self.name = require_name("a graph", name)
        if not is_message_type(kind) or is_builtin_message_type(kind):
            raise TypeError(f"kind must be a Message subclass of your own, got {format_annotation(kind)}.")
        self.message_type = kind
        self.start_pattern = kind.__topic__ if on is None else check_pattern(on)
        self.result_topic = check_user_topic(f"{name}.{DONE}")
        """The topic on which the graph publishes its result."""
        self._options = options
        self._nodes: dict[str, _NodeDefinition] = {}
        self._fallback: UserFunction | None = None

    def __repr__(self) -> str:
        return f"Graph({self.name!r}, {self.message_type.__name__}, nodes={list(self._nodes)})"

    def add(
        self,
        node: NodeFunction[W],
        *,
        then: EdgeTarget | None = None,
        route: Callable[[W], object] | None = None,
        **options: Unpack[AgentOptions],
    ) -> None:
        """Add the function `node`, which receives the graph's message and returns it.

        The next node is `then`, or the result of `route(message)`, or by default `END`. With any of the agent `options`
        other than `name`, the node gets its own agent. Raises `WiringError` for an invalid signature, name or edge.
        """
        self._add_function_node(UserFunction(node, "work"), then, route, options)

    def _add_function_node(
        self,
        function: UserFunction,
        then: EdgeTarget | None,
        route: Callable[[W], object] | None,
        options: AgentOptions,
    ) -> None:
        name = options.pop("name", None) or get_display_name(function.function)
        if name.startswith("<"):
            raise WiringError(f'{name} has no name that is valid for a node. Pass one: add(..., name="draft").')
        self._add_node(_NodeDefinition(name, END if then is None else then, route, function, options=options), then)

    def human(
        self,
        name: str,
        *,
        then: EdgeTarget | None = None,
        route: Callable[[W], object] | None = None,
        timeout: float | timedelta | None = None,
    ) -> None:
        """Add a human node, which receives the graph's message as a request and answers with one of the same class.

        `then` and `route` are as for `add`. The request expires after `timeout` seconds, if that is given.
        Raises `WiringError` for an invalid name or edge.
        """
        human = Human(self.message_type, self.message_type, timeout, f"{self.name}-{require_name('a node', name)}")
        self._add_node(_NodeDefinition(name, END if then is None else then, route, human=human), then)

    def _add_node(self, node: _NodeDefinition, then: EdgeTarget | None) -> None:
        check_user_topic(f"{self.name}.{require_name('a node', node.name)}")
        if node.name in self._nodes or node.name == DONE:
            raise WiringError(f'The name {node.name!r} is taken in the graph {self.name!r}. Pass another name="...".')
        if node.route is not None:
            if then is not None:
                raise WiringError(f"The node {node.name!r} has both then= and route=. Keep one.")
            if not callable(node.route) or inspect.iscoroutinefunction(node.route):
                raise WiringError(
                    f"route= of {node.name!r} must be a sync function of the message. Use then= for a fixed edge, "
                    "and await in the node."
                )
        self._nodes[node.name] = node

    def fallback(self, function: FallbackFunction[W]) -> None:
        """Set the function that produces the graph's result when a node fails or a limit is exceeded.

        `function` receives the message as it was before that node, and a `Failure` whose `agent` is the node's name.
        If it returns None, the run fails. Raises `WiringError` for an invalid signature or a second fallback.
        """
        if self._fallback is not None:
            raise WiringError(f"The graph {self.name!r} already has a fallback. In it, branch on failure.agent.")
        self._fallback = UserFunction(function, "work", "failure")

    def mermaid(self) -> str:
        """Return a Mermaid flowchart. A route has dotted lines to the nodes that its code references."""
        registry = self._build_registry()
        node_ids = {name: f"n{index}" for index, name in enumerate(self._nodes)} | {DONE: "done"}
        lines = [f"start([{diagram.quote_label(self.start_pattern)}]) --> n0", 'done(["END"])']
        for name, node in self._nodes.items():
            label = diagram.quote_label(name)
            lines.append(node_ids[name] + ("{{" + label + "}}" if node.human else f"[{label}]"))
        for name, node in self._nodes.items():
            lines += (
                f"{node_ids[name]} {'-.->' if node.route else '-->'} {node_ids[target]}"
                for target in _list_targets(registry, node)
            )
        if self._fallback is not None:
            lines.append(f"fallback[/{diagram.quote_label(get_display_name(self._fallback.function))}/] --> done")
        return "\n".join(["flowchart TD", *(f"    {line}" for line in lines)])

    def _build_registry(self) -> NodeRegistry:
        """Return the registry of the nodes. Raise `WiringError` if an edge is invalid or a node is unreachable."""
        if not self._nodes:
            raise WiringError(f"The graph {self.name!r} has no node. Add them before you build the App.")
        functions = {name: node.function and node.function.function for name, node in self._nodes.items()}
        registry = NodeRegistry(self.name, self.message_type, functions)
        targets = {name: _list_targets(registry, node) for name, node in self._nodes.items()}
        entry_name, *other_names = self._nodes
        for name in (*other_names, DONE):
            if matches_pattern(self.start_pattern, topic := registry.get_topic(name)):
                raise WiringError(
                    f"{self.start_pattern!r} starts the graph {self.name!r}, which uses {topic!r} itself. Rename it."
                )
        path = [entry_name]
        while (last_node := self._nodes[path[-1]]).route is None and targets[last_node.name][0] not in (DONE, *path):
            path += targets[last_node.name]
        if last_node.route is None and (unreachable := [name for name in other_names if name not in path]):
            raise WiringError(f"No edge of the graph {self.name!r} leads to {unreachable[0]!r}. Name it in a then=.")
        return registry

    def __raybus_children__(self) -> Iterator[Child]:
        registry, has_fallback = self._build_registry(), self._fallback is not None
        entry_name = next(iter(self._nodes))
        shared_handlers: dict[str, tuple[HandlerDefinition, NodeHandler | FallbackHandler]] = {}
        children: list[AgentSpec | Human] = []
        node_by_topic: dict[str, str] = {}
        for name, node in self._nodes.items():
            node_topic = registry.get_topic(name)
            input_topics = (
                tuple(dict.fromkeys((node_topic, self.start_pattern))) if name == entry_name else (node_topic,)
            )
            targets = _list_targets(registry, node)
            output_topics = tuple(map(registry.get_topic, targets))
            node_by_topic[node_topic] = name
            if node.human is not None:
                answer_topic = f"{node_topic}.answer" if node.route else output_topics[0]
                children.append(_HumanNode(node.human, input_topics, answer_topic))
                if node.route is None:
                    continue
                input_topics, node_by_topic[answer_topic] = (answer_topic,), name
            message_input = HandlerInput(
                "work", input_topics, {self.message_type.__topic__: self.message_type}, fallback_type=self.message_type
            )
            node_handler = NodeHandler(registry, name, node.function, node.route or targets[0], has_fallback)
            definition = _define_handler(f"node_{name}", message_input, node.function, output_topics)
            if node.options:
                children.append(
                    self._build_agent_spec(
                        f"{self.name}-{name}", {definition.name: (definition, node_handler)}, node.options
                    )
                )
            else:
                shared_handlers[definition.name] = (definition, node_handler)
        if self._fallback is not None:
            patterns = tuple(dict.fromkeys(ERROR_PREFIX + topic for topic in (*node_by_topic, self.start_pattern)))
            failure_input = HandlerInput("failure", patterns, {Failure.__topic__: Failure})
            fallback_handler = FallbackHandler(
                registry, self._fallback, node_by_topic, [self.name, *(child.name for child in children)]
            )
            shared_handlers["fallback"] = (
                _define_handler("fallback", failure_input, self._fallback, (self.result_topic,)),
                fallback_handler,
            )
        if shared_handlers:
            yield self._build_agent_spec(self.name, shared_handlers, {})
        yield from children

    def _build_agent_spec(
        self,
        name: str,
        handlers: dict[str, tuple[HandlerDefinition, NodeHandler | FallbackHandler]],
        options: AgentOptions,
    ) -> AgentSpec:
        definitions = tuple(definition for definition, _ in handlers.values())
        callables = {handler_name: handler for handler_name, (_, handler) in handlers.items()}
        spec = AgentSpec(GraphAgent, (callables,), {}, name, handlers=definitions)
        if any(definition.is_sync for definition in definitions):
            spec = spec.options(concurrency=_SYNC_NODE_CONCURRENCY)
        return spec.options(**self._options).options(**options)

    def __raybus_input__(self) -> str:
        return self.start_pattern

    def __raybus_outputs__(self, output_types: tuple[type[Message], ...]) -> list[str]:
        return [self.result_topic] if self.message_type in output_types else []

    def __raybus_limits__(self, app: AppSpec) -> Limits:
        """Allow twice the hops of one pass through all graphs, as a margin for loops and surrounding agents."""
        graphs = [group for group in app.groups if isinstance(group, Graph) and not group.__raybus_uncounted__()]
        return Limits(max_hops=2 * sum(len(graph._nodes) for graph in graphs))

    def __raybus_check__(self, app: AppSpec) -> None:
        graphs = [group for group in app.groups if isinstance(group, Graph)]
        for other in graphs:
            if other is not self and patterns_overlap(self.start_pattern, other.start_pattern):
                raise WiringError(
                    f"A {self.message_type.__name__} on {self.start_pattern!r} would start both {self.name!r} and "
                    f'{other.name!r}. Give one its own topic with on="{other.name}.start", or chain it with '
                    f'on="{self.result_topic}".'
                )
        plan = app.build_plan()
        handlers = (handler for _, handler in plan.iter_handlers() if not handler.observe)
        handled_patterns = [*plan.outputs, *(pattern for handler in handlers for pattern in handler.patterns)]
        # If a message class has the result topic, the result may be the reply to an ask.
        if find_known_type(self.result_topic) is None and not any(
            matches_pattern(pattern, self.result_topic) for pattern in handled_patterns
        ):
            raise WiringError(
                f"The graph {self.name!r} ends on {self.result_topic!r}, which has no handler. Add "
                f'outputs=[{self.message_type.__name__}] to the App, or an agent with @on("{self.result_topic}").'
            )


def _list_targets(registry: NodeRegistry, node: _NodeDefinition) -> list[str]:
    if node.route is not None:
        return registry.list_route_targets(node.route)
    return [registry.resolve_target(node.then, f"then= of {node.name!r} is")]


def _define_handler(
    name: str, handler_input: HandlerInput, function: UserFunction | None, output_topics: tuple[str, ...]
) -> HandlerDefinition:
    if function is None:
        return HandlerDefinition(name, (handler_input,), is_sync=True, topics=output_topics)
    context_parameter = function.context_parameter and "ctx"
    return HandlerDefinition(
        name,
        (handler_input,),
        context_parameter=context_parameter,
        is_sync=function.is_sync,
        topics=output_topics,
        asks=function.reply_types,
    )
