"""The statuses of a run. This module imports no library, so that `raybus --help` can list them cheaply."""

from typing import Final, Literal, get_args

RunStatus = Literal["running", "waiting", "done", "degraded", "failed", "cancelled"]
RUN_STATUSES: Final[tuple[RunStatus, ...]] = get_args(RunStatus)

RUNNING: Final = "running"
WAITING: Final = "waiting"
CANCELLED: Final = "cancelled"
TERMINAL_STATUSES: Final = frozenset(RUN_STATUSES) - {RUNNING, WAITING}
