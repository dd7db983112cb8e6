"""Fails when Ray changes a private API that raybus uses, or stops using a name that raybus overrides."""

import ast
import inspect
import pkgutil
import re
import sys
from pathlib import Path

import pytest
import ray

from raybus.actors.errors import RaybusError
from raybus.cluster.bootstrap import local_head, ray_internals
from tests.support.paths import REPOSITORY_ROOT


def test_installed_ray_has_every_private_api():
    ray_internals.check_private_apis()
    assert ray_internals.get_worker_log_paths() == ("", "")


@pytest.mark.parametrize("path", [path for path in ray_internals.PRIVATE_APIS if "Token" not in path])
def test_missing_private_api_is_named_with_the_ray_version(path, monkeypatch):
    module_name, attribute_path = path.split(":")
    owner_path, _, attribute_name = attribute_path.rpartition(".")
    monkeypatch.delattr(pkgutil.resolve_name(f"{module_name}:{owner_path}"), attribute_name)
    with pytest.raises(RaybusError, match=f"Ray {ray.__version__}, which lacks .*{re.escape(path)}"):
        ray_internals.check_private_apis()


def test_missing_private_module_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray._raylet", None)
    with pytest.raises(RaybusError, match=r"ray\._raylet:AuthenticationTokenLoader\.reset_cache"):
        ray_internals.check_private_apis()


def test_missing_private_parameter_is_named(monkeypatch):
    monkeypatch.setattr("ray.job_config.JobConfig", lambda _py_driver_sys_path: None)
    with pytest.raises(RaybusError, match=r"APIs ray\.job_config:JobConfig\(_client_job=\)\. Upgrade raybus"):
        ray_internals.check_private_apis()


@pytest.mark.parametrize(
    ("overridden_name", "reader_path"),
    [
        ("listen_error_messages", "ray._private.worker:connect"),
        ("_client_job", "ray._private.worker:connect"),
        ("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "ray._private.worker:_maybe_modify_runtime_env"),
        ("ENABLE_RAY_CLUSTER", "ray._private.services:get_node_ip_address"),
        ("start_ray_process", "ray._private.services:start_raylet"),
        ("start_api_server", "ray._private.node:Node.start_head_processes"),
    ],
)
def test_ray_still_reads_each_overridden_name(overridden_name, reader_path):
    assert overridden_name in inspect.unwrap(pkgutil.resolve_name(reader_path)).__code__.co_names


def test_override_items_restores_only_the_overridden_keys():
    mapping = {"existing": 1}
    with ray_internals.override_items(mapping, existing=2, added=3):
        assert mapping == {"existing": 2, "added": 3}
        mapping["unrelated"] = 4
    assert mapping == {"existing": 1, "unrelated": 4}


def find_private_imports(path):
    """Return the private names of Ray that the file imports, as `module:attribute`."""
    return {
        f"{node.module}:{alias.name}"
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("ray._")
        for alias in node.names
    }


def test_every_private_import_of_local_head_is_verified():
    assert set() < find_private_imports(Path(local_head.__file__)) <= ray_internals.PRIVATE_APIS.keys()


def test_no_other_module_uses_private_ray_modules():
    paths = [path for package in ("raybus", "cluster") for path in (REPOSITORY_ROOT / package).rglob("*.py")]
    file_names = {path.name for path in paths if re.search(r"\bray\._(?!_)", path.read_text())}
    assert file_names == {"fork_client.py", "local_head.py", "ray_internals.py"}
