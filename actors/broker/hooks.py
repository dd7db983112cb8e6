"""The interfaces that supervision and telemetry implement for a broker, and the values that cross them."""

from typing import NamedTuple, Protocol

from raybus.actors.broker.state.model import AskScope, Delivery, RunState
from raybus.actors.protocol.records import RunRecord


class FailureCause(NamedTuple):
    """The `reason` and `detail` of a failure. With `stops_run`, it applies to the run and not to one delivery."""

    reason: str
    detail: str
    stops_run: bool = False


class FailureLogEntry(NamedTuple):
    """A new dead letter, to be logged once its record is durable."""

    run: str
    agent: str
    topic: str
    reason: str
    detail: str


class SupervisionPolicy(Protocol):
    """The supervisor's rules, as pure functions that it installs in every broker."""

    def check_turn_limits(self, delivery: Delivery, turn_checksum: int) -> FailureCause | None:
        """Return the violation that prevents a turn with `turn_checksum` from starting, if any."""

    def describe_violation(self, run: RunState, limit: str, delivery: Delivery) -> FailureCause:
        """Describe a violation that the broker detected at `delivery`. `limit` is a field of `ResolvedLimits`."""

    def find_deadlock(self, scope: AskScope) -> tuple[Delivery, FailureCause] | None:
        """Return the delivery that closes a wait cycle through `scope`, and its failure."""

    def split_isolation_groups(self, candidates: list[Delivery]) -> list[list[Delivery]]:
        """Split the turns that were in flight at a crash into groups that each run in isolation."""

    def check_crash_limit(self, delivery: Delivery) -> FailureCause | None:
        """Return a failure if `delivery`, which has just crashed its replica in isolation, must not run again."""

    def compute_backoff(self, delivery: Delivery) -> float:
        """Return the delay in seconds before the next attempt of a failed turn."""


class RecordInterceptor(Protocol):
    """Wraps the application of each record, so that telemetry sees the projection before and after it."""

    def apply_record(self, record: RunRecord) -> RunState:
        """Apply `record` to the projection, and return its run."""

    def get_trace_context(self, delivery: Delivery) -> str:
        """Return the traceparent of the current attempt of `delivery`."""
