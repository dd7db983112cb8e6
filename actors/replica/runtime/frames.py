"""Where in a turn a call is made: its enclosing step, and its task's position in the turn's task tree.

`gather` and `TaskGroup` create their tasks in the same order on every attempt, so a task's path does not depend on
the order in which tasks finish.
"""

from __future__ import annotations

import asyncio
import contextvars
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from raybus.actors.protocol.forks import KeyInputs
from raybus.actors.protocol.wire import OutgoingMessage

if TYPE_CHECKING:
    from raybus.actors.replica.turn import Turn


class StepFrame:
    """A turn, or a step within it. Each counts its own calls, so skipping a finished step shifts no others."""

    tokens = 0
    is_ended = False
    is_in_once = False
    has_effect = False
    """Whether a `once`, an ask or a read of `ctx.key` has been reached within it."""
    previous_captures: dict[object, tuple[object, str]] | None = None
    """On the turn's own frame: by function and label, the object that was captured last, with its deep hash."""
    tuple_hashes: dict[int, tuple[object, str]] | None = None
    """On the turn's own frame: by `id`, each captured tuple or frozenset with its hash."""
    error = ""
    """Describes the failure of its step."""
    on_key_read: Callable[[], None] | None = None
    key_inputs: KeyInputs | None = None
    """In a fork: those of the source's step that it repeats."""

    def __init__(self, turn: Turn, parent: StepFrame | None = None, prefix: str = "", key_path: str = "") -> None:
        """`prefix` starts the record keys of the frame's calls. `key_path` is its part of `ctx.key`."""
        self.turn = turn
        self.parent = parent
        self.prefix = prefix
        self.key_path = key_path
        self.outgoing_messages: list[OutgoingMessage] = []
        self.reservations: list[str] = []
        self._counts: dict[object, int] = {}

    def count_occurrence(self, subject: object) -> int:
        """Return how often `subject` has occurred in this frame, this time included."""
        count = self._counts[subject] = self._counts.get(subject, 0) + 1
        return count

    def mark_effect(self) -> None:
        frame: StepFrame | None = self
        while frame is not None and not frame.has_effect:
            frame.has_effect, frame = True, frame.parent

    def get_active_frame(self) -> StepFrame:
        """Return the frame that takes this one's messages and tokens, since a task can outlive its step."""
        frame = self
        while frame.is_ended and frame.parent is not None:
            frame = frame.parent
        return frame

    def get_task_path(self) -> str:
        """Return the current task's path, relative to the task that entered this frame."""
        if (pinned := pinned_path.get()) is not None and pinned[0] is self:
            return pinned[1]
        if tasks := self.turn.child_tasks:
            frame, path = tasks.get(asyncio.current_task(), (None, ""))
            if frame is self:
                return path
        return ""

    def allocate_position(self, group: str) -> str:
        """Return the position of a new call: its task's path, and how many calls of its `group` that task has made."""
        path = self.get_task_path()
        count = self._counts[path, group] = self._counts.get((path, group), 0) + 1
        return f"{path}|{count}"

    def allocate_child_path(self, separator: str, label: str) -> str:
        path = f"{self.get_task_path()}{separator}{label}"
        return f"{path}.{self.count_occurrence(('task', path))}"


current_frame: contextvars.ContextVar[StepFrame | None] = contextvars.ContextVar("raybus_frame", default=None)
pinned_path: contextvars.ContextVar[tuple[StepFrame, str] | None] = contextvars.ContextVar("raybus_path", default=None)
"""Overrides the path of every task that inherits it, within one frame."""


class _TaskFactory:
    def __init__(self, inner_factory: Any) -> None:
        self.inner_factory = inner_factory

    def __call__(self, loop: asyncio.AbstractEventLoop, coroutine: Any, **options: Any) -> asyncio.Task[Any]:
        task: asyncio.Task[Any]
        if self.inner_factory is None:
            task = asyncio.Task(coroutine, loop=loop, **options)
        else:
            task = self.inner_factory(loop, coroutine, **options)
        context = options.get("context")
        frame = current_frame.get() if context is None else context.get(current_frame)
        if frame is not None and frame.turn.task is not None:
            # Counting by name keeps a library's own tasks from shifting the paths of the handler's.
            path = frame.allocate_child_path("/", getattr(coroutine, "__name__", ""))
            frame.turn.add_child_task(task, frame, path)
        return task


def track_tasks(loop: asyncio.AbstractEventLoop) -> None:
    """Register each task that a turn creates on `loop` with that turn. A task factory that is set stays in effect."""
    if not isinstance(factory := loop.get_task_factory(), _TaskFactory):
        loop.set_task_factory(_TaskFactory(factory))


def get_untracked_task_constructor(loop: asyncio.AbstractEventLoop) -> Callable[..., asyncio.Task[Any]]:
    """Return a `create_task` for `loop` that skips the cost of tracking, for tasks that belong to no turn."""
    factory: Any = loop.get_task_factory()
    if isinstance(factory, _TaskFactory):
        factory = factory.inner_factory
    return partial(asyncio.Task, loop=loop) if factory is None else partial(factory, loop)
