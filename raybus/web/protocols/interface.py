"""The interface that each agent protocol implements."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import ClassVar

from starlette.responses import Response
from starlette.routing import Route

from raybus.actors.messages import Message


class ProtocolServer(ABC):
    """Serves `message_types` over one protocol. Its endpoints reach the system only through `get_caller(request)`."""

    public_paths: ClassVar[frozenset[str]] = frozenset()
    """The paths of `build_routes` that require no authentication."""

    def __init__(self, message_types: Sequence[type[Message]]) -> None:
        self.message_types = message_types

    @abstractmethod
    def build_routes(self) -> list[Route]:
        """Return the protocol's routes. Their paths have no parameters."""

    @abstractmethod
    def build_error_response(self, status_code: int, detail: str, headers: Mapping[str, str] | None) -> Response:
        """Return the protocol's form of an HTTP error, which the gateway or one of the routes has raised."""
