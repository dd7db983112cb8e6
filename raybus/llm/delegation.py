"""Meters the Pydantic AI agents that a tool or capability of an `llm.run` runs directly."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from pydantic_ai import Agent
from pydantic_ai.capabilities import AbstractCapability, CapabilityOrdering, RetryOnModelErrors
from pydantic_ai.models import Model
from pydantic_ai.models.wrapper import WrapperModel

from raybus.llm.durability import TurnDurability
from raybus.llm.metered_model import MeteredModel, wrap_provider_models
from raybus.model_calls.metering import INITIAL_BACKOFF_SECONDS, MAX_RETRY_AFTER_SECONDS, RequestMeter, RequestPolicy

_active_policy: ContextVar[RequestPolicy | None] = ContextVar("raybus_request_policy", default=None)


@dataclass
class _DelegateMetering(AbstractCapability[Any]):
    policy: RequestPolicy

    def get_ordering(self) -> CapabilityOrdering:
        return CapabilityOrdering(position="innermost")

    def get_wrapper_model(self, model: Model) -> Model:
        meter = RequestMeter(self.policy, streams_text=False)
        return WrapperModel(wrap_provider_models(model, lambda provider_model: MeteredModel(provider_model, meter)))


@contextmanager
def meter_delegates(policy: RequestPolicy) -> Iterator[None]:
    """Apply the budget and rate of `policy` to every agent run that starts within the block."""
    _install_hook()
    token = _active_policy.set(policy)
    try:
        yield
    finally:
        _active_policy.reset(token)


@functools.cache
def _install_hook() -> None:
    """Wrap `Agent.iter`, where every run starts: Pydantic AI passes no capability from a run to its delegates."""
    original_iter = Agent.iter

    @functools.wraps(original_iter)
    def iterate_with_metering(*args: Any, **options: Any) -> Any:
        if (policy := _active_policy.get()) is not None:
            capabilities = options.get("capabilities") or ()
            if not any(isinstance(capability, TurnDurability) for capability in capabilities):
                # It replaces the retries inside the provider's client, which no rate or budget would see.
                retries = RetryOnModelErrors[Any](
                    max_attempts=policy.max_attempts,
                    initial_delay=INITIAL_BACKOFF_SECONDS,
                    max_delay=MAX_RETRY_AFTER_SECONDS,
                )
                options["capabilities"] = [*capabilities, retries, _DelegateMetering(policy)]
        return original_iter(*args, **options)

    Agent.iter = iterate_with_metering  # type: ignore[method-assign]
