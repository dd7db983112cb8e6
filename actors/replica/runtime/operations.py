"""Steps whose identity the caller states, for the adapters of agent frameworks."""

from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Generic, Literal, TypeVar, cast

from raybus.actors.agents.context import Context
from raybus.actors.protocol.step_records import KEY_REACHABLE
from raybus.actors.protocol.wire import StartTurn
from raybus.actors.replica.runtime.frames import pinned_path
from raybus.actors.replica.runtime.step_reports import format_step_error
from raybus.actors.replica.runtime.steps import Step
from raybus.actors.replica.runtime.turn_runtime import TurnRuntime
from raybus.actors.serialization import compute_fingerprint, get_codec
from raybus.actors.serialization.cached_state import DerivedValues
from raybus.actors.serialization.fingerprint import compute_format_1_fingerprint

T = TypeVar("T")
D = TypeVar("D", bound=DerivedValues)


@dataclass(kw_only=True)
class Operation(Generic[T]):
    """A model request, a tool call or the like, to be run with `run_operation`."""

    kind: Literal["step", "once"]
    name: str
    """`Run.list_steps` gives the name `model` the kind `model`, and the name `tool NAME` the kind `tool`."""
    function: Callable[[], Awaitable[T]]
    result_type: Any
    identity: Mapping[str, object]
    """Hashed by content. A call with another identity is another call. The labels name what differs in a failure."""
    variant: object = None
    """A tie-breaker. A record with an equal variant is preferred, and otherwise the one at the same position."""
    format_1_arguments: tuple[object, ...] = ()
    """Replaces `identity` and `variant` in a run that was started under journal format 1."""
    may_read_key: bool = False
    """Whether `function` can reach `ctx.key`, which is then journaled before it starts."""
    resolution: tuple[Any, Callable[[Any], T]] | None = None
    """For a `once`: the type that `resolve_step` takes, and its conversion to `result_type`."""
    encode_arguments: Callable[[], bytes] | None = None
    """Returns the JSON that `Run.list_steps` shows as its arguments. By default that shows `identity`."""
    key: str = field(default="", init=False)
    """The key of its record, once it has been run."""
    is_replayed: bool = field(default=False, init=False)


async def run_operation(ctx: Context, operation: Operation[T]) -> T:
    """Return the recorded result of `operation`, or run and record it. Raises `Diverged` and `InDoubt`."""
    runtime = _get_runtime(ctx)
    runtime.check_callable()
    is_format_1 = is_format_1_run(ctx)
    step = Step(
        runtime,
        kind=operation.kind,
        name=operation.name,
        identity_hash=(
            compute_format_1_fingerprint(*operation.format_1_arguments)
            if is_format_1
            else compute_fingerprint(operation.identity)
        ),
        get_parts=lambda: operation.identity,
        function=operation.function,
        is_async=True,
        codec=get_codec(operation.result_type),
    )
    step.encode_arguments = operation.encode_arguments
    step.listed_kind = "model" if operation.name == "model" else "tool" if operation.name.startswith("tool ") else ""
    if not is_format_1:
        step.call.record.variant = {"": compute_fingerprint(operation.variant)}
    if operation.may_read_key:
        step.call.record.key_use = KEY_REACHABLE
    if operation.resolution is not None:
        step.resolution = (get_codec(operation.resolution[0]), operation.resolution[1])
    try:
        result: T = await step.run()
        return result
    finally:
        operation.key, operation.is_replayed = step.call.key, step.is_replayed


@contextmanager
def pin_position(ctx: Context) -> Iterator[None]:
    """Give all tasks created in the block one position, so that a library's task structure does not count."""
    frame = _get_runtime(ctx).get_current_frame()
    token = pinned_path.set((frame, frame.allocate_child_path("|", "")))
    try:
        yield
    finally:
        pinned_path.reset(token)


def discard_on_failure(ctx: Context, error: BaseException, keys: Iterable[str]) -> None:
    """Delete the records under `keys` if `error` fails the turn, itself or wrapped in another exception."""
    runtime = _get_runtime(ctx)
    runtime.discards = (*runtime.discards, (error, tuple(keys)))


def report_step_error(ctx: Context, error: Exception) -> None:
    """List the running step as failed with `error`, although its function returns a result."""
    _get_runtime(ctx).get_current_frame().error = format_step_error(error)


def has_step_effect(ctx: Context) -> bool:
    """Return whether the running step has reached a `once`, an ask or `ctx.key`, at any depth."""
    return _get_runtime(ctx).get_current_frame().has_effect


def count_outgoing_messages(ctx: Context) -> int:
    """Return how many messages the current step, or outside a step the turn, has published so far."""
    return len(_get_runtime(ctx).get_current_frame().get_active_frame().outgoing_messages)


def get_turn_request(ctx: Context) -> StartTurn:
    """Return the request that started the turn, with its event as the journal stores it."""
    return _get_runtime(ctx).request


def get_state(ctx: Context) -> object:
    """Return the handler's state argument, or None."""
    return _get_runtime(ctx).state


def list_long_lived_values(ctx: Context) -> list[object]:
    """Return the values of the agent's attributes and of its module's variables, which other turns share."""
    return _get_runtime(ctx).capture_reader.list_long_lived_values()


def has_concurrent_tasks(ctx: Context) -> bool:
    """Return whether the turn has a task besides the handler's own."""
    return not all(task.done() for task in _get_runtime(ctx).turn.child_tasks or ())


def add_final_check(ctx: Context, check: Callable[[], None]) -> None:
    """Call `check` when the handler has returned. An exception that it raises fails the turn."""
    runtime = _get_runtime(ctx)
    runtime.final_checks = (*runtime.final_checks, check)


def is_format_1_run(ctx: Context) -> bool:
    """Return whether the run was started under journal format 1, whose step keys it keeps."""
    return _get_runtime(ctx).request.format == 1


def get_derived_values(ctx: Context, values_type: type[D]) -> D:
    """Return the `values_type` that is kept with the turn's cached state. It is new if there is none."""
    cached_state = _get_runtime(ctx).turn.cached_state
    if cached_state is None:
        return values_type()
    return cast(D, cached_state.derived_values.setdefault(values_type, values_type()))


def _get_runtime(ctx: Context) -> TurnRuntime:
    return cast(TurnRuntime, ctx._runtime)
