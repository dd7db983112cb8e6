import asyncio
import os
import subprocess
import sys

from raybus import testing
from raybus.web import listen
from tests.apps.help_desk import Ticket, build_app

# A schema-valid request may still have an invalid cursor or answer, and `/rpc` reports invalid calls with status 200.
# A run may never end, so `wait` is fixed at 0 and only a completed run is streamed.
SCHEMATHESIS_CONFIG = """
[parameters]
"query.wait" = 0
[checks]
positive_data_acceptance.expected-statuses = ["2xx", "404", "409", "422"]
[[operations]]
include-path = "/rpc"
checks.negative_data_rejection.enabled = false
[[operations]]
include-path = "/runs/{id}/events"
parameters = { "path.id" = "hello" }
"""


async def test_responses_to_generated_requests_conform_to_openapi_document(tmp_path):
    """Set the environment variable EXAMPLES to the number of examples per operation for a longer test."""
    (tmp_path / "schemathesis.toml").write_text(SCHEMATHESIS_CONFIG)
    example_count = os.environ.get("EXAMPLES")
    outage = asyncio.Event()
    outage.set()
    async with testing.start(build_app(outage)) as system, listen(system, port=0, token="secret") as url:
        for text in ("hello", "invoice", "refund"):
            await system.publish(Ticket(text=text), id=text)
        await system.settle()
        command = [
            sys.executable, "-m", "schemathesis.cli", "run", f"{url}/openapi.json", "--seed=1",
            "--header=Authorization: Bearer secret", f"--max-examples={example_count or 4}", "--request-timeout=60",
            *([] if example_count else ["--phases=fuzzing", "--include-path-regex=^/(topics/ticket|[^t])"]),
        ]  # fmt: skip
        environment = {**os.environ, "NO_PROXY": "*"}
        process = await asyncio.to_thread(subprocess.run, command, cwd=tmp_path, env=environment, capture_output=True)
    print((process.stdout + process.stderr).decode())
    assert process.returncode == 0
