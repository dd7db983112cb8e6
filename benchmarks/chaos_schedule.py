"""The seeded sequence of faults that `chaos.py` injects."""

import itertools
import random
from dataclasses import dataclass

ORPHAN_FREEZE = "freeze and kill supervisor of"
CLUSTER_ACTIONS = ("kill driver", "deploy", "partition host", "drain node", "kill driver's host")
"""These take many seconds and need several hosts. They occur at equal intervals, so that each has load."""
CLUSTER_FAULT_SHARE = 0.055
_PROCESS_FAULT_WEIGHTS = {
    ("kill", "agent"): 36,
    ("pause", "agent"): 18,
    ("freeze", "agent"): 2,
    (ORPHAN_FREEZE, "agent"): 2,
    ("kill", "supervisor"): 14,
    ("pause", "supervisor"): 14,
    ("freeze", "supervisor"): 2,
    ("kill", "broker"): 4,
    ("pause", "broker"): 6,
    ("freeze", "broker"): 2,
}
"""A frozen process stays stopped until it is replaced. With 1,000 faults, each kind occurs at least ten times."""


@dataclass(frozen=True)
class Fault:
    action: str
    kind: str
    """The kind of the target in the supervision tree, or empty for one of `CLUSTER_ACTIONS`."""
    target_number: int
    """Selects the target among the candidates."""
    delay_fraction: float
    """The fraction of this fault's share of the runs that finishes before it is injected."""
    pause_seconds: float
    overlaps_next: bool
    """Whether the next fault is injected without waiting for any run to finish."""

    @property
    def label(self) -> str:
        return f"{self.action} {self.kind}".strip()


def generate_faults(seed: int, fault_count: int, *, has_hosts: bool) -> list[Fault]:
    """Return `fault_count` faults. From 15 on, every kind is among them."""
    rng = random.Random(seed)
    cluster_count = max(round(CLUSTER_FAULT_SHARE * fault_count), len(CLUSTER_ACTIONS)) if has_hosts else 0
    cluster_count = min(cluster_count, fault_count)
    process_count, total_weight = fault_count - cluster_count, sum(_PROCESS_FAULT_WEIGHTS.values())
    required_kinds = list(_PROCESS_FAULT_WEIGHTS) if process_count >= len(_PROCESS_FAULT_WEIGHTS) else []
    drawn_count = process_count - len(required_kinds)
    kinds = required_kinds + rng.sample(
        list(_PROCESS_FAULT_WEIGHTS),
        drawn_count,
        counts=[weight * (drawn_count // total_weight + 1) for weight in _PROCESS_FAULT_WEIGHTS.values()],
    )
    rng.shuffle(kinds)
    actions = itertools.cycle(rng.sample(CLUSTER_ACTIONS, len(CLUSTER_ACTIONS)))
    for index in range(cluster_count):
        kinds.insert(index * fault_count // cluster_count, (next(actions), ""))
    overlap_probability = 0.6 if has_hosts else 0.2
    return [
        Fault(
            action=action,
            kind=kind,
            target_number=rng.randrange(10**6),
            delay_fraction=rng.uniform(0, 0.5),
            pause_seconds=rng.uniform(0.1, 3),
            overlaps_next=rng.random() < overlap_probability,
        )
        for action, kind in kinds
    ]
