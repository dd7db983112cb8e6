"""Generates a seed's scenario: the app's settings, and a random tree of turns for each external publish."""

from collections import Counter
from dataclasses import dataclass, field, replace
from random import Random

from raybus.actors.protocol.payload_deltas import MIN_DELTA_PAYLOAD_BYTES
from raybus.actors.protocol.state_deltas import MIN_VERSIONED_BYTES
from tests.simulation import batches
from tests.simulation.payments import Program, generate_program

LONG_WAIT_SECONDS = 700
"""The duration of a long wait for a timer or a human."""
HUMAN_TIMEOUT_SECONDS = 900
RETENTION_SECONDS = 20_000
MAX_BYTES = 12_000
RATE = (3, 1.0)
STATEFUL_AGENTS = ("left", "right", batches.STATEFUL_BATCH_AGENT)
PAYMENT_SHARE = 0.25

_AGENTS = ("stateless", "stateless", "stateless", "bounded", "bounded", "left", "left", "right", "peek")
_LEAF_OPERATIONS = ("output", "output", "sleep", "step", "once", "spend", "throttle", "stream", "ask_human")
_BRANCH_OPERATIONS = ("send", "send", "ask", "ask", "gather", "send_delayed", "spawn", "join", "join")
_FAILURE_OPERATIONS = (
    "fail",
    "flaky",
    "hang",
    "poison",
    "send_oversized",
    "send_unrouted",
    "repeat_message",
    "exceed_hops",
    "overflow_mailbox",
    "ask_without_reply",
    "ask_with_timeout",
    "ask_human_unanswered",
)
_JOINS = ("pair", "optional", "missing", "list", "shared", "human")
_LIMITS = {"max_steps": (1, 8), "max_tokens": (5, 40), "deadline": (1, 3), "max_spawns": (0, 2), "max_hops": (1, 4)}


@dataclass
class Node:
    """One turn. `ScriptedAgent._execute_<operation>` defines each operation in `script`."""

    id: int
    agent: str
    job: "Job"
    script: list = field(default_factory=list)
    has_blob: bool = False
    memo: str = ""

    def has_operation(self, *operations):
        return any(step[0] in operations for step in self.script)


@dataclass
class Job:
    """An external publish, and the caller's subsequent actions."""

    id: str | None
    session: str | None
    start_delay: float
    limits: dict
    cancel_delay: float | None
    should_retry: bool
    is_published_twice: bool
    is_streamed: bool
    entry: Node = None
    tenant: str | None = None
    priority: int = 0
    is_order_dependent: bool = False
    """Whether the result may depend on the order of concurrent turns."""
    may_fail: bool = False
    outputs: Counter = field(default_factory=Counter)
    """The expected output labels of the run and its child runs, if nothing fails."""
    joins: Counter = field(default_factory=Counter)
    program: Program | None = None
    """Set if the job runs a nondeterministic payment program in place of a tree of turns."""


class Scenario:
    def __init__(self, seed, payment_share=PAYMENT_SHARE):
        """`payment_share` is the probability that a job is a payment program."""
        self.seed = seed
        self._random = random = Random(f"scenario {seed}")
        self.shards = random.choice((1, 1, 2, 3))
        self.replicas = random.choice((1, 1, 2))
        self.concurrency = random.choice((1, 2))
        self.mailbox = random.choice((1, 2, 100))
        self.strategy = random.choice(("one_for_one", "one_for_one", "one_for_all", "rest_for_one"))
        self.fallback = random.random() < 0.6
        self.audit = random.random() < 0.4
        self.keep = RETENTION_SECONDS if random.random() < 0.2 else None
        self.has_memory_pressure = seed % 4 == 0
        """Whether a turn is suspended as soon as its run waits."""
        self.state_padding_bytes = (0, MIN_VERSIONED_BYTES - 80, MIN_VERSIONED_BYTES)[seed % 3]
        """Makes each state small, large from its first few turns on, or large from the start."""
        self.has_blobs = seed % 7 == 0
        """Whether each job's message and each state has a blob."""
        self._has_large_messages = seed % 5 == 0
        """Whether each job's message is large, and mostly repeats that of the job that caused it."""
        self.nodes = []
        self._is_inside_ask = False
        # Each seed uses only a few features, so that they interact often.
        self._agents = random.sample(_AGENTS, random.randint(2, 4))
        self._operations = random.sample(_LEAF_OPERATIONS, 3) + random.sample(_BRANCH_OPERATIONS, 3)
        self._failure_operations = random.sample(_FAILURE_OPERATIONS, 2)
        self._sessions = random.choice(((None,), (None, "a"), ("a",), ("a", "b", None)))
        self.jobs = [
            self._generate_payment_job() if random.random() < payment_share else self._generate_job(job_index)
            for job_index in range(random.randint(2, 5))
        ]
        if seed % 5 == 1:
            self._add_batch_jobs()
        if random.random() < 0.5:
            for job in self.jobs:
                job.tenant, job.priority = random.choice((None, "x", "y")), random.choice((-1, 0, 0, 1))

    def _add_batch_jobs(self):
        """Add jobs that reach the batch handlers at about the same time."""
        random = self._random
        self._agents = random.choice((["stateless"], ["right"], ["stateless", "right"]))
        self._operations = ["output", "output", "sleep", "send", random.choice(("send", "gather"))]
        self._failure_operations = random.sample(batches.BATCH_FAILURE_OPERATIONS, 2)
        self.jobs += [self._generate_job(len(self.jobs) + index) for index in range(random.randint(3, 5))]
        batches.assign_batch_agents(self.nodes)

    def _generate_payment_job(self):
        random = self._random
        session, start_delay = random.choice(self._sessions), random.choice((0, 0.01, 0.2))
        job = Job(
            None,
            session,
            start_delay,
            {},
            cancel_delay=None,
            should_retry=False,
            is_published_twice=False,
            is_streamed=False,
            is_order_dependent=True,
        )
        is_callee = random.random() < 0.3
        job.entry = node = self._create_node(job, "cashier", ("pay",), *[("reply",)] * is_callee)
        job.program = generate_program(random, node.id, is_callee, LONG_WAIT_SECONDS)
        if self.has_memory_pressure and (job.program.effect, job.program.divergence) == ("request", "argument"):
            job.program = replace(job.program, divergence=None)  # Otherwise it diverges after every answer.
        if is_callee:
            job.entry = self._create_node(job, "stateless", ("ask", node, False))
        return job

    def _generate_job(self, job_index):
        random = self._random

        def sample_bool(probability):
            return random.random() < probability

        limits = {name: random.randint(*bounds) for name, bounds in _LIMITS.items() if sample_bool(0.06)}
        job = Job(
            id=f"job{job_index}" if sample_bool(0.5) else None,
            session=random.choice(self._sessions),
            start_delay=random.choice((0, 0, 0, 0.01, 0.2)),
            limits=limits,
            cancel_delay=random.choice((0, 0.02, 0.3, 50)) if sample_bool(0.08) else None,
            should_retry=sample_bool(0.5),
            is_published_twice=sample_bool(0.3),
            is_streamed=sample_bool(0.15),
        )
        self._remaining_node_count = random.randint(2, 9)
        self._failure_probability = random.choice((0, 0, 0.15, 0.4))
        job.entry = self._generate_node(job)
        job.is_order_dependent |= job.cancel_delay is not None or bool(limits.keys() - {"max_hops"})
        job.may_fail |= bool(limits)
        return job

    def _create_node(self, job, agent, *script):
        memo = " ".join(map(str, range(MIN_DELTA_PAYLOAD_BYTES // 3 + len(self.nodes)))) * self._has_large_messages
        self.nodes.append(node := Node(len(self.nodes), agent, job, list(script), self.has_blobs, memo))
        return node

    def _generate_node(self, job, should_reply=False, agent=None):
        random = self._random
        node = self._create_node(job, agent or random.choice(self._agents))
        self._remaining_node_count -= 1
        was_inside_ask, self._is_inside_ask = self._is_inside_ask, self._is_inside_ask or should_reply
        for _ in range(random.randint(1, 3)):
            operation = random.choice(self._operations)
            if random.random() < self._failure_probability:
                self._add_failure(node, random.choice(self._failure_operations))
            elif operation in _LEAF_OPERATIONS:
                self._add_leaf(node, operation)
            elif self._remaining_node_count > 0:
                self._add_branch(node, operation)
        if "max_tokens" in job.limits:
            self._add_leaf(node, random.choice(("step", "spend")))
        if "max_spawns" in job.limits and self._remaining_node_count > 0:
            self._add_branch(node, "spawn")
        if should_reply and self._remaining_node_count > 0 and "join" in self._operations:
            self._add_branch(node, "join")
        if "deadline" in job.limits:
            node.script.append(("sleep", 0.9))
        if should_reply and node.script and node.script[-1][0] == "join" and random.random() < 0.7:
            node.script.append(("delegate", node.script[-1][2]))
            node.script[-1][1].script.append(("reply",))
        elif should_reply and self._remaining_node_count > 0 and random.random() < 0.3:
            node.script.append((random.choice(("send", "send", "send_delayed")), self._generate_node(job, True), 0.1))
        elif should_reply:
            node.script.append(("reply",))
        else:
            self._add_leaf(node, "output")
        self._is_inside_ask = was_inside_ask
        return node

    def _add_leaf(self, node, operation):
        random, label = self._random, f"{node.id}.{len(node.script)}"
        if operation == "output":
            node.job.outputs[label] += 1
        if operation in ("sleep", "ask_human"):
            node.script.append(
                (operation, random.choice((0.01, 0.1, 0.3, LONG_WAIT_SECONDS if operation == "ask_human" else 0)))
            )
        else:
            node.script.append((operation, label))

    def _add_branch(self, node, operation):
        random, job = self._random, node.job
        if operation == "join":
            self._add_join(node, random.choice(_JOINS))
        elif operation == "ask":
            node.script.append(("ask", self._generate_node(job, True), random.random() < 0.5))
        elif operation == "gather":
            children, return_exceptions = (
                [self._generate_node(job, True) for _ in range(random.randint(2, 3))],
                random.random() < 0.5,
            )
            node.script.append(("gather", children, return_exceptions))
            job.is_order_dependent |= not return_exceptions and (self._failure_probability > 0 or bool(job.limits))
        elif operation == "spawn":
            node.script.append(
                ("spawn", self._generate_node(job), random.choice("abc"), random.choice((None, None, 0.2)))
            )
        else:
            node.script.append((operation, self._generate_node(job), random.choice((0, 0.2, 5, LONG_WAIT_SECONDS))))

    def _add_join(self, node, join_kind):
        """Add a join whose inputs are published by other turns, and a node that continues after its last round."""
        random, job = self._random, node.job
        handler = {"list": "list", "shared": "shared", "human": "human"}.get(join_kind, "pair")
        if job.joins[handler] and random.random() < 0.8:
            return
        job.joins[handler] += 1
        job.is_order_dependent |= job.joins[handler] > 1
        job.may_fail |= join_kind == "missing" or job.joins[handler] > 1
        width, round_count = random.randint(2, 3), random.choice((1, 1, 2))
        continuation = self._generate_node(job, agent="joiner")
        topics = {
            "pair": ["west", "east"],
            "optional": ["west"],
            "missing": ["east"],
            "list": ["item"] * width,
            "shared": ["part"] * width,
            "human": ["draft"],
        }[join_kind]
        agent = random.choice(self._agents)
        producers = [
            self._create_node(
                job, agent, ("sleep", random.choice((0, 0.01, 0.1))), ("send_join_input", topic, continuation, index)
            )
            for index, topic in enumerate(topics)
        ]
        if join_kind == "pair":  # Two messages of one topic would each start a branch.
            producers[1].agent = "right" if agent == "stateless" else "stateless"
        # Inside an ask, an input may queue behind the asker, and then the join fires without it.
        job.is_order_dependent |= (
            may_block := self._is_inside_ask and any(producer.agent in STATEFUL_AGENTS for producer in producers)
        )
        job.may_fail |= may_block
        node.script.append(("join", join_kind, continuation, producers))
        continuation.round_count, continuation.join = round_count, node.script[-1]
        input_sets = {"pair": ["0,1"], "list": [",".join(map(str, range(width)))], "shared": range(width)}.get(
            join_kind, [0]
        )
        job.outputs.update(
            f"{continuation.id} round {round_index}: {parts}"
            for round_index in range(round_count)
            for parts in input_sets
        )
        if join_kind == "shared":
            continuation.round_count = 1
            job.outputs -= Counter(f"{continuation.id} round 1: {parts}" for parts in input_sets)

    def _add_failure(self, node, operation):
        job = node.job
        job.may_fail |= operation != "flaky" or node.agent != "bounded"
        job.is_order_dependent |= operation in ("overflow_mailbox", "ask_with_timeout")
        if operation == "overflow_mailbox":
            node.script += [("send", self._create_node(job, "lossy", ("sleep", 0.05)), 0) for _ in range(4)]
        elif operation in ("repeat_message", "exceed_hops"):
            node.script.append(("send", self._create_node(job, self._random.choice(self._agents), (operation,)), 0))
        elif operation == "ask_without_reply":
            node.script.append(("ask", self._create_node(job, "stateless"), self._random.random() < 0.5))
        elif operation == "ask_with_timeout":
            node.script.append((operation, self._generate_node(job, True), self._random.choice((0.005, 0.1))))
        else:
            node.script.append((operation,))
