"""A state with many kinds of field, and seeded in-place edits of it."""

import dataclasses
from datetime import UTC, datetime, timedelta
from typing import Any

from pydantic import BaseModel

from raybus import State

_WORDS = ("invoice", "refund", "naïve", '"quoted"', "a,b", "[x]", "line\n", "\x00", "\x1f", "日本", "\\", "}")


@dataclasses.dataclass
class Position:
    x: float = 0.0
    labels: list[str] = dataclasses.field(default_factory=list)


class Note(BaseModel):
    text: str
    author: str = "user"
    data: dict[str, Any] = {}
    grid: list[list[int]] = []
    tags: set[str] = set()
    time: datetime | None = None
    position: Position | None = None
    replies: list["Note"] = []


class Thread(BaseModel):
    lines: list[str] = []
    notes: list[Note] = []


class Archive(State):
    count: int = 0
    notes: list[Note] = []
    summary: str = ""
    by_key: dict[str, Note] = {}
    thread: Thread = Thread()
    draft: Thread | None = None
    values: list[Any] = []


def make_text(generator):
    return " ".join(generator.choices(_WORDS, k=generator.choice((0, 3, 60, 200))))


def make_note(generator):
    optional_fields = {
        "author": "assistant",
        "data": {"flag": 1, "nested": {"items": [1]}},
        "grid": [[1], []],
        "time": datetime(2030, 1, 1, tzinfo=UTC),
        "position": Position(),
    }
    names = generator.sample(list(optional_fields), generator.choice((0, 0, 1, 5)))
    return Note(text=make_text(generator), **{name: optional_fields[name] for name in names})


def _edit_note(note, generator):
    match generator.randrange(8):
        case 0:
            note.text += make_text(generator)
        case 1:
            note.data["flag"] = generator.choice((1, True, 1.0, None, (1, 2)))
        case 2:
            note.data.setdefault("nested", {"items": []})["items"].append(generator.random())
        case 3:
            note.grid[0].append(2) if note.grid else note.grid.append([])
        case 4:
            note.tags ^= {generator.choice(_WORDS)}
        case 5:
            note.time = datetime(2030, 1, 1, tzinfo=UTC) + timedelta(hours=generator.randrange(3))
        case 6:
            note.position = note.position or Position()
            note.position.labels.append("label")
        case 7:
            _edit_note(note.replies[0], generator) if note.replies else note.replies.append(make_note(generator))


def edit_randomly(state, generator):
    """Apply up to four edits to the `Archive` `state`. Equal generators give equal edits."""
    for _ in range(generator.randrange(5)):
        thread = generator.choice((state.thread, state.draft or state.thread))
        notes = generator.choice((state.notes, state.notes, thread.notes))
        all_notes = [*state.notes, *thread.notes, *state.by_key.values()] or [make_note(generator)]
        note, key = generator.choice(all_notes), generator.choice(_WORDS)
        match generator.randrange(18):
            case 0 | 1 | 2:
                notes.append(make_note(generator))
            case 3 | 4 | 5:
                _edit_note(note, generator)
            case 6:
                notes.insert(generator.randint(0, len(notes)), note)
            case 7:
                del notes[generator.choice((slice(1), slice(-1, None), slice(1, 3)))]
            case 8:
                generator.shuffle(notes)
            case 9:
                state.notes = [*state.notes]
            case 10:
                state.by_key[key] = generator.choice((note, make_note(generator)))
            case 11:
                state.by_key[generator.choice(_WORDS)] = state.by_key.pop(key, note)
            case 12:
                thread.lines.append(make_text(generator))
            case 13:
                state.draft = generator.choice((None, Thread(), state.thread))
            case 14:
                state.count += 1
            case 15:
                state.summary += make_text(generator)
            case 16:
                state.values.append(generator.choice((1, True, [], {"key": []}, (1, 2))))
            case 17:
                for value in state.values[-3:]:
                    if type(value) is list:
                        value.append(0)


def describe_value(value, seen_ids=None):
    """Return a comparable description of the types, values, set fields and shared objects in `value`."""
    seen_ids = set() if seen_ids is None else seen_ids
    if isinstance(value, BaseModel):
        children = [*value, sorted(value.model_fields_set), repr(value.__pydantic_private__)]
    elif dataclasses.is_dataclass(value):
        children = [getattr(value, field.name) for field in dataclasses.fields(value)]
    elif isinstance(value, dict | list | set | tuple):
        children = list(value.items() if isinstance(value, dict) else sorted(value) if type(value) is set else value)
    else:
        return repr(value)
    is_shared = type(value) is not tuple and id(value) in seen_ids
    seen_ids.add(id(value))
    seen_ids.add(_KeepAlive(children))
    return type(value).__name__, is_shared, [describe_value(child, seen_ids) for child in children]


class _KeepAlive:
    """Prevents the reuse of the ids of temporary objects."""

    def __init__(self, objects):
        self.objects = objects
