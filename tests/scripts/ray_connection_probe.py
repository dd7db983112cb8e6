"""Connects to Ray, prints an actor's environment as JSON, and queries it again after an input line or Ctrl-C."""

import concurrent.futures
import contextlib
import faulthandler
import importlib
import json
import logging
import os
import signal
import sys

import ray

from raybus.cluster.bootstrap.ray_connection import connect_to_ray, get_node_id, get_node_ip

EXCEPTHOOK = ray._private.worker.normal_excepthook


class Probe:
    def get_environment(self, module_name):
        return [importlib.import_module(module_name).__file__, os.environ["HOME"], get_node_ip(), get_node_id()]

    def kill_process(self):
        os.kill(os.getpid(), signal.SIGKILL)


def get_process_settings():
    loggers = [(log.level, log.handlers[:]) for log in map(logging.getLogger, ("", "ray"))]
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    return dict(os.environ), loggers, handlers, faulthandler.is_enabled()


thread_name, import_directory, module_name = sys.argv[1:]
sys.path.append(import_directory)
initial_settings = get_process_settings()
with contextlib.ExitStack() as stack:
    if thread_name == "worker":
        with concurrent.futures.ThreadPoolExecutor() as pool:
            pool.submit(stack.enter_context, connect_to_ray(None)).result()
    else:
        stack.enter_context(connect_to_ray(None))
    assert get_process_settings() == initial_settings
    assert sys.excepthook is EXCEPTHOOK
    probe, crashing_probe = (ray.remote(num_cpus=0)(Probe).remote() for _ in range(2))
    with contextlib.suppress(ray.exceptions.RayActorError):
        ray.get(crashing_probe.kill_process.remote())
    with connect_to_ray(None):
        actor_environment = ray.get(probe.get_environment.remote(module_name))
    with contextlib.suppress(KeyboardInterrupt):
        print(json.dumps(actor_environment))
        input()
    assert ray.get(probe.get_environment.remote(module_name)) == actor_environment
assert not ray.is_initialized()
assert get_process_settings() == initial_settings
