"""An OpenAI-compatible chat server on loopback, whose replies and faults a test scripts."""

import contextlib
import json
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

MODEL_NAME = "openai-chat:mock"
TOKENS_PER_REPLY = 30
"""The token usage that the server reports for each reply."""


@dataclass
class Reply:
    text: str = ""
    tool_calls: list = field(default_factory=list)
    """Tool calls, each a name and its arguments."""
    has_usage: bool = True
    interruption: str = ""
    """After the text: "reset" breaks the connection, "clean" ends the body, "hang" waits for the server to close."""


@dataclass
class ErrorResponse:
    status: int
    headers: dict = field(default_factory=dict)
    code: str | None = None


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *args):
        pass

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        server = self.server
        with server.lock:
            server.requests.append(request)
            reply = server.script.pop(0) if server.script else ErrorResponse(400, code="script_exhausted")
            request_number = len(server.requests)
        if callable(reply):
            reply = reply(request)
        with contextlib.suppress(ConnectionError):
            if isinstance(reply, ErrorResponse):
                error = {"message": "Rejected.", "type": reply.code, "code": reply.code}
                self.send_json(reply.status, {"error": error}, reply.headers)
            else:
                self.send_completion(
                    Reply(reply) if isinstance(reply, str) else reply, request_number, request.get("stream")
                )

    def send_headers(self, status, headers):
        self.send_response(status)
        for name, value in {"Connection": "close", **headers}.items():
            self.send_header(name, value)
        self.end_headers()

    def send_json(self, status, body, headers):
        data = json.dumps(body).encode()
        self.send_headers(status, {"Content-Type": "application/json", "Content-Length": str(len(data)), **headers})
        self.wfile.write(data)

    def send_completion(self, reply, request_number, is_streaming):
        common_fields = {"id": f"chat{request_number}", "created": 1_700_000_000, "model": "mock"}
        usage = (
            {"usage": {"prompt_tokens": 20, "completion_tokens": 10, "total_tokens": TOKENS_PER_REPLY}}
            if reply.has_usage
            else {}
        )
        tool_calls = [
            {
                "index": index,
                "id": f"c{request_number}_{index}",
                "type": "function",
                "function": {"name": name, "arguments": text},
            }
            for index, (name, text) in enumerate((name, json.dumps(args)) for name, args in reply.tool_calls)
        ]
        finish_reason = "tool_calls" if tool_calls else "stop"
        if not is_streaming and reply.interruption == "hang":
            return self.server.closing.wait()
        if not is_streaming:
            message = {"role": "assistant", "content": reply.text or None, "tool_calls": tool_calls or None}
            choices = [{"index": 0, "message": message, "finish_reason": finish_reason}]
            return self.send_json(200, {**common_fields, "object": "chat.completion", "choices": choices, **usage}, {})

        def write_chunk(text):
            self.wfile.write(b"%x\r\n%s\r\n" % (len(text), text.encode()))

        def send_event(**body):
            write_chunk(f"data: {json.dumps({**common_fields, 'object': 'chat.completion.chunk', **body})}\n\n")

        self.send_headers(200, {"Content-Type": "text/event-stream", "Transfer-Encoding": "chunked"})
        deltas = [{"content": word} for word in re.findall(r"\S+\s*", reply.text)]
        for delta in [{"role": "assistant"}, *deltas, *({"tool_calls": [call]} for call in tool_calls)]:
            send_event(choices=[{"index": 0, "delta": delta, "finish_reason": None}])
        if reply.interruption == "hang":
            self.server.closing.wait()
        if not reply.interruption:
            send_event(choices=[{"index": 0, "delta": {}, "finish_reason": finish_reason}])
            if usage:
                send_event(choices=[], **usage)
            write_chunk("data: [DONE]\n\n")
        if reply.interruption in ("", "clean"):
            write_chunk("")


@contextlib.contextmanager
def run_model_server():
    """Yield a server with a `url`, a `script` of its remaining replies, and the `requests` that it has received.

    An entry of the script is text, a `Reply`, a `ErrorResponse`, or a function from the request's JSON to one of them.
    """
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        server.script, server.requests = [], []
        server.lock, server.closing = threading.Lock(), threading.Event()
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()
            thread.join()


@pytest.fixture
def server(monkeypatch):
    """A model server, which is also where a model given by name sends its requests."""
    with run_model_server() as server:
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        monkeypatch.setenv("OPENAI_API_KEY", "none")
        yield server


def create_model(url):
    return OpenAIChatModel("mock", provider=OpenAIProvider(base_url=url, api_key="none"))


def get_displayed_text(chunks):
    """Return the text that a reader displays if each attempt's chunks replace those of earlier attempts."""
    last_attempt = max((chunk.attempt for chunk in chunks), default=0)
    return "".join(chunk.text for chunk in chunks if chunk.attempt == last_attempt)
