"""`AppSpec`: validation, the plan, modifications and the diagram."""

from datetime import timedelta

import msgspec
import pytest

from raybus.actors.agents.agent import Agent, Human
from raybus.actors.agents.context import Context
from raybus.actors.agents.handlers import on
from raybus.actors.errors import NotFound, WiringError
from raybus.actors.messages import Event, Failure, Message
from raybus.actors.protocol.plan import Plan, ResolvedLimits
from raybus.supervision.specs.application import AppSpec
from raybus.supervision.specs.diagram import Subgraph, render_mermaid
from raybus.supervision.specs.limits import Limits, Rate
from raybus.supervision.specs.supervisor import ChildGroup, Supervisor


class Question(Message):
    pass


class Answer(Message):
    pass


class Review(Message):
    pass


class Responder(Agent):
    def __init__(self, suffix=""):
        self.suffix = suffix

    @on
    async def answer(self, question: Question) -> Answer: ...


class ThreadedHandler(Agent):
    @on
    def answer(self, question: Question) -> Answer: ...


class Sink(Agent):
    @on
    async def store_answer(self, answer: Answer | Failure) -> None: ...


class Auditor(Agent):
    @on(">", observe=True)
    async def record_event(self, event: Event, ctx: Context) -> None: ...


class Team(ChildGroup):
    def __raybus_children__(self):
        return [Supervisor("team", ThreadedHandler), Sink]

    def __raybus_outputs__(self, output_types):
        return ["team.done"] if Answer in output_types else []

    def __raybus_limits__(self, app_spec):
        return Limits(max_hops=50, max_steps=5, max_tokens=None, timeout=900)


def test_plan_describes_the_app_and_round_trips():
    app = AppSpec.create(
        "app",
        Supervisor("responders", Responder, ThreadedHandler, strategy="one_for_all"),
        Human(Answer, Review),
        outputs=[Review, "log.>"],
        limits=Limits(max_hops=3),
        rates={"model": Rate(5, per=2)},
        keep=timedelta(hours=1),
        shards=2,
        discard="old",
    )
    agents = tuple(member.build_plan() for member in app.members)
    plan = Plan("app", agents, ("review", "log.>"), ResolvedLimits(max_hops=3), {"model": (5, 2)}, 3600, 2, ("old",))
    assert msgspec.msgpack.decode(msgspec.msgpack.encode(app.build_plan()), type=Plan) == plan
    assert [agent.name for agent in agents] == ["responder", "threaded_handler", "human_answer"]
    assert [agent.cls for agent in app.agents] == [Responder, ThreadedHandler]
    assert app.message_types == {"question": Question, "answer": Answer, "review": Review}


def test_unrouted_output_is_rejected_with_a_hint():
    with pytest.raises(WiringError, match=r"Responder.answer returns Answer.*add outputs=\[Answer\]"):
        AppSpec.create("app", Responder)
    with pytest.raises(WiringError, match="observers do not count"):
        AppSpec.create("app", Responder, Auditor)
    with pytest.raises(WiringError, match="human_answer answers with Review"):
        AppSpec.create("app", Responder, Human(Answer, Review))
    with pytest.raises(WiringError, match="Did you mean 'answers'"):
        AppSpec.create("app", Responder, outputs=["answers"])


def test_return_type_may_be_consumed_by_an_output_pattern_or_an_ask():
    class Asker(Agent):
        @on
        async def handle_review(self, review: Review, ctx: Context): ...

    class SyncAgent(Agent):
        @on
        def handle_review(self, review: Review, ctx: Context): ...

    assert AppSpec.create("app", Responder, outputs="*").build_plan().outputs == ("*",)
    assert len(AppSpec.create("app", Responder, Asker).agents) == 2
    with pytest.raises(WiringError, match="returns Answer"):
        AppSpec.create("app", Responder, SyncAgent)


def test_two_classes_on_one_topic_are_rejected():
    class Reply(Message, topic="answer"):
        pass

    with pytest.raises(WiringError, match=r"Two classes have the topic 'answer'.*Reply.*Answer"):
        AppSpec.create("app", Responder, outputs=[Reply])


def test_required_constructor_arguments_must_be_bound():
    class KeyedSink(Sink):
        def __init__(self, key): ...

    with pytest.raises(WiringError, match=r"'key'.*KeyedSink.bind"):
        AppSpec.create("app", KeyedSink.options(replicas=2))
    assert AppSpec.create("app", KeyedSink.options(replicas=2).bind("k")).get_agent(KeyedSink).args == ("k",)


@pytest.mark.parametrize("name", ["", ".", "..", "a/b", "a\\b", "-rf", "NUL", "a\0", "x" * 201, Sink])
def test_app_name_must_be_a_portable_directory_name(name):
    with pytest.raises((ValueError, TypeError), match="name of an app"):
        AppSpec.create(name, Sink)


@pytest.mark.parametrize(
    ("options", "error_type", "expected_message"),
    [
        ({"outputs": [Answer()]}, TypeError, "Message subclasses"),
        ({"outputs": ["a..b"]}, ValueError, "empty word"),
        ({"limits": {"max_hops": 3}}, TypeError, "must be a Limits"),
        ({"rates": {"model": 5}}, TypeError, "Rate"),
        ({"shards": 1025}, ValueError, "at most 1,024"),
        ({"keep": timedelta(days=-1)}, ValueError, "keep must be 0 or more"),
        ({"discard": ["sink"]}, WiringError, "the app has it"),
    ],
)
def test_invalid_app_option_is_rejected(options, error_type, expected_message):
    with pytest.raises(error_type, match=expected_message):
        AppSpec.create("app", Sink, **options)


def test_group_contributes_children_outputs_and_minimums_for_unset_limits():
    app = AppSpec.create("app", Supervisor("outer", Team()), outputs=[Answer], limits=Limits(timeout=5))
    for app_spec in (app, app.scale_agent("sink", 2)):
        assert [child.name for child in app_spec.root.iterate_descendants()] == [
            "outer",
            "team",
            "threaded_handler",
            "sink",
        ]
        assert app_spec.build_plan().outputs == ("answer", "team.done")
        assert app_spec.build_plan().limits == ResolvedLimits(max_hops=50, max_tokens=None, timeout=5)
        assert app_spec.message_types["team.done"] is Answer


def test_explicit_handler_topic_maps_to_the_parameter_type():
    class Step(Agent):
        @on("flow.step", "flow.more.*")
        async def step(self, question: Question): ...

    assert AppSpec.create("app", Step).message_types == {"question": Question, "flow.step": Question}


def test_get_agent_accepts_a_name_a_spec_or_a_class():
    backup = Responder.options(name="backup")
    app = AppSpec.create("app", Responder, Supervisor("inner", backup, Sink.options(name="archive")))
    assert app.get_agent("backup") is app.get_agent(backup) is backup
    assert app.get_agent(Sink).name == "archive"
    with pytest.raises(ValueError, match="as 'responder', 'backup'"):
        app.get_agent(Responder)
    with pytest.raises(NotFound, match="Did you mean 'backup'"):
        app.get_agent("backop")
    with pytest.raises(NotFound, match="is a Supervisor"):
        app.get_agent("inner")
    with pytest.raises(NotFound, match="Its children are: responder, inner, backup, archive"):
        app.get_agent(ThreadedHandler)


def test_replacement_inherits_the_name_and_unset_options():
    original = Responder.options(retries=2, timeout=9, num_cpus=1).bind("!")
    app = AppSpec.create("app", Supervisor("inner", original), Sink)
    replacement = app.replace_agents({Responder: ThreadedHandler.options(timeout=None, name="other")}).get_agent(
        Responder
    )
    assert (replacement.cls, replacement.name, replacement.args, replacement.retries, replacement.timeout) == (
        ThreadedHandler,
        "responder",
        (),
        2,
        None,
    )
    assert (replacement.concurrency, replacement.ray_options) == (1, {"num_cpus": 1})
    assert app.replace_agents({"responder": Responder.options(retries=0)}).get_agent(Responder).args == ("!",)
    assert app.replace_agents({original: Responder.bind("?")}).get_agent(Responder).args == ("?",)
    assert app.get_agent(Responder) is original
    with pytest.raises(WiringError, match="returns Answer"):
        app.replace_agents({Sink: Auditor})


def test_modifications_are_validated_except_for_outputs_unrouted_by_a_removal():
    app = AppSpec.create("app", Responder, Supervisor("inner", Sink), discard=["auditor"])
    with pytest.raises(WiringError, match="named 'sink'"):
        app.add_child(Sink)
    edited = app.remove_child("inner").scale_agent("responder", (2, 4)).add_child(Auditor)
    assert [(agent.name, agent.replicas) for agent in edited.agents] == [("responder", (2, 4)), ("auditor", (1, 1))]
    assert edited.discard == ()
    with pytest.raises(WiringError, match=r"^ThreadedHandler.answer returns Answer"):
        edited.add_child(ThreadedHandler)
    with pytest.raises(NotFound, match="no child named 'sink'"):
        edited.remove_child("sink")


def test_diagram_shows_agents_topics_humans_observers_and_supervisors():
    app = AppSpec.create("app", Supervisor("end", Responder), Human(Answer, Review), Auditor, outputs=[Review])
    assert [line.strip() for line in app.render_mermaid().splitlines()] == [
        "flowchart LR",
        'subgraph s1 ["end, one_for_one"]',
        'a0["responder"]',
        "end",
        'a1{{"human_answer"}}',
        'a2["auditor"]',
        't0(["question"])',
        't1(["answer"])',
        't2(["review"])',
        'caller(("caller"))',
        *("t0 --> a0", "a0 --> t1", "t1 --> a1", "a1 --> t2"),
        *("t0 -.-> a2", "t1 -.-> a2", "t2 -.-> a2", "t2 --> caller"),
    ]


def test_diagram_escapes_names():
    chart = render_mermaid(Plan("app", (), outputs=('"]<b>#_x_.*',)), [Subgraph("`a`\nend", [])])
    assert '["#96;a#96;#10;end"]' in chart
    assert '(["#34;#93;#60;b#62;#35;#95;x_.#42;"])' in chart
