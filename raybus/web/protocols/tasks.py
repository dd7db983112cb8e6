"""Presents a run as a task. A `Task` holds no state of its own, so it outlives a restart of the gateway or the app."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Any, Final, Literal, Self

from raybus.actors.errors import AlreadyAnswered
from raybus.actors.messages import Chunk, Event, Gap, Message
from raybus.actors.serialization import dump_untyped, get_codec
from raybus.client.subscriptions import StreamCursor
from raybus.reports.schemas import decode_payload
from raybus.web.caller_run import CallerRun
from raybus.web.callers import Caller
from raybus.web.protocols.message_mapping import format_payload
from raybus.web.run_views import CallerResult

TaskState = Literal["working", "input_required", "completed", "failed", "cancelled"]

KEEP_ALIVE_INTERVAL_SECONDS: Final = 15.0
WAITING_FOR_PERSON_NOTE: Final = "Waiting for a person to answer a request."

_START_CURSOR: Final = StreamCursor()
_STATES_BY_ENDED_STATUS: Final[dict[str, TaskState]] = {
    "done": "completed",
    "degraded": "completed",
    "failed": "failed",
    "cancelled": "cancelled",
}


@dataclass(frozen=True)
class InputRequest:
    """An open request to a person, which the task's caller may answer."""

    id: str
    topic: str
    payload: dict[str, Any]
    answer_types: dict[str, type[Message] | None]
    """The class of each topic that is valid as an answer, or `None` if this process has not imported it."""
    expires_at: str | None

    @property
    def text(self) -> str:
        """The request as one line for a person to read."""
        return f"{self.topic}: {format_payload(self.payload)}"


@dataclass(frozen=True)
class TaskStatus:
    """The state of a task at one moment. Times are in ISO 8601."""

    state: TaskState
    created_at: str
    updated_at: str
    note: str | None = None
    """Why the task has failed, or that it waits for a person other than the caller."""
    is_waiting: bool = False
    """Whether the run is open, and only a person or a timer can continue it."""
    requests: list[InputRequest] = field(default_factory=list)
    """Not empty if and only if the state is `input_required`."""
    result: CallerResult | None = None
    """Set once the task has ended."""


@dataclass(frozen=True, slots=True)
class TextDelta:
    """More text of the stream `stream_id`. Each turn of a run has its own stream, and streams may interleave."""

    stream_id: str
    text: str


@dataclass(frozen=True, slots=True)
class TypedChunk:
    """A message that a turn has streamed, such as a tool call. `payload` is strict JSON."""

    stream_id: str
    topic: str
    payload: dict[str, Any]


@dataclass(frozen=True, slots=True)
class Retraction:
    """Withdraws all earlier text and typed chunks of `stream_id`. What is still valid follows again.

    A reader that has resumed can get one for a stream of which it has nothing.
    """

    stream_id: str


@dataclass(frozen=True, slots=True)
class TaskOutput:
    """An output of the run. `index` is its index in the result's `outputs`, and `payload` is strict JSON."""

    index: int
    topic: str
    payload: dict[str, Any]


@dataclass(frozen=True, slots=True)
class KeepAlive:
    """Nothing has changed for `KEEP_ALIVE_INTERVAL_SECONDS`."""


TaskUpdate = TextDelta | TypedChunk | Retraction | Gap | TaskOutput | TaskStatus | KeepAlive


def _to_strict_json(message: Message | Event) -> tuple[str, dict[str, Any]]:
    if isinstance(message, Event):
        return message.topic, decode_payload(dump_untyped(message.payload))
    return message.__topic__, decode_payload(get_codec(type(message)).dump(message))


def _has_approved_field(message_type: type[Message] | None) -> bool:
    """Return whether `{"approved": false}` is a complete message of `message_type`."""
    fields = message_type.model_fields if message_type else {}
    return (
        "approved" in fields
        and fields["approved"].annotation is bool
        and not any(model_field.is_required() for name, model_field in fields.items() if name != "approved")
    )


class Task:
    """A run of `caller`. Its `id` and `session` are the run's, and methods raise `NotFound` once that is deleted."""

    def __init__(self, caller: Caller, run: CallerRun) -> None:
        self.id, self.session = run.id, run.session
        self.cursor = _START_CURSOR
        """The position that `follow` has reached, from which a later request can resume."""
        self._caller = caller
        self._run = run

    @classmethod
    async def load(cls, caller: Caller, task_id: str) -> Self:
        """Return the caller's task `task_id`. Raises the same `NotFound` for another's task as for an absent one."""
        return cls(caller, await caller.get_run(task_id))

    async def get_status(self) -> TaskStatus:
        """Return the current status.

        The state is `input_required` only once the rest of the run has stopped, so that requests which are made
        together appear together, and after all that was streamed before them.
        """
        summary = await self._run.get_summary()
        created_at = summary["started"]
        if summary["status"] in _STATES_BY_ENDED_STATUS:
            result = await self._run.result()
            state = _STATES_BY_ENDED_STATUS[result.status]
            return TaskStatus(state, created_at, summary["ended"] or created_at, result.error, result=result)
        if summary["status"] != "waiting":
            return TaskStatus("working", created_at, created_at)
        if not self._caller.can_answer:
            note = WAITING_FOR_PERSON_NOTE if await self._run.has_requests() else None
            return TaskStatus("working", created_at, created_at, note, is_waiting=True)
        requests, updated_at = await self._read_requests()
        state = "input_required" if requests else "working"
        return TaskStatus(state, created_at, updated_at or created_at, is_waiting=True, requests=requests)

    async def _read_requests(self) -> tuple[list[InputRequest], str | None]:
        """Return the open requests, and the time of the newest."""
        views, get_message_type = await self._run.list_requests(), self._caller.backend.get_message_type
        requests = [
            InputRequest(
                view["id"],
                view["topic"],
                view["payload"],
                {topic: get_message_type(topic) for topic in view["answers"]},
                view["expires"],
            )
            for view in views
        ]
        return requests, views[-1]["time"] if views else None

    async def list_requests(self) -> list[InputRequest]:
        """Return the open requests that the caller may answer, oldest first, also while the task is working."""
        return (await self._read_requests())[0]

    async def read_answer_keys(self) -> dict[str, str]:
        """Return the idempotency key of the answer to each request, by id. It is empty if there is no answer."""
        return await self._run.read_answer_keys()

    async def answer(
        self,
        request: InputRequest,
        payload: dict[str, Any],
        topic: str | None = None,
        *,
        idempotency_key: str | None = None,
    ) -> None:
        """Answer `request` with the fields in `payload`. `topic` is required if it has several `answer_types`.

        Raises `AlreadyAnswered` if it has closed. After any other error it is still open.
        """
        await self._caller.answer(request.id, payload, topic, idempotency_key=idempotency_key)

    async def decline(self, request: InputRequest) -> None:
        """Answer `request` with `approved=False`. If no answer type has that form, cancel the task instead.

        Raises `AlreadyAnswered` if the request has closed.
        """
        for topic, message_type in request.answer_types.items():
            if _has_approved_field(message_type):
                return await self.answer(request, {"approved": False}, topic)
        if all(open_request.id != request.id for open_request in await self.list_requests()):
            raise AlreadyAnswered(f"The request {request.id!r} has been answered, has expired or was withdrawn.")
        await self.cancel()

    async def cancel(self) -> None:
        """Cancel the run, unless it has ended."""
        await self._run.cancel()

    async def follow(self, after: StreamCursor = _START_CURSOR) -> AsyncGenerator[TaskUpdate]:
        """Yield the updates that follow `after`, an earlier value of `cursor`, in order.

        A `TaskStatus` is yielded when the run starts or stops waiting, when its requests change, and last when it has
        ended. Outputs are journaled; text and typed chunks are a preview that a restart of the app discards.
        """
        self.cursor = after
        while True:  # An operator can retry the run between the end of its stream and the reading of its status.
            converter = _StreamConverter(self.cursor)
            async with aclosing(self._follow_stream(converter)) as updates:
                async for update in updates:
                    yield update
            if (status := await self.get_status()).result is not None:
                break
        for index, output in enumerate(status.result.outputs[converter.output_count :], converter.output_count):
            yield TaskOutput(index, output["topic"], output["payload"])
        yield status

    async def _follow_stream(self, converter: "_StreamConverter") -> AsyncGenerator[TaskUpdate]:
        previous_cursor, waiting_status = _START_CURSOR, None
        # The items before `self.cursor` are read too, because they determine the attempts and the output indexes.
        items = self._run.stream_from(_START_CURSOR, KEEP_ALIVE_INTERVAL_SECONDS, outputs_only=True)
        async with aclosing(items):
            async for cursor, item in items:
                if item is None and cursor == previous_cursor:  # The run has started to wait, or the stream is idle.
                    self.cursor = self.cursor._replace(event_id=max(self.cursor.event_id, cursor.event_id))
                    status = await self.get_status()
                    if status.result is None:
                        previous_status, waiting_status = waiting_status, status if status.is_waiting else None
                        yield KeepAlive() if waiting_status == previous_status else status
                elif item is not None and (updates := converter.convert_item(cursor, item)):
                    if waiting_status is not None:
                        yield TaskStatus("working", waiting_status.created_at, waiting_status.updated_at)
                        waiting_status = None
                    self.cursor = cursor
                    for update in updates:
                        yield update
                previous_cursor = cursor


class _StreamConverter:
    """Converts the items of a run's stream, from its start, to the updates that follow the cursor `after`."""

    def __init__(self, after: StreamCursor) -> None:
        self._after = after
        self._attempts_by_stream: dict[str, tuple[int, int]] = {}
        """The broker's epoch and the turn's attempt of each stream's last chunk."""
        self.output_count = 0

    def convert_item(self, cursor: StreamCursor, item: Event | Chunk | Gap) -> list[TaskUpdate]:
        if isinstance(item, Event):
            self.output_count += 1
            is_new = cursor.event_id > self._after.event_id
            return [TaskOutput(self.output_count - 1, *_to_strict_json(item))] if is_new else []
        updates: list[TaskUpdate] = [item] if isinstance(item, Gap) else self._convert_chunk(item, cursor.epoch)
        return updates if cursor.epoch != self._after.epoch or cursor.chunk_number > self._after.chunk_number else []

    def _convert_chunk(self, chunk: Chunk, epoch: int) -> list[TaskUpdate]:
        stream_id, attempt, updates = f"{chunk.event}/{chunk.agent}", (epoch, chunk.attempt), list[TaskUpdate]()
        # A reader that resumes may hold an earlier attempt that the broker no longer has.
        first_attempt = (self._after.epoch, 1) if self._after.chunk_number else attempt
        if attempt != self._attempts_by_stream.get(stream_id, first_attempt):
            updates.append(Retraction(stream_id))
        self._attempts_by_stream[stream_id] = attempt
        if chunk.data is not None:
            updates.append(TypedChunk(stream_id, *_to_strict_json(chunk.data)))
        elif chunk.text:
            updates.append(TextDelta(stream_id, chunk.text))
        return updates
