"""The methods of the Tasks extension, which the SDK does not implement. A task's id is the id of its run."""

from typing import Any, Final, Literal

from mcp import Method, types
from mcp.server.lowlevel import Server
from mcp.server.mcpserver import require_client_extension

from raybus.actors.validation import require_key
from raybus.web.protocols.mcp.elicitation import apply_responses, build_input_requests
from raybus.web.protocols.mcp.request_context import (
    TASKS_EXTENSION,
    McpContext,
    convert_errors,
    get_mcp_caller,
    supports_forms,
)
from raybus.web.protocols.mcp.results import build_tool_result
from raybus.web.protocols.tasks import WAITING_FOR_PERSON_NOTE, Task, TaskStatus

_POLL_INTERVAL_MS: Final = 500
_WAITING_POLL_INTERVAL_MS: Final = 2_000


class _TaskParams(types.RequestParams):
    task_id: str


class _UpdateTaskParams(_TaskParams):
    input_responses: dict[str, Any]
    """Only the response to an open request is validated, since any other is ignored."""


class _TaskResult(types.Result):
    task_id: str
    status: Literal["working", "input_required", "completed", "cancelled"]
    """A run that fails is `completed` with a tool error, since `failed` is reserved for JSON-RPC errors."""
    status_message: str | None = None
    created_at: str
    last_updated_at: str
    ttl_ms: None
    poll_interval_ms: int
    input_requests: types.InputRequests | None = None
    result: types.CallToolResult | None = None


def _build_task_result(context: McpContext, task: Task, status: TaskStatus) -> _TaskResult:
    state, note = status.state, status.note
    if state == "input_required" and not supports_forms(context):
        state, note = "working", WAITING_FOR_PERSON_NOTE
    return _TaskResult(
        task_id=task.id,
        status="completed" if state == "failed" else state,
        status_message=note,
        created_at=status.created_at,
        last_updated_at=status.updated_at,
        ttl_ms=None,
        poll_interval_ms=_WAITING_POLL_INTERVAL_MS if status.is_waiting else _POLL_INTERVAL_MS,
        input_requests=build_input_requests(status.requests) if state == "input_required" else None,
        result=build_tool_result(status.result) if status.result and state != "cancelled" else None,
    )


def build_create_task_result(context: McpContext, task: Task, status: TaskStatus) -> dict[str, Any]:
    """Return the result by which `tools/call` hands over `task`, which has not ended."""
    result = _build_task_result(context, task, status)
    fields = result.model_dump(mode="json", by_alias=True, exclude_none=True, exclude={"input_requests"})
    return {"resultType": "task", **fields, "ttlMs": None}


async def _load_task(context: McpContext, params: _TaskParams) -> Task:
    require_client_extension(context, TASKS_EXTENSION)
    return await Task.load(get_mcp_caller(context), require_key("taskId", params.task_id))


async def _get_task(context: McpContext, params: _TaskParams) -> _TaskResult:
    task = await _load_task(context, params)
    return _build_task_result(context, task, await task.get_status())


async def _update_task(context: McpContext, params: _UpdateTaskParams) -> types.EmptyResult:
    await apply_responses(get_mcp_caller(context), await _load_task(context, params), params.input_responses)
    return types.EmptyResult()


async def _cancel_task(context: McpContext, params: _TaskParams) -> types.EmptyResult:
    await (await _load_task(context, params)).cancel()
    return types.EmptyResult()


def add_task_methods(server: Server[Any]) -> None:
    """Declare the extension on `server`, and add its three methods."""
    server.extensions[TASKS_EXTENSION] = {}
    server.add_method(Method("tasks/get", _TaskParams, _TaskResult, name_param="taskId"), convert_errors(_get_task))
    server.add_method(
        Method("tasks/update", _UpdateTaskParams, types.EmptyResult, name_param="taskId"), convert_errors(_update_task)
    )
    server.add_method(
        Method("tasks/cancel", _TaskParams, types.EmptyResult, name_param="taskId"), convert_errors(_cancel_task)
    )
