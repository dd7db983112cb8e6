"""Checks that a cluster can schedule an app's agents. Ray would wait in silence for an actor that fits no node."""

import logging
import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence

from raybus.actors.agents.agent import AgentSpec
from raybus.actors.errors import RaybusError
from raybus.cluster.driver.placement import NodeInfo, format_resources, get_required_resources

log = logging.getLogger("raybus")

_NODE_GROUP_LABEL = "ray.io/node-group"
"""Ray's autoscaler sets this label on the nodes that it manages."""
_RESOURCE_DIGITS = 4
"""Ray accounts for resources in fixed point, with this many decimal places."""


def check_capacity(agents: Sequence[AgentSpec], nodes: Sequence[NodeInfo]) -> None:
    """Raise `RaybusError` if `nodes` can never fit `agents`. Only warn if an autoscaler may add nodes."""
    if not (shortage := _describe_shortage(agents, nodes)):
        return
    if not any(node.labels.get(_NODE_GROUP_LABEL) for node in nodes):
        raise RaybusError(f"{shortage} Request less, or add a node that has the resource.")
    log.warning("%s Waiting for the autoscaler to add a node.", shortage)


def _matches_selector(labels: Mapping[str, str], selector: Mapping[str, str]) -> bool:
    """Evaluate Ray's conditions: `value` and `in(a,b)`, each of which `!` negates."""
    for key, condition in selector.items():
        operand = condition.removeprefix("!")
        values = re.split(r", ?", operand[3:-1]) if operand.startswith("in(") else [operand]
        if (labels.get(key) in values) == condition.startswith("!"):
            return False
    return True


def _count_fitting_replicas(node: NodeInfo, required: Mapping[str, float]) -> float:
    """Return the number of replicas that fit on the empty `node`. A fraction of a GPU must fit on one device."""

    def count_fitting(capacity: float, amount: float) -> int:
        return math.floor(round(capacity / amount, _RESOURCE_DIGITS))

    return min(
        (
            node.resources.get(name, 0) * count_fitting(1, amount)
            if name == "GPU" and amount < 1
            else count_fitting(node.resources.get(name, 0), amount)
            for name, amount in required.items()
        ),
        default=math.inf,
    )


def _describe_shortage(agents: Sequence[AgentSpec], nodes: Sequence[NodeInfo]) -> str | None:
    """Return a reason why no assignment of replicas to `nodes` can exist, or `None` if none is evident."""
    totals: Counter[str] = Counter()
    exclusive_gpu_count = 0
    for agent in agents:
        required, replica_count = get_required_resources(agent.ray_options), agent.replicas[0]
        selector = dict(agent.ray_options.get("label_selector") or {})
        selected_nodes = [node for node in nodes if _matches_selector(node.labels, selector)]
        if not selected_nodes:
            return f"Agent {agent.name!r} has label_selector={selector}, which no node of the Ray cluster matches."
        fitting_count = sum(_count_fitting_replicas(node, required) for node in selected_nodes)
        node_label = f"node with the labels {selector}" if selector else "node of the Ray cluster"
        if not fitting_count:
            return f"Agent {agent.name!r} needs {format_resources(required)}, which no {node_label} has."
        for name, amount in required.items():
            totals[name] += round(amount * 10**_RESOURCE_DIGITS) * replica_count
            total, capacity = totals[name] / 10**_RESOURCE_DIGITS, sum(node.resources.get(name, 0) for node in nodes)
            if total > capacity:
                return (
                    f"With agent {agent.name!r}, the app's replicas need {total:g} {name}, "
                    f"and the Ray cluster has {capacity:g}."
                )
        if fitting_count < replica_count:
            return (
                f"Agent {agent.name!r} has {replica_count} replicas of {format_resources(required)}, and only "
                f"{fitting_count:g} fit: each needs one {node_label}, and a fraction of a GPU needs one device."
            )
        if (gpu_amount := required.get("GPU", 0)) > 0.5:
            exclusive_gpu_count += math.ceil(gpu_amount) * replica_count
            if exclusive_gpu_count > (gpu_count := sum(node.resources.get("GPU", 0) for node in nodes)):
                return (
                    f"With agent {agent.name!r}, the replicas that need more than half a GPU occupy "
                    f"{exclusive_gpu_count} devices, and the Ray cluster has {gpu_count:g}."
                )
    return None
