"""Every use of a private API of pydantic or pydantic-core. Importing this module fails if one of them is missing."""

from collections.abc import Callable, Mapping
from operator import attrgetter
from typing import Any, Final, TypeVar, cast

from pydantic import VERSION, BaseModel, RootModel
from pydantic.fields import FieldInfo
from pydantic_core import CoreConfig, SchemaSerializer, SchemaValidator, core_schema

M = TypeVar("M", bound=BaseModel)

FIELDS_SET_ATTRIBUTE: Final = "__pydantic_fields_set__"

# These bypass the public properties `model_fields`, `model_fields_set` and `model_extra`, which are slower.
get_model_fields: Final[Callable[[Any], dict[str, FieldInfo]]] = attrgetter("__pydantic_fields__")
get_fields_set: Final[Callable[[Any], set[str]]] = attrgetter(FIELDS_SET_ATTRIBUTE)
get_extra_fields: Final[Callable[[Any], dict[str, Any] | None]] = attrgetter("__pydantic_extra__")

ValidatorIterator: Final[type] = type(SchemaValidator(core_schema.generator_schema()).validate_python([]))
"""The lazy iterator that pydantic stores in an `Iterable` field."""
get_consumed_count: Final[Callable[[Any], int]] = attrgetter("index")
"""Returns the number of items that a `ValidatorIterator` has yielded."""


def get_generic_metadata(annotation: Any) -> Mapping[str, Any]:
    """Return the `origin`, `args` and `parameters` of a model class. Any other annotation has none."""
    return getattr(annotation, "__pydantic_generic_metadata__", {})


def get_generic_origin(model_type: type[BaseModel]) -> type[BaseModel] | None:
    """Return `Page` for `Page[int]`, and `None` for a model class that is not parametrized."""
    return model_type.__pydantic_generic_metadata__["origin"]


def is_fully_defined(model_type: type[BaseModel]) -> bool:
    """Return whether all forward references of `model_type` are resolved."""
    return model_type.__pydantic_complete__


def has_private_attributes(cls: type) -> bool:
    """Return whether `cls` is a model class that declares private attributes."""
    return issubclass(cls, BaseModel) and bool(cls.__private_attributes__)


def get_private_attributes(model: BaseModel) -> dict[str, Any]:
    """Return the values of the private attributes of `model` by name."""
    return model.__pydantic_private__ or {}


def restore_model(
    model_type: type[M],
    fields: dict[str, Any],
    *,
    fields_set: set[str],
    extra: dict[str, Any],
    private: dict[str, Any] | None,
) -> M:
    """Create an instance from its attributes as unpickling does, without running validators or `model_post_init`."""
    model = object.__new__(model_type)
    attributes = {
        "__dict__": fields,
        FIELDS_SET_ATTRIBUTE: fields_set,
        "__pydantic_extra__": extra if model_type.model_config.get("extra") == "allow" else extra or None,
        "__pydantic_private__": private,
    }
    for name, value in attributes.items():
        # The unused attributes of a `RootModel` are class variables. Assigning them would add fields.
        if value is not None or not isinstance(model, RootModel):
            object.__setattr__(model, name, value)
    return model


def copy_model(model: M, name: str, value: object) -> M:
    """Return a copy of `model` whose field `name` is `value`. It shares all else, and runs no user code."""
    copy = object.__new__(type(model))
    object.__setattr__(copy, "__dict__", {**model.__dict__, name: value})
    for attribute in (FIELDS_SET_ATTRIBUTE, "__pydantic_extra__", "__pydantic_private__"):
        object.__setattr__(copy, attribute, getattr(model, attribute, None))
    return copy


def has_custom_post_init(model_type: type[BaseModel]) -> bool:
    """Return whether code that can read the fields runs after `model_type` is validated."""
    if not model_type.__pydantic_post_init__:
        return False
    return model_type.model_post_init.__name__ != "init_private_attributes" or any(
        getattr(attribute, "default_factory_takes_validated_data", False)
        for attribute in model_type.__private_attributes__.values()
    )


def create_schema_validator(schema: Any) -> SchemaValidator:
    """Build a validator from `schema` alone. By default, pydantic-core reuses each nested model's own validator."""
    return SchemaValidator(schema, _use_prebuilt=False)


def create_schema_serializer(schema: Any, config: CoreConfig | None = None) -> SchemaSerializer:
    """Build a serializer from `schema` alone. By default, pydantic-core reuses each nested model's own serializer."""
    return SchemaSerializer(schema, config, _use_prebuilt=False)


def check_private_apis() -> None:
    """Raise `ImportError` if the installed pydantic lacks an attribute or a parameter that this module uses."""
    try:
        model_type = cast(type[BaseModel], RootModel)
        get_model_fields(model_type), get_generic_origin(model_type), is_fully_defined(model_type)
        get_fields_set(BaseModel), get_extra_fields(BaseModel), get_private_attributes(cast(BaseModel, BaseModel))
        has_private_attributes(model_type), has_custom_post_init(model_type), get_consumed_count(ValidatorIterator)
        create_schema_validator(core_schema.any_schema()), create_schema_serializer(core_schema.any_schema())
    except (AttributeError, KeyError, TypeError) as error:
        raise ImportError(
            f"pydantic {VERSION} changed a private API that raybus uses: {error!r}. "
            "Upgrade raybus, or install pydantic 2.14."
        ) from error


check_private_apis()
