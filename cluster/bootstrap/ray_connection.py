"""Connects this process to an existing Ray cluster, or starts a private local one."""

import contextlib
import faulthandler
import logging
import os
import secrets
import signal
import site
import socket
import subprocess
import sys
import sysconfig
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path

import psutil
import ray

from raybus.actors.errors import RaybusError
from raybus.cluster.bootstrap import local_head, ray_internals
from raybus.cluster.bootstrap.ray_internals import override_items
from raybus.cluster.bootstrap.worker_modules import SDK_MODULES, SDK_MODULES_VARIABLE

log = logging.getLogger("raybus")

_MAX_START_ATTEMPTS = 3
_OVERLOAD_FACTOR = 2
"""A failed start is attributed to load if the load average exceeds the CPU count by this factor."""
_CONNECT_TIMEOUT_SECONDS = 10
_MAX_ERROR_OUTPUT_BYTES = 2_000

_lock = threading.Lock()
_reference_count = 0
_cleanup_stack = contextlib.ExitStack()


@contextlib.contextmanager
def connect_to_ray(address: str | None) -> Iterator[None]:
    """Keep Ray connected for the duration of the context, then restore the previous state.

    Uses the first available of: this process's existing connection, `address`, `RAY_ADDRESS` (set in a Ray job), a
    cluster from `ray start` on this machine, and a new local cluster. `address="local"` selects a new local cluster.
    The context is blocking, reentrant and thread-safe. Raises `RaybusError` if `address` is invalid or unreachable.
    """
    global _reference_count
    with _lock:
        if ray.is_initialized():
            _check_existing_connection(address)
        else:
            with contextlib.ExitStack() as stack:
                resolved_address = _resolve_address(address) or _start_local_cluster(stack)
                stack.enter_context(_initialize_ray(resolved_address))
                _cleanup_stack.push(stack.pop_all())
        _reference_count += 1
    try:
        yield
    finally:
        with _lock:
            _reference_count -= 1
            if not _reference_count:
                _cleanup_stack.close()


def list_local_addresses() -> list[str]:
    """Return the addresses of this user's running local clusters, each of which `connect_to_ray` can join."""
    return [address for address in local_head.read_tokens() if _is_reachable(address)]


def get_node_ip() -> str:
    """Return the IP address that Ray uses for this node."""
    return str(ray.util.get_node_ip_address())


def get_node_id() -> str:
    """Return Ray's id of this node."""
    return ray.get_runtime_context().get_node_id()


def _reject_url(address: str) -> None:
    if "://" in address:
        raise RaybusError(
            f"raybus cannot use {address.partition('://')[0]}:// addresses, because it must reach the nodes "
            "directly. Run the script with `ray job submit`, or on a node with the head's host:port."
        )


def _check_existing_connection(address: str | None) -> None:
    _reject_url("ray://" if ray.util.client.ray.is_connected() else address or "")
    current_address = ray.get_runtime_context().gcs_address
    if address in (None, "", "auto", "local", current_address):
        return
    if ray_internals.canonicalize_address(str(address)) != current_address:
        raise RaybusError(
            f"This process is already connected to Ray at {current_address}, so it cannot join {address}. "
            "Omit the address, or use another process."
        )


def _resolve_address(address: str | None) -> str | None:
    """Return the address to join, or `None` to start a local cluster."""
    if address in (None, "", "auto"):
        address = os.environ.get("RAY_ADDRESS") or address
    if address == "local":
        return None
    if not address or address == "auto":
        # The recorded address is stale if the cluster has crashed.
        if (started_address := ray_internals.find_started_cluster()) and _is_reachable(started_address):
            return started_address
        if address:
            raise RaybusError("No Ray cluster is running on this machine. Run `ray start`, or omit the address.")
        return None
    _reject_url(address)
    # `ray.init` would retry an unreachable address for minutes.
    if not _is_reachable(address):
        raise RaybusError(f"Cannot connect to a Ray cluster at {address}. Check `address` or RAY_ADDRESS.")
    return address


def _is_reachable(address: str) -> bool:
    host, _, port = address.rpartition(":")
    if not (host and port.isdecimal() and int(port) < 65536):
        raise RaybusError(f"{address!r} is not a Ray address. Expected the head's host:port, such as head:6379.")
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=_CONNECT_TIMEOUT_SECONDS).close()
    except OSError:
        return False
    return True


def _start_local_cluster(stack: contextlib.ExitStack) -> str:
    """Run a local cluster until `stack` closes, and return its address. Ray's fixed timeouts expire under load."""
    attempt_count = 0
    while True:
        attempt_count += 1
        try:
            return stack.enter_context(_run_local_head())
        except RaybusError as error:
            load_average, cpu_count = psutil.getloadavg()[0], os.cpu_count() or 1
            if load_average < _OVERLOAD_FACTOR * cpu_count:
                raise
            message = f"Ray did not start in time, with a load average of {load_average:.0f} on {cpu_count} CPUs."
            if attempt_count == _MAX_START_ATTEMPTS:
                last_line = str(error).strip().splitlines()[-1]
                raise RaybusError(
                    f"{message} Stop other programs, and start again. Ray reported: {last_line}"
                ) from None
            log.warning("%s Trying again.", message)


@contextlib.contextmanager
def _run_local_head() -> Iterator[str]:
    """Run a local cluster for the duration of the context, and yield its address."""
    # With Ray's default niceness of 15, a busy driver would starve its workers.
    environment = {"RAY_worker_niceness": "0", **os.environ, **_build_local_environment(secrets.token_hex(32))}
    environment.pop("RAY_ADDRESS", None)
    environment[SDK_MODULES_VARIABLE] = " ".join(name for name in SDK_MODULES if sys.modules.get(name))
    with tempfile.TemporaryFile() as stderr_file:
        process = subprocess.Popen(
            [sys.executable, "-P", local_head.__file__, str(os.getpid()), *_get_import_paths()],
            env=environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=stderr_file,
            # A separate session does not receive the terminal's SIGINT, so the driver can stop gracefully.
            start_new_session=True,
        )
        try:
            assert process.stdout is not None
            address = process.stdout.readline().decode().strip()
            if not address:
                process.wait()
                stderr_file.seek(0)
                error_output = stderr_file.read()[-_MAX_ERROR_OUTPUT_BYTES:].decode(errors="replace")
                raise RaybusError(f"The local Ray cluster failed to start:\n{error_output}")
            yield address
        finally:
            process.communicate(b"\n")


def _build_local_environment(token: str) -> dict[str, str]:
    """Return the environment variables that restrict a cluster to loopback, and to clients that have `token`."""
    return {"RAY_AUTH_TOKEN": token, "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


@contextlib.contextmanager
def _initialize_ray(address: str) -> Iterator[None]:
    token = local_head.read_tokens().get(address)
    # On a local cluster, the working directory must not shadow the driver's import paths.
    job_config = ray_internals.create_job_config(_get_import_paths(), include_working_directory=token is None)
    with contextlib.ExitStack() as shutdown_stack:
        with _suppress_ray_side_effects(), contextlib.ExitStack() as init_stack:
            if token is not None:
                ray_internals.reset_token_cache()
                shutdown_stack.callback(ray_internals.reset_token_cache)
                init_stack.enter_context(override_items(os.environ, **_build_local_environment(token)))
                init_stack.enter_context(ray_internals.override_local_constants())
            shutdown_stack.callback(ray.shutdown)
            ray.init(address, job_config=job_config, log_to_driver=False, configure_logging=False)
        yield


def is_installed_path(path: Path) -> bool:
    """Return whether the absolute `path` is in the standard library or in site-packages, which each node has."""
    interpreter_paths = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    return any(map(path.is_relative_to, interpreter_paths))


def _get_import_paths() -> list[str]:
    """Return the driver's `sys.path`, without the directories that a worker's own interpreter provides."""
    paths = (Path(entry).absolute() for entry in sys.path)
    return [str(path) for path in paths if not is_installed_path(path)]


@contextlib.contextmanager
def _suppress_ray_side_effects() -> Iterator[None]:
    """Silence a `ray.init` in this context, and revert its changes to process-wide state."""
    logger = logging.getLogger("ray")
    with contextlib.ExitStack() as stack:
        stack.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.ERROR)
        stack.enter_context(override_items(vars(logger), handlers=[]))
        stack.enter_context(override_items(os.environ, PYTHONBREAKPOINT=""))
        stack.enter_context(ray_internals.disable_error_reporting())
        if not faulthandler.is_enabled():
            stack.callback(faulthandler.disable)
        sigterm_handler = signal.getsignal(signal.SIGTERM)
        if threading.current_thread() is threading.main_thread() and sigterm_handler is not None:
            stack.callback(signal.signal, signal.SIGTERM, sigterm_handler)
        yield
