"""Commands that inspect or control an app that runs in another process, or read the journal of a stopped app."""

import functools
import re
import sys
from collections.abc import Awaitable, Callable
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Any

import click

from raybus.actors.errors import NotFound
from raybus.actors.protocol.run_status import RUN_STATUSES
from raybus.actors.text import escape_control_characters

if TYPE_CHECKING:
    from raybus.cli.app_discovery import AccessMode
    from raybus.client.system import System
    from raybus.reports import ReportSource
    from raybus.supervision.specs.limits import Limits

_PREVIEW_PAYLOAD_BYTES = 400
_SECONDS_BY_UNIT = {"s": 1, "m": 60, "h": 3_600, "d": 86_400}

_AsyncCommand = Callable[..., Awaitable[bool | None]]

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
limit_option = click.option(
    "--limit", "-n", type=click.IntRange(min=1), default=20, show_default=True, help="Maximum number of rows."
)
cursor_option = click.option("--cursor", help="Continue from the `next` value of a previous page.")
_session_option = click.option("--session", help="Filter by session.")


def pass_app(access_mode: "AccessMode") -> Callable[[_AsyncCommand], Callable[..., None]]:
    """Add the options that select an app, and call the async command with that app as its first argument.

    If the command returns `False`, the exit code is 1.
    """

    def decorate_command(command: _AsyncCommand) -> Callable[..., None]:
        @click.option(
            "--app", "-a", envvar="RAYBUS_APP", show_envvar=True, help="The app's name, if there are several."
        )
        @click.option("--journal", metavar="DIRECTORY", help="The app's journal, if not in the default location.")
        @click.option("--address", metavar="HOST:PORT", help="The Ray cluster that the app runs on.")
        @functools.wraps(command)
        def wrapper(app: str | None, journal: str | None, address: str | None, **options: Any) -> None:
            import asyncio

            from raybus.cli.app_discovery import open_app

            async def run_command() -> bool | None:
                async with open_app(app_name=app, journal=journal, address=address, access_mode=access_mode) as system:
                    return await command(system, **options)

            if asyncio.run(run_command()) is False:
                sys.exit(1)

        return wrapper

    return decorate_command


def print_json(report: object) -> None:
    from raybus.cli.json_output import encode_json_line

    click.echo(encode_json_line(report), nl=False)


async def _warn_on_unknown_pattern(source: "ReportSource", pattern: str) -> None:
    """Warn if `pattern` matches no topic in the wiring. This is not an error: an untyped `Event` may have any topic."""
    from raybus.actors.topics import ERROR_PREFIX, patterns_overlap
    from raybus.actors.validation import suggest_closest

    plan = await source.get_plan()
    handlers = [handler for agent in plan.agents for handler in agent.handlers if not handler.observe]
    output_topics = (topic for handler in handlers for topic in handler.emits)
    known_patterns = {*plan.list_input_patterns(observers=False), *output_topics}
    if not any(patterns_overlap(pattern.removeprefix(ERROR_PREFIX), known) for known in known_patterns):
        warning = f"No handler accepts or returns {pattern!r}.{suggest_closest(pattern, known_patterns)}"
        click.echo(escape_control_characters(warning), err=True)


@click.command("status")
@pass_app("prefer_running")
@json_option
async def show_status(system: "System", as_json: bool) -> None:
    """Show the agents, their mailboxes and the supervisor tree."""
    from raybus import reports

    status = await reports.status(system)
    if as_json:
        return print_json(status)
    from raybus.cli.rendering import print_status

    print_status(status)


@click.command("runs")
@pass_app("journal")
@click.option("--status", "-s", type=click.Choice(RUN_STATUSES), help="Filter by status.")
@click.option("--topic", "-t", help="Filter by the topic of the run's first message.")
@_session_option
@limit_option
@cursor_option
@json_option
async def list_runs(source: "ReportSource", as_json: bool, **filters: Any) -> None:
    """List runs, newest first."""
    from raybus import reports

    if filters["topic"]:
        await _warn_on_unknown_pattern(source, filters["topic"])
    page = await reports.runs(source, **filters)
    if as_json:
        return print_json(page)
    from raybus.cli.rendering import print_runs

    print_runs(page)


@click.command("show")
@pass_app("journal")
@click.argument("run_id", metavar="[RUN]", required=False)
@click.option("--payloads", "-p", "full_payloads", is_flag=True, help="Show each message in full.")
@click.option("--steps", "shows_steps", is_flag=True, help="Show its steps, model requests and tool calls instead.")
@json_option
async def show_run(
    source: "ReportSource", run_id: str | None, full_payloads: bool, shows_steps: bool, as_json: bool
) -> None:
    """Show the causal tree of a run.

    RUN defaults to the latest run.
    """
    from raybus import reports

    if run_id is None:
        if not (latest_runs := (await reports.runs(source, limit=1))["runs"]):
            raise click.ClickException("The app has no runs yet.")
        run_id = latest_runs[0]["id"]
    clip = None if full_payloads or as_json else _PREVIEW_PAYLOAD_BYTES
    if shows_steps:
        from raybus.cli.rendering import print_steps
        from raybus.reports.steps import read_step_page

        page = await read_step_page(source, run_id, clip=clip, max_bytes=None)
        return print_json(page) if as_json else print_steps(page["steps"], full_payloads=full_payloads)
    report = await reports.run(source, run_id, clip=clip)
    if as_json:
        return print_json(report)
    from raybus.cli.rendering import print_run

    print_run(report, full_payloads=full_payloads)


@click.command("tail")
@pass_app("prefer_running")
@click.argument("pattern", default=">")
@click.option("--limit", "-n", type=click.IntRange(min=1), help="Stop after this many events.")
@json_option
async def tail_events(system: "System", pattern: str, limit: int | None, as_json: bool) -> None:
    """Follow the events that match PATTERN, such as 'search.*'.

    For a stopped app, print the matching events of the latest runs.
    """
    from raybus.cli.tail import iter_events

    await _warn_on_unknown_pattern(system, pattern)
    async for event in iter_events(system, pattern, limit):
        if as_json:
            print_json(event)
        else:
            from raybus.cli.rendering import print_event

            print_event(event)


@click.command("dead")
@pass_app("journal")
@click.option("--all", "handled", is_flag=True, help="Include those that a fallback or an asking turn handled.")
@limit_option
@cursor_option
@json_option
async def list_dead_letters(source: "ReportSource", as_json: bool, **filters: Any) -> None:
    """List dead letters, newest first."""
    from raybus import reports

    page = await reports.dead_letters(source, clip=None if as_json else _PREVIEW_PAYLOAD_BYTES, **filters)
    if as_json:
        return print_json(page)
    from raybus.cli.rendering import print_dead_letters

    print_dead_letters(page)


@click.command("requests")
@pass_app("journal")
@click.option("--topic", "-t", help="Filter by topic.")
@_session_option
@json_option
async def list_requests(source: "ReportSource", as_json: bool, **filters: Any) -> None:
    """List open human requests, oldest first."""
    from raybus import reports

    if filters["topic"]:
        await _warn_on_unknown_pattern(source, filters["topic"])
    requests = await reports.requests(source, **filters)
    if as_json:
        return print_json(requests)
    from raybus.cli.rendering import print_requests

    print_requests(requests)


def parse_since(_context: click.Context, _parameter: click.Parameter, text: str | None) -> datetime | timedelta | None:
    if text is None:
        return None
    if match := re.fullmatch(r"([0-9]{1,8})([smhd])", text):
        return timedelta(seconds=int(match[1]) * _SECONDS_BY_UNIT[match[2]])
    try:
        return datetime.fromisoformat(text)
    except ValueError:
        raise click.BadParameter(f"expected an age, as in 24h, or an ISO 8601 date or time, got {text!r}.") from None


@click.command("usage")
@pass_app("journal")
@click.option("--tenant", help="Filter by tenant.")
@click.option("--since", metavar="TIME", callback=parse_since, help="An age, such as 30m, 24h or 7d, or an ISO time.")
@limit_option
@cursor_option
@json_option
async def list_usage(source: "ReportSource", as_json: bool, **filters: Any) -> None:
    """List requests, tokens and cost by tenant and model."""
    from raybus import reports

    page = await reports.list_usage(source, **filters)
    if as_json:
        return print_json(page)
    from raybus.cli.rendering import print_usage

    print_usage(page)


def _parse_limits(
    _context: click.Context, _parameter: click.Parameter, assignments: tuple[str, ...]
) -> "Limits | None":
    """Convert `NAME=VALUE` option values into `Limits`."""
    import json

    from raybus.actors.protocol.plan import ResolvedLimits
    from raybus.supervision.specs.limits import Limits

    if not assignments:
        return None
    limit_names = ResolvedLimits.__struct_fields__
    overrides: dict[str, Any] = {}
    for assignment in assignments:
        name, _, value = assignment.partition("=")
        if name not in limit_names:
            raise click.BadParameter(f"NAME must be one of {', '.join(limit_names)}, got {name!r}.")
        try:
            overrides[name] = None if value.lower() == "none" else json.loads(value)
        except ValueError:
            raise click.BadParameter(f"{name} must be a number or none, as in {name}=20, got {value!r}.") from None
    return Limits(**overrides)


async def _apply_to_runs(run_ids: tuple[str, ...], action: Callable[[str], Awaitable[bool]]) -> bool:
    """Call `action` for each run id, continuing after an error. Return whether every call succeeded."""
    is_successful = True
    for run_id in run_ids:
        try:
            is_successful &= await action(run_id)
        except (NotFound, ValueError) as error:
            click.echo(escape_control_characters(f"Error: {error}"), err=True)
            is_successful = False
    return is_successful


@click.command("retry")
@pass_app("require_running")
@click.argument("run_ids", metavar="RUN...", nargs=-1, required=True)
@click.option(
    "--limit",
    "limits",
    metavar="NAME=VALUE",
    multiple=True,
    callback=_parse_limits,
    help="Override a limit, as in max_hops=20.",
)
@click.option("--wait", is_flag=True, help="Wait for each result and print it.")
async def retry_runs(system: "System", run_ids: tuple[str, ...], limits: "Limits | None", wait: bool) -> bool:
    """Reopen runs at their dead letters."""

    async def retry_run(run_id: str) -> bool:
        run = await system.get(run_id)
        await run.retry(limits)
        click.echo(f"Reopened {run_id!r}.", err=True)
        if not wait:
            return True
        result = await run.result(check=False)
        print_json(result.to_dict())
        return result.status in ("done", "degraded")

    return await _apply_to_runs(run_ids, retry_run)


@click.command("cancel")
@pass_app("require_running")
@click.argument("run_ids", metavar="RUN...", nargs=-1, required=True)
async def cancel_runs(system: "System", run_ids: tuple[str, ...]) -> bool:
    """Cancel runs, with their timers and human requests."""

    async def cancel_run(run_id: str) -> bool:
        run = await system.get(run_id)
        await run.cancel()
        if (status := await run.status()) != "cancelled":
            raise ValueError(f"The run {run_id!r} had already ended with status {status!r}.")
        click.echo(f"Cancelled {run_id!r}.", err=True)
        return True

    return await _apply_to_runs(run_ids, cancel_run)


@click.command("answer")
@pass_app("require_running")
@click.argument("request_id", metavar="REQUEST")
@click.argument("message_json", metavar="JSON")
@click.option("--topic", "-t", help="The answer's topic, if the request accepts several.")
async def answer_request(system: "System", request_id: str, message_json: str, topic: str | None) -> None:
    """Answer a human request."""
    import os

    from raybus import reports
    from raybus.client.validation import parse_fields

    await reports.answer(system, request_id, parse_fields(os.fsencode(message_json)), topic)
    click.echo(f"Answered {request_id!r}.", err=True)


@click.command("scale")
@pass_app("require_running")
@click.argument("agent")
@click.argument("replicas", type=click.IntRange(min=1))
@click.argument("max_replicas", type=click.IntRange(min=1), required=False)
async def scale_agent(system: "System", agent: str, replicas: int, max_replicas: int | None) -> None:
    """Set an agent's replica count until the app stops.

    With MAX_REPLICAS, the agent autoscales between REPLICAS and MAX_REPLICAS.
    """
    await system.scale(agent, replicas if max_replicas is None else (replicas, max_replicas))
    click.echo(f"Scaled {agent!r} to {replicas}{f'-{max_replicas}' if max_replicas else ''}.", err=True)


@click.command("backup")
@pass_app("require_running")
@click.argument("path")
async def create_backup(system: "System", path: str) -> None:
    """Copy a running app's journal to the new or empty directory PATH."""
    await system.create_backup(path)
    click.echo(f"Wrote a backup to {path!r}.", err=True)


COMMANDS = (
    show_status,
    list_runs,
    show_run,
    tail_events,
    list_dead_letters,
    retry_runs,
    cancel_runs,
    list_requests,
    list_usage,
    answer_request,
    scale_agent,
    create_backup,
)
