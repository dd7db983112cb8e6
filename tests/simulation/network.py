"""Simulated connections, which serialize their messages and can be delayed or disconnected."""

import functools
from collections import deque

import msgspec

from raybus.actors.protocol import wire

_encode = msgspec.msgpack.Encoder().encode
_decode_to_broker = msgspec.msgpack.Decoder(list[wire.ToBroker]).decode
_decode_from_broker = msgspec.msgpack.Decoder(list[wire.FromBroker]).decode


class _OneWayLink:
    """One direction of a connection. Messages are delayed, but stay in order."""

    def __init__(self, simulator):
        self._simulator = simulator
        self._queue = deque()
        self._next_delivery_time = 0.0

    def transmit(self, deliver, delay=0.0):
        loop = self._simulator.loop
        self._next_delivery_time = max(
            self._next_delivery_time, loop.time() + delay + self._simulator.faults.sample_latency()
        )
        self._queue.append(deliver)
        if self._next_delivery_time > loop.time():
            loop.call_at(self._next_delivery_time, self._deliver_next)
        else:
            loop.call_soon(self._deliver_next)

    def _deliver_next(self):
        if deliver := self._queue.popleft():
            deliver()

    def drop_in_flight(self):
        dropped, self._queue = self._queue, deque([None] * len(self._queue))
        return dropped


class SimulatedConnection:
    """The channel between a client or replica and its broker.

    The reference model checks every message from the broker.
    """

    is_congested = False

    def __init__(self, simulator, shard, listener_factory, channel):
        self.agent = self.replica = None
        self.is_muted = False
        self._simulator = simulator
        self._model = simulator.model
        self._channel = channel
        self._to_broker, self._to_client = _OneWayLink(simulator), _OneWayLink(simulator)
        self._is_open = True
        self._requests = {}
        simulator.connections[self] = None
        simulator.journals[
            shard
        ].broker_context = channel.peer.listener._enqueue_messages.__self__.state_machine.context
        self._client = listener_factory(self)

    def send(self, messages):
        if self._is_open and not self.is_muted:
            for message in messages:
                if type(message) is wire.RegisterReplica:
                    self.agent, self.replica = message.agent, message.replica
            self._to_broker.transmit(functools.partial(self._deliver_to_broker, _decode_to_broker(_encode(messages))))

    def _deliver_to_broker(self, messages):
        for message in messages:
            if isinstance(message, wire.CompleteTurn):
                self._model.completed_leases.add((self, message.lease))
            elif isinstance(message, wire.BrokerRequest):
                self._requests[message.call] = message
        self._channel.send(messages)

    def on_items(self, messages):
        for message in messages:
            self._model.check_sent_message(self, message, self._requests.get(getattr(message, "call", None)))
        if self._is_open:
            self._to_client.transmit(functools.partial(self._client.on_items, _decode_from_broker(_encode(messages))))

    def on_drained(self):
        pass

    def close(self, client_delay=0.0, broker_delay=0.0):
        if self._is_open:
            self._is_open = False
            del self._simulator.connections[self]
            self._to_broker.transmit(self._channel.close, broker_delay)
            self._to_client.transmit(self._client.on_closed, client_delay)

    on_closed = close

    def stall(self):
        """Delay every message to the broker until after the connection has been replaced."""
        self._to_broker.transmit(None, 0.3)
        self._simulator.loop.call_later(0.15, self.close)

    def disconnect(self, random):
        """Close each end after its own delay. The broker may still receive the messages that were in flight."""
        dropped, delay = self._to_broker.drop_in_flight(), random.choice((None, 0, 0.05, 0.5))
        for deliver in () if delay is None else dropped:
            self._to_broker.transmit(deliver, delay)
        self._to_client.drop_in_flight()
        self.close(random.choice((0, 0, 0.05)), random.choice((0, 0, 0.05, 1)))


def wrap_connector(simulator, connector):
    async def connect(shard, listener_factory):
        await connector(shard, functools.partial(SimulatedConnection, simulator, shard, listener_factory))

    return connect
