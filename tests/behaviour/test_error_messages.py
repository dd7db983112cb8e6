"""Common mistakes and renames produce an error that names the fix, and the fix works."""

import asyncio
import contextlib

import pytest
from pydantic import BaseModel, Field

from raybus import Agent, App, Context, Event, Human, JournalError, Message, State, WiringError, connect, on, testing
from raybus.actors.journal.location import resolve_location
from raybus.cluster.journal import factory
from raybus.graph.builder import END, Graph
from raybus.rename_detection import warn_if_renamed
from tests.support.polling import wait_until


class Parcel(Message, topic="parcel.sent"):
    grams: int


class Signed(Message):
    grams: int


class Query(Message, topic="shipping.query"): ...


class Courier(Agent):
    @on
    async def deliver(self, parcel: Parcel) -> Signed:
        return Signed(grams=parcel.grams)


@pytest.mark.parametrize(
    ("pattern", "expected_suggestion"),
    [
        ("parcel.snet", "parcel.sent"),
        ("parcle.*", "parcel.*"),
        ("error.parcel.snt", "error.parcel.sent"),
        ("parcel.*", None),
        ("error.parcel.>", None),
        ("parcel.lost", None),
        ("parcel.sent2", None),
        (">", None),
    ],
)
def test_misspelled_pattern_logs_suggestion(caplog, pattern, expected_suggestion):
    class Listener(Agent):
        @on(pattern)
        async def handle(self, event: Event) -> None: ...

    App("post", Courier, Listener, outputs=[Signed])
    assert [line.rpartition(". ")[2] for line in caplog.messages] == [f"Did you mean {expected_suggestion!r}?"] * bool(
        expected_suggestion
    )


def test_similar_graph_node_names_log_no_suggestion(caplog):
    graph = Graph("post", Parcel)
    graph.add(lambda parcel: parcel, name="draft", then="redraft")
    graph.add(lambda parcel: parcel, name="redraft", then="drafts")
    graph.human("drafts", then=END)
    graph.fallback(lambda parcel, failure: parcel)
    App("post", graph, outputs=[Parcel])
    assert caplog.messages == []


def test_method_without_on_decorator_is_named():
    class Warehouse(Courier):
        async def store(self, signed: Signed) -> None: ...

    with pytest.raises(WiringError, match=r"Is @on missing above Warehouse\.store\?"):
        App("post", Warehouse)


def test_plain_pydantic_model_error_names_message_base_class():
    class PlainModel(BaseModel): ...

    class Consumer(Agent):
        @on
        async def consume(self, model: PlainModel) -> None: ...

    class Producer(Agent):
        @on
        async def produce(self, parcel: Parcel) -> PlainModel: ...

    for agent in (Consumer, Producer):
        with pytest.raises(WiringError, match="make it a subclass of Message"):
            App("post", agent)


async def test_start_or_connect_without_async_with_raises_type_error():
    with pytest.raises(TypeError, match=r"async with app\.start"), App("post", Courier, outputs=[Signed]).start():
        pass
    with pytest.raises(TypeError, match="async with connect"):
        await connect("post")


def build_app(message_type, field_name="grams", name="shipping"):
    class Counter(Agent):
        @on
        async def weigh(self, message: message_type, ctx: Context) -> Signed:
            return Signed(grams=getattr(message, field_name) * (await ctx.ask(Query(), Signed)).grams)

    return App(name, Counter, Human(Query, Signed), outputs=[Signed])


async def create_open_run(app, journal):
    async with testing.start(app, journal=journal) as system:
        await system.publish(Parcel(grams=3), id="open")
        await system.settle()


async def test_renamed_message_fails_open_runs_and_suggested_fix_works(tmp_path):
    class Packet(Message):
        grams: int

    class AliasedParcel(Message, topic="parcel.sent"):
        weight: int = Field(validation_alias="grams")

    await create_open_run(build_app(Parcel), tmp_path)
    async with testing.start(build_app(Packet), journal=tmp_path) as system:
        (error,) = (await (await system.get("open")).result(check=False)).errors
        assert 'class Packet(Message, topic="parcel.sent")' in error.detail
    async with testing.start(build_app(AliasedParcel, "weight"), journal=tmp_path) as system:
        await (run := await system.get("open")).retry()
        await system.settle()
        (request,) = await system.requests(Query)
        await system.answer(request.id, Signed(grams=2))
        assert (await run.result()).output == Signed(grams=6)


async def test_renamed_app_warns_of_open_runs_under_previous_name(caplog, monkeypatch, tmp_path):
    def raise_journal_error(*arguments, **_options):
        raise JournalError

    monkeypatch.delenv("RAYBUS_JOURNAL")
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    monkeypatch.setattr(factory, "lock_journal", raise_journal_error)
    await create_open_run(build_app(Parcel), resolve_location("shipping", None))
    for app in (build_app(Parcel), App("post", Courier, outputs=[Signed]), build_app(Parcel, name="renamed")):
        assert not caplog.messages
        with contextlib.suppress(JournalError):
            await app.start().__aenter__()
    assert "'shipping', which has the same agents, has 1 open run" in caplog.text


async def test_renamed_app_warns_of_state_under_previous_name(caplog, monkeypatch, tmp_path):
    class Load(State):
        grams: int = 0

    class Loader(Agent):
        @on
        async def add_parcel(self, parcel: Parcel, load: Load) -> None:
            load.grams += 1

    monkeypatch.delenv("RAYBUS_JOURNAL")
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    async with testing.start(App("shipping", Loader), journal=resolve_location("shipping", None)) as system:
        await system.run(Parcel(grams=1), session="van-1")
    await warn_if_renamed(App("renamed", Loader).spec.build_plan(), resolve_location("renamed", None))
    assert "'shipping', which has the same agents, has stored state" in caplog.text


def test_app_run_logs_command_to_answer_human_request(caplog, monkeypatch):
    @contextlib.asynccontextmanager
    async def start(app, *_):
        async def answer():
            await wait_until(lambda: "raybus answer" in caplog.text)
            await system.answer(caplog.messages[0].split()[-2], Signed(grams=2))

        async with testing.start(app) as system, asyncio.TaskGroup() as tasks:
            tasks.create_task(answer())
            yield system

    monkeypatch.setattr(App, "start", start)
    assert build_app(Parcel).run(Parcel(grams=3)).output == Signed(grams=6)


async def test_error_caused_by_missing_await_names_the_call():
    class MissingAwait(Agent):
        @on
        async def deliver(self, parcel: Parcel, ctx: Context) -> Signed:
            return Signed(grams=ctx.ask(Query(), Signed).grams)

    async with testing.start(App("post", MissingAwait, outputs=[Signed])) as system:
        (error,) = (await system.run(Parcel(grams=1), check=False)).errors
        assert "ctx.ask(...) was never awaited" in error.detail


async def test_renamed_message_field_error_suggests_validation_alias(tmp_path):
    class Changed(Message, topic="parcel.sent"):
        weight: int

    await create_open_run(build_app(Parcel), tmp_path)
    async with testing.start(build_app(Changed), journal=tmp_path) as system:
        (error,) = (await (await system.get("open")).result(check=False)).errors
        assert "validation_alias" in error.detail
