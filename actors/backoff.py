"""Exponential backoff, shared by every retry loop."""

_MAX_EXPONENT = 64
"""Keeps the power finite after any number of retries."""


def compute_backoff(retry_index: int, *, initial_seconds: float, max_seconds: float) -> float:
    """Return the delay in seconds before a retry: `initial_seconds` at `retry_index` 0, doubling to `max_seconds`.

    The result has no jitter. A caller that needs jitter multiplies the result by its own factor.
    """
    return min(initial_seconds * 2.0 ** min(retry_index, _MAX_EXPONENT), max_seconds)
