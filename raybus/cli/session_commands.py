"""Commands that list and erase sessions."""

from typing import TYPE_CHECKING

import click

from raybus.cli.admin_commands import cursor_option, json_option, limit_option, pass_app, print_json

if TYPE_CHECKING:
    from raybus.client.system import System


@click.command("sessions")
@pass_app("prefer_running")
@click.option("--prefix", default="", help="Filter by the start of the name.")
@limit_option
@cursor_option
@json_option
async def list_sessions(system: "System", prefix: str, limit: int, cursor: str | None, as_json: bool) -> None:
    """List named sessions, in order of name."""
    sessions = await system.list_sessions(prefix, limit=limit + 1, cursor=cursor)
    next_cursor = sessions[limit - 1].name if len(sessions) > limit else None
    if as_json:
        return print_json({"sessions": sessions[:limit], "next": next_cursor})
    from raybus.cli.rendering import print_sessions

    print_sessions(sessions[:limit], next_cursor)


async def _has_session(system: "System", session: str) -> bool:
    names = [info.name for info in await system.list_sessions(session, limit=1)]
    return names == [session] or bool(await system.runs(session=session, limit=1))


@click.command("forget")
@pass_app("require_running")
@click.argument("session", required=False)
@click.option("--user", metavar="NAME", help="Erase all sessions of this gateway user, and cancel their open runs.")
@click.option("--cancel", is_flag=True, help="Cancel the session's open runs first.")
async def forget_sessions(system: "System", session: str | None, user: str | None, cancel: bool) -> None:
    """Erase the state, runs and dead letters of a session or a user."""
    if session is not None and user is None:
        session_count = int(await _has_session(system, session))
        await system.forget(session, cancel=cancel)  # For an absent session, this finishes an interrupted erasure.
    elif user is not None and session is None:
        session_count = await system.forget_user(user)
    else:
        raise click.UsageError("Give either a SESSION or --user NAME.")
    if not session_count:
        raise click.ClickException(f"The journal has no data of {session or user!r}. `raybus sessions` lists sessions.")
    click.echo(f"Erased {session_count:,} session{'s' if session_count > 1 else ''}.", err=True)


COMMANDS = (list_sessions, forget_sessions)
