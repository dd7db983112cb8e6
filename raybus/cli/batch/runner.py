"""Implements `raybus run`: publishes messages to an app and writes their results as JSON Lines."""

import asyncio
import concurrent.futures
import os
import threading
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator
from contextlib import aclosing, asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from click import UsageError

from raybus import reports
from raybus.actors.client.publisher import measure_request
from raybus.actors.errors import NotFound
from raybus.actors.journal.location import MEMORY, get_data_directory, is_directory_location, resolve_location
from raybus.actors.messages import Event, Message
from raybus.actors.protocol.plan import Plan
from raybus.actors.protocol.wire import IfBusy
from raybus.actors.topics import matches_pattern
from raybus.actors.validation import require_key, require_optional_key
from raybus.app import App
from raybus.cli.batch.checkpoint import BatchCheckpoint, open_checkpoint
from raybus.cli.batch.input_parser import InputRecord, iter_record_batches
from raybus.cli.batch.progress import ProgressReporter
from raybus.cli.json_output import encode_json_line
from raybus.client.bounded_map import map_bounded
from raybus.client.system import System
from raybus.client.validation import list_routed_patterns, parse_message, require_routed_topic
from raybus.reports.schemas import build_result_view
from raybus.runner import run_blocking, run_in_background, run_or_cancel, warn_on_human_request
from raybus.supervision.specs.limits import MAX_BYTES

T = TypeVar("T")

_READ_SIZE_BYTES = 1 << 16
_BatchItem = tuple[int, Message | Event, str, bool]
"""A message's line number, the message, its run id, and whether that id is new."""


def _exclude_ask_targets(plan: Plan, entry_topics: list[str]) -> list[str]:
    """Remove the topics that are probably only asked: those for a human, and those whose replies have no route."""
    patterns = plan.list_input_patterns(observers=True)
    return [
        topic
        for topic in entry_topics
        if any(
            not handler.emits
            or any(matches_pattern(pattern, output_topic) for output_topic in handler.emits for pattern in patterns)
            for agent in plan.agents
            for handler in agent.handlers
            if not (agent.human or handler.observe)
            and any(topic in handler_input.patterns for handler_input in handler.inputs)
        )
    ]


def _resolve_topic(app: App, topic_or_class_name: str | None) -> str:
    """Return the topic that `--topic` names or, without it, the app's only entry topic. Raises `UsageError`."""
    plan, message_types = app.spec.build_plan(), app.spec.message_types
    entry_topics = reports.list_entry_topics(plan)
    if topic_or_class_name is None:
        if len(candidates := _exclude_ask_targets(plan, entry_topics) or entry_topics) == 1:
            return candidates[0]
        choices = ", ".join(entry_topics or list_routed_patterns(plan))
        raise UsageError(f"Specify the messages' topic with --topic. The app accepts {choices}.")
    topic = topic_or_class_name
    if topic not in message_types:
        class_topics = (
            candidate
            for candidate in (*entry_topics, *message_types)
            if candidate in message_types and message_types[candidate].__name__ == topic_or_class_name
        )
        topic = next(class_topics, topic)
    try:
        return require_routed_topic(topic, plan)
    except NotFound as error:
        raise UsageError(str(error)) from None


async def _run_in_daemon_thread(function: Callable[[], T]) -> T:
    """Like `asyncio.to_thread`, but a call that is blocked on standard input does not keep the process from exiting."""
    future: concurrent.futures.Future[T] = concurrent.futures.Future()
    future.set_running_or_notify_cancel()

    def call_function() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=call_function, name="raybus-input", daemon=True).start()
    return await asyncio.wrap_future(future)


class BatchRunner:
    """Starts `app`, runs messages on one topic, and writes each result to `output` as a line of JSON.

    The other parameters are the options of `raybus run`. Raises `UsageError` if the topic is unknown or ambiguous.
    """

    def __init__(
        self,
        app: App,
        *,
        topic: str | None,
        session: str | None,
        tenant: str | None,
        priority: int,
        journal: str | None,
        address: str | None,
        output: BinaryIO,
        quiet: bool,
    ) -> None:
        self._app = app
        self._topic = _resolve_topic(app, topic)
        self._session = None if session is None else require_key("session", session)
        self._tenant = require_optional_key("tenant", tenant)
        self._priority = priority
        self._journal = resolve_location(app.name, app.journal if journal is None else journal)
        self._address = address
        self._output = output
        self._is_flush_scheduled = False
        self._progress = ProgressReporter(quiet=quiet)
        self._max_bytes = app.spec.build_plan().limits.max_bytes or MAX_BYTES
        self._message_type = app.spec.message_types.get(self._topic)

    def run_message(self, message_json: str, if_busy: IfBusy = "queue") -> bool:
        """Run one message, and return whether its run succeeded. Ctrl-C cancels the run.

        Raises `ValueError` if `message_json` is not a valid message.
        """
        try:
            message = self._parse_message(os.fsencode(message_json))
        except ValueError as error:
            hint = f" To read that file, use --input {message_json}." if os.path.isfile(message_json) else ""
            raise ValueError(f"{error}{hint}") from None

        async def start_and_run() -> None:
            async with self._start_system() as system:
                result = await run_or_cancel(
                    system, message, self._session, tenant=self._tenant, priority=self._priority, if_busy=if_busy
                )
                self._progress.status_counts[result.status] += 1
                self._output.write(encode_json_line(result.to_dict()))
                self._output.flush()

        run_blocking(start_and_run())
        return self._progress.is_successful

    def run_file(self, path: str, *, resume: bool, concurrency: int, ordered: bool) -> bool:
        """Run each message in `path`, or in standard input for `-`. Return whether all were valid and succeeded.

        Ctrl-C leaves the open runs in the journal, where a call with `resume` continues them.
        """
        journal, progress = self._journal, self._progress
        is_durable, is_stdin = journal != MEMORY, path == "-"
        if resume and not is_durable:
            raise UsageError("--resume requires a durable journal, got 'memory'. Pass a directory to --journal.")
        app_directory = Path(journal) if is_directory_location(journal) else get_data_directory() / self._app.name
        checkpoint_directory = app_directory / "batches" if is_durable else None
        batch_key = (self._app.name, path if is_stdin else os.path.realpath(path), self._topic, self._session)

        async def start_and_run(record_batches: Iterator[list[InputRecord]]) -> None:
            async with (
                self._start_system() as system,
                run_in_background(progress.print_periodically(is_output_terminal=self._output.isatty())),
            ):
                with open_checkpoint(checkpoint_directory, batch_key, resume=resume) as checkpoint:
                    if resume and not checkpoint.is_resumed:
                        progress.print_warning("This input has no earlier batch to resume, so every message runs.")
                    async with aclosing(self._iter_items(record_batches, checkpoint)) as items:
                        await self._run_items(system, items, concurrency=concurrency, ordered=ordered)
                progress.print_summary()

        # An unbuffered file has no lock, which a thread that is blocked on input would hold at exit.
        with open(0 if is_stdin else path, "rb", buffering=0, closefd=not is_stdin) as file:
            try:
                run_blocking(start_and_run(iter_record_batches(partial(file.read, _READ_SIZE_BYTES), self._max_bytes)))
            except KeyboardInterrupt:
                progress.print_warning("Interrupted. Add --resume to continue." if is_durable else "Interrupted.")
                raise
        self._output.flush()
        return progress.is_successful

    def _parse_message(self, data: bytes) -> Message | Event:
        if len(data) > self._max_bytes:
            raise ValueError(
                f"The message exceeds max_bytes={self._max_bytes:,}. Send a path or a URL instead of the data."
            )
        return parse_message(self._topic, self._message_type, data)

    @asynccontextmanager
    async def _start_system(self) -> AsyncIterator[System]:
        async with (
            self._app.start(self._journal, self._address) as system,
            run_in_background(warn_on_human_request(system, self._progress.print_info)),
        ):
            yield system

    async def _iter_items(
        self, record_batches: Iterator[list[InputRecord]], checkpoint: BatchCheckpoint
    ) -> AsyncGenerator[_BatchItem, None]:
        """Yield each valid message with its run id, and report the invalid ones."""
        while (records := await _run_in_daemon_thread(partial(next, record_batches, None))) is not None:
            assignments = checkpoint.assign_run_ids([data for _, data in records])
            for (line_number, data), (run_id, is_new_id) in zip(records, assignments, strict=True):
                try:
                    message = self._parse_message(data)
                except ValueError as error:
                    self._report_invalid_line(line_number, error)
                else:
                    yield line_number, message, run_id, is_new_id

    def _report_invalid_line(self, line_number: int, error: Exception) -> None:
        self._progress.invalid_line_count += 1
        self._progress.print_warning(f"line {line_number}: {error}".replace(" at line 1 column ", " at column "))

    async def _run_items(
        self, system: System, items: AsyncIterator[_BatchItem], *, concurrency: int, ordered: bool
    ) -> None:
        """Run `items`, at most `concurrency` at a time, and write their results."""
        publisher, loop = system.publisher, asyncio.get_running_loop()

        def start_run(item: _BatchItem) -> tuple[tuple[int, str, bool], "asyncio.Future[Any]", int]:
            line_number, message, run_id, is_new_id = item
            try:
                shard, request = publisher.build_request(
                    message, self._session, run_id, limits=None, wait=True, tenant=self._tenant, priority=self._priority
                )
            except ValueError as error:
                response, size_bytes = loop.create_future(), 0
                response.set_exception(error)
            else:
                # The checkpoint has matched the input. The payload may still differ in a default, such as a timestamp.
                request.is_new_id, request.skip_payload_check = is_new_id, True
                response, size_bytes = publisher.submit(shard, request), measure_request(request)
            return (line_number, run_id, is_new_id), response, size_bytes

        async with aclosing(map_bounded(items, start_run, concurrency, ordered)) as responses:
            async for (line_number, run_id, is_new_id), response in responses:
                try:
                    result = response.result()
                except ValueError as error:
                    self._report_invalid_line(line_number, error)
                    continue
                self._progress.resumed_count += not is_new_id
                self._progress.status_counts[result.status] += 1
                self._output.write(encode_json_line({"line": line_number, **build_result_view(run_id, result)}))
                if not self._is_flush_scheduled:
                    self._is_flush_scheduled = True
                    loop.call_soon(self._flush_output)

    def _flush_output(self) -> None:
        self._is_flush_scheduled = False
        with suppress(OSError):  # The next write raises the same error.
            self._output.flush()
