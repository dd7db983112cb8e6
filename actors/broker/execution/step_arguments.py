"""Moves a step's large arguments into the chains of its session. `journal.argument_chains` defines their cells."""

import contextlib
from collections.abc import Iterator

import msgspec
from zlib_ng.zlib_ng import crc32

from raybus.actors.broker.context import BrokerContext
from raybus.actors.broker.execution.agent_states import DELTA_OVERHEAD_BYTES, needs_snapshot
from raybus.actors.broker.state.model import Delivery
from raybus.actors.errors import JournalError, JournalUnavailable
from raybus.actors.journal.argument_chains import (
    ARGUMENTS_CELL,
    HEAD_KEY,
    RECENT_KEY_PREFIX,
    RUN_KEY_PREFIX,
    build_argument_delta,
    format_chain_key,
    read_arguments,
)
from raybus.actors.protocol.records import CellsUpdated, StepDetails
from raybus.actors.protocol.state_deltas import MIN_VERSIONED_BYTES, StateVersion

_MAX_RECENT_CHAINS = 32
"""The number of conversations that one agent can extend in turn within a session."""
_SAMPLE_BYTES = 48

_encode = msgspec.msgpack.encode
_decode_head = msgspec.msgpack.Decoder(tuple[StateVersion, list[bytes]]).decode
_decode_chains = msgspec.msgpack.Decoder(list[int]).decode


def store_large_arguments(context: BrokerContext, delivery: Delivery, details: StepDetails) -> None:
    """Replace the `arguments` of `details` by a `version`, unless they are small or are a delta already."""
    arguments = details.arguments
    if arguments is None or details.base or len(arguments) < MIN_VERSIONED_BYTES:
        return
    context.flush_records()
    run, recent_key = delivery.run, RECENT_KEY_PREFIX + delivery.target.agent_name
    chains: list[int] = []
    base = delta = None
    with _ignore_corruption():
        chains = _decode_chains(context.journal.get_cell(ARGUMENTS_CELL, run.session, recent_key) or _encode([]))
    for chain in chains:
        with _ignore_corruption():
            base, delta = _compare_with_head(context, run.session, chain, arguments)
        if base is not None:
            chains.remove(chain)
            break
    size, checksum = len(arguments), crc32(arguments)
    if base is None or delta is None or needs_snapshot(base):
        version = StateVersion(_allocate_chain(context, run.session), 0, size, checksum, size)
    else:
        chain_bytes = base.chain_bytes + len(delta) + DELTA_OVERHEAD_BYTES
        version = StateVersion(base.chain, base.index + 1, size, checksum, chain_bytes)
    samples = [arguments[offset : offset + _SAMPLE_BYTES] for offset in (size * 7 // 12, size * 13 // 17)]
    cells: dict[str, bytes | None] = {
        format_chain_key(version.chain, version.index): delta if version.index else arguments,
        format_chain_key(version.chain, HEAD_KEY): _encode((version, samples)),
        format_chain_key(version.chain, RUN_KEY_PREFIX + run.id): b"",
        recent_key: _encode([version.chain, *chains][:_MAX_RECENT_CHAINS]),
    }
    context.append_record(CellsUpdated(run.session, context.now, ARGUMENTS_CELL, cells))
    context.argument_heads.put((run.session, version.chain), (version, arguments), size)
    details.arguments, details.version = None, version


def _compare_with_head(
    context: BrokerContext, session: str, chain: int, arguments: bytes
) -> tuple[StateVersion, bytes] | tuple[None, None]:
    """Return the latest version of `chain` and the delta from it, if `arguments` mostly repeat that version."""
    if (head := context.journal.get_cell(ARGUMENTS_CELL, session, format_chain_key(chain, HEAD_KEY))) is not None:
        version, samples = _decode_head(head)
        if len(arguments) // 2 <= version.size <= 2 * len(arguments) and any(map(arguments.__contains__, samples)):
            cached = context.argument_heads.get((session, chain))
            old = cached[1] if cached and cached[0] == version else read_arguments(context.journal, session, version)
            if (delta := build_argument_delta(old, arguments)) is not None:
                return version, delta
    return None, None


def _allocate_chain(context: BrokerContext, session: str) -> int:
    chain = int(context.now * 1e6)
    while context.journal.get_cell(ARGUMENTS_CELL, session, format_chain_key(chain, HEAD_KEY)) is not None:
        chain += 1
    return chain


@contextlib.contextmanager
def _ignore_corruption() -> Iterator[None]:
    """A corrupt chain must not stop the broker. The arguments then start a new one."""
    try:
        yield
    except JournalUnavailable:
        raise
    except JournalError:
        pass
