"""Groups buffered deliveries into the input sets of joins, and decides when each join fires."""

from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from raybus.actors.broker.context import BrokerContext
from raybus.actors.broker.hooks import FailureCause
from raybus.actors.broker.state.model import CLOSED, DEFERRED, AskScope, Delivery, RunState
from raybus.actors.broker.state.routing import RouteTarget
from raybus.actors.protocol.records import Branch, JoinFired, JoinReopened, Reopened


def fire_complete_join(context: BrokerContext, new_part: Delivery) -> None:
    """Fire the join of `new_part` if it has no list parameter and the branch of `new_part` has all of its inputs."""
    run, target, branch = new_part.run, new_part.target, new_part.event.branch
    inputs = target.handler.inputs
    if run.partial_joins and run.first_id_after_retry:
        _reopen_partial_join(context, new_part, run.partial_joins.values())
    buffer = run.join_buffers[target.address, branch]
    if len(buffer) < len(inputs) or any(handler_input.many for handler_input in inputs):
        return
    ids_by_input: dict[int, int] = {}
    for part in buffer.values():
        ids_by_input.setdefault(target.find_input_index(part.event.topic), part.id)
        if len(ids_by_input) == len(inputs):
            _commit_join(context, run, branch, tuple(ids_by_input.values()), shared_ids=())
            return


def fire_quiescent_joins(context: BrokerContext, run: RunState) -> None:
    """Fire the joins of one handler in a quiescent `run`: innermost ask first, and upstream before downstream."""
    parts_by_target_and_scope: dict[tuple[RouteTarget, AskScope | None], list[Delivery]] = {}
    for delivery in run.buffered_deliveries.values():
        parts_by_target_and_scope.setdefault((delivery.target, delivery.scope), []).append(delivery)
    innermost_scope_id = max(scope.id if scope else 0 for _, scope in parts_by_target_and_scope)
    parts_by_target: dict[RouteTarget, list[Delivery]] = {}
    deferred: list[Delivery] = []
    for (target, scope), deliveries in parts_by_target_and_scope.items():
        if (scope.id if scope else 0) == innermost_scope_id:
            for delivery in deliveries:
                (deferred if delivery.state is DEFERRED else parts_by_target.setdefault(target, [])).append(delivery)
    candidates = [target for target, parts in parts_by_target.items() if not all(part.is_shared for part in parts)]
    if deferred and _resolve_deferred(context, run, deferred, candidates):
        return
    if not candidates:  # Joins have already used every remaining input, so the inputs close without a new delivery.
        part_ids = tuple(part.id for parts in parts_by_target.values() for part in parts)
        context.commit(JoinFired(run.id, context.now, delivery=0, parts=part_ids))
        return
    upstream_counts = _count_upstream_targets(context, candidates)
    likely_upstream_counts = _count_upstream_targets(context, candidates, follows_references=True)

    def rank_target(target: RouteTarget) -> tuple[int, bool, bool, int, bool, int]:
        """Order by topology, missing inputs and likely topology. A handler without a declared output may publish."""
        parts = parts_by_target[target]
        return (
            upstream_counts[target],
            bool(_list_missing_inputs(target, parts, include_optional=False)),
            bool(_list_missing_inputs(target, parts, include_optional=True)),
            likely_upstream_counts[target],
            bool(target.handler.emits),
            target.index,
        )

    target = min(candidates, key=rank_target)
    for group in sorted(_JoinGrouper(target, run, parts_by_target[target]).groups, key=lambda group: group.branch):
        parts = sorted(group.consumed_inputs + group.shared_inputs, key=lambda part: (part.event.branch, part.id))
        shared_ids = tuple(part.id for part in group.shared_inputs)
        _commit_join(context, run, group.branch, tuple(part.id for part in parts), shared_ids)


def check_missing_inputs(joined_delivery: Delivery) -> FailureCause | None:
    """Return a failure if a join has fired without one of its required inputs."""
    target, parts = joined_delivery.target, joined_delivery.parts or []
    missing_inputs = _list_missing_inputs(target, parts, include_optional=False)
    if not missing_inputs:
        return None
    received_topics = ", ".join(sorted({repr(part.event.topic) for part in parts}))
    return FailureCause(
        "join",
        f"{target.address} has {received_topics}, but nothing is left in the run that could bring "
        f"{', '.join(missing_inputs)} to its branch. Publish that message, or give the parameter the default None.",
    )


def _commit_join(
    context: BrokerContext, run: RunState, branch: Branch, part_ids: tuple[int, ...], shared_ids: tuple[int, ...]
) -> None:
    context.commit(
        JoinFired(
            run=run.id,
            time=context.now,
            delivery=run.next_id,
            parts=part_ids,
            branch=branch,
            shared_inputs=shared_ids,
            replaces=_find_replaced_join_id(run, part_ids) if run.reopened_joins else 0,
        )
    )


def _list_missing_inputs(target: RouteTarget, parts: list[Delivery], *, include_optional: bool) -> list[str]:
    """Describe each single-message parameter of `target` that none of `parts` fills."""
    filled_indexes = {target.find_input_index(topic) for topic in {part.event.topic for part in parts}}
    return [
        f"{' or '.join(map(repr, handler_input.patterns))} (parameter {handler_input.name})"
        for index, handler_input in enumerate(target.handler.inputs)
        if index not in filled_indexes and not handler_input.many and (include_optional or not handler_input.optional)
    ]


def _count_upstream_targets(
    context: BrokerContext, targets: Collection[RouteTarget], *, follows_references: bool = False
) -> dict[RouteTarget, int]:
    """For each of `targets`, count the others that can reach it and that it cannot reach."""
    if len(targets) == 1:
        return dict.fromkeys(targets, 0)
    downstream = {}
    for target in targets:
        topics = target.output_topics.union(target.handler.referenced_topics if follows_references else ())
        downstream[target] = set(context.routing.find_downstream_targets(topics, follows_references=follows_references))
    return {
        target: sum(target in downstream[other] and other not in downstream[target] for other in downstream)
        for target in downstream
    }


def _iter_enclosing_branches(branch: Branch) -> Iterator[Branch]:
    """Yield `branch` and then its ancestors, innermost first."""
    return (branch[:depth] for depth in range(len(branch), -1, -1))


def _is_within(branch: Branch, ancestor: Branch) -> bool:
    """Return whether `branch` is `ancestor` or one of its descendants."""
    return branch[: len(ancestor)] == ancestor


def _reopen_partial_join(context: BrokerContext, late_part: Delivery, partial_joins: Iterable[Delivery]) -> None:
    """Buffer again the inputs of the join that fired without `late_part`, which a retry has produced."""
    run, target, branch = late_part.run, late_part.target, late_part.event.branch

    def lacks_late_part(join: Delivery) -> bool:
        if (
            join.target.address != target.address
            or not join.id < run.first_id_after_retry <= late_part.id
            or join.turn_checksum in late_part.causal_checksums
        ):
            return False
        if all(target.handler.inputs[target.find_input_index(part.event.topic)].many for part in join.parts or ()):
            return join.event.scope == late_part.event.scope
        return _is_within(branch, join.event.branch) or _is_within(join.event.branch, branch)

    def is_stale(part: Delivery) -> bool:
        """Return whether a reopened join caused `part`, possibly through a timer or a human."""
        return any(
            (join.turn_checksum in part.causal_checksums or part.chain_start_id > join.id)
            and _is_within(part.event.branch, join.event.branch)
            for join in run.reopened_joins
        )

    if partial_join := next(filter(lacks_late_part, partial_joins), None):
        part_ids = tuple(part.id for part in partial_join.parts or () if part.state is CLOSED and not is_stale(part))
        context.commit(JoinReopened(run.id, context.now, partial_join.id, part_ids))


def _find_replaced_join_id(run: RunState, part_ids: tuple[int, ...]) -> int:
    """Return the id of the deferred join that a new join of `part_ids` supersedes, or zero."""
    parts, id_set = [run.buffered_deliveries[part_id] for part_id in part_ids], set(part_ids)
    address = parts[0].target.address
    branches = {branch for part in parts for branch in _iter_enclosing_branches(part.event.branch)}
    candidates = [join for join in run.reopened_joins if join.state is DEFERRED and join.target.address == address]

    def rank_candidate(join: Delivery) -> tuple[int, bool]:
        return sum(part.id in id_set for part in join.parts or ()), join.event.branch in branches

    best_match = max(candidates, key=rank_candidate, default=None)
    return best_match.id if best_match and (len(candidates) == 1 or any(rank_candidate(best_match))) else 0


def _is_superseded(delivery: Delivery) -> bool:
    """Return whether a deferred `delivery` is, or was caused by, a join whose inputs a retry has since extended."""
    if delivery.parts:
        return delivery in delivery.run.reopened_joins
    return any(
        join.turn_checksum in delivery.causal_checksums and _is_within(delivery.event.branch, join.event.branch)
        for join in delivery.run.reopened_joins
    )


def _resolve_deferred(
    context: BrokerContext, run: RunState, deferred: list[Delivery], buffering_targets: list[RouteTarget]
) -> bool:
    """Resume or discard those of `deferred` that have nothing pending upstream. Return whether there were any."""
    upstream_counts = _count_upstream_targets(
        context, {*buffering_targets, *(delivery.target for delivery in deferred)}
    )
    resumed_ids: list[int] = []
    discarded_ids: list[int] = []
    for delivery in deferred:
        awaits_replacement = delivery.target in buffering_targets and delivery in run.reopened_joins
        if not upstream_counts[delivery.target] and not awaits_replacement:
            (discarded_ids if _is_superseded(delivery) else resumed_ids).append(delivery.id)
    if not (resumed_ids or discarded_ids):
        return False
    context.commit(Reopened(run.id, context.now, resumed=tuple(resumed_ids), discarded=tuple(discarded_ids)))
    return True


class _JoinGroup(NamedTuple):
    """The inputs of one join turn."""

    branch: Branch
    consumed_inputs: list[Delivery]
    shared_inputs: list[Delivery]
    """Inputs from enclosing branches. They stay buffered, because sibling branches may use them too."""


class _JoinGrouper:
    """Partitions the buffered inputs of one handler into `groups`.

    Each input for a single-message parameter starts a group in its branch. The group consumes the list items in that
    branch and its descendants, and shares the inputs that it still lacks from the enclosing branches.
    """

    def __init__(self, target: RouteTarget, run: RunState, parts: list[Delivery]) -> None:
        """Group `parts`, which are the inputs of `target` in the innermost ask of `run`."""
        inputs = target.handler.inputs
        self._single_indexes = [index for index, handler_input in enumerate(inputs) if not handler_input.many]
        self._list_indexes = [index for index, handler_input in enumerate(inputs) if handler_input.many]
        self._buffers: dict[tuple[Branch, int], dict[Delivery, None]] = {}
        """All buffered inputs of `target`, by branch and input index."""
        for part in run.buffered_deliveries.values():
            if part.target is target and part.state is not DEFERRED:
                key = (part.event.branch, target.find_input_index(part.event.topic))
                self._buffers.setdefault(key, {})[part] = None
        self._used_parts = {part for part in run.buffered_deliveries.values() if part.is_shared}
        self.groups: list[_JoinGroup] = []

        for part in sorted(parts, key=lambda part: -len(part.event.branch)):
            if part not in self._used_parts and target.find_input_index(part.event.topic) in self._single_indexes:
                self._create_group(part.event.branch)
        self._assign_list_items([part for part in parts if part not in self._used_parts])

    def _create_group(self, branch: Branch) -> None:
        group = _JoinGroup(branch, [], [])
        for index in self._single_indexes:
            buffer = self._buffers.get((branch, index), {})
            if part := next((part for part in buffer if part not in self._used_parts), None):
                del buffer[part]
                group.consumed_inputs.append(part)
                continue
            for enclosing_branch in _iter_enclosing_branches(branch):
                if enclosing_buffer := self._buffers.get((enclosing_branch, index)):
                    group.shared_inputs.append(next(reversed(enclosing_buffer)))
                    break
        self._used_parts.update(group.consumed_inputs, group.shared_inputs)
        self.groups.append(group)

    def _assign_list_items(self, items: list[Delivery]) -> None:
        """Add each of `items` to the group in its nearest enclosing branch. Those with none form one more group."""
        groups_by_branch = {group.branch: group for group in reversed(self.groups)}
        default_group = self.groups[0] if len(self.groups) == 1 else None
        for item in items:
            enclosing_groups = map(groups_by_branch.get, _iter_enclosing_branches(item.event.branch))
            if nearest_group := next(filter(None, enclosing_groups), default_group):
                nearest_group.consumed_inputs.append(item)
                self._used_parts.add(item)
        consumed_parts = {part for group in self.groups for part in group.consumed_inputs}
        for group in self.groups:
            for branch in _iter_enclosing_branches(group.branch):
                for index in self._list_indexes:
                    buffer = self._buffers.get((branch, index), ())
                    group.shared_inputs.extend(item for item in buffer if item not in consumed_parts)
            self._used_parts.update(group.shared_inputs)
        if unassigned_items := [item for item in items if item not in self._used_parts]:
            branches = [item.event.branch for item in unassigned_items]
            first_branch, last_branch = min(branches), max(branches)
            common_branch = next(
                branch for branch in _iter_enclosing_branches(first_branch) if _is_within(last_branch, branch)
            )
            self.groups.append(_JoinGroup(common_branch, unassigned_items, []))
