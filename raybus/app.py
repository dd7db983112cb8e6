"""`App`, a set of agents under a root supervisor, and the functions that start it or connect to it."""

import logging
import os
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from functools import partial, wraps
from typing import Any, NoReturn, ParamSpec, Unpack

from raybus.actors.agents import wiring
from raybus.actors.clock import Clock
from raybus.actors.messages import Event, Message
from raybus.actors.protocol.wire import IfBusy
from raybus.actors.serialization.envelopes import encode_message
from raybus.actors.validation import suggest_closest
from raybus.client.results import Result
from raybus.client.system import System, open_system
from raybus.runner import run_blocking, run_in_background, run_or_cancel, stop_on_sigterm, warn_on_human_request
from raybus.supervision.specs.application import AppOptions, AppSpec
from raybus.supervision.specs.limits import Limits
from raybus.supervision.specs.supervisor import Child

JournalLocation = str | os.PathLike[str]

P = ParamSpec("P")

log = logging.getLogger("raybus")


class _SystemContextManager:
    """An async context manager that raises a clear `TypeError` when it is awaited or used in a sync `with`."""

    def __init__(self, name: str, context_manager: AbstractAsyncContextManager[System]) -> None:
        self._name = name
        self._context_manager = context_manager

    def __aenter__(self) -> Any:
        return self._context_manager.__aenter__()

    def __aexit__(self, *exception_info: Any) -> Any:
        return self._context_manager.__aexit__(*exception_info)

    def _raise_usage_error(self, *_: object) -> NoReturn:
        raise TypeError(f"{self._name}() returns an async context manager. Use `async with {self._name}() as system:`.")

    __enter__ = __exit__ = __await__ = _raise_usage_error


def _system_context(function: Callable[P, AsyncIterator[System]]) -> Callable[P, AbstractAsyncContextManager[System]]:
    @wraps(function)
    def create_context_manager(*args: P.args, **kwargs: P.kwargs) -> _SystemContextManager:
        return _SystemContextManager(function.__qualname__.lower(), asynccontextmanager(function)(*args, **kwargs))

    return create_context_manager


class App:
    """The agents, humans and supervisors in `children`, under a root supervisor. The constructor starts nothing.

    `outputs` has the message classes and topic patterns that become a run's result. `limits` are the default limits of
    a run, and `rates` the named rates for `ctx.throttle`. `strategy`, `max_restarts` and `within` (seconds) configure
    the root supervisor. `shards` is the number of brokers. `journal` is a directory, a Redis or NATS URL, or
    `"memory"`; the default is a directory named after the app. Ended runs are retained for `keep` seconds, or forever
    if it is None. `discard` names removed agents whose stored state and open events may be dropped. `budget` limits
    what each tenant spends, and `prices` has the `Price` of models by name, in place of their list prices. With
    `record_arguments=False`, the journal keeps only a hash of the arguments of steps and model requests.

    Raises `WiringError` if the agents' topics are inconsistent, and `TypeError` or `ValueError` for invalid input.
    """

    def __init__(
        self, name: str, *children: Child, journal: JournalLocation | None = None, **options: Unpack[AppOptions]
    ) -> None:
        known_names = ["journal", *AppOptions.__annotations__]
        if unknown_name := min(options.keys() - known_names, default=None):
            hint = suggest_closest(unknown_name, known_names)
            raise TypeError(f"App() got an unexpected keyword argument {unknown_name!r}.{hint}")
        self.name = name
        self.journal = journal
        self.spec = AppSpec.create(name, *children, **options)
        for warning in wiring.find_misspelled_patterns(self.spec.members, self.spec.build_plan().outputs):
            log.warning("%s", warning)

    def __repr__(self) -> str:
        return f"App({self.name!r}, {', '.join(child.name for child in self.spec.root.children)})"

    def mermaid(self) -> str:
        """Return the wiring as a Mermaid flowchart."""
        return self.spec.render_mermaid()

    @_system_context
    async def start(
        self, journal: JournalLocation | None = None, address: str | None = None, *, standby: bool = False
    ) -> AsyncIterator[System]:
        """Run the app on Ray within an `async with` block, and resume the open runs in its journal.

        `journal` overrides the app's journal, and `address` is that of a Ray cluster to join. With `standby`, the start
        waits while another system owns the journal, and takes over when that system stops or dies.

        Raises `JournalError` if the journal is locked or unusable, and `WiringError` if the app does not match it.
        """
        from raybus.actors.journal.location import resolve_location
        from raybus.cluster.journal.factory import lock_journal
        from raybus.cluster.launch import launch_app
        from raybus.cluster.standby import Standby
        from raybus.rename_detection import warn_if_renamed
        from raybus.supervision.controller.preflight import check_wiring

        location = resolve_location(self.name, self.journal if journal is None else journal)
        await warn_if_renamed(self.spec.build_plan(), location)
        async with AsyncExitStack() as stack:
            limit_grace_period = stack.enter_context(stop_on_sigterm())
            waiting = await stack.enter_async_context(Standby.prepare(self.spec, address)) if standby else None
            wiring_check = partial(check_wiring, self.spec.build_plan())
            journal_lock = await stack.enter_async_context(
                lock_journal(location, self.name, self.spec.shards, wiring_check, is_standby=standby)
            )
            spec, shipment = waiting.take_over() if waiting else (self.spec, None)
            deployment = await stack.enter_async_context(launch_app(spec, journal_lock, address, shipment))
            stack.callback(lambda: setattr(deployment, "grace_period", limit_grace_period(deployment.grace_period)))
            system = System(deployment, self.spec, Clock())
            yield await stack.enter_async_context(open_system(system, register_abort=journal_lock.on_loss))

    def run(
        self,
        message: Message | Event,
        session: str | None = None,
        id: str | None = None,
        limits: Limits | None = None,
        check: bool = True,
        *,
        tenant: str | None = None,
        priority: int = 0,
        if_busy: IfBusy = "queue",
        journal: JournalLocation | None = None,
        address: str | None = None,
    ) -> Result:
        """Start the app, run `message`, stop the app and return the result. Ctrl-C cancels the run.

        The arguments and exceptions are those of `System.run` and `App.start`. The call blocks the calling thread.
        """
        encode_message(message)  # Rejects an invalid message before Ray starts.

        async def run_message() -> Result:
            async with (
                self.start(journal, address) as system,
                run_in_background(warn_on_human_request(system, log.warning)),
            ):
                return await run_or_cancel(
                    system, message, session, id, limits, tenant=tenant, priority=priority, if_busy=if_busy
                )

        result = run_blocking(run_message())
        return result.check() if check else result


@_system_context
async def connect(name: str, address: str | None = None) -> AsyncIterator[System]:
    """Connect, within an `async with` block, to the app `name` that another process or Ray job runs.

    `address` is that of its Ray cluster. The connection survives restarts of the app. Raises `NotFound` if no such app
    is running.
    """
    from raybus.cluster.launch import attach_to_app

    async with attach_to_app(name, address) as deployment, open_system(System(deployment, None, Clock())) as system:
        yield system
