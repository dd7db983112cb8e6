"""Formats a handler's exception without the long runs of framework frames that separate the user's own."""

import os
import re
from itertools import groupby
from pathlib import Path
from traceback import StackSummary, TracebackException
from types import TracebackType
from typing import Any

_FRAMEWORK_PATH_PATTERN = re.compile(
    re.escape(f"{Path(__file__).parents[2]}{os.sep}")
    + r"|-packages[/\\](?:pydantic_ai|pydantic_graph|agents|langgraph|langchain|langchain_core)[/\\]"
    + r"|[/\\]contextlib\.py$"
)
"""Matches the files of raybus, of the agent frameworks that it runs, and of their context managers."""
_KEPT_FRAME_COUNT = 2
"""The frames that are kept at each end of a run of framework frames."""


class _CollapsingStack(StackSummary):
    def format(self, **options: Any) -> list[str]:
        lines = []
        for is_framework, group in groupby(self, lambda frame: bool(_FRAMEWORK_PATH_PATTERN.search(frame.filename))):
            frames = list(group)
            if is_framework and (omitted_count := len(frames) - 2 * _KEPT_FRAME_COUNT) > 1:
                lines += StackSummary(frames[:_KEPT_FRAME_COUNT]).format(**options)
                lines.append(f"  [{omitted_count} framework frames omitted]\n")
                frames = frames[-_KEPT_FRAME_COUNT:]
            lines += StackSummary(frames).format(**options)
        return lines


def format_traceback(error: BaseException, first_entry: TracebackType | None) -> str:
    """Return the traceback of `error` from `first_entry` on, with those of its causes and its group's members."""
    root = TracebackException(type(error), error, first_entry, lookup_lines=False, compact=True)
    pending = [root]
    for exception in pending:
        exception.stack = _CollapsingStack(exception.stack)
        pending += filter(None, [exception.__cause__, exception.__context__, *(exception.exceptions or ())])
    return "".join(root.format())
