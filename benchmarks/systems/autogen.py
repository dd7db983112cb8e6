"""AutoGen Core: routed agents on topics. No data survives a crash."""

import asyncio
import contextlib
from pathlib import Path

from autogen_core import (
    AgentId,
    MessageContext,
    RoutedAgent,
    SingleThreadedAgentRuntime,
    TopicId,
    TypePrefixSubscription,
    TypeSubscription,
    message_handler,
    try_get_known_serializers_for_type,
)
from pydantic import BaseModel

from harness import ReplyTracker, SystemUnderTest
from servers import find_free_port
from texts import derive_text
from workloads import ASK_DEPTH, BRANCH_COUNT, PATTERN_COUNT, SUBSCRIBER_COUNT, Entry, Workload, append_exchange


class Job(BaseModel):
    id: int
    n: int
    text: str


class Forwarder(RoutedAgent):
    def __init__(self, output_topic: str, wait_seconds: float = 0, increment: int = 1) -> None:
        super().__init__("forwards a job")
        self.output_topic, self.wait_seconds, self.increment = (
            TopicId(output_topic, self.id.key),
            wait_seconds,
            increment,
        )

    @message_handler
    async def handle_job(self, message: Job, ctx: MessageContext) -> None:
        if self.wait_seconds:
            await asyncio.sleep(self.wait_seconds)
        await self.publish_message(
            Job(id=message.id, n=message.n + self.increment, text=message.text), self.output_topic
        )


class TurnCounter(RoutedAgent):
    def __init__(self, output_topic: str) -> None:
        super().__init__("counts its turns in a session")
        self.output_topic, self.count = TopicId(output_topic, self.id.key), 0

    @message_handler
    async def handle_job(self, message: Job, ctx: MessageContext) -> None:
        self.count += 1
        await self.publish_message(Job(id=message.id, n=message.n + self.count, text=message.text), self.output_topic)


class Writer(RoutedAgent):
    def __init__(self, output_topic: str) -> None:
        super().__init__("writes a new text")
        self.output_topic = TopicId(output_topic, self.id.key)

    @message_handler
    async def handle_job(self, message: Job, ctx: MessageContext) -> None:
        job = Job(id=message.id, n=message.n + len(message.text), text=derive_text(message.text))
        await self.publish_message(job, self.output_topic)


class Chat(RoutedAgent):
    def __init__(self) -> None:
        super().__init__("keeps a conversation")
        self.entries: list[Entry] = []

    @message_handler
    async def reply(self, message: Job, ctx: MessageContext) -> Job:
        return Job(id=0, n=append_exchange(self.entries, message.text), text=self.entries[-1].content)


class Asker(RoutedAgent):
    def __init__(self, next_agent: str | None) -> None:
        super().__init__("asks the next agent")
        self.next_agent = next_agent and AgentId(next_agent, "default")

    @message_handler
    async def handle_job(self, message: Job, ctx: MessageContext) -> Job:
        reply = await self.send_message(message, self.next_agent) if self.next_agent else message
        return Job(id=0, n=reply.n + 1, text=message.text)


class Splitter(RoutedAgent):
    @message_handler
    async def split(self, message: Job, ctx: MessageContext) -> None:
        for index in range(BRANCH_COUNT):
            await self.publish_message(
                Job(id=message.id, n=message.n + index, text=message.text), TopicId("t1", "default")
            )


class ResultCollector(RoutedAgent):
    """Passes results to the caller. Its calls do not count as turns."""

    def __init__(self, reply_tracker: ReplyTracker) -> None:
        super().__init__("collects results")
        self.replies = reply_tracker

    @message_handler
    async def collect_result(self, message: Job, ctx: MessageContext) -> None:
        self.replies.record_reply(message.id, message.n)


def _list_agents(workload: Workload):
    """Return each agent's class, arguments and topic."""
    stages = [
        (f"t{index}", f"t{index + 1}" if index + 1 < workload.turns else "done") for index in range(workload.turns)
    ]
    return {
        "pipeline": lambda: [
            (Forwarder, (output_topic, workload.wait_seconds), topic) for topic, output_topic in stages
        ],
        "state": lambda: [(TurnCounter, (output_topic,), topic) for topic, output_topic in stages],
        "documents": lambda: [(Writer, (output_topic,), topic) for topic, output_topic in stages],
        "broadcast": lambda: [(Forwarder, ("done", 0, 0), "t0")] * SUBSCRIBER_COUNT,
        "fanout": lambda: [(Splitter, ("splits",), "t0"), (Forwarder, ("done", 0, 0), "t1")],
        "asks": lambda: [
            (Asker, (f"a{index + 1}" if index < ASK_DEPTH else None,), None) for index in range(ASK_DEPTH + 1)
        ],
        "patterns": lambda: [(Forwarder, ("done",), None)],
        "conversation": lambda: [(Chat, (), None)],
    }[workload.shape]()


async def _register_agents(runtime, workload: Workload) -> SystemUnderTest:
    reply_tracker, texts = ReplyTracker(), workload.iterate_texts()
    runtime.add_message_serializer(try_get_known_serializers_for_type(Job))
    for index, (agent_type, arguments, topic) in enumerate(
        [*_list_agents(workload), (ResultCollector, (reply_tracker,), "done")]
    ):
        await agent_type.register(
            runtime, f"a{index}", lambda agent_type=agent_type, arguments=arguments: agent_type(*arguments)
        )
        if topic:
            await runtime.add_subscription(TypeSubscription(topic, f"a{index}"))
    for index in range(PATTERN_COUNT if workload.shape == "patterns" else 0):
        await runtime.add_subscription(TypePrefixSubscription(f"tenant{index}.", "a0"))
    reply_count = {"broadcast": SUBSCRIBER_COUNT, "fanout": BRANCH_COUNT}.get(workload.shape, 1)
    is_stateful = workload.shape == "state"

    async def run_publish(session: str, n: int) -> int:
        run_id, answer = reply_tracker.register_run(reply_count)
        topic = f"tenant{hash((session, n)) % PATTERN_COUNT}.eu.job" if workload.shape == "patterns" else "t0"
        job = Job(id=run_id, n=0 if is_stateful else n, text=next(texts))
        await runtime.publish_message(job, TopicId(topic, session if is_stateful else "default"))
        return await answer

    async def run_ask(session: str, n: int) -> int:
        return (await runtime.send_message(Job(id=0, n=n, text=next(texts)), AgentId("a0", "default"))).n

    async def run_chat(session: str, n: int) -> int:
        return (await runtime.send_message(Job(id=0, n=n, text=next(texts)), AgentId("a0", session))).n

    return SystemUnderTest({"asks": run_ask, "conversation": run_chat}.get(workload.shape, run_publish))


@contextlib.asynccontextmanager
async def start_in_process(workload: Workload, directory: Path):
    runtime = SingleThreadedAgentRuntime()
    system_under_test = await _register_agents(runtime, workload)
    runtime.start()
    yield system_under_test
    await runtime.stop_when_idle()


@contextlib.asynccontextmanager
async def start_with_grpc(workload: Workload, directory: Path):
    """The host and one worker share a process."""
    from autogen_ext.runtimes.grpc import GrpcWorkerAgentRuntime, GrpcWorkerAgentRuntimeHost

    address = f"127.0.0.1:{find_free_port()}"
    host = GrpcWorkerAgentRuntimeHost(address=address)
    host.start()
    worker = GrpcWorkerAgentRuntime(host_address=address)
    await worker.start()
    system_under_test = await _register_agents(worker, workload)
    system_under_test.max_in_flight = 256
    yield system_under_test
    await worker.stop()
    await host.stop(grace=0)
