"""An external agent that uses only the envelope format. Replies to each `ping` with a `pong` until killed."""

import asyncio
import json
import sys
import time
import uuid


def build_reply(data):
    event = json.loads(data)
    event.update(
        event_id=str(uuid.uuid4()),
        source_agent="external",
        event_type="bridged.pong",
        hop_count=event["hop_count"] + 1,
        timestamp=int(time.time() * 1000),
        payload={"n": event["payload"]["n"] + 1},
    )
    return json.dumps(event).encode()


async def main(url):
    if url.startswith("redis"):
        import redis.asyncio

        client, last_id = redis.asyncio.from_url(url, protocol=2), "0"
        while True:
            for _, entries in await client.xread({"shop:out": last_id}, block=1000):
                for entry_id, fields in entries:
                    await client.xadd("shop:in", {"event": build_reply(fields[b"event"])})
                    last_id = entry_id
    else:
        import nats

        jetstream = (await nats.connect(url)).jetstream()
        async for message in (await jetstream.subscribe("shop.bridged.ping")).messages:
            await jetstream.publish("shop.bridged.pong", build_reply(message.data))


asyncio.run(main(sys.argv[1]))
