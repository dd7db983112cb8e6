"""The spans and metrics that a system exports through OpenTelemetry."""

import asyncio
import json
import subprocess
import sys

import pydantic_ai
import pytest
from opentelemetry import metrics, trace
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.sdk.trace.sampling import ALWAYS_OFF, ParentBased
from prometheus_client.parser import text_string_to_metric_families
from pydantic_ai.models.instrumented import InstrumentationSettings

from raybus import Agent, App, Bridge, Context, Human, Message, llm, on, testing
from raybus.actors.broker.telemetry import interceptor
from raybus.actors.broker.telemetry import spans as span_module
from raybus.cluster import telemetry
from raybus.cluster.server_clients import connect_redis
from tests.apps.retried_join import Start, build_app
from tests.support.otlp_receiver import run_otlp_receiver
from tests.support.paths import REPOSITORY_ROOT
from tests.support.polling import wait_until
from tests.support.ports import find_free_port
from tests.support.processes import run_script


class Job(Message):
    mode: str = ""


class Left(Message):
    pass


class Right(Message):
    pass


class Lookup(Message):
    pass


class Found(Message):
    pass


class Assembly(Message):
    pass


def emit_user_span(name):
    with trace.get_tracer("user").start_as_current_span(name):
        pass


class Splitter(Agent):
    @on
    async def split(self, job: Job, ctx: Context) -> list[Left | Right]:
        emit_user_span("split")
        ctx.spend(5)
        if job.mode == "hang":
            await asyncio.Event().wait()
        if job.mode == "hang once" and ctx.attempt == 1:
            await asyncio.Event().wait()
        if job.mode == "fail once" and ctx.attempt == 1:
            raise KeyError("no such key")
        await ctx.ask(Lookup(), Found)
        return [Left(), Right()]


class Finder(Agent):
    @on
    def find(self, lookup: Lookup) -> Found:
        emit_user_span("find")
        return Found()


class Joiner(Agent):
    @on
    async def join(self, left: Left, right: Right) -> Assembly:
        return Assembly()


def build_parts_app(**options):
    return App("parts", Splitter.options(**options), Finder, Joiner, outputs=[Assembly])


class SpanRecorder:
    def __init__(self, monkeypatch, **options):
        self.exporter = InMemorySpanExporter()
        provider = TracerProvider(shutdown_on_exit=False, **options)
        provider.add_span_processor(SimpleSpanProcessor(self.exporter))
        monkeypatch.setattr(trace, "_TRACER_PROVIDER", provider)

    def find_spans(self, name):
        return [span for span in self.exporter.get_finished_spans() if span.name == name]

    def check_tree(self):
        """Assert that the spans form one tree, and return the path of each span."""
        spans = self.exporter.get_finished_spans()
        spans_by_id = {span.context.span_id: span for span in spans}
        assert len(spans_by_id) == len(spans)
        assert len({span.context.trace_id for span in spans}) == 1
        assert sum(span.parent is None for span in spans) == 1

        def format_path(span):
            return (
                span.name if span.parent is None else f"{format_path(spans_by_id[span.parent.span_id])} > {span.name}"
            )

        return [format_path(span) for span in spans]


@pytest.fixture
def traces(monkeypatch):
    return SpanRecorder(monkeypatch)


async def test_run_forms_one_trace_under_caller_span(traces):
    async with testing.start(build_parts_app()) as system:
        with trace.get_tracer("user").start_as_current_span("request"):
            result = await system.run(Job(mode="private"))
        events = await (await system.get(result.id)).events()
    turn_path = "request > invoke_workflow parts > send job > process job"
    paths = traces.check_tree()
    assert f"{turn_path} > split" in paths
    assert f"{turn_path} > send lookup > process lookup > find" in paths
    (join,) = [span for span in traces.exporter.get_finished_spans() if span.links]
    parts = traces.find_spans("send left") + traces.find_spans("send right")
    assert {link.context.span_id for link in join.links} == {span.context.span_id for span in parts}
    (process,), (user_span,) = traces.find_spans("process job"), traces.find_spans("split")
    assert process.start_time <= user_span.start_time <= user_span.end_time <= process.end_time
    assert process.kind is trace.SpanKind.CONSUMER
    assert process.attributes["gen_ai.agent.name"] == "splitter"
    assert traces.find_spans("invoke_workflow parts")[0].attributes["raybus.tokens"] == 5
    assert f"{traces.find_spans('send job')[0].context.span_id:016x}" in events[0].traceparent
    assert not any("private" in span.to_json() for span in traces.exporter.get_finished_spans())


async def test_external_trace_id_is_propagated_with_tracing_on(traces, redis_server):
    class Echo(Agent):
        @on
        async def echo(self, left: Left) -> Right:
            emit_user_span("echo")
            return Right()

    entry = {"event_id": "1", "event_type": "left", "trace_id": "order 17", "payload": {}}
    app = App("shop", Echo, Bridge(redis_server.url, inbound=[Left], outbound=[Right]))
    async with testing.start(app), await connect_redis(redis_server.url) as client:
        await client.xadd("shop:in", {"event": json.dumps(entry)})
        ((_, fields),) = await wait_until(lambda: client.xrange("shop:out"))
    sent = json.loads(fields[b"event"])
    assert (sent["trace_id"], len(sent["traceparent"])) == ("order 17", 55)
    (user_span,) = traces.find_spans("echo")
    assert f"{user_span.context.trace_id:032x}" == sent["traceparent"][3:35]


async def test_spans_include_payloads_and_exception_messages_when_capture_is_enabled(traces, monkeypatch):
    monkeypatch.setenv(span_module.CAPTURE_CONTENT_VARIABLE, "true")
    async with testing.start(build_parts_app()) as system:
        await system.run(Job(mode="fail once"), check=False)
    assert traces.find_spans("send job")[0].attributes["raybus.payload"] == '{"mode":"fail once"}'
    assert traces.find_spans("process job")[0].status.description == "KeyError: 'no such key'"


async def test_each_attempt_has_span_and_failed_attempt_has_traceback_without_message(traces):
    async with testing.start(build_parts_app(retries=1)) as system:
        run = await system.publish(Job(mode="fail once"))
        await system.advance(60)
        await run.result()
    traces.check_tree()
    first, second = traces.find_spans("process job")
    assert first.status.description == "KeyError"
    assert "no such key" not in first.to_json()
    assert "in split" in first.events[0].attributes["exception.stacktrace"]
    assert (second.status.is_ok, second.attributes["raybus.attempt"]) == (True, 2)


async def test_failed_run_and_its_retry_share_trace(traces):
    async with testing.start(build_parts_app()) as system:
        run = await system.publish(Job(mode="fail once"))
        await run.result(check=False)
        await run.retry()
        await run.result()
    assert "invoke_workflow parts > send job > process job > send error.job" in traces.check_tree()
    assert traces.find_spans("invoke_workflow parts")[0].attributes["error.type"] == "error"
    assert traces.find_spans("retry parts")[0].attributes["raybus.status"] == "done"


async def test_join_that_fires_again_after_retry_links_all_parts(traces):
    async with testing.start(build_app()) as system:
        run = await system.publish(Start())
        await run.result(check=False)
        await run.retry()
        await run.result()
    traces.check_tree()
    sent = [span.context.span_id for span in traces.find_spans("send branch_result")]
    linked = [{link.context.span_id for link in span.links} for span in traces.find_spans("process branch_result")]
    assert linked == [{sent[0]}, set(sent)]


async def test_cancelled_attempt_is_parent_of_its_spans(traces):
    async with testing.start(build_parts_app()) as system:
        run = await system.publish(Job(mode="hang"))
        await wait_until(lambda: traces.find_spans("split"))
        await run.cancel()
    traces.check_tree()
    assert traces.find_spans("process job")[0].attributes["raybus.outcome"] == "cancelled"


@pytest.mark.parametrize("process_name", ["splitter", "broker"])
async def test_crash_sets_error_status_and_keeps_trace_connected(traces, process_name):
    async with testing.start(build_parts_app()) as system:
        run = await system.publish(Job(mode="hang once"))
        await wait_until(lambda: traces.find_spans("split"))
        await run.status()
        await system.crash(process_name)
        await run.result()
    traces.check_tree()
    assert [span.status.is_ok for span in traces.find_spans("process job")] == [False, True]


async def test_new_broker_rebuilds_spans_that_predecessor_did_not_export(traces, monkeypatch):
    async def skip_export(self):
        pass

    async with testing.start(build_parts_app()) as system:
        with monkeypatch.context() as patch:
            patch.setattr(span_module.SpanBuilder, "emit_pending_spans", lambda self: None)
            patch.setattr(interceptor.TelemetryInterceptor, "_export_spans", lambda self, timeout: skip_export(self))
            await system.run(Job())
            await system.crash("broker")
        await system.runs()
    assert "invoke_workflow parts > send job > process job > split" in traces.check_tree()


class Scheduler(Agent):
    @on
    async def defer(self, job: Job, ctx: Context) -> None:
        ctx.publish(Lookup(), delay=60)
        ctx.publish(Assembly(), session="other")


async def test_timers_human_requests_and_spawned_runs_stay_in_trace(traces, tmp_path):
    app = App("slow", Scheduler, Human(Lookup, Found), outputs=[Found, Assembly])
    async with testing.start(app, journal=tmp_path) as system:
        run = await system.publish(Job())
        await system.advance(61)
    async with testing.start(app, journal=tmp_path) as system:
        await system.answer((await system.requests())[0].id, Found())
        await (await system.get(run.id)).result()
    turn_path, paths = "invoke_workflow slow > send job > process job", traces.check_tree()
    assert f"{turn_path} > delay lookup > send lookup > process lookup > send found" in paths
    assert f"{turn_path} > invoke_workflow slow > send assembly" in paths


async def test_unsampled_run_has_no_spans(monkeypatch):
    traces = SpanRecorder(monkeypatch, sampler=ParentBased(ALWAYS_OFF))
    async with testing.start(build_parts_app()) as system:
        await system.run(Job())
    assert not traces.exporter.get_finished_spans()


async def test_metrics_count_turns_tokens_failures_and_restarts(monkeypatch):
    reader = InMemoryMetricReader()
    monkeypatch.setattr(metrics._internal, "_METER_PROVIDER", MeterProvider([reader], shutdown_on_exit=False))

    def find_points(name, **expected):
        (scope,) = reader.get_metrics_data().resource_metrics[0].scope_metrics
        all_points = [point for metric in scope.metrics if metric.name == name for point in metric.data.data_points]
        return [point for point in all_points if set(expected.values()) <= set(point.attributes.values())]

    async with testing.start(build_parts_app(concurrency=1)) as system:
        await system.run(Job())
        await system.run(Job(mode="fail once"), check=False)
        await system.crash("finder")
        assert find_points("raybus.turns", agent="splitter", outcome="committed")[0].value == 1
        assert find_points("raybus.turn.duration", agent="splitter", outcome="failed")[0].count == 1
        assert find_points("raybus.tokens")[0].value == 10
        assert find_points("raybus.dead_letters", reason="error")[0].value == 1
        assert find_points("raybus.restarts", child="finder")[0].value == 1
        await asyncio.gather(*(system.run(Job()) for _ in range(20)))
        assert find_points("raybus.turns", agent="joiner")[0].value == 21
        assert find_points("raybus.turn.duration", agent="joiner")[0].count == 21
        for _ in range(4):
            await system.publish(Job(mode="hang"))
        await wait_until(lambda: find_points("raybus.mailbox.depth", agent="splitter")[0].value == 3)
        for run in await system.runs("running"):
            await run.cancel()


async def test_tenant_priority_and_usage_reach_spans_and_metrics(traces, monkeypatch):
    reader = InMemoryMetricReader()
    monkeypatch.setattr(metrics._internal, "_METER_PROVIDER", MeterProvider([reader], shutdown_on_exit=False))
    async with testing.start(build_parts_app()) as system:
        await system.run(Job(), tenant="acme", priority=7)
    (run_span,), (turn_span,) = traces.find_spans("invoke_workflow parts"), traces.find_spans("process job")
    assert (turn_span.attributes["raybus.tenant"], turn_span.attributes["raybus.priority"]) == ("acme", 7)
    assert (run_span.attributes["raybus.tenant"], run_span.attributes["raybus.usage.input_tokens"]) == ("acme", 5)
    (scope,) = reader.get_metrics_data().resource_metrics[0].scope_metrics
    totals = {
        metric.name: sum(point.value for point in metric.data.data_points)
        for metric in scope.metrics
        if {"acme", "high"} <= set(metric.data.data_points[0].attributes.values())
    }
    assert totals == {
        "raybus.usage.requests": 1,
        "raybus.usage.tokens": 5,
        "raybus.usage.cost": 0,
        "raybus.tenant.runs": 1,
    }


def test_opentelemetry_is_not_imported_with_tracing_off():
    script = """
import asyncio, sys
from raybus import *
from raybus import testing
class Ping(Message): pass
class Sink(Agent):
    @on
    async def handle_ping(self, ping: Ping, ctx: Context) -> None: assert ctx.event.traceparent is None
async def main():
    async with testing.start(App("off", Sink)) as system:
        await system.run(Ping())
asyncio.run(main())
print([name for name in sys.modules if "telemetry" in name])
"""
    assert subprocess.check_output([sys.executable, "-c", script], cwd=REPOSITORY_ROOT, text=True) == "[]\n"


def test_missing_exporter_is_named_in_log(monkeypatch, caplog):
    monkeypatch.setenv("OTEL_TRACES_EXPORTER", "nonesuch")
    telemetry.install_providers("shop", is_driver=True)
    assert "'nonesuch', which is not installed" in caplog.text


@pytest.fixture
def collector():
    """An OTLP receiver: its endpoint, and the decoded requests by path."""
    with run_otlp_receiver() as receiver:
        yield receiver.endpoint, receiver.requests


def test_trace_crosses_processes_and_survives_their_crashes(collector):
    endpoint, received = collector
    script = REPOSITORY_ROOT / "tests/scripts/traced_app.py"
    env = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": endpoint,
        "OTEL_METRICS_EXPORTER": "otlp,prometheus",
        "OTEL_EXPORTER_PROMETHEUS_PORT": str(find_free_port()),
        "RAY_ADDRESS": "local",
    }
    process = run_script(script, "kill-broker", env=env)
    assert process.returncode == 0, process.stderr
    scraped_values = {
        sample.name: sample.value
        for family in text_string_to_metric_families(process.stdout)
        for sample in family.samples
    }
    assert (scraped_values["raybus_tokens_total"], scraped_values["raybus_restarts_total"]) == (7, 1)

    spans, pids = {}, {}
    for group in (group for request in received["/v1/traces"] for group in request.resource_spans):
        resource = {attribute.key: attribute.value for attribute in group.resource.attributes}
        assert resource["service.name"].string_value == "shop"
        for span in (span for scope in group.scope_spans for span in scope.spans):
            spans[span.span_id], pids[span.name] = span, resource["process.pid"].int_value
    assert len({span.trace_id for span in spans.values()}) == 1
    assert [span.name for span in spans.values() if span.parent_span_id not in spans] == ["invoke_workflow shop"]
    assert len({pids[name] for name in ("pick", "pack 1", "pack 2", "post")}) == 4
    parents = {span.name: spans.get(span.parent_span_id) for span in spans.values()}
    killed_span, retried_span = parents["pack 1"], parents["pack 2"]
    assert killed_span.name == retried_span.name == "process picked"
    assert [span for span in spans.values() if span.status.code == span.status.STATUS_CODE_ERROR] == [killed_span]
    assert "hunter2" not in str(received)
    assert "raybus.restarts" in str(received["/v1/metrics"])


class ModelCaller(Agent):
    def __init__(self):
        pydantic_ai.Agent.instrument_all(InstrumentationSettings(include_content=False))

    @on
    async def call_model(self, job: Job, ctx: Context) -> None:
        await llm.run(ctx, pydantic_ai.Agent("test"), job.mode)


async def test_model_spans_nest_in_attempt_span(traces):
    try:
        async with testing.start(App("assistant", ModelCaller)) as system:
            await system.run(Job(mode="private"))
    finally:
        pydantic_ai.Agent.instrument_all(False)
    assert any(path.endswith("> chat test") and "> process job >" in path for path in traces.check_tree())
    assert not any("private" in span.to_json() for span in traces.exporter.get_finished_spans())
