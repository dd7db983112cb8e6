"""The simulated app. Its agents execute the scripts of the scenario's nodes."""

import asyncio
import contextlib
import functools
import json
from types import SimpleNamespace

from raybus import (
    Agent,
    App,
    Blob,
    Context,
    Event,
    Failed,
    Failure,
    Human,
    Limits,
    Message,
    Rate,
    RunEnded,
    State,
    Supervisor,
    on,
)
from tests.simulation.batches import BATCH_AGENTS, MAX_BATCH_SIZE
from tests.simulation.payments import SCRIPTED_ERROR, run_program
from tests.simulation.scenario import HUMAN_TIMEOUT_SECONDS, MAX_BYTES, RATE

MAX_HOPS = 24
TURN_TIMEOUT_SECONDS = 6
TOKENS_PER_CALL = 10


class NodeMessage(Message, topic="sim.note"):
    node: int
    round_index: int = 0
    index: int = 0
    memo: str = ""
    attachment: Blob | None = None


def _define_message_type(topic):
    return type(NodeMessage)(
        topic.title().replace(".", ""), (NodeMessage,), {"__module__": __name__}, topic=f"sim.{topic}"
    )


JOB_TYPES = {
    name: _define_message_type(f"job.{name}")
    for name in ("stateless", "bounded", "lossy", "left", "right", "peek", "cashier", *BATCH_AGENTS)
}
JOIN_INPUT_TYPES = {name: _define_message_type(name) for name in ("west", "east", "item", "head", "part", "draft")}
StatelessJob, BoundedJob, LossyJob, LeftJob, RightJob, PeekJob, CashierJob, MapperJob, ReducerJob = JOB_TYPES.values()
West, East, Item, Head, Part, Draft = JOIN_INPUT_TYPES.values()
Reply, Approval, Decision = map(_define_message_type, ("reply", "approval", "decision"))


class Out(Message, topic="sim.out"):
    node: int
    label: str


class EventLog(State):
    events: list[str] = []
    padding: str = ""
    last_event: Blob | None = None


def make_job_message(node, round_index=0):
    fields = {"attachment": Blob.from_bytes(b"%d" % (node.id % 3))} if node.has_blob else {}
    return JOB_TYPES[node.agent](node=node.id, round_index=round_index, memo=node.memo, **fields)


async def check_state_blob(simulator, event_log):
    if simulator.scenario.has_blobs and event_log.events:
        content = await event_log.last_event.read_bytes()
        simulator.require(content.decode() == event_log.events[-1], "a state has the wrong blob:", content)


class ScriptedAgent(Agent):
    def __init__(self, simulator):
        self.simulator = simulator

    async def run_script(self, node, ctx, round_index=0):
        self.simulator.check_idempotency_key(ctx, node, round_index)
        for operation, *arguments in node.script:
            self.simulator.covered_features.add(f"turn: {operation}")
            await getattr(self, f"_execute_{operation}")(node, ctx, round_index, *arguments)

    async def _execute_output(self, node, ctx, round_index, label):
        ctx.publish(Out(node=node.id, label=label))

    async def _execute_reply(self, node, ctx, round_index):
        if not (node.job.program and node.job.program.is_silent) or ctx.run in self.simulator.fixed_run_ids:
            ctx.publish(Reply(node=node.id))

    async def _execute_pay(self, node, ctx, round_index):
        async def request_approval(item, memo):
            return (await ctx.ask(Approval(node=node.id, round_index=item or 0, memo=memo), Decision)).memo

        receipts = await run_program(node.job.program, ctx, self.simulator.providers[node.id], request_approval)
        ctx.publish(Out(node=node.id, label=json.dumps(receipts, sort_keys=True)))

    async def _execute_delegate(self, node, ctx, round_index, continuation):
        """Do nothing: a join that this turn has started publishes the reply."""

    async def _execute_sleep(self, node, ctx, round_index, seconds):
        await asyncio.sleep(seconds)

    async def _execute_stream(self, node, ctx, round_index, label):
        ctx.stream(label)

    async def _execute_send(self, node, ctx, round_index, child, _):
        ctx.publish(make_job_message(child))

    async def _execute_send_delayed(self, node, ctx, round_index, child, delay):
        ctx.publish(make_job_message(child), delay=delay)

    async def _execute_spawn(self, node, ctx, round_index, child, session, delay):
        ctx.publish(make_job_message(child), session=session, delay=delay)

    async def _execute_ask(self, node, ctx, round_index, child, should_catch):
        with contextlib.suppress(*[Failed] * should_catch):
            self._check_reply(child, await ctx.ask(make_job_message(child), Reply))

    async def _execute_gather(self, node, ctx, round_index, children, return_exceptions):
        replies = await ctx.gather(map(make_job_message, children), Reply, return_exceptions=return_exceptions)
        for child, reply in zip(children, replies, strict=True):
            if not isinstance(reply, Failed):
                self._check_reply(child, reply)

    def _check_reply(self, asked_node, reply):
        while not asked_node.has_operation("reply"):
            asked_node = asked_node.script[-1][1]
        self.simulator.require(
            reply.node == asked_node.id, "an ask received another ask's reply:", asked_node.id, reply
        )

    async def _execute_ask_with_timeout(self, node, ctx, round_index, child, seconds):
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await ctx.ask(make_job_message(child), Reply)

    async def _execute_ask_human(self, node, ctx, round_index, seconds):
        await ctx.ask(Approval(node=node.id, index=int(seconds * 100)), Decision)

    async def _execute_ask_human_unanswered(self, node, ctx, round_index):
        await ctx.ask(Approval(node=node.id, index=-1), Decision)

    async def _execute_step(self, node, ctx, round_index, label):
        async def run_step() -> str:
            self.simulator.check_idempotency_key(ctx, node, label)
            await asyncio.sleep(0.02)
            ctx.spend(TOKENS_PER_CALL)
            return label

        await ctx.reserve(TOKENS_PER_CALL)
        self.simulator.require(
            await ctx.step(label, run_step) == label, "a step returned another step's result:", label
        )

    async def _execute_once(self, node, ctx, round_index, label):
        async def charge() -> None:
            self.simulator.require(
                (ctx.run, label) not in self.simulator.started_once_calls,
                "a ctx.once effect started twice:",
                ctx.run,
                label,
            )
            self.simulator.started_once_calls.add((ctx.run, label))
            await asyncio.sleep(0.02)

        await ctx.once(label, charge)

    async def _execute_spend(self, node, ctx, round_index, _):
        await ctx.reserve(TOKENS_PER_CALL)
        await asyncio.sleep(0.01)
        ctx.spend(TOKENS_PER_CALL)

    async def _execute_throttle(self, node, ctx, round_index, _):
        await ctx.throttle("api")
        self.simulator.throttle_times.append(self.simulator.loop.time())

    async def _execute_join(self, node, ctx, round_index, join_kind, continuation, producers):
        self.simulator.covered_features.add(f"join: {join_kind}")
        if round_index:
            self.simulator.covered_features.add("join: in a loop")
        for producer in producers:
            ctx.publish(make_job_message(producer, round_index))
        if join_kind == "shared":
            ctx.publish(Head(node=continuation.id))
        elif join_kind == "human":
            ctx.publish(Approval(node=continuation.id, round_index=round_index, index=5))

    async def _execute_send_join_input(self, node, ctx, round_index, topic, continuation, index):
        ctx.publish(JOIN_INPUT_TYPES[topic](node=continuation.id, round_index=round_index, index=index))

    async def _execute_fail(self, node, ctx, round_index):
        if ctx.run not in self.simulator.fixed_run_ids:
            raise RuntimeError(SCRIPTED_ERROR)

    async def _execute_flaky(self, node, ctx, round_index):
        if node.agent == "bounded" and ctx.attempt < 3:
            raise RuntimeError(SCRIPTED_ERROR)

    async def _execute_hang(self, node, ctx, round_index):
        await asyncio.sleep(TURN_TIMEOUT_SECONDS + 1)
        self.simulator.require(False, "a turn exceeded its timeout:", node.id)

    async def _execute_poison(self, node, ctx, round_index):
        self.simulator.crash_replica_of(self)
        await asyncio.Event().wait()

    async def _execute_send_oversized(self, node, ctx, round_index):
        ctx.publish(Out(node=node.id, label="x" * MAX_BYTES))

    async def _execute_send_unrouted(self, node, ctx, round_index):
        ctx.publish(Event(topic="sim.nowhere", payload={"node": node.id}))

    async def _execute_repeat_message(self, node, ctx, round_index):
        ctx.publish(make_job_message(node))

    async def _execute_exceed_hops(self, node, ctx, round_index):
        ctx.publish(make_job_message(node, round_index + 1))

    async def handle_job(self, job, ctx, event_log=None):
        self.simulator.require(job.memo == self.simulator.scenario.nodes[job.node].memo, "a message is wrong:", job)
        if job.attachment is not None:
            self.simulator.covered_features.add("blob: read")
            content = await job.attachment.read_bytes()
            self.simulator.require(content == b"%d" % (job.node % 3), "a message has the wrong blob:", content)
        if event_log is not None:
            await self._append_event(event_log, ctx.event)
        await self.run_script(self.simulator.scenario.nodes[job.node], ctx, job.round_index)

    async def handle_batch(self, events, event_log=None):
        """Run each event's script on a substitute for `Context`. Some errors are raised, and some are returned."""
        results = []
        for event in events:
            node, messages = self.simulator.scenario.nodes[event.payload["node"]], []
            if event_log is not None:
                await self._append_event(event_log, event)
            ctx = SimpleNamespace(run=event.run, event=event, key=event.id, publish=messages.append)
            try:
                await self.run_script(node, ctx, event.payload.get("round_index", 0))
                results.append(messages)
            except RuntimeError as error:
                if node.id % 2:
                    raise
                results.append(error)
        return results

    async def _append_event(self, event_log, event):
        if self.simulator.scenario.has_blobs:
            await check_state_blob(self.simulator, event_log)
            event_log.last_event = Blob.from_bytes(event.id.encode())
        event_log.events.append(event.id)
        # It is rewritten every third turn, so that the deltas outweigh the state.
        event_log.padding = str(len(event_log.events) // 3 % 10) * self.simulator.scenario.state_padding_bytes


class Stateless(ScriptedAgent):
    @on
    async def work(self, job: StatelessJob, ctx: Context) -> None:
        await self.handle_job(job, ctx)


class Bounded(ScriptedAgent):
    @on
    async def work(self, job: BoundedJob, ctx: Context) -> None:
        await self.handle_job(job, ctx)


class Lossy(ScriptedAgent):
    @on
    async def work(self, job: LossyJob, ctx: Context) -> None:
        await self.handle_job(job, ctx)


class Left(ScriptedAgent):
    @on
    async def work(self, job: LeftJob, ctx: Context, event_log: EventLog) -> None:
        await self.handle_job(job, ctx, event_log)

    @on
    async def peek(self, job: PeekJob, ctx: Context) -> None:
        await self.handle_job(job, ctx)


class Right(ScriptedAgent):
    @on
    async def work(self, job: RightJob, ctx: Context, event_log: EventLog) -> None:
        await self.handle_job(job, ctx, event_log)


class Cashier(ScriptedAgent):
    @on
    async def work(self, job: CashierJob, ctx: Context) -> None:
        await self.handle_job(job, ctx)


class Mapper(ScriptedAgent):
    @on(MapperJob.__topic__, max_batch_size=MAX_BATCH_SIZE)
    async def work(self, events: list[Event]) -> list[list[Message] | RuntimeError]:
        return await self.handle_batch(events)


class Reducer(ScriptedAgent):
    @on(ReducerJob.__topic__, max_batch_size=MAX_BATCH_SIZE)
    async def work(self, events: list[Event], event_log: EventLog) -> list[list[Message] | RuntimeError]:
        return await self.handle_batch(events, event_log)


class Joiner(ScriptedAgent):
    @on
    async def pair(self, ctx: Context, west: West, east: East | None = None) -> None:
        if east and east.node != west.node:  # A shared `West` joins another node's `East`, and its script has run.
            ctx.publish(Out(node=west.node, label=f"{west.node} shared with {east.node}"))
            return
        await self._continue_after_join(ctx, [west, east] if east else [west])

    @on
    async def collect(self, ctx: Context, items: list[Item]) -> None:
        await self._continue_after_join(ctx, items)

    @on
    async def share(self, ctx: Context, head: Head, part: Part) -> None:
        await self._continue_after_join(ctx, [part])

    @on
    async def sign(self, ctx: Context, draft: Draft, decision: Decision) -> None:
        await self._continue_after_join(ctx, [draft])

    async def _continue_after_join(self, ctx, parts):
        first_input = parts[0]
        node, indexes = self.simulator.scenario.nodes[first_input.node], ",".join(str(part.index) for part in parts)
        ctx.publish(Out(node=node.id, label=f"{node.id} round {first_input.round_index}: {indexes}"))
        if first_input.round_index + 1 < node.round_count:
            await self._execute_join(node, ctx, first_input.round_index + 1, *node.join[1:])
        elif first_input.index == 0:
            await self.run_script(node, ctx)


class Fallback(ScriptedAgent):
    @on
    async def handle_failure(self, failure: Failure) -> Out | None:
        """Publish an output, do nothing or raise, depending on the id of the failed node."""
        node = failure.payload["node"]
        if self.simulator.scenario.nodes[node].job.program:
            return None
        if node % 5 == 0:
            raise RuntimeError(SCRIPTED_ERROR)
        return None if node % 5 == 1 else Out(node=node, label=f"{node} fallback")


class Audit(ScriptedAgent):
    @on("sim.out", "sim.reply", "sim.job.left", observe=True)
    async def observe_event(self, event: Event, ctx: Context) -> None:
        await asyncio.sleep(0.01)
        node = self.simulator.scenario.nodes[event.payload["node"]]
        if node.id % 11 == 10 and ctx.run not in self.simulator.fixed_run_ids and not node.job.program:
            raise RuntimeError(SCRIPTED_ERROR)

    @on(observe=True)
    async def observe_run_ended(self, ended: RunEnded) -> None:
        self.simulator.covered_features.add("observer: RunEnded")


@functools.cache
def _build_agent_specs(replicas, concurrency, mailbox):
    return [
        Stateless.options(replicas=replicas),
        Bounded.options(concurrency=concurrency, mailbox=mailbox, retries=2),
        Lossy.options(concurrency=1, mailbox=1, overflow="drop_oldest"),
        Left.options(replicas=replicas),
        Cashier.options(replicas=replicas, retries=concurrency - 1),
        Mapper.options(replicas=replicas, concurrency=concurrency, retries=concurrency - 1),
        Reducer.options(replicas=replicas, retries=replicas - 1),
        *(agent_class.options() for agent_class in (Right, Joiner, Fallback, Audit)),
    ]


def build_app(simulator):
    """Return the app. Unused agents are omitted, since starting agents dominates a seed's run time."""
    scenario = simulator.scenario
    used_agents = {node.agent for node in scenario.nodes}
    used_agents |= {"left" for name in used_agents if name == "peek"}
    used_agents |= {name for name in ("fallback", "audit") if getattr(scenario, name)}
    specs = _build_agent_specs(scenario.replicas, scenario.concurrency, scenario.mailbox)
    first_agent, *other_agents = (spec.bind(simulator) for spec in specs if spec.name in used_agents)
    restart_options = {"max_restarts": 1_000, "within": 1}
    return App(
        "simulation",
        first_agent,
        *([Supervisor("group", *other_agents, strategy=scenario.strategy, **restart_options)] if other_agents else []),
        Human(Approval, Decision, timeout=HUMAN_TIMEOUT_SECONDS),
        outputs=[Out, *[Decision] * ("joiner" not in used_agents)],
        limits=Limits(max_hops=MAX_HOPS, timeout=TURN_TIMEOUT_SECONDS, max_bytes=MAX_BYTES),
        rates={"api": Rate(*RATE)},
        shards=scenario.shards,
        keep=scenario.keep,
        **restart_options,
    )
