"""`raybus schedules`, which lists an app's schedules."""

import time
from typing import TYPE_CHECKING

import click

from raybus.cli.admin_commands import json_option, pass_app, print_json

if TYPE_CHECKING:
    from raybus.reports import ReportSource


@click.command("schedules")
@pass_app("journal")
@json_option
async def show_schedules(source: "ReportSource", as_json: bool) -> None:
    """List schedules, with their next time and last run."""
    from raybus.schedules.listing import list_schedules

    schedules = await list_schedules(source.query_shard, source.shard_count, time.time())
    if as_json:
        return print_json(schedules)
    from raybus.cli.rendering import print_schedules

    print_schedules(schedules)


COMMANDS = (show_schedules,)
