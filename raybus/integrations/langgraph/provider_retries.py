"""Turns off the retries inside a chat model's client, which no rate would see, and decides them in its place.

LangChain has no setting for that. Its integrations retry in one of three ways: in a client of the kind that OpenAI,
Anthropic and Groq generate, by the model's `max_retries` field (Google, Mistral), or in botocore (Bedrock).
"""

from collections.abc import Mapping
from contextlib import suppress
from contextvars import ContextVar
from functools import cached_property
from typing import Any

from langchain_core.exceptions import ModelError
from langchain_core.language_models import BaseChatModel

from raybus.model_calls.metering import compute_retry_delay

is_sending: ContextVar[bool] = ContextVar("raybus_is_sending", default=False)
"""Whether the calling code sends a request that raybus retries."""

_CONNECTION_ERROR_NAMES = frozenset({"APIConnectionError", "TransportError", "HTTPClientError", "ConnectionError"})
"""The base classes of a failed connection in the generated clients, httpx, botocore and Python."""


def disable_retries(model: BaseChatModel) -> dict[str, Any]:
    """Return the attributes with which a copy of `model` sends each request once, while `is_sending` is set."""
    for name in ("_client", "_async_client"):  # Anthropic's are created on first use, and a copy must not create more.
        if isinstance(getattr(type(model), name, None), cached_property):
            getattr(model, name)
    update: dict[str, Any] = {}
    for name, value in vars(model).items():
        if isinstance(value, BaseChatModel):
            if wrapped_update := disable_retries(value):
                update[name] = value.model_copy(update=wrapped_update)
        elif value is None or not name.endswith("client"):
            continue
        elif _is_retrying_client(value):
            update[name] = value.with_options(max_retries=0)
        elif _is_retrying_client(client := getattr(value, "_client", None)):  # A resource, as in `client.chat`.
            update[name] = type(value)(client.with_options(max_retries=0))  # type: ignore[union-attr]
        elif events := getattr(getattr(value, "meta", None), "events", None):
            event_name = f"needs-retry.{value.meta.service_model.service_id.hyphenize()}"
            events.register_first(event_name, _refuse_botocore_retry, unique_id="raybus")
    return update or ({"max_retries": 0} if vars(model).get("max_retries") else {})


def _is_retrying_client(value: object) -> bool:
    return hasattr(value, "with_options") and bool(getattr(value, "max_retries", 0))


def _refuse_botocore_retry(**_: object) -> bool | None:
    """None leaves the decision to botocore's own handler."""
    return False if is_sending.get() else None


def get_retry_delay(error: Exception, attempt: int) -> float | None:
    """Return the seconds before the request that failed with `error` is sent again, or None if that is permanent."""
    response, retry_after = getattr(error, "response", None), None
    if isinstance(response, Mapping):
        metadata = response.get("ResponseMetadata", {})
        status, headers = metadata.get("HTTPStatusCode"), metadata.get("HTTPHeaders", {})
    else:
        status, headers = getattr(response, "status_code", None), getattr(response, "headers", None) or {}
    if isinstance(error, ModelError):
        is_transient = error.is_retryable
    elif isinstance(status, int):
        is_transient = status in (408, 429) or status >= 500
    else:
        is_transient = not _CONNECTION_ERROR_NAMES.isdisjoint(base.__name__ for base in type(error).__mro__)
    if not is_transient or headers.get("x-should-retry") == "false":
        return None
    with suppress(KeyError, ValueError):
        retry_after = float(headers["retry-after"])
    return compute_retry_delay(attempt, retry_after)
