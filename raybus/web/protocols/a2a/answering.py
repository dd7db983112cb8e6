"""Applies a message that has a `taskId`, which answers a request of that task.

A2A has no field that names the request, and a client may send a message again. So each answer is stored with an
idempotency key that identifies its sender, its content and its message. A repeat with a new `messageId` cannot be told
from an equal answer to the next request, so such an answer needs `metadata.requestId`.
"""

import json
from collections.abc import Iterable
from hashlib import blake2b

from a2a import types
from a2a.utils import errors

from raybus.actors.errors import AlreadyAnswered, InvalidValue
from raybus.web.callers import Caller
from raybus.web.protocols.a2a.parts import get_metadata, read_content
from raybus.web.protocols.answers import parse_answer
from raybus.web.protocols.tasks import InputRequest, Task


def compute_digest(value: object) -> str:
    """Return a hash of the JSON `value`, as 24 hexadecimal digits."""
    return blake2b(json.dumps(value, sort_keys=True).encode(), digest_size=12).hexdigest()


def _check_unnamed_answer(other_keys: Iterable[str], sender_prefix: str, content_prefix: str) -> None:
    """Raise `InvalidValue` unless the sender has answered each other request of the task, and with other content."""
    if not all(key.startswith(sender_prefix) and not key.startswith(content_prefix) for key in other_keys):
        raise InvalidValue(
            "The task has had another request, for which this answer may be meant. "
            "Name the open one, which GetTask returns, in message.metadata.requestId."
        )


def _select_request(requests: list[InputRequest], request_id: object) -> InputRequest:
    candidates = [request for request in requests if request_id in (None, request.id)]
    if not candidates:
        raise AlreadyAnswered(f"The task has no open request {request_id!r:.80}. GetTask returns the open ones.")
    if len(candidates) > 1:
        raise InvalidValue(f"The task has {len(candidates):,} open requests. Name one in message.metadata.requestId.")
    return candidates[0]


async def answer_request(caller: Caller, message: types.Message) -> Task:
    """Answer the request that `message` names, or the only open one, and return its task. A repeat has no effect."""
    task = await Task.load(caller, message.task_id)
    if message.context_id not in ("", task.session):
        raise errors.InvalidParamsError(f"contextId must be that of the task, {task.session!r:.80}, or be omitted.")
    content = read_content(message)
    request_id, topic = get_metadata(message, "requestId"), get_metadata(message, "topic")
    sender_prefix = f"a2a:{compute_digest(caller.principal.name)}:"
    content_prefix = f"{sender_prefix}{compute_digest(content)}:"
    key = content_prefix + compute_digest([message.message_id, str(request_id), str(topic)])
    # The keys are read second, so they include that of any answer which has led to one of `requests`.
    requests = await task.list_requests()
    keys_by_request = await task.read_answer_keys()
    if key in keys_by_request.values():
        return task
    if not requests:
        status = await task.get_status()
        if status.is_waiting:
            caller.require_approver()
        raise errors.UnsupportedOperationError(
            f"The task is {status.state} and has no open request. Omit taskId to start another task in its context."
        )
    request = _select_request(requests, request_id)
    if request_id is None:
        keys_by_request.pop(request.id, None)
        _check_unnamed_answer(keys_by_request.values(), sender_prefix, content_prefix)
    answer = parse_answer(request, content, topic)
    await task.answer(request, answer.payload, answer.topic, idempotency_key=key)
    return task
