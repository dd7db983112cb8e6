"""Combines the shards' states of each schedule into its next time and its last run."""

from collections import defaultdict
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from zoneinfo import ZoneInfo

from raybus.actors.protocol.schedules import ScheduleRow
from raybus.actors.protocol.wire import ListSchedules
from raybus.schedules.recurrence import compute_next_time, find_due_time


@dataclass(frozen=True)
class ScheduleInfo:
    """One schedule of an app. `cron`, `every` (seconds) and `timezone` are the arguments of its `Schedule`."""

    name: str
    next_at: datetime
    """The time of the next firing, in `timezone`. It is in the past while a missed firing is due."""
    last_run: str | None
    """The id of the latest run that it started, which `keep` may have purged."""
    cron: str | None
    every: float | None
    timezone: str


async def list_schedules(
    query_shard: Callable[[int, ListSchedules], Awaitable[list[ScheduleRow]]], shard_count: int, now: float
) -> list[ScheduleInfo]:
    """Return the app's schedules at the Unix time `now`, in order of name."""
    rows_by_name = defaultdict[str, list[ScheduleRow]](list)
    for shard in range(shard_count):
        for row in await query_shard(shard, ListSchedules()):
            rows_by_name[row.activation.name].append(row)
    return [_merge_rows(rows_by_name[name], datetime.fromtimestamp(now, UTC)) for name in sorted(rows_by_name)]


def _merge_rows(rows: list[ScheduleRow], now: datetime) -> ScheduleInfo:
    # Each shard activates a rule at its own time. Resharding keeps the earliest.
    activation = min((row.activation for row in rows), key=lambda activation: activation.since)
    firings = (row.last_firing for row in rows if row.last_firing)
    last_firing = max(firings, key=lambda firing: firing.scheduled_at, default=None)
    fired_at = last_firing.scheduled_at if last_firing else datetime.min.replace(tzinfo=UTC)
    after = max(fired_at, activation.since)
    if previous := activation.previous:  # A firing that was due when the rule changed is made up under the new rule.
        previous_after = max(fired_at, previous.since)
        if compute_next_time(previous, previous_after) <= activation.since:
            after = previous_after
    rule = activation.rule
    return ScheduleInfo(
        name=activation.name,
        next_at=find_due_time(activation, after, now).astimezone(ZoneInfo(rule.timezone)),
        last_run=last_firing.last_run if last_firing else None,
        cron=rule.cron,
        every=rule.interval_seconds,
        timezone=rule.timezone,
    )
