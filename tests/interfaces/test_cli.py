import asyncio
import contextlib
import json
import os
import pty
import signal
import subprocess
import sys
import urllib.request

import httpx
import pytest
from click.testing import CliRunner

from raybus import App, testing, web
from raybus.actors.journal.location import resolve_location
from raybus.cli import app_discovery, app_loader, main
from tests.support.paths import REPOSITORY_ROOT
from tests.support.polling import wait_until
from tests.support.processes import run_script, spawn_script

APP_SCRIPT = REPOSITORY_ROOT / "tests/scripts/cli_app.py"
TEXT_WITH_ESCAPES = "fail \x1b]0;x\x07\x9b\u202e[bold red]b[/] :smile:"


@pytest.fixture
def cli(monkeypatch):
    """Return a function that invokes the command in this process, with `raybus.testing` instead of Ray."""

    def start_in_process(app, journal=None, address=None, standby=False):
        return testing.start(app, journal=resolve_location(app.name, journal))

    async def list_no_apps(address):
        return []

    monkeypatch.setattr(App, "start", start_in_process)
    monkeypatch.setattr(app_discovery, "_list_running_apps", list_no_apps)
    monkeypatch.setattr(app_loader, "register_pickle_by_value", lambda module: None)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.delenv("RAYBUS_JOURNAL")
    return lambda *arguments: CliRunner().invoke(main, [*map(str, arguments)], catch_exceptions=False)


def encode_note(text):
    return json.dumps({"text": text})


def write_notes(path, *texts):
    path.write_text("".join(encode_note(text) + "\n" for text in texts))
    return path


def parse_json_lines(text):
    return [json.loads(line) for line in text.splitlines()]


def test_help_imports_no_heavy_modules():
    command = [sys.executable, "-X", "importtime", "-m", "raybus", "--help"]
    result = subprocess.run(command, cwd=REPOSITORY_ROOT, capture_output=True, text=True, check=True)
    imported_modules = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "click" in imported_modules
    assert not imported_modules & {"ray", "rich", "pydantic", "asyncio", "msgspec"}


def test_run_writes_one_result_line_and_redirects_prints_to_stderr(cli):
    result = cli("run", APP_SCRIPT, encode_note("hi"))
    assert (result.exit_code, json.loads(result.stdout)["output"]) == (0, {"text": "HI"})
    assert result.stderr.count("archiving") == 1
    assert cli("run", APP_SCRIPT, encode_note("fail"), "--topic", "Note").exit_code == 1


def test_invalid_lines_are_reported_and_valid_lines_run(cli, tmp_path):
    path = tmp_path / "in.jsonl"
    path.write_bytes(b'\xef\xbb\xbf{"text":"a"}\r\n\r\n{"text":1}\r\n{"text":"\xff"}\r\n{"text":"b"}')
    result = cli("run", APP_SCRIPT, "--input", path)
    assert [(row["line"], row["output"]["text"]) for row in parse_json_lines(result.stdout)] == [(1, "A"), (5, "B")]
    assert "line 3: Note.text: " in result.stderr
    assert "line 4: " in result.stderr
    assert "2 done, 2 invalid lines" in result.stderr
    assert result.exit_code == 1


def test_resume_runs_only_new_messages(cli, tmp_path, monkeypatch):
    log_path, path = tmp_path / "log", tmp_path / "in.jsonl"
    monkeypatch.setenv("ARCHIVE_LOG", str(log_path))
    cli("run", APP_SCRIPT, "-i", write_notes(path, "a", "a", "b"))
    result = cli("run", APP_SCRIPT, "-i", write_notes(path, "c", "a", "a", "a"), "--resume")
    assert [row["output"]["text"] for row in parse_json_lines(result.stdout)] == ["C", "A", "A", "A"]
    assert log_path.read_text().split() == ["a", "a", "b", "c", "a"]
    cli("run", APP_SCRIPT, "-i", path)
    assert len(log_path.read_text().split()) == 9


@pytest.mark.parametrize(
    ("arguments", "exit_code", "expected_text"),
    [
        (["run", APP_SCRIPT], 2, "either one message"),
        (["run", APP_SCRIPT, "{}"], 1, "Note.text: Field required"),
        (["run", APP_SCRIPT, APP_SCRIPT], 1, "use --input"),
        (["run", APP_SCRIPT, "{}", "--topic", "notes"], 2, "Did you mean 'note'?"),
        (["run", APP_SCRIPT, "-i", APP_SCRIPT, "--resume", "--journal", "memory"], 2, "requires a durable journal"),
        (["run", "missing.py", "{}"], 1, "no file or module missing.py"),
        (["graph", f"{APP_SCRIPT}:apps"], 1, "Did you mean 'app'?"),
        (["serve", APP_SCRIPT, "--authenticate", "login"], 1, "cli_app.py has no function 'login'"),
        (["serve", APP_SCRIPT, "--mcp", "Notes"], 1, "Did you mean 'Note'?"),
        (["serve", APP_SCRIPT, "--ag-ui", "Note", "--no-web"], 2, "Omit --no-web"),
        (["runs"], 1, "No app is running"),
        (["cancel", "x"], 1, "raybus serve"),
        (["retry", "x", "--limit", "hops=3"], 2, "max_hops"),
    ],
)
def test_invalid_arguments_produce_error_message_and_exit_code(cli, arguments, exit_code, expected_text):
    result = cli(*arguments)
    assert (result.exit_code, result.stdout) == (exit_code, "")
    assert expected_text in result.stderr


def test_serve_authenticates_with_a_function_of_the_file(cli, tmp_path, monkeypatch):
    path, responses = tmp_path / "hotel.py", []
    path.write_text(
        "from tests.apps.concierge import build_app\n"
        "from tests.support.callers import authenticate\n"
        "app = build_app()\n"
    )

    async def send_requests(system, *address, ready, **options):
        async with web.listen(system, *address, **options) as url, httpx.AsyncClient(trust_env=False) as http:
            for headers in ({}, {"Authorization": "Bearer bob"}):
                responses.append(await http.get(f"{url}/me", headers=headers))

    monkeypatch.setattr(web, "serve", send_requests)
    result = cli("serve", path, "--port", 0, "--authenticate", "authenticate")
    assert result.exit_code == 0, result.stderr
    assert (responses[0].status_code, responses[1].json()["name"]) == (401, "bob")


def test_file_imports_sibling_modules_and_reports_load_errors(cli, tmp_path):
    (tmp_path / "cli_agents.py").write_text(APP_SCRIPT.read_text().rpartition("app = ")[0])
    path = tmp_path / "queue.py"
    path.write_text("from cli_agents import *\ndef build():\n    return App('x', Archiver, outputs=[Archived])\n")
    assert 'a0["archiver"]' in cli("graph", f"{path}:build").stdout
    assert "Name a function" in cli("graph", path).stderr
    path.write_text("\n1 / 0")
    assert 'queue.py", line 2' in cli("graph", path).stderr


@pytest.mark.parametrize("init_source", ["", "from .wiring import app\n"], ids=["empty_init", "init_imports_app"])
@pytest.mark.parametrize("target", ["cli_shop/wiring.py", "cli_shop.wiring:app"])
def test_app_in_package_loads_by_path_or_module_name(cli, tmp_path, monkeypatch, init_source, target):
    (package_directory := tmp_path / "cli_shop").mkdir()
    (package_directory / "__init__.py").write_text(init_source)
    (package_directory / "agents.py").write_text(APP_SCRIPT.read_text().rpartition("app = ")[0])
    (package_directory / "wiring.py").write_text(
        "from .agents import *\napp = App('x', Archiver, outputs=[Archived])\n"
    )
    monkeypatch.chdir(tmp_path)
    try:
        assert 'a0["archiver"]' in cli("graph", target).stdout
        assert "no file or module" in cli("graph", "cli_shop.wirnig").stderr
    finally:
        for name in [name for name in sys.modules if name.startswith("cli_shop")]:
            del sys.modules[name]


def test_message_is_published_on_selected_topic_regardless_of_class(cli, tmp_path):
    (path := tmp_path / "urgent.py").write_text(APP_SCRIPT.read_text().replace("@on\n", '@on("notes.urgent")\n'))
    for arguments in ([encode_note("a"), "-t", "notes.urgent"], ["-i", write_notes(tmp_path / "in", "a")]):
        assert json.loads(cli("run", path, *arguments).stdout)["output"] == {"text": "A"}


def test_misspelled_topic_or_app_name_gets_suggestion(cli):
    cli("run", APP_SCRIPT, encode_note("a"))
    for command in (["runs", "-t"], ["requests", "-t"], ["tail"]):
        assert "Did you mean 'note'?" in cli(*command, "Note").stderr
        assert "No handler" not in cli(*command, "note").stderr
    assert "Did you mean 'archive'?" in cli("runs", "-a", "archiv").stderr


def test_stopped_app_is_read_from_journal_with_control_characters_escaped(cli, tmp_path):
    input_path = write_notes(tmp_path / "in", "fine", TEXT_WITH_ESCAPES)
    failed_id = parse_json_lines(cli("run", APP_SCRIPT, "-i", input_path).stdout)[1]["id"]
    assert [run["id"] for run in json.loads(cli("runs", "-s", "failed", "--json").stdout)["runs"]] == [failed_id]
    assert json.loads(cli("status", "--json").stdout)["dead_letters"] == 1
    assert json.loads(cli("show", failed_id, "--json").stdout)["tree"][0]["payload"]["text"] == TEXT_WITH_ESCAPES
    events = parse_json_lines(cli("tail", "archived", "--json").stdout)
    assert [event["payload"] for event in events] == [{"text": "FINE"}]
    assert "in archive_note" in cli("show").stdout
    for command in ("show", "dead", "tail"):
        output = cli(command).stdout
        assert "[bold red]b[/] :smile:" in output
        assert not set(output) & set("\x1b\x07\x9b\u202e")
    assert "at most" in cli("runs", "-n", sys.maxsize).stderr
    assert cli("show", "unknown").exit_code == 1
    assert cli("retry", failed_id, "--journal", resolve_location("archive", None)).exit_code == 1


def test_several_stored_apps_require_app_option(cli, tmp_path):
    cli("run", APP_SCRIPT, encode_note("a"))
    (other_path := tmp_path / "other.py").write_text(APP_SCRIPT.read_text().replace('"archive"', '"other"'))
    cli("run", other_path, encode_note("a"))
    assert "archive, other" in cli("status").stderr
    assert "other is stopped" in cli("status", "--app", "other").stdout


@pytest.mark.parametrize("no_color", ["", "1"])
def test_terminal_output_is_colored_unless_no_color_is_set(cli, no_color):
    cli("run", APP_SCRIPT, encode_note("a"))
    master_fd, slave_fd = pty.openpty()
    env = {**os.environ, "NO_COLOR": no_color, "TERM": "xterm", "COLUMNS": "30"}
    command = [sys.executable, "-m", "raybus", "runs", "--journal", resolve_location("archive", None)]
    subprocess.run(command, stdout=slave_fd, env=env, cwd=REPOSITORY_ROOT, check=True)
    output = os.read(master_fd, 10_000)
    os.close(master_fd), os.close(slave_fd)
    assert b"done" in output
    assert (b"\x1b[" in output) == (not no_color)


async def test_admin_commands_control_running_app(cli, monkeypatch):
    loop = asyncio.get_running_loop()
    app = await asyncio.to_thread(app_loader.load_app, str(APP_SCRIPT))
    note_type = app.spec.message_types["note"]
    async with testing.start(app) as system:

        @contextlib.asynccontextmanager
        async def open_app(*args, **kwargs):
            yield system

        async def invoke_cli(*arguments):
            return await asyncio.to_thread(cli, *arguments)

        monkeypatch.setattr(app_discovery, "open_app", open_app)
        with monkeypatch.context() as patch:
            patch.setattr(asyncio, "run", lambda main: asyncio.run_coroutine_threadsafe(main, loop).result())
            failed_run = await system.publish(note_type(text="fail"))
            waiting_run = await system.publish(note_type(text="ask"))
            await system.settle()
            assert "human_approval" in (await invoke_cli("show", waiting_run.id)).stdout
            assert '{"text": "ask"}' in (await invoke_cli("requests")).stdout
            result = await invoke_cli("retry", "unknown", failed_run.id, "--wait", "--limit", "max_hops=20")
            assert (result.exit_code, json.loads(result.stdout.splitlines()[-1])["status"]) == (1, "done")
            assert "already ended" in (await invoke_cli("cancel", failed_run.id)).stderr
            assert (await invoke_cli("cancel", waiting_run.id)).exit_code == 0
            assert await waiting_run.status() == "cancelled"
            assert (await invoke_cli("scale", "archiver", 2)).exit_code == 0
            assert "archiver[1]" in (await invoke_cli("status")).stdout
            backup_path = os.path.join(os.environ["XDG_DATA_HOME"], "backup")
            assert (await invoke_cli("backup", backup_path)).exit_code == 0
            assert "the path is in use" in (await invoke_cli("backup", backup_path)).stderr
    async with testing.start(app, journal=backup_path) as restored_system:
        assert [run.id for run in await restored_system.runs("cancelled")] == [waiting_run.id]


async def test_running_app_is_read_from_journal_directory_without_ray_or_pydantic(cli):
    app = await asyncio.to_thread(app_loader.load_app, str(APP_SCRIPT))
    async with app.start() as system:
        await system.publish(app.spec.message_types["note"](text="ask"), id="waiting-run")
        await system.settle()
        command = [sys.executable, "-X", "importtime", "-m", "raybus", "show"]
        result = await asyncio.to_thread(
            subprocess.run, command, cwd=REPOSITORY_ROOT, capture_output=True, text=True, check=True
        )
        assert "a human has to answer" in result.stdout
        assert not {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()} & {"ray", "pydantic"}
        for arguments in (["runs", "-a", "archive"], ["requests", "--journal", resolve_location("archive", None)]):
            result = await asyncio.to_thread(cli, *arguments)
            assert ("waiting-run" in result.stdout, result.stderr) == (True, "")


async def test_batch_on_ray_is_tailed_answered_interrupted_and_resumed(tmp_path):
    log_path = tmp_path / "log"
    env = {"ARCHIVE_LOG": log_path, "RAY_ADDRESS": "local"}
    input_lines = encode_note("a") + "\n" + encode_note("ask") + "\n"

    def run_raybus(*arguments, **options):
        return run_script("-m", "raybus", *arguments, env=env, **options)

    with spawn_script("-m", "raybus", "run", APP_SCRIPT, "-i", "-", env=env) as batch:
        batch.stdin.write(encode_note("a") + "\n")
        batch.stdin.flush()
        assert json.loads(batch.stdout.readline())["output"] == {"text": "A"}
        with spawn_script("-m", "raybus", "tail", "approval", "-n", 1, "--json", "-a", "archive", env=env) as tail:
            assert "Following" in tail.stderr.readline()
            batch.stdin.write(encode_note("ask") + "\n")
            batch.stdin.flush()
            assert json.loads(tail.communicate()[0])["payload"] == {"text": "ask"}
        request_id = next(line for line in batch.stderr if "waits for a human" in line).split()[-2]
        assert request_id in run_raybus("requests").stdout
        rejection = run_raybus("answer", request_id, '{"aproved": true}', "-a", "archive")
        assert (rejection.returncode, "Decision.approved" in rejection.stderr) == (1, True)
        batch.send_signal(signal.SIGINT)
        assert batch.wait() == 130
        assert "--resume" in batch.stderr.read()

    with spawn_script("-m", "raybus", "serve", APP_SCRIPT, "--port", 0, env=env) as server:
        url = next(line for line in server.stderr if "http://" in line).split()[-1]
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{url}/health") as health:
            assert health.status == 200
        journal = resolve_location("archive", None)
        assert run_raybus("answer", request_id, '{"approved": true}', "--journal", journal).returncode == 0
        await wait_until(lambda: log_path.read_text().count("ask") == 2)
        server.terminate()
        server.wait()

    result = run_raybus("run", APP_SCRIPT, "-i", "-", "--resume", input=input_lines + encode_note("a"))
    assert [row["output"]["text"] for row in parse_json_lines(result.stdout)] == ["A", "True", "A"]
    assert (result.returncode, log_path.read_text().split().count("a")) == (0, 2)
