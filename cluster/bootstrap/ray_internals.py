"""Every use of Ray's private APIs, except those in the scripts `local_head` and `fork_client`.

Importing this module verifies `PRIVATE_APIS`, which also lists the names that `local_head` uses. Otherwise, overriding
a name that Ray has removed would have no effect and raise no error.
"""

import contextlib
import inspect
import pkgutil
import sys
from collections.abc import Iterator, MutableMapping
from importlib import import_module
from pathlib import Path
from typing import Any

import ray
from ray.job_config import JobConfig

from raybus.actors.errors import RaybusError

PRIVATE_APIS: dict[str, tuple[str, ...]] = {
    "ray._private.node:Node.get_session_dir_path": (),
    "ray._private.ray_constants:ENABLE_RAY_CLUSTER": (),
    "ray._private.ray_constants:RAY_DISABLE_FAILURE_SIGNAL_HANDLER": (),
    "ray._private.ray_constants:RAY_ENABLE_UV_RUN_RUNTIME_ENV": (),
    "ray._private.services:canonicalize_bootstrap_address": (),
    "ray._private.services:find_gcs_addresses": (),
    "ray._private.state:GlobalState.get_draining_nodes": (),
    "ray._private.state:state": (),
    "ray._private.utils:read_ray_address": (),
    "ray._private.worker:Worker.get_err_file_path": (),
    "ray._private.worker:Worker.get_out_file_path": (),
    "ray._private.worker:custom_excepthook": (),
    "ray._private.worker:global_worker": (),
    "ray._private.worker:global_worker_stdstream_dispatcher.handlers": (),
    "ray._private.worker:listen_error_messages": (),
    "ray._private.worker:normal_excepthook": (),
    "ray._raylet:AuthenticationTokenLoader.instance": (),
    "ray._raylet:AuthenticationTokenLoader.reset_cache": (),
    "ray.job_config:JobConfig": ("_client_job", "_py_driver_sys_path"),
    # Used by `local_head`.
    "ray._common.utils:get_default_system_temp_dir": (),
    "ray._private.node:Node": ("head", "shutdown_at_exit", "ray_init_cluster"),
    "ray._private.node:Node.gcs_address": (),
    "ray._private.node:Node.start_api_server": (),
    "ray._private.services:start_ray_process": ("command", "process_type"),
    "ray._private.parameter:RayParams": (
        "temp_dir",
        "raylet_socket_name",
        "plasma_store_socket_name",
        "worker_path",
        "include_dashboard",
        "include_log_monitor",
        "no_monitor",
        "_system_config",
    ),
}
"""Each private object as `module:attribute`, with the keyword parameters that raybus passes to it."""


def check_private_apis() -> None:
    """Raise `RaybusError` if the installed Ray lacks an object or a parameter in `PRIVATE_APIS`."""
    missing_names: list[str] = []
    for path, parameter_names in PRIVATE_APIS.items():
        try:
            target = pkgutil.resolve_name(path)
        except (ImportError, AttributeError):
            missing_names.append(path)
            continue
        if parameter_names:
            parameters = inspect.signature(target).parameters
            missing_names += (f"{path}({name}=)" for name in parameter_names if name not in parameters)
    if missing_names:
        raise RaybusError(
            f"raybus is incompatible with Ray {ray.__version__}, which lacks the private APIs "
            f"{', '.join(missing_names)}. Upgrade raybus, or install a tested Ray: pip install 'ray==2.61.*'"
        )


check_private_apis()

_constants = import_module("ray._private.ray_constants")
_raylet = import_module("ray._raylet")
_services = import_module("ray._private.services")
_utils = import_module("ray._private.utils")
_worker = import_module("ray._private.worker")


def is_worker_output_printed() -> bool:
    """Return whether Ray prints its workers' log files in this process, as it does after a default `ray.init()`."""
    return bool(_worker.global_worker_stdstream_dispatcher.handlers)


def get_worker_log_paths() -> tuple[str, str]:
    """Return the log files behind this worker's file descriptors 1 and 2, or empty strings if Ray keeps none."""
    return _worker.global_worker.get_out_file_path(), _worker.global_worker.get_err_file_path()


def get_bundle_directory() -> Path:
    """Return this node's directory for deployed files. It is in Ray's session directory, and is removed with that."""
    return Path(_worker.global_worker.node.get_session_dir_path(), "raybus-bundles")


def list_draining_node_ids() -> frozenset[str]:
    """Return the nodes that Ray is draining. They are still alive, but accept no new actor. The call blocks."""
    return frozenset(import_module("ray._private.state").state.get_draining_nodes())


def canonicalize_address(address: str) -> str | None:
    """Return `address` in the form in which Ray reports a GCS address."""
    canonical_address: str | None = _services.canonicalize_bootstrap_address(address)
    return canonical_address


def find_started_cluster() -> str | None:
    """Return the address that `ray start` recorded on this machine, if a Ray cluster has processes here."""
    address: str | None = _utils.read_ray_address()
    return address if address and _services.find_gcs_addresses() else None


def create_job_config(import_paths: list[str], *, include_working_directory: bool) -> JobConfig:
    """Return a job configuration whose workers import from `import_paths`, in that order.

    With `include_working_directory`, Ray puts the current directory before all of them.
    """
    # Ray inserts each path at index 0 of `sys.path`, which reverses their order.
    return JobConfig(_py_driver_sys_path=import_paths[::-1], _client_job=not include_working_directory)


def reset_token_cache() -> None:
    """Make Ray read `RAY_AUTH_TOKEN` again. Ray caches the first value that it reads."""
    _raylet.AuthenticationTokenLoader.instance().reset_cache()


def override_local_constants() -> contextlib.AbstractContextManager[None]:
    """Return a context in which `ray.init` uses loopback only, and ignores `uv run`.

    Under `uv run`, Ray would otherwise copy the project and build an environment for the workers.
    """
    return override_items(vars(_constants), ENABLE_RAY_CLUSTER=False, RAY_ENABLE_UV_RUN_RUNTIME_ENV=False)


@contextlib.contextmanager
def disable_error_reporting() -> Iterator[None]:
    """Prevent a `ray.init` in this context from installing Ray's error reporting, and remove Ray's `sys.excepthook`."""
    with (
        # The failure signal handler prints a stack trace on SIGTERM.
        override_items(vars(_constants), RAY_DISABLE_FAILURE_SIGNAL_HANDLER=True),
        # The listener prints a notice for each dead worker, which supervisors already report.
        override_items(vars(_worker), listen_error_messages=lambda *_: None),
    ):
        if sys.excepthook is _worker.custom_excepthook:
            sys.excepthook = _worker.normal_excepthook
        yield


@contextlib.contextmanager
def override_items(mapping: MutableMapping[str, Any], **overrides: object) -> Iterator[None]:
    """Set `overrides` in `mapping` for the duration of the context. Changes to other keys persist."""
    original_items = {key: mapping[key] for key in overrides if key in mapping}
    mapping.update(overrides)
    try:
        yield
    finally:
        for key in overrides.keys() - original_items.keys():
            del mapping[key]
        mapping.update(original_items)
