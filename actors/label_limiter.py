"""Bounds the cardinality of a metric's label."""

MAX_LABEL_VALUES = 100
OVERFLOW_LABEL_VALUE = "_other"


class LabelLimiter:
    """Passes the first `MAX_LABEL_VALUES` distinct values. A value's result never changes, so counters only grow."""

    def __init__(self) -> None:
        self._values: set[str] = set()

    def limit_value(self, value: str) -> str:
        """Return `value`, or `OVERFLOW_LABEL_VALUE` if too many others came first."""
        if value not in self._values and len(self._values) >= MAX_LABEL_VALUES:
            return OVERFLOW_LABEL_VALUE
        self._values.add(value)
        return value
