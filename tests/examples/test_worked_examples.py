import json
import sys

import pytest
from ray import cloudpickle

from examples import batch, code_review, risk_audit, support_chat
from raybus import App, on, testing
from tests.support.paths import REPOSITORY_ROOT
from tests.support.processes import run_script


@pytest.mark.parametrize(
    ("example", "arguments", "expected_output"),
    [
        (code_review, ["--sessions", "3"], "3 of 3: degraded (loop) after 7 node runs"),
        (support_chat, [], "bank: paid $40 for order 1001"),
        (batch, [str(REPOSITORY_ROOT / "README.md")], '{"name": "README.md", "words": '),
    ],
    ids=["code_review", "support_chat", "batch"],
)
async def test_an_example_runs_from_its_command_line(example, arguments, expected_output, monkeypatch, capsys):
    monkeypatch.setattr(App, "start", lambda app, journal=None: testing.start(app))
    monkeypatch.setattr(sys, "argv", ["example", *arguments])
    await example.main()
    assert expected_output in capsys.readouterr().out


async def test_code_review_reaches_fallback_after_seven_node_runs_in_every_session():
    async with testing.start(code_review.build_app()) as system:
        report = await code_review.run_reviews(system, code_review.TASK, 50)
        runs = await system.runs("degraded")
        topics = [event.topic for event in await runs[0].events()]
    assert report.endswith(
        "Do not use eval.\nNot approved: stopped at the coder (loop).\n\n50 of 50: degraded (loop) after 7 node runs"
    )
    assert len({run.session for run in runs}) == 50
    loop_topics = ["review.coder", "review.reviewer"] * 3
    assert topics == ["work", *loop_topics, "review.coder", "error.review.coder", "review.done"]


async def test_pickled_code_review_graph_approves_corrected_code():
    async def model(ctx, prompt):
        return '```python\ndef f():\n    "Do it."\n```' if "needs a docstring" in prompt else "def f(): pass"

    unpickled_agents = cloudpickle.loads(cloudpickle.dumps(code_review.build_app(model).spec.agents))
    async with testing.start(App("app", *unpickled_agents, outputs=["review.done"])) as system:
        result = await system.run(code_review.Work(task="Do it."))
    assert (result.status, result.steps) == ("done", 5)


async def test_examples_accept_a_model(tmp_path, capsys):
    async with testing.start(code_review.build_app(code_review.load_model("test"), node_timeout=60)) as system:
        result = await system.run(code_review.Work(task="Do it."))
    assert result.tokens and result.output.code == "success (no tool calls)"
    async with testing.start(risk_audit.build_app(tmp_path / "db", "test")) as system:
        assert "high risk\nsuccess" in await risk_audit.run_audit(system, tmp_path / "db", "Example Freight")
    (tmp_path / "a.txt").write_text("Some words.")
    async with testing.start(batch.build_app("test")) as system:
        assert await batch.digest_files(system, batch.find_text_files(tmp_path), "test") == []
    assert '"summary": "success' in capsys.readouterr().out


async def test_audit_clears_low_risk_company(tmp_path, capsys):
    async with testing.start(risk_audit.build_app(tmp_path / "db")) as system:
        text = await risk_audit.run_audit(system, tmp_path / "db", "Sample Foods")
    assert text.splitlines() == [
        "Sample Foods: low risk",
        "Sample Foods owes 6,500.00, of which 0.00 is late. Bad news: none.",
        "Compliance: cleared",
        "Charges: 1, for 49.00. Restarts of billing: 0.",
    ]
    assert capsys.readouterr().out.count("log: ") == 8


def test_audit_charges_once_when_billing_is_killed_before_commit(tmp_path):
    process = run_script(REPOSITORY_ROOT / "examples/risk_audit.py", "--kill-billing", "--database", tmp_path / "db")
    assert process.returncode == 0, process.stderr
    assert "Example Freight: high risk\nExample Freight owes 24,400.00, of which 12,400.00 is late." in process.stdout
    assert "Compliance: escalated\nCharges: 1, for 49.00. Restarts of billing: 1." in process.stdout
    assert risk_audit.execute_sql(tmp_path / "db", "SELECT cents FROM charges") == [(4900,)]


async def test_a_second_batch_job_reads_only_what_changed_or_failed(tmp_path, capsys):
    directory, read_prefixes, failing_texts = tmp_path / "docs", [], {"flaky"}

    class RecordingReader(batch.Reader):
        @on
        async def read(self, piece: batch.Piece) -> batch.Notes:
            if piece.text in failing_texts:
                raise OSError("down")
            read_prefixes.append(piece.text[:5])
            return await super().read(piece, None)

    async def run_job():
        read_prefixes.clear()
        async with testing.start(
            batch.build_app(), {batch.Reader: RecordingReader}, journal=tmp_path / "journal"
        ) as system:
            errors = await batch.digest_files(system, batch.find_text_files(directory))
        digests = map(json.loads, capsys.readouterr().out.splitlines())
        return {digest["name"]: (digest["words"], digest["keywords"]) for digest in digests}, errors

    (directory / ".git").mkdir(parents=True)
    (directory / ".git" / "hidden.txt").write_text("hidden")
    (directory / "long.md").write_text("honey " * 800 + "flaky")
    (directory / "empty.txt").write_text("")
    (directory / "windows.txt").write_bytes("\ufeffCafe\u0301's\r\n\r\n'café\u2019s'\r\n".encode())
    (directory / "latin.txt").write_bytes("café".encode("latin-1"))
    digests, errors = await run_job()
    assert digests == {"empty.txt": (0, []), "windows.txt": (2, ["café's"])}
    assert [error[:27] for error in sorted(errors)] == [
        "'latin.txt' was not read. T",
        "'long.md' failed. error: 'T",
    ]

    failing_texts.clear()
    (directory / "latin.txt").write_text("fixed")
    digests, errors = await run_job()
    assert (errors, sorted(read_prefixes)) == ([], ["fixed", "flaky"])
    assert (len(digests), digests["long.md"]) == (4, (801, ["honey", "flaky"]))
