"""The rules for steps in a fork: a `once` returns the source's record, and any other is blocked."""

from raybus.actors.errors import EffectBlocked
from raybus.actors.protocol.forks import SourceEffect
from raybus.actors.protocol.step_records import get_effect_identity
from raybus.actors.protocol.wire import FindSourceEffect, ForkedTurn
from raybus.actors.replica.runtime.matching import Call, RecordMatcher, get_group
from raybus.actors.replica.turn import Turn


def claim_moved_once(fork: ForkedTurn, matcher: RecordMatcher, call: Call) -> None:
    """Give a `once` without a record that of an equal call which the source made inside another step."""
    identity = call.group.removeprefix(call.record.parent)
    for key in sorted(fork.reused_keys):
        if get_group(key).removeprefix(matcher.records[key].parent) == identity and not matcher.is_claimed(key):
            matcher.claim(call, key)
            return


async def find_source_effect(turn: Turn, call: Call) -> SourceEffect | None:
    """Return the source's effect that equals `call`, unless it is a `once` of the paired turn."""
    request = FindSourceEffect(turn.request.lease, 0, *get_effect_identity(call.key, call.record))
    return (await turn.call(request)).source_effect


def make_blocked_error(name: str) -> EffectBlocked:
    """Return the error for the `once` step `name`."""
    return EffectBlocked(
        f"This fork does not start the once step {name!r}, because its source did not finish that step with these "
        "arguments. To let it take effect, fork again with allow_effects=True."
    )
