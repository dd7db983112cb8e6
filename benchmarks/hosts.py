"""Serves an app with a standby on hosts that are network namespaces, and applies faults to them. It requires root.

A benchmark runs twice. Outside the hosts, it calls `run_on_head`, which creates them and starts the benchmark again on
the head. There, `get_remote_hosts` returns a proxy for the `HostSet`, and `connect` reaches the app.
"""

import asyncio
import contextlib
import itertools
import os
import shutil
import subprocess
import sys
import threading
import time
from collections.abc import Awaitable, Callable, Iterator
from multiprocessing.managers import BaseManager
from pathlib import Path

from raybus.supervision.controller.deployment import TreeNode
from scratch import create_scratch_directory

BENCHMARKS_DIRECTORY = Path(__file__).resolve().parent
WAIT_TIMEOUT_SECONDS = 120
_SOCKET_VARIABLE = "BENCHMARK_HOSTS_SOCKET"
_AUTH_KEY = b"hosts"
_OWNER_MESSAGE, _STANDBY_MESSAGE, _TAKEOVER_MESSAGE = "is running until", "is on standby", "takes over"
_JOURNAL_SERVERS = {
    "redis": (
        "redis-server --bind {ip} --protected-mode no --appendonly yes --appendfsync everysec --dir {directory}",
        6379,
    ),
    "nats": ("nats-server --addr {ip} --jetstream --store_dir {directory}", 4222),
}


def iter_nodes(node: TreeNode) -> Iterator[TreeNode]:
    yield node
    for child in node.children:
        yield from iter_nodes(child)


class HostSet:
    """A head, and other hosts that each run `raybus serve --standby`. A host is identified by its Ray node id.

    The app is `build_app(*app_arguments)` of `module_name`, whose `VERSION` each deploy changes. Methods block,
    and at most one thread at a time may add, remove or disconnect hosts.
    """

    def __init__(self, cluster, host_count: int, module_name: str, app_arguments: tuple, log_directory: Path) -> None:
        self._cluster, self._host_count, self._log_directory = cluster, host_count, log_directory
        self._module_name, self._app_arguments = module_name, app_arguments
        self._hosts, self._drivers = {}, {}
        self._file_numbers = itertools.count()
        self._journal_url = ""
        self._add_host("--include-dashboard=false")

    def start_app(self, journal_kind: str) -> None:
        """Kill any running app, and start one with its standbys on a new "redis" or "nats" server."""
        for node_id in list(self._drivers):
            self.kill_driver(node_id)
        server_host, (command, port) = self._cluster.client_host, _JOURNAL_SERVERS[journal_kind]
        data_directory = self._log_directory.with_name(journal_kind)
        data_directory.mkdir()
        arguments = command.format(ip=server_host.ip, directory=data_directory).split()
        self._spawn(server_host, journal_kind, *arguments)
        self._journal_url = f"{journal_kind}://{server_host.ip}:{port}"
        self.restore_hosts()

    def restore_hosts(self) -> None:
        """Replace the hosts whose Ray node has ended and the drivers that have exited. Return once all are ready."""
        deadline = time.monotonic() + WAIT_TIMEOUT_SECONDS
        while True:
            for node_id, host in list(self._hosts.items()):
                if not host.find_processes("raylet/raylet"):
                    self.kill_host(node_id)
            while len(self._hosts) < self._host_count:
                self._add_host()
            for node_id, host in list(self._hosts.items())[1:]:
                if node_id not in self._drivers or self._drivers[node_id][0].poll() is not None:
                    arguments = ("serve", "v0/app.py", "--standby", "--no-web", "--journal", self._journal_url)
                    self._drivers[node_id] = self._spawn(host, "driver", "python", "-m", "raybus", *arguments)
            logs = [log_path.read_text() for _, log_path in self._drivers.values()]
            if sum(_OWNER_MESSAGE in log for log in logs) == 1 and all(
                _OWNER_MESSAGE in log or (_STANDBY_MESSAGE in log and _TAKEOVER_MESSAGE not in log) for log in logs
            ):
                return
            if time.monotonic() > deadline:
                raise TimeoutError(f"Expected one owner and its standbys within {WAIT_TIMEOUT_SECONDS} s.")
            time.sleep(0.5)

    def list_node_ids(self) -> list[str]:
        """Return the head's id, and then the others."""
        return list(self._hosts)

    def wait_for_owner(self) -> str:
        """Return the host of the driver that serves the app."""
        deadline = time.monotonic() + WAIT_TIMEOUT_SECONDS
        while time.monotonic() < deadline:
            for node_id, (process, log_path) in list(self._drivers.items()):
                if process.poll() is None and _OWNER_MESSAGE in log_path.read_text():
                    return node_id
            time.sleep(0.1)
        raise TimeoutError(f"No driver has served the app for {WAIT_TIMEOUT_SECONDS} s.")

    def send_signal(self, node_id: str, pid: int, signal_name: str) -> None:
        """Signal the process with `pid` on its host, unless either has ended."""
        if host := self._hosts.get(node_id):
            host.run("sh", "-c", f"kill -{signal_name} {pid}")

    def kill_driver(self, node_id: str) -> None:
        driver_process, _ = self._drivers.pop(node_id)
        for process in self._hosts[node_id].find_processes("raybus serve"):
            process.kill()
        driver_process.wait()

    def kill_host(self, node_id: str) -> None:
        host = self._hosts.pop(node_id)
        self._drivers.pop(node_id, None)
        host.kill()
        shutil.rmtree(host.directory, ignore_errors=True)

    def partition_host(self, node_id: str, seconds: float) -> None:
        self._cluster.disconnect_host(self._hosts[node_id])
        time.sleep(seconds)
        self._cluster.reconnect_host(self._hosts[node_id])

    def drain_node(self, node_id: str) -> None:
        self._cluster.drain_node(node_id)

    def deploy_version(self, version: int) -> tuple[int, str]:
        """Run `raybus deploy` on the head, which alone has the files of `version`. Return its status and output."""
        head = self._cluster.head
        self._write_app(head, version)
        process, log_path = self._spawn(head, "deploy", "python", "-m", "raybus", "deploy", f"v{version}/app.py")
        return process.wait(), log_path.read_text()

    def kill_deploy_command(self) -> None:
        for process in self._cluster.head.find_processes("raybus deploy"):
            process.kill()

    def _add_host(self, *options: str) -> None:
        host = self._cluster.add_host(*options)
        self._write_app(host, 0)
        self._hosts[host.get_node_id()] = host

    def _write_app(self, host, version: int) -> None:
        directory = host.directory / f"v{version}"
        if not directory.exists():
            directory.mkdir()
            source = (BENCHMARKS_DIRECTORY / f"{self._module_name}.py").read_text()
            (directory / f"{self._module_name}.py").write_text(source.replace("VERSION = 0", f"VERSION = {version}"))
            (directory / "app.py").write_text(
                f"from {self._module_name} import build_app\n\napp = build_app(*{self._app_arguments!r})\n"
            )

    def _spawn(self, host, label: str, *arguments: object) -> tuple[subprocess.Popen, Path]:
        log_path = self._log_directory / f"{next(self._file_numbers):03}-{label}-{host.name}.log"
        with log_path.open("w") as output:
            return host.spawn(*arguments, stdin=subprocess.DEVNULL, stdout=output, stderr=output), log_path


class _HostManager(BaseManager):
    pass


class RemoteHosts:
    """Has each public method of `HostSet` as a coroutine function."""

    def __init__(self, socket_path: str) -> None:
        _HostManager.register("get_hosts")
        manager = _HostManager(socket_path, _AUTH_KEY)
        manager.connect()
        self._proxy = manager.get_hosts()

    def __getattr__(self, name: str) -> Callable[..., Awaitable]:
        return lambda *arguments: asyncio.to_thread(getattr(self._proxy, name), *arguments)


def get_remote_hosts() -> RemoteHosts | None:
    """Return `None` unless `run_on_head` has started this process."""
    return RemoteHosts(os.environ[_SOCKET_VARIABLE]) if _SOCKET_VARIABLE in os.environ else None


def run_on_head(host_count: int, module_name: str, *app_arguments: object) -> int:
    """Run this process's command line on the head of a new `HostSet`, and return its exit status.

    After a failure, the logs of the drivers and the deploys are kept in a directory whose path is printed.
    """
    sys.path.append(str(BENCHMARKS_DIRECTORY.parent))
    from tests.support import namespace_cluster

    if not namespace_cluster.is_supported():
        sys.exit("Hosts need root, iproute2 and Linux namespaces.")
    with create_scratch_directory() as directory, namespace_cluster.NamespaceCluster() as cluster:
        (log_directory := directory / "logs").mkdir()
        hosts = HostSet(cluster, host_count, module_name, app_arguments, log_directory)
        _HostManager.register("get_hosts", lambda: hosts)
        server = _HostManager(str(directory / "socket"), _AUTH_KEY).get_server()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        command = ("env", f"{_SOCKET_VARIABLE}={server.address}", "python", Path(sys.argv[0]).resolve(), *sys.argv[1:])
        status = 1
        try:
            with contextlib.suppress(KeyboardInterrupt):
                status = cluster.head.spawn(*command).wait()
        finally:
            server.listener.close()
            if status:
                print(f"The logs are in {shutil.copytree(log_directory, f'{directory}-logs')}.", file=sys.stderr)
        return status
