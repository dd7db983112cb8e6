"""A fair queue of the deliveries that are ready to run on one agent."""

from collections import OrderedDict

from raybus.actors.broker.state.fair_queue import FairQueue, FlowKey
from raybus.actors.broker.state.model import Delivery
from raybus.actors.broker.state.occupancy import MAX_MAILBOX_BYTES, Occupancy, SessionKey
from raybus.actors.protocol.plan import AgentPlan

MIN_THROTTLED_CAPACITY = 10_000
"""The number of an agent's turns that may wait for a rate before publishes block, unless `mailbox` is higher."""


class Mailbox:
    """Serves deliveries in the order of `FairQueue`, and tracks the publishes that it blocks."""

    def __init__(self, agent: AgentPlan) -> None:
        self.agent = agent
        self.depth = 0
        self.size_bytes = 0
        self.throttled_count = 0
        """The number of the agent's turns that wait for a rate."""
        self.blocked_sessions: dict[FlowKey | SessionKey, OrderedDict[str, None]] = {}
        """By the result of `find_blocking_key`. Written only by admission control."""
        self.released_keys: dict[FlowKey | SessionKey, None] = {}
        """The keys of `blocked_sessions` whose load has decreased."""
        self._queue: FairQueue[Delivery] = FairQueue()
        self._occupancy: Occupancy | None = None
        """Exists from a publish that finds the mailbox full until it is half empty, so other turns do not update it."""
        self._throttled_occupancy = Occupancy(max(agent.mailbox, MIN_THROTTLED_CAPACITY))

    @property
    def is_overflowing(self) -> bool:
        return self.depth > self.agent.mailbox or (self.size_bytes > MAX_MAILBOX_BYTES and self.depth > 1)

    @property
    def is_new_flow_next(self) -> bool:
        """Whether the next delivery is the first of a tenant or a priority that competes with others."""
        queue = self._queue
        if not self.depth or queue.sole_flow is not None:
            return False
        return not queue.select_flow().is_served and queue.sole_flow is None

    def set_plan(self, agent: AgentPlan) -> None:
        """Apply the options of `agent`, and have the blocked publishes checked against them."""
        self.agent, self._occupancy = agent, None
        self._throttled_occupancy.set_capacity(max(agent.mailbox, MIN_THROTTLED_CAPACITY))
        self.released_keys.update(dict.fromkeys(self.blocked_sessions))

    def push(self, delivery: Delivery) -> None:
        """Append `delivery` to the entries of its session."""
        event, run, flow = delivery.event, delivery.run, self._queue.sole_flow
        self.depth += 1
        self.size_bytes += len(event.payload)
        if flow is None or flow.tenant != run.tenant or flow.priority != run.priority:
            flow = self._queue.get_flow(run.priority, run.tenant)
        flow.push(delivery, run.session, event.id == 1 and delivery.attempt == 1)
        if self._occupancy is not None:
            self._occupancy.update(delivery, 1)

    def pop(self) -> Delivery:
        """Remove and return the next delivery. Requires `depth > 0`."""
        queue = self._queue
        self.depth -= 1
        if (flow := queue.sole_flow) is None:
            queue.charge(flow := queue.select_flow(), 1)
            if not self.depth:
                queue.keep_only(flow)
        delivery = flow.pop()
        self.size_bytes -= len(delivery.event.payload)
        if self._occupancy is not None:
            self._release_capacity(self._occupancy, delivery)
        return delivery

    def pop_oldest(self) -> Delivery:
        """Remove and return the oldest first delivery of a session, in the flow that has the most deliveries."""
        flow = max(self._queue.flows.values(), key=lambda flow: flow.depth)
        candidates = [next(iter(heads.values())) for heads in (flow.started_heads, flow.new_heads) if heads]
        self.remove(delivery := min(candidates, key=lambda candidate: candidate.event.time))
        return delivery

    def remove(self, delivery: Delivery) -> None:
        """Remove `delivery`, which is in the mailbox."""
        run = delivery.run
        flow = self._queue.flows[run.priority, run.tenant]
        flow.remove(delivery, run.session)
        self.depth -= 1
        self.size_bytes -= len(delivery.event.payload)
        if not self.depth and self._queue.sole_flow is None:
            self._queue.keep_only(flow)
        if self._occupancy is not None:
            self._release_capacity(self._occupancy, delivery)

    def refund(self, delivery: Delivery) -> None:
        """Do not count a requeued `delivery`, whose turn never started, towards its tenant's share."""
        self._queue.refund(self._queue.flows[delivery.run.priority, delivery.run.tenant], 1)

    def update_throttled(self, delivery: Delivery, change: int) -> None:
        """Register that the turn of `delivery` starts (`change` is 1) or stops (-1) waiting for a rate."""
        self.throttled_count += change
        self._throttled_occupancy.update(delivery, change)
        if change < 0:
            self._release_keys(delivery)

    def find_blocking_key(self, priority: int, tenant: str | None, session: str | None) -> FlowKey | SessionKey | None:
        """Return the flow or the session whose load blocks a publish with these options, if there is one."""
        if self._occupancy is None:
            if self.depth >= self.agent.mailbox or self.size_bytes >= MAX_MAILBOX_BYTES:
                self._occupancy = Occupancy(self.agent.mailbox)
                for flow in self._queue.flows.values():
                    for delivery in flow:
                        self._occupancy.update(delivery, 1)
            elif not self.throttled_count:
                return None
        if self.is_blocking((priority, tenant)):
            return priority, tenant
        if session is not None and self.is_blocking((priority, tenant, session)):
            return priority, tenant, session
        return None

    def is_blocking(self, key: FlowKey | SessionKey) -> bool:
        """Return whether `key`, from `find_blocking_key`, still blocks publishes."""
        occupancy = self._occupancy
        return (occupancy is not None and occupancy.is_blocking(key)) or self._throttled_occupancy.is_blocking(key)

    def is_blocked_by_throttled_turns(self, key: FlowKey | SessionKey) -> bool:
        """Return whether the turns that wait for a rate suffice to block the publishes of `key`."""
        return self._throttled_occupancy.is_blocking(key)

    def _release_capacity(self, occupancy: Occupancy, delivery: Delivery) -> None:
        if 2 * self.depth < self.agent.mailbox and 2 * self.size_bytes < MAX_MAILBOX_BYTES:
            self._occupancy = None
            self.released_keys.update(dict.fromkeys(self.blocked_sessions))
        else:
            occupancy.update(delivery, -1)
            self._release_keys(delivery)

    def _release_keys(self, delivery: Delivery) -> None:
        run = delivery.run
        for key in ((run.priority, run.tenant), (run.priority, run.tenant, run.session)):
            if key in self.blocked_sessions:
                self.released_keys[key] = None
