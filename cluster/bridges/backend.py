"""The interface between a bridge and a Redis or NATS server."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Final, NamedTuple, Protocol

FETCH_BATCH_SIZE: Final = 100
FETCH_TIMEOUT_SECONDS: Final = 2


@dataclass(frozen=True, kw_only=True)
class BridgeConfig:
    """The server and the streams of one bridge. Its `repr` omits `url`, which may contain a password."""

    url: str
    prefix: str
    consumer_name: str = ""
    """The name of the Redis consumer group or the NATS durable consumer."""
    inbound_patterns: tuple[str, ...]
    outbound_patterns: tuple[str, ...]
    retention_seconds: float
    is_durable: bool
    """Whether sent entries must survive a crash of the server."""

    def __repr__(self) -> str:
        return f"BridgeConfig({self.prefix!r})"


class InboundEntry(NamedTuple):
    id: str
    """The id that the server assigned."""
    data: bytes | None
    topic: str | None = None
    """The topic in the entry's subject, on a server that has subjects."""


class BridgeBackend(Protocol):
    """One connection to a server. After any error the bridge closes it and opens a new one."""

    async def create_streams(self) -> bool:
        """Create the missing streams and consumers, and return whether any was missing.

        Raise `ServerConfigurationError` if the server would lose sent entries, in a crash only if `is_durable` is set.
        """

    async def maintain_streams(self) -> None:
        """Do the periodic work that no entry triggers. It runs concurrently with the other methods."""

    async def fetch_entries(self) -> Sequence[InboundEntry]:
        """Wait up to `FETCH_TIMEOUT_SECONDS` for entries. Unacknowledged entries of an earlier fetch come first."""

    async def acknowledge_entries(self) -> None:
        """Acknowledge the entries of the last fetch."""

    async def send_entry(self, topic: str, data: bytes) -> None:
        """Return once the server has stored the entry. Raise `InvalidValue` if no retry can succeed."""

    async def close(self) -> None: ...
