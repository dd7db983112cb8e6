from raybus.actors.backoff import compute_backoff


def test_delay_doubles_up_to_max_seconds():
    delays = [compute_backoff(index, initial_seconds=0.5, max_seconds=3) for index in range(5)]
    assert delays == [0.5, 1, 2, 3, 3]


def test_large_retry_index_does_not_overflow():
    assert compute_backoff(10**6, initial_seconds=0.1, max_seconds=30) == 30
