"""The markers that a request handler can return instead of a result."""

from typing import Final

POLL_AGAIN: Final = object()
"""The result is not available yet. The handler is called again each time the broker advances."""

NO_RESPONSE: Final = object()
"""The handler sends or schedules the responses itself, or the request has none."""
