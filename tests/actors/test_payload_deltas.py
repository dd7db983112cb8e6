"""A delta rebuilds its payload, and its size follows the changes wherever they are."""

import json
import random

import pytest

from raybus.actors.protocol.delta_builder import DeltaBuilder
from raybus.actors.protocol.payload_deltas import build_payload_delta
from raybus.actors.protocol.records import Envelope
from raybus.actors.protocol.state_deltas import apply_deltas, decode_delta

SPEAKERS = ["al", "beatrice", "carl"]


def make_text(seed, length=300):
    return random.Random(seed).randbytes(length // 2).hex()


LINES = [make_text(index) for index in range(2_100)]
MESSAGE_FACTORIES = {
    "equal lines after a field of varying length": lambda n: [SPEAKERS[n % 3], ["x" * 300] * n, n],
    "short equal lines": lambda n: [SPEAKERS[n % 3], ["I agree with that."] * 8 * n, n],
    "lines with a common prefix": lambda n: [SPEAKERS[n % 3], ["Dear all, " * 20 + line[:50] for line in LINES[:n]], n],
    "counters between lists": lambda n: [n, LINES[:n], 7 * n, LINES[400 : 400 + n], n],
    "five lists": lambda n: [n, *([line[:60] for line in LINES[start : start + n]] for start in range(0, 2_000, 400))],
    "rewritten fields around a list": lambda n: [make_text(-n, 500 + n * 377 % 900), LINES[:n], make_text(f"{n}")],
    "sliding window": lambda n: [n, LINES[n : n + 300]],
    "prepended lines": lambda n: [n, LINES[:n][::-1], n],
}


@pytest.mark.parametrize("shape", MESSAGE_FACTORIES)
def test_delta_size_is_independent_of_the_message_size(shape):
    for line_count in (*range(30, 36), *range(300, 306)):
        old, new = (json.dumps(MESSAGE_FACTORIES[shape](line_count + step)).encode() for step in (0, 1))
        delta = build_payload_delta(new, [Envelope(1, "topic", old, (), 0)])
        assert apply_deltas(old, [decode_delta(delta.pieces)]) == new
        assert len(delta.pieces) < 2_100  # No shape has more than 2,000 new bytes.


def test_new_text_has_no_delta():
    old, new = (json.dumps({"text": make_text(seed, 20_000)}).encode() for seed in range(2))
    assert build_payload_delta(new, [Envelope(1, "topic", old, (), 0)]) is None


def test_delta_rebuilds_the_value_after_random_edits():
    rng = random.Random(0)
    for _ in range(300):
        alphabet = rng.choice([b"a", b"ab", bytes(range(256))])
        new = bytearray(old := bytes(rng.choices(alphabet, k=rng.randrange(4_000))))
        for _ in range(rng.choice([1, 3, 60])):
            start, source = rng.randrange(len(new) + 1), rng.randrange(len(old) + 1)
            new[start : start + rng.randrange(200)] = rng.choice([b"", rng.randbytes(30), old[source : source + 300]])
        builder = DeltaBuilder()
        builder.add_difference(old, 5, bytes(new))
        assert apply_deltas(b"12345" + old, [builder.delta]) == new
