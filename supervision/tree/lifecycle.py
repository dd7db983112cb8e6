"""The protocols between a supervisor, its child processes and the process registry, and the data they exchange."""

import traceback
from collections.abc import Callable
from typing import Literal, Protocol

from msgspec import Struct
from msgspec.structs import force_setattr

from raybus.actors.text import escape_surrogates
from raybus.supervision.tree.topology import ChildId, SupervisorConfig

RESTART_REQUEST_KIND = "restart_request"
"""The failure kind of a replica that requests its own restart, and has identified the turns at fault."""


class ProcessFailure(Struct, frozen=True):
    """The reason why a live process cannot start or continue."""

    kind: str
    """The exception's class name, or `RESTART_REQUEST_KIND`."""
    message: str
    overdue_leases: dict[int, tuple[int, ...]] = {}
    """The leases that exceeded their timeout, by shard."""
    is_takeover: bool = False
    """Whether another system has taken over the journal, so that the app continues there."""

    def __post_init__(self) -> None:
        force_setattr(self, "message", escape_surrogates(self.message))


class ProcessFailureError(Exception):
    """Carries a `ProcessFailure` whose message is already formatted."""

    def __init__(self, failure: ProcessFailure) -> None:
        super().__init__(failure.message)
        self.failure = failure


def describe_error(error: BaseException) -> ProcessFailure:
    """Convert `error` to a failure. Its traceback starts at the first frame outside raybus, if there is one."""
    if isinstance(error, ProcessFailureError):
        return error.failure
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals.get("__name__", "").startswith("raybus."):
        frames = frames.tb_next
    lines = traceback.format_exception(type(error), error, frames or error.__traceback__)
    return ProcessFailure(type(error).__name__, "".join(lines).rstrip())


class ProcessDiedError(Exception):
    """The process no longer exists. `is_counted` has the same meaning as in `ExitReason`."""

    def __init__(self, cause: str, is_counted: bool | None = None) -> None:
        super().__init__(cause)
        self.is_counted = is_counted


class ProcessStatus(Struct, frozen=True):
    """A process's response to a `ProcessHandle` call."""

    is_done: bool = False
    """The requested start or stop is complete."""
    failure: ProcessFailure | None = None
    stalled_seconds: float = 0.0


class ExitReason(Struct, frozen=True):
    """The reason why a process exited or must be terminated."""

    cause: str
    termination_kind: Literal["no_fault", "crash", "hang"] = "no_fault"
    is_counted: bool | None = None
    """Whether the restart counts towards `max_restarts`. With `None`, it counts if the process had no leases."""
    failure: ProcessFailure | None = None


STOPPED_EXIT = ExitReason("it was stopped", is_counted=False)

TerminationResult = Literal["idle", "busy", "node_lost", "stale"]
"""A terminated process had no leases, may have had some, was lost with its node, or had already been replaced."""


class HealthStatus(Struct, frozen=True):
    """What the driver and the brokers know about an unresponsive process."""

    is_partitioned: bool
    lease_count: int = 0
    max_turn_timeout: float | None = 0.0
    """The longest timeout of its leased turns in seconds. `None` if a turn has none or the brokers are unavailable."""
    seconds_since_last_message: float | None = None
    """The time since any broker received a message from it. `None` if it is connected to no broker."""
    is_running: bool = False
    """Whether a supervisor, possibly an earlier process of the current one, has seen its service start."""


class ProcessHandle(Protocol):
    """A child's process. Each call is idempotent, returns within a heartbeat, and can raise `ProcessDiedError`."""

    async def start(self) -> ProcessStatus:
        """Start the service unless it has started. After a failure, the next call retries."""

    async def poll_status(self) -> ProcessStatus:
        """Wait until the service fails or stops, or the heartbeat interval elapses."""

    async def stop(self, grace_period: float) -> ProcessStatus:
        """Stop the service, allowing `grace_period` seconds for running turns."""


class Service(Protocol):
    """The component that a process runs: a replica, a broker or a supervisor."""

    @property
    def stalled_seconds(self) -> float:
        """The time for which the service's event loop has been blocked."""

    async def start(self, on_failure: Callable[[ProcessFailure], None]) -> None:
        """Return once the service is ready. The service may call `on_failure` later, from any thread."""

    async def stop(self, grace_period: float) -> None:
        """Stop gracefully, allowing `grace_period` seconds for running turns."""

    async def abort(self) -> None:
        """Stop immediately, as if the process had been killed."""


class RegistryClient(Protocol):
    """A supervisor's interface to the process registry in the driver, which owns and outlives every process."""

    async def wait_for_config(self, supervisor_id: ChildId, known_config: SupervisorConfig | None) -> SupervisorConfig:
        """Return the supervisor's configuration once it differs from `known_config`."""

    async def list_started_children(self, supervisor_id: ChildId) -> list[ChildId]:
        """Return the children that an earlier process of this supervisor started and did not stop."""

    async def acquire_process(self, child_id: ChildId) -> str:
        """Return the id of the child's process, spawning one if necessary. Raises `ProcessFailureError`."""

    async def mark_running(self, process_id: str) -> None:
        """Record that the process's service has started."""

    async def get_health(self, process_id: str) -> HealthStatus:
        """Return what is known about the process without contacting it."""

    async def release_process(
        self, process_id: str, exit_reason: ExitReason, include_descendants: bool
    ) -> TerminationResult:
        """Kill the process, confirm its death and revoke its leases. Optionally do so for its descendants too."""

    async def record_restart(
        self, child_id: ChildId, supervisor_id: ChildId, cause: str, is_counted: bool, include_descendants: bool
    ) -> None:
        """Add a restart to the history, and increment the restart counts of the child and optionally its subtree."""
