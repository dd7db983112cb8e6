"""`JournalSaver`, and the threads that `run_graph` keeps in a session's state."""

import operator
from typing import Annotated, TypedDict

from langchain_core.messages import RemoveMessage
from langgraph.channels import DeltaChannel
from langgraph.checkpoint.conformance import checkpointer_test, validate
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.graph import MessagesState
from langgraph.types import interrupt
from pydantic import BaseModel

from raybus.integrations.langgraph import Checkpoints, InterruptAnswer, JournalSaver
from tests.apps.basic import Start
from tests.support.graphs import ThreadState, build_sequence, start_graph, wait_for_requests

LONG_TEXT = "The parcel left the depot this morning, and arrives tomorrow. " * 16


def count_messages(state):
    return {"messages": [("ai", str(len(state["messages"])))]}


async def run_turns(system, count, session="user-1"):
    return [(await system.run(Start(), session)).output.text for _ in range(count)]


async def get_checkpoints(system):
    return (await system.state("assistant", "user-1", ThreadState)).checkpoints


async def test_saver_passes_conformance_suite():
    @checkpointer_test(name="JournalSaver")
    async def create_saver():
        yield JournalSaver(Checkpoints())

    results = (await validate(create_saver)).results
    assert {name: result.failures for name, result in results.items() if result.failures} == {}
    passed_names = {name for name, result in results.items() if result.passed}
    assert passed_names == {"put", "put_writes", "get_tuple", "list", "delete_thread", "prune"}


async def test_each_session_has_its_own_thread_which_a_fork_continues_and_a_client_reads():
    graph = build_sequence(count_messages)
    async with start_graph(graph) as system:
        assert await run_turns(system, 2) + await run_turns(system, 1, "user-2") == ["1", "3", "1"]
        run = await system.publish(Start(), "user-1")
        assert (await run.result()).output.text == "5"
        assert (await (await run.fork((await run.events())[0].id)).result()).output.text == "5"
        reader = graph.copy({"checkpointer": JournalSaver(await get_checkpoints(system), "user-1")})
    messages = reader.get_state({"configurable": {"thread_id": "user-1"}}).values["messages"]
    assert [message.text for message in messages[1::2]] == ["1", "3", "5"]


async def test_turn_of_long_thread_encodes_decodes_and_records_only_its_own_messages(monkeypatch):
    byte_counts = []
    for name, get_bytes in (("dumps_typed", lambda _, result: result[1]), ("loads_typed", lambda data, _: data[1])):

        def count_bytes(serde, value, original=getattr(JsonPlusSerializer, name), get_bytes=get_bytes):  # noqa: B008
            byte_counts.append(len(get_bytes(value, result := original(serde, value))))
            return result

        monkeypatch.setattr(JsonPlusSerializer, name, count_bytes)
    inputs = iter([[("user", LONG_TEXT)] * 500, *[[("user", LONG_TEXT)]] * 3])
    graph = build_sequence(build_sequence(count_messages))  # A subgraph takes and returns the whole list.
    async with start_graph(graph, create_input=lambda: {"messages": next(inputs)}) as system:
        await run_turns(system, 3)
        old_items = (await get_checkpoints(system)).items
        byte_counts.clear()
        assert await run_turns(system, 1) == ["506"]
        new_items = (await get_checkpoints(system)).items
    assert sum(byte_counts) < 20 * len(LONG_TEXT)
    assert len(new_items.items() - old_items.items()) == 2


async def test_removed_messages_leave_the_state_and_edits_in_place_survive_a_replay():
    def edit_messages(state):
        messages = state["messages"]
        messages[0].content += "!"
        return {"messages": [*messages, *(RemoveMessage(each.id) for each in messages[1:-1]), ("ai", messages[0].text)]}

    graph = build_sequence(edit_messages)
    async with start_graph(
        graph, fail_first_attempt=True, create_input=lambda: {"messages": [LONG_TEXT * 9]}
    ) as system:
        for count in range(1, 5):
            run = await system.publish(Start(), "user-1")
            await system.advance(5)
            assert (await run.result()).output.text == LONG_TEXT * 9 + "!" * count
        checkpoints = await get_checkpoints(system)
    assert (len(checkpoints.checkpoints), len(checkpoints.items)) == (1, 3)


async def test_forget_erases_the_thread(tmp_path):
    def contains_thread():
        return any(b"msgpack:" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())

    async with start_graph(build_sequence(count_messages), app_options={"journal_directory": tmp_path}) as system:
        await run_turns(system, 2)
        assert contains_thread()
        await system.forget("user-1")
        assert not contains_thread()
        assert await run_turns(system, 1) == ["1"]


async def test_delta_channel_keeps_its_ancestors_back_to_a_snapshot():
    def extend_log(log, writes):
        return [*log, *(entry for write in writes for entry in write)]

    class LogState(MessagesState):
        log: Annotated[list[int], DeltaChannel(extend_log, snapshot_frequency=3)]

    def append_entry(state):
        return {"log": [len(state["log"])], "messages": [("ai", str(state["log"]))]}

    async with start_graph(build_sequence(append_entry, schema=LogState)) as system:
        assert await run_turns(system, 9) == [str(list(range(count))) for count in range(9)]
        assert len((await get_checkpoints(system)).checkpoints) <= 4


async def test_subgraph_with_its_own_thread_survives_an_interrupt_and_a_crash():
    class Notes(TypedDict):
        notes: Annotated[list[str], operator.add]

    subgraph = build_sequence(lambda state: {"notes": ["b"]}, schema=Notes, checkpointer=True)

    async def take_notes(state):
        notes = (await subgraph.ainvoke({"notes": ["a"]}))["notes"]
        interrupt("Go on?")
        return {"messages": [("ai", "".join(notes))]}

    async with start_graph(build_sequence(take_notes, lambda state: interrupt("Sure?"))) as system:
        for expected in ("ab", "abab", "ababab"):
            run = await system.publish(Start(), "user-1")
            for _ in range(2):
                (request,) = await wait_for_requests(system)
                await system.crash("assistant")
                await system.answer(request.id, InterruptAnswer(value=None))
            assert (await run.result()).output.text == expected
            await system.advance(600)


async def test_static_breakpoint_in_subgraph_ends_the_turn_and_the_next_turn_resumes():
    subgraph = build_sequence(count_messages, count_messages, interrupt_before=["node_1"])
    inputs = iter([{"messages": ["Hello."]}, None])
    async with start_graph(build_sequence(subgraph), create_input=lambda: next(inputs)) as system:
        assert await run_turns(system, 2) == ["Hello.", "2"]
        assert len((await get_checkpoints(system)).checkpoints) == 1


async def test_class_that_cannot_be_imported_is_loaded_as_itself():
    class CartOfLocalClass(BaseModel):
        item_count: int = 0

    class CartState(MessagesState):
        cart: CartOfLocalClass

    def add_item(state):
        cart = CartOfLocalClass(item_count=state.get("cart", CartOfLocalClass()).item_count + 1)
        return {"cart": cart, "messages": [("ai", str(cart.item_count))]}

    async with start_graph(build_sequence(add_item, schema=CartState)) as system:
        assert await run_turns(system, 2) == ["1", "2"]
