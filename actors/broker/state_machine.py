"""The broker of one shard, without I/O: it takes messages and the time, and fills the peers' send buffers."""

import math
from collections.abc import Callable
from typing import Any, get_args

import msgspec

from raybus.actors.broker.context import BrokerContext
from raybus.actors.broker.execution import agent_states, batch_reports, charges, learned_topics, unrouted
from raybus.actors.broker.execution.dispatcher import Dispatcher
from raybus.actors.broker.execution.reconciler import RunReconciler
from raybus.actors.broker.execution.replica_registry import ReplicaRegistry
from raybus.actors.broker.execution.tenant_budgets import TenantBudgets
from raybus.actors.broker.execution.throttled_turns import set_turn_throttled
from raybus.actors.broker.execution.timers import TimerService
from raybus.actors.broker.hooks import SupervisionPolicy
from raybus.actors.broker.requests.admin import AdminHandler
from raybus.actors.broker.requests.admission import AdmissionController
from raybus.actors.broker.requests.anonymization import anonymize_user
from raybus.actors.broker.requests.backups import BackupHandler
from raybus.actors.broker.requests.blobs import BlobHandler
from raybus.actors.broker.requests.busy_sessions import BusySessionPolicy
from raybus.actors.broker.requests.commands import CommandHandler
from raybus.actors.broker.requests.effects import EffectHandler
from raybus.actors.broker.requests.forks import start_fork
from raybus.actors.broker.requests.outcomes import NO_RESPONSE, POLL_AGAIN
from raybus.actors.broker.requests.queries import QueryHandler
from raybus.actors.broker.requests.quotas import QuotaManager
from raybus.actors.broker.requests.rates import RateManager
from raybus.actors.broker.requests.schedules import ScheduleHandler
from raybus.actors.broker.state.connection import PeerState
from raybus.actors.broker.state.model import LEASED, UNROUTED
from raybus.actors.errors import JournalUnavailable, RaybusError, TooLarge
from raybus.actors.journal.interface import Journal
from raybus.actors.protocol import wire
from raybus.actors.protocol.plan import Plan
from raybus.actors.protocol.records import AgentStateDeleted, RetryScheduled
from raybus.actors.protocol.run_status import RUNNING
from raybus.actors.protocol.size_limits import MAX_RESPONSE_BYTES

_RequestHandler = Callable[[PeerState, Any], object]
"""Returns the result of a request, or one of the markers in `requests.outcomes`."""

_REQUEST_ERROR_TYPES = (RaybusError, ValueError, TypeError, OverflowError)
"""The errors that fail only their request. A handler must raise them before it changes any state."""

_PAGE_REQUEST_TYPES = frozenset(
    {
        *(wire.StreamRun, wire.GetRunRecords, wire.GetRunHistory, wire.GetStepArguments, wire.GetPastStates),
        *(wire.ListDeadLetters, wire.ListHumanRequests, wire.GetAgentState),
    }
)
"""The reads whose responses can be large. They may be overtaken by the later requests of their peer."""
_MAX_PAGE_BYTES_PER_COMMIT = 2**20


class BrokerStateMachine:
    """Routes messages to their handlers, and advances the shard's runs."""

    def __init__(self, plan: Plan, shard: int, journal: Journal, policy: SupervisionPolicy, now: float) -> None:
        """Recover the shard's state from `journal`, at the UTC time `now`.

        Raises `WiringError`, without writing anything, if `plan` is incompatible with the journal.
        """
        context = self.context = BrokerContext(plan, journal, policy, epoch=int(now * 1e6))
        context.now = now
        self._timers = TimerService(context)
        self._reconciler = RunReconciler(context, self._timers)
        self.budgets = TenantBudgets(context, shard)
        self._dispatcher = Dispatcher(context, self.budgets)
        self._replicas = ReplicaRegistry(context, self._timers)
        self._effects = EffectHandler(context, self._replicas)
        self._admission = AdmissionController(context, self._timers, BusySessionPolicy(context, self._reconciler))
        self._schedules = ScheduleHandler(context, self._replicas, self._admission.open_run)
        self._rates = RateManager(context)
        self._admin = AdminHandler(context, self._dispatcher, self._replicas)
        self.backups = BackupHandler(context)
        self._deferred_requests: dict[tuple[PeerState, int], wire.BrokerRequest] = {}
        self._request_handlers = self._build_request_handlers(shard)
        self._recover()

    def _build_request_handlers(self, shard: int) -> dict[type, _RequestHandler]:
        context = self.context
        commands = CommandHandler(context, self._reconciler, self._timers)
        queries = QueryHandler(context.projection, context.journal, lambda: context.now, context.passivation)
        quotas = QuotaManager(context, shard)
        blobs = BlobHandler(context)
        return {
            **dict.fromkeys(get_args(wire.AnyQuery), lambda _, query: queries.execute(query)),
            wire.CancelRequest: self._cancel_request,
            wire.StartFork: lambda _, request: start_fork(context, self._timers, request),
            wire.AwaitRun: commands.await_run,
            wire.StreamRun: commands.stream_run,
            wire.SubscribeTopic: commands.subscribe_topic,
            wire.CancelRun: commands.cancel_run,
            wire.RetryRun: commands.retry_run,
            wire.DiscardDeadLetters: commands.discard_dead_letters,
            wire.StartScheduledRun: self._schedules.start_run,
            wire.SkipFiring: self._schedules.skip_firing,
            wire.AnswerHumanRequest: commands.answer_human_request,
            wire.DeleteSession: commands.delete_session,
            wire.AnonymizeUser: lambda _, request: anonymize_user(context, self._timers, self._rates, request),
            wire.ReplayEvents: commands.replay_events,
            wire.GetResultSchema: self._effects.get_result_schema,
            wire.ResolveStep: self._effects.resolve_step,
            wire.AwaitOnce: self._effects.await_once,
            wire.RecordLateStep: self._effects.record_late_step,
            wire.ReserveRunId: quotas.reserve_run_id,
            wire.AcquireSpawnPermit: quotas.acquire_spawn_permit,
            wire.AcquireRatePermit: self._rates.acquire_permit,
            wire.GetBudgetUse: self.budgets.get_budget_use,
            wire.HoldBlobs: blobs.hold_blobs,
            wire.WriteBlobChunk: blobs.write_chunk,
            wire.ReadBlobChunk: blobs.read_chunk,
            wire.FindBlob: blobs.find_blob,
            wire.GetReplicaStats: self._replicas.get_replica_stats,
            wire.FenceReplica: self._replicas.fence_replica,
            wire.RetireReplica: self._replicas.retire_replica,
            wire.AwaitSoleReplica: self._admin.await_sole_replica,
            wire.ListBusyAgents: lambda *_: sorted(self._admin.find_busy_agents()),
            wire.GetShardStats: self._admin.get_shard_stats,
            wire.UpdatePlan: self._update_plan,
            wire.StoreRestarts: self._admin.store_restarts,
            wire.DrainShard: self._admin.drain_shard,
            wire.DrainAgent: self._admin.drain_agent,
            wire.AdvanceBackup: self.backups.handle_request,
        }

    def _recover(self) -> None:
        context = self.context
        context.projection.evict_finished_runs()
        unrouted_agents = {
            delivery.target.agent.name for delivery in context.deliveries.newly_unrouted if delivery.state is UNROUTED
        }
        stateful_agents = context.journal.get_stateful_agents()
        unrouted.check_removed_agents(context, unrouted_agents | stateful_agents)
        for agent in sorted(stateful_agents - context.agents.keys()):
            context.append_record(AgentStateDeleted(agent, context.now))
        self._admin.record_plan()
        self._schedules.apply_plan()
        learned_topics.restore_output_topics(context)
        self._timers.limit_backoffs()
        for run in context.projection.runs.values():
            context.dirty_runs[run] = None
            if run.status == RUNNING:  # The downtime since its last record does not count towards its deadline.
                self._timers.deadlines.record_elapsed_seconds(run, run.updated_at)
            charges.settle_recovered_run(context, run)
            for delivery in [*run.open_deliveries.values(), *run.observer_deliveries.values()]:
                if delivery.is_start_recorded:
                    context.commit(RetryScheduled(run.id, context.now, delivery.id))

    def receive(self, peer: PeerState, messages: list[Any]) -> None:
        """Handle a batch of `messages` from `peer`. Call `advance` afterwards."""
        context, report_handlers = self.context, batch_reports.REPORT_HANDLERS
        replica = self._replicas.replicas_by_peer.get(peer)
        peer.last_message_at = context.uptime
        for message in messages:
            message_type = type(message)
            if handle_report := report_handlers.get(message_type):
                lease = replica.leases.get(message.lease) if replica else None
                if lease is not None and (lease.delivery.state is LEASED or lease.members):
                    handle_report(context, lease, message)
                elif message_type is wire.RecordTokenUsage:
                    charges.record_late_usage(context, message)
            elif message_type is wire.StartRun:
                self._admission.start_run(peer, message)
            elif message_type is wire.SetPrefetchLimit:
                self._replicas.set_prefetch_limit(peer, message.limit)
            elif message_type is wire.SetTurnThrottled:
                if replica and (lease := replica.leases.get(message.lease)):
                    set_turn_throttled(context, self._timers.deadlines, lease, message.rate)
            elif message_type is wire.EvictState:
                if replica:
                    agent_states.release_cached_state(replica, message)
            elif message_type is wire.RegisterReplica:
                self._replicas.register_replica(peer, message)
            else:
                self._reconciler.reconcile()
                self._handle_request(peer, message)

    def _handle_request(self, peer: PeerState, request: wire.BrokerRequest) -> None:
        is_page_request = type(request) in _PAGE_REQUEST_TYPES
        if is_page_request and peer.page_bytes >= _MAX_PAGE_BYTES_PER_COMMIT:
            peer.postponed_reads[request.call] = request
            return
        self.context.activate_run(getattr(request, "run", None))
        self.context.flush_records()
        try:
            result = self._request_handlers.get(type(request), _reject_unknown_request)(peer, request)
        except JournalUnavailable:
            raise
        except _REQUEST_ERROR_TYPES as error:
            peer.send_buffer.append(wire.ErrorResponse.from_error(request.call, error))
            return
        if result is POLL_AGAIN:
            self._deferred_requests[peer, request.call] = request
        elif result is not NO_RESPONSE:
            body = msgspec.msgpack.encode(result)
            peer.page_bytes += len(body) * is_page_request
            if len(body) > MAX_RESPONSE_BYTES:
                detail = f"The response has {len(body):,} bytes, over {MAX_RESPONSE_BYTES:,}. Narrow the filters."
                peer.send_buffer.append(wire.ErrorResponse.from_error(request.call, TooLarge(detail)))
            else:
                peer.send_buffer.append(wire.SuccessResponse(request.call, body))

    def _update_plan(self, peer: PeerState, request: wire.UpdatePlan) -> None:
        self._admin.update_plan(peer, request)
        self._schedules.apply_plan()
        for waiting_peer, rate_request in self._rates.unload_changed_rates():
            self._handle_request(waiting_peer, rate_request)

    def _cancel_request(self, peer: PeerState, request: wire.CancelRequest) -> object:
        subscriber = (peer, request.call)
        self.context.subscriptions.unsubscribe(subscriber)
        self._admission.cancel_request(peer, request.call)
        self._rates.cancel_request(peer, request.call)
        self._deferred_requests.pop(subscriber, None)
        peer.postponed_reads.pop(request.call, None)
        run = self.context.projection.runs.get(request.run)
        if run and run.waiters and subscriber in run.waiters:
            run.waiters.remove(subscriber)
        return NO_RESPONSE

    def disconnect(self, peer: PeerState) -> None:
        """Handle the end of the connection of `peer`."""
        peer.is_connected = False
        self._replicas.on_disconnect(peer)
        self._rates.on_disconnect(peer)
        self._admission.on_disconnect(peer)
        self.backups.on_disconnect(peer)
        self.context.subscriptions.unsubscribe_peer(peer)

    def on_clock_jump(self, jump_seconds: float) -> None:
        """Keep every duration across a jump of the wall clock, which `context.now` already has."""
        for component in (self._timers, self._replicas, self._effects, self.budgets):
            component.on_clock_jump(jump_seconds)
        for agent in self.context.agents.values():
            if agent.open_batches is not None:
                agent.open_batches.on_clock_jump(jump_seconds)
        self._rates.rewrite_cells()
        self.backups.next_due += jump_seconds
        self.context.erasure.next_due += jump_seconds

    def advance(self) -> None:
        """Do all work that follows from the received messages and `context.now`, and flush the records."""
        context = self.context
        if self._timers.next_due <= context.now:
            self._reconciler.reconcile()
            self._timers.fire_due_timers()
        self._replicas.remove_expired_replicas()
        if self.backups.next_due <= context.now:
            self.backups.end_backup()
        if self._rates.has_waiters:
            self._rates.grant_permits()
        while True:
            self._reconciler.reconcile()
            context.flush_records()
            if context.accounts.by_tenant:
                self.budgets.advance()
            self._dispatcher.dispatch_ready()
            if context.accounts.dirty:
                self.budgets.claim_and_exchange()
            if context.passivation.observer_backlog.needs_balancing:
                context.balance_observer_backlog()
            self._admission.admit_blocked_publishes()
            if self._deferred_requests and not context.dirty_runs:
                deferred_requests, self._deferred_requests = self._deferred_requests, {}
                for (peer, _), request in deferred_requests.items():
                    if peer.is_connected:
                        self._handle_request(peer, request)
            if not context.dirty_runs:
                break
        context.flush_records()
        if context.passivation.passivate_excess_runs():
            context.flush_records()

    @property
    def next_due(self) -> float:
        """The UTC time at which `advance` next has work without any new message."""
        if self._dispatcher.has_pending_work:
            return 0
        due_at = min(
            self._timers.next_due,
            self._replicas.next_due or math.inf,
            self.backups.next_due,
            self.budgets.next_due,
            self._dispatcher.batch_due_at,
        )
        if self._rates.has_waiters:
            due_at = min(due_at, self._rates.next_due)
        return min(due_at, self._effects.next_due) if self._deferred_requests else due_at


def _reject_unknown_request(_: PeerState, request: wire.BrokerRequest) -> None:
    if isinstance(request, wire.InvalidRequest):
        reason = request.reason
    else:
        reason = f"The request {type(request).__name__!r} is unknown."
    raise ValueError(f"{reason} Use the same raybus version in the client and in the app.")
