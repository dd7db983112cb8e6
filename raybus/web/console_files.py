"""Serves the console's static files. They contain no app data, and must load before it can prompt for a token."""

from pathlib import Path

from fastapi import Request, Response
from fastapi.responses import FileResponse

from raybus.actors.errors import NotFound
from raybus.web.backend import get_route_path

_MEDIA_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}
FILES_BY_PATH = {f"/console/{path.name}": path for path in (Path(__file__).parent / "static").iterdir()}
FILES_BY_PATH["/"] = FILES_BY_PATH.pop("/console/index.html")
_CONSOLE_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'",
    "Referrer-Policy": "same-origin",
}


async def serve_file(request: Request) -> Response:
    """Handle `GET /` and `GET /console/{name}`."""
    route_path = get_route_path(request.scope)
    if (file_path := FILES_BY_PATH.get(route_path)) is None:
        raise NotFound(f"The console has no file {route_path!r:.80}.")
    return FileResponse(file_path, headers=_CONSOLE_HEADERS, media_type=_MEDIA_TYPES[file_path.suffix])
