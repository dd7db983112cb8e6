"""Executes `GetPastStates`."""

from raybus.actors.errors import NotFound
from raybus.actors.journal.interface import STATE_CELL, JournalReader
from raybus.actors.journal.state_versions import resolve_state
from raybus.actors.protocol.addresses import format_handler_address
from raybus.actors.protocol.plan import Plan
from raybus.actors.protocol.wire import GetPastStates


def read_past_states(journal: JournalReader, plan: Plan, now: float, query: GetPastStates) -> dict[str, bytes]:
    """Return the encoded states that `query` selects, by agent. An agent that had no state is omitted.

    Raises `NotFound` if the journal no longer has one of them.
    """
    agent_by_address = {
        format_handler_address(agent.name, handler.name, is_observer=handler.observe): agent.name
        for agent, handler in plan.iter_handlers()
        if handler.stateful
    }
    agents = set(agent_by_address.values() if query.agents is None else query.agents)
    past_states = journal.find_past_states(
        query.session, query.run, query.offset, agents - query.known_states.keys(), agent_by_address
    )
    states = {}
    for agent in sorted(agents):
        if agent in query.known_states:
            stored_state = query.known_states[agent]
        elif (past := past_states.get(agent)) is None:
            stored_state = journal.get_cell(STATE_CELL, query.session, agent) or b""
        else:
            # A purged run may have changed the state before the next retained turn did.
            is_expired = past.run != query.run and plan.keep is not None and past.time < now - plan.keep
            stored_state = None if is_expired else past.stored_state
        if stored_state is None:
            raise NotFound(
                f"The state that {agent} had at that point of run {query.run!r} is gone. Journal format 1 stored no "
                "earlier states, and a purge deletes them. Publish the message again to run it on the current state."
            )
        if state := resolve_state(journal, query.session, agent, stored_state):
            states[agent] = state
    return states
