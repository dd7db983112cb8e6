"""A worker retries a failed start in the same process."""

import pickle
import sys

import pytest

from raybus.cluster.worker import actor
from raybus.supervision.tree.lifecycle import ProcessFailureError
from raybus.supervision.tree.topology import ChildId


def test_module_that_reaches_the_node_after_a_failed_start_is_imported(tmp_path, monkeypatch):
    code_directory, child_id = tmp_path / "code", ChildId("agent", "pricer", 0)
    pickled_spec = pickle.GLOBAL + b"late_agents\nSPEC\n" + pickle.STOP
    monkeypatch.syspath_prepend(code_directory)
    monkeypatch.setattr(actor, "get_node_ip", lambda: "127.0.0.1")
    with pytest.raises(ProcessFailureError, match="needs the module 'late_agents'"):
        actor._unpickle_spec(child_id, pickled_spec)
    code_directory.mkdir()
    (code_directory / "late_agents.py").write_text("SPEC = 'pricer'\n")
    assert actor._unpickle_spec(child_id, pickled_spec) == "pricer"
    del sys.modules["late_agents"]
