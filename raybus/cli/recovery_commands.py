"""Commands that resolve failures in a running app: bulk retry and discard of dead letters, and `resolve-step`."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

from raybus.cli.admin_commands import parse_since, pass_app

if TYPE_CHECKING:
    from raybus.client.system import System

_FILTER_OPTIONS = (
    click.option("--run", help="Filter by the run's id."),
    click.option("--agent", help="Filter by the agent that failed."),
    click.option("--reason", help="Filter by the reason, such as timeout."),
    click.option("--topic", "-t", metavar="PATTERN", help="Filter by the topic of the failed message."),
    click.option("--since", metavar="TIME", callback=parse_since, help="An age, such as 30m or 7d, or an ISO time."),
    click.option("--all", "is_unfiltered", is_flag=True, help="Select every unhandled dead letter."),
)


def _add_filter_options(command: Callable[..., Any]) -> Callable[..., Any]:
    for add_option in reversed(_FILTER_OPTIONS):
        command = add_option(command)
    return command


def _check_filters(filters: dict[str, Any], is_unfiltered: bool) -> None:
    if is_unfiltered == any(value is not None for value in filters.values()):
        raise click.UsageError("Give either filters, such as --agent NAME or --since 24h, or --all.")


@click.command("retry-dead")
@pass_app("require_running")
@_add_filter_options
async def retry_dead_letters(system: "System", is_unfiltered: bool, **filters: Any) -> None:
    """Retry the dead letters that match the filters, and print their count."""
    _check_filters(filters, is_unfiltered)
    click.echo(await system.retry_dead_letters(**filters))


@click.command("discard-dead")
@pass_app("require_running")
@_add_filter_options
async def discard_dead_letters(system: "System", is_unfiltered: bool, **filters: Any) -> None:
    """Delete the dead letters that match the filters, and print their count."""
    _check_filters(filters, is_unfiltered)
    click.echo(await system.discard_dead_letters(**filters))


@click.command("resolve-step")
@pass_app("require_running")
@click.argument("run_id", metavar="RUN")
@click.argument("name", metavar="STEP")
@click.option("--result", "result_json", metavar="JSON", help="The step took effect, with this result.")
@click.option("--rerun", is_flag=True, help="The step did not take effect, and may start again.")
async def resolve_step(system: "System", run_id: str, name: str, result_json: str | None, rerun: bool) -> None:
    """Record the outcome of a `once` step that is in doubt."""
    import os

    from raybus.client.validation import parse_document

    if rerun == (result_json is not None):
        raise click.UsageError("Give either --result JSON, if the step took effect, or --rerun, if it did not.")
    run = await system.get(run_id)
    if result_json is None:
        await run.resolve_step(name, rerun=True)
    else:
        await run.resolve_step(name, result=parse_document(os.fsencode(result_json)))
    click.echo(f"Resolved {name!r}. Continue the run with `raybus retry`.", err=True)


COMMANDS = (retry_dead_letters, discard_dead_letters, resolve_step)
