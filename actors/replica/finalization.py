"""Runs the finalization of a cancelled turn. See `protocol.checkpoints`."""

from typing import Any

from pydantic import BaseModel

from raybus.actors.client.broker_client import BrokerClient
from raybus.actors.protocol.step_records import ONCE, STARTED, StepRecord, decode_step_record
from raybus.actors.protocol.wire import AwaitOnce
from raybus.actors.replica.invoker import HandlerInvoker
from raybus.actors.replica.runtime.checkpoints import apply_checkpoints
from raybus.actors.replica.scheduler import TurnScheduler
from raybus.actors.replica.turn import Turn
from raybus.actors.serialization import UnknownFields


class FinalizationInvoker(HandlerInvoker):
    """Loads and reports the state as the invoker of the same handler does, and calls no code of the agent."""

    def __init__(self, invoker: HandlerInvoker, scheduler: TurnScheduler, client: BrokerClient) -> None:
        vars(self).update(vars(invoker))
        self.method, self.is_sync, self.is_batchable = self._finalize_turn, False, False
        self._scheduler = scheduler
        self._client = client

    def build_arguments(self, turn: Turn) -> tuple[dict[str, Any], UnknownFields | None]:
        arguments: dict[str, Any] = {"@turn": turn}
        parameter = self.handler.state_parameter
        return arguments, None if parameter is None else self._add_state(turn, parameter, arguments)

    async def _finalize_turn(self, **arguments: Any) -> None:
        turn: Turn = arguments["@turn"]
        once_records = await self._wait_for_once_steps(turn)
        if self.handler.state_parameter is not None:
            state: BaseModel = arguments[self.handler.state_parameter[0]]
            apply_checkpoints(state, turn.request.checkpoints or {}, once_records, turn.request.step_records or {})

    async def _wait_for_once_steps(self, turn: Turn) -> list[StepRecord]:
        """Return the records of the cancelled turn's `once` steps, when no live replica is running any of them."""
        request, connection, records = turn.request, turn.connection, []
        result_type: Any = bytes | None
        for key, value in (request.step_records or {}).items():
            record = decode_step_record(key, value)
            if record.kind != ONCE:
                continue
            if record.status == STARTED and record.owner:
                call = self._client.call(
                    connection.shard, AwaitOnce(0, request.run, request.delivery, key, connection.owner), result_type
                )
                if (final_value := await self._scheduler.wait_without_slot(turn, call)) is None:
                    continue
                record = decode_step_record(key, final_value)
            records.append(record)
        return records
