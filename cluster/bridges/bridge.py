"""`Bridge`, the child of an app that connects it to a Redis or NATS server."""

from collections.abc import Iterable
from datetime import timedelta
from typing import Unpack

from raybus.actors.agents.agent import AgentSpec
from raybus.actors.agents.handlers import HandlerDefinition, HandlerInput, is_message_type
from raybus.actors.agents.options import RayOptions
from raybus.actors.messages import Message
from raybus.actors.topics import check_pattern, check_topic, check_user_topic, is_topic
from raybus.actors.validation import require_duration, require_name
from raybus.cluster.bridges.agent import BridgeAgent
from raybus.cluster.bridges.backend import BridgeConfig
from raybus.cluster.bridges.inbound import get_malformed_topic
from raybus.cluster.server_urls import get_server_kind, redact_url
from raybus.supervision.specs.supervisor import ChildGroup

Patterns = Iterable[str | type[Message]] | str

_MAX_CONCURRENT_SENDS = 64
"""The number of sessions whose events are sent concurrently. On Redis, each send uses one connection."""


class Bridge(ChildGroup):
    """Exchanges events between the app and the Redis or NATS server at `url`, for agents in other languages.

    Each entry on an `inbound` topic starts a run, and each event on an `outbound` topic is sent. The names of
    streams and subjects start with `prefix`, which is the app's name by default. The server retains entries for
    `keep` seconds, and inbound ones until they are read. Unless `durable=False`, a server that would lose entries in
    a crash is rejected. `name` and `options` are the name and the Ray options of the bridge's agent.

    Raises `TypeError` or `ValueError` for an invalid argument.
    """

    def __init__(
        self,
        url: str,
        inbound: Patterns = (),
        outbound: Patterns = (),
        *,
        name: str = "bridge",
        prefix: str | None = None,
        keep: float | timedelta = timedelta(days=30),
        durable: bool = True,
        **options: Unpack[RayOptions],
    ) -> None:
        if not isinstance(url, str):
            raise TypeError(f"url must be a string such as 'redis://localhost', got {type(url).__name__}.")
        get_server_kind(url)
        if unknown_options := options.keys() - RayOptions.__annotations__.keys():
            raise TypeError(
                f"A Bridge has no option {min(unknown_options)!r}. "
                "It takes name, prefix, keep, durable and Ray's options."
            )
        self.name = require_name("a bridge", name)
        self.inbound, self.outbound = _normalize_patterns(inbound), _normalize_patterns(outbound)
        if not self.inbound and not self.outbound:
            raise ValueError('A Bridge needs patterns, as in inbound=["orders.>"] or outbound=["receipts.*"].')
        prefix = "" if prefix is None else check_topic(prefix)
        config = BridgeConfig(
            url=url,
            prefix=prefix,
            inbound_patterns=self.inbound,
            outbound_patterns=self.outbound,
            retention_seconds=require_duration("keep", keep),
            is_durable=durable and bool(self.outbound),
        )
        malformed_input = HandlerInput("event", (check_user_topic(get_malformed_topic(name)),), {})
        handlers = [HandlerDefinition("reject", (malformed_input,), topics=tuple(filter(is_topic, self.inbound)))]
        if self.outbound:
            outbound_input = HandlerInput("event", self.outbound, {})
            handlers.append(
                HandlerDefinition(
                    "send", (outbound_input,), context_parameter="ctx", ordered=True, asks=(), is_outbound=True
                )
            )
        spec = AgentSpec(BridgeAgent, (name, config), {}, name, handlers=tuple(handlers))
        # A send waits for an unavailable server until its run ends.
        self._spec = spec.options(concurrency=_MAX_CONCURRENT_SENDS, timeout=timedelta(days=3650), **options)
        self._redacted_url = redact_url(url)

    def __repr__(self) -> str:
        return f"Bridge({self._redacted_url!r}, inbound={list(self.inbound)}, outbound={list(self.outbound)})"

    def __raybus_children__(self) -> list[AgentSpec]:
        return [self._spec]


def _normalize_patterns(patterns: Patterns) -> tuple[str, ...]:
    items = [patterns] if isinstance(patterns, str) or not isinstance(patterns, Iterable) else patterns
    topics = (item.__topic__ if isinstance(item, type) and is_message_type(item) else item for item in items)
    return tuple(dict.fromkeys(map(check_pattern, topics)))  # type: ignore[arg-type]
