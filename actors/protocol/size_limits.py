"""The fixed byte limits that keep every message below the transport's frame limit. docs/limits.md lists them."""

from collections.abc import Callable, Iterable
from typing import Final, TypeVar

T = TypeVar("T")

MAX_TOTAL_BYTES: Final = 512 * 2**20
"""For each of: the input of a turn, its step results, and the messages that it publishes."""
MAX_RESPONSE_BYTES: Final = 1_000_000_000
"""For the result of any request. The transport's limit is 1 GiB."""
PAGE_BYTES: Final = 4 * 2**20
"""A page of a listing or of a run's history ends with the item that reaches this size."""
ITEM_OVERHEAD_BYTES: Final = 300
"""What a row, a record or a message counts in addition to its payload."""

_DEFAULT_ADVICE: Final = "Put the data in Blob fields, or split the work into several runs."


def take_page(items: Iterable[T], measure: Callable[[T], int]) -> tuple[list[T], bool]:
    """Return the leading `items` up to `PAGE_BYTES`, and whether the page is full. `measure` gives a payload's size."""
    page, size_bytes = [], 0
    for item in items:
        page.append(item)
        size_bytes += measure(item) + ITEM_OVERHEAD_BYTES
        if size_bytes >= PAGE_BYTES:
            return page, True
    return page, False


def describe_excess(subject: str, size_bytes: int, advice: str = _DEFAULT_ADVICE) -> str | None:
    """Return the error message for `subject` if `size_bytes` exceeds `MAX_TOTAL_BYTES`, or else `None`."""
    if size_bytes <= MAX_TOTAL_BYTES:
        return None
    return f"The total size of {subject} is {size_bytes:,} bytes, over the fixed limit of {MAX_TOTAL_BYTES:,}. {advice}"
