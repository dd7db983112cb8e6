"""An app that uses every data feature, and one scenario for it. As a script, it runs that through `connect`."""

import asyncio
import random
import sys
from pathlib import Path

import pytest

from raybus import Agent, App, Blob, Context, JournalError, Message, NotFound, State, connect, on, testing

APP_NAME = "case_registry"
SESSION = "case-ilse-brandvold"
SECRET = "sealed by the court"
CONTENT = SECRET.encode() + random.Random(0).randbytes(300_000)


class Submit(Message):
    file: Blob


class Remind(Message):
    delay: float | None = None


class Inspect(Message):
    case_suffix: str


class Inspected(Message):
    size: int


class Case(State):
    file: Blob | None = None


class Registrar(Agent):
    @on
    async def store_file(self, submit: Submit, case: Case) -> None:
        case.file = submit.file

    @on
    async def schedule_reminder(self, remind: Remind, ctx: Context) -> None:
        if remind.delay:
            ctx.publish(Remind(), delay=remind.delay)

    @on
    async def inspect_case(self, inspect: Inspect, ctx: Context) -> Inspected:
        case = await ctx.get_state(Registrar, f"case-{inspect.case_suffix}", Case)
        return Inspected(size=len(await case.file.read_bytes()))


def build_app():
    return App(APP_NAME, Registrar, outputs=[Inspected], shards=2)


async def read_file(system, session):
    return await (await system.state(Registrar, session, Case)).file.read_bytes()


async def check_data_features(system, backup_path):
    """Use blobs, `ctx.get_state`, `list_sessions`, a backup and `forget(cancel=True)`."""
    await system.run(Submit(file=Blob.from_bytes(CONTENT)), session=SESSION)
    await system.run(Submit(file=Blob.from_bytes(b"public")), session="case-b")
    for session in ("desk-a", "desk-d"):  # One on each shard.
        assert (await system.run(Inspect(case_suffix="b"), session=session)).one(Inspected).size == 6
    file = (await system.state(Registrar, SESSION, Case)).file
    assert await file.read_bytes() == CONTENT
    assert [session.name for session in await system.list_sessions("case-")] == ["case-b", SESSION]
    await system.create_backup(backup_path)
    with pytest.raises(JournalError, match="the path is in use"):
        await system.create_backup(backup_path)
    await system.publish(Remind(delay=3600), session=SESSION)
    with pytest.raises(ValueError, match="1 open runs"):
        await system.forget(SESSION)
    await system.forget(SESSION, cancel=True)
    assert [session.name for session in await system.list_sessions()] == ["case-b", "desk-a", "desk-d"]
    assert await read_file(system, "case-b") == b"public"
    with pytest.raises(NotFound):
        await file.read_bytes()


async def check_backup(backup_path):
    async with testing.start(build_app(), journal=backup_path) as system:
        assert await read_file(system, SESSION) == CONTENT


async def main(backup_path):
    async with connect(APP_NAME) as system:
        await check_data_features(system, backup_path)


if __name__ == "__main__":
    asyncio.run(main(Path(sys.argv[1])))
