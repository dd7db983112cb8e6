"""Finds the records that caused an agent run to fail, so that a retry requests them again."""

from dataclasses import dataclass, field


@dataclass
class Exchange:
    """The step keys of one model response, and of what it led to."""

    request_keys: list[str] = field(default_factory=list)
    """The response, the responses that a fallback rejected before it, and the tool listings that it was based on."""
    retry_keys: list[str] = field(default_factory=list)
    """The tool calls and argument validations that asked the model to retry."""
    effect_count: int = 0
    """The tool calls that may have had an effect: all that started, except those that only asked for a retry."""


class ExchangeLog:
    """The exchanges of one agent run, by `run_step`, the number of their response."""

    def __init__(self) -> None:
        self._exchanges: dict[int, Exchange] = {}

    def get_exchange(self, run_step: int) -> Exchange:
        """Return the exchange of `run_step`, which is empty at first."""
        return self._exchanges.setdefault(run_step, Exchange())

    def list_rejected_keys(self) -> list[str]:
        """Return the keys of the responses since the last tool call with an effect, and of the retries they got.

        The response that caused that effect is kept: a new one might repeat the effect or contradict it.
        """
        keys: list[str] = []
        for exchange in reversed(self._exchanges.values()):
            keys += exchange.retry_keys
            if exchange.effect_count:
                break
            keys += exchange.request_keys
        return keys
