"""Encodes a step's arguments as JSON for people to read. Nothing loads the result, and encoding never fails.

A secret, and an object that is not data, is replaced by the name of its type.
"""

import inspect
import math
import os
import re
from collections.abc import Callable, Container, Mapping
from dataclasses import fields, is_dataclass
from datetime import date, time
from enum import Enum
from functools import cache, lru_cache
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any, Final

import msgspec
from pydantic import BaseModel

from raybus.actors.pydantic_internals import get_model_fields
from raybus.actors.serialization.fingerprint import IMMUTABLE_SCALAR_TYPES, get_record_fields, is_data
from raybus.actors.serialization.json_encoders import SEQUENCE_TYPES, SET_TYPES, encode_bytes
from raybus.actors.text import escape_surrogates

MAX_ARGUMENT_BYTES: Final = 16 * 2**20
"""The argument that takes a call's total beyond this size is replaced by the name of its type."""
_VALUE_OVERHEAD_BYTES = 16
_MAX_INLINE_BINARY_BYTES = 16 * 2**10
_MAX_DEPTH = 64
_MAX_INTEGER_BITS = 4_096
_MAX_NAME_SUFFIX_LENGTH = 16
"""The part of a name that `_SECRET_NAME` can match. A long key of a dict must not stay in the cache."""
_SECRET_LENGTHS = range(8, 512)
"""The lengths of the texts that are compared with the environment's secrets, and with `_SECRET_TEXT`."""
_SECRET_SUFFIX = (
    r"(((api|access|private|secret).?key|password|passwd|passphrase|secret|credential|cookie)s?"
    r"|token|auth|authorization)"
)
_SECRET_NAME = re.compile(f"{_SECRET_SUFFIX}$", re.IGNORECASE)
_SECRET_TEXT = re.compile(
    rf"bearer \S{{16,}}$|[\w+.-]+://(?=\S+$)([^/:@]*:[^/]+@|[^?]*\?.*{_SECRET_SUFFIX}=)", re.IGNORECASE
)
"""Matches a bearer token, and a URL with a password or a secret query parameter."""

_encode_json = msgspec.json.Encoder().encode


@lru_cache(maxsize=1_024)
def _is_secret_name(name: str) -> bool:
    return _SECRET_NAME.search(name) is not None


@cache
def _list_environment_secrets() -> frozenset[str]:
    return frozenset(value for name, value in os.environ.items() if name.endswith("_KEY") or _SECRET_NAME.search(name))


def _is_secret_text(text: str) -> bool:
    return len(text) in _SECRET_LENGTHS and (
        text in _list_environment_secrets() or _SECRET_TEXT.match(text) is not None
    )


def _list_hidden_fields(value: Any) -> list[str]:
    """Return the fields that the class of `value` excludes from its `repr` or its dump."""
    if isinstance(value, BaseModel):
        return [name for name, info in get_model_fields(type(value)).items() if info.exclude or not info.repr]
    return [field.name for field in fields(value) if not field.repr] if is_dataclass(value) else []


class _Describer:
    """Converts values to JSON values, and raises `OverflowError` once they total `MAX_ARGUMENT_BYTES`."""

    remaining_bytes = MAX_ARGUMENT_BYTES
    hides_nested_text = True
    """Whether the secret name of a mapping or a record applies to all of its values."""

    def describe(self, name: str, value: Any, ancestor_ids: tuple[int, ...]) -> Any:
        """`name` is that of the parameter, field or key that holds `value`."""
        is_text = isinstance(value, str)
        self.remaining_bytes -= _VALUE_OVERHEAD_BYTES + len(value) if is_text else _VALUE_OVERHEAD_BYTES
        if self.remaining_bytes < 0:
            raise OverflowError
        if type(value) is int and value.bit_length() < _MAX_INTEGER_BITS:
            return value
        type_name = type(value).__name__
        if is_text:
            if _is_secret_name(name[-_MAX_NAME_SUFFIX_LENGTH:]) or _is_secret_text(value):
                return type_name
            return str.__str__(value) if value.isascii() else escape_surrogates(value)
        if value is None or isinstance(value, bool):
            return value
        if isinstance(value, Enum):
            return self.describe(name, value.value, ancestor_ids)
        if isinstance(value, int):
            return int(value) if value.bit_length() < _MAX_INTEGER_BITS else type_name
        if isinstance(value, float):
            return float(value) if math.isfinite(value) else str(value)
        if isinstance(value, bytes | bytearray):
            is_hidden = len(value) > _MAX_INLINE_BINARY_BYTES or _is_secret_name(name[-_MAX_NAME_SUFFIX_LENGTH:])
            return type_name if is_hidden else self.describe(name, encode_bytes(value), ancestor_ids)
        if isinstance(value, date | time):
            return value.isoformat()
        if isinstance(value, IMMUTABLE_SCALAR_TYPES):
            return self.describe(name, value.__name__ if isinstance(value, type) else str(value), ancestor_ids)
        if not is_data(value) or id(value) in ancestor_ids or len(ancestor_ids) >= _MAX_DEPTH:
            return type_name
        return self._describe_container(name, value, (*ancestor_ids, id(value)))

    def _describe_container(self, name: str, value: Any, ancestor_ids: tuple[int, ...]) -> Any:
        if isinstance(value, (*SEQUENCE_TYPES, *SET_TYPES)):
            return [self.describe(name, item, ancestor_ids) for item in value]
        secret_name = name if self.hides_nested_text and _is_secret_name(name[-_MAX_NAME_SUFFIX_LENGTH:]) else ""
        if isinstance(value, Mapping):
            items = ((self.describe("", key, ancestor_ids), item) for key, item in value.items())
            return {str(key): self.describe(secret_name or str(key), item, ancestor_ids) for key, item in items}
        hidden_fields = _list_hidden_fields(value)
        return {
            field: type(item).__name__
            if field in hidden_fields
            else self.describe(secret_name or field, item, ancestor_ids)
            for field, item in (get_record_fields(value) or {}).items()
        }


def describe_arguments(arguments: Mapping[str, Any], schema_names: Container[str] = ()) -> dict[str, Any]:
    """Return the JSON values of `arguments`, which are keyed by parameter name.

    The arguments in `schema_names` hold JSON Schemas, in which a property named `password` contains no secret.
    """
    describer, described = _Describer(), {}
    for name, value in arguments.items():
        describer.hides_nested_text = name not in schema_names
        remaining_bytes = describer.remaining_bytes
        try:
            described[name] = describer.describe(name, value, ())
        except Exception:  # The value's own methods can raise anything.
            described[name], describer.remaining_bytes = type(value).__name__, remaining_bytes
    return described


def encode_arguments(arguments: Mapping[str, Any]) -> bytes:
    """Return the JSON of `describe_arguments`."""
    return _encode_json(describe_arguments(arguments))


def _list_parameter_names(function: Any) -> tuple[str, ...]:
    """Return the names of the positional parameters of a function, a method, a class or a callable object."""
    is_method = type(function) is MethodType
    target = function.__func__ if is_method else function
    if type(target) is FunctionType and not hasattr(target, "__wrapped__"):  # Much faster than `inspect.signature`.
        return target.__code__.co_varnames[is_method : target.__code__.co_argcount]
    if type(function) is BuiltinFunctionType:  # Its signature would be parsed from text at every call.
        return ()
    try:
        parameters = inspect.signature(function).parameters.values()
    except Exception:  # A class may have no signature, and a proxy's attributes can raise anything.
        return ()
    return tuple(parameter.name for parameter in parameters if parameter.kind < parameter.VAR_POSITIONAL)


def encode_call(function: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> bytes:
    """Return `encode_arguments` of a call. A positional argument whose name is unknown is keyed by its position."""
    names = _list_parameter_names(function)
    if len(names) < len(args):
        names += tuple(map(str, range(len(names) + 1, len(args) + 1)))
    return encode_arguments(dict(zip(names, args, strict=False), **kwargs))
