"""The part of each tenant's budget that a shard has reserved. Transient: what is spent is in the usage ledger."""

import math
from collections import OrderedDict

from raybus.actors.broker.state.model import Delivery, Reservation
from raybus.actors.journal.interface import JournalReader
from raybus.actors.journal.usage_ledger import read_budget_spending
from raybus.actors.protocol.usage import ZERO_AMOUNT, Amount, BudgetUse

_MAX_IDLE_ACCOUNTS = 10_000


class TenantAccount:
    """One tenant's reservations in this shard, and the last known figures of the other shards."""

    def __init__(self, tenant: str) -> None:
        self.tenant = tenant
        self.reserved = ZERO_AMOUNT
        self.queue: OrderedDict[Reservation, None] = OrderedDict()
        """The reservations that wait for the budget, in request order."""
        self.claims: dict[Reservation, None] = {}
        """The head of `queue`, which the exchange in progress with the other shards may grant."""
        self.claimed = ZERO_AMOUNT
        self.withheld_deliveries: list[Delivery] = []
        """The deliveries that start after the next exchange."""
        self.remote = BudgetUse()
        self.refreshed_at = -math.inf
        """The monotonic time at which `remote` was received."""
        self.retry_count = 0
        self.stalled_use: BudgetUse | None = None
        self.stalled_since = 0.0
        """The UTC time since which the head of `queue` has waited, with the tenant's figures at `stalled_use`."""


class TenantAccounts:
    """The accounts of a shard, by tenant. The runs without a tenant share the account of the empty string."""

    def __init__(self, journal: JournalReader) -> None:
        self._journal = journal
        self.by_tenant: dict[str, TenantAccount] = {}
        self._eviction_size = _MAX_IDLE_ACCOUNTS
        self.dirty: dict[TenantAccount, None] = {}
        """The accounts that have changed since they were last processed."""
        self.exchanging: dict[TenantAccount, list[Delivery]] = {}
        """The accounts in the exchange in progress, each with the withheld deliveries that it releases."""
        self.spent_cache: dict[str, Amount] = {}
        """By tenant. It must be cleared whenever records have been flushed."""

    @property
    def awaits_other_shards(self) -> bool:
        """Whether a turn or a reservation depends on figures that other shards are yet to send."""
        return bool(self.exchanging) or any(
            account.queue and account.remote != BudgetUse(account.remote.spent) for account in self.by_tenant.values()
        )

    def get_account(self, tenant: str | None) -> TenantAccount:
        """Return the account of `tenant`, which is created if necessary."""
        if (account := self.by_tenant.get(tenant or "")) is None:
            if len(self.by_tenant) >= self._eviction_size:
                self._evict_idle_accounts()
            account = self.by_tenant[tenant or ""] = TenantAccount(tenant or "")
        return account

    def read_use(self, tenant: str, window_seconds: float, now: float) -> BudgetUse:
        """Return this shard's use of the budget of `tenant`."""
        if (spent := self.spent_cache.get(tenant)) is None:
            spent = self.spent_cache[tenant] = read_budget_spending(self._journal, tenant, window_seconds, now)
        account = self.by_tenant.get(tenant)
        return BudgetUse(spent) if account is None else BudgetUse(spent, account.reserved, account.claimed)

    def enqueue_reservation(self, reservation: Reservation) -> None:
        """Queue a `reservation` that its run's limits allow."""
        account = self.get_account(reservation.lease.delivery.run.tenant)
        account.queue[reservation] = self.dirty[account] = None
        reservation.has_account = True
        reservation.lease.budget_wait_count += 1

    def dequeue_reservation(self, reservation: Reservation, *, is_granted: bool) -> None:
        """Remove a waiting `reservation` from its account's queue."""
        account = self.get_account(reservation.lease.delivery.run.tenant)
        del account.queue[reservation]
        reservation.lease.budget_wait_count -= 1
        reservation.has_account = is_granted
        if is_granted:
            account.reserved += reservation.amount

    def release_reservation(self, reservation: Reservation) -> None:
        """Withdraw a waiting `reservation`, or return a granted one to its account."""
        account = self.get_account(reservation.lease.delivery.run.tenant)
        if reservation in account.queue:
            self.dequeue_reservation(reservation, is_granted=False)
        else:
            account.reserved -= reservation.amount
        if account.queue:
            self.dirty[account] = None

    def _evict_idle_accounts(self) -> None:
        self.by_tenant = {
            tenant: account
            for tenant, account in self.by_tenant.items()
            if account.queue or account.reserved != ZERO_AMOUNT or account in self.dirty or account in self.exchanging
        }
        self._eviction_size = 2 * len(self.by_tenant) + _MAX_IDLE_ACCOUNTS
