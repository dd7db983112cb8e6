"""Starts, inspects and kills the processes of a test."""

import contextlib
import os
import re
import signal
import subprocess
import sys

import psutil

from tests.support.paths import REPOSITORY_ROOT, STARTUP_DIRECTORY
from tests.support.polling import wait_until
from tests.support.preconditions import skip_in_fast_mode


def is_alive(process):
    """Return whether the `psutil.Process` is running and is not a zombie."""
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def get_process_tree(pid):
    """Return a process and all its descendants, which for a driver include its local Ray."""
    try:
        parent = psutil.Process(pid)
        return [parent, *parent.children(recursive=True)]
    except psutil.NoSuchProcess:
        return []


def kill_all(processes):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


@contextlib.contextmanager
def spawn_script(path, *args, env=None, prefix=(), **options):
    """Yield the `Popen` of a Python script in its own process group, and kill its remaining processes on exit.

    Its three streams are text pipes unless `options` override them. `env` adds to the environment, where
    None removes a variable. `prefix` is a command to run Python under. The script can import `tests`.
    """
    skip_in_fast_mode("starts a script")
    import_path = f"{REPOSITORY_ROOT}{os.pathsep}{STARTUP_DIRECTORY}"
    environment = {**os.environ, "PYTHONPATH": import_path, "PYTHONUNBUFFERED": "1", **(env or {})}
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(
        [*prefix, sys.executable, str(path), *map(str, args)],
        env={name: str(value) for name, value in environment.items() if value is not None},
        start_new_session=True,
        text=True,
        **{**pipes, **options},
    ) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                kill_all(get_process_tree(process.pid))
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)


def run_script(path, *args, env=None, timeout=120, input=None, **options):
    """Run a script as `spawn_script` does, wait up to `timeout` seconds, and return a `CompletedProcess`."""
    with spawn_script(path, *args, env=env, **options) as process:
        stdout, stderr = process.communicate(input, timeout)
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def get_load_factor():
    """Return the load average per core, at least 1, as a multiplier for time limits."""
    return max(1, os.getloadavg()[0] / os.cpu_count())


def filter_stderr(stderr):
    """Return `stderr` without the slow-start notices that a loaded machine causes."""
    return re.sub(r"(?m)^(Starting '.*|'.*' has waited \d+ s for Ray .*)\n", "", stderr)


def walk_tree(node):
    yield node
    for child in node.children:
        yield from walk_tree(child)


async def get_running_pids(system):
    """Return the pid of each running process of an app, by name."""
    return {node.name: node.pid for node in walk_tree(await system.get_tree()) if node.status == "running"}


async def kill_and_await_restart(system, name):
    """Kill the app's process `name`, and wait until its replacement is running."""
    pid = (await get_running_pids(system))[name]
    psutil.Process(pid).kill()

    async def is_replaced():
        return (await get_running_pids(system)).get(name, pid) != pid

    await wait_until(is_replaced, timeout=60)


async def wait_until_exited(processes):
    await wait_until(lambda: not any(map(is_alive, processes)))
