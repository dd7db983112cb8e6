"""Converts a task's status and updates to A2A's objects."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from hashlib import blake2b
from typing import Any, Final

from a2a import types

from raybus.reports.schemas import Output
from raybus.web.protocols.a2a.parts import build_data_part, build_payload_part
from raybus.web.protocols.answers import build_answer_schemas
from raybus.web.protocols.tasks import (
    InputRequest,
    Retraction,
    Task,
    TaskOutput,
    TaskState,
    TaskStatus,
    TaskUpdate,
    TextDelta,
)

A2A_STATES: Final[dict[TaskState, types.TaskState]] = {
    "working": types.TaskState.TASK_STATE_WORKING,
    "input_required": types.TaskState.TASK_STATE_INPUT_REQUIRED,
    "completed": types.TaskState.TASK_STATE_COMPLETED,
    "failed": types.TaskState.TASK_STATE_FAILED,
    "cancelled": types.TaskState.TASK_STATE_CANCELED,
}


def _format_output_id(index: int) -> str:
    return f"output-{index}"


def _build_artifact(index: int, topic: str, payload: Mapping[str, Any]) -> types.Artifact:
    return types.Artifact(artifact_id=_format_output_id(index), name=topic, parts=[build_payload_part(payload)])


def _build_request_parts(request: InputRequest) -> list[types.Part]:
    data = {
        "requestId": request.id,
        "topic": request.topic,
        "payload": request.payload,
        "answers": build_answer_schemas(request),
        "expiresAt": request.expires_at,
    }
    return [types.Part(text=request.text), build_data_part(data)]


def _build_status(task: Task, status: TaskStatus) -> types.TaskStatus:
    a2a_status = types.TaskStatus(state=A2A_STATES[status.state], timestamp=datetime.fromisoformat(status.updated_at))
    parts = [types.Part(text=status.note)] if status.note else []
    parts += (part for request in status.requests for part in _build_request_parts(request))
    if parts:
        identity = repr((task.id, status.state, [request.id for request in status.requests]))
        message = types.Message(
            message_id=blake2b(identity.encode(), digest_size=12).hexdigest(),
            task_id=task.id,
            context_id=task.session,
            role=types.Role.ROLE_AGENT,
            parts=parts,
        )
        a2a_status.message.CopyFrom(message)
    return a2a_status


def build_task(task: Task, status: TaskStatus, outputs: Iterable[Output] = ()) -> types.Task:
    """Return `task` with one artifact for each of `outputs`."""
    artifacts = (_build_artifact(index, output["topic"], output["payload"]) for index, output in enumerate(outputs))
    return types.Task(id=task.id, context_id=task.session, status=_build_status(task, status), artifacts=artifacts)


@dataclass
class _Preview:
    """The text that one turn has streamed."""

    artifact_id: str | None = None
    """`None` until the text is sent, and after an output has replaced it."""
    texts: list[str] = field(default_factory=list)


class EventConverter:
    """Converts the updates of `task`, from its start, to the events of an A2A stream.

    Streamed text is appended to the artifact of the next output, which replaces it, so a client that applies the
    events does not have the text twice. The text of a concurrent turn has an artifact of its own.
    """

    def __init__(self, task: Task) -> None:
        self._task = task
        self._previews: dict[str, _Preview] = {}
        self._next_output_id = _format_output_id(0)
        self._next_output_preview: _Preview | None = None

    def convert_update(
        self, update: TaskUpdate
    ) -> Iterator[types.TaskStatusUpdateEvent | types.TaskArtifactUpdateEvent]:
        """Yield the events of `update`. A typed chunk has none."""
        if isinstance(update, TaskStatus):
            status = _build_status(self._task, update)
            yield types.TaskStatusUpdateEvent(task_id=self._task.id, context_id=self._task.session, status=status)
        elif isinstance(update, TextDelta):
            yield self._append_text(update)
        elif isinstance(update, Retraction) and (preview := self._previews.get(update.stream_id)):
            preview.texts.clear()
            if preview.artifact_id is not None:
                yield self._build_preview_event(preview, "", append=False)
        elif isinstance(update, TaskOutput):
            if self._next_output_preview is not None:
                self._next_output_preview.artifact_id = None
            self._next_output_id, self._next_output_preview = _format_output_id(update.index + 1), None
            artifact = _build_artifact(update.index, update.topic, update.payload)
            yield self._build_artifact_event(artifact, last_chunk=True)

    def _append_text(self, delta: TextDelta) -> types.TaskArtifactUpdateEvent:
        preview = self._previews.setdefault(delta.stream_id, _Preview())
        preview.texts.append(delta.text)
        if preview.artifact_id is not None:
            return self._build_preview_event(preview, delta.text, append=True)
        if self._next_output_preview is None:
            preview.artifact_id, self._next_output_preview = self._next_output_id, preview
        else:
            preview.artifact_id = f"preview-{delta.stream_id}"
        return self._build_preview_event(preview, "".join(preview.texts), append=False)

    def _build_preview_event(self, preview: _Preview, text: str, *, append: bool) -> types.TaskArtifactUpdateEvent:
        artifact = types.Artifact(artifact_id=preview.artifact_id, name="preview", parts=[types.Part(text=text)])
        return self._build_artifact_event(artifact, append=append)

    def _build_artifact_event(
        self, artifact: types.Artifact, *, append: bool = False, last_chunk: bool = False
    ) -> types.TaskArtifactUpdateEvent:
        return types.TaskArtifactUpdateEvent(
            task_id=self._task.id,
            context_id=self._task.session,
            artifact=artifact,
            append=append,
            last_chunk=last_chunk,
        )
