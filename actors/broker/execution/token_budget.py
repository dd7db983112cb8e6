"""Reservations under a run's `max_tokens` and `max_cost`, and the token count that `max_tokens` limits.

No other module writes `RunState.budget`, `Delivery.token_estimates` or `Lease.reservations`.
"""

from collections.abc import Iterable

from raybus.actors.broker.context import BrokerContext
from raybus.actors.broker.execution import charges
from raybus.actors.broker.state.model import Delivery, Lease, PendingViolation, Reservation, RunState, TokenBudget
from raybus.actors.protocol.records import ProgressRecorded
from raybus.actors.protocol.usage import ZERO_AMOUNT, Amount, OpenCharge


def request_reservation(reservation: Reservation) -> None:
    """Queue `reservation` for `grant_reservations`."""
    lease = reservation.lease
    run = lease.delivery.run
    run.budget = run.budget or TokenBudget()
    run.budget.pending_reservations[reservation] = None
    lease.reservations = lease.reservations or {}
    lease.reservations[reservation.call_id] = reservation


def grant_reservations(context: BrokerContext, run: RunState) -> list[Reservation]:
    """Grant pending reservations in request order while they fit. Return those that need no tenant's budget too.

    Sets `run.pending_violation` if the next one would exceed a limit even with no other reservation.
    """
    budget, granted = run.budget, []
    while budget is not None and budget.pending_reservations:
        reservation = next(iter(budget.pending_reservations))
        lease, amount = reservation.lease, reservation.amount
        if _find_exceeded_limit(run, budget.reserved + amount):
            if not run.pending_violation and (limit_name := _find_exceeded_limit(run, amount)):
                cause = context.policy.describe_violation(run, limit_name, lease.delivery)
                detail = f"{cause.detail} It tried to reserve {amount.describe(limit_name)} more."
                run.pending_violation = PendingViolation(lease.delivery, cause.reason, detail)
            break
        del budget.pending_reservations[reservation]
        budget.reserved += amount
        budget.holders[lease] = None
        lease.granted_count += 1
        if context.routing.plan.budget is None:
            granted.append(reservation)
        else:
            context.accounts.enqueue_reservation(reservation)
    return granted


def open_reservation_charge(context: BrokerContext, reservation: Reservation) -> None:
    """Journal a `reservation` that its tenant's budget has granted, unless its model request is going to."""
    if not reservation.is_for_request and reservation.amount != ZERO_AMOUNT:
        charges.open_charge(context, reservation.lease.delivery, reservation.call_id, OpenCharge(reservation.amount))


def find_blocked_reservation(run: RunState) -> tuple[Delivery, str]:
    """Return the delivery with the oldest pending reservation, and the name of the limit that it waits for."""
    assert run.budget is not None
    reservation = next(iter(run.budget.pending_reservations))
    limit_name = _find_exceeded_limit(run, run.budget.reserved + reservation.amount)
    return reservation.lease.delivery, limit_name or "max_tokens"


def _find_exceeded_limit(run: RunState, amount: Amount) -> str | None:
    """Return the limit that `run` would exceed by spending `amount` more. A fallback has none."""
    if run.fallback_step_limit:
        return None
    return (Amount(run.tokens, run.cost) + amount).find_exceeded_limit(run.limits.max_tokens, run.limits.max_cost)


def set_blocked_reservations(lease: Lease, count: int, blocking_calls: tuple[tuple[int, ...], ...]) -> None:
    """Register that `count` reservations belong to tasks that wait for `blocking_calls`."""
    lease.blocked_count, lease.blocking_calls = count, blocking_calls


def release_reservation(context: BrokerContext, lease: Lease, call_id: int) -> None:
    """Remove the pending or granted reservation of the call `call_id`, if there is one."""
    budget, reservation = lease.delivery.run.budget, (lease.reservations or {}).pop(call_id, None)
    if budget is None or reservation is None:
        return
    if reservation in budget.pending_reservations:
        del budget.pending_reservations[reservation]
        return
    budget.reserved -= reservation.amount
    lease.granted_count -= 1
    if not lease.granted_count:
        del budget.holders[lease]
    if reservation.has_account:
        context.accounts.release_reservation(reservation)


def release_lease(context: BrokerContext, lease: Lease, *, is_lost: bool) -> None:
    """Remove the reservations of an ended `lease`, and settle its charges. See `charges.settle_charges`."""
    charges.settle_charges(context, lease.delivery.run, lease.delivery.id, is_lost=is_lost)
    for call_id in list(lease.reservations or ()):
        release_reservation(context, lease, call_id)


def set_token_estimate(delivery: Delivery, step: str, token_count: int) -> None:
    """Register what the model request in flight in `step` has used so far, for `record_token_estimates`."""
    delivery.token_estimates = delivery.token_estimates or {}
    delivery.token_estimates[step] = token_count


def record_tokens(context: BrokerContext, delivery: Delivery, step: str, token_count: int) -> None:
    """Charge the part of `token_count`, the attempt's total for `step`, that the step has not been charged yet."""
    if delivery.token_estimates:
        delivery.token_estimates.pop(step, None)
    charged_tokens = (delivery.tokens_by_step or {}).get(step, 0)
    _charge_tokens(context, delivery, max(token_count - charged_tokens, 0), step)


def record_token_estimates(context: BrokerContext, deliveries: Iterable[Delivery]) -> None:
    """Charge the estimates of the model requests in flight in `deliveries`, whose turns are about to be aborted."""
    for delivery in deliveries:
        if estimates := delivery.token_estimates:
            delivery.token_estimates = None
            _charge_tokens(context, delivery, sum(estimates.values()), step="")


def _charge_tokens(context: BrokerContext, delivery: Delivery, token_count: int, step: str) -> None:
    context.projection.get_metrics(delivery.target).token_count += token_count
    context.commit(
        ProgressRecorded(
            delivery.run.id,
            context.now,
            delivery.id,
            tokens=token_count,
            turn_checksum=delivery.turn_checksum,
            step=step,
            attempt_seconds=context.uptime - delivery.leased_at,
        )
    )
