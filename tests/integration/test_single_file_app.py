"""A script's annotations, globals and logging configuration on Ray."""

import json

from tests.support.paths import REPOSITORY_ROOT
from tests.support.processes import filter_stderr, run_script


def test_annotations_globals_and_logs_behave_as_in_one_process(ray_address, tmp_path):
    process = run_script(
        REPOSITORY_ROOT / "tests/scripts/single_file_app.py", cwd=tmp_path, env={"RAY_ADDRESS": ray_address}
    )
    assert process.returncode == 0, process.stderr
    usage_line, report_line = process.stdout.splitlines()
    assert json.loads(report_line) == {
        "factorial": "120",
        "tenant": "'public'",
        "invoices": "[Invoice(customer=Customer(name='Ada'))]",
        "line_item": "LineItem(sku='tea', price=Decimal('1.10'))",
        "price": "Decimal('1.10')",
        "first": "Invoice(customer=Customer(name='Ada'))",
        "tool": "{'get_session': 'ada'}",
        "socket": "'InvalidValue'",
    }
    assert usage_line == "usage {'tokens': [3, 4], 'cost': Decimal('0.10')}"
    assert filter_stderr(process.stderr).splitlines() == ["audit: accepted", "not propagated", "from the replica"]
    assert (tmp_path / "audit.log").read_text() == "[r-17] audit: accepted\n"
    assert (tmp_path / "replica.log").read_text() == "from the replica\n"
