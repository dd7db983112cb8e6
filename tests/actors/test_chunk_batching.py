"""A replica writes chunks once in each interval, and any other item takes the waiting chunks with it."""

from unittest.mock import Mock

from raybus.actors.replica.broker_connection import BrokerConnection


def test_chunks_are_written_once_in_each_interval_and_before_a_report():
    callbacks, timers, batches = [], [], []
    loop = Mock(call_soon=callbacks.append, call_later=lambda delay, callback, context: timers.append(callback))
    connection = BrokerConnection(0, Mock(send=batches.append), Mock(loop=loop), "replica", Mock(), Mock())

    def send_item(send, item):
        send(item)
        while callbacks:
            callbacks.pop()()

    for chunk in "abc":
        send_item(connection.send_chunk, chunk)
    timers.pop()()
    send_item(connection.send_chunk, "d")
    send_item(connection.send, "report")
    timers.pop()()
    assert not timers
    send_item(connection.send_chunk, "e")
    assert batches == [["a"], ["b", "c"], ["d", "report"], ["e"]]
