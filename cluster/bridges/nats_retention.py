"""Applies a bridge's `keep` to the stream that it created. The server's `max_age` would also delete unread messages."""

from datetime import UTC, datetime, timedelta

from nats.js import JetStreamContext
from nats.js.api import ConsumerInfo
from nats.js.errors import NotFoundError

from raybus.cluster.bridges.backend import BridgeConfig
from raybus.cluster.bridges.nats_reader import CONSUMER_DESCRIPTION


def _is_bridge_consumer(consumer: ConsumerInfo, config: BridgeConfig) -> bool:
    """Return whether a bridge reads through `consumer`. Another bridge may share the prefix of `config`."""
    if consumer.name == config.consumer_name:
        return bool(config.inbound_patterns)
    return consumer.config.description == CONSUMER_DESCRIPTION


async def purge_expired_messages(jetstream: JetStreamContext, config: BridgeConfig, stream_name: str) -> None:
    """Delete the messages that are older than `config.retention_seconds` and that every bridge has acknowledged."""
    cutoff = datetime.now(UTC) - timedelta(seconds=config.retention_seconds)

    async def is_expired(sequence: int) -> bool:
        """Return whether the first message from `sequence` on is older than `cutoff`."""
        try:
            message = await jetstream.get_msg(stream_name, sequence, subject=f"{config.prefix}.>", next=True)
        except NotFoundError:
            return False
        return message.time is not None and message.time < cutoff

    state = (await jetstream.stream_info(stream_name)).state
    if not state.messages or not await is_expired(state.first_seq):
        return
    acknowledged_sequences = [
        consumer.ack_floor.stream_seq if consumer.ack_floor else 0
        for consumer in await jetstream.consumers_info(stream_name)
        if _is_bridge_consumer(consumer, config)
    ]
    low, high = state.first_seq, min([state.last_seq, *acknowledged_sequences]) + 1
    while low < high:  # A binary search for the first sequence to retain.
        middle = (low + high) // 2
        low, high = (middle + 1, high) if await is_expired(middle) else (low, middle)
    if low > state.first_seq:
        await jetstream.purge_stream(stream_name, seq=low)
