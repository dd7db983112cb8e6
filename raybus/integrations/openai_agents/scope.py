"""The state of one `run_agent` call, which the hooks in the SDK find in a context variable."""

import asyncio
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from agents import RunConfig

from raybus.integrations.openai_agents.cancelled_exchanges import ExchangeRecorder
from raybus.integrations.openai_agents.context_writers import WriterQueue
from raybus.model_calls.approvals import ApprovalTypes
from raybus.model_calls.change_tracker import ChangeTracker
from raybus.model_calls.metering import RequestPolicy, stream_complete_text
from raybus.model_calls.rejections import ExchangeLog


@dataclass(kw_only=True)
class AgentRun:
    """The options and the progress of one `run_agent` call."""

    policy: RequestPolicy
    config: RunConfig
    approval: ApprovalTypes | None
    tool_modes: Mapping[str, str]
    is_streaming: bool
    has_unchecked_input: bool
    """Whether input guardrails run in parallel with the next response of the top-level agent."""
    recorder: ExchangeRecorder | None
    exchanges: ExchangeLog = field(default_factory=ExchangeLog)
    request_count: int = 0
    """The model requests outside tools. The last one's exchange has this number."""
    buffered_texts: list[str] = field(default_factory=list)
    """The texts of the responses that have not been streamed yet."""
    unchecked_items: Sequence[object] = ()
    """The items of the final response, until its guardrails have passed."""
    has_concurrent_tasks: bool
    """Whether the turn had other tasks when the run started."""
    _trackers: dict[int, tuple[ChangeTracker, WriterQueue]] = field(default_factory=dict)

    def get_tracker(self, context: object) -> tuple[ChangeTracker, WriterQueue]:
        """Return the tracker and the queue of the user's `context`. An agent that a tool runs may have another one."""
        if id(context) not in self._trackers:
            tracker = ChangeTracker(
                self.policy.ctx,
                {"context": context},
                has_concurrent_tasks=self.has_concurrent_tasks or bool(self._trackers),
                repeat_advice="pass tool_modes={NAME: 'repeat'} to run the tool in every attempt",
            )
            has_context = context is not None and context is not self.policy.ctx
            self._trackers[id(context)] = (tracker, WriterQueue(has_context=has_context))
        return self._trackers[id(context)]

    def finish_trackers(self) -> None:
        """Raise `WiringError` if a replayed tool's change could not be restored."""
        for tracker, _ in self._trackers.values():
            tracker.finish_run()

    def flush_text(self) -> None:
        """Stream `buffered_texts`."""
        for text in self.buffered_texts:
            stream_complete_text(self.policy, text)
            if self.recorder is not None:  # The text is not that of a response in progress.
                self.recorder.checkpoint.discard_text()
        self.buffered_texts.clear()


@dataclass
class RunningCall:
    """What the hooks around one tool call share."""

    recorder: ExchangeRecorder | None = None
    """Set for a call of the top-level agent."""
    approved_arguments: str | None = None
    """The JSON arguments with which the approver has replaced the model's."""
    has_failed: bool = False
    has_changed_context: bool = False


@dataclass(frozen=True)
class Scope:
    """The part of a `run_agent` call that the current task runs."""

    run: AgentRun
    call: RunningCall | None = None
    """The innermost enclosing tool call."""

    def is_streamed(self, config: RunConfig) -> bool:
        """Return whether the SDK run with `config` is streamed."""
        return self.run.is_streaming and self.is_top_level(config)

    def get_recorder(self, config: RunConfig) -> ExchangeRecorder | None:
        """Return the recorder of the SDK run with `config`, if its items belong to the history."""
        return self.run.recorder if self.is_top_level(config) else None

    def is_top_level(self, config: RunConfig) -> bool:
        """Return False for the run of a tool or a guardrail."""
        return self.call is None and config is self.run.config

    def can_record(self) -> bool:
        """Return False on the event loop of a synchronous tool's `Runner.run_sync`, which only that tool records."""
        return asyncio.get_running_loop() is self.run.policy.loop


current_scope: ContextVar[Scope | None] = ContextVar("raybus_openai_agents_scope", default=None)


@contextmanager
def enter_scope(scope: Scope) -> Iterator[None]:
    """Make `scope` current in the block, and in the tasks that it creates."""
    token = current_scope.set(scope)
    try:
        yield
    finally:
        current_scope.reset(token)
