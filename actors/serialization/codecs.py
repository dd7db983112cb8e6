"""JSON codecs, one for each type. Each does only the round-trip checks that its type requires."""

from codecs import BOM_UTF8
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, lru_cache
from typing import Any, Generic, TypeVar, cast, overload

from pydantic import PydanticUndefinedAnnotation, PydanticUserError, TypeAdapter, ValidationError
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import SchemaSerializer, SchemaValidator, from_json, to_json

from raybus.actors.errors import InvalidValue
from raybus.actors.protocol.blobs import BlobContents
from raybus.actors.protocol.metadata import SEPARATOR, Metadata, decode_metadata, encode_metadata
from raybus.actors.serialization import core_schemas, sdk_types
from raybus.actors.serialization.blobs import BlobFinder
from raybus.actors.serialization.bounded_validation import MISSING_FIELD, BoundedValidator, build_lean_validator
from raybus.actors.serialization.decimals import DecimalQuoter, contains_float_literal, encode_exact, parse_exact
from raybus.actors.serialization.evolution import (
    ObjectNode,
    ObjectWalker,
    UnknownEntry,
    get_declared_removals,
    get_declared_renames,
    revert_renames,
)
from raybus.actors.serialization.flat_models import select_encoder
from raybus.actors.serialization.json_encoders import encode_untyped
from raybus.actors.serialization.round_trip import RoundTripError, SchemaCursor, check_round_trip, check_serializable
from raybus.actors.serialization.type_guards import TypeGuardCompiler
from raybus.actors.serialization.unset_fields import UnsetFieldTracker

T = TypeVar("T")

_MAX_REPORTED_ERRORS = 5
_MAX_INSPECTED_ERRORS = 10_000
_MAX_REPORTED_PATH_SEGMENTS = 12
_UNKNOWN_FIELD_ERROR_TYPES = ("extra_forbidden", "unexpected_keyword_argument")
_ENCODING_MISMATCH_ERROR_TYPES = (
    "dict_type",
    "missing",
    "extra_forbidden",
    "string_type",
    "string_pattern_mismatch",
    "json_invalid",
)


class _Decoder:
    """The validators that decode the stored values of one schema."""

    def __init__(self, schema: core_schemas.Schema) -> None:
        self._schema = schema
        self.decode = build_lean_validator(schema, "forbid").validate_json
        self.tolerant_validator = BoundedValidator(schema, "ignore")

    @cached_property
    def _exhaustive_validator(self) -> SchemaValidator:
        return core_schemas.build_validator(self._schema, "forbid")

    def find_unknown_keys(self, data: bytes) -> set[object]:
        """Return the keys, at any depth, that the schema lacks. `data` must be valid apart from those."""
        try:
            self._exhaustive_validator.validate_json(data)
        except Exception as error:
            details = error.errors(include_url=False, include_input=False) if isinstance(error, ValidationError) else []
            return {detail["loc"][-1] for detail in details if detail["type"] in _UNKNOWN_FIELD_ERROR_TYPES}
        return set()

    @cached_property
    def walker(self) -> ObjectWalker:
        return ObjectWalker(
            self._schema, lambda cls, data: get_codec(cls)._validate(get_codec(cls)._decoder.tolerant_validator, data)
        )


class Codec(Generic[T]):
    """Encodes and decodes the values of one type as JSON. Use `get_codec`, which caches instances.

    `annotation` is the type, and `name` is the root of the field paths in error messages. Raises `InvalidValue` if the
    type has no JSON encoding.
    """

    def __init__(self, annotation: Any, name: str | None = None) -> None:
        self._name = name or (annotation.__name__ if isinstance(annotation, type) else "value")
        try:
            adapter = TypeAdapter(annotation)
            adapter.rebuild(raise_errors=True)
        except (PydanticUserError, PydanticUndefinedAnnotation) as error:
            cause = error.message.split(". ")[0]
            raise InvalidValue(f"{annotation!r} cannot be stored: {cause}. Use a model or plain data.") from error
        self._schema = core_schemas.replace_iterables(cast(core_schemas.Schema, adapter.core_schema))
        type_guard = TypeGuardCompiler(self._schema)
        self._matches_type, self._needs_reload = type_guard.matches, type_guard.needs_reload
        serializer = core_schemas.build_serializer(self._schema, convert_any=False)
        self._encode = select_encoder(self._schema, serializer.to_json)
        self._decoder = _Decoder(self._schema)
        self._decode = self._decoder.decode
        self._unset_fields = UnsetFieldTracker(self._schema)
        finder = BlobFinder(self._schema)
        self.preload_blobs = finder.preload_blobs
        self.find_blobs: Callable[[object], BlobContents] | None = finder.find_blobs if finder.is_needed else None
        """Returns the blobs in a value. It is None if the type cannot contain any."""
        self._renamed = get_declared_renames(self._schema) or None
        self._removed = get_declared_removals(self._schema) or None
        self._is_plain_json: Callable[[Any], bool] = type_guard.matches
        """Tests whether a value is stored as JSON alone, with no metadata and no verifying reload."""
        if self._needs_reload or self._renamed or self._removed:
            self._is_plain_json = lambda value: False
        elif self._unset_fields.is_needed:
            self._is_plain_json = TypeGuardCompiler(self._schema, require_all_set=True).matches
        self._adapted_decoders: dict[str, tuple[_Decoder, UnsetFieldTracker]] = {}

    @property
    def schema(self) -> core_schemas.Schema:
        """The core schema of the type."""
        return self._schema

    @property
    def has_fallback_encoding(self) -> bool:
        """Whether one part of a value can change how all its other parts are encoded."""
        return self._fallback_serializer is not None

    @cached_property
    def _converting_serializer(self) -> SchemaSerializer:
        return core_schemas.build_serializer(self._schema, convert_any=True)

    @cached_property
    def _has_sdk_types(self) -> bool:
        return any(map(sdk_types.is_sdk_node, core_schemas.find_nodes(self._schema, "model", "typed-dict")))

    @cached_property
    def _fallback_serializer(self) -> SchemaSerializer | None:
        """The serializer for the composite keys and SDK objects that pydantic's encoding loses, if the type has any."""
        definitions = core_schemas.get_definitions(self._schema)
        nodes = core_schemas.iterate_nodes(self._schema, definitions)
        if not (self._has_sdk_types or any(core_schemas.has_composite_keys(node, definitions) for node in nodes)):
            return None
        schema = sdk_types.disable_validation(core_schemas.encode_composite_keys(self._schema))
        return core_schemas.build_serializer(schema, convert_any=True)

    @cached_property
    def _external_validator(self) -> BoundedValidator:
        return BoundedValidator(self._schema, "as_declared")

    @cached_property
    def _decimal_quoter(self) -> DecimalQuoter | None:
        return DecimalQuoter(self._schema) if core_schemas.find_nodes(self._schema, "decimal") else None

    @cached_property
    def _root_cursor(self) -> SchemaCursor:
        return SchemaCursor([self._schema], core_schemas.get_definitions(self._schema))

    @cached_property
    def json_schema(self) -> bytes:
        """The JSON Schema of the values that `load_strict` accepts, or `b""` if the type has none."""
        try:
            return to_json(GenerateJsonSchema().generate(cast(Any, self._schema)))
        except PydanticUserError:
            return b""

    def dump(self, value: T) -> bytes:
        """Return the stored form of `value`: JSON and metadata. Raise `InvalidValue` if it would not round-trip."""
        data, unvalidated = None, False
        try:
            if self._is_plain_json(value):
                return self._encode(value)
            if self._is_plain_json is not self._matches_type and self._matches_type(value):
                data = self._encode(value)
                if self._needs_reload and not (
                    self._matches_type(decoded := self._decode(data)) and self._encode(decoded) == data
                ):
                    data = None
        except Exception:
            data = None  # `_dump_verified` hits the same error, and reports the field.
        if data is None:
            data, unvalidated = self._dump_verified(value)
        unset = self._unset_fields.collect(value) if self._unset_fields.is_needed else None
        if unset or unvalidated or self._renamed or self._removed:
            return data + SEPARATOR + encode_metadata(Metadata(unset, self._renamed, self._removed, unvalidated))
        return data

    def _dump_verified(self, value: T) -> tuple[bytes, bool]:
        """Return JSON that was loaded and compared with `value`, and whether it needs `Metadata.unvalidated`."""
        try:
            check_serializable(value)
            try:
                return self._dump_and_compare(value, self._converting_serializer, self._decoder), False
            except Exception:
                if self._fallback_serializer is None:
                    raise
            decoder, _ = self._get_adapted_decoder(None, self._has_sdk_types)
            return self._dump_and_compare(value, self._fallback_serializer, decoder), self._has_sdk_types
        except RoundTripError as error:
            raise InvalidValue(f"{self._format_path(error.path)}: {error}.") from error.__cause__
        except InvalidValue:
            raise
        except Exception as error:
            raise InvalidValue(f"{self._name} cannot be written as JSON: {error}") from error

    def _dump_and_compare(self, value: T, serializer: SchemaSerializer, decoder: _Decoder) -> bytes:
        try:
            data = serializer.to_json(value, round_trip=True, warnings=False)
        except Exception:
            check_serializable(value, _check_leaf_encodable)
            raise
        try:
            decoded, _ = self._load_json(data, decoder)
        except InvalidValue as error:
            if _is_invalid_json_error(error.__cause__):
                check_serializable(value, _check_leaf_encodable)
            raise InvalidValue(f"{error}. The value is rejected because it could not be loaded.") from error.__cause__
        check_round_trip(value, decoded, self._root_cursor)
        return data

    def load(self, data: bytes) -> T:
        """Decode the stored form `data`, ignoring fields that the type lacks.

        Raises `InvalidValue` if it does not match the type, or if a field looks renamed without a declaration.
        """
        if 0 not in data:  # No separator, and so no metadata.
            try:
                return self._decode(data)  # type: ignore[no-any-return]
            except Exception:
                pass  # The general path handles unknown fields and reports errors.
        return self.load_with_unknown_fields(data)[0]

    def load_with_unknown_fields(self, data: bytes) -> tuple[T, list[UnknownEntry] | None]:
        """Like `load`, and also return the ignored fields, at any depth."""
        body, _, trailer = data.partition(SEPARATOR)
        if not trailer:
            return self._load_json(body, self._decoder)
        metadata = decode_metadata(trailer)
        decoder, unset_fields = self._decoder, self._unset_fields
        if metadata.unvalidated or (metadata.renamed and metadata.renamed != self._renamed):
            decoder, unset_fields = self._get_adapted_decoder(metadata.renamed, metadata.unvalidated)
        loaded = self._load_json(body, decoder, metadata.removed)
        if metadata.unset:
            unset_fields.restore(loaded[0], metadata.unset)
        return loaded

    def _get_adapted_decoder(
        self, renamed: dict[str, list[str]] | None, unvalidated: bool
    ) -> tuple[_Decoder, UnsetFieldTracker]:
        """Return a decoder for values with this metadata. One is cached for each stored version of the type."""
        key = repr((renamed, unvalidated))
        if key not in self._adapted_decoders:
            schema = revert_renames(self._schema, renamed or {})
            decoder = _Decoder(sdk_types.disable_validation(schema) if unvalidated else schema)
            self._adapted_decoders[key] = decoder, UnsetFieldTracker(schema)
        return self._adapted_decoders[key]

    def _load_json(
        self, data: bytes, decoder: _Decoder, removed: list[str] | None = None
    ) -> tuple[T, list[UnknownEntry] | None]:
        try:
            return decoder.decode(data), None
        except Exception:
            pass  # The tolerant validator handles unknown fields and reports errors.
        value = self._validate(decoder.tolerant_validator, data)
        rejected_keys = decoder.find_unknown_keys(data)
        return value, decoder.walker.find_unknown_fields(value, from_json(data), rejected_keys, removed or ())

    def walk_objects(self, value: T, stored: Any) -> Iterator[ObjectNode]:
        """Yield each model, dataclass and dict in `value` with its part of `stored`, the value's parsed JSON."""
        return self._decoder.walker.walk(value, stored)

    def load_strict(self, data: bytes) -> T:
        """Decode external JSON. Raise `InvalidValue` if `data` does not match the type or has an unknown field."""
        data = data.removeprefix(BOM_UTF8)
        return self._validate(
            self._external_validator, self._decimal_quoter.quote_decimals(data) if self._decimal_quoter else data
        )

    def _validate(self, validator: BoundedValidator, data: bytes) -> T:
        try:
            return cast(T, validator.validate_json(data))
        except ValidationError as error:
            raise InvalidValue(self._format_validation_error(error)) from error
        except Exception as error:
            raise InvalidValue(f"{self._name}: a validator raised {error!r}") from error

    def _format_validation_error(self, error: ValidationError) -> str:
        """Return one message for each invalid path. Errors from the encoding that a value does not use are omitted."""
        if error.error_count() > _MAX_INSPECTED_ERRORS:
            return f"{self._name}: {error.error_count():,} fields are unknown or invalid. Send only the declared fields"
        problems: dict[str, str] = {}
        for detail in error.errors(include_url=False):
            if detail["input"] is MISSING_FIELD:
                detail["msg"] = "Field required"
            if core_schemas.CUSTOM_ENCODING_LABEL in detail["loc"] and detail["type"] in _ENCODING_MISMATCH_ERROR_TYPES:
                continue
            path = [
                segment
                for segment in detail["loc"]
                if segment not in (core_schemas.DEFAULT_ENCODING_LABEL, core_schemas.CUSTOM_ENCODING_LABEL)
            ]
            is_unknown_field = detail["type"] in _UNKNOWN_FIELD_ERROR_TYPES
            problems[self._format_path(path)] = (
                "no such field; check its spelling" if is_unknown_field else detail["msg"]
            )
        lines = [f"{location}: {reason}" for location, reason in list(problems.items())[:_MAX_REPORTED_ERRORS]]
        omitted_count = len(problems) - len(lines)
        return "; ".join(lines) + (f"; and {omitted_count} more" if omitted_count else "")

    def _format_path(self, path: Sequence[object]) -> str:
        segments = (
            f".{segment[:80]}" if isinstance(segment, str) and segment.isidentifier() else f"[{segment!r:.80}]"
            for segment in path[:_MAX_REPORTED_PATH_SEGMENTS]
        )
        return self._name + "".join(segments) + ("..." if len(path) > _MAX_REPORTED_PATH_SEGMENTS else "")


def _check_leaf_encodable(leaf: object) -> None:
    from_json(to_json(encode_untyped(leaf)))


def _is_invalid_json_error(error: BaseException | None) -> bool:
    return (
        isinstance(error, ValidationError) and error.error_count() == 1 and error.errors()[0]["type"] == "json_invalid"
    )


get_class_codec = cast("Callable[[type[T]], Codec[T]]", lru_cache(maxsize=4096)(Codec))
"""`get_codec` for an annotation that is known to be hashable, which saves a call."""


@overload
def get_codec(annotation: type[T]) -> Codec[T]: ...
@overload
def get_codec(annotation: Any) -> Codec[Any]: ...
def get_codec(annotation: Any) -> Codec[Any]:
    """Return the cached codec for `annotation`. Raise `InvalidValue` if the type has no JSON encoding."""
    try:
        return get_class_codec(annotation)
    except TypeError:  # `Annotated` metadata can be unhashable.
        return Codec(annotation)


class _UntypedCodec(Codec[Any]):
    """The codec for payloads without a declared type."""

    def _dump_verified(self, value: Any) -> tuple[bytes, bool]:
        data, _ = super()._dump_verified(value)
        return encode_exact(value) if contains_float_literal(value) else data, False


_UNTYPED_CODEC = _UntypedCodec(Any, "payload")


def dump_untyped(payload: object) -> bytes:
    """Encode an untyped `payload`. NaN and infinity are preserved; other values load as their JSON equivalents."""
    return _UNTYPED_CODEC.dump(payload)


def load_untyped(data: bytes) -> Any:
    """Decode the stored form `data` as dicts, lists and scalars."""
    return _UNTYPED_CODEC.load(data)


def parse_external_json(data: bytes) -> Any:
    """Parse external JSON, such that `dump_untyped` encodes its numbers with all their digits.

    Raises `InvalidValue` if `data` is not valid JSON.
    """
    data = data.removeprefix(BOM_UTF8)
    try:
        from_json(data)  # Stricter than the standard library on depth and surrogates, and builds no parse tree.
    except ValueError as error:
        raise InvalidValue(f"payload: Invalid JSON: {error}") from error
    return parse_exact(data)
