"""The opening example of docs/coming-from.md, whose agents need a model server."""

import re
import runpy
import sys
from types import ModuleType

import agents
from langchain.agents import create_agent

from raybus import App, testing
from raybus.cluster.bootstrap.pickling import pickle_child
from tests.apps.openai_support_desk import create_model
from tests.support.graphs import create_chat_model
from tests.support.mock_llm_server import server as server
from tests.support.paths import REPOSITORY_ROOT


def test_opening_example_runs_both_agents_and_can_be_pickled_for_ray(server, tmp_path, monkeypatch, capsys):
    page = (REPOSITORY_ROOT / "docs" / "coming-from.md").read_text()
    (tmp_path / "example.py").write_text(re.search(r"^```py\n(.*?)^```", page, re.MULTILINE | re.DOTALL)[1])
    project = ModuleType("my_project")
    project.triage_agent = agents.Agent(name="Triage", model=create_model(server.url))
    project.graph = create_agent(create_chat_model(server))
    monkeypatch.setitem(sys.modules, "my_project", project)
    monkeypatch.setattr(App, "start", lambda app, journal=None, address=None: testing.start(app))
    server.script = ["It ships today.", "Tea comes from China."]
    script_globals = runpy.run_path(str(tmp_path / "example.py"), run_name="__main__")
    assert capsys.readouterr().out.splitlines() == ["It ships today.", "Tea comes from China."]
    assert pickle_child(script_globals["Assistant"])
