"""An OTLP/HTTP collector that only counts the runs' root spans. A POST to `/count` returns that count."""

import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

_ROOT_SPAN_NAME = b"invoke_workflow bench"
_request_span_counts: list[int] = []


class _CountingHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"  # Keeps the connection open, as a real collector does.

    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if self.path == "/v1/traces":
            _request_span_counts.append(body.count(_ROOT_SPAN_NAME))
        response = str(sum(_request_span_counts)).encode() if self.path == "/count" else b""
        self.send_response_only(200)
        self.send_header("content-length", str(len(response)))
        self.end_headers()
        self.wfile.write(response)


if __name__ == "__main__":
    server = ThreadingHTTPServer(("127.0.0.1", 0), _CountingHandler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    print(f"http://127.0.0.1:{server.server_port}", flush=True)
    sys.stdin.readline()
