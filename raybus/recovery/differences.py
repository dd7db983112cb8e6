"""Describes what differed between the attempts of a turn."""

from collections.abc import Iterator, Mapping

from raybus.actors.serialization import load_untyped
from raybus.recovery.operations import Call, OperationLog, TurnHistory

_MAX_VALUE_LENGTH = 80


def describe_differences(log: OperationLog, baseline: OperationLog) -> Iterator[str]:
    """Yield a sentence for each step or ask in `log` that differed between attempts, and each differing state.

    A replayed step sends nothing to the broker, so a changed step and the next iteration of a loop look alike.
    `baseline`, the execution without a crash, tells them apart: only a changed step adds to the count of calls.
    """
    baseline_turns = {(turn.agent, turn.handler, turn.index): turn for turn in baseline.turns.values()}
    for turn in log.turns.values():
        if baseline_turn := baseline_turns.get((turn.agent, turn.handler, turn.index)):
            yield from _describe_changed_calls(turn, baseline_turn)
            yield from _describe_changed_state(turn, baseline_turn)


def _describe_changed_state(turn: TurnHistory, baseline_turn: TurnHistory) -> Iterator[str]:
    if turn.attempt_count == 1 or turn.state is None or baseline_turn.state is None:
        return
    expected, actual = _decode_fields(baseline_turn.state), _decode_fields(turn.state)
    if actual != expected:
        changes = _compare_values(expected, actual)
        advice = " A replayed step does not run, so change State outside steps." if turn.calls else ""
        yield f"The state after {turn} differs from the state without a crash: {changes}.{advice}"


def _describe_changed_calls(turn: TurnHistory, baseline_turn: TurnHistory) -> Iterator[str]:
    calls, baseline_calls = list(turn.calls.values()), list(baseline_turn.calls.values())
    for kind, name in dict.fromkeys((call.kind, call.name) for call in calls):
        same_kind = [call for call in calls if call.kind == kind]
        same_name = [call for call in same_kind if call.name == name]
        baseline_names = [call.name for call in baseline_calls if call.kind == kind]
        if len(same_name) <= baseline_names.count(name):
            continue
        first_call = same_name[0]
        if later_call := next((call for call in same_name if call.attempt_index > first_call.attempt_index), None):
            yield f"The {kind} {name!r} in {turn} differed between attempts: {_compare_calls(first_call, later_call)}."
        elif len(same_kind) > len(baseline_names) and first_call.attempt_index > same_kind[0].attempt_index:
            yield f"The {kind} {name!r} in {turn} was called only by a later attempt. Does its name vary?"


def _compare_calls(first_call: Call, later_call: Call) -> str:
    first, later = first_call.arguments, later_call.arguments
    if isinstance(first, bytes) or isinstance(later, bytes):
        return _compare_values(_decode_fields(first), _decode_fields(later))
    return f"{', '.join(_list_changed_keys(first, later)) or 'an argument or a captured value'} changed"


def _decode_fields(payload: object) -> Mapping[str, object]:
    fields = load_untyped(payload) if isinstance(payload, bytes) and payload else {}
    return fields if isinstance(fields, dict) else {"value": fields}


def _list_changed_keys(first: Mapping[str, object], later: Mapping[str, object]) -> list[str]:
    return [key for key in {**first, **later} if first.get(key) != later.get(key)]


def _compare_values(first: Mapping[str, object], later: Mapping[str, object]) -> str:
    def format_value(fields: Mapping[str, object], key: str) -> str:
        return repr(fields[key])[:_MAX_VALUE_LENGTH] if key in fields else "the default"

    changes = [
        f"field {key!r} was {format_value(first, key)}, then {format_value(later, key)}"
        for key in _list_changed_keys(first, later)
    ]
    return "; ".join(changes) or "its encoding or its reply types changed"
