"""The Redis log backend. Each log is a stream whose ids are sequence numbers, and a key with the last number."""

import asyncio
import contextlib
import logging
import re
import time
from typing import Any, Self

from redis.asyncio import Redis
from redis.exceptions import NoPermissionError, ReadOnlyError, RedisError, ResponseError

from raybus.actors.errors import JournalError, JournalUnavailable
from raybus.cluster.journal.backend import REQUEST_TIMEOUT_SECONDS, make_unavailable_error
from raybus.cluster.server_clients import connect_redis, find_redis_durability_problem, preserve_cancellation
from raybus.cluster.server_urls import parse_server_url

log = logging.getLogger("raybus")

_LAST_SEQ_STATEMENT = "local last = redis.call('EXISTS', KEYS[1]) == 1 and redis.call('GET', KEYS[2]) or '0'"
_APPEND_SCRIPT = f"""
{_LAST_SEQ_STATEMENT}
if last ~= ARGV[1] then return 0 end
redis.call('XADD', KEYS[1], ARGV[2] .. '-0', 'entry', ARGV[3])
redis.call('SET', KEYS[2], ARGV[2])
return 1
"""
_LAST_SEQ_SCRIPT = (
    _LAST_SEQ_STATEMENT + " return {last, redis.call('INFO', 'persistence') .. redis.call('INFO', 'replication')}"
)
_ACL_RULES = "~raybus:* +ping +info +eval +exists +get +set +xadd +xrange +xtrim +unlink"
_SCRIPT_ACL_ERROR_PATTERN = re.compile("user executing the script|ACL failure")
"""The error of a script whose command is denied, in Redis 7.0 and in later versions."""
_FSYNC_POLL_SECONDS = 0.002
_REWRITE_POLL_SECONDS = 0.02
_REWRITE_FLAGS = ("aof_rewrite_in_progress", "aof_rewrite_scheduled", "rdb_bgsave_in_progress")


def _get_keys(name: str) -> tuple[str, str]:
    return f"raybus:{{{name}}}", f"raybus:{{{name}}}:last"


class RedisLogBackend:
    """Implements `LogBackend`."""

    max_entry_bytes = 2**19
    segment_bytes = 2**18
    """At least `stream-node-max-bytes`, whose default is 4096. A node keeps trimmed entries until all of them are."""

    def __init__(self, client: Redis, url: str) -> None:
        server_url = parse_server_url(url)
        self.location = server_url.location
        self._client = client
        self._requires_aof = server_url.options.get("durable") != "false"
        self._is_writer = False

    @classmethod
    async def connect(cls, url: str) -> Self:
        """Connect to `url`. Raise `JournalError` if the server's settings could lose writes."""
        backend = cls(await connect_redis(url), url)
        try:
            backend._check_durability(await backend._execute_command("INFO"))
        except BaseException:
            await backend.close()
            raise
        return backend

    def _check_durability(self, info: dict[str, Any]) -> None:
        if problem := find_redis_durability_problem(info, requires_aof=False):
            raise JournalError(f"Server {self.location} {problem}.")
        if problem := find_redis_durability_problem(info, requires_aof=self._requires_aof):
            raise JournalError(
                f"Server {self.location} {problem}, and `appendfsync always` to survive a power failure too. "
                "If it has no such setting, add ?durable=false to the URL. A restart of the server then loses every "
                "run and state that its last snapshot or its replica lacks, and their effects can repeat."
            )

    async def _execute_command(self, *command: object, may_reject: bool = False) -> Any:
        """Return the reply. With `may_reject`, return an error reply as a `ResponseError`."""
        try:
            with preserve_cancellation():
                async with asyncio.timeout(REQUEST_TIMEOUT_SECONDS):
                    return await self._client.execute_command(*command)  # type: ignore[no-untyped-call]
        except ReadOnlyError:
            raise await self._disconnect_from_replica() from None
        except (RedisError, OSError) as error:
            if may_reject and isinstance(error, ResponseError):
                return error
            if isinstance(error, NoPermissionError) or _SCRIPT_ACL_ERROR_PATTERN.search(str(error)):
                raise JournalUnavailable(
                    f"Server {self.location} denied {command[0]}: {error}. Give the user the ACL rules {_ACL_RULES}"
                ) from None
            raise make_unavailable_error(self.location, error) from None

    async def _disconnect_from_replica(self) -> JournalUnavailable:
        """Return the error to raise. After a failover, only a new connection to the address reaches the primary."""
        await self._client.connection_pool.disconnect(inuse_connections=False)
        return JournalUnavailable(
            f"Server {self.location} is a read-only replica. Wait for the failover, or use the primary's address."
        )

    async def append(self, name: str, expected_last_seq: int, entry: bytes) -> bool:
        self._is_writer = True
        # With `appendfsync everysec`, Redis can acknowledge a write that is not in its file: one that it deferred
        # during an fsync, or that failed on a full disk.
        is_appended = await self._execute_command(
            "EVAL", _APPEND_SCRIPT, 2, *_get_keys(name), expected_last_seq, expected_last_seq + 1, entry
        )
        return bool(is_appended) and await self.get_last_seq(name) > expected_last_seq

    async def get_last_seq(self, name: str) -> int:
        """Return only once the append-only file contains the entries."""
        deadline = time.monotonic() + REQUEST_TIMEOUT_SECONDS
        while True:
            last_seq, info = await self._execute_command("EVAL", _LAST_SEQ_SCRIPT, 2, *_get_keys(name))
            # A demoted server is empty while it resynchronizes, which a writer would report as data loss.
            if self._is_writer and b"role:master" not in info:
                raise await self._disconnect_from_replica()
            if b"aof_enabled:1" not in info:
                self._check_durability({"aof_enabled": 0})
                return int(last_seq)
            if b"aof_last_write_status:ok" not in info or time.monotonic() > deadline:
                raise make_unavailable_error(self.location, OSError("it cannot write its append-only file"))
            # With no fsync in progress, the buffer is written before this reply is sent.
            if b"aof_buffer_length:0" in info or b"aof_pending_bio_fsync:0" in info:
                return int(last_seq)
            await asyncio.sleep(_FSYNC_POLL_SECONDS)

    async def read(self, name: str, first_seq: int, last_seq: int) -> list[bytes]:
        entries = await self._execute_command("XRANGE", _get_keys(name)[0], first_seq, last_seq)
        return [fields.get(b"entry", b"") for _, fields in entries]

    async def trim(self, name: str, first_seq: int) -> None:
        await self._execute_command("XTRIM", _get_keys(name)[0], "MINID", first_seq)

    async def compact(self) -> None:
        persistence = await self._rewrite_file("BGREWRITEAOF", "aof_last_bgrewrite_status")
        config = await self._execute_command("CONFIG GET", "save", may_reject=True)
        if persistence.get("rdb_saves") or isinstance(config, ResponseError) or any(config.values()):
            await self._rewrite_file("BGSAVE", "rdb_last_bgsave_status")

    async def _rewrite_file(self, command: str, status_field: str) -> dict[str, Any]:
        """Wait for a rewrite that forks after this call, possibly another client's. Return `INFO persistence`."""
        persistence = await self._wait_until_idle()
        while isinstance(reply := await self._execute_command(command, may_reject=True), ResponseError):
            if "already in progress" in str(reply):
                break
            if "child process" not in str(reply):
                if not isinstance(reply, NoPermissionError) and "unknown command" not in str(reply):
                    raise make_unavailable_error(self.location, reply)
                log.warning(
                    "Server %s rejected %s (%s). Its files keep the forgotten data until you run that command.",
                    self.location, command, reply,
                )  # fmt: skip
                return persistence
            await self._wait_until_idle()
        persistence = await self._wait_until_idle()
        if persistence[status_field] != "ok":
            raise make_unavailable_error(self.location, OSError(f"{command} failed"))
        return persistence

    async def _wait_until_idle(self) -> dict[str, Any]:
        while True:
            persistence: dict[str, Any] = await self._execute_command("INFO", "persistence")
            if not any(persistence.get(flag) for flag in _REWRITE_FLAGS):
                return persistence
            await asyncio.sleep(_REWRITE_POLL_SECONDS)

    async def delete(self, name: str) -> None:
        await self._execute_command("UNLINK", *_get_keys(name))

    async def close(self) -> None:
        with contextlib.suppress(RedisError, OSError):
            await self._client.aclose()
