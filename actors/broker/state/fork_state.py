"""Which turn of its source each turn of a fork repeats."""

from collections import deque
from functools import cached_property

from raybus.actors.protocol.forks import ForkOrigin, SourceEffect, SourceTurn
from raybus.actors.protocol.step_records import ONCE, decode_step_record, get_effect_identity

MATCH_LEVEL_COUNT = 4
EXACT_LEVEL_COUNT = 2
"""At the first levels, the two turns have equal messages."""


def list_match_keys(address: str, checksum: int, parent: int | None) -> list[tuple[object, ...]]:
    """Return the key of a turn at each match level, from the strongest. A reworded message keeps its `parent`."""
    return [(address, checksum, parent), (address, checksum, not parent), (address, parent), (address,)]


class ForkState:
    """The matches of a fork that has `origin`. They follow from its `SourceTurnsMatched` records."""

    def __init__(self, origin: ForkOrigin) -> None:
        self.origin = origin
        self.source_turns: dict[int, SourceTurn | None] = {}
        """By delivery id. `None` if the source has no such turn."""
        self.source_events: dict[int, int] = {0: 0}
        """The source's id for each event that a matched turn handles."""
        self._matches: dict[int, tuple[int | None, int]] = {}
        """By delivery id, the index of its turn in `origin.turns` and the level of the match."""
        self._levels_by_index: dict[int, int] = {}
        """The level at which each of `origin.turns` has been matched."""

    def add_match(self, delivery_id: int, event_id: int, index: int | None, level: int) -> None:
        """Register that a delivery repeats the turn at `index` of `origin.turns`."""
        turn = self.source_turns[delivery_id] = None if index is None else self.origin.turns[index]
        self._matches[delivery_id] = index, level
        if index is not None and turn is not None:
            self._levels_by_index[index] = level
            self.source_events[event_id] = turn.event

    def take_candidate(self, level: int, key: tuple[object, ...]) -> int | None:
        """Reserve the first unmatched turn that has `key` at `level`, and return its index.

        An equal message also gets a turn that a changed message has taken, so that its effect does not repeat.
        """
        candidates = self._candidates.get((level, key))
        while candidates:
            earlier_level = self._levels_by_index.get(index := candidates.popleft())
            if earlier_level is None or level < EXACT_LEVEL_COUNT <= earlier_level:
                self._levels_by_index[index] = level
                return index
        return None

    def has_effects(self, address: str) -> bool:
        return address in self._effects

    def find_effect(self, delivery_id: int, address: str, key: str, variant: str) -> SourceEffect | None:
        """Return the source's effect for a call of that delivery, or `None` if its paired turn determines the call.

        Reworded messages can be paired in the wrong order. So if the paired turn has no equal effect, the result is the
        only equal one of the handler at `address`, unless an equal message repeats that effect's turn.
        """
        by_variant, (paired_index, level) = self._effects.get(address, {}).get(key, {}), self._matches[delivery_id]
        # The captured objects decide only where they distinguish the source's own calls.
        effects = by_variant.get(variant, {}) if len(by_variant) > 1 else next(iter(by_variant.values()), {})
        if paired_index in effects:
            return None if effects[paired_index].step_record else effects[paired_index]
        if effects:
            index, effect = next(iter(effects.items()))
            is_unique = all(other.has_same_key(effect) for other in effects.values())
            is_repeated = self._levels_by_index.get(index, EXACT_LEVEL_COUNT) < EXACT_LEVEL_COUNT
            return effect if is_unique and not is_repeated else None
        if by_variant and paired_index is not None and level >= EXACT_LEVEL_COUNT:
            return SourceEffect(self.origin.turns[paired_index].key_inputs, f"{key} {variant}/")
        return None

    @cached_property
    def _effects(self) -> dict[str, dict[str, dict[str, dict[int, SourceEffect]]]]:
        """By handler address, the two parts of `get_effect_identity`, and the index of the turn."""
        effects: dict[str, dict[str, dict[str, dict[int, SourceEffect]]]] = {}
        for index, turn in enumerate(self.origin.turns):
            for key, value in (turn.step_records | turn.keyed_steps).items():
                record = decode_step_record(key, value)
                if record.kind == ONCE or key in turn.keyed_steps:
                    source = record.key_source or SourceEffect(turn.key_inputs, f"{key}/")
                    effect = SourceEffect(source.key_inputs, source.key_path, value if record.kind == ONCE else b"")
                    own_key, variant = get_effect_identity(key, record)
                    effects.setdefault(turn.address, {}).setdefault(own_key, {}).setdefault(variant, {})[index] = effect
        return effects

    @cached_property
    def _candidates(self) -> dict[tuple[int, tuple[object, ...]], deque[int]]:
        candidates: dict[tuple[int, tuple[object, ...]], deque[int]] = {}
        for index, turn in enumerate(self.origin.turns):
            for level, key in enumerate(list_match_keys(turn.address, turn.checksum, turn.parent)):
                candidates.setdefault((level, key), deque()).append(index)
        return candidates
