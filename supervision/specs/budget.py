"""The budget for each tenant, and the prices of models, that users set."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import timedelta
from decimal import Decimal

from raybus.actors.protocol.usage import BudgetPlan, PricePlan
from raybus.actors.validation import require_cost, require_duration, require_int, require_model_name


@dataclass(frozen=True, init=False)
class Budget:
    """What each tenant may spend in any period of `per` seconds: `max_cost` US dollars and `max_tokens` tokens.

    `None` disables a limit. Raises `ValueError` if a limit is negative or `per` is not a positive duration.
    """

    max_cost: Decimal | None
    max_tokens: int | None
    per: float

    def __init__(
        self,
        max_cost: float | Decimal | None = None,
        max_tokens: int | None = None,
        per: float | timedelta = timedelta(days=1),
    ) -> None:
        vars(self).update(
            max_cost=None if max_cost is None else require_cost("max_cost of a Budget", max_cost),
            max_tokens=None if max_tokens is None else require_int("max_tokens of a Budget", max_tokens, minimum=0),
            per=require_duration("per of a Budget", per),
        )

    def build_plan(self) -> BudgetPlan | None:
        """Return the form that brokers enforce, or `None` if nothing is limited."""
        if self.max_cost is None and self.max_tokens is None:
            return None
        return BudgetPlan(self.max_tokens, None if self.max_cost is None else float(self.max_cost), self.per)


@dataclass(frozen=True, init=False)
class Price:
    """The price of a model, in US dollars for a million `input`, `output` and `cached` input tokens.

    `cached` defaults to `input`. Raises `ValueError` if a price is negative or not a number.
    """

    input: Decimal
    output: Decimal
    cached: Decimal

    def __init__(self, input: float | Decimal, output: float | Decimal, cached: float | Decimal | None = None) -> None:
        vars(self).update(
            input=require_cost("input of a Price", input),
            output=require_cost("output of a Price", output),
            cached=require_cost("cached of a Price", input if cached is None else cached),
        )

    def build_plan(self) -> PricePlan:
        """Return the form that brokers apply."""
        return PricePlan(self.input, self.output, self.cached)


def require_budget(budget: object) -> Budget:
    """Return `budget`, or raise `TypeError` if it is not a `Budget`."""
    if not isinstance(budget, Budget):
        raise TypeError(f"budget must be a Budget, such as Budget(max_cost=10), got {budget!r:.80}.")
    return budget


def require_prices(prices: object) -> dict[str, Price]:
    """Return a copy of `prices`, or raise `TypeError` unless it maps the names of models to `Price`s."""
    if not isinstance(prices, Mapping) or not all(isinstance(price, Price) for price in prices.values()):
        raise TypeError(
            'prices must map the names of models to Prices, such as {"my-model": Price(input=0.5, output=1.5)}, '
            f"got {prices!r:.200}."
        )
    return {require_model_name(model): price for model, price in prices.items()}
