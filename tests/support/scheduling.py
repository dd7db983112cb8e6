"""A pytest plugin that orders test modules for parallel runs and implements `--fast`."""

import gc
import os

import pytest
from xdist.scheduler import LoadGroupScheduling

from tests.support import preconditions

MAX_WORKER_COUNT = 8
GC_THRESHOLD = 10_000
"""With the default of 700 allocations, garbage collection takes a fifth of the CPU time of imports and large tests."""

SLOW_MODULES = (
    "integration/test_cluster.py",
    "test_simulation.py",
    "console",
    "interfaces/test_openapi.py",
    "test_docs.py",
    "integration",
)
"""Paths under `tests/`. They start in this order before all other modules, and `--fast` ignores them."""
SHARED_FIXTURES = ("ray_cluster", "browser")
"""One process runs all tests that use such a fixture, so that it starts once."""


class _Scheduler(LoadGroupScheduling):
    def _split_scope(self, nodeid):
        """Return the test's `xdist_group`, or else its module."""
        return super()._split_scope(nodeid).partition("::")[0]


def pytest_addoption(parser):
    parser.addoption(
        "--fast", action="store_true", help="skip slow tests and tests that start Ray, a server or a script"
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: takes several seconds of CPU time, so --fast skips it")
    preconditions.is_fast_mode = config.getoption("fast")
    gc.set_threshold(GC_THRESHOLD)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """Use one worker for each core, and another for the time in which tests wait. More would starve Ray."""
    return min(os.cpu_count() + 1, MAX_WORKER_COUNT)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config, log):
    return _Scheduler(config, log)


def pytest_ignore_collect(collection_path, config):
    slow_paths = [config.rootpath / "tests" / module for module in SLOW_MODULES]
    if missing_paths := [path for path in slow_paths if not path.exists()]:
        raise pytest.UsageError(f"SLOW_MODULES lists files that do not exist: {missing_paths}")
    return True if config.getoption("fast") and collection_path in slow_paths else None


def pytest_collectstart():
    gc.disable()


@pytest.hookimpl(tryfirst=True)  # xdist reads the markers in the same hook.
def pytest_collection_modifyitems(config, items):
    ranks = {config.rootpath / "tests" / module: rank for rank, module in enumerate(SLOW_MODULES)}

    def get_rank(item):
        if "ray_cluster" in item.fixturenames:
            return -1  # These tests take the longest, all in one process.
        return ranks.get(item.path, ranks.get(item.path.parent, len(ranks)))

    for item in items:
        for fixture_name in set(SHARED_FIXTURES).intersection(item.fixturenames):
            item.add_marker(pytest.mark.xdist_group(fixture_name))
    items.sort(key=get_rank)


def pytest_collection_finish():
    # Otherwise every full garbage collection in a test traverses all imported modules and collected tests.
    gc.collect()
    gc.freeze()
    gc.enable()


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow"):
        preconditions.skip_in_fast_mode("is marked slow")
