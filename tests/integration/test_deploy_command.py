"""`raybus deploy` ships changed modules to a served app, and a standby takes over with the deployed code."""

import contextlib

import httpx

from tests.support.paths import REPOSITORY_ROOT
from tests.support.polling import wait_until
from tests.support.ports import find_free_port
from tests.support.processes import run_script, spawn_script

COMMAND = REPOSITORY_ROOT / "raybus" / "__main__.py"
APP_SOURCE = """
from greeting import Greeter, Greeting
from raybus import App

app = App("greeter", Greeter, outputs=[Greeting])
"""
MODULE_SOURCE = """
from pathlib import Path
from raybus import Agent, Message, State, on

class Visit(Message):
    name: str
    {extra_field}

class Greeting(Message):
    text: str

class Visits(State):
    count: int = 0

class Greeter(Agent):
    def __init__(self):
        {constructor}

    @on
    async def greet(self, visit: Visit, visits: Visits) -> Greeting:
        visits.count += 1
        prompt = Path(__file__).with_name("prompt.txt").read_text()
        return Greeting(text=f"{{prompt}} {{' '.join(visit.model_dump().values())}} {{visits.count}}")
"""


def write_version(directory, prompt, extra_field="", constructor="pass"):
    directory.mkdir()
    (directory / "app.py").write_text(APP_SOURCE)
    (directory / "prompt.txt").write_text(prompt)
    (directory / "greeting.py").write_text(MODULE_SOURCE.format(extra_field=extra_field, constructor=constructor))
    return directory / "app.py"


async def test_deploy_rollback_and_takeover(tmp_path, ray_address):
    first_version = write_version(tmp_path / "v1", "Hello")
    second_version = write_version(tmp_path / "v2", "Welcome", extra_field="city: str = 'nowhere'")
    broken_version = write_version(tmp_path / "v3", "Oops", constructor="import missing_sdk")
    env, port = {"RAY_ADDRESS": ray_address, "PYTHONSAFEPATH": 1}, find_free_port()
    serve_arguments = ("serve", first_version, "--standby", "--port", port, "--journal", tmp_path / "journal")

    async def greet(**fields):
        with contextlib.suppress(httpx.TransportError):
            response = await http.post("/topics/visit?session=s&wait=60", json={"name": "Ada", **fields})
            return response.json()["output"]["text"]

    async with httpx.AsyncClient(base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False) as http:
        with spawn_script(COMMAND, *serve_arguments, env=env) as primary:
            assert any("is running" in line for line in primary.stderr)
            with spawn_script(COMMAND, *serve_arguments, env=env) as standby:
                assert any("on standby" in line for line in standby.stderr)
                failed_deploy = run_script(COMMAND, "deploy", broken_version, env=env)
                assert failed_deploy.returncode == 1 and "No module named 'missing_sdk'" in failed_deploy.stderr
                assert await greet() == "Hello Ada 1"
                deploy = run_script(COMMAND, "deploy", second_version, env=env)
                assert deploy.returncode == 0, deploy.stderr
                assert await greet(city="Oslo") == "Welcome Ada Oslo 2"
                primary.kill()
                primary.wait()
                assert await wait_until(greet, timeout=90) == "Welcome Ada nowhere 3"
                assert (await http.post("/deploy/check")).json()["state_count"] == 1
                assert (await http.post("/deploy")).status_code == 204  # A rollback to the file that it serves.
                assert await greet() == "Hello Ada 4"
