"""Counts words on every node of a Ray cluster. The same file runs on a laptop.

python examples/cluster/job.py
ray job submit --working-dir examples/cluster -- python job.py
ray submit examples/cluster/cluster.yaml examples/cluster/job.py
"""

import asyncio
import socket
from collections import Counter

from raybus import Agent, App, Message, on


class Page(Message):
    text: str


class Counted(Message):
    words: int
    host: str


class Reader(Agent):
    @on
    async def count(self, page: Page) -> Counted:
        await asyncio.sleep(0.05)  # Simulates a model or database call.
        return Counted(words=len(page.text.split()), host=socket.gethostname())


app = App("word-count", Reader.options(replicas=3, concurrency=4), outputs=[Counted])


async def main() -> None:
    pages = (Page(text="word " * length) for length in range(1, 121))
    async with app.start() as system:
        # A failed run raises here, which fails the job.
        counts = [result.check().one(Counted) async for result in system.map(pages)]
    for host, page_count in sorted(Counter(count.host for count in counts).items()):
        print(f"{host} read {page_count} pages")
    print(f"{sum(count.words for count in counts)} words in all")


if __name__ == "__main__":
    asyncio.run(main())
