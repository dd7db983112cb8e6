"""Reads one JetStream stream for a bridge, through a durable consumer."""

from collections.abc import Mapping
from contextlib import suppress

from nats.aio.msg import Msg
from nats.js import JetStreamContext
from nats.js.api import AckPolicy, ConsumerConfig
from nats.js.errors import NotFoundError

from raybus.cluster.bridges.backend import FETCH_BATCH_SIZE, FETCH_TIMEOUT_SECONDS, BridgeConfig, InboundEntry
from raybus.cluster.bridges.envelope import compute_digest

SENDER_HEADER = "Raybus-Sender"
CONSUMER_DESCRIPTION = "raybus bridge"
"""Distinguishes the consumers of bridges from those of external agents."""


def get_sender_tag(config: BridgeConfig) -> str:
    """Return the `SENDER_HEADER` of a bridge's own messages. Both directions share subjects, so it must skip them."""
    return compute_digest(config.consumer_name.encode())


class StreamReader:
    """Fetches and acknowledges the messages under the bridge's prefix in the stream `stream_name`."""

    def __init__(self, jetstream: JetStreamContext, config: BridgeConfig, stream_name: str) -> None:
        self._jetstream = jetstream
        self._config = config
        self._stream_name = stream_name
        self._unacknowledged_sequences = range(0)
        self._fetched_messages: list[Msg] = []

    async def subscribe(self) -> bool:
        """Bind to the consumer, and return whether it had to be created."""
        jetstream, config, was_created = self._jetstream, self._config, False
        try:
            consumer_info = await jetstream.consumer_info(self._stream_name, config.consumer_name)
        except NotFoundError:
            consumer_config = ConsumerConfig(
                durable_name=config.consumer_name,
                filter_subject=f"{config.prefix}.>",
                ack_policy=AckPolicy.EXPLICIT,
                description=CONSUMER_DESCRIPTION,
            )
            consumer_info, was_created = await jetstream.add_consumer(self._stream_name, consumer_config), True
        if consumer_info.num_ack_pending and consumer_info.ack_floor and consumer_info.delivered:
            first_sequence = (await jetstream.stream_info(self._stream_name)).state.first_seq
            self._unacknowledged_sequences = range(
                max(first_sequence, consumer_info.ack_floor.stream_seq + 1), consumer_info.delivered.stream_seq + 1
            )
        self._subscription = await jetstream.pull_subscribe_bind(config.consumer_name, self._stream_name)
        return was_created

    def _build_entries(
        self, sequence: int, subject: str, data: bytes, headers: Mapping[str, str] | None
    ) -> list[InboundEntry]:
        topic = subject.removeprefix(f"{self._config.prefix}.")
        is_own_message = (headers or {}).get(SENDER_HEADER) == get_sender_tag(self._config)
        return [] if is_own_message or topic == subject else [InboundEntry(str(sequence), data, topic)]

    async def fetch_entries(self) -> list[InboundEntry]:
        entries: list[InboundEntry] = []
        self._fetched_messages = []
        if self._unacknowledged_sequences:
            # The server would redeliver these only after newer entries. That redelivery is then a duplicate.
            sequences, self._unacknowledged_sequences = (
                self._unacknowledged_sequences[:FETCH_BATCH_SIZE],
                self._unacknowledged_sequences[FETCH_BATCH_SIZE:],
            )
            for sequence in sequences:
                with suppress(NotFoundError):
                    stored_message = await self._jetstream.get_msg(self._stream_name, sequence)
                    entries += self._build_entries(
                        sequence, stored_message.subject or "", stored_message.data or b"", stored_message.headers
                    )
            return entries
        try:
            # A fetch of several messages waits for all of them, so request only those that are pending.
            self._fetched_messages = await self._subscription.fetch(1, FETCH_TIMEOUT_SECONDS)
            if available_count := min(FETCH_BATCH_SIZE - 1, self._fetched_messages[0].metadata.num_pending):
                self._fetched_messages += await self._subscription.fetch(available_count, FETCH_TIMEOUT_SECONDS)
        except TimeoutError:
            await self._subscription.consumer_info()  # Raises if the timeout is due to a deleted consumer.
        for message in self._fetched_messages:
            entries += self._build_entries(
                message.metadata.sequence.stream, message.subject, message.data, message.headers
            )
        return entries

    async def acknowledge_entries(self) -> None:
        for message in self._fetched_messages:
            await message.ack()
