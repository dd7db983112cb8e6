"""Checkpoints the exchange of a `run_agent`, and adds it to the `History` if the run is cancelled."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from pydantic import BaseModel

from raybus.actors.agents.context import Context
from raybus.actors.protocol.step_records import FINISHED, StepRecord
from raybus.actors.replica.runtime.checkpoints import FINALIZERS, CancelledProgress, Checkpoint, open_checkpoint
from raybus.actors.serialization import compute_fingerprint, get_codec
from raybus.integrations.openai_agents.history import History
from raybus.model_calls.change_tracker import CHANGES_FIELD
from raybus.model_calls.interruption_notes import DISCARD_NOTE, UNKNOWN_OUTCOME_CONTENT, WITHHELD_RESULT_CONTENT
from raybus.model_calls.records import encode_json, find_tool_record

_FINALIZER_NAME = "openai_agents.History"
_NOT_STARTED_CONTENT = "The call has no result, since the conversation was interrupted."

_EntryKind = Literal["items", "result", "start", "guarded_start"]


class _Entry(BaseModel):
    """One entry of a checkpoint. Journals store it.

    - `items`: the input, or a response.
    - `result`: the item that answers one call.
    - `start`: the function of the call `call_id` starts. `guarded_start` if a guardrail may withhold its output.
    """

    kind: _EntryKind
    items: list[str] = []
    call_id: str = ""


class ExchangeRecorder:
    """Appends the items of the top-level agent run to `checkpoint`, as they are produced."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self._last_items: Sequence[Any] = ()

    async def record_items(self, items: Sequence[object]) -> None:
        self._last_items = items
        await self._append_entry(_Entry(kind="items", items=list(map(encode_json, items))))

    async def record_start(self, call_id: str, *, has_output_guardrail: bool) -> None:
        await self._append_entry(_Entry(kind="guarded_start" if has_output_guardrail else "start", call_id=call_id))

    async def record_result(self, call_id: str, item: Mapping[str, Any], *, has_pending_changes: bool = False) -> None:
        """`has_pending_changes` means that the call may have published or changed state, which a cancel discards."""
        if has_pending_changes:
            item = {**item, "output": _add_discard_note(item["output"])}
        await self._append_entry(_Entry(kind="result", items=[encode_json(item)], call_id=call_id))

    async def record_handoff(self, tool_name: str, output: str) -> None:
        """Answer the last response's first call of `tool_name`, which is the one that the SDK follows."""
        calls = (item for item in self._last_items if item.get("type") == "function_call" and item["name"] == tool_name)
        if (call := next(calls, None)) is not None:
            await self.record_result(call["call_id"], build_result_item(call["call_id"], output))

    async def _append_entry(self, entry: _Entry) -> None:
        await self.checkpoint.append_entry(compute_fingerprint(entry), entry)


def create_recorder(ctx: Context, history: History) -> ExchangeRecorder | None:
    """Return the recorder for an agent run, or `None` if `history` is not in the turn's state."""
    checkpoint = open_checkpoint(ctx, history, _FINALIZER_NAME)
    return None if checkpoint is None else ExchangeRecorder(checkpoint)


def extend_history(history: History | None, progress: CancelledProgress) -> History:
    """Append the exchange of a cancelled turn to `history`, with a result for every call."""
    history = History() if history is None else history
    groups: list[tuple[_Entry, dict[str, _Entry]]] = []
    for entry in map(get_codec(_Entry).load, progress.entries):
        if entry.kind == "items":
            groups.append((entry, {}))
        else:
            groups[-1][1][entry.call_id] = entry
    for index, (entry, call_entries) in enumerate(groups):
        history.entries += entry.items
        # The calls in the input, which is the first group, have their results there.
        for item in map(json.loads, entry.items if index else ()):
            call_entry = call_entries.get(item.get("call_id") or item.get("id"))
            if call_entry is not None and call_entry.kind == "result":
                history.entries += call_entry.items
            elif item.get("type") == "function_call":
                output = _recover_output(item, call_entry, progress.once_records)
                history.entries.append(encode_json(build_result_item(item["call_id"], output)))
            elif item.get("type") == "mcp_approval_request":
                history.entries.append(encode_json(build_approval_item(item["id"], is_approved=False)))
    if text := progress.text.strip():
        history.entries.append(encode_json({"role": "assistant", "content": text}))
    return history


FINALIZERS[_FINALIZER_NAME] = extend_history


def build_result_item(call_id: str, output: object) -> dict[str, Any]:
    """Return the item that answers the function call `call_id`."""
    return {"type": "function_call_output", "call_id": call_id, "output": output}


def build_approval_item(request_id: str, *, is_approved: bool) -> dict[str, Any]:
    """Return the item that answers a hosted MCP tool's request for approval."""
    return {"type": "mcp_approval_response", "approval_request_id": request_id, "approve": is_approved}


def _recover_output(call: Mapping[str, Any], start: _Entry | None, once_records: list[StepRecord]) -> object:
    """Return the output of a call that the turn did not see finish. A `once` may have finished since."""
    if start is None:
        return _NOT_STARTED_CONTENT
    record = find_tool_record(once_records, call["name"], call["call_id"])
    if record is None or record.status != FINISHED:
        return UNKNOWN_OUTCOME_CONTENT
    fields = json.loads(get_codec(str).load(record.result))
    is_readable = start.kind == "start" and isinstance(fields["result"], str)
    output = fields["result"] if is_readable else WITHHELD_RESULT_CONTENT
    return _add_discard_note(output) if record.outgoing_messages or CHANGES_FIELD in fields else output


def _add_discard_note(output: str | list[object]) -> str | list[object]:
    if isinstance(output, str):
        return f"{output}\n\n{DISCARD_NOTE}"
    return [*output, {"type": "input_text", "text": DISCARD_NOTE}]
