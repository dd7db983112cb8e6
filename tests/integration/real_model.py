"""Tests against a real small model behind `transformers serve`. `make test-model` sets it up and runs them."""

import contextlib
import json
import os
import re
import socket
import subprocess
import threading
import time
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pydantic_ai
import pytest

from raybus import Agent, App, Context, Message, State, llm, on, testing
from tests.support.paths import REPOSITORY_ROOT
from tests.support.processes import run_script


@pytest.fixture(scope="module")
def upstream(tmp_path_factory):
    """Yield the server's URL and the name of its model."""
    venv_directory = Path(os.environ.get("MODEL_VENV", REPOSITORY_ROOT / ".venv-model")).resolve()
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    model, log_path = str(venv_directory / "model"), tmp_path_factory.mktemp("model") / "log"
    options = ["--host", "127.0.0.1", "--port", str(port), "--device", "cpu", "--dtype", "float32"]
    command = [venv_directory / "bin/transformers", "serve", model, *options]
    environment = {**os.environ, "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
    with (
        log_path.open("w") as log_file,
        subprocess.Popen(command, env=environment, stdout=log_file, stderr=log_file) as process,
    ):
        try:
            while True:
                assert process.poll() is None, log_path.read_text()
                with contextlib.suppress(ConnectionError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.2)
            yield f"http://127.0.0.1:{port}", model
        finally:
            process.kill()


class RecordingProxy(BaseHTTPRequestHandler):
    """Forwards requests and responses unchanged, and records each request and the token usage of its response."""

    def log_message(self, *args):
        pass

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.requests.append(json.loads(body))
        request = urllib.request.Request(self.server.upstream + self.path, body, {"Content-Type": "application/json"})
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
            self.send_response(reply.status)
            self.send_header("Content-Type", reply.headers["Content-Type"])
            self.end_headers()
            for line in reply:
                if b'"usage"' in line and (usage := json.loads(line.removeprefix(b"data: ")).get("usage")):
                    self.server.usage.append(usage)
                self.wfile.write(line)


@pytest.fixture
def proxy(upstream, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), RecordingProxy) as server:
        server.upstream, server.model, server.usage = upstream[0], f"openai-chat:{upstream[1]}", []
        server.requests = []
        monkeypatch.setenv("OPENAI_BASE_URL", f"http://127.0.0.1:{server.server_port}/v1")
        monkeypatch.setenv("OPENAI_API_KEY", "none")
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.timeout(600)
def test_the_pipeline_answers_streams_and_counts_what_the_server_reported(proxy, tmp_path):
    (tmp_path / "bees.md").write_text("# Bees\n\nThe queen lays 2000 eggs a day.\n\nBees do not fly in frost.\n")
    question = "How many eggs does the queen lay?"
    process = run_script(
        REPOSITORY_ROOT / "examples/pipeline.py", question, tmp_path, "--model", proxy.model, timeout=400
    )
    print(process.stdout, proxy.usage)
    assert process.returncode == 0, process.stderr
    (usage,) = proxy.usage
    assert f"  {usage['total_tokens']} tokens\n" in process.stdout
    assert re.search(r"Draft: \S", process.stdout)
    assert re.search(r"2000 eggs.*\n  \[.*bees.md:3\]", process.stdout)


@pytest.mark.timeout(900)
def test_support_chat_answers_with_the_time_in_its_instructions(proxy):
    prompts = ["Where is order 1002?", "What did I ask first?"]
    process = run_script(REPOSITORY_ROOT / "examples/support_chat.py", "--model", proxy.model, *prompts, timeout=800)
    print(process.stdout, proxy.usage)
    assert process.returncode == 0, process.stderr
    assert len(re.findall(r"^assistant: \S", process.stdout, re.MULTILINE)) == len(prompts)
    times = {re.search(r"The time is (\S+)\.", json.dumps(request["messages"]))[1] for request in proxy.requests}
    assert len(times) == len(proxy.requests) == len(proxy.usage) >= len(prompts)
    assert [message["content"] for message in proxy.requests[-1]["messages"] if message["role"] == "user"] == prompts


class Prompt(Message):
    text: str


class Reply(Message):
    text: str


class ChatState(State):
    chat: llm.History = llm.History()


@pytest.mark.timeout(600)
@pytest.mark.parametrize("stream", [True, False])
async def test_history_grows_and_second_attempt_sends_no_request(proxy, stream):
    class Chat(Agent):
        @on
        async def reply(self, prompt: Prompt, state: ChatState, ctx: Context) -> Reply:
            agent = pydantic_ai.Agent(proxy.model, model_settings={"temperature": 0})
            result = await llm.run(ctx, agent, prompt.text, history=state.chat, stream=stream)
            if ctx.attempt == 1:
                raise RuntimeError("The first attempt fails.")
            return Reply(text=result.output)

    async with testing.start(App("chat", Chat.options(retries=1), outputs=[Reply])) as system:
        for text in ("What is the capital of France?", "What is the capital of Italy?"):
            run = await system.publish(Prompt(text=text), session="a")
            chunks = [item async for item in run.stream() if hasattr(item, "attempt")]
            result = await run.result()
            assert result.tokens == proxy.usage[-1]["total_tokens"]
            first_attempt_chunks = [chunk.text for chunk in chunks if chunk.attempt == 1]
            assert (len(first_attempt_chunks) > 1, "".join(first_attempt_chunks)) == (
                (True, result.output.text) if stream else (False, "")
            )
    first_usage, second_usage = proxy.usage
    assert second_usage["prompt_tokens"] > first_usage["total_tokens"]
    assert "Rome" in result.output.text
