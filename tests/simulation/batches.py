"""Moves some turns of a scenario to batch handlers, and checks the batches that a broker sends and commits."""

from raybus.actors.protocol import records

MAX_BATCH_SIZE = 4
STATELESS_BATCH_AGENT, STATEFUL_BATCH_AGENT = BATCH_AGENTS = ("mapper", "reducer")
BATCH_FAILURE_OPERATIONS = ("fail", "fail", "hang", "poison", "send_oversized", "send_unrouted")

_BATCH_AGENT_BY_AGENT = {"stateless": STATELESS_BATCH_AGENT, "right": STATEFUL_BATCH_AGENT}
_OPERATIONS_WITHOUT_CONTEXT = {"output", "reply", "sleep", "send", "repeat_message", "exceed_hops"}


def assign_batch_agents(nodes):
    """Move each of `nodes` whose script only returns messages to the batch handler with the same statefulness."""
    for node in nodes:
        if {step[0] for step in node.script} <= {*_OPERATIONS_WITHOUT_CONTEXT, *BATCH_FAILURE_OPERATIONS}:
            node.agent = _BATCH_AGENT_BY_AGENT.get(node.agent, node.agent)


def check_batch(simulator, start_batch, agent):
    turns = [start_batch, *start_batch.other_turns]
    session_count = len({turn.session for turn in turns})
    simulator.require(len(turns) <= MAX_BATCH_SIZE, "max_batch_size was exceeded:", start_batch)
    simulator.require(
        agent == STATELESS_BATCH_AGENT or session_count == 1, "a stateful batch has several sessions:", start_batch
    )
    if agent == STATEFUL_BATCH_AGENT:
        simulator.covered_features.add("batch: stateful")
    else:
        simulator.covered_features.add(f"batch: {'one session' if session_count == 1 else 'several sessions'}")


def find_tear_index(entries, max_index):
    """Return the largest index up to `max_index` that is not inside the commit of a stateful batch.

    Real journals keep a `write` call whole, and only that commit relies on it. Its last record has the state.
    """
    tear_index, is_inside_batch = 0, False
    for index, entry in enumerate(entries[:max_index], 1):
        if isinstance(entry, records.DeliveryCompleted) and entry.input_state is not None:
            is_inside_batch = entry.state is None
        if not is_inside_batch:
            tear_index = index
    return tear_index
