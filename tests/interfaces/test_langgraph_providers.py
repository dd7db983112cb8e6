"""`run_graph` with the clients of other providers, and with embedding models."""

from decimal import Decimal

import httpx
import pytest
from langchain_core.embeddings import Embeddings
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.vectorstores import InMemoryVectorStore
from langchain_openai import OpenAIEmbeddings

from raybus import Limits, Rate
from tests.apps.basic import Start
from tests.interfaces.test_langgraph import is_waiting_for_rate, stream_on_loop
from tests.support.graphs import build_sequence, create_chat_model, start_graph
from tests.support.mock_llm_server import ErrorResponse
from tests.support.mock_llm_server import server as server
from tests.support.polling import wait_until
from tests.support.systems import get_failure_reasons

PASSAGE = "Green tea is steamed or pan-fired at once."
PASSAGE_TOKENS = 11


class HttpModel(BaseChatModel):
    """Reads `max_retries` for each request, and raises the errors of its HTTP library."""

    url: str
    max_retries: int = 5

    @property
    def _llm_type(self):
        return "http"

    def _generate(self, messages, stop=None, run_manager=None):
        with httpx.Client(verify=False) as client:
            for _ in range(self.max_retries + 1):
                if (response := client.post(f"{self.url}/chat/completions", json={})).is_success:
                    break
        text = response.raise_for_status().json()["choices"][0]["message"]["content"]
        return ChatResult(generations=[ChatGeneration(message=AIMessage(text))])


class WrapperModel(BaseChatModel):
    wrapped: BaseChatModel

    @property
    def _llm_type(self):
        return "wrapper"

    def _generate(self, messages, stop=None, run_manager=None):
        return ChatResult(generations=[ChatGeneration(message=self.wrapped.invoke(messages))])


def create_anthropic_model(server):
    from langchain_anthropic import ChatAnthropic  # The import is slow, and only this case needs it.

    return ChatAnthropic(model="claude-haiku-4-5", base_url=server.url, api_key="none")


def create_http_model(server):
    return HttpModel(url=server.url)


def create_wrapper_model(server):
    return WrapperModel(wrapped=create_chat_model(server))


@pytest.mark.parametrize("create_model", [create_anthropic_model, create_http_model, create_wrapper_model])
async def test_each_retry_takes_a_unit_of_the_rate(server, create_model):
    server.script = [ErrorResponse(status, {"Retry-After": "0"}) for status in (429, 529, 500, 400)]
    graph = build_sequence(stream_on_loop(create_model(server)))
    async with start_graph(graph, app_options={"rates": {"model": Rate(2, per=3600)}}, rate="model") as system:
        run = await system.publish(Start())
        await wait_until(lambda: is_waiting_for_rate(run))
        assert len(server.requests) == 2
        await system.advance(3600)
        result = await run.result(check=False)
    assert "400" in result.errors[0].detail
    assert result.usage.request_count == len(server.requests) == 4


async def test_request_is_not_retried_against_the_provider_s_advice(server):
    server.script = [ErrorResponse(500, {"x-should-retry": "false"}), "It ships."]
    async with start_graph(build_sequence(stream_on_loop(create_chat_model(server)))) as system:
        assert get_failure_reasons(await system.run(Start(), check=False)) == ["error"]


class CountingEmbeddings(Embeddings):
    def __init__(self, model="text-embedding-3-small"):
        self.model, self.call_count = model, 0

    def embed_documents(self, texts):
        self.call_count += 1
        return [[1.0, 0.5] for _ in texts]

    def embed_query(self, text):
        return self.embed_documents([text])[0]


def create_search_graph(embeddings, style="async"):
    store = InMemoryVectorStore(embeddings)

    def search_in_thread(state):
        store.add_texts([PASSAGE] * 99)
        store.similarity_search(PASSAGE)

    async def search_on_blocked_loop(state):
        search_in_thread(state)

    async def search_on_loop(state):
        await store.aadd_texts([PASSAGE] * 99)
        await store.asimilarity_search(PASSAGE)

    return build_sequence(
        {"thread": search_in_thread, "blocking": search_on_blocked_loop, "async": search_on_loop}[style]
    )


@pytest.mark.parametrize("style", ["thread", "blocking", "async"])
async def test_embedding_calls_are_counted_once_and_take_no_unit_of_the_rate(style):
    embeddings, options = CountingEmbeddings(), {"rates": {"model": Rate(1, per=3600)}}
    graph = create_search_graph(embeddings, style)
    async with start_graph(graph, fail_first_attempt=True, app_options=options, rate="model") as system:
        usage = (await system.run(Start())).usage
    assert (usage.input_tokens, usage.output_tokens, usage.cost) == (100 * PASSAGE_TOKENS, 0, Decimal("0.000022"))
    assert usage.request_count == embeddings.call_count == 2


async def test_embedding_call_that_the_limit_cannot_cover_is_not_sent(server):
    embeddings = OpenAIEmbeddings(base_url=server.url, api_key="none", check_embedding_ctx_length=False)
    async with start_graph(create_search_graph(embeddings)) as system:
        result = await system.run(Start(), limits=Limits(max_tokens=1000), check=False)
    assert (get_failure_reasons(result), server.requests) == (["tokens"], [])


async def test_local_embedding_model_is_not_counted():
    async with start_graph(create_search_graph(CountingEmbeddings("all-MiniLM-L6-v2"))) as system:
        assert (await system.run(Start(), limits=Limits(max_cost=1))).tokens == 0
