"""The operations of a caller on one of their runs."""

from collections.abc import AsyncGenerator
from contextlib import aclosing

from raybus import reports
from raybus.client.run import Run
from raybus.client.subscriptions import StreamCursor, StreamItem
from raybus.client.system import System
from raybus.reports import human_requests, schemas
from raybus.web.caller_view import CallerView
from raybus.web.run_views import CallerResult, OwnRunSummary


class CallerRun:
    """A run as its caller may see it. `id` and `session` are the caller's own names."""

    def __init__(self, view: CallerView, system: System, run: Run) -> None:
        self.id, self.session = view.get_own_keys(run.id, run.session)
        self.stored_id = run.id
        self._view = view
        self._system = system
        self._run = run

    async def get_summary(self) -> OwnRunSummary:
        """Return the run's first topic, status and times."""
        with self._view.redact_errors(self.id):
            return self._view.build_summary(schemas.build_run_summary(await self._run.get_summary()))

    async def status(self) -> str:
        """Return `running`, `waiting`, `done`, `degraded`, `failed` or `cancelled`."""
        return (await self.get_summary())["status"]

    async def result(self) -> CallerResult:
        """Wait for the run to end, and return its result, also if it failed."""
        with self._view.redact_errors(self.id):
            return self._view.build_result(await self._run.result(check=False))

    async def cancel(self) -> None:
        """Cancel the run, unless it has ended."""
        with self._view.redact_errors(self.id):
            await self._run.cancel()

    async def list_requests(self) -> list[schemas.Request]:
        """Return the run's open human requests, oldest first. The list is empty unless the caller `can_answer`.

        Requests have stored ids, since an approver sees those of all users. `Caller.answer` takes them.
        """
        if not self._view.can_answer:
            return []
        with self._view.redact_errors(self.id):
            return await reports.requests(self._system, run=self.stored_id)

    async def has_requests(self) -> bool:
        """Return whether the run has an open human request, which every caller may know."""
        with self._view.redact_errors(self.id):
            return bool(await reports.requests(self._system, run=self.stored_id, limit=1, clip=0))

    async def read_answer_keys(self) -> dict[str, str]:
        """As `human_requests.read_answer_keys`. The result is empty unless the caller `can_answer`."""
        if not self._view.can_answer:
            return {}
        with self._view.redact_errors(self.id):
            return await human_requests.read_answer_keys(self._system, self.stored_id)

    async def stream_from(
        self, after: StreamCursor, idle_timeout: float | None = None, *, outputs_only: bool = False
    ) -> AsyncGenerator[StreamItem]:
        """As `Run.stream_from`. Unless the caller is an operator, `outputs_only` always applies."""
        view = self._view
        with view.redact_errors(self.id):
            items = self._run.stream_from(after, idle_timeout, outputs_only=outputs_only or not view.is_operator)
            async with aclosing(items):
                async for cursor, item in items:
                    yield cursor, view.redact_item(self.stored_id, item)
