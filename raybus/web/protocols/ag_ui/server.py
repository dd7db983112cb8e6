"""The route of AG-UI, which streams the events of one run."""

from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing
from http import HTTPStatus
from typing import Any

from ag_ui import core
from ag_ui.encoder import EventEncoder
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from raybus.actors.type_hints import is_subclass
from raybus.model_calls.tool_messages import ToolApproval
from raybus.web.backend import check_query_parameters
from raybus.web.callers import Caller, get_caller
from raybus.web.deferred_stream import DeferredStream
from raybus.web.protocols.ag_ui.client_messages import ClientMessages
from raybus.web.protocols.ag_ui.inputs import apply_input, parse_input
from raybus.web.protocols.ag_ui.transcript import Transcript
from raybus.web.protocols.answers import build_answer_schemas
from raybus.web.protocols.interface import ProtocolServer
from raybus.web.protocols.tasks import InputRequest, KeepAlive, Task, TaskStatus
from raybus.web.responses import convert_error

_MAX_HISTORY_BYTES = 16 * 2**20
"""A client sends the whole thread, of which only the last message is published and must fit in `max_bytes`."""

_encoder = EventEncoder()


def _encode_events(*events: core.BaseEvent) -> bytes:
    return "".join(map(_encoder.encode, events)).encode()


def _build_error_event(status_code: int, detail: str) -> core.RunErrorEvent:
    return core.RunErrorEvent(message=detail, code=HTTPStatus(status_code).name.lower())


def _encode_error(status_code: int, detail: str) -> bytes:
    """Return the last frame of an aborted stream. The official client takes a stream that just ends for a success."""
    return _encode_events(_build_error_event(status_code, detail))


def _build_interrupt(caller: Caller, transcript: Transcript, request: InputRequest) -> core.Interrupt:
    schemas = build_answer_schemas(request)
    interrupt = core.Interrupt(
        id=request.id,
        reason="input_required",
        message=request.text,
        # The `$ref`s of a schema are relative to its root, so several cannot be nested in an `anyOf`.
        response_schema=next(iter(schemas.values())) if len(schemas) == 1 else None,
        expires_at=request.expires_at,
        metadata={"topic": request.topic, "payload": request.payload, "answers": schemas},
    )
    if is_subclass(caller.backend.get_message_type(request.topic), ToolApproval):
        interrupt.reason, interrupt.tool_call_id = "tool_call", transcript.get_client_call_id(request.payload["id"])
        interrupt.message = f"Approve the call of {request.payload['name']}?"
    return interrupt


def _build_last_event(
    caller: Caller, run_input: core.RunAgentInput, transcript: Transcript, status: TaskStatus
) -> core.BaseEvent:
    if status.state == "failed":
        return core.RunErrorEvent(message=status.note or "", code="run_failed")
    fields: dict[str, Any] = {"outcome": core.RunFinishedCancelledOutcome()}
    if status.result is None:
        interrupts = [_build_interrupt(caller, transcript, request) for request in status.requests]
        fields = {"outcome": core.RunFinishedInterruptOutcome(interrupts=interrupts)}
    elif status.state == "completed":
        fields = {"outcome": core.RunFinishedSuccessOutcome(), "result": status.result.view["output"]}
    return core.RunFinishedEvent(thread_id=run_input.thread_id, run_id=run_input.run_id, **fields)


async def _iter_task_frames(
    caller: Caller, run_input: core.RunAgentInput, tasks: Sequence[Task]
) -> AsyncGenerator[bytes]:
    """Yield the frames of `tasks`, until one of them requires input or the last one ends."""
    messages = ClientMessages(run_input.messages)
    for task in tasks:
        transcript = Transcript(messages, task.id)
        async with aclosing(task.follow()) as updates:
            async for update in updates:
                if isinstance(update, KeepAlive):
                    yield b":\n\n"
                elif not isinstance(update, TaskStatus):
                    if frames := _encode_events(*transcript.write_update(update)):
                        yield frames
                elif update.state != "working":
                    yield _encode_events(*transcript.finish())
                    if update.result is None or task is tasks[-1]:
                        yield _encode_events(_build_last_event(caller, run_input, transcript, update))
                        return
                elif update.note:
                    yield _encode_events(core.CustomEvent(name="raybus.waiting", value=update.note))


async def _iter_frames(request: Request, run_input: core.RunAgentInput, tasks: Sequence[Task]) -> AsyncGenerator[bytes]:
    yield _encode_events(
        core.RunStartedEvent(
            thread_id=run_input.thread_id, run_id=run_input.run_id, protocol_version=core.PROTOCOL_VERSION
        )
    )
    try:
        async with aclosing(_iter_task_frames(get_caller(request), run_input, tasks)) as frames:
            async for frame in frames:
                yield frame
    except Exception as error:
        http_error = convert_error(request, error)
        yield _encode_events(_build_error_event(http_error.status_code, http_error.detail))


class AgUiServer(ProtocolServer):
    """Serves a chat, in which each user message starts a run."""

    def build_routes(self) -> list[Route]:
        return [Route("/ag-ui", self._run_agent, methods=["POST"])]

    def build_error_response(self, status_code: int, detail: str, headers: Mapping[str, str] | None) -> Response:
        body = _build_error_event(status_code, detail).model_dump_json(by_alias=True)
        return Response(body, status_code, headers, "application/json")

    async def _run_agent(self, request: Request) -> Response:
        caller = get_caller(request)
        try:
            check_query_parameters(request, ("if_busy",))
            if_busy = request.query_params.get("if_busy", "queue")
            run_input = parse_input(await caller.backend.read_body(request, _MAX_HISTORY_BYTES))
            tasks = await apply_input(caller, self.message_types, run_input, if_busy)
        except Exception as error:
            http_error = convert_error(request, error)
            return self.build_error_response(http_error.status_code, http_error.detail, http_error.headers)
        return DeferredStream(_iter_frames(request, run_input, tasks), {"X-Accel-Buffering": "no"}, _encode_error)
