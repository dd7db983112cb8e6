"""The workloads that every system runs, with their expected answers."""

from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, replace

from pydantic import BaseModel

from texts import derive_text, iterate_texts

RunFunction = Callable[[str, int], Awaitable[int]]
"""Executes one run, given a session and the count of earlier runs in that session, and returns its answer."""

SUBSCRIBER_COUNT = 8
BRANCH_COUNT = 100
ASK_DEPTH = 3
LOOP_ITERATIONS = 3
PATTERN_COUNT = 1_000
DOCUMENT_BYTES = 20_000
ENTRY_BYTES = 2_000
CONVERSATION_ENTRY_COUNT = 300
CHAT_CHUNK_COUNT = 200
CHAT_EXCHANGE_COUNT = 10
"""The exchanges that a chat keeps as history. Each has a prompt, a tool call, its result and a reply."""
BLOB_BYTES = 10_000_000
_ENVELOPE_BYTES = 20
"""The JSON around a message's text."""


@dataclass(frozen=True)
class Workload:
    """One benchmark case. `shape` selects each system's implementation, and `turns` is the turn count of one run."""

    title: str
    shape: str
    turns: int
    get_expected_answer: Callable[[int], int]
    payload_bytes: int = 200
    wait_seconds: float = 0
    """Seconds that each turn sleeps."""
    in_flight: tuple[int, ...] = (1, 16, 128, 512, 2_048)
    """The concurrency levels to try. Each system is measured at its fastest level."""
    is_single_session: bool = False
    warmup_run_count: int = 0
    """Unmeasured runs that bring each caller's session to its steady size. If set, all rounds use those sessions."""

    def iterate_texts(self) -> Iterator[str]:
        """Yield a new text for each run, which makes its message about `payload_bytes` long in JSON."""
        return iterate_texts(max(0, self.payload_bytes - _ENVELOPE_BYTES))


class Entry(BaseModel):
    """One message of a conversation."""

    index: int
    role: str
    content: str


def append_exchange(entries: list[Entry], question: str, entry_count: int = CONVERSATION_ENTRY_COUNT) -> int:
    """Append `question` and a reply to `entries`, and trim it to the last `entry_count`, as for a context window.

    An empty list is first filled to `entry_count`. Returns the count of all entries so far, trimmed ones included.
    """
    if not entries:
        texts = iterate_texts(len(question))
        entries += (Entry(index=index, role="user", content=next(texts)) for index in range(entry_count))
    index = entries[-1].index + 1
    entries.append(Entry(index=index, role="user", content=question))
    entries.append(Entry(index=index + 1, role="assistant", content=derive_text(question)))
    del entries[:-entry_count]
    return entries[0].index + len(entries)


def split_chat_reply(prompt: str, tool_result: object) -> list[str]:
    """Return the chunks that every system's scripted model streams: `tool_result`, then one word in each."""
    words = derive_text(prompt * 15).split()[: CHAT_CHUNK_COUNT - 1]
    return [str(tool_result), *(f" {word}" for word in words)]


def parse_chat_reply(chunks: list[str]) -> int:
    """Return a chat run's answer: the tool's result plus the count of words that the caller received."""
    words = "".join(chunks).split()
    return int(words[0]) + len(words)


def build_pipeline_workload(agent_count: int = 4, payload_bytes: int = 200, wait_seconds: float = 0) -> Workload:
    """Return a pipeline in which each agent increments the number and forwards the text."""
    return Workload(
        f"pipeline of {agent_count} agents",
        "pipeline",
        agent_count,
        lambda n: n + agent_count,
        payload_bytes,
        wait_seconds,
    )


def _build_blob_workload(agent_count: int) -> Workload:
    return Workload(
        f"a 10 MB `Blob` through a pipeline of {agent_count}",
        "blob",
        agent_count,
        lambda n: n + agent_count * BLOB_BYTES,
        in_flight=(1,),
    )


WORKLOADS = {
    "pipeline": build_pipeline_workload(),
    # Each agent adds the count of its turns in the session.
    "state": Workload("the same with state", "state", 4, lambda n: 4 * (n + 1)),
    "broadcast": Workload("one event to 8 subscribers", "broadcast", SUBSCRIBER_COUNT, lambda n: SUBSCRIBER_COUNT * n),
    "fanout": Workload(
        "fan-out of 100 and a join",
        "fanout",
        BRANCH_COUNT + 2,
        lambda n: BRANCH_COUNT * n + sum(range(BRANCH_COUNT)),
        in_flight=(1, 8, 64),
    ),
    "asks": Workload("asks nested three deep", "asks", ASK_DEPTH + 1, lambda n: n + ASK_DEPTH + 1),
    "loop": Workload("a graph loop", "loop", 3 * LOOP_ITERATIONS, lambda n: n + 3 * LOOP_ITERATIONS),
    "waiting": replace(
        build_pipeline_workload(wait_seconds=0.1), title="10,000 sessions that wait 100 ms", in_flight=(10_000,)
    ),
    "hot": Workload("one hot session", "state", 4, lambda n: 4 * (n + 1), in_flight=(1, 64), is_single_session=True),
    "patterns": Workload("1,000 patterns", "patterns", 1, lambda n: n + 1),
    # Each agent adds the length of the text that it received.
    "20kb": Workload(
        "a new text of 20 KB from each agent",
        "documents",
        4,
        lambda n: n + 4 * DOCUMENT_BYTES,
        payload_bytes=DOCUMENT_BYTES + _ENVELOPE_BYTES,
        in_flight=(1, 16, 64, 256),
    ),
    "1mb": replace(build_pipeline_workload(payload_bytes=1_000_000), title="payloads of 1 MB", in_flight=(1, 8)),
    "conversation": Workload(
        "64 conversations of 600 KB",
        "conversation",
        1,
        lambda n: CONVERSATION_ENTRY_COUNT + 2 * (n + 1),
        payload_bytes=ENTRY_BYTES + _ENVELOPE_BYTES,
        in_flight=(64,),
        warmup_run_count=2,
    ),
    # The model passes the count of prompts that it received to the tool, which doubles it.
    "chat": Workload(
        "16 streaming chats with a tool",
        "chat",
        1,
        lambda n: 2 * (min(n, CHAT_EXCHANGE_COUNT) + 1) + CHAT_CHUNK_COUNT,
        in_flight=(16,),
        warmup_run_count=CHAT_EXCHANGE_COUNT,
    ),
    "blob": _build_blob_workload(4),
    "blob-once": _build_blob_workload(1),
}
