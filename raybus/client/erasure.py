"""Implements `System.forget` and `System.forget_user`."""

import asyncio
from collections.abc import Iterable
from contextlib import suppress
from secrets import token_hex

from msgspec.structs import replace

from raybus.actors.client.broker_client import BrokerClient
from raybus.actors.protocol.wire import AnonymizeUser, DeleteSession, ListForkSessions
from raybus.actors.sharding import get_shard
from raybus.actors.user_keys import ANONYMOUS_TENANT_PREFIX

_ANONYMIZATION_TIMEOUT_SECONDS = 60


async def forget_session(client: BrokerClient, session: str, *, cancel: bool) -> None:
    """Delete `session` and the sessions of its forks, which hold copies of its data, and then erase their bytes."""
    await _delete_with_forks(client, session, cancel)
    await client.call_all(DeleteSession(0, session, scrub=True))


async def forget_user(client: BrokerClient, tenant: str, sessions: Iterable[str]) -> None:
    """Delete a user's `sessions`, give their default `tenant` a random name, and then erase the bytes.

    Raises `TimeoutError` if an active run prevents the renaming. The bytes of `sessions` are erased even then.
    """
    await asyncio.gather(*(_delete_with_forks(client, session, cancel=True) for session in sessions))
    is_anonymized = False
    with suppress(TimeoutError):
        async with asyncio.timeout(_ANONYMIZATION_TIMEOUT_SECONDS):
            while not is_anonymized:  # A run may have spawned another in a shard that had already responded.
                request = AnonymizeUser(0, tenant, ANONYMOUS_TENANT_PREFIX + token_hex(8))
                is_anonymized = not any(await client.call_all(request, bool))
    await client.call_all(DeleteSession(0, tenant, scrub=True))
    if not is_anonymized:
        raise TimeoutError(
            f"The user's sessions are erased, but the tenant {tenant!r} was not renamed within "
            f"{_ANONYMIZATION_TIMEOUT_SECONDS} s, since a run that the user started or spawned has a running or queued "
            "turn. Wait for that run or cancel it, and call forget_user again."
        )


async def _delete_with_forks(client: BrokerClient, session: str, cancel: bool) -> None:
    await _delete_session(client, session, cancel)
    sessions = [session]
    for source in sessions:
        pages = await client.query_all_shards(ListForkSessions(session=source))
        sessions += {fork_session for page in pages for fork_session in page}.difference(sessions)
    for fork_session in reversed(sessions[1:]):  # In this order, a second call after a crash finds the rest.
        await _delete_session(client, fork_session, cancel=True)


async def _delete_session(client: BrokerClient, session: str, cancel: bool) -> None:
    request = DeleteSession(0, session, cancel)
    if client.shard_count > 1:  # The owner shard is called first, since only it can reject the call.
        await client.call(get_shard(session, client.shard_count), replace(request))
    while any(await client.call_all(request, bool)):
        pass
