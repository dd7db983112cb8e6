"""Handles `tools/call`: starts or resumes a run, streams it as progress, and returns a result, a form or a task."""

import asyncio
import re
from contextlib import aclosing
from typing import Any, Final

import anyio
from mcp import types

from raybus.actors.errors import InvalidArgument, InvalidValue
from raybus.actors.messages import Gap, Message
from raybus.actors.validation import require_key
from raybus.client.subscriptions import StreamCursor
from raybus.web.protocols.mcp.elicitation import apply_responses, build_input_requests
from raybus.web.protocols.mcp.request_context import (
    McpContext,
    get_http_request,
    get_mcp_caller,
    is_modern_request,
    supports_forms,
    supports_tasks,
)
from raybus.web.protocols.mcp.results import build_error_result, build_tool_result
from raybus.web.protocols.mcp.task_methods import build_create_task_result
from raybus.web.protocols.message_mapping import parse_data
from raybus.web.protocols.tasks import (
    WAITING_FOR_PERSON_NOTE,
    KeepAlive,
    Retraction,
    Task,
    TaskStatus,
    TaskUpdate,
    TextDelta,
    TypedChunk,
)

ToolCallResult = types.CallToolResult | types.InputRequiredResult | dict[str, Any]

ABANDONED_TASK_SCOPE_KEY: Final = "raybus.mcp.abandoned_task"
"""In the ASGI scope, the task of a cancelled call that its client has no means to resume."""
TASK_THRESHOLD_SECONDS = 0.5
"""How long a call without a progress token waits for its run, if the client supports tasks."""

_SESSION_META_KEY: Final = "raybus/session"
_RUN_ID_META_KEY: Final = "raybus/runId"
_UPDATE_META_KEY: Final = "raybus/update"
_REQUEST_STATE_PATTERN: Final = re.compile(r"([0-9]{1,20})-([0-9]{1,20})-([0-9]{1,20}):(.+)", re.DOTALL)


def _get_meta_key(context: McpContext, name: str) -> str | None:
    """Return the session name or run id that `_meta` has under `name`. Raises `InvalidArgument` if it is invalid."""
    if (value := (context.meta or {}).get(name)) is None:
        return None
    if not isinstance(value, str):
        raise InvalidArgument(f"_meta[{name!r}] must be a string, got {value!r:.80}.")
    return require_key(f"_meta[{name!r}]", value)


async def call_tool(
    context: McpContext, message_type: type[Message], params: types.CallToolRequestParams
) -> ToolCallResult:
    """Publish `params.arguments` as a `message_type`, or continue the run that `params.request_state` names."""
    caller = get_mcp_caller(context)
    await caller.check_topic(message_type.__topic__)
    if params.request_state is not None:
        return await _resume_call(context, params.request_state, params.input_responses or {})
    if params.input_responses:  # Publishing again would repeat the run's effects.
        raise InvalidArgument("inputResponses requires the requestState of the result that had the inputRequests.")
    run_id = _get_meta_key(context, _RUN_ID_META_KEY)
    session = _get_meta_key(context, _SESSION_META_KEY) or get_http_request(context).query_params.get("session")
    try:
        message = parse_data([message_type], params.arguments or {})
    except InvalidValue as error:
        return build_error_result(str(error))
    with anyio.CancelScope(shield=True):  # A run that has started must be known, so that it can be cancelled.
        task = Task(caller, await caller.publish(message, session=session, run_id=run_id))
    try:
        return await _follow_task(context, task, StreamCursor())
    except asyncio.CancelledError:
        if run_id is None and is_modern_request(context):
            get_http_request(context).scope[ABANDONED_TASK_SCOPE_KEY] = task
        raise


async def _resume_call(context: McpContext, request_state: str, responses: types.InputResponses) -> ToolCallResult:
    # The state needs no signature: it grants no right, since `Task.load` finds only the caller's own runs.
    if (match := _REQUEST_STATE_PATTERN.fullmatch(request_state)) is None:
        raise InvalidArgument(f"requestState must be the one in the last result, got {request_state!r:.80}.")
    caller = get_mcp_caller(context)
    task = await Task.load(caller, require_key("requestState", match[4]))
    if await apply_responses(caller, task, responses):
        return build_error_result(f"The form was dismissed. The run {task.id!r} still waits for a person's answer.")
    return await _follow_task(context, task, StreamCursor(*map(int, match.groups()[:3])))


async def _follow_task(context: McpContext, task: Task, after: StreamCursor) -> ToolCallResult:
    """Report the progress of `task` until it ends, needs the client's answer, or continues as an MCP task."""
    reporter, can_poll = _ProgressReporter(context, task), supports_tasks(context)
    with anyio.move_on_after(TASK_THRESHOLD_SECONDS if can_poll and reporter.token is None else None):
        async with aclosing(task.follow(after)) as updates:
            async for update in updates:
                if isinstance(update, TaskStatus) and update.result is not None:
                    return build_tool_result(update.result)
                if can_poll and (
                    isinstance(update, KeepAlive) or (isinstance(update, TaskStatus) and update.is_waiting)
                ):
                    break
                if isinstance(update, TaskStatus) and update.requests and supports_forms(context):
                    return types.InputRequiredResult(
                        input_requests=build_input_requests(update.requests),
                        request_state=f"{'-'.join(map(str, task.cursor))}:{task.id}",
                    )
                await reporter.report_update(update)
    status = await task.get_status()
    if status.result is not None:
        return build_tool_result(status.result)
    return build_create_task_result(context, task, status)


class _ProgressReporter:
    """Sends a run's stream as progress notifications. `message` has only streamed text, so that it concatenates."""

    def __init__(self, context: McpContext, task: Task) -> None:
        self.token = (context.meta or {}).get("progress_token")
        self._context = context
        self._task = task
        self._notification_count = 0

    async def report_update(self, update: TaskUpdate) -> None:
        if self.token is None or (details := _describe_update(update)) is None:
            return
        self._notification_count += 1
        params = types.ProgressNotificationParams(
            progress_token=self.token,
            progress=self._notification_count,
            message=update.text if isinstance(update, TextDelta) else None,
            _meta={_RUN_ID_META_KEY: self._task.id, _UPDATE_META_KEY: details},
        )
        await self._context.session.send_notification(
            types.ProgressNotification(params=params), self._context.request_id
        )


def _describe_update(update: TaskUpdate) -> dict[str, Any] | None:
    """Return the `_meta` entry of `update`, or `None` for an output, which the result contains."""
    match update:
        case TextDelta():
            return {"type": "text", "stream": update.stream_id}
        case TypedChunk():
            return {"type": "data", "stream": update.stream_id, "topic": update.topic, "payload": update.payload}
        case Retraction():
            return {"type": "retraction", "stream": update.stream_id}
        case Gap():
            return {"type": "gap"}
        case TaskStatus():
            return {"type": "status", "note": WAITING_FOR_PERSON_NOTE if update.requests else update.note}
        case KeepAlive():  # Progress resets a client's timeout.
            return {"type": "keep_alive"}
    return None
