"""JSON-RPC 2.0. The method is a topic, the params are a message, and the result is the last output of its run."""

import asyncio
import math
from typing import Any, Final

from fastapi import Request, Response

from raybus.actors.errors import (
    InvalidArgument,
    InvalidValue,
    NotFound,
    Overloaded,
    RaybusError,
    RunIdConflict,
    TooLarge,
)
from raybus.actors.serialization.decimals import encode_exact
from raybus.client.validation import parse_document
from raybus.web.backend import SubmitOptions
from raybus.web.callers import Caller, get_caller
from raybus.web.principal import Forbidden
from raybus.web.responses import JsonResponse
from raybus.web.run_views import CallerResult

DEFAULT_WAIT_SECONDS: Final = 300
MAX_BATCH_SIZE: Final = 1_000

PARSE_ERROR, INVALID_REQUEST, METHOD_NOT_FOUND, INVALID_PARAMS = -32700, -32600, -32601, -32602
RUN_FAILED, WAIT_TIMEOUT, OVERLOADED, RUN_ID_CONFLICT, UNAVAILABLE = -32000, -32001, -32002, -32003, -32004
FORBIDDEN = -32005

_CODES_BY_ERROR_TYPE: dict[type[Exception], int] = {
    NotFound: METHOD_NOT_FOUND,
    Forbidden: FORBIDDEN,
    InvalidArgument: INVALID_PARAMS,
    InvalidValue: INVALID_PARAMS,
    TooLarge: INVALID_PARAMS,
    Overloaded: OVERLOADED,
    RunIdConflict: RUN_ID_CONFLICT,
    RaybusError: UNAVAILABLE,
}
"""The first matching type applies."""


def _build_error(call_id: object, code: int, message: str, **extra_members: object) -> dict[str, Any]:
    return {"jsonrpc": "2.0", "id": call_id, "error": {"code": code, "message": message, **extra_members}}


async def handle_request(request: Request) -> Response:
    """Handle `POST /rpc`, whose body is one call or a batch of calls."""
    caller, options = get_caller(request), SubmitOptions(request, DEFAULT_WAIT_SECONDS)
    try:
        body = parse_document(await caller.backend.read_body(request))
    except InvalidValue as error:
        return JsonResponse(_build_error(None, PARSE_ERROR, str(error)), 400)
    response_body: object
    if not isinstance(body, list):
        response_body = await _handle_call(caller, body, options, options.run_id)
    elif 0 < len(body) <= MAX_BATCH_SIZE:
        pending_calls = (
            _handle_call(caller, call, options, options.run_id and f"{options.run_id}:{index}")
            for index, call in enumerate(body)
        )
        response_body = list(filter(None, await asyncio.gather(*pending_calls)))
    else:
        message = f"A batch must have 1 to {MAX_BATCH_SIZE:,} calls, got {len(body):,}."
        response_body = _build_error(None, INVALID_REQUEST, message)
    return JsonResponse(response_body) if response_body else Response(status_code=204)


def _is_valid_call(call: Any) -> bool:
    if not isinstance(call, dict):
        return False
    call_id = call.get("id")
    return (
        (call_id is None or type(call_id) in (str, int) or (isinstance(call_id, float) and math.isfinite(call_id)))
        and call.get("jsonrpc") == "2.0"
        and isinstance(call.get("method"), str)
        and isinstance(call.get("params", {}), dict | list)
    )


async def _handle_call(caller: Caller, call: Any, options: SubmitOptions, run_id: str | None) -> dict[str, Any] | None:
    """Return the response object of `call`. For a notification, return `None` without waiting for the run."""
    if not _is_valid_call(call):
        example = '{"jsonrpc": "2.0", "id": 1, "method": "<topic>", "params": {...}}'
        return _build_error(None, INVALID_REQUEST, f"A call must have the form {example}.")
    call_id, is_notification = call.get("id"), "id" not in call
    if isinstance(call_id, float):
        call_id = float(call_id)  # The response encoder does not accept a `FloatLiteral`.
    try:
        message = await caller.parse_message(call["method"], encode_exact(call.get("params") or {}))
        timeout = 0 if is_notification else options.wait_seconds
        run = await caller.publish_and_wait(
            message,
            session=options.session,
            run_id=run_id,
            timeout=timeout,
            tenant=options.tenant,
            priority=options.priority,
            if_busy=options.if_busy,
        )
    except tuple(_CODES_BY_ERROR_TYPE) as error:
        code = next(code for error_type, code in _CODES_BY_ERROR_TYPE.items() if isinstance(error, error_type))
        return None if is_notification else _build_error(call_id, code, str(error))
    if is_notification:
        return None
    if not isinstance(run, CallerResult):
        detail = f"The run did not end within wait={timeout:g}s. Get its result from /runs/{{id}}/result."
        return _build_error(call_id, WAIT_TIMEOUT, detail, data={"id": run.id, "session": run.session})
    result_view = run.view
    if run.status in ("failed", "cancelled"):
        return _build_error(call_id, RUN_FAILED, f"The run ended with status {run.status!r}.", data=result_view)
    return {"jsonrpc": "2.0", "id": call_id, "result": result_view["output"]}
