"""raybus, through each of its interfaces, with default settings."""

import asyncio
import contextlib
import itertools
import json
import os
import sys
import time
from pathlib import Path

import msgspec
import uvloop

import raybus.testing
from harness import ReplyTracker, SystemUnderTest, check_answer
from servers import BENCHMARKS_DIRECTORY, JsonClient, run_module, run_nats_server, run_redis_server
from systems import apps
from workloads import Workload


@contextlib.asynccontextmanager
async def open_system(workload: Workload, system_context):
    async with system_context as system:
        yield SystemUnderTest(apps.build_run_function(system, workload))


def start_default(workload: Workload, directory: Path):
    return open_system(workload, apps.build_app(workload).start(directory))


def start_with_sync_handlers(workload: Workload, directory: Path):
    return open_system(
        workload, apps.build_app(workload, apps.build_pipeline(workload, apps.build_sync_agent)).start(directory)
    )


def start_with_steps(workload: Workload, directory: Path):
    return open_system(
        workload, apps.build_app(workload, apps.build_pipeline(workload, apps.build_step_agent)).start(directory)
    )


def start_with_memory_journal(workload: Workload, directory: Path):
    return open_system(workload, apps.build_app(workload).start("memory"))


def start_test_system(workload: Workload, directory: Path):
    return open_system(workload, raybus.testing.start(apps.build_app(workload)))


@contextlib.asynccontextmanager
async def open_system_with_server(workload: Workload, server: contextlib.AbstractAsyncContextManager[str]):
    async with server as url, open_system(workload, apps.build_app(workload).start(url)) as system_under_test:
        yield system_under_test


def start_with_redis_journal(workload: Workload, directory: Path):
    return open_system_with_server(workload, run_redis_server(directory))


def start_with_nats_journal(workload: Workload, directory: Path):
    return open_system_with_server(workload, run_nats_server(directory))


@contextlib.asynccontextmanager
async def start_with_map(workload: Workload, directory: Path):
    async with apps.build_app(workload).start(directory) as system:

        async def run_batch(deadline: float, in_flight: int) -> int:
            texts = workload.iterate_texts()
            numbers = itertools.takewhile(lambda _: time.perf_counter() < deadline, itertools.count())
            run_count = 0
            async for result in system.map((apps.Job(n=n, text=next(texts)) for n in numbers), concurrency=in_flight):
                check_answer(result.output.n, workload.get_expected_answer(run_count))
                run_count += 1
            return run_count

        yield SystemUnderTest(apps.build_run_function(system, workload), run_batch=run_batch)


@contextlib.asynccontextmanager
async def start_with_connect(workload: Workload, directory: Path):
    async with (
        run_module(__name__, "app", directory),
        open_system(workload, raybus.connect("bench")) as system_under_test,
    ):
        yield system_under_test


@contextlib.asynccontextmanager
async def start_with_http(workload: Workload, directory: Path):
    """Send one request per run."""
    async with run_module(__name__, "gateway", directory) as url:
        client, texts = JsonClient(url), workload.iterate_texts()

        async def run(session: str, n: int) -> int:
            answer = await client.post("/topics/job?wait=60", {"n": n, "text": next(texts)})
            return answer["outputs"][-1]["payload"]["n"]

        with contextlib.closing(client):
            yield SystemUnderTest(run, max_in_flight=128)


@contextlib.asynccontextmanager
async def start_with_cli(workload: Workload, directory: Path):
    """Start one `raybus run` process for the trial, with one input line and one output line per run."""
    arguments = (
        "-m",
        "raybus",
        "run",
        f"{apps.__file__}:build_default_app",
        "--input",
        "-",
        "--journal",
        directory,
        "--quiet",
    )
    pipe, reply_tracker, texts = asyncio.subprocess.PIPE, ReplyTracker(), workload.iterate_texts()
    child = await asyncio.create_subprocess_exec(
        sys.executable, *arguments, stdin=pipe, stdout=pipe, cwd=BENCHMARKS_DIRECTORY
    )

    async def run(session: str, n: int) -> int:
        _, answer = reply_tracker.register_run()
        child.stdin.write(msgspec.json.encode({"n": n, "text": next(texts)}) + b"\n")
        return await answer

    async def read_results() -> None:
        async for line in child.stdout:
            result = json.loads(line)
            reply_tracker.record_reply(result["line"] - 1, result["output"]["n"])
        check_answer(await child.wait(), 0)

    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(read_results())
        await run("", 0)
        yield SystemUnderTest(run)
        child.stdin.close()


@contextlib.asynccontextmanager
async def start_with_tracing(workload: Workload, directory: Path, is_sampled: bool = False):
    """Export spans and metrics to a collector. Unless `is_sampled`, check that it received every run's root span."""
    async with run_module("collector") as url:
        os.environ["OTEL_EXPORTER_OTLP_ENDPOINT"] = url
        async with start_default(workload, directory) as system_under_test:
            yield system_under_test
        with contextlib.closing(JsonClient(url)) as client:
            span_count = await client.post("/count", None)
    if not is_sampled and span_count != system_under_test.run_count:
        raise AssertionError(f"The collector received {span_count} root spans for {system_under_test.run_count} runs")


def start_with_sampled_tracing(workload: Workload, directory: Path):
    """Sample 1% of the runs. The metrics still count every run."""
    os.environ.update(OTEL_TRACES_SAMPLER="parentbased_traceidratio", OTEL_TRACES_SAMPLER_ARG="0.01")
    return start_with_tracing(workload, directory, is_sampled=True)


async def _serve(role: str, directory: str) -> None:
    async with contextlib.AsyncExitStack() as stack:
        system, url = await stack.enter_async_context(apps.build_default_app().start(directory)), "ready"
        if role == "gateway":
            from raybus.web import listen

            url = await stack.enter_async_context(listen(system, port=0))
        print(url, flush=True)
        await asyncio.to_thread(sys.stdin.readline)


if __name__ == "__main__":
    uvloop.run(_serve(*sys.argv[1:]))
