"""Selects the node for a process."""

import asyncio
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import ray
from msgspec import Struct
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raybus.supervision.tree.topology import ChildId

_NODE_ID_LABEL = "ray.io/node-id"


class NodeInfo(Struct, frozen=True):
    """A live Ray node. `resources` are its totals, not the amounts currently available."""

    id: str
    resources: dict[str, float]
    labels: dict[str, str] = {}
    raylet_address: tuple[str, int] = ("", 0)


async def list_live_nodes() -> list[NodeInfo]:
    """Return the nodes that Ray reports as alive."""
    return [
        NodeInfo(
            id=node["NodeID"],
            resources=node["Resources"],
            labels=node["Labels"],
            raylet_address=(node["NodeManagerAddress"], node["NodeManagerPort"]),
        )
        for node in await asyncio.to_thread(ray.nodes)
        if node["Alive"]
    ]


async def find_live_node(node_id: str) -> NodeInfo | None:
    """Return the node `node_id`, or `None` if Ray has declared it dead."""
    return next((node for node in await list_live_nodes() if node.id == node_id), None)


def get_required_resources(ray_options: Mapping[str, Any]) -> dict[str, float]:
    """Return the nonzero amounts that one replica requires, by Ray resource name."""
    amounts = {
        "CPU": ray_options.get("num_cpus"),
        "GPU": ray_options.get("num_gpus"),
        "memory": ray_options.get("memory"),
    }
    amounts |= ray_options.get("resources") or {}
    if accelerator_type := ray_options.get("accelerator_type"):
        amounts[f"accelerator_type:{accelerator_type}"] = 0.001
    return {name: amount for name, amount in amounts.items() if amount}


def format_resources(amounts: Mapping[str, float]) -> str:
    """Format `amounts` as in "2 CPU and 1 GPU"."""
    return " and ".join(f"{amount:g} {name}" for name, amount in amounts.items())


def has_constraints(ray_options: Mapping[str, Any]) -> bool:
    """Return whether `ray_options` restrict the nodes on which a replica can run."""
    return bool(get_required_resources(ray_options) or ray_options.keys() & {"label_selector", "scheduling_strategy"})


def select_least_loaded_node(
    nodes: Sequence[NodeInfo], driver_node_id: str, child_id: ChildId, placements: Sequence[tuple[ChildId, str]]
) -> str:
    """Return the id of the node with the fewest processes of the child's replica set, and then the fewest overall.

    `placements` has the child id and node id of each existing process. The driver's node wins a tie.
    """
    sibling_counts = Counter(
        node_id
        for other_id, node_id in placements
        if (other_id.kind, other_id.name, other_id.version) == (child_id.kind, child_id.name, child_id.version)
    )
    process_counts = Counter(node_id for _, node_id in placements)
    # A node without CPUs, typically the head, is not meant to run workers.
    node_ids = [node.id for node in nodes if node.resources.get("CPU")] or [driver_node_id]
    return min(
        node_ids, key=lambda node_id: (sibling_counts[node_id], process_counts[node_id], node_id != driver_node_id)
    )


def build_affinity_options(node_id: str) -> dict[str, Any]:
    """Return the Ray options that schedule an actor on exactly the node `node_id`."""
    return {"scheduling_strategy": NodeAffinitySchedulingStrategy(node_id, soft=False)}


def build_spread_options(ray_options: Mapping[str, Any], excluded_node_ids: Collection[str]) -> dict[str, Any]:
    """Return Ray options that leave the choice of node to Ray, which alone knows the available resources."""
    labels = {_NODE_ID_LABEL: f"!in({','.join(excluded_node_ids)})"} if excluded_node_ids else {}
    return {
        "scheduling_strategy": "SPREAD",
        **ray_options,
        "label_selector": labels | dict(ray_options.get("label_selector") or {}),
    }
