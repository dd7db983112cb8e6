"""An app's wiring as data, which is all that a broker knows of the user's code.

The field names are stored in the journal, as msgpack map keys. The format-1 fields of `HandlerPlan` and `InputPlan`
are also hashed into stored cells.
"""

from collections.abc import Iterator
from typing import Literal

from msgspec import Struct, ValidationError, convert

from raybus.actors.protocol.schedules import ScheduleRule
from raybus.actors.protocol.usage import BudgetPlan, PricePlan

RUN_ENDED_TOPIC = "$run_ended"
"""The topic of `RunEnded`. No wildcard matches it: observers subscribe to it by type."""

LimitOverrides = dict[str, int | float | None]
"""The fields of `ResolvedLimits` that one run overrides."""


class ResolvedLimits(Struct, frozen=True):
    """The effective value of every limit. `None` disables a limit. `timeout` and `deadline` are in seconds."""

    max_hops: int | None = 10
    max_repeats: int | None = 2
    timeout: float | None = 300
    max_bytes: int | None = 16 * 2**20
    max_spawns: int | None = 10_000
    max_steps: int | None = 1_000
    max_tokens: int | None = 1_000_000
    deadline: float | None = 86_400
    max_cost: float | None = None
    """In US dollars. See `usage.convert_to_cost`."""


def validate_limit_overrides(overrides: LimitOverrides | None) -> None:
    """Raise `ValueError` unless each entry of `overrides` has the name and type of a field of `ResolvedLimits`."""
    if not overrides:
        return
    if unknown_names := overrides.keys() - ResolvedLimits.__struct_fields__:
        expected = ", ".join(ResolvedLimits.__struct_fields__)
        raise ValueError(f"limits has the unknown key {min(unknown_names)!r:.80}; expected one of {expected}.")
    try:
        convert(overrides, ResolvedLimits)
    except ValidationError as error:
        raise ValueError(f"limits={overrides!r} is invalid: {error}.") from None


class InputPlan(Struct, frozen=True):
    """One message parameter of a handler."""

    name: str
    patterns: tuple[str, ...]
    many: bool = False
    """Whether the parameter is a list."""
    optional: bool = False


class HandlerPlan(Struct, frozen=True):
    """One handler of an agent."""

    name: str
    inputs: tuple[InputPlan, ...]
    emits: tuple[str, ...] = ()
    """The topics in its return annotation. For a `Human`: the topics that are accepted as an answer."""
    observe: bool = False
    stateful: bool = False
    ordered: bool = False
    alias: str = ""
    """For a `Human` in a graph: the topic of the message class of its requests and answers, which use other topics."""
    max_batch_size: int = 0
    """Zero unless it is a batch handler."""
    batch_timeout: float = 0
    """The seconds for which an event waits for its batch to fill."""
    is_outbound: bool = False
    """Whether its turn sends the event out of the app, which a fork must not repeat."""
    referenced_topics: tuple[str, ...] = ()
    """If it takes a `Context`: the topics of the message classes in its code, as a hint for the order of joins."""

    @property
    def is_join(self) -> bool:
        """Whether the handler has several inputs, or one that is a list."""
        return len(self.inputs) > 1 or any(handler_input.many for handler_input in self.inputs)

    @property
    def patterns(self) -> list[str]:
        """The topic patterns of all inputs, in order."""
        return [pattern for handler_input in self.inputs for pattern in handler_input.patterns]


class AgentPlan(Struct, frozen=True):
    """One agent or `Human`."""

    name: str
    handlers: tuple[HandlerPlan, ...]
    timeout: float | None = None
    """The timeout of a turn in seconds, which overrides the limit. For a `Human`: the lifetime of a request."""
    retries: int = 0
    mailbox: int = 10_000
    """The capacity of the mailbox in each shard, in events."""
    overflow: Literal["block", "drop_oldest"] = "block"
    human: bool = False


class Plan(Struct, frozen=True):
    """The agents and settings of one app."""

    app: str
    agents: tuple[AgentPlan, ...]
    outputs: tuple[str, ...] = ()
    """The patterns of the topics that are returned to the caller."""
    limits: ResolvedLimits = ResolvedLimits()
    rates: dict[str, tuple[int, float]] = {}
    """For each rate name: the number of units, and the window in seconds."""
    keep: float | None = 30 * 86_400
    """The retention period of ended runs, in seconds. `None` keeps them forever."""
    shards: int = 1
    discard: tuple[str, ...] = ()
    """The names of removed agents whose state and open work may be deleted."""
    uncounted: tuple[str, ...] = ()
    """The topics whose events add no hop, except in a run that sets its own `max_hops`."""
    aliases: dict[str, str] = {}
    """Maps each topic that carries the message class of another topic, as a graph's topics do, to that topic."""
    per_tenant_rates: tuple[str, ...] = ()
    """The names of the `rates` whose whole count each tenant has."""
    versions: dict[str, int] = {}
    """For each agent whose code is not that of the app's start: the version of the replicas that get its turns."""
    retiring: tuple[str, ...] = ()
    """The agents that a deploy has removed. They get only those events of the open runs that no other handler takes."""
    budget: BudgetPlan | None = None
    prices: dict[str, PricePlan] = {}
    """By the name of the model, with or without `provider:` before it."""
    schedules: dict[str, ScheduleRule] = {}
    """By the name of the schedule, which is also that of its agent."""
    record_arguments: bool = True

    def iter_handlers(self) -> Iterator[tuple[AgentPlan, HandlerPlan]]:
        """Yield each handler with its agent, in declaration order."""
        return ((agent, handler) for agent in self.agents for handler in agent.handlers)

    def list_input_patterns(self, *, observers: bool) -> list[str]:
        """Return the distinct patterns of the handlers, then of `outputs`. Observers count only with `observers`."""
        handlers = (handler for _, handler in self.iter_handlers() if observers or not handler.observe)
        patterns = (pattern for handler in handlers for pattern in handler.patterns)
        return list(dict.fromkeys((*patterns, *self.outputs)))
