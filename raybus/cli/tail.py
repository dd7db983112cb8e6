"""The event source of `raybus tail`. This module imports pydantic, so the command imports it lazily."""

from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import Any

import click
import msgspec

from raybus import reports
from raybus.actors.messages import Event
from raybus.actors.topics import check_pattern, matches_pattern
from raybus.client.system import System
from raybus.offline import StoppedSystem

_DEFAULT_STORED_EVENT_LIMIT = 20
_MAX_SEARCHED_RUNS = 2_000


def _event_to_dict(event: Event) -> dict[str, Any]:
    fields: dict[str, Any] = msgspec.json.decode(event.model_dump_json())
    return fields


async def iter_events(system: System, pattern: str, limit: int | None) -> AsyncIterator[dict[str, Any]]:
    """Yield up to `limit` events that match `pattern`: new ones of a running app, or the latest of a stopped one."""
    check_pattern(pattern)
    if isinstance(system, StoppedSystem):
        for event in await _read_stored_events(system, pattern, limit or _DEFAULT_STORED_EVENT_LIMIT):
            yield _event_to_dict(event)
        return
    async with aclosing(system.subscribe(pattern)) as subscription:
        # A broker handles requests in order, so once each has answered this query, the subscription is active.
        await reports.runs(system, limit=1)
        click.echo(f"Following {pattern!r}. Press Ctrl-C to stop.", err=True)
        event_count = 0
        async for event in subscription:
            yield _event_to_dict(event)
            event_count += 1
            if event_count == limit:
                return


async def _read_stored_events(system: System, pattern: str, limit: int) -> list[Event]:
    events: list[Event] = []
    runs = await system.runs(limit=_MAX_SEARCHED_RUNS)
    for run in reversed(runs):
        events[:0] = [event for event in await run.events() if matches_pattern(pattern, event.topic)]
        if len(events) >= limit:
            break
    else:
        if len(runs) == _MAX_SEARCHED_RUNS:
            click.echo(f"Only the latest {_MAX_SEARCHED_RUNS:,} runs were searched.", err=True)
    return sorted(events, key=lambda event: event.time.timestamp() if event.time else 0)[-limit:]
