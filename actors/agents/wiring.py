"""Validates that an app's agents, humans and outputs fit together."""

import inspect
from collections.abc import Iterable, Iterator, Sequence
from difflib import SequenceMatcher
from string import digits

from raybus.actors import type_hints
from raybus.actors.agents.agent import AgentSpec, Human
from raybus.actors.agents.handlers import index_by_topic, is_builtin_message_type
from raybus.actors.errors import WiringError
from raybus.actors.messages import Message, list_known_topics
from raybus.actors.topics import ERROR_PREFIX, is_topic, matches_pattern
from raybus.actors.validation import suggest_closest

Member = AgentSpec | Human

_MIN_TYPO_SIMILARITY = 0.75
"""The similarity at which one word counts as a typo of another."""


def collect_message_types(members: Sequence[Member], outputs: Iterable[type[Message]]) -> dict[str, type[Message]]:
    """Return the app's own message classes by topic.

    A topic that has no class of its own gets that of a handler that names it in `@on`.
    """
    message_types = list(outputs)
    fallback_types: dict[str, type[Message]] = {}
    for member in members:
        if isinstance(member, Human):
            message_types += [member.request, *member.answers]
            fallback_types |= dict.fromkeys(
                filter(_is_user_topic, _iter_input_patterns([member], observe=False)), member.request
            )
            continue
        for handler in member.handlers:
            for handler_input in handler.inputs:
                message_types += handler_input.types.values()
                if handler_input.fallback_type and not handler.observe:
                    fallback_types |= dict.fromkeys(
                        filter(_is_user_topic, handler_input.patterns), handler_input.fallback_type
                    )
            message_types += handler.emits
    return fallback_types | index_by_topic(
        message_type for message_type in message_types if not is_builtin_message_type(message_type)
    )


def find_unrouted_outputs(members: Sequence[Member], outputs: Sequence[str]) -> dict[tuple[str, str], str]:
    """Return an error message, by agent and topic, for each returned type that nothing takes."""
    routed_patterns = {*outputs, *_iter_input_patterns(members, observe=False)}
    wildcards = [pattern for pattern in routed_patterns if not is_topic(pattern)]
    return {
        (member.name, message_type.__topic__): _describe_unrouted_output(
            subject, message_type, routed_patterns, members
        )
        for member, subject, message_type in _iter_output_types(members)
        if message_type.__topic__ not in routed_patterns
        and not any(matches_pattern(pattern, message_type.__topic__) for pattern in wildcards)
    }


def check_outputs_routed(
    members: Sequence[Member], outputs: Sequence[str], ignored: Iterable[tuple[str, str]] = ()
) -> None:
    """Raise `WiringError` for a returned type that nothing takes, unless it can be a reply or is `ignored`."""
    # An ask names its message and its reply only when it is made, so any handler may be the one asked.
    agents = [member for member in members if isinstance(member, AgentSpec)]
    askers = [
        handler
        for agent in agents
        for handler in agent.handlers
        if handler.context_parameter and not handler.is_sync and not handler.observe
    ]
    if any(asker.asks is None for asker in askers):
        return
    problems = find_unrouted_outputs(
        members, [*outputs, *(message_type.__topic__ for asker in askers for message_type in asker.asks or ())]
    )
    for key in ignored:
        problems.pop(key, None)
    if problems:
        raise WiringError("\n".join(problems.values()))


def find_misspelled_patterns(members: Sequence[Member], outputs: Sequence[str]) -> Iterator[str]:
    """Describe each pattern that matches no known topic, and is close to one that would.

    That is no error, since an untyped `Event` may have any topic.
    """
    declared_patterns = [
        (f"{agent.cls.__name__}.{handler.name} takes", pattern)
        for agent in members if isinstance(agent, AgentSpec)
        for handler in agent.handlers if hasattr(agent.cls, handler.name)
        for handler_input in handler.inputs for pattern in handler_input.patterns
    ]  # fmt: skip
    class_topics = set(filter(_is_user_topic, list_known_topics()))
    routed_patterns = set(filter(_is_user_topic, _iter_input_patterns(members, observe=False)))
    # A topic that is routed without an `@on`, such as a graph's first node, cannot be a typo.
    app_topics = routed_patterns - ({pattern for _, pattern in declared_patterns} - class_topics)
    app_topics.update(
        topic for member in members for handler in member.build_plan().handlers for topic in handler.emits
    )
    known_topics = app_topics | class_topics
    for subject, pattern in (*declared_patterns, *(("outputs= has", pattern) for pattern in outputs)):
        base_pattern = pattern.removeprefix(ERROR_PREFIX)
        # Any routed topic can fail, with or without a class.
        topics = known_topics if base_pattern == pattern else known_topics | routed_patterns
        if base_pattern in topics or any(matches_pattern(base_pattern, topic) for topic in topics):
            continue
        if corrected := next(
            filter(None, (_correct_pattern(base_pattern, topic) for topic in sorted(app_topics))), None
        ):
            corrected = pattern.removesuffix(base_pattern) + corrected
            yield f"{subject} {pattern!r}, which matches no message class. Did you mean {corrected!r}?"


def _correct_pattern(pattern: str, topic: str) -> str | None:
    """Return `pattern` with one word corrected so that it matches `topic`, if that word is a likely typo."""
    words = pattern.split(".")
    for index, (word, expected_word) in enumerate(zip(words, topic.split("."), strict=False)):
        corrected = ".".join([*words[:index], expected_word, *words[index + 1 :]])
        differs_only_in_number = word.rstrip(digits) == expected_word.rstrip(digits)
        if (
            not differs_only_in_number
            and matches_pattern(corrected, topic)
            and SequenceMatcher(None, word, expected_word).ratio() >= _MIN_TYPO_SIMILARITY
        ):
            return corrected
    return None


def _is_user_topic(pattern: str) -> bool:
    return is_topic(pattern) and not pattern.startswith((ERROR_PREFIX, "$"))


def _iter_input_patterns(members: Sequence[Member], *, observe: bool) -> Iterator[str]:
    for member in members:
        for handler in member.build_plan().handlers:
            if handler.observe == observe:
                for handler_input in handler.inputs:
                    yield from handler_input.patterns


def _iter_output_types(members: Sequence[Member]) -> Iterator[tuple[Member, str, type[Message]]]:
    for member in members:
        if isinstance(member, Human):
            yield from ((member, f"{member.name} answers with", message_type) for message_type in member.answers)
            continue
        for handler in member.handlers:
            yield from (
                (member, f"{member.cls.__name__}.{handler.name} returns", message_type)
                for message_type in handler.emits
            )


def _describe_unrouted_output(
    subject: str, message_type: type[Message], routed_patterns: set[str], members: Sequence[Member]
) -> str:
    topic, name = message_type.__topic__, message_type.__name__
    observed_patterns = _iter_input_patterns(members, observe=True)
    observer_note = (
        " (observers do not count)" if any(matches_pattern(pattern, topic) for pattern in observed_patterns) else ""
    )
    hint = next(_suggest_missing_decorators(members, message_type), "") or suggest_closest(topic, routed_patterns)
    return (
        f"{subject} {name}, but no handler takes its topic {topic!r}{observer_note}.{hint} "
        f"To give it to the caller, add outputs=[{name}] to the App; otherwise add an agent that takes it."
    )


def _suggest_missing_decorators(members: Sequence[Member], message_type: type[Message]) -> Iterator[str]:
    """Yield a hint for each public method that takes `message_type` and lacks `@on`."""
    for agent in (member for member in members if isinstance(member, AgentSpec)):
        handler_names = {handler.name for handler in agent.handlers}
        for name, method in inspect.getmembers_static(agent.cls, inspect.isfunction):
            if name not in handler_names and not name.startswith("_"):
                parameter_types = (
                    hint for key, hint in type_hints.get_resolvable_annotations(method).items() if key != "return"
                )
                if message_type in parameter_types:
                    yield f" Is @on missing above {agent.cls.__name__}.{name}?"
