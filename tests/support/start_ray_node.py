"""`ray start` for a host of a `NamespaceCluster`: `start_ray_node.py start OPTION...`.

It omits the processes that nothing uses. If `fork_client.SOCKET_VARIABLE` names a socket, the node's workers are forked
from a server, which saves two imports of Ray for each. The raylet then runs this script in place of `setup_worker.py`.
"""

import argparse
import gc
import os
import shlex
import signal
import socket
import sys
from importlib import import_module
from pathlib import Path

from raybus.cluster.bootstrap import fork_client
from raybus.cluster.bootstrap.worker_modules import PRELOADED_MODULES

# Otherwise the raylet waits 15 s for the agents to choose their ports, and exits if a loaded machine delays them.
AGENT_PORT_OPTIONS = (
    "--dashboard-agent-listen-port=9000",
    "--dashboard-agent-grpc-port=9001",
    "--metrics-export-port=9002",
    "--runtime-env-agent-port=9003",
)


def apply_runtime_env():
    """Apply the variables and the working directory in `sys.argv` to this process, and keep the worker's arguments."""
    from ray._private.runtime_env.context import RuntimeEnvContext
    from ray._private.utils import update_envs

    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--serialized-runtime-env-context", dest="context", default="{}")
    parser.add_argument("--language")
    options, sys.argv = parser.parse_known_args()
    context = RuntimeEnvContext.deserialize(options.context)
    update_envs(context.env_vars)
    sys.path[:0] = filter(None, os.environ["PYTHONPATH"].split(os.pathsep))
    if context.command_prefix:
        _, working_directory, _ = shlex.split(" ".join(context.command_prefix))  # `cd DIRECTORY &&`
        os.chdir(working_directory)


def start_fork_server(socket_path):
    """Fork a server that listens on `socket_path` and forks a worker for each connection."""
    socket_path.unlink(missing_ok=True)
    with socket.create_server(str(socket_path), family=socket.AF_UNIX) as listener:
        if os.fork():
            return
        for module_name in PRELOADED_MODULES:
            import_module(module_name)
        gc.freeze()
        gc.enable()
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        while True:
            connection, _ = listener.accept()
            if os.fork() == 0:
                break
            connection.close()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    with connection:
        fork_client.receive_request(connection)
        apply_runtime_env()
        fork_client.run_worker()
    sys.exit()


def start_node():
    gc.disable()
    import ray._private.ray_constants
    import ray._private.utils

    from raybus.cluster.bootstrap.local_head import add_raylet_flags, disable_dashboard_agent

    if socket_path := os.environ.get(fork_client.SOCKET_VARIABLE):
        start_fork_server(Path(socket_path))
        ray._private.ray_constants.SETUP_WORKER_FILENAME = os.path.abspath(__file__)
    ray._private.utils.get_ray_client_dependency_error = ImportError  # Omits the server for `ray://` addresses.
    if "--head" in sys.argv:
        add_raylet_flags("--dashboard_agent_listen_port=9000")  # `ray start` does not pass this port to the raylet.
    else:
        disable_dashboard_agent()  # Only the head's agent starts jobs.
    sys.argv += AGENT_PORT_OPTIONS
    import_module("ray.scripts.scripts").main()


if __name__ == "__main__":
    if sys.argv[1] == "start":
        start_node()
    else:
        sys.exit(not fork_client.run_in_fork())
