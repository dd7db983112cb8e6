"""Run in an empty network namespace. Freezes a peer, then cuts its network, and prints what closed when."""

import asyncio
import json
import signal
import subprocess
import sys
import time

from raybus.actors.protocol.wire import StreamChunk, ToBroker
from raybus.cluster.transport.endpoints import Address, connect, listen
from tests.support.polling import wait_until

FROZEN_SECONDS = 7


class End:
    def __init__(self, channel):
        self.channel = channel
        self.closed_at = None

    def on_items(self, items):
        pass

    def on_drained(self):
        pass

    def on_closed(self):
        self.closed_at = time.monotonic()


def ip(command, *prefix):
    subprocess.run([*prefix, "ip", *command.split()], check=True)


async def run_remote_peer():
    print(flush=True)
    input()
    listener = await listen("10.9.0.2", b"secret", ToBroker, End)
    print(listener.address.port, flush=True)
    await asyncio.Event().wait()


async def run_local_peer(peer):
    there = ("nsenter", f"--net=/proc/{peer.pid}/ns/net")
    peer.stdout.readline()
    ip(f"link add near type veth peer name far netns {peer.pid}")
    for name, host, prefix in (("near", 1, ()), ("far", 2, there)):
        ip(f"addr add 10.9.0.{host}/24 dev {name}", *prefix)
        ip(f"link set {name} up", *prefix)
    print(file=peer.stdin, flush=True)
    address = Address("10.9.0.2", int(peer.stdout.readline()))
    ends = {}
    for name in ("idle", "busy", "full"):
        await connect(address, b"secret", ToBroker, lambda channel, name=name: ends.setdefault(name, End(channel)))

    async def trickle():
        while True:
            ends["busy"].channel.send([StreamChunk(1, "x")])
            await asyncio.sleep(0.1)

    peer.send_signal(signal.SIGSTOP)
    ends["full"].channel.send([StreamChunk(1, "x" * 40_000_000)])
    sender = asyncio.create_task(trickle())
    await asyncio.sleep(FROZEN_SECONDS)
    assert ends["full"].channel.is_congested
    ip("addr flush dev far", *there)
    cut = time.monotonic()
    await wait_until(lambda: all(end.closed_at for end in ends.values()), 60)
    sender.cancel()
    print(json.dumps({name: end.closed_at - cut for name, end in ends.items()}))


if sys.argv[1:] == ["far"]:
    asyncio.run(run_remote_peer())
else:
    command = ["unshare", "--net", sys.executable, __file__, "far"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as child:
        try:
            asyncio.run(run_local_peer(child))
        finally:
            child.kill()
