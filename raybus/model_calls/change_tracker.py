"""Records what a tool or a node changes in the agent's state and in its context object, and restores that in a replay.

A record must have only its own call's changes, since a replay runs all other code again. A change between a call's
resumption and its next suspension is that call's. Any other one may come from a thread or a task of a running call:

- If one call is running alone, it is that call's.
- If calls are running in parallel, it goes to the record of each that uses threads, and a replay makes it once.
- If the handler has other tasks, or no such call is running, a replay only checks that it has been made again.
"""

import secrets
import types
from collections import defaultdict, deque
from collections.abc import Collection, Coroutine, Generator, Iterable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import count
from typing import Any, Final, NamedTuple, TypeVar

import msgspec

from raybus.actors.agents.context import Context
from raybus.actors.errors import InvalidValue, WiringError
from raybus.actors.replica.runtime.operations import add_final_check, get_state, list_long_lived_values
from raybus.model_calls import object_changes
from raybus.model_calls.long_lived_objects import find_long_lived_ids
from raybus.model_calls.object_changes import Change, ObservedChange
from raybus.model_calls.object_paths import ObjectPath, PathResolver
from raybus.model_calls.object_snapshots import STATE_ROOT, ObjectSnapshot

T = TypeVar("T")

CHANGES_FIELD: Final = "object_changes"
"""The field of a step's record that has its `_ChangeSet`."""

_MAX_TRACED_RESUMPTIONS: Final = 100
"""Each costs two comparisons with the snapshot. A call's later changes are treated like those of its tasks."""
_MAX_CANDIDATE_COUNT: Final = 32
"""A change that more calls may have made is not copied to all of their records."""
_NO_WRITER: Final = ""
"""The writer id of a change outside every call, such as that of a hook."""

enclosing_writers: ContextVar[tuple["Writer", ...]] = ContextVar("raybus_writers", default=())


@dataclass(eq=False)
class Writer:
    """A tool call, a hand-off or a node."""

    name: str
    id: str
    """The same in every attempt."""
    takes_context: bool = True
    is_threaded: bool = False
    """Whether its function runs in a thread or in another task."""
    ancestors: tuple["Writer", ...] = field(default_factory=enclosing_writers.get)
    """The enclosing calls, whose records include its changes."""
    changes: list[Change] = field(default_factory=list)
    replay_error: str = ""
    start_tick: int = 0
    end_tick: float = float("inf")


class _ChangeSet(msgspec.Struct, omit_defaults=True):
    """The changes of one call. Journals store it."""

    changes: list[Change]
    parallel_ids: set[str] = set()
    """The calls that ran in parallel with it."""
    has_concurrent_tasks: bool = False
    error: str = ""


class _Restoration(NamedTuple):
    writer_name: str
    change_set: _ChangeSet
    remaining: deque[Change]


class _WriterIndex:
    """The ids of the calls that may have changed each path."""

    def __init__(self) -> None:
        self._ids_at_path: defaultdict[ObjectPath, set[str]] = defaultdict(set)
        self._ids_inside_path: defaultdict[ObjectPath, set[str]] = defaultdict(set)

    def add_change(self, path: ObjectPath, writer_ids: Collection[str]) -> None:
        self._ids_at_path[path].update(writer_ids)
        for length in range(1, len(path)):
            self._ids_inside_path[path[:length]].update(writer_ids)

    def has_change(self, path: ObjectPath, writer_ids: set[str]) -> bool:
        """Return whether one of `writer_ids` has changed `path`, or a path around or inside it."""
        enclosing_groups = (self._ids_at_path.get(path[:length], ()) for length in range(1, len(path) + 1))
        return not all(map(writer_ids.isdisjoint, (self._ids_inside_path.get(path, ()), *enclosing_groups)))


class ChangeTracker:
    """The changes during one agent run or graph run, in one attempt."""

    def __init__(
        self,
        ctx: Context,
        contexts: Mapping[str, object],
        *,
        has_concurrent_tasks: bool,
        repeat_advice: str,
        excluded: object = None,
    ) -> None:
        """`contexts` are the user's objects, by their name in errors. `excluded` is a part of the state to ignore."""
        self._ctx = ctx
        roots = {STATE_ROOT: get_state(ctx), **contexts}
        self._roots = {name: root for name, root in roots.items() if root is not None and root is not ctx}
        self._resolver = PathResolver(self._roots)
        self._has_concurrent_tasks = has_concurrent_tasks
        self._repeat_advice = repeat_advice
        self._excluded_id = id(excluded)
        self._snapshot: ObjectSnapshot | None = None
        self._ticks = count(1)
        self._last_parallel_tick = 0
        self._writers: list[Writer] = []
        self._running: dict[Writer, None] = {}
        self._resumed: Writer | None = None
        self._ended_ids: set[str] = set()
        self._new_changes = _WriterIndex()
        """The changes that were made in this attempt, and not restored."""
        self._restorations: list[_Restoration] = []
        self._restored_keys: set[object] = set()
        self._ambiguous_changes: list[tuple[str, ObjectPath, set[str]]] = []
        """For a restored change: the record's call, the path, and the other calls that may have made it."""
        self._error = ""
        self.changed_ids: set[str] = set()
        """The ids of the finished calls that have changes."""

    @cached_property
    def _excluded_ids(self) -> dict[str, set[int]]:
        """An object that outlives the turn keeps its changes on a retry, and has those of other sessions too."""
        has_context = self._roots.keys() - {STATE_ROOT}
        long_lived_ids = find_long_lived_ids(list_long_lived_values(self._ctx)) if has_context else set()
        return {name: {self._excluded_id, *(() if name == STATE_ROOT else long_lived_ids)} for name in self._roots}

    @cached_property
    def _id(self) -> str:
        return secrets.token_hex(4)

    async def run_function(self, writer: Writer, coroutine: Coroutine[Any, Any, T]) -> T:
        """Return the result of `coroutine`, which is the function of `writer`."""
        if not self._roots:
            return await coroutine
        self._observe_changes()
        token = enclosing_writers.set((*writer.ancestors, writer))
        writer.ancestors = tuple(filter(self._running.__contains__, writer.ancestors))
        writer.start_tick = next(self._ticks)
        if len(self._running) > len(writer.ancestors):
            self._last_parallel_tick = writer.start_tick
        self._writers.append(writer)
        self._running[writer] = None
        try:
            return await (coroutine if writer.is_threaded else self._trace_coroutine(writer, coroutine))
        finally:
            self._observe_changes()
            del self._running[writer]
            writer.end_tick = next(self._ticks)
            self._ended_ids.add(writer.id)
            self._apply_restorations()
            enclosing_writers.reset(token)

    def encode_changes(self, writer: Writer) -> dict[str, Any]:
        """Return the fields for the record of `writer`, whose function has returned."""
        if error := self._error or writer.replay_error:
            return {CHANGES_FIELD: msgspec.to_builtins(_ChangeSet([], error=error))}
        if not writer.changes:
            return {}
        parallel_ids = {
            other.id
            for other in self._writers
            if other.end_tick > writer.start_tick
            and other not in (writer, *writer.ancestors)
            and set(other.ancestors).issubset(writer.ancestors)
        }
        change_set = _ChangeSet(writer.changes, parallel_ids, self._has_concurrent_tasks)
        return {CHANGES_FIELD: msgspec.to_builtins(change_set)}

    def complete_step(self, writer: Writer, record: Mapping[str, Any], *, is_replayed: bool) -> None:
        """Restore the changes in `record` if it `is_replayed`. Raises `WiringError` if one is lost or repeated."""
        self._ended_ids.add(writer.id)
        if CHANGES_FIELD in record:
            self.changed_ids.add(writer.id)
        if is_replayed and CHANGES_FIELD in record:
            self._observe_changes()
            change_set = msgspec.convert(record[CHANGES_FIELD], _ChangeSet)
            self._error = self._error or change_set.error
            for ancestor in filter(self._running.__contains__, writer.ancestors):
                ancestor.changes += change_set.changes
            self._restorations.append(_Restoration(writer.name, change_set, deque(change_set.changes)))
        self._apply_restorations()
        self._raise_error()

    def finish_run(self) -> None:
        """Restore the remaining changes, and release the state. Raises `WiringError` as `complete_step` does."""
        if self._ambiguous_changes:
            self._observe_changes()
        self._apply_restorations(is_final=True)
        self._roots, self._resolver, self._snapshot = {}, PathResolver({}), None
        self._raise_error()

    def _raise_error(self) -> None:
        if self._error:
            raise WiringError(self._error)

    @types.coroutine
    def _trace_coroutine(self, writer: Writer, coroutine: Coroutine[Any, Any, T]) -> Generator[Any, None, T]:
        """Await `coroutine`, and observe the changes around each of its resumptions if other code may make some."""
        error: BaseException | None = None
        resumption_count = 0
        while True:
            resumption_count += 1
            is_traced = resumption_count <= _MAX_TRACED_RESUMPTIONS and (
                not self._is_alone(writer) or bool(self._restorations)
            )
            if is_traced:
                self._observe_changes()
            outer_writer, self._resumed = self._resumed, writer if is_traced else self._resumed
            try:
                future = coroutine.send(None) if error is None else coroutine.throw(error)
            except StopIteration as stop:
                result: T = stop.value
                return result
            finally:
                if is_traced:
                    self._apply_restorations(must_observe=True)
                self._resumed = outer_writer
            try:
                error = None
                yield future
            except BaseException as thrown_error:
                error = thrown_error

    def _is_alone(self, writer: Writer) -> bool:
        return not self._has_concurrent_tasks and self._last_parallel_tick < writer.start_tick

    def _observe_changes(self) -> None:
        """Attribute the changes since the last snapshot, and replace it."""
        previous = self._snapshot
        if previous is not None and previous.is_current():
            return
        snapshot = self._snapshot = ObjectSnapshot(self._roots, self._excluded_ids)
        if previous is None:
            return
        get_members = partial(previous.get_replaced_members, snapshot)
        for paths, container, old, new in previous.iter_changed(snapshot):
            is_in_context = paths[-1][0] != STATE_ROOT or snapshot.is_state_in_context
            for observed in object_changes.compare_members(container, old, new, get_members):
                change_id = (self._id, next(self._ticks))
                for path in paths:
                    change = msgspec.structs.replace(observed.change, path=path + observed.change.path, id=change_id)
                    self._attribute_change(observed._replace(change=change), is_in_context)
        self._check_ambiguous_changes()

    def _attribute_change(self, observed: ObservedChange, is_in_context: bool) -> None:
        change = observed.change
        ancestors = {ancestor for writer in self._running for ancestor in writer.ancestors}
        running = [writer for writer in self._running if writer not in ancestors]
        if is_in_context:
            running = [writer for writer in running if writer.takes_context] or running
        candidates = [writer for writer in running if writer.is_threaded]
        if self._resumed is not None:
            candidates.append(self._resumed)
            is_ambiguous = len(candidates) > 1
        elif len(running) == 1 and self._is_alone(running[0]):
            candidates, is_ambiguous = running, False
        else:
            is_ambiguous = True
            has_outside_writer = self._new_changes.has_change(change.target, {_NO_WRITER})
            if self._has_concurrent_tasks or not candidates or has_outside_writer:
                candidates, change.is_unattributed = running, True
        writers = {each for writer in candidates for each in (*writer.ancestors, writer)}
        writer_ids = {writer.id for writer in writers}
        self._new_changes.add_change(change.target, [_NO_WRITER] if change.is_unattributed else writer_ids)
        if len(candidates) > _MAX_CANDIDATE_COUNT and not change.is_unattributed:
            for writer in writers:
                writer.replay_error = writer.replay_error or self._format_conflict(writer.name, change.target)
            return
        if not change.is_unattributed:
            change = object_changes.encode_change(self._resolver, observed)
            change.writer_ids = tuple(sorted(writer_ids)) if is_ambiguous else ()
        for writer in writers:
            writer.changes.append(change)

    def _check_ambiguous_changes(self) -> None:
        for writer_name, path, other_ids in self._ambiguous_changes:
            if self._new_changes.has_change(path, other_ids):
                self._error = self._error or self._format_conflict(writer_name, path)

    def _apply_restorations(self, *, must_observe: bool = False, is_final: bool = False) -> None:
        """Make each recorded change once its old value is there, which a parallel call may have yet to assign."""
        if must_observe or self._restorations:
            self._observe_changes()
        restored_count = len(self._restored_keys)
        while self._restorations:
            self._restorations = [each for each in self._restorations if each.remaining]
            self._restorations.sort(key=lambda each: each.remaining[0].id[1])
            unblocked = [
                each for each in self._restorations if is_final or each.change_set.parallel_ids <= self._ended_ids
            ]
            if not (self._restore_next(self._restorations, is_forced=False) or self._restore_next(unblocked)):
                break
        if len(self._restored_keys) > restored_count:
            self._snapshot = ObjectSnapshot(self._roots, self._excluded_ids)
            self._check_ambiguous_changes()

    def _restore_next(self, restorations: Iterable[_Restoration], *, is_forced: bool = True) -> bool:
        """Restore the next change of the first of `restorations` that is ready. Return whether there was one."""
        for writer_name, change_set, remaining in restorations:
            change = remaining[0]
            container = object_changes.find_container(self._resolver, change)
            keys = {(change.id, change.path), (change.id, id(container))}
            if keys.isdisjoint(self._restored_keys):
                has_old_value = object_changes.has_old_value(self._resolver, container, change)
                if change.is_unattributed:
                    error = self._format_lost_change(writer_name, change.target)
                    add_final_check(self._ctx, partial(_require_change, self._resolver, change, error))
                elif has_old_value or (is_forced and self._can_force_change(change_set, container, change)):
                    self._restore_change(writer_name, change_set, container, change)
                elif is_forced:
                    self._error = self._error or self._format_conflict(writer_name, change.target)
                else:
                    continue
            self._restored_keys |= keys
            remaining.popleft()
            return True
        return False

    def _can_force_change(self, change_set: _ChangeSet, container: Any, change: Change) -> bool:
        """Return whether `change` undoes no parallel one, although `container` lacks its old value."""
        if container is None or change.is_append:
            return container is not None
        is_same_length = change.action != "splice" or len(container) == change.length
        has_parallel_change = self._new_changes.has_change(change.target, change_set.parallel_ids)
        return is_same_length and not (change_set.has_concurrent_tasks or has_parallel_change)

    def _restore_change(self, writer_name: str, change_set: _ChangeSet, container: Any, change: Change) -> None:
        if change.writer_ids:
            other_ids = {_NO_WRITER, *change_set.parallel_ids.intersection(change.writer_ids)}
            self._ambiguous_changes.append((writer_name, change.target, other_ids))
        try:
            if change.error:
                raise InvalidValue(change.error)
            # A list that a retry finds in a library's cache, for example, still has the items.
            is_sequential = not (change_set.parallel_ids or change_set.has_concurrent_tasks)
            may_be_retained = is_sequential and change.is_append and change.path[0] != STATE_ROOT
            if not (may_be_retained and object_changes.has_appended_items(self._resolver, container, change)):
                object_changes.apply_change(self._resolver, container, change)
        except InvalidValue as error:
            self._error = self._error or (
                f"{writer_name!r} changed {_format_path(change.target)}, which a replay cannot restore. {error} "
                "Annotate the attribute with a type that can be stored, start its name with an underscore if it need "
                f"not be restored, or {self._repeat_advice}."
            )

    def _format_conflict(self, writer_name: str, path: ObjectPath) -> str:
        return (
            f"{writer_name!r} and code that ran in parallel with it may both have changed {_format_path(path)}, so a "
            f"replay would repeat or lose a change. Run the calls one at a time, or {self._repeat_advice}."
        )

    def _format_lost_change(self, writer_name: str, path: ObjectPath) -> str:
        return (
            f"{_format_path(path)} changed while {writer_name!r} and other tasks of the turn were running, and the "
            "replay has lost that change. Make it in an async tool's own coroutine, not in a thread or a task, or "
            f"{self._repeat_advice}."
        )


def _require_change(resolver: PathResolver, change: Change, error: str) -> None:
    container = object_changes.find_container(resolver, change)
    # The handler may have chosen another key in this attempt.
    has_other_key = isinstance(container, dict) and len(container) != change.length
    if change.action != "copy" and not has_other_key and object_changes.has_old_value(resolver, container, change):
        raise WiringError(error)


def _format_path(path: ObjectPath) -> str:
    return ".".join(map(str, path))
