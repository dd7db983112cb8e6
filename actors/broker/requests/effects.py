"""Handles step records that change without a lease: a `once` that outlives its connection, and `resolve_step`."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from raybus.actors.broker.context import BrokerContext
from raybus.actors.broker.execution.replica_registry import ReplicaRegistry
from raybus.actors.broker.requests.outcomes import POLL_AGAIN
from raybus.actors.broker.state.connection import PeerState
from raybus.actors.broker.state.model import Delivery, RunState
from raybus.actors.errors import NotFound
from raybus.actors.protocol import wire
from raybus.actors.protocol.addresses import StepOwner, parse_step_owner
from raybus.actors.protocol.records import StepsUpdated
from raybus.actors.protocol.step_records import (
    FINISHED,
    ONCE,
    STARTED,
    StepRecord,
    decode_step_record,
    encode_step_record,
    format_in_doubt_id,
)

_REATTACH_TIMEOUT_SECONDS = 15
"""The time that a new broker allows for the replica that started a `once` to register again."""


class _OnceStep(NamedTuple):
    """The record of a `once`, and where it is stored."""

    delivery: Delivery
    key: str
    record: StepRecord


class EffectHandler:
    """Has one method for each request about a `once` step."""

    def __init__(self, context: BrokerContext, replicas: ReplicaRegistry) -> None:
        self._context = context
        self._replicas = replicas
        self._reattach_deadline = context.now + _REATTACH_TIMEOUT_SECONDS

    def on_clock_jump(self, jump_seconds: float) -> None:
        """Keep the remaining time in which replicas may reattach."""
        self._reattach_deadline += jump_seconds

    @property
    def next_due(self) -> float:
        """The UTC time at which a deferred `AwaitOnce` must be polled again."""
        return self._reattach_deadline if self._context.now < self._reattach_deadline else math.inf

    def await_once(self, _: PeerState, request: wire.AwaitOnce) -> object:
        """Return the record of a `once` as soon as no live replica is running it.

        Raises `NotFound` if its turn is not open.
        """
        run = self._context.projection.runs.get(request.run)
        delivery = run.find_delivery_with_records(request.delivery) if run else None
        if delivery is None:
            raise NotFound(f"Run {request.run!r} has no open turn {request.delivery}.")
        value = (delivery.step_records or {}).get(request.key)
        if value is not None:
            record = decode_step_record(request.key, value)
            owner, requester = parse_step_owner(record.owner), parse_step_owner(request.replica)
            if record.status == STARTED and self._may_be_alive(owner, requester):
                return POLL_AGAIN
        return value

    def _may_be_alive(self, owner: StepOwner, requester: StepOwner) -> bool:
        if (is_alive := self._replicas.is_alive(owner.replica_id)) is not None:
            return is_alive
        # A replica of an earlier start of the app is dead, and so is the requester's predecessor.
        is_same_start, is_same_role = owner.app_start == requester.app_start, owner.role == requester.role
        return is_same_start and not is_same_role and self._context.now < self._reattach_deadline

    def record_late_step(self, _: PeerState, request: wire.RecordLateStep) -> None:
        """Store a record, unless its turn has committed or another attempt or an operator now owns the step."""
        context = self._context
        run = context.find_run(request.run)
        delivery = run.find_delivery_with_records(request.delivery) if run else None
        if run is None or delivery is None:
            return
        record = decode_step_record(request.key, request.value)
        if (value := (delivery.step_records or {}).get(request.key)) is not None:
            stored_record = decode_step_record(request.key, value)
            is_same_attempt = (stored_record.owner, stored_record.attempt) == (record.owner, record.attempt)
            is_resent = value == request.value and not request.is_deleted
            is_final = stored_record.status == FINISHED or stored_record.resolution is not None
            if is_resent or is_final or not is_same_attempt:
                return
        elif request.is_deleted:
            return
        cells = {request.key: None if request.is_deleted else request.value}
        context.commit_to_run(run, StepsUpdated(run.id, context.now, delivery.id, cells))

    def get_result_schema(self, _: PeerState, request: wire.GetResultSchema) -> bytes:
        """Return the JSON Schema for the result of a step that is in doubt. Raises as `resolve_step` does."""
        return _get_in_doubt_step(self._context.get_run(request.run), request.name).record.result_schema

    def resolve_step(self, _: PeerState, request: wire.ResolveStep) -> None:
        """Store `request.result` as the outcome of a step that is in doubt.

        Raises `NotFound` if there is no such run, and `ValueError` unless `request.name` identifies exactly one such
        step and the result does not exceed `max_bytes`.
        """
        context = self._context
        run = context.get_run(request.run)
        records = context.journal.iter_records(run.id)
        if any(isinstance(record, StepsUpdated) and record.token == request.token for record in records):
            return
        delivery, key, record = _get_in_doubt_step(run, request.name)
        if run.limits.max_bytes is not None and len(request.result or b"") > run.limits.max_bytes:
            raise ValueError(f"result exceeds max_bytes={run.limits.max_bytes:,}. Pass a path or a URL instead.")
        record.resolution, record.may_rerun = request.result, request.result is None
        context.commit_to_run(
            run, StepsUpdated(run.id, context.now, delivery.id, {key: encode_step_record(record)}, request.token)
        )


def _iter_once_steps(run: RunState) -> Iterator[_OnceStep]:
    for delivery in run.iter_retryable():
        for key, value in (delivery.step_records or {}).items():
            if (record := decode_step_record(key, value)).kind == ONCE:
                yield _OnceStep(delivery, key, record)


def _get_in_doubt_step(run: RunState, name: str) -> _OnceStep:
    """Return the single step that is in doubt under `name`, which may be followed by `#` and the step's id."""
    steps_by_id = {
        format_in_doubt_id(step.record.name, step.delivery.id, step.key): step
        for step in _iter_once_steps(run)
        if step.record.is_in_doubt
    }
    matches = {step_id: step for step_id, step in steps_by_id.items() if name in (step_id, step.record.name)}
    if len(matches) == 1:
        return next(iter(matches.values()))
    if matches:
        choices = "; ".join(f"{step_id!r} for ({step.record.summary})" for step_id, step in matches.items())
        raise ValueError(
            f"{len(matches)} steps named {name!r} are in doubt in run {run.id!r}. Resolve each by its id: {choices}."
        )
    names = ", ".join(map(repr, sorted({step.record.name for step in steps_by_id.values()})))
    advice = f"In doubt: {names}." if names else "Only a `once` of a failed turn can be, until it is resolved."
    raise ValueError(f"No step named {name!r} is in doubt in run {run.id!r}. {advice}")
