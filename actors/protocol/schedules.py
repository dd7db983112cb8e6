"""What a broker knows of a schedule. The structs are stored as msgpack maps, in the plan and in cells."""

from datetime import datetime

from msgspec import Struct

FALLBACK_TOPIC_PREFIX = "raybus.schedule."
"""Followed by a schedule's name: the first topic of a firing whose message could not be built or was rejected."""


class ScheduleRule(Struct, frozen=True):
    """The times at which a schedule fires. Exactly one of `cron` and `interval_seconds` is set."""

    cron: str | None
    interval_seconds: float | None
    timezone: str


class ScheduleActivation(Struct, frozen=True):
    """The schedule `name` has had `rule` from the time `since`."""

    name: str
    rule: ScheduleRule
    since: datetime
    previous: "ScheduleActivation | None" = None
    """The activation that this one replaced. Its own `previous` is not kept."""


class ScheduleFiring(Struct, frozen=True):
    """The schedule `name` has started or skipped its firing of `scheduled_at`."""

    name: str
    scheduled_at: datetime
    last_run: str
    """The id of the run that it started or, if it was skipped, of the open run that caused that."""


class ScheduleRow(Struct, frozen=True):
    """One shard's state of a schedule. `last_firing` is the latest among those that this shard has recorded."""

    activation: ScheduleActivation
    last_firing: ScheduleFiring | None
