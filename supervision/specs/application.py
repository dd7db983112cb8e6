"""The immutable specification of an app, validated before any actor exists."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import cached_property
from typing import Any, TypedDict

from raybus.actors.agents import wiring
from raybus.actors.agents.agent import Agent, AgentSpec, Human
from raybus.actors.agents.handlers import is_message_type
from raybus.actors.errors import NotFound, WiringError
from raybus.actors.messages import Message, RunEnded
from raybus.actors.protocol.plan import Plan
from raybus.actors.topics import check_pattern, is_topic, to_snake_case
from raybus.actors.type_hints import format_annotation
from raybus.actors.validation import require_duration, require_int, require_name, suggest_closest
from raybus.supervision.specs import diagram
from raybus.supervision.specs.budget import Budget, Price, require_budget, require_prices
from raybus.supervision.specs.limits import Limits, Rate, require_limits
from raybus.supervision.specs.supervisor import Child, ChildGroup, ChildSpec, Strategy, Supervisor

Output = type[Message] | str
AgentKey = type[Agent] | AgentSpec | str

MAX_SHARDS = 1_024
"""Sessions hash to this many slots, and each shard needs at least one."""


class AppOptions(TypedDict, total=False):
    """The options that `App` passes on to `AppSpec.create`, which has their defaults."""

    outputs: Iterable[Output]
    limits: Limits | None
    rates: Mapping[str, Rate] | None
    budget: Budget | None
    prices: Mapping[str, Price] | None
    strategy: Strategy
    max_restarts: int
    within: float | timedelta
    shards: int
    keep: timedelta | float | None
    discard: Iterable[str]
    record_arguments: bool


@dataclass(frozen=True)
class AppSpec:
    """An app's supervision tree and options. Build one with `AppSpec.create`, which validates it."""

    name: str
    root: Supervisor
    """The root supervisor. Its name is the app's name, which a descendant may also have."""
    outputs: tuple[Output, ...]
    limits: Limits
    """The limits that the user set. Those in `build_plan()` also include the minimums of the groups."""
    rates: Mapping[str, Rate]
    budget: Budget
    prices: Mapping[str, Price]
    keep: timedelta | None
    shards: int
    discard: tuple[str, ...]
    record_arguments: bool

    @classmethod
    def create(
        cls,
        name: str,
        *children: Child,
        outputs: Iterable[Output] = (),
        limits: Limits | None = None,
        rates: Mapping[str, Rate] | None = None,
        budget: Budget | None = None,
        prices: Mapping[str, Price] | None = None,
        strategy: Strategy = "one_for_one",
        max_restarts: int = 5,
        within: float | timedelta = 60,
        shards: int = 1,
        keep: timedelta | float | None = timedelta(days=30),
        discard: Iterable[str] = (),
        record_arguments: bool = True,
    ) -> "AppSpec":
        """Build a spec from the arguments of `App`.

        Raises `WiringError` if the children are inconsistent, and `TypeError` or `ValueError` for an invalid argument.
        """
        if not isinstance(record_arguments, bool):
            raise TypeError(f"record_arguments must be True or False, got {record_arguments!r:.80}.")
        app_spec = cls(
            name=_validate_app_name(name),
            root=Supervisor(name, *children, strategy=strategy, max_restarts=max_restarts, within=within),
            outputs=tuple(dict.fromkeys(map(_validate_output, _ensure_iterable(outputs)))),
            limits=Limits() if limits is None else require_limits(limits),
            rates=_validate_rates({} if rates is None else rates),
            budget=Budget() if budget is None else require_budget(budget),
            prices=require_prices({} if prices is None else prices),
            keep=None if keep is None else timedelta(seconds=require_duration("keep", keep, allow_zero=True)),
            shards=require_int("shards", shards, maximum=MAX_SHARDS),
            discard=tuple(require_name("an agent to discard", agent_name) for agent_name in _ensure_iterable(discard)),
            record_arguments=record_arguments,
        )
        for member in app_spec.members:
            if member.name in app_spec.discard:
                raise WiringError(
                    f"discard lists {member.name!r}, but the app has it as a child. discard is for removed agents: "
                    "remove the name from discard, or the agent from the app."
                )
        app_spec._validate_wiring()
        return app_spec

    @cached_property
    def members(self) -> tuple[AgentSpec | Human, ...]:
        """The agents and humans, in start order."""
        return tuple(child for child in self.root.iterate_descendants() if not isinstance(child, Supervisor))

    @cached_property
    def agents(self) -> tuple[AgentSpec, ...]:
        """The agents, in start order."""
        return tuple(member for member in self.members if isinstance(member, AgentSpec))

    @cached_property
    def groups(self) -> tuple[ChildGroup, ...]:
        """The graphs, teams and bridges that were expanded into members."""
        children = (self.root, *self.root.iterate_descendants())
        return tuple(group for child in children if isinstance(child, Supervisor) for group in child.groups)

    @cached_property
    def message_types(self) -> Mapping[str, type[Message]]:
        """The app's message classes by topic, without the built-in `Failure` and `RunEnded`."""
        output_types = self._get_output_types()
        group_output_types = {
            topic: output_type
            for output_type in output_types
            for topic in self._get_group_outputs((output_type,))
            if is_topic(topic)
        }
        return group_output_types | wiring.collect_message_types(self.members, output_types)

    def get_agent(self, key: AgentKey) -> AgentSpec:
        """Return the agent that `key` identifies by name, spec or class.

        Raises `NotFound` if there is none, and `ValueError` if several agents have the class `key`.
        """
        if not isinstance(key, str | AgentSpec | type):
            raise TypeError(f"Expected an agent's class or name, got {key!r}.")
        if isinstance(key, type):
            matches = [agent for agent in self.agents if agent.cls is key]
            if len(matches) > 1:
                names = ", ".join(repr(agent.name) for agent in matches)
                raise ValueError(f"{key.__name__} is in {self.name!r} as {names}. Use one of those names.")
            # A class that `replace_agents` removed still resolves through its default name.
            key = matches[0] if matches else to_snake_case(key.__name__)
        child = self._get_child(key if isinstance(key, str) else key.name, expected_kind="agent")
        if not isinstance(child, AgentSpec):
            raise NotFound(f"{child.name!r} is a {type(child).__name__}, not an agent.")
        return child

    def build_plan(self) -> Plan:
        """Return the serializable description of the app that brokers route by."""
        uncounted_topics = (topic for group in self.groups for topic in group.__raybus_uncounted__())
        return Plan(
            self.name,
            tuple(member.build_plan() for member in self.members),
            outputs=self._get_output_patterns(),
            limits=self.limits.resolve_limits(group.__raybus_limits__(self) for group in self.groups),
            rates={name: (rate.count, rate.per) for name, rate in self.rates.items()},
            per_tenant_rates=tuple(name for name, rate in self.rates.items() if rate.per_tenant),
            budget=self.budget.build_plan(),
            prices={model: price.build_plan() for model, price in self.prices.items()},
            keep=None if self.keep is None else self.keep.total_seconds(),
            shards=self.shards,
            discard=self.discard,
            record_arguments=self.record_arguments,
            uncounted=() if "max_hops" in self.limits.get_overrides() else tuple(uncounted_topics),
            schedules={agent.name: agent.schedule for agent in self.agents if agent.schedule},
            aliases={
                topic: message_type.__topic__
                for topic, message_type in self.message_types.items()
                if topic != message_type.__topic__
            },
        )

    @cached_property
    def plan(self) -> Plan:
        """The result of `build_plan`."""
        return self.build_plan()

    def check_replaces(self, running_plan: Plan) -> None:
        """Raise `WiringError` unless a deploy can move the app with `running_plan` to this one."""
        if running_plan.app != self.name:
            raise WiringError(
                f"The running app is {running_plan.app!r}, and the new code has App({self.name!r}). "
                "A deploy keeps the name: change it, or deploy to that app."
            )
        if running_plan.shards != self.shards:
            raise WiringError(
                f"{self.name!r} runs with shards={running_plan.shards}, and the new code has shards={self.shards}. "
                "Only a restart changes the number of shards."
            )

    def render_mermaid(self) -> str:
        """Return the wiring as a Mermaid flowchart."""
        return diagram.render_mermaid(self.build_plan(), _build_subgraph(self.root).children)

    def replace_agents(self, replacements: Mapping[Any, type[Agent] | AgentSpec]) -> "AppSpec":
        """Return a validated copy with `replacements` applied, whose keys are as for `get_agent`.

        A replacement keeps the original's name, and the options that it does not set itself.
        """
        specs_by_name: dict[str, ChildSpec | None] = {}
        for key, replacement in replacements.items():
            original = self.get_agent(key)
            specs_by_name[original.name] = AgentSpec.from_agent(replacement).inherit_from(original)
        return self._replace_root(self.root.replace_descendants(specs_by_name))

    def add_child(self, child: Child) -> "AppSpec":
        """Return a validated copy with `child` appended to the root's children."""
        root = self.root.with_children(*self.root.children, child)
        names = {descendant.name for descendant in root.iterate_descendants()}
        return replace(self, discard=tuple(name for name in self.discard if name not in names))._replace_root(root)

    def remove_child(self, name: str) -> "AppSpec":
        """Return a copy without the agent, human or supervisor subtree `name`. Topics may be left without handlers."""
        child = self._get_child(name, expected_kind="child")
        return replace(self, root=self.root.replace_descendants({child.name: None}))

    def scale_agent(self, key: AgentKey, replicas: int | tuple[int, int]) -> "AppSpec":
        """Return a copy in which the agent `key` has the replica count or (minimum, maximum) range `replicas`."""
        agent = self.get_agent(key)
        if agent.schedule:
            raise ValueError(f"{agent.name!r} is a Schedule, which has one replica. Scale its handlers instead.")
        return replace(self, root=self.root.replace_descendants({agent.name: agent.options(replicas=replicas)}))

    def _replace_root(self, root: Supervisor) -> "AppSpec":
        """Return a validated copy. Outputs that an earlier `remove_child` left unrouted are not errors."""
        app_spec = replace(self, root=root)
        app_spec._validate_wiring(
            ignored_outputs=wiring.find_unrouted_outputs(self.members, self._get_output_patterns())
        )
        return app_spec

    def _validate_wiring(self, ignored_outputs: Iterable[tuple[str, str]] = ()) -> None:
        for agent in self.agents:
            agent.validate()
        wiring.collect_message_types(self.members, self._get_output_types())
        wiring.check_outputs_routed(self.members, self._get_output_patterns(), ignored_outputs)
        for group in self.groups:
            group.__raybus_check__(self)

    def _get_child(self, name: str, *, expected_kind: str) -> ChildSpec:
        children = {child.name: child for child in self.root.iterate_descendants()}
        if name not in children:
            hint = suggest_closest(name, children) or f" Its children are: {', '.join(children) or 'none'}."
            raise NotFound(f"The app {self.name!r} has no {expected_kind} named {name!r}.{hint}")
        return children[name]

    def _get_output_types(self) -> tuple[type[Message], ...]:
        return tuple(output for output in self.outputs if not isinstance(output, str))

    def _get_output_patterns(self) -> tuple[str, ...]:
        # A graph's input message has the same type as its result, but must not count as an output.
        group_inputs = [group.__raybus_input__() for group in self.groups]
        declared_patterns = (
            output if isinstance(output, str) else output.__topic__
            for output in self.outputs
            if isinstance(output, str) or output.__topic__ not in group_inputs or not self._get_group_outputs((output,))
        )
        return tuple(dict.fromkeys((*declared_patterns, *self._get_group_outputs(self._get_output_types()))))

    def _get_group_outputs(self, output_types: tuple[type[Message], ...]) -> list[str]:
        return [pattern for group in self.groups for pattern in group.__raybus_outputs__(output_types)]


def _build_subgraph(supervisor: Supervisor) -> diagram.Subgraph:
    children = [
        _build_subgraph(child) if isinstance(child, Supervisor) else child.name for child in supervisor.children
    ]
    return diagram.Subgraph(f"{supervisor.name}, {supervisor.strategy}", children)


def _validate_app_name(name: str) -> str:
    require_name("an app", name)
    if name.startswith("-") or re.fullmatch(r"con|prn|aux|nul|(com|lpt)\d", name, re.IGNORECASE):
        raise ValueError(f"{name!r} cannot be the name of an app, because it is not a portable directory name.")
    return name


def _ensure_iterable(values: Any) -> Iterable[Any]:
    """Wrap a single string or class in a list."""
    return [values] if isinstance(values, str) or not isinstance(values, Iterable) else values


def _validate_output(output: Any) -> Output:
    if isinstance(output, str):
        check_pattern(output)
        return output
    if not is_message_type(output) or output is RunEnded:
        raise TypeError(
            f"outputs must contain user-defined Message subclasses or topic patterns, got {format_annotation(output)}."
        )
    message_type: type[Message] = output
    return message_type


def _validate_rates(rates: Mapping[str, Rate]) -> dict[str, Rate]:
    if not isinstance(rates, Mapping) or not all(
        isinstance(name, str) and isinstance(rate, Rate) for name, rate in rates.items()
    ):
        raise TypeError(f'rates must map names to Rates, such as {{"openai": Rate(500, per=60)}}, got {rates!r}.')
    return dict(rates)
