"""The process that a local cluster's workers are forked from: `fork_server.py LISTENER_DESCRIPTOR IMPORT_PATH...`.

Importing Ray and raybus takes about a second, which is most of a worker's start. The server imports them once, from the
driver's `IMPORT_PATH`s. It starts no thread and runs no user code, so it is safe to fork. It exits when stdin closes.
"""

import gc
import os
import select
import signal
import socket
import sys
from importlib import import_module


def _preload_modules(import_paths: list[str]) -> None:
    import_module("ray")
    original_paths = sys.path[:]
    sys.path[:0] = import_paths
    from raybus.cluster.bootstrap.worker_modules import PRELOADED_MODULES, SDK_MODULES_VARIABLE

    for module_name in (*PRELOADED_MODULES, *os.environ[SDK_MODULES_VARIABLE].split()):
        import_module(module_name)
    # Ray adds the import paths of a worker's own job.
    sys.path[:] = original_paths


def _fork_for_each_connection(listener: socket.socket) -> socket.socket:
    """Return in each child, with its client's connection. The server itself never returns."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel then reaps the children.
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        connection, _ = listener.accept()
        if os.fork() == 0:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            return connection
        connection.close()
    os._exit(0)


def main(listener_descriptor: int, import_paths: list[str]) -> None:
    """Fork a worker for each client. Clients that connect during the imports wait in the listener's backlog."""
    with socket.socket(fileno=listener_descriptor) as listener:
        gc.disable()
        _preload_modules(import_paths)
        from raybus.cluster.bootstrap import fork_client

        # A collection in a child would otherwise copy the pages of every imported object.
        gc.freeze()
        gc.enable()
        connection = _fork_for_each_connection(listener)
    with connection:
        fork_client.receive_request(connection)
        fork_client.run_worker()


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])
