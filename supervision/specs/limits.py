"""The limits and rates that users set."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import timedelta
from decimal import Decimal
from typing import Any, TypedDict, Unpack

from msgspec.structs import asdict

from raybus.actors.protocol.plan import LimitOverrides, ResolvedLimits
from raybus.actors.validation import require_cost, require_duration, require_int, suggest_closest

MAX_BYTES = 256 * 2**20
"""The upper bound of `max_bytes`, and the value that `max_bytes=None` selects."""

_DEFAULTS: LimitOverrides = asdict(ResolvedLimits())


class _LimitFields(TypedDict, total=False):
    max_hops: int | None
    max_repeats: int | None
    timeout: float | timedelta | None
    max_bytes: int | None
    max_spawns: int | None
    max_steps: int | None
    max_tokens: int | None
    deadline: float | timedelta | None
    max_cost: float | Decimal | None


@dataclass(frozen=True, init=False, repr=False)
class Limits:
    """Limits for an app or for one run. A run's limits override only the fields that they set.

    Each field is a keyword argument, and `None` disables that limit. An unset field reads as its default.
    Raises `TypeError` for an unknown field and `ValueError` for a value outside its range.
    """

    max_hops: int | None
    """The maximum number of turns in one causal chain."""
    max_repeats: int | None
    """The maximum number of turns with the same agent, message and state in one causal chain."""
    timeout: float | None
    """The maximum duration of one turn, in seconds."""
    max_bytes: int
    """The maximum size of one message, state or step result, in bytes."""
    max_spawns: int | None
    """The maximum number of runs that descend from one external publish."""
    max_steps: int | None
    """The maximum number of turns in a run."""
    max_tokens: int | None
    """The token budget of a run, across all agents."""
    deadline: float | None
    """The maximum duration of a run in seconds, excluding timers, waits for humans, and downtime."""
    max_cost: float | None
    """The maximum cost of a run in US dollars, across all agents."""
    _explicit_fields: tuple[str, ...]

    def __init__(self, **limits: Unpack[_LimitFields]) -> None:
        values = {name: _validate_limit(name, value) for name, value in limits.items()}
        vars(self).update(_DEFAULTS | values, _explicit_fields=tuple(name for name in _DEFAULTS if name in values))

    def __repr__(self) -> str:
        return f"Limits({', '.join(f'{name}={value}' for name, value in self.get_overrides().items())})"

    def get_overrides(self) -> LimitOverrides:
        """Return the explicitly set fields by name."""
        return {name: getattr(self, name) for name in self._explicit_fields}

    def resolve_limits(self, minimums: "Iterable[Limits]" = ()) -> ResolvedLimits:
        """Return a value for every limit. An unset limit gets the maximum of its default and of `minimums`."""
        values: dict[str, Any] = dict(_DEFAULTS)
        for limits in minimums:
            for name, minimum in limits.get_overrides().items():
                values[name] = None if minimum is None or values[name] is None else max(values[name], minimum)
        values.update(self.get_overrides())
        return ResolvedLimits(**values)


def require_limits(limits: object) -> Limits:
    """Return `limits`, or raise `TypeError` if it is not a `Limits`."""
    if not isinstance(limits, Limits):
        raise TypeError(f"limits must be a Limits, such as Limits(max_hops=20), got {limits!r}.")
    return limits


def get_limit_overrides(limits: Limits | None) -> LimitOverrides | None:
    """Return the fields that a `limits=` argument sets, or `None` if it sets none. Raises `TypeError`."""
    return None if limits is None else require_limits(limits).get_overrides() or None


def _validate_limit(name: str, value: object) -> float | None:
    if name not in _DEFAULTS:
        hint = suggest_closest(name, _DEFAULTS) or f" Expected one of {', '.join(_DEFAULTS)}."
        raise TypeError(f"Unknown limit {name!r}.{hint}")
    if name == "max_bytes":
        return MAX_BYTES if value is None else require_int(name, value, maximum=MAX_BYTES)
    if value is None:
        return None
    try:
        if name == "max_cost":
            if not (cost := require_cost(name, value)):
                raise ValueError(f"max_cost must be more than 0 dollars, not {value!r}.")
            return float(cost)
        if name in ("timeout", "deadline"):
            return require_duration(name, value)
        return require_int(name, value, minimum=0 if name == "max_spawns" else 1)
    except ValueError as error:
        raise ValueError(f"{error} Pass None to disable the limit.") from None


@dataclass(frozen=True, init=False)
class Rate:
    """A rate limit of `count` units in `per` seconds, shared by every `ctx.throttle` call that names it.

    With `per_tenant`, each tenant has the whole count. Raises `ValueError` unless `count` is a positive integer, `per`
    a positive duration and `per_tenant` a bool.
    """

    count: int
    per: float
    per_tenant: bool

    def __init__(self, count: int, per: float | timedelta = 60, per_tenant: bool = False) -> None:
        if not isinstance(per_tenant, bool):
            raise ValueError(f"per_tenant of a Rate must be True or False, not {per_tenant!r:.80}.")
        count, per = require_int("count of a Rate", count), require_duration("per of a Rate", per)
        vars(self).update(count=count, per=per, per_tenant=per_tenant)
