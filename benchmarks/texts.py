"""Seeded random words, so that no system gains from compressing or deduplicating a payload."""

import functools
import random
import zlib
from collections.abc import Iterator

_CORPUS_BYTES = 4_000_000
_OFFSET_STRIDE = 1_000_003
"""A prime above the largest text's size: consecutive texts do not overlap, and offsets do not repeat."""
_CHARACTER_WEIGHTS = {
    "e": 26,
    "t": 19,
    "a": 17,
    "o": 16,
    "i": 14,
    "n": 14,
    "s": 13,
    "h": 12,
    "r": 12,
    "d": 9,
    "l": 8,
    "c": 6,
    "u": 6,
    "m": 5,
    "w": 5,
    "f": 4,
    "g": 4,
    "y": 4,
    "p": 4,
    "b": 3,
    "v": 2,
    "k": 2,
    "j": 1,
    "x": 1,
    "q": 1,
    "z": 1,
    " ": 42,
    ",": 2,
    ".": 2,
    "\n": 1,
}
"""Approximate frequencies in English, out of 256."""


def generate_words(character_count: int, seed: int = 0) -> str:
    """Return `character_count` ASCII characters, each drawn independently of the others."""
    table = "".join(character * weight for character, weight in _CHARACTER_WEIGHTS.items()).encode()
    return random.Random(seed).randbytes(character_count).translate(table).decode()


@functools.cache
def _get_corpus() -> str:
    return generate_words(_CORPUS_BYTES)


def iterate_texts(character_count: int) -> Iterator[str]:
    """Yield different texts of `character_count` characters without end. Each costs one copy."""
    corpus = _get_corpus() if 3 * character_count < _CORPUS_BYTES else generate_words(3 * character_count)
    offset, offset_count = 0, len(corpus) - character_count
    while True:
        yield corpus[offset : offset + character_count]
        offset = (offset + _OFFSET_STRIDE) % offset_count


def derive_text(text: str) -> str:
    """Return a new text as long as `text`, which selects it, in place of a model's reply. It costs one copy."""
    offset = zlib.crc32(text[:32].encode()) % (_CORPUS_BYTES - len(text))
    return _get_corpus()[offset : offset + len(text)]
