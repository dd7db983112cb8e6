import json
import pickle
import sqlite3
import subprocess
import sys
from collections import OrderedDict, deque
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta, tzinfo
from decimal import Decimal
from enum import Enum, StrEnum
from functools import cached_property, reduce
from math import inf, nan
from operator import getitem
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple
from uuid import UUID
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    HttpUrl,
    RootModel,
    SecretStr,
    computed_field,
    create_model,
    model_validator,
)
from ray import cloudpickle
from typing_extensions import TypedDict

from raybus.actors.errors import InvalidValue
from raybus.actors.messages import Message, State
from raybus.actors.serialization import (
    compute_fingerprint,
    dump_state,
    dump_untyped,
    get_codec,
    load_state,
    load_untyped,
)

BERLIN = ZoneInfo("Europe/Berlin")
NOON = datetime(2030, 7, 1, 12, tzinfo=BERLIN)


class Color(StrEnum):
    RED = "red"


class Size(Enum):
    BIG = 1


class Animal(BaseModel, frozen=True):
    name: str = ""


class Dog(Animal):
    pass


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"


class Cow(BaseModel):
    kind: Literal["cow"] = "cow"


class Reading(BaseModel):
    level: float = 0
    raw: bytes = b""
    note: Any = None


class Aliased(BaseModel):
    user_name: str = Field("", alias="userName")

    @computed_field
    def upper_case_name(self) -> str:
        return self.user_name.upper()

    @cached_property
    def length(self):
        return len(self.user_name)


class AliasReader(BaseModel):
    sender: str = Field(alias="from")

    @model_validator(mode="before")
    @classmethod
    def lower_sender(cls, data):
        return data | {"from": data["from"].lower()}


class Strict(BaseModel, strict=True):
    at: datetime
    raw: bytes
    pair: tuple[int, int]


class WithExtras(BaseModel, extra="allow"):
    pass


class Encoded(BaseModel):
    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")
    raw: bytes


class WithUnstoredAttributes(BaseModel):
    excluded: int = Field(0, exclude=True)
    _private: int = 0


class Tree(BaseModel):
    children: list["Tree"] = []


@dataclass
class Point:
    x: float
    tag: Any = None


class Pair(NamedTuple):
    left: int
    right: Any


class Row(TypedDict):
    id: int


class SummerTime(tzinfo):
    def utcoffset(self, when):
        return when and timedelta(hours=2)


def build_state(annotation, value):
    """Return a state whose field was assigned without validation, as in a handler."""
    state = create_model("Container", __base__=State, field=(annotation, None))()
    state.field = value
    return state


def set_attributes(value, **attributes):
    for name, item in attributes.items():
        setattr(value, name, item)
    return value


def build_nested(depth, wrap=lambda inner: [inner], leaf=None):
    for _ in range(depth):
        leaf = wrap(leaf)
    return leaf


def build_cyclic_tree():
    tree = Tree()
    tree.children += [tree, tree]
    return tree


ROUND_TRIP_CASES = [
    (str, "नमस्ते 🌍 \0"),
    (int, 10**700),
    (float, nan),
    (bytes, b"\xff\0"),
    (bytes, b"text"),
    (Decimal, Decimal("1.10")),
    (datetime, NOON),
    (datetime, datetime(2030, 10, 27, 2, 30, fold=1, tzinfo=BERLIN)),
    (datetime, datetime(2030, 3, 31, 2, 30, tzinfo=BERLIN)),
    (datetime, datetime(1800, 1, 1, tzinfo=BERLIN)),
    (dict[datetime, int], {NOON: 1}),
    (datetime | date, date(2030, 1, 1)),
    (str | datetime, "2030-01-01T00:00:00"),
    (int | datetime, NOON),
    (int | bytes, b"\xff"),
    (int | set[int], {1}),
    (float | int, 1),
    (Reading | list[datetime] | str, [NOON]),
    (Reading | list[datetime] | str, Reading(level=inf)),
    (timedelta, timedelta(days=-1, microseconds=1)),
    (set[tuple[int, str]], {(1, "a")}),
    (frozenset[float], frozenset({-inf})),
    (set[Animal], {Animal(name="a")}),
    (dict[int, Color], {1: Color.RED}),
    (dict[Color, Size], {Color.RED: Size.BIG}),
    (dict[Size, int], {Size.BIG: 1}),
    (dict[Literal[1, 2], int], {2: 1}),
    (dict[tuple[int, int], int], {(1, 2): 1}),
    (dict[tuple[str, Size, tuple[date, ...]], Size], {("a,b", Size.BIG, (date(2030, 1, 1),)): Size.BIG}),
    (dict[frozenset[str], int], {frozenset({"a"}): 1}),
    (dict[Pair, int], {Pair(1, "a"): 1}),
    (dict[Animal, Animal], {Animal(name="a"): Animal(name="b")}),
    (Iterable[int], [1]),
    (AliasReader, AliasReader(**{"from": "ANN"})),
    (deque[Reading], deque([Reading(level=inf, raw=b"\x80")])),
    (OrderedDict[str, int], OrderedDict(b=1, a=2)),
    (tuple[UUID, Path, HttpUrl], (UUID(int=1), Path("/a"), HttpUrl("https://example.com/"))),
    (Annotated[Cat | Cow, Field(discriminator="kind")], Cow()),
    (list[Cat | Cow], [Cow(), Cat()]),
    (Aliased, Aliased(userName="x")),
    (Strict, Strict(at=NOON, raw=b"\xff", pair=(1, 2))),
    (WithExtras, WithExtras(more=[inf])),
    (Encoded, Encoded(raw=b"\xff")),
    (WithUnstoredAttributes, WithUnstoredAttributes()),
    (Point, Point(inf)),
    (Pair, Pair(1, "a")),
    (Row, {"id": 1}),
    (RootModel[list[bytes]], RootModel[list[bytes]]([b"\xff"])),
    (Tree, build_nested(50, lambda tree: Tree(children=[tree]), Tree())),
    (Annotated[str, AfterValidator(str.strip)], "a"),
    (Any, {"a": [nan, None]}),
    (None, None),
]


@pytest.mark.parametrize(("annotation", "value"), ROUND_TRIP_CASES)
def test_value_round_trips_with_its_type(annotation, value):
    state = build_state(annotation, value)
    for value_type, original in ((annotation, value), (type(state), state)):
        data = get_codec(value_type).dump(original)
        assert repr(get_codec(value_type).load(data)) == repr(original)
        assert repr(get_codec(value_type).load_strict(dump_untyped(load_untyped(data)))) == repr(original)


@pytest.mark.parametrize(
    ("annotation", "value", "expected_error"),
    [
        (list[Animal], [Animal(), Dog()], r"\[1\]: this Dog would be loaded as Animal"),
        (Animal | Dog, Dog(), ": this Dog"),
        (Animal, {"name": "x"}, ": this dict"),
        (Iterable[int], (1,), ": this tuple"),
        (SecretStr, SecretStr("hunter2"), ": a secret"),
        (Any, {"key": SecretStr("hunter2")}, r"\.key: .*secret"),
        (Any, [object()], r"\[0\]: this object"),
        (str | bytes, b"a", ": this bytes"),
        (str | Color, Color.RED, ": this Color"),
        (list[int] | set[int], {1}, ": this set"),
        (dict[int | str, int], {1: 1}, r"\[1\]: this int"),
        (tuple[Color | str, Any], (Color.RED, 1), r"\[0\]"),
        (int, "1", ": this str"),
        (int, True, ": this bool"),
        (int, None, ": Input should be a valid integer"),
        (float, 2**53 + 1, ": it would be loaded changed"),
        pytest.param(int, 10**5000, ": this int", id="huge"),
        (list[str], ["a", 1], r"\[1\]"),
        (Annotated[list[int], Field(max_length=1)], [1, 2], ": List should have at most 1"),
        (Annotated[str, Field(pattern="^a")], "b", ": String should match"),
        (Annotated[float, Field(allow_inf_nan=False)], inf, ": Input should be a finite"),
        (Literal["a"], "b", ": Input should be 'a'"),
        (Annotated[int, AfterValidator(lambda n: n + 1)], 1, ": it would be loaded changed"),
        (list[str], ["\ud800"], r"\[0\]: this str"),
        (datetime, datetime(2030, 1, 1, tzinfo=SummerTime()), ": its time zone"),
        (WithUnstoredAttributes, WithUnstoredAttributes(excluded=1), r"\.excluded"),
        (WithUnstoredAttributes, set_attributes(WithUnstoredAttributes(), _private=1), r"\._private"),
        (Any, build_nested(300), ".*nested more than"),
        pytest.param(Tree, build_cyclic_tree(), ".*contains itself", id="cycle"),
    ],
)
def test_lossy_value_is_rejected_with_its_field_path(annotation, value, expected_error):
    with pytest.raises(InvalidValue, match=r"^Container\.field" + expected_error) as caught:
        dump_state(build_state(annotation, value), None)
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize("annotation", [Iterable[int], list[int], set[int], Any])
def test_iterator_is_rejected_unconsumed(annotation):
    numbers = iter([1, 2])
    with pytest.raises(InvalidValue, match="field: an iterator"):
        dump_state(build_state(annotation, numbers), None)
    assert list(numbers) == [1, 2]


def test_assigned_string_that_config_would_strip_is_rejected():
    class Stripped(State, str_strip_whitespace=True):
        text: str = ""

    with pytest.raises(InvalidValue, match="text"):
        dump_state(set_attributes(Stripped(), text=" a"), None)


def test_cached_property_is_not_stored():
    value = Aliased(userName="abc")
    assert value.length == 3
    assert get_codec(Aliased).dump(value) == b'{"user_name":"abc"}'


def test_type_without_json_encoding_is_rejected():
    with pytest.raises(InvalidValue, match="Connection"):
        get_codec(sqlite3.Connection)


def test_values_typed_as_any_load_as_json_equivalents():
    non_json_value = {"at": datetime(2030, 1, 1, tzinfo=UTC), "set": {2, 1}, 3: (Size.BIG, Reading(level=inf))}
    expected = {"at": "2030-01-01T00:00:00Z", "set": [1, 2], "3": [1, {"level": inf, "raw": "", "note": None}]}
    assert load_untyped(dump_untyped(non_json_value)) == expected
    value_type = tuple[Reading, Point, Pair, dict[str, Any], WithExtras]
    decoded = get_codec(value_type).load(
        get_codec(value_type).dump(
            (
                Reading(note=non_json_value),
                Point(0, non_json_value),
                Pair(0, non_json_value),
                {"a": non_json_value},
                WithExtras(a=non_json_value),
            )
        )
    )
    assert [decoded[0].note, decoded[1].tag, decoded[2].right, decoded[3]["a"], decoded[4].a] == [expected] * 5


ANNOTATIONS = [
    *(list[bytes] | str, dict[str, int] | list[float] | float | None),
    *(str, int, float, bool, bytes, datetime, date, Decimal, Color, Literal[1], int | float, float | int),
    *(
        bool | int | str | None,
        float | bool,
        float | str,
        list[int],
        set[str],
        tuple[float, ...],
        dict[int, str],
    ),
]
LEAVES = (
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3) | st.binary(max_size=3)
    | st.datetimes(timezones=st.sampled_from([None, UTC, BERLIN])) | st.dates() | st.decimals()
    | st.just(Color.RED)
)  # fmt: skip
HASHABLE = st.integers() | st.text(max_size=2) | st.booleans()


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(LEAVES | st.lists(LEAVES) | st.sets(HASHABLE) | st.tuples(LEAVES) | st.dictionaries(HASHABLE, LEAVES))
def test_every_accepted_value_round_trips(value):
    for annotation in ANNOTATIONS:
        try:
            data = get_codec(annotation).dump(value)
        except InvalidValue:
            assert type(value) is not annotation or annotation is Decimal
            continue
        decoded = get_codec(annotation).load(data)
        assert decoded == value or repr(decoded) == repr(value)
        assert type(decoded) is type(value) or (type(value), type(decoded)) == (int, float)


def test_state_bytes_and_fingerprint_are_equal_in_new_process():
    class Inner(BaseModel):
        color: Enum("Shade", "DARK LIGHT") = None
        limit: float = inf

    class StoredState(State):
        pairs: set[tuple[str, int]] = {(letter, 1) for letter in "abcdefgh"}
        words: frozenset[str] = frozenset("abcdefgh")
        raw: bytes = b"\xff\xfe\0"
        inner: Inner = Inner(color=1)
        noon: datetime = NOON

    program = """
import pickle, sys
from raybus.actors.serialization import dump_state, compute_fingerprint, load_state
original, data = pickle.load(sys.stdin.buffer)
decoded, unknown_fields = load_state(type(original), data)
assert decoded == original and decoded.noon.tzinfo.key == "Europe/Berlin"
assert [type(value) for _, value in decoded] == [type(value) for _, value in original]
pickle.dump((dump_state(decoded, unknown_fields), compute_fingerprint(decoded)), sys.stdout.buffer)
"""
    data = dump_state(StoredState(), None)
    output = subprocess.check_output([sys.executable, "-c", program], input=cloudpickle.dumps((StoredState(), data)))
    assert pickle.loads(output) == (data, compute_fingerprint(StoredState()))


class Order(Message):
    buyer: Aliased = Aliased()
    at: datetime | None = None
    reading: Reading = Reading()
    point: Point | None = None
    more: WithExtras = WithExtras()


def test_external_json_accepts_bom_aliases_and_common_formats():
    text = '\ufeff{"buyer": {"userName": "x"}, "at": "2030-01-01 12:00Z", "reading": {"raw": "abcd"}}\r\n'
    order = get_codec(Order).load_strict(text.encode())
    assert (order.buyer.user_name, order.at, order.reading.raw) == (
        "x",
        datetime(2030, 1, 1, 12, tzinfo=UTC),
        b"abcd",
    )


@pytest.mark.parametrize(
    ("data", "field_path"),
    [
        (b'{"z":1}', "Order.z"),
        (b'{"reading":{"z":1}}', "Order.reading.z"),
        (b'{"point":{"x":1,"z":1}}', "Order.point.z"),
    ],
)
def test_unknown_field_is_rejected_in_external_json_and_ignored_in_stored_json(data, field_path):
    with pytest.raises(InvalidValue, match=f"^{field_path}: no such field"):
        get_codec(Order).load_strict(data)
    stored = load_untyped(get_codec(Order).dump(Order(point=Point(1))))
    reduce(getitem, field_path.split(".")[1:-1], stored)["z"] = 1
    assert get_codec(Order).load(dump_untyped(stored)) == Order(point=Point(1))


@pytest.mark.parametrize(
    ("data", "expected_error"),
    [
        (b'{"at":"soon"}', r"^Order\.at: Input should be a valid datetime[^;]*$"),
        (b'{"at":"2030-01-01T00:00Z[Mars/Base]"}', r"^Order\.at: .*no time zone 'Mars/Base'"),
        (b"{", "Invalid JSON"),
        (b'{"more":{"a":' + b"[" * 9999, "Invalid JSON"),
    ],
    ids=["time", "zone", "truncated", "deep"],
)
def test_invalid_bytes_raise_one_clear_error(data, expected_error):
    for load in (get_codec(Order).load, get_codec(Order).load_strict):
        with pytest.raises(InvalidValue, match=expected_error):
            load(data)


class Shelter(State):
    count: int = 0
    oldest: Animal = Animal()
    queue: list[Animal] = []
    pens: dict[int, Point] = {}
    seen: set[Animal] = set()
    row: Row = {"id": 0}


def test_state_without_unknown_fields_has_none_to_preserve():
    assert load_state(Shelter, None) == (Shelter(), None)
    assert load_state(Shelter, b'{"count":2}') == (Shelter(count=2), None)


def test_fields_from_a_newer_version_stay_with_their_objects():
    stored = {
        "count": 1,
        "oldest": {"name": "a", "age": 1},
        "queue": [{"name": "b", "age": 2}, {"name": "c", "age": 3}],
        "pens": {"7": {"x": 1.0, "tag": None, "y": inf}},
        "seen": [{"name": "d", "age": 4}, {"name": "e", "age": 5}],
        "row": {"id": 1, "rank": 2},
        "newer": {"a": [1]},
    }
    state, unknown_fields = load_state(Shelter, dump_untyped(stored))
    state.count += 1
    state.oldest = state.oldest.model_copy(update={"name": "z"})
    state.queue = [state.queue[1], Animal(name="new")]
    assert json.loads(dump_state(state, unknown_fields)) == stored | {
        "count": 2,
        "oldest": {"name": "z", "age": 1},
        "queue": [{"name": "c", "age": 3}, {"name": "new"}],
    }


def test_state_with_custom_init_preserves_unknown_fields():
    class CustomInit(State):
        count: int = 0

        def __init__(self, **fields):
            super().__init__(**fields)

    assert dump_state(*load_state(CustomInit, b'{"count":1,"newer":2}')) == b'{"count":1,"newer":2}'


def test_field_migrated_by_validator_is_not_restored():
    class Renamed(State):
        new: int = 0

        @model_validator(mode="before")
        @classmethod
        def migrate(cls, data):
            return {"new" if name == "old" else name: item for name, item in data.items()}

    assert dump_state(*load_state(Renamed, b'{"old":1,"other":2}')) == b'{"new":1,"other":2}'


def test_different_arguments_have_different_fingerprints():
    values = [
        *(
            None,
            1,
            1.0,
            True,
            "1",
            b"1",
            "\ud800",
            10**5000,
            [1],
            (1,),
            {1},
            {1: 1},
            [[1], 2],
            [1, [2]],
            ["ab"],
            ["a", "b"],
        ),
        *(
            Decimal(1),
            Decimal(2),
            Color.RED,
            "red",
            Path("a"),
            Path("b"),
            NOON,
            NOON.astimezone(UTC),
            Cat,
            Cow,
        ),
        *(
            Animal(),
            Dog(),
            Animal(name="a"),
            Point(1),
            Point(2),
            memoryview(b"a"),
            memoryview(b"b"),
            list[int],
            list[str],
        ),
        *(build_nested(5000, leaf=1), build_nested(5000, leaf=2), build_cyclic_tree()),
    ]
    fingerprints = [compute_fingerprint(value) for value in values] + [
        compute_fingerprint(a=1),
        compute_fingerprint(b=1),
        compute_fingerprint(),
    ]
    assert len(set(fingerprints)) == len(fingerprints)


def test_fingerprint_ignores_identity_key_order_and_client_attributes():
    class Client:
        def __init__(self, port):
            self.port = port

    shared = [1]
    assert compute_fingerprint([shared, shared], a=1, b={1: 2, 3: 4}) == compute_fingerprint(
        [[1], [1]], b={3: 4, 1: 2}, a=1
    )
    assert compute_fingerprint(Client(1), build_cyclic_tree()) == compute_fingerprint(Client(2), build_cyclic_tree())
    shared_subtrees = [build_nested(100, lambda inner: [inner, inner]) for _ in range(2)]
    assert compute_fingerprint(shared_subtrees[0]) == compute_fingerprint(shared_subtrees[1])
