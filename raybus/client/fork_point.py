"""Selects what a fork takes from the records of its source. This module does no I/O."""

from collections.abc import Iterator

from msgspec.structs import replace

from raybus.actors.errors import InvalidArgument, NotFound
from raybus.actors.protocol import records
from raybus.actors.protocol.addresses import (
    OUTBOX_ADDRESS,
    format_event_id,
    format_handler_address,
    parse_handler_address,
)
from raybus.actors.protocol.forks import ForkOrigin, KeyInputs, ReusedAsk, SourceTurn, compute_input_checksum
from raybus.actors.protocol.plan import Plan
from raybus.actors.protocol.step_records import FINISHED, KEY_READ, ONCE, decode_step_record, encode_step_record
from raybus.actors.protocol.wire import GetPastStates
from raybus.actors.topics import matches_pattern
from raybus.reports.run_index import RunIndex, StepEntry

_BRANCH_ID_SHIFT = 2**40
"""Subtracted from the ids in a copied branch, which keeps their order and separates them from the fork's own."""


class ForkPoint:
    """The event `event_id` of the run in `index` and, unless it is `None`, the step `step_id` of one of its turns.

    Raises `NotFound` if either is unknown, and `InvalidArgument` if `plan` has no handler for the event.
    """

    def __init__(self, index: RunIndex, plan: Plan, event_id: str, step_id: str | None) -> None:
        self._index = index
        self._handlers = {
            format_handler_address(agent.name, handler.name, is_observer=handler.observe): handler
            for agent, handler in plan.iter_handlers()
        }
        self.event = self._find_event(event_id)
        self._step = None if step_id is None else self._find_step(step_id)
        self._earlier_steps = self._list_earlier_steps()
        self._event_ids = self._find_caused_events()
        self._delivery_ids = {
            delivery_id for delivery_id in index.inputs if self._is_caused(delivery_id, self._event_ids)
        }

    def _find_event(self, event_id: str) -> records.Envelope:
        run_id = self._index.row.id
        events = (event for record in self._index.records for event in records.get_published_events(record))
        event = next(
            (event for event in events if event_id in (format_event_id(run_id, event.id), str(event.id))), None
        )
        if event is None:
            raise NotFound(f"Run {run_id!r} has no event {event_id!r:.80}. Pass the id of one of run.events().")
        patterns = [
            pattern for handler in self._handlers.values() if not handler.observe for pattern in handler.patterns
        ]
        if event.answers or not any(matches_pattern(pattern, event.topic) for pattern in patterns):
            raise InvalidArgument(
                f"No handler takes the event {event_id!r} ({event.topic}). Fork at the event of the turn that "
                "published it."
            )
        return event

    def _find_step(self, step_id: str) -> StepEntry:
        """Return the step that has the id `step_id`, or else the only one with that name."""
        steps = [step for step in self._index.steps if self._handles_event(step.delivery)]
        matches = [step for step in steps if step.id == step_id] or [
            *{(step.delivery, step.key): step for step in steps if step.record.name == step_id}.values()
        ]
        if len(matches) == 1:
            return matches[0]
        choices = ", ".join(f"{step.id!r} ({step.record.name})" for step in (matches or steps)[:20]) or "none"
        if matches:
            raise InvalidArgument(f"{len(matches)} steps have the name {step_id!r}. Pass one of the ids {choices}.")
        raise NotFound(f"The turn of that event has no step {step_id!r:.80}. Its steps: {choices}.")

    def _handles_event(self, delivery_id: int) -> bool:
        return any(self.event.id == (event.alias or event.id) for event in self._index.inputs[delivery_id])

    def _list_earlier_steps(self) -> set[StepEntry]:
        """Return the steps that its turn started before the forked step, except for those that enclose it."""
        if (step := self._step) is None:
            return set()
        rerun_keys, ancestor = {step.key}, step
        while ancestor.parent is not None:
            rerun_keys.add((ancestor := ancestor.parent).key)
        preceding = self._index.steps[: self._index.steps.index(step)]
        return {other for other in preceding if other.delivery == step.delivery and other.key not in rerun_keys}

    def _is_caused(self, delivery_id: int, event_ids: set[int]) -> bool:
        return any(event.id in event_ids for event in self._index.inputs[delivery_id])

    def _find_caused_events(self) -> set[int]:
        """Return the ids of the forked event and of the events that the fork may publish again."""
        reused_ask_ids = {step.question.id for step in self._earlier_steps if step.question and step.reply}
        event_ids = {self.event.id}
        for record in self._index.records:
            if isinstance(record, records.AttemptRecord):
                is_caused = self._is_caused(record.delivery, event_ids)
            elif isinstance(record, records.AskFailed):
                is_caused = record.scope in event_ids
            else:
                is_caused = isinstance(record, records.RunStatusChanged | records.RunLimitExceeded)
            if is_caused:
                event_ids.update(event.id for event in records.list_events(record) if event.id not in reused_ask_ids)
        return event_ids

    def build_event(self, event: records.Envelope) -> records.Envelope:
        """Return a copy of the source's `event` that refers to no other event. The broker routes it."""
        branch = tuple((fan_out_id - _BRANCH_ID_SHIFT, position) for fan_out_id, position in event.branch)
        return records.Envelope(
            1, event.topic, event.payload, (), 0, event.source, hop=event.hop, branch=branch,
            flags=event.flags & records.FLAG_UNVALIDATED, fallback_hop_limit=event.fallback_hop_limit,
        )  # fmt: skip

    def build_origin(self, *, allow_effects: bool) -> ForkOrigin:
        """Return the fork's description of its source."""
        index, earlier_origin = self._index, self._index.start_record.fork
        reply_topics = list(earlier_origin.reply_topics) if earlier_origin else []
        asks = {record.event.id: record for record in index.records if isinstance(record, records.AskStarted)}
        scope_id = self.event.scope
        while scope_id:
            reply_topics += asks[scope_id].replies
            scope_id = max(event.scope for event in index.inputs[asks[scope_id].delivery])
        return ForkOrigin(
            run=index.row.id,
            event=format_event_id(index.row.id, self.event.id),
            step=self._step.id if self._step else None,
            allow_effects=allow_effects,
            sessions=[index.row.session, *(earlier_origin.sessions if earlier_origin else ())],
            reply_topics=reply_topics,
            turns=list(self._iter_source_turns()),
        )

    def _iter_source_turns(self) -> Iterator[SourceTurn]:
        index = self._index
        steps_by_delivery: dict[int, dict[str, StepEntry]] = {}
        for step in index.steps:
            steps_by_delivery.setdefault(step.delivery, {})[step.key] = step
        completed_ids = {record.delivery for record in index.records if isinstance(record, records.DeliveryCompleted)}
        for delivery_id in sorted(self._delivery_ids):
            address, inputs = index.addresses[delivery_id], index.inputs[delivery_id]
            handler = self._handlers.get(address)
            if address == OUTBOX_ADDRESS or (handler is not None and handler.is_outbound):
                if delivery_id not in completed_ids:
                    continue
            elif handler is None or (handler.is_join and delivery_id not in index.join_ids):
                continue
            key_inputs = KeyInputs(
                index.row.session, index.row.id, [(event.alias or event.id, event.time) for event in inputs]
            )
            turn = SourceTurn(
                address=address,
                checksum=compute_input_checksum((event.topic, event.session, event.payload) for event in inputs),
                event=index.get_event_id(delivery_id),
                parent=max(event.parent if event.parent in self._event_ids else 0 for event in inputs),
                key_inputs=key_inputs,
            )
            if (earlier_turn := index.source_turns.get(delivery_id)) is not None:
                turn.key_inputs, turn.step_records = earlier_turn.key_inputs, _filter_once_records(earlier_turn)
                turn.keyed_steps = dict(earlier_turn.keyed_steps)
            for step in steps_by_delivery.get(delivery_id, {}).values():
                self._add_step(turn, step)
            yield turn
        if index.start_record.fork is not None:  # The effects of its own source that the source did not reach.
            matched_ids = set(map(id, index.source_turns.values()))
            for turn in index.start_record.fork.turns:
                if id(turn) not in matched_ids:
                    yield replace(turn, event=-2, parent=-2, step_records=_filter_once_records(turn), asks={})

    def _add_step(self, turn: SourceTurn, step: StepEntry) -> None:
        record, is_earlier = step.record, step in self._earlier_steps
        is_finished = (record.status == FINISHED or record.resolution is not None) and not step.is_discarded
        if step.question is not None:
            if is_earlier and (reply := step.reply) is not None:
                flags = reply.flags & records.FLAG_UNVALIDATED
                turn.asks[step.key] = ReusedAsk(record.name, step.question.payload, reply.topic, reply.payload, flags)
        elif is_finished and (is_earlier or record.kind == ONCE):
            turn.step_records[step.key] = encode_step_record(replace(record, is_disputed=False))
        if record.kind != ONCE and record.key_use == KEY_READ and self._index.start_record.format > 1:
            turn.keyed_steps[step.key] = encode_step_record(replace(record, result=b"", outgoing_messages=[]))

    def list_join_inputs(self) -> list[records.Envelope]:
        """Return the inputs that other branches gave to the joins which the forked event fed, or failed to feed."""
        index = self._index
        unfired_ids = {
            delivery_id
            for delivery_id, address in index.addresses.items()
            if address in self._handlers and self._handlers[address].is_join and delivery_id not in index.join_ids
        }
        groups: list[tuple[records.Branch, tuple[int, ...]]] = []
        for record in index.records:
            if isinstance(record, records.JoinFired):
                unfired_ids.difference_update(record.parts)
                if record.delivery > self.event.id:
                    groups.append((record.branch, record.parts))
        groups += [(index.inputs[part_id][0].branch, (part_id,)) for part_id in unfired_ids]
        fed_addresses = {
            index.addresses[parts[0]] for _, parts in groups if self._delivery_ids.intersection(parts) - unfired_ids
        }
        part_ids: set[int] = set()
        for branch, parts in groups:
            address = index.addresses[parts[0]]
            if address in fed_addresses:
                is_selected = not self._delivery_ids.isdisjoint(parts)
            else:
                takes_all_branches = address in self._handlers and all(
                    parameter.many for parameter in self._handlers[address].inputs
                )
                is_selected = takes_all_branches or self.event.branch[: len(branch)] == branch
            part_ids.update(parts if is_selected else ())
        return [
            replace(self.build_event(index.inputs[part_id][0]), to=(index.addresses[part_id],))
            for part_id in sorted(part_ids - self._delivery_ids)
        ]

    def build_state_query(self) -> GetPastStates:
        """Return the query for the fork's states.

        An agent whose turn the fork repeats gets the input of the first such turn. Any other agent gets the state
        that it had when the forked event's turn ended.
        """
        index, offset = self._index, None
        committed_states: dict[str, bytes | None] = {}
        failed_states: dict[str, bytes | None] = {}
        may_have_state = set[str]()
        for outcome_offset, record in index.iter_outcomes():
            address = index.addresses[record.delivery]
            agent, is_commit = parse_handler_address(address).agent, isinstance(record, records.DeliveryCompleted)
            if offset is None and self._handles_event(record.delivery):
                offset = outcome_offset
            is_format_1_commit = is_commit and index.start_record.format == 1 and record.input_state is None
            if is_format_1_commit and address in self._handlers and self._handlers[address].stateful:
                is_first_turn = index.start_record.session is None and agent not in may_have_state
                state = b"" if is_first_turn else None
            elif (state := record.input_state) is None:
                continue
            may_have_state.add(agent)
            if record.delivery in self._delivery_ids:
                (committed_states if is_commit else failed_states).setdefault(agent, state)
        return GetPastStates(
            run=index.row.id,
            session=index.row.session,
            offset=len(index.records) - 1 if offset is None else offset,
            known_states=failed_states | committed_states,
        )


def _filter_once_records(turn: SourceTurn) -> dict[str, bytes]:
    return {key: value for key, value in turn.step_records.items() if decode_step_record(key, value).kind == ONCE}
