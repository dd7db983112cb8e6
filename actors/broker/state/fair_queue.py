"""The order in which mailboxes and rates serve their entries: by priority, then by tenant, then by session."""

import heapq
import itertools
from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Iterator
from typing import Generic, TypeVar

T = TypeVar("T")

FlowKey = tuple[int, str | None]
"""A priority and a tenant."""

_HIGHEST_PRIORITY_WEIGHT = 9
"""The capacity of the highest priority, relative to that of all lower priorities together."""


class Flow(Generic[T]):
    """The entries of one tenant at one priority. Sessions are served round-robin, and each is FIFO.

    A new entry waits for the sessions that have started, but not for more than one round of them.
    """

    def __init__(self, priority: int, tenant: str | None) -> None:
        self.priority = priority
        self.tenant = tenant
        self.depth = 0
        self.is_served = False
        self.prepaid_cost = 0
        """The cost of entries that were charged and then returned unserved."""
        self.started_heads: OrderedDict[str, T] = OrderedDict()
        self.new_heads: OrderedDict[str, T] = OrderedDict()
        """Together, these two have the first entry of each session."""
        self._tails: dict[str, OrderedDict[T, None]] = {}
        """For each session that has several entries, those after its first."""
        self._repeat_count = 0

    def __iter__(self) -> Iterator[T]:
        return itertools.chain(self.started_heads.values(), self.new_heads.values(), *self._tails.values())

    def push(self, entry: T, session: str, is_new: bool = False) -> None:
        """Append `entry` to the entries of `session`."""
        self.depth += 1
        if session not in self.started_heads and session not in self.new_heads:
            (self.new_heads if is_new else self.started_heads)[session] = entry
        elif (tail := self._tails.get(session)) is None:
            self._tails[session] = OrderedDict({entry: None})
        else:
            tail[entry] = None

    def peek(self) -> T:
        """Return the entry that `pop` would return. Requires `depth > 0`."""
        return next(iter((self.started_heads or self.new_heads).values()))

    def pop(self) -> T:
        """Remove and return the next entry. Requires `depth > 0`."""
        self.depth -= 1
        session, entry = (self.started_heads or self.new_heads).popitem(False)
        if session in self._tails:
            self._repeat_count += 1
            if self.new_heads and self._repeat_count > len(self.started_heads):
                self._repeat_count = 0
                new_session, new_entry = self.new_heads.popitem(last=False)
                self.started_heads[new_session] = new_entry
            self.started_heads[session] = self._pop_tail(session)
        return entry

    def remove(self, entry: T, session: str) -> None:
        """Remove `entry`, which was pushed with `session`."""
        self.depth -= 1
        heads = self.started_heads if session in self.started_heads else self.new_heads
        if heads[session] is not entry:
            del self._tails[session][entry]
            if not self._tails[session]:
                del self._tails[session]
        elif session in self._tails:
            heads[session] = self._pop_tail(session)
        else:
            del heads[session]

    def _pop_tail(self, session: str) -> T:
        tail = self._tails[session]
        if len(tail) == 1:
            del self._tails[session]
        return tail.popitem(last=False)[0]


class _PriorityLevel(Generic[T]):
    """The flows of one priority, under start-time fair queuing."""

    def __init__(self) -> None:
        self.virtual_time = 0.0
        """The cost that each flow has been entitled to so far."""
        self.heap: list[tuple[float, bool, int, Flow[T]]] = []
        """For each flow: the virtual time of its next entry, whether it has been served, and a sequence number."""


class FairQueue(Generic[T]):
    """Selects the flow to serve. The caller pushes to and pops from the flows, and reports each cost with `charge`.

    The highest priority gets nine tenths of the total cost, and the lower ones take turns at the rest. The tenants of
    one priority get equal costs. An empty flow is kept until its next turn, so that it cannot discard its cost.
    """

    def __init__(self) -> None:
        self.sole_flow: Flow[T] | None = None
        """Set if there is exactly one flow. The caller may then use it without any other call."""
        self.flows: dict[FlowKey, Flow[T]] = {}
        self._levels: dict[int, _PriorityLevel[T]] = {}
        """Empty while `sole_flow` is set."""
        self._priorities: list[int] = []
        """The keys of `_levels`, ascending."""
        self._lower_credit = 0
        self._last_lower_priority = 0
        self._sequence_numbers = itertools.count()

    def get_flow(self, priority: int, tenant: str | None) -> Flow[T]:
        """Return the flow of `tenant` at `priority`, which is created if necessary."""
        if (flow := self.flows.get((priority, tenant))) is not None:
            return flow
        if (previous_flow := self.sole_flow) is not None:
            self.sole_flow = None
            if previous_flow.depth:
                previous_flow.is_served = True
                self._schedule_flow(previous_flow)
            else:
                self.flows.clear()
        flow = self.flows[priority, tenant] = Flow(priority, tenant)
        if self._levels:
            self._schedule_flow(flow)
        else:
            self.sole_flow = flow
        return flow

    def select_flow(self) -> Flow[T]:
        """Return the flow whose entry is next. Requires a flow with `depth > 0`."""
        priorities = self._priorities
        while self.sole_flow is None:
            priority = priorities[-1]
            if self._lower_credit >= _HIGHEST_PRIORITY_WEIGHT and len(priorities) > 1:
                index = min(bisect_left(priorities, self._last_lower_priority), len(priorities) - 1)
                priority = priorities[index - 1 if index else -2]
            heap = self._levels[priority].heap
            flow = heap[0][-1]
            if flow.depth:
                return flow
            heapq.heappop(heap)
            del self.flows[priority, flow.tenant]
            if not heap:
                del self._levels[priority], priorities[bisect_left(priorities, priority)]
            if len(self.flows) == 1:
                self.keep_only(*self.flows.values())
        return self.sole_flow

    def charge(self, flow: Flow[T], cost: int) -> None:
        """Count `cost` against `flow`, which `select_flow` has just returned."""
        flow.is_served = True
        if flow is self.sole_flow:
            return
        prepaid_cost = min(cost, flow.prepaid_cost)
        cost, flow.prepaid_cost = cost - prepaid_cost, flow.prepaid_cost - prepaid_cost
        level = self._levels[flow.priority]
        start_time = level.heap[0][0]
        heapq.heapreplace(level.heap, (start_time + cost, True, next(self._sequence_numbers), flow))
        level.virtual_time = max(level.virtual_time + cost / len(level.heap), start_time)
        if flow.priority != self._priorities[-1]:
            self._lower_credit -= cost * _HIGHEST_PRIORITY_WEIGHT
            self._last_lower_priority = flow.priority
        else:
            self._lower_credit = self._lower_credit + cost if len(self._priorities) > 1 else 0

    def refund(self, flow: Flow[T], cost: int) -> None:
        """Credit `flow` with the `cost` of an entry that has been pushed again without being served."""
        if flow is not self.sole_flow:
            flow.prepaid_cost += cost

    def keep_only(self, flow: Flow[T]) -> None:
        """Delete every flow but `flow`. The others must be empty."""
        self.sole_flow, self.flows, self._lower_credit = flow, {(flow.priority, flow.tenant): flow}, 0
        flow.prepaid_cost = 0
        self._levels.clear()
        self._priorities.clear()

    def _schedule_flow(self, flow: Flow[T]) -> None:
        if (level := self._levels.get(flow.priority)) is None:
            level = self._levels[flow.priority] = _PriorityLevel()
            insort(self._priorities, flow.priority)
        heapq.heappush(level.heap, (level.virtual_time, flow.is_served, next(self._sequence_numbers), flow))
