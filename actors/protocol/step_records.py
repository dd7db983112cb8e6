"""The stored record of a step, which the replica writes and a later attempt of the turn reads."""

import ast
import re
from typing import Final
from zlib import crc32

import msgspec

from raybus.actors.protocol.forks import SourceEffect
from raybus.actors.protocol.wire import OutgoingMessage

STEP: Final = "step"
ONCE: Final = "once"
ASK: Final = "ask"

FINISHED: Final = 0
STARTED: Final = 1
"""The function may be running, or its process died."""
INTERRUPTED: Final = 2
"""The function raised or was cancelled."""

KEY_UNUSED: Final = 0
KEY_REACHABLE: Final = 1
"""The function was given the `Context`, so it may have read `ctx.key`."""
KEY_READ: Final = 2

DEEP_LABEL_SUFFIX: Final = "*"
"""Marks the entry of a variant that hashes nested objects too. Those may include a client, so it is weaker evidence."""

DIVERGENCE_ADVICE: Final = (
    "Take every value that can change, such as the time or a model's answer, from a step, or restore the earlier "
    "code. Then call run.retry(). To let the turn take its new path, call run.retry(allow_divergence=True)."
)

_FORMAT_1_KEY = re.compile(r"""(|.*#\d+/)(step|once):('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"):\w+#\d+""", re.DOTALL)


class StepRecord(msgspec.Struct, array_like=True, gc=False):
    """One call of a turn. It is stored, so a field may only be added, at the end and with a default."""

    result: bytes
    outgoing_messages: list[OutgoingMessage] = []
    reservations: list[str] = []
    """The token reservations that the step spent, which a later attempt need not repeat."""
    status: int = FINISHED
    kind: str = ""
    name: str = ""
    parent: str = ""
    """The key of the enclosing step, followed by `/`. Empty at the top level of the turn."""
    position: str = ""
    """The path of its task in the turn's task tree, `|`, and the count of equal calls in that task."""
    variant: dict[str, str] | None = None
    """Hashes, by label, of the values that distinguish calls with one identity but may change between attempts."""
    shared_labels: tuple[str, ...] = ()
    distinct_labels: tuple[str, ...] = ()
    """The labels that held the same object as in the previous call of the function, and those that did not."""
    key_use: int = KEY_UNUSED
    parts: dict[str, str] | None = None
    """For an effect: a hash of each labelled part of its identity, so that a failure can name what differs."""

    # The remaining fields apply only to a `once`.
    owner: str = ""
    """The replica that started it. See `addresses.StepOwner`."""
    attempt: int = 0
    summary: str = ""
    """The abbreviated arguments, which distinguish several calls that are in doubt."""
    result_schema: bytes = b""
    """The JSON Schema that a result given to `resolve_step` must satisfy."""
    is_disputed: bool = False
    """Whether it finished, and a later attempt called it with other arguments."""
    resolution: bytes | None = None
    """The result that was given to `resolve_step`."""
    may_rerun: bool = False
    ordinal: int = 0
    """How many `once` steps of this name its task has called, with any arguments, up to and including this one."""

    is_ambiguous: bool = False
    """For any step: an attempt gave the record to a call that differs from it, and then failed as `diverged`."""
    key_source: SourceEffect | None = None
    """In a fork: what determines its `ctx.key`, if its paired turn does not."""
    outer_labels: tuple[str, ...] = ()
    """The labels of `variant` whose closure variables exist before any turn."""

    @property
    def is_in_doubt(self) -> bool:
        """Whether this is a `once` whose outcome an operator must decide."""
        is_resolved = self.may_rerun or self.resolution is not None
        return self.kind == ONCE and (self.status != FINISHED or self.is_disputed) and not is_resolved


encode_step_record = msgspec.msgpack.Encoder().encode
_decode_record = msgspec.msgpack.Decoder(StepRecord).decode


def decode_step_record(key: str, value: bytes) -> StepRecord:
    """Decode the record stored under `key`. Format 1 has the kind and name only in `key`, and `b""` for a start."""
    record = _decode_record(value) if value else StepRecord(b"", status=STARTED)
    if not record.kind and (match := _FORMAT_1_KEY.fullmatch(key)):
        record.parent, record.kind, record.name = match[1], match[2], ast.literal_eval(match[3])
    return record


def get_effect_identity(key: str, record: StepRecord) -> tuple[str, str]:
    """Return the call's key within its enclosing step, and the hashes of the objects that it captures from its turn."""
    hashes = (
        f"{label}={digest}"
        for label, digest in sorted((record.variant or {}).items())
        if not label.endswith(DEEP_LABEL_SUFFIX) and label not in record.outer_labels
    )
    return key.removeprefix(record.parent), " ".join(hashes)


def format_in_doubt_id(name: str, delivery_id: int, key: str) -> str:
    """Return the `name` with which `resolve_step` selects one of several steps of that name."""
    return f"{name}#{crc32(f'{delivery_id}/{key}'.encode()):08x}"
