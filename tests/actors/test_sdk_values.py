"""Values of the OpenAI SDK, which validates neither its responses nor its message dicts."""

from collections.abc import Iterable

import pytest
from openai.types.chat import ChatCompletion, ChatCompletionMessageParam
from openai.types.responses import ResponseFunctionToolCall, ResponseOutputItem, ResponseOutputMessage
from pydantic import Field

from raybus import InvalidValue, Message, State
from raybus.actors.serialization import dump_state, get_codec, load_state

CALL = {"id": "call_1", "type": "function", "function": {"name": "get_weather", "arguments": '{"city": "Oslo"}'}}


def build_completion(message=(), choice=(), **fields):
    choice = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", **dict(message)}, **dict(choice)}
    body = {"id": "chatcmpl-1", "object": "chat.completion", "created": 1, "model": "local", "choices": [choice]}
    return ChatCompletion.model_construct(**body | fields)


@pytest.mark.parametrize(
    "completion",
    [
        build_completion({"content": "Sunny.", "reasoning_content": "Checked."}),
        build_completion({"tool_calls": [CALL]}, {"finish_reason": "function_calls"}),
        build_completion({"tool_calls": [CALL | {"type": "builtin_function"}]}),
        build_completion({"content": [{"type": "text", "text": "Sunny."}]}),
        build_completion(choice={"finish_reason": None}, id=None, service_tier="batch"),
        build_completion(created="1700000000", usage={"prompt_tokens": 5}),
        build_completion(created=1.5),
    ],
)
def test_completion_loads_as_the_sdk_built_it(completion):
    loaded = get_codec(ChatCompletion).load(get_codec(ChatCompletion).dump(completion))
    assert repr(loaded) == repr(completion)
    assert loaded.to_dict(warnings=False) == completion.to_dict(warnings=False)


class Conversation(State):
    turn_count: int = Field(0, ge=0)
    messages: list[ChatCompletionMessageParam] = []
    items: list[ResponseOutputItem] = []


def reload_state(state):
    return load_state(type(state), dump_state(state, None))[0]


def test_union_members_keep_their_classes():
    conversation = Conversation()
    conversation.items += [
        ResponseOutputMessage.model_construct(id="m", type="message", role="assistant", content=[], status="queued"),
        ResponseFunctionToolCall.model_construct(type="function_call", call_id="c", name="get_weather", arguments="{}"),
    ]
    assert reload_state(conversation) == conversation


@pytest.mark.parametrize(
    "message",
    [
        {"role": "assistant", "content": None, "tool_calls": [CALL]},
        {"role": "user", "content": [{"type": "text", "text": "Weather?", "cache_control": {"type": "ephemeral"}}]},
        build_completion({"content": "Sunny."}).choices[0].message.model_dump(),
    ],
)
def test_message_dicts_load_as_plain_data(message):
    conversation = Conversation()
    conversation.messages.append(message)
    assert reload_state(reload_state(conversation)).messages == [message]


def test_own_fields_beside_sdk_values_are_still_validated():
    conversation = Conversation()
    conversation.messages.append({"role": "critic"})
    conversation.turn_count = -1
    with pytest.raises(InvalidValue, match="turn_count"):
        dump_state(conversation, None)


def test_lists_given_to_a_constructor_for_iterable_fields_are_stored():
    class Prompt(Message):
        messages: list[ChatCompletionMessageParam]
        stop_words: Iterable[str]

    messages = [{"role": "assistant", "tool_calls": [CALL]}]
    prompt = Prompt(messages=messages, stop_words=["END"])
    for _ in range(2):
        loaded = get_codec(Prompt).load(get_codec(Prompt).dump(prompt))
        assert (loaded.messages, loaded.stop_words) == (messages, ["END"])
