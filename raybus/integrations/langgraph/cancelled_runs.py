"""Keeps the input and the finished nodes of a cancelled `run_graph`, and adds them to the thread in the next call.

A finalizer has no graph, and so no reducers. It stores the nodes' records in `Checkpoints.cancelled_runs`.
"""

import json
import logging
from itertools import takewhile
from typing import Any

from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.runnables import RunnableConfig
from langgraph.channels import LastValue
from langgraph.pregel import Pregel
from pydantic import BaseModel

from raybus.actors.agents.context import Context
from raybus.actors.protocol.step_records import decode_step_record
from raybus.actors.replica.runtime.checkpoints import FINALIZERS, CancelledProgress, Checkpoint, open_checkpoint
from raybus.actors.serialization import compute_fingerprint, get_codec
from raybus.integrations.langgraph.checkpoints import CancelledRun, Checkpoints
from raybus.integrations.langgraph.references import decode_result
from raybus.integrations.langgraph.run_saver import RunSaver
from raybus.model_calls.interruption_notes import MISSING_RESULT_CONTENT

log = logging.getLogger("raybus")

_FINALIZER_NAME = "langgraph.Checkpoints"


class _Entry(BaseModel):
    """A finished node of the top-level graph. Journals store it."""

    thread: str
    items_hash: str
    order: tuple[int, str, int | str]
    """The superstep and the task's path, by which LangGraph orders writes."""
    step_key: str


class NodeRecorder:
    """Appends the finished nodes of one `run_graph` call to `checkpoint`."""

    def __init__(self, checkpoint: Checkpoint, saver: RunSaver, thread_id: str) -> None:
        self._checkpoint = checkpoint
        self._thread = saver.get_thread(thread_id)
        self._items_hash = saver.hash_item_keys(thread_id)

    async def record_node(self, superstep: int, path: tuple[Any, ...], step_key: str) -> None:
        order = (superstep, path[0], path[1])
        entry = _Entry(thread=self._thread, items_hash=self._items_hash, order=order, step_key=step_key)
        await self._checkpoint.append_entry(compute_fingerprint(step_key), entry)


def create_recorder(ctx: Context, saver: RunSaver, thread_id: str) -> NodeRecorder | None:
    """Return the recorder for a run, or `None` if the store of `saver` is not in the turn's state."""
    checkpoint = open_checkpoint(ctx, saver.store, _FINALIZER_NAME)
    return None if checkpoint is None else NodeRecorder(checkpoint, saver, thread_id)


def store_cancelled_run(store: Checkpoints | None, progress: CancelledProgress) -> Checkpoints:
    """Add the records of a cancelled turn's finished nodes to `store`."""
    store = Checkpoints() if store is None else store
    entries = sorted(map(get_codec(_Entry).load, progress.entries), key=lambda entry: entry.order)
    keys = takewhile(progress.step_records.__contains__, (entry.step_key for entry in entries))
    if records := [get_codec(str).load(decode_step_record(key, progress.step_records[key]).result) for key in keys]:
        run = CancelledRun(thread=entries[0].thread, items_hash=entries[0].items_hash, records=records)
        store.cancelled_runs = [*store.cancelled_runs, run]
    return store


FINALIZERS[_FINALIZER_NAME] = store_cancelled_run


async def restore_cancelled_runs(graph: Pregel[Any, Any, Any, Any], saver: RunSaver, thread_id: str) -> None:
    """Apply the cancelled runs of `thread_id` to its state. Every attempt stores the same items."""
    store, thread = saver.store, saver.get_thread(thread_id)
    runs = [run for run in store.cancelled_runs if run.thread == thread]
    store.cancelled_runs = [run for run in store.cancelled_runs if run.thread != thread]
    names = list(graph.stream_channels_list)
    # A graph without nodes passes its input to the reducers, and runs no edge.
    writer: Pregel[Any, Any, Any, Any] = Pregel(
        nodes={},
        channels=graph.channels,
        input_channels=names,
        output_channels=names,
        stream_channels=names,
        checkpointer=saver,
        auto_validate=False,
    )
    for run in runs:
        try:
            await _restore_run(writer, saver, thread_id, run)
        except Exception:  # A reducer's error would otherwise fail every later turn of the session.
            log.exception("A cancelled run of the thread %r could not be restored in full", thread_id)
        saver.finish_run(thread_id)


async def _restore_run(writer: Pregel[Any, Any, Any, Any], saver: RunSaver, thread_id: str, run: CancelledRun) -> None:
    config: RunnableConfig = {"configurable": {"thread_id": thread_id}}
    # A record refers to stored items by key. If the cancelled turn had edited the thread, only its input is kept.
    records = run.records if run.items_hash == saver.hash_item_keys(thread_id) else run.records[:1]
    writes = []
    for fields in map(json.loads, records):
        for table, key, text in fields["changes"]:
            getattr(saver.store, table)[key] = text
        writes += [write for write in decode_result(saver, fields["data"])[0] if write[0] in writer.input_channels]
    try:
        for name, value in writes:
            await writer.ainvoke({name: value}, config, durability="exit")
    finally:
        values = (await writer.aget_state(config)).values
        for name in dict(writes):
            if results := _build_missing_results(values.get(name)):
                update = [*values[name], *results] if isinstance(writer.channels[name], LastValue) else results
                await writer.ainvoke({name: update}, config, durability="exit")


def _build_missing_results(messages: object) -> list[ToolMessage]:
    """Return a result for each unanswered tool call at the end of `messages`, since providers reject such a call."""
    answered_ids = set()
    for message in reversed(messages) if isinstance(messages, list) else ():
        if not isinstance(message, ToolMessage):
            return [
                ToolMessage(
                    MISSING_RESULT_CONTENT,
                    id=f"{message.id}-{call['id']}",
                    tool_call_id=call["id"],
                    name=call["name"],
                    status="error",
                )
                for call in (message.tool_calls if isinstance(message, AIMessage) else ())
                if call["id"] not in answered_ids
            ]
        answered_ids.add(message.tool_call_id)
    return []
