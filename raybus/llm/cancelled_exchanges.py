"""Checkpoints the exchange of an `llm.run`, and adds it to the `History` if the run is cancelled."""

import json
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, Literal

from pydantic import BaseModel
from pydantic_ai.agent import AbstractAgent
from pydantic_ai.durable_exec import CallToolResult
from pydantic_ai.exceptions import ApprovalRequired, CallDeferred, ModelRetry, ToolFailed
from pydantic_ai.messages import (
    INTERRUPTED_TOOL_RETURN_CONTENT,
    ModelMessage,
    ModelRequest,
    ModelRequestPart,
    ModelResponse,
    TextPart,
    ToolCallPart,
    ToolReturnPart,
    UserContent,
    UserPromptPart,
)

from raybus.actors.agents.context import Context
from raybus.actors.errors import InvalidValue
from raybus.actors.protocol.step_records import FINISHED, StepRecord
from raybus.actors.replica.runtime.checkpoints import FINALIZERS, CancelledProgress, Checkpoint, open_checkpoint
from raybus.actors.serialization import compute_fingerprint, get_codec
from raybus.llm.codec import ResultCodec
from raybus.llm.history import History
from raybus.llm.pydantic_ai_internals import build_return_part, unwrap_tool_call_result
from raybus.llm.request_content import hash_conversation
from raybus.model_calls.change_tracker import CHANGES_FIELD
from raybus.model_calls.interruption_notes import DISCARD_NOTE, UNKNOWN_OUTCOME_CONTENT, WITHHELD_RESULT_CONTENT
from raybus.model_calls.records import find_tool_record

_FINALIZER_NAME = "llm.History"

_EntryKind = Literal["prompt", "message", "result", "once", "hooked_once"]


class _Entry(BaseModel):
    """One entry of a checkpoint. Journals store it.

    - `prompt`: the prompt alone, until Pydantic AI has built the first request.
    - `message`: a request, without the results that earlier entries have, or a response.
    - `result`: a request with the result of one call.
    - `once`: the `once` of `call_id` starts. `hooked_once` if a hook may rewrite the result that its record has.
    """

    kind: _EntryKind
    fragment: History = History()
    call_id: str = ""


class ExchangeRecorder:
    """Appends the messages and tool results of one agent run to `checkpoint`, as they are produced."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self._answered_call_ids: set[str] = set()
        self._is_awaiting_response = False

    async def record_prompt(self, prompt: str | Sequence[UserContent]) -> None:
        """Record the prompt before toolsets connect, which can take seconds."""
        await self._append_message("prompt", ModelRequest([UserPromptPart(prompt)], state="interrupted"))

    async def record_request(self, messages: Sequence[ModelMessage]) -> None:
        """Record the last of the run's `messages`, and the response before it if a hook has rejected that."""
        if self._is_awaiting_response and len(messages) > 1 and isinstance(messages[-2], ModelResponse):
            await self.record_response(messages[-2])
        if isinstance(request := messages[-1], ModelRequest):
            parts = [
                part
                for part in request.parts
                if not (isinstance(part, ToolReturnPart) and part.tool_call_id in self._answered_call_ids)
            ]
            await self._append_message("message", replace(request, parts=parts))
        self._is_awaiting_response = True

    async def record_response(self, response: ModelResponse) -> None:
        self._answered_call_ids.clear()
        self._is_awaiting_response = False
        await self._append_message("message", response)

    async def record_result(self, part: ToolReturnPart, *, has_pending_changes: bool) -> None:
        """`has_pending_changes` means that the call may have published or changed state, which a cancel discards."""
        if part.tool_call_id not in self._answered_call_ids:
            self._answered_call_ids.add(part.tool_call_id)
            part = _add_discard_note(part) if has_pending_changes else part
            await self._append_message("result", ModelRequest([part]))

    async def record_once_start(self, call_id: str, *, has_result_hook: bool) -> None:
        entry = _Entry(kind="hooked_once" if has_result_hook else "once", call_id=call_id)
        await self.checkpoint.append_entry(f"once {call_id}", entry)

    async def _append_message(self, kind: _EntryKind, message: ModelMessage) -> None:
        with suppress(InvalidValue):  # `llm.run` reports it, if the message reaches the history.
            fragment = History()
            fragment.messages = [message]
            call_ids = [getattr(part, "tool_call_id", None) for part in message.parts]
            identity = compute_fingerprint(kind, hash_conversation([message]), call_ids)
            await self.checkpoint.append_entry(identity, _Entry(kind=kind, fragment=fragment))


def _add_discard_note(part: ToolReturnPart) -> ToolReturnPart:
    content = f"{part.content}\n\n{DISCARD_NOTE}" if isinstance(part.content, str) else [part.content, DISCARD_NOTE]
    return replace(part, content=content)


def create_recorder(ctx: Context, history: History) -> ExchangeRecorder | None:
    """Return the recorder for an agent run, or `None` if `history` is not in the turn's state."""
    checkpoint = open_checkpoint(ctx, history, _FINALIZER_NAME)
    return None if checkpoint is None else ExchangeRecorder(checkpoint)


async def add_missing_system_prompt(
    messages: list[ModelMessage], agent: AbstractAgent[Any, Any], run_options: Mapping[str, Any]
) -> None:
    """Complete a first request that was cancelled as a bare prompt: Pydantic AI does so only for an empty history."""
    if messages and isinstance(request := messages[0], ModelRequest) and request.state == "interrupted":
        system_parts = await agent.system_prompt_parts(deps=run_options.get("deps"), model=run_options.get("model"))
        if not any(part.part_kind == "system-prompt" for part in request.parts):
            messages[0] = replace(request, parts=[*system_parts, *request.parts], state="complete")


def extend_history(history: History | None, progress: CancelledProgress) -> History:
    """Append the exchange of a cancelled turn to `history`, with a result for every tool call."""
    history = History() if history is None else history
    entries = list(map(get_codec(_Entry).load, progress.entries))
    if len(entries) > 1 and entries[0].kind == "prompt":
        del entries[0]
    # A history may end with calls that the exchange answers, as one with `deferred_tool_results` does.
    previous = History(entries=history.entries[-1:], files=history.files).messages
    messages = _build_messages(previous, entries, progress.once_records)
    if progress.text.strip() and messages and isinstance(messages[-1], ModelRequest):
        # Anthropic rejects trailing whitespace, and the leading separator belongs to the stream.
        messages.append(ModelResponse([TextPart(progress.text.strip())], state="interrupted"))
    addition = History(files={key: blob for entry in entries for key, blob in entry.fragment.files.items()})
    addition.messages = messages
    history.entries += addition.entries
    history.files |= addition.files
    return history


FINALIZERS[_FINALIZER_NAME] = extend_history


def _build_messages(
    previous: Sequence[ModelMessage], entries: Iterable[_Entry], once_records: list[StepRecord]
) -> list[ModelMessage]:
    messages: list[ModelMessage] = []
    calls = previous[-1].tool_calls if previous and isinstance(previous[-1], ModelResponse) else []
    results: dict[str, ToolReturnPart] = {}
    once_kinds: dict[str, _EntryKind] = {}

    def append_request(request: ModelRequest, other_parts: Sequence[ModelRequestPart]) -> None:
        """Answer `calls` in their order, before `other_parts`."""
        returns = [
            results.get(call.tool_call_id) or _recover_result(call, once_kinds.get(call.tool_call_id), once_records)
            for call in calls
        ]
        if returns or other_parts:
            messages.append(replace(request, parts=[*returns, *other_parts]))

    for entry in entries:
        if entry.kind in ("once", "hooked_once"):
            once_kinds[entry.call_id] = entry.kind
            continue
        (message,) = entry.fragment.messages
        if isinstance(message, ModelResponse):
            append_request(ModelRequest([]), ())
            messages.append(message if message.state == "complete" else replace(message, state="interrupted"))
            calls, results, once_kinds = message.tool_calls, {}, {}
            continue
        results |= {part.tool_call_id: part for part in message.parts if isinstance(part, ToolReturnPart)}
        if entry.kind != "result":
            append_request(message, [part for part in message.parts if not isinstance(part, ToolReturnPart)])
            calls = []
    append_request(ModelRequest([], state="interrupted"), ())
    return messages


def _recover_result(call: ToolCallPart, once_kind: _EntryKind | None, once_records: list[StepRecord]) -> ToolReturnPart:
    """Return the result of a call that the turn did not see finish. A `once` may have finished since."""
    interrupted = replace(build_return_part(INTERRUPTED_TOOL_RETURN_CONTENT, call), outcome="interrupted")
    record = find_tool_record(once_records, call.tool_name, call.tool_call_id)
    if once_kind is None or record is None:
        return interrupted
    if record.status != FINISHED:
        return replace(interrupted, content=UNKNOWN_OUTCOME_CONTENT)
    if once_kind == "hooked_once":
        return replace(interrupted, content=WITHHELD_RESULT_CONTENT)
    payload = json.loads(get_codec(str).load(record.result))
    payload.pop("has_effect", None)
    has_changed_objects = payload.pop(CHANGES_FIELD, None) is not None
    try:
        part = build_return_part(unwrap_tool_call_result(ResultCodec().load(CallToolResult, payload)), call)
    except (ModelRetry, ToolFailed) as error:
        return replace(interrupted, content=error.message, outcome="failed")
    except (ApprovalRequired, CallDeferred):
        return interrupted
    except Exception:  # The record holds another error of the tool.
        return replace(interrupted, content=UNKNOWN_OUTCOME_CONTENT)
    return _add_discard_note(part) if record.outgoing_messages or has_changed_objects else part
