"""Removes the name of an erased user from what outlives their sessions: usage, permits and spawned runs."""

from raybus.actors.broker.context import BrokerContext
from raybus.actors.broker.execution.timers import TimerService
from raybus.actors.broker.requests.outcomes import POLL_AGAIN
from raybus.actors.broker.requests.rates import RateManager
from raybus.actors.broker.state.model import LEASED, READY, WITHHELD, RunState
from raybus.actors.broker.state.wait_graph import list_awaited_asks
from raybus.actors.journal.interface import redact_origin
from raybus.actors.protocol.records import UserAnonymized
from raybus.actors.protocol.run_status import WAITING
from raybus.actors.protocol.wire import AnonymizeUser
from raybus.actors.user_keys import find_user_tenant


def anonymize_user(context: BrokerContext, timers: TimerService, rates: RateManager, request: AnonymizeUser) -> object:
    """Rename `request.tenant`, once none of the user's runs has an active turn. Return whether there were any runs.

    Mailboxes, budgets and replicas refer to an active turn by its tenant, so that cannot change meanwhile.
    """
    tenant = request.tenant
    context.flush_records()
    if not context.erasure.poll_index():
        return POLL_AGAIN
    run_ids = context.journal.list_user_runs(tenant)
    runs = [*filter(None, map(context.projection.runs.get, run_ids))]
    if any(map(_has_active_turn, runs)):
        return POLL_AGAIN
    for run in runs:
        timers.suspend_turns(run)
        if run.tenant == tenant:
            run.tenant = request.pseudonym
        if run.origin and find_user_tenant(run.origin.root_session) == tenant:
            run.origin = redact_origin(run.origin)
    rates.rename_tenant(tenant, request.pseudonym)
    context.erasure.record_deletion(context.now)
    context.append_record(UserAnonymized(tenant, context.now, request.pseudonym))
    context.flush_records()
    return bool(run_ids)


def _has_active_turn(run: RunState) -> bool:
    return any(
        delivery.state in (READY, WITHHELD)
        or (delivery.state is LEASED and not (run.status == WAITING and list_awaited_asks(delivery)))
        for delivery in (*run.open_deliveries.values(), *run.observer_deliveries.values())
    )
