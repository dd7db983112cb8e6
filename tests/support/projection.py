"""Rebuilds a broker's projection from a journal."""

from raybus.actors.broker.state.projection import RunProjection
from raybus.actors.broker.state.routing import RoutingTable


def rebuild_projection(journal, plan):
    """Return the projection of the runs in `journal` that have work left."""
    projection = RunProjection(RoutingTable(plan))
    projection.replay_records(journal.iter_live_records(), journal.location)
    return projection
