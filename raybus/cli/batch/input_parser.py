"""Splits JSON or JSON Lines input into messages. JSON Lines are streamed in constant memory."""

import json
import re
from codecs import BOM_UTF8, BOM_UTF16_BE, BOM_UTF16_LE
from collections.abc import Callable, Iterator
from itertools import chain, dropwhile

InputRecord = tuple[int, bytes]
"""The number of the line on which a message starts, and the message's JSON."""
ChunkReader = Callable[[], bytes]
"""Returns the next available bytes, or `b""` at the end of the input."""

_DOCUMENT_BATCH_SIZE = 1000
_ARRAY_START_PATTERN = re.compile(rb"\[\s*(\{|\]?$)")
_WHITESPACE_PATTERN = re.compile(r"[ \t\r\n]*")
_MISSING_VALUE_ERRORS = ("Expecting value", "Expecting property")
_decode_json_prefix = json.JSONDecoder(parse_int=str, parse_float=str).raw_decode


def iter_record_batches(read_chunk: ChunkReader, max_bytes: int) -> Iterator[list[InputRecord]]:
    """Yield the input's messages in batches.

    The input is JSON Lines, unless it starts with an array or with an object that spans several lines.
    A line over `max_bytes` is truncated to a length that still exceeds `max_bytes`.
    Raises `ValueError` if the input is UTF-16 or UTF-32, or is a JSON document with invalid syntax.
    """
    line_batches = _iter_line_batches(read_chunk, max_bytes)
    first_lines: list[InputRecord] = []
    for batch in line_batches:
        first_lines += batch
        if len(first_lines) > 1 or (first_lines and _starts_with_object(first_lines[0][1])):
            break
    # Skip a leading comment or Markdown fence, so that the inner lines of a document are not taken for messages.
    json_lines = list(dropwhile(lambda record: not record[1].lstrip().startswith((b"{", b"[")), first_lines))
    if json_lines and _is_document_start(json_lines, max_bytes):
        yield from _split_document(list(chain(first_lines, *line_batches)))
    else:
        yield first_lines
        yield from line_batches


def _starts_with_object(line: bytes) -> bool:
    """Return whether `line` starts with a complete JSON object."""
    try:
        return isinstance(_decode_json_prefix(line.decode(errors="replace").strip())[0], dict)
    except (ValueError, RecursionError):
        return False


def _is_document_start(lines: list[InputRecord], max_bytes: int) -> bool:
    """Return whether `lines` start a JSON document rather than JSON Lines."""
    first_line = lines[0][1].strip()
    second_line = lines[1][1] if len(lines) > 1 else b""
    if _ARRAY_START_PATTERN.match(first_line):
        return not (first_line.endswith(b"]") and _starts_with_object(second_line))
    is_unclosed = first_line.startswith(b"{") and len(first_line) <= max_bytes and not _starts_with_object(first_line)
    return (
        is_unclosed and second_line.startswith((b" ", b"\t", b'"', b"}", b",")) and not _starts_with_object(second_line)
    )


def _iter_line_batches(read_chunk: ChunkReader, max_bytes: int) -> Iterator[list[InputRecord]]:
    """Yield the non-blank lines that each chunk completes."""
    line_count, partial_line, follows_carriage_return, is_array = 0, bytearray(), False, None
    while chunk := read_chunk():
        if not (line_count or partial_line) and chunk.startswith((BOM_UTF16_LE, BOM_UTF16_BE)):
            raise ValueError("The input is encoded as UTF-16 or UTF-32. Save it as UTF-8.")
        if is_array is None and (content := chunk.removeprefix(BOM_UTF8).lstrip()):
            is_array = content.startswith(b"[")  # An array may be on one line of any length.
        chunk, follows_carriage_return = (
            chunk.removeprefix(b"\n") if follows_carriage_return else chunk,
            chunk.endswith(b"\r"),
        )
        lines = chunk.splitlines()
        unterminated_line = b"" if not lines or chunk.endswith((b"\n", b"\r")) else lines.pop()
        if lines:
            lines[0], partial_line = bytes(partial_line + lines[0]), bytearray()
            numbered_lines = enumerate((line.removeprefix(BOM_UTF8) for line in lines), line_count + 1)
            yield [(line_number, line) for line_number, line in numbered_lines if line and not line.isspace()]
            line_count += len(lines)
        if is_array or len(partial_line) <= max_bytes + len(BOM_UTF8):
            partial_line += unterminated_line
    if (last_line := bytes(partial_line).removeprefix(BOM_UTF8)).strip():
        yield [(line_count + 1, last_line)]


def _split_document(lines: list[InputRecord]) -> Iterator[list[InputRecord]]:
    """Yield consecutive JSON values, with top-level arrays flattened. A syntax error raises before the first yield."""
    text = b"\n".join(line for _, line in lines).decode(errors="surrogateescape")
    records: list[InputRecord] = []
    line_index = previous_start = 0
    try:
        for start, end in _iter_value_spans(text):
            line_index, previous_start = line_index + text.count("\n", previous_start, start), start
            records.append((lines[line_index][0], text[start:end].encode(errors="surrogateescape")))
    except json.JSONDecodeError as error:
        position = f"line {lines[error.lineno - 1][0]}, column {error.colno}"
        hint = " JSON has no comments and no trailing commas." if error.msg.startswith(_MISSING_VALUE_ERRORS) else ""
        raise ValueError(
            f"The input is not valid JSON, so nothing was run. At {position}: {error.msg}.{hint}"
        ) from None
    except RecursionError:
        raise ValueError("The input is nested too deeply, so nothing was run.") from None
    for start in range(0, len(records), _DOCUMENT_BATCH_SIZE):
        yield records[start : start + _DOCUMENT_BATCH_SIZE]


def _iter_value_spans(text: str) -> Iterator[tuple[int, int]]:
    """Yield the start and end offsets of each top-level value or, for a top-level array, of each element."""

    def skip_whitespace(offset: int) -> int:
        return _WHITESPACE_PATTERN.match(text, offset).end()  # type: ignore[union-attr]

    offset = skip_whitespace(0)
    while offset < len(text):
        if text[offset] != "[":
            yield offset, (end := _decode_json_prefix(text, offset)[1])
            offset = skip_whitespace(end)
            continue
        offset = skip_whitespace(offset + 1)
        has_next_element = not text.startswith("]", offset)
        while has_next_element:
            yield offset, (end := _decode_json_prefix(text, offset)[1])
            offset = skip_whitespace(end)
            if has_next_element := text.startswith(",", offset):
                offset = skip_whitespace(offset + 1)
            elif not text.startswith("]", offset):
                raise json.JSONDecodeError("Expecting ',' or ']'", text, offset)
        offset = skip_whitespace(offset + 1)
