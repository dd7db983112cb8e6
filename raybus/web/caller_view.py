"""Decides what a principal sees of names, runs and errors. It does no I/O.

The stored session names and run ids of a user or an approver have the prefix of `raybus.actors.user_keys`, so no name
that a caller supplies can refer to another's data.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from hashlib import blake2b
from typing import cast

from raybus.actors import errors
from raybus.actors.messages import Chunk, Event, Gap
from raybus.actors.protocol.views import make_run_not_found_error
from raybus.actors.topics import ERROR_PREFIX
from raybus.actors.user_keys import add_user_prefix, format_user_prefix, format_user_session, parse_user_session
from raybus.client.results import Result
from raybus.reports import schemas
from raybus.web.principal import Principal
from raybus.web.run_views import CallerResult, OwnRunResult, OwnRunSummary

_USER_RUN_FIELDS = ("topic", "status", "started", "ended", "seconds")
_REDACTED_DETAILS: dict[type[Exception], str] = {
    errors.Overloaded: "The app or the session is busy. Try again shortly.",
    errors.JournalError: "The app is unavailable. Try again shortly, with the same id if the request had one.",
    errors.SystemStopped: "The app is unavailable. Try again shortly, with the same id if the request had one.",
}
"""Replaces the texts that can name agents and files, or quote a handler's exception."""


def redact_error(error: Exception) -> Exception:
    """Return `error`, or one of its type without the text that only an operator may read."""
    detail = next((text for error_type, text in _REDACTED_DETAILS.items() if isinstance(error, error_type)), None)
    return error if detail is None else type(error)(detail)


def omit_failures(outputs: list[schemas.Output]) -> list[schemas.Output]:
    """Leave out each `Failure`, which a wildcard in the app's `outputs` matches and which has a traceback."""
    return [output for output in outputs if not output["topic"].startswith(ERROR_PREFIX)]


class CallerView:
    """Converts between what the journal stores and what `principal` sees. For an operator, both are the same."""

    def __init__(self, principal: Principal) -> None:
        self.principal = principal
        self.is_operator = principal.role == "operator"
        self.can_answer = principal.role != "user"
        self.prefix = "" if self.is_operator else format_user_prefix(principal.name)

    def to_stored_session(self, session: str) -> str:
        """Return the name under which the journal stores the caller's `session`."""
        return session if self.is_operator else format_user_session(self.principal.name, session)

    def to_own_session(self, stored_session: str) -> str | None:
        """Return the caller's name for `stored_session`, or `None` if it is not the caller's."""
        if self.is_operator:
            return stored_session
        user, session = parse_user_session(stored_session) or (None, None)
        return session if user == self.principal.name else None

    def to_stored_run_id(self, run_id: str) -> str:
        """Return the id under which the journal stores the caller's `run_id`."""
        return run_id if self.is_operator else add_user_prefix(self.prefix, "The run id", run_id)

    def to_own_run_id(self, stored_run_id: str) -> str | None:
        """Return the caller's id for `stored_run_id`, or `None` if it is not the caller's."""
        return stored_run_id.removeprefix(self.prefix) if stored_run_id.startswith(self.prefix) else None

    @contextmanager
    def redact_errors(self, run_id: str | None = None) -> Iterator[None]:
        """Replace the errors of the system in the block with those that the caller may read about their `run_id`."""
        try:
            yield
        except Exception as error:
            if self.is_operator:
                raise
            if run_id is not None and isinstance(error, errors.NotFound):
                raise make_run_not_found_error(run_id) from None
            if run_id is not None and isinstance(error, errors.RunIdConflict):
                raise errors.make_id_conflict_error(run_id, "message or session") from None
            raise redact_error(error) from None

    def get_own_keys(self, stored_run_id: str, stored_session: str) -> tuple[str, str]:
        """Return the caller's id and session of a run. Raises `NotFound` unless both are the caller's."""
        run_id, session = self.to_own_run_id(stored_run_id), self.to_own_session(stored_session)
        if run_id is None or session is None:
            raise make_run_not_found_error(run_id or "")
        return run_id, session

    def build_summary(self, summary: schemas.RunSummary) -> OwnRunSummary:
        """Return the fields of `summary` that the caller may see."""
        if self.is_operator:
            return cast(OwnRunSummary, summary)
        run_id, session = self.get_own_keys(summary["id"], summary["session"])
        fields = {name: value for name, value in summary.items() if name in _USER_RUN_FIELDS}
        return cast(OwnRunSummary, {"id": run_id, "session": session, **fields})

    def build_result(self, result: Result) -> CallerResult:
        """Return the parts of `result` that the caller may see."""
        view = result.to_dict()
        if self.is_operator:
            return CallerResult(result.id, result.session, result.status, view)
        run_id, session = self.get_own_keys(result.id, result.session)
        outputs = omit_failures(view["outputs"])
        own_view: OwnRunResult = {
            "id": run_id,
            "session": session,
            "status": result.status,
            "output": outputs[-1]["payload"] if outputs else None,
            "outputs": outputs,
            "errors": [{"reason": error["reason"]} for error in view["errors"]],
        }
        return CallerResult(run_id, session, result.status, own_view)

    def redact_item(self, stored_run_id: str, item: Event | Chunk | Gap | None) -> Event | Chunk | Gap | None:
        """Return what the caller may see of an output, a chunk or a gap in the stream of `stored_run_id`."""
        if self.is_operator:
            return item
        if isinstance(item, Chunk):
            # A reader needs to tell apart the agents that handle one event, but not their names.
            agent_label = blake2b(f"{stored_run_id}/{item.agent}".encode(), digest_size=4).hexdigest()
            return Chunk(item.text, agent_label, item.event.removeprefix(self.prefix), item.attempt, item.data)
        if not isinstance(item, Event):
            return item
        if item.topic.startswith(ERROR_PREFIX):
            return None
        run_id, session = self.get_own_keys(item.run, item.session)
        event_id = item.id.removeprefix(self.prefix)
        return Event(topic=item.topic, payload=item.payload, id=event_id, run=run_id, session=session, time=item.time)
