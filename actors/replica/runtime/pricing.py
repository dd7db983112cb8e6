"""Prices usage from the data that ships with `genai-prices`, which is imported on first use."""

from collections.abc import Mapping
from decimal import Decimal, localcontext

from msgspec.structs import replace

from raybus.actors.protocol.usage import ModelUsage, UsageReport

_MOCK_PROVIDERS = ("", "test", "function")
"""The providers under which a model is looked up by its name alone."""


def build_priced_report(usage: ModelUsage, provider: str = "", details: Mapping[str, int] | None = None) -> UsageReport:
    """Return a report of `usage` with its list price, or marked as unpriced if its model has none.

    `details` has further counts that affect the price, under their `genai-prices` names, such as `cache_write_tokens`.
    """
    if usage.model and (usage.input_tokens or usage.output_tokens):
        cost = _compute_list_price(usage, provider, details or {})
        usage = replace(usage, unpriced_count=1) if cost is None else replace(usage, cost=cost)
    return UsageReport(usage, provider)


def _compute_list_price(usage: ModelUsage, provider: str, details: Mapping[str, int]) -> Decimal | None:
    import genai_prices

    counts = {"input_tokens": usage.input_tokens, "output_tokens": usage.output_tokens}
    candidates = [(None if provider in _MOCK_PROVIDERS else provider, usage.model)]
    if not provider and ":" in usage.model:
        provider, _, model = usage.model.partition(":")
        candidates.insert(0, (provider, model))
    for provider_id, model in candidates:
        # A provider may report details that contradict its totals. The request is then priced without them.
        for extra_counts in ({"cache_read_tokens": usage.cached_tokens, **details}, {}):
            try:
                with localcontext(prec=40):
                    priced_usage = genai_prices.Usage(**counts, **extra_counts)
                    return genai_prices.calc_price(priced_usage, model, provider_id=provider_id).total_price
            except LookupError:
                break
            except ValueError:
                continue
    return None
