"""Counts the calls of LangChain's `Embeddings` towards a run's usage and limits.

That interface reports no usage, so the tokens are estimated. A call is no step, since its vectors would fill the
journal: the record of the enclosing node or tool covers it.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from langchain_core.embeddings import Embeddings

from raybus.actors.protocol.usage import UsageReport
from raybus.actors.replica.runtime.spending import MeteredRequest
from raybus.integrations.langgraph.models import PRICE_PROVIDERS
from raybus.integrations.langgraph.scopes import Scope, leave_scope
from raybus.integrations.langgraph.threads import AsyncCall
from raybus.model_calls.metering import BYTES_PER_TOKEN, RequestMeter, RequestUsage

METHOD_NAMES = ("embed_documents", "embed_query")
"""Each has an async variant, with the prefix `a`."""


async def run_embeddings(scope: Scope, call: AsyncCall, embeddings: Embeddings, *args: Any, **options: Any) -> Any:
    """Stand in for `call`, a method of `embeddings`. The rate is that of the chat models, and does not apply."""
    if (estimate := _estimate_usage(embeddings, args, options)) is None:
        return await call(embeddings, *args, **options)
    meter = RequestMeter(replace(scope.run.policy, rate=None), streams_text=False)
    async with meter.admit_request(estimate.usage.model, estimate.provider, estimate.usage.input_tokens, 0) as usage:
        with leave_scope():
            vectors = await call(embeddings, *args, **options)
        usage.report = estimate
    return vectors


def run_blocking_embeddings(
    scope: Scope, function: Callable[..., Any], embeddings: Embeddings, *args: Any, **options: Any
) -> Any:
    """Make a call that blocks the event loop, and count it afterwards."""
    if (estimate := _estimate_usage(embeddings, args, options)) is None:
        return function(embeddings, *args, **options)
    with leave_scope():
        vectors = function(embeddings, *args, **options)
    MeteredRequest(scope.run.ctx).finish(estimate)
    return vectors


def _estimate_usage(embeddings: Embeddings, args: Sequence[Any], options: Mapping[str, Any]) -> UsageReport | None:
    """Return the usage of a call, or None if its model has no list price, as a local model or a cache has none."""
    name = getattr(embeddings, "model", None) or getattr(embeddings, "model_id", None)
    texts = args[0] if args else options.get("texts", options.get("text"))
    texts = [texts] if isinstance(texts, str) else texts
    if not isinstance(name, str) or not isinstance(texts, Sequence) or not texts:
        return None
    tokens = sum(len(str(text).encode(errors="replace")) // BYTES_PER_TOKEN + 1 for text in texts)
    report = RequestUsage(name.removeprefix("models/"), _get_provider(embeddings)).build_report(tokens, 0)
    return None if report.usage.unpriced_count else report


def _get_provider(embeddings: Embeddings) -> str:
    """Return the provider that the integration's package is named after. A custom class counts as OpenAI's."""
    packages = (base.__module__.partition(".")[0] for base in type(embeddings).__mro__)
    provider = next(name for name in packages if name.startswith("langchain_")).removeprefix("langchain_")
    return "openai" if provider in ("core", "community") else PRICE_PROVIDERS.get(provider, provider)
