"""JSON responses, and the mapping from exceptions to HTTP error responses."""

import logging
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

import msgspec
from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from typing_extensions import TypedDict

from raybus.actors import errors
from raybus.web.caller_view import redact_error
from raybus.web.callers import CALLER_SCOPE_KEY
from raybus.web.principal import Forbidden

SCHEMA_REF_PREFIX = "#/components/schemas/"

_logger = logging.getLogger("raybus")
_encode_json = msgspec.json.Encoder().encode

_STATUS_CODES_BY_ERROR_TYPE: dict[type[Exception], int] = {
    ClientDisconnect: 400,
    Forbidden: 403,
    errors.NotFound: 404,
    errors.AlreadyAnswered: 409,
    errors.NotRetryable: 409,
    errors.RunIdConflict: 409,
    errors.TooLarge: 413,
    errors.InvalidArgument: 422,
    errors.InvalidValue: 422,
    ValidationError: 422,  # An `Event` with an invalid topic.
    errors.WrongAnswerType: 422,
    errors.Overloaded: 429,
    errors.JournalError: 503,
    errors.SystemStopped: 503,
}
HANDLED_ERROR_TYPES = (*_STATUS_CODES_BY_ERROR_TYPE, HTTPException, RequestValidationError)
"""The exceptions that the gateway expects of a route. Any other is a server error, with status 500."""


class ErrorBody(TypedDict):
    """The body of every error response. `detail` gives the cause and how to fix it."""

    detail: str


class JsonResponse(Response):
    """A JSON response that is encoded with msgspec."""

    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        return _encode_json(content)


def build_error_response(status_code: int, detail: str, headers: Mapping[str, str] | None = None) -> Response:
    """Return a response with an `ErrorBody`. Statuses 429 and 503 get `Retry-After` instead of `headers`."""
    return JsonResponse({"detail": detail}, status_code, {"Retry-After": "1"} if status_code in (429, 503) else headers)


def _get_status_code(error: Exception) -> int:
    """Return the HTTP status of an error that the system or a `Caller` has raised. It is 500 for an unexpected one."""
    return next(
        (code for error_type, code in _STATUS_CODES_BY_ERROR_TYPE.items() if isinstance(error, error_type)), 500
    )


def _describe_http_exception(request: Request, error: HTTPException) -> str:
    """Return the detail for `error`. The router's own errors carry only the status phrase, which this replaces."""
    if error.status_code == 404:
        return "No operation has this path. Publish with POST /topics/<topic>; /openapi.json lists every operation."
    if error.status_code == 405 and error.headers:
        return f"This path allows {error.headers['Allow']}, not {request.method}."
    return error.detail


def convert_error(request: Request, error: Exception) -> HTTPException:
    """Return the status, the headers and the text that the caller may read. An unexpected `error` is only logged."""
    if isinstance(error, HTTPException):
        return HTTPException(error.status_code, _describe_http_exception(request, error), error.headers)
    if isinstance(error, RequestValidationError):
        detail = "; ".join(f"{field_error['loc'][-1]}: {field_error['msg']}" for field_error in error.errors())
        return HTTPException(422, detail)
    if (status_code := _get_status_code(error)) == 500:
        _logger.error("The gateway failed to handle a request.", exc_info=error)
        return HTTPException(500, "The request failed. The gateway's log has the cause.")
    caller = request.scope[CALLER_SCOPE_KEY]
    detail = str(error if caller and caller.is_operator else redact_error(error))
    return HTTPException(status_code, detail, {"Retry-After": "1"} if status_code in (429, 503) else None)


def describe_error_responses(*status_codes: int) -> dict[int | str, dict[str, Any]]:
    """Return the OpenAPI response objects for `status_codes`."""
    content = {"application/json": {"schema": {"$ref": SCHEMA_REF_PREFIX + ErrorBody.__name__}}}
    return {str(code): {"description": HTTPStatus(code).phrase, "content": content} for code in status_codes}
