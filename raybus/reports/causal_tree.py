"""Builds the causal tree of a run from its records."""

from raybus.actors.protocol import records
from raybus.actors.protocol.addresses import (
    OUTBOX_ADDRESS,
    TIMER_ADDRESS,
    UNROUTED_ADDRESS,
    derive_child_run_id,
    format_event_id,
    format_handler_address,
    is_internal_agent,
    is_observer_address,
    parse_handler_address,
)
from raybus.actors.protocol.forks import ForkOrigin
from raybus.actors.protocol.plan import Plan
from raybus.actors.protocol.run_status import CANCELLED, TERMINAL_STATUSES
from raybus.actors.protocol.usage import ModelUsage, add_usage
from raybus.actors.protocol.views import RunHistory
from raybus.reports.attempts import AttemptTracker
from raybus.reports.schemas import (
    CausalNode,
    FailureView,
    ForkView,
    NodeKind,
    Output,
    Pause,
    RunReport,
    build_failure_view,
    build_payload_view,
    build_run_summary,
    build_usage_view,
    format_timestamp,
)
from raybus.reports.usage import sum_usage

_MAX_REPORTED_WAITS = 100


def _build_fork_view(origin: ForkOrigin) -> ForkView:
    return {"run": origin.run, "event": origin.event, "step": origin.step, "allow_effects": origin.allow_effects}


class CausalTreeBuilder:
    """Applies records to a tree of nodes. Events and deliveries share one id sequence, so a node has either's id."""

    def __init__(self, history: RunHistory, plan: Plan, clip: int | None) -> None:
        """`history` is the run's first page."""
        start_record = history.records[0]
        assert isinstance(start_record, records.RunStarted)
        self._start_record = start_record
        self.outputs: list[Output] = []
        self.dead_letters: dict[int, tuple[bool, FailureView]] = {}
        """For each, whether it is an observer's, and its view."""
        self._history = history
        self._clip = clip
        self._pauses: list[Pause] = []
        self._stop_offset: float | None = None
        """When the run last ended or reached a limit, unless it has been retried since."""
        self._tracker = AttemptTracker()
        self._finalized_ids: set[int] = set()
        """The deliveries whose turns were cancelled, and are shown as stopped although they complete later."""
        self._usage_by_model: dict[str, ModelUsage] = {}
        self._nodes: dict[int, CausalNode] = {}
        self._end_offsets: dict[int, float] = {}
        self._asker_by_event_id: dict[int, CausalNode] = {}
        self._parent_by_event_id: dict[int, int | None] = {}
        self._kind_by_address: dict[str, NodeKind] = {
            TIMER_ADDRESS: "timer",
            OUTBOX_ADDRESS: "spawn",
            UNROUTED_ADDRESS: "event",
        }
        for agent in plan.agents:
            for handler in agent.handlers:
                address = format_handler_address(agent.name, handler.name)
                self._kind_by_address[address] = "person" if agent.human else "part" if handler.is_join else "turn"

    def apply_page(self, history: RunHistory) -> None:
        """Apply the records of the run's next page."""
        self._history = history
        for record in history.records:
            self._tracker.apply_record(record)
            self._track_stops(record)
            self._apply_record(record)

    def build_report(self) -> RunReport:
        """Return the report, after the last page."""
        nodes, start_record, status = self._list_nodes_depth_first(), self._start_record, self._history.row.status
        waits = [node["waits_for"] for node in nodes if node["waits_for"] and node["kind"] != "observer"]
        return {
            **build_run_summary(self._history.row),
            "tenant": start_record.tenant,
            "priority": start_record.priority,
            "usage": build_usage_view(sum_usage(self._usage_by_model.values())) if self._usage_by_model else None,
            "origin": start_record.origin.parent if start_record.origin else None,
            "fork": _build_fork_view(start_record.fork) if start_record.fork else None,
            "trace_id": start_record.event.trace[3:35] or None,
            "retryable": status in TERMINAL_STATUSES
            and any(
                failure["state"] == "unhandled" and (status != CANCELLED or is_observer)
                for is_observer, failure in self.dead_letters.values()
            ),
            "pauses": self._pauses,
            "waits_for": waits[:_MAX_REPORTED_WAITS],
            "outputs": self.outputs,
            "tree": nodes,
        }

    def _track_stops(self, record: records.RunRecord) -> None:
        offset = record.time - self._history.row.started
        if isinstance(record, records.RunStatusChanged):
            self._finalized_ids.update(record.finalized_ids)
        if isinstance(record, records.RunLimitExceeded) or (
            isinstance(record, records.RunStatusChanged) and record.status in TERMINAL_STATUSES
        ):
            self._stop_offset = offset if self._stop_offset is None else self._stop_offset
        elif isinstance(record, records.RunRetried) and record.status not in TERMINAL_STATUSES:
            if self._stop_offset is not None:
                self._pauses.append({"offset": self._stop_offset, "seconds": offset - self._stop_offset})
            self._stop_offset = None

    def _measure_duration(self, node: CausalNode, end_offset: float) -> float:
        """Return the seconds from the event of `node` to `end_offset`, without the pauses between them."""
        pauses = (pause["seconds"] for pause in self._pauses if node["offset"] <= pause["offset"] < end_offset)
        return max(0, end_offset - node["offset"] - sum(pauses))

    def _set_stop_time(self, node: CausalNode) -> None:
        """Set the duration of a delivery without an outcome, which stopped with its run or with an enclosing asker."""
        end_offset, ancestor = self._stop_offset, node
        while ancestor["parent"] is not None:
            is_asked, ancestor = ancestor["asked"], self._nodes[ancestor["parent"]]
            if is_asked and ancestor["id"] in self._end_offsets:
                end_offset = self._end_offsets[ancestor["id"]]
                break
        if end_offset is not None:
            node["seconds"] = self._measure_duration(node, end_offset)

    def _apply_record(self, record: records.RunRecord) -> None:
        nodes = self._nodes
        match record:
            case records.RunStarted():
                self._add_events([record.event], None)
            case records.DeliveryCompleted() if record.delivery in self._finalized_ids:
                nodes[record.delivery]["has_state"] |= record.input_state is not None
            case records.DeliveryCompleted() | records.DeliveryFailed():
                node = nodes[record.delivery]
                self._complete_node(node, record.time)
                node["has_state"] |= record.input_state is not None
                if self._start_record.fork and record.attempt_seconds is None:
                    node["spawned"] = None  # The source has sent this message.
                if isinstance(record, records.DeliveryFailed):
                    node["status"] = "failed"
                    self._add_dead_letter(record.dead_letter, node, record.time)
                for dead_letter_id in record.handled:
                    if dead_letter_id in self.dead_letters:
                        self.dead_letters[dead_letter_id][1]["state"] = "handled"
                self._add_events(record.events, record.delivery)
            case records.RetryScheduled():
                self._reopen_node(nodes[record.delivery], is_new_attempt=not record.is_suspended)
            case records.ProgressRecorded():
                nodes[record.delivery]["tokens"] += record.tokens
            case records.UsageRecorded() if record.usage is not None:
                add_usage(self._usage_by_model, record.usage)
            case records.AskStarted():
                self._asker_by_event_id[record.event.id] = nodes[record.delivery]
                self._add_events([record.event], record.delivery)
            case records.AskFailed():
                asker = self._asker_by_event_id[record.scope]
                self._add_dead_letter(record.dead_letter, asker, record.time)
                self._add_events(record.events, asker["id"])
            case records.JoinFired():
                self._add_join(record)
            case records.JoinReopened():
                for part_id in record.parts:
                    self._reopen_node(nodes[part_id], is_new_attempt=False)
            case records.RunLimitExceeded():
                event_id = build_failure_view(record.dead_letter.failure, 0, False, 0)["event"]
                candidates = [node for node in nodes.values() if node["event"] == event_id] or [*nodes.values()]
                node = next((node for node in reversed(candidates) if node["status"] == "stopped"), candidates[-1])
                node["status"] = "failed"
                self._add_dead_letter(record.dead_letter, node, record.time)
                self._add_events(record.events, node["id"])
            case records.RunRetried() | records.Reopened():
                for dead_letter_id in record.dead_letter_ids:
                    self.dead_letters[dead_letter_id][1]["state"] = "retried"
                for delivery_id in record.reruns if isinstance(record, records.Reopened) else ():
                    self._reopen_node(nodes[delivery_id])
            case records.EventsReplayed() | records.RunStatusChanged():
                for event in record.events:
                    self._add_events([event], self._parent_by_event_id.get(event.alias))

    def _add_events(self, events: list[records.Envelope], parent: int | None) -> None:
        run = self._history.row
        for event in events:
            self._parent_by_event_id[event.id] = parent
            event_node: CausalNode = {
                "id": event.id,
                "parent": parent,
                "depth": 0,
                "kind": "reply" if event.answers else "event",
                "event": format_event_id(run.id, event.alias or event.id),
                "topic": event.topic,
                "agent": None,
                "handler": None,
                "status": "done",
                "asked": event.id in self._asker_by_event_id,
                "time": format_timestamp(event.time),
                "offset": event.time - run.started,
                "seconds": None,
                "tries": 0,
                "attempts": [],
                "has_state": False,
                "tokens": 0,
                "failures": [],
                "waits_for": None,
                "joins": [],
                "spawned": None,
                **build_payload_view(event.payload, self._clip),
            }
            if event.flags & records.FLAG_OUTPUT:
                self.outputs.append({"topic": event.topic, "payload": event_node["payload"]})
                event_node["kind"] = "output"
            if event.flags & records.FLAG_OUTPUT or (not event.alias and all(map(is_observer_address, event.to))):
                self._nodes[event.id] = event_node
            for node_id, address in enumerate(event.to, event.id + 1):
                node = self._nodes[node_id] = event_node.copy()
                agent, handler, is_observer = parse_handler_address(address)
                node["kind"] = "observer" if is_observer else self._kind_by_address.get(address, "turn")
                node["id"], node["status"], node["tries"], node["failures"] = node_id, "stopped", 1, []
                if not is_internal_agent(agent):
                    node["agent"], node["handler"] = agent, handler
                if address == OUTBOX_ADDRESS:
                    node["spawned"] = derive_child_run_id(run.id, event)

    def _add_join(self, record: records.JoinFired) -> None:
        parts = [self._nodes[node_id] for node_id in record.parts]
        for part in parts:
            self._complete_node(part, record.time)
        if record.delivery:
            last_part = max(parts, key=lambda part: part["id"])
            self._nodes[record.delivery] = {
                **last_part,
                "id": record.delivery,
                "parent": last_part["id"],
                "kind": "join",
                "status": "stopped",
                "asked": False,
                "topic": ", ".join(dict.fromkeys(part["topic"] for part in parts)),
                "time": format_timestamp(record.time),
                "offset": record.time - self._history.row.started,
                "seconds": None,
                "failures": [],
                "joins": list(record.parts),
                "payload": None,
                "size": 0,
                "clipped": False,
            }

    def _reopen_node(self, node: CausalNode, is_new_attempt: bool = True) -> None:
        node["tries"] += is_new_attempt + (node["status"] == "failed")
        node["status"], node["seconds"] = "stopped", None

    def _complete_node(self, node: CausalNode, time: float) -> None:
        self._reopen_node(node, is_new_attempt=False)
        end_offset = self._end_offsets[node["id"]] = time - self._history.row.started
        node["status"], node["seconds"] = "done", self._measure_duration(node, end_offset)

    def _add_dead_letter(self, dead_letter: records.DeadLetterEntry | int, node: CausalNode, time: float) -> None:
        if isinstance(dead_letter, records.DeadLetterEntry):
            self.dead_letters[dead_letter.id] = (
                dead_letter.is_observer,
                build_failure_view(dead_letter.failure, time, False, self._clip),
            )
            node["failures"].append(self.dead_letters[dead_letter.id][1])

    def _list_nodes_depth_first(self) -> list[CausalNode]:
        """A delivery with no outcome is open if the broker lists a wait for it, or else stopped with its run or ask."""
        children: dict[int | None, list[CausalNode]] = {}
        for node_id, node in self._nodes.items():
            children.setdefault(node["parent"], []).append(node)
            if node["kind"] in ("turn", "join", "observer"):
                attempts = self._tracker.attempts.get(node_id, ())
                node["attempts"] = [attempt.build_view(self._history.row.started) for attempt in attempts]
            if node_id in self._history.waits:
                self._reopen_node(node, is_new_attempt=False)
                node["status"], node["waits_for"] = "open", self._history.waits[node_id]
            if node["status"] in ("stopped", "failed") and node["seconds"] is None:
                self._set_stop_time(node)
            if node["status"] != "done":
                node["spawned"] = None
        ordered_nodes, stack = [], children[None][::-1]
        while stack:
            ordered_nodes.append(node := stack.pop())
            for child in reversed(children.get(node["id"], [])):
                child["depth"] = node["depth"] + 1
                stack.append(child)
        return ordered_nodes
