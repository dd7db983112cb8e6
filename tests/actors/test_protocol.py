"""The formats that `actors.protocol` builds and parses."""

import json
import re

import pytest

from raybus.actors.protocol import addresses
from raybus.actors.protocol.failure_payload import build_failure_payload, split_failure_payload
from raybus.actors.protocol.run_status import RUN_STATUSES
from tests.support.paths import REPOSITORY_ROOT


@pytest.mark.parametrize(("is_observer", "expected"), [(False, "audit.log"), (True, "~audit.log")])
def test_handler_address_round_trips(is_observer, expected):
    assert addresses.format_handler_address("audit", "log", is_observer=is_observer) == expected
    assert addresses.parse_handler_address(expected) == ("audit", "log", is_observer)


def test_event_id_round_trips_when_run_id_contains_slash():
    assert addresses.parse_event_id(addresses.format_event_id("orders/17", 3)) == ("orders/17", 3)


@pytest.mark.parametrize("event_id", ["", "run", "/3", "run/", "run/-3", "run/\u0663", "run/" + "9" * 20])
def test_malformed_event_id_is_not_parsed(event_id):
    assert addresses.parse_event_id(event_id) is None


def test_step_owner_round_trips():
    owner = addresses.format_step_owner("shop/a1/7", "billing[0]")
    assert addresses.parse_step_owner(owner) == ("shop/a1/7", "shop/a1", "billing[0]")


def test_failure_payload_splits_when_detail_and_message_contain_payload_key():
    message = b'{"id":1,"payload":2}'
    failure = build_failure_payload(
        reason="error",
        agent="billing",
        topic="order",
        event_id="run/1",
        detail=message.decode(),
        attempts=1,
        payload=message + b'\0{"unset":["id"]}',
    )
    header, payload = split_failure_payload(failure)
    assert payload == message
    assert json.loads(failure) == {**json.loads(header), "payload": {"id": 1, "payload": 2}}
    assert json.loads(header)["detail"] == message.decode()


def test_console_filters_by_every_run_status():
    script = (REPOSITORY_ROOT / "raybus/web/static/runs.js").read_text()
    assert tuple(json.loads(re.search(r"STATUSES = (\[.*?\])", script)[1])) == RUN_STATUSES
