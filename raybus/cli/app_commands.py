"""Commands that load an app from its source file: `run`, `serve` and `graph`."""

import contextlib
import os
import sys
from importlib.util import find_spec
from typing import Any, Literal

import click

from raybus.actors.text import format_install_hint
from raybus.actors.validation import MAX_PRIORITY

_WEB_EXTRA_MODULES = ("fastapi", "uvicorn", "prometheus_client")

_target_argument = click.argument("target", metavar="FILE[:app]")
_journal_option = click.option(
    "--journal", metavar="LOCATION", help="A directory, 'memory' or a URL. Overrides the app's journal."
)
_address_option = click.option("--address", metavar="HOST:PORT", help="The Ray cluster to run on.")


@click.command("run")
@_target_argument
@click.argument("message_json", metavar="[JSON]", required=False)
@click.option(
    "--input",
    "-i",
    "input_path",
    type=click.Path(exists=True, dir_okay=False, allow_dash=True),
    help="A JSON or JSON Lines file, or - for standard input.",
)
@click.option("--topic", "-t", help="The messages' topic or class. Required if the app has several entry topics.")
@click.option("--session", help="Run all messages in this session, in order.")
@click.option("--tenant", help="The tenant that the runs belong to.")
@click.option(
    "--priority", type=click.IntRange(-MAX_PRIORITY, MAX_PRIORITY), default=0, help="Higher priorities run first."
)
@click.option(
    "--if-busy",
    type=click.Choice(["queue", "interrupt", "reject"]),
    default="queue",
    show_default=True,
    help="What to do if the session has open runs from an earlier start.",
)
@click.option("--resume", is_flag=True, help="Reuse the runs of the previous batch of this input.")
@click.option(
    "--concurrency", type=click.IntRange(min=1), default=1000, show_default=True, help="Maximum number of open runs."
)
@click.option("--unordered", is_flag=True, help="Print results in completion order instead of input order.")
@click.option("--quiet", "-q", is_flag=True, help="Do not print progress.")
@_journal_option
@_address_option
def run_messages(
    *,
    target: str,
    message_json: str | None,
    input_path: str | None,
    topic: str | None,
    session: str | None,
    tenant: str | None,
    priority: int,
    if_busy: Literal["queue", "interrupt", "reject"],
    resume: bool,
    concurrency: int,
    unordered: bool,
    quiet: bool,
    journal: str | None,
    address: str | None,
) -> None:
    """Start an app, run messages through it, and stop.

    Results go to standard output as JSON Lines, and all other output to standard error.
    """
    if (message_json is None) == (input_path is None):
        raise click.UsageError("""Pass either one message, as in '{"text": "hi"}', or --input FILE.""")
    if resume and input_path is None:
        raise click.UsageError("--resume requires --input.")
    if if_busy != "queue" and input_path is not None:
        raise click.UsageError("--if-busy applies to one message. With --input, the messages of a session are queued.")
    from raybus.cli.app_loader import load_app
    from raybus.cli.batch.runner import BatchRunner

    output = sys.stdout.buffer
    with contextlib.redirect_stdout(sys.stderr):
        runner = BatchRunner(
            load_app(target),
            topic=topic,
            session=session,
            tenant=tenant,
            priority=priority,
            journal=journal,
            address=address,
            output=output,
            quiet=quiet,
        )
        if input_path is None:
            is_successful = runner.run_message(message_json or "", if_busy)
        else:
            is_successful = runner.run_file(input_path, resume=resume, concurrency=concurrency, ordered=not unordered)
    sys.exit(0 if is_successful else 1)


@click.command("serve")
@_target_argument
@click.option("--host", default="127.0.0.1", show_default=True, help="A non-loopback address requires credentials.")
@click.option("--port", type=click.IntRange(0, 65535), default=8470, show_default=True)
@click.option("--token", envvar="RAYBUS_TOKEN", show_envvar=True, help="The bearer token that HTTP clients must send.")
@click.option("--allow-host", "hosts", metavar="NAME", multiple=True, help="An additional Host header to accept.")
@click.option("--allow-origin", "origins", metavar="URL", multiple=True, help="An additional Origin header to accept.")
@click.option("--root-path", metavar="PATH", default="", help="The prefix under which a proxy exposes the gateway.")
@click.option("--authenticate", metavar="NAME", help="The function in FILE that returns a request's Principal.")
@click.option("--mcp", metavar="TYPE", multiple=True, help="A message class or topic to serve as an MCP tool.")
@click.option("--a2a", metavar="TYPE", multiple=True, help="A message class or topic to serve as an A2A skill.")
@click.option("--ag-ui", metavar="TYPE", multiple=True, help="A message class or topic to serve over AG-UI.")
@click.option("--standby", is_flag=True, help="Wait while another system owns the journal, and then take over.")
@click.option("--no-web", is_flag=True, help="Run the app without the gateway and console.")
@_journal_option
@_address_option
def serve_app(
    *,
    target: str,
    host: str,
    port: int,
    token: str | None,
    hosts: tuple[str, ...],
    origins: tuple[str, ...],
    root_path: str,
    authenticate: str | None,
    mcp: tuple[str, ...],
    a2a: tuple[str, ...],
    ag_ui: tuple[str, ...],
    standby: bool,
    no_web: bool,
    journal: str | None,
    address: str | None,
) -> None:
    """Keep an app running, with its HTTP gateway and console."""
    if not (no_web or all(map(find_spec, _WEB_EXTRA_MODULES))):
        raise click.ClickException(f"Without --no-web, serving requires the web extra. {format_install_hint('web')}")
    if no_web and (authenticate or mcp or a2a or ag_ui):
        raise click.UsageError("--authenticate, --mcp, --a2a and --ag-ui configure the gateway. Omit --no-web.")
    from raybus.cli.app_loader import find_function, find_message_type, load_app_and_module
    from raybus.runner import run_blocking

    if not no_web:
        from raybus import web

        web.check_address(host, port, token, root_path, has_authenticate=authenticate is not None)
    app, module = load_app_and_module(target)
    authenticate_function = None if authenticate is None else find_function(module, authenticate)
    served_types: dict[str, Any] = {
        protocol: [find_message_type(app, name) for name in names]
        for protocol, names in (("mcp", mcp), ("a2a", a2a), ("ag_ui", ag_ui))
    }
    if any(served_types.values()):
        try:
            web.gateway(app, **served_types)  # Reports a missing extra or an unsuitable type before the app starts.
        except (ModuleNotFoundError, TypeError) as error:
            raise click.ClickException(str(error)) from None

    def print_ready_message(url: str = "") -> None:
        detail = f"Its console and gateway are at {url}" if url else f"Its process id is {os.getpid()}."
        click.echo(f"The app {app.name!r} is running until Ctrl-C. {detail}", err=True)

    async def start_and_serve() -> None:
        async with app.start(journal, address, standby=standby) as system:
            if no_web:
                print_ready_message()
                await system.serve()
            else:
                await web.serve(
                    system,
                    host,
                    port,
                    token,
                    hosts=hosts,
                    origins=origins,
                    root_path=root_path,
                    deploy_arguments=[*(["--address", address] if address else []), "--", target],
                    ready=print_ready_message,
                    authenticate=authenticate_function,
                    **served_types,
                )

    run_blocking(start_and_serve())


@click.command("graph")
@_target_argument
def print_graph(target: str) -> None:
    """Print an app's wiring as a Mermaid flowchart."""
    from raybus.cli.app_loader import load_app

    with contextlib.redirect_stdout(sys.stderr):
        app = load_app(target)
    click.echo(app.mermaid().rstrip())


COMMANDS = (run_messages, serve_app, print_graph)
