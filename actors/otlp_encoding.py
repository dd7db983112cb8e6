"""Encodes spans in the OTLP protobuf format, without the SDK's span objects, which cost over ten times as much.

The fields of a protobuf message can be concatenated in any order, so those that many spans share are encoded once.
The field numbers are those of `opentelemetry/proto/trace/v1/trace.proto`.
"""

import functools
import struct
from collections.abc import Mapping

from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import INVALID_SPAN_CONTEXT, SpanKind

from raybus.actors.tracing import INSTRUMENTATION_SCOPE

Attributes = Mapping[str, str | int]

_CACHE_SIZE = 4096

# A tag is `field_number << 3 | wire_type`.
_RESOURCE_SPANS_TAG = _KEY_TAG = _STRING_VALUE_TAG = b"\x0a"
_SCOPE_SPANS_TAG = _SPAN_TAG = _VALUE_TAG = b"\x12"
_INT_VALUE_TAG = b"\x18"
_NAME_TAG = b"\x2a"
_KIND_TAG = b"\x30"
_START_TIME_TAG = b"\x39"
_END_TIME_TAG = b"\x41"
_ATTRIBUTE_TAG = b"\x4a"
_LINK_TAG = b"\x6a"
_UNSET_STATUS = b"\x7a\x00"

_pack_times = struct.Struct("<cQcQ").pack


def _encode_varint(value: int) -> bytes:
    value &= 0xFFFF_FFFF_FFFF_FFFF
    encoded = bytearray()
    while value > 0x7F:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    encoded.append(value)
    return bytes(encoded)


@functools.lru_cache(_CACHE_SIZE)
def _encode_header(tag: bytes, length: int) -> bytes:
    return tag + _encode_varint(length)


def _encode_field(tag: bytes, content: bytes) -> bytes:
    return _encode_header(tag, len(content)) + content


@functools.lru_cache(_CACHE_SIZE)
def _encode_string_attribute_prefix(key: str, length: int) -> bytes:
    """Return the bytes of the attribute `key` that precede its string value of `length` bytes."""
    prefix = _encode_header(_STRING_VALUE_TAG, length)
    prefix = _encode_field(_KEY_TAG, key.encode()) + _encode_header(_VALUE_TAG, len(prefix) + length) + prefix
    return _encode_header(_ATTRIBUTE_TAG, len(prefix) + length) + prefix


@functools.lru_cache(_CACHE_SIZE)
def _encode_integer_attribute(key: str, value: int) -> bytes:
    encoded_value = _encode_field(_VALUE_TAG, _INT_VALUE_TAG + _encode_varint(value))
    return _encode_field(_ATTRIBUTE_TAG, _encode_field(_KEY_TAG, key.encode()) + encoded_value)


def _append_attributes(parts: list[bytes], attributes: Attributes) -> None:
    for key, value in attributes.items():
        if isinstance(value, str):
            content = value.encode()
            parts += _encode_string_attribute_prefix(key, len(content)), content
        else:
            parts.append(_encode_integer_attribute(key, value))


def encode_shared_fields(name: str, kind: SpanKind, attributes: Attributes) -> bytes:
    """Encode the `name`, `kind` and constant `attributes` of spans whose status is unset."""
    parts = [_encode_field(_NAME_TAG, name.encode()), _KIND_TAG, _encode_varint(kind.value + 1), _UNSET_STATUS]
    _append_attributes(parts, attributes)
    return b"".join(parts)


def encode_span(
    shared_fields: bytes,
    traceparent: str,
    parent_traceparent: str,
    start_nanoseconds: int,
    end_nanoseconds: int,
    attributes: Attributes,
    links: tuple[str, ...],
) -> bytes:
    """Encode one element of `ScopeSpans.spans`. `parent_traceparent` is empty for a root. `links` are traceparents."""
    # In hexadecimal, like the ids: 0a10 starts `trace_id`, 1208 `span_id` and 2208 `parent_span_id`. 8501 starts a
    # span's `flags` and 35 a link's, which are 0x300 if the parent or the linked span is remote, and otherwise 0x100.
    parent_fields = f"2208{parent_traceparent[36:52]}850100030000" if parent_traceparent else "850100010000"
    parts = [
        shared_fields,
        bytes.fromhex(f"0a10{traceparent[3:35]}1208{traceparent[36:52]}{parent_fields}"),
        _pack_times(_START_TIME_TAG, start_nanoseconds, _END_TIME_TAG, end_nanoseconds),
    ]
    _append_attributes(parts, attributes)
    for link in links:
        parts.append(_encode_field(_LINK_TAG, bytes.fromhex(f"0a10{link[3:35]}1208{link[36:52]}3500030000")))
    content = b"".join(parts)
    return _encode_header(_SPAN_TAG, len(content)) + content


class RequestEncoder:
    """Wraps encoded spans in an `ExportTraceServiceRequest`, with `resource` and raybus's instrumentation scope."""

    def __init__(self, resource: Resource) -> None:
        from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans

        scope = InstrumentationScope(INSTRUMENTATION_SCOPE)
        placeholder_span = ReadableSpan("", INVALID_SPAN_CONTEXT, resource=resource, instrumentation_scope=scope)
        resource_spans = encode_spans([placeholder_span]).resource_spans[0]
        scope_spans = resource_spans.scope_spans.pop()
        scope_spans.ClearField("spans")
        self._resource_fields: bytes = resource_spans.SerializeToString()
        self._scope_fields: bytes = scope_spans.SerializeToString()

    def encode_request(self, spans: list[bytes]) -> bytes:
        """Return the serialized request for `spans`, which come from `encode_span`."""
        length = len(self._scope_fields) + sum(map(len, spans))
        prefix = self._resource_fields + _SCOPE_SPANS_TAG + _encode_varint(length)
        prefix = _RESOURCE_SPANS_TAG + _encode_varint(len(prefix) + length) + prefix
        return b"".join([prefix, self._scope_fields, *spans])
