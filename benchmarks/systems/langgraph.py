"""LangGraph: a state graph, which persists each step if it has a checkpointer."""

import asyncio
import contextlib
import itertools
import operator
from pathlib import Path
from typing import Annotated, TypedDict

from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.graph import END, START, StateGraph
from langgraph.types import Send

from harness import SystemUnderTest
from texts import derive_text
from workloads import ASK_DEPTH, BRANCH_COUNT, LOOP_ITERATIONS, SUBSCRIBER_COUNT, Entry, Workload, append_exchange


class Job(TypedDict, total=False):
    n: int
    text: str
    turns: int
    counts: dict[int, int]
    total: Annotated[int, operator.add]
    entries: list[Entry]


def _build_sequence(nodes) -> StateGraph:
    graph = StateGraph(Job).add_sequence([(f"n{index}", node) for index, node in enumerate(nodes)])
    return graph.add_edge(START, "n0")


async def _increment(job: Job) -> Job:
    return {"n": job["n"] + 1, "text": job["text"]}


async def _add_to_total(job: Job) -> Job:
    return {"total": job["n"]}


def build_pipeline(workload: Workload) -> StateGraph:
    async def node(job: Job) -> Job:
        await asyncio.sleep(workload.wait_seconds)
        return await _increment(job)

    return _build_sequence([node if workload.wait_seconds else _increment] * workload.turns)


def build_stateful_pipeline(workload: Workload) -> StateGraph:
    def build_counter(index: int):
        async def node(job: Job) -> Job:
            counts = job.get("counts", {})
            count = counts.get(index, 0) + 1
            return {"n": job["n"] + count, "text": job["text"], "counts": {**counts, index: count}}

        return node

    return _build_sequence(map(build_counter, range(workload.turns)))


def build_documents(workload: Workload) -> StateGraph:
    async def node(job: Job) -> Job:
        return {"n": job["n"] + len(job["text"]), "text": derive_text(job["text"])}

    return _build_sequence([node] * workload.turns)


def build_broadcast(workload: Workload) -> StateGraph:
    graph = StateGraph(Job)
    for index in range(SUBSCRIBER_COUNT):
        graph.add_node(f"n{index}", _add_to_total).add_edge(START, f"n{index}")
    return graph


def build_fanout(workload: Workload) -> StateGraph:
    async def do_nothing(job: Job) -> Job:
        return {}

    async def split(job: Job) -> list[Send]:
        return [Send("part", {"n": job["n"] + index, "text": job["text"]}) for index in range(BRANCH_COUNT)]

    graph = _build_sequence([do_nothing]).add_node("part", _add_to_total).add_node("join", do_nothing)
    return graph.add_conditional_edges("n0", split, ["part"]).add_edge("part", "join")


def build_asks(workload: Workload) -> StateGraph:
    def wrap_subgraph(subgraph):
        async def node(job: Job) -> Job:
            return await _increment(await subgraph.ainvoke({"n": job["n"], "text": job["text"]}))

        return _build_sequence([node])

    graph = _build_sequence([_increment])
    for _ in range(ASK_DEPTH):
        graph = wrap_subgraph(graph.compile())
    return graph


def build_loop(workload: Workload) -> StateGraph:
    async def node(job: Job) -> Job:
        return {**await _increment(job), "turns": job.get("turns", 0) + 1}

    async def route(job: Job) -> str:
        return END if job["turns"] == 3 * LOOP_ITERATIONS else "n0"

    return _build_sequence([node] * 3).add_conditional_edges("n2", route, ["n0", END])


def build_conversation(workload: Workload) -> StateGraph:
    async def node(job: Job) -> Job:
        entries = list(job.get("entries", ()))
        n = append_exchange(entries, job["text"])
        return {"entries": entries, "n": n, "text": entries[-1].content}

    return _build_sequence([node])


GRAPH_BUILDERS = {
    "pipeline": build_pipeline,
    "state": build_stateful_pipeline,
    "documents": build_documents,
    "broadcast": build_broadcast,
    "fanout": build_fanout,
    "asks": build_asks,
    "loop": build_loop,
    "conversation": build_conversation,
}


def _compile_graph(workload: Workload, saver) -> SystemUnderTest:
    graph, shape, thread_ids = (
        GRAPH_BUILDERS[workload.shape](workload).compile(checkpointer=saver),
        workload.shape,
        itertools.count(),
    )
    texts, answer_field = workload.iterate_texts(), "total" if shape in ("broadcast", "fanout") else "n"

    async def run(session: str, n: int) -> int:
        thread_id = session if shape in ("state", "conversation") else str(next(thread_ids))
        job = {"n": 0 if shape == "state" else n, "text": next(texts)}
        return (await graph.ainvoke(job, {"configurable": {"thread_id": thread_id}}))[answer_field]

    if workload.is_single_session:  # Concurrent runs on one thread would overwrite each other's updates.
        return SystemUnderTest(run, max_in_flight=1)
    return SystemUnderTest(run, max_in_flight={"fanout": 8, "conversation": None}.get(shape, 16))


@contextlib.asynccontextmanager
async def start_without_checkpoints(workload: Workload, directory: Path):
    yield _compile_graph(workload, None)


@contextlib.asynccontextmanager
async def start_with_checkpoints(workload: Workload, directory: Path):
    async with AsyncSqliteSaver.from_conn_string(str(directory / "checkpoints.db")) as saver:
        saver.serde = JsonPlusSerializer(allowed_msgpack_modules=[Entry])
        yield _compile_graph(workload, saver)
