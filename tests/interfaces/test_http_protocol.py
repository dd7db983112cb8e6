"""Other requests overtake a burst of requests for streams, and each connection's bytes stay in order."""

import asyncio
from unittest.mock import Mock

import uvicorn
from uvicorn.server import ServerState

from raybus.web.http_protocol import create_protocol_class
from tests.support.polling import wait_until


def format_request(path):
    return f"GET {path} HTTP/1.1\r\nHost: localhost\r\n\r\n".encode()


async def test_requests_for_streams_are_parsed_after_other_requests():
    paths = []

    async def app(scope, receive, send):
        paths.append(scope["path"])
        await send({"type": "http.response.start", "status": 204})
        await send({"type": "http.response.body"})

    def receive_data(*parts):
        protocol = protocol_class(config, state, {})
        protocol.connection_made(Mock(get_extra_info=lambda *_: None, is_closing=lambda: False))
        for part in parts:
            protocol.data_received(part)
        return protocol

    protocol_class, config, state = create_protocol_class(), uvicorn.Config(app, log_config=None), ServerState()
    receive_data(format_request("/runs/first/events"))
    receive_data(format_request("/runs/disconnected/events")).connection_lost(None)
    receive_data(format_request("/runs/last/events"))
    split_request = format_request("/runs/split/events")
    receive_data(split_request[:30], split_request[30:])
    receive_data(format_request("/health"))
    await wait_until(lambda: len(paths) == 4)
    await asyncio.gather(*state.tasks)
    assert [path for path in paths if "split" not in path] == ["/health", "/runs/first/events", "/runs/last/events"]
