"""The errors that cross layers and processes."""


class RaybusError(Exception):
    """The base of every error that raybus raises itself."""


class WiringError(RaybusError):
    """The agents are inconsistent with each other, or with the work stored in the journal."""


class InvalidValue(RaybusError, ValueError):
    """A value does not survive serialization unchanged, or stored bytes do not match their type."""


class TooLarge(RaybusError, ValueError):
    """A message, state or step result exceeds `max_bytes`, or a `Blob` exceeds 256 MiB."""


class InvalidArgument(ValueError):
    """A caller passed a malformed id, session, topic, cursor or HTTP parameter."""


class WrongAnswerType(TypeError):
    """A human request does not accept the topic of the answer."""


class RunIdConflict(ValueError):
    """A run with this id already exists with a different message or session."""


class NotRetryable(ValueError):
    """The run is still open, or has no dead letter to retry."""


class JournalError(RaybusError):
    """The journal cannot be used: it is locked, unwritable, corrupt or of a newer format."""


class JournalUnavailable(JournalError):
    """The journal temporarily accepts no commits. Nothing that it has accepted is lost."""


class AlreadyAnswered(RaybusError):
    """The request has been answered, has expired, or was cancelled with its run."""


class InDoubt(RaybusError):
    """A `once` step was started before, and there is no record that this same call finished."""


class EffectBlocked(RaybusError):
    """A fork without `allow_effects` reached a `once` step that its source did not finish."""


class Diverged(RaybusError):
    """An attempt changed or left out an effect of an earlier attempt. The turn fails even if this is caught."""


class NotFound(RaybusError, LookupError):
    """No run, request, agent or app has that name."""


class Overloaded(RaybusError):
    """A mailbox is full and the caller chose not to wait, or a subscriber fell too far behind."""


class SystemStopped(RaybusError):
    """The system has stopped, or its root supervisor escalated a failure. Open runs stay in the journal."""


_TRANSFERABLE_ERROR_TYPES: list[type[Exception]] = [
    ValueError,
    InvalidArgument,
    RunIdConflict,
    NotRetryable,
    TypeError,
    WrongAnswerType,
    JournalUnavailable,
    *RaybusError.__subclasses__(),
]
_ERROR_TYPES_BY_NAME = {error_type.__name__: error_type for error_type in _TRANSFERABLE_ERROR_TYPES}


def check_payload_size(topic: str, size: int, max_bytes: int | None) -> TooLarge | None:
    """Return the error for a message on `topic` whose `size` in bytes exceeds `max_bytes`, or else `None`."""
    if max_bytes is None or size <= max_bytes:
        return None
    return TooLarge(
        f"The {topic!r} message is {size:,} bytes, over max_bytes={max_bytes:,}. Put the data in a Blob field, "
        "or raise it with Limits(max_bytes=)."
    )


def make_id_conflict_error(run_id: str, differing_field: str) -> RunIdConflict:
    """Return the error for a publish whose `run_id` exists with another session or message."""
    return RunIdConflict(f"The run {run_id!r} exists with another {differing_field}. Give this one an id of its own.")


def make_slow_subscriber_error(pattern: str) -> Overloaded:
    """Return the error that ends a subscription to `pattern` whose reader is too slow."""
    return Overloaded(f"The reader of {pattern!r} fell 256 MiB behind. An observer would lose nothing.")


def rebuild_error(type_name: str, message: str) -> Exception:
    """Return the error that another process described by its class name and text."""
    return _ERROR_TYPES_BY_NAME.get(type_name, RaybusError)(message)
