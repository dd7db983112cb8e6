"""Fixtures that isolate every test from the user's environment, and the shared Ray cluster."""

import os
import signal
import tempfile

import pytest
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture.providers import HypothesisProvider
from hypothesis.internal.constants_ast import Constants

from tests.support.paths import STARTUP_DIRECTORY
from tests.support.preconditions import skip_in_fast_mode

pytest_plugins = ["tests.support.scheduling", "tests.support.servers"]

settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    max_examples=50,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("quick")
# Hypothesis also draws the literals of the project's imported modules, and has no setting for that. With them, an
# unrelated edit, or in older versions an unrelated import, changes the examples of every test despite `derandomize`.
HypothesisProvider._local_constants = Constants()


@pytest.fixture(scope="session", autouse=True)
def isolate_environment():
    """Isolate tests from the user's cluster and data, disable Ray's usage reports, and yield a temporary directory."""
    # Not `tmp_path_factory`: Ray puts sockets here, and their paths must be short.
    with (
        tempfile.TemporaryDirectory(prefix="rb", dir="/tmp", ignore_cleanup_errors=True) as directory,
        pytest.MonkeyPatch.context() as patch,
    ):
        for name in (
            "RAY_ADDRESS",
            "RAY_API_SERVER_ADDRESS",
            "RAY_REDIS_ADDRESS",
            "RAY_USE_TLS",
            "RAYBUS_PORTS",
            # Without cached bytecode, every script and Ray worker compiles raybus again.
            "PYTHONDONTWRITEBYTECODE",
            # The browser writes to these, or else to `HOME`.
            "XDG_CACHE_HOME",
            "XDG_CONFIG_HOME",
            "XDG_RUNTIME_DIR",
        ):
            patch.delenv(name, raising=False)
        patch.setenv("PYTHONPATH", str(STARTUP_DIRECTORY), prepend=os.pathsep)
        patch.setenv("RAY_TMPDIR", directory)
        patch.setenv("XDG_DATA_HOME", os.path.join(directory, "data"))
        patch.setenv("RAYBUS_JOURNAL", os.path.join(directory, "journal"))
        # For tests that run `ray start`: without this file, a head node queries the cloud metadata address.
        patch.setenv("HOME", directory)
        with open(os.path.join(directory, "ray_bootstrap_config.yaml"), "w") as file:
            file.write("{}")
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        patch.setenv("RAY_USAGE_STATS_REPORT_URL", "")
        yield directory


@pytest.fixture(scope="session", autouse=True)
def restore_sigint_handler():
    """Handle SIGINT. A shell's background job ignores it, and the scripts that tests start would inherit that."""
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous_handler)


@pytest.fixture(autouse=True)
def isolate_journal(isolate_environment, monkeypatch):
    """Give each test its own default journal, outside its `tmp_path`."""
    directory = tempfile.mkdtemp(prefix="data", dir=isolate_environment)
    monkeypatch.setenv("XDG_DATA_HOME", directory)
    monkeypatch.setenv("RAYBUS_JOURNAL", os.path.join(directory, "journal"))


@pytest.fixture(scope="session")
def ray_cluster(isolate_environment):
    """A local Ray cluster that the tests of one pytest process share. Its workers can import `tests`."""
    skip_in_fast_mode("starts Ray")
    from raybus.cluster.bootstrap.ray_connection import connect_to_ray

    with connect_to_ray(None):
        yield
