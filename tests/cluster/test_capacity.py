"""An app whose replicas fit no assignment to the cluster's nodes is rejected by name."""

import pytest

from raybus import RaybusError
from raybus.cluster.driver.capacity import check_capacity
from raybus.cluster.driver.placement import NodeInfo
from tests.apps.bank import Clerk, Keeper

NODES = [
    NodeInfo("a", {"CPU": 3, "GPU": 2}, {"zone": "east", "market": "spot"}),
    NodeInfo("b", {"CPU": 3}, {"zone": "west"}),
]


@pytest.mark.parametrize(
    ("agents", "expected_error"),
    [
        ([Clerk.options(replicas=3, num_gpus=0.6)], "'clerk' has 3 replicas of 0.6 GPU, and only 2 fit"),
        ([Clerk.options(replicas=5, num_gpus=0.4)], "only 4 fit"),
        ([Clerk.options(replicas=3, num_cpus=2)], "only 2 fit"),
        ([Clerk.options(replicas=2, num_gpus=0.6), Keeper.options(num_gpus=0.7)], "'keeper'.* occupy 3 devices"),
        ([Clerk.options(num_cpus=3), Keeper.options(replicas=4, num_cpus=1)], "'keeper'.* need 7 CPU"),
        ([Clerk.options(label_selector={"zone": "north"})], "'clerk' has label_selector={'zone': 'north'}"),
        ([Clerk.options(label_selector={"zone": "!in(east, west)"})], "no node of the Ray cluster matches"),
        ([Clerk.options(label_selector={"market": "!spot"}, num_gpus=1)], "1 GPU, which no node with the labels"),
    ],
)
def test_unschedulable_agent_is_named(agents, expected_error):
    with pytest.raises(RaybusError, match=expected_error):
        check_capacity(agents, NODES)


@pytest.mark.parametrize(
    "agents",
    [
        [Clerk.options(replicas=2, num_gpus=0.6), Keeper.options(replicas=2, num_gpus=0.4)],
        [Clerk.options(replicas=20, num_gpus=0.1, num_cpus=0.1)],
        [Clerk.options(replicas=60, num_cpus=0.1)],
        [Clerk.options(replicas=50, label_selector={"zone": "in(north,west)", "market": "!spot"})],
    ],
)
def test_agents_that_fit_exactly_are_accepted(agents, caplog):
    check_capacity(agents, NODES)
    assert not caplog.text


def test_shortage_on_autoscaled_cluster_is_a_warning(caplog):
    check_capacity(
        [Clerk.options(label_selector={"zone": "north"})], [NodeInfo("a", {}, {"ray.io/node-group": "head"})]
    )
    assert "Waiting for the autoscaler" in caplog.text
