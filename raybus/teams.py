"""A group chat and a crew. Each is a graph whose nodes are its members."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, Generic, TypeVar, Unpack

from pydantic import BaseModel

from raybus.actors.agents.agent import Agent, AgentSpec
from raybus.actors.agents.context import Context
from raybus.actors.agents.handlers import HandlerDefinition
from raybus.actors.agents.options import AgentSettings
from raybus.actors.errors import InvalidValue, WiringError
from raybus.actors.messages import Failure, Message
from raybus.actors.protocol.plan import ResolvedLimits
from raybus.actors.serialization.envelopes import TopicOverride
from raybus.actors.type_hints import is_subclass
from raybus.actors.validation import require_int, suggest_closest
from raybus.graph.builder import END, Graph
from raybus.graph.nodes import UserFunction, get_display_name
from raybus.supervision.specs.application import AppSpec
from raybus.supervision.specs.limits import Limits
from raybus.supervision.specs.supervisor import Child

__all__ = ["Crew", "Discussion", "GroupChat", "Job", "Line", "Member", "Said", "Task"]

W = TypeVar("W", bound=Message)

Member = Callable[..., Any] | type[Agent] | AgentSpec
"""A function of the team's message that returns text, or an agent that replies to that message with `Said`."""

_CUT_OFF_REASONS = ("tokens", "cost", "budget", "steps", "hops", "deadline")


class Said(Message, topic="teams.said"):
    """The reply of a member that is an agent."""

    text: str


class Line(BaseModel):
    """One member's contribution to a `Discussion`."""

    speaker: str
    text: str


class Discussion(Message, topic="teams.discussion"):
    """The message of a `GroupChat`: its input, the argument of each member, and its result."""

    task: str
    lines: list[Line] = []
    speaker: str = ""
    """The name that `choose` returned last."""
    cut_off: str = ""
    """The failure reason of the limit that ended the chat, or an empty string."""

    @property
    def last(self) -> str:
        """The text of the latest line, or an empty string."""
        return self.lines[-1].text if self.lines else ""

    def transcript(self) -> str:
        """Return the task and the lines as text for a prompt."""
        return "\n\n".join([self.task, *(f"{line.speaker}: {line.text}" for line in self.lines)])


class Task(Message, topic="teams.task"):
    """A unit of a `Crew`'s work. `result` is set when it is complete."""

    description: str
    by: str = ""
    """The name of the member to whom it is assigned."""
    result: str = ""


class Job(Message, topic="teams.job"):
    """The message of a `Crew`: its input, the argument of each member, and its result."""

    goal: str
    tasks: list[Task] = []
    """The plan. If it is empty, the crew's `tasks` are used."""
    task: Task | None = None
    """The current task."""
    done: list[Task] = []

    @property
    def result(self) -> str:
        """The result of the latest completed task, or an empty string."""
        return self.done[-1].result if self.done else ""

    def brief(self) -> str:
        """Return the goal, the results so far and the current task as text for a prompt."""
        results = (f"{task.by} did: {task.description}\n{task.result}" for task in self.done)
        return "\n\n".join(
            [f"Goal: {self.goal}", *results, *([f"Your task: {self.task.description}"] if self.task else [])]
        )


class _TeamGraph(Graph[W], Generic[W]):
    """A graph with one node for each member."""

    def __init__(
        self, name: str, message_type: type[W], members: Iterable[Member], on: str | None, options: AgentSettings
    ) -> None:
        super().__init__(name, message_type, on=on, **options)
        self._agent_specs: list[AgentSpec] = []
        self._members = [(_get_member_name(member), member) for member in members]
        self._member_names = [name for name, _ in self._members]
        self._max_turn_count: int | None = None
        if not self._members:
            raise WiringError(f"The team {name!r} has no member. Pass functions or agents after its name.")
        if any(member_name.startswith("<") for member_name in self._member_names):
            raise WiringError(f"A member of the team {name!r} has no name. Write it with `def`, not as a lambda.")

    def _add_member(
        self,
        name: str,
        member: Member,
        apply_reply: Callable[[W, Any], W],
        route: Callable[[W], object],
        *reply_types: Any,
    ) -> None:
        """Add a node that calls `member`, and then `apply_reply` to store its reply in the team's message."""
        if name in self._nodes:
            raise WiringError(
                f"The name {name!r} is taken in the team {self.name!r}. Rename the function, or give an agent "
                'another name with .options(name="...").'
            )
        if is_agent := isinstance(member, AgentSpec) or is_subclass(member, Agent):
            spec, topic = AgentSpec.from_agent(member), f"{self.name}.{name}.ask"  # type: ignore[arg-type]
            self._agent_specs.append(_override_input_topic(spec, self.message_type, topic))
            member = partial(_ask_member, topic, (Said, *reply_types))
        function = UserFunction(member, "message")

        def call_sync(message: W, ctx: Context) -> Any:
            return function(partial(apply_reply, message), ctx, message)

        async def call_async(message: W, ctx: Context) -> Any:
            return await call_sync(message, ctx)

        node = UserFunction(call_sync if function.is_sync else call_async, "work")
        node.reply_types = (Said, *reply_types) if is_agent else None if function.context_parameter else ()
        self._add_function_node(node, None, route, {"name": name})

    def __raybus_children__(self) -> Iterator[Child]:
        yield from super().__raybus_children__()
        yield from self._agent_specs

    def __raybus_limits__(self, app: AppSpec) -> Limits:
        """Add the team's turns to the default `max_steps`, which remains for members' asks and later agents."""
        default_limits: Any = ResolvedLimits()
        return Limits(max_steps=2 * (self._max_turn_count or 0) + default_limits.max_steps)

    def __raybus_uncounted__(self) -> list[str]:
        """Count the team as one hop, however often its message passes between members."""
        return list(map(self._build_registry().get_topic, self._nodes))


class GroupChat(_TeamGraph[Discussion]):
    """A team whose `members` append lines to a `Discussion`, in order or as `choose` selects them.

    The chat ends after `rounds` rounds, each of as many lines as there are members, or when `until(discussion)` is
    true, or when `choose` returns None or `END`. If a limit ends it, the result still has its lines, and `cut_off` has
    the reason. `on` and `options` are as for `Graph`. Raises `WiringError` for an invalid member or `until`.
    """

    def __init__(
        self,
        name: str,
        *members: Member,
        rounds: int | None = None,
        until: Callable[[Discussion], object] | None = None,
        choose: Member | None = None,
        on: str | None = None,
        **options: Unpack[AgentSettings],
    ) -> None:
        super().__init__(name, Discussion, members, on, options)
        if until is not None and not (callable(until) and UserFunction(until, "discussion").is_sync):
            raise WiringError(
                'until= must be a sync function, such as lambda discussion: "APPROVE" in discussion.last.'
            )
        member_names = self._member_names
        max_line_count = None if rounds is None else require_int("rounds", rounds) * len(member_names)
        self._max_turn_count = max_line_count and max_line_count * (1 if choose is None else 2)
        if choose is not None:
            self._add_member("choose", choose, partial(_set_speaker, member_names), lambda chat: chat.speaker or END)
        for (speaker, member), next_node in zip(self._members, [*member_names[1:], member_names[0]], strict=True):
            route = _create_line_route(member_names, max_line_count, until, next_node if choose is None else "choose")
            self._add_member(speaker, member, partial(_append_line, speaker), route)
        self.fallback(cut_off)


def _create_line_route(
    member_names: list[str], max_line_count: int | None, until: Callable[[Discussion], object] | None, next_node: str
) -> Callable[[Discussion], object]:
    def route(chat: Discussion) -> object:
        # A line whose speaker is not a member, such as the user, restarts the count.
        is_round_limit_reached = (
            max_line_count is not None
            and len(chat.lines) >= max_line_count
            and all(line.speaker in member_names for line in chat.lines[-max_line_count:])
        )
        return END if is_round_limit_reached or (until is not None and until(chat)) else next_node

    return route


def _append_line(speaker: str, chat: Discussion, reply: object) -> Discussion:
    chat.lines.append(Line(speaker=speaker, text=_get_reply_text(speaker, reply)))
    chat.cut_off = ""
    return chat


def _set_speaker(member_names: list[str], chat: Discussion, choice: Any) -> Discussion:
    text = choice.text if isinstance(choice, Said) else choice
    name = "" if text is None else _get_member_name(text).strip()
    # An agent or a model can return END only as the string "END".
    chat.speaker = "" if name in ("", repr(END)) else _require_member("choose returned", name, member_names)
    return chat


async def cut_off(chat: Discussion, failure: Failure) -> Discussion | None:
    """Return the discussion so far if a limit ended it. Any other failure fails the run."""
    chat.cut_off = failure.reason
    return chat if failure.reason in _CUT_OFF_REASONS else None


class Crew(_TeamGraph[Job]):
    """A team whose `members` complete the `tasks` of a `Job` in order, or the tasks that a `manager` assigns.

    The manager receives the job after each task, and returns the next `Task`, or None when the job is finished. It may
    assign up to `max_tasks` tasks. `on` and `options` are as for `Graph`. Raises `WiringError` for an invalid member or
    a task whose `by` is not a member.
    """

    def __init__(
        self,
        name: str,
        *members: Member,
        tasks: Iterable[Task] = (),
        manager: Member | None = None,
        max_tasks: int = 25,
        on: str | None = None,
        **options: Unpack[AgentSettings],
    ) -> None:
        super().__init__(name, Job, members, on, options)
        member_names, plan = self._member_names, list(tasks)
        _check_plan(plan, member_names, manager is not None)
        max_task_count = max(require_int("max_tasks", max_tasks), len(plan))
        self._max_turn_count = 2 * max_task_count + 2
        assign_task = partial(_assign_task, member_names, max_task_count)

        async def start(job: Job) -> Job:
            job.tasks = job.tasks or plan
            _check_plan(job.tasks, member_names, manager is not None)
            if not job.tasks and manager is None:
                raise WiringError(
                    f"The crew {name!r} has no tasks. Pass tasks= or manager= to the Crew, or tasks= to the Job."
                )
            return job if manager is not None else assign_task(job, _get_next_task(job))

        def complete_task(member_name: str, job: Job, reply: object) -> Job:
            assert job.task is not None
            job.done.append(job.task.model_copy(update={"result": _get_reply_text(member_name, reply)}))
            return assign_task(job, None if manager is not None else _get_next_task(job))

        route = _route_to_assignee if manager is None else lambda job: "manager"
        self.add(start, route=route)
        if manager is not None:
            self._add_member("manager", manager, assign_task, _route_to_assignee, Task)
        for member_name, member in self._members:
            self._add_member(member_name, member, partial(complete_task, member_name), route)


def _check_plan(tasks: list[Task], member_names: list[str], has_manager: bool) -> None:
    for task in tasks:
        if not isinstance(task, Task):
            raise TypeError(
                f'tasks= must contain Tasks, such as Task(description="...", by={member_names[0]!r}), got {task!r:.80}.'
            )
        if task.by or not has_manager:
            _check_assignee(task, member_names)


def _check_assignee(task: Task, member_names: list[str]) -> None:
    _require_member(f"The task {task.description!r:.40} is assigned to", task.by, member_names)


def _get_next_task(job: Job) -> Task | None:
    return job.tasks[len(job.done)] if len(job.done) < len(job.tasks) else None


def _route_to_assignee(job: Job) -> object:
    return job.task.by if job.task else END


def _assign_task(member_names: list[str], max_task_count: int, job: Job, task: object) -> Job:
    if task is None or task is END or isinstance(task, Said):
        job.task = None
    elif not isinstance(task, Task):
        raise InvalidValue(
            f"The manager returned {task!r:.80}. Return the next Task, or None when the job is finished."
        )
    elif len(job.done) >= max(max_task_count, len(job.tasks)):
        raise WiringError(
            f"The crew has completed {len(job.done)} tasks and was assigned another. Increase max_tasks=."
        )
    else:
        _check_assignee(task, member_names)
        job.task = task
    return job


def _get_member_name(member: Any) -> str:
    if isinstance(member, str):
        return member
    return AgentSpec.from_agent(member).name if isinstance(member, AgentSpec | type) else get_display_name(member)


def _require_member(error_prefix: str, name: str, member_names: list[str]) -> str:
    if name not in member_names:
        raise WiringError(
            f"{error_prefix} {name!r:.80}, which is not a member.{suggest_closest(name, member_names)} "
            f"The members are {', '.join(member_names)}."
        )
    return name


def _get_reply_text(member_name: str, reply: object) -> str:
    if not isinstance(reply, Said | str):
        raise InvalidValue(f"The member {member_name!r} returned {reply!r:.80}. Return a string.")
    return reply.text if isinstance(reply, Said) else reply


async def _ask_member(topic: str, reply_types: tuple[Any, ...], message: Message, ctx: Context) -> Any:
    question: Any = TopicOverride(topic, message)
    return await ctx.ask(question, *reply_types)


def _override_input_topic(spec: AgentSpec, message_type: type[Message], topic: str) -> AgentSpec:
    """Return `spec` with its handler of `message_type` subscribed to `topic`, which only this member uses."""

    def is_team_handler(handler: HandlerDefinition) -> bool:
        patterns = [handler_input.patterns for handler_input in handler.inputs]
        return not handler.observe and patterns == [(message_type.__topic__,)]

    def replace_pattern(handler: HandlerDefinition) -> HandlerDefinition:
        return replace(handler, inputs=(replace(handler.inputs[0], patterns=(topic,), fallback_type=message_type),))

    if sum(map(is_team_handler, spec.handlers)) != 1:
        raise WiringError(
            f"The member {spec.cls.__name__} needs one handler that takes a {message_type.__name__} as its only input."
        )
    return replace(
        spec,
        handlers=tuple(replace_pattern(handler) if is_team_handler(handler) else handler for handler in spec.handlers),
    )
