"""Retries or discards the dead letters that match a filter, one page at a time and oldest first in each shard."""

import asyncio
from collections.abc import AsyncIterator
from datetime import datetime, timedelta
from secrets import token_hex

from msgspec.structs import replace

from raybus.actors.agents.agent import AgentSpec
from raybus.actors.client.broker_client import BrokerClient
from raybus.actors.errors import NotFound, NotRetryable
from raybus.actors.messages import Message
from raybus.actors.protocol import wire
from raybus.actors.protocol.dead_letter_selection import DeadLetterFilter
from raybus.actors.topics import to_snake_case
from raybus.actors.validation import require_optional_key, require_time
from raybus.client.run import Run
from raybus.client.validation import resolve_pattern
from raybus.supervision.specs.application import AgentKey, AppSpec

_RETRY_BATCH_SIZE = 32
"""The runs that a broker rebuilds from their records for one commit, which bounds the delay to turns."""
_MAX_RUNNING_RUNS = 2_000
"""The reopened runs of one shard that may be running, and so in its broker's memory, before the retry pauses."""
_POLL_SECONDS = 0.05


def build_filter(
    app_spec: AppSpec | None,
    now: float,
    *,
    run: Run | str | None,
    agent: AgentKey | None,
    reason: str | None,
    topic: str | type[Message] | None,
    since: datetime | timedelta | float | None,
    error_type: str | None,
) -> DeadLetterFilter:
    """Return the filter for the arguments of `System.retry_dead_letters`. A name may be that of a removed agent."""
    if isinstance(agent, type):
        agent = app_spec.get_agent(agent) if app_spec else to_snake_case(agent.__name__)
    return DeadLetterFilter(
        run=require_optional_key("run", run.id if isinstance(run, Run) else run),
        agent=require_optional_key("agent", agent.name if isinstance(agent, AgentSpec) else agent),
        reason=require_optional_key("reason", reason),
        topic=None if topic is None else resolve_pattern(topic),
        since=require_time("since", since, now),
        error_type="" if error_type == "" else require_optional_key("error_type", error_type),
    )


async def _iter_pages(
    client: BrokerClient, shard: int, dead_letter_filter: DeadLetterFilter
) -> AsyncIterator[tuple[dict[str, list[int]], DeadLetterFilter]]:
    """Yield the matches of each page by run, with a filter that excludes the failures after the first page."""
    row_id: int | None = 0
    while row_id is not None:
        page = await client.query_shard(shard, wire.MatchDeadLetters(filter=dead_letter_filter, after_row_id=row_id))
        dead_letter_filter = replace(dead_letter_filter, until=min(dead_letter_filter.until, page.time))
        row_id = page.next_row_id
        if page.ids_by_run:
            yield page.ids_by_run, dead_letter_filter


async def discard_dead_letters(client: BrokerClient, dead_letter_filter: DeadLetterFilter) -> int:
    """Delete the matching dead letters, and return their count."""
    discarded_count = 0
    for shard in range(client.shard_count):
        async for ids_by_run, _ in _iter_pages(client, shard, dead_letter_filter):
            await client.call(shard, wire.DiscardDeadLetters(0, ids_by_run))
            discarded_count += sum(map(len, ids_by_run.values()))
    return discarded_count


async def retry_dead_letters(client: BrokerClient, dead_letter_filter: DeadLetterFilter) -> int:
    """Reopen the ended runs at their matching dead letters, and return the count of those dead letters."""
    retried_count = 0
    for shard in range(client.shard_count):
        retried_count += await _retry_in_shard(client, shard, dead_letter_filter)
    return retried_count


async def _retry_in_shard(client: BrokerClient, shard: int, dead_letter_filter: DeadLetterFilter) -> int:
    token, retried_count = token_hex(8), 0
    running_ids: list[str] = []
    previous_page: dict[str, list[int]] = {}

    async def retry_run(run_id: str, page_filter: DeadLetterFilter) -> int:
        try:
            return await client.call(shard, wire.RetryRun(0, run_id, token, filter=page_filter), int)
        except (NotRetryable, NotFound):  # The run is open, is cancelled, or has just been deleted.
            return 0

    async for page, page_filter in _iter_pages(client, shard, dead_letter_filter):
        # A large run that cannot be retried is in many pages, and each request would rebuild it.
        run_ids, previous_page = [run_id for run_id in page if run_id not in previous_page], page
        while len(running_ids) >= _MAX_RUNNING_RUNS:
            running_ids = await client.query_shard(shard, wire.SelectRunningRuns(run_ids=running_ids))
            if len(running_ids) >= _MAX_RUNNING_RUNS:
                await asyncio.sleep(_POLL_SECONDS)
        for start in range(0, len(run_ids), _RETRY_BATCH_SIZE):
            batch = run_ids[start : start + _RETRY_BATCH_SIZE]
            counts = await asyncio.gather(*(retry_run(run_id, page_filter) for run_id in batch))
            retried_count += sum(counts)
            running_ids += (run_id for run_id, count in zip(batch, counts, strict=True) if count)
    return retried_count
