"""The app's rates, which shard 0 owns. Each is a fair queue that grants permits as earlier ones leave its window."""

import math
from collections import OrderedDict
from typing import NamedTuple

import msgspec
from msgspec import Struct, field

from raybus.actors.broker.context import BrokerContext
from raybus.actors.broker.requests.outcomes import NO_RESPONSE
from raybus.actors.broker.state.connection import PeerState
from raybus.actors.broker.state.fair_queue import FairQueue, Flow
from raybus.actors.errors import NotFound
from raybus.actors.journal.interface import RATE_CELL
from raybus.actors.protocol.rates import RateGrant
from raybus.actors.protocol.records import CellsUpdated
from raybus.actors.protocol.wire import AcquireRatePermit, SuccessResponse

_ROUNDING_SECONDS = 1e-6
"""Exceeds the rounding error of a UTC time, so that the broker never wakes just before a permit expires."""


class _StoredPermit(NamedTuple):
    """The cell of a permit that was granted at the UTC time `granted_at`."""

    id: int
    granted_at: float
    units: int
    tenant: str | None = None
    """Empty for a run without a tenant. Journal format 1 lacks this field, and may have a `granted_at` to come."""


class _Permit(Struct, gc=False):
    cell_key: str
    granted_at: float
    """In monotonic seconds."""
    units: int
    tenant: str


class _Waiter(Struct, eq=False):
    peer: PeerState
    request: AcquireRatePermit
    queued_at: float
    """In monotonic seconds."""


class _Bucket(Struct, eq=False):
    """The use of one count: that of a rate or, with `per_tenant`, that of one tenant."""

    used_units: int = 0
    waiter_count: int = 0
    queue: FairQueue[_Waiter] | None = None
    renewals: OrderedDict[_Waiter, None] = field(default_factory=OrderedDict)
    """The waiters that have already had their turn in `queue`."""
    was_last_grant_a_renewal: bool = False

    def select_flow(self) -> Flow[_Waiter] | None:
        """Return the flow of the next waiter, or `None` if that is a renewal. Requires `waiter_count > 0`.

        The first request of a tenant or a priority alternates with renewals, and all others wait for them. A renewal
        holds a slot, so the permits that overtake it may expire unused.
        """
        if self.queue is None or self.waiter_count == len(self.renewals):
            return None
        flow = self.queue.select_flow()
        return flow if not self.renewals or (self.was_last_grant_a_renewal and not flow.is_served) else None


class _Rate(Struct, eq=False):
    name: str
    count: int
    window_seconds: float
    is_per_tenant: bool
    permits: OrderedDict[int, _Permit] = field(default_factory=OrderedDict)
    """The permits in the window by id, oldest first."""
    buckets: dict[str, _Bucket] = {}
    waiter_count: int = 0

    def get_bucket(self, tenant: str | None) -> _Bucket:
        key = self.get_bucket_key(tenant)
        return self.buckets.get(key) or self.buckets.setdefault(key, _Bucket())

    def get_bucket_key(self, tenant: str | None) -> str:
        return tenant if tenant and self.is_per_tenant else ""


class RateManager:
    """Grants the permits of every rate, and stores each in a cell until it leaves the window.

    Windows are measured in monotonic time. Waiting requests are not stored: their replicas resend them.
    """

    def __init__(self, context: BrokerContext) -> None:
        self._context = context
        self._rates: dict[str, _Rate] = {}
        self._waiters: dict[PeerState, dict[int, _Waiter]] = {}
        """By connection and request id."""
        self._dirty_buckets: dict[tuple[_Rate, str], None] = {}
        """The buckets that may have a permit to grant, or may be unused."""
        self._last_permit_id = int(context.now * 1e6)
        self.has_waiters = False

    @property
    def next_due(self) -> float:
        """The UTC time at which `grant_permits` has work. Requires `has_waiters`."""
        expiry_times = (
            next(iter(rate.permits.values())).granted_at + rate.window_seconds
            for rate in self._rates.values()
            if rate.waiter_count and rate.permits
        )
        return min(expiry_times, default=math.inf) - self._context.uptime + self._context.now + _ROUNDING_SECONDS

    def acquire_permit(self, peer: PeerState, request: AcquireRatePermit) -> object:
        """Return a `RateGrant`. If no permit is free, queue `request` or, without `request.wait`, return an empty one.

        Raises `NotFound` if the app has no such rate, and `ValueError` if the units exceed the rate's count.
        """
        rate = self._rates.get(request.name) or self._load_rate(request.name)
        if not 0 < request.units <= rate.count:
            raise ValueError(
                f"The rate {rate.name!r} allows {rate.count} in {rate.window_seconds:g} s, "
                f"so it can never grant {request.units} at once."
            )
        self._expire_permits(rate)
        self._grant_dirty_buckets()
        is_refunded = request.renews in rate.permits
        if is_refunded:
            self._release_permits(rate, [request.renews])
        bucket = rate.get_bucket(request.tenant)
        if (is_refunded or not bucket.waiter_count) and bucket.used_units + request.units <= rate.count:
            bucket.was_last_grant_a_renewal |= bool(request.renews)
            return RateGrant(self._grant_permit(rate, bucket, request))
        if not request.wait:
            return RateGrant()
        self.cancel_request(peer, request.call)
        waiter = self._waiters.setdefault(peer, {})[request.call] = _Waiter(peer, request, self._context.uptime)
        if request.renews:
            bucket.renewals[waiter] = None
        else:
            bucket.queue = bucket.queue or FairQueue()
            bucket.queue.get_flow(request.priority, request.tenant).push(waiter, request.session)
        bucket.waiter_count += 1
        rate.waiter_count += 1
        self.has_waiters = True
        self._dirty_buckets[rate, rate.get_bucket_key(request.tenant)] = None
        return NO_RESPONSE

    def cancel_request(self, peer: PeerState, call: int) -> None:
        """Remove the request `call` of `peer` from its queue, if it is waiting."""
        if (waiter := self._waiters.get(peer, {}).get(call)) is None:
            return
        request, rate = waiter.request, self._rates[waiter.request.name]
        bucket = rate.get_bucket(request.tenant)
        if request.renews:
            del bucket.renewals[waiter]
        else:
            assert bucket.queue is not None
            bucket.queue.flows[request.priority, request.tenant].remove(waiter, request.session)
        self._forget_waiter(rate, bucket, waiter)
        self._dirty_buckets[rate, rate.get_bucket_key(request.tenant)] = None

    def on_disconnect(self, peer: PeerState) -> None:
        """Remove the waiting requests of `peer`."""
        for call in list(self._waiters.get(peer, ())):
            self.cancel_request(peer, call)

    def grant_permits(self) -> None:
        """Respond to the waiting requests for which there are units now."""
        for rate in self._rates.values():
            self._expire_permits(rate)
        self._grant_dirty_buckets()
        self.has_waiters = bool(self._waiters)

    def unload_changed_rates(self) -> list[tuple[PeerState, AcquireRatePermit]]:
        """Drop the rates that the current plan has changed, and return their waiting requests, to be handled again.

        The next request loads the granted permits from their cells.
        """
        plan = self._context.routing.plan
        changed_names = {
            name
            for name, rate in self._rates.items()
            if (plan.rates.get(name), name in plan.per_tenant_rates)
            != ((rate.count, rate.window_seconds), rate.is_per_tenant)
        }
        waiters = [waiter for calls in self._waiters.values() for waiter in calls.values()]
        requests = [(waiter.peer, waiter.request) for waiter in waiters if waiter.request.name in changed_names]
        for peer, request in requests:
            self.cancel_request(peer, request.call)
        self._grant_dirty_buckets()
        for name in changed_names:
            del self._rates[name]
        return requests

    def rewrite_cells(self) -> None:
        """Store the permits again after a jump of the wall clock, so that a restart finds their true ages."""
        for rate in self._rates.values():
            cells = {permit.cell_key: self._encode_permit(id, permit) for id, permit in rate.permits.items()}
            self._write_cells(rate, dict(cells))

    def rename_tenant(self, tenant: str, new_tenant: str) -> None:
        """Move the permits of `tenant` to `new_tenant`, also in their cells."""
        for name in self._context.routing.plan.rates:
            rate = self._rates.get(name) or self._load_rate(name)
            for permit_id, permit in rate.permits.items():
                if permit.tenant == tenant:
                    rate.get_bucket(tenant).used_units -= permit.units
                    rate.get_bucket(new_tenant).used_units += permit.units
                    permit.tenant = new_tenant
                    self._dirty_buckets[rate, rate.get_bucket_key(tenant)] = None
                    self._write_cells(rate, {permit.cell_key: self._encode_permit(permit_id, permit)})

    def _load_rate(self, name: str) -> _Rate:
        context, plan = self._context, self._context.routing.plan
        if name not in plan.rates:
            raise NotFound(
                f"There is no rate {name!r}; the app has {sorted(plan.rates) or 'none'}. "
                f"Add it with App(..., rates={{{name!r}: Rate(count, per=60)}})."
            )
        cells = context.journal.list_cells(RATE_CELL, name)
        stored_permits = [msgspec.msgpack.decode(cell, type=_StoredPermit) for cell in cells]
        rate = self._rates[name] = _Rate(name, *plan.rates[name], name in plan.per_tenant_rates)
        for stored in sorted(stored_permits, key=lambda stored: (stored.granted_at, stored.id)):
            # Format 1 has a ring buffer of cells. Its bookings for a later time count as granted now.
            cell_key = str(stored.id % rate.count) if stored.tenant is None else f"#{stored.id}"
            granted_at = context.uptime - max(context.now - stored.granted_at, 0)
            rate.permits[stored.id] = _Permit(cell_key, granted_at, stored.units, stored.tenant or "")
            rate.get_bucket(stored.tenant).used_units += stored.units
            self._last_permit_id = max(self._last_permit_id, stored.id)
        return rate

    def _expire_permits(self, rate: _Rate) -> None:
        expired_ids = []
        for permit_id, permit in rate.permits.items():
            if permit.granted_at + rate.window_seconds > self._context.uptime:
                break
            expired_ids.append(permit_id)
        if expired_ids:
            self._release_permits(rate, expired_ids)

    def _release_permits(self, rate: _Rate, permit_ids: list[int]) -> None:
        permits = [rate.permits.pop(permit_id) for permit_id in permit_ids]
        for permit in permits:
            rate.get_bucket(permit.tenant).used_units -= permit.units
            self._dirty_buckets[rate, rate.get_bucket_key(permit.tenant)] = None
        self._write_cells(rate, dict.fromkeys(permit.cell_key for permit in permits))

    def _grant_dirty_buckets(self) -> None:
        dirty_buckets, self._dirty_buckets = self._dirty_buckets, {}
        for rate, key in dirty_buckets:
            bucket = rate.buckets[key]
            while bucket.waiter_count and self._grant_next_waiter(rate, bucket):
                pass
            if not (bucket.used_units or bucket.waiter_count):
                del rate.buckets[key]

    def _grant_next_waiter(self, rate: _Rate, bucket: _Bucket) -> bool:
        """Return whether the next waiter's units were free. No later waiter overtakes it, however few it needs."""
        flow = bucket.select_flow()
        waiter = next(iter(bucket.renewals)) if flow is None else flow.peek()
        request = waiter.request
        if bucket.used_units + request.units > rate.count:
            return False
        if flow is None or bucket.queue is None:
            del bucket.renewals[waiter]
        else:
            bucket.queue.charge(flow, request.units)
            flow.pop()
        bucket.was_last_grant_a_renewal = flow is None
        self._forget_waiter(rate, bucket, waiter)
        grant = RateGrant(self._grant_permit(rate, bucket, request), self._context.uptime - waiter.queued_at)
        waiter.peer.send_buffer.append(SuccessResponse(request.call, msgspec.msgpack.encode(grant)))
        return True

    def _forget_waiter(self, rate: _Rate, bucket: _Bucket, waiter: _Waiter) -> None:
        rate.waiter_count -= 1
        bucket.waiter_count -= 1
        if not bucket.waiter_count:
            bucket.queue = None
        del self._waiters[waiter.peer][waiter.request.call]
        if not self._waiters[waiter.peer]:
            del self._waiters[waiter.peer]

    def _grant_permit(self, rate: _Rate, bucket: _Bucket, request: AcquireRatePermit) -> int:
        self._last_permit_id = permit_id = self._last_permit_id + 1
        permit = _Permit(f"#{permit_id}", self._context.uptime, request.units, request.tenant or "")
        rate.permits[permit_id] = permit
        bucket.used_units += request.units
        self._write_cells(rate, {permit.cell_key: self._encode_permit(permit_id, permit)})
        return permit_id

    def _encode_permit(self, permit_id: int, permit: _Permit) -> bytes:
        granted_at = self._context.now - (self._context.uptime - permit.granted_at)
        return msgspec.msgpack.encode(_StoredPermit(permit_id, granted_at, permit.units, permit.tenant))

    def _write_cells(self, rate: _Rate, cells: dict[str, bytes | None]) -> None:
        self._context.append_record(CellsUpdated(rate.name, self._context.now, RATE_CELL, cells))
