"""Applies `StartRun.if_busy` to a session that has open runs."""

from raybus.actors.broker.context import BrokerContext
from raybus.actors.broker.execution.reconciler import RunReconciler
from raybus.actors.broker.state.open_run_index import OpenRunIndex
from raybus.actors.errors import Overloaded
from raybus.actors.protocol.wire import StartRun


def make_busy_error() -> Overloaded:
    """Return the error for a request with `if_busy="reject"`."""
    return Overloaded('The session has an open run, and if_busy is "reject". Try again when that run has ended.')


class BusySessionPolicy:
    """Finds and interrupts the open runs of a session."""

    def __init__(self, context: BrokerContext, reconciler: RunReconciler) -> None:
        self._context = context
        self._reconciler = reconciler

    def is_busy(self, request: StartRun) -> bool:
        """Return whether the session of `request` has a run that is running or waiting."""
        return bool(self._list_open_run_ids(request))

    def interrupt_session(self, request: StartRun) -> None:
        """Cancel the open runs in the session of `request`. Their records are written together with its own."""
        for run_id in self._list_open_run_ids(request):
            self._reconciler.cancel_run(self._context.get_run(run_id), is_interrupt=True)

    def _list_open_run_ids(self, request: StartRun) -> list[str]:
        if request.session is None:
            return []
        self._reconciler.reconcile()  # A run whose last turn has just committed is not open.
        projection = self._context.projection
        if projection.open_runs is None:
            projection.open_runs = OpenRunIndex(projection.runs.values(), self._context.passivation.iter_waiting_runs())
        return projection.open_runs.list_run_ids(request.session)
