"""The gateway's operations and stored data that only the console needs."""

import httpx
import pytest

from raybus import Agent, App, Human, Message, on, testing
from raybus.actors.journal.restart_cells import build_restart_cells
from raybus.actors.protocol.views import RestartInfo
from raybus.actors.text import find_error_type
from raybus.web import listen


class Refund(Message):
    cents: int


class Consent(Message): ...


class Archive(Agent):
    @on
    async def store_consent(self, consent: Consent) -> None: ...


async def test_closed_requests_report_their_outcome_and_bad_input_is_rejected():
    async with (
        testing.start(App("refunds", Human(Refund, Consent, timeout=60), Archive)) as system,
        listen(system, port=0) as url,
        httpx.AsyncClient(base_url=url, trust_env=False) as http,
    ):
        runs = [await system.publish(Refund(cents=cents), session=f"s{cents}") for cents in range(3)]
        request_ids = [request.id for request in await system.requests()]
        assert (await http.delete("/sessions/s0")).status_code == 409
        await http.post(f"/requests/{request_ids[0]}/answer?by=Ada", json={})
        await runs[1].cancel()
        await system.advance(61)
        requests = [(await http.get("/requests/" + id.replace("/", "%2F"))).json() for id in request_ids]
        assert [request["state"] for request in requests] == ["answered", "withdrawn", "expired"]
        assert (requests[0]["answer"]["by"], requests[2]["payload"]) == ("Ada", {"cents": 2})
        assert (await http.get(f"/requests/{runs[0].id}%2F1")).status_code == 404
        assert (await http.get("/inbox?cursor=1-2")).status_code == 422


@pytest.mark.parametrize(
    ("detail", "expected_type"),
    [
        (
            'Traceback (most recent call last):\n  File "a.py", line 1, in f\n    f()\nbank.Refused: x: y\nz',
            "bank.Refused",
        ),
        ("Agent billing exceeded timeout=5s on topic 'charge'.", ""),
        ("", ""),
    ],
)
def test_error_type_is_found_in_a_detail(detail, expected_type):
    assert find_error_type(detail) == expected_type


def test_stored_restarts_are_bounded_and_omit_exception_messages():
    class EmptyJournal:
        def list_cells(self, kind, owner):
            return []

    cause = 'Traceback (most recent call last):\n  File "a.py", line 1, in f\nKeyError: ada@example.com'
    restarts = [RestartInfo(index, "billing", "root", cause, True) for index in range(1_002)]
    values = list(build_restart_cells(EmptyJournal(), restarts).values())
    assert values[:2] == [None, None]
    assert all(b"KeyError" in value and b"ada@" not in value for value in values[2:])
