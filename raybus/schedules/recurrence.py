"""Computes the times of a `ScheduleRule`. All datetimes are aware, and results are in UTC."""

from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo, available_timezones

from raybus.actors.protocol.schedules import ScheduleActivation, ScheduleRule
from raybus.actors.validation import require_duration, suggest_closest

_MIN_INTERVAL_SECONDS = 0.001
_CRON_ALIASES = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
}
_CRON_HINT = 'Give the minute, hour, day of the month, month and day of the week, as in "30 2 * * MON-FRI".'


def build_rule(cron: str | None, every: float | timedelta | None, timezone: str) -> ScheduleRule:
    """Return the rule for the arguments of `Schedule`. Raises `TypeError` or `ValueError` if they are invalid."""
    if (cron is None) == (every is None):
        raise ValueError('A Schedule takes exactly one of cron= and every=, as in cron="0 3 * * *" or every=3600.')
    _check_timezone(timezone)
    if cron is not None:
        return ScheduleRule(_validate_cron(cron), None, timezone)
    if (interval_seconds := require_duration("every", every)) < _MIN_INTERVAL_SECONDS:
        raise ValueError(f"every must be at least {_MIN_INTERVAL_SECONDS} seconds, not {every!r}.")
    return ScheduleRule(None, interval_seconds, timezone)


def _check_timezone(timezone: str) -> None:
    if not isinstance(timezone, str):
        raise TypeError(f"timezone must be a name such as 'Europe/Paris', got {timezone!r:.80}.")
    try:
        ZoneInfo(timezone)
    except (LookupError, ValueError, OSError):
        hint = suggest_closest(timezone, available_timezones()) or " Use an IANA name such as 'Europe/Paris'."
        raise ValueError(f"timezone={timezone!r:.80} is not a known time zone.{hint}") from None


def _validate_cron(cron: str) -> str:
    """Return `cron` as five fields with single spaces."""
    from cronsim import CronSim, CronSimError

    if not isinstance(cron, str):
        raise TypeError(f"cron must be a string, got {cron!r:.80}. For an interval, use every=.")
    fields = _CRON_ALIASES.get(cron.strip(), cron).split()
    if len(fields) != 5:
        raise ValueError(f"cron={cron!r:.80} must have 5 fields, not {len(fields)}. {_CRON_HINT}")
    expression = " ".join(fields)
    try:
        next(CronSim(expression, datetime.now(UTC)))
    except CronSimError as error:
        raise ValueError(f"cron={cron!r:.80} is invalid: {str(error).lower()}. {_CRON_HINT}") from None
    except StopIteration:
        raise ValueError(f"cron={cron!r:.80} matches no date. {_CRON_HINT}") from None
    return expression


def compute_next_time(activation: ScheduleActivation, after: datetime) -> datetime:
    """Return the first time of the rule that is later than `after`. Intervals count from `activation.since`."""
    rule = activation.rule
    if rule.cron is None:
        interval = timedelta(seconds=rule.interval_seconds or 0)
        return activation.since + ((after - activation.since) // interval + 1) * interval
    from cronsim import CronSim

    minute, hour, date_fields = rule.cron.split(maxsplit=2)
    if hour != "*":  # cronsim fires a skipped or repeated local time once only if these fields have no wildcard.
        minute, hour = minute.replace("*", "0-59"), hour.replace("*", "0-23")
    local_times = CronSim(f"{minute} {hour} {date_fields}", after.astimezone(ZoneInfo(rule.timezone)))
    # Within the second pass of a repeated hour, cronsim first yields the times of the first pass.
    return next(time for local_time in local_times if (time := local_time.astimezone(UTC)) > after)


def find_due_time(activation: ScheduleActivation, after: datetime, now: datetime) -> datetime:
    """Return the last time of the rule that is later than `after` and not later than `now`, or else the next one."""
    due_at, upper_bound = compute_next_time(activation, after), now
    while due_at <= now and (following := compute_next_time(activation, due_at)) <= now:
        midpoint = following + (upper_bound - following) / 2  # Bisection, since downtime can span millions of times.
        if (candidate := compute_next_time(activation, midpoint)) <= now:
            due_at = candidate
        else:
            due_at, upper_bound = following, midpoint
    return due_at
