"""Rehearses a deploy: loads each stored state and open event of a running app with the new code's classes."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Literal

from raybus.actors.agents.agent import AgentSpec, Human
from raybus.actors.agents.handlers import HandlerInput
from raybus.actors.errors import InvalidValue, WiringError
from raybus.actors.protocol.addresses import parse_handler_address
from raybus.actors.protocol.plan import RUN_ENDED_TOPIC
from raybus.actors.protocol.records import Envelope
from raybus.actors.protocol.run_status import RUNNING, WAITING
from raybus.actors.protocol.stored_work import OpenEvent, StoredState
from raybus.actors.protocol.wire import ListOpenEvents, ListStoredStates
from raybus.actors.serialization import load_state
from raybus.actors.serialization.envelopes import decode_message
from raybus.actors.topics import matches_pattern
from raybus.reports.paging import ShardSource
from raybus.supervision.specs.application import AppSpec

MAX_LISTED_PROBLEMS = 1_000
_MAX_SUMMARIZED_PROBLEMS = 10
_MAX_DETAIL_LENGTH = 1_000


@dataclass(frozen=True, kw_only=True)
class DeployProblem:
    """One stored value that the new code could not load or handle."""

    kind: Literal["state", "event", "request"]
    agent: str
    """Empty for a delayed event, which has no handler yet."""
    session: str
    run: str | None = None
    topic: str | None = None
    detail: str
    """The cause, and how to fix it."""

    def __str__(self) -> str:
        if self.kind == "state":
            return f"The state of {self.agent} in session {self.session!r}: {self.detail}"
        recipient = f" for {self.agent}" if self.agent else ""
        return f"The {self.kind} {self.topic!r}{recipient} in run {self.run!r}: {self.detail}"


@dataclass
class DeployCheck:
    """The result of `System.check_deploy`. `problems` has the first `MAX_LISTED_PROBLEMS` of `problem_count`."""

    problems: list[DeployProblem] = field(default_factory=list)
    problem_count: int = 0
    state_count: int = 0
    event_count: int = 0

    def add_problem(self, problem: DeployProblem) -> None:
        self.problem_count += 1
        if len(self.problems) < MAX_LISTED_PROBLEMS:
            self.problems.append(problem)

    def raise_for_problems(self) -> None:
        """Raise `WiringError` if there is a problem."""
        if self.problems:
            lines = "".join(f"\n- {problem}" for problem in self.problems[:_MAX_SUMMARIZED_PROBLEMS])
            raise WiringError(
                f"The new code cannot load or handle {self.problem_count:,} of the stored values, so nothing was "
                f"deployed. Fix the code, or deploy with force=True (--force) to let them fail.{lines}"
            )


def _describe_load_error(load: Callable[[], object]) -> str | None:
    try:
        load()
    except InvalidValue as error:
        return str(error)[:_MAX_DETAIL_LENGTH]
    except Exception as error:  # A validator is the user's code.
        return f"{type(error).__name__}: {error}"[:_MAX_DETAIL_LENGTH]
    return None


def _load_input(handler_input: HandlerInput, event: Envelope) -> None:
    if message_type := handler_input.get_message_type(event.topic):
        decode_message(event, message_type)


class _CodeChecker:
    """Each method returns the reason why the code of `app_spec` would fail on a value, or `None`."""

    def __init__(self, app_spec: AppSpec) -> None:
        self._app_spec = app_spec
        self._members = {member.name: member for member in app_spec.members}
        self._list_inputs = cache(lambda address, topic: list(self._iter_inputs(address, topic)))

    def _describe_removed_agent(self, name: str) -> str | None:
        if name in self._app_spec.discard:
            return None
        return (
            f"the app no longer has {name!r}. After a rename, keep the old name with .options(name={name!r}). "
            f"To delete its state, pass App(..., discard=[{name!r}])."
        )

    def check_state(self, state: StoredState) -> str | None:
        if (member := self._members.get(state.agent)) is None:
            return self._describe_removed_agent(state.agent)
        handlers = member.handlers if isinstance(member, AgentSpec) else ()
        state_type = next((handler.state_parameter[1] for handler in handlers if handler.state_parameter), None)
        return _describe_load_error(partial(load_state, state_type, state.data)) if state_type else None

    def _iter_inputs(self, address: str, topic: str) -> Iterator[HandlerInput]:
        """Yield the inputs that an event for `address` would reach. With an empty `address`, it can reach any."""
        agent_name, handler_name, is_observer = parse_handler_address(address) if address else ("", "", False)
        for member in [self._members[agent_name]] if address else self._members.values():
            if isinstance(member, Human):
                if topic == member.request.__topic__:
                    yield HandlerInput("request", (topic,), {topic: member.request})
                continue
            handlers = [handler for handler in member.handlers if handler.observe == is_observer]
            same_handlers = [handler for handler in handlers if handler.name == handler_name]
            for handler in same_handlers or handlers:
                for handler_input in handler.inputs:
                    if any(matches_pattern(pattern, topic) for pattern in handler_input.patterns):
                        yield handler_input

    def check_event(self, open_event: OpenEvent, agent_name: str) -> str | None:
        event, plan = open_event.event, self._app_spec.plan
        if agent_name and agent_name not in self._members:
            # The old replicas of a removed agent finish the runs that do not wait.
            return self._describe_removed_agent(agent_name) if open_event.is_waiting else None
        if open_event.kind == "reply":
            return self._check_message_type(event)
        if inputs := self._list_inputs(open_event.address, event.topic):
            load_errors = (_describe_load_error(partial(_load_input, handler_input, event)) for handler_input in inputs)
            return next(filter(None, load_errors), None)
        # A graph's humans and the app's outputs have only a plan, and the message class of their topic.
        patterns = [
            pattern
            for agent, handler in plan.iter_handlers()
            if agent.human and agent_name in ("", agent.name)
            for pattern in handler.patterns
        ]
        if any(matches_pattern(pattern, event.topic) for pattern in (*patterns, *(() if agent_name else plan.outputs))):
            return self._check_message_type(event)
        if event.topic == RUN_ENDED_TOPIC or (open_event.address and parse_handler_address(open_event.address)[2]):
            return None  # An event for a removed observer is dropped.
        return f"no handler{' of that agent' if agent_name else ''} takes it. Keep one until such runs have ended."

    def _check_message_type(self, event: Envelope) -> str | None:
        message_type = self._app_spec.message_types.get(event.topic)
        return _describe_load_error(partial(decode_message, event, message_type)) if message_type else None


async def check_stored_work(source: ShardSource, app_spec: AppSpec) -> DeployCheck:
    """Check every shard of `source` against `app_spec`, holding one page at a time."""
    checker, check = _CodeChecker(app_spec), DeployCheck()

    def check_states(states: list[StoredState]) -> None:
        check.state_count += len(states)
        for state in states:
            if detail := checker.check_state(state):
                check.add_problem(DeployProblem(kind="state", agent=state.agent, session=state.session, detail=detail))

    def check_events(events: list[OpenEvent]) -> None:
        check.event_count += len(events)
        for open_event in events:
            agent_name = parse_handler_address(open_event.address)[0] if open_event.address else ""
            if detail := checker.check_event(open_event, agent_name):
                check.add_problem(
                    DeployProblem(
                        kind="request" if open_event.kind == "request" else "event",
                        agent=agent_name,
                        session=open_event.session,
                        run=open_event.run,
                        topic=open_event.event.topic,
                        detail=detail,
                    )
                )

    for shard in range(source.shard_count):
        state_query: ListStoredStates | None = ListStoredStates()
        while state_query:
            state_page = await source.query_shard(shard, state_query)
            check_states(state_page.states)
            state_query = state_page.cursor and ListStoredStates(cursor=state_page.cursor)
        for status in (RUNNING, WAITING):
            event_query: ListOpenEvents | None = ListOpenEvents(status=status)
            while event_query:
                event_page = await source.query_shard(shard, event_query)
                check_events(event_page.events)
                event_query = event_page.cursor and ListOpenEvents(status=status, cursor=event_page.cursor)
    return check
