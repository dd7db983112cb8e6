"""`RunClient`, the part of `System` that starts runs, finds them and answers their human requests."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Iterable, Mapping
from contextlib import aclosing
from datetime import UTC, datetime
from secrets import token_hex
from typing import Any, TypeVar, overload

from msgspec.structs import replace

from raybus.actors.client.broker_client import BrokerClient
from raybus.actors.client.publisher import Publisher, measure_request
from raybus.actors.clock import Clock
from raybus.actors.errors import NotFound, RunIdConflict
from raybus.actors.messages import Event, Message
from raybus.actors.protocol import wire
from raybus.actors.protocol.addresses import format_event_id, parse_event_id
from raybus.actors.protocol.plan import Plan
from raybus.actors.protocol.run_status import RUN_STATUSES
from raybus.actors.protocol.views import RunRow, make_run_not_found_error
from raybus.actors.serialization.envelopes import decode_message, encode_message
from raybus.actors.sharding import get_session_name, get_shard
from raybus.actors.validation import require_choice, require_int, require_key, require_optional_key
from raybus.client.bounded_map import map_bounded
from raybus.client.forks import ForkStarter
from raybus.client.results import Request, Result, decode_envelope, get_message_topic
from raybus.client.run import Run
from raybus.client.subscriptions import Subscription
from raybus.client.validation import require_routed_class, resolve_pattern, validate_event, validate_limit
from raybus.reports.paging import iter_human_requests, iter_newest_rows
from raybus.supervision.controller.deployment import Deployment
from raybus.supervision.specs.application import AppSpec
from raybus.supervision.specs.limits import MAX_BYTES, Limits, get_limit_overrides

M = TypeVar("M", bound=Message)
E = TypeVar("E", bound=Message | Event)
T = TypeVar("T")


class RunClient:
    """Starts, finds and answers the runs of an app. It is the base class of `System`, which adds administration."""

    def __init__(self, deployment: Deployment, spec: AppSpec | None, clock: Clock) -> None:
        self._deployment = deployment
        self._is_owner = spec is not None
        self._clock = clock
        self._client = BrokerClient(deployment.connect_to_broker, deployment.shard_count, clock)
        self._message_types = dict(spec.message_types) if spec else {}
        self.publisher = Publisher(
            self._client,
            message_types=self._message_types,
            validate_message=self._validate_message,
            validate_payload=deployment.validate_payload if spec is None else None,
            max_bytes=MAX_BYTES,
        )
        """The publish path of `run`, `publish` and `map`, which the batch runner also uses directly."""
        self._fork_starter = ForkStarter(self._client, self.publisher, self._message_types, self.get_plan)

    def _create_run(self, id: str, session: str) -> Run:
        return Run(self._client, self._message_types, self._fork_starter, id, session)

    @property
    def _spec(self) -> AppSpec | None:
        """The app's current spec, which another client may have changed, or `None` in such a client."""
        return self._deployment.app_spec if self._is_owner else None

    def _validate_message(self, message: object, encoded: wire.OutgoingMessage) -> None:
        if encoded.is_unvalidated:
            validate_event(encoded, self.message_types)
        elif self._is_owner and (spec := self._deployment.app_spec) and encoded.topic not in spec.message_types:
            require_routed_class(message, encoded.topic, spec)

    async def run(
        self,
        message: Message | Event,
        session: str | None = None,
        id: str | None = None,
        limits: Limits | None = None,
        check: bool = True,
        *,
        tenant: str | None = None,
        priority: int = 0,
        if_busy: wire.IfBusy = "queue",
    ) -> Result:
        """Start a run with `message`, wait for it to end, and return its result.

        `session` selects the agents' state; by default the run has its own session. `id` is an idempotency key: the
        same id with an equal message refers to the existing run. `limits` overrides the app's limits. Mailboxes and
        rates serve runs of a higher `priority` first, and share their capacity equally between tenants. Everything that
        the run causes inherits its `tenant` and `priority`.

        `if_busy` applies if the session has open runs: "queue" starts this run behind them, "interrupt" cancels them
        first and lets their running `once` steps finish, and "reject" raises `Overloaded`.

        Raises `RunFailed` if `check` is true and the run fails or is cancelled, `TypeError` if the app has no route for
        `message`, `TooLarge` if it exceeds `max_bytes`, and `ValueError` if `id` belongs to another message or session.
        """
        publisher, overrides = self.publisher, None if limits is None else get_limit_overrides(limits)
        shard, request = publisher.build_request(message, session, id, overrides, True, tenant, priority, if_busy)
        result = Result(request.run, await publisher.publish(shard, request), self._message_types)
        return result.check() if check else result

    async def publish(
        self,
        message: Message | Event,
        session: str | None = None,
        id: str | None = None,
        limits: Limits | None = None,
        *,
        block: bool = True,
        tenant: str | None = None,
        priority: int = 0,
        if_busy: wire.IfBusy = "queue",
    ) -> Run:
        """Start a run with `message`, and return its handle once the run is durable.

        The other arguments and the exceptions are as for `run`. If a mailbox is full, the call waits, or with
        `block=False` raises `Overloaded`.
        """
        overrides = get_limit_overrides(limits)
        shard, request = self.publisher.build_request(message, session, id, overrides, False, tenant, priority, if_busy)
        request.block = block
        await self.publisher.publish(shard, request)
        return self._create_run(request.run, get_session_name(request.run, request.session))

    async def publish_and_wait(
        self,
        message: Message | Event,
        session: str | None = None,
        id: str | None = None,
        *,
        timeout: float,
        tenant: str | None = None,
        priority: int = 0,
        if_busy: wire.IfBusy = "queue",
    ) -> Result | Run:
        """Start a run, and return its result if it ends within `timeout` seconds, or else its handle.

        A returned run is durable. Raises `Overloaded` if a mailbox is full.
        """
        shard, request = self.publisher.build_request(
            message, session, id, None, timeout > 0, tenant, priority, if_busy
        )
        request.block = False
        if request.wait:
            try:
                async with asyncio.timeout(timeout):
                    return Result(request.run, await self.publisher.publish(shard, request), self._message_types)
            except TimeoutError:
                request = replace(request, wait=False, is_new_id=False)
        await self.publisher.publish(shard, request)
        return self._create_run(request.run, get_session_name(request.run, request.session))

    async def map(
        self,
        messages: Iterable[E] | AsyncIterable[E],
        id: Callable[[E], str] | None = None,
        concurrency: int = 1000,
        ordered: bool = True,
        *,
        session: Callable[[E], str] | None = None,
        limits: Limits | None = None,
        tenant: str | None = None,
        priority: int = 0,
    ) -> AsyncGenerator[Result, None]:
        """Start a run for each of `messages`, and yield the results, including those of failed runs.

        `messages` is read lazily, with at most `concurrency` runs and 128 MiB in flight. With `ordered`, results are in
        input order, and otherwise in completion order. `id` and `session` are functions that return those values for a
        message. `limits`, `tenant`, `priority` and the exceptions other than `RunFailed` are as for `run`.
        """
        for name, function in (("id", id), ("session", session)):
            if function is not None and not callable(function):
                raise TypeError(f"{name}= takes a function of the message, such as {name}=lambda doc: doc.path.")
        if isinstance(messages, Message | Event):
            raise TypeError("system.map takes many messages. For a single one, use system.run.")
        publisher, overrides = self.publisher, get_limit_overrides(limits)

        def start_run(message: E) -> tuple[tuple[int, wire.StartRun], "asyncio.Future[Any]", int]:
            shard, request = key = publisher.build_request(
                message, None if session is None else session(message), None if id is None else id(message),
                overrides, True, tenant, priority,
            )  # fmt: skip
            return key, publisher.submit(shard, request), measure_request(request)

        async with aclosing(map_bounded(messages, start_run, require_int("concurrency", concurrency), ordered)) as runs:
            async for (shard, request), future in runs:
                try:
                    response = future.result()
                except RunIdConflict as error:
                    response = await publisher.resolve_id_conflict(shard, request, error)
                yield Result(request.run, response, self._message_types)

    def subscribe(self, pattern: str | type[Message]) -> Subscription:
        """Return an async iterator of the future events that match `pattern`, a topic pattern or a message class.

        A subscription is not durable. To receive every event across restarts, use an observer.
        """
        return Subscription(self._client, resolve_pattern(pattern))

    @property
    def message_types(self) -> Mapping[str, type[Message]]:
        """The app's message classes by topic, or an empty mapping if this process only connected to the app."""
        return spec.message_types if (spec := self._spec) else {}

    @property
    def shard_count(self) -> int:
        """The number of broker shards."""
        return self._client.shard_count

    async def get_plan(self) -> Plan:
        """Return the app's wiring and limits as data."""
        return await self._deployment.get_plan()

    async def query_shard(self, shard: int, query: wire.Query[T]) -> T:
        """Return the result of `query` on the broker of `shard`. `raybus.reports` is built on this."""
        return await self._client.query_shard(shard, query)

    async def _query_all_shards(self, query: wire.Query[list[T]]) -> list[T]:
        return [row for rows in await self._client.query_all_shards(query) for row in rows]

    async def get(self, id: str) -> Run:
        """Return the handle of the run `id`. Raises `NotFound` if there is none."""
        rows: list[RunRow] = await self._query_all_shards(wire.ListRuns(id=require_key("id", id)))
        if not rows:
            raise make_run_not_found_error(id)
        return self._create_run(id, rows[0].session)

    async def runs(
        self, status: str | None = None, *, session: str | None = None, limit: int | None = None
    ) -> list[Run]:
        """Return the runs with `status` in `session`, oldest first. With `limit`, return only that many of the latest.

        A filter of None matches all runs. Raises `ValueError` for an unknown `status`.
        """
        if status is not None:
            require_choice("status", status, RUN_STATUSES)
        query = wire.ListRuns(status=status, session=require_optional_key("session", session))
        rows = [row async for _, row in iter_newest_rows(self, query, lambda row: row.started, validate_limit(limit))]
        rows.sort(key=lambda row: row.started, reverse=True)
        return [self._create_run(row.id, row.session) for row in reversed(rows)]

    @overload
    async def requests(self, kind: type[M], session: str | None = None) -> list[Request[M]]: ...
    @overload
    async def requests(self, kind: None = None, session: str | None = None) -> list[Request[Any]]: ...
    async def requests(self, kind: type[Message] | None = None, session: str | None = None) -> list[Request[Any]]:
        """Return the open human requests, oldest first, optionally only those of the class `kind` or in `session`."""
        topic = None if kind is None else get_message_topic(kind, "system.requests")
        query = wire.ListHumanRequests(topic=topic, session=require_optional_key("session", session))
        rows = [row async for row in iter_human_requests(self, query)]
        return [
            Request(
                format_event_id(row.run, row.delivery),
                row.run,
                row.session,
                decode_envelope(row.event, row.run, row.session, self._message_types)
                if kind is None
                else decode_message(row.event, kind),
                None if row.expires is None else datetime.fromtimestamp(row.expires, UTC),
            )
            for row in sorted(rows, key=lambda row: row.event.time)
        ]

    async def answer(
        self, request_id: str, message: Message | Event, *, by: str | None = None, idempotency_key: str | None = None
    ) -> None:
        """Answer the human request `request_id` with `message`. `by` names who answers, and is stored with the answer.

        Repeating a call with its `idempotency_key`, which must be unique in the run, succeeds and has no effect.
        Raises `NotFound` for an unknown id, `AlreadyAnswered` if the request is no longer open, and `TypeError` or
        `InvalidValue` if `message` is not a valid answer.
        """
        if not isinstance(request_id, str):
            raise TypeError(f"system.answer takes the id of a request, as in request.id, got {request_id!r:.80}.")
        encoded, by = encode_message(message), require_optional_key("by", by)
        token = require_optional_key("idempotency_key", idempotency_key) or token_hex(8)
        if encoded.is_unvalidated:
            validate_event(encoded, self.message_types)
        if encoded.is_unvalidated:  # This process lacks the class, and an invalid answer must not consume the request.
            await self._deployment.validate_payload(encoded.topic, encoded.payload)
        run_id, delivery_id = parse_event_id(request_id) or ("", 0)
        rows = await self._query_all_shards(wire.ListRuns(id=require_key("id", run_id))) if run_id else []
        if not rows:
            raise NotFound(f"There is no request {request_id!r}. system.requests() lists the open ones.")
        shard = get_shard(rows[0].session, self._client.shard_count)
        if isinstance(encoded, wire.MessageWithBlobs):
            blob_transfer = self.publisher.blob_transfer
            await blob_transfer.store_blobs(shard, rows[0].session, run_id, encoded.blob_contents, delivery_id)
        await self._client.call(shard, wire.AnswerHumanRequest(0, run_id, delivery_id, encoded, token, by))
