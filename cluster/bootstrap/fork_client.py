"""The script that a local cluster's raylet runs to start a worker. It has `fork_server` fork the worker instead.

The raylet signals the pid with which a worker registers, so the worker need not be its child. The script imports only
the standard library, because its own start is a large part of a worker's start.
"""

import marshal
import os
import runpy
import signal
import socket
import sys

SOCKET_VARIABLE = "RAYBUS_FORK_SERVER"
WORKER_MODULE = "ray._private.workers.default_worker"
_OOM_SCORE_PATH = "/proc/self/oom_score_adj"


def run_in_fork() -> bool:
    """Run the worker in a fork of the server, and wait for its exit. Return False if the server has exited."""
    with open(_OOM_SCORE_PATH) as file:
        oom_score = file.read()
    blocked_signals = list(map(int, signal.pthread_sigmask(signal.SIG_BLOCK, [])))
    request = (sys.argv, dict(os.environ), blocked_signals, oom_score)
    with socket.socket(socket.AF_UNIX) as connection:
        try:
            connection.connect(os.environ[SOCKET_VARIABLE])
            socket.send_fds(connection, [b"\0"], [0, 1, 2])
            connection.sendall(marshal.dumps(request))
            connection.shutdown(socket.SHUT_WR)
            return bool(connection.makefile("rb").read())
        except OSError:
            return False


def receive_request(connection: socket.socket) -> None:
    """Give this fork the process attributes of the client on `connection`, which waits until that is closed."""
    _, descriptors, _, _ = socket.recv_fds(connection, 1, 3)
    with connection.makefile("rb") as stream:
        sys.argv, environment, blocked_signals, oom_score = marshal.loads(stream.read())
    for standard_descriptor, descriptor in enumerate(descriptors):
        os.dup2(descriptor, standard_descriptor)
        os.close(descriptor)
    # Unchanged variables stay at their addresses, from which Ray locates the memory of the process title.
    os.environ.update(environment.items() - os.environ.items())
    signal.pthread_sigmask(signal.SIG_SETMASK, blocked_signals)
    with open(_OOM_SCORE_PATH, "w") as file:
        file.write(oom_score)
    # The raylet kills a worker's process group when the worker exits.
    os.setpgid(0, 0)
    connection.sendall(b"\0")


def run_worker() -> None:
    """Run Ray's worker in this process, with the arguments in `sys.argv`."""
    runpy.run_module(WORKER_MODULE, run_name="__main__", alter_sys=True)


def _has_runtime_env() -> bool:
    """Return whether the worker has a `runtime_env`, which may change its interpreter, libraries and packages."""
    return any(argument.startswith("--runtime-env-hash=") and not argument.endswith("=0") for argument in sys.argv)


if __name__ == "__main__":
    if not sys.flags.safe_path:
        del sys.path[0]  # This directory's modules would shadow the user's.
    if _has_runtime_env() or not run_in_fork():
        run_worker()
