import gc
import pickle
import subprocess
import sys
from typing import Generic, TypeVar

import pytest
from pydantic import ValidationError
from ray import cloudpickle

from raybus.actors.messages import Event, Failed, Failure, Message, RunEnded, State, find_known_type
from raybus.actors.protocol.plan import RUN_ENDED_TOPIC
from raybus.actors.serialization import get_codec

T = TypeVar("T")


def test_topic_comes_from_class_name_or_keyword_and_is_not_inherited():
    class Hits(Message, topic="search.hits", frozen=True):
        topic: str

    class MoreHits(Hits):
        pass

    assert (Hits.__topic__, MoreHits.__topic__) == ("search.hits", "more_hits")
    assert Hits(topic="cats").topic == "cats"


def test_generic_message_topic_is_independent_of_type_arguments():
    class Page(Message, Generic[T], topic="pages"):
        items: list[T]

    assert Page[int].__topic__ == "pages"


@pytest.mark.parametrize("topic", ["error.mine", "a b", "a.*", RUN_ENDED_TOPIC, ""])
def test_invalid_and_reserved_topics_are_rejected(topic):
    with pytest.raises(ValueError, match="topic"):

        class InvalidTopic(Message, topic=topic):
            pass

    with pytest.raises(ValidationError, match="topic"):
        Event(topic=topic, payload={})


@pytest.mark.parametrize("topic", ["error.draft", RUN_ENDED_TOPIC])
def test_broker_events_may_use_reserved_topics(topic):
    assert Event(topic=topic, payload={}, id="run:1").topic == topic


def test_unknown_field_is_rejected():
    class Note(Message):
        text: str = ""

    with pytest.raises(ValidationError, match="txet"):
        Note(txet="hi")


def test_a_state_field_needs_a_default():
    with pytest.raises(TypeError, match=r"Counts\.count has no default"):

        class Counts(State):
            count: int


def test_known_type_is_latest_class_not_yet_garbage_collected():
    class Old(Message, topic="known.note"):
        pass

    class New(Message, topic="known.note"):
        pass

    assert find_known_type("known.note") is New
    del New
    gc.collect()
    assert find_known_type("known.note") is Old
    assert find_known_type("known.nothing") is None
    assert (find_known_type("error.draft"), find_known_type(RUN_ENDED_TOPIC)) == (Failure, RunEnded)


def test_a_class_pickled_by_value_keeps_its_topic_in_a_new_process():
    class Pickled(Message, topic="pickled.hits"):
        data: bytes

    get_codec(Pickled).dump(Pickled(data=b"\xff"))
    program = """
import pickle, sys
from raybus.actors.messages import find_known_type
message_type = pickle.load(sys.stdin.buffer)
print(message_type.__topic__, find_known_type("pickled.hits") is message_type, find_known_type("pickled"))
"""
    output = subprocess.check_output([sys.executable, "-c", program], input=cloudpickle.dumps(Pickled))
    assert output.split() == [b"pickled.hits", b"True", b"None"]


def test_class_unpickled_in_defining_process_remains_the_known_type():
    class RoundTripper(Message):
        text: str

    assert pickle.loads(cloudpickle.dumps(RoundTripper)) is RoundTripper
    assert find_known_type("round_tripper") is RoundTripper


def test_failed_formats_its_failure_and_survives_pickling():
    failure = Failure(reason="timeout", agent="writer", topic="draft", detail="took 5 s", attempts=3)
    error = pickle.loads(pickle.dumps(Failed(failure, 7)))
    assert (error.failure, error.dead_letter_id) == (failure, 7)
    assert str(error) == "timeout in writer on draft after 3 attempts: took 5 s"
