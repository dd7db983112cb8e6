"""Applies a `RunAgentInput`: answers its interrupts, and publishes its user message.

A user message identifies a raybus run. An AG-UI run is one connection to it, so its `runId` is only echoed.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import cast

from ag_ui import core
from pydantic import TypeAdapter, ValidationError
from pydantic_core import from_json

from raybus.actors.errors import AlreadyAnswered, InvalidValue, NotFound
from raybus.actors.messages import Message
from raybus.actors.protocol.addresses import parse_event_id
from raybus.actors.serialization.bounded_validation import build_fail_fast_validator
from raybus.actors.validation import require_key
from raybus.reports.human_requests import read_request
from raybus.web.callers import Caller
from raybus.web.protocols.answers import Answer, parse_answer, parse_payload
from raybus.web.protocols.message_mapping import parse_data, parse_text
from raybus.web.protocols.tasks import InputRequest, Task

_MAX_REPORTED_ERRORS = 5
_INPUT_VALIDATOR = build_fail_fast_validator(dict(TypeAdapter(core.RunAgentInput).core_schema))


def parse_input(body: bytes) -> core.RunAgentInput:
    """Parse a request's `body`. Raises `InvalidValue`."""
    try:
        # `validate_json` would first build a parse tree, of up to 30 times the size of `body`.
        return cast(core.RunAgentInput, _INPUT_VALIDATOR.validate_python(from_json(body)))
    except ValidationError as error:
        details = error.errors(include_input=False)[:_MAX_REPORTED_ERRORS]
        causes = (f"{'.'.join(map(str, detail['loc'])) or 'body'}: {detail['msg']:.200}" for detail in details)
        raise InvalidValue(f"The body is not a RunAgentInput. {'; '.join(causes)}") from None
    except ValueError as error:
        raise InvalidValue(f"The body is not a RunAgentInput. body: Invalid JSON: {error}") from None


def _format_run_id(session: str, message_id: str) -> str:
    """Return the id of a user message's run. The escaping keeps the ids of different threads apart."""
    return f"{session}:{require_key('The id of a message', message_id).replace('%', '%25').replace(':', '%3A')}"


def _get_text(message: core.UserMessage) -> str:
    if isinstance(message.content, str):
        return message.content
    texts = [part.text for part in message.content if isinstance(part, core.TextPart)]
    if len(texts) < len(message.content):
        raise InvalidValue("This agent takes only text. Remove the other parts of the last user message.")
    return "\n".join(texts)


async def apply_input(
    caller: Caller, message_types: Sequence[type[Message]], run_input: core.RunAgentInput, if_busy: str
) -> list[Task]:
    """Return the tasks to stream, in order: the thread's interrupted one, and that of the last user message.

    An input that is sent again repeats nothing. An invalid one raises before anything is answered or published.
    """
    session = require_key("threadId", run_input.thread_id)
    user_message = next((item for item in reversed(run_input.messages) if isinstance(item, core.UserMessage)), None)
    run_id = None if user_message is None else _format_run_id(session, user_message.id)
    message = None
    if user_message is not None and user_message is run_input.messages[-1]:
        message = parse_text(message_types, _get_text(user_message))
    elif run_id is None and not run_input.resume:
        raise InvalidValue("messages must end with a user message, unless resume answers an interrupt.")

    answers: list[Answer] = []
    declined_requests: list[InputRequest] = []
    if run_input.resume:
        if_busy = "queue"  # A message that comes with answers follows the run that they continue.
        tasks = [await _load_resumed_task(caller, session, run_input.resume)]
        answers, declined_requests = await _parse_entries(caller, tasks[0], run_input.resume)
    else:
        tasks = await _find_interrupted_tasks(caller, session)
    if run_id is not None and not (tasks and tasks[0].id == run_id):
        if message is not None:
            tasks.append(Task(caller, await caller.publish(message, session=session, run_id=run_id, if_busy=if_busy)))
        elif not tasks or (await caller.list_runs(id=run_id))["runs"]:
            tasks.append(await Task.load(caller, run_id))
    for answer in answers:
        await tasks[0].answer(answer.request, answer.payload, answer.topic)
    for request in declined_requests:
        with suppress(AlreadyAnswered):  # Declining an earlier request may have cancelled the task.
            await tasks[0].decline(request)
    return tasks


async def _find_interrupted_tasks(caller: Caller, session: str) -> list[Task]:
    """Return the oldest task with open requests, if any. A new message would otherwise wait behind it unseen."""
    if caller.can_answer:
        for run in reversed((await caller.list_runs(session=session, status="waiting"))["runs"]):
            if await (task := await Task.load(caller, run["id"])).list_requests():
                return [task]
    return []


async def _load_resumed_task(caller: Caller, session: str, entries: Sequence[core.ResumeEntry]) -> Task:
    caller.require_approver()
    interrupt_ids = {entry.interrupt_id for entry in entries}
    stored_run_ids = {(parse_event_id(interrupt_id) or ("",))[0] for interrupt_id in interrupt_ids}
    if len(stored_run_ids) > 1 or len(interrupt_ids) < len(entries):
        raise InvalidValue("resume must answer the interrupts of one run, each once.")
    if run_id := caller.view.to_own_run_id(stored_run_ids.pop()):
        task = await Task.load(caller, run_id)
        if task.session == session:
            return task
    raise NotFound(f"The thread {session!r:.80} has no interrupt {entries[0].interrupt_id!r:.200}.")


async def _parse_entries(
    caller: Caller, task: Task, entries: Sequence[core.ResumeEntry]
) -> tuple[list[Answer], list[InputRequest]]:
    """Return the answers to the requests that are still open, and the open requests that `entries` cancel."""
    open_requests = {request.id: request for request in await task.list_requests()}
    answers, declined_requests = [], []
    for entry in entries:
        request, topic = open_requests.get(entry.interrupt_id), (entry.metadata or {}).get("topic")
        if entry.status == "cancelled":
            declined_requests += [request] if request else []
        elif request is not None:
            answers.append(parse_answer(request, entry.payload, topic))
        elif not await _is_recorded_answer(caller, entry, topic):
            raise AlreadyAnswered(
                f"The interrupt {entry.interrupt_id!r:.200} has another answer, has expired or was withdrawn. "
                'Resume it with the status "cancelled" to continue.'
            )
    return answers, declined_requests


async def _is_recorded_answer(caller: Caller, entry: core.ResumeEntry, topic: object) -> bool:
    """Return whether `entry` repeats the answer of its closed request, as it does after a lost connection."""
    answer = (await read_request(caller.request_source, entry.interrupt_id))["answer"]
    if answer is None or topic not in (None, answer["topic"]):
        return False
    message_type = caller.backend.get_message_type(answer["topic"])
    with suppress(InvalidValue):
        payload = parse_payload(message_type, entry.payload)
        if message_type is None:
            return bool(payload.items() <= answer["payload"].items())
        return parse_data([message_type], payload) == parse_data([message_type], answer["payload"])
    return False
