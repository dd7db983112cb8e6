"""Maps sessions to shards. Journals depend on this mapping, so it never changes."""

from zlib import crc32

HASH_SLOT_COUNT = 1024
ANONYMOUS_SESSION_PREFIX = "run:"
"""The prefix of the session name of a run that was given none."""


def get_session_name(run: str, session: str | None) -> str:
    return ANONYMOUS_SESSION_PREFIX + run if session is None else session


def get_shard(session: str, shard_count: int) -> int:
    return crc32(session.encode()) % HASH_SLOT_COUNT % shard_count
