"""Builds and parses handler addresses, public event ids, child run ids and step owners.

All of these are stored in the journal or shown to users, so their formats must not change.
"""

from collections.abc import Iterator, Mapping
from hashlib import blake2b
from typing import Final, NamedTuple

from raybus.actors.protocol.records import Envelope, JoinFired, RunRecord, list_events

OBSERVER_PREFIX: Final = "~"
"""Starts the address of a handler that has `observe=True`."""
_INTERNAL_PREFIX: Final = "@"
"""Starts the name of an agent that the broker provides itself."""

TIMER_ADDRESS: Final = "@timer.fire"
"""Receives the messages that are published with `delay=`."""
OUTBOX_ADDRESS: Final = "@outbox.send"
"""Receives the messages that are published into another session."""
UNROUTED_ADDRESS: Final = "@nobody.take"
"""Receives the events that match no handler and no output pattern."""
OUTBOX_AGENT: Final = "@outbox"
"""The agent name under which the outbox relay registers as a replica."""


class HandlerAddress(NamedTuple):
    """The components of an entry of `Envelope.to`."""

    agent: str
    handler: str
    is_observer: bool


def format_handler_address(agent: str, handler: str, *, is_observer: bool = False) -> str:
    """Return `agent.handler`, prefixed with `~` if `is_observer`."""
    return f"{OBSERVER_PREFIX * is_observer}{agent}.{handler}"


def parse_handler_address(address: str) -> HandlerAddress:
    """Split an address that `format_handler_address` built."""
    agent, _, handler = address.removeprefix(OBSERVER_PREFIX).partition(".")
    return HandlerAddress(agent, handler, is_observer_address(address))


def is_observer_address(address: str) -> bool:
    """Return whether `address` names a handler that has `observe=True`."""
    return address.startswith(OBSERVER_PREFIX)


def is_internal_agent(name: str) -> bool:
    """Return whether the agent `name` is provided by the broker, not by the app."""
    return name.startswith(_INTERNAL_PREFIX)


def iter_delivery_addresses(record: RunRecord, addresses: Mapping[int, str]) -> Iterator[tuple[int, str]]:
    """Yield the id and the address of each delivery that `record` opens. `addresses` has those of earlier records."""
    if isinstance(record, JoinFired) and record.delivery:
        yield record.delivery, addresses[record.parts[0]]
    for event in list_events(record):
        yield from enumerate(event.to, event.id + 1)


def format_event_id(run_id: str, local_id: int) -> str:
    """Return the public id of an event or a delivery, given its id within the run.

    The id of a human request is that of its delivery.
    """
    return f"{run_id}/{local_id}"


def parse_event_id(event_id: str) -> tuple[str, int] | None:
    """Return the run id and the id within the run, or `None` if `event_id` is malformed."""
    run_id, _, local_id = event_id.rpartition("/")
    is_valid = run_id and local_id.isascii() and local_id.isdigit() and len(local_id) < 16
    return (run_id, int(local_id)) if is_valid else None


def derive_child_run_id(parent_run_id: str, event: Envelope) -> str:
    """Return the id of the run that `event`, which was published into another session, starts."""
    return blake2b(f"{parent_run_id}/{event.id}/{event.time}".encode(), digest_size=12).hexdigest()


class StepOwner(NamedTuple):
    """The components of `StepRecord.owner`, which has the form `APP_START/PROCESS@ROLE`."""

    replica_id: str
    """`APP_START/PROCESS`."""
    app_start: str
    role: str
    """The replica's position in the supervision tree, which its replacement inherits."""


def format_step_owner(replica_id: str, role: str) -> str:
    """Return the `StepRecord.owner` of the steps that a replica starts."""
    return f"{replica_id}@{role}"


def parse_step_owner(owner: str) -> StepOwner:
    """Split a value that `format_step_owner` built."""
    replica_id, _, role = owner.rpartition("@")
    return StepOwner(replica_id, owner.rpartition("/")[0], role)
