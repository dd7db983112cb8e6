"""The runs that have not ended, by named session. A broker builds this index for the first `if_busy` that needs it."""

from collections.abc import Iterable

from raybus.actors.broker.state.model import PassivatedRun, RunState
from raybus.actors.protocol.run_status import TERMINAL_STATUSES
from raybus.actors.sharding import get_session_name


class OpenRunIndex:
    """Starts with `resident_runs` and the waiting `passivated_runs`. Call `update_run` after each change of status."""

    def __init__(self, resident_runs: Iterable[RunState], passivated_runs: Iterable[PassivatedRun]) -> None:
        self._run_ids_by_session: dict[str, dict[str, None]] = {}
        for passivated_run in passivated_runs:
            if passivated_run.session != get_session_name(passivated_run.id, None):
                self._run_ids_by_session.setdefault(passivated_run.session, {})[passivated_run.id] = None
        for run in resident_runs:
            self.update_run(run)

    def update_run(self, run: RunState) -> None:
        """Add or remove `run`, according to its status."""
        if not run.has_named_session:
            return
        run_ids = self._run_ids_by_session.setdefault(run.session, {})
        if run.status not in TERMINAL_STATUSES:
            run_ids[run.id] = None
            return
        run_ids.pop(run.id, None)
        if not run_ids:
            del self._run_ids_by_session[run.session]

    def list_run_ids(self, session: str) -> list[str]:
        """Return the ids of the open runs in `session`."""
        return list(self._run_ids_by_session.get(session, ()))
