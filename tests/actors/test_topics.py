from itertools import product

import pytest

from raybus.actors.protocol.plan import RUN_ENDED_TOPIC
from raybus.actors.topics import (
    MAX_TOPIC_LENGTH,
    PatternIndex,
    check_pattern,
    check_topic,
    matches_pattern,
    patterns_overlap,
    to_snake_case,
)

TOPICS = [".".join(words) for word_count in (1, 2, 3, 4) for words in product("ab", repeat=word_count)]
PATTERNS = [
    ".".join((*prefix, last_word))
    for word_count in (0, 1, 2)
    for prefix in product("ab*", repeat=word_count)
    for last_word in "ab*>"
]


@pytest.mark.parametrize(
    ("name", "topic"),
    [("HTTPRequest", "http_request"), ("Question", "question"), ("UserID", "user_id"), ("S3File", "s3_file")],
)
def test_class_names_become_snake_case(name, topic):
    assert to_snake_case(name) == topic


@pytest.mark.parametrize("check", [check_topic, check_pattern])
@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "empty word"), ("a..b", "empty word"), ("a.", "empty word"), ("a b", "space"),
        ("a\n", "control"),
        ("a\u200bb", "control"), ("\ud800", "control"), (RUN_ENDED_TOPIC, "reserved"), ("a.$b", "reserved"),
        ("a*", "wildcard"), ("x" * (MAX_TOPIC_LENGTH + 1), str(MAX_TOPIC_LENGTH)), (None, "string"),
    ],
)  # fmt: skip
def test_invalid_topic_or_pattern_is_rejected_with_cause(check, text, cause):
    with pytest.raises(ValueError, match=cause):
        check(text)


def test_wildcards_are_only_valid_in_patterns_and_tail_wildcard_is_last():
    assert check_pattern("*.検索.>") == "*.検索.>"
    with pytest.raises(ValueError, match="only in patterns"):
        check_topic("a.*")
    with pytest.raises(ValueError, match="last"):
        check_pattern("a.>.b")


def test_error_topic_of_longest_topic_is_valid():
    topic = "error." + check_topic("x" * MAX_TOPIC_LENGTH)
    assert check_topic(topic) == topic


@pytest.mark.parametrize(
    ("pattern", "topic", "expected"),
    [
        ("a.*", "a.b", True), ("a.*", "a", False), ("a.*", "a.b.c", False), ("a.>", "a", False),
        ("a.>", "a.b.c", True), ("a", "ab", False), (">", RUN_ENDED_TOPIC, False), ("*", RUN_ENDED_TOPIC, False),
        (RUN_ENDED_TOPIC, RUN_ENDED_TOPIC, True),
    ],
)  # fmt: skip
def test_pattern_matching(pattern, topic, expected):
    index = PatternIndex()
    index.add(pattern, "value")
    assert matches_pattern(pattern, topic) is expected
    assert bool(index.match(topic)) is expected


def test_patterns_overlap_exactly_when_a_topic_matches_both():
    matched_topics = {pattern: {topic for topic in TOPICS if matches_pattern(pattern, topic)} for pattern in PATTERNS}
    for first_pattern, second_pattern in product(PATTERNS, repeat=2):
        assert patterns_overlap(first_pattern, second_pattern) == bool(
            matched_topics[first_pattern] & matched_topics[second_pattern]
        ), (first_pattern, second_pattern)


def test_index_agrees_with_linear_matching():
    index = PatternIndex()
    for pattern in PATTERNS:
        index.add(pattern, pattern)
    for topic in TOPICS:
        assert index.match(topic) == [pattern for pattern in PATTERNS if matches_pattern(pattern, topic)]


def test_value_matches_once_until_its_last_pattern_is_removed():
    index = PatternIndex()
    index.add("a.>", 1)
    index.add("a.b", 1)
    assert index.match("a.b") == [1]
    index.remove("a.>", 1)
    index.remove("never.added", 1)
    assert index.match("a.b") == [1]
    index.remove("a.b", 1)
    assert not index
