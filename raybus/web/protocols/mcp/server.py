"""The `/mcp` endpoint. It keeps no MCP session, so any gateway can serve any request."""

from collections.abc import Mapping, Sequence
from importlib.metadata import version
from typing import Any

from mcp import MCPError, types
from mcp.server.lowlevel import Server
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from raybus.actors.messages import Message
from raybus.actors.validation import require_key, suggest_closest
from raybus.web.backend import check_query_parameters
from raybus.web.callers import get_caller
from raybus.web.protocols.interface import ProtocolServer
from raybus.web.protocols.mcp.elicitation import build_object_schema
from raybus.web.protocols.mcp.request_context import McpContext, build_error_data, convert_errors, get_mcp_caller
from raybus.web.protocols.mcp.task_methods import add_task_methods
from raybus.web.protocols.mcp.tool_calls import ABANDONED_TASK_SCOPE_KEY, ToolCallResult, call_tool
from raybus.web.protocols.message_mapping import get_description
from raybus.web.protocols.request_body import replay_body
from raybus.web.responses import JsonResponse


class McpServer(ProtocolServer):
    """Serves each message type as a tool that is named after its topic. The object is the route's ASGI app."""

    def __init__(self, message_types: Sequence[type[Message]]) -> None:
        super().__init__(message_types)
        self._types_by_topic = {message_type.__topic__: message_type for message_type in message_types}
        self._schemas_by_topic = {topic: build_object_schema(cls) for topic, cls in self._types_by_topic.items()}
        self._server: Server[Any] = Server(
            "raybus",
            version=version("raybus"),
            get_tool_input_schema=self._schemas_by_topic.get,
            on_list_tools=convert_errors(self._list_tools),
        )
        self._server.add_request_handler("tools/call", types.CallToolRequestParams, convert_errors(self._call_tool))
        add_task_methods(self._server)

    def build_routes(self) -> list[Route]:
        return [Route("/mcp", self, methods=["POST"], name="mcp")]

    def build_error_response(self, status_code: int, detail: str, headers: Mapping[str, str] | None) -> Response:
        error = build_error_data(status_code, detail).model_dump()
        return JsonResponse({"jsonrpc": "2.0", "id": None, "error": error}, status_code, headers)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, caller = Request(scope, receive), get_caller(scope)
        check_query_parameters(request, ("session",))
        if "session" in request.query_params:
            require_key("session", request.query_params["session"])
        body = await caller.backend.read_body(request)
        # With one manager for each request, a gateway that is mounted without its lifespan works too.
        manager = StreamableHTTPSessionManager(self._server, stateless=True, max_request_body_size=len(body) + 1)
        async with manager.run():
            await manager.handle_request(scope, replay_body(body, receive), send)
        # Only a client that closes its request gets here with a task. A gateway that stops cancels this coroutine.
        if (abandoned_task := scope.get(ABANDONED_TASK_SCOPE_KEY)) is not None:
            await abandoned_task.cancel()

    async def _list_topics(self, context: McpContext) -> list[str]:
        caller = get_mcp_caller(context)
        return [topic for topic in self._types_by_topic if await caller.can_publish(topic)]

    async def _list_tools(self, context: McpContext, _: object) -> types.ListToolsResult:
        tools = [
            types.Tool(
                name=topic,
                description=get_description(self._types_by_topic[topic]),
                input_schema=self._schemas_by_topic[topic],
            )
            for topic in await self._list_topics(context)
        ]
        return types.ListToolsResult(tools=tools)

    async def _call_tool(self, context: McpContext, params: types.CallToolRequestParams) -> ToolCallResult:
        topics = await self._list_topics(context)
        if params.name not in topics:
            hint = suggest_closest(params.name, topics) or " tools/list has the tools that you may call."
            raise MCPError(types.INVALID_PARAMS, f"Unknown tool {params.name!r:.80}.{hint}")
        return await call_tool(context, self._types_by_topic[params.name], params)
