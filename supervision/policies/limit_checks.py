"""The limit checks, and the `SupervisionPolicy` that every broker is given. No function here has side effects."""

from typing import NamedTuple
from zlib import crc32

from raybus.actors.backoff import compute_backoff
from raybus.actors.broker.hooks import FailureCause
from raybus.actors.broker.state.model import FALLBACK_TURN_COUNT, Delivery, RunState
from raybus.actors.protocol.usage import convert_to_cost, format_cost
from raybus.supervision.policies import deadlock, poison_messages

_INITIAL_BACKOFF_SECONDS = 0.1
_MAX_BACKOFF_SECONDS = 30.0


class _Violation(NamedTuple):
    """How a violation of one limit is reported."""

    reason: str
    template: str
    stops_run: bool = False


_VIOLATIONS_BY_LIMIT = {
    "max_hops": _Violation("hops", "{agent} was not run: its causal chain has {hop} turns"),
    "max_repeats": _Violation(
        "loop", "{agent} was not run: it received the same message and state too often in one causal chain"
    ),
    "timeout": _Violation("timeout", "{agent} timed out on the topic {topic!r}"),
    "max_bytes": _Violation("size", "{agent} produced a value that exceeds the size limit"),
    "max_spawns": _Violation("spawns", "{source} could not start another run from the same external publish"),
    "max_steps": _Violation("steps", "The run was stopped at {agent}, after {steps:,} turns", stops_run=True),
    "max_tokens": _Violation("tokens", "The run was stopped at {agent}, with {tokens:,} tokens spent", stops_run=True),
    "max_cost": _Violation("cost", "The run was stopped at {agent}, with ${cost} spent", stops_run=True),
    "deadline": _Violation("deadline", "The run was stopped at {agent}, after its deadline", stops_run=True),
}


class DefaultSupervisionPolicy:
    """Implements `SupervisionPolicy`."""

    find_deadlock = staticmethod(deadlock.find_deadlock)
    split_isolation_groups = staticmethod(poison_messages.split_isolation_groups)
    check_crash_limit = staticmethod(poison_messages.check_crash_limit)

    def check_turn_limits(self, delivery: Delivery, turn_checksum: int) -> FailureCause | None:
        """Return the limit violation that prevents the turn of `delivery` from starting, if there is one."""
        run, event = delivery.run, delivery.event
        limits = run.limits
        if limits.max_hops is not None and event.hop >= limits.max_hops and event.hop >= event.fallback_hop_limit:
            return self.describe_violation(run, "max_hops", delivery)
        if turn_checksum in delivery.causal_checksums and _is_looping(
            delivery.causal_checksums, turn_checksum, limits.max_repeats
        ):
            return self.describe_violation(run, "max_repeats", delivery)
        if run.fallback_step_limit:
            if not delivery.turn_checksum and run.total_step_count >= run.fallback_step_limit:
                detail = f"A limit stopped the run, and its fallback exceeded its {FALLBACK_TURN_COUNT} turns."
                return FailureCause("steps", detail, stops_run=True)
            return None
        if not delivery.turn_checksum and limits.max_steps is not None and run.total_step_count >= limits.max_steps:
            return self.describe_violation(run, "max_steps", delivery)
        if limits.max_tokens is not None and run.tokens >= limits.max_tokens and not delivery.is_resumed:
            return self.describe_violation(run, "max_tokens", delivery)
        if limits.max_cost is not None and run.cost >= convert_to_cost(limits.max_cost) and not delivery.is_resumed:
            return self.describe_violation(run, "max_cost", delivery)
        return None

    def describe_violation(self, run: RunState, limit_name: str, delivery: Delivery) -> FailureCause:
        """Return the failure for `run` reaching the field `limit_name` of `Limits` at `delivery`."""
        violation = _VIOLATIONS_BY_LIMIT[limit_name]
        agent, event = delivery.target.agent, delivery.event
        agent_timeout = limit_name == "timeout" and agent.timeout
        limit_value = agent_timeout or getattr(run.limits, limit_name)
        summary = violation.template.format(
            agent=agent.name, source=event.source, topic=event.topic, hop=event.hop,
            steps=run.total_step_count, tokens=run.tokens, cost=format_cost(run.cost),
        )  # fmt: skip
        setting = ".options(timeout=)" if agent_timeout else f"Limits({limit_name}=)"
        detail = f"{summary} ({limit_name}={limit_value}). Raise it with {setting}."
        if limit_name == "max_spawns" or (violation.stops_run and delivery.chain_start_id):
            detail += " For recurring work, use a Schedule instead of a timer: each of its runs has fresh limits."
        return FailureCause(violation.reason, detail, violation.stops_run)

    def compute_backoff(self, delivery: Delivery) -> float:
        """Return the seconds until the next attempt. The jitter is a hash of the delivery, so a replay repeats it."""
        jitter = crc32(f"{delivery.run.id}/{delivery.id}/{delivery.attempt}".encode()) / 2**32
        delay_seconds = compute_backoff(
            delivery.failure_count, initial_seconds=_INITIAL_BACKOFF_SECONDS, max_seconds=_MAX_BACKOFF_SECONDS
        )
        return delay_seconds * (0.5 + jitter / 2)


def _is_looping(causal_checksums: tuple[int, ...], turn_checksum: int, max_repeats: int | None) -> bool:
    """Return whether `turn_checksum` occurs `max_repeats` times, with no new checksum after its last occurrence."""
    if max_repeats is None or causal_checksums.count(turn_checksum) < max_repeats:
        return False
    split_index = len(causal_checksums) - causal_checksums[::-1].index(turn_checksum)
    return set(causal_checksums[split_index:]) <= set(causal_checksums[:split_index])
