"""A worker's log records reach the driver's handlers once, with their fields."""

import logging
import threading
from datetime import UTC, datetime
from decimal import Decimal
from logging.handlers import BufferingHandler

import pytest

from raybus.cluster.worker.log_forwarding import MAX_FIELD_SIZE, LogForwarder, get_log_config, handle_record


@pytest.fixture
def logger():
    logger = logging.getLogger("forwarding_test")
    logger.propagate = False
    logger.addHandler(BufferingHandler(capacity=100))
    yield logger
    logger.handlers.clear()


def forward_record(logger, message, **extra):
    """Log as a worker that has the driver's handlers, deliver to the driver, and return the handler's records."""
    encoded_records = []
    forwarder = LogForwarder(get_log_config(), encoded_records.append)
    forwarder.install()
    try:
        logger.warning(message, extra=extra)
    finally:
        forwarder.uninstall()
    assert logger.handlers[0].buffer == []
    for data in encoded_records:
        handle_record(data)
    return logger.handlers[0].buffer


def test_extra_fields_and_a_dict_message_keep_their_types(logger):
    usage = {"tokens": (1, 10**30), 7: {Decimal("0.10")}, "at": [datetime(2030, 1, 1, tzinfo=UTC), b"\xff", None]}
    (record,) = forward_record(logger, {"event": "paid"}, usage=usage)
    assert (record.msg, record.usage) == ({"event": "paid"}, usage)


def test_other_fields_arrive_as_text(logger):
    lock, cycle = threading.Lock(), []
    cycle.append(cycle)
    (record,) = forward_record(logger, "text", nested={"lock": lock}, cycle=cycle, large=["x" * 2 * MAX_FIELD_SIZE])
    assert (record.nested, record.cycle, len(record.large)) == ({"lock": str(lock)}, "[[...]]", MAX_FIELD_SIZE)


@pytest.mark.parametrize("is_accepted", [True, False])
def test_a_handlers_filter_runs_once(logger, is_accepted):
    filtered_records = []
    logger.handlers[0].addFilter(lambda record: filtered_records.append(record) or is_accepted)
    assert (len(forward_record(logger, "text")), len(filtered_records)) == (int(is_accepted), 1)
