"""Reads the caller and the client's capabilities from an MCP request, and converts its errors."""

from collections.abc import Awaitable, Callable
from functools import wraps
from typing import Any, Final, TypeVar, cast

from mcp import MCPError, types
from mcp.server.context import ServerRequestContext
from mcp.types.version import MODERN_PROTOCOL_VERSIONS
from starlette.requests import Request

from raybus.web.callers import Caller, get_caller
from raybus.web.responses import convert_error

McpContext = ServerRequestContext[Any, Any]

TASKS_EXTENSION: Final = "io.modelcontextprotocol/tasks"

_ParamsT = TypeVar("_ParamsT")
_ResultT = TypeVar("_ResultT")


def get_http_request(context: McpContext) -> Request:
    """Return the HTTP request that carried the MCP request."""
    return cast(Request, context.request)


def get_mcp_caller(context: McpContext) -> Caller:
    """Return the caller that the gateway has authenticated."""
    return get_caller(get_http_request(context))


def is_modern_request(context: McpContext) -> bool:
    """Return whether the request has protocol version 2026-07-28 or later, and so carries its capabilities."""
    return context.protocol_version in MODERN_PROTOCOL_VERSIONS


def supports_tasks(context: McpContext) -> bool:
    """Return whether the request declares the Tasks extension."""
    return context.session.check_client_capability(types.ClientCapabilities(extensions={TASKS_EXTENSION: {}}))


def supports_forms(context: McpContext) -> bool:
    """Return whether the request declares elicitation in form mode."""
    elicitation = types.ElicitationCapability(form=types.FormElicitationCapability())
    return context.session.check_client_capability(types.ClientCapabilities(elicitation=elicitation))


def build_error_data(status_code: int, detail: str) -> types.ErrorData:
    """Return the JSON-RPC error for an HTTP status. `data.status` tells apart the errors that share a code."""
    if status_code in (404, 409, 413, 422):
        code = types.INVALID_PARAMS
    else:
        code = types.INTERNAL_ERROR if status_code == 429 or status_code >= 500 else types.INVALID_REQUEST
    return types.ErrorData(code=code, message=detail, data={"status": status_code})


def convert_errors(
    handler: Callable[[McpContext, _ParamsT], Awaitable[_ResultT]],
) -> Callable[[McpContext, _ParamsT], Awaitable[_ResultT]]:
    """Return `handler` with each of its exceptions converted to an `MCPError` that the caller may read."""

    @wraps(handler)
    async def handle_request(context: McpContext, params: _ParamsT) -> _ResultT:
        try:
            return await handler(context, params)
        except MCPError:
            raise
        except Exception as error:
            http_error = convert_error(get_http_request(context), error)
            raise MCPError.from_error_data(build_error_data(http_error.status_code, http_error.detail)) from None

    return handle_request
