"""Redis and NATS servers on loopback, which a test can kill, clear and restart."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import time
from urllib.parse import quote

import pytest

from tests.support.ports import find_free_port
from tests.support.preconditions import skip_in_fast_mode, skip_unless


class Server:
    """A server process. `password` enables authentication and `tls` a self-signed certificate. `url` includes both."""

    program = ""

    def __init__(self, directory, *arguments, password=None, tls=False):
        skip_in_fast_mode("starts a server")
        self.executable = shutil.which(self.program, path=f"{os.environ['PATH']}{os.pathsep}/usr/sbin")
        skip_unless(self.executable, f"needs {self.program}")
        self.directory, self.arguments, self.password, self.tls = directory, arguments, password, tls
        self.data_directory = directory / "data"
        self.certificate_path, self.key_path = directory / "cert.pem", directory / "key.pem"
        self.data_directory.mkdir(parents=True)
        self.process = None
        self.port = find_free_port()
        credentials = f"{self.user}:{quote(password, safe='')}@" if password else ""
        self.url = f"{self.schemes[tls]}://{credentials}127.0.0.1:{self.port}"
        if tls:
            skip_unless(shutil.which("openssl"), "needs openssl")
            certificate_command = (
                "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN=test"
            )
            certificate_arguments = [
                "-addext",
                "subjectAltName=IP:127.0.0.1",
                "-keyout",
                self.key_path,
                "-out",
                self.certificate_path,
            ]
            subprocess.run([*certificate_command.split(), *certificate_arguments], check=True, capture_output=True)
            self.url += f"?ssl_ca_certs={self.certificate_path}"

    def start(self):
        """Start the server on its port and data directory, and wait until it is ready."""
        log_path = self.directory / "log"
        with log_path.open("w") as output:
            # SIGXFSZ stays ignored, so a file size limit simulates a full disk.
            command = [self.executable, *map(str, self.build_arguments())]
            self.process = subprocess.Popen(command, stdout=output, stderr=output, restore_signals=False)
        deadline = time.monotonic() + 60
        while self.ready_message not in log_path.read_text():
            assert self.process.poll() is None and time.monotonic() < deadline, log_path.read_text()
            time.sleep(0.005)

    def kill(self):
        if self.process is not None:
            self.process.kill()
            self.process.wait()

    def delete_data(self):
        """Kill the server and delete its data, so that it restarts empty."""
        self.kill()
        shutil.rmtree(self.data_directory)
        self.data_directory.mkdir()

    @contextlib.contextmanager
    def pause(self):
        """Suspend the process for the block. Its connections stay open and get no response."""
        self.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.kill()
            raise
        return self

    def __exit__(self, *_):
        self.kill()


class RedisServer(Server):
    program, schemes, user, ready_message = (
        "redis-server",
        ("redis", "rediss"),
        "default",
        "Ready to accept connections",
    )

    def build_arguments(self):
        yield from ("--bind", "127.0.0.1", "--dir", self.data_directory, "--save", "", "--appendonly", "yes")
        yield from ("--port", 0 if self.tls else self.port)
        if self.password:
            yield from ("--requirepass", self.password)
        if self.tls:
            yield from ("--tls-port", self.port, "--tls-auth-clients", "no")
            yield from ("--tls-cert-file", self.certificate_path, "--tls-key-file", self.key_path)
        yield from self.arguments


class NatsServer(Server):
    """A NATS server. `arguments` are lines of its configuration file."""

    program, schemes, user, ready_message = "nats-server", ("nats", "tls"), "app", "Server is ready"

    def build_arguments(self):
        lines = [f"listen: 127.0.0.1:{self.port}", f'jetstream {{ store_dir: "{self.data_directory}" }}']
        if self.password:
            lines.append(f"authorization {{ user: app, password: {json.dumps(self.password)} }}")
        if self.tls:
            lines.append(f'tls {{ cert_file: "{self.certificate_path}", key_file: "{self.key_path}" }}')
        (self.directory / "conf").write_text("\n".join([*lines, *self.arguments]))
        return ["--config", self.directory / "conf"]


@contextlib.contextmanager
def start_nats_cluster(directory):
    """Yield three clustered NATS servers. JetStream is available once they have elected a leader."""
    route_ports = [find_free_port() for _ in range(3)]
    routes = ", ".join(f"nats://127.0.0.1:{port}" for port in route_ports)
    with contextlib.ExitStack() as stack:
        yield [
            stack.enter_context(
                NatsServer(
                    directory / str(port),
                    f"server_name: s{port}",
                    f"cluster {{ name: test, listen: 127.0.0.1:{port}, routes: [{routes}] }}",
                )
            )
            for port in route_ports
        ]


@pytest.fixture
def redis_server(tmp_path_factory):
    with RedisServer(tmp_path_factory.mktemp("redis")) as server:
        yield server


@pytest.fixture
def nats_server(tmp_path_factory):
    with NatsServer(tmp_path_factory.mktemp("nats")) as server:
        yield server


@pytest.fixture
def short_heartbeat_interval(monkeypatch):
    """Shorten the ownership heartbeat interval tenfold, so that other systems detect the owner sooner."""
    monkeypatch.setattr("raybus.cluster.journal.ownership.HEARTBEAT_INTERVAL_SECONDS", 0.05)
