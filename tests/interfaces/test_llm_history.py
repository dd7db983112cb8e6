"""`llm.History` keeps large files as blobs, and encodes only the messages that a run adds or changes."""

import random

import pydantic_ai
import pytest
from pydantic_ai import messages as parts
from pydantic_ai.messages import BinaryContent, ModelMessagesTypeAdapter, ModelRequest, ModelResponse
from pydantic_ai.models import ModelRequestParameters
from pydantic_ai.models.function import FunctionModel

from raybus import Agent, App, Blob, Context, Message, NotFound, State, llm, on, testing
from raybus.actors.serialization import dump_state, load_state
from raybus.actors.serialization.fingerprint import compute_format_1_fingerprint
from raybus.llm import history as history_module
from raybus.llm import request_content


class Upload(Message):
    file: Blob | None = None
    trim_to: int = 0


class Chat(State):
    history: llm.History = llm.History()


def make_file(seed, size=40_000, media_type="application/pdf"):
    return BinaryContent(random.Random(seed).randbytes(size), media_type=media_type)


def list_prompt_files(messages):
    contents = [part.content for message in messages for part in message.parts if isinstance(part.content, list)]
    return [item for content in contents for item in content if isinstance(item, BinaryContent)]


def make_messages():
    image = make_file(1, media_type="image/png")
    lookalike = BinaryContent(b"raybus-blob:" + b"0" * 64 + b":1", media_type="text/plain")
    return [
        ModelRequest([parts.SystemPromptPart("Be brief."), parts.UserPromptPart(["Größe?", image, image, lookalike])]),
        ModelResponse([parts.ToolCallPart("scan", {"pages": [1, 2.5, None]}, "call-1")]),
        ModelRequest([parts.ToolReturnPart("scan", {"pages": [make_file(2), make_file(3, 100)]}, "call-1")]),
        ModelResponse([parts.FilePart(make_file(4)), parts.TextPart("Done.")]),
    ]


def reload_history(history):
    return load_state(Chat, dump_state(Chat(history=history), None))[0].history


async def test_three_pdfs_of_5_mb_fit_the_default_limits_and_are_deleted_by_trim():
    received = []

    async def respond(messages, info):
        received.append([file.data for file in list_prompt_files(messages)])
        return ModelResponse([parts.TextPart("Read.")])

    class Reader(Agent):
        @on
        async def read_file(self, upload: Upload, chat: Chat, ctx: Context) -> None:
            if upload.file is None:
                return chat.history.trim(upload.trim_to)
            prompt = ["Read this.", BinaryContent(await upload.file.read_bytes(), media_type="application/pdf")]
            await llm.run(ctx, pydantic_ai.Agent(FunctionModel(respond)), prompt, history=chat.history, stream=False)

    contents = [make_file(seed, 5_000_000).data for seed in range(3)]
    async with testing.start(App("reader", Reader, keep=100)) as system:
        for content in contents:
            await system.run(Upload(file=Blob.from_bytes(content)), session="ada")
        assert received == [contents[:1], contents[:2], contents]
        first_blob, *_ = reload_history((await system.state(Reader, "ada", Chat)).history).files.values()
        await system.run(Upload(trim_to=2), session="ada")
        await system.advance(130)
        with pytest.raises(NotFound):
            await first_blob.read_bytes()
        history = (await system.state(Reader, "ada", Chat)).history
        assert [file.data for file in list_prompt_files(history.messages)] == contents[1:]
        history = reload_history(history)
        with pytest.raises(RuntimeError, match="load_files"):
            _ = list_prompt_files(history.messages)[0].data
        await history.load_files()
        assert [file.data for file in list_prompt_files(history.messages)] == contents[1:]


def test_messages_with_files_round_trip_and_move_between_histories():
    messages, history = make_messages(), llm.History()
    expected_json = ModelMessagesTypeAdapter.dump_json(messages)
    history.messages = messages
    assert ModelMessagesTypeAdapter.dump_json(messages) == expected_json
    assert history.messages == ModelMessagesTypeAdapter.validate_json(expected_json)
    assert ModelMessagesTypeAdapter.dump_json(history.messages) == expected_json
    assert (len(history.files), sum(map(len, history.entries)) < 5000) == (4, True)
    copy = llm.History()
    copy.messages = reload_history(history).messages
    assert copy == history


def test_history_of_format_1_loads_and_moves_its_files_to_blobs():
    entries = [ModelMessagesTypeAdapter.dump_json([message]).decode()[1:-1] for message in make_messages()]
    history = load_state(Chat, Chat(history={"entries": entries}).model_dump_json(exclude_unset=True).encode())[
        0
    ].history
    expected = ModelMessagesTypeAdapter.validate_json(f"[{','.join(entries)}]")
    update = history_module.HistoryUpdate(history)
    assert update.messages == expected
    update.commit(update.messages)
    assert (history.messages, len(history.files)) == (expected, 4)


def test_format_1_fingerprint_ignores_the_files_field():
    class History(Message):
        entries: list[str]

    assert compute_format_1_fingerprint(llm.History(entries=["{}"])) == compute_format_1_fingerprint(
        History(entries=["{}"])
    )


async def test_run_encodes_only_new_and_modified_messages(monkeypatch):
    encoded_indexes, encode_message = [], history_module._encode_message

    def record_index(index, message):
        encoded_indexes.append(index)
        return encode_message(index, message)

    async def respond(messages, info):
        return ModelResponse([parts.TextPart("Noted.")], provider_details={"finish": ["stop"]})

    class Talker(Agent):
        @on
        async def talk(self, upload: Upload, chat: Chat, ctx: Context) -> None:
            await llm.run(ctx, pydantic_ai.Agent(FunctionModel(respond)), "Hello", history=chat.history, stream=False)

    monkeypatch.setattr(history_module, "_encode_message", record_index)
    async with testing.start(App("talker", Talker)) as system:
        for _ in range(3):
            await system.run(Upload(), session="ada")
        history = (await system.state(Talker, "ada", Chat)).history
    # New messages are also encoded by themselves, at index 0: once for the recorded request, three times to checkpoint.
    assert encoded_indexes == [index for start in (0, 2, 4) for index in (0, 0, 0, 0, start, start + 1)]
    update = history_module.HistoryUpdate(history)
    update.messages[3].provider_details["finish"].append("edited")
    update.commit(update.messages)
    assert encoded_indexes[18:] == [3]
    assert history.messages[3].provider_details == {"finish": ["stop", "edited"]}


def test_token_estimate_equals_that_of_the_described_request():
    messages, parameters = make_messages(), ModelRequestParameters()
    expected = request_content.estimate_tokens(request_content.describe_request(messages, parameters))
    assert request_content.estimate_request_tokens(messages, parameters) == expected


def test_conversation_hash_depends_on_content_only():
    def hash_result(content):
        return request_content.hash_conversation([ModelRequest([parts.ToolReturnPart("scan", content)])])

    assert request_content.hash_conversation(make_messages()) == request_content.hash_conversation(make_messages())
    assert hash_result({"a": 1, "b": 2}) == hash_result({"b": 2, "a": 1})
    contents = [1, True, "1", [1], 10**30, 10**31, "\ud800", {1: 2}, make_file(1), make_file(2), [make_file(1)]]
    assert len(set(map(hash_result, contents))) == len(contents)


def test_entries_without_their_files_are_rejected_and_a_deep_copy_keeps_them():
    history = llm.History()
    history.messages = make_messages()
    assert history.model_copy(deep=True).messages == history.messages
    with pytest.raises(ValueError, match="refer to files which it does not hold"):
        _ = llm.History(entries=history.entries).messages
