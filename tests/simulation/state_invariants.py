"""Checks a live `RunProjection`: it equals the one rebuilt from the journal, and is empty after the last run."""

from raybus.actors.broker.state.model import BACKOFF, BLOCKED, CLOSED, LEASED, READY, WITHHELD
from raybus.actors.protocol.run_status import TERMINAL_STATUSES
from tests.support.projection import rebuild_projection


def _summarize_retryable(deliveries_by_dead_letter):
    """Sort each list of deliveries: a retry reopens them by id, so their order is irrelevant."""
    return {
        dead_letter_id: sorted(delivery.id for delivery in deliveries)
        for dead_letter_id, deliveries in deliveries_by_dead_letter.items()
    }


def _summarize_delivery(delivery):
    # These states depend on leases and the clock, which are not journaled.
    state = READY if delivery.state in (LEASED, WITHHELD, BACKOFF) else delivery.state
    if delivery.state is LEASED and delivery.session_queue and delivery not in delivery.session_queue.active:
        state = BLOCKED  # It is in the batch of the queue's head.
    asks = {key: scope.id for key, scope in (delivery.asks or {}).items()}
    parts = [part.id for part in delivery.parts or ()]
    return (
        delivery.id,
        delivery.target.address,
        delivery.event,
        state,
        delivery.causal_checksums,
        delivery.causal_path,
        delivery.scope and delivery.scope.id,
        delivery.attempt,
        delivery.failure_count,
        delivery.crash_count,
        delivery.is_start_recorded,
        delivery.due_at,
        delivery.step_records or None,
        asks,
        parts,
        delivery.is_shared,
        delivery.tokens_by_step,
    )


def _summarize_session_queue(session_queue):
    queues = sorted((session_queue.waiting or {}).items(), key=lambda queue: queue[0] != session_queue.active_group)
    waiting = [[(delivery.run.id, delivery.id) for delivery in queue] for _, queue in queues]
    return [(delivery.run.id, delivery.id) for delivery in session_queue.active], waiting


def summarize_projection(projection):
    """Return the state of the live runs in `projection`, excluding leases, as comparable values."""
    summary = {}
    for run in (run for run in projection.runs.values() if run.is_live):
        for name in [
            "session",
            "entry_event",
            "limits",
            "origin",
            "tenant",
            "priority",
            "running_since",
            "updated_at",
            "next_id",
            "status",
            "steps",
            "tokens",
            "usage",
            "elapsed_seconds",
            "fallback_step_limit",
        ]:
            summary[run.id, name] = getattr(run, name)
        for name in ("open_deliveries", "buffered_deliveries", "scheduled_deliveries", "observer_deliveries"):
            summary[run.id, name] = [_summarize_delivery(delivery) for delivery in getattr(run, name).values()]
        summary[run.id, "results"] = run.outputs, run.dead_letters
        summary[run.id, "join_buffers"] = {key: list(buffered) for key, buffered in run.join_buffers.items()}
        summary[run.id, "retryable"] = _summarize_retryable(run.retryable_deliveries)
        summary[run.id, "handled"] = _summarize_retryable(run.handled_deliveries or {})
        summary[run.id, "scopes"] = [
            (
                scope.id,
                scope.asker.id,
                scope.parent and scope.parent.id,
                [*scope.members],
                scope.is_open,
                scope.reply,
                scope.dead_letter_id,
            )
            for scope in run.scopes.values()
        ]
        for delivery in (*run.open_deliveries.values(), *run.observer_deliveries.values()):
            if delivery.session_queue is not None:
                summary[delivery.session_queue.key] = _summarize_session_queue(delivery.session_queue)
    return summary


def check_recovery_matches(simulator, projection, journal):
    live, recovered = (
        summarize_projection(projection),
        summarize_projection(rebuild_projection(journal, projection.routing.plan)),
    )
    simulator.inspection_count += 1
    if live != recovered:
        key = next(key for key in live | recovered if live.get(key) != recovered.get(key))
        simulator.require(
            False, "the recovered projection differs from the live one:", key, live.get(key), recovered.get(key)
        )
    deliveries = [
        delivery
        for run in projection.runs.values()
        for delivery in (*run.open_deliveries.values(), *run.observer_deliveries.values())
    ]
    for name, mailbox in projection.mailboxes.items():
        ready_count = sum(delivery.state is READY and delivery.target.agent_name == name for delivery in deliveries)
        simulator.require(
            mailbox.depth == ready_count, "a mailbox has the wrong depth:", name, mailbox.depth, ready_count
        )
    for run in projection.runs.values():
        started_count = sum(
            bool(delivery.turn_checksum) for delivery in run.open_deliveries.values() if delivery.state is not CLOSED
        )
        simulator.require(
            run.started_turn_count == started_count,
            "a run has the wrong started_turn_count:",
            run,
            run.started_turn_count,
            started_count,
        )


def check_waits(simulator, projection):
    """Check that, after quiescence, every open run waits for a timer or a human in its session."""
    waiting_sessions = {run.session for run in projection.runs.values() if run.scheduled_deliveries}
    for run in projection.runs.values():
        if run.status not in TERMINAL_STATUSES:
            simulator.require(run.session in waiting_sessions, "a run is stuck:", run, run.list_pending_deliveries())
            simulator.require(
                run.status == "waiting", "a waiting run has the wrong status:", run, run.list_pending_deliveries()
            )


def check_empty(simulator, projection):
    simulator.require(not projection.runs, "runs were left in the projection:", projection.runs)
    simulator.require(not len(projection.deliveries.session_queues), "session queues were not deleted")
    for name, agent in projection.agents.items():
        mailbox, pool = agent.mailbox, agent.pool
        leases = [
            replica
            for replica in pool.replicas
            if replica.leases or replica.active_lease_count or replica.active_input_bytes
        ]
        remaining_state = mailbox.depth, mailbox.size_bytes, mailbox.throttled_count, mailbox.blocked_sessions
        remaining_state += tuple(list(flow) for flow in mailbox._queue.flows.values())
        remaining_state += agent.queued_count, pool.isolation_groups, pool.isolation_replica, leases
        simulator.require(not any(remaining_state), "an agent's mailbox or pool is not empty:", name, remaining_state)


def check_blob_holders(simulator, state_count, run_ids):
    """Check that `state_count` states hold one blob each, only `run_ids` hold others, and every blob has a holder."""
    state_holder_count = 0
    for journal in simulator.journals:
        holders = journal.db.execute("SELECT kind, name, blob FROM blob_holders").fetchall()
        state_holder_count += sum(kind == "state" for kind, _, _ in holders)
        simulator.require({name for kind, name, _ in holders if kind == "run"} <= run_ids, "a purged run holds a blob")
        stored_ids = {blob_id for (blob_id,) in journal.db.execute("SELECT blob FROM blob_chunks")}
        simulator.require(stored_ids <= {blob_id for _, _, blob_id in holders}, "a blob has no holder")
    simulator.require(state_holder_count == state_count, "states hold the wrong number of blobs:", state_holder_count)
