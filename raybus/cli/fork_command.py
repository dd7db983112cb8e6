"""`raybus fork`, which runs a run again from one of its events."""

from typing import TYPE_CHECKING

import click

from raybus.cli.admin_commands import pass_app, print_json

if TYPE_CHECKING:
    from raybus.client.system import System


@click.command("fork")
@pass_app("require_running")
@click.argument("run_id", metavar="RUN")
@click.argument("event", required=False)
@click.option("--step", help="Reuse the results of the turn's steps before this one, given by id or name.")
@click.option("--message", "-m", "message_json", metavar="JSON", help="Replace the event's message.")
@click.option("--session", help="A name for the fork's new session.")
@click.option("--allow-effects", is_flag=True, help="Start the once steps that the source did not finish.")
@click.option("--id", "fork_id", help="The fork's run id. Repeating the command with it starts no second fork.")
@click.option("--wait", is_flag=True, help="Wait for the result and print it, instead of the fork's id.")
async def fork_run(
    system: "System",
    *,
    run_id: str,
    event: str | None,
    step: str | None,
    message_json: str | None,
    session: str | None,
    allow_effects: bool,
    fork_id: str | None,
    wait: bool,
) -> bool:
    """Handle an event of RUN again, on the current code and a copy of the session's state at that point.

    EVENT is an id from `raybus show --steps`. It defaults to the run's first event.
    """
    import os

    from raybus.client.forks import JsonMessage

    message = None if message_json is None else JsonMessage(os.fsencode(message_json))
    fork = await (await system.get(run_id)).fork(event or "1", step, message, session, allow_effects, id=fork_id)
    if not wait:
        click.echo(fork.id)
        return True
    result = await fork.result(check=False)
    print_json(result.to_dict())
    return result.status in ("done", "degraded")


COMMANDS = (fork_run,)
