"""Translates the protocol items of one scenario execution into the operations that a crash can interrupt."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from raybus.actors.protocol import wire as p
from raybus.actors.protocol.state_deltas import apply_deltas, decode_delta
from raybus.actors.protocol.step_records import FINISHED, ONCE, STARTED, decode_step_record

Process = Literal["agent", "broker"]
Timing = Literal["before", "after"]

_ALL_CRASHES: tuple[tuple[Process, Timing], ...] = (
    ("agent", "before"),
    ("agent", "after"),
    ("broker", "before"),
    ("broker", "after"),
)


@dataclass
class Call:
    """A step or an ask. `name` is the step's name or the ask's topic."""

    kind: str
    name: str
    attempt_index: int
    arguments: Mapping[str, object] | bytes
    """A hash for each labelled argument of a step, if its record has them, or the JSON payload of an ask."""


@dataclass
class TurnHistory:
    """All attempts of one turn. `index` is its position among the turns of its handler."""

    agent: str
    handler: str
    topic: str
    index: int
    attempt_count: int = 0
    calls: dict[str, Call] = field(default_factory=dict)
    """By record key, so a call that is equal on several attempts has one entry."""
    state: bytes | None = None
    """The state in its last commit, as JSON."""
    replay_failure: p.FailTurn | None = None
    """The last `diverged` or `in_doubt` failure."""

    def __str__(self) -> str:
        return f"handler {self.handler!r} of agent {self.agent!r} (its turn {self.index + 1}, on {self.topic!r})"


@dataclass
class Lease:
    """One attempt of a turn."""

    turn: TurnHistory
    attempt_index: int
    session: str
    initial_state: bytes | None
    running_once_keys: set[str] = field(default_factory=set)
    """Each `once` that has started and has no result. A crash would leave it in doubt, even if it has raised."""
    has_interrupted_once: bool = False
    ask_topics: dict[int, str] = field(default_factory=dict)
    """By call number, for the asks outside any `once`."""

    def is_inside_once(self, key: str) -> bool:
        """Return whether `key` is the record key of a running `once`, or of a call nested in one."""
        return any(key == once_key or key.startswith(once_key + "/") for once_key in self.running_once_keys)

    def apply_step_record(self, item: p.RecordStep) -> None:
        """Update `running_once_keys` for a step record that is being forwarded to the broker."""
        record = decode_step_record(item.key, item.value)
        if record.kind != ONCE:
            return
        if record.status == STARTED:
            self.running_once_keys.add(item.key)
        elif record.status == FINISHED:
            self.running_once_keys.discard(item.key)
        else:
            self.has_interrupted_once = True


@dataclass(frozen=True)
class Operation:
    """A durable write, or the delivery of a reply, with the two keys that find it in another execution."""

    description: str
    name_key: tuple[object, ...]
    """Contains the step's name or the topic, so it is independent of the order of concurrent calls."""
    position_key: tuple[object, ...]
    """Contains no name, for names that vary between executions."""
    crashes: tuple[tuple[Process, Timing], ...]
    agent: str


class CrashPoint(NamedTuple):
    operation: Operation
    process: Process
    timing: Timing

    def __str__(self) -> str:
        process = "the broker" if self.process == "broker" else f"agent {self.operation.agent!r}"
        return f"{process} crashes {self.timing} {self.operation.description}"


class OperationLog:
    """Records the turns of one execution, and numbers its operations."""

    def __init__(self) -> None:
        self.turns: dict[tuple[object, ...], TurnHistory] = {}
        self._counts: Counter[tuple[object, ...]] = Counter()
        self._cached_states: dict[tuple[str, str, int], bytes] = {}
        """The large states that replicas have cached, by agent, session and lease."""

    def _number_key(self, *key: object) -> tuple[object, ...]:
        self._counts[key] += 1
        return (*key, self._counts[key])

    def _build_operation(
        self,
        kind: str,
        name: str,
        description: str,
        turn: TurnHistory | None = None,
        crashes: tuple[tuple[Process, Timing], ...] = _ALL_CRASHES,
    ) -> Operation:
        agent, handler = (turn.agent, turn.handler) if turn else ("", "")
        name_key, position_key = self._number_key(agent, handler, kind, name), self._number_key(agent, handler, kind)
        if turn is None:
            crashes = tuple(crash for crash in crashes if crash[0] == "broker")
            description += f" (number {name_key[-1]})"
        else:
            description += f" in {turn}"
        return Operation(description, name_key, position_key, crashes, agent)

    def open_lease(self, agent: str, item: p.StartTurn) -> Lease:
        turn_key = (item.run, item.event.id, agent, item.handler)
        if turn_key not in self.turns:
            index = self._counts[agent, item.handler]
            self._counts[agent, item.handler] += 1
            self.turns[turn_key] = TurnHistory(agent, item.handler, item.event.topic, index)
        turn = self.turns[turn_key]
        turn.attempt_count += 1
        state = self._cached_states.pop((agent, item.session, item.cached_lease), item.state)
        return Lease(turn, turn.attempt_count - 1, item.session, state)

    def record_client_item(self, item: object) -> Operation | None:
        """Return the operation for an item from the scenario, or from a broker that starts a run in another session."""
        match item:
            case p.StartRun(topic=topic):
                return self._build_operation("publish", topic, f"it commits the publish of {topic!r}")
            case p.AnswerHumanRequest(message=p.OutgoingMessage(topic=topic)):
                return self._build_operation("answer", topic, f"it commits a human's answer {topic!r}")
            case p.ResolveStep(name=name):
                return self._build_operation("resolve", name, f"it commits a call of resolve_step({name!r})")
            case p.CancelRun() | p.RetryRun() | p.DeleteSession():
                name = {p.CancelRun: "cancel", p.RetryRun: "retry", p.DeleteSession: "forget"}[type(item)]
                return self._build_operation(name, name, f"it commits a call of {name}()")
        return None

    def record_turn_item(self, lease: Lease, item: object) -> Operation | None:
        """Record an item of a turn. Return its operation, unless it is none or is inside a `once`."""
        turn = lease.turn
        match item:
            case p.RecordStep():
                return self._record_step(lease, item)
            case p.StartAsk(message=p.OutgoingMessage(topic=topic, payload=payload)):
                turn.calls.setdefault(item.key, Call("ask", topic, lease.attempt_index, payload))
                if lease.has_interrupted_once or lease.is_inside_once(item.key):
                    return None
                lease.ask_topics[item.call] = topic
                return self._build_operation("ask", topic, f"the ask {topic!r} is recorded", turn)
            case p.TurnCallResult(call=call) if call in lease.ask_topics:
                topic = lease.ask_topics[call]
                description = f"it receives the reply to the ask {topic!r}"
                return self._build_operation("reply", topic, description, turn, (("agent", "before"),))
            case p.CompleteTurn():
                turn.state = item.state or lease.initial_state or b"{}"
                if (summary := item.state_summary) is not None:
                    turn.state = apply_deltas(turn.state, [decode_delta(summary.delta)] if summary.delta else [])
                    self._cached_states[turn.agent, lease.session, item.lease] = turn.state
                kind, description = "commit", "the commit"
            case p.FailTurn():
                if item.reason in ("diverged", "in_doubt"):
                    turn.replay_failure = item
                kind, description = "failure", "a failed attempt is recorded"
            case _:
                return None
        # A `once` that has no result at the end of its attempt is in doubt on any further attempt.
        crashes = _select_crashes("after") if lease.running_once_keys else _ALL_CRASHES
        return self._build_operation(kind, turn.topic, description, turn, crashes)

    def _record_step(self, lease: Lease, item: p.RecordStep) -> Operation | None:
        record = decode_step_record(item.key, item.value)
        turn, label = lease.turn, f"{record.kind} {record.name!r}"
        turn.calls.setdefault(item.key, Call(record.kind, record.name, lease.attempt_index, record.parts or {}))
        if lease.has_interrupted_once or (lease.is_inside_once(item.key) and item.key not in lease.running_once_keys):
            return None
        if record.status == FINISHED:
            crashes = _select_crashes("after") if record.kind == ONCE else _ALL_CRASHES
            return self._build_operation("result", label, f"the result of {label} is recorded", turn, crashes)
        if record.kind == ONCE and record.status == STARTED:
            return self._build_operation("start", label, f"{label} starts", turn, _select_crashes("before"))
        return None


def _select_crashes(timing: Timing) -> tuple[tuple[Process, Timing], ...]:
    return ("agent", timing), ("broker", timing)
