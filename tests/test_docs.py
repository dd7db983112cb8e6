"""Runs the Python blocks in the docs, and checks the links."""

import re

import pytest

from tests.support.paths import REPOSITORY_ROOT
from tests.support.processes import spawn_script

PAGE_PATHS = [REPOSITORY_ROOT / "README.md", *sorted((REPOSITORY_ROOT / "docs").glob("*.md"))]
PYTHON_BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


@pytest.fixture(scope="module")
def page_runner():
    with spawn_script(REPOSITORY_ROOT / "tests/scripts/run_pages.py", stderr=None) as process:
        yield process


@pytest.mark.parametrize(
    "page", [page for page in PAGE_PATHS if PYTHON_BLOCK.search(page.read_text())], ids=lambda page: page.name
)
def test_page_code_runs_and_prints_documented_output(page, page_runner, tmp_path):
    code = "\n\n".join(PYTHON_BLOCK.findall(page.read_text()))
    (tmp_path / "page.py").write_text(code)
    print(tmp_path, file=page_runner.stdin, flush=True)
    assert page_runner.stdout.readline() == "0\n", (tmp_path / "stderr").read_text()
    if page.name in ("README.md", "tutorial.md"):
        assert (tmp_path / "stdout").read_text().splitlines() == re.findall(r"print\(.*  # (.*)", code)


def get_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_resolve_to_files_and_headings():
    broken_links = []
    for page in [*PAGE_PATHS, REPOSITORY_ROOT / "CHANGELOG.md"]:
        prose = re.sub(r"```.*?```|`[^`\n]*`", "x", page.read_text(), flags=re.DOTALL)
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in get_anchors(target)):
                broken_links.append(f"{page.name}: {path}#{anchor}")
    assert broken_links == []


def test_readme_links_every_page():
    readme = PAGE_PATHS[0].read_text()
    assert [page.name for page in PAGE_PATHS[1:] if f"(docs/{page.name})" not in readme] == []
