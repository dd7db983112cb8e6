"""Moves a running shard to another plan, with the outcome of a restart on that plan, but keeping its leases."""

from raybus.actors.broker.context import BrokerContext
from raybus.actors.broker.state.model import LEASED
from raybus.actors.broker.state.routing import TargetKind
from raybus.actors.protocol.plan import Plan
from raybus.actors.protocol.records import AgentStateDeleted


def install_plan(context: BrokerContext, plan: Plan) -> None:
    """Route by `plan`. The open runs are visited only if its limits or the structure of a handler have changed."""
    projection, old_plan = context.projection, context.routing.plan
    passivated_targets = context.passivation.count_pending_deliveries()
    has_obsolete_targets = projection.install_plan(plan)
    for run in list(projection.runs.values()) if has_obsolete_targets or plan.limits != old_plan.limits else ():
        run.limits = projection.resolve_limits(run.overrides)
        context.dirty_runs[run] = None
        for delivery in (*run.list_pending_deliveries(), *run.observer_deliveries.values()):
            if delivery.target.is_obsolete and delivery.state is not LEASED:
                context.deliveries.retarget_delivery(delivery)
    _admit_moved_backlogs(context)
    # A passivated run gets its new targets when it is activated. Under these, it may no longer be waiting.
    changed_addresses = {
        target.address
        for target in passivated_targets
        if target.is_obsolete
        and (target.kind is TargetKind.JOIN or context.routing.targets[target.address].kind is not target.kind)
    }
    for passivated_run in list(context.passivation.runs.values()) if changed_addresses else ():
        if any(address in changed_addresses for address, _ in passivated_run.signature):
            context.activate_run(passivated_run.id)
    if discarded_agents := set(plan.discard) - context.agents.keys():
        for agent in sorted(discarded_agents & context.journal.get_stateful_agents()):
            context.append_record(AgentStateDeleted(agent, context.now))


def _admit_moved_backlogs(context: BrokerContext) -> None:
    """Admit the whole observer backlog of each session queue in which a target has changed its queue or its kind."""
    backlog, targets = context.deliveries.observer_backlog, context.routing.targets
    for key, entries in list(backlog.entries.items()):
        if any(
            targets[target.address].queue_name != key[0] or targets[target.address].kind is not target.kind
            for target in entries.values()
        ):
            context.dirty_runs.update(dict.fromkeys(context.deliveries.admit_all_entries(key)))
