"""`Schedule`, the child of an app that starts a run at recurring times."""

import inspect
from datetime import timedelta
from typing import Literal, get_args

from raybus.actors.agents.agent import AgentSpec
from raybus.actors.agents.handlers import HandlerDefinition, HandlerInput
from raybus.actors.errors import WiringError
from raybus.actors.messages import Event, Message
from raybus.actors.protocol.schedules import FALLBACK_TOPIC_PREFIX
from raybus.actors.serialization.envelopes import encode_message
from raybus.actors.topics import matches_pattern
from raybus.actors.validation import require_choice, require_name, require_optional_key, suggest_closest
from raybus.schedules.agent import MessageSource, ScheduleAgent
from raybus.schedules.recurrence import build_rule
from raybus.supervision.specs.application import AppSpec
from raybus.supervision.specs.supervisor import ChildGroup

Overlap = Literal["skip", "allow"]


class Schedule(ChildGroup):
    """Starts a run with `message` at each time of the expression `cron` in `timezone`, or `every` so many seconds.

    `message` may be a function that takes the scheduled time, as a datetime in `timezone`. Each firing is a run of its
    own, in `session` if that is given, and starts exactly once. After downtime, the latest missed firing is made up.
    While the previous run is open, `overlap="skip"` omits a firing, and `"allow"` starts it.

    Raises `TypeError` or `ValueError` for an invalid argument.
    """

    def __init__(
        self,
        name: str,
        message: MessageSource,
        cron: str | None = None,
        every: float | timedelta | None = None,
        timezone: str = "UTC",
        session: str | None = None,
        overlap: Overlap = "skip",
    ) -> None:
        self.name = require_name("a schedule", name)
        self._rule = build_rule(cron, every, timezone)
        require_choice("overlap", overlap, get_args(Overlap))
        self._topics = _validate_message(message)
        fallback_input = HandlerInput("event", (FALLBACK_TOPIC_PREFIX + name,), {})
        handler = HandlerDefinition(
            "publish_message", (fallback_input,), context_parameter="ctx", topics=self._topics, asks=()
        )
        arguments = (name, message, timezone, require_optional_key("session", session), overlap)
        self._spec = AgentSpec(ScheduleAgent, arguments, {}, name, handlers=(handler,), schedule=self._rule)

    def __repr__(self) -> str:
        rule = self._rule
        times = f"cron={rule.cron!r}" if rule.cron else f"every={rule.interval_seconds}"
        return f"Schedule({self.name!r}, {times}, timezone={rule.timezone!r})"

    def __raybus_children__(self) -> list[AgentSpec]:
        return [self._spec]

    def __raybus_check__(self, app_spec: AppSpec) -> None:
        if not any(agent is self._spec for agent in app_spec.agents):  # It was removed or replaced.
            return
        patterns = app_spec.plan.list_input_patterns(observers=True)
        for topic in self._topics:
            if not any(matches_pattern(pattern, topic) for pattern in patterns):
                hint = suggest_closest(topic, patterns) or " Add an agent that takes it."
                raise WiringError(f"The schedule {self.name!r} publishes {topic!r}, which nothing takes.{hint}")


def _validate_message(message: MessageSource) -> tuple[str, ...]:
    """Return the topic of a constant `message`, or no topics for a function."""
    if isinstance(message, Message | Event):
        return (encode_message(message).topic,)
    if isinstance(message, type) or not callable(message):
        raise TypeError(
            f"message must be a message, or a function from the scheduled time to a message, got {message!r:.80}."
        )
    try:
        inspect.signature(message).bind(None)
    except TypeError as error:
        raise TypeError(f"The function message= must take the scheduled time as its only argument: {error}.") from None
    return ()
