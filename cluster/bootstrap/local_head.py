"""The process that owns a local Ray cluster. Run it as a script: `local_head.py DRIVER_PID IMPORT_PATH...`.

The script prints the cluster's address, waits until the driver writes to its stdin or dies, and then removes the
cluster's processes and files. The driver cannot own the cluster, because Linux ties Ray's processes to the thread that
starts them.

The script does not import raybus, so it imports Ray's private modules itself. Those imports are inside functions, so
that in the driver `ray_internals` verifies them first.
"""

import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

import psutil
from filelock import FileLock

_DIRECTORY_PREFIX = "raybus-ray-"
_CREDENTIALS_FILE_NAME = "contact"
_LOCK_FILE_NAME = "lock"
_RAY_SUBDIRECTORY_NAME = "r"
"""Ray makes the directories of its files and sockets writable by everyone, so it must not get the private one."""
_FORK_SOCKET_VARIABLE = "RAYBUS_FORK_SERVER"
_NO_DASHBOARD_AGENT_FLAGS = (
    '--dashboard_agent_command=sh -c "exec cat"',
    "--metrics_agent_port=-1",
    "--metrics_export_port=-1",
    "--dashboard_agent_listen_port=-1",
)
"""Raylet flags that replace its mandatory dashboard agent with a process that only waits for the raylet's exit."""
_DRIVER_POLL_INTERVAL_SECONDS = 0.1
_KILL_TIMEOUT_SECONDS = 5


def read_tokens() -> dict[str, str]:
    """Return the authentication token of each of this user's local clusters, by address."""
    tokens = {}
    for directory in _list_cluster_directories():
        with contextlib.suppress(OSError, ValueError):
            address, token = json.loads((directory / _CREDENTIALS_FILE_NAME).read_text())
            tokens[address] = token
    return tokens


def _get_temp_root() -> Path:
    from ray._common.utils import get_default_system_temp_dir

    return Path(get_default_system_temp_dir()).absolute()


def _start_fork_server(directory: Path, import_paths: list[str]) -> "subprocess.Popen[bytes]":
    """Start `fork_server` on a socket in the private `directory`. It exits when the returned process's stdin closes."""
    socket_path = os.environ[_FORK_SOCKET_VARIABLE] = str(directory / "f")
    with socket.create_server(socket_path, family=socket.AF_UNIX, backlog=socket.SOMAXCONN) as listener:
        return subprocess.Popen(
            [sys.executable, "-P", Path(__file__).with_name("fork_server.py"), str(listener.fileno()), *import_paths],
            stdin=subprocess.PIPE,
            pass_fds=[listener.fileno()],
        )


def add_raylet_flags(*flags: str) -> None:
    """Append `flags` to the command of each raylet that this process starts. They override Ray's own."""
    from ray._private.services import start_ray_process

    def start_process_with_flags(command: list[str], process_type: str, **options: Any) -> Any:
        return start_ray_process([*command, *flags] if process_type == "raylet" else command, process_type, **options)

    vars(sys.modules["ray._private.services"])["start_ray_process"] = start_process_with_flags


def disable_dashboard_agent() -> None:
    """Skip the dashboard agent, which only serves the API server, and whose imports would delay the raylet's start."""
    add_raylet_flags(*_NO_DASHBOARD_AGENT_FLAGS)
    # Ray imports the agent's dependencies only to test whether they are installed.
    sys.modules["ray.dashboard.optional_deps"] = None  # type: ignore[assignment]


def _start_head_node(directory: Path, *, use_fork_server: bool) -> Any:
    """Start a head node whose files are in `directory`, and return Ray's `Node` for it."""
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    class HeadNode(Node):
        def start_api_server(self, **_: Any) -> None:
            """Skip the API server, which starts slowly and queries the cloud metadata address even if disabled."""

    system_config: dict[str, Any] = {
        # Nothing reads the metrics, and their exporter uses `http_proxy` even for loopback.
        "enable_metrics_collection": False,
        # The replacement of the dashboard agent reads this pipe.
        "enable_pipe_based_agent_to_parent_health_check": True,
    }
    parameters = RayParams(
        temp_dir=str(directory),
        # The path of a Unix socket is limited to about 100 bytes.
        raylet_socket_name=str(directory / "r"),
        plasma_store_socket_name=str(directory / "p"),
        worker_path=str(Path(__file__).with_name("fork_client.py")) if use_fork_server else None,
        include_dashboard=False,
        include_log_monitor=False,  # type: ignore[arg-type]
        no_monitor=True,
        _system_config=system_config,
    )
    disable_dashboard_agent()
    return HeadNode(parameters, head=True, shutdown_at_exit=False, ray_init_cluster=True)


def _list_cluster_directories() -> list[Path]:
    """Return the directories of the local clusters that this user owns."""
    directories = []
    for directory in _get_temp_root().glob(f"{_DIRECTORY_PREFIX}*"):
        with contextlib.suppress(OSError):
            if directory.lstat().st_uid == os.getuid():
                directories.append(directory)
    return directories


def _remove_orphaned_directories() -> None:
    """Remove the directory of each cluster whose owning process was killed."""
    for directory in _list_cluster_directories():
        with contextlib.suppress(OSError):
            # Ray creates this symlink after the lock is acquired, so a cluster that is starting is never removed.
            if (directory / _RAY_SUBDIRECTORY_NAME / "session_latest").is_symlink():
                with FileLock(directory / _LOCK_FILE_NAME, blocking=False):
                    shutil.rmtree(directory)


def _wait_for_shutdown(driver_pid: int, input_descriptor: int) -> None:
    """Return once `input_descriptor` is readable or the driver has died."""
    shutdown_requested = threading.Event()

    def read_request() -> None:
        os.read(input_descriptor, 1)
        shutdown_requested.set()

    threading.Thread(target=read_request, daemon=True).start()
    # End of file is not sufficient, because a fork of the driver can keep the pipe open after the driver's death.
    while os.getppid() == driver_pid and not shutdown_requested.wait(_DRIVER_POLL_INTERVAL_SECONDS):
        pass


def _kill_descendants() -> None:
    """Kill Ray's processes. They hold no durable state, and a graceful stop takes seconds."""
    descendants: set[psutil.Process] = set()
    # Suspend all of them first, so that none can start a child that this loop would miss.
    while new_descendants := set(psutil.Process().children(recursive=True)) - descendants:
        descendants |= new_descendants
        for process in new_descendants:
            with contextlib.suppress(psutil.Error):
                process.suspend()
    for process in descendants:
        with contextlib.suppress(psutil.Error):
            process.kill()
    deadline = time.monotonic() + _KILL_TIMEOUT_SECONDS
    for process in descendants:
        with contextlib.suppress(psutil.Error):
            while process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                time.sleep(0.005)
    psutil.wait_procs(psutil.Process().children(), timeout=1)


def main(driver_pid: int, import_paths: list[str]) -> None:
    """Run a local cluster until the parent process `driver_pid` requests a shutdown or dies.

    `import_paths` are the driver's, from which the fork server imports raybus.
    """
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    # Ray's processes inherit the standard streams, and must not inherit the driver's pipes.
    input_descriptor, output_descriptor = os.dup(0), os.dup(1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    temp_root = _get_temp_root()
    temp_root.mkdir(parents=True, exist_ok=True)
    with (
        tempfile.TemporaryDirectory(prefix=_DIRECTORY_PREFIX, dir=temp_root, ignore_cleanup_errors=True) as directory,
        FileLock(Path(directory, _LOCK_FILE_NAME)),
    ):
        try:
            # On macOS, the system libraries that Ray loads are not safe to use after a fork.
            fork_server = _start_fork_server(Path(directory), import_paths) if sys.platform == "linux" else None
            node = _start_head_node(Path(directory, _RAY_SUBDIRECTORY_NAME), use_fork_server=fork_server is not None)
            credentials = [node.gcs_address, os.environ["RAY_AUTH_TOKEN"]]
            Path(directory, _CREDENTIALS_FILE_NAME).write_text(json.dumps(credentials))
            os.write(output_descriptor, f"{node.gcs_address}\n".encode())
            _remove_orphaned_directories()
            _wait_for_shutdown(driver_pid, input_descriptor)
        finally:
            _kill_descendants()


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])
    os._exit(0)
