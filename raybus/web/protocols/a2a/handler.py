"""Implements A2A's operations on the runs of the request's caller."""

from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import aclosing, contextmanager, suppress
from copy import deepcopy
from typing import NoReturn, cast

from a2a import types
from a2a.server.context import ServerCallContext
from a2a.server.events import Event
from a2a.server.request_handlers.request_handler import RequestHandler
from a2a.utils import errors
from a2a.utils.constants import DEFAULT_LIST_TASKS_PAGE_SIZE
from a2a.utils.proto_utils import validate_proto_required_fields
from a2a.utils.task import validate_history_length, validate_page_size
from starlette.requests import Request

from raybus.actors.errors import NotFound
from raybus.actors.messages import Message
from raybus.actors.validation import require_key
from raybus.web.callers import Caller, get_caller
from raybus.web.protocols.a2a.answering import answer_request, compute_digest
from raybus.web.protocols.a2a.events import EventConverter, build_task
from raybus.web.protocols.a2a.listing import TaskQuery
from raybus.web.protocols.a2a.parts import get_metadata, parse_message, read_content
from raybus.web.protocols.tasks import KeepAlive, Task, TaskStatus, TaskUpdate
from raybus.web.responses import convert_error

_ERROR_TYPES_BY_STATUS_CODE: dict[int, type[errors.A2AError]] = {
    404: errors.TaskNotFoundError,
    409: errors.InvalidParamsError,
    413: errors.InvalidParamsError,
    422: errors.InvalidParamsError,
}


def _get_request(context: ServerCallContext) -> Request:
    return cast(Request, context.state["request"])


def _check_required_fields(params: object) -> None:
    """Skip the content of a message's parts. It has no required field, and the SDK would visit each of its values."""
    if isinstance(params, types.SendMessageRequest):
        params = deepcopy(params)
        for part in params.message.parts:
            part.Clear()
    validate_proto_required_fields(params)


@contextmanager
def _begin_call(params: object, context: ServerCallContext) -> Iterator[Caller]:
    """Check the required fields of `params`, yield the caller, and convert the block's errors to A2A's.

    An error for which A2A has no code, such as `Forbidden` or `Overloaded`, also sets the response's HTTP status.
    """
    _check_required_fields(params)
    request = _get_request(context)
    caller = get_caller(request)
    try:
        yield caller
    except errors.A2AError:
        raise
    except Exception as error:
        http_error = convert_error(request, error)
        if (error_type := _ERROR_TYPES_BY_STATUS_CODE.get(http_error.status_code)) is None:
            request.state.http_error = http_error
            error_type = errors.InvalidRequestError if http_error.status_code == 403 else errors.InternalError
        raise error_type(http_error.detail) from None


def _derive_run_id(caller: Caller, message: types.Message, content: object) -> str:
    """Return an id that a repeat of `message` shares. It covers the content, since some clients reuse a `messageId`."""
    skill = str(get_metadata(message, "skill"))
    return compute_digest([caller.principal.name, message.context_id, message.message_id, skill, content])


def _is_last_update(update: TaskUpdate) -> bool:
    """Return whether the response to a message ends with `update`."""
    return isinstance(update, TaskStatus) and update.state != "working"


async def _read_task(caller: Caller, task: Task, status: TaskStatus | None = None) -> types.Task:
    status = status or await task.get_status()
    outputs = status.result.outputs if status.result else (await caller.read_run_report(task.id))["outputs"]
    return build_task(task, status, outputs)


async def _iter_events(task: Task, *, until_input_required: bool) -> AsyncGenerator[Event]:
    converter = EventConverter(task)
    async with aclosing(task.follow()) as updates:
        async for update in updates:
            for event in converter.convert_update(update):
                yield event
            if until_input_required and _is_last_update(update):
                return


class JournalRequestHandler(RequestHandler):
    """Handles each request from the journal alone, so any gateway of the app can continue any task."""

    def __init__(self, message_types: Sequence[type[Message]]) -> None:
        self._message_types = message_types

    async def _send_message(self, caller: Caller, params: types.SendMessageRequest, request: Request) -> Task:
        """Answer a request of the task that the message names, or else start a task."""
        validate_history_length(params.configuration)
        if params.configuration.HasField("task_push_notification_config"):
            raise errors.PushNotificationNotSupportedError
        if params.message.task_id:
            return await answer_request(caller, params.message)
        content = read_content(params.message)
        message = parse_message(self._message_types, params.message, content)
        key = request.headers.get("idempotency-key")
        run_id = _derive_run_id(caller, params.message, content) if key is None else require_key("Idempotency-Key", key)
        # The state of an anonymous session ends with its run, so a new context is a named session.
        session = require_key("contextId", params.message.context_id or f"a2a-{run_id}")
        try:
            return Task(caller, await caller.publish(message, session=session, run_id=run_id))
        except NotFound as error:  # No agent takes the message type.
            raise errors.UnsupportedOperationError(str(error)) from None

    async def on_message_send(self, params: types.SendMessageRequest, context: ServerCallContext) -> types.Task:
        with _begin_call(params, context) as caller:
            task = await self._send_message(caller, params, request := _get_request(context))
            if not params.configuration.return_immediately:
                async with aclosing(task.follow()) as updates:
                    async for update in updates:
                        if isinstance(update, TaskStatus) and _is_last_update(update):
                            return await _read_task(caller, task, update)
                        if isinstance(update, KeepAlive) and await request.is_disconnected():
                            break
            return await _read_task(caller, task)

    async def on_message_send_stream(
        self, params: types.SendMessageRequest, context: ServerCallContext
    ) -> AsyncGenerator[Event]:
        with _begin_call(params, context) as caller:
            task = await self._send_message(caller, params, _get_request(context))
            # A client stops at a later state, and would miss the artifacts that follow.
            created_at = (await task.get_status()).created_at
            yield build_task(task, TaskStatus("working", created_at, created_at))
            async with aclosing(_iter_events(task, until_input_required=True)) as events:
                async for event in events:
                    yield event

    async def on_subscribe_to_task(
        self, params: types.SubscribeToTaskRequest, context: ServerCallContext
    ) -> AsyncGenerator[Event]:
        with _begin_call(params, context) as caller:
            task = await Task.load(caller, params.id)
            if (status := await task.get_status()).result is not None:
                raise errors.UnsupportedOperationError(f"The task is {status.state}. GetTask returns its artifacts.")
            yield await _read_task(caller, task, status)
            async with aclosing(_iter_events(task, until_input_required=False)) as events:
                async for event in events:
                    yield event

    async def on_get_task(self, params: types.GetTaskRequest, context: ServerCallContext) -> types.Task:
        with _begin_call(params, context) as caller:
            validate_history_length(params)
            return await _read_task(caller, await Task.load(caller, params.id))

    async def on_cancel_task(self, params: types.CancelTaskRequest, context: ServerCallContext) -> types.Task:
        with _begin_call(params, context) as caller:
            task = await Task.load(caller, params.id)
            await task.cancel()
            if (status := await task.get_status()).state in ("completed", "failed"):
                raise errors.TaskNotCancelableError(f"The task has already {status.state}.")
            return await _read_task(caller, task, status)

    async def on_list_tasks(
        self, params: types.ListTasksRequest, context: ServerCallContext
    ) -> types.ListTasksResponse:
        with _begin_call(params, context) as caller:
            validate_history_length(params)
            page_size = params.page_size if params.HasField("page_size") else DEFAULT_LIST_TASKS_PAGE_SIZE
            validate_page_size(page_size)
            query = TaskQuery(caller, [message_type.__topic__ for message_type in self._message_types], params)
            run_ids, cursor = await query.read_page(params.page_token or None, page_size)
            tasks = []
            for run_id in run_ids:
                with suppress(NotFound):  # The run was deleted after it was listed.
                    task = await Task.load(caller, run_id)
                    status = await task.get_status()
                    tasks.append(
                        await _read_task(caller, task, status) if params.include_artifacts else build_task(task, status)
                    )
            tasks.sort(key=lambda task: task.status.timestamp.ToNanoseconds(), reverse=True)
            total_size = await query.count_runs() if cursor or params.page_token else len(tasks)
            return types.ListTasksResponse(
                tasks=tasks, next_page_token=cursor, page_size=page_size, total_size=total_size
            )

    async def on_get_extended_agent_card(self, params: object, context: ServerCallContext) -> NoReturn:
        raise errors.UnsupportedOperationError("This agent has no extended card.")

    async def _reject_push_notifications(self, params: object, context: ServerCallContext) -> NoReturn:
        raise errors.PushNotificationNotSupportedError

    on_create_task_push_notification_config = _reject_push_notifications
    on_get_task_push_notification_config = _reject_push_notifications
    on_list_task_push_notification_configs = _reject_push_notifications
    on_delete_task_push_notification_config = _reject_push_notifications
