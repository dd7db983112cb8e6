"""Finds the runs that match a `ListTasks` request."""

from collections.abc import Collection
from contextlib import suppress
from datetime import UTC, datetime
from typing import Final

from a2a import types

from raybus.actors.errors import NotFound
from raybus.web.callers import Caller
from raybus.web.protocols.a2a.events import A2A_STATES
from raybus.web.protocols.tasks import Task
from raybus.web.run_views import OwnRunSummary

MAX_SCANNED_RUNS: Final = 1_000
"""The runs that are read to fill one page, and to count the matches."""

_RUN_STATUSES_BY_STATE: Final = {
    A2A_STATES["working"]: ("running", "waiting"),
    A2A_STATES["input_required"]: ("waiting",),
    A2A_STATES["completed"]: ("done", "degraded"),
    A2A_STATES["failed"]: ("failed",),
    A2A_STATES["cancelled"]: ("cancelled",),
}


def _get_only_item(items: Collection[str]) -> str | None:
    return next(iter(items)) if len(items) == 1 else None


class TaskQuery:
    """The runs of `caller` that started on one of `topics` and match the filters of `params`, newest first."""

    def __init__(self, caller: Caller, topics: Collection[str], params: types.ListTasksRequest) -> None:
        self._caller = caller
        self._topics = topics
        self._session = params.context_id or None
        self._state = params.status
        self._run_statuses = _RUN_STATUSES_BY_STATE.get(params.status, ())
        has_time_filter = params.HasField("status_timestamp_after")
        self._min_time: datetime | None = params.status_timestamp_after.ToDatetime(UTC) if has_time_filter else None

    async def read_page(self, cursor: str | None, page_size: int) -> tuple[list[str], str | None]:
        """Return the ids of at most `page_size` runs after `cursor`, and the cursor of the next page."""
        run_ids: list[str] = []
        scanned_count = 0
        while len(run_ids) < page_size and scanned_count < MAX_SCANNED_RUNS:
            limit = page_size - len(run_ids)
            page = await self._caller.list_runs(
                session=self._session,
                status=_get_only_item(self._run_statuses),
                topic=_get_only_item(self._topics),
                cursor=cursor,
                limit=limit,
            )
            run_ids += [run["id"] for run in page["runs"] if await self._is_match(run)]
            scanned_count += limit
            if (cursor := page["next"]) is None:
                break
        return run_ids, cursor

    async def count_runs(self) -> int:
        """Return the number of matches among the newest `MAX_SCANNED_RUNS`."""
        return len((await self.read_page(None, MAX_SCANNED_RUNS))[0])

    async def _is_match(self, run: OwnRunSummary) -> bool:
        if run["topic"] not in self._topics or (self._state and run["status"] not in self._run_statuses):
            return False
        if run["status"] != "waiting" or not (self._state or self._min_time):
            return self._is_recent(run["ended"] or run["started"])
        with suppress(NotFound):  # The run was deleted after it was listed.
            status = await (await Task.load(self._caller, run["id"])).get_status()
            return (not self._state or self._state == A2A_STATES[status.state]) and self._is_recent(status.updated_at)
        return False

    def _is_recent(self, timestamp: str) -> bool:
        return self._min_time is None or datetime.fromisoformat(timestamp) >= self._min_time
