"""Remote procedure calls to the controller. A method's type annotations determine how its arguments are decoded."""

import asyncio
import itertools
import types
import typing
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, TypeVar

from msgspec import Struct, msgpack

from raybus.actors.errors import RaybusError, rebuild_error
from raybus.actors.protocol.channel import Channel
from raybus.cluster.transport import endpoints
from raybus.supervision.tree.lifecycle import ProcessFailure, ProcessFailureError, describe_error

T = TypeVar("T")
RpcMethod = Callable[..., Awaitable[Any]]


class RpcRequest(Struct, array_like=True, tag=True):
    """A call of `method`. `arguments` is a msgpack array."""

    call_id: int
    method: str
    arguments: bytes


class RpcCancel(Struct, array_like=True, tag=True):
    """Cancels the call `call_id`."""

    call_id: int


class RpcResponse(Struct, array_like=True, tag=True):
    """The msgpack `result` of a call, unless `error` or `failure` is set."""

    call_id: int
    result: bytes = b""
    error: tuple[str, str] | None = None
    """The class name and message of an error that the client raises again."""
    failure: ProcessFailure | None = None
    """Any other exception, with its traceback."""


class Endpoint(Struct, frozen=True):
    """The address of a controller or a broker, with the secret that all processes of the app share."""

    address: endpoints.Address
    secret: bytes


class DisconnectedError(ConnectionError):
    """The connection closed before the call's response arrived."""

    def __init__(self) -> None:
        super().__init__("The connection to the app's controller has closed.")


_argument_decoders: "dict[str, msgpack.Decoder[Any]]" = {}


def _get_argument_decoder(method: RpcMethod) -> "msgpack.Decoder[Any]":
    if method.__qualname__ not in _argument_decoders:
        parameter_types = tuple(hint for name, hint in typing.get_type_hints(method).items() if name != "return")
        _argument_decoders[method.__qualname__] = msgpack.Decoder(types.GenericAlias(tuple, parameter_types))
    return _argument_decoders[method.__qualname__]


class RpcServer:
    """Serves `methods` by name on one channel. When the channel closes, calls in progress are cancelled."""

    def __init__(self, channel: Channel, methods: Mapping[str, RpcMethod]) -> None:
        self.channel = channel
        self.disconnected = asyncio.get_running_loop().create_future()
        self._methods = methods
        self._call_tasks: dict[int, asyncio.Task[None]] = {}

    def on_items(self, items: list[RpcRequest | RpcCancel]) -> None:
        for item in items:
            if isinstance(item, RpcRequest):
                self._call_tasks[item.call_id] = asyncio.create_task(self._handle_request(item))
            elif task := self._call_tasks.pop(item.call_id, None):
                task.cancel()

    def on_drained(self) -> None:
        """Do nothing: the server sends only responses, so it needs no flow control."""

    def on_closed(self) -> None:
        self.disconnected.set_result(None)
        for task in self._call_tasks.values():
            task.cancel()

    async def _handle_request(self, request: RpcRequest) -> None:
        try:
            method = self._methods[request.method]
            arguments = _get_argument_decoder(method).decode(request.arguments)
            response = RpcResponse(request.call_id, msgpack.encode(await method(*arguments)))
        except (RaybusError, ValueError, TypeError) as error:
            response = RpcResponse(request.call_id, error=(type(error).__name__, str(error)))
        except Exception as error:
            response = RpcResponse(request.call_id, failure=describe_error(error))
        self._call_tasks.pop(request.call_id, None)
        self.channel.send([response])


class RpcClient:
    """A connection to an `RpcServer`. Create it with `connect`. `disconnected` completes when it closes."""

    _channel: Channel

    def __init__(self) -> None:
        self.disconnected = asyncio.get_running_loop().create_future()
        self._call_ids = itertools.count()
        self._pending_calls: dict[int, asyncio.Future[RpcResponse | None]] = {}

    @classmethod
    async def connect(cls, endpoint: Endpoint) -> "RpcClient":
        """Return a client that is connected to `endpoint`. Raises `OSError` if the connection fails."""
        client = cls()
        await endpoints.connect(endpoint.address, endpoint.secret, RpcResponse, client._attach_channel)
        return client

    async def close(self) -> None:
        """Close the connection, and wait until it is closed."""
        self._channel.close()
        await asyncio.shield(self.disconnected)

    def send_request(self, method: str, *arguments: object) -> "asyncio.Future[RpcResponse | None]":
        """Send a request immediately, and return the future of its response.

        The result is `None` if the connection closes first. Cancelling the future cancels the call on the server.
        """
        future: asyncio.Future[RpcResponse | None] = asyncio.get_running_loop().create_future()
        if self.disconnected.done():
            future.set_result(None)
            return future
        call_id = next(self._call_ids)
        self._channel.send([RpcRequest(call_id, method, msgpack.encode(arguments))])
        self._pending_calls[call_id] = future
        future.add_done_callback(lambda _: self._cancel_if_pending(call_id))
        return future

    async def call(self, result_type: type[T], method: str, *arguments: object) -> T:
        """Call `method`, and return its result decoded as `result_type`.

        Raises `DisconnectedError` if the connection closes first. The method's `RaybusError`, `ValueError` or
        `TypeError` is raised again, and any other exception as `ProcessFailureError`.
        """
        response = await self.send_request(method, *arguments)
        if response is None:
            raise DisconnectedError
        if response.error:
            raise rebuild_error(*response.error)
        if response.failure:
            raise ProcessFailureError(response.failure)
        return msgpack.decode(response.result, type=result_type)

    def on_items(self, items: list[RpcResponse]) -> None:
        for response in items:
            if (future := self._pending_calls.pop(response.call_id, None)) and not future.done():
                future.set_result(response)

    def on_drained(self) -> None:
        """Do nothing: callers wait for their responses, which provides the flow control."""

    def on_closed(self) -> None:
        self.disconnected.set_result(None)
        for future in self._pending_calls.values():
            if not future.done():
                future.set_result(None)

    def _attach_channel(self, channel: Channel) -> "RpcClient":
        self._channel = channel
        return self

    def _cancel_if_pending(self, call_id: int) -> None:
        if self._pending_calls.pop(call_id, None):
            self._channel.send([RpcCancel(call_id)])
