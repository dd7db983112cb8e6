"""Hashes a call's arguments identically in every process. Journals store these hashes, so they must not change."""

import re
from array import array
from collections import ChainMap, OrderedDict, UserDict, UserList, UserString
from collections.abc import Callable, ItemsView, Iterable, Iterator, KeysView, ValuesView
from contextlib import suppress
from dataclasses import MISSING, dataclass, field, fields, is_dataclass
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from functools import partial
from hashlib import blake2b
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network
from pathlib import PurePath
from types import BuiltinFunctionType, FunctionType, MappingProxyType, MethodType, SimpleNamespace
from typing import Any, get_args, get_origin
from uuid import UUID
from zoneinfo import ZoneInfo

from msgspec import Struct, msgpack, structs
from pydantic import AnyUrl, BaseModel

from raybus.actors.blob import Blob
from raybus.actors.pydantic_internals import get_model_fields
from raybus.actors.serialization.json_encoders import SEQUENCE_TYPES, SET_TYPES, get_field_values

_STRINGIFIED_TYPES = (
    *(Decimal, Fraction, complex, range, timedelta, UUID, PurePath, ZoneInfo, AnyUrl, UserString),
    *(IPv4Address, IPv6Address, IPv4Network, IPv6Network, Blob),
)
IMMUTABLE_SCALAR_TYPES = (str, int, float, bytes, type(None), Enum, date, time, type, *_STRINGIFIED_TYPES)
PRIMITIVE_TYPES = frozenset({str, int, bool, bytes, type(None)})
_MAPPING_TYPES = (dict, MappingProxyType, UserDict, ChainMap)
_DATA_TYPES = (*IMMUTABLE_SCALAR_TYPES, *SEQUENCE_TYPES, *SET_TYPES, *_MAPPING_TYPES, BaseModel, Struct)

_FieldGetter = Callable[[Any], dict[str, Any] | None]


@dataclass(slots=True)
class _HashFrame:
    """A container whose children are being hashed."""

    value: object
    children: Iterator[object]
    is_ordered: bool
    digests: list[bytes] = field(default_factory=list)


def compute_fingerprint(*args: object, **kwargs: object) -> str:
    """Hash `args` and `kwargs` by content. An object that is not data, such as a client, is hashed by type name.

    A field that was left to its default is excluded, so adding or removing one changes no hash.
    """
    return _hash_arguments(args, kwargs, get_identifying_fields)


def compute_format_1_fingerprint(*args: object, **kwargs: object) -> str:
    """Hash arguments as journal format 1 does, with the fields that were left unset."""
    return _hash_arguments(args, kwargs, _get_format_1_fields)


def _hash_arguments(args: tuple[object, ...], kwargs: dict[str, object], get_fields: _FieldGetter) -> str:
    if not kwargs and PRIMITIVE_TYPES.issuperset(map(type, args)):
        try:
            return blake2b(b"plain\0" + msgpack.encode(args), digest_size=16).hexdigest()
        except (OverflowError, UnicodeEncodeError):
            pass
    stack = [_HashFrame(None, iter((args, kwargs)), True)]
    depths: dict[int, int] = {}
    # The reference to the value keeps its id from being reused.
    hashed: dict[int, tuple[object, bytes]] = {}
    while True:
        frame = stack[-1]
        for child in frame.children:
            if id(child) in hashed:
                frame.digests.append(hashed[id(child)][1])
            elif id(child) in depths:
                frame.digests.append(_compute_digest("cycle", b"%d" % (len(stack) - depths[id(child)])))
            elif isinstance(content := _get_content(child, get_fields), bytes):
                frame.digests.append(_compute_digest(type(child).__name__, content))
            else:
                depths[id(child)] = len(stack)
                stack.append(_HashFrame(child, iter(content[0]), content[1]))
                break
        else:
            stack.pop()
            digests = frame.digests if frame.is_ordered else sorted(frame.digests)
            digest = _compute_digest(type(frame.value).__name__, b"".join(digests))
            if not stack:
                return digest.hex()
            del depths[id(frame.value)]
            hashed[id(frame.value)] = (frame.value, digest)
            stack[-1].digests.append(digest)


def _compute_digest(name: str, content: bytes) -> bytes:
    # Callers pass `__name__`: a class pickled by value loses its `__qualname__`.
    digest = blake2b(name.encode() + b"\0", digest_size=16)
    digest.update(content)
    return digest.digest()


def _get_content(value: Any, get_fields: _FieldGetter) -> bytes | tuple[Iterable[object], bool]:
    """Return a leaf's bytes, or a container's children and whether their order is significant."""
    if isinstance(value, Enum):
        return [value.name or value.value], True
    if isinstance(value, str):
        return value.encode(errors="surrogatepass")
    if isinstance(value, int):
        return b"%x" % value
    if isinstance(value, float):
        return value.hex().encode()
    if isinstance(value, bytes | bytearray):
        return bytes(value)
    if value is None:
        return b""
    if isinstance(value, (*SEQUENCE_TYPES, UserList, KeysView, ValuesView, ItemsView)):
        return list(value), True
    if isinstance(value, _MAPPING_TYPES):
        return list(value.items()), isinstance(value, OrderedDict)
    if isinstance(value, SET_TYPES):
        return list(value), False
    if isinstance(value, date | time):
        return f"{value.isoformat()} {getattr(getattr(value, 'tzinfo', None), 'key', '')}".encode()
    if isinstance(value, _STRINGIFIED_TYPES):
        return str(value).encode(errors="surrogatepass")
    if isinstance(value, type | FunctionType | BuiltinFunctionType | MethodType):
        return str(value.__name__).encode()
    if (field_values := get_fields(value)) is not None:
        return list(field_values.items()), False
    if (children := _get_special_children(value)) is not None:
        return children, True
    return b""


def is_data(value: object) -> bool:
    """Return whether `compute_fingerprint` hashes `value` by its content, and not only by its type name."""
    return isinstance(value, _DATA_TYPES) or is_dataclass(type(value))


def get_identifying_fields(value: Any) -> dict[str, Any] | None:
    """Return the explicitly set fields of a model or other record, or `None` if `value` is not a record."""
    if (field_values := get_record_fields(value)) is None:
        return None
    if isinstance(value, BaseModel):
        for name, info in get_model_fields(type(value)).items():
            if name in field_values and name not in value.model_fields_set and not info.is_required():
                get_default = partial(info.get_default, call_default_factory=True, validated_data=vars(value))
                if not _is_modified_in_place(field_values[name], get_default):
                    del field_values[name]
    elif is_dataclass(type(value)):
        # A dataclass does not record which fields were passed, so one that equals its default is treated as unset.
        for spec in fields(value):
            default = spec.default if spec.default_factory is MISSING else spec.default_factory()
            if (
                default is not MISSING
                and spec.name in field_values
                and compute_fingerprint(field_values[spec.name]) == compute_fingerprint(default)
            ):
                del field_values[spec.name]
    return field_values


def _is_modified_in_place(value: object, get_default: Callable[[], object]) -> bool:
    """Return whether an unset field's container was mutated, which pydantic does not track."""
    if isinstance(value, IMMUTABLE_SCALAR_TYPES):
        return False
    default_hash = compute_fingerprint(get_default())
    return compute_fingerprint(value) != default_hash and compute_fingerprint(get_default()) == default_hash


def _get_format_1_fields(value: Any) -> dict[str, Any] | None:
    """Omit the fields that a class of raybus has gained since format 1."""
    field_values, added_names = get_record_fields(value), getattr(type(value), "__format_2_fields__", ())
    return field_values and {name: item for name, item in field_values.items() if name not in added_names}


def get_record_fields(value: Any) -> dict[str, Any] | None:
    """Return all fields of a model or other record, or `None` if `value` is not a record."""
    if isinstance(value, SimpleNamespace):
        return vars(value)
    if isinstance(value, Struct):
        return structs.asdict(value)
    if attrs_fields := getattr(type(value), "__attrs_attrs__", None):
        return {attribute.name: getattr(value, attribute.name, None) for attribute in attrs_fields}
    return get_field_values(value)


def _get_special_children(value: Any) -> list[object] | None:
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, slice):
        return [value.start, value.stop, value.step]
    if isinstance(value, re.Pattern):
        return [value.pattern, value.flags]
    if isinstance(value, BaseException):
        return list(value.args)
    if isinstance(value, memoryview | array):
        view = memoryview(value)
        return [view.format, view.shape, view.tobytes()]
    if origin := get_origin(value):
        return [origin, *get_args(value)]
    if hasattr(type(value), "__array__"):
        with suppress(TypeError, RuntimeError):  # A tensor on a GPU does not convert.
            ndarray = value.__array__()
            # The bytes of an array of objects are addresses.
            elements = ndarray.tolist() if ndarray.dtype.hasobject else ndarray.tobytes()
            return [str(ndarray.dtype), ndarray.shape, elements, getattr(value, "columns", None)]
        return [value.tolist()] if hasattr(value, "tolist") else None
    return None
