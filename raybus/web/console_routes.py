"""The gateway's operations for the console's inbox, dead letter groups and sessions."""

import asyncio

from fastapi import HTTPException, Response
from typing_extensions import TypedDict

from raybus.actors.errors import InvalidArgument
from raybus.actors.protocol.wire import GetAgentState, ListHumanRequests
from raybus.actors.sharding import get_shard
from raybus.actors.validation import require_key
from raybus.reports import DEFAULT_PAGE_SIZE, schemas
from raybus.reports.dead_letter_groups import DeadLetterGroups, read_dead_letter_groups
from raybus.reports.human_requests import RequestDetails, RequestPage, read_request, read_request_page
from raybus.web.responses import JsonResponse, describe_error_responses
from raybus.web.routes import (
    CallerDependency,
    MaxPayloadBytes,
    PageCursor,
    PageSize,
    PathId,
    QueryKey,
    SystemDependency,
    create_router,
)

router, approver_router = create_router(), create_router()


class SessionSummary(TypedDict):
    """A named session. `updated` is the time of its latest run or change of state."""

    name: str
    updated: str


class SessionPage(TypedDict):
    """In order of name. `next` is the cursor of the following page, if there is one."""

    sessions: list[SessionSummary]
    next: str | None


class AgentState(schemas.PayloadView):
    """The committed state of one agent."""

    agent: str


class SessionStates(TypedDict):
    """The states of the agents that have one in a session."""

    states: list[AgentState]


@approver_router.get("/inbox", response_model=RequestPage)
async def search_requests(
    caller: CallerDependency,
    search: QueryKey = None,
    topic: QueryKey = None,
    session: QueryKey = None,
    cursor: PageCursor = None,
    limit: PageSize = DEFAULT_PAGE_SIZE,
    clip: MaxPayloadBytes = None,
) -> Response:
    """List a page of open human requests. `search` is text in the payload, run id or session, in any case."""
    query = ListHumanRequests(search=search, topic=topic, session=session)
    return JsonResponse(await read_request_page(caller.request_source, query, cursor=cursor, limit=limit, clip=clip))


@approver_router.get("/requests/{id}", response_model=RequestDetails)
async def get_request(caller: CallerDependency, id: PathId) -> Response:
    """Get a human request, and its answer if it has one."""
    return JsonResponse(await read_request(caller.request_source, require_key("id", id)))


@router.get("/dead-letters/groups", response_model=DeadLetterGroups)
async def group_dead_letters(system: SystemDependency) -> Response:
    """Count the unhandled dead letters by agent, reason, topic and exception type."""
    return JsonResponse(await read_dead_letter_groups(system))


@router.get("/sessions")
async def list_sessions(
    system: SystemDependency, prefix: QueryKey = None, cursor: PageCursor = None, limit: PageSize = DEFAULT_PAGE_SIZE
) -> SessionPage:
    """List the named sessions that have state or retained runs."""
    sessions = await system.list_sessions(prefix or "", cursor=cursor, limit=limit + 1)
    return {
        "sessions": [{"name": session.name, "updated": session.updated_at.isoformat()} for session in sessions[:limit]],
        "next": sessions[limit - 1].name if len(sessions) > limit else None,
    }


@router.get("/sessions/{id}", response_model=SessionStates)
async def get_session(system: SystemDependency, id: PathId, clip: MaxPayloadBytes = None) -> Response:
    """Get each agent's committed state in a session."""
    shard, plan = get_shard(require_key("session", id), system.shard_count), await system.get_plan()
    names = [agent.name for agent in plan.agents if any(handler.stateful for handler in agent.handlers)]
    states = await asyncio.gather(*(system.query_shard(shard, GetAgentState(session=id, agent=name)) for name in names))
    views = [
        {"agent": name, **schemas.build_payload_view(state, clip)}
        for name, state in zip(names, states, strict=True)
        if state
    ]
    return JsonResponse({"states": views})


@router.delete("/sessions/{id}", status_code=204, responses=describe_error_responses(409))
async def erase_session(system: SystemDependency, id: PathId, cancel: bool = False) -> None:
    """Erase a session's state, runs and dead letters. Its open runs are cancelled with `cancel`, or else give 409."""
    try:
        await system.forget(id, cancel=cancel)
    except InvalidArgument:
        raise
    except ValueError as error:
        raise HTTPException(409, str(error)) from None
