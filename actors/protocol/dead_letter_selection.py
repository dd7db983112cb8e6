"""The filter and the pages by which a bulk retry or discard selects unhandled dead letters."""

import math
from typing import NamedTuple

from msgspec import Struct, json

from raybus.actors.text import find_error_type
from raybus.actors.topics import matches_pattern

MAX_GROUPED_COUNT = 10_000
"""The newest dead letters of a shard that are counted by cause, which bounds the query's delay to turns."""


class FailureHeader(Struct, frozen=True):
    """The fields of a `Failure` that describe its cause."""

    reason: str
    agent: str
    topic: str
    detail: str


decode_failure_header = json.Decoder(FailureHeader).decode


class DeadLetterCause(NamedTuple):
    """What the dead letters of one group share. `error_type` is empty if the detail names no exception."""

    agent: str
    reason: str
    topic: str
    error_type: str


class DeadLetterGroupRow(Struct):
    """The count of a shard's unhandled dead letters with `cause`, and the time and the summary of the newest."""

    cause: DeadLetterCause
    count: int
    time: float
    summary: str


class DeadLetterKey(NamedTuple):
    """One row of the `letters` table, without its `Failure`."""

    row_id: int
    run: str
    id: int
    is_match: bool


class DeadLetterFilter(Struct, frozen=True):
    """Matches the unhandled dead letters that meet every condition that is not `None`. Times are UTC timestamps."""

    run: str | None = None
    agent: str | None = None
    reason: str | None = None
    topic: str | None = None
    """A topic pattern."""
    since: float = -math.inf
    until: float = math.inf
    error_type: str | None = None

    def matches_failure(self, time: float, header: bytes) -> bool:
        """Return whether the conditions other than `run` hold for a `Failure`, given its JSON without the payload."""
        if not self.since <= time <= self.until:
            return False
        if self.agent is None and self.reason is None and self.topic is None and self.error_type is None:
            return True
        failure = decode_failure_header(header)
        return (
            self.agent in (None, failure.agent)
            and self.reason in (None, failure.reason)
            and (self.topic is None or matches_pattern(self.topic, failure.topic))
            and (self.error_type is None or self.error_type == find_error_type(failure.detail))
        )


class DeadLetterMatches(Struct, frozen=True):
    """The matches within one page of a shard's unhandled dead letters."""

    ids_by_run: dict[str, list[int]]
    """The runs are in the order of their first match."""
    next_row_id: int | None
    """The `after_row_id` of the next page, or `None` after the last."""
    time: float
    """The broker's UTC time."""
