"""The pages in which a client reads a shard's states and open events, to check new code against them."""

from typing import Literal

from msgspec import Struct

from raybus.actors.protocol.records import Envelope


class StoredState(Struct, frozen=True):
    """The current state of `agent` in `session`."""

    session: str
    agent: str
    data: bytes


class StatePage(Struct, frozen=True):
    states: list[StoredState]
    cursor: tuple[str, str] | None
    """The session and the agent after which the next page starts, or `None` on the last page."""


class OpenEvent(Struct, frozen=True):
    """An event that code has yet to load. A `reply` is loaded again if the turn that asked for it is resumed."""

    run: str
    session: str
    kind: Literal["event", "request", "timer", "reply"]
    address: str
    event: Envelope
    is_waiting: bool
    """Whether its run waits for a timer or a human."""


class OpenEventPage(Struct, frozen=True):
    events: list[OpenEvent]
    cursor: tuple[int, int] | None
    """The next page has the runs before this row id, and skips this many events of the first. `None` at the end."""
