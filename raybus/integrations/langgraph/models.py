"""Runs each request to a LangChain chat model as a step, through a `RequestMeter`."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import BaseMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langgraph.constants import TAG_NOSTREAM

from raybus.actors.replica.runtime.spending import MeteredRequest
from raybus.actors.serialization.arguments import describe_arguments
from raybus.integrations.langgraph.internals import has_finish_signal
from raybus.integrations.langgraph.provider_retries import disable_retries, get_retry_delay, is_sending
from raybus.integrations.langgraph.requests import ModelRequest, describe_message, estimate_tokens
from raybus.integrations.langgraph.response_stream import ResponseStream
from raybus.integrations.langgraph.scopes import GraphStep, Scope, leave_scope
from raybus.integrations.langgraph.threads import AsyncCall
from raybus.model_calls.metering import BYTES_PER_TOKEN, RequestUsage
from raybus.model_calls.records import join_surrogate_pairs

streaming_model: ContextVar[BaseChatModel | None] = ContextVar("raybus_streaming_model", default=None)
"""The model whose request is being sent, if it is to be streamed."""

PRICE_PROVIDERS = {"google_genai": "google", "google_vertexai": "google", "amazon_bedrock": "aws", "xai": "x-ai"}
"""The `genai-prices` id of each provider that LangChain names differently."""


@contextmanager
def _enter_request(model: BaseChatModel | None) -> Iterator[None]:
    """Send a request that raybus retries, and that is streamed if `model` is set."""
    sending_token, model_token = is_sending.set(True), streaming_model.set(model)
    try:
        with leave_scope():
            yield
    finally:
        streaming_model.reset(model_token)
        is_sending.reset(sending_token)


async def run_model(
    scope: Scope,
    call: AsyncCall,
    model: BaseChatModel,
    messages: list[BaseMessage],
    stop: list[str] | None = None,
    run_manager: Any = None,
    **options: Any,
) -> ChatResult:
    """Stand in for `call`, which sends one request unless the model's cache has its response."""
    request, writer = ModelRequest(model, messages, stop, options), scope.run.chunk_writer
    name, provider = _get_model_name(model, run_manager.metadata)
    streams_text = writer.is_enabled and TAG_NOSTREAM not in run_manager.tags and not options.get("response_format")
    stream = ResponseStream(scope.run.policy, writer, streams_text=streams_text)

    async def send_request(timeout: float | None) -> ChatResult:
        max_tokens, sender = run_manager.metadata.get("ls_max_tokens"), _configure_model(model)
        async with stream.meter.admit_request(name, provider, request.input_tokens, max_tokens) as usage:
            try:
                with _enter_request(sender if streams_text else None), stream.receive_tokens(run_manager) as manager:
                    result: ChatResult = await call(sender, messages, stop=stop, run_manager=manager, **options)
            except Exception:
                if stream.output_length:
                    usage.set_tokens(request.input_tokens, math.ceil(stream.output_length / BYTES_PER_TOKEN))
                raise
            usage.set_tokens(*_count_tokens(request, result))
        for message in (generation.message for generation in result.generations):
            if isinstance(message.content, str):
                message.content = join_surrogate_pairs(message.content, name, "its content")
        return result

    async def request_response(_: Scope) -> tuple[list[tuple[BaseMessage, Any]], Any]:
        result = await stream.meter.send_with_retries(name, send_request, get_retry_delay)
        return [(each.message, each.generation_info) for each in result.generations], result.llm_output

    step = GraphStep(
        name="model",
        function=request_response,
        describe_result=lambda value: {"response": describe_arguments(describe_message(value[0][0][0]))},
        identity={"conversation": request.conversation_hash},
        variant=request.configuration_hash,
        encode_arguments=request.encode_arguments,
    )
    try:
        result = await scope.run_step(step)
    finally:
        writer.release_stream(stream.meter)
    generations, llm_output = result.value
    if streams_text and not result.is_repeated and (text := str(generations[0][0].text)):
        if stream.has_streamed_text:
            scope.chunks.append(("text", text))
        else:
            scope.write_chunk("text", text)
    return ChatResult(
        generations=[ChatGeneration(message=message, generation_info=info) for message, info in generations],
        llm_output=llm_output,
    )


def run_blocking_model(
    scope: Scope, function: Callable[..., ChatResult], model: BaseChatModel, messages: list[BaseMessage], **options: Any
) -> ChatResult:
    """Send a request that blocks the event loop, and count it. Only the enclosing node's record covers it."""
    name, provider = _get_model_name(model, options["run_manager"].metadata)
    if scope.run.policy.rate is not None:
        raise RuntimeError(
            f"An async function calls the model {name!r} with invoke(), which blocks the event loop, so the request "
            f"cannot wait for the rate {scope.run.policy.rate!r}. Use `await model.ainvoke(...)`."
        )
    with leave_scope():
        result = function(model, messages, **options)
    tokens = _count_tokens(ModelRequest(model, messages, None, {}), result)
    MeteredRequest(scope.run.ctx).finish(RequestUsage(name, provider).build_report(*tokens))
    if TAG_NOSTREAM not in options["run_manager"].tags and not options.get("response_format"):
        scope.write_chunk("text", str(result.generations[0].message.text))
    return result


def _get_model_name(model: BaseChatModel, metadata: Mapping[str, Any]) -> tuple[str, str]:
    """Return the name of `model`, and its provider."""
    provider = metadata.get("ls_provider", "")
    return metadata.get("ls_model_name") or type(model).__name__, PRICE_PROVIDERS.get(provider, provider)


def _configure_model(model: BaseChatModel) -> BaseChatModel:
    """Return a copy of `model` that never retries, and whose streams are counted and checked."""
    fields, update = vars(model), disable_retries(model)
    if has_finish_signal(model):  # With a `base_url`, both are off by default.
        update |= {name: True for name in ("stream_usage", "require_finish_signal") if fields.get(name, 0) is None}
    return model.model_copy(update=update) if update else model


def _count_tokens(request: ModelRequest, result: ChatResult) -> tuple[int, int, int, dict[str, int]]:
    """Return the arguments of `RequestUsage.set_tokens`: the provider's figures, or else an estimate."""
    usage = getattr(result.generations[0].message, "usage_metadata", None)
    if usage and usage.get("total_cost") == 0:  # LangChain marks a response from its cache so.
        return 0, 0, 0, {}
    if not usage or not usage["total_tokens"]:
        return request.input_tokens, sum(estimate_tokens(each.message) for each in result.generations), 0, {}
    details = usage.get("input_token_details") or {}
    priced_details = {"cache_write_tokens": details["cache_creation"]} if details.get("cache_creation") else {}
    cached_tokens = min(details.get("cache_read") or 0, usage["input_tokens"])
    return usage["input_tokens"], usage["output_tokens"], cached_tokens, priced_details
