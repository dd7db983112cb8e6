"""The options of an agent, and their validation."""

import math
from collections.abc import Callable, Iterable, Mapping
from datetime import timedelta
from numbers import Real
from typing import Any, Literal, TypedDict, get_args

from raybus.actors.type_hints import is_subclass
from raybus.actors.validation import require_choice, require_duration, require_int, require_name, suggest_closest

Overflow = Literal["block", "drop_oldest"]


class RayOptions(TypedDict, total=False):
    """The options that go to Ray for each replica."""

    num_cpus: float
    num_gpus: float
    memory: float
    resources: Mapping[str, float]
    accelerator_type: str
    label_selector: Mapping[str, str]
    fallback_strategy: list[dict[str, Any]]
    scheduling_strategy: Any
    runtime_env: Mapping[str, Any]


class AgentSettings(RayOptions, total=False):
    """Every agent option except `name`."""

    replicas: int | tuple[int, int]
    concurrency: int
    timeout: float | timedelta | None
    retries: int
    restart_on: type[BaseException] | Iterable[type[BaseException]]
    mailbox: int
    overflow: Overflow


class AgentOptions(AgentSettings, total=False):
    name: str


def _require_replica_range(label: str, value: Any) -> tuple[int, int]:
    pair = value if isinstance(value, tuple | list) and len(value) == 2 else (value, value)
    minimum, maximum = (require_int(label, element) for element in pair)
    if minimum > maximum:
        raise ValueError(f"{label} must be (minimum, maximum), as in ({maximum}, {minimum}), got {value!r}.")
    return minimum, maximum


def require_optional_duration(label: str, value: Any) -> float | None:
    return None if value is None else require_duration(label, value)


def _require_exception_types(label: str, value: Any) -> tuple[type[BaseException], ...]:
    exception_types = tuple(value) if isinstance(value, Iterable) else (value,)
    if not all(is_subclass(error_type, BaseException) for error_type in exception_types):
        raise ValueError(f"{label} must be exception classes, such as (ConnectionError,), not {value!r}.")
    return exception_types


def _require_overflow_policy(label: str, value: Any) -> Any:
    require_choice(label, value, get_args(Overflow))
    return value


def _require_non_negative_number(label: str, value: Any) -> Any:
    if isinstance(value, bool) or not isinstance(value, Real) or value < 0 or not math.isfinite(value):
        raise ValueError(f"{label} must be a number, 0 or more, not {value!r}.")
    return value


def _require_mapping(label: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise ValueError(f"{label} must be a dict, not a {type(value).__name__}.")
    return dict(value)


def _require_resources(label: str, value: Any) -> dict[str, float]:
    return {
        name: _require_non_negative_number(f"{name!r} in {label}", element)
        for name, element in _require_mapping(label, value).items()
    }


_OPTION_VALIDATORS: dict[str, Callable[[str, Any], Any]] = {
    **dict.fromkeys(RayOptions.__annotations__, lambda _, value: value),
    **dict.fromkeys(("num_cpus", "num_gpus", "memory"), _require_non_negative_number),
    **dict.fromkeys(("label_selector", "runtime_env"), _require_mapping),
    "resources": _require_resources,
    "name": lambda _, value: require_name("an agent", value),
    "replicas": _require_replica_range,
    "concurrency": require_int,
    "timeout": require_optional_duration,
    "retries": lambda label, value: require_int(label, value, minimum=0),
    "restart_on": _require_exception_types,
    "mailbox": require_int,
    "overflow": _require_overflow_policy,
}

_UNSUPPORTED_OPTION_HINTS = {
    "max_restarts": " Restarts are its supervisor's: set max_restarts on the App or a Supervisor.",
    "max_concurrency": " Use concurrency.",
    "max_task_retries": " Use retries.",
    "max_pending_calls": " Use mailbox.",
    "placement_group": " Use scheduling_strategy=PlacementGroupSchedulingStrategy(...).",
    **dict.fromkeys(
        ("lifetime", "namespace", "get_if_exists", "concurrency_groups", "enable_task_events"),
        " raybus sets that itself, to supervise the actor.",
    ),
}
"""Advice for each Ray actor option that raybus sets itself or replaces."""


def validate_option(agent_name: str, option: str, value: object) -> Any:
    """Return `value` in its normal form. Raises `TypeError` for an unknown `option`, and `ValueError`."""
    if option not in _OPTION_VALIDATORS:
        known_options = AgentOptions.__annotations__
        hint = _UNSUPPORTED_OPTION_HINTS.get(option) or suggest_closest(option, known_options)
        hint = hint or f" It has {', '.join(known_options)}."
        raise TypeError(f"{agent_name} has no option {option!r}.{hint}")
    return _OPTION_VALIDATORS[option](f"{option} of {agent_name}", value)
