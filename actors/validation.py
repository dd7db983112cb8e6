"""Validates the numbers, names and keys that users pass. `label` names the parameter in the error."""

import difflib
import re
from collections.abc import Iterable
from datetime import datetime, timedelta
from decimal import Context, Decimal
from numbers import Integral, Real

from raybus.actors.errors import InvalidArgument

MAX_NAME_BYTES = 200
"""The UTF-8 bytes in a name, which must also be valid as a directory name."""
MAX_KEY_LENGTH = 1_024
"""Characters in a session's name, a run's id or a tenant."""
MAX_PRIORITY = 1_000_000
"""The lowest priority is its negation."""

_MAX_DURATION_SECONDS = timedelta(days=365_000).total_seconds()
_MAX_COST = 10**12
_COST_RESOLUTION = Decimal("1e-18")
_MAX_MODEL_NAME_LENGTH = 256
_MAX_INT = 2**63 - 1


def require_int(label: str, value: object, minimum: int = 1, maximum: int = _MAX_INT) -> int:
    """Return `value` as an integer from `minimum` to `maximum`."""
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise ValueError(f"{label} must be an integer, not {value!r}.")
    number = int(value)
    if number < minimum:
        raise ValueError(f"{label} must be at least {minimum}, not {number}.")
    if number > maximum:
        raise ValueError(f"{label} must be at most {maximum:,}, not {number:,}.")
    return number


def require_priority(priority: object) -> int:
    """Return `priority` as an integer from `-MAX_PRIORITY` to `MAX_PRIORITY`."""
    return require_int("priority", priority, -MAX_PRIORITY, MAX_PRIORITY)


def require_cost(label: str, value: object) -> Decimal:
    """Return a non-negative number of dollars with the digits that it prints with, up to 18 decimal places."""
    if isinstance(value, bool) or not isinstance(value, Real | Decimal):
        raise ValueError(f"{label} must be a number of dollars, not {value!r:.80}.")
    cost = value if isinstance(value, Decimal) else Decimal(str(value if isinstance(value, Integral) else float(value)))
    if not cost.is_finite() or not 0 <= cost <= _MAX_COST:
        raise ValueError(f"{label} must be from 0 to {_MAX_COST:,} dollars, not {value!r:.80}.")
    rounded_cost = cost.quantize(_COST_RESOLUTION, context=Context(prec=40))
    return cost if rounded_cost == cost else rounded_cost


def require_model_name(model: object) -> str:
    """Return `model` if usage can be stored under it."""
    if not isinstance(model, str):
        raise TypeError(f"The name of a model must be a string, not {model!r:.80}.")
    if not (0 < len(model) <= _MAX_MODEL_NAME_LENGTH and model.isprintable()):
        raise ValueError(
            f"The name of a model must have 1 to {_MAX_MODEL_NAME_LENGTH} printable characters, not {model!r:.80}."
        )
    return str.__str__(model)


def require_duration(label: str, value: object, *, allow_zero: bool = False) -> float:
    """Return a number of seconds or a timedelta as seconds. It must be positive, or zero with `allow_zero`."""
    seconds = value.total_seconds() if isinstance(value, timedelta) else value
    if isinstance(seconds, bool) or not isinstance(seconds, Real) or seconds != seconds:
        raise ValueError(f"{label} must be a number of seconds or a timedelta, not {value!r}.")
    if not seconds <= _MAX_DURATION_SECONDS:
        raise ValueError(f"{label} must be under 1,000 years, not {value!r}.")
    if seconds < 0 or (seconds == 0 and not allow_zero):
        raise ValueError(f"{label} must be {'0 or more' if allow_zero else 'more than 0'} seconds, not {value!r}.")
    return int(seconds) if isinstance(seconds, Integral) else float(seconds)


def require_time(label: str, value: object, now: float) -> float:
    """Return a datetime, a Unix time or a timedelta before the Unix time `now` as a Unix time. `None` is zero."""
    if isinstance(value, datetime):
        return value.timestamp()
    if isinstance(value, timedelta):
        return now - value.total_seconds()
    if value is not None and (not isinstance(value, Real) or value != value):
        raise TypeError(f"{label}= takes a datetime, or a timedelta before now, got {value!r:.80}.")
    return 0 if value is None else float(value)


def require_name(label: str, name: object) -> str:
    """Return `name` if it is valid in a journal key, an actor name and a path."""
    if not isinstance(name, str):
        raise TypeError(f"The name of {label} must be a string, not {name!r}.")
    if not re.fullmatch(r"[\w-]+", name):
        raise ValueError(f"{name!r} cannot be the name of {label}: use only letters, digits, '_' and '-'.")
    if len(name.encode()) > MAX_NAME_BYTES:
        raise ValueError(
            f"{name[:20]!r}... is too long for the name of {label}: the maximum is {MAX_NAME_BYTES} bytes."
        )
    return name


def require_key(label: str, key: object) -> str:
    """Return `key` if it is valid as a session name, a run id or a tenant."""
    if not isinstance(key, str):
        raise TypeError(f"{label} must be a string, not {key!r:.80}. Pass str(...) of it.")
    if not 0 < len(key) <= MAX_KEY_LENGTH:
        raise InvalidArgument(f"{label} must have 1 to {MAX_KEY_LENGTH:,} characters, not {len(key):,}.")
    if not key.isprintable() and any(char == "\0" or "\ud800" <= char <= "\udfff" for char in key):
        raise InvalidArgument(
            f"{label} {key!r:.80} has a NUL or a lone surrogate, which cannot be stored. Pass repr(...) of it."
        )
    return str.__str__(key)


def require_optional_key(label: str, key: str | None) -> str | None:
    return None if key is None else require_key(label, key)


def require_choice(label: str, value: object, choices: Iterable[str]) -> None:
    """Raise `ValueError` unless `value` is one of `choices`."""
    allowed = list(choices)
    if value not in allowed:
        raise ValueError(
            f"{label} must be one of {', '.join(allowed)}, not {value!r}.{suggest_closest(value, allowed)}"
        )


def suggest_closest(word: object, choices: Iterable[str]) -> str:
    """Return a hint, with a leading space, that suggests the choice closest to `word`, or an empty string."""
    close_matches = difflib.get_close_matches(str(word), list(choices), n=1, cutoff=0.7)
    return f" Did you mean {close_matches[0]!r}?" if close_matches else ""
