"""Assigns each HTTP operation to a role. A role's requests are routed only among its own operations."""

from typing import NoReturn

from fastapi import APIRouter, FastAPI
from starlette.types import Receive, Scope, Send

from raybus.web import (
    console_files,
    console_routes,
    deploy_routes,
    inspection_routes,
    jsonrpc,
    openapi,
    operator_routes,
    routes,
)
from raybus.web.principal import Forbidden, Role

_USER_ROUTERS = (routes.user_router, openapi.router)
_APPROVER_ROUTERS = (*_USER_ROUTERS, routes.approver_router, console_routes.approver_router)
_ROUTERS_BY_ROLE: dict[Role, tuple[APIRouter, ...]] = {
    "user": _USER_ROUTERS,
    "approver": _APPROVER_ROUTERS,
    "operator": (
        *_APPROVER_ROUTERS,
        routes.router,
        operator_routes.router,
        deploy_routes.router,
        inspection_routes.router,
        console_routes.router,
    ),
}


async def _deny_request(scope: Scope, receive: Receive, send: Send) -> NoReturn:
    raise Forbidden("Your role has no such operation. /openapi.json lists your operations.")


def add_operations(api: FastAPI, role: Role) -> None:
    """Add the operations of `role` to `api`. Unless it is `operator`, any other path is forbidden."""
    api.add_route("/topics/{topic}", routes.publish_message, ["POST"])
    api.add_route("/rpc", jsonrpc.handle_request, ["POST"])
    for router in _ROUTERS_BY_ROLE[role]:
        api.include_router(router)
    api.add_route("/", console_files.serve_file)
    api.add_route("/console/{name}", console_files.serve_file)
    if role != "operator":
        api.router.default = _deny_request
