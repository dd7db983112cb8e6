"""Enforces the rights of a caller. Every route and protocol that a user can reach acts through a `Caller`.

A `Caller` takes and returns the caller's own session names and run ids.
"""

from secrets import token_hex
from typing import Any, Final, cast

from starlette.requests import HTTPConnection
from starlette.types import Scope

from raybus import reports
from raybus.actors import errors
from raybus.actors.messages import Event, Message
from raybus.actors.topics import matches_pattern
from raybus.actors.user_keys import format_user_tenant
from raybus.client.results import Result
from raybus.client.system import System
from raybus.client.validation import list_routed_patterns
from raybus.reports import schemas
from raybus.web.backend import Backend, list_accepted_answer_topics, parse_if_busy
from raybus.web.caller_run import CallerRun
from raybus.web.caller_view import CallerView, omit_failures
from raybus.web.principal import Forbidden, Principal
from raybus.web.run_views import CallerResult, OwnRunPage, OwnRunReport

CALLER_SCOPE_KEY: Final = "raybus.caller"

_UNNAMED_OPERATOR = Principal("operator", role="operator")


class Caller:
    """The operations of one principal on the gateway's system. Without `principal`, it is an unnamed operator.

    Methods raise `Forbidden` for what the principal may not do. The text of their errors may be sent to the caller.
    """

    def __init__(self, backend: Backend, principal: Principal | None = None) -> None:
        self.backend = backend
        self.principal = principal or _UNNAMED_OPERATOR
        self.view = CallerView(self.principal)
        self.is_operator, self.can_answer = self.view.is_operator, self.view.can_answer
        self._is_named = principal is not None

    @property
    def system(self) -> System:
        """The unrestricted system, for an operator only."""
        if not self.is_operator:
            raise Forbidden("This operation requires the role 'operator'.")
        return self.backend.system

    @property
    def request_source(self) -> reports.ReportSource:
        """The source from which an approver or an operator reads the human requests of all runs."""
        self.require_approver()
        return self.backend.system

    def require_approver(self) -> None:
        """Raise `Forbidden` unless the caller `can_answer`."""
        if not self.can_answer:
            raise Forbidden("Reading or answering a request requires the role 'approver' or 'operator'.")

    async def can_publish(self, topic: str) -> bool:
        """Return whether the principal has the right to publish on `topic`, whether or not the app takes it."""
        if self.is_operator:
            return True
        with self.view.redact_errors():
            answer_topics = await self.backend.get_answer_topics()
        return topic not in answer_topics and any(matches_pattern(pattern, topic) for pattern in self.principal.topics)

    async def get_topic_types(self, *, publishable: bool) -> dict[str, type[Message] | None]:
        """Return the class of each topic that the caller may publish on and, unless `publishable`, answer with."""
        with self.view.redact_errors():
            plan, topic_types = await self.backend.system.get_plan(), await self.backend.get_topic_types()
        patterns = list_routed_patterns(plan)
        answer_topics = list_accepted_answer_topics(plan) if self.can_answer and not publishable else []
        return {
            topic: message_type
            for topic, message_type in topic_types.items()
            if topic in answer_topics
            or (any(matches_pattern(pattern, topic) for pattern in patterns) and await self.can_publish(topic))
        }

    async def check_topic(self, topic: str) -> None:
        """Raise `Forbidden` if the caller may not publish on `topic`, and `NotFound` if the app does not take it."""
        if not await self.can_publish(topic):
            raise Forbidden(f"You may not publish on the topic {topic!r:.80}. GET /topics lists your topics.")
        try:
            with self.view.redact_errors():
                await self.backend.check_topic(topic)
        except errors.NotFound:
            if self.is_operator:
                raise
            raise errors.NotFound(f"Nothing in the app takes the topic {topic!r:.80}.") from None

    async def parse_message(self, topic: str, body: bytes) -> Message | Event:
        """Check `topic`, and parse the JSON `body` as a message on it. Raises `InvalidValue` if it is not one."""
        await self.check_topic(topic)
        return self.backend.parse_message(topic, body)

    async def publish(
        self, message: Message | Event, *, session: str | None = None, run_id: str | None = None, if_busy: str = "queue"
    ) -> CallerRun:
        """Start a run with `message`, and return it once it is durable.

        `run_id` is an idempotency key. Raises `Overloaded` if a mailbox is full, and what `check_topic` raises.
        """
        run = await self.publish_and_wait(message, session=session, run_id=run_id, if_busy=if_busy, timeout=0)
        return cast(CallerRun, run)

    async def publish_and_wait(
        self,
        message: Message | Event,
        *,
        timeout: float,
        session: str | None = None,
        run_id: str | None = None,
        if_busy: str = "queue",
        tenant: str | None = None,
        priority: int = 0,
    ) -> CallerResult | CallerRun:
        """Like `publish`, but return the result if the run ends within `timeout` seconds.

        Only an operator may choose `tenant` and `priority`.
        """
        await self.check_topic(message.topic if isinstance(message, Event) else message.__topic__)
        default_tenant = self.principal.tenant
        if not self.is_operator:
            default_tenant = default_tenant or format_user_tenant(self.principal.name)
            run_id = token_hex(12) if run_id is None else run_id
            if tenant not in (None, default_tenant) or priority:
                raise Forbidden("Only an operator may set tenant or priority. Omit them.")
        checked_if_busy = parse_if_busy(if_busy)
        with self.view.redact_errors(run_id):
            run = await self.backend.system.publish_and_wait(
                message,
                None if session is None else self.view.to_stored_session(session),
                None if run_id is None else self.view.to_stored_run_id(run_id),
                timeout=timeout,
                tenant=tenant or default_tenant,
                priority=priority,
                if_busy=checked_if_busy,
            )
        if isinstance(run, Result):
            return self.view.build_result(run)
        return CallerRun(self.view, self.backend.system, run)

    async def get_run(self, run_id: str) -> CallerRun:
        """Return the caller's run `run_id`. Raises the same `NotFound` for another's run as for an absent one."""
        with self.view.redact_errors(run_id):
            run = await self.backend.system.get(self.view.to_stored_run_id(run_id))
            return CallerRun(self.view, self.backend.system, run)

    async def list_runs(
        self,
        *,
        session: str | None = None,
        status: str | None = None,
        topic: str | None = None,
        id: str | None = None,
        search: str | None = None,
        cursor: str | None = None,
        limit: int = reports.DEFAULT_PAGE_SIZE,
    ) -> OwnRunPage:
        """Return a page of the caller's runs that match the filters, newest first. `cursor` is a page's `next`."""
        with self.view.redact_errors():
            page = await reports.runs(
                self.backend.system,
                session=None if session is None else self.view.to_stored_session(session),
                status=status,
                topic=topic,
                id=None if id is None else self.view.to_stored_run_id(id),
                id_prefix=self.view.prefix or None,
                search=search,
                cursor=cursor,
                limit=limit,
            )
        own_runs = (
            run
            for run in page["runs"]
            if self.view.to_own_run_id(run["id"]) and self.view.to_own_session(run["session"])
        )
        summaries = [self.view.build_summary(run) for run in own_runs]
        if search and not self.is_operator:  # The journal also finds `search` in the prefix.
            summaries = [
                run for run in summaries if search.lower() in f"{run['id']}\0{run['session']}\0{run['topic']}".lower()
            ]
        return {"runs": summaries, "next": page["next"]}

    async def read_run_report(self, run_id: str, *, clip: int | None = None) -> OwnRunReport | schemas.RunReport:
        """Return the report of the caller's run `run_id`. Only an operator gets its causal tree."""
        with self.view.redact_errors(run_id):
            report = await reports.run(self.backend.system, self.view.to_stored_run_id(run_id), clip=clip)
            if self.is_operator:
                return report
            return {**self.view.build_summary(report), "outputs": omit_failures(report["outputs"])}

    async def answer(
        self,
        request_id: str,
        payload: dict[str, Any],
        topic: str | None = None,
        *,
        by: str | None = None,
        idempotency_key: str | None = None,
    ) -> None:
        """Answer the human request `request_id` with the fields in `payload`, recorded with the principal's name.

        `topic` is required if the request accepts several. `by` applies only to an unnamed operator.
        """
        self.require_approver()
        with self.view.redact_errors():
            name = self.principal.name if self._is_named else by
            await reports.answer(
                self.backend.system, request_id, payload, topic, by=name, idempotency_key=idempotency_key
            )


def get_caller(request: HTTPConnection | Scope) -> Caller:
    """Return the caller of a request or an ASGI scope. Raises `Forbidden` on a path that needs no credentials."""
    if (caller := request.get(CALLER_SCOPE_KEY)) is None:
        raise Forbidden("This operation requires credentials.")
    return cast(Caller, caller)
