"""The result of a request for a rate's permit."""

from typing import NamedTuple


class RateGrant(NamedTuple):
    """The result of `AcquireRatePermit`. A `permit_id` of zero means that no permit was free."""

    permit_id: int = 0
    queued_seconds: float = 0
    """The time for which the request waited in the rate's queue."""
