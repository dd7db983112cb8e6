"""The gateway's access to its system, and the parsing of an HTTP request into a message and publish options."""

import io
import math
import re
import time
from collections.abc import Collection
from typing import cast, get_args

from fastapi import Request
from starlette.types import Scope

from raybus.actors.errors import InvalidArgument, SystemStopped, TooLarge
from raybus.actors.messages import Event, Message, find_known_type
from raybus.actors.protocol.plan import Plan
from raybus.actors.protocol.wire import IfBusy
from raybus.actors.topics import is_topic, matches_pattern
from raybus.actors.validation import MAX_PRIORITY, require_key, suggest_closest
from raybus.client.system import System
from raybus.client.validation import list_routed_patterns, parse_message, require_routed_topic
from raybus.supervision.specs.limits import MAX_BYTES
from raybus.web.prometheus import UsageLabels
from raybus.web.stream_multiplexer import StreamMultiplexer

MAX_WAIT_SECONDS = 3_600
_MAX_CACHED_TOPICS = 1_000
_PLAN_CACHE_SECONDS = 1.0


def get_route_path(scope: Scope) -> str:
    """Return the path of a request without the prefix under which the gateway is mounted."""
    return str(scope["path"].removeprefix(scope.get("root_path", "")))


def check_query_parameters(request: Request, expected_names: Collection[str]) -> None:
    """Raise `InvalidArgument` for an unknown parameter. A misspelled filter or `wait` would otherwise be ignored."""
    for name in request.query_params:
        if name not in expected_names:
            hint = suggest_closest(name, expected_names) or f" Expected: {', '.join(expected_names) or 'none'}."
            raise InvalidArgument(f"This operation has no parameter {name!r:.80}.{hint}")


def _parse_priority(text: str) -> int:
    if not re.fullmatch(r"-?[0-9]{1,9}", text) or abs(int(text)) > MAX_PRIORITY:
        raise InvalidArgument(
            f"priority must be an integer from {-MAX_PRIORITY:,} to {MAX_PRIORITY:,}, got {text!r:.80}."
        )
    return int(text)


def parse_if_busy(text: str) -> IfBusy:
    """Return `text` as a value of `if_busy`. Raises `InvalidArgument` if it is none."""
    if text not in get_args(IfBusy):
        raise InvalidArgument(f"if_busy must be one of {', '.join(get_args(IfBusy))}, got {text!r:.80}.")
    return cast(IfBusy, text)


class SubmitOptions:
    """The publish options in a request's query string and headers. Raises `InvalidArgument` for an invalid one."""

    def __init__(self, request: Request, default_wait_seconds: float) -> None:
        query, idempotency_key = request.query_params, request.headers.get("idempotency-key")
        check_query_parameters(request, ("session", "wait", "tenant", "priority", "if_busy"))
        self.run_id = None if idempotency_key is None else require_key("Idempotency-Key", idempotency_key)
        self.session = require_key("session", query["session"]) if "session" in query else None
        self.tenant = require_key("tenant", query["tenant"]) if "tenant" in query else None
        self.priority = _parse_priority(query["priority"]) if "priority" in query else 0
        self.if_busy = parse_if_busy(query.get("if_busy", "queue"))
        try:
            self.wait_seconds = float(query.get("wait", default_wait_seconds))
        except ValueError:
            self.wait_seconds = math.nan
        if not 0 <= self.wait_seconds <= MAX_WAIT_SECONDS:
            raise InvalidArgument(
                f"wait must be a number of seconds from 0 to {MAX_WAIT_SECONDS:,}, got {query['wait']!r:.80}. "
                "For example, use ?wait=30."
            )


def list_accepted_answer_topics(plan: Plan) -> list[str]:
    """Return the topics with which a client can answer a human request."""
    human_handlers = [handler for agent, handler in plan.iter_handlers() if agent.human]
    return [topic for handler in human_handlers for topic in ([handler.alias] if handler.alias else handler.emits)]


class Backend:
    """Holds the system of a gateway, and caches what a publish needs from the system's plan."""

    def __init__(self, system: System | None) -> None:
        self.set_system(system)

    def set_system(self, system: System | None) -> None:
        """Replace the system and clear the caches."""
        self._system = system
        self.usage_labels = UsageLabels()
        self.stream_multiplexer = StreamMultiplexer()
        self._plan_expires_at = 0.0

    async def _refresh_plan(self) -> None:
        """Cache the plan, which a deploy can change, for `_PLAN_CACHE_SECONDS`."""
        if time.monotonic() >= self._plan_expires_at:
            plan = await self.system.get_plan()
            self._max_bytes: int = plan.limits.max_bytes or MAX_BYTES
            self._answer_topics = {
                topic for agent, handler in plan.iter_handlers() if agent.human for topic in handler.emits
            }
            self._routed_topics: set[str] = set()
            self._plan_expires_at = time.monotonic() + _PLAN_CACHE_SECONDS

    @property
    def system(self) -> System:
        """The running system. Raises `SystemStopped` if the app has not been started."""
        if self._system is None:
            raise SystemStopped("The app has not been started. To mount a gateway, pass its .lifespan to FastAPI.")
        return self._system

    def get_message_type(self, topic: str) -> type[Message] | None:
        """Return the class of `topic`. A process that only connected to the app knows the classes it has imported."""
        message_types = self.system.message_types
        return message_types.get(topic) if message_types else find_known_type(topic)

    async def get_topic_types(self) -> dict[str, type[Message] | None]:
        """Return the message class of each topic that a client can publish on or answer with."""
        plan = await self.system.get_plan()
        patterns = list_routed_patterns(plan)
        matching_topics = [
            topic for topic in self.system.message_types if any(matches_pattern(pattern, topic) for pattern in patterns)
        ]
        topics = (*filter(is_topic, patterns), *matching_topics, *list_accepted_answer_topics(plan))
        return {topic: self.get_message_type(topic) for topic in topics}

    async def get_answer_topics(self) -> set[str]:
        """Return the topics on which the answers to human requests are published."""
        await self._refresh_plan()
        return self._answer_topics

    async def read_body(self, request: Request, extra_bytes: int = 0) -> bytes:
        """Return the request body. Raises `TooLarge` as soon as it exceeds the app's `max_bytes` plus `extra_bytes`."""
        await self._refresh_plan()
        body, limit_bytes = io.BytesIO(), self._max_bytes + extra_bytes  # Joining chunks would need twice the memory.
        if int(request.headers.get("content-length", 0)) <= limit_bytes:
            async for chunk in request.stream():
                body.write(chunk)
                if body.tell() > limit_bytes:
                    break
            else:
                return body.getvalue()
        raise TooLarge(
            f"The request body exceeds max_bytes={self._max_bytes:,}. Send a path or a URL instead of the data."
        )

    async def check_topic(self, topic: str) -> None:
        """Raise `NotFound` if the app has no route for `topic`, or `InvalidArgument` if it is malformed."""
        await self._refresh_plan()
        if topic in self._routed_topics:
            return
        require_routed_topic(topic, await self.system.get_plan())
        if len(self._routed_topics) < _MAX_CACHED_TOPICS:
            self._routed_topics.add(topic)

    def parse_message(self, topic: str, body: bytes) -> Message | Event:
        """Parse the JSON `body` as a message on `topic`. Raises `InvalidValue`."""
        return parse_message(topic, self.get_message_type(topic), body)


def get_backend(request: Request) -> Backend:
    """Return the backend of the gateway that received `request`."""
    return cast(Backend, request.app.state.backend)
