from unittest.mock import Mock

import pytest

from raybus.actors.clock import Clock
from raybus.actors.log_throttling import WINDOW_SECONDS, LogThrottle


@pytest.fixture
def clock():
    return Mock(Clock)


@pytest.fixture
def summaries():
    return []


@pytest.fixture
def throttle(clock, summaries):
    return LogThrottle(clock, max_line_count=2, on_window_end=summaries.append)


def test_keys_share_the_default_groups_limit(throttle, summaries):
    assert [throttle.admit_line(key) for key in "abacc"] == [True, True, False, False, False]
    throttle.end_window()
    assert summaries == [{"a": 1, "c": 2}]


def test_each_group_has_its_own_limit(throttle, summaries):
    assert [throttle.admit_line(key, group=key) for key in "aaab"] == [True, True, False, True]
    throttle.end_window()
    assert summaries == [{"a": 1}]


def test_timer_ends_the_window_and_resets_the_limit(throttle, clock, summaries):
    for _ in range(3):
        throttle.admit_line("a")
    [((delay_seconds, callback), _)] = clock.call_later.call_args_list
    assert delay_seconds == WINDOW_SECONDS
    callback()
    throttle.end_window()
    assert summaries == [{"a": 1}]
    assert throttle.admit_line("a")
    assert clock.call_later.call_count == 2
