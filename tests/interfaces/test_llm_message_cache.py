"""A replica reuses the decoded messages of a history, and no change to one is lost or leaks into a later turn."""

import gc
import random

import pydantic_ai
import pytest
from pydantic_ai.messages import ModelRequest, ModelResponse, SystemPromptPart, TextPart, UserPromptPart
from pydantic_ai.models.function import FunctionModel

from raybus import Agent, App, Context, Message, State, llm, on, testing
from raybus.actors.replica.state_cache import StateCache
from raybus.llm import history as history_module
from raybus.llm.history import HistoryUpdate
from raybus.llm.message_cache import MessageCache


class Prompt(Message):
    text: str


class Chat(State):
    history: llm.History = llm.History()


def make_text(seed):
    return random.Random(seed).randbytes(5000).hex()


def create_history(exchange_count=3):
    history = llm.History()
    history.messages = [
        message
        for index in range(exchange_count)
        for message in (ModelRequest([UserPromptPart(f"prompt {index}")]), ModelResponse([TextPart(f"reply {index}")]))
    ]
    return history


def run_update(history, cache):
    update = HistoryUpdate(history, cache)
    update.commit(update.messages)
    return update.messages


@pytest.fixture
def decoded_counts(monkeypatch):
    counts, decode_entries = [], history_module._decode_entries

    def record_count(entries):
        counts.append(len(entries))
        return decode_entries(entries)

    monkeypatch.setattr(history_module, "_decode_entries", record_count)
    return counts


async def test_turn_decodes_only_new_messages_and_forget_evicts_them(decoded_counts):
    received_prompts = []

    async def respond(messages, info):
        received_prompts[:] = [message.parts[0].content for message in messages[::2]]
        return ModelResponse([TextPart("Noted.")])

    class Talker(Agent):
        @on
        async def talk(self, prompt: Prompt, chat: Chat, ctx: Context) -> None:
            agent = pydantic_ai.Agent(FunctionModel(respond))
            await llm.run(ctx, agent, prompt.text, history=chat.history, stream=False)

    async with testing.start(App("talker", Talker)) as system:
        for index in range(6):
            await system.run(Prompt(text=make_text(index)), session="ada")
        assert decoded_counts == [0, 2, 2, 2, 2, 2]
        assert received_prompts == list(map(make_text, range(6)))
        gc.collect()  # Frees the caches of earlier tests.
        (state_cache,) = [each for each in gc.get_objects() if type(each) is StateCache and each.memory_bytes]
        assert state_cache.memory_bytes > 2.5 * sum(map(len, received_prompts))  # JSON, entries and messages.
        await system.forget("ada")
        await system.run(Prompt(text="Hello"), session="ada")
        assert received_prompts == ["Hello"] and state_cache.memory_bytes == 0


def test_change_to_cached_message_is_stored_during_a_run_and_discarded_between_runs():
    history, cache = create_history(), MessageCache()
    run_update(history, cache)[1].parts[0].content = "between runs"
    update = HistoryUpdate(history, cache)
    assert update.messages == history.messages
    update.messages[3].parts[0].content = "during a run"
    update.commit(update.messages)
    assert [message.parts[0].content for message in history.messages[1::2]] == ["reply 0", "during a run", "reply 2"]
    assert run_update(history, cache) == history.messages


def test_concurrent_runs_and_equal_entries_share_no_message():
    history, cache = create_history(), MessageCache()
    history.entries *= 2
    run_update(history, cache)
    messages = HistoryUpdate(history, cache).messages + HistoryUpdate(history, cache).messages
    assert len(set(map(id, messages))) == 24


def test_histories_of_one_state_are_cached_separately(decoded_counts):
    histories, cache = [create_history(2), create_history(3)], MessageCache()
    for history in histories * 2:
        run_update(history, cache)
    assert decoded_counts == [4, 6, 0, 0]


def test_trim_encodes_only_the_first_retained_message():
    history = create_history()
    messages = history.messages
    messages[0].parts = [SystemPromptPart("Be brief."), *messages[0].parts]
    history.messages = messages
    entries = history.entries
    history.trim(2)
    assert [part.content for part in history.messages[0].parts] == ["Be brief.", "prompt 1"]
    assert list(map(id, history.entries[1:])) == list(map(id, entries[3:]))
