import asyncio
import math
import threading
from datetime import datetime
from decimal import Decimal
from zoneinfo import ZoneInfo

import pytest

from raybus import END, Agent, App, Context, Failure, Graph, Limits, Message, RunFailed, WiringError, on, testing
from raybus.actors.clock import Clock
from raybus.client.system import System, open_system
from raybus.reports import status
from tests.support.polling import wait_until


class Work(Message, topic="graph_work"):
    visited: list[str] = []
    approved: bool = False
    note: str = ""


class Lookup(Message, topic="graph_lookup"):
    pass


class LookupResult(Message, topic="graph_lookup_result"):
    pass


def create_node(name):
    async def node(work):
        work.visited.append(name)
        return work

    node.__name__ = name
    return node


plan, code, review = map(create_node, ("plan", "code", "review"))


def record_failure(work, failure):
    work.note = f"{failure.reason} in {failure.agent}"
    return work


def build_app_with_fallback(node, *others, limits=None, **edge):
    graph = Graph("flow", Work)
    graph.add(plan, then=node)
    graph.add(node, **edge)
    graph.fallback(record_failure)
    return App("app", graph, *others, outputs=[Work], limits=limits)


async def run_app(app, message=None):
    async with testing.start(app) as system:
        return await system.run(message or Work(), check=False)


async def test_async_and_sync_nodes_follow_edges_in_one_turn_each():
    def check(work: Work, context: Context) -> Work:
        assert threading.current_thread() is not threading.main_thread()
        context.spend(5)
        work.visited.append("check")
        return work

    graph = Graph("flow", Work)
    graph.add(plan, then="code")
    graph.add(code, then=check)
    graph.add(check, route=lambda work: {3: code, 5: "plan"}.get(len(work.visited), END))
    result = await run_app(App("app", graph, outputs=[Work]))
    visited = ["plan", "code", "check", "code", "check", "plan", "code", "check"]
    assert (result.status, result.steps, result.tokens) == ("done", 8, 15)
    assert result.outputs == [Work(visited=visited)] == [result.one(Work)]


async def test_long_graph_shares_one_agent_except_nodes_with_options_and_fits_default_limits():
    graph = Graph("flow", Work, retries=2)
    for index in range(12):
        options = {"timeout": 7} if index == 4 else {}
        graph.add(create_node(f"n{index}"), then=f"n{index + 1}" if index < 11 else END, **options)
    app = App("app", graph, outputs=[Work])
    assert [(agent.name, agent.timeout, agent.retries) for agent in app.spec.agents] == [
        ("flow", None, 2),
        ("flow-n4", 7, 2),
    ]
    assert (await run_app(app)).output.visited == [f"n{index}" for index in range(12)]


def build_chain(name, length, **options):
    graph = Graph(name, Work, **options)
    for index in range(1, length + 1):
        graph.add(create_node(f"n{index}"), then=f"n{index + 1}" if index < length else END)
    return graph


@pytest.mark.parametrize("lengths", [(10,), (5, 5, 5)])
async def test_hop_limit_covers_agents_before_and_after_graphs(lengths):
    class Before(Agent):
        @on
        async def start_graph(self, lookup: Lookup) -> Work:
            return Work()

    class After(Agent):
        @on(f"g{len(lengths) - 1}.done")
        async def handle_result(self, work: Work) -> LookupResult:
            return LookupResult()

    graphs = [
        build_chain(f"g{index}", length, on=f"g{index - 1}.done" if index else None)
        for index, length in enumerate(lengths)
    ]
    result = await run_app(App("app", Before, *graphs, After, outputs=[LookupResult]), Lookup())
    assert (result.status, result.steps) == ("done", sum(lengths) + 2)


async def test_endless_small_graph_gets_default_hop_limit():
    result = await run_app(build_app_with_fallback(code, then=code))
    assert result.outputs == [Work(visited=["plan"] + ["code"] * 9, note="hops in code")]


async def test_a_crash_repeats_only_the_node_that_was_running():
    calls, never_set = [], asyncio.Event()

    async def first_node(work):
        calls.append("first")
        return work

    async def second_node(work, ctx):
        calls.append("second")
        if ctx.attempt == 1:
            await never_set.wait()
        return work

    graph = Graph("flow", Work)
    graph.add(first_node, then=second_node)
    graph.add(second_node)
    async with testing.start(App("app", graph, outputs=[Work])) as system:
        run = await system.publish(Work())
        await wait_until(lambda: "second" in calls)
        await system.crash("flow")
        assert (await run.result()).status == "done"
    assert calls == ["first", "second", "second"]


async def test_fallback_receives_message_from_before_the_failed_node():
    async def raise_error(work):
        work.visited.append("half done")
        raise KeyError("oops")

    result = await run_app(build_app_with_fallback(raise_error))
    assert (result.status, result.outputs) == ("degraded", [Work(visited=["plan"], note="error in raise_error")])
    assert [(error.topic, "oops" in error.detail) for error in result.errors] == [("flow.raise_error", True)]


async def test_the_hop_limit_reaches_the_fallback():
    result = await run_app(build_app_with_fallback(code, then=code, limits=Limits(max_hops=15)))
    assert result.outputs == [Work(visited=["plan"] + ["code"] * 14, note="hops in code")]


async def test_a_loop_reaches_the_fallback():
    def identity(work):
        return work

    result = await run_app(build_app_with_fallback(identity, then=identity))
    assert (result.steps, result.outputs) == (4, [Work(visited=["plan"], note="loop in identity")])


async def test_a_timeout_reaches_the_fallback():
    started = asyncio.Event()

    async def hang(work):
        started.set()
        await asyncio.Event().wait()

    async with testing.start(build_app_with_fallback(hang, timeout=20)) as system:
        run = await system.publish(Work())
        await started.wait()
        await system.advance(20)
        result = await run.result()
    assert result.outputs == [Work(visited=["plan"], note="timeout in hang")]


async def test_failed_ask_and_exhausted_token_budget_reach_the_fallback():
    class Library(Agent):
        @on
        async def look_up(self, lookup: Lookup, ctx: Context) -> LookupResult:
            await ctx.reserve(500)
            raise OSError("closed")

    async def research(work, ctx):
        await ctx.ask(Lookup(), LookupResult)

    result = await run_app(build_app_with_fallback(research, Library))
    assert (result.status, result.output.note) == ("degraded", "error in research")
    result = await run_app(build_app_with_fallback(research, Library, limits=Limits(max_tokens=100)))
    assert (result.status, result.output) == ("degraded", Work(visited=["plan"], note="tokens in research"))


class MixedValues(Message, topic="graph_mixed_values"):
    data: bytes
    when: datetime
    amount: Decimal
    tags: set[tuple[int, str]]
    ratio: float
    big: int


async def test_fallback_receives_entry_node_name_and_unchanged_values():
    def entry_node(values):
        raise ValueError

    graph, failed_nodes = Graph("flow", MixedValues), []
    graph.add(entry_node)
    graph.fallback(lambda values, failure: failed_nodes.append(failure.agent) or values)
    when = datetime(2026, 1, 1, 12, tzinfo=ZoneInfo("Europe/Berlin"))
    values = MixedValues(
        data=b"\xff\0", when=when, amount=Decimal("1.10"), tags={(1, "é")}, ratio=-math.inf, big=10**40
    )
    output = (await run_app(App("app", graph, outputs=[MixedValues]), values)).output
    assert (failed_nodes, repr(output)) == (["entry_node"], repr(values))


@pytest.mark.parametrize("fallback", [lambda work, failure: 1 / 0, lambda work, failure: None])
async def test_fallback_that_raises_or_returns_none_runs_once_without_output(fallback):
    graph = Graph("flow", Work)
    graph.add(lambda work: None, name="return_none")
    graph.fallback(fallback)
    result = await run_app(App("app", graph, outputs=[Work]))
    assert (result.status, result.steps, result.outputs) == ("failed", 2, [])
    assert "The node 'return_none' returned None. Return the Work." in result.errors[0].detail


async def test_fallback_ignores_failures_of_other_agents():
    class OtherAgent(Agent):
        @on
        async def handle_work(self, work: Work) -> None:
            raise ValueError

    result = await run_app(build_app_with_fallback(code, OtherAgent))
    assert (result.status, result.outputs) == ("failed", [Work(visited=["plan", "code"])])


async def test_route_to_unknown_node_fails_run_with_suggestion():
    graph = Graph("flow", Work)
    graph.add(plan, route=lambda work: "codee")
    graph.add(code)
    with pytest.raises(
        RunFailed, match=r"route of 'plan' returned 'codee', which is not a node .* Did you mean 'code'\?"
    ):
        (await run_app(App("app", graph, outputs=[Work]))).check()


async def test_a_route_may_use_a_variable_that_is_set_after_the_app_is_built():
    graph = Graph("flow", Work)
    graph.add(code, route=lambda work: code if len(work.visited) < repeat_count else END)
    app = App("app", graph, outputs=[Work])
    repeat_count = 3
    assert (await run_app(app)).output.visited == ["code"] * 3


async def test_human_node_receives_and_answers_the_graph_message(tmp_path):
    graph = Graph("flow", Work)
    graph.add(code, then="check")
    graph.human("check", route=lambda work: "sign_off" if work.approved else code)
    graph.human("sign_off", then=END)
    app = App("app", graph, outputs=[Work])
    async with testing.start(app, journal=tmp_path) as system:
        run_id = (await system.publish(Work())).id
        await system.settle()
    async with testing.start(app, journal=tmp_path) as system:
        for approved, visited in ((False, ["code"]), (True, ["code", "code"]), (True, ["code", "code"])):
            await system.settle()
            (request,) = await system.requests(Work)
            assert await system.requests() == [request]
            assert request.message.visited == visited
            with pytest.raises(TypeError, match="takes 'graph_work' as its answer"):
                await system.answer(request.id, LookupResult())
            await system.answer(request.id, Work(visited=visited, approved=approved))
        result = await (await system.get(run_id)).result()
    assert (result.steps, result.outputs) == (4, [Work(visited=["code", "code"], approved=True)])


async def test_expiry_of_human_entry_node_reaches_the_fallback():
    graph = Graph("flow", Work)
    graph.human("triage", then=code, timeout=60)
    graph.add(code)
    graph.fallback(record_failure)
    async with testing.start(App("app", graph, outputs=[Work])) as system:
        run = await system.publish(Work())
        await system.advance(61)
        assert (await run.result()).outputs == [Work(note="expired in triage")]


async def test_connected_client_decodes_result_as_graph_message_type():
    app = App("app", build_single_node_graph("flow", plan), outputs=[Work])
    async with testing.start(app) as owner, open_system(System(owner._deployment, None, Clock())) as connected:
        result = await connected.run(Work())
        assert (await status(connected))["entries"] == ["graph_work"]
    assert result.output == result.one(Work) == Work(visited=["plan"])


def build_single_node_graph(name, node, **options):
    graph = Graph(name, Work, **options)
    graph.add(node)
    return graph


async def test_two_graphs_of_one_type_need_different_start_patterns():
    with pytest.raises(WiringError, match=r"would start both 'a' and 'b'.*on=\"a.done\""):
        App("app", build_single_node_graph("a", plan), build_single_node_graph("b", code), outputs=[Work])
    result = await run_app(
        App("app", build_single_node_graph("a", plan), build_single_node_graph("b", code, on="a.done"), outputs=[Work])
    )
    assert [work.visited for work in result.outputs] == [["plan"], ["plan", "code"]]


async def test_an_agent_can_ask_a_graph():
    class Planned(Work, topic="asked.done"):
        pass

    class Requester(Agent):
        @on
        async def ask_graph(self, lookup: Lookup, ctx: Context) -> LookupResult:
            assert (await ctx.ask(Work(), Planned)).visited == ["plan"]
            return LookupResult()

    assert (
        await run_app(App("app", Requester, build_single_node_graph("asked", plan), outputs=[LookupResult]), Lookup())
    ).outputs == [LookupResult()]


@pytest.mark.parametrize(
    ("build", "error"),
    [
        (lambda graph: None, "has no node"),
        (lambda graph: graph.add(plan, then="nowhere"), "then= of 'plan' is 'nowhere', which is not a node"),
        (lambda graph: graph.add(plan, then=code), "then= of 'plan' is code, which is not a node"),
        (lambda graph: (graph.add(plan), graph.add(code)), "No edge of the graph 'flow' leads to 'code'"),
        (lambda graph: (graph.add(plan), graph.add(plan)), "'plan' is taken"),
        (lambda graph: graph.add(plan, name="done"), "'done' is taken"),
        (lambda graph: (graph.add(plan, then=plan), graph.add(plan, name="again")), "the nodes plan and again"),
        (lambda graph: graph.add(lambda work: work), "has no name"),
        (lambda graph: graph.add(record_failure), r"must take \(work\) or \(work, ctx: Context\)"),
        (lambda graph: graph.add(Agent), "not a function"),
        (lambda graph: graph.add(plan, then=END, route=len), "both then= and route="),
        (lambda graph: graph.add(plan, route="code"), "must be a sync function"),
        (lambda graph: graph.fallback(plan), r"must take \(work, failure\)"),
        (lambda graph: graph.add(plan), r"has no handler. Add outputs=\[Work\]"),
    ],
)
def test_invalid_graph_is_rejected_before_start(build, error):
    graph = Graph("flow", Work)
    with pytest.raises(WiringError, match=error):
        build(graph)
        App("app", graph, outputs=[Failure.__topic__])


def test_graph_renders_mermaid_and_appears_in_app_diagram():
    graph = Graph("flow", Work)
    graph.add(code, then=review)
    graph.add(review, route=lambda work: "check" if work.approved else code)
    graph.human("check")
    graph.fallback(record_failure)
    assert [line.strip() for line in graph.mermaid().splitlines()] == [
        "flowchart TD",
        'start(["graph_work"]) --> n0',
        'done(["END"])',
        'n0["code"]',
        'n1["review"]',
        'n2{{"check"}}',
        "n0 --> n1",
        "n1 -.-> n0",
        "n1 -.-> n2",
        "n2 --> done",
        'fallback[/"record_failure"/] --> done',
    ]
    diagram = App("app", graph, outputs=[Work]).mermaid()
    assert all(text in diagram for text in ('"flow.review"', '{{"flow-check"}}', '"flow.done"'))
