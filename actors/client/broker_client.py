"""The client for requests to brokers. Pending requests survive a broker's restart."""

import asyncio
from collections import deque
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar, overload

import msgspec
from msgspec.structs import replace

from raybus.actors.clock import Clock
from raybus.actors.errors import JournalUnavailable, SystemStopped, rebuild_error
from raybus.actors.protocol.channel import Channel, Connector, FlowControl
from raybus.actors.protocol.wire import (
    BrokerRequest,
    CancelRequest,
    ErrorResponse,
    GetReplicaStats,
    Query,
    RunResultPart,
    RunResultResponse,
    StartRun,
    SubscribeTopic,
)

T = TypeVar("T")

StreamCallback = Callable[[Any], None]
"""Receives each response to a streaming request, or the exception that ends the request."""

BROKER_RESPONSE_TIMEOUT_SECONDS = 30.0
_LIVENESS_CHECK_COUNT = 15
"""The number of liveness checks within one response timeout."""
_MAX_BATCH_SIZE = 256


@cache
def _get_decoder(result_type: Any) -> Callable[[bytes], Any]:
    return msgspec.msgpack.Decoder(result_type).decode


class _ShardConnection:
    """The connection to one shard. A request stays pending until its response, and is resent after a reconnect."""

    def __init__(self, client: "BrokerClient", shard: int) -> None:
        self._client = client
        self._shard = shard
        self.loop = asyncio.get_running_loop()
        self.pending: dict[int, tuple[BrokerRequest, asyncio.Future[Any] | StreamCallback]] = {}
        self.result_parts: dict[int, list[RunResultPart]] = {}
        self._channel: Channel | None = None
        self._flow_control: FlowControl | None = None
        self._outgoing: deque[BrokerRequest] = deque()
        self._disconnected = asyncio.Event()
        self._liveness_timer: asyncio.TimerHandle | None = None
        self._silent_check_count = 0
        """The number of liveness checks since the broker's last message."""
        self._is_established = False
        """Whether the current connection was already open at the previous liveness check."""
        self.task = asyncio.create_task(self._maintain_connection())

    async def _maintain_connection(self) -> None:
        try:
            while True:
                self._disconnected.clear()
                await self._client.connect(self._shard, self._on_connected)
                await self._disconnected.wait()
        except Exception as error:
            self._client.abort(error)

    def _on_connected(self, channel: Channel) -> "_ShardConnection":
        if self._client.close_error:
            self.loop.call_soon(channel.close)
            return self
        self._channel = channel
        self._flow_control = channel if isinstance(channel, FlowControl) else None
        self._outgoing = deque(request for request, _ in self.pending.values())
        self.loop.call_soon(self._flush)
        return self

    def send(self, request: BrokerRequest) -> None:
        if self._liveness_timer is None:
            self._schedule_liveness_check()
        if self._channel is None:
            return
        if not self._outgoing:
            self.loop.call_soon(self._flush)
        self._outgoing.append(request)

    def _flush(self) -> None:
        channel, outgoing = self._channel, self._outgoing
        while channel is not None and outgoing and not channel.is_congested:
            batch = [outgoing.popleft() for _ in range(min(len(outgoing), _MAX_BATCH_SIZE))]
            if self._flow_control is None:
                channel.send(batch)
            else:  # One frame at a time, so that the write buffer has no copy of the requests that must wait.
                unsent_requests = iter(batch)
                if not self._flow_control.send_frame(unsent_requests):
                    return
                outgoing.extendleft(reversed([*unsent_requests]))

    def on_drained(self) -> None:
        self._silent_check_count = 0  # The broker is reading, and a ping may be queued behind large requests.
        self._flush()

    def on_items(self, items: list[Any]) -> None:
        self._silent_check_count = 0
        pending = self.pending
        for response in items:
            entry = pending.get(response.call)
            if entry is None:
                continue
            waiter, response_type = entry[1], type(response)
            if response_type is RunResultPart:
                self.result_parts.setdefault(response.call, []).append(response)
                continue
            if self.result_parts and (parts := self.result_parts.pop(response.call, None)):
                response.outputs = [output for part in (*parts, response) for output in part.outputs]
                response.dead_letters = [entry for part in (*parts, response) for entry in part.dead_letters]
            is_error = response_type is ErrorResponse
            if isinstance(waiter, asyncio.Future) or response_type is RunResultResponse or is_error:
                del pending[response.call]
            _deliver_outcome(waiter, rebuild_error(response.error_type, response.message) if is_error else response)

    def on_closed(self) -> None:
        self._channel = None
        self._outgoing.clear()
        self.result_parts.clear()
        for request, _ in self.pending.values():
            if type(request) is StartRun:
                request.is_new_id = False
        self._is_established = False
        self._disconnected.set()

    def _check_liveness(self) -> None:
        """Fail the pending requests if the broker is down, blocked in a commit, or crashing at every commit.

        A long run produces no messages either, so a silent broker is pinged once its connection is established.
        """
        self._liveness_timer = None
        self._silent_check_count += 1
        if not self.pending:
            self._silent_check_count = 0
        elif self._silent_check_count > _LIVENESS_CHECK_COUNT:
            self._silent_check_count = 0
            error = JournalUnavailable(
                f"Broker shard {self._shard} did not respond within timeout={self._client.response_timeout:g}s. "
                "See the broker's log. Accepted events remain in the journal, and resume when it is available."
            )
            self.fail_pending(error, excluded_type=SubscribeTopic)
        else:
            if self._is_established and self._silent_check_count > 2:
                self.send(GetReplicaStats(0, ""))
            self._is_established = self._channel is not None
            self._schedule_liveness_check()

    def _schedule_liveness_check(self) -> None:
        # Counting checks in real time keeps an advanced test clock or a blocked event loop from causing a timeout.
        if self._liveness_timer is None and (timeout := self._client.response_timeout) is not None:
            self._liveness_timer = self.loop.call_later(timeout / _LIVENESS_CHECK_COUNT, self._check_liveness)

    def fail_pending(self, error: Exception, excluded_type: type | None = None) -> None:
        """Fail each pending request with a copy of `error`, except the requests of `excluded_type`."""
        for request_id, (request, waiter) in list(self.pending.items()):
            if type(request) is not excluded_type:
                del self.pending[request_id]
                self.result_parts.pop(request_id, None)
                _deliver_outcome(waiter, type(error)(*error.args))

    def shut_down(self, error: Exception) -> None:
        """Flush and close the connection, and fail the pending requests with `error`."""
        if self._liveness_timer is not None:
            self._liveness_timer.cancel()
        self.task.cancel()
        self._flush()
        if self._channel is not None:
            self._channel.close()
        self.fail_pending(error)


def _deliver_outcome(waiter: "asyncio.Future[Any] | StreamCallback", outcome: object) -> None:
    if not isinstance(waiter, asyncio.Future):
        waiter(outcome)
    elif waiter.done():
        pass
    elif isinstance(outcome, Exception):
        waiter.set_exception(outcome)
    else:
        waiter.set_result(outcome)


class BrokerClient:
    """Sends requests to an app's brokers. It connects to a shard on first use, or to all shards in `start`.

    A request raises the error that the broker reports, `JournalUnavailable` if the broker sends nothing for
    `response_timeout` seconds (`None` waits forever), or `close_error` once the client is closed.
    """

    def __init__(
        self,
        connect: Connector,
        shard_count: int,
        clock: Clock,
        response_timeout: float | None = BROKER_RESPONSE_TIMEOUT_SECONDS,
    ) -> None:
        self.connect = connect
        self.shard_count = shard_count
        self.clock = clock
        self.response_timeout = response_timeout
        self.close_error: Exception | None = None
        self.is_stopped = False
        """Whether the client was closed by a graceful stop, not by a failure."""
        self.is_error_reported = False
        """Whether any request has raised `close_error`."""
        self._connections: dict[int, _ShardConnection] = {}
        self._call_count = 0

    async def start(self) -> None:
        """Start connecting to every shard, without waiting for the connections."""
        for shard in range(self.shard_count):
            self._get_connection(shard)

    def _get_connection(self, shard: int) -> _ShardConnection:
        return self._connections.get(shard) or self._connections.setdefault(shard, _ShardConnection(self, shard))

    def raise_if_closed(self) -> None:
        """Raise a copy of `close_error` if the client is closed."""
        if self.close_error is not None:
            self.is_error_reported = True
            raise type(self.close_error)(*self.close_error.args)

    def send_request(self, shard: int, request: BrokerRequest, waiter: "asyncio.Future[Any] | StreamCallback") -> None:
        """Assign `request.call` and send `request` to `shard`.

        A future as `waiter` gets the first response. A callback gets every response, until `cancel_request`.
        Raises `RuntimeError` outside the event loop that made the connection.
        """
        if self.close_error is not None:
            self.raise_if_closed()
        connection = self._connections.get(shard) or self._get_connection(shard)
        if asyncio.get_running_loop() is not connection.loop:
            raise RuntimeError(
                "A system belongs to the event loop that started it. From another thread, "
                "use asyncio.run_coroutine_threadsafe(system.run(...), that_loop)."
            )
        self._call_count = request.call = self._call_count + 1
        connection.pending[request.call] = (request, waiter)
        connection.send(request)

    def cancel_request(self, shard: int, request: BrokerRequest) -> None:
        """Stop waiting for `request`, and notify the broker of `shard` if it was still pending."""
        connection = self._connections[shard]
        if connection.pending.pop(request.call, None) is not None:
            connection.result_parts.pop(request.call, None)
            connection.send(CancelRequest(request.call, getattr(request, "run", None) or ""))

    async def request(self, shard: int, request: BrokerRequest) -> Any:
        """Send `request` to `shard`, and return the response message."""
        response = asyncio.get_running_loop().create_future()
        self.send_request(shard, request, response)
        try:
            return await response
        except asyncio.CancelledError:
            self.cancel_request(shard, request)
            raise

    @overload
    async def call(self, shard: int, request: BrokerRequest, result_type: None = None) -> None: ...
    @overload
    async def call(self, shard: int, request: BrokerRequest, result_type: type[T]) -> T: ...
    async def call(self, shard: int, request: BrokerRequest, result_type: Any = None) -> Any:
        """Send `request` to `shard`, and return its result decoded as `result_type`, if that is given."""
        response = await self.request(shard, request)
        return None if result_type is None else _get_decoder(result_type)(response.body)

    async def call_all(self, request: BrokerRequest, result_type: Any = None) -> list[Any]:
        """Send a copy of `request` to every shard, and return the results in shard order.

        If any shard fails, the first error is raised after all shards have responded.
        """
        if self.shard_count == 1:
            return [await self.call(0, replace(request), result_type)]
        calls = (self.call(shard, replace(request), result_type) for shard in range(self.shard_count))
        results = await asyncio.gather(*calls, return_exceptions=True)
        for result in results:
            if isinstance(result, BaseException):
                raise result
        return results

    async def query_shard(self, shard: int, query: Query[T]) -> T:
        """Send a copy of `query` to `shard`, and return its result."""
        result: T = await self.call(shard, replace(query), query.get_result_type())
        return result

    async def query_all_shards(self, query: Query[T]) -> list[T]:
        """Send a copy of `query` to every shard, and return the results in shard order."""
        return await self.call_all(query, query.get_result_type())

    def abort(self, error: Exception | None = None) -> None:
        """Fail all pending and future requests with `error`, or with `SystemStopped` for a graceful stop."""
        if self.close_error is None:
            self.is_stopped = error is None
            self.close_error = error or SystemStopped("The system has stopped. Its open runs resume at the next start.")
            for connection in self._connections.values():
                self.is_error_reported |= bool(connection.pending)
                connection.shut_down(self.close_error)

    async def close(self) -> None:
        """Stop gracefully, and wait for the connection tasks to end."""
        self.abort()
        if self._connections:
            await asyncio.wait([connection.task for connection in self._connections.values()])
