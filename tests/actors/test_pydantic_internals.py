"""The private APIs of pydantic behave as `pydantic_internals` assumes, and no other module uses them."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Generic, TypeVar

import pytest
from pydantic import BaseModel, RootModel, TypeAdapter

from raybus.actors import pydantic_internals as internals
from raybus.actors.serialization.core_schemas import transform_schema

T = TypeVar("T")


class Page(BaseModel, Generic[T], extra="allow"):
    content: T
    title: str = ""
    _cursor: int = 0


class Counter(BaseModel):
    count: int


def test_accessors_agree_with_public_properties():
    page = Page[int](content=1, language="en")
    page._cursor = 7
    assert internals.get_model_fields(Page) == Page.model_fields
    assert internals.get_fields_set(page) is page.model_fields_set
    assert internals.get_extra_fields(page) == page.model_extra == {"language": "en"}
    assert internals.get_private_attributes(page) == {"_cursor": 7}
    assert [internals.has_private_attributes(cls) for cls in (Page, Counter, dict)] == [True, False, False]


def test_generic_metadata_has_origin_arguments_and_parameters():
    assert internals.get_generic_metadata(Page[int]) == {"origin": Page, "args": (int,), "parameters": ()}
    assert internals.get_generic_metadata(Page)["parameters"] == (T,)
    assert not internals.get_generic_metadata(list[int])
    assert (internals.get_generic_origin(Page[int]), internals.get_generic_origin(Page)) == (Page, None)


def test_unresolved_forward_reference_is_detected():
    class Incomplete(BaseModel):
        child: "Undefined"  # noqa: F821

    assert (internals.is_fully_defined(Incomplete), internals.is_fully_defined(Counter)) == (False, True)


def test_iterable_validates_to_counting_iterator():
    iterator = TypeAdapter(Iterable[int]).validate_python([1, 2])
    assert (type(iterator), internals.get_consumed_count(iterator)) == (internals.ValidatorIterator, 0)
    next(iterator)
    assert internals.get_consumed_count(iterator) == 1


def test_restored_model_equals_validated_model():
    page = internals.restore_model(
        Page, {"content": 1, "title": ""}, fields_set={"content", "id"}, extra={"id": 2}, private={"_cursor": 0}
    )
    assert page.__getstate__() == Page(content=1, id=2).__getstate__()
    root = internals.restore_model(RootModel[int], {"root": 1}, fields_set={"root"}, extra={}, private=None)
    assert root.__getstate__() == RootModel[int](1).__getstate__()


def test_rewritten_schema_overrides_that_of_nested_model():
    def rename_field(node, config):
        aliases = {"validation_alias": "total", "serialization_alias": "total"}
        return node | aliases if node["type"] == "model-field" else node

    schema = transform_schema(TypeAdapter(list[Counter]).core_schema, rename_field)
    assert internals.create_schema_validator(schema).validate_json('[{"total":1}]') == [Counter(count=1)]
    assert internals.create_schema_serializer(schema).to_json([Counter(count=1)], by_alias=True) == b'[{"total":1}]'


@pytest.mark.parametrize(
    ("name", "missing_api"), [("RootModel", "__pydantic_fields__"), ("SchemaValidator", "_use_prebuilt")]
)
def test_missing_private_api_is_reported(monkeypatch, name, missing_api):
    monkeypatch.setattr(internals, name, lambda schema: None)
    with pytest.raises(ImportError, match=f"changed a private API.*{missing_api}.*Upgrade raybus"):
        internals.check_private_apis()


def test_no_other_module_uses_private_apis():
    root = Path(internals.__file__).resolve().parent.parent
    private_name = re.compile(
        r"__pydantic_(?!init_subclass__)|__private_attributes__|_use_prebuilt|pydantic(_core)?\._"
    )
    paths = {
        path.resolve()
        for package in ("actors", "cluster", "raybus", "supervision")
        for path in (root / package).rglob("*.py")
    }
    assert [path.name for path in paths if private_name.search(path.read_text())] == ["pydantic_internals.py"]
