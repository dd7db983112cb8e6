"""`raybus deploy`, which moves a running app to the code in a file."""

import contextlib
import dataclasses
import sys

import click

from raybus.actors.text import escape_control_characters


@click.command("deploy")
@click.argument("target", metavar="FILE[:app]")
@click.option("--check", is_flag=True, help="Only list what the new code could not load or handle.")
@click.option("--force", is_flag=True, help="Deploy without that check.")
@click.option("--json", "as_json", is_flag=True, help="Print the result of --check as JSON.")
@click.option("--address", metavar="HOST:PORT", help="The Ray cluster that the app runs on.")
def deploy_app(*, target: str, check: bool, force: bool, as_json: bool, address: str | None) -> None:
    """Move a running app to new code, without downtime. The file's directory is sent to the nodes."""
    if check and force:
        raise click.UsageError("--check changes nothing, so it does not go with --force.")
    from raybus.app import connect
    from raybus.cli.app_loader import find_import_root, load_app
    from raybus.cli.json_output import encode_json_line
    from raybus.runner import run_blocking

    with contextlib.redirect_stdout(sys.stderr):
        app = load_app(target)

    async def run_deploy() -> bool:
        async with connect(app.name, address) as system:
            if not check:
                await system.deploy(app, force=force, directory=find_import_root(target))
                click.echo(f"The app {app.name!r} runs the code in {target}.", err=True)
                return True
            result = await system.check_deploy(app)
        if as_json:
            click.echo(encode_json_line(dataclasses.asdict(result)), nl=False)
        else:
            for problem in result.problems:
                click.echo(escape_control_characters(str(problem)))
            counts = f"{result.state_count:,} states and {result.event_count:,} open events"
            click.echo(f"Checked {counts}. Problems: {result.problem_count:,}.", err=True)
        return not result.problems

    sys.exit(0 if run_blocking(run_deploy()) else 1)


COMMANDS = (deploy_app,)
