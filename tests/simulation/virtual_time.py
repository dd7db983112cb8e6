"""A deterministic event loop on virtual time."""

import asyncio
import itertools

from raybus.actors.clock import Clock

_EPOCH = 1_700_000_000.0
_MAX_ITERATIONS = 50_000


class InvariantViolationError(AssertionError):
    """The simulated system violated an invariant."""


class _DeterministicTask(asyncio.Task):
    """A task that is hashed by its sequence number, so that a set of tasks has the same order in every process."""

    def __init__(self, coroutine, *, loop, **options):
        self._sequence_number = next(loop.task_numbers)
        super().__init__(coroutine, loop=loop, **options)

    def __hash__(self):
        return self._sequence_number


class VirtualLoop(asyncio.BaseEventLoop):
    """An event loop that is its own selector: `select` advances the virtual time instead of blocking."""

    def __init__(self):
        super().__init__()
        self.task_numbers = itertools.count()
        self.violations = []
        self.raises_violations = True
        self._now = 0.0
        self._iteration_count = 0
        self._selector = self
        self.set_task_factory(lambda loop, coroutine, **options: _DeterministicTask(coroutine, loop=loop, **options))

    def time(self):
        return self._now

    def require(self, condition, message, *details):
        """Record a violation, which ends the simulation, unless `condition` is true.

        An exception would be handled as a crash of the calling component.
        """
        if not condition:
            self.violations.append(" ".join([message, *map(repr, details)]))

    def select(self, timeout):
        self._iteration_count += 1
        if self.violations and self.raises_violations:
            self.raises_violations = False
            raise InvariantViolationError(f"at {self._now:.4f} s: {self.violations[0]}")
        if timeout is None:
            raise InvariantViolationError("deadlock: no task is ready and no timer is scheduled")
        if self._iteration_count > _MAX_ITERATIONS:
            self._iteration_count = 0
            raise InvariantViolationError(f"at {self._now:.4f} s: the loop exceeded {_MAX_ITERATIONS} iterations")
        self._now += timeout
        return []

    def default_exception_handler(self, context):
        error = context.get("exception")
        traceback = error.__traceback__ if error else None
        while traceback and traceback.tb_next:
            traceback = traceback.tb_next
        self.require(False, context["message"], error, traceback and traceback.tb_frame)

    def _process_events(self, events):
        pass

    def _write_to_self(self):
        pass


class VirtualClock(Clock):
    def __init__(self, loop):
        self.monotonic = loop.time
        self.utc = lambda: _EPOCH + loop.time()
