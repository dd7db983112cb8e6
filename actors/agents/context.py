"""`Context`: the calls that a handler can make during its turn."""

from collections.abc import Awaitable, Callable, Coroutine, Iterable
from datetime import timedelta
from decimal import Decimal
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, ParamSpec, Protocol, TypeAlias, TypeVar, overload

from raybus.actors.messages import Event, Failed, Message, State
from raybus.actors.protocol.wire import StartTurn
from raybus.actors.serialization.envelopes import build_event
from raybus.actors.user_keys import parse_user_session

if TYPE_CHECKING:
    from raybus.actors.agents.agent import Agent, AgentSpec

P = ParamSpec("P")
T = TypeVar("T")
A = TypeVar("A", bound=Message)
B = TypeVar("B", bound=Message)
C = TypeVar("C", bound=Message)
S = TypeVar("S", bound=State)

Async: TypeAlias = Coroutine[Any, Any, T]
Replies: TypeAlias = type[A] | tuple[type[A], ...]


class ContextRuntime(Protocol):
    """The operations behind `Context`. `raybus.actors.replica.runtime.handler_runtime` implements them."""

    request: StartTurn

    def track_call(self, name: str, call: Async[T], /) -> Async[T]: ...
    def compute_key(self) -> str: ...
    def publish(self, message: object, delay: float | timedelta | None, session: str | None, /) -> None: ...
    def ask(self, message: object, replies: tuple[Any, ...], /) -> Async[Any]: ...
    def gather(self, messages: Iterable[object], reply: Any, return_exceptions: bool, /) -> Async[list[Any]]: ...
    def run_step(self, kind: str, name: str, function: Any, args: Any, kwargs: Any, /) -> Async[Any]: ...
    def get_state(self, agent: object, session: str, state_type: Any, /) -> Async[Any]: ...
    def spend_tokens(
        self, tokens: int, cost: float | Decimal | None, model: str | None, output_tokens: int, cached_tokens: int, /
    ) -> None: ...
    def reserve_tokens(self, tokens: int, cost: float | Decimal | None, model: str | None, /) -> Async[None]: ...
    def wait_for_rate(self, name: str, n: int, /) -> Async[None]: ...
    def stream(self, content: object, /) -> None: ...
    def retract(self) -> None: ...


class Context:
    """One attempt of one turn. A handler receives it by annotating a parameter with this class."""

    def __init__(self, runtime: ContextRuntime) -> None:
        self._runtime = runtime
        self._request = runtime.request

    @cached_property
    def event(self) -> Event:
        """The event that the turn handles. In a join, the one with the longest causal chain."""
        request = self._request
        return build_event(request.event, request.run, request.session, request.max_hops)

    @property
    def run(self) -> str:
        """The id of the run."""
        return self._request.run

    @property
    def session(self) -> str:
        """The name of the run's session."""
        return self._request.session

    @property
    def user(self) -> str | None:
        """The name of the gateway's user or approver who owns the session, or None for any other session."""
        owner_and_name = parse_user_session(self.session)
        return None if owner_and_name is None else owner_and_name[0]

    @property
    def tenant(self) -> str | None:
        """The tenant of the run, or None if it has none. A spawned run has that of its parent."""
        return self._request.tenant

    @property
    def priority(self) -> int:
        """The priority of the run. A spawned run has that of its parent."""
        return self._request.priority

    @property
    def attempt(self) -> int:
        """The number of this attempt, from 1."""
        return self._request.attempt

    @property
    def key(self) -> str:
        """An idempotency key that is the same on every attempt. Each step has its own."""
        return self._runtime.compute_key()

    def publish(
        self, message: Message | Event, delay: float | timedelta | None = None, session: str | None = None
    ) -> None:
        """Send `message` when the turn commits: after `delay`, and with `session` as a new run in that session.

        `delay` is in seconds. A negative one, as `due - now` is when the time has passed, counts as zero. Raises
        `InvalidValue` if the message cannot be stored, and `TooLarge` if it exceeds `max_bytes`.
        """
        self._runtime.publish(message, delay, session)

    @overload
    def ask(self, message: Message | Event, reply: Replies[A]) -> Async[A]: ...
    @overload
    def ask(self, message: Message | Event, reply: type[A], other: type[B], /) -> Async[A | B]: ...
    @overload
    def ask(self, message: Message | Event, reply: type[A], other: type[B], /, *more: type[C]) -> Async[A | B | C]: ...
    def ask(self, message: Message | Event, reply: Any = None, *more: Any) -> Async[Any]:
        """Publish `message` now, and return the first message of a `reply` type that it causes.

        Raises `Failed` as soon as no reply can arrive, and `Diverged` if it changes an earlier attempt's request to a
        human.
        """
        return self._runtime.track_call("ask", self._runtime.ask(message, (reply, *more)))

    @overload
    def gather(
        self, messages: Iterable[Message | Event], reply: Replies[A], return_exceptions: Literal[False] = False
    ) -> Async[list[A]]: ...
    @overload
    def gather(
        self, messages: Iterable[Message | Event], reply: Replies[A], return_exceptions: bool
    ) -> Async[list[A | Failed]]: ...
    def gather(
        self, messages: Iterable[Message | Event], reply: Any = None, return_exceptions: bool = False
    ) -> Async[Any]:
        """Ask each of `messages` concurrently, and return the replies in the order asked.

        `reply` is a message type or a tuple of them. Raises the first `Failed`, unless `return_exceptions` puts it in
        the list.
        """
        return self._runtime.track_call("gather", self._runtime.gather(messages, reply, return_exceptions))

    @overload
    def step(self, name: str, fn: Callable[P, Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs) -> Async[T]: ...
    @overload
    def step(self, name: str, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Async[T]: ...
    def step(self, name: str, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Async[Any]:
        """Call `fn(*args, **kwargs)` and record its result under `name`. A later attempt gets the record.

        `fn` may be async or synchronous. Raises what it raises, `InvalidValue` or `TooLarge` if its result cannot be
        stored, and `Diverged` if an earlier attempt made the call differently and had an effect.
        """
        return self._runtime.track_call("step", self._runtime.run_step("step", name, fn, args, kwargs))

    @overload
    def once(self, name: str, fn: Callable[P, Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs) -> Async[T]: ...
    @overload
    def once(self, name: str, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Async[T]: ...
    def once(self, name: str, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Async[Any]:
        """Like `step`, but `fn` never starts twice. Raises `InDoubt` if an earlier attempt may have called it."""
        return self._runtime.track_call("once", self._runtime.run_step("once", name, fn, args, kwargs))

    def get_state(self, agent: "type[Agent] | AgentSpec | str", session: str, state_type: type[S]) -> Async[S]:
        """Return a copy of the committed state of `agent` in `session` as a `state_type`, or the default state.

        The result is recorded like a step's. A class as `agent` means its default name. Raises `NotFound` if the app
        has no such agent, `InvalidValue` if the state is not a `state_type`, and `JournalError` if it is corrupt.
        """
        return self._runtime.track_call("get_state", self._runtime.get_state(agent, session, state_type))

    def spend(
        self,
        tokens: int,
        cost: float | Decimal | None = None,
        model: str | None = None,
        *,
        output_tokens: int = 0,
        cached_tokens: int = 0,
    ) -> None:
        """Count one request of `tokens` towards the run's usage and limits, even if the turn then fails.

        `cost` is in US dollars, and defaults to the price of `model`. Of `tokens`, `output_tokens` are output and the
        rest input, which includes `cached_tokens`. Raises `ValueError` for a negative or inconsistent value.
        """
        self._runtime.spend_tokens(tokens, cost, model, output_tokens, cached_tokens)

    def reserve(self, tokens: int, cost: float | Decimal | None = None, model: str | None = None) -> Async[None]:
        """Reserve `tokens` and `cost` until this task's next `spend`. Waits while other reservations leave too little.

        `cost` is in US dollars, and defaults to the price of `tokens` as output of `model`.
        """
        return self._runtime.track_call("reserve", self._runtime.reserve_tokens(tokens, cost, model))

    def throttle(self, name: str, n: int = 1) -> Async[None]:
        """Wait until the app's rate `name` permits `n` more units. Raises `NotFound` if there is no such rate."""
        return self._runtime.track_call("throttle", self._runtime.wait_for_rate(name, n))

    def stream(self, text: str | Message | Event) -> None:
        """Send text, or a message as `Chunk.data`, to the readers of `run.stream()` now. It is not journaled.

        Raises `TooLarge` if it exceeds `max_bytes`, and `InvalidValue` if a message cannot be encoded or has a `Blob`.
        """
        self._runtime.stream(text)

    def retract(self) -> None:
        """Retract the chunks of the current step, or else of the turn. Readers get the rest under a higher attempt."""
        self._runtime.retract()
