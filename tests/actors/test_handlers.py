"""Tests the inspection of handler signatures, with postponed annotations, which are the harder case."""

from __future__ import annotations

import functools
import gc
import subprocess
import sys
import weakref
from collections.abc import Sequence
from typing import Annotated, Any, Optional

import pytest
from ray import cloudpickle

from raybus.actors.agents.agent import Agent
from raybus.actors.agents.context import Context
from raybus.actors.agents.handlers import on
from raybus.actors.agents.signatures import get_handlers
from raybus.actors.errors import WiringError
from raybus.actors.messages import Event, Failure, Message, RunEnded, State
from raybus.actors.protocol.plan import RUN_ENDED_TOPIC, HandlerPlan, InputPlan
from tests.support.processes import run_script


class Ask(Message):
    pass


class Hits(Message, topic="search.hits"):
    pass


class Notes(State):
    pass


class Counts(State):
    pass


# The names that only the signature strings below refer to.
SIGNATURE_NAMES = {
    annotation_type.__name__: annotation_type
    for annotation_type in (Annotated, Any, Optional, Sequence, Event, Context)
}


def define_handler(signature, decorator="on", body="..."):
    """Define an agent with one method that has `signature`, and return its handler definition."""
    scope = globals() | SIGNATURE_NAMES
    exec(f"class Bot(Agent):\n @{decorator}\n async def act{signature}: {body}", scope)
    [handler] = get_handlers(scope["Bot"])
    return handler


def test_parameters_are_classified_by_type():
    handler = define_handler("(self, ctx: Context, ask: Ask, *, notes: Notes) -> Hits", "on(ordered=True)")
    assert (handler.context_parameter, handler.state_parameter, handler.is_sync) == ("ctx", ("notes", Notes), False)
    inputs = (InputPlan("ask", ("ask",)),)
    assert handler.build_plan() == HandlerPlan("act", inputs, ("search.hits",), stateful=True, ordered=True)


@pytest.mark.parametrize(
    ("annotation", "patterns", "is_list", "is_optional"),
    [
        ("Hits", ("search.hits",), False, False),
        ("Annotated[Hits, 'found']", ("search.hits",), False, False),
        ("'Hits | Failure'", ("search.hits", "error.>"), False, False),
        ("Hits | None = None", ("search.hits",), False, True),
        ("Optional['Hits'] = None", ("search.hits",), False, True),
        ("list[Hits]", ("search.hits",), True, False),
        ("Sequence[Annotated[Hits, 1] | Failure] = ()", ("search.hits", "error.>"), True, False),
        ("list[Hits] | None = None", ("search.hits",), True, True),
    ],
)
def test_join_parameter_annotations(annotation, patterns, is_list, is_optional):
    handler = define_handler(f"(self, ask: Ask, other: {annotation})")
    assert handler.build_plan().inputs[1] == InputPlan("other", patterns, is_list, is_optional)


def test_single_message_parameter_is_never_optional():
    assert not define_handler("(self, ask: Ask | None = None)").inputs[0].is_optional


@pytest.mark.parametrize(
    ("decorator", "annotation", "patterns", "expected_types"),
    [
        ("on", "Ask | Hits", ("ask", "search.hits"), {"ask": Ask, "search.hits": Hits}),
        ("on", "Failure", ("error.>",), {"error.search.hits": Failure}),
        ("on('error.ask')", "Failure", ("error.ask",), {"error.ask": Failure}),
        ("on('a.*', 'b', 'b')", "Ask", ("a.*", "b"), {"a.x": Ask, "b": Ask}),
        ("on('>')", "Event", (">",), {"ask": None, "error.ask": None}),
        ("on('>')", "Ask | Failure | Event", (">",), {"ask": Ask, "error.ask": Failure, "b": None}),
        ("on('>', observe=True)", "Event | RunEnded", (">", RUN_ENDED_TOPIC), {RUN_ENDED_TOPIC: RunEnded, "b": None}),
    ],
)
def test_message_type_is_resolved_by_topic(decorator, annotation, patterns, expected_types):
    [handler_input] = define_handler(f"(self, message: {annotation})", decorator).inputs
    assert handler_input.patterns == patterns
    assert {topic: handler_input.get_message_type(topic) for topic in expected_types} == expected_types


@pytest.mark.parametrize(
    ("return_annotation", "expected_types"),
    [
        *((hint, ()) for hint in ("", "-> None", "-> Any", "-> Event", "-> Message", "-> list", "-> list[Event]")),
        ("-> Optional[Hits]", (Hits,)),
        ("-> tuple[Hits, ...]", (Hits,)),
        ("-> tuple[Hits, Ask]", (Hits, Ask)),
        ("-> Hits | list[Ask | Hits | Event] | None", (Hits, Ask)),
    ],
)
def test_return_annotation_declares_emitted_types(return_annotation, expected_types):
    assert define_handler(f"(self, ask: Ask) {return_annotation}").emits == expected_types


@pytest.mark.parametrize(
    ("decorator", "signature", "expected_error"),
    [
        ("on", "(self, ctx: Context)", "Bot.act takes no message"),
        ("on", "(ask: Ask, hits: Hits)", "must take self"),
        ("on", "(self, ask)", "no annotation on 'ask'"),
        ("on", "(self, ask: 'Missing')", "'Missing' is not defined.*TYPE_CHECKING"),
        ("on", "(self, ask: Ask, size: int)", r"`size: int`.*bind\(\)"),
        ("on", "(self, ask: Message)", "`ask: Message`"),
        ("on", "(self, ask: list[Ask] | Hits)", "cannot be given"),
        ("on", "(self, ask: Ask, /)", "positional-only"),
        ("on", "(self, *asks: Ask)", "passed by name"),
        ("on", "(self, ask: Ask, a: Notes, b: Notes)", "State twice"),
        ("on", "(self, ask: Ask, event: Event)", "ctx.event"),
        ("on", "(self, a: Ask, b: Ask | Hits)", r"both take 'ask'.*list\[Ask\]"),
        ("on", "(self, a: Ask, b: Hits | None)", "only if its default is None"),
        ("on", "(self, ended: RunEnded)", "observe=True"),
        ("on", "(self, ask: Ask) -> str", "returns str, which is not a message"),
        ("on", "(self, ask: Ask) -> Failure", "only raybus publishes"),
        ("on('a')", "(self, asks: list[Ask])", "Leave the pattern out"),
        ("on('a.*')", "(self, message: Ask | Hits)", r"add `\| Event`"),
        ("on('ask')", "(self, failure: Failure)", "published on 'error.ask'"),
        ("on('error.ask')", "(self, ask: Ask)", "Annotate it with Failure"),
        ("on(observe=True)", "(self, a: Ask, b: Hits)", "one at a time"),
        ("on(observe=True)", "(self, ask: Ask) -> Event", "cannot publish"),
        ("on(Ask)", "(self, ask: Ask)", "use a bare @on"),
        ("on('a')\n @on('b')", "(self, ask: Ask)", "@on twice"),
        ("on\n @staticmethod", "(ask: Ask)", "ordinary method"),
        ("on\n @classmethod", "(cls, ask: Ask)", "ordinary method"),
        ("staticmethod\n @on", "(ask: Ask)", "ordinary method"),
    ],
)
def test_invalid_signature_is_rejected_with_hint(decorator, signature, expected_error):
    with pytest.raises(WiringError, match=expected_error):
        define_handler(signature, decorator)


def test_generator_handler_is_rejected():
    with pytest.raises(WiringError, match="Return a list"):
        define_handler("(self, ask: Ask)", body="yield")


def test_invalid_pattern_is_rejected_by_decorator():
    with pytest.raises(ValueError, match="inside a word"):
        on("search*")


def test_agent_requires_a_handler_and_at_most_one_state_type():
    class Idle(Agent):
        async def act(self, ask: Ask): ...

    class TwoStates(Agent):
        @on
        def handle_ask(self, ask: Ask, notes: Notes): ...
        @on
        def handle_hits(self, hits: Hits, counts: Counts): ...

    with pytest.raises(WiringError, match="Idle has no handler"):
        get_handlers(Idle)
    with pytest.raises(WiringError, match="Notes and Counts"):
        get_handlers(TwoStates)


def test_overriding_method_remains_a_handler():
    class Base(Agent):
        @on("a.*", ordered=True)
        async def inherited(self, ask: Ask) -> Hits: ...
        @on
        async def redecorated(self, ask: Ask): ...
        @on
        async def removed(self, ask: Ask): ...

    class Derived(Base):
        removed = None

        def inherited(self, ask): ...
        @on(observe=True)
        async def redecorated(self, hits: Hits): ...

    inherited, redecorated = get_handlers(Derived)
    assert (inherited.inputs[0].patterns, inherited.emits, inherited.ordered, inherited.is_sync) == (
        ("a.*",),
        (Hits,),
        True,
        True,
    )
    assert (redecorated.inputs[0].name, redecorated.observe) == ("hits", True)
    assert len(get_handlers(Base)) == 3


def test_decorator_is_unwrapped_above_or_below_on():
    def add_logging(function):
        @functools.wraps(function)
        def wrapper(*args, **kwargs):
            return function(*args, **kwargs)

        return wrapper

    class Bot(Agent):
        @add_logging
        @on
        async def wrapped_outside(self, ask: Ask): ...
        @on
        @add_logging
        def wrapped_inside(self, hits: Hits): ...

    summaries = [(handler.inputs[0].patterns, handler.is_sync) for handler in get_handlers(Bot)]
    assert summaries == [(("ask",), False), (("search.hits",), True)]


def test_local_classes_resolve_without_retaining_other_locals():
    def define_agent():
        class Ask(Message):
            pass

        class Bot(Agent):
            class Memory(State):
                pass

            @on
            async def act(self, ask: Ask, memory: Memory): ...

        unrelated_object = Hits()
        return Bot, Ask, weakref.ref(unrelated_object)

    agent_class, local_type, unrelated_object = define_agent()
    gc.collect(0)
    [handler] = get_handlers(agent_class)
    assert handler.inputs[0].types == {"ask": local_type}
    assert handler.state_parameter == ("memory", agent_class.Memory)
    assert unrelated_object() is None


def test_local_class_defined_after_agent_shadows_global_class():
    class Bot(Agent):
        @on
        async def act(self, ask: Ask): ...

    class Ask(Message):
        pass

    assert get_handlers(Bot)[0].inputs[0].types["ask"] is Ask


def test_unpickled_spec_uses_the_same_classes_as_its_code():
    script = """
from __future__ import annotations
import sys, threading
from ray import cloudpickle
from raybus.actors.agents.agent import Agent
from raybus.actors.agents.handlers import on
from raybus.actors.messages import Message

def define():
    lock = threading.Lock()
    class Ping(Message): pass
    class Pong(Message): pass
    class Bot(Agent):
        @on
        def act(self, ping: Ping) -> Pong:
            return Pong()
    return Bot.options(retries=2)

sys.stdout.buffer.write(cloudpickle.dumps(define()))
"""
    spec = cloudpickle.loads(subprocess.check_output([sys.executable, "-c", script]))
    [handler] = spec.handlers
    assert type(spec.build().act(ping=handler.inputs[0].get_message_type("ping")())) is handler.emits[0]
    assert get_handlers(spec.cls) == spec.handlers


@pytest.mark.skipif(sys.version_info < (3, 14), reason="before Python 3.14, such annotations need quotes")
def test_unquoted_annotations_allow_forward_and_type_checking_only_names(tmp_path):
    script = tmp_path / "later.py"
    script.write_text(
        """
import asyncio
from raybus import Agent, App, Context, Message, on, testing

def fetch(client: Unimported) -> Answer:
    return Answer()

class Early(Agent):
    def __init__(self, client: Unimported | None = None) -> None: ...

    @on
    async def answer(self, question: Question, ctx: Context) -> Answer | None:
        return await ctx.step("fetch", fetch, None)

class Question(Message): ...
class Answer(Message): ...

async def main():
    async with testing.start(App("early", Early, outputs=[Answer])) as system:
        print(repr((await system.run(Question())).output))

asyncio.run(main())
"""
    )
    assert run_script(script).stdout == "Answer()\n"
