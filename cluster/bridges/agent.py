"""The agent that runs a bridge."""

import asyncio
import logging
from contextlib import suppress
from dataclasses import replace
from functools import partial
from importlib import import_module

import msgspec

from raybus.actors.agents.agent import Agent
from raybus.actors.agents.context import Context
from raybus.actors.backoff import compute_backoff
from raybus.actors.client.broker_client import BrokerClient
from raybus.actors.errors import InvalidValue
from raybus.actors.messages import Event
from raybus.actors.protocol.addresses import is_observer_address
from raybus.actors.protocol.records import FLAG_OUTPUT
from raybus.actors.protocol.wire import AwaitSoleReplica, GetAppName
from raybus.actors.replica.runtime.operations import get_turn_request
from raybus.cluster.bridges.backend import BridgeBackend, BridgeConfig
from raybus.cluster.bridges.envelope import build_envelope
from raybus.cluster.bridges.inbound import InboundConsumer
from raybus.cluster.server_clients import preserve_cancellation
from raybus.cluster.server_urls import ServerConfigurationError, get_server_kind, redact_url

log = logging.getLogger("raybus")

_INITIAL_BACKOFF_SECONDS = 0.05
_MAX_BACKOFF_SECONDS = 2.0
MAINTENANCE_INTERVAL_SECONDS = 10.0


async def _maintain_streams(backend: BridgeBackend, errors: asyncio.Queue[Exception]) -> None:
    try:
        while True:
            with preserve_cancellation():
                await backend.maintain_streams()
            await asyncio.sleep(MAINTENANCE_INTERVAL_SECONDS)
    except Exception as error:
        errors.put_nowait(error)


class BridgeAgent(Agent):
    """Reconnects through outages, during which entries wait on the server and events wait in the mailbox."""

    _backend: BridgeBackend

    def __init__(self, name: str, config: BridgeConfig) -> None:
        self._name = name
        self._config = config
        self._connected = asyncio.Event()
        self._outage_reason = ""
        self._retry_index = 0
        self._has_connected = False
        self._retrying_send_count = 0

    async def __raybus_attach__(self, client: BrokerClient, replica_id: str) -> asyncio.Task[None]:
        """Return the task that maintains the connection, after its first connection attempt."""
        app_name, config = await client.query_shard(0, GetAppName()), self._config
        self._config = replace(config, prefix=config.prefix or app_name, consumer_name=f"{app_name}-{self._name}")
        self._wait_until_sole_replica = partial(client.call, 0, AwaitSoleReplica(0, replica_id))
        self._consumer = InboundConsumer(self._name, config.inbound_patterns, client)
        self._first_attempt: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._connection_task = asyncio.create_task(self._maintain_connection())
        try:
            await self._first_attempt
        except BaseException:
            self._connection_task.cancel()
            raise
        return self._connection_task

    async def stop(self) -> None:
        self._connection_task.cancel()
        await asyncio.wait([self._connection_task])

    async def _maintain_connection(self) -> None:
        while True:
            try:
                with preserve_cancellation():
                    await self._run_connection()
            except Exception as error:
                if isinstance(error, ServerConfigurationError) and not self._first_attempt.done():
                    self._first_attempt.set_exception(error)
                    return
                self._report_outage(error)
            await self._sleep_for_backoff()
            self._retry_index += 1

    async def _sleep_for_backoff(self) -> None:
        await asyncio.sleep(
            compute_backoff(
                self._retry_index, initial_seconds=_INITIAL_BACKOFF_SECONDS, max_seconds=_MAX_BACKOFF_SECONDS
            )
        )

    def _report_outage(self, error: Exception) -> None:
        if not self._outage_reason:
            self._outage_reason = str(error) or type(error).__name__
            self._log_warning("cannot use %s, and keeps retrying: %s", self._outage_reason)
        if not self._first_attempt.done():
            self._first_attempt.set_result(None)

    def _report_recovery(self) -> None:
        if self._outage_reason and not self._retrying_send_count:
            self._log_warning("is connected to %s again.")
            self._outage_reason, self._retry_index = "", 0

    def _log_warning(self, template: str, *values: object) -> None:
        log.warning(f"The bridge %s {template}", self._name, redact_url(self._config.url), *values)

    async def _run_connection(self) -> None:
        """Use one connection until it fails."""
        backend_module = import_module(f"raybus.cluster.bridges.{get_server_kind(self._config.url)}")
        backend: BridgeBackend = await backend_module.connect(
            self._config, self._backend if self._has_connected else None
        )
        errors: asyncio.Queue[Exception] = asyncio.Queue()
        tasks: list[asyncio.Task[None]] = []
        try:
            with preserve_cancellation():
                was_created = await backend.create_streams()
            if was_created and self._has_connected:
                self._log_warning("recreated its missing streams on %s. Their unread entries are lost.")
            self._has_connected, self._backend, self._errors = True, backend, errors
            self._connected.set()
            if not self._first_attempt.done():
                self._first_attempt.set_result(None)
            tasks = [asyncio.create_task(run(backend, errors)) for run in (self._consume_entries, _maintain_streams)]
            raise await errors.get()
        finally:
            self._connected.clear()
            for task in tasks:
                task.cancel()
            with suppress(Exception):
                await backend.close()

    async def _consume_entries(self, backend: BridgeBackend, errors: asyncio.Queue[Exception]) -> None:
        try:
            await self._wait_until_sole_replica()  # During a deploy, two consumers would reorder the entries.
            while self._config.inbound_patterns:
                with preserve_cancellation():
                    entries = await backend.fetch_entries()
                await self._consumer.publish_entries(entries)
                with preserve_cancellation():
                    await backend.acknowledge_entries()
                self._report_recovery()
        except Exception as error:
            errors.put_nowait(error)

    async def send(self, event: Event, ctx: Context) -> None:
        """Send an outbound event to the server, retrying until it is stored."""
        turn = get_turn_request(ctx)
        if turn.event.id == 1 and turn.run.startswith(f"{self._name}:"):  # This bridge published the event.
            handler_count = sum(not is_observer_address(address) for address in turn.event.to)
            if handler_count == 1 and not turn.event.flags & FLAG_OUTPUT:
                raise InvalidValue(f"No handler takes {event.topic!r}. Add one, or remove it from inbound=.")
            return
        data = msgspec.json.encode(build_envelope(turn))
        if not await self._try_send(event.topic, data):
            self._retrying_send_count += 1
            try:
                while not await self._try_send(event.topic, data):
                    pass
            finally:
                self._retrying_send_count -= 1
        self._report_recovery()

    async def _try_send(self, topic: str, data: bytes) -> bool:
        """Wait for a connection, and return whether the send succeeded. A failure closes that connection."""
        await self._connected.wait()
        backend, errors = self._backend, self._errors
        try:
            with preserve_cancellation():
                await backend.send_entry(topic, data)
        except InvalidValue:
            raise
        except Exception as error:
            errors.put_nowait(error)
            await self._sleep_for_backoff()
            return False
        return True

    async def reject(self, event: Event) -> None:
        """Fail the run of a malformed entry, so that the entry becomes a dead letter."""
        entry_id, problem = event.payload.get("entry"), event.payload.get("problem")
        raise InvalidValue(f"The entry {entry_id} on {redact_url(self._config.url)} is malformed. {problem}")
