"""The gateway's operations for schedules, bulk changes to dead letters, and steps that are in doubt."""

from typing import Annotated, Any

from fastapi import HTTPException, Query, Request, Response
from pydantic import AwareDatetime
from typing_extensions import TypedDict

from raybus.actors.errors import InvalidArgument, InvalidValue, TooLarge
from raybus.client.validation import parse_fields
from raybus.schedules.listing import ScheduleInfo
from raybus.web.backend import get_backend
from raybus.web.responses import JsonResponse, describe_error_responses
from raybus.web.routes import ErrorType, PathId, QueryKey, SystemDependency, TopicPattern, create_router

StartTime = Annotated[AwareDatetime | None, Query(description="Exclude the failures before this time.")]

_RESOLUTION_SCHEMA = {
    "oneOf": [
        {
            "type": "object",
            "properties": {"name": {"type": "string", "minLength": 1}, key: schema},
            "required": ["name", key],
            "additionalProperties": False,
        }
        for key, schema in {"result": {"description": "The step's result."}, "rerun": {"enum": [True]}}.items()
    ]
}

router = create_router()


class DeadLetterCount(TypedDict):
    """The number of dead letters that an operation has changed."""

    count: int


@router.get("/schedules", response_model=list[ScheduleInfo])
async def list_schedules(system: SystemDependency) -> Response:
    """List the schedules, each with its next time and its last run."""
    return JsonResponse(await system.list_schedules())


@router.post("/dead-letters/retry")
async def retry_dead_letters(
    system: SystemDependency,
    run: QueryKey = None,
    agent: QueryKey = None,
    reason: QueryKey = None,
    topic: TopicPattern = None,
    since: StartTime = None,
    error_type: ErrorType = None,
) -> DeadLetterCount:
    """Reopen the ended runs at their unhandled dead letters that match every filter."""
    count = await system.retry_dead_letters(
        run=run, agent=agent, reason=reason, topic=topic, since=since, error_type=error_type
    )
    return {"count": count}


@router.post("/dead-letters/discard")
async def discard_dead_letters(
    system: SystemDependency,
    run: QueryKey = None,
    agent: QueryKey = None,
    reason: QueryKey = None,
    topic: TopicPattern = None,
    since: StartTime = None,
    error_type: ErrorType = None,
) -> DeadLetterCount:
    """Delete the unhandled dead letters that match every filter."""
    count = await system.discard_dead_letters(
        run=run, agent=agent, reason=reason, topic=topic, since=since, error_type=error_type
    )
    return {"count": count}


@router.post(
    "/runs/{id}/resolve-step",
    status_code=204,
    responses=describe_error_responses(409, 413),
    openapi_extra={"requestBody": {"required": True, "content": {"application/json": {"schema": _RESOLUTION_SCHEMA}}}},
)
async def resolve_step(request: Request, system: SystemDependency, id: PathId) -> None:
    """Record that the `once` step `name`, which is in doubt, had `result`, or may `rerun`. Then retry the run."""
    outcome: dict[str, Any] = parse_fields(await get_backend(request).read_body(request))
    name = outcome.pop("name", None)
    if not isinstance(name, str) or len(outcome) != 1 or not ("result" in outcome or outcome.get("rerun") is True):
        raise InvalidArgument('The body must be {"name": STEP, "result": VALUE} or {"name": STEP, "rerun": true}.')
    run = await system.get(id)
    try:
        await run.resolve_step(name, **outcome)
    except (InvalidArgument, InvalidValue, TooLarge):
        raise
    except ValueError as error:  # `name` does not identify exactly one step that is in doubt.
        raise HTTPException(409, str(error)) from None
