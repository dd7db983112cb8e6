"""The path by which a message from outside a turn starts a run: validate, reserve the id, send, resolve a conflict."""

import asyncio
import itertools
import sys
import time
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from secrets import token_hex
from typing import Any, get_args

from msgspec.structs import astuple, replace

from raybus.actors import tracing
from raybus.actors.client.blob_transfer import BlobTransfer
from raybus.actors.client.broker_client import BrokerClient
from raybus.actors.errors import RunIdConflict, TooLarge
from raybus.actors.messages import Message, find_known_type
from raybus.actors.protocol.blobs import BlobContents
from raybus.actors.protocol.plan import LimitOverrides
from raybus.actors.protocol.records import RunStarted
from raybus.actors.protocol.wire import GetRunRecords, IfBusy, MessageWithBlobs, OutgoingMessage, ReserveRunId, StartRun
from raybus.actors.serialization.envelopes import are_payloads_equal, encode_message
from raybus.actors.sharding import get_session_name, get_shard
from raybus.actors.validation import require_choice, require_key, require_priority


class _RequestWithBlobs(StartRun, gc=True):
    """A request with the blobs to store before it. Only the fields of `StartRun` are sent."""

    blob_contents: BlobContents = {}


def measure_request(request: StartRun) -> int:
    """Return the size of the payload and the blobs that `request` keeps in memory."""
    if type(request) is _RequestWithBlobs:
        return len(request.payload) + sum(len(content or b"") for content in request.blob_contents.values())
    return len(request.payload)


def get_blob_contents(request: StartRun) -> BlobContents:
    """Return the blobs that must be stored before `request` is sent."""
    return request.blob_contents if isinstance(request, _RequestWithBlobs) else {}


class Publisher:
    """Starts runs through `client`, for `System`, the batch runner and the bridges.

    `message_types` maps topics to the classes that decode them. `validate_message(message, encoded)` checks each
    untyped `Event`, and the first typed message on each topic. `validate_payload(topic, payload)` checks a payload that
    is still unvalidated after that, in a process that has its class. `max_bytes` bounds an encoded message.
    """

    def __init__(
        self,
        client: BrokerClient,
        *,
        message_types: Mapping[str, type[Message]] | None = None,
        validate_message: Callable[[object, OutgoingMessage], None] | None = None,
        validate_payload: Callable[[str, bytes], Awaitable[None]] | None = None,
        max_bytes: int = sys.maxsize,
    ) -> None:
        self._client = client
        self.blob_transfer = BlobTransfer(client)
        self._uploading_sessions = self.blob_transfer.uploading_sessions
        self._unstarted_task_count = 0
        self._shard_count = client.shard_count
        self._message_types = {} if message_types is None else message_types
        self._validate_message = validate_message
        self._validate_payload = validate_payload
        self._max_bytes = max_bytes
        self._validated_topics: set[str] = set()
        # Ascending ids keep the journal's indexes compact.
        self._id_prefix = f"{int(time.time()):08x}{token_hex(5)}"
        self._id_counter = itertools.count(1)

    def build_request(
        self,
        message: object,
        session: str | None,
        run_id: str | None,
        limits: LimitOverrides | None,
        wait: bool,
        tenant: str | None = None,
        priority: int = 0,
        if_busy: IfBusy = "queue",
    ) -> tuple[int, StartRun]:
        """Return the shard and the request that start a run with `message`. A `run_id` of None is generated.

        With `wait`, the response is the run's result. Raises `TypeError` or `ValueError` for an invalid argument.
        """
        encoded = encode_message(message)
        if encoded.is_unvalidated or encoded.topic not in self._validated_topics:
            is_typed = not encoded.is_unvalidated
            if self._validate_message is not None:
                self._validate_message(message, encoded)
            if is_typed:
                self._validated_topics.add(encoded.topic)
        if len(encoded.payload) > self._max_bytes:
            raise TooLarge(
                f"The {encoded.topic!r} message exceeds {self._max_bytes:,} bytes. Put the data in a Blob field."
            )
        run = f"{self._id_prefix}{next(self._id_counter):06x}" if run_id is None else require_key("id", run_id)
        if session is not None:
            session = require_key("session", session)
        shard = 0 if self._shard_count == 1 else get_shard(get_session_name(run, session), self._shard_count)
        trace = tracing.get_current_traceparent()
        request = StartRun(
            0, run, encoded.topic, encoded.payload, wait, run_id is None, session, limits, encoded.is_unvalidated, trace
        )
        if tenant is not None:
            request.tenant = require_key("tenant", tenant)
        if type(priority) is not int or priority:
            request.priority = require_priority(priority)
        if if_busy != "queue":
            require_choice("if_busy", if_busy, get_args(IfBusy))
            request.if_busy = if_busy
        if type(encoded) is MessageWithBlobs:
            request = _RequestWithBlobs(*astuple(request))
            request.blob_contents = encoded.blob_contents
        return shard, request

    async def publish(self, shard: int, request: StartRun) -> Any:
        """Send `request` and return the response. Raises `RunIdConflict` if its id belongs to another message."""
        try:
            if request.is_unvalidated or not request.is_new_id:
                await self.prepare_request(request)
            if self._uploading_sessions or type(request) is not StartRun:
                return await self._send_after_uploads(shard, request)
            return await self._client.request(shard, request)
        except RunIdConflict as error:
            return await self.resolve_id_conflict(shard, request, error)

    def submit(self, shard: int, request: StartRun) -> "asyncio.Future[Any]":
        """Send `request`, without a task where possible, and return the future of its response.

        If the future raises `RunIdConflict`, pass that to `resolve_id_conflict`. With `skip_payload_check`, the
        caller has matched the id to its message and session, so the id is not reserved.
        """
        if (request.is_unvalidated and self._validate_payload is not None) or (
            not request.is_new_id and self._shard_count > 1 and not request.skip_payload_check
        ):
            return asyncio.ensure_future(self._prepare_and_send(shard, request))
        if self._uploading_sessions or self._unstarted_task_count or type(request) is not StartRun:
            # A task takes its session's lock only when it starts, so until then later requests follow it as tasks.
            task = asyncio.ensure_future(self._send_after_uploads(shard, request))
            self._unstarted_task_count += 1
            task.get_loop().call_soon(self._count_started_task)
            return task
        response: asyncio.Future[Any] = asyncio.Future()
        self._client.send_request(shard, request, response)
        return response

    async def publish_in_order(self, requests: Sequence[StartRun]) -> list[ValueError | None]:
        """Start the runs of `requests` in order, and return for each the error that rejected it, or None."""

        async def send_request(request: StartRun, preparation_error: ValueError | None) -> None:
            shard = get_shard(get_session_name(request.run, request.session), self._shard_count)
            try:
                if preparation_error is not None:
                    raise preparation_error
                await self._client.request(shard, request)
            except RunIdConflict as error:
                await self.resolve_id_conflict(shard, request, error)

        # Reservations complete in any order, so all of them precede the first send.
        preparation_errors = await _gather_rejections(map(self.prepare_request, requests))
        return await _gather_rejections(map(send_request, requests, preparation_errors))

    async def resolve_id_conflict(self, shard: int, request: StartRun, error: RunIdConflict) -> Any:
        """Return the response of the existing run if its first message equals that of `request`, else raise `error`.

        A broker compares bytes, so it rejects a known id whose message is equal but encoded differently.
        """
        records, _ = await self._client.query_shard(shard, GetRunRecords(run=request.run))
        first_event = next((record.event for record in records if isinstance(record, RunStarted)), None)
        if first_event is None or first_event.topic != request.topic:
            raise error
        message_type = self._message_types.get(request.topic) or find_known_type(request.topic)
        if not are_payloads_equal(first_event.payload, request.payload, message_type):
            raise error
        return await self._send_after_uploads(shard, replace(request, skip_payload_check=True))

    async def prepare_request(self, request: StartRun) -> None:
        """Validate a payload whose class this process lacks, and bind a caller's run id to its session."""
        if request.is_unvalidated and self._validate_payload is not None:
            await self._validate_payload(request.topic, request.payload)
        if not request.is_new_id and self._shard_count > 1:
            await self._client.call_all(ReserveRunId(0, request.run, request.session))

    async def _prepare_and_send(self, shard: int, request: StartRun) -> Any:
        await self.prepare_request(request)
        return await self._send_after_uploads(shard, request)

    def _count_started_task(self) -> None:
        self._unstarted_task_count -= 1

    async def _send_after_uploads(self, shard: int, request: StartRun) -> Any:
        """Send `request` once its blobs, and those of the earlier requests of its session, are stored."""
        if isinstance(request, _RequestWithBlobs):
            return await self.blob_transfer.start_run(shard, StartRun(*astuple(request)[:-1]), request.blob_contents)
        return await self.blob_transfer.start_run(shard, request, {})


async def _gather_rejections(calls: Iterable[Awaitable[None]]) -> list[ValueError | None]:
    """Await all `calls`, and return the `ValueError` of each, or None. Any other exception is raised."""
    rejections: list[ValueError | None] = []
    for outcome in await asyncio.gather(*calls, return_exceptions=True):
        if outcome is not None and not isinstance(outcome, ValueError):
            raise outcome
        rejections.append(outcome)
    return rejections
