"""Deliveries whose address matches no handler in the current plan. They are rerouted or dead-lettered."""

from difflib import get_close_matches

from msgspec.structs import replace

from raybus.actors.broker.context import BrokerContext
from raybus.actors.broker.execution import dead_letters
from raybus.actors.broker.hooks import FailureCause
from raybus.actors.broker.state.model import Delivery
from raybus.actors.broker.state.payload_store import load_event
from raybus.actors.errors import WiringError
from raybus.actors.protocol.addresses import UNROUTED_ADDRESS, is_internal_agent
from raybus.actors.protocol.records import FLAG_OUTPUT, FLAG_UNVALIDATED, DeliveryCompleted, Envelope
from raybus.actors.topics import matches_pattern


def check_removed_agents(context: BrokerContext, stored_agents: set[str]) -> None:
    """Raise `WiringError` if the plan neither has nor discards one of `stored_agents`, which have work or state."""
    removed_agents = stored_agents - context.agents.keys() - set(context.routing.plan.discard)
    if names := sorted(name for name in removed_agents if not is_internal_agent(name)):
        raise WiringError(
            f"The journal has open work or sessions' state for {', '.join(map(repr, names))}, and the app has no "
            f"such agent. After a rename, keep the old name with .options(name={names[0]!r}), or name= on a Human. "
            f"To delete that state and turn that work into dead letters, start once with App(..., discard={names!r})."
        )


def reroute_delivery(context: BrokerContext, delivery: Delivery) -> None:
    """Copy the events of an unrouted `delivery` to the handlers that now accept them, or else dead-letter it.

    A delivery to a removed handler moves only to handlers of the same agent. One that had no handler moves to any.
    """
    run, target, routing = delivery.run, delivery.target, context.routing
    had_no_handler = target.address == UNROUTED_ADDRESS
    copies: list[Envelope] = []
    event_id = run.next_id
    for event in (part.event for part in delivery.parts or [delivery]):
        addresses, route_flags, observers = routing.get_route(event.topic)
        new_addresses = tuple(
            address
            for address in (observers if target.is_observer else addresses[: len(addresses) - len(observers)])
            if address not in event.to and address != UNROUTED_ADDRESS
            if had_no_handler or routing.targets[address].agent_name == target.agent_name
        )
        if had_no_handler and not (new_addresses or route_flags) and (event.id != 1 or run.origin):
            new_addresses = routing.find_retiring_handlers(event.topic)
        flags = (route_flags & FLAG_OUTPUT if had_no_handler else 0) | event.flags & FLAG_UNVALIDATED
        if new_addresses or flags & FLAG_OUTPUT:
            original_id = event.alias or event.id
            copies.append(
                replace(load_event(event), id=event_id, to=new_addresses, flags=flags, answers=0, alias=original_id)
            )
            event_id += len(new_addresses) + 1
    if copies or target.is_observer:
        context.commit(DeliveryCompleted(run.id, context.now, delivery.id, copies))
    else:
        cause = FailureCause("unrouted", _describe_missing_route(context, delivery))
        dead_letters.dead_letter_delivery(context, delivery, cause)


def _describe_missing_route(context: BrokerContext, delivery: Delivery) -> str:
    topic = delivery.event.topic
    if delivery.target.address != UNROUTED_ADDRESS:
        return f"{topic!r} was waiting for {delivery.target.address}, which the app no longer has."
    patterns = {
        pattern
        for agent in context.routing.plan.agents
        for handler in agent.handlers
        for handler_input in handler.inputs
        for pattern in handler_input.patterns
    }
    if any(matches_pattern(pattern, topic) for pattern in patterns):
        return f"Topic {topic!r} has only observers. Add a handler, or list it in outputs=."
    if close_matches := get_close_matches(topic, sorted(patterns), n=1, cutoff=0.75):
        hint = f"Did you mean {close_matches[0]!r}?"
    else:
        hint = f"If its class was renamed, give that topic={topic!r} and retry the run."
    return f"No handler takes {topic!r}, and it is no output. Add one, or list it in outputs=. {hint}"
