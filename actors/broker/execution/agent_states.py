"""Stores the states that turns report, and tracks which replica has cached each large one."""

from zlib import crc32

from raybus.actors.broker.context import BrokerContext
from raybus.actors.broker.state.model import CachedVersion, Delivery, Lease, ReplicaState
from raybus.actors.journal.state_versions import VERSION_CELL, format_version_key
from raybus.actors.protocol.metadata import strip_metadata
from raybus.actors.protocol.state_deltas import MIN_VERSIONED_BYTES, StateVersion, decode_reference, encode_reference
from raybus.actors.protocol.wire import CompleteTurn, EvictState

DELTA_OVERHEAD_BYTES = 128
"""Added to the length of each delta in `chain_bytes`, so that a chain of tiny deltas also ends."""


def needs_snapshot(version: StateVersion) -> bool:
    """Return whether the chain of `version` costs more than three times as much to read as a snapshot would."""
    return version.chain_bytes > 3 * version.size


def build_stored_state(
    context: BrokerContext, delivery: Delivery, report: CompleteTurn
) -> tuple[bytes | None, bytes | None]:
    """Return the new stored state, or `None` to keep the current one, and the snapshot or delta that it refers to."""
    state, summary, input_state = report.state, report.state_summary, delivery.input_state or b""
    if summary is not None and summary.delta is not None:
        base = decode_reference(input_state)
        assert base is not None
        chain_bytes = base.chain_bytes + len(summary.delta) + DELTA_OVERHEAD_BYTES
        version = StateVersion(base.chain, base.index + 1, summary.size, summary.checksum, chain_bytes)
        return encode_reference(version), summary.delta
    if state is None and len(input_state) >= MIN_VERSIONED_BYTES and decode_reference(input_state) is None:
        state = input_state  # Journal format 1 stored every state whole.
    if state is None or len(state) < MIN_VERSIONED_BYTES:
        return state, None
    checksum = crc32(strip_metadata(state)) if summary is None or report.state is None else summary.checksum
    chain = int(context.now * 1e6)
    session, agent = delivery.run.session, delivery.target.agent_name
    if base := decode_reference(input_state):
        chain = max(chain, base.chain + 1)
    while context.journal.get_cell(VERSION_CELL, session, format_version_key(agent, chain, 0)) is not None:
        chain += 1
    return encode_reference(StateVersion(chain, 0, len(state), checksum, len(state))), state


def register_cached_state(lease: Lease, stored_state: bytes) -> None:
    """Register that the turn of `lease` has left `stored_state` in the cache of its replica."""
    lease.replica.cached_versions[lease.delivery.run.session] = CachedVersion(lease.id, stored_state)


def claim_cached_state(replicas: list[ReplicaState], replica: ReplicaState, session: str, stored_state: bytes) -> int:
    """Return the lease under which `replica` has cached `stored_state`, or zero. All `replicas` drop `session`."""
    cached = replica.cached_versions.pop(session, None)
    for other in replicas:
        if other.cached_versions.pop(session, None):
            other.peer.send_buffer.append(EvictState(session))
    return cached.lease if cached and cached.stored_state == stored_state else 0


def release_cached_state(replica: ReplicaState, message: EvictState) -> None:
    """Handle the eviction of a state by `replica`."""
    cached = replica.cached_versions.get(message.session)
    if cached and cached.lease == message.lease:
        del replica.cached_versions[message.session]


def evict_session(context: BrokerContext, session: str) -> None:
    """Make each replica drop the state of `session`, even one that was reported but not committed."""
    for agent in context.agents.values():
        for replica in agent.pool.replicas if agent.pool.default_state else ():
            replica.cached_versions.pop(session, None)
            replica.peer.send_buffer.append(EvictState(session))
