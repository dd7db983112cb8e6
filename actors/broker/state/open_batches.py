"""The deliveries that have left an agent's mailbox and wait for their batch to fill."""

import math
from collections import OrderedDict, deque
from collections.abc import Iterator
from itertools import chain, islice

from msgspec import Struct

from raybus.actors.broker.state.model import BLOCKED, Delivery, SessionQueue
from raybus.actors.broker.state.routing import RouteTarget

MAX_BATCH_PAYLOAD_BYTES = 16 * 2**20
"""A batch with this many payload bytes is full, regardless of its length."""


def can_share_call(delivery: Delivery) -> bool:
    """Return whether `delivery` may be in a batch with others. Only a separate turn can be rerun or isolated."""
    return not (
        delivery.crash_exposure_count
        or delivery.prior_commit
        or delivery.asks
        or delivery.parts
        or delivery.is_finalizing
    )


class OpenBatch(Struct, eq=False):
    """A batch that has not been dispatched. Times are UTC seconds."""

    target: RouteTarget
    split_size: int = 0
    """The `split_size` of all of its deliveries."""
    due_at: float = 0
    """When its oldest event has waited for `batch_timeout`."""
    expires_at: float = 0
    """When it starts even if the mailbox has more deliveries that could join it."""
    deliveries: dict[Delivery, None] = {}
    """The `WITHHELD` deliveries. One that has been closed since keeps its entry."""
    size_bytes: int = 0
    successor_counts: dict[SessionQueue, int] = {}
    successor_count: int = 0

    @property
    def max_size(self) -> int:
        return self.split_size or self.target.max_batch_size

    @property
    def is_full(self) -> bool:
        size = len(self.deliveries) + self.successor_count
        return size >= self.max_size or self.size_bytes >= MAX_BATCH_PAYLOAD_BYTES

    def iter_successors(self, queue: SessionQueue) -> Iterator[Delivery]:
        """Yield, in order, the blocked deliveries of `queue` that can follow its active ones in this batch."""
        waiting = queue.waiting
        if not waiting or len(queue.active) > len(self.deliveries) or not queue.active.keys() <= self.deliveries.keys():
            return
        later_groups = (deliveries for group, deliveries in waiting.items() if group != queue.active_group)
        for delivery in chain(waiting.get(queue.active_group, ()), chain.from_iterable(later_groups)):
            if not (
                delivery.target is self.target
                and delivery.state is BLOCKED
                and delivery.split_size == self.split_size
                and can_share_call(delivery)
            ):
                return
            yield delivery

    def count_successors(self, queue: SessionQueue) -> None:
        """Update `successor_count` for the current contents of `queue`."""
        count = len(list(islice(self.iter_successors(queue), self.max_size))) if queue.waiting else 0
        self.successor_count += count - self.successor_counts.get(queue, 0)
        self.successor_counts[queue] = count


class OpenBatches:
    """The open batches of one agent: one for each stateless handler, and one for each session of a stateful one."""

    def __init__(self) -> None:
        self.delivery_count = 0
        self.logged_failures: set[tuple[RouteTarget, str]] = set()
        """The handlers and failure reasons for which a split has been logged."""
        self._ready: deque[OpenBatch] = deque()
        self._filling: dict[RouteTarget, OrderedDict[SessionQueue | None, OpenBatch]] = {}

    @property
    def next_due(self) -> float:
        """The UTC time at which `pop_batch` next returns a partial batch, if the mailbox is empty."""
        oldest_batches = (next(iter(batches.values())) for batches in self._filling.values() if batches)
        return min((batch.due_at for batch in oldest_batches), default=math.inf)

    def add_delivery(self, delivery: Delivery, now: float) -> None:
        """Add a withheld `delivery` to the open batch of its handler, at the UTC time `now`."""
        if delivery.split_size:
            self.add_split([delivery])
            return
        target, queue = delivery.target, delivery.session_queue
        key = queue if target.is_stateful else None
        if (batches := self._filling.get(target)) is None:
            batches = self._filling[target] = OrderedDict()
        if (batch := batches.get(key)) is None:
            timeout = target.handler.batch_timeout
            due_at = min(delivery.event.time, now) + timeout
            batch = batches[key] = OpenBatch(target, 0, due_at, due_at if target.is_stateful else now + timeout)
        self.delivery_count += delivery not in batch.deliveries
        batch.deliveries[delivery] = None
        batch.size_bytes += len(delivery.event.payload)
        if queue is not None:
            batch.count_successors(queue)
        if batch.is_full or (target.is_stateful and batch.due_at <= now):
            self._ready.append(batches.pop(key))

    def on_clock_jump(self, jump_seconds: float) -> None:
        """Keep the remaining time of each batch."""
        for batches in self._filling.values():
            for batch in batches.values():
                batch.due_at += jump_seconds
                batch.expires_at += jump_seconds

    def add_split(self, deliveries: list[Delivery]) -> None:
        """Add the withheld `deliveries` of a failed batch, as ready batches of their `split_size`."""
        target, split_size = deliveries[0].target, deliveries[0].split_size
        self.delivery_count += len(deliveries)
        for offset in range(0, len(deliveries), split_size):
            part = dict.fromkeys(deliveries[offset : offset + split_size])
            self._ready.append(OpenBatch(target, split_size, deliveries=part))

    def recount_successors(self, target: RouteTarget, queue: SessionQueue) -> None:
        """Make the open batch of `target` ready if the deliveries that are blocked in `queue` fill it."""
        key, batches = queue if target.is_stateful else None, self._filling.get(target)
        if batches and (batch := batches.get(key)) and queue in batch.successor_counts:
            batch.count_successors(queue)
            if batch.is_full:
                self._ready.append(batches.pop(key))

    def pop_stateful_deliveries(self, now: float) -> list[Delivery]:
        """Remove the stateful batches that are full, or due at `now`. Return the first delivery of each."""
        removed = [batch for batch in self._ready if batch.target.is_stateful]
        if removed:
            self._ready = deque(batch for batch in self._ready if not batch.target.is_stateful)
        for target, batches in self._filling.items():
            while target.is_stateful and batches and next(iter(batches.values())).due_at <= now:
                removed.append(batches.popitem(last=False)[1])
        deliveries = [delivery for batch in removed for delivery in batch.deliveries]
        self.delivery_count -= len(deliveries)
        return deliveries

    def pop_batch(self, now: float, *, has_backlog: bool) -> OpenBatch | None:
        """Remove and return a batch that is full, or due at `now`. `has_backlog` means that more may join one."""
        batch = self._ready.popleft() if self._ready else None
        if batch is None:
            for batches in self._filling.values():
                oldest = next(iter(batches.values()), None)
                if oldest is not None and (oldest.expires_at if has_backlog else oldest.due_at) <= now:
                    batch = batches.popitem(last=False)[1]
                    break
            else:
                return None
        self.delivery_count -= len(batch.deliveries)
        return batch
