"""An OTLP/HTTP receiver on loopback that decodes the protobuf requests."""

import contextlib
import gzip
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

_REQUEST_TYPES = {"/v1/traces": ExportTraceServiceRequest, "/v1/metrics": ExportMetricsServiceRequest}


class _RequestHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        receiver, body = self.server, self.rfile.read(int(self.headers["Content-Length"]))
        receiver.accepting_event.wait()
        if self.headers["Content-Encoding"] == "gzip":
            body = gzip.decompress(body)
        receiver.requests[self.path].append(_REQUEST_TYPES[self.path].FromString(body))
        receiver.headers.append(self.headers)
        with contextlib.suppress(ConnectionError):  # The exporter has timed out.
            self.send_response(receiver.status_code)
            self.send_header("Content-Length", "0")
            self.end_headers()

    def log_message(self, *_):
        pass


class OtlpReceiver(ThreadingHTTPServer):
    """Stores `requests` by path and their `headers`. Responds with `status_code`, once `accepting_event` is set."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _RequestHandler)
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.requests = {path: [] for path in _REQUEST_TYPES}
        self.headers = []
        self.status_code = 200
        self.accepting_event = threading.Event()
        self.accepting_event.set()

    def list_spans(self):
        groups = [group for request in self.requests["/v1/traces"] for group in request.resource_spans]
        return [span for group in groups for scope in group.scope_spans for span in scope.spans]


@contextlib.contextmanager
def run_otlp_receiver():
    with OtlpReceiver() as receiver:
        threading.Thread(target=receiver.serve_forever, args=(0.02,)).start()
        try:
            yield receiver
        finally:
            receiver.shutdown()
