"""Prints reports as text for a terminal.

Every string passes through `_to_text`, so that app data is never interpreted as markup or as escape sequences.
"""

import json
import os
import shlex
import sys
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from functools import cache
from itertools import groupby
from typing import TYPE_CHECKING, Any

import click
from rich.console import Console
from rich.table import Table
from rich.text import Text

from raybus.actors.text import escape_control_characters, summarize_traceback
from raybus.reports import schemas
from raybus.schedules.listing import ScheduleInfo

if TYPE_CHECKING:
    from raybus.client.results import SessionInfo

_STATUS_STYLES = {
    "done": "green", "degraded": "yellow", "failed": "red", "cancelled": "dim", "stopped": "dim",
    "running": "cyan", "open": "cyan", "waiting": "magenta", "restarting": "yellow", "unhandled": "red",
    "interrupted": "yellow", "in_doubt": "red",
}  # fmt: skip
_NUMERIC_COLUMNS = {
    "REPLICAS", "QUEUED", "BUSY", "TURNS", "FAILURES", "TOKENS", "RESTARTS", "STEPS", "TOOK", "MEAN", "PID",
    "REQUESTS", "INPUT", "OUTPUT", "CACHED", "COST",
}  # fmt: skip
_WRAPPED_COLUMNS = {"CAUSE", "DETAIL", "MESSAGE"}
_MIN_WRAPPED_COLUMN_WIDTH = 24
_PAYLOAD_PREVIEW_LENGTH = 80
_STEP_PAYLOAD_LENGTH = 400
_EVENT_PAYLOAD_LENGTH = 1_000
_MAX_TREE_INDENT_LEVELS = 24
_MAX_RESTART_ROWS = 5

TextLike = str | int | Text


class _PipeAwareConsole(Console):
    """Propagates `BrokenPipeError`, on which rich would exit with code 1."""

    def on_broken_pipe(self) -> None:
        raise BrokenPipeError


def _get_console() -> Console:
    return _get_console_for_file(sys.stdout)


@cache
def _get_console_for_file(file: Any) -> Console:
    """Return a console that writes to `file`. Output to a pipe is not wrapped, so that each row is one line."""
    color_system: Any = None if os.environ.get("NO_COLOR") else "auto"
    return _PipeAwareConsole(file=file, width=None if file.isatty() else 100_000, color_system=color_system)


def _to_text(value: TextLike, style: str = "") -> Text:
    if isinstance(value, Text):
        return value
    if isinstance(value, int):
        line = f"{value:,}"
    else:
        line = escape_control_characters(value).replace("\n", "\\n").replace("\t", "\\t")
    encoding = sys.stdout.encoding or "utf-8"
    return Text(line.encode(encoding, "backslashreplace").decode(encoding), style)


def _print_line(*segments: TextLike) -> None:
    _get_console().print(Text.assemble(*map(_to_text, segments)), soft_wrap=True)


def _style_status(status: str) -> Text:
    return _to_text(status, _STATUS_STYLES.get(status, ""))


def _print_table(header: str, rows: Iterable[Sequence[TextLike]]) -> None:
    """Print a table whose column names are the words of `header`.

    In a narrow terminal only `_WRAPPED_COLUMNS` shrink, because an id that is wrapped or truncated cannot be copied.
    """
    column_names, text_rows = header.split(), [[_to_text(cell) for cell in row] for row in rows]
    table, min_table_width = Table(box=None, pad_edge=False, header_style="bold"), 0
    for index, name in enumerate(column_names):
        width, is_wrapped = max(len(name), *(row[index].cell_len for row in text_rows)), name in _WRAPPED_COLUMNS
        min_table_width += (min(width, _MIN_WRAPPED_COLUMN_WIDTH) if is_wrapped else width) + 2
        table.add_column(
            name, justify="right" if name in _NUMERIC_COLUMNS else "left", no_wrap=not is_wrapped, overflow="fold"
        )
    for row in text_rows:
        table.add_row(*row)
    console = _get_console()
    options = console.options.update(width=max(min_table_width, console.width))
    for segments in console.render_lines(table, options, pad=False):
        line = Text.assemble(*((segment.text, segment.style or "") for segment in segments))
        line.rstrip()
        _print_line(line)


def _format_local_time(timestamp: str) -> str:
    return f"{datetime.fromisoformat(timestamp).astimezone():%Y-%m-%d %H:%M:%S}"


def _format_duration(seconds: float | None) -> str:
    if seconds is None:
        return ""
    for unit, unit_seconds in (("d", 86_400), ("h", 3_600), ("min", 60), ("s", 1)):
        if seconds >= unit_seconds:
            return f"{seconds / unit_seconds:.1f} {unit}"
    return f"{seconds * 1000:.0f} ms"


def _format_quantity(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _format_payload(payload_view: Mapping[str, Any], max_length: int | None) -> str:
    is_truncated = payload_view.get("clipped", False)
    text: str = payload_view["payload"] if is_truncated else json.dumps(payload_view["payload"], ensure_ascii=False)
    return f"{text[:max_length]}..." if is_truncated or (max_length is not None and len(text) > max_length) else text


def _print_next_page_hint(cursor: str | None) -> None:
    if cursor is not None:
        option = escape_control_characters(f"--cursor={shlex.quote(cursor)}")
        click.echo(f"There are more rows. Raise --limit, or continue with {option}.", err=True)


def _format_agent_name(agent: schemas.Agent) -> str:
    return f"{agent['name']} (human)" if agent["human"] else agent["name"]


def _build_agent_row(agent: schemas.Agent) -> Sequence[TextLike]:
    mean_turn_seconds = agent["seconds"] / agent["turns"] if agent["turns"] else None
    return (
        _format_agent_name(agent), agent["replicas"], agent["queued"], agent["busy"], agent["turns"],
        _format_duration(mean_turn_seconds), agent["failures"], agent["tokens"],
    )  # fmt: skip


def _build_process_row(process: schemas.Process) -> Sequence[TextLike]:
    suffix = f" ({process['strategy']})" if process["strategy"] else f"[{process['index']}]"
    label = "  " * process["depth"] + process["name"] + suffix
    return label, _style_status(process["status"]), str(process["pid"]), process["node"][:8], process["restarts"]


def _build_restart_row(restart: schemas.Restart) -> Sequence[TextLike]:
    return _format_local_time(restart["time"]), restart["child"], summarize_traceback(restart["cause"])


def print_status(status: schemas.AppStatus) -> None:
    """Print an app's counts and agents and, if it is running, its processes and latest restarts."""
    _print_line(_to_text(status["app"], "bold"), " is ", _style_status("running" if status["live"] else "stopped"))
    _print_line(
        f"{_format_quantity(status['running'], 'run')} running, {status['waiting']:,} waiting, "
        f"{_format_quantity(status['dead_letters'], 'dead letter')}, {_format_quantity(status['requests'], 'request')}"
    )
    _print_line()
    if not status["live"]:
        _print_table("AGENT QUEUED", ((_format_agent_name(agent), agent["queued"]) for agent in status["agents"]))
        return
    _print_table("AGENT REPLICAS QUEUED BUSY TURNS MEAN FAILURES TOKENS", map(_build_agent_row, status["agents"]))
    _print_line()
    _print_table("PROCESS STATUS PID NODE RESTARTS", map(_build_process_row, status["tree"]))
    if latest_restarts := status["restarts"][-_MAX_RESTART_ROWS:]:
        _print_line()
        _print_table("RESTARTED CHILD CAUSE", map(_build_restart_row, latest_restarts))


def _build_run_row(run: schemas.RunSummary) -> Sequence[TextLike]:
    session = "" if run["session"].endswith(run["id"]) else run["session"]
    return (
        run["id"], _style_status(run["status"]), run["topic"], _format_local_time(run["started"]),
        _format_duration(run["seconds"]), run["steps"], run["tokens"], session,
    )  # fmt: skip


def print_runs(page: schemas.RunPage) -> None:
    """Print a page of runs as a table."""
    if not page["runs"]:
        click.echo("No runs match.", err=True)
        return
    _print_table("RUN STATUS TOPIC STARTED TOOK STEPS TOKENS SESSION", map(_build_run_row, page["runs"]))
    _print_next_page_hint(page["next"])


def _build_dead_letter_row(dead_letter: schemas.DeadLetter) -> Sequence[TextLike]:
    state = dead_letter["state"]
    reason = _to_text(
        dead_letter["reason"] + (" (handled)" if state == "handled" else ""), _STATUS_STYLES.get(state, "")
    )
    return (
        dead_letter["run"], _format_local_time(dead_letter["time"]), dead_letter["agent"], dead_letter["topic"],
        reason, summarize_traceback(dead_letter["detail"]),
    )  # fmt: skip


def print_dead_letters(page: schemas.DeadLetterPage) -> None:
    """Print a page of dead letters as a table."""
    if not page["dead_letters"]:
        click.echo("There are no dead letters.", err=True)
        return
    _print_table("RUN TIME AGENT TOPIC REASON DETAIL", map(_build_dead_letter_row, page["dead_letters"]))
    _print_next_page_hint(page["next"])


def _build_request_row(request: schemas.Request) -> Sequence[TextLike]:
    expiry = _format_local_time(request["expires"]) if request["expires"] else "never"
    return (
        request["id"], request["topic"], _format_local_time(request["time"]), expiry,
        " or ".join(request["answers"]), _format_payload(request, max_length=None),
    )  # fmt: skip


def print_requests(requests: list[schemas.Request]) -> None:
    """Print human requests as a table. Payloads are not truncated, because the reader decides on them."""
    if not requests:
        click.echo("There are no open human requests.", err=True)
        return
    _print_table("REQUEST TOPIC SINCE EXPIRES ANSWER MESSAGE", map(_build_request_row, requests))


def _format_cost(figures: schemas.UsageFigures) -> str:
    return "unknown" if figures["cost"] is None else f"${figures['cost']}"


def _build_usage_row(tenant: TextLike, model: str, figures: schemas.UsageFigures) -> Sequence[TextLike]:
    return (
        tenant, model, figures["request_count"], figures["input_tokens"], figures["output_tokens"],
        figures["cached_tokens"], _format_cost(figures),
    )  # fmt: skip


def print_usage(page: schemas.UsagePage) -> None:
    """Print a page of usage as a table, with the total of all pages on the first."""
    if not page["usage"]:
        click.echo("No usage matches.", err=True)
        return
    rows = [_build_usage_row(row["tenant"] or _to_text("(none)", "dim"), row["model"], row) for row in page["usage"]]
    if page["total"] is not None:
        rows.append(_build_usage_row(_to_text("(total)", "bold"), "", page["total"]))
    _print_table("TENANT MODEL REQUESTS INPUT OUTPUT CACHED COST", rows)
    _print_next_page_hint(page["next"])


def print_schedules(schedules: list[ScheduleInfo]) -> None:
    """Print schedules as a table, each with its next time in its own time zone."""
    if not schedules:
        click.echo("The app has no schedules.", err=True)
        return
    rows = (
        (
            schedule.name,
            schedule.cron or f"every {schedule.every:g} s",
            schedule.timezone,
            schedule.next_at.isoformat(" ", "seconds"),
            schedule.last_run or "",
        )
        for schedule in schedules
    )
    _print_table("SCHEDULE WHEN TIMEZONE NEXT LAST_RUN", rows)


def print_sessions(sessions: "list[SessionInfo]", next_cursor: str | None) -> None:
    """Print a page of sessions as a table."""
    if not sessions:
        click.echo("No sessions match.", err=True)
        return
    rows = ((session.name, _format_local_time(session.updated_at.isoformat())) for session in sessions)
    _print_table("SESSION UPDATED", rows)
    _print_next_page_hint(next_cursor)


def print_event(event: Mapping[str, Any]) -> None:
    """Print one event on one line."""
    local_time = f"{datetime.fromisoformat(event['time']).astimezone():%H:%M:%S.%f}"[:-3]
    _print_line(
        _to_text(f"{local_time} {event['run']} ", "dim"),
        _to_text(event["topic"], "bold"),
        f" from {event['source']} " if event["source"] else " ",
        _format_payload(event, _EVENT_PAYLOAD_LENGTH),
    )


def print_run(report: schemas.RunReport, *, full_payloads: bool) -> None:
    """Print a run's summary and causal tree. Payloads are truncated unless `full_payloads` is set."""
    duration = f" in {_format_duration(report['seconds'])}" if report["ended"] else ""
    totals = f"{duration}, {_format_quantity(report['steps'], 'step')}, {_format_quantity(report['tokens'], 'token')}"
    _print_line(_to_text(report["id"], "bold"), " ", _style_status(report["status"]), totals)
    properties = {
        "started": _format_local_time(report["started"]),
        "session": report["session"],
        "tenant": report["tenant"],
        "priority": report["priority"],
        "cost": _format_cost(report["usage"]) if report["usage"] and report["usage"]["cost"] != "0" else None,
        "caused by": report["origin"],
        "forked at": report["fork"] and report["fork"]["event"],
        "trace": report["trace_id"],
    }
    _print_line(_to_text(", ".join(f"{name} {value}" for name, value in properties.items() if value), "dim"))
    _print_line()
    _print_causal_tree(report["tree"], max_payload_length=None if full_payloads else _PAYLOAD_PREVIEW_LENGTH)
    if report["retryable"]:
        _print_line()
        _print_line(_to_text("`raybus retry` reopens this run at its dead letters.", "dim"))


def print_steps(steps: list[schemas.StepView], *, full_payloads: bool) -> None:
    """Print each of `steps` under its turn. Arguments and results are truncated unless `full_payloads` is set."""
    if not steps:
        _print_line("This run has no steps.")
    indents: dict[str | None, str] = {None: ""}
    for (_, attempt), turn_steps in groupby(steps, key=lambda step: (step["turn"], step["attempt"])):
        for position, step in enumerate(turn_steps):
            if not position:
                _print_line(_to_text(step["agent"], "bold"), f"  event {step['event']}, attempt {attempt}")
            indent = indents[step["id"]] = indents[step["parent"]] + "  "
            _print_step(step, indent, max_payload_length=None if full_payloads else _STEP_PAYLOAD_LENGTH)


def _print_step(step: schemas.StepView, indent: str, max_payload_length: int | None) -> None:
    usage = step["usage"]
    details = [step["kind"], "reused" if step["is_reused"] else _format_duration(step["duration"])]
    if usage["request_count"]:
        details += [_format_quantity(usage["input_tokens"] + usage["output_tokens"], "token"), _format_cost(usage)]
    name, status = _to_text(step["name"], "bold"), _style_status(step["status"])
    _print_line(indent, step["id"], " ", name, "  ", status, "  ", ", ".join(filter(None, details)))
    for label, payload in (("arguments", step["arguments"]), ("result", step["result"])):
        if payload is not None:
            _print_line(indent, _to_text(f"  {label} {_format_payload(payload, max_payload_length)}", "dim"))
    if step["error"]:
        _print_line(indent, _to_text(f"  {step['error']}", "red"))


def _print_causal_tree(nodes: list[schemas.CausalNode], max_payload_length: int | None) -> None:
    last_child_ids = {node["parent"]: node["id"] for node in nodes}
    is_unicode = _get_console().encoding.startswith("utf")
    middle_connector, last_connector, vertical_guide = ("├─ ", "└─ ", "│  ") if is_unicode else ("|- ", "`- ", "|  ")
    indents: list[str] = []
    for node in nodes:
        del indents[node["depth"] :]
        is_last_child = last_child_ids[node["parent"]] == node["id"]
        ancestor_indent = "".join(indents[-_MAX_TREE_INDENT_LEVELS:])
        connector = (last_connector if is_last_child else middle_connector) if node["depth"] else ""
        indents.append(("   " if is_last_child else vertical_guide) if node["depth"] else "")
        _print_line(_to_text(ancestor_indent + connector, "dim"), *_build_node_segments(node, max_payload_length))
        child_guide = vertical_guide if node["id"] in last_child_ids else "   "
        detail_indent = _to_text(ancestor_indent + indents[-1] + child_guide, "dim")
        for failure in node["failures"]:
            _print_line(detail_indent, _to_text(f"{failure['reason']} ({failure['state']}):", "red"))
            for line in failure["detail"].split("\n"):
                _print_line(detail_indent, line)
        if node["waits_for"]:
            _print_line(detail_indent, _to_text(node["waits_for"], "magenta"))


def _build_node_segments(node: schemas.CausalNode, max_payload_length: int | None) -> list[TextLike]:
    segments: list[TextLike] = ["ask " if node["asked"] else "", _to_text(node["topic"], "bold")]
    if node["agent"]:
        segments.append(f" -> {node['agent']}" + ("" if node["kind"] == "person" else f".{node['handler']}"))
    if node["kind"] not in ("turn", "event"):
        segments.append(f" ({node['kind']})")
    if node["tries"]:
        segments += ["  ", _style_status(node["status"])]
    details = [f"at {_format_duration(node['offset'])}"]
    if node["seconds"] is not None:
        details.append(f"took {_format_duration(node['seconds'])}")
    if node["tries"] > 1:
        details.append(f"{node['tries']} tries")
    if node["tokens"]:
        details.append(_format_quantity(node["tokens"], "token"))
    if node["spawned"]:
        details.append(f"started run {node['spawned']}")
    segments.append("  " + ", ".join(details))
    if node["payload"] is not None:
        segments.append(_to_text("  " + _format_payload(node, max_payload_length), "dim"))
    return segments
