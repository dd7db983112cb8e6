"""The types that agents send, store and receive."""

from collections.abc import Collection
from dataclasses import dataclass
from datetime import datetime
from typing import Any, ClassVar, Self, Unpack
from weakref import WeakKeyDictionary

from pydantic import BaseModel, ConfigDict, model_validator

from raybus.actors.errors import RaybusError
from raybus.actors.protocol.plan import RUN_ENDED_TOPIC
from raybus.actors.pydantic_internals import get_generic_origin, is_fully_defined
from raybus.actors.topics import ERROR_PREFIX, check_user_topic, to_snake_case

_CONFIG = ConfigDict(extra="forbid", ser_json_inf_nan="strings", validate_by_name=True)
_classes_by_topic: dict[str, WeakKeyDictionary[type["Message"], None]] = {}


class _TopicRegistration:
    """Registers a class under its topic. It is pickled with a class that travels by value, and registers it again."""

    def __init__(self, message_type: type["Message"], topic: str) -> None:
        self._arguments = (message_type, topic)
        message_type.__topic__ = topic
        message_type.__registration__ = self
        registered_types = _classes_by_topic.setdefault(topic, WeakKeyDictionary())
        registered_types.pop(message_type, None)
        registered_types[message_type] = None

    def __reduce__(self) -> tuple[object, ...]:
        return _TopicRegistration, self._arguments


def _declare_removed_fields(cls: "type[Message] | type[State]", removed_fields: Collection[str]) -> None:
    """Add the class keyword `removed_fields` to the removals that `cls` inherits."""
    names = list(removed_fields) if isinstance(removed_fields, list | tuple | set | frozenset) else None
    if names is None or not all(isinstance(name, str) for name in names):
        raise TypeError(
            f'{cls.__name__}: removed_fields must be a list of names, as in ["old"], got {removed_fields!r}.'
        )
    if present := sorted(cls.model_fields.keys() & names):
        raise TypeError(
            f"{cls.__name__}.{present[0]} is in removed_fields but is still a field. Delete one of the two."
        )
    inherited = [name for base in cls.__mro__ for name in vars(base).get("__removed_fields__", ())]
    cls.__removed_fields__ = tuple(sorted({*inherited, *names}))


class Message(BaseModel):
    """A typed message. Its topic is its class name in snake_case, or the one that it names.

    ```python
    class Hits(Message, topic="search.hits"):
        urls: list[str]
    ```

    The class keyword `removed_fields` lists former fields that stored messages may still have. A dotted path such
    as `"items.note"` names a field of a nested class.
    """

    model_config = _CONFIG

    __topic__: ClassVar[str] = ""
    __registration__: ClassVar[_TopicRegistration]
    __removed_fields__: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(
        cls, topic: str | None = None, removed_fields: Collection[str] = (), **kwargs: Unpack[ConfigDict]
    ) -> None:
        super().__init_subclass__(**kwargs)

    @classmethod
    def __pydantic_init_subclass__(
        cls, topic: str | None = None, removed_fields: Collection[str] = (), **kwargs: Any
    ) -> None:
        super().__pydantic_init_subclass__(**kwargs)
        _declare_removed_fields(cls, removed_fields)
        if topic is None:
            # `Page[int]` is a subclass to Python, but the same message as `Page`.
            generic = get_generic_origin(cls)
            topic = vars(generic or cls).get("__topic__", to_snake_case(cls.__name__))
        _TopicRegistration(cls, check_user_topic(topic))


class State(BaseModel):
    """The state of an agent in one session. Every field needs a default.

    The class keyword `removed_fields` lists former fields that stored states may still have, as on `Message`.
    """

    model_config = _CONFIG

    __removed_fields__: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls, removed_fields: Collection[str] = (), **kwargs: Unpack[ConfigDict]) -> None:
        super().__init_subclass__(**kwargs)

    @classmethod
    def __pydantic_init_subclass__(cls, removed_fields: Collection[str] = (), **kwargs: Any) -> None:
        super().__pydantic_init_subclass__(**kwargs)
        _declare_removed_fields(cls, removed_fields)
        for name, field in cls.model_fields.items():
            # Until forward references resolve, a default inside `Annotated` cannot be seen.
            if field.is_required() and is_fully_defined(cls):
                raise TypeError(f"{cls.__name__}.{name} has no default. Give it one for new sessions to start from.")


class Failure(Message):
    """Describes why an event was not handled. It is published on `error.<topic>`.

    `reason` is one of the documented failure reasons, `payload` is the failed message, and `attempts` counts its
    attempts.
    """

    reason: str
    agent: str = ""
    topic: str = ""
    event: str = ""
    """The id of the event that failed."""
    payload: dict[str, Any] = {}
    detail: str = ""
    attempts: int = 0

    def __str__(self) -> str:
        agent_part = f" in {self.agent}" if self.agent else ""
        topic_part = f" on {self.topic}" if self.topic else ""
        attempts_part = f" after {self.attempts} attempts" if self.attempts > 1 else ""
        detail = f": {self.detail}" if self.detail else ""
        return f"{self.reason}{agent_part}{topic_part}{attempts_part}{detail}"


class RunEnded(Message):
    """Reports a run's final `status`, turn count and token count to the observers that take this type."""

    status: str
    steps: int
    tokens: int


_TopicRegistration(Failure, ERROR_PREFIX + ">")
_TopicRegistration(RunEnded, RUN_ENDED_TOPIC)


def list_known_topics() -> list[str]:
    """Return the topics of the message classes that are defined in this process."""
    return [topic for topic, message_types in list(_classes_by_topic.items()) if message_types]


def find_known_type(topic: str) -> type[Message] | None:
    """Return the class that this process defined last on the topic, if it still has one."""
    if topic.startswith(ERROR_PREFIX):
        return Failure
    return next(
        (
            message_type
            for message_type in reversed(list(_classes_by_topic.get(topic, ())))
            if message_type.__topic__ == topic
        ),
        None,
    )


class Event(BaseModel):
    """A message in its envelope. Give `topic` and `payload`; the broker fills in the rest."""

    model_config = _CONFIG

    topic: str
    payload: dict[str, Any] = {}
    id: str = ""
    run: str = ""
    session: str = ""
    source: str = ""
    """The agent that published it. Empty if it came from outside."""
    parent: str | None = None
    """The id of the event whose turn published it."""
    hop: int = 0
    max_hops: int | None = None
    time: datetime | None = None
    traceparent: str | None = None

    @model_validator(mode="after")
    def _check_topic(self) -> Self:
        if not (self.id and (self.topic == RUN_ENDED_TOPIC or self.topic.startswith(ERROR_PREFIX))):
            check_user_topic(self.topic)
        return self


@dataclass(frozen=True, slots=True)
class Chunk:
    """Text or a message that a running turn streamed. A higher attempt at the same event replaces earlier ones."""

    text: str
    """Empty if `data` is set."""
    agent: str
    event: str
    attempt: int
    data: Message | Event | None = None
    """The streamed message, as an `Event` if this process has no class that loads it. None for text."""


@dataclass(frozen=True, slots=True)
class Gap:
    """Marks where a slow reader has missed chunks. `lost` is their count."""

    lost: int


class Failed(RaybusError):
    """Raised when an ask can get no reply. `failure` gives the cause, and `dead_letter_id` its dead letter."""

    def __init__(self, failure: Failure, dead_letter_id: int = 0) -> None:
        super().__init__(failure, dead_letter_id)
        self.failure = failure
        self.dead_letter_id = dead_letter_id

    def __str__(self) -> str:
        return str(self.failure)
