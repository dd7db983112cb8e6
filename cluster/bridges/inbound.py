"""Starts a run for each inbound entry of a bridge."""

import logging
from collections.abc import Sequence

from raybus.actors.client.broker_client import BrokerClient
from raybus.actors.client.publisher import Publisher
from raybus.actors.errors import InvalidValue, TooLarge
from raybus.actors.protocol.wire import StartRun
from raybus.actors.serialization import dump_untyped
from raybus.actors.topics import matches_pattern
from raybus.cluster.bridges.backend import InboundEntry
from raybus.cluster.bridges.envelope import MAX_ENTRY_BYTES, compute_digest, parse_envelope

log = logging.getLogger("raybus")

_MAX_EXCERPT_BYTES = 4_000


def get_malformed_topic(bridge_name: str) -> str:
    return f"{bridge_name}.malformed"


class InboundConsumer:
    """Publishes the entries whose topic matches `patterns`. A malformed entry becomes a dead letter."""

    def __init__(self, bridge_name: str, patterns: Sequence[str], client: BrokerClient) -> None:
        self._bridge_name = bridge_name
        self._patterns = patterns
        self._publisher = Publisher(client)

    async def publish_entries(self, entries: Sequence[InboundEntry]) -> None:
        """Start the entries' runs in order, and return once each is journaled, as a run or as a dead letter."""
        inbound_entries = [entry for entry in entries if entry.topic is None or self._is_inbound(entry.topic)]
        requests = [self._build_request(entry) for entry in inbound_entries]
        errors = await self._publisher.publish_in_order(requests)
        dead_letter_requests = []
        for entry, request, error in zip(inbound_entries, requests, errors, strict=True):
            if isinstance(error, TooLarge):
                dead_letter_requests.append(self._build_dead_letter_request(entry, str(error)))
            elif error is not None:
                log.warning(
                    "The bridge %s received the id %r again with different content, and ignores the entry.",
                    self._bridge_name,
                    request.run,
                )
        await self._publisher.publish_in_order(dead_letter_requests)

    def _is_inbound(self, topic: str) -> bool:
        return any(matches_pattern(pattern, topic) for pattern in self._patterns)

    def _build_request(self, entry: InboundEntry) -> StartRun:
        if entry.data is None:
            return self._build_dead_letter_request(entry, "The entry has no field named 'event'. Put the JSON in one.")
        try:
            envelope = parse_envelope(entry.data)
        except InvalidValue as error:
            return self._build_dead_letter_request(entry, str(error))
        topic = envelope.event_type
        if entry.topic not in (None, topic):
            return self._build_dead_letter_request(
                entry, f"Its event_type is {topic!r}, but its subject names {entry.topic!r}. Make them equal."
            )
        if not self._is_inbound(topic):
            return self._build_dead_letter_request(
                entry, f"Its event_type {topic!r} is not inbound. Add it to the bridge's inbound=."
            )
        return StartRun(
            call=0,
            run=f"{self._bridge_name}:{envelope.event_id}",
            topic=topic,
            payload=bytes(envelope.payload),
            wait=False,
            is_new_id=False,
            session=envelope.session_id or None,
            sender_max_hops=envelope.max_hops,
            is_unvalidated=True,
            trace=envelope.build_trace(),
            hop=envelope.hop_count or 0,
            source=envelope.source_agent or self._bridge_name,
            tenant=envelope.raybus_tenant or None,
            priority=envelope.raybus_priority or 0,
        )

    def _build_dead_letter_request(self, entry: InboundEntry, problem: str) -> StartRun:
        """Return the request for a run that `BridgeAgent.reject` handles and fails."""
        data = entry.data or b""
        text = data[:_MAX_EXCERPT_BYTES].decode(errors="backslashreplace")
        return StartRun(
            call=0,
            run=f"{self._bridge_name}:malformed:{entry.id}:{compute_digest(data)}",
            topic=get_malformed_topic(self._bridge_name),
            payload=dump_untyped({"entry": entry.id, "problem": problem, "text": text}),
            wait=False,
            is_new_id=False,
            limits={"max_bytes": MAX_ENTRY_BYTES},
            source=self._bridge_name,
        )
