"""A Ray cluster of separate hosts on one Linux machine. It requires root.

Each host has its own network, PID, UTS and mount namespaces, and a bridge connects the hosts. The bridge is in a
namespace too, so the machine's network is unchanged, there is no external route, and concurrent clusters do not
conflict. All namespaces are destroyed when the process that created them exits.
"""

import contextlib
import json
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from raybus.cluster.bootstrap import fork_client

SUBNET = "10.77.0"
MAX_HOST_COUNT = 250
_CLIENT_HOST_NUMBER = 254
_NAMESPACE_OPTIONS = ("--net", "--uts", "--mount", "--pid")
_UNSHARE_COMMAND = ("unshare", *_NAMESPACE_OPTIONS, "--fork", "--mount-proc", "--kill-child")
_START_SCRIPT = Path(__file__).with_name("start_ray_node.py")
_NO_MONITORING_VARIABLES = {
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
    "REPORTER_UPDATE_INTERVAL_MS": "3600000",
}
"""Nothing reads Ray's dashboard, and its monitoring of every host would use a fraction of the shared cores."""


def is_supported():
    """Return whether this process has the tools and permissions to create hosts."""
    if not all(map(shutil.which, ("unshare", "nsenter", "ip"))):
        return False
    probe = subprocess.run([*_UNSHARE_COMMAND, "ip", "link", "add", "br0", "type", "bridge"], capture_output=True)
    return probe.returncode == 0


class Host:
    """One host. `home_directory` is the same path on every host. The test process sees this host's at `directory`."""

    def __init__(self, name, host_number, home_directory, environment, hidden_directories):
        self.name, self.ip = name, f"{SUBNET}.{host_number}"
        self.home_directory, self.directory = home_directory, home_directory / name
        self.environment = dict(environment)
        self.directory.mkdir()
        # Without this file, a head node queries the cloud metadata address.
        (self.directory / "ray_bootstrap_config.yaml").write_text("{}")
        host_entries = [f"{SUBNET}.{number} host{number}" for number in range(1, MAX_HOST_COUNT + 1)]
        (self.directory / "hosts").write_text(
            "\n".join(["127.0.0.1 localhost", f"{SUBNET}.{_CLIENT_HOST_NUMBER} client", *host_entries])
        )
        self._unshare_process = subprocess.Popen(
            [*_UNSHARE_COMMAND, "bash", "-c", "echo; read"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )
        self._unshare_process.stdout.readline()
        (self.init_process,) = psutil.Process(self._unshare_process.pid).children()
        # Ray's connections must recover soon after a partition ends, and not back off for a minute. tcp_retries2 makes
        # them fail early and reconnect, and tcp_rto_max_ms (Linux 6.15) caps the retransmission interval.
        setup_script = """
            echo 5 > /proc/sys/net/ipv4/tcp_retries2
            echo 4000 > /proc/sys/net/ipv4/tcp_rto_max_ms || true
            hostname "$1"; ip link set lo up
            mount --no-mtab --bind "$2/hosts" /etc/hosts; mount --no-mtab --bind "$2" "$3"; shift 3
            for directory; do mount --no-mtab -t tmpfs tmpfs "$directory"; done"""
        self.check_output(
            "bash", "-ec", setup_script, "setup", name, self.directory, home_directory, *hidden_directories
        )

    def build_command(self, *arguments):
        """Return the command line that runs `arguments` on this host, in its home directory."""
        nsenter_command = ("nsenter", "--target", self.init_process.pid, *_NAMESPACE_OPTIONS)
        return [str(argument) for argument in (*nsenter_command, "env", "--chdir", self.home_directory, *arguments)]

    def spawn(self, *arguments, **options):
        return subprocess.Popen(self.build_command(*arguments), env=self.environment, text=True, **options)

    def run(self, *arguments, timeout=150):
        """Run a command and return its `CompletedProcess`, whose `stdout` includes stderr. `timeout` is in seconds."""
        with tempfile.TemporaryFile("w+") as output:
            streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            process = subprocess.run(self.build_command(*arguments), env=self.environment, timeout=timeout, **streams)
            output.seek(0)
            process.stdout = output.read()
        return process

    def check_output(self, *arguments):
        process = self.run(*arguments)
        assert process.returncode == 0, f"{arguments} failed on {self.name}:\n{process.stdout}"
        return process.stdout

    @property
    def is_alive(self):
        return self._unshare_process.poll() is None

    def find_processes(self, command_substring):
        """Return this host's processes whose command line contains `command_substring`."""
        matches, pid_namespace = [], os.readlink(f"/proc/{self.init_process.pid}/ns/pid")
        for process in psutil.process_iter():
            with contextlib.suppress(OSError, psutil.Error):
                is_on_host = os.readlink(f"/proc/{process.pid}/ns/pid") == pid_namespace
                if is_on_host and command_substring in " ".join(process.cmdline()):
                    matches.append(process)
        return matches

    def get_node_id(self):
        """Return the id of this host's Ray node."""
        (raylet,) = self.find_processes("raylet/raylet")
        return next(option for option in raylet.cmdline() if option.startswith("--node_id=")).partition("=")[2]

    def kill(self):
        """Kill all processes of this host simultaneously."""
        if self.is_alive:
            self.init_process.kill()
            self._unshare_process.communicate()


class NamespaceCluster:
    """A context manager for a set of hosts.

    `client_host` is on the bridge but runs no Ray node, and is the only host that sees `hidden_directories`.
    """

    def __init__(self, hidden_directories=()):
        self._hidden_directories = hidden_directories
        self._hosts = []
        self._stack = contextlib.ExitStack()
        self.address = f"{SUBNET}.1:6379"

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            # Ray puts sockets here, and their paths must be short.
            self._home = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="h", dir="/tmp")))
            self._environment = {
                **dict.fromkeys(("HOME", "TMPDIR", "RAY_TMPDIR"), str(self._home)),
                "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"], "/usr/sbin"]),
                "PYTHONPATH": os.environ.get("PYTHONPATH", ""),
                "LANG": "C.UTF-8",
                "PYTHONUNBUFFERED": "1",
                "RAY_AUTH_TOKEN": secrets.token_hex(32),
                "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1",
                "RAY_USAGE_STATS_ENABLED": "0",
                "RAY_USAGE_STATS_REPORT_URL": "",
                # The hosts share this machine's cores, so at Ray's default niceness other programs would starve them.
                "RAY_worker_niceness": "0",
                # A job cannot use a prestarted worker, which lacks its `runtime_env`.
                "RAY_enable_worker_prestart": "0",
                # The replacement of the dashboard agent reads this pipe.
                "RAY_enable_pipe_based_agent_to_parent_health_check": "1",
                **_NO_MONITORING_VARIABLES,
            }
            self.client_host = Host("client", _CLIENT_HOST_NUMBER, self._home, self._environment, ())
            stack.callback(self.client_host.kill)
            self.client_host.environment["RAY_API_SERVER_ADDRESS"] = f"http://{SUBNET}.1:8265"
            # By default a bridge uses the lowest MAC address of its ports, which changes as hosts are added and killed.
            bridge_script = "ip link add br0 up address 02:00:00:00:00:01 type bridge"
            bridge_script += f"; ip address add {self.client_host.ip}/24 dev br0"
            self.client_host.check_output("bash", "-ec", bridge_script)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    @property
    def head(self):
        return self._hosts[0]

    @property
    def live_hosts(self):
        return [host for host in self._hosts if host.is_alive]

    def add_host(self, *options, resources=None, environment=None, use_fork_server=False):
        """Start a host with a Ray node, which has the host's name as a resource. The first is the head node.

        With `use_fork_server`, a worker starts in a fraction of the time that it takes on a real node.
        """
        host_number = len(self._hosts) + 1
        host_environment = {**self._environment, **(environment or {})}
        if use_fork_server:
            host_environment[fork_client.SOCKET_VARIABLE] = str(self._home / "fork.sock")
        host = Host(f"host{host_number}", host_number, self._home, host_environment, self._hidden_directories)
        self._stack.callback(host.kill)
        self._hosts.append(host)
        self._run_ip_link(
            "add", host.name, "up", "master", "br0", "type", "veth", "peer", "eth0", "netns", host.init_process.pid
        )
        host.check_output("bash", "-ec", f"ip address add {host.ip}/24 dev eth0; ip link set eth0 up")
        role_options = ("--head", "--dashboard-host", host.ip) if host is self.head else ("--address", self.address)
        shutil.copy(_START_SCRIPT, host.directory)
        start_command = (
            *("python", "-P", _START_SCRIPT.name, "start", *role_options),
            *("--node-ip-address", host.ip, "--num-cpus", 1, "--num-gpus", 0),
            *("--object-store-memory", 10**8, "--include-log-monitor", "false"),
            *("--resources", json.dumps({host.name: 1, **(resources or {})}), *options),
        )
        # Ray's fixed startup timeouts can expire on a loaded machine, so a start has a second attempt.
        if host.run(*start_command).returncode:
            for process in host.find_processes("ray"):
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            host.check_output(*start_command)
        return host

    def drain_node(self, node_id):
        """Drain a node as an autoscaler does before a preemption. Ray ends the node once it has no actor."""
        reason_options = ("--reason", "DRAIN_NODE_REASON_PREEMPTION", "--reason-message", "preemption")
        self.head.check_output("ray", "drain-node", "--address", self.address, "--node-id", node_id, *reason_options)

    def disconnect_host(self, host):
        """Silently drop every packet to and from `host`."""
        self._run_ip_link("set", host.name, "nomaster")

    def reconnect_host(self, host):
        self._run_ip_link("set", host.name, "master", "br0")

    def _run_ip_link(self, *arguments):
        command = ("nsenter", "--target", self.client_host.init_process.pid, "--net", "ip", "link", *arguments)
        subprocess.run([str(argument) for argument in command], env=self._environment, check=True)
