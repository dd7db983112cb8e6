import pytest

from examples import pipeline
from examples.pipeline import Answer, Draft, Passage, Question
from raybus import testing
from tests.support.mock_llm_server import MODEL_NAME, TOKENS_PER_REPLY
from tests.support.mock_llm_server import server as server
from tests.support.paths import REPOSITORY_ROOT
from tests.support.processes import run_script

BEES_MARKDOWN = """# Bees

A hive has one queen. She lays
2000 eggs a day.

## Winter

- Bees do not fly in frost.
- Set `max_frames` to 10.

```
queen = "code, not prose"
```

| season | job |
|---|---|
| spring | [split](#split) the colony |
"""


@pytest.fixture
def notes_directory(tmp_path):
    directory = tmp_path / "notes"
    (directory / ".trash").mkdir(parents=True)
    (directory / "bees.md").write_text(BEES_MARKDOWN)
    (directory / ".trash" / "old.md").write_text("The queen lays no eggs.")
    (directory / "tea.txt").write_bytes("\ufeffCafe\u0301 tea steeps\r\nfor three minutes.\r\n\r\n".encode())
    (directory / "alarm.txt").write_text("The alarm rings \x1b[2J loudly.")
    return directory


@pytest.fixture
async def system(notes_directory):
    async with testing.start(pipeline.build_app([notes_directory])) as system:
        yield system


async def get_claims(system, question):
    return [(claim.text, claim.location) for claim in (await system.run(Question(text=question))).one(Answer).claims]


def test_script_answers_on_ray_and_prints_event_path(notes_directory):
    process = run_script(REPOSITORY_ROOT / "examples/pipeline.py", "How many eggs does a queen lay?", notes_directory)
    assert process.returncode == 0, process.stderr
    assert "She lays 2000 eggs a day.\n  [notes/bees.md:3]" in process.stdout
    event_lines = [line.split() for line in process.stdout.splitlines() if " -> " in line]
    assert [fields[-1] for fields in event_lines] == ["question", "search.words", "search.hits", "draft", "answer"]
    assert len({fields[2] for fields in event_lines[1:]}) == 4
    assert "audit: search.hits: notes/bees.md:3" in process.stdout


def test_directory_without_text_files_is_rejected(tmp_path):
    process = run_script(REPOSITORY_ROOT / "examples/pipeline.py", "Why?", tmp_path / "missing")
    assert process.returncode == 2
    assert f"no .md or .txt file at {tmp_path / 'missing'}" in process.stderr


async def test_hidden_files_and_code_blocks_are_not_indexed(system):
    assert {location for _, location in await get_claims(system, "Who is the queen?")} == {"notes/bees.md:3"}


async def test_identifiers_and_phrases_match_exactly(system):
    assert await get_claims(system, "What should I pick for max_frames?") == [
        ("Set `max_frames` to 10.", "notes/bees.md:9")
    ]
    assert await get_claims(system, 'Is there a "queen hive"?') == []


async def test_a_table_row_is_quoted_with_its_columns(system):
    assert await get_claims(system, "spring job") == [("season: spring; job: split the colony", "notes/bees.md:17")]


async def test_bom_crlf_and_decomposed_unicode_are_normalized(system):
    assert await get_claims(system, "café?") == [("Café tea steeps for three minutes.", "notes/tea.txt:1")]


async def test_non_utf8_file_is_reported_and_skipped(notes_directory, capsys):
    (notes_directory / "old.txt").write_bytes("Thé".encode("cp1252"))
    async with testing.start(pipeline.build_app([notes_directory])) as system:
        assert await get_claims(system, "frost")
    assert "old.txt: Invalid UTF-8" in capsys.readouterr().err


@pytest.mark.parametrize("question", ["", "?!", "What is it?", "Which queen rules Denmark today?"])
async def test_question_without_matches_reports_no_result(system, question):
    assert "I found nothing" in await pipeline.answer_question(system, question)


async def test_query_syntax_in_a_question_is_plain_text(system):
    for question in ['frost"', "frost*", "NOT frost", "text: frost", "NEAR(frost", "^frost\0", '`"frost`', "-frost'"]:
        assert ("Bees do not fly in frost.", "notes/bees.md:8") in await get_claims(system, question), question


async def test_control_characters_are_escaped(system):
    report = await pipeline.answer_question(system, "alarm \x07")
    assert "rings \\x1b[2J loudly" in report
    assert "\x07" not in report


async def test_reviewer_removes_unsupported_sentences(system):
    source = Passage(location="p", heading="Bees", text="The queen lays 2000 eggs a day. Bees do not fly in frost.")
    unsupported_sentences = ["The queen lays 500 eggs a day.", "Bees fly in frost.", "Wasps eat the queen."]
    draft = Draft(text=" ".join(["Each day the queen lays 2000 eggs.", *unsupported_sentences]), sources=[source])
    answer = (await system.run(draft)).one(Answer)
    assert [claim.text for claim in answer.claims] == ["Each day the queen lays 2000 eggs."]
    assert answer.unsupported == unsupported_sentences


async def test_model_draft_is_streamed_and_unsupported_sentences_are_removed(notes_directory, server, capsys):
    server.script.append("The queen lays 2000 eggs a day. She also sings opera.")
    async with testing.start(pipeline.build_app([notes_directory], MODEL_NAME)) as system:
        report = await pipeline.answer_question(system, "How many eggs does a queen lay?")
        assert "I found nothing" in await pipeline.answer_question(system, "Who wrote Hamlet?")
    (request,) = server.requests
    assert "She lays 2000 eggs a day." in request["messages"][-1]["content"]
    assert "Draft: The queen lays 2000 eggs a day. She also sings opera." in capsys.readouterr().out
    assert f"{TOKENS_PER_REPLY} tokens" in report
    assert report.endswith("a day.\n  [notes/bees.md:3]\n\nRemoved, since no source supports it: She also sings opera.")


async def test_unsupported_draft_falls_back_to_quoted_passages(notes_directory, server):
    server.script.append("Nobody knows.")
    async with testing.start(pipeline.build_app([notes_directory], MODEL_NAME)) as system:
        answer = (await system.run(Question(text="frost"))).one(Answer)
    assert ([claim.text for claim in answer.claims], answer.unsupported) == (
        ["Bees do not fly in frost."],
        ["Nobody knows."],
    )
