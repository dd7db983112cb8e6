"""The order of the deliveries that wait, outside mailboxes and session queues, for an observer that is behind."""

from collections import OrderedDict, defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from raybus.actors.broker.state.mailbox import Mailbox
from raybus.actors.broker.state.model import BLOCKED, READY, Delivery, RunState
from raybus.actors.broker.state.routing import RouteTarget
from raybus.actors.broker.state.session_queues import SessionQueues

MAX_RESIDENT_OBSERVER_EVENTS = 1_000
MAX_RESIDENT_OBSERVER_BYTES = 64 * 2**20
"""Beyond either, or beyond half of its mailbox's capacity, the deliveries to an observer go to the backlog."""
_MAX_REPEATED_RELOAD_IDS = 200
"""A run with more ids is reloaded only once for an observer, since a reload for each event takes quadratic time."""

QueueKey = tuple[str, str]
"""The `key` of a session queue."""
BacklogEntry = tuple[str, int]
"""A run id and a delivery id."""


def is_backlogged(delivery: Delivery) -> bool:
    """Return whether `delivery` waits in the observer backlog."""
    return delivery.state is BLOCKED and delivery.session_queue is None


def _shares_queue(target: RouteTarget) -> bool:
    """Return whether the observer `target` uses the session queue of its agent's other handlers."""
    return target.queue_name == target.agent_name


class ObserverBacklog:
    """Holds the tail of each observer's session queue as ids, so that passivating a run does not affect the order.

    A handler must not overtake an observer whose queue it shares. A delivery to a handler therefore admits all the
    entries of its queue, and the queue gets no new ones while it has such a delivery.
    """

    def __init__(self, mailboxes: Mapping[str, Mailbox], session_queues: SessionQueues) -> None:
        self._mailboxes = mailboxes
        self._session_queues = session_queues
        self.entries: dict[QueueKey, OrderedDict[BacklogEntry, RouteTarget]] = {}
        """Oldest first. Has no empty values."""
        self.waiting_keys: dict[str, OrderedDict[QueueKey, None]] = {}
        """By agent, the keys of `entries` that have no session queue and wait for the mailbox. Has no empty values."""
        self.changed_keys: dict[QueueKey, None] = {}
        """The keys of `entries` whose first entry may have become admissible."""
        self.needs_balancing = False
        """Whether there may be entries, or ended runs to passivate. An attribute, since each broker pass reads it."""
        self._queued_counts: defaultdict[str, int] = defaultdict(int)
        self._queued_bytes: defaultdict[str, int] = defaultdict(int)
        """Both are by agent, and cover the observer deliveries in session queues."""
        self.preserves_entries = False

    @contextmanager
    def preserve_entries(self) -> Iterator[None]:
        """Keep `entries` unchanged while a run is evicted or reloaded. Its observer deliveries open as backlogged."""
        self.preserves_entries = True
        try:
            yield
        finally:
            self.preserves_entries = False

    def offer_delivery(self, delivery: Delivery) -> bool:
        """Append a new observer `delivery` if it cannot enter its session queue now. Return whether it has to wait."""
        if self.preserves_entries:
            return True
        target, run = delivery.target, delivery.run
        key = (target.queue_name, run.session)
        if key not in self.entries and self._can_admit(key, target):
            return False
        self.add_entry(run.session, (run.id, delivery.id), target)
        return True

    def add_entry(self, session: str, entry: BacklogEntry, target: RouteTarget) -> None:
        """Append `entry` to the backlog of `target` in `session`."""
        key = (target.queue_name, session)
        if key not in self.entries:
            self.entries[key], self.changed_keys[key] = OrderedDict(), None
        self.entries[key][entry] = target
        self.needs_balancing = True

    def prepend_deliveries(self, deliveries: list[Delivery]) -> None:
        """Put `deliveries`, which have just left their session queues, ahead of the entries of those queues."""
        for delivery in reversed(deliveries):
            session, entry = delivery.run.session, (delivery.run.id, delivery.id)
            self.add_entry(session, entry, delivery.target)
            self.entries[delivery.target.queue_name, session].move_to_end(entry, last=False)

    def remove_entry(self, key: QueueKey, entry: BacklogEntry) -> None:
        """Remove `entry` from the backlog of `key`, if it is there."""
        entries = self.entries.get(key)
        if entries is None or (target := entries.pop(entry, None)) is None or entries:
            return
        del self.entries[key]
        self.changed_keys.pop(key, None)
        self._remove_waiting_key(target.agent_name, key)

    def on_delivery_queued(self, delivery: Delivery) -> None:
        """Count an observer `delivery` that enters its session queue."""
        self._queued_counts[delivery.target.agent_name] += 1
        self._queued_bytes[delivery.target.agent_name] += len(delivery.event.payload)
        delivery.run.queued_observer_count += not _shares_queue(delivery.target)

    def on_delivery_closing(self, delivery: Delivery) -> None:
        """Remove an observer `delivery` from the counts or from the backlog. Call it before its state changes."""
        target, run = delivery.target, delivery.run
        if (queue := delivery.session_queue) is not None:
            self._queued_counts[target.agent_name] -= 1
            self._queued_bytes[target.agent_name] -= len(delivery.event.payload)
            run.queued_observer_count -= queue.key[0] != target.agent_name
            if queue.key in self.entries:
                self.changed_keys[queue.key] = None
        elif not self.preserves_entries:
            self.remove_entry((target.queue_name, run.session), (run.id, delivery.id))

    def iter_admissible_entries(self) -> Iterator[tuple[QueueKey, BacklogEntry]]:
        """Yield the entries for which there is capacity. The caller must admit each before it requests the next."""
        while self.changed_keys:
            changed_keys, self.changed_keys = self.changed_keys, {}
            for key in filter(self.entries.__contains__, changed_keys):
                if key in self._session_queues:
                    yield from self._iter_session_entries(key, admits_first=False)
                else:
                    agent_name = next(iter(self.entries[key].values())).agent_name
                    self.waiting_keys.setdefault(agent_name, OrderedDict())[key] = None
        for agent_name in list(self.waiting_keys):
            while agent_name in self.waiting_keys and self._has_mailbox_capacity(agent_name):
                key = next(iter(self.waiting_keys[agent_name]))
                self._remove_waiting_key(agent_name, key)
                yield from self._iter_session_entries(key, admits_first=True)

    def should_passivate(self, run: RunState) -> bool:
        """Return whether each delivery of an ended `run` is backlogged, or its run is alone in a shared queue."""
        if run.queued_observer_count:
            return False
        shared_queues = set()
        for delivery in run.observer_deliveries.values():
            target, queue = delivery.target, delivery.session_queue
            was_reloaded = target.agent_name == run.activated_for
            if is_backlogged(delivery):
                if was_reloaded and run.next_id > _MAX_REPEATED_RELOAD_IDS:
                    return False
            elif (
                queue is not None
                and _shares_queue(target)
                and delivery.state in (READY, BLOCKED)
                and not (was_reloaded or delivery.crash_exposure_count)
                and target.agent.overflow == "block"
                and not self._has_mailbox_capacity(target.agent_name)
            ):
                shared_queues.add(queue)
            else:
                return False
        return all(
            queued.run is run
            for queue in shared_queues
            for group in (queue.active, *(queue.waiting or {}).values())
            for queued in group
        )

    def _iter_session_entries(self, key: QueueKey, *, admits_first: bool) -> Iterator[tuple[QueueKey, BacklogEntry]]:
        """Yield the admissible entries of `key`. Consecutive entries of one run are admitted together."""
        admitted_run_id = None
        while entries := self.entries.get(key):
            entry, target = next(iter(entries.items()))
            if not (admits_first or entry[0] == admitted_run_id or self._can_admit(key, target)):
                return
            admits_first, admitted_run_id = False, entry[0]
            yield key, entry

    def _can_admit(self, key: QueueKey, target: RouteTarget) -> bool:
        name = target.agent_name
        if target.agent.overflow != "block":
            return True
        if key in self._session_queues:
            has_capacity = self._has_queue_capacity(name, min_count=2 * target.max_batch_size)
            return has_capacity or self._session_queues.has_handler_deliveries(key)
        return name not in self.waiting_keys and self._has_mailbox_capacity(name)

    def _has_queue_capacity(self, agent_name: str, min_count: int = 0) -> bool:
        max_count = max(_get_max_depth(self._mailboxes[agent_name]), min_count)
        return self._queued_counts[agent_name] < max_count and (
            self._queued_bytes[agent_name] < MAX_RESIDENT_OBSERVER_BYTES
        )

    def _has_mailbox_capacity(self, agent_name: str) -> bool:
        """Return whether another session may enter. Neither one hung session nor other handlers can prevent that."""
        mailbox = self._mailboxes[agent_name]
        if mailbox.depth < _get_max_depth(mailbox) and mailbox.size_bytes < MAX_RESIDENT_OBSERVER_BYTES:
            return True
        return self._has_queue_capacity(agent_name)

    def _remove_waiting_key(self, agent_name: str, key: QueueKey) -> None:
        if (keys := self.waiting_keys.get(agent_name)) is not None:
            keys.pop(key, None)
            if not keys:
                del self.waiting_keys[agent_name]


def _get_max_depth(mailbox: Mailbox) -> float:
    return min(mailbox.agent.mailbox / 2, MAX_RESIDENT_OBSERVER_EVENTS)
