"""A broker's OpenTelemetry metrics."""

from collections import Counter, defaultdict
from collections.abc import Mapping

from opentelemetry.metrics import Meter

from raybus.actors.broker.state.mailbox import Mailbox
from raybus.actors.broker.state.model import RunState
from raybus.actors.broker.telemetry.attempts import Attempt, summarize_failure
from raybus.actors.label_limiter import LabelLimiter
from raybus.actors.opentelemetry_internals import record_histogram_values
from raybus.actors.protocol.addresses import is_internal_agent
from raybus.actors.protocol.records import DeadLetterEntry, ProgressRecorded, RunRecord, RunStatusChanged, UsageRecorded
from raybus.actors.protocol.run_status import TERMINAL_STATUSES
from raybus.actors.protocol.usage import ModelUsage

_DURATION_BUCKETS_SECONDS = (0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)


class BrokerMetrics:
    """Creates the instruments on `meter`, and labels their measurements with `app_name`."""

    def __init__(self, meter: Meter, app_name: str) -> None:
        self._app_name = app_name
        self._turn_counter = meter.create_counter("raybus.turns", "{turn}", "Attempts that have ended.")
        self._duration_histogram = meter.create_histogram(
            "raybus.turn.duration", "s", "The time from the start of an attempt to its outcome.",
            explicit_bucket_boundaries_advisory=_DURATION_BUCKETS_SECONDS,
        )  # fmt: skip
        self._depth_counter = meter.create_up_down_counter(
            "raybus.mailbox.depth", "{event}", "Events that are ready to run."
        )
        self._token_counter = meter.create_counter("raybus.tokens", "{token}", "Tokens that agents have spent.")
        self._dead_letter_counter = meter.create_counter(
            "raybus.dead_letters", "{failure}", "Failures stored as dead letters."
        )
        self._run_counter = meter.create_counter("raybus.tenant.runs", "{run}", "Ended runs with a tenant or priority.")
        self._request_counter = meter.create_counter("raybus.usage.requests", "{request}", "Model requests.")
        self._usage_token_counter = meter.create_counter("raybus.usage.tokens", "{token}", "Tokens of model requests.")
        self._cost_counter = meter.create_counter("raybus.usage.cost", "{USD}", "The cost of model requests.")
        self._tenant_labels = LabelLimiter()
        self._model_labels = LabelLimiter()
        self._reported_depths: Counter[str] = Counter()
        self._attempt_durations: defaultdict[tuple[str, str, str], list[float]] = defaultdict(list)
        """The durations in seconds of the attempts since the last flush, by agent, outcome and failure reason."""

    def observe_attempt(self, attempt: Attempt) -> None:
        """Buffer the ended `attempt` for `flush_metrics`."""
        if attempt.was_leased:
            reason = attempt.failure.reason if attempt.failure else ""
            durations = self._attempt_durations[attempt.delivery.target.agent.name, attempt.outcome, reason]
            durations.append(attempt.end_time - attempt.start_time)

    def observe_record(self, run: RunState, record: RunRecord, ended_attempts: list[Attempt]) -> None:
        """Count what `record` spends, fails or ends, and buffer `ended_attempts` for `flush_metrics`."""
        for attempt in ended_attempts:
            self.observe_attempt(attempt)
        if isinstance(record, ProgressRecorded) and record.tokens:
            agent = run.get_delivery(record.delivery).target.agent.name
            self._token_counter.add(record.tokens, self._build_attributes(agent))
        elif isinstance(record, UsageRecorded) and record.usage is not None:
            self._count_usage(run, record.usage)
        elif isinstance(dead_letter := getattr(record, "dead_letter", None), DeadLetterEntry):
            failure = summarize_failure(dead_letter)
            self._dead_letter_counter.add(1, {**self._build_attributes(failure.agent), "error.type": failure.reason})

    def observe_status(self, run: RunState, record: RunStatusChanged) -> None:
        """Count `run` if `record`, which is not yet applied, ends it."""
        if record.status in TERMINAL_STATUSES and run.status not in TERMINAL_STATUSES:
            self._run_counter.add(1, {**self._build_tenant_attributes(run), "raybus.status": record.status})

    def _count_usage(self, run: RunState, usage: ModelUsage) -> None:
        attributes = self._build_tenant_attributes(run)
        attributes["gen_ai.request.model"] = self._model_labels.limit_value(usage.model)
        self._request_counter.add(usage.request_count, attributes)
        self._cost_counter.add(float(usage.cost), attributes)
        for token_type, token_count in (("input", usage.input_tokens), ("output", usage.output_tokens)):
            self._usage_token_counter.add(token_count, {**attributes, "gen_ai.token.type": token_type})

    def _build_tenant_attributes(self, run: RunState) -> dict[str, str]:
        return {
            "raybus.app": self._app_name,
            "raybus.tenant": self._tenant_labels.limit_value(run.tenant or ""),
            "raybus.priority": "high" if run.priority > 0 else "low" if run.priority < 0 else "default",
        }

    def flush_metrics(self, mailboxes: Mapping[str, Mailbox]) -> None:
        """Record the buffered attempts, and update the depths. An agent that is not in `mailboxes` has depth zero."""
        while self._attempt_durations:
            (agent, outcome, reason), durations = self._attempt_durations.popitem()
            if is_internal_agent(agent):
                continue
            attributes = {**self._build_attributes(agent), "raybus.outcome": outcome}
            if reason:
                attributes["error.type"] = reason
            self._turn_counter.add(len(durations), attributes)
            record_histogram_values(self._duration_histogram, durations, attributes)
        reported_depths = self._reported_depths
        for agent in {*mailboxes, *reported_depths}:
            depth = mailboxes[agent].depth if agent in mailboxes else 0
            if not is_internal_agent(agent) and depth != reported_depths.get(agent):
                self._depth_counter.add(depth - reported_depths[agent], self._build_attributes(agent))
                reported_depths[agent] = depth

    def _build_attributes(self, agent: str) -> dict[str, str]:
        return {"raybus.app": self._app_name, "gen_ai.agent.name": agent}
