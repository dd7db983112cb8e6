"""Topics, and the patterns that match them.

Both are words with dots between them. In a pattern, `*` stands for one word and a final `>` for one or more.
"""

import re
from itertools import count
from typing import Final, Generic, TypeVar

from raybus.actors.errors import InvalidArgument

T = TypeVar("T")

MAX_TOPIC_LENGTH: Final = 255
"""Characters in a topic or pattern, not counting a leading `error.`."""
ERROR_PREFIX: Final = "error."
"""The prefix that turns an event's topic into the topic of its failure."""

_WORD_START = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])")


def to_snake_case(name: str) -> str:
    """Turn `HTTPRequest` into `http_request`."""
    return _WORD_START.sub("_", name).lower()


def is_topic(pattern: str) -> bool:
    """Return whether `pattern` has no wildcard, and so names one topic."""
    return {"*", ">"}.isdisjoint(pattern.split("."))


def check_topic(topic: str) -> str:
    """Return the topic, or raise `ValueError`."""
    _check_words("topic", topic)
    if "*" in topic or ">" in topic:
        raise InvalidArgument(f"The topic {topic!r} has a wildcard. Use `*` and `>` only in patterns.")
    return topic


def check_user_topic(topic: str) -> str:
    """Return a topic that users may publish on, or raise `ValueError`."""
    if check_topic(topic).startswith(ERROR_PREFIX):
        raise InvalidArgument(
            f"The topic {topic!r} starts with {ERROR_PREFIX!r}, which is kept for failures. Rename it."
        )
    return topic


def check_pattern(pattern: str) -> str:
    """Return the pattern, or raise `ValueError`."""
    words = _check_words("pattern", pattern)
    if any(len(word) > 1 and ("*" in word or ">" in word) for word in words):
        raise InvalidArgument(
            f"The pattern {pattern!r} has a wildcard inside a word. Let it stand alone, as in 'search.*'."
        )
    if ">" in words[:-1]:
        raise InvalidArgument(f"The pattern {pattern!r} goes on after `>`. Put `>` last, or use `*` for one word.")
    return pattern


def _check_words(label: str, text: object) -> list[str]:
    if not isinstance(text, str):
        raise InvalidArgument(f"A {label} is a string such as 'search.hits', not {type(text).__name__}.")
    if len(text.removeprefix(ERROR_PREFIX)) > MAX_TOPIC_LENGTH:
        raise InvalidArgument(
            f"The {label} {text[:40]!r}... has {len(text)} characters. Keep it to {MAX_TOPIC_LENGTH}."
        )
    if " " in text or not text.isprintable():
        raise InvalidArgument(f"The {label} {text!r} has a space or control character. Join words with `.` or `_`.")
    words = text.split(".")
    if "" in words:
        raise InvalidArgument(f"The {label} {text!r} has an empty word. Write it like 'search.hits'.")
    if text[0] == "$" or ".$" in text:
        raise InvalidArgument(f"The {label} {text!r} has a word that starts with `$`, which is reserved. Rename it.")
    return words


def matches_pattern(pattern: str, topic: str) -> bool:
    """Return whether `pattern` matches `topic`."""
    return patterns_overlap(pattern, topic)


def patterns_overlap(pattern_a: str, pattern_b: str) -> bool:
    """Return whether some topic matches both patterns."""
    if pattern_a == pattern_b:
        return True
    if pattern_a.startswith("$") or pattern_b.startswith("$"):
        return False
    words_a, words_b = pattern_a.split("."), pattern_b.split(".")
    for word_a, word_b in zip(words_a, words_b, strict=False):
        if word_a == ">" or word_b == ">":
            return True
        if word_a != word_b and word_a != "*" and word_b != "*":
            return False
    return len(words_a) == len(words_b)


class _TrieNode(Generic[T]):
    __slots__ = ("children", "values")

    def __init__(self) -> None:
        self.children: dict[str, _TrieNode[T]] = {}
        self.values: dict[T, int] = {}


class PatternIndex(Generic[T]):
    """A trie of hashable values by pattern, which finds those for a topic without testing each pattern."""

    def __init__(self) -> None:
        self._root: _TrieNode[T] = _TrieNode()
        self._order = count()

    def __bool__(self) -> bool:
        return bool(self._root.children)

    def add(self, pattern: str, value: T) -> None:
        """Add `value` under `pattern`. Adding it again changes nothing."""
        node = self._root
        for word in pattern.split("."):
            node = node.children.setdefault(word, _TrieNode())
        node.values.setdefault(value, next(self._order))

    def remove(self, pattern: str, value: T) -> None:
        """Remove `value` from `pattern`, if it is there."""
        node = self._root
        path = []
        for word in pattern.split("."):
            if word not in node.children:
                return
            path.append((node, word))
            node = node.children[word]
        node.values.pop(value, None)
        while path and not node.values and not node.children:
            node, word = path.pop()
            del node.children[word]

    def match(self, topic: str) -> list[T]:
        """Return each value whose pattern matches `topic`, once, in the order added."""
        level = [self._root]
        matched_nodes: list[_TrieNode[T]] = []
        allows_wildcards = not topic.startswith("$")
        for word in topic.split("."):
            next_level = []
            for node in level:
                children = node.children
                if word in children:
                    next_level.append(children[word])
                if allows_wildcards and "*" in children and word != "*":
                    next_level.append(children["*"])
                if allows_wildcards and ">" in children:
                    matched_nodes.append(children[">"])
            level = next_level
        matched_nodes += level
        if len(matched_nodes) == 1:
            return list(matched_nodes[0].values)
        entries = sorted((order, value) for node in matched_nodes for value, order in node.values.items())
        return list(dict.fromkeys(value for _, value in entries))
