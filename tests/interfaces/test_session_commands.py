"""Listing sessions, and erasing a session or a user, through the command line."""

import json

import httpx

from raybus import Agent, App, Context, Human, Message, State, on, testing
from raybus.web import Principal, gateway
from tests.support.commands import connect_cli


class Note(Message):
    text: str


class Review(Message):
    text: str


class Decision(Message):
    pass


class Notes(State):
    texts: list[str] = []


class Notebook(Agent):
    @on
    async def store_note(self, note: Note, notes: Notes, ctx: Context) -> None:
        notes.texts.append(note.text)
        if note.text.endswith("?"):
            await ctx.ask(Review(text=note.text), Decision)


def build_app():
    return App("notes", Notebook, Human(Review, Decision), shards=2)


def authenticate(request):
    return Principal(request.headers["user"], topics=[Note])


async def test_forget_user_erases_named_unnamed_and_open_sessions_of_that_user_only(tmp_path):
    async with testing.start(build_app(), journal=tmp_path) as system:
        transport = httpx.ASGITransport(gateway(system, authenticate=authenticate))
        async with httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1") as http:
            for user, text in [("ada", "allergic to walnuts"), ("ada:2", "prefers window seats")]:
                for query, suffix in [("?session=diary", ""), ("", ""), ("", "?")]:
                    response = await http.post(
                        f"/topics/note{query}", json={"text": text + suffix}, headers={"user": user}
                    )
                    assert response.status_code == 202
        await system.settle()
        with connect_cli(system) as invoke_cli:
            result = await invoke_cli("forget --user ada")
            assert (result.exit_code, result.stderr) == (0, "Erased 3 sessions.\n")
            assert (await invoke_cli("forget --user ada")).exit_code == 1
        assert (len(await system.runs()), len(await system.requests())) == (3, 1)
        stored_bytes = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
        assert b"walnuts" not in stored_bytes and b"window seats" in stored_bytes


async def test_commands_list_and_erase_sessions():
    async with testing.start(build_app()) as system:
        for session, text in [("a\x1b[2J", "one"), ("trip", "two?"), ("trip-2", "three")]:
            await system.publish(Note(text=text), session=session)
        await system.settle()
        with connect_cli(system) as invoke_cli:
            result = await invoke_cli("sessions --limit 1")
            assert "[2J" in result.stdout and "--cursor=" in result.stderr and "\x1b" not in result.output
            for command, expected_text in [
                ("forget", "Give either"),
                ("forget trip --user ada", "Give either"),
                ("forget tri", "no data of 'tri'"),
                ("forget trip", "cancel"),
            ]:
                result = await invoke_cli(command)
                assert result.exit_code and expected_text in result.stderr
            assert (await invoke_cli("forget trip --cancel")).exit_code == 0
            page = json.loads((await invoke_cli("sessions --prefix trip --json")).stdout)
        assert ([session["name"] for session in page["sessions"]], page["next"]) == (["trip-2"], None)
