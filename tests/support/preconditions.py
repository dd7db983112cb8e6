"""Skips the tests whose requirements the machine does not meet."""

import os
import subprocess

import pytest

is_fast_mode = False
"""Whether pytest was started with `--fast`."""


def skip_in_fast_mode(reason):
    """Skip the test under `--fast`. Every helper that starts Ray, a server or a script calls this."""
    if is_fast_mode:
        pytest.skip(f"--fast: the test {reason}")


def skip_unless(condition, reason):
    """Skip the test unless `condition` is true. In CI, which installs every requirement, fail it instead."""
    __tracebackhide__ = True  # The summary then names the test's line.
    if not condition:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)


def can_create_network_namespace():
    """Return whether this process may create and configure network namespaces."""
    probe = subprocess.run("unshare --net ip link set lo up", shell=True, capture_output=True)
    return probe.returncode == 0
