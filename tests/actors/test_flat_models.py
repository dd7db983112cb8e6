"""The msgspec encoder of flat models produces exactly pydantic's bytes."""

import random
from functools import cached_property
from typing import Literal

import pytest
from pydantic import BaseModel, Field

from raybus import Message
from raybus.actors.errors import InvalidValue
from raybus.actors.serialization import get_codec
from raybus.actors.serialization.flat_models import select_encoder


class FlatDocument(Message):
    text: str = Field(serialization_alias="body")
    size: int = 0
    is_final: bool | None = None
    kind: Literal["note", "report"] = "note"
    lines: list[str] = []
    counts: dict[str, list[int]] = {}

    @cached_property
    def words(self) -> list[str]:
        return self.text.split()


class ScoredDocument(Message):
    score: float


def generate_text(generator):
    code_points = [*range(0x180), 0x2028, 0xD7FF, 0xFEFF, 0xFFFF, 0x1F600, 0x10FFFF]
    return "".join(map(chr, generator.choices(code_points, k=generator.choice([0, 1, 7, 300]))))


def test_flat_model_is_encoded_as_pydantic_encodes_it():
    generator, codec = random.Random(0), get_codec(FlatDocument)
    encode = select_encoder(codec.schema, pytest.fail)
    for _ in range(300):
        document = FlatDocument(
            text=generate_text(generator),
            size=generator.choice([-1, 1]) * generator.getrandbits(generator.choice([1, 31, 63, 64, 65, 200])),
            is_final=generator.choice([None, False, True]),
            kind="report",
            lines=[generate_text(generator) for _ in range(generator.randrange(3))],
            counts={generate_text(generator): [1, 2] for _ in range(generator.randrange(3))},
        )
        assert encode(document) == codec.dump(document) == document.model_dump_json().encode()


def test_cached_property_is_not_stored():
    document, codec = FlatDocument(text="two words"), get_codec(FlatDocument)
    expected = codec.dump(document)
    assert document.words == ["two", "words"]
    assert codec.dump(document) == expected


class DocumentCollection(BaseModel):
    documents: list[FlatDocument]


def test_nested_models_are_encoded_as_pydantic_encodes_them():
    generator = random.Random(0)
    collection = DocumentCollection(documents=[FlatDocument(text=generate_text(generator)) for _ in range(20)])
    codec, expected = get_codec(DocumentCollection), collection.model_dump_json().encode()
    assert select_encoder(codec.schema, pytest.fail)(collection) == expected
    stored = codec.dump(collection)
    assert collection.documents[3].words is not None
    assert codec.dump(collection) == stored and stored.startswith(expected)


def test_model_with_a_float_keeps_the_general_encoder():
    assert select_encoder(get_codec(ScoredDocument).schema, repr) is repr


def test_lone_surrogate_is_rejected_with_its_field():
    document = FlatDocument(text="")
    document.text = "\ud800"
    with pytest.raises(InvalidValue, match=r"FlatDocument\.text"):
        get_codec(FlatDocument).dump(document)
