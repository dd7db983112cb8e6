"""Token counts and costs, as the journal stores them and brokers exchange them. Costs are US dollars."""

from decimal import Context, Decimal
from typing import Final

from msgspec import Struct

ZERO_COST: Final = Decimal(0)

_ARITHMETIC = Context(prec=60)
"""Exact for every sum of costs, whatever the decimal context of the calling thread."""
_PRICE_UNIT_TOKENS = 1_000_000


def convert_to_cost(dollars: float | Decimal) -> Decimal:
    """Return `dollars` as a `Decimal` with the digits that it prints with, so that 0.1 is exactly a tenth."""
    return Decimal(str(dollars))


def format_cost(cost: Decimal) -> str:
    """Return `cost` with neither an exponent nor trailing zeros."""
    return f"{cost.normalize(_ARITHMETIC):f}"


class Amount(Struct, array_like=True, frozen=True, gc=False):
    """A quantity of both things that a budget limits."""

    tokens: int = 0
    cost: Decimal = ZERO_COST

    def __add__(self, other: "Amount") -> "Amount":
        return Amount(self.tokens + other.tokens, _ARITHMETIC.add(self.cost, other.cost))

    def __sub__(self, other: "Amount") -> "Amount":
        return Amount(self.tokens - other.tokens, _ARITHMETIC.subtract(self.cost, other.cost))

    def find_exceeded_limit(self, max_tokens: int | None, max_cost: float | None) -> str | None:
        """Return the name of the parameter that this amount exceeds, if there is one."""
        if max_tokens is not None and self.tokens > max_tokens:
            return "max_tokens"
        return "max_cost" if max_cost is not None and self.cost > convert_to_cost(max_cost) else None

    def describe(self, limit_name: str) -> str:
        """Format the part that the limit `limit_name` applies to."""
        return f"${format_cost(self.cost)}" if limit_name == "max_cost" else f"{self.tokens:,} tokens"


ZERO_AMOUNT: Final = Amount()


class ModelUsage(Struct, array_like=True, frozen=True, gc=False):
    """The usage of one model, or of none if `model` is empty. A field may only be added, last and with a default."""

    model: str = ""
    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    """The part of `input_tokens` that the provider read from its cache."""
    request_count: int = 0
    cost: Decimal = ZERO_COST
    unpriced_count: int = 0
    """The number of requests that `cost` omits, because the model had no price."""
    forfeited: Amount = ZERO_AMOUNT
    """Reserved for requests whose outcome is unknown. It counts only towards the tenant's budget."""

    @property
    def amount(self) -> Amount:
        """The tokens and the cost, without `forfeited`."""
        return Amount(self.input_tokens + self.output_tokens, self.cost)

    def __add__(self, other: "ModelUsage") -> "ModelUsage":
        return self._combine(other, 1)

    def __sub__(self, other: "ModelUsage") -> "ModelUsage":
        return self._combine(other, -1)

    def _combine(self, other: "ModelUsage", sign: int) -> "ModelUsage":
        return ModelUsage(
            self.model,
            self.input_tokens + sign * other.input_tokens,
            self.output_tokens + sign * other.output_tokens,
            self.cached_tokens + sign * other.cached_tokens,
            self.request_count + sign * other.request_count,
            _ARITHMETIC.fma(sign, other.cost, self.cost),
            self.unpriced_count + sign * other.unpriced_count,
            self.forfeited + other.forfeited if sign > 0 else self.forfeited - other.forfeited,
        )


def add_usage(usage_by_model: dict[str, ModelUsage], usage: ModelUsage) -> None:
    """Add `usage` to the entry of its model in `usage_by_model`."""
    previous = usage_by_model.get(usage.model)
    usage_by_model[usage.model] = usage if previous is None else previous + usage


class UsageReport(Struct, array_like=True, frozen=True, gc=False):
    """Usage as a replica reports it. The app's own price for the model replaces its cost, unless that is explicit."""

    usage: ModelUsage
    provider: str = ""
    has_explicit_cost: bool = False


class OpenCharge(Struct, array_like=True, frozen=True, gc=False):
    """Spending that may be in progress. It is journaled, so that it is still charged if its turn never reports it."""

    reserved: Amount
    estimate: ModelUsage | None = None
    """The usage so far of a model request. `None` for a plain `ctx.reserve`."""


class PricePlan(Struct, frozen=True):
    """The price of a model, in dollars for a million tokens."""

    input: Decimal
    output: Decimal
    cached: Decimal

    def compute_cost(self, usage: ModelUsage) -> Decimal:
        """Return the cost of the tokens in `usage`."""
        total = _ARITHMETIC.multiply(self.input, usage.input_tokens - usage.cached_tokens)
        total = _ARITHMETIC.fma(self.cached, usage.cached_tokens, total)
        return _ARITHMETIC.divide(_ARITHMETIC.fma(self.output, usage.output_tokens, total), _PRICE_UNIT_TOKENS)


class BudgetPlan(Struct, frozen=True):
    """What each tenant may spend in any `per` seconds. `None` disables a limit."""

    max_tokens: int | None
    max_cost: float | None
    per: float


class BudgetUse(Struct, array_like=True, frozen=True, gc=False):
    """The part of one tenant's budget that one or more shards use."""

    spent: Amount = ZERO_AMOUNT
    reserved: Amount = ZERO_AMOUNT
    claimed: Amount = ZERO_AMOUNT
    """What the shards are about to reserve, if the other shards' figures allow it."""

    def __add__(self, other: "BudgetUse") -> "BudgetUse":
        return BudgetUse(self.spent + other.spent, self.reserved + other.reserved, self.claimed + other.claimed)


class UsageRow(Struct, array_like=True, frozen=True, gc=False):
    """The usage of one model by one tenant. `tenant` is empty for the runs that have none."""

    tenant: str
    usage: ModelUsage
