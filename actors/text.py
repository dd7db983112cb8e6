"""Makes users' text safe to store and to display."""

import re

_CONTROL_CHARACTERS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_GROUP_MEMBER_SEPARATOR = re.compile(r"^ +(?:\+-)?\+-+ \d+ -+$", re.MULTILINE)
_GROUP_MARGIN = re.compile(r"^ +\| ?", re.MULTILINE)
_GROUP_HEADER = re.compile(r"\(\d+ sub-exceptions?\)$")
_FRAME_LOCATION = re.compile(r'^[ |]+(File ".+", line \d+, in \S+)$', re.MULTILINE)


def escape_control_characters(text: str) -> str:
    """Escape terminal control characters and lone surrogates. Tabs and newlines are kept."""
    return _CONTROL_CHARACTERS.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def escape_surrogates(text: str) -> str:
    """Replace lone surrogates, which UTF-8 cannot encode, with backslash escapes."""
    return text.encode(errors="backslashreplace").decode()


def truncate_middle(text: str, max_length: int) -> str:
    """Return `text` with its middle removed if it is longer than `max_length` characters."""
    if len(text) <= max_length:
        return text
    return f"{text[: max_length // 2]}\n[{len(text) - max_length:,} characters left out]\n{text[-max_length // 2 :]}"


def summarize_traceback(detail: str) -> str:
    """Return the line of a traceback that names its last exception, or else the text's first line.

    An exception group gives its first leaf.
    """
    blocks = _GROUP_MEMBER_SEPARATOR.split(detail.partition("\nThe events that led here")[0])
    summaries = [_find_exception_line(_GROUP_MARGIN.sub("", block)) for block in blocks[1:] or blocks]
    return next((line for line in summaries if not _GROUP_HEADER.search(line)), summaries[0])[:500]


def _find_exception_line(block: str) -> str:
    _, frame_start, lines = block.strip().rpartition('\n  File "')
    return next((line for line in lines.split("\n")[bool(frame_start) :] if line and not line.startswith(" ")), "")


def find_error_type(detail: str) -> str:
    """Return the name of the exception that `summarize_traceback` selects, or an empty string if there is none."""
    name = summarize_traceback(detail).partition(":")[0]
    return name if re.fullmatch(r"[\w.<>]{1,200}", name) else ""


def redact_traceback(detail: str) -> str:
    """Return only the frame locations and the exception type of `detail`, or an empty string if it has no frames."""
    frames = [f"  {location}" for location in _FRAME_LOCATION.findall(detail)]
    return "\n".join(["Traceback (most recent call last):", *frames, find_error_type(detail)]) if frames else ""


def format_install_hint(extra: str) -> str:
    """Return how to install an `extra`. raybus is not on PyPI, where its name could be another package's."""
    return f"Install it from your clone of raybus: pip install 'path/to/clone[{extra}]'"
