"""The workloads as raybus apps. Each takes a `Job`, and the `n` fields of its outputs add up to the answer."""

import asyncio
import itertools
import types

from raybus import Agent, App, Context, Event, Message, State, on
from texts import derive_text
from workloads import (
    ASK_DEPTH,
    BRANCH_COUNT,
    LOOP_ITERATIONS,
    PATTERN_COUNT,
    SUBSCRIBER_COUNT,
    Entry,
    Workload,
    append_exchange,
    build_pipeline_workload,
)


class Job(Message):
    n: int
    text: str


class Done(Job):
    pass


class TurnCounter(State):
    count: int = 0


class Conversation(State):
    entries: list[Entry] = []


def build_stage_types(agent_count: int) -> list[tuple[type[Job], type[Job]]]:
    """Return the input type and the output type of each agent in a pipeline."""
    message_types = [Job, *(types.new_class(f"Stage{index}", (Job,)) for index in range(1, agent_count)), Done]
    return list(itertools.pairwise(message_types))


def build_forwarding_agent(input_type, output_type, wait_seconds):
    class Forwarder(Agent):
        @on
        async def work(self, job: input_type) -> output_type:
            if wait_seconds:
                await asyncio.sleep(wait_seconds)
            return output_type(n=job.n + 1, text=job.text)

    return Forwarder.options(concurrency=10_000) if wait_seconds else Forwarder.options()


def build_sync_agent(input_type, output_type, wait_seconds):
    class Forwarder(Agent):
        @on
        def work(self, job: input_type) -> output_type:
            return output_type(n=job.n + 1, text=job.text)

    return Forwarder.options()


def build_counting_agent(input_type, output_type, wait_seconds):
    class Counter(Agent):
        @on
        async def work(self, job: input_type, counter: TurnCounter) -> output_type:
            counter.count += 1
            return output_type(n=job.n + counter.count, text=job.text)

    return Counter.options()


def build_writing_agent(input_type, output_type, wait_seconds):
    class Writer(Agent):
        @on
        async def work(self, job: input_type) -> output_type:
            return output_type(n=job.n + len(job.text), text=derive_text(job.text))

    return Writer.options()


def build_step_agent(input_type, output_type, wait_seconds):
    async def add(n: int) -> int:
        return n + 1

    class StepRunner(Agent):
        @on
        async def work(self, job: input_type, ctx: Context) -> output_type:
            return output_type(n=await ctx.step("add", add, job.n), text=job.text)

    return StepRunner.options()


def build_pipeline(workload: Workload, build_agent=build_forwarding_agent, replica_count: int = 1):
    return [
        build_agent(input_type, output_type, workload.wait_seconds).options(
            name=f"agent{index}", replicas=replica_count
        )
        for index, (input_type, output_type) in enumerate(build_stage_types(workload.turns))
    ]


def build_broadcast(workload):
    class Subscriber(Agent):
        @on
        async def echo(self, job: Job) -> Done:
            return Done(n=job.n, text="")

    return [Subscriber.options(name=f"agent{index}") for index in range(SUBSCRIBER_COUNT)]


def build_fanout(workload, branch_count=BRANCH_COUNT):
    (_, part_type), (_, result_type), _ = build_stage_types(3)

    class Split(Agent):
        @on
        async def split(self, job: Job) -> list[part_type]:
            return [part_type(n=job.n + index - 1, text=job.text) for index in range(branch_count)]

    class Sum(Agent):
        @on
        async def sum_parts(self, parts: list[result_type]) -> Done:
            return Done(n=sum(part.n for part in parts), text="")

    return [Split, build_forwarding_agent(part_type, result_type, 0), Sum]


def build_asks(workload):
    def build_asking_agent(input_type, request_type):
        class Ask(Agent):
            @on
            async def work(self, job: input_type, ctx: Context) -> Done:
                return Done(n=(await ctx.ask(request_type(n=job.n, text=job.text), Done)).n + 1, text=job.text)

        return Ask.options(name=input_type.__topic__)

    *outer_stages, last_stage = build_stage_types(ASK_DEPTH + 1)
    return [*(build_asking_agent(*pair) for pair in outer_stages), build_forwarding_agent(*last_stage, 0)]


class LoopState(Job):
    turns: int = 0


def build_loop(workload):
    from raybus import END, Graph

    def build_node(name):
        async def step(state: LoopState) -> LoopState:
            return LoopState(n=state.n + 1, text=state.text, turns=state.turns + 1)

        step.__name__ = name
        return step

    plan, code, review = map(build_node, ("plan", "code", "review"))
    graph = Graph("loop", LoopState)
    graph.add(plan, then=code)
    graph.add(code, then=review)
    graph.add(review, route=lambda state: END if state.turns == 3 * LOOP_ITERATIONS else plan)
    return [graph]


def build_patterns(workload):
    class Match(Agent):
        @on(*(f"tenant{index}.*.job" for index in range(PATTERN_COUNT)))
        async def work(self, job: Job) -> Done:
            return Done(n=job.n + 1, text=job.text)

    return [Match]


def build_conversation(workload):
    class Chat(Agent):
        @on
        async def reply(self, job: Job, history: Conversation) -> Done:
            return Done(n=append_exchange(history.entries, job.text), text=history.entries[-1].content)

    return [Chat]


AGENT_BUILDERS = {
    "pipeline": build_pipeline,
    "state": lambda workload: build_pipeline(workload, build_counting_agent),
    "documents": lambda workload: build_pipeline(workload, build_writing_agent),
    "broadcast": build_broadcast,
    "fanout": build_fanout,
    "asks": build_asks,
    "loop": build_loop,
    "patterns": build_patterns,
    "conversation": build_conversation,
}


def build_app(workload: Workload, children=None, **options) -> App:
    children = children or AGENT_BUILDERS[workload.shape](workload)
    return App("bench", *children, outputs=[LoopState if workload.shape == "loop" else Done], **options)


def build_default_app() -> App:
    return build_app(build_pipeline_workload())


def build_run_function(system, workload: Workload):
    """Return the function that executes one run of `workload` on `system`."""
    texts, run = workload.iterate_texts(), system.run

    async def run_stateless(session: str, n: int) -> int:
        return (await run(Job(n=n, text=next(texts)))).output.n

    async def run_stateful(session: str, n: int) -> int:
        return (await run(Job(n=0, text=next(texts)), session)).output.n

    async def run_broadcast(session: str, n: int) -> int:
        return sum(output.n for output in (await run(Job(n=n, text=next(texts)))).outputs)

    async def run_loop(session: str, n: int) -> int:
        return (await run(LoopState(n=n, text=next(texts)))).output.n

    async def run_patterns(session: str, n: int) -> int:
        topic = f"tenant{hash((session, n)) % PATTERN_COUNT}.eu.job"
        return (await run(Event(topic=topic, payload={"n": n, "text": next(texts)}))).output.n

    by_shape = {
        "state": run_stateful,
        "broadcast": run_broadcast,
        "loop": run_loop,
        "patterns": run_patterns,
        "conversation": run_stateful,
    }
    return by_shape.get(workload.shape, run_stateless)
