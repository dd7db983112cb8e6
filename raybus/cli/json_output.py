"""JSON encoding for standard output. This is separate from `rendering`, so that `--json` does not import rich."""

import re

import msgspec

_C1_CONTROL_PATTERN = re.compile(rb"\xc2[\x80-\x9f]")
_encode_json = msgspec.json.Encoder().encode


def encode_json_line(value: object) -> bytes:
    """Return `value` as one line of JSON. C1 control characters are escaped, because some terminals interpret them."""
    line = _encode_json(value)
    return (line if line.isascii() else _C1_CONTROL_PATTERN.sub(lambda match: b"\\u%04x" % match[0][1], line)) + b"\n"
