"""The `raybus` command. Each subcommand imports its dependencies when it runs, which keeps `--help` fast."""

import logging
import os
import sys
from typing import Any

import click

from raybus.actors.errors import RaybusError
from raybus.actors.text import escape_control_characters
from raybus.cli import (
    admin_commands,
    app_commands,
    deploy_command,
    fork_command,
    recovery_commands,
    schedule_command,
    session_commands,
)

_SIGINT_EXIT_CODE = 130
_SIGPIPE_EXIT_CODE = 141


class _EscapingFormatter(logging.Formatter):
    """Escapes terminal control characters in log records."""

    def format(self, record: logging.LogRecord) -> str:
        return escape_control_characters(super().format(record))


class _ErrorHandlingGroup(click.Group):
    """Converts the exceptions of subcommands into error messages and exit codes."""

    def invoke(self, ctx: click.Context) -> Any:
        if logging.lastResort:
            logging.lastResort.setFormatter(_EscapingFormatter())
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            # Python flushes standard output again at exit, which would raise a second time.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            ctx.exit(_SIGPIPE_EXIT_CODE)
        except KeyboardInterrupt:
            ctx.exit(_SIGINT_EXIT_CODE)
        except click.ClickException as error:
            error.message = escape_control_characters(error.message)  # type: ignore[misc]
            raise
        except (RaybusError, ValueError, TypeError, OSError) as error:
            raise click.ClickException(escape_control_characters(str(error))) from error


@click.group(
    cls=_ErrorHandlingGroup,
    commands=[
        *app_commands.COMMANDS,
        *deploy_command.COMMANDS,
        *admin_commands.COMMANDS,
        *recovery_commands.COMMANDS,
        *fork_command.COMMANDS,
        *schedule_command.COMMANDS,
        *session_commands.COMMANDS,
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
@click.version_option(package_name="raybus")
def main() -> None:
    """Run, monitor and administer raybus apps."""
