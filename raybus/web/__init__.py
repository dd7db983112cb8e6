"""The HTTP gateway and the console. Requires the `web` extra."""

from raybus.actors.text import format_install_hint

try:
    import fastapi  # noqa: F401
    import prometheus_client  # noqa: F401
    import uvicorn  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"raybus.web requires the web extra ({error}). {format_install_hint('web')}", name=error.name
    ) from None

from raybus.web.asgi import Gateway, gateway
from raybus.web.principal import Principal
from raybus.web.server import PORT, check_address, listen, serve

__all__ = ["PORT", "Gateway", "Principal", "check_address", "gateway", "listen", "serve"]
