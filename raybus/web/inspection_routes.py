"""The gateway's operations that inspect a run's steps and states, and fork it."""

from typing import Annotated

import msgspec
from fastapi import Header, Query, Request, Response

from raybus.actors.errors import InvalidArgument
from raybus.actors.validation import require_optional_key
from raybus.client.forks import JsonMessage
from raybus.reports import DEFAULT_PAGE_SIZE, schemas, steps
from raybus.web.backend import get_backend
from raybus.web.caller_run import CallerRun
from raybus.web.callers import get_caller
from raybus.web.responses import JsonResponse, describe_error_responses
from raybus.web.routes import (
    Accepted,
    MaxPayloadBytes,
    PageCursor,
    PageSize,
    PathId,
    QueryKey,
    SystemDependency,
    build_run_response,
    create_router,
)

router = create_router()

_IdempotencyKey = Annotated[
    str | None, Header(alias="Idempotency-Key", description="The fork's id. The same key again returns the same fork.")
]


class _ForkBody(msgspec.Struct, forbid_unknown_fields=True):
    """The arguments of `Run.fork`. `message` stays encoded, so that no number loses digits."""

    event: str
    step: str | None = None
    message: msgspec.Raw = msgspec.Raw(b"null")
    session: str | None = None
    allow_effects: bool = False


_FORK_SCHEMA = {
    "type": "object",
    "properties": {
        "event": {"type": "string", "description": "The `event` of a node of the run's `tree`."},
        "step": {"type": ["string", "null"], "description": "The turn's steps before this one return their records."},
        "message": {"type": ["object", "null"], "description": "Replaces the event's message."},
        "session": {"type": ["string", "null"], "description": "A name for the fork's new session."},
        "allow_effects": {"type": "boolean", "default": False},
    },
    "required": ["event"],
    "additionalProperties": False,
}


@router.get("/runs/{id}/steps", response_model=schemas.StepPage)
async def list_steps(
    system: SystemDependency,
    id: PathId,
    turn: Annotated[int | None, Query(description="The `id` of a node of the run's `tree`.")] = None,
    step: QueryKey = None,
    cursor: PageCursor = None,
    limit: PageSize = DEFAULT_PAGE_SIZE,
    clip: MaxPayloadBytes = None,
) -> Response:
    """List a run's steps, asks, model requests and tool calls in order. A page also ends at 4 MiB."""
    return JsonResponse(
        await steps.read_step_page(system, id, turn=turn, id=step, cursor=cursor, limit=limit, clip=clip)
    )


@router.get("/runs/{id}/turns/{turn}/state", response_model=schemas.TurnState)
async def get_turn_state(system: SystemDependency, id: PathId, turn: int, clip: MaxPayloadBytes = None) -> Response:
    """Get the agent's state before and after a turn, which is a node of the run's `tree` that `has_state`."""
    return JsonResponse(await steps.read_turn_state(system, id, turn, clip))


@router.post(
    "/runs/{id}/fork",
    status_code=202,
    response_model=Accepted,
    responses=describe_error_responses(409, 413),
    openapi_extra={"requestBody": {"required": True, "content": {"application/json": {"schema": _FORK_SCHEMA}}}},
)
async def fork_run(
    request: Request, system: SystemDependency, id: PathId, idempotency_key: _IdempotencyKey = None
) -> Response:
    """Handle an event of a run again in a new run, on the current code and a copy of the state at that point."""
    try:
        body = msgspec.json.decode(await get_backend(request).read_body(request), type=_ForkBody)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InvalidArgument(f'The body must be an object such as {{"event": "RUN/1"}}: {error}.') from None
    message = None if bytes(body.message) == b"null" else JsonMessage(bytes(body.message))
    fork_id, source = require_optional_key("Idempotency-Key", idempotency_key), await system.get(id)
    fork = await source.fork(body.event, body.step, message, body.session, body.allow_effects, id=fork_id)
    return build_run_response(request, CallerRun(get_caller(request).view, system, fork))
