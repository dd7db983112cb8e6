"""How the content of a `Blob` is identified and split into chunks. Journals store both, so neither may change."""

import re
from typing import Final

MAX_BLOB_BYTES: Final = 256 * 2**20
CHUNK_BYTES: Final = 2 * 2**20
"""The unit of transfer and storage, which bounds the time that a blob adds to one commit."""
REFERENCE_KEY: Final = "$blob"
"""The key under which the JSON of a `Blob` has its digest."""

_STORED_REFERENCE_PATTERN = re.compile(rb'\{"\$blob":"([0-9a-f]{64})","size":(\d{1,9}),')
_REFERENCE_KEY_PATTERN = re.compile(
    rb'"(?:\$|\\u0024)(?:b|\\u0062)(?:l|\\u006[cC])(?:o|\\u006[fF])(?:b|\\u0062)"(?=\s*:)'
)
"""Every JSON spelling of `REFERENCE_KEY` as a key."""

BlobContents = dict[str, bytes | None]
"""The content of each blob by its id, or `None` if only a journal has it."""


def format_blob_id(digest: str, size: int) -> str:
    """Return the id of the content that has the hexadecimal SHA-256 `digest` and `size` bytes."""
    return f"{digest}:{size}"


def invalidate_references(external_json: bytes) -> bytes:
    """Rename the key of each blob reference in `external_json`, so that it cannot be loaded as stored data."""
    return _REFERENCE_KEY_PATTERN.sub(b'"$rejected_blob"', external_json)


def find_blob_references(stored_json: bytes) -> set[str]:
    """Return the ids in the references of `stored_json`. A `dict` can imitate one, so they must grant no access."""
    return {
        format_blob_id(digest.decode(), int(size)) for digest, size in _STORED_REFERENCE_PATTERN.findall(stored_json)
    }


def get_blob_digest(blob_id: str) -> str:
    return blob_id.partition(":")[0]


def get_blob_size(blob_id: str) -> int:
    return int(blob_id.partition(":")[2])


def get_chunk_count(blob_id: str) -> int:
    return -(-get_blob_size(blob_id) // CHUNK_BYTES)
