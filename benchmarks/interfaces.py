"""Times one run through each interface and on each journal, with small and large messages that an agent returns.

The interfaces alternate within each round, and every result is checked. It needs the extras `mcp`, `a2a` and `ag-ui`.
"""

import argparse
import contextlib
import http.client
import itertools
import statistics
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial

import msgspec
import uvloop

import report
from interfaces_app import Document, Row, Table, app
from raybus import Message, System, connect
from scratch import create_scratch_directory
from servers import find_free_port, run_nats_server, run_redis_server, run_server
from texts import derive_text, generate_words

END_MARKER = "end of the message"
MCP_VERSION = "2026-07-28"

Call = Callable[[Message], Awaitable[float | None]]
"""Runs a message and returns the seconds that it took, or `None` if the interface cannot carry it."""

_ids = map(str, itertools.count())


def build_document(size_bytes: int) -> Document:
    return Document(text=generate_words(size_bytes, seed=size_bytes) + END_MARKER)


def build_table(row_count: int) -> Table:
    rows = [Row(index=index, title=derive_text(f"{index:40}")) for index in range(row_count - 1)]
    return Table(name="orders", rows=[*rows, Row(index=row_count, title=END_MARKER)])


INPUTS: dict[str, Callable[[], Message]] = {
    "200 B": partial(build_document, 200),
    "1 MB": partial(build_document, 1_000_000),
    "10 MB": partial(build_document, 10_000_000),
    "1,000 rows": partial(build_table, 1_000),
    "10,000 rows": partial(build_table, 10_000),
}


def build_rpc_body(method: str, params: object) -> object:
    return {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}


def build_mcp_request(topic: str, fields: dict) -> tuple[str, object]:
    metadata = {
        "io.modelcontextprotocol/protocolVersion": MCP_VERSION,
        "io.modelcontextprotocol/clientCapabilities": {},
    }
    return "/mcp", build_rpc_body("tools/call", {"name": topic, "arguments": fields, "_meta": metadata})


def build_a2a_request(topic: str, fields: dict) -> tuple[str, object]:
    part = fields if topic == "document" else {"data": fields}
    message = {"messageId": next(_ids), "role": "ROLE_USER", "parts": [part]}
    return "/a2a", build_rpc_body("SendMessage", {"message": message})


def build_ag_ui_request(topic: str, fields: dict) -> tuple[str, object] | None:
    if topic != "document":
        return None
    message = {"id": next(_ids), "role": "user", "content": fields["text"]}
    return "/ag-ui", {"threadId": next(_ids), "runId": next(_ids), "messages": [message]}


REQUEST_BUILDERS = {
    "HTTP": lambda topic, fields: (f"/topics/{topic}?wait=60", fields),
    "JSON-RPC": lambda topic, fields: ("/rpc", build_rpc_body(topic, fields)),
    "MCP": build_mcp_request,
    "A2A": build_a2a_request,
    "AG-UI": build_ag_ui_request,
}


async def call_system(system: System, message: Message) -> float:
    started_at = time.perf_counter()
    output = (await system.run(message)).output
    seconds = time.perf_counter() - started_at
    if dict(output) != dict(message):
        raise AssertionError("Wrong answer: the output differs from the input")
    return seconds


async def call_gateway(port: int, interface: str, message: Message) -> float | None:
    """Encoding the request and parsing the response are the client's work, and are not timed."""
    if (request := REQUEST_BUILDERS[interface](message.__topic__, message.model_dump())) is None:
        return None
    headers = {
        "Content-Type": "application/json",
        "Accept": "application/json, text/event-stream",
        "A2A-Version": "1.0",
        "MCP-Protocol-Version": MCP_VERSION,
        "Mcp-Method": "tools/call",
        "Mcp-Name": message.__topic__,
    }
    path, body = request[0], msgspec.json.encode(request[1])
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.connect()
        started_at = time.perf_counter()
        connection.request("POST", path, body, headers)
        response = connection.getresponse().read()
        seconds = time.perf_counter() - started_at
    if END_MARKER.encode() not in response or len(response) < len(body) / 2:
        raise AssertionError(f"Wrong answer from {interface}: {response[:500]!r}")
    return seconds


@contextlib.asynccontextmanager
async def start_interfaces() -> AsyncIterator[dict[str, Call]]:
    """Yield the calls of `raybus serve` and of a client that is connected to it."""
    port = find_free_port()
    options = [word for protocol in ("--mcp", "--a2a") for name in ("Document", "Table") for word in (protocol, name)]
    with create_scratch_directory() as directory:
        command = (sys.executable, "-m", "raybus", "serve", "interfaces_app.py", "--ag-ui", "Document", *options)
        async with run_server(*command, "--port", port, "--journal", directory, port=port), connect(app.name) as system:
            calls = {name: partial(call_gateway, port, name) for name in REQUEST_BUILDERS}
            yield {"`connect`": partial(call_system, system), **calls}


@contextlib.asynccontextmanager
async def start_on_journal(name: str) -> AsyncIterator[dict[str, Call]]:
    with create_scratch_directory() as directory:
        servers = {"Redis": run_redis_server, "NATS": run_nats_server}
        journal = servers[name](directory) if name in servers else contextlib.nullcontext(str(directory))
        async with journal as location, app.start(location) as system:
            yield {f"`system.run`, {name}": partial(call_system, system)}


async def measure_calls(calls: dict[str, Call], round_count: int) -> list[list[str]]:
    """Return a row for each of `calls`, with its median for each input. The first round is a warm-up."""
    rows = {name: [name] for name in calls}
    for build_input in INPUTS.values():
        message = build_input()
        durations = {name: [] for name in calls}
        for _ in range(round_count + 1):
            for name, call in calls.items():
                durations[name].append(await call(message))
        for name, seconds in durations.items():
            rows[name].append("" if None in seconds else f"{statistics.median(seconds[1:]) * 1e3:,.1f}")
    return list(rows.values())


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--write-docs", action="store_true", help="replace the table in docs/benchmarks.md")
    options = parser.parse_args()
    rows = []
    for context in (*map(start_on_journal, ("directory", "Redis", "NATS")), start_interfaces()):
        async with context as calls:
            rows += await measure_calls(calls, options.rounds)
    print(table := report.format_table(["ms for one run", *INPUTS], rows))
    if options.write_docs:
        report.write_sections({"sizes": table})


if __name__ == "__main__":
    uvloop.run(main())
