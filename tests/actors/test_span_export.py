"""The export path of the provider that raybus installs, against an OTLP receiver on loopback."""

import asyncio
import os
import threading
from collections import Counter
from hashlib import blake2b

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from opentelemetry import metrics, trace
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics._internal import _view_instrument_match
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.metrics.view import ExponentialBucketHistogramAggregation, View
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace.export import SimpleSpanProcessor, SpanExporter, SpanExportResult
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from raybus import Agent, App, Context, Message, on, testing
from raybus.actors import opentelemetry_internals, otlp_encoding, span_export
from raybus.actors.broker.telemetry import emitter, interceptor
from raybus.actors.broker.telemetry import spans as span_module
from raybus.cluster import telemetry
from tests.support.otlp_receiver import run_otlp_receiver

TRACEPARENT = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"


class Job(Message):
    text: str = ""


class Left(Message):
    pass


class Right(Message):
    pass


class Assembly(Message):
    pass


class Splitter(Agent):
    @on
    async def split(self, job: Job, ctx: Context) -> list[Left | Right]:
        if job.text == "fail":
            raise KeyError("no such key")
        ctx.spend(300)
        return [Left(), Right()]


class Joiner(Agent):
    @on
    async def join(self, left: Left, right: Right) -> Assembly:
        return Assembly()


APP = App("parts", Splitter, Joiner, outputs=[Assembly])
SPANS_PER_RUN = 7


@pytest.fixture
def receiver():
    with run_otlp_receiver() as receiver:
        yield receiver


@pytest.fixture
def install_provider(receiver, monkeypatch):
    """Return a function that sets `OTEL_{name}` for each keyword argument, and installs raybus's tracer provider."""
    providers = []
    monkeypatch.setattr(telemetry, "_installed_providers", providers)
    monkeypatch.setattr(telemetry, "_span_queues", [])
    monkeypatch.setattr(trace, "_TRACER_PROVIDER", None)
    monkeypatch.setattr(trace, "set_tracer_provider", lambda provider: setattr(trace, "_TRACER_PROVIDER", provider))

    def install(**variables):
        for name, value in {"EXPORTER_OTLP_TRACES_ENDPOINT": f"{receiver.endpoint}/v1/traces", **variables}.items():
            monkeypatch.setenv(f"OTEL_{name}", value)
        telemetry.install_providers("parts")
        return providers[0]

    yield install
    receiver.accepting_event.set()
    for provider in providers:
        provider.shutdown()


@pytest.fixture
def get_drop_counts(monkeypatch):
    reader = InMemoryMetricReader()
    monkeypatch.setattr(metrics._internal, "_METER_PROVIDER", MeterProvider([reader], shutdown_on_exit=False))

    def get_counts():
        (scope,) = reader.get_metrics_data().resource_metrics[0].scope_metrics
        points = [p for m in scope.metrics if m.name == "raybus.spans.dropped" for p in m.data.data_points]
        return {point.attributes["error.type"]: point.value for point in points}

    return get_counts


async def run_jobs(run_count, text=""):
    async with testing.start(APP) as system:
        await asyncio.gather(*(system.run(Job(text=text), check=False) for _ in range(run_count)))


def encode_test_spans(span_count):
    shared_fields = otlp_encoding.encode_shared_fields("test", trace.SpanKind.INTERNAL, {})
    return [otlp_encoding.encode_span(shared_fields, TRACEPARENT, "", 1, 2, {}, ())] * span_count


async def test_encoded_spans_equal_sdk_spans(receiver, install_provider, monkeypatch):
    provider = install_provider(INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT="true")
    reference_exporter = InMemorySpanExporter()
    reference_provider = span_export.QueueingTracerProvider([reference_exporter], provider.resource)
    reference_emitter = emitter.SpanEmitter(
        reference_provider, reference_provider.get_tracer("raybus"), captures_content=True
    )
    emit_spans = emitter.SpanEmitter.emit_spans
    monkeypatch.setattr(
        emitter.SpanEmitter,
        "emit_spans",
        lambda self, spans: (emit_spans(self, spans), emit_spans(reference_emitter, spans)),
    )
    async with testing.start(APP) as system:
        await system.run(Job(text="żółć " * 4000), "séance" * 30)
        with trace.use_span(trace.NonRecordingSpan(emitter.parse_traceparent(TRACEPARENT))):
            await system.run(Job(text="fail"), check=False)
    reference_provider.shutdown()

    assert (provider.accepts_encoded_spans, reference_provider.accepts_encoded_spans) == (True, False)
    (expected,) = encode_spans(reference_exporter.get_finished_spans()).resource_spans
    (expected_scope,) = expected.scope_spans
    for request in receiver.requests["/v1/traces"]:
        (actual,) = request.resource_spans
        assert (actual.resource, actual.scope_spans[0].scope) == (expected.resource, expected_scope.scope)
    spans = receiver.list_spans()
    assert {span.span_id: span for span in spans} == {span.span_id: span for span in expected_scope.spans}
    assert len(spans) == len(expected_scope.spans) > SPANS_PER_RUN
    assert any(span.links for span in spans)
    assert any(span.events for span in spans)


@settings(max_examples=50, deadline=None, derandomize=True)
@given(
    st.dictionaries(
        st.text(min_size=1),
        st.text()
        | st.integers(-(2**63), 2**63 - 1)
        | st.sampled_from([100, 127, 128, 16_383, 16_384]).map("x".__mul__),
    )
)
def test_attributes_survive_protobuf_decoding(attributes):
    encoded_span = otlp_encoding.encode_span(b"", TRACEPARENT, "", 1, 2, attributes, ())
    request = otlp_encoding.RequestEncoder(Resource({})).encode_request([encoded_span])
    (span,) = ExportTraceServiceRequest.FromString(request).resource_spans[0].scope_spans[0].spans
    assert {item.key: getattr(item.value, item.value.WhichOneof("value")) for item in span.attributes} == attributes


async def test_span_ids_are_derived_as_in_stored_journals(receiver, install_provider):
    install_provider()
    async with testing.start(APP) as system:
        run = await system.publish(Job())
        await run.result()
        event = (await run.events())[0]
    (span,) = [span for span in receiver.list_spans() if span.name == "send job"]
    assert span.span_id.hex() == event.traceparent[36:52]
    envelope = span_module.records.Envelope(3, "job", b"", (), 1_700_000_000.125)
    for run_id in ("r1", "it's \\ é"):
        key = repr((TRACEPARENT[3:35], run_id, ("send", envelope.id, envelope.time))).encode()
        traceparent = span_module._derive_event_traceparent(TRACEPARENT, run_id, envelope)
        assert traceparent[36:52] == blake2b(key, digest_size=8).hexdigest()


async def test_variables_apply_to_encoded_spans(receiver, install_provider):
    provider = install_provider(
        EXPORTER_OTLP_HEADERS="authorization=Bearer%20abc",
        EXPORTER_OTLP_COMPRESSION="gzip",
        RESOURCE_ATTRIBUTES="deployment.environment.name=staging",
        BSP_MAX_EXPORT_BATCH_SIZE="3",
    )
    await run_jobs(1)
    assert provider.accepts_encoded_spans
    assert len(receiver.list_spans()) == SPANS_PER_RUN
    assert {(item["authorization"], item["content-encoding"]) for item in receiver.headers} == {("Bearer abc", "gzip")}
    for request in receiver.requests["/v1/traces"]:
        assert "staging" in str(request.resource_spans[0].resource)
        assert len(request.resource_spans[0].scope_spans[0].spans) <= 3


async def test_sampler_variable_keeps_whole_traces(receiver, install_provider):
    install_provider(TRACES_SAMPLER="traceidratio", TRACES_SAMPLER_ARG="0.5")
    await run_jobs(40)
    spans = receiver.list_spans()
    trace_count = len({span.trace_id for span in spans})
    assert 0 < trace_count < 40
    assert len(spans) == trace_count * SPANS_PER_RUN


async def test_attribute_length_limit_applies(receiver, install_provider):
    install_provider(ATTRIBUTE_VALUE_LENGTH_LIMIT="4")
    await run_jobs(1)
    assert max(len(item.value.string_value) for span in receiver.list_spans() for item in span.attributes) == 4


async def test_processor_added_to_installed_provider_gets_all_spans(receiver, install_provider):
    exporter = InMemorySpanExporter()
    install_provider().add_span_processor(SimpleSpanProcessor(exporter))
    await run_jobs(1)
    assert len(exporter.get_finished_spans()) == len(receiver.list_spans()) == SPANS_PER_RUN


async def test_large_payloads_are_split_across_requests(receiver, install_provider):
    install_provider(INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT="true")
    await run_jobs(80, "x" * 15_000)
    assert len(receiver.list_spans()) == 80 * SPANS_PER_RUN
    assert max(int(item["content-length"]) for item in receiver.headers) < 2**20


def test_full_queue_counts_every_drop_and_throttles_log(receiver, install_provider, get_drop_counts, caplog):
    provider = install_provider(BSP_MAX_QUEUE_SIZE="10")
    receiver.accepting_event.clear()
    for _ in range(20):
        provider.queues[0].put_encoded_spans(encode_test_spans(3))
        provider.get_tracer("user").start_span("user").end()
    assert caplog.text.count("Dropped") == 1
    receiver.accepting_event.set()
    asyncio.run(telemetry.flush_providers())
    assert (len(receiver.list_spans()), get_drop_counts()) == (10, {"queue_full": 70})
    assert sum(record.args[0] for record in caplog.records if record.msg.startswith("Dropped")) == 70


async def test_rejected_export_is_counted(receiver, install_provider, get_drop_counts, caplog):
    install_provider()
    receiver.status_code = 400
    await run_jobs(2)
    assert get_drop_counts() == {"export_failed": 2 * SPANS_PER_RUN}
    assert "their export failed" in caplog.text


def test_timeout_variable_bounds_export(receiver, install_provider, get_drop_counts):
    provider = install_provider(EXPORTER_OTLP_TIMEOUT="0.1")
    receiver.accepting_event.clear()
    provider.queues[0].put_encoded_spans(encode_test_spans(3))
    assert provider.force_flush(5000)
    assert get_drop_counts() == {"export_failed": 3}


async def skip_export(self, timeout):
    pass


async def test_recovered_spans_equal_live_spans_except_for_start_time(receiver, install_provider, monkeypatch):
    provider = install_provider()
    monkeypatch.setattr(interceptor.TelemetryInterceptor, "_export_spans", skip_export)
    async with testing.start(APP) as system:
        await system.run(Job())
        await system.crash("broker")
        await system.runs()
    await asyncio.to_thread(provider.force_flush)
    spans = receiver.list_spans()
    for span in spans:
        span.ClearField("start_time_unix_nano")
    assert list(Counter(span.SerializeToString() for span in spans).values()) == [2] * SPANS_PER_RUN


async def test_recovered_spans_are_exported_beyond_queue_size(receiver, install_provider, monkeypatch):
    install_provider(BSP_MAX_QUEUE_SIZE="10")
    async with testing.start(APP) as system:
        with monkeypatch.context() as patch:
            patch.setattr(span_module.SpanBuilder, "emit_pending_spans", lambda self: None)
            patch.setattr(interceptor.TelemetryInterceptor, "_export_spans", skip_export)
            await asyncio.gather(*(system.run(Job()) for _ in range(10)))
            await system.crash("broker")
        await system.runs()
    assert len({span.span_id for span in receiver.list_spans()}) == 10 * SPANS_PER_RUN


def test_flush_returns_while_spans_keep_arriving():
    stop_event = threading.Event()

    class RefillingExporter(SpanExporter):
        def export(self, spans):
            if not stop_event.is_set():
                provider.get_tracer("user").start_span("next").end()
            return SpanExportResult.SUCCESS

    provider = span_export.QueueingTracerProvider([RefillingExporter()], Resource({}))
    provider.get_tracer("user").start_span("first").end()
    assert provider.force_flush(5000)
    stop_event.set()
    provider.shutdown()


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_forked_child_exports_only_its_own_spans(receiver, install_provider):
    provider = install_provider()
    provider.get_tracer("user").start_span("parent").end()
    if not (pid := os.fork()):
        try:
            provider.get_tracer("user").start_span("child").end()
            provider.force_flush(5000)
        finally:
            os._exit(0)
    os.waitpid(pid, 0)
    provider.force_flush()
    assert sorted(span.name for span in receiver.list_spans()) == ["child", "parent"]


@pytest.mark.parametrize("has_private_api", [True, False])
def test_bulk_histogram_recording_equals_single_recording(has_private_api, monkeypatch):
    values, attributes = [index / 7 for index in range(100)], {"agent": "a", "outcome": "committed"}

    def collect_points(record_values):
        readers = [InMemoryMetricReader(), InMemoryMetricReader()]
        views = [
            View(instrument_name="duration", name="by_agent", attribute_keys={"agent"}),
            View(instrument_name="duration", name="exponential", aggregation=ExponentialBucketHistogramAggregation()),
        ]
        provider = MeterProvider(readers, views=views, shutdown_on_exit=False)
        record_values(provider.get_meter("test").create_histogram("duration"))
        return [
            {name: value for name, value in vars(point).items() if not name.endswith("unix_nano")}
            for reader in readers
            for metric in reader.get_metrics_data().resource_metrics[0].scope_metrics[0].metrics
            for point in metric.data.data_points
        ]

    def raise_attribute_error(*_):
        raise AttributeError

    expected_points = collect_points(lambda histogram: [histogram.record(value, attributes) for value in values])
    if not has_private_api:
        monkeypatch.setattr(opentelemetry_internals, "_list_histogram_streams", raise_attribute_error)
    match_class, measurements = _view_instrument_match._ViewInstrumentMatch, []
    consume = match_class.consume_measurement
    monkeypatch.setattr(match_class, "consume_measurement", lambda *args: measurements.append(consume(*args)))
    points = collect_points(lambda item: opentelemetry_internals.record_histogram_values(item, values, attributes))
    assert points == expected_points
    assert len(measurements) == (4 if has_private_api else 400)
