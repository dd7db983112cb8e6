"""The routes of A2A: the agent card, and the JSON-RPC endpoint."""

from collections.abc import Mapping, Sequence
from typing import cast

from a2a.server.context import ServerCallContext
from a2a.server.jsonrpc_models import JSONParseError
from a2a.server.request_handlers.response_helpers import build_error_response
from a2a.server.routes import create_agent_card_routes, create_jsonrpc_routes
from a2a.server.routes.common import DefaultServerCallContextBuilder
from a2a.utils.constants import AGENT_CARD_WELL_KNOWN_PATH
from a2a.utils.errors import InternalError, InvalidRequestError
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from raybus.actors.errors import InvalidValue, TooLarge
from raybus.actors.messages import Message
from raybus.client.validation import parse_document
from raybus.web.callers import get_caller
from raybus.web.protocols.a2a.card import build_card
from raybus.web.protocols.a2a.handler import JournalRequestHandler
from raybus.web.protocols.interface import ProtocolServer
from raybus.web.protocols.request_body import replay_body
from raybus.web.responses import JsonResponse

RPC_PATH = "/a2a"

_MAX_VALUE_COUNT = 50_000
"""The SDK converts each JSON value of a request to protobuf and back in Python, which blocks the event loop."""


def _check_value_count(document: object) -> None:
    """Raise `TooLarge` if the arrays and objects of `document` have more than `_MAX_VALUE_COUNT` values in total."""
    pending, value_count = [document], 0
    while pending:
        if isinstance(value := pending.pop(), dict | list):
            if (value_count := value_count + len(value)) > _MAX_VALUE_COUNT:
                raise TooLarge(
                    f"The request has more than {_MAX_VALUE_COUNT:,} JSON values, the maximum for A2A. "
                    "Send the message to POST /topics/{topic} instead."
                )
            pending += value.values() if isinstance(value, dict) else value


class _ContextBuilder(DefaultServerCallContextBuilder):
    def build(self, request: Request) -> ServerCallContext:
        context = super().build(request)
        context.state["request"] = request
        return context


class A2aServer(ProtocolServer):
    """Serves each message type as a skill of one agent."""

    public_paths = frozenset({AGENT_CARD_WELL_KNOWN_PATH})

    def __init__(self, message_types: Sequence[type[Message]]) -> None:
        super().__init__(message_types)
        handler = JournalRequestHandler(message_types)
        [route] = create_jsonrpc_routes(handler, RPC_PATH, _ContextBuilder(), enable_v0_3_compat=True)
        self._dispatch = route.endpoint

    def build_routes(self) -> list[Route]:
        return [
            Route(AGENT_CARD_WELL_KNOWN_PATH, self._get_card, methods=["GET"]),
            Route(RPC_PATH, self._handle_call, methods=["POST"]),
            # A client that takes the card's URL as its base URL appends a slash.
            Route(f"{RPC_PATH}/", self._handle_call, methods=["POST"]),
        ]

    def build_error_response(self, status_code: int, detail: str, headers: Mapping[str, str] | None) -> Response:
        error = InternalError(detail) if status_code >= 500 else InvalidRequestError(detail)
        return JsonResponse(build_error_response(None, error), status_code, headers)

    async def _get_card(self, request: Request) -> Response:
        url = request.url.replace(path=request.url.path.removesuffix(AGENT_CARD_WELL_KNOWN_PATH) + RPC_PATH, query="")
        if request.headers.get("x-forwarded-proto") == "https":
            url = url.replace(scheme="https")
        card = build_card(self.message_types, str(url), requires_credentials=request.app.state.has_token)
        [route] = create_agent_card_routes(card, cache_control="private, max-age=300")
        return cast(Response, await route.endpoint(request))

    async def _handle_call(self, request: Request) -> Response:
        caller = get_caller(request)
        try:
            # The SDK reads a body of any size, and accepts JSON that it cannot encode in its response.
            _check_value_count(parse_document(body := await caller.backend.read_body(request)))
        except InvalidValue as error:
            return JsonResponse(build_error_response(None, JSONParseError(message=str(error))))
        request.state.http_error = None
        response: Response = await self._dispatch(Request(request.scope, replay_body(body, request.receive)))
        if request.state.http_error is not None:
            response.status_code = request.state.http_error.status_code
            response.headers.update(request.state.http_error.headers or {})
        return response
