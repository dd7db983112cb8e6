"""Every example gives the same outcome after a crash at any point."""

import json

from examples import batch, code_review, pipeline, risk_audit, support_chat
from examples.cluster import job
from raybus import testing


async def test_batch_recovers(tmp_path, capsys):
    (tmp_path / "long.md").write_text("honey " * 400 + "pollen")

    async def scenario(system):
        assert await batch.digest_files(system, batch.find_text_files(tmp_path)) == []
        digest = json.loads(capsys.readouterr().out)
        assert (digest["words"], digest["keywords"]) == (401, ["honey", "pollen"])

    assert await testing.check_recovery(batch.build_app(), scenario)


async def test_cluster_job_recovers():
    async def scenario(system):
        assert (await system.run(job.Page(text="three short words"))).one(job.Counted).words == 3

    assert await testing.check_recovery(job.app, scenario)


async def test_code_review_recovers():
    async def scenario(system):
        report = await code_review.run_reviews(system, code_review.TASK, 1)
        assert report.endswith("1 of 1: degraded (loop) after 7 node runs")

    assert await testing.check_recovery(code_review.build_app(), scenario)


async def test_pipeline_recovers(tmp_path):
    (tmp_path / "bees.md").write_text("The queen lays 2000 eggs a day.")

    async def scenario(system):
        report = await pipeline.answer_question(system, "How many eggs does a queen lay?")
        assert report.endswith(f"The queen lays 2000 eggs a day.\n  [{tmp_path.name}/bees.md:1]")

    assert await testing.check_recovery(pipeline.build_app([tmp_path]), scenario)


async def test_risk_audit_recovers_and_charges_once(tmp_path):
    database = tmp_path / "audit.db"

    async def scenario(system):
        report = await risk_audit.run_audit(system, database, "Example Freight")
        assert "Compliance: escalated\nCharges: 1, for 49.00." in report

    assert await testing.check_recovery(risk_audit.build_app(database), scenario)


async def test_support_chat_recovers_and_refunds_once(capsys):
    async def scenario(system):
        await support_chat.run_conversation(system, [("customer-1", "Refund 1001"), ("customer-1", "/approve")])
        output = capsys.readouterr().out
        assert output.count("bank: paid $40 for order 1001") == 1
        assert await system.requests() == []

    assert await testing.check_recovery(support_chat.build_app(), scenario)
