"""`System`, the client of a running app. It adds sessions, dead letters, agents and deploys to `RunClient`."""

import asyncio
import os
from collections import Counter
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from datetime import UTC, datetime, timedelta
from typing import Protocol, TypeVar

from raybus.actors.agents.agent import AgentSpec
from raybus.actors.errors import NotFound
from raybus.actors.messages import Failure, Message, State, find_known_type
from raybus.actors.protocol import blob_sources, wire
from raybus.actors.protocol.views import RestartInfo, ShardStats
from raybus.actors.serialization import get_codec, load_state
from raybus.actors.sharding import ANONYMOUS_SESSION_PREFIX, get_shard
from raybus.actors.topics import to_snake_case
from raybus.actors.user_keys import format_user_prefix, format_user_tenant
from raybus.actors.validation import require_key, require_optional_key, require_time, suggest_closest
from raybus.client import dead_letter_operations
from raybus.client.deploy_check import DeployCheck, check_stored_work
from raybus.client.erasure import forget_session, forget_user
from raybus.client.results import AgentInfo, DeadLetter, SessionInfo
from raybus.client.run import Run
from raybus.client.run_client import RunClient
from raybus.client.validation import require_state_type, resolve_pattern, validate_limit
from raybus.reports.paging import iter_newest_rows
from raybus.reports.usage import Usage, read_total_usage
from raybus.schedules.listing import ScheduleInfo, list_schedules
from raybus.supervision.controller.deployment import TreeNode
from raybus.supervision.specs.application import AgentKey, AppSpec
from raybus.supervision.specs.supervisor import Child

_SESSION_PAGE_SIZE = 500
"""The sessions that one query lists, which bounds its delay to turns."""

S = TypeVar("S", bound=State)
SystemT = TypeVar("SystemT", bound="System")


class Deployable(Protocol):
    """An `App`, whose module is in a higher layer."""

    spec: AppSpec


class System(RunClient):
    """The client of a running app. `App.start`, `connect` and `raybus.testing.start` create it.

    A system belongs to the event loop that created it. Once the app has stopped, its methods raise `SystemStopped`.
    """

    is_live = True
    """Whether the app is running. It is False for a system that only reads a journal."""

    async def get_shard_stats(self) -> list[ShardStats]:
        """Return the mailbox and run counts of each shard."""
        return await self._client.call_all(wire.GetShardStats(0), ShardStats)

    async def state(self, agent: AgentKey, session: str, kind: type[S]) -> S:
        """Return the committed state of `agent` in `session` as the `State` subclass `kind`, or the default state.

        Raises `NotFound` if the app has no such agent.
        """
        query = wire.GetAgentState(session=require_key("session", session), agent=await self._resolve_agent_name(agent))
        require_state_type(kind)
        encoded_state = await self._client.query_shard(get_shard(session, self._client.shard_count), query)
        state = load_state(kind, encoded_state)[0]
        await get_codec(kind).preload_blobs(state)
        return state

    async def list_sessions(
        self, prefix: str = "", *, limit: int | None = None, cursor: str | None = None
    ) -> list[SessionInfo]:
        """Return the named sessions that have state or retained runs and start with `prefix`, in order of name.

        `limit` is the maximum count. For the next page, pass the `name` of a page's last session as `cursor`.
        """
        if prefix != "":
            require_key("prefix", prefix)
        after, limit = require_optional_key("cursor", cursor) or "", validate_limit(limit)
        sessions: list[SessionInfo] = []
        while page_size := _SESSION_PAGE_SIZE if limit is None else min(_SESSION_PAGE_SIZE, limit - len(sessions)):
            rows = await self._query_all_shards(wire.ListSessions(prefix=prefix, after=after, limit=page_size))
            rows = sorted(rows, key=lambda row: row.name)[:page_size]
            sessions += [SessionInfo(row.name, datetime.fromtimestamp(row.updated_at, UTC)) for row in rows]
            if len(rows) < page_size:
                break
            after = rows[-1].name
        return sessions

    async def get_usage(self, tenant: str | None = None, since: datetime | timedelta | float | None = None) -> Usage:
        """Return the total usage of `tenant`, or else of all runs, including runs that have been deleted.

        `since` excludes earlier usage. It is a datetime, a Unix time in seconds, or a timedelta before now. If it is
        more than 25 hours ago, it is rounded down to the hour.
        """
        tenant, start_time = require_optional_key("tenant", tenant), require_time("since", since, self._clock.utc())
        return await read_total_usage(self._client.query_shard, self._client.shard_count, tenant, start_time)

    async def _resolve_agent_name(self, agent: AgentKey) -> str:
        if self._spec is not None and not isinstance(agent, str):
            return self._spec.get_agent(agent).name
        if isinstance(agent, type):
            name = to_snake_case(agent.__name__)
        else:
            name = agent.name if isinstance(agent, AgentSpec) else agent
        agent_names = [agent_plan.name for agent_plan in (await self._deployment.get_plan()).agents]
        if name not in agent_names:
            hint = suggest_closest(name, agent_names) or f" It has {', '.join(agent_names)}."
            raise NotFound(f"The app has no agent named {name!r}.{hint}")
        return name

    async def forget(self, session: str, cancel: bool = False) -> None:
        """Delete a session's state, runs and dead letters, and erase their bytes from the journal's files.

        With `cancel`, its open runs are cancelled first. Otherwise they raise `ValueError`, and nothing is deleted.
        The sessions of its forks hold copies of its data, so they are cancelled and erased too. The pending
        timers of other sessions' runs that are addressed to it are cancelled.
        Raises `JournalError` if the bytes could not be erased; calling it again is safe.
        """
        await forget_session(self._client, require_key("session", session), cancel=cancel)

    async def forget_user(self, name: str) -> int:
        """Erase every session of the gateway user `name` as `forget(cancel=True)` does, and return their count.

        That includes the sessions of the runs that the user started without naming one. The usage of the user's
        default tenant is kept under a random name, so their budget starts again. Raises `TimeoutError` if a run that
        they spawned in another session stays active for 60 s; calling it again is safe.
        """
        prefix = format_user_prefix(name)
        sessions = {session.name for session in await self.list_sessions(prefix)}
        async for _, row in iter_newest_rows(self, wire.ListRuns(id_prefix=prefix), lambda row: row.started, None):
            if row.session.removeprefix(ANONYMOUS_SESSION_PREFIX).startswith(prefix):
                sessions.add(row.session)
        await forget_user(self._client, format_user_tenant(name), sessions)
        return len(sessions)

    async def create_backup(self, path: str | os.PathLike[str]) -> None:
        """Write a consistent copy of the journal to the directory `path` on this host, which `journal=` can open.

        Turns continue meanwhile. Raises `JournalError` if `path` exists and is not an empty directory, if it cannot be
        written, if another backup is in progress, or if a broker restarts. No partial copy is left.
        """
        from raybus.client.backup import create_backup

        await create_backup(self._client, (await self.get_plan()).app, path)

    async def agents(self) -> list[AgentInfo]:
        """Return one `AgentInfo` for each running replica."""
        queued_counts = Counter[str]()
        for stats in await self.get_shard_stats():
            queued_counts.update({name: mailbox.queued for name, mailbox in stats.mailboxes.items()})
        return [
            AgentInfo(
                name=replica.name,
                pid=replica.pid,
                node=replica.node,
                restarts=replica.restarts,
                queued=queued_counts[replica.name],
            )
            for replica in await self._deployment.list_replicas()
        ]

    async def get_tree(self) -> TreeNode:
        """Return the supervision tree of brokers, supervisors and replicas, each with its process."""
        return await self._deployment.get_tree()

    async def restarts(self) -> list[RestartInfo]:
        """Return the latest restarts with their causes, oldest first."""
        return await self._deployment.list_restarts()

    async def dead_letters(self, *, limit: int | None = None) -> list[DeadLetter]:
        """Return the retained failures, oldest first. With `limit`, return only that many of the latest."""
        rows = iter_newest_rows(self, wire.ListDeadLetters(), lambda row: row.time, validate_limit(limit))
        load_failure = get_codec(Failure).load
        dead_letters = [
            DeadLetter(row.run, load_failure(row.failure), row.handled, datetime.fromtimestamp(row.time, UTC))
            async for _, row in rows
        ]
        dead_letters.reverse()
        return sorted(dead_letters, key=lambda dead_letter: dead_letter.time)

    async def retry_dead_letters(
        self, *, run: Run | str | None = None, agent: AgentKey | None = None, reason: str | None = None,
        topic: str | type[Message] | None = None, since: datetime | timedelta | float | None = None,
        error_type: str | None = None,
    ) -> int:  # fmt: skip
        """Reopen the ended runs at their unhandled dead letters that match every filter, and return how many matched.

        `topic` is a pattern or a message class, and `since` is as for `replay`. Open and cancelled runs are left out.
        `error_type` is an exception's name as its traceback has it, or empty for failures without an exception.
        The call pauses while 2,000 reopened runs of one shard are running.
        """
        dead_letter_filter = dead_letter_operations.build_filter(
            self._spec, self._clock.utc(), run=run, agent=agent, reason=reason, topic=topic, since=since,
            error_type=error_type,
        )  # fmt: skip
        return await dead_letter_operations.retry_dead_letters(self._client, dead_letter_filter)

    async def discard_dead_letters(
        self, *, run: Run | str | None = None, agent: AgentKey | None = None, reason: str | None = None,
        topic: str | type[Message] | None = None, since: datetime | timedelta | float | None = None,
        error_type: str | None = None,
    ) -> int:  # fmt: skip
        """Delete the unhandled dead letters that match every filter of `retry_dead_letters`, and return their count.

        They can no longer be retried, and no longer hold their runs beyond `keep`. The runs' results do not change.
        """
        dead_letter_filter = dead_letter_operations.build_filter(
            self._spec, self._clock.utc(), run=run, agent=agent, reason=reason, topic=topic, since=since,
            error_type=error_type,
        )  # fmt: skip
        return await dead_letter_operations.discard_dead_letters(self._client, dead_letter_filter)

    async def list_schedules(self) -> list[ScheduleInfo]:
        """Return each `Schedule` of the app, with its next time and its last run, in order of name."""
        return await list_schedules(self.query_shard, self.shard_count, self._clock.utc())

    async def replay(
        self, pattern: str | type[Message], to: AgentKey, since: datetime | timedelta | float | None = None
    ) -> int:
        """Durably queue the stored events that match `pattern` for the observer `to`, and return their count.

        `since` excludes earlier events. It is a datetime, a Unix time in seconds, or a timedelta before now. Raises
        `NotFound` if the app has no agent `to`.
        """
        start_time = require_time("since", since, self._clock.utc())
        agent_name, total_count = await self._resolve_agent_name(to), 0
        for shard in range(self._client.shard_count):
            cursor = None
            while True:
                request = wire.ReplayEvents(0, resolve_pattern(pattern), agent_name, start_time, cursor)
                event_count, cursor = await self._client.call(shard, request, tuple[int, tuple[int, int] | None])
                total_count += event_count
                if cursor is None:
                    break
        return total_count

    async def add(self, child: Child) -> None:
        """Start `child`, an agent, human or supervisor, until the system stops. Raises `WiringError` on a conflict."""
        self._client.raise_if_closed()
        await self._deployment.add_child(child)
        self._message_types.update(self.message_types)

    async def check_deploy(self, app: Deployable) -> DeployCheck:
        """Return the stored states, open events and requests that `app` could not load or handle. Nothing changes.

        Raises `WiringError` if `app` has another name or number of shards.
        """
        spec = self._get_deployed_spec(app)
        spec.check_replaces(await self.get_plan())
        return await check_stored_work(self, spec)

    async def deploy(
        self, app: Deployable, *, force: bool = False, directory: str | os.PathLike[str] | None = None
    ) -> None:
        """Move the running app to `app`, and return once every new turn runs its code.

        Turns in flight finish on the old code. The files in `directory` are sent to the nodes; the default is the
        modules and packages that this process has imported from outside its Python installation.

        Raises `WiringError` as `check_deploy` does and, unless `force` is set, if that finds a problem. Raises
        `RaybusError` if an agent cannot start or another deploy is in progress. The app is then unchanged.
        """
        spec = self._get_deployed_spec(app)
        self._client.raise_if_closed()
        if not force:
            (await self.check_deploy(app)).raise_for_problems()
        await self._deployment.deploy(spec, None if directory is None else os.fspath(directory))
        self._message_types.update(spec.message_types)

    def _get_deployed_spec(self, app: Deployable) -> AppSpec:
        if not isinstance(getattr(app, "spec", None), AppSpec):
            raise TypeError(f"app must be an App, got {app!r:.80}.")
        return app.spec

    async def remove(self, name: AgentKey) -> None:
        """Stop routing events to the child `name`, wait for its open work, and stop it."""
        name = name if isinstance(name, str) else await self._resolve_agent_name(name)
        self._client.raise_if_closed()
        await self._deployment.remove_child(name)

    async def scale(self, name: AgentKey, replicas: int | tuple[int, int]) -> None:
        """Set the replica count of the agent `name`, or with `(minimum, maximum)` its autoscaling range.

        Raises `NotFound` if the app has no such agent.
        """
        self._client.raise_if_closed()
        await self._deployment.scale_agent(await self._resolve_agent_name(name), replicas)

    async def serve(self) -> None:
        """Keep the app running until SIGTERM or Ctrl-C. Raises `SystemStopped` if the root supervisor fails."""
        raise await self._deployment.wait_for_failure()


@asynccontextmanager
async def open_system(
    system: SystemT, *, register_abort: Callable[[Callable[[Exception], None]], object] | None = None
) -> AsyncIterator[SystemT]:
    """Connect `system` to its brokers for the duration of the block.

    If the app fails, pending calls raise the cause. If no call has raised it, the end of the block does.
    `register_abort` receives a function that fails the system in the same way with a given error.
    """
    client = system._client

    async def abort_on_failure() -> None:
        client.abort(await system._deployment.wait_for_failure())

    if system._spec is None:  # A class declares only its own topic, not the topics that a graph uses for it.
        aliases = (await system.get_plan()).aliases
        system._message_types.update(
            (topic, message_type)
            for topic, class_topic in aliases.items()
            if (message_type := find_known_type(class_topic))
        )
    await client.start()
    failure_task = asyncio.create_task(abort_on_failure())
    blob_sources.register_source(system.publisher.blob_transfer)
    try:
        if register_abort is not None:
            register_abort(client.abort)
        yield system
        if client.close_error is not None and not client.is_error_reported:
            raise client.close_error
    finally:
        blob_sources.unregister_source(system.publisher.blob_transfer)
        failure_task.cancel()
        await client.close()
