"""Restate on one node: a service handler whose steps are each recorded in its log, which is synced by default."""

import asyncio
import contextlib
import sys
from pathlib import Path

import hypercorn.asyncio
import restate
import uvloop
from pydantic import BaseModel

from harness import SystemUnderTest
from servers import JsonClient, find_free_port, run_server
from texts import derive_text
from workloads import Workload

_READY_TIMEOUT_SECONDS = 60


class Job(BaseModel):
    n: int
    text: str


async def increment(job: Job) -> Job:
    return Job(n=job.n + 1, text=job.text)


async def write_document(job: Job) -> Job:
    return Job(n=job.n + len(job.text), text=derive_text(job.text))


async def _serve(port: int, shape: str, turn_count: int) -> None:
    """Serve over HTTP/2, with the Hypercorn limits that Restate's documentation gives for production."""
    service, step = restate.Service("Pipeline"), write_document if shape == "documents" else increment

    @service.handler("run")
    async def run_pipeline(ctx: restate.Context, job: Job) -> Job:
        for index in range(turn_count):
            job = await ctx.run_typed(f"agent{index}", step, job=job)
        return job

    limits = dict.fromkeys(("h2_max_concurrent_streams", "keep_alive_max_requests", "keep_alive_timeout"), 2**31 - 1)
    config = hypercorn.Config.from_mapping(limits, bind=f"127.0.0.1:{port}", graceful_timeout=0)
    await hypercorn.asyncio.serve(restate.app([service]), config)


async def _post_when_ready(client: JsonClient, path: str, value: object) -> None:
    """Repeat a request while the server, which already listens, is still starting its partitions."""
    deadline = asyncio.get_running_loop().time() + _READY_TIMEOUT_SECONDS
    while True:
        try:
            return await client.post(path, value)
        except (RuntimeError, OSError):
            if asyncio.get_running_loop().time() > deadline:
                raise
        await asyncio.sleep(0.1)


@contextlib.asynccontextmanager
async def start_service(workload: Workload, directory: Path):
    service_port, node_port, admin_port, ingress_port = (find_free_port() for _ in range(4))
    environment = {
        "DO_NOT_TRACK": "1",
        "RESTATE_DISABLE_TELEMETRY": "true",
        "RESTATE_BASE_DIR": str(directory),
        "RESTATE_LISTEN_MODE": "tcp",
        "RESTATE_BIND_IP": "127.0.0.1",
        "RESTATE_BIND_PORT": str(node_port),
        "RESTATE_ADVERTISED_HOST": "127.0.0.1",
        "RESTATE_ADMIN__BIND_PORT": str(admin_port),
        "RESTATE_INGRESS__BIND_PORT": str(ingress_port),
        "RESTATE_LOG_FILTER": "warn",
    }
    admin, ingress = JsonClient(f"http://127.0.0.1:{admin_port}"), JsonClient(f"http://127.0.0.1:{ingress_port}")
    texts = workload.iterate_texts()

    async def run(session: str, n: int) -> int:
        return (await ingress.post("/Pipeline/run", {"n": n, "text": next(texts)}))["n"]

    async with (
        run_server(sys.executable, "-m", __name__, service_port, workload.shape, workload.turns, port=service_port),
        run_server("restate-server", port=admin_port, environment=environment),
    ):
        with contextlib.closing(admin), contextlib.closing(ingress):
            await _post_when_ready(admin, "/deployments", {"uri": f"http://127.0.0.1:{service_port}"})
            await _post_when_ready(ingress, "/Pipeline/run", {"n": 0, "text": ""})
            yield SystemUnderTest(run, max_in_flight=512)


if __name__ == "__main__":
    uvloop.run(_serve(int(sys.argv[1]), sys.argv[2], int(sys.argv[3])))
