"""Runs a synchronous tool that takes the context object alone among those that take it.

A thread can write at any time, so the changes of such tools could not be told apart if they ran in parallel.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from raybus.model_calls.change_tracker import Writer


class WriterQueue:
    """The calls that have one context object, in the order of their arrival."""

    def __init__(self, *, has_context: bool) -> None:
        self._has_context = has_context
        self._end_events: dict[Writer, asyncio.Event] = {}

    @asynccontextmanager
    async def admit_writer(self, writer: Writer) -> AsyncIterator[None]:
        """Enter the block, which runs or replays `writer`, after the earlier calls that it excludes have ended."""
        events = [event for other, event in self._end_events.items() if self._has_context and _excludes(writer, other)]
        self._end_events[writer] = asyncio.Event()
        try:
            for event in events:
                await event.wait()
            yield
        finally:
            self._end_events.pop(writer).set()


def _excludes(writer: Writer, other: Writer) -> bool:
    """Return whether the two must not run in parallel. Calls within different such calls may, or could deadlock."""
    parents, other_parents = ([each for each in call.ancestors if each.takes_context] for call in (writer, other))
    is_threaded = writer.is_threaded or other.is_threaded
    return is_threaded and writer.takes_context and other.takes_context and parents == other_parents
