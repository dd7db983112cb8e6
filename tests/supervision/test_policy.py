"""The pure policies: restart strategy, restart intensity, backoff, hang timeout and autoscaling."""

import pytest

from raybus.supervision.policies.autoscaling import SCALE_DOWN_SAMPLE_COUNT, AutoscalingPolicy
from raybus.supervision.policies.restart import RestartBackoff, RestartIntensity, select_siblings
from raybus.supervision.tree.health_monitor import compute_hang_timeout
from raybus.supervision.tree.lifecycle import HealthStatus


@pytest.mark.parametrize(
    ("strategy", "failed_index", "expected"),
    [
        ("one_for_one", 0, []),
        ("one_for_one", 1, []),
        ("one_for_one", 2, []),
        ("one_for_all", 0, [0, 1, 2]),
        ("one_for_all", 1, [0, 1, 2]),
        ("one_for_all", 2, [0, 1, 2]),
        ("rest_for_one", 0, [1, 2]),
        ("rest_for_one", 1, [2]),
        ("rest_for_one", 2, []),
    ],
)
def test_strategy_selects_siblings(strategy, failed_index, expected):
    assert list(select_siblings(strategy, 3, failed_index)) == expected


@pytest.mark.parametrize(
    ("max_restarts", "restart_times", "expected"),
    [
        (0, [0], [False]),
        (2, [0, 1, 2], [True, True, False]),
        (2, [0, 1, 10, 10.5], [True, True, True, False]),
        (1, [0, 10, 20, 30], [True] * 4),
    ],
)
def test_restarts_are_limited_in_a_sliding_window(max_restarts, restart_times, expected):
    intensity = RestartIntensity(max_restarts, window_seconds=10)
    assert [intensity.admit_restart(now) for now in restart_times] == expected


def test_backoff_doubles_to_a_maximum_and_resets_after_stable_uptime():
    backoff = RestartBackoff(initial_seconds=1)
    assert [backoff.record_failure(uptime_seconds=0) for _ in range(9)] == [0, 1, 2, 4, 8, 16, 32, 50, 50]
    assert [backoff.record_failure(uptime_seconds) for uptime_seconds in (60, 0)] == [0, 1]


@pytest.mark.parametrize(
    ("lease_count", "turn_timeout", "expected"), [(0, 0, 10), (2, 1, 2), (1, 300, 301), (1, None, None)]
)
def test_hang_timeout_covers_the_longest_turn_timeout(lease_count, turn_timeout, expected):
    health = HealthStatus(is_partitioned=False, lease_count=lease_count, max_turn_timeout=turn_timeout)
    assert compute_hang_timeout(health) == expected


def record_sample(policy, current_count, *, queued_count, busy_count):
    return policy.compute_replica_count(
        current_count=current_count, queued_count=queued_count, busy_count=busy_count, concurrency=1
    )


def test_scale_up_doubles_under_sustained_backlog_and_ignores_one_sample():
    policy = AutoscalingPolicy()
    assert [record_sample(policy, 2, queued_count=count, busy_count=2) for count in (50, 0, 50, 50)] == [2, 2, 2, 4]
    assert [record_sample(policy, 4, queued_count=1, busy_count=4) for _ in range(2)] == [4, 5]


def test_scale_down_selects_the_peak_of_the_underload_samples():
    policy = AutoscalingPolicy()
    replica_counts = [
        record_sample(policy, 8, queued_count=0, busy_count=3 if index == 5 else 0)
        for index in range(SCALE_DOWN_SAMPLE_COUNT)
    ]
    assert replica_counts == [8] * (SCALE_DOWN_SAMPLE_COUNT - 1) + [3]
