"""`Agent`, `Human`, and the immutable specs from which agents are started."""

import inspect
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from datetime import timedelta
from types import UnionType
from typing import TYPE_CHECKING, Any, Unpack

from raybus.actors.agents.handlers import HandlerDefinition, index_by_topic, is_builtin_message_type, is_message_type
from raybus.actors.agents.options import AgentOptions, Overflow, RayOptions, require_optional_duration, validate_option
from raybus.actors.agents.signatures import get_handlers
from raybus.actors.errors import WiringError
from raybus.actors.messages import Message
from raybus.actors.protocol.plan import AgentPlan, HandlerPlan, InputPlan
from raybus.actors.protocol.schedules import ScheduleRule
from raybus.actors.topics import to_snake_case
from raybus.actors.type_hints import format_annotation, get_union_members, is_subclass, signature
from raybus.actors.validation import require_name


class Agent:
    """The base of every agent. Its handlers are the methods marked with `@on`.

    The constructor runs in the actor, again after each restart. So do `start` and `stop`, async or sync.
    """

    @classmethod
    def options(cls, /, **options: Unpack[AgentOptions]) -> "AgentSpec":
        """Return a spec of this agent with `options` changed. Raises `TypeError` or `ValueError` if one is invalid."""
        return AgentSpec.from_agent(cls).options(**options)

    @classmethod
    def bind(cls, /, *args: Any, **kwargs: Any) -> "AgentSpec":
        """Return a spec of this agent with constructor arguments. Raises `TypeError` if `__init__` rejects them."""
        return AgentSpec.from_agent(cls).bind(*args, **kwargs)

    if TYPE_CHECKING:
        # Typed so that an override may be async or sync.
        def start(self) -> Any: ...
        def stop(self) -> Any: ...
    else:

        async def start(self):
            """Acquire resources, before the first turn."""

        async def stop(self):
            """Release resources, after the last turn."""


@dataclass(frozen=True)
class AgentSpec:
    """An agent class with its options and its constructor's arguments."""

    cls: type[Agent]
    args: tuple[Any, ...] = field(repr=False)
    kwargs: Mapping[str, Any] = field(repr=False)
    name: str
    replicas: tuple[int, int] = (1, 1)
    """The minimum and the maximum count."""
    concurrency: int = 1_000
    timeout: float | None = None
    retries: int = 0
    restart_on: tuple[type[BaseException], ...] = ()
    mailbox: int = 10_000
    overflow: Overflow = "block"
    ray_options: Mapping[str, Any] = field(default_factory=dict, repr=False)
    handlers: tuple[HandlerDefinition, ...] = field(default=(), repr=False)
    explicit_options: frozenset[str] = field(default=frozenset(), repr=False)
    """The names of the options that were set explicitly, and `args` once it is bound."""
    schedule: ScheduleRule | None = field(default=None, repr=False)
    """Set for the agent of a `Schedule`."""

    def __hash__(self) -> int:
        return hash((self.cls, self.name))

    @classmethod
    def from_agent(cls, agent: "type[Agent] | AgentSpec") -> "AgentSpec":
        """Return the spec of an agent class with the default options, or a spec as it is."""
        if isinstance(agent, AgentSpec):
            return agent
        if isinstance(agent, Agent):
            name = type(agent).__name__
            raise TypeError(f"An agent is built in its actor: pass {name} or {name}.bind(...), not {name}(...).")
        if not is_subclass(agent, Agent):
            raise TypeError(f"{format_annotation(agent)} is not an agent. Pass a subclass of raybus.Agent.")
        handlers = get_handlers(agent)
        spec = cls(agent, (), {}, to_snake_case(agent.__name__), handlers=handlers)
        return replace(spec, concurrency=1) if any(handler.is_sync for handler in handlers) else spec

    def options(self, /, **options: Unpack[AgentOptions]) -> "AgentSpec":
        """Return a copy with these options changed."""
        agent_options: dict[str, Any] = {}
        ray_options = dict(self.ray_options)
        for option, value in options.items():
            target_options = ray_options if option in RayOptions.__annotations__ else agent_options
            target_options[option] = validate_option(self.cls.__name__, option, value)
        return replace(
            self, **agent_options, ray_options=ray_options, explicit_options=self.explicit_options.union(agent_options)
        )

    def bind(self, /, *args: Any, **kwargs: Any) -> "AgentSpec":
        """Return a copy whose constructor gets these arguments."""
        spec = replace(self, args=args, kwargs=kwargs, explicit_options=self.explicit_options | {"args"})
        if error := spec._find_argument_error():
            raise TypeError(f"The arguments of {self.cls.__name__}.bind() do not match its __init__: {error}.")
        return spec

    def inherit_from(self, original: "AgentSpec") -> "AgentSpec":
        """Return a copy with the name of `original`, and those of its options that this one does not set.

        If it is unbound and has the same constructor, it gets the original's arguments too.
        """
        inherited = {
            option: getattr(original, option) for option in original.explicit_options - self.explicit_options - {"args"}
        }
        if "args" not in self.explicit_options and self.cls.__init__ is original.cls.__init__:
            inherited |= {"args": original.args, "kwargs": original.kwargs}
        inherited["name"] = original.name
        ray_options = {**original.ray_options, **self.ray_options}
        return replace(
            self,
            **inherited,
            ray_options=ray_options,
            explicit_options=self.explicit_options.union(inherited) - {"kwargs"},
        )

    def validate(self) -> None:
        """Raise `WiringError` if no agent can be built from this spec."""
        require_name("an agent", self.name)
        name = self.cls.__name__
        if error := self._find_argument_error():
            raise WiringError(f"{name} cannot be built: {error}. Give the app {name}.bind(...) instead.")
        if inspect.isabstract(self.cls):
            raise WiringError(f"{name} cannot be built: it has abstract methods. Use a subclass that has none.")

    def build(self) -> Agent:
        return self.cls(*self.args, **self.kwargs)

    def build_plan(self) -> AgentPlan:
        handlers = tuple(handler.build_plan() for handler in self.handlers)
        return AgentPlan(self.name, handlers, self.timeout, self.retries, self.mailbox, self.overflow)

    def _find_argument_error(self) -> str | None:
        """Return why the constructor would reject the bound arguments, or `None`."""
        try:
            signature(self.cls).bind(*self.args, **self.kwargs)
        except TypeError as error:
            return str(error)
        return None


@dataclass(frozen=True, init=False)
class Human:
    """A human who answers each `request` message with an `answer`, which may be a union of message types.

    A request without an answer after `timeout` seconds fails as `expired`. `name` defaults to `human_<topic>`. Raises
    `TypeError` if `request` or `answer` is not a `Message` subclass.
    """

    request: type[Message]
    answers: tuple[type[Message], ...]
    timeout: float | None
    name: str

    def __init__(
        self,
        request: type[Message],
        answer: type[Message] | UnionType,
        timeout: float | timedelta | None = None,
        name: str | None = None,
    ) -> None:
        answers = get_union_members(answer)
        for message_type in (request, *answers):
            if not is_message_type(message_type) or is_builtin_message_type(message_type):
                raise TypeError(
                    f"Human takes Message subclasses of your own, and {format_annotation(message_type)} is not one."
                )
        if name is None:
            name = "human_" + re.sub(r"[^\w-]", "_", request.__topic__)
        vars(self).update(
            request=request,
            answers=tuple(index_by_topic(answers).values()),
            timeout=require_optional_duration("timeout of Human", timeout),
            name=require_name("a Human", name),
        )

    def build_plan(self) -> AgentPlan:
        request = InputPlan("request", (self.request.__topic__,))
        answer = HandlerPlan("answer", (request,), emits=tuple(message_type.__topic__ for message_type in self.answers))
        return AgentPlan(self.name, (answer,), timeout=self.timeout, human=True)
