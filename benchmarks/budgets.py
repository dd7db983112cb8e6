"""Checks usage and budgets against a mock provider's own count, on Ray with several shards.

The first phase has failed and cancelled requests, and requires equal counts. The second exhausts each tenant's budget
while it kills replicas and brokers with SIGKILL, and requires that the provider charges no tenant more than its budget.
The provider counts a prompt's tokens as raybus estimates them, since a cancelled request reports none. Exits with
status 1 on any difference.
"""

import argparse
import asyncio
import contextlib
import json
import logging
import os
import random
import signal
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator
from decimal import Decimal

import pydantic_ai
from pydantic_ai.messages import ModelRequest
from pydantic_ai.models import ModelRequestParameters
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from raybus import Agent, App, Budget, Context, Message, Price, System, llm, on
from raybus.llm.request_content import estimate_request_tokens
from raybus.supervision.controller.deployment import TreeNode
from scratch import create_scratch_directory

PROMPT_LENGTH = 400
MAX_OUTPUT_TOKENS = 100
INPUT_TOKENS = estimate_request_tokens([ModelRequest.user_text_prompt("x" * PROMPT_LENGTH)], ModelRequestParameters())
PRICE = Price(input=2.5, output=10)
MAX_COST = Decimal("0.1")
TENANT_COUNT = 3


class Question(Message):
    behavior: str


class Assistant(Agent):
    def __init__(self, url: str) -> None:
        model = OpenAIChatModel("mock", provider=OpenAIProvider(base_url=url, api_key="none"))
        self.agent = pydantic_ai.Agent(model, model_settings={"max_tokens": MAX_OUTPUT_TOKENS})

    @on
    async def answer(self, question: Question, ctx: Context) -> None:
        prompt = f"{ctx.tenant} {ctx.run} {question.behavior} ".ljust(PROMPT_LENGTH, "x")
        await llm.run(ctx, self.agent, prompt, stream=False)


class Provider:
    """An OpenAI-compatible server that charges for each request as it arrives."""

    def __init__(self) -> None:
        self.counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self.arrivals: defaultdict[str, asyncio.Event] = defaultdict(asyncio.Event)
        """By run id."""
        self._random = random.Random(0)

    def compute_cost(self, tenant: str) -> Decimal:
        counts = self.counts[tenant]
        return (counts["input"] * PRICE.input + counts["output"] * PRICE.output) / 10**6

    def count_requests(self) -> int:
        return sum(counts["requests"] for counts in self.counts.values())

    async def handle_connection(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(ConnectionError, asyncio.IncompleteReadError):
            headers = (await reader.readuntil(b"\r\n\r\n")).lower()
            body = await reader.readexactly(int(headers.split(b"content-length:")[1].split()[0]))
            tenant, run_id, behavior, _ = json.loads(body)["messages"][0]["content"].split()
            counts = self.counts[tenant]
            counts["requests"] += 1
            self.arrivals[run_id].set()
            if behavior == "fail":
                _write_response(writer, "400 Bad Request", {"error": {"message": "Rejected."}})
                return
            counts["input"] += INPUT_TOKENS
            if behavior == "hang":
                await reader.read()
                return
            counts["output"] += (output_tokens := self._random.randint(MAX_OUTPUT_TOKENS // 2, MAX_OUTPUT_TOKENS))
            await asyncio.sleep(self._random.uniform(0.05, 0.4))
            _write_response(writer, "200 OK", _build_completion(output_tokens))


def _build_completion(output_tokens: int) -> dict[str, object]:
    choice = {"index": 0, "message": {"role": "assistant", "content": "Yes."}, "finish_reason": "stop"}
    usage = {"prompt_tokens": INPUT_TOKENS, "completion_tokens": output_tokens}
    usage["total_tokens"] = sum(usage.values())
    return {"id": "1", "created": 1, "model": "mock", "object": "chat.completion", "choices": [choice], "usage": usage}


def _write_response(writer: asyncio.StreamWriter, status: str, body: object) -> None:
    data = json.dumps(body)
    headers = f"Content-Type: application/json\r\nContent-Length: {len(data)}\r\nConnection: close"
    writer.write(f"HTTP/1.1 {status}\r\n{headers}\r\n\r\n{data}".encode())


async def check_usage(system: System, provider: Provider) -> bool:
    """Send answered, failed and cancelled requests. Return whether `get_usage` equals the provider's count."""

    async def run_question(behavior: str) -> None:
        run = await system.publish(Question(behavior=behavior), tenant="audited")
        if behavior == "hang":
            await provider.arrivals[run.id].wait()
            await run.cancel()
        await run.result(check=False)

    await asyncio.gather(*map(run_question, ["answer"] * 40 + ["fail", "hang"] * 10))
    usage, counts = await system.get_usage("audited"), provider.counts["audited"]
    actual = usage.request_count, usage.input_tokens, usage.output_tokens, usage.cost
    expected = counts["requests"], counts["input"], counts["output"], provider.compute_cost("audited")
    print("40 answered, 10 failed and 10 cancelled requests (requests, input tokens, output tokens, dollars)")
    print("  get_usage:", *actual, "\n  provider: ", *expected)
    return actual == expected


def iter_pids(node: TreeNode, kind: str) -> Iterator[int]:
    if node.kind == kind and node.status == "running":
        yield node.pid
    for child in node.children:
        yield from iter_pids(child, kind)


async def check_budgets(system: System, provider: Provider, kill_count: int) -> bool:
    """Run each tenant's callers until its budget stops them. Return whether the provider charged none more."""
    tenants, kills, rng = [f"tenant-{index}" for index in range(TENANT_COUNT)], Counter[str](), random.Random(0)

    async def run_until_stopped(tenant: str) -> str:
        while not (errors := (await system.run(Question(behavior="answer"), tenant=tenant, check=False)).errors):
            pass
        return errors[0].reason

    async def kill_processes() -> None:
        for index in range(kill_count):
            next_count = provider.count_requests() + 120 // kill_count
            while provider.count_requests() < next_count:
                await asyncio.sleep(0.01)
            kind = ("agent", "broker")[index % 2]
            if pids := list(iter_pids(await system.get_tree(), kind)):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(rng.choice(pids), signal.SIGKILL)
                    kills[kind] += 1

    killer = asyncio.create_task(kill_processes())
    reasons = await asyncio.gather(*map(run_until_stopped, tenants * 6))
    killer.cancel()
    print(
        f"A budget of ${MAX_COST} for each tenant, with {kills['agent']} replicas and {kills['broker']} brokers killed"
    )
    for tenant in tenants:
        usage = await system.get_usage(tenant)
        print(
            f"  {tenant}: the provider charged ${provider.compute_cost(tenant)} for "
            f"{provider.counts[tenant]['requests']} requests; get_usage has ${usage.cost} for {usage.request_count}"
        )
    return set(reasons) == {"budget"} and all(provider.compute_cost(tenant) <= MAX_COST for tenant in tenants)


async def run_benchmark(shard_count: int, kill_count: int) -> bool:
    provider = Provider()
    async with await asyncio.start_server(provider.handle_connection, "127.0.0.1", 0) as server:
        url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/v1"
        app = App(
            "budgets", Assistant.options(replicas=2).bind(url), budget=Budget(max_cost=MAX_COST),
            prices={"mock": PRICE}, shards=shard_count, max_restarts=100,
        )  # fmt: skip
        with create_scratch_directory() as directory:
            async with app.start(directory / "journal") as system:
                return all([await check_usage(system, provider), await check_budgets(system, provider, kill_count)])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shards", type=int, default=3)
    parser.add_argument("--kills", type=int, default=4)
    options = parser.parse_args()
    logging.getLogger("raybus").setLevel(logging.CRITICAL)
    is_correct = asyncio.run(run_benchmark(options.shards, options.kills))
    print("Correct." if is_correct else "WRONG.")
    sys.exit(not is_correct)
