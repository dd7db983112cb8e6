"""Runs a step and records its result, or returns the result that an earlier attempt recorded."""

import asyncio
import functools
import inspect
import reprlib
from collections.abc import Callable, Mapping
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

from raybus.actors.errors import InvalidValue
from raybus.actors.protocol.blobs import REFERENCE_KEY
from raybus.actors.protocol.forks import SourceEffect
from raybus.actors.protocol.step_records import (
    FINISHED,
    INTERRUPTED,
    KEY_REACHABLE,
    KEY_READ,
    ONCE,
    STARTED,
    StepRecord,
    decode_step_record,
    encode_step_record,
)
from raybus.actors.protocol.wire import AwaitOnce, ForkedTurn, RecordLateStep, RecordStep
from raybus.actors.replica.runtime import forked_steps
from raybus.actors.replica.runtime.captures import Captures
from raybus.actors.replica.runtime.effects import run_shielded
from raybus.actors.replica.runtime.frames import StepFrame, current_frame
from raybus.actors.replica.runtime.matching import Call
from raybus.actors.replica.runtime.replay import CAPTURED_LABEL, hash_parts, make_in_doubt_error
from raybus.actors.replica.runtime.result_types import get_result_codec
from raybus.actors.replica.runtime.step_reports import StepReporter, format_step_error
from raybus.actors.replica.runtime.turn_runtime import TurnRuntime, check_messages_size, check_size, check_total_size
from raybus.actors.replica.turn_blobs import add_message_blobs, store_turn_blobs
from raybus.actors.serialization import Codec, compute_fingerprint
from raybus.actors.serialization.arguments import encode_arguments, encode_call
from raybus.actors.serialization.fingerprint import (
    IMMUTABLE_SCALAR_TYPES,
    PRIMITIVE_TYPES,
    compute_format_1_fingerprint,
)
from raybus.actors.validation import require_key

_MAX_SUMMARY_LENGTH = 200


class Step:
    """One call of `ctx.step` or `ctx.once`, or an `Operation`."""

    __slots__ = (
        "call", "codec", "encode_arguments", "frame", "function", "is_async", "is_replayed", "listed_kind", "reporter",
        "resolution", "runtime",
    )  # fmt: skip
    reporter: StepReporter

    def __init__(
        self,
        runtime: TurnRuntime,
        kind: str,
        name: str,
        identity_hash: str,
        get_parts: Callable[[], Mapping[str, Any]],
        function: Callable[[], Any],
        is_async: bool,
        codec: Codec[Any],
    ) -> None:
        self.runtime = runtime
        self.frame = frame = runtime.get_current_frame()
        group = f"{frame.prefix}{kind}:{name!r}:{identity_hash}"
        record = StepRecord(b"", [], [], STARTED, kind, name, frame.prefix, frame.allocate_position(group))
        self.call = Call(group, record, get_parts)
        self.function = function
        self.is_async = is_async
        self.codec = codec
        self.resolution: tuple[Codec[Any], Callable[[Any], Any]] | None = None
        """The codec of a result given to `resolve_step`, and its conversion, if that is not the step's own type."""
        self.is_replayed = False
        self.encode_arguments: Callable[[], bytes] | None = None
        """Returns the JSON that `Run.list_steps` shows, if that is not the result of `get_parts`."""
        self.listed_kind = ""
        """The kind that `Run.list_steps` shows, if that is not `kind`."""

    async def run(self) -> Any:
        runtime, call, frame = self.runtime, self.call, self.frame
        record, replay, fork = call.record, runtime.replay, runtime.request.fork
        # Format 1 derives `ctx.key` from the name and the order of arrival.
        key_path = (
            "" if runtime.request.format > 1 else f"{record.name!r}#{frame.count_occurrence(('key', record.name))}"
        )
        if record.kind == ONCE:
            frame.mark_effect()
            record.result_schema = (self.resolution[0] if self.resolution else self.codec).json_schema
            record.ordinal = frame.count_occurrence((ONCE, frame.get_task_path(), record.name))
        if replay is None:
            call.key = f"{call.group}#{frame.count_occurrence(call.group)}"
        elif not replay.claim_exact(call, frame):
            await replay.claim_inexact(call, frame)
        if fork is not None and fork.has_source_effects and (results := await self._repeat_source_effect(fork)):
            return results[0]
        if replay is not None:
            own_key = call.key
            if fork is not None and record.kind == ONCE and call.earlier_record is None:
                forked_steps.claim_moved_once(fork, replay.matcher, call)
            if call.earlier_record is not None and (results := await self._replay(call.earlier_record)):
                self.is_replayed = True
                if call.earlier_record.key_use == KEY_READ:
                    frame.mark_effect()
                if fork is not None and call.key in fork.reused_keys:
                    call.key = own_key
                    self._create_reporter().report_reuse(call.earlier_record)
                return results[0]
        self.reporter = self._create_reporter()
        if fork is not None and record.kind == ONCE and not fork.allow_effects:
            error = forked_steps.make_blocked_error(record.name)
            self.reporter.error = format_step_error(error)
            self.reporter.send_details()
            raise error
        prefix = f"{call.key}/"
        inner_frame = StepFrame(runtime.turn, frame, prefix, frame.key_path + key_path if key_path else prefix)
        if record.key_source is not None:
            inner_frame.key_inputs, inner_frame.key_path = record.key_source.key_inputs, record.key_source.key_path
        if record.kind == ONCE:
            return await run_shielded(runtime.turn, self._run_once(inner_frame))
        inner_frame.is_in_once, inner_frame.on_key_read = frame.is_in_once, self._record_key_read
        # The order in which concurrent calls arrive is not reproducible, so the key is journaled before it is used.
        if record.key_use or runtime.turn.child_tasks:
            record.parts = hash_parts(call.get_parts()) if record.key_use else None
            await self._save()
        try:
            await self._execute(inner_frame)
        except BaseException:
            if not (runtime.turn.is_finished or record.key_use):
                record.status = INTERRUPTED
                runtime.turn.send(self._make_note())
            else:
                self.reporter.send_details()
            raise
        await (self._save() if frame.is_in_once else runtime.turn.call(self._make_note()))
        # Every attempt gets what the record gives, so that a result under `Any` does not differ after a crash.
        return self.codec.load(record.result)

    async def _repeat_source_effect(self, fork: ForkedTurn) -> tuple[Any] | None:
        """Return the result of an equal `once` in another turn of the source, or adopt the key of an equal step."""
        call, record = self.call, self.call.record
        if call.earlier_record is not None and call.key not in fork.reused_keys:
            record.key_source = call.earlier_record.key_source
            if record.kind == ONCE or call.earlier_record.status == FINISHED or record.key_source is not None:
                return None
        effect = await forked_steps.find_source_effect(self.runtime.turn, call)
        if effect is None or not effect.step_record:
            record.key_source = effect
            if effect is not None and record.kind == ONCE:  # The record of the paired turn is another call's.
                call.earlier_record = None
            return None
        earlier = decode_step_record(call.key, effect.step_record)
        earlier.parent, earlier.position, self.is_replayed = record.parent, record.position, True
        earlier.key_source = SourceEffect(effect.key_inputs, effect.key_path)
        self._create_reporter().report_reuse(earlier)
        if earlier.resolution is not None:
            return (self._load_resolution(earlier, earlier.resolution),)
        self.frame.get_active_frame().outgoing_messages += earlier.outgoing_messages
        return (self.codec.load(earlier.result),)

    def _create_reporter(self) -> StepReporter:
        arguments = None
        if self.runtime.request.record_arguments:
            arguments = self.encode_arguments() if self.encode_arguments else encode_arguments(self.call.get_parts())
        return StepReporter(self.runtime, self.call, self.listed_kind, arguments)

    async def _replay(self, earlier: StepRecord) -> tuple[Any] | None:
        """Return the recorded result in a tuple, or `None` if the function is to run."""
        runtime, call = self.runtime, self.call
        assert runtime.replay is not None
        is_same_call = call.key.rpartition("#")[0] == call.group
        if earlier.status == FINISHED and is_same_call:
            await runtime.replay.wait_for_predecessors(call)
        elif earlier.kind != ONCE:
            call.record.key_use = max(call.record.key_use, earlier.key_use)
            return None
        elif earlier.resolution is not None:
            return (self._load_resolution(earlier, earlier.resolution),)
        elif earlier.may_rerun:
            return None
        else:
            if earlier.status == STARTED and earlier.owner:
                if (value := await self._wait_for_owner()) is None:
                    return None
                earlier = decode_step_record(call.key, value)
            if earlier.status != FINISHED:
                raise make_in_doubt_error(earlier.name, "it did not finish")
        self.frame.get_active_frame().outgoing_messages += earlier.outgoing_messages
        return (self.codec.load(earlier.result),)

    async def _wait_for_owner(self) -> bytes | None:
        """Wait while the replica that started this `once` may be running it. Return its record, if it ever began."""
        runtime, turn = self.runtime, self.runtime.turn
        request = AwaitOnce(0, runtime.request.run, runtime.request.delivery, self.call.key, turn.connection.owner)
        runtime.scheduler.timeouts.pause(turn)
        try:
            result_type: Any = bytes | None
            return await runtime.client.call(turn.connection.shard, request, result_type)  # type: ignore[no-any-return]
        finally:
            runtime.scheduler.timeouts.resume(turn)

    def _load_resolution(self, earlier: StepRecord, resolution: bytes) -> Any:
        try:
            if self.resolution is None:
                return self.codec.load_strict(resolution)
            return self.resolution[1](self.resolution[0].load_strict(resolution))
        except InvalidValue as error:
            earlier.resolution, earlier.result_schema = None, self.call.record.result_schema
            self.runtime.turn.send(
                RecordStep(self.runtime.request.lease, 0, self.call.key, encode_step_record(earlier))
            )
            raise make_in_doubt_error(earlier.name, f"its resolved result is not valid ({error})") from None

    async def _run_once(self, inner_frame: StepFrame) -> Any:
        runtime, record = self.runtime, self.call.record
        parts = self.call.get_parts()
        record.parts, record.summary = hash_parts(parts), _summarize(parts, runtime.request.event.payload)
        record.owner, record.attempt = runtime.turn.connection.owner, runtime.request.attempt
        inner_frame.is_in_once = True
        try:
            await self._save()
        except asyncio.CancelledError:
            self._save_without_lease(is_deleted=True)
            raise
        try:
            await self._execute(inner_frame)
        except BaseException:
            record.status = INTERRUPTED
            raise
        finally:
            try:
                await self._save()
            except asyncio.CancelledError:
                self._save_without_lease()
                raise
        return self.codec.load(record.result)

    async def _execute(self, inner_frame: StepFrame) -> None:
        """Call the function, and complete the record with its result."""
        runtime, record, replay = self.runtime, self.call.record, self.runtime.replay
        token, running_steps = current_frame.set(inner_frame), runtime.turn.connection.running_steps
        running_steps.add_step(self.reporter, runtime.client.clock)
        if replay is not None:
            replay.arbiter.running_frames.add(inner_frame)
        try:
            result = await (
                self.function() if self.is_async else runtime.scheduler.run_in_thread(runtime.turn, self.function)
            )
            if replay is not None:
                replay.check_reached(inner_frame.prefix)
            try:
                data = self.codec.dump(result)
            except InvalidValue as error:
                raise InvalidValue(f"The result of the step {record.name!r} cannot be kept. {error}") from None
            if len(data) > (runtime.request.max_bytes or 0):  # Formatting the name costs more than this test.
                check_size(f"the result of {record.name!r}", data, runtime.request)
            runtime.step_result_bytes += len(data)
            check_total_size("the turn's step results", runtime.step_result_bytes)
            if inner_frame.outgoing_messages:
                check_messages_size(inner_frame.outgoing_messages)
            find_blobs = self.codec.find_blobs
            blob_contents = find_blobs(result) if find_blobs and REFERENCE_KEY.encode() in data else {}
            if add_message_blobs(blob_contents, inner_frame.outgoing_messages):
                await store_turn_blobs(runtime.turn, blob_contents)
        except BaseException as error:
            inner_frame.error = format_step_error(error)
            raise
        finally:
            self.reporter.error = inner_frame.error
            running_steps.reporters.pop(self.reporter, None)
            inner_frame.is_ended, inner_frame.on_key_read = True, None
            current_frame.reset(token)
            if replay is not None:
                replay.arbiter.running_frames.discard(inner_frame)
        record.result, record.status, record.result_schema = data, FINISHED, b""
        if inner_frame.outgoing_messages or inner_frame.reservations:
            parent_frame = self.frame.get_active_frame()
            parent_frame.outgoing_messages += inner_frame.outgoing_messages
            parent_frame.reservations += inner_frame.reservations
            record.outgoing_messages, record.reservations = inner_frame.outgoing_messages, inner_frame.reservations

    def _make_note(self, *, has_details: bool = True) -> RecordStep:
        record, details = self.call.record, self.reporter.build_details() if has_details else None
        has_effect = record.kind == ONCE or record.key_use == KEY_READ
        return RecordStep(self.runtime.request.lease, 0, self.call.key, encode_step_record(record), has_effect, details)

    async def _save(self) -> None:
        """Return once the record is durable. Inside a `once`, the loss of the lease does not prevent that."""
        turn = self.runtime.turn
        try:
            await turn.call(self._make_note())
        except asyncio.CancelledError:
            task = asyncio.current_task()
            if not (self.frame.is_in_once and turn.once_tasks) or (task and task.cancelling()):
                raise
            await self._save_without_lease().wait()

    def _save_without_lease(self, *, is_deleted: bool = False) -> asyncio.Event:
        turn_request = self.runtime.request
        value = encode_step_record(self.call.record)
        request = RecordLateStep(0, turn_request.run, turn_request.delivery, self.call.key, value, is_deleted)
        return self.runtime.turn.connection.late_records.add(request)

    def _record_key_read(self) -> None:
        """From any thread: mark the step as an effect, since it has read `ctx.key`."""
        runtime, record = self.runtime, self.call.record
        if record.key_use != KEY_READ:
            if runtime.replay is not None:
                runtime.replay.check_key_read(self.call)
            record.key_use, record.parts = KEY_READ, record.parts or hash_parts(self.call.get_parts())
            runtime.send(self._make_note(has_details=False))
            runtime.run_on_loop(runtime.turn.connection.flush)


async def run_step(runtime: TurnRuntime, kind: str, name: str, function: Any, args: Any, kwargs: Any) -> Any:
    """Implement `ctx.step` and `ctx.once`."""
    runtime.check_callable()
    if callable(name) or not callable(function):
        if inspect.iscoroutine(function):
            function.close()
        raise TypeError(
            f"ctx.{kind} takes a name, the function and then its arguments: ctx.{kind}('name', fn, x), not fn(x)."
        )
    if isinstance(function, functools.partial):  # Its arguments tell one call from another too.
        args, kwargs, function = (*function.args, *args), function.keywords | kwargs, function.func
    is_self_contained = _is_self_contained(function)
    inspect_function = _inspect_function_cached if is_self_contained and type(name) is str else _inspect_function
    name, codec, is_async, variant = inspect_function(name, function)
    captures = None
    if runtime.request.format == 1:
        identity_hash = compute_format_1_fingerprint(*args, **kwargs)
    else:
        identity_hash = compute_fingerprint(*args, **kwargs)
        if kwargs or not (is_self_contained and PRIMITIVE_TYPES.issuperset(map(type, args))):
            captures = runtime.capture_reader.read(runtime.root_frame, function, _label_arguments(args, kwargs))
            if captures.immutable:
                identity_hash = compute_fingerprint(identity_hash, captures.immutable)

    get_parts = functools.partial(_label_parts, args, kwargs, captures)
    call = functools.partial(function, *args, **kwargs)
    step = Step(runtime, kind, name, identity_hash, get_parts, call, is_async, codec)
    record, step.encode_arguments = step.call.record, functools.partial(encode_call, function, args, kwargs)
    if runtime.request.format > 1:
        record.variant = variant
    if captures is not None:
        record.variant = variant | captures.variant
        record.shared_labels, record.distinct_labels = tuple(captures.shared_labels), tuple(captures.distinct_labels)
        record.outer_labels = tuple(captures.outer_labels)
        if captures.has_context:
            record.key_use = KEY_REACHABLE
    return await step.run()


def _inspect_function(name: str, function: Callable[..., Any]) -> tuple[str, Codec[Any], bool, dict[str, str]]:
    """Return the validated `name`, the result's codec, whether `function` is async, and the variant of its name."""
    name, variant = require_key("The name of a step", name), {"": getattr(function, "__name__", "")}
    return name, get_result_codec(name, function), inspect.iscoroutinefunction(function), variant


_inspect_function_cached = functools.lru_cache(maxsize=256)(_inspect_function)
"""Only for functions without captures, which would keep their turn's messages and state alive."""


def _is_self_contained(function: object) -> bool:
    if type(function) is FunctionType:
        return not (function.__closure__ or function.__defaults__ or function.__kwdefaults__)
    return type(function) is BuiltinFunctionType and isinstance(function.__self__, ModuleType)


def _label_parts(args: tuple[Any, ...], kwargs: Mapping[str, Any], captures: Captures | None) -> dict[str, Any]:
    immutable = captures.immutable if captures else {}
    return _label_arguments(args, kwargs) | {f"{CAPTURED_LABEL} {key}": value for key, value in immutable.items()}


def _label_arguments(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    return {f"argument {label}": value for label, value in (*enumerate(args, 1), *kwargs.items())}


def _summarize(parts: Mapping[str, Any], payload: bytes) -> str:
    """Abbreviate `parts`. Text may be a credential, so only numbers and what the journaled `payload` has are shown."""

    def is_shown(part: object) -> bool:
        is_scalar = isinstance(part, IMMUTABLE_SCALAR_TYPES)
        return is_scalar and (
            isinstance(part, int | float) or str(part).isdigit() or str(part).encode(errors="replace") in payload
        )

    values = (reprlib.repr(part) if is_shown(part) else type(part).__name__ for part in parts.values())
    return ", ".join(values)[:_MAX_SUMMARY_LENGTH]
