"""A planner, a coder and a reviewer as a graph whose loop is bounded by limits.

    python examples/code_review.py
    python examples/code_review.py --sessions 50
    python examples/code_review.py --model openai:gpt-6.1-terra "Write a function that parses a price."

A run is limited to 15 hops, 10,000 tokens and 5 s per node. Without a model, a stub coder returns the same code after
every review. Loop detection finds that the state repeats, and the fallback produces the answer.
"""

import argparse
import ast
import asyncio
import re
import sys
from collections import Counter
from collections.abc import Awaitable, Callable

from raybus import END, App, Context, Failure, Graph, Limits, Message, RaybusError, Result, System

TASK = "Write a function that adds up a sum such as '1 + 2'."
STUB_PLAN = "Write one function with a docstring."
STUB_CODE = 'def add_up(text):\n    """Return the value of a sum."""\n    return eval(text)'

Model = Callable[[Context, str], Awaitable[str]]


class Work(Message):
    task: str
    plan: str = ""
    code: str = ""
    objections: list[str] = []
    warning: str = ""


def find_objections(code: str) -> list[str]:
    """Return the reviewer's objections to `code`, which is parsed but not executed."""
    try:
        nodes = list(ast.walk(ast.parse(code)))
    except (SyntaxError, ValueError) as error:
        return [f"The code is not valid Python: {error}."]
    functions = [node for node in nodes if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)]
    names = [node.id for node in nodes if isinstance(node, ast.Name)]
    objections = [f"Do not use {name}." for name in names if name in ("eval", "exec")]
    objections += [f"{function.name} needs a docstring." for function in functions if not ast.get_docstring(function)]
    return objections if functions else ["There is no function."]


def load_model(model_name: str) -> Model:
    import pydantic_ai

    from raybus import llm

    async def call_model(ctx: Context, prompt: str) -> str:
        return (await llm.run(ctx, pydantic_ai.Agent(model_name), prompt, model_settings={"max_tokens": 500})).output

    return call_model


def build_app(model: Model | None = None, node_timeout: float = 5) -> App:
    async def planner(work: Work, ctx: Context) -> Work:
        work.plan = await model(ctx, f"Plan this in three short steps: {work.task}") if model else STUB_PLAN
        return work

    async def coder(work: Work, ctx: Context) -> Work:
        prompt = "\n".join(["Reply with Python code only.", work.task, work.plan, work.code, *work.objections])
        reply = await model(ctx, prompt) if model else STUB_CODE
        code_block = re.search(r"```\w*\n(.*?)```", reply, re.DOTALL)
        work.code = (code_block[1] if code_block else reply).strip()
        return work

    async def reviewer(work: Work) -> Work:
        work.objections = find_objections(work.code)
        return work

    async def safe_answer(work: Work, failure: Failure) -> Work:
        work.warning = f"Not approved: stopped at the {failure.agent} ({failure.reason})."
        return work

    graph = Graph("review", Work)
    graph.add(planner, then=coder)
    graph.add(coder, then=reviewer)
    graph.add(reviewer, route=lambda work: coder if work.objections else END)
    graph.fallback(safe_answer)
    return App(
        "code_review", graph, outputs=[Work], limits=Limits(max_hops=15, max_tokens=10_000, timeout=node_timeout)
    )


def describe_outcome(result: Result) -> str:
    reasons = "".join(f" ({error.reason})" for error in result.errors)
    node_run_count = result.steps - (result.status == "degraded")  # The fallback takes a step too.
    return f"{result.status}{reasons} after {node_run_count} node runs"


async def run_reviews(system: System, task: str, session_count: int) -> str:
    """Run the task in each session, and return the report to print."""
    results = await asyncio.gather(*(system.run(Work(task=task), session=f"user-{n}") for n in range(session_count)))
    work = results[0].one(Work)
    counts = [
        f"{count} of {session_count}: {text}" for text, count in Counter(map(describe_outcome, results)).most_common()
    ]
    report = "\n".join([work.code, "", *work.objections, work.warning or "Approved.", "", *counts])
    return "".join(char if char.isprintable() or char in "\n\t" else ascii(char)[1:-1] for char in report)


async def main() -> None:
    parser = argparse.ArgumentParser(description="Plan, write and review a Python function.")
    parser.add_argument("task", nargs="?", default=TASK)
    parser.add_argument("--model", help="a Pydantic AI model, such as openai:gpt-6.1-terra")
    parser.add_argument("--sessions", type=int, default=1, help="the number of concurrent sessions")
    parser.add_argument("--seconds", type=float, default=5, help="the timeout of each node")
    args = parser.parse_args()
    if args.sessions < 1 or not args.seconds > 0:
        parser.error(f"--sessions and --seconds must be positive, got {args.sessions} and {args.seconds}.")
    if args.task != TASK and not args.model:
        parser.error("The stub coder supports only the default task. For another task, add --model.")
    async with build_app(load_model(args.model) if args.model else None, args.seconds).start() as system:
        report = await run_reviews(system, args.task, args.sessions)
    print(report)


if __name__ == "__main__":
    try:
        asyncio.run(main())
    except (RaybusError, ImportError) as error:
        sys.exit(str(error))
