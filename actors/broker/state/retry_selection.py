"""Selects the deliveries and asks that a retry reopens, and those of them that it defers."""

from raybus.actors.broker.state.model import AskScope, Delivery, RunState

_Work = tuple[list[AskScope], list[Delivery]]


def pop_dead_letters(
    run: RunState, dead_letter_ids: tuple[int, ...], reopened: dict[int, Delivery], *, is_staged: bool
) -> _Work:
    """Remove dead letters from `run`. Return the closed asks and the deliveries to reopen, including `reopened`."""
    id_set, retryable, handled = set(dead_letter_ids), run.retryable_deliveries, run.handled_deliveries or {}
    for dead_letter_id in dead_letter_ids:
        dead_letter = run.dead_letters.pop(dead_letter_id)
        if is_staged and dead_letter.reason == "no_reply":
            failed_scope = run.scopes[dead_letter_id]
            failed_scope.rerun_ids = set(failed_scope.committed_turns or ())
        for delivery in (retryable if dead_letter_id in retryable else handled).pop(dead_letter_id):
            if not dead_letter.is_observer and _is_fallback_work(delivery, id_set):
                continue
            is_incomplete_join = dead_letter.reason == "join" and delivery.id == dead_letter_id
            if is_incomplete_join and run.partial_joins:
                run.partial_joins.pop(dead_letter_id, None)
            reopened.update({part.id: part for part in (is_incomplete_join and delivery.parts) or [delivery]})
    scopes: dict[AskScope, None] = {}
    # A `no_reply` dead letter has the id of its ask.
    for scope_id in (*dead_letter_ids, *(delivery.event.scope for delivery in reopened.values())):
        scope = run.scopes.get(scope_id)
        while scope is not None and not scope.is_open and scope not in scopes:
            if scope.reply is None and scope.asker.id in reopened:
                scopes[scope] = None
            scope = scope.parent
    return list(scopes), [reopened[delivery_id] for delivery_id in sorted(reopened)]


def select_deferred(run: RunState, deliveries: list[Delivery]) -> set[Delivery]:
    """Return those of `deliveries` that are, or were caused by, a join that may have lacked a failed branch."""
    partial_joins = {*(run.partial_joins or {}).values(), *run.reopened_joins}
    checksums = {join.turn_checksum for join in partial_joins}
    return {
        delivery
        for delivery in deliveries
        if not delivery.target.is_observer
        and (delivery in partial_joins or not checksums.isdisjoint(delivery.causal_checksums))
    }


def defer_asks(run: RunState, deferred: set[Delivery], scopes: list[AskScope], deliveries: list[Delivery]) -> _Work:
    """Move the work within the asks of `deferred` deliveries to `AskScope.deferred_work`, and return the remainder."""
    remainder: _Work = ([], [])
    deferred_scopes = {scope for scope in scopes if scope.asker in deferred}

    def get_group(scope: AskScope | None) -> _Work:
        outermost = None
        while scope is not None:
            if scope in deferred_scopes:
                outermost = scope
            scope = scope.parent
        if outermost is None:
            return remainder
        outermost.deferred_work = outermost.deferred_work or ([], [])
        return outermost.deferred_work

    for scope in scopes:
        scope.dead_letter_id = 0
        get_group(scope)[0].append(scope)
    for delivery in deliveries:
        get_group(None if delivery.target.is_observer else run.scopes.get(delivery.event.scope))[1].append(delivery)
    return remainder


def _is_fallback_work(delivery: Delivery, dead_letter_ids: set[int]) -> bool:
    """Return whether `delivery` is a fallback for one of `dead_letter_ids`, or is within an ask of such a fallback."""
    while delivery.event.dead_letter_id not in dead_letter_ids:
        scope = delivery.run.scopes.get(delivery.event.scope)
        if scope is None:
            return False
        delivery = scope.asker
    return True
