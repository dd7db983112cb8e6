"""The declaration of a supervisor and its children."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import timedelta
from typing import TYPE_CHECKING, Literal, get_args

from raybus.actors.agents.agent import Agent, AgentSpec, Human
from raybus.actors.errors import WiringError
from raybus.actors.messages import Message
from raybus.actors.validation import require_choice, require_duration, require_int, require_name
from raybus.supervision.specs.limits import Limits

if TYPE_CHECKING:
    from raybus.supervision.specs.application import AppSpec

Strategy = Literal["one_for_one", "one_for_all", "rest_for_one"]


class ChildGroup(ABC):
    """The base class of an object that expands to several children, such as a graph or a bridge.

    The hooks have dunder names so that they stay out of a subclass's public API.
    """

    @abstractmethod
    def __raybus_children__(self) -> "Iterable[Child]":
        """Return the children that replace this group in its supervisor."""

    def __raybus_input__(self) -> str | None:
        """Return the topic pattern that starts this group, if there is one."""
        return None

    def __raybus_outputs__(self, output_types: tuple[type[Message], ...]) -> Iterable[str]:
        """Return the additional patterns on which this group publishes any of the app's `output_types`."""
        return ()

    def __raybus_limits__(self, app_spec: "AppSpec") -> Limits:
        """Return the minimum limits that this group requires."""
        return Limits()

    def __raybus_uncounted__(self) -> Iterable[str]:
        """Return the topics whose events add no hop unless the user sets `max_hops`."""
        return ()

    def __raybus_check__(self, app_spec: "AppSpec") -> None:  # noqa: B027
        """Raise `WiringError` if this group conflicts with the rest of `app_spec`."""


@dataclass(frozen=True, init=False)
class Supervisor:
    """Starts `children` in order, and restarts them when they fail.

    `strategy` selects the siblings that restart with a failed child: none (`"one_for_one"`), all (`"one_for_all"`),
    or the later ones (`"rest_for_one"`). After more than `max_restarts` restarts in `within` seconds, the supervisor
    escalates the failure to its parent.

    Raises `WiringError` if two descendants have the same name, and `TypeError` or `ValueError` for an invalid argument.
    """

    name: str
    children: "tuple[ChildSpec, ...]"
    strategy: Strategy
    max_restarts: int
    within: float
    groups: tuple[ChildGroup, ...] = field(repr=False, compare=False)
    """The groups that were expanded into `children`."""

    def __init__(
        self,
        name: str,
        *children: "Child",
        strategy: Strategy = "one_for_one",
        max_restarts: int = 5,
        within: float | timedelta = 60,
    ) -> None:
        require_name("a supervisor", name)
        require_choice(f"strategy of {name!r}", strategy, get_args(Strategy))
        vars(self).update(
            name=name,
            strategy=strategy,
            max_restarts=require_int(f"max_restarts of {name!r}", max_restarts, minimum=0),
            within=require_duration(f"within of {name!r}", within),
            groups=(),
        )
        self._set_children(children)

    def iterate_descendants(self) -> "Iterator[ChildSpec]":
        """Yield all descendants in start order, each supervisor before its children."""
        for child in self.children:
            yield child
            if isinstance(child, Supervisor):
                yield from child.iterate_descendants()

    def with_children(self, *children: "Child") -> "Supervisor":
        """Return a copy whose children are `children`."""
        supervisor = copy.copy(self)
        supervisor._set_children(children)
        return supervisor

    def replace_descendants(self, replacements: "Mapping[str, ChildSpec | None]") -> "Supervisor":
        """Return a copy in which each descendant named in `replacements` is replaced, or removed if it maps to None."""
        children = filter(None, (replacements.get(child.name, child) for child in self.children))
        return self.with_children(
            *(child.replace_descendants(replacements) if isinstance(child, Supervisor) else child for child in children)
        )

    def _set_children(self, children: "Iterable[Child]") -> None:
        groups = list(self.groups)
        vars(self).update(children=tuple(_expand_children(children, groups)), groups=tuple(groups))
        names: set[str] = set()
        for descendant in self.iterate_descendants():
            if descendant.name in names:
                raise WiringError(
                    f"Two children of {self.name!r} are named {descendant.name!r}. Rename one with "
                    '.options(name="..."). For several actors on one mailbox, use .options(replicas=2).'
                )
            names.add(descendant.name)


ChildSpec = AgentSpec | Supervisor | Human
"""A child after classes and groups have been expanded."""
Child = ChildSpec | type[Agent] | ChildGroup
"""Any value that a supervisor or an app accepts as a child."""


def _expand_children(children: Iterable[Child], groups: list[ChildGroup]) -> Iterator[ChildSpec]:
    """Yield the specs of `children`, and append each expanded group to `groups`."""
    for child in children:
        if isinstance(child, Supervisor | Human):
            yield child
        elif isinstance(child, ChildGroup):
            groups.append(child)
            yield from _expand_children(child.__raybus_children__(), groups)
        elif isinstance(child, list | tuple):
            raise TypeError(f"Children are separate arguments, got a {type(child).__name__}: put a * before it.")
        else:
            yield AgentSpec.from_agent(child)
