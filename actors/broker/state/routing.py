"""Lookup tables that are derived from the plan: the handlers of each topic, and what is downstream of them."""

from collections.abc import Iterable
from enum import Enum
from functools import lru_cache, partial
from typing import NamedTuple
from zlib import crc32

import msgspec

from raybus.actors.protocol.addresses import (
    OBSERVER_PREFIX,
    OUTBOX_ADDRESS,
    OUTBOX_AGENT,
    TIMER_ADDRESS,
    UNROUTED_ADDRESS,
    format_handler_address,
    parse_handler_address,
)
from raybus.actors.protocol.plan import RUN_ENDED_TOPIC, AgentPlan, HandlerPlan, InputPlan, Plan
from raybus.actors.protocol.records import FLAG_OUTPUT
from raybus.actors.topics import PatternIndex, matches_pattern

_MAX_CACHED_TOPICS = 10_000


class TargetKind(Enum):
    """How deliveries to a target are processed. The values are input to a stored hash, and must not change."""

    TURN = "TURN"
    JOIN = "JOIN"
    HUMAN = "HUMAN"
    TIMER = "TIMER"
    MISSING = "GONE"
    """The plan has no handler with the target's address."""


def _compute_signature_hash(kind: TargetKind, handler: HandlerPlan, timeout: float | None) -> int:
    """Hash the plan fields of journal format 1, under their names and in their order in that format.

    Passivation cells and output-topic cells store the result. The fields are listed here so that a new or renamed
    field of `HandlerPlan` or `InputPlan` does not invalidate those cells.
    """
    fields = {
        "name": handler.name,
        "inputs": [
            {
                "name": parameter.name,
                "patterns": parameter.patterns,
                "many": parameter.many,
                "optional": parameter.optional,
            }
            for parameter in handler.inputs
        ],
        "emits": handler.emits,
        "observe": handler.observe,
        "stateful": handler.stateful,
        "ordered": handler.ordered,
        "alias": handler.alias,
    }
    return crc32(msgspec.msgpack.encode((kind.value, fields, timeout)))


def _find_input_index(inputs: tuple[InputPlan, ...], topic: str) -> int:
    """Return the index of the first of `inputs` that accepts `topic`, or -1."""
    for index, handler_input in enumerate(inputs):
        if any(matches_pattern(pattern, topic) for pattern in handler_input.patterns):
            return index
    return -1


class RouteTarget:
    """A handler as the destination of deliveries, with the properties that the hot path needs precomputed."""

    def __init__(self, agent: AgentPlan, handler: HandlerPlan, kind: TargetKind, index: int = 0) -> None:
        self.turn_count = 0
        """Its committed turns since the broker started."""
        self.reply_topics: set[str] = set()
        """The topics on which it has awaited a reply."""
        self.configure(agent, handler, kind, index)

    def configure(self, agent: AgentPlan, handler: HandlerPlan, kind: TargetKind, index: int) -> None:
        """Derive every attribute from the arguments."""
        self.address = format_handler_address(agent.name, handler.name, is_observer=handler.observe)
        self.agent = agent
        self.agent_name = agent.name
        self.handler = handler
        self.kind = kind
        self.index = index
        """Its position in the declaration order of the app's handlers."""
        self.is_observer = handler.observe
        self.is_stateful = handler.stateful
        self.max_batch_size = handler.max_batch_size
        self.is_exclusive = handler.stateful or handler.ordered or handler.observe
        """Whether its turn must be the only active one in its session queue."""
        self.counts_as_step = not handler.observe and agent.name != OUTBOX_AGENT
        """Whether its turns are steps of the run, and subject to the run's limits."""
        non_observers = [other for other in agent.handlers if not other.observe]
        shares_state = handler.stateful and any(other.stateful for other in non_observers)
        self.queue_name = OBSERVER_PREFIX + agent.name if handler.observe and not shares_state else agent.name
        """Selects its session queue. Observers have a separate one, unless they share state with other handlers."""
        is_agent_ordered = any(other.stateful or other.ordered for other in non_observers)
        self.is_unordered = kind is TargetKind.TURN and not is_agent_ordered and not handler.observe
        """Whether its deliveries need no session queue in a session that has only one run."""
        self.checksum_seed = crc32(self.address.encode())
        self.signature_hash = _compute_signature_hash(kind, handler, agent.timeout)
        """Changes when a new version of the app changes the handler's inputs, outputs or options."""
        self.output_topics = set(handler.emits)
        """The topics of its return annotation, and those that it has been seen to publish."""
        self.answer_topics = (handler.alias,) if handler.alias else handler.emits
        """For a human: the topics of the message types that are valid answers."""
        self.is_obsolete = False
        """Whether a later plan has another target, or none, at this address."""
        self.find_input_index = lru_cache(partial(_find_input_index, handler.inputs))

    @property
    def structure(self) -> tuple[object, ...]:
        """The properties that determine where an open delivery to it is queued, and what its turn is sent."""
        queueing = (self.is_stateful, self.is_exclusive, self.is_unordered, self.queue_name, self.max_batch_size)
        return (self.kind, self.handler.inputs if self.kind is TargetKind.JOIN else None, queueing)


class Route(NamedTuple):
    """The destinations of a topic."""

    addresses: tuple[str, ...]
    """Handlers, then observers. `UNROUTED_ADDRESS` replaces the handlers if it has none and is not an output."""
    flags: int
    observers: tuple[str, ...]


class _TargetTable(dict[str, RouteTarget]):
    """Targets by address. The target of a built-in or unknown address is created on first access."""

    def __missing__(self, address: str) -> RouteTarget:
        agent_name, handler_name, is_observer = parse_handler_address(address)
        handler = HandlerPlan(handler_name, (), observe=is_observer)
        kind = {TIMER_ADDRESS: TargetKind.TIMER, OUTBOX_ADDRESS: TargetKind.TURN}.get(address, TargetKind.MISSING)
        target = self[address] = RouteTarget(AgentPlan(agent_name, (handler,)), handler, kind)
        return target


class RoutingTable:
    """Maps topics to routes, and addresses to targets."""

    def __init__(self, plan: Plan) -> None:
        self.targets = _TargetTable()
        self.agent_plans = {OUTBOX_AGENT: self.targets[OUTBOX_ADDRESS].agent}
        self.draining_agents: set[str] = set()
        self.get_route = lru_cache(_MAX_CACHED_TOPICS)(self._build_route)
        self.find_blocking_agents = lru_cache(_MAX_CACHED_TOPICS)(self._find_blocking_agents)
        self.install_plan(plan)

    def install_plan(self, plan: Plan) -> set[str]:
        """Route by `plan`, and return the names of the agents whose targets have become obsolete.

        An agent keeps its target objects, which open deliveries refer to, unless the structure of one has changed.
        """
        self.plan = plan
        self.agent_plans = {OUTBOX_AGENT: self.agent_plans[OUTBOX_AGENT]} | {agent.name: agent for agent in plan.agents}
        self.draining_agents &= self.agent_plans.keys()
        old_targets = dict(self.targets)
        built_in_addresses = (OUTBOX_ADDRESS, TIMER_ADDRESS, UNROUTED_ADDRESS)
        targets = {address: old_targets.pop(address) for address in built_in_addresses if address in old_targets}
        for index, (agent, handler) in enumerate(plan.iter_handlers(), 1):
            kind = TargetKind.HUMAN if agent.human else TargetKind.JOIN if handler.is_join else TargetKind.TURN
            target = RouteTarget(agent, handler, kind, index)
            targets[target.address] = target
        changed_agents = {
            old_target.agent_name
            for address, old_target in old_targets.items()
            if old_target.kind is not TargetKind.MISSING
            and (address not in targets or targets[address].structure != old_target.structure)
        }
        for address, old_target in old_targets.items():
            if old_target.agent_name in changed_agents or old_target.kind is TargetKind.MISSING:
                old_target.is_obsolete = True
                continue
            target, learned_topics = targets[address], old_target.output_topics
            has_same_signature = target.signature_hash == old_target.signature_hash
            old_target.configure(target.agent, target.handler, target.kind, target.index)
            if has_same_signature:
                old_target.output_topics = learned_topics
            targets[address] = old_target
        self.targets.clear()
        self.targets.update(targets)
        self._rebuild_index()
        return changed_agents

    def find_retiring_handlers(self, topic: str) -> tuple[str, ...]:
        """Return the addresses of the retiring agents' handlers that accept `topic`."""
        return tuple(
            target.address
            for target in (self.targets.values() if self.plan.retiring else ())
            if target.agent_name in self.plan.retiring
            and not target.is_observer
            and target.find_input_index(topic) >= 0
        )

    def stop_routing_to(self, agent_name: str) -> None:
        """Exclude an agent from the routes of new events."""
        self.draining_agents.add(agent_name)
        self._rebuild_index()

    def add_output_topic(self, target: RouteTarget, topic: str) -> None:
        """Register that `target` has published `topic`, which is not in its return annotation."""
        target.output_topics.add(topic)
        self.find_blocking_agents.cache_clear()

    def find_downstream_targets(self, topics: Iterable[str], *, follows_references: bool = False) -> list[RouteTarget]:
        """Return the targets that events on `topics` can reach, directly or transitively.

        With `follows_references`, each handler is assumed to publish its `referenced_topics` too.
        """
        reached: dict[RouteTarget, None] = {}
        stack = sorted(topics)
        while stack:
            for address in self.get_route(stack.pop()).addresses:
                target = self.targets[address]
                if target not in reached:
                    reached[target] = None
                    stack += sorted(target.output_topics)
                    stack += target.handler.referenced_topics if follows_references else ()
        return list(reached)

    def _rebuild_index(self) -> None:
        self.get_route.cache_clear()
        self.find_blocking_agents.cache_clear()
        self._pattern_index: PatternIndex[RouteTarget] = PatternIndex()
        run_ended_observers = []
        for target in self.targets.values():
            if target.agent_name in self.draining_agents or target.agent_name in self.plan.retiring:
                continue
            for handler_input in target.handler.inputs:
                for pattern in handler_input.patterns:
                    if pattern == RUN_ENDED_TOPIC:
                        run_ended_observers.append(target.address)
                    else:
                        self._pattern_index.add(pattern, target)
        self.run_ended_observers = tuple(run_ended_observers)
        """The addresses of the observers of `RunEnded`."""

    def _build_route(self, topic: str) -> Route:
        targets = self._pattern_index.match(topic)
        handlers = tuple(target.address for target in targets if not target.is_observer)
        observers = tuple(target.address for target in targets if target.is_observer)
        is_output = any(matches_pattern(pattern, topic) for pattern in self.plan.outputs)
        if not handlers and not is_output:
            handlers = (UNROUTED_ADDRESS,)
        return Route(handlers + observers, FLAG_OUTPUT * is_output, observers)

    def _find_blocking_agents(self, topic: str) -> dict[str, bool]:
        """Return, for each agent that can block an external publish on `topic`, whether it only observes the run."""
        agents: dict[str, bool] = {}
        for target in self.find_downstream_targets([topic]):
            if target.kind is not TargetKind.MISSING and target.agent.overflow == "block":
                agents[target.agent_name] = target.is_observer and agents.get(target.agent_name, True)
        return agents
