"""Measures how much the journal grows for each turn that appends to a large state, snapshots included."""

from harness import check_answer, get_disk_bytes
from raybus import Agent, App, Message, on
from scratch import create_scratch_directory
from systems.apps import Conversation
from texts import derive_text, generate_words
from workloads import ENTRY_BYTES, append_exchange

STATE_BYTES = 5_000_000
_ENTRY_COUNT = STATE_BYTES // ENTRY_BYTES
ADDED_BYTES = 2 * ENTRY_BYTES
"""The text that a turn adds to the state."""
_TURN_COUNT = 3 * STATE_BYTES // ADDED_BYTES
"""Enough turns to replace the state three times, so that the measurement spans several snapshots."""


class Append(Message):
    n: int


class Appended(Message):
    entry_count: int


class Chat(Agent):
    @on
    async def append(self, request: Append, conversation: Conversation) -> Appended:
        """Make both texts here, so that the journal's growth is the state's and not the messages'."""
        question = derive_text(generate_words(ENTRY_BYTES, seed=request.n))
        return Appended(entry_count=append_exchange(conversation.entries, question, _ENTRY_COUNT))


async def measure_bytes_per_turn() -> float:
    """Return the journal's growth for each turn. Sizes are read with the app stopped, and nothing is purged."""
    app, disk_sizes = App("bench", Chat, outputs=[Appended]), []
    with create_scratch_directory() as directory:
        for turn_numbers in (range(1), range(1, 1 + _TURN_COUNT)):
            async with app.start(directory) as system:
                for n in turn_numbers:
                    result = await system.run(Append(n=n), "session")
                    check_answer(result.output.entry_count, _ENTRY_COUNT + 2 * (n + 1))
            disk_sizes.append(get_disk_bytes(directory))
    return (disk_sizes[1] - disk_sizes[0]) / _TURN_COUNT
