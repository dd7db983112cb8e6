"""The broker's state for one connection."""

import itertools
from typing import Any

_RESUMED_READ_COUNT = 16
"""Far below the messages of one commit, so that resumed reads leave room for other requests."""

_sequence_numbers = itertools.count(1)


class PeerState:
    """A connected client or replica."""

    def __init__(self) -> None:
        self.sequence_number = next(_sequence_numbers)
        """Orders connections. A message on an earlier connection may arrive after one on its successor."""
        self.send_buffer: list[Any] = []
        """The messages to send once all records so far are durable."""
        self.has_deferred_messages = False
        """Whether `send_buffer` has functions, each of which builds a message when that is about to be sent."""
        self.is_connected = True
        self.is_congested = False
        self.page_bytes = 0
        """The size of the listings and histories that have been read for it since it was last uncongested."""
        self.postponed_reads: dict[int, Any] = {}
        """By call id, the requests for further pages, which wait until those are sent."""
        self.last_message_at = 0.0
        """Monotonic seconds."""

    def take_postponed_reads(self) -> list[Any]:
        """Remove and return the oldest few of `postponed_reads`."""
        call_ids = list(itertools.islice(self.postponed_reads, _RESUMED_READ_COUNT))
        return [self.postponed_reads.pop(call_id) for call_id in call_ids]
