"""Deadlock detection on the wait-for graph of asks.

A turn waits for all of its asks, and a blocked delivery for all active deliveries of its session queue. An ask is
deadlocked only if every delivery that could answer it is.
"""

from raybus.actors.broker.hooks import FailureCause
from raybus.actors.broker.state.model import BLOCKED, SUSPENDED, AskScope, Delivery
from raybus.actors.broker.state.wait_graph import list_awaited_asks

WaitGraph = dict[AskScope, dict[Delivery, list[AskScope]]]
"""For each ask, the deliveries that could answer it, and for each of those the asks that it waits for."""


def find_deadlock(start_ask: AskScope) -> tuple[Delivery, FailureCause] | None:
    """If `start_ask` is deadlocked, return the delivery to fail in order to break the cycle, with its failure."""
    graph = _build_wait_graph(start_ask)
    # Remove each ask that has a member which can make progress, until a fixed point is reached.
    while start_ask in graph:
        previous_size = len(graph)
        for ask in reversed(list(graph)):
            if not all(any(other in graph for other in dependencies) for dependencies in graph[ask].values()):
                del graph[ask]
        if len(graph) == previous_size:
            return _select_victim(_find_cycle(start_ask, graph))
    return None


def _list_dependencies(delivery: Delivery) -> list[AskScope]:
    if delivery.state is BLOCKED and delivery.session_queue is not None:
        return [ask for blocker in delivery.session_queue.active for ask in list_awaited_asks(blocker)]
    return list_awaited_asks(delivery) if delivery.pending_calls or delivery.state is SUSPENDED else []


def _build_wait_graph(start_ask: AskScope) -> WaitGraph:
    """Return the asks reachable from `start_ask` in which every member waits for at least one ask."""
    graph: WaitGraph = {}
    visited, stack = {start_ask}, [start_ask]
    while stack:
        ask = stack.pop()
        edges = {}
        for member in ask.members.values():
            if not (dependencies := _list_dependencies(member)):
                break
            edges[member] = dependencies
        else:
            if edges:
                graph[ask] = edges
                new_asks = dict.fromkeys(
                    other for dependencies in edges.values() for other in dependencies if other not in visited
                )
                visited.update(new_asks)
                stack += new_asks
    return graph


def _find_cycle(start_ask: AskScope, graph: WaitGraph) -> list[tuple[AskScope, Delivery]]:
    """Return a cycle reachable from `start_ask`, as each ask with the member that waits for the next ask."""
    path: dict[AskScope, Delivery] = {}
    ask = start_ask
    while ask not in path:
        path[ask], dependencies = next(iter(graph[ask].items()))
        ask = next(other for other in dependencies if other in graph)
    return list(path.items())[list(path).index(ask) :]


def _select_victim(cycle: list[tuple[AskScope, Delivery]]) -> tuple[Delivery, FailureCause]:
    """Return the newest blocked delivery of `cycle`, and a failure that lists the cycle's agents."""
    victim_index = max(
        (index for index, (_, member) in enumerate(cycle) if member.state is BLOCKED),
        key=lambda index: cycle[index][1].event.time,
    )
    victim = cycle[victim_index][1]
    asker_names = [ask.asker.target.agent.name for ask, _ in cycle[victim_index + 1 :] + cycle[: victim_index + 1]]
    victim_name = victim.target.agent.name
    detail = (
        f"This ask would close a cycle of waits: {' -> '.join([*asker_names, victim_name])}. A handler of "
        f"{victim_name} has exclusive access to the session (it takes State, or is ordered), and waits for a reply. "
        "Replace one of the asks with a publish, or serve this ask from a handler without State."
    )
    return victim, FailureCause("deadlock", detail)
