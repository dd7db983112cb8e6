"""A cached state loads as a fresh one does, and its deltas rebuild the full encoding."""

import dataclasses
import enum
import gc
import random
import tracemalloc
from collections import deque
from datetime import UTC, datetime, timedelta, timezone
from typing import Any

import pytest
from pydantic import BaseModel, ConfigDict, Field, PrivateAttr, field_validator, model_validator

from raybus import State, llm
from raybus.actors.errors import InvalidValue
from raybus.actors.protocol.state_deltas import apply_deltas, encode_delta
from raybus.actors.serialization import cached_state, change_detection, dump_state, load_state
from raybus.actors.serialization.cached_state import CachedState
from raybus.actors.serialization.state_layout import get_layout
from tests.support.state_edits import Archive, Note, describe_value, edit_randomly, make_note


@pytest.fixture(autouse=True)
def track_items_of_small_states(monkeypatch):
    monkeypatch.setattr(cached_state, "MIN_INCREMENTAL_BYTES", 0)


def run_turn(cached, edit):
    """Run one turn on `cached`, check it against a fresh load and a full encode, and return its delta."""
    before, state = cached.encode(), cached.load()
    fresh_state, unknown_fields = load_state(type(state), before or None)
    assert describe_value(state) == describe_value(fresh_state)
    edit(state)
    edit(fresh_state)
    expected = dump_state(fresh_state, unknown_fields)
    delta = cached.update(state)
    del state
    cached.check_isolation()
    assert cached.encode() == expected and len(cached) == len(expected)
    assert (before if delta is None else apply_deltas(before, [delta])) == expected
    assert (delta is None) == (before == expected)
    return delta


def create_warm_cache(state):
    cached = CachedState(get_layout(type(state)), dump_state(state, None))
    for _ in range(2):
        cached.update(cached.load())
    return cached


def create_archive(count=5):
    generator = random.Random(0)
    return Archive(notes=[make_note(generator) for _ in range(count)])


@pytest.mark.parametrize(("seed", "min_incremental_bytes"), [(0, 0), (1, 0), (2, 0), (3, 2000), (4, 2**20)])
def test_deltas_rebuild_full_encoding_after_random_edits(seed, min_incremental_bytes, monkeypatch):
    monkeypatch.setattr(cached_state, "MIN_INCREMENTAL_BYTES", min_incremental_bytes)
    cached, deltas, versions = CachedState(get_layout(Archive), b""), [], []
    for turn in range(40):
        delta = run_turn(cached, lambda state, turn=turn: edit_randomly(state, random.Random(f"{seed}/{turn}")))
        deltas += [delta] if delta else []
        versions.append((len(deltas), cached.encode()))
        uncached = CachedState(get_layout(Archive), b"")
        uncached.update(load_state(Archive, cached.encode())[0])
        assert uncached.compute_checksum() == cached.compute_checksum()
    for count, expected in versions:
        assert apply_deltas(b"", deltas[:count]) == expected


def swap_field_values(state):
    note = state.notes[1]
    values = list(note.__dict__.values())
    names = ["author", "text", *list(note.__dict__)[2:]]
    note.__dict__.clear()
    note.__dict__.update(zip(names, values, strict=True))


@pytest.mark.parametrize(
    "edit",
    [
        lambda state: state.notes[1].data.update(flag=True),
        lambda state: state.notes[1].data.update(other=state.notes[1].data.pop("flag")),
        lambda state: state.notes[1].grid[1].append(state.notes[1].grid[0].pop()),
        lambda state: state.notes[1].grid[0].insert(0, state.notes[1].grid[1].pop()),
        lambda state: setattr(state.notes[1], "time", state.notes[1].time.astimezone(timezone(timedelta(hours=2)))),
        lambda state: setattr(state.notes[1], "author", state.notes[1].author),
        swap_field_values,
    ],
)
def test_subtle_in_place_change_is_detected(edit):
    archive = create_archive()
    archive.notes[1] = Note(text="a", data={"flag": 1}, grid=[[1, 1], [1]], time=datetime(2030, 1, 1, tzinfo=UTC))
    assert run_turn(create_warm_cache(archive), edit) is not None


class Point(BaseModel):
    x: int
    y: int


class MovedPoint(Point):
    pass


@dataclasses.dataclass
class Pair:
    x: int
    y: int


class Plot(State):
    points: list[Point] = []
    pairs: list[Pair] = []


def swap_dicts(first, second):
    first_dict, second_dict = first.__dict__, second.__dict__
    object.__setattr__(first, "__dict__", second_dict)
    object.__setattr__(second, "__dict__", first_dict)


def assign_in_specialized_loop(item):
    """CPython specializes a repeated assignment, which then writes to the `__dict__` by another path."""
    for target in [*(Pair(0, 0) for _ in range(200)), item]:
        vars(target)
        target.x = -1


@pytest.mark.parametrize("has_dict_versions", [change_detection._HAS_DICT_VERSIONS, False])
@pytest.mark.parametrize(
    "edit",
    [
        lambda state: setattr(state.points[50], "x", -1),
        lambda state: object.__setattr__(state.points[50], "x", -1),
        lambda state: state.points[-1].__dict__.update(x=-1),
        lambda state: setattr(state.points[0], "__dict__", {"x": -1, "y": -1}),
        lambda state: swap_dicts(state.points[10], state.points[11]),
        lambda state: assign_in_specialized_loop(state.pairs[50]),
    ],
)
def test_change_that_bypasses_pydantic_is_detected_in_long_list(edit, has_dict_versions, monkeypatch):
    monkeypatch.setattr(change_detection, "_HAS_DICT_VERSIONS", has_dict_versions)
    plot = Plot(points=[Point(x=x, y=0) for x in range(100)], pairs=[Pair(x, 0) for x in range(100)])
    assert run_turn(create_warm_cache(plot), edit) is not None


def test_changed_class_and_retained_dict_are_detected_in_long_list():
    cached = create_warm_cache(Plot(points=[Point(x=x, y=0) for x in range(100)]))
    state = cached.load()
    retained = state.points[70].__dict__
    cached.update(state)
    del state
    cached.check_isolation()
    retained["x"] = -1
    state = cached.load()
    assert state.points[70].x == 70
    state.points[50].__class__ = MovedPoint
    with pytest.raises(InvalidValue, match=r"points\[50\]"):
        cached.update(state)


@pytest.mark.parametrize(
    "retain",
    [
        lambda state: state,
        lambda state: state.notes,
        lambda state: state.notes[1],
        lambda state: state.notes[1].__dict__,
        lambda state: state.notes[1].grid[0],
        lambda state: state.notes[1].model_fields_set,
    ],
)
def test_retained_reference_is_isolated_from_later_turns(retain):
    archive = create_archive()
    archive.notes[1].grid = [[1]]
    cached = create_warm_cache(archive)
    state = cached.load()
    retained = retain(state)
    cached.update(state)
    del state
    cached.check_isolation()
    description = describe_value(retained)

    def edit(state):
        state.notes[1].grid[0].append(2)
        state.notes[1].author = "changed"

    run_turn(cached, edit)
    assert describe_value(retained) == description


def test_change_between_turns_through_released_reference_is_discarded():
    cached = create_warm_cache(create_archive())
    state = cached.load()
    cached.update(state)
    cached.check_isolation()
    state.notes[2].text = "late"
    del state
    assert run_turn(cached, lambda state: None) is None


class Chat(State):
    turn_count: int = 0
    history: llm.History = llm.History()
    notes: list[Note] = []


def test_append_decodes_and_encodes_only_new_items(monkeypatch):
    history = llm.History(entries=[f"{index} {'word ' * 200}" for index in range(100)])
    cached = create_warm_cache(Chat(history=history, notes=create_archive(100).notes))
    sizes = []

    def measure_load(state_type, data):
        sizes.append(len(data))
        return load_state(state_type, data)

    def measure_dump(state, unknown_fields):
        sizes.append(len(data := dump_state(state, unknown_fields)))
        return data

    def append(state):
        state.turn_count += 1
        state.history.entries = [*state.history.entries, "new entry"]
        state.notes.append(Note(text="new note"))

    monkeypatch.setattr(cached_state, "load_state", measure_load)
    monkeypatch.setattr(cached_state, "dump_state", measure_dump)
    for _ in range(5):
        assert len(encode_delta(run_turn(cached, append))) < 500
    assert len(sizes) == 10 and max(sizes) < 500 < 100_000 < len(cached)


class Line(BaseModel):
    text: str
    scores: list[int]


class Window(State):
    lines: list[Line] = []
    notes: list[Note] = []
    by_key: dict[str, Note] = {}
    numbers: list[int] = []
    counts: dict[str, int] = {}


def edit_window(state, generator):
    """Append to each collection, trim it at either end or after its first item, and modify an item."""
    for _ in range(generator.randrange(4)):
        key = str(generator.randrange(20))
        state.lines.append(Line(text=key, scores=[]))
        state.notes.append(make_note(generator))
        state.numbers.append(generator.randrange(3))
        state.by_key[key], state.counts[key] = make_note(generator), generator.randrange(3)
    indexes = generator.choice((slice(0), slice(0), slice(1), slice(2), slice(-1, None), slice(1, 2)))
    del state.lines[indexes], state.notes[indexes], state.numbers[indexes]
    for key in list(state.by_key)[indexes]:
        del state.by_key[key], state.counts[key]
    if state.lines and generator.random() < 0.3:
        generator.choice(state.lines).scores.append(1)
        generator.choice(state.notes).author = "editor"


@pytest.mark.parametrize("seed", range(2))
def test_deltas_rebuild_full_encoding_of_sliding_windows(seed):
    cached = create_warm_cache(Window())
    for turn in range(30):
        run_turn(cached, lambda state, turn=turn: edit_window(state, random.Random(f"{seed}/{turn}")))


def test_sliding_window_scans_items_once_and_keeps_constant_memory(monkeypatch):
    def slide(state):
        state.lines.append(Line(text="x" * 200, scores=[1]))
        del state.lines[0]

    def record_scan(*containers):
        scanned_counts.append(len(containers))
        return gc.get_referents(*containers)

    cached, scanned_counts = create_warm_cache(Window(lines=[Line(text="x" * 200, scores=[1])] * 100)), []
    run_turn(cached, slide)
    memory_bytes = cached.memory_bytes
    monkeypatch.setattr(change_detection, "get_referents", record_scan)
    for _ in range(5):
        run_turn(cached, slide)
    assert sum(count > 100 for count in scanned_counts) == 5
    assert cached.memory_bytes == memory_bytes


def test_interpreter_supports_change_detection():
    assert change_detection.IS_SUPPORTED


@pytest.mark.parametrize(
    ("name", "replacement"),
    [
        ("record_words", lambda addresses: b""),
        ("get_referents", lambda *values: []),
        ("_ITEMS_OFFSET", 0),
        pytest.param("_DICT_VERSION_OFFSET", 8, marks=pytest.mark.skipif("sys.version_info >= (3, 14)")),
    ],
)
def test_interpreter_that_violates_an_assumption_is_recognized(name, replacement, monkeypatch):
    monkeypatch.setattr(change_detection, name, replacement)
    assert not change_detection._verify_interpreter()


def test_unsupported_interpreter_misses_no_change(monkeypatch):
    monkeypatch.setattr(cached_state, "IS_SUPPORTED", False)
    monkeypatch.setattr(change_detection, "get_referents", lambda *values: [])
    cached = create_warm_cache(create_archive())
    assert run_turn(cached, lambda state: setattr(state.notes[1], "text", "changed")) is not None


@pytest.mark.parametrize(("item_count", "text_length"), [(20, 2000), (200, 10)])
def test_memory_estimate_covers_allocated_memory(item_count, text_length):
    lines = [Line(text=f"{index:{text_length}}", scores=[index]) for index in range(item_count)]
    state = Window(lines=lines, by_key={line.text[-5:]: Note(text=line.text) for line in lines})
    create_warm_cache(state)  # Builds the codec.
    tracemalloc.start()
    try:
        cached = create_warm_cache(state)
        gc.collect()
        allocated_bytes = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert 0.9 * allocated_bytes < cached.memory_bytes < 2 * allocated_bytes


def test_delta_without_item_tracking_covers_separate_changes(monkeypatch):
    def edit(state):
        state.turn_count += 1
        del state.history.entries[0]
        state.history.entries.append("new entry")

    monkeypatch.setattr(cached_state, "MIN_INCREMENTAL_BYTES", 2**20)
    history = llm.History(entries=[random.Random(index).randbytes(200).hex() for index in range(50)])
    assert len(encode_delta(run_turn(create_warm_cache(Chat(history=history)), edit))) < 400


def test_validators_run_on_every_load_and_see_whole_state():
    seen = []

    class Entry(BaseModel):
        text: str

        @field_validator("text")
        @classmethod
        def record_text(cls, text):
            seen.append(text)
            return text

    class ItemValidated(State):
        entries: list[Entry] = []

    class RootValidated(State):
        entries: list[str] = []

        @model_validator(mode="after")
        def record_entries(self):
            seen.extend(self.entries)
            return self

    class SiblingValidated(State):
        entries: list[str] = []
        total: int = 0

        @field_validator("total")
        @classmethod
        def record_entries(cls, total, info):
            seen.extend(info.data["entries"])
            return total

    class PostInit(State):
        entries: list[str] = []

        def model_post_init(self, context):
            seen.extend(self.entries)

    for state in (
        ItemValidated(entries=[Entry(text="a"), Entry(text="b")]),
        *(state_type(entries=["a", "b"]) for state_type in (RootValidated, SiblingValidated, PostInit)),
    ):
        cached = create_warm_cache(state)
        seen.clear()
        cached.load()
        assert seen == ["a", "b"]


class Color(enum.Enum):
    RED = "red"


@dataclasses.dataclass(slots=True)
class Slotted:
    values: list[int]


class Open(BaseModel):
    model_config = ConfigDict(extra="allow")


class Unusual(State):
    bounded: list[int] = Field([], max_length=3)
    slotted: list[Slotted] = []
    opened: list[Open] = []
    queues: list[deque[int]] = []
    colors: list[tuple[Color, list[float]]] = []
    mapping: dict = {}
    anything: list[Any] = []
    _scratch: list[int] = PrivateAttr(default_factory=list)


@pytest.mark.parametrize(
    "edit",
    [
        lambda state: state.slotted[0].values.append(1),
        lambda state: setattr(state.slotted[0], "values", [sum(state.slotted[0].values) + 1]),
        lambda state: setattr(state.opened[0], f"extra_{len(state.opened[0].model_extra)}", [1]),
        lambda state: state.queues[0].append(1),
        lambda state: state.colors[0][1].append(float("nan")),
        lambda state: state.mapping.update({f"key{len(state.mapping)}": (1, 2)}),
        lambda state: state.anything.append(Note(text="loaded as a dict")),
    ],
)
def test_unusual_values_behave_as_without_cache(edit):
    state = Unusual(slotted=[Slotted([])], opened=[Open()], queues=[deque()], colors=[(Color.RED, [])])
    cached = create_warm_cache(state)
    for _ in range(3):
        assert run_turn(cached, edit) is not None


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda state: state.bounded.extend([3, 4]), "at most 3 items"),
        (lambda state: state.slotted.append("text"), r"slotted\[2\]"),
        (lambda state: state._scratch.append(1), "private attribute"),
    ],
)
def test_invalid_change_is_rejected_with_its_path(edit, message):
    cached = create_warm_cache(Unusual(bounded=[1, 2], slotted=[Slotted([]), Slotted([])]))
    state = cached.load()
    edit(state)
    with pytest.raises(InvalidValue, match=message):
        cached.update(state)


def test_state_from_other_class_version_keeps_unknown_fields_and_new_defaults():
    class Entry(BaseModel):
        text: str
        token: float = Field(default_factory=random.random)

    class Entries(State):
        entries: list[Entry] = []

    cached = CachedState(get_layout(Entries), b'{"entries":[{"text":"a"}]}')
    cached.update(state := cached.load())
    assert load_state(Entries, cached.encode())[0].entries[0].token == state.entries[0].token

    cached = CachedState(get_layout(Entries), b'{"entries":[{"text":"a","token":0.5,"newer":7}]}')
    for _ in range(3):
        run_turn(cached, lambda state: state.entries.insert(0, Entry(text="b", token=1.0)))
    assert cached.encode().endswith(b'"newer":7}]}')
