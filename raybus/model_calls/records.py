"""The step records of model requests and tool calls."""

import json
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from typing import Any

from raybus.actors.agents.context import Context
from raybus.actors.errors import InvalidValue
from raybus.actors.protocol.step_records import StepRecord
from raybus.actors.replica.runtime.operations import Operation, report_step_error
from raybus.actors.serialization import compute_fingerprint

TOOL_MODES = ("step", "once", "repeat")
"""How a tool call is recorded: as a step, as a `once`, or not at all."""


async def run_model_request(
    ctx: Context, request: Operation[Any], run_step: Callable[[Operation[Any]], Awaitable[Any]], keys: list[str]
) -> tuple[str, bool]:
    """Run `request` with `run_step`, and return its record and whether that was replayed. Its keys go to `keys`.

    A request that fails is recorded as None, and a replay continues with the next record. That is the response of a
    fallback or of the framework's own retry if there was one, so a replay does not send the failed request again.
    """
    errors: list[Exception] = []

    async def send_request() -> Any:
        try:
            return await request.function()
        except Exception as error:
            errors.append(error)
            report_step_error(ctx, error)
            return None

    while True:
        step = replace(request, function=send_request, result_type=str | None)
        record = await run_step(step)
        keys.append(step.key)
        if errors:
            raise errors.pop()
        if record is not None:
            return record, step.is_replayed


def find_tool_record(records: Sequence[StepRecord], tool_name: str, call_id: str) -> StepRecord | None:
    """Return the last of `records` that belongs to the call `call_id` of the tool `tool_name`."""
    signature = (f"tool {tool_name}", {"": compute_fingerprint(call_id)})
    return next((record for record in reversed(records) if (record.name, record.variant) == signature), None)


def encode_json(payload: object) -> str:
    """Return `payload` as JSON text, with any lone surrogate escaped."""
    return json.dumps(payload, ensure_ascii=False, separators=(",", ":")).encode(errors="backslashreplace").decode()


def join_surrogate_pairs(text: str, model_name: str | None, location: str) -> str:
    """Join the UTF-16 surrogate pairs that a stream split between chunks. Raises `InvalidValue` on a lone surrogate."""
    try:
        return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16")
    except UnicodeDecodeError:
        raise InvalidValue(
            f"The response of the model {model_name!r} has a lone surrogate in {location}, "
            "which UTF-8 cannot encode. Retry the run to request a new response."
        ) from None
