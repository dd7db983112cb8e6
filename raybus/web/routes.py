"""The gateway's operations. A route's function name is its OpenAPI operation id, and its docstring the description."""

import asyncio
from typing import Annotated, Any, Literal
from urllib.parse import quote

from fastapi import APIRouter, Depends, Header, HTTPException, Path, Query, Request, Response
from pydantic import AfterValidator, AwareDatetime
from typing_extensions import TypedDict

from raybus import reports
from raybus.actors.protocol.dead_letter_selection import DeadLetterFilter
from raybus.actors.protocol.run_status import RunStatus
from raybus.actors.validation import MAX_KEY_LENGTH
from raybus.client.system import System
from raybus.client.validation import parse_fields, resolve_pattern
from raybus.reports import DEFAULT_PAGE_SIZE, schemas
from raybus.reports.usage import iter_usage_rows
from raybus.web.backend import MAX_WAIT_SECONDS, SubmitOptions, check_query_parameters, get_backend
from raybus.web.caller_run import CallerRun
from raybus.web.callers import Caller, get_caller
from raybus.web.principal import Principal
from raybus.web.prometheus import build_metrics_response
from raybus.web.responses import JsonResponse, describe_error_responses
from raybus.web.run_views import CallerResult, OwnRunPage, OwnRunReport, OwnRunResult
from raybus.web.sse import build_stream_response

SLASH_PLACEHOLDER = "\0"
"""Replaces a percent-encoded slash while a path is routed. An id cannot contain NUL."""
_MAX_PAGE_SIZE = 1_000
_HEALTH_TIMEOUT_SECONDS = 5


class Accepted(TypedDict):
    """A run that is durable and may still be open."""

    id: str
    session: str


class Health(TypedDict):
    """The response of a successful health check."""

    status: Literal["ok"]


async def _get_system(request: Request) -> System:
    return get_caller(request).system


async def _get_caller(request: Request) -> Caller:
    return get_caller(request)


async def _reject_unknown_parameters(request: Request) -> None:
    """Reject undeclared query parameters, except on a GET that declares none: probes and scrapers add their own."""
    declared_names = [parameter.name for parameter in request.scope["route"].dependant.query_params]
    if declared_names or request.method == "POST":
        check_query_parameters(request, declared_names)


SystemDependency = Annotated[System, Depends(_get_system)]
CallerDependency = Annotated[Caller, Depends(_get_caller)]
PathId = Annotated[str, Path(min_length=1), AfterValidator(lambda id: id.replace(SLASH_PLACEHOLDER, "/"))]
QueryKey = Annotated[str | None, Query(min_length=1, max_length=MAX_KEY_LENGTH)]
PageSize = Annotated[int, Query(ge=1, le=_MAX_PAGE_SIZE)]
PageCursor = Annotated[str | None, Query(description="The `next` value of the previous page.")]
TopicPattern = Annotated[str | None, Query(description="A pattern for the topic of the failed message.")]
ErrorType = Annotated[
    str | None,
    Query(max_length=MAX_KEY_LENGTH, description="The exception's name. Empty selects failures without one."),
]
MaxPayloadBytes = Annotated[int | None, Query(ge=0, description="Truncate each payload to this many bytes.")]


def create_router() -> APIRouter:
    """Return a router whose operations reject unknown parameters, and declare the common error responses."""
    responses = describe_error_responses(401, 403, 404, 422, 503)
    return APIRouter(dependencies=[Depends(_reject_unknown_parameters)], responses=responses)


router, approver_router, user_router = create_router(), create_router(), create_router()
"""By the least role that may call their operations. `router` is for operators."""


def build_run_response(request: Request, run: CallerResult | CallerRun) -> Response:
    """Return 200 with the result of an ended run, or 202 with the location of an open one."""
    if isinstance(run, CallerResult):
        return JsonResponse(run.view)
    location = f"{quote(request.scope.get('root_path', ''))}/runs/{quote(run.id, safe='')}"
    return JsonResponse({"id": run.id, "session": run.session}, 202, {"Location": location})


async def publish_message(request: Request) -> Response:
    """Handle `POST /topics/{topic}`.

    This is the hot path, so it parses its own parameters. The `openapi` module describes it once per topic.
    """
    caller, topic, options = get_caller(request), request.path_params["topic"], SubmitOptions(request, 0)
    await caller.check_topic(topic)
    message = caller.backend.parse_message(topic, await caller.backend.read_body(request))
    run = await caller.publish_and_wait(
        message,
        session=options.session,
        run_id=options.run_id,
        timeout=options.wait_seconds,
        tenant=options.tenant,
        priority=options.priority,
        if_busy=options.if_busy,
    )
    return build_run_response(request, run)


@user_router.get("/me", response_model=Principal)
async def get_principal(caller: CallerDependency) -> Response:
    """Get the caller's name, role, tenant and topics."""
    return JsonResponse(caller.principal)


@user_router.get("/runs", response_model=OwnRunPage)
async def list_runs(
    caller: CallerDependency,
    status: RunStatus | None = None,
    session: QueryKey = None,
    topic: QueryKey = None,
    id: QueryKey = None,
    search: QueryKey = None,
    cursor: PageCursor = None,
    limit: PageSize = DEFAULT_PAGE_SIZE,
) -> Response:
    """List the runs that match the filters, newest first. `search` is text in the id, session or topic."""
    return JsonResponse(
        await caller.list_runs(
            status=status, session=session, topic=topic, id=id, search=search, cursor=cursor, limit=limit
        )
    )


@user_router.get("/runs/{id}", response_model=schemas.RunReport | OwnRunReport)
async def get_run(caller: CallerDependency, id: PathId, clip: MaxPayloadBytes = None) -> Response:
    """Get a run's current status and outputs, and for an operator its causal tree and what it waits for."""
    return JsonResponse(await caller.read_run_report(id, clip=clip))


@user_router.get(
    "/runs/{id}/result", response_model=schemas.RunResultView | OwnRunResult, responses={202: {"model": Accepted}}
)
async def get_result(
    request: Request, caller: CallerDependency, id: PathId, wait: Annotated[float, Query(ge=0, le=MAX_WAIT_SECONDS)] = 0
) -> Response:
    """Get a run's result, or status 202 if the run is still open after `wait` seconds."""
    run = await caller.get_run(id)
    is_open = await run.status() in ("running", "waiting")
    try:
        async with asyncio.timeout(wait if is_open else None):
            return build_run_response(request, await run.result())
    except TimeoutError:
        return build_run_response(request, run)


@user_router.get(
    "/runs/{id}/events",
    response_class=Response,
    responses={
        200: {"content": {"text/event-stream": {}}},
        204: {"description": "The client has already received the `end` event."},
    },
)
async def follow_run(
    caller: CallerDependency, id: PathId, last_event_id: Annotated[str | None, Header()] = None
) -> Response:
    """Stream a run as server-sent events named `event`, `chunk` and `gap`, followed by one `end`."""
    return await build_stream_response(caller, id, last_event_id)


@user_router.post("/runs/{id}/cancel", status_code=204)
async def cancel_run(caller: CallerDependency, id: PathId) -> None:
    """Cancel a run's turns, timers and human requests. This has no effect on a run that has ended."""
    run = await caller.get_run(id)
    await run.cancel()


@router.post("/runs/{id}/retry", status_code=204, responses=describe_error_responses(409))
async def retry_run(system: SystemDependency, id: PathId) -> None:
    """Reopen a run at its unhandled dead letters."""
    run = await system.get(id)
    await run.retry()


@router.get("/dead-letters", response_model=schemas.DeadLetterPage)
async def list_dead_letters(
    system: SystemDependency,
    handled: bool = False,
    agent: QueryKey = None,
    reason: QueryKey = None,
    topic: TopicPattern = None,
    error_type: ErrorType = None,
    cursor: PageCursor = None,
    limit: PageSize = DEFAULT_PAGE_SIZE,
    clip: MaxPayloadBytes = None,
) -> Response:
    """List unhandled dead letters, newest first. With `handled`, include the handled ones."""
    pattern = None if topic is None else resolve_pattern(topic)
    cause = DeadLetterFilter(agent=agent, reason=reason, topic=pattern, error_type=error_type)
    return JsonResponse(
        await reports.dead_letters(system, handled=handled, cause=cause, cursor=cursor, limit=limit, clip=clip)
    )


@approver_router.get("/requests", response_model=list[schemas.Request])
async def list_requests(
    caller: CallerDependency,
    topic: QueryKey = None,
    session: QueryKey = None,
    run: QueryKey = None,
    limit: PageSize = DEFAULT_PAGE_SIZE,
    clip: MaxPayloadBytes = None,
) -> Response:
    """List open human requests, oldest first."""
    return JsonResponse(
        await reports.requests(caller.request_source, topic=topic, session=session, run=run, limit=limit, clip=clip)
    )


@approver_router.post(
    "/requests/{id:path}/answer",
    status_code=204,
    responses=describe_error_responses(409, 413),
    openapi_extra={"requestBody": {"required": True, "content": {"application/json": {"schema": {"type": "object"}}}}},
)
async def answer_request(
    request: Request, caller: CallerDependency, id: PathId, topic: QueryKey = None, by: QueryKey = None
) -> None:
    """Answer a human request with the message in the body. `topic` is required if the request accepts several.

    `by` names who answers. It is stored unverified, unless `authenticate` has named the caller.
    """
    await caller.answer(id, parse_fields(await get_backend(request).read_body(request)), topic, by=by)


@router.get("/usage", response_model=schemas.UsagePage)
async def list_usage(
    system: SystemDependency,
    tenant: QueryKey = None,
    since: Annotated[AwareDatetime | None, Query(description="Exclude the usage before this time.")] = None,
    cursor: PageCursor = None,
    limit: PageSize = DEFAULT_PAGE_SIZE,
) -> Response:
    """List requests, tokens and cost by tenant and model."""
    return JsonResponse(await reports.list_usage(system, tenant=tenant, since=since, cursor=cursor, limit=limit))


@router.get("/status", response_model=schemas.AppStatus)
async def get_status(system: SystemDependency) -> Response:
    """Get the wiring, the mailboxes, the supervisor tree and the latest restarts."""
    return JsonResponse(await reports.status(system))


@user_router.get("/health", response_model=Health, openapi_extra={"security": []})
async def check_health(request: Request) -> Any:
    """Return status 200 if every broker responds. This operation requires no token."""
    try:
        async with asyncio.timeout(_HEALTH_TIMEOUT_SECONDS):
            await get_backend(request).system.get_shard_stats()
    except TimeoutError:
        detail = f"A broker did not respond within {_HEALTH_TIMEOUT_SECONDS}s. See the broker log."
        raise HTTPException(503, detail) from None
    return {"status": "ok"}


@router.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
async def get_metrics(request: Request, system: SystemDependency) -> Response:
    """Get the app's metrics in the Prometheus text format."""
    rows = iter_usage_rows(system.query_shard, system.shard_count, tenant=None, since=0)
    usage = await get_backend(request).usage_labels.group_rows(rows)
    return build_metrics_response(await reports.status(system), usage)
