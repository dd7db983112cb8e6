"""The agent protocols that a gateway can serve: MCP, A2A and AG-UI. Each requires the extra of its name."""

from collections.abc import Iterable, Mapping
from importlib import import_module
from typing import cast

from starlette.responses import Response
from starlette.routing import Route

from raybus.actors.messages import Message
from raybus.actors.text import format_install_hint
from raybus.actors.type_hints import is_subclass
from raybus.web.protocols.interface import ProtocolServer

ServedTypes = type[Message] | Iterable[type[Message]] | None
"""The message types that one protocol serves."""

_SERVER_CLASS_NAMES = {"mcp": "McpServer", "a2a": "A2aServer", "ag_ui": "AgUiServer"}
"""The `ProtocolServer` of each protocol, in the module of this package that has the protocol's name."""


def _validate_message_types(protocol: str, served_types: ServedTypes) -> list[type[Message]]:
    if served_types is None:
        return []
    is_collection = isinstance(served_types, Iterable) and not isinstance(served_types, str | type | Message)
    message_types = list(cast(Iterable[object], served_types)) if is_collection else [served_types]
    for message_type in message_types:
        if not is_subclass(message_type, Message) or message_type is Message:
            raise TypeError(f"{protocol}= takes a Message subclass or a list of them, got {message_type!r:.80}.")
    return list(dict.fromkeys(cast(list[type[Message]], message_types)))


def _import_server_class(protocol: str) -> type[ProtocolServer]:
    try:
        module = import_module(f"{__name__}.{protocol}")
    except ModuleNotFoundError as error:
        extra = protocol.replace("_", "-")
        raise ModuleNotFoundError(
            f"{protocol}= requires the {extra} extra ({error}). {format_install_hint(extra)}", name=error.name
        ) from None
    return cast(type[ProtocolServer], getattr(module, _SERVER_CLASS_NAMES[protocol]))


class Protocols:
    """The protocol servers of one gateway. Each argument is the message type, or types, that its protocol serves.

    Raises `TypeError` if an argument is anything else, and `ModuleNotFoundError` if a used protocol's SDK is missing.
    """

    def __init__(self, *, mcp: ServedTypes = None, a2a: ServedTypes = None, ag_ui: ServedTypes = None) -> None:
        self.routes: list[Route] = []
        """The routes to add to the gateway's own router."""
        self.public_paths: set[str] = set()
        """The paths that require no authentication."""
        self._servers_by_path: dict[str, ProtocolServer] = {}
        for protocol, served_types in (("mcp", mcp), ("a2a", a2a), ("ag_ui", ag_ui)):
            if message_types := _validate_message_types(protocol, served_types):
                self._add_server(_import_server_class(protocol)(message_types))

    def _add_server(self, server: ProtocolServer) -> None:
        routes = server.build_routes()
        self.routes += routes
        self.public_paths |= server.public_paths
        self._servers_by_path.update((route.path, server) for route in routes)

    def build_error_response(
        self, path: str, status: int, detail: str, headers: Mapping[str, str] | None = None
    ) -> Response | None:
        """Return an HTTP error in the form of the protocol that serves `path`, or `None` if no protocol does."""
        server = self._servers_by_path.get(path)
        return None if server is None else server.build_error_response(status, detail, headers)
