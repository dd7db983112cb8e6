"""Enforces `App(budget=)`: grants reservations and lets turns start while their tenant's budget allows.

No shard owns a tenant. Each journals its own spending and reservations. To grant a reservation, a shard first claims
the amount, then reads every other shard's figures, claims included, in one exchange. Of two shards that claim at the
same time, at least one sees the other's claim, so together they never grant more than the budget. The exchange only
reads, so a crash at any point leaves nothing to repair.
"""

import math
from collections.abc import Callable
from zlib import crc32

from raybus.actors.backoff import compute_backoff
from raybus.actors.broker.context import BrokerContext
from raybus.actors.broker.execution import leases, token_budget
from raybus.actors.broker.hooks import FailureCause
from raybus.actors.broker.state.connection import PeerState
from raybus.actors.broker.state.model import WITHHELD, Delivery, PendingViolation, Reservation
from raybus.actors.broker.state.tenant_accounts import TenantAccount
from raybus.actors.protocol.usage import ZERO_AMOUNT, Amount, BudgetPlan, BudgetUse, convert_to_cost
from raybus.actors.protocol.wire import GetBudgetUse, TurnCallResult
from raybus.actors.user_keys import USER_KEY_PREFIX

_INITIAL_RETRY_SECONDS = 0.005
_MAX_RETRY_SECONDS = 0.5
_REFRESH_SECONDS = 0.02
"""The age of the other shards' figures from which the start of a turn refreshes them in the background."""
_MAX_REJECTION_AGE_SECONDS = 1.0
"""The maximum age of those figures with which a turn is rejected."""
_DEFAULT_STALL_SECONDS = 300
"""How long a reservation waits without progress, if its turn has no timeout."""
_MAX_TENANTS_PER_EXCHANGE = 1_000
_UNLIMITED = BudgetPlan(None, None, per=0)


class TenantBudgets:
    """The budget decisions of one shard. With several shards, a `BudgetExchanger` does their I/O."""

    def __init__(self, context: BrokerContext, shard: int) -> None:
        self._context = context
        self._shard = shard
        self._accounts = context.accounts
        self._has_peers = context.routing.plan.shards > 1
        self._waiting_accounts: dict[TenantAccount, float] = {}
        """The accounts whose queue is blocked, each with the UTC time at which it is examined again."""
        self.next_due = math.inf
        """The minimum of those times."""
        self.start_exchange: Callable[[list[str]], None] = lambda _: None
        """Requests the other shards' figures for some tenants, which must then be stored in `exchange_result`."""
        self.exchange_result: list[BudgetUse] | None = None

    @property
    def _budget(self) -> BudgetPlan:
        return self._context.routing.plan.budget or _UNLIMITED

    def get_budget_use(self, _: PeerState, request: GetBudgetUse) -> list[BudgetUse]:
        """Return this shard's figures for each of `request.tenants`."""
        self._accounts.spent_cache.clear()
        return [self._read_local_use(tenant) for tenant in request.tenants]

    def has_recent_figures(self, delivery: Delivery) -> bool:
        """Return whether this shard knows what the tenant of `delivery` has recently spent in the other shards."""
        if not self._has_peers:
            return True
        account = self._accounts.get_account(delivery.run.tenant)
        return self._context.uptime - account.refreshed_at <= _MAX_REJECTION_AGE_SECONDS

    def defer_turn(self, delivery: Delivery) -> bool:
        """Withhold a dequeued `delivery` if the other shards' figures are too old for it. Return whether it did."""
        if not self._has_peers or _is_exempt(delivery):
            return False
        is_stale = not self.has_recent_figures(delivery)
        is_deferred = not delivery.run.has_budget_figures or (is_stale and self.check_turn(delivery) is not None)
        if is_deferred:
            account = self._accounts.get_account(delivery.run.tenant)
            self._context.deliveries.mark_withheld(delivery)
            account.withheld_deliveries.append(delivery)
            self._accounts.dirty[account] = None
        return is_deferred

    def check_turn(self, delivery: Delivery) -> FailureCause | None:
        """Return the violation that prevents the turn of `delivery` from starting, if its tenant has nothing left."""
        if _is_exempt(delivery):
            return None
        budget, account = self._budget, self._accounts.get_account(delivery.run.tenant)
        if self._has_peers and self._context.uptime - account.refreshed_at > _REFRESH_SECONDS:
            self._accounts.dirty[account] = None
        spent = self._read_local_use(account.tenant).spent + account.remote.spent
        if budget.max_tokens is not None and spent.tokens >= budget.max_tokens:
            return self._describe_violation(delivery, "max_tokens", spent)
        if budget.max_cost is not None and spent.cost >= convert_to_cost(budget.max_cost):
            return self._describe_violation(delivery, "max_cost", spent)
        return None

    def on_clock_jump(self, jump_seconds: float) -> None:
        """Keep the remaining time of each waiting reservation."""
        self._waiting_accounts = {account: due_at + jump_seconds for account, due_at in self._waiting_accounts.items()}
        self.next_due += jump_seconds
        for account in self._accounts.by_tenant.values():
            account.stalled_since += jump_seconds

    def advance(self) -> None:
        """Apply the result of an exchange, and process the accounts that have changed. All records must be flushed."""
        context, accounts = self._context, self._accounts
        accounts.spent_cache.clear()
        if self.next_due <= context.now:
            for account in [account for account, due_at in self._waiting_accounts.items() if due_at <= context.now]:
                del self._waiting_accounts[account]
                accounts.dirty[account] = None
            self.next_due = min(self._waiting_accounts.values(), default=math.inf)
        if not self._has_peers:
            dirty_accounts, accounts.dirty = accounts.dirty, {}
            for account in dirty_accounts:
                self._process_queue(account)
            return
        if self.exchange_result is not None:
            self._finish_exchange(self.exchange_result)
        self.claim_and_exchange()

    def claim_and_exchange(self) -> None:
        """Start an exchange for the accounts that have changed, unless one is in progress."""
        accounts = self._accounts
        if not (self._has_peers and accounts.dirty) or accounts.exchanging:
            return
        for account in list(accounts.dirty)[:_MAX_TENANTS_PER_EXCHANGE]:
            del accounts.dirty[account]
            accounts.exchanging[account], account.withheld_deliveries = account.withheld_deliveries, []
            use = self._read_local_use(account.tenant) + account.remote
            for reservation in account.queue:
                if self._find_exceeded_limit(use.spent + use.reserved + account.claimed + reservation.amount):
                    break
                account.claims[reservation] = None
                account.claimed += reservation.amount
        self.start_exchange([account.tenant for account in accounts.exchanging])

    def _finish_exchange(self, remote_uses: list[BudgetUse]) -> None:
        context, accounts = self._context, self._accounts
        for (account, deliveries), remote_use in zip(accounts.exchanging.items(), remote_uses, strict=True):
            account.remote, account.refreshed_at, account.claimed = remote_use, context.uptime, ZERO_AMOUNT
            self._process_queue(account)
            account.claims.clear()
            for delivery in deliveries:
                delivery.run.has_budget_figures = True
                if delivery.state is WITHHELD:
                    context.deliveries.enqueue_delivery(delivery)
        accounts.exchanging, self.exchange_result = {}, None

    def _process_queue(self, account: TenantAccount) -> None:
        """Grant or reject reservations in request order, until one has to wait."""
        context = self._context
        self._waiting_accounts.pop(account, None)
        while account.queue:
            reservation = next(iter(account.queue))
            lease, use = reservation.lease, self._read_local_use(account.tenant) + account.remote
            limit_name = self._find_exceeded_limit(use.spent + use.reserved + use.claimed + reservation.amount)
            if limit_name is None and self._has_peers and reservation not in account.claims:
                self._accounts.dirty[account] = None
                return
            if limit_name is not None and (due_at := self._find_retry_time(account, reservation, use)):
                self._waiting_accounts[account], self.next_due = due_at, min(self.next_due, due_at)
                return
            account.retry_count, account.stalled_use = 0, None
            self._accounts.dequeue_reservation(reservation, is_granted=limit_name is None)
            run = lease.delivery.run
            context.dirty_runs[run] = None
            if limit_name is None:
                token_budget.open_reservation_charge(context, reservation)
                leases.complete_call(lease, TurnCallResult(lease.id, reservation.call_id))
                continue
            token_budget.release_reservation(context, lease, reservation.call_id)
            if run.pending_violation is None:
                limit_name = self._find_exceeded_limit(use.spent + reservation.amount) or limit_name
                cause = self._describe_violation(lease.delivery, limit_name, use.spent)
                detail = f"{cause.detail} It tried to reserve {reservation.amount.describe(limit_name)} more."
                run.pending_violation = PendingViolation(lease.delivery, cause.reason, detail)

    def _find_retry_time(self, account: TenantAccount, reservation: Reservation, use: BudgetUse) -> float | None:
        """Return the UTC time at which to examine `reservation` again, or `None` if no release is going to help it."""
        now = self._context.now
        if self._find_exceeded_limit(use.spent + _sum_dependent_reservations(reservation) + reservation.amount):
            return None
        if account.stalled_use != (stalled_use := BudgetUse(use.spent, use.reserved)):
            account.stalled_use, account.stalled_since, account.retry_count = stalled_use, now, 0
        if now >= account.stalled_since + (reservation.lease.delivery.timeout or _DEFAULT_STALL_SECONDS):
            return None
        account.retry_count += 1
        delay_seconds = compute_backoff(
            account.retry_count, initial_seconds=_INITIAL_RETRY_SECONDS, max_seconds=_MAX_RETRY_SECONDS
        )
        jitter = crc32(f"{self._shard}/{now}".encode()) / 2**32  # Separates shards whose claims conflict.
        return now + delay_seconds * (0.5 + jitter / 2)

    def _read_local_use(self, tenant: str) -> BudgetUse:
        return self._accounts.read_use(tenant, self._budget.per, self._context.now)

    def _find_exceeded_limit(self, amount: Amount) -> str | None:
        return amount.find_exceeded_limit(self._budget.max_tokens, self._budget.max_cost)

    def _describe_violation(self, delivery: Delivery, limit_name: str, spent: Amount) -> FailureCause:
        tenant, budget = delivery.run.tenant, self._budget
        subject = "the runs without a tenant have" if tenant is None else f"the tenant {tenant!r} has"
        if tenant and tenant.startswith(USER_KEY_PREFIX):  # The dead letter may outlive `forget_user`.
            subject = "its user has"
        detail = (
            f"The run was stopped at {delivery.target.agent.name}: {subject} spent {spent.describe(limit_name)} in the "
            f"last {budget.per:g} s ({limit_name}={getattr(budget, limit_name)}). Retry it later, or raise "
            f"Budget({limit_name}=)."
        )
        return FailureCause("budget", detail, stops_run=True)


def _is_exempt(delivery: Delivery) -> bool:
    """Return whether the turn of `delivery` may start with no budget left. Its reservations are never exempt."""
    return delivery.is_resumed or bool(delivery.run.fallback_step_limit)


def _sum_dependent_reservations(reservation: Reservation) -> Amount:
    """Return what its own turn and its askers have reserved and cannot release before `reservation` is granted."""
    total, call_id = ZERO_AMOUNT, 0
    delivery: Delivery | None = reservation.lease.delivery
    while delivery is not None:
        lease = delivery.lease
        if lease is not None and lease.blocked_count and all(call_id in calls for calls in lease.blocking_calls):
            granted = [
                other.amount
                for other in (lease.reservations or {}).values()
                if other.call_id not in (lease.pending_calls or ())
            ]
            if lease.blocked_count >= len(granted):
                total = sum(granted, total)
        scope = delivery.scope
        delivery, call_id = (None, 0) if scope is None else (scope.asker, scope.call_id)
    return total
