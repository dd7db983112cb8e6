"""The usage ledger: running totals by tenant and model, in cells that outlive runs and name no run or session.

A series is the usage of one model by one tenant in one shard. One cell has its total. A checkpoint has the total just
before a given time, so the usage since any time is one subtraction. Every update writes a recent checkpoint, which a
purge deletes after a day, and the first update of each hour also writes a permanent one.

The owner of each cell is the tenant. The keys are `model SEPARATOR origin` and `model SEPARATOR origin SEPARATOR time`.
The origin is empty until resharding sets it, which keeps the series of different source shards apart.
"""

from collections.abc import Iterator
from itertools import groupby
from typing import Final

import msgspec

from raybus.actors.journal.interface import HOURLY_USAGE_CELL, RECENT_USAGE_CELL, USAGE_CELL, JournalReader
from raybus.actors.protocol.records import StoredStruct, UsageRecorded
from raybus.actors.protocol.usage import ZERO_AMOUNT, Amount, ModelUsage, UsageRow

RECENT_CHECKPOINT_SECONDS: Final = 25 * 3_600
"""How long recent checkpoints are retained. It exceeds a day, so that a daily budget is exact."""

_HOUR_SECONDS = 3_600
_SEPARATOR = "\x1f"
"""Sorts before every character that a model's name can have."""
_AFTER_SEPARATOR = "\x20"
_SCAN_SIZE = 256


class _SeriesTotal(StoredStruct):
    usage: ModelUsage
    updated_at: float


_encode = msgspec.msgpack.Encoder().encode
_decode_total = msgspec.msgpack.Decoder(_SeriesTotal).decode
_decode_checkpoint = msgspec.msgpack.Decoder(ModelUsage).decode


def iter_ledger_updates(journal: JournalReader, record: UsageRecorded) -> Iterator[tuple[str, str, bytes]]:
    """Yield the kind, key and value of each cell of `record.tenant` that changes when `record.usage` is added."""
    assert record.usage is not None
    series_key = record.usage.model + _SEPARATOR
    stored = journal.get_cell(USAGE_CELL, record.tenant, series_key)
    total = _decode_total(stored) if stored else _SeriesTotal(ModelUsage(record.usage.model), updated_at=0)
    checkpoint_key = _format_checkpoint_key(series_key, record.time)
    if checkpoint_key > _format_checkpoint_key(series_key, total.updated_at):
        checkpoint = _encode(total.usage)
        yield RECENT_USAGE_CELL, checkpoint_key, checkpoint
        if record.time // _HOUR_SECONDS > total.updated_at // _HOUR_SECONDS:
            yield HOURLY_USAGE_CELL, checkpoint_key, checkpoint
    yield USAGE_CELL, series_key, _encode(_SeriesTotal(total.usage + record.usage, max(record.time, total.updated_at)))


def add_origin(key: str, source_shard: int) -> str:
    """Return the key under which resharding stores the ledger cell `key` of `source_shard`."""
    return key.replace(_SEPARATOR, f"{_SEPARATOR}{source_shard}/", 1)


def iter_usage_rows(
    journal: JournalReader, *, tenant: str | None, since: float, now: float, after: tuple[str, str] | None = None
) -> Iterator[UsageRow]:
    """Yield the usage from the Unix time `since`, by tenant and then model. A row may be all zeros.

    `tenant` selects one tenant, and `after` skips the rows up to that tenant and model.
    """
    start = max((tenant or "", ""), ("", "") if after is None else (after[0], after[1] + _SEPARATOR + "\U0010ffff"))
    for (owner, model), series in groupby(
        _iter_series(journal, tenant, start), key=lambda entry: (entry[0], entry[2].usage.model)
    ):
        usages = (_read_usage_since(journal, owner, key, total, since, now) for _, key, total in series)
        yield UsageRow(owner, sum(usages, ModelUsage(model)))


def read_budget_spending(journal: JournalReader, tenant: str, window_seconds: float, now: float) -> Amount:
    """Return what `tenant` has spent or forfeited in this shard in the last `window_seconds`."""
    rows = iter_usage_rows(journal, tenant=tenant, since=now - window_seconds + 1e-6, now=now)
    return sum((row.usage.amount + row.usage.forfeited for row in rows), ZERO_AMOUNT)


def _iter_series(
    journal: JournalReader, tenant: str | None, start: tuple[str, str]
) -> Iterator[tuple[str, str, _SeriesTotal]]:
    end = None if tenant is None else (tenant + "\x01", "")
    while True:
        cells = journal.list_cell_range(USAGE_CELL, start, end, _SCAN_SIZE)
        yield from ((owner, key, _decode_total(value)) for owner, key, value in cells)
        if len(cells) < _SCAN_SIZE:
            return
        start = (cells[-1][0], cells[-1][1] + "\x01")


def _read_usage_since(
    journal: JournalReader, tenant: str, series_key: str, total: _SeriesTotal, since: float, now: float
) -> ModelUsage:
    if since <= 0:
        return total.usage
    if since <= total.updated_at:
        is_recent = since > now - RECENT_CHECKPOINT_SECONDS
        kind = RECENT_USAGE_CELL if is_recent else HOURLY_USAGE_CELL
        start_time = since if is_recent else since - since % _HOUR_SECONDS
        start, end = (tenant, _format_checkpoint_key(series_key, start_time)), (tenant, series_key + _AFTER_SEPARATOR)
        for _, _, checkpoint in journal.list_cell_range(kind, start, end, 1):
            return total.usage - _decode_checkpoint(checkpoint)
    return ModelUsage()


def _format_checkpoint_key(series_key: str, time: float) -> str:
    return f"{series_key}{_SEPARATOR}{time:019.6f}"
