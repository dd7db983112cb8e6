"""Reads the usage ledger of all shards, and sums its rows."""

import asyncio
import base64
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from itertools import chain, groupby

import msgspec

from raybus.actors.errors import InvalidArgument
from raybus.actors.protocol.usage import ZERO_COST, ModelUsage, UsageRow, add_usage, format_cost
from raybus.actors.protocol.wire import ListUsage

_PAGE_SIZE = 1_000

QueryShard = Callable[[int, ListUsage], Awaitable[list[UsageRow]]]


@dataclass(frozen=True)
class Usage:
    """What model requests and `ctx.spend` calls have used."""

    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    """The part of `input_tokens` that providers read from their caches."""
    request_count: int = 0
    cost: Decimal | None = ZERO_COST
    """In US dollars. `None` if a model has no known price."""
    by_model: Mapping[str, "Usage"] = field(default_factory=dict)
    """The same figures for each model. Spending that names no model is under the empty string."""

    @property
    def total_tokens(self) -> int:
        """The sum of `input_tokens` and `output_tokens`."""
        return self.input_tokens + self.output_tokens


def sum_usage(usages: Iterable[ModelUsage]) -> Usage:
    """Return the total of `usages`, with an entry in `by_model` for each model that had a request."""
    usage_by_model: dict[str, ModelUsage] = {}
    for usage in usages:
        if usage.request_count:
            add_usage(usage_by_model, usage)
    by_model = {model: _convert_usage(usage_by_model[model], {}) for model in sorted(usage_by_model)}
    return _convert_usage(sum(usage_by_model.values(), ModelUsage()), by_model)


def _convert_usage(usage: ModelUsage, by_model: dict[str, Usage]) -> Usage:
    cost = None if usage.unpriced_count else Decimal(format_cost(usage.cost))
    return Usage(usage.input_tokens, usage.output_tokens, usage.cached_tokens, usage.request_count, cost, by_model)


async def iter_usage_rows(
    query_shard: QueryShard, shard_count: int, tenant: str | None, since: float, after: tuple[str, str] | None = None
) -> AsyncGenerator[UsageRow, None]:
    """Yield the usage from the Unix time `since`, by tenant and then model, for each pair that had a request.

    `tenant` selects one tenant, and `after` skips the rows up to that tenant and model.
    """
    while True:
        query = ListUsage(tenant=tenant, since=since, after=after, limit=_PAGE_SIZE)
        pages = await asyncio.gather(*(query_shard(shard, query) for shard in range(shard_count)))
        # Beyond the last row of a full page, that shard's part of a sum is still unknown.
        after = min((_get_position(page[-1]) for page in pages if len(page) == _PAGE_SIZE), default=None)
        for position, rows in groupby(sorted(chain(*pages), key=_get_position), key=_get_position):
            usage = sum((row.usage for row in rows), ModelUsage(position[1]))
            if usage.request_count and (after is None or position <= after):
                yield UsageRow(position[0], usage)
        if after is None:
            return


async def read_total_usage(query_shard: QueryShard, shard_count: int, tenant: str | None, since: float) -> Usage:
    """Return the sum of the rows that `iter_usage_rows` yields."""
    usage_by_model: dict[str, ModelUsage] = {}
    async for row in iter_usage_rows(query_shard, shard_count, tenant, since):
        add_usage(usage_by_model, row.usage)
    return sum_usage(usage_by_model.values())


def format_cursor(tenant: str, model: str) -> str:
    """Return the cursor of the rows after that of `tenant` and `model`."""
    return base64.urlsafe_b64encode(msgspec.json.encode((tenant, model))).decode()


def parse_cursor(cursor: str) -> tuple[str, str]:
    """Return the arguments of `format_cursor`. Raises `InvalidArgument`."""
    try:
        return msgspec.json.decode(base64.urlsafe_b64decode(cursor), type=tuple[str, str])
    except (ValueError, msgspec.DecodeError):
        raise InvalidArgument(f"{cursor!r:.80} is not a cursor. Pass the `next` of the previous page.") from None


def _get_position(row: UsageRow) -> tuple[str, str]:
    return row.tenant, row.usage.model
