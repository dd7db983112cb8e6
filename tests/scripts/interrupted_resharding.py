"""For each input line `STEP SHARDS`, reshards a journal in a child killed at that step, and prints its exit code."""

import asyncio
import itertools
import logging
import os
import signal
import sys
from pathlib import Path

from raybus.actors.journal.sqlite import directory, resharding
from raybus.cluster.journal import fenced_log, nats, ownership, redis
from raybus.cluster.journal.factory import lock_journal


def install_kill_points(step):
    step_counter = itertools.count(1)

    def add_kill_point(function, call_interval=1):
        call_counter = itertools.count()

        def call(*arguments, **options):
            if next(call_counter) % call_interval == 0 and next(step_counter) == step:
                os.kill(os.getpid(), signal.SIGKILL)
            return function(*arguments, **options)

        return call

    fenced_log.FencedLog._append = add_kill_point(fenced_log.FencedLog._append)
    resharding.get_shard = add_kill_point(resharding.get_shard, call_interval=200)
    directory.open_for_writing = add_kill_point(directory.open_for_writing)
    os.fsync = add_kill_point(os.fsync)
    Path.unlink = add_kill_point(Path.unlink)
    for backend_class in (nats.NatsLogBackend, redis.RedisLogBackend):
        backend_class.delete = add_kill_point(backend_class.delete)


async def reshard(shard_count):
    async with lock_journal(sys.argv[1], "bank", shard_count):
        pass


ownership.LEASE_TIMEOUT_SECONDS = 0
logging.getLogger("raybus").disabled = True
for line in sys.stdin:
    step, shard_count = map(int, line.split())
    if not (child_pid := os.fork()):
        install_kill_points(step)
        asyncio.run(reshard(shard_count))
        os._exit(0)
    print(os.waitstatus_to_exitcode(os.waitpid(child_pid, 0)[1]))
