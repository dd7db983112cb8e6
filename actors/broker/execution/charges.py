"""Journals usage, and the open charges that keep spending counted when its turn is lost.

No other module writes `UsageRecorded`.
"""

from msgspec.structs import replace

from raybus.actors.broker.context import BrokerContext
from raybus.actors.broker.state.model import Delivery, RunState
from raybus.actors.protocol.plan import Plan
from raybus.actors.protocol.records import UsageRecorded
from raybus.actors.protocol.usage import ZERO_AMOUNT, ZERO_COST, Amount, ModelUsage, OpenCharge, UsageReport
from raybus.actors.protocol.wire import RecordTokenUsage
from raybus.actors.user_keys import ANONYMOUS_TENANT_PREFIX, USER_KEY_PREFIX


def apply_prices(plan: Plan, report: UsageReport) -> ModelUsage:
    """Return the usage in `report`, with the cost at the app's own price if `plan` has one for the model."""
    usage = report.usage
    price = plan.prices.get(f"{report.provider}:{usage.model}") or plan.prices.get(usage.model)
    if price is None or report.has_explicit_cost:
        return usage
    return replace(usage, cost=price.compute_cost(usage), unpriced_count=0)


def open_charge(context: BrokerContext, delivery: Delivery, call_id: int, charge: OpenCharge) -> None:
    """Journal that the call `call_id` of the turn of `delivery` may spend from now on."""
    context.commit(UsageRecorded(delivery.run.id, context.now, delivery.id, opened=(call_id, charge)))


def update_estimate(delivery: Delivery, call_id: int, estimate: ModelUsage) -> None:
    """Replace the estimate of an open model request. The journal keeps the first one."""
    open_charges = _get_open_charges(delivery.run, delivery.id)
    if call_id in open_charges:
        open_charges[call_id] = replace(open_charges[call_id], estimate=estimate)


def close_charges(
    context: BrokerContext,
    delivery: Delivery,
    call_ids: tuple[int, ...],
    usage: ModelUsage | None = None,
    step: str = "",
) -> None:
    """Count `usage`, which `step` has spent, in place of the open charges among `call_ids`."""
    run = delivery.run
    closed = tuple(filter(_get_open_charges(run, delivery.id).__contains__, call_ids))
    if closed or usage is not None:
        context.commit(UsageRecorded(run.id, context.now, delivery.id, run.tenant or "", usage, closed, step=step))


def settle_charges(context: BrokerContext, run: RunState, delivery_id: int, *, is_lost: bool) -> None:
    """Close the charges that the turn of a delivery has left open.

    A model request counts with its estimate, and forfeits the rest of its reservation. A plain reservation is forfeited
    only with `is_lost`, which means that the turn could not report what it had spent.
    """
    for call_id, charge in list(_get_open_charges(run, delivery_id).items()):
        usage = charge.estimate or (ModelUsage() if is_lost else None)
        if usage is not None and charge.reserved != ZERO_AMOUNT:
            remainder = charge.reserved - usage.amount
            usage = replace(usage, forfeited=Amount(max(remainder.tokens, 0), max(remainder.cost, ZERO_COST)))
        context.commit(UsageRecorded(run.id, context.now, delivery_id, run.tenant or "", usage, (call_id,)))


def settle_ended_run(context: BrokerContext, run: RunState, *, is_lost: bool) -> None:
    """Call `settle_charges` for each turn of `run`, except for those of observers, which continue."""
    for delivery_id in list(run.open_charges or ()):
        if delivery_id not in run.observer_deliveries:
            settle_charges(context, run, delivery_id, is_lost=is_lost)


def settle_recovered_run(context: BrokerContext, run: RunState) -> None:
    """Call `settle_charges` for each turn of `run` that an earlier broker had dispatched."""
    for delivery_id in list(run.open_charges or ()):
        settle_charges(context, run, delivery_id, is_lost=True)


def record_late_usage(context: BrokerContext, report: RecordTokenUsage) -> None:
    """Count what a turn has spent after its lease ended. A model request has been counted with its estimate."""
    if report.usage is None or report.request:
        return
    context.flush_records()
    run = context.find_run(report.run)
    tenant = (report.tenant if run is None else run.tenant) or ""
    if run is None and tenant.startswith(USER_KEY_PREFIX):  # The user may have been erased with the run.
        tenant = ANONYMOUS_TENANT_PREFIX
    usage = apply_prices(context.routing.plan, report.usage)
    record = UsageRecorded("" if run is None else run.id, context.now, 0, tenant, usage)
    if report.run in context.projection.runs:
        context.commit(record)
    else:
        context.append_record(record)


def _get_open_charges(run: RunState, delivery_id: int) -> dict[int, OpenCharge]:
    return (run.open_charges or {}).get(delivery_id, {})
