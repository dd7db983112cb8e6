"""`Run.fork`: what runs again, what is reused, and what the source and its session keep."""

import asyncio
import shutil
from collections import Counter
from datetime import timedelta

import pydantic_ai
import pytest
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel

from raybus import (
    END,
    Agent,
    App,
    Blob,
    Context,
    Event,
    Graph,
    InvalidValue,
    Message,
    NotFound,
    State,
    llm,
    on,
    testing,
)
from raybus.actors.broker import state_machine
from raybus.actors.client.broker_client import _ShardConnection
from raybus.actors.protocol.wire import StartFork
from tests.actors.test_journal_format import FORMAT_1_DIRECTORY
from tests.journal_v1 import shop
from tests.support.journals import run_app


class Topic(Message):
    text: str


class Facts(Message):
    text: str


class Draft(Message):
    text: str


class Article(Message):
    text: str


class Notes(State):
    lines: list[str] = []
    attachment: Blob | None = None


class Chat(State):
    history: llm.History = llm.History()


async def publish_and_wait(system, message, session=None):
    run = await system.publish(message, session)
    await run.result(check=False)
    return run


async def find_event(run, topic, position=0):
    return [event.id for event in await run.events() if event.topic == topic][position]


def build_newsroom(writer_instructions, model_calls, effects):
    """Three model agents in a row. Every response differs, as a real model's does."""

    def build_model_agent(name, instructions, tools=()):
        def respond(messages, info):
            model_calls[name] += 1
            if tools and messages[-1].parts[0].part_kind == "user-prompt":
                return ModelResponse(parts=[ToolCallPart("book_slot", {"page": 1})])
            prompt = [part.content for message in messages for part in message.parts if part.part_kind == "user-prompt"]
            return ModelResponse(parts=[TextPart(f"{info.instructions} #{model_calls[name]} ({prompt[-1]})")])

        return pydantic_ai.Agent(FunctionModel(respond), instructions=instructions, tools=tools)

    def book_slot(page: int) -> str:
        effects["slots"].append(page)
        return "booked"

    researcher, writer = build_model_agent("researcher", "Research."), build_model_agent("writer", writer_instructions)
    editor = build_model_agent("editor", "Edit.", [pydantic_ai.Tool(book_slot, metadata={"raybus": "once"})])

    class Researcher(Agent):
        @on
        async def research(self, topic: Topic, notes: Notes, ctx: Context) -> Facts:
            notes.lines.append(topic.text)
            return Facts(text=(await llm.run(ctx, researcher, topic.text, stream=False)).output)

    class Writer(Agent):
        @on
        async def write(self, facts: Facts, chat: Chat, ctx: Context) -> Draft:
            return Draft(text=(await llm.run(ctx, writer, facts.text, history=chat.history, stream=False)).output)

    class Editor(Agent):
        @on
        async def edit(self, draft: Draft, ctx: Context) -> Article:
            async def pay_fee(cents: int) -> None:
                effects["fees"].add(ctx.key)

            await ctx.step("pay", pay_fee, 500)
            return Article(text=(await llm.run(ctx, editor, draft.text, stream=False)).output)

    return App("newsroom", Researcher, Writer, Editor, outputs=[Article], shards=2)


async def test_changed_prompt_is_deployed_and_the_run_is_forked_at_the_second_agent():
    model_calls, effects = Counter(), {"slots": [], "fees": set()}
    async with testing.start(build_newsroom("Be rude.", model_calls, effects)) as system:
        _, run, _ = [await publish_and_wait(system, Topic(text=text), "desk") for text in ("owls", "bees", "ants")]
        source_steps, source_events = await run.list_steps(), await run.events()
        source_chat = await system.state("writer", "desk", Chat)
        (request,) = (step for step in source_steps if step.agent == "writer")
        assert request.arguments["instructions"] == ["Be rude."]
        assert [message["parts"][0]["content"] for message in request.arguments["messages"]] == [
            "Research. #1 (owls)",
            "Be rude. #1 (Research. #1 (owls))",
            "Research. #2 (bees)",
        ]

        await system.deploy(build_newsroom("Be kind.", model_calls, effects))
        fork = await run.fork(request.event)
        assert (await fork.result()).output.text == "Edit. #8 (Be kind. #4 (Research. #2 (bees)))"
        assert model_calls == {"researcher": 3, "writer": 4, "editor": 8}
        assert (effects["slots"], len(effects["fees"])) == ([1, 1, 1], 3)

        fork_steps = await fork.list_steps()
        assert fork_steps[0].arguments["messages"][:2] == request.arguments["messages"][:2]
        assert [step.name for step in fork_steps if step.is_reused] == ["tool book_slot"]
        assert (await system.state("researcher", fork.session, Notes)).lines == ["owls", "bees"]
        assert len((await system.state("writer", fork.session, Chat)).history.messages) == 4
        assert (await run.list_steps(), await run.events()) == (source_steps, source_events)
        assert await system.state("writer", "desk", Chat) == source_chat
        assert (await system.state("researcher", "desk", Notes)).lines == ["owls", "bees", "ants"]
        source = await fork.get_fork_source()
        assert (source.run, source.event, await run.get_fork_source()) == (run.id, request.event, None)

        second_fork = await fork.fork((await fork.events())[0], message=Facts(text="wasps"))
        assert (await second_fork.result()).output.text == "Edit. #10 (Be kind. #5 (wasps))"
        assert (effects["slots"], len(effects["fees"])) == ([1, 1, 1], 3)


def build_pipeline(calls, **options):
    """A turn with a step, an ask, another step and a `once`."""

    class Librarian(Agent):
        @on
        async def find(self, facts: Facts, notes: Notes) -> Draft:
            calls.append("find")
            notes.lines.append(facts.text)
            return Draft(text=f"{facts.text} {len(calls)}")

    class Author(Agent):
        @on
        async def write(self, topic: Topic, notes: Notes, ctx: Context) -> Article:
            async def record_call(name: str, text: str) -> str:
                calls.append(name)
                return text

            notes.lines.append(topic.text)
            notes.attachment = notes.attachment or Blob.from_bytes(topic.text.encode() * 100)
            outline = await ctx.step("outline", record_call, "outline", topic.text)
            draft = await ctx.ask(Facts(text=outline), Draft)
            text = await ctx.step("polish", record_call, "polish", draft.text)
            await ctx.once("mail", record_call, "mail", topic.text)
            return Article(text=text)

    return App("pipeline", Author, Librarian, outputs=[Article], **options)


async def test_fork_at_a_step_reuses_the_earlier_steps_and_asks():
    calls = []
    async with testing.start(build_pipeline(calls)) as system:
        run = await publish_and_wait(system, Topic(text="owls"))
        steps = await run.list_steps()
        calls.clear()
        fork = await run.fork(steps[2].event, step=steps[2].id)
        assert ((await fork.result()).output.text, calls) == ("owls 2", ["polish"])
        assert [(step.name, step.is_reused, step.result) for step in await fork.list_steps()] == [
            ("outline", True, "owls"),
            ("facts", True, {"text": "owls 2"}),
            ("polish", False, "owls 2"),
            ("mail", True, "owls"),
        ]
        assert (await system.state("librarian", fork.session, Notes)).lines == ["owls"]
        calls.clear()
        second_fork = await fork.fork("1", step="facts")
        assert ((await second_fork.result()).output.text, calls) == ("owls 1", ["find", "polish"])


async def test_fork_inside_an_ask_returns_the_reply_as_its_output():
    calls = []
    async with testing.start(build_pipeline(calls)) as system:
        run = await publish_and_wait(system, Topic(text="owls"))
        fork = await run.fork(await find_event(run, "facts"), message=Facts(text="bees"))
        assert ((await fork.result()).output, calls[4:]) == (Draft(text="bees 5"), ["find"])


async def test_new_once_is_blocked_unless_effects_are_allowed():
    calls = []
    async with testing.start(build_pipeline(calls)) as system:
        run = await publish_and_wait(system, Topic(text="owls"))
        fork = await run.fork("1", message=Topic(text="bees"))
        (error,) = (await fork.result(check=False)).errors
        assert (error.reason, "allow_effects=True" in error.detail, calls.count("mail")) == ("effect_blocked", True, 1)
        assert (await fork.list_steps())[-1].status == "failed"
        await (await run.fork("1", allow_effects=True)).result()
        assert calls.count("mail") == 1
        await (await run.fork("1", message=Topic(text="bees"), allow_effects=True)).result()
        assert calls.count("mail") == 2


async def test_once_inside_a_step_with_changed_arguments_is_not_repeated():
    charges = []

    async def charge(cents: int) -> int:
        charges.append(cents)
        return len(charges)

    class Cashier(Agent):
        @on
        async def check_out(self, topic: Topic, ctx: Context) -> Article:
            async def process(text: str) -> str:
                return f"{text} {await ctx.once('charge', charge, 500)}"

            return Article(text=await ctx.step("process", process, topic.text))

    async with testing.start(App("shop", Cashier, outputs=[Article])) as system:
        run = await publish_and_wait(system, Topic(text="owls"))
        fork = await run.fork("1", message=Topic(text="bees"), allow_effects=True)
        assert ((await fork.result()).output.text, charges) == ("bees 1", [500])
        assert [(step.name, step.status, step.is_reused) for step in await fork.list_steps()] == [
            ("process", "done", False),
            ("charge", "done", True),
        ]


async def test_graph_is_forked_at_a_node_with_a_message_of_its_class():
    async def append_mark(draft: Draft) -> Draft:
        return Draft(text=draft.text + "!")

    graph = Graph("marks", Draft)
    graph.add(append_mark, name="first", then="second")
    graph.add(append_mark, name="second", then=END)
    async with testing.start(App("graph", graph, outputs=[Draft])) as system:
        run = await publish_and_wait(system, Draft(text="a"))
        fork = await run.fork((await run.events())[1], message=Draft(text="b"))
        assert ((await run.result()).output.text, (await fork.result()).output.text) == ("a!!", "b!")


async def test_reordered_fan_out_keeps_each_items_key_across_a_restart(tmp_path):
    keys = {}

    class Splitter(Agent):
        @on
        async def split(self, topic: Topic, ctx: Context) -> None:
            for word in topic.text.split():
                ctx.publish(Facts(text=word), delay=60)

    class Sender(Agent):
        @on
        async def send(self, facts: Facts, ctx: Context) -> None:
            keys.setdefault(facts.text, []).append(ctx.key)

    app = App("fan-out", Splitter, Sender)
    async with testing.start(app, journal=tmp_path) as system:
        run = await system.publish(Topic(text="a b c"))
        await system.advance(61)
        await run.fork("1", message=Topic(text="x c a y"))
        await system.settle()
    async with testing.start(app, journal=tmp_path) as system:
        await system.advance(200)
    assert [len(set(keys[word])) for word in "ac"] == [1, 1]
    assert len({keys[word][-1] for word in "xcay"}) == 4


@pytest.mark.parametrize("is_captured", [False, True])
async def test_reworded_and_reordered_fan_out_repeats_no_effect(is_captured):
    payments, mail_keys = [], {}

    async def pay(invoice: str) -> str:
        payments.append(invoice)
        return f"receipt {invoice}"

    class Planner(Agent):
        @on
        async def plan(self, topic: Topic) -> list[Facts]:
            return [Facts(text=line) for line in topic.text.split(", ")]

    class Payer(Agent):
        @on
        async def settle(self, facts: Facts, ctx: Context) -> Article:
            invoice = {"id": facts.text[-4:]}

            async def pay_captured() -> str:
                return await pay(invoice["id"])

            async def send_mail(invoice_id: str) -> None:
                mail_keys.setdefault(invoice_id, set()).add(ctx.key)

            receipt = await (ctx.once("pay", pay_captured) if is_captured else ctx.once("pay", pay, invoice["id"]))
            await ctx.step("mail", send_mail, invoice["id"])
            return Article(text=f"{invoice['id']}: {receipt}")

    async with testing.start(App("invoices", Planner, Payer, outputs=[Article])) as system:
        run = await publish_and_wait(system, Topic(text="Pay 1001, Pay 1002, Pay 1003"))
        for text in ("Settle 1003, Settle 1004, Settle 1001, Settle 1002", None, "Clear 1002, Clear 1001, Clear 1004"):
            run = await run.fork("1", message=text and Topic(text=text), allow_effects=True)
            outputs = [output.text for output in (await run.result()).outputs]
            assert outputs and all(text == f"{text[:4]}: receipt {text[:4]}" for text in outputs)
    assert sorted(payments) == ["1001", "1002", "1003", "1004"]
    assert [len(keys) for keys in mail_keys.values()] == [1, 1, 1, 1]
    assert len(set.union(*mail_keys.values())) == 4


@pytest.mark.parametrize("is_branch_failed", [False, True])
async def test_join_gets_the_inputs_of_the_other_branches(is_branch_failed):
    drafted = []

    class Planner(Agent):
        @on
        async def plan(self, topic: Topic) -> list[Facts]:
            return [Facts(text=word) for word in topic.text.split()]

    class Drafter(Agent):
        @on
        async def draft(self, facts: Facts) -> Draft:
            drafted.append(facts.text)
            assert not (is_branch_failed and facts.text == "b")
            return Draft(text=facts.text.upper())

    class Collector(Agent):
        @on
        async def collect(self, drafts: list[Draft]) -> Article:
            return Article(text=" ".join(draft.text for draft in drafts))

    async with testing.start(App("join", Planner, Drafter, Collector, outputs=[Article])) as system:
        run = await publish_and_wait(system, Topic(text="a b c"))
        fork = await run.fork(await find_event(run, "facts", 1), message=Facts(text="x"))
        assert ((await fork.result()).outputs, drafted[3:]) == ([Article(text="A X C")], ["x"])


async def test_message_to_another_session_is_an_effect():
    class Relay(Agent):
        @on
        async def relay(self, topic: Topic, ctx: Context) -> None:
            ctx.publish(Facts(text=topic.text), session="archive")

        @on
        async def archive(self, facts: Facts, notes: Notes) -> None:
            notes.lines.append(facts.text)

    async with testing.start(App("relay", Relay)) as system:
        run = await publish_and_wait(system, Topic(text="owls"))
        forks = [
            await run.fork("1", allow_effects=True),
            await run.fork("1", message=Topic(text="bees")),
            await run.fork("1", message=Topic(text="ants"), allow_effects=True),
        ]
        results = [await fork.result(check=False) for fork in forks]
        await system.settle()
        assert [[error.reason for error in result.errors] for result in results] == [[], ["effect_blocked"], []]
        assert (await system.state("relay", "archive", Notes)).lines == ["owls", "ants"]


async def test_fork_outlives_its_purged_source_and_is_erased_with_its_session(tmp_path):
    def find_stored_words():
        stored_bytes = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
        return [word for word in (b"migraine", b"patient-7") if word in stored_bytes]

    async with testing.start(build_pipeline([], keep=timedelta(days=1), shards=3), journal=tmp_path) as system:
        await publish_and_wait(system, Topic(text="migraine"), "patient-7")
        run = await publish_and_wait(system, Topic(text="owls"), "patient-7")
        forks = [await run.fork("1", session=f"trial-{index}") for index in range(4)]
        await system.advance(timedelta(hours=20))
        last_fork = await forks[0].fork("1")
        await system.advance(timedelta(hours=10))
        with pytest.raises(NotFound, match="There is no run"):
            await run.fork("1")
        for fork in (*forks, last_fork):
            notes = await system.state("author", fork.session, Notes)
            assert (notes.lines, await notes.attachment.read_bytes()) == (["migraine", "owls"], b"migraine" * 100)
        await system.forget("trial-1")
        assert (await system.state("author", "patient-7", Notes)).lines == ["migraine", "owls"]
        await system.forget("patient-7")
        assert (await system.runs(), await system.list_sessions(), find_stored_words()) == ([], [], [])


@pytest.mark.usefixtures("short_heartbeat_interval")
async def test_fork_and_its_arguments_survive_a_restart_on_redis_until_forget(redis_server):
    calls, text = [], " ".join(map(str, range(3_000)))
    app = build_pipeline(calls, shards=2)
    async with run_app(app, redis_server.url) as system:
        run, _ = [await publish_and_wait(system, Topic(text=topic), "desk") for topic in (text, "bees")]
        fork = await run.fork("1")
        await fork.result()
    async with run_app(app, redis_server.url) as system:
        fork = await (await system.get(fork.id)).fork("1", step="polish")
        await fork.result()
        assert (await fork.list_steps())[0].arguments == {"name": "outline", "text": text}
        assert (await (await system.get(run.id)).list_steps())[0].arguments["text"] == text
        assert ((await system.state("author", fork.session, Notes)).lines, calls.count("mail")) == ([text], 2)
        await system.forget("desk")
        assert (await system.runs(), await system.list_sessions()) == ([], [])


async def test_request_that_is_resent_after_a_lost_response_starts_one_fork(monkeypatch):
    calls, requests, is_committed = [], [], asyncio.Event()

    def record_request(context, timers, request):
        requests.append(request)
        start_fork(context, timers, request)

    def drop_first_response(connection, items):
        fork_calls = {call for call, (request, _) in connection.pending.items() if isinstance(request, StartFork)}
        if not is_committed.is_set() and any(item.call in fork_calls for item in items):
            is_committed.set()
        else:
            on_items(connection, items)

    start_fork, on_items = state_machine.start_fork, _ShardConnection.on_items
    monkeypatch.setattr(state_machine, "start_fork", record_request)
    monkeypatch.setattr(_ShardConnection, "on_items", drop_first_response)
    async with testing.start(build_pipeline(calls)) as system:
        run = await publish_and_wait(system, Topic(text="owls"))
        fork_task = asyncio.create_task(run.fork("1", message=Topic(text="bees"), allow_effects=True))
        await is_committed.wait()
        await system.settle()
        await system.crash("broker")
        await (await fork_task).result()
        assert (len(requests), len(await system.runs()), calls.count("mail")) == (2, 2, 2)


@pytest.mark.parametrize("shard_count", [1, 3])
async def test_repeated_id_starts_one_fork_and_rejects_other_arguments(tmp_path, shard_count):
    calls, options = [], {"event": "1", "message": Topic(text="bees"), "session": "trial", "allow_effects": True}
    app = build_pipeline(calls, shards=shard_count)
    async with testing.start(app, journal=tmp_path) as system:
        run, other_run = [await publish_and_wait(system, Topic(text="owls")) for _ in range(2)]
        forks = await asyncio.gather(*(run.fork(**options, id="retry-7") for _ in range(2)))
        result = await forks[0].result()
    async with testing.start(app, journal=tmp_path) as system:
        run, other_run = await system.get(run.id), await system.get(other_run.id)
        forks.append(fork := await run.fork(**options, id="retry-7"))
        assert {(fork.id, fork.session) for fork in forks} == {("retry-7", "trial")}
        assert (await fork.result()).output == result.output
        for source, changes in [
            (other_run, {}),
            (run, {"message": None}),
            (run, {"session": None}),
            (run, {"step": "polish"}),
            (run, {"allow_effects": False}),
            (run, {"id": run.id, "session": None}),
        ]:
            with pytest.raises(ValueError, match="exists with another"):
                await source.fork(**options | {"id": "retry-7"} | changes)
        assert (len(await system.runs()), calls.count("mail")) == (3, 3)

        forks = (run.fork("1", message=Topic(text=text), id="retry-8") for text in ("ants", "moths"))
        outcomes = await asyncio.gather(*forks, return_exceptions=True)
        assert sorted(type(outcome).__name__ for outcome in outcomes) == ["Run", "RunIdConflict"]


async def test_bad_input_starts_no_run():
    async with testing.start(build_pipeline([])) as system:
        run = await publish_and_wait(system, Topic(text="owls"), "desk")
        other_run = await publish_and_wait(system, Topic(text="bees"))
        for options, error_type, message in [
            ({"event": f"{run.id}/99"}, NotFound, "has no event"),
            ({"event": f"{other_run.id}/1"}, NotFound, "has no event"),
            ({"event": 1}, TypeError, "takes the ids"),
            ({"event": await find_event(run, "article")}, ValueError, "No handler takes"),
            ({"step": "publish"}, NotFound, r"no step 'publish'. Its steps: '2.1' \(outline\)"),
            ({"message": Facts(text="x")}, TypeError, r"type of the forked event \('topic'\), got a Facts"),
            ({"message": {"text": "x"}}, TypeError, "not a message"),
            ({"message": Event(topic="topic", payload={"text": 1})}, InvalidValue, "text"),
            ({"session": "desk"}, ValueError, "'desk' is in use"),
            ({"id": ""}, ValueError, "id must"),
            ({"allow_effects": "no"}, TypeError, "True or False"),
        ]:
            with pytest.raises(error_type, match=message):
                await run.fork(**{"event": "1"} | options)
        assert len(await system.runs()) == 2


async def test_run_of_format_1_is_forked_unless_its_state_is_gone(tmp_path):
    journal = shutil.copytree(FORMAT_1_DIRECTORY, tmp_path / "journal")
    async with testing.start(shop.shop(shop.World()), journal=journal) as system:
        await system.settle()
        with pytest.raises(NotFound, match="The state that keeper had at that point of run 'state' is gone"):
            await (await system.get("state")).fork("1")
        run = await system.get("steps")
        steps = await run.list_steps()
        assert steps[0].status == "done"
        fork = await run.fork("1")
        assert (await fork.result()).outputs == (await run.result()).outputs
        queued_run = await system.get("queued")  # Its turn ran after the upgrade.
        assert (await (await queued_run.fork("1")).result()).output.text == "apple pear plum"
