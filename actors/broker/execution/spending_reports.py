"""Handlers for the messages with which a turn reserves and spends. `turn_reports.REPORT_HANDLERS` lists them."""

from raybus.actors.broker.context import BrokerContext
from raybus.actors.broker.execution import charges, dead_letters, leases, token_budget
from raybus.actors.broker.hooks import FailureCause
from raybus.actors.broker.state.model import Delivery, Lease, Reservation
from raybus.actors.protocol import wire
from raybus.actors.protocol.usage import ZERO_AMOUNT, ModelUsage, OpenCharge


def reserve_tokens(context: BrokerContext, lease: Lease, report: wire.ReserveTokens) -> None:
    """Queue a reservation, which the run's limits and then the tenant's budget have to grant."""
    quote = charges.apply_prices(context.routing.plan, report.quote)
    if not _fail_if_unpriced(context, lease.delivery, quote):
        leases.begin_call(lease, report.call, quote.amount.tokens)
        token_budget.request_reservation(Reservation(lease, report.call, quote.amount, report.is_for_request))
        context.dirty_runs[lease.delivery.run] = None


def start_model_request(context: BrokerContext, lease: Lease, report: wire.StartModelRequest) -> None:
    """Journal that a model request is about to be sent, and acknowledge that."""
    reservation = (lease.reservations or {}).get(report.reservation)
    reserved = reservation.amount if reservation is not None and reservation.has_account else ZERO_AMOUNT
    estimate = charges.apply_prices(context.routing.plan, report.estimate)
    charges.open_charge(context, lease.delivery, report.call, OpenCharge(reserved, estimate))
    lease.replica.peer.send_buffer.append(wire.TurnCallResult(lease.id, report.call))


def record_usage(context: BrokerContext, lease: Lease, report: wire.RecordTokenUsage) -> None:
    """Count the usage in `report` and release its reservations, or else update the estimate of a model request."""
    delivery = lease.delivery
    usage = None if report.usage is None else charges.apply_prices(context.routing.plan, report.usage)
    if report.is_estimate:
        assert usage is not None
        token_budget.set_token_estimate(delivery, report.step, report.tokens)
        charges.update_estimate(delivery, report.request, usage)
        return
    charges.close_charges(context, delivery, (*report.reservations, report.request), usage, report.step)
    for call_id in report.reservations:
        token_budget.release_reservation(context, lease, call_id)
    token_budget.record_tokens(context, delivery, report.step, report.tokens)
    if usage is not None:
        _fail_if_unpriced(context, delivery, usage)


def report_blocked_reservations(context: BrokerContext, lease: Lease, report: wire.ReportBlockedReservations) -> None:
    """Register which reservations cannot be released before a call returns, since that may be a deadlock."""
    token_budget.set_blocked_reservations(lease, report.count, report.asks)
    context.dirty_runs[lease.delivery.run] = None


def _fail_if_unpriced(context: BrokerContext, delivery: Delivery, usage: ModelUsage) -> bool:
    """Dead-letter `delivery` if a cost limit applies and `usage` has no price. Return whether it did."""
    budget = context.routing.plan.budget
    if not usage.unpriced_count or (delivery.run.limits.max_cost is None and not (budget and budget.max_cost)):
        return False
    detail = (
        f"The model {usage.model!r} has no known price, so max_cost cannot be enforced. Give it one with "
        f"App(prices={{{usage.model!r}: Price(input=..., output=...)}}), in dollars for a million tokens."
    )
    dead_letters.dead_letter_delivery(context, delivery, FailureCause("error", detail))
    return True
