"""Traverses and rewrites pydantic core schemas, so that they use the encodings in `json_encoders`.

A model's config does not apply to the models nested in it, so no setting on `Message` could do this.
"""

from collections.abc import Callable, Iterator
from typing import Any, Final, Literal, cast

from pydantic import BaseModel, RootModel
from pydantic_core import CoreConfig, SchemaSerializer, SchemaValidator
from pydantic_core import core_schema as cs

from raybus.actors.blob import validate_external_blob, validate_stored_blob, validate_stored_model
from raybus.actors.pydantic_internals import create_schema_serializer, create_schema_validator
from raybus.actors.serialization import json_encoders

Schema = dict[str, Any]
UnknownFieldPolicy = Literal["forbid", "ignore", "as_declared"]
"""How unknown fields are handled. `as_declared` forbids them unless the user's class configures `extra`.

That is the policy for external input, so it also rejects references to blobs.
"""

DEFAULT_ENCODING_LABEL: Final = "$usual"
CUSTOM_ENCODING_LABEL: Final = "$special"
"""The labels, in an error's location, of pydantic's encoding of a value and of the one from `json_encoders`."""
FIELD_CONTAINER_KINDS: Final = ("model-fields", "dataclass-args", "typed-dict")
WRAPPER_KINDS: Final = frozenset({"default", "function-before", "function-after", "function-wrap", "custom-error"})

_KINDS_WITH_CONFIG = ("model", "dataclass", "typed-dict")
_CHILD_KEYS = (
    *("schema", "items_schema", "keys_schema", "values_schema", "extras_schema", "arguments_schema"),
    *("lax_schema", "strict_schema", "json_schema", "python_schema", "serialization", "return_schema"),
    *("definitions", "choices", "steps", "fields"),
)
_ANY_SCHEMA: Final = {"type": "any"}
_COMPOSITE_KEY_KINDS: Final = frozenset({"tuple", "named-tuple", "frozenset", "model", "dataclass"})
_JSON_KEY_KINDS: Final = _COMPOSITE_KEY_KINDS | {"enum", "literal"}
"""The types of dict keys that pydantic cannot always read from a string."""
_SERIALIZER_CONFIG: Final[CoreConfig] = {"ser_json_inf_nan": "constants"}


def get_definitions(schema: Schema) -> dict[str, Schema]:
    """Return the definitions of a root schema by reference."""
    return {definition["ref"]: definition for definition in schema.get("definitions", ())}


def get_choices(union: Schema) -> list[Schema]:
    """Return the distinct member schemas of a union or tagged union."""
    declared = union["choices"]
    if isinstance(declared, dict):
        return list({id(choice): choice for choice in declared.values()}.values())
    return [choice[0] if isinstance(choice, tuple) else choice for choice in declared]


def get_fields(schema: Schema) -> dict[str, Schema]:
    """Return the fields of a node in `FIELD_CONTAINER_KINDS` by name."""
    declared = schema["fields"]
    return declared if isinstance(declared, dict) else {field["name"]: field for field in declared}


def iterate_nodes(schema: Schema, definitions: dict[str, Schema]) -> Iterator[Schema]:
    """Yield every node that is reachable from `schema`, following references."""
    pending: list[Any] = [schema]
    visited: set[int] = set()
    while pending:
        node = pending.pop()
        if isinstance(node, list | tuple):
            pending += node
        elif isinstance(node, dict) and id(node) not in visited:
            visited.add(id(node))
            if "type" in node:
                yield node
            pending.append(definitions.get(node.get("schema_ref", "")))
            for key in _CHILD_KEYS:
                if key in node and key != "serialization":
                    is_mapping = key in ("fields", "choices") and isinstance(node[key], dict)
                    pending.append(list(node[key].values()) if is_mapping else node[key])


def find_nodes(schema: Schema, *kinds: str) -> list[Schema]:
    """Return the nodes of a root schema whose type is one of `kinds`."""
    return [node for node in iterate_nodes(schema, get_definitions(schema)) if node["type"] in kinds]


def is_blob_node(node: Schema) -> bool:
    """Return whether `node` is the schema of `Blob`."""
    function = node.get("function")
    return isinstance(function, dict) and function["function"] is validate_external_blob


def unwrap_options(node: Schema, definitions: dict[str, Schema]) -> list[Schema]:
    """Return the alternatives that a node accepts, looking through validators, unions and references."""
    kind = node["type"]
    if kind in WRAPPER_KINDS or kind in ("nullable", "definitions", "json"):
        return unwrap_options(node.get("schema", _ANY_SCHEMA), definitions)
    if kind in ("union", "tagged-union"):
        return [option for choice in get_choices(node) for option in unwrap_options(choice, definitions)]
    if kind == "definition-ref":
        return unwrap_options(definitions[node["schema_ref"]], definitions)
    if kind in ("json-or-python", "lax-or-strict"):
        return unwrap_options(node.get("json_schema") or node["lax_schema"], definitions)
    return [node]


def get_class_fields(node: Schema) -> dict[str, Schema]:
    """Return the fields of a model, dataclass or TypedDict node, looking through its validators."""
    while node["type"] not in FIELD_CONTAINER_KINDS:
        if node.get("root_model"):
            return {"root": {"schema": node["schema"]}}
        if node["type"] not in (*WRAPPER_KINDS, "model", "dataclass") or "schema" not in node:
            return {}
        node = node["schema"]
    return get_fields(node)


def get_alias_paths(field: Schema) -> list[list[Any]]:
    """Return a field's `validation_alias` as a list of key paths."""
    alias = field.get("validation_alias")
    if not isinstance(alias, list):
        return [[alias]] if alias else []
    return alias if isinstance(alias[0], list) else [alias]


def get_aliases(field: Schema) -> set[str]:
    """Return the keys that a field accepts in place of its name."""
    return {path[0] for path in get_alias_paths(field) if len(path) == 1}


def has_custom_construct(cls: type) -> bool:
    """Return whether a model overrides `model_construct`, as the OpenAI and Anthropic SDKs do to parse responses."""
    owner = next((base for base in cls.__mro__ if "model_construct" in vars(base)), BaseModel)
    return owner not in (BaseModel, RootModel)


def transform_schema(schema: Schema, rewrite_node: Callable[[Schema, Schema], Schema]) -> Schema:
    """Return a copy of `schema` with each node replaced by `rewrite_node(node, config)`, innermost first."""
    copy: Schema = _copy_node(schema, {}, rewrite_node)
    return copy


def replace_iterables(schema: Schema) -> Schema:
    """Return a copy of `schema` that reads an `Iterable` as a list, where pydantic gives a single-use iterator."""

    def rewrite_node(node: Schema, config: Schema) -> Schema:
        return node | {"type": "list"} if node.get("type") == "generator" else node

    return transform_schema(schema, rewrite_node)


def has_composite_keys(node: Schema, definitions: dict[str, Schema]) -> bool:
    """Return whether `node` is a dict whose keys are tuples, sets or objects."""
    kinds = _get_key_kinds(node, definitions)
    return bool(kinds) and kinds <= _COMPOSITE_KEY_KINDS


def _get_key_kinds(node: Schema, definitions: dict[str, Schema]) -> set[str]:
    options = unwrap_options(node["keys_schema"], definitions) if "keys_schema" in node else []
    return {option["type"] for option in options}


def encode_composite_keys(schema: Schema) -> Schema:
    """Return a copy of `schema` that writes each composite dict key as its JSON text, such as `"[1,2]"`."""
    definitions = get_definitions(schema)

    def rewrite_node(node: Schema, config: Schema) -> Schema:
        if has_composite_keys(node, definitions):
            node["keys_schema"] = cs.json_schema(node["keys_schema"])
        return node

    return transform_schema(schema, rewrite_node)


def build_serializer(schema: Schema, *, convert_any: bool) -> SchemaSerializer:
    """Build the serializer for `schema`. Without `convert_any`, a value typed as `Any` must already be JSON data."""

    def rewrite_node(node: Schema, config: Schema) -> Schema:
        kind = node.get("type")
        node.pop("serialization_alias", None)
        node.pop("computed_fields", None)
        if kind in _KINDS_WITH_CONFIG:
            node["config"] = config | {
                "ser_json_inf_nan": "constants",
                "ser_json_temporal": "iso8601",
                "ser_json_bytes": config.get("val_json_bytes", "utf8"),
                "polymorphic_serialization": False,
            }
        if "serialization" in node:
            return node
        if kind == "bytes" and config.get("val_json_bytes", "utf8") == "utf8":
            node["serialization"] = cs.plain_serializer_function_ser_schema(json_encoders.encode_bytes)
        elif kind == "datetime":
            node["serialization"] = cs.plain_serializer_function_ser_schema(json_encoders.encode_datetime)
        elif kind in ("set", "frozenset"):
            node["serialization"] = cs.wrap_serializer_function_ser_schema(json_encoders.encode_set)
        elif kind == "any" and convert_any:
            node["serialization"] = cs.plain_serializer_function_ser_schema(json_encoders.encode_untyped)
        elif kind == "model-fields" and config.get("extra_fields_behavior") == "allow":
            node.setdefault("extras_schema", rewrite_node({"type": "any"}, config))
        return node

    return create_schema_serializer(_copy_node(schema, {}, rewrite_node), _SERIALIZER_CONFIG)


def build_validator(schema: Schema, unknown_field_policy: UnknownFieldPolicy) -> SchemaValidator:
    """Build the validator for `schema`. It looks each field up by name, and then by alias."""
    definitions = get_definitions(schema)
    has_blobs = any(map(is_blob_node, iterate_nodes(schema, definitions)))

    def rewrite_node(node: Schema, config: Schema) -> Schema:
        kind = node.get("type")
        if _get_key_kinds(node, definitions) & _JSON_KEY_KINDS:
            keys = node["keys_schema"]
            node["keys_schema"] = cs.union_schema(
                [(keys, DEFAULT_ENCODING_LABEL), (cs.json_schema(keys), CUSTOM_ENCODING_LABEL)], mode="left_to_right"
            )
        if kind in ("function-before", "function-wrap"):
            _retry_with_aliases(node)
        if kind in FIELD_CONTAINER_KINDS:
            declared_policy = node.get("extra_behavior") or config.get("extra_fields_behavior") or "forbid"
            node["extra_behavior"] = (
                declared_policy
                if declared_policy == "allow" or unknown_field_policy == "as_declared"
                else unknown_field_policy
            )
            for name, field in get_fields(node).items():
                if paths := get_alias_paths(field):
                    field["validation_alias"] = [[name], *paths]
        if kind in _KINDS_WITH_CONFIG:
            node["config"] = config | {"validate_by_alias": True, "loc_by_alias": False}
            if node.get("custom_init") and unknown_field_policy != "as_declared":
                if unknown_field_policy == "ignore" and config.get("extra_fields_behavior") == "forbid":
                    node = _drop_unknown_fields(node)
                if has_blobs:
                    return dict(
                        cs.no_info_wrap_validator_function(
                            validate_stored_model, cast(Any, node), ref=node.pop("ref", None)
                        )
                    )
        elif is_blob_node(node) and unknown_field_policy != "as_declared":
            node["function"] = node["function"] | {"function": validate_stored_blob}
        elif kind == "bytes":
            base64_schema = cs.typed_dict_schema({json_encoders.BASE64_KEY: cs.typed_dict_field(cs.str_schema())})
            return _accept_custom_encoding(
                node, cs.no_info_after_validator_function(json_encoders.decode_bytes, base64_schema)
            )
        elif kind == "datetime":
            zoned_text_schema = cs.str_schema(pattern=r"\[.+\]$")
            return _accept_custom_encoding(
                node, cs.no_info_after_validator_function(json_encoders.decode_datetime, zoned_text_schema)
            )
        return node

    return create_schema_validator(_copy_node(schema, {}, rewrite_node))


def _retry_with_aliases(node: Schema) -> None:
    """Fields are stored by name. If a validator of raw input crashes on that, call it again with their aliases."""
    aliases = {
        name: alias
        for name, field in get_class_fields(node).items()
        if (alias := next((path[0] for path in get_alias_paths(field) if len(path) == 1 and path != [name]), None))
    }
    if not aliases:
        return
    function = node["function"]["function"]

    def call_validator(data: Any, *args: Any) -> Any:
        if not isinstance(data, dict) or data.keys().isdisjoint(aliases):
            return function(data, *args)
        try:
            return function(dict(data), *args)
        except (ValueError, AssertionError):
            raise  # The validator rejected the value, and a second call must not bypass that.
        except Exception:
            return function({aliases.get(key, key): item for key, item in data.items()}, *args)

    node["function"] = node["function"] | {"function": call_validator}


def _drop_unknown_fields(model: Any) -> Schema:
    """Remove unknown keys from the input of `model`. A class with its own `__init__` validates with its own schema."""
    known_keys = {key for name, field in get_class_fields(model).items() for key in (name, *get_aliases(field))}

    def drop_unknown_keys(data: object) -> object:
        return {name: item for name, item in data.items() if name in known_keys} if isinstance(data, dict) else data

    return dict(cs.no_info_before_validator_function(drop_unknown_keys, model, ref=model.pop("ref", None)))


def _accept_custom_encoding(default_schema: Any, decoder_schema: cs.CoreSchema) -> Schema:
    ref = default_schema.pop("ref", None)
    custom_schema = cs.chain_schema([decoder_schema, default_schema])
    return dict(
        cs.union_schema(
            [(default_schema, DEFAULT_ENCODING_LABEL), (custom_schema, CUSTOM_ENCODING_LABEL)],
            mode="left_to_right",
            ref=ref,
        )
    )


def _copy_node(node: Any, config: Schema, rewrite_node: Callable[[Schema, Schema], Schema]) -> Any:
    """Copy a schema or a collection of schemas, applying `rewrite_node` to each, innermost first."""
    if isinstance(node, list | tuple):
        return type(node)(_copy_node(child, config, rewrite_node) for child in node)
    if not isinstance(node, dict):
        return node
    if node.get("type") in _KINDS_WITH_CONFIG:
        config = node.get("config", {})
    copy = dict(node)
    for key in _CHILD_KEYS:
        if key in ("fields", "choices") and isinstance(node.get(key), dict):
            copy[key] = {name: _copy_node(child, config, rewrite_node) for name, child in node[key].items()}
        elif key in node and not (key == "serialization" and "function" not in node[key]):
            copy[key] = _copy_node(node[key], config, rewrite_node)
    return rewrite_node(copy, config)
