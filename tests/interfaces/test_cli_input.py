import io
import json
from functools import partial

import pytest
from hypothesis import given
from hypothesis import strategies as st

from raybus.cli.batch.checkpoint import open_checkpoint
from raybus.cli.batch.input_parser import iter_record_batches
from raybus.cli.json_output import encode_json_line

MESSAGE_A, MESSAGE_B = {"text": "a\u2028é"}, {"text": "b"}
LINE_A, LINE_B = (json.dumps(message, ensure_ascii=False).encode() for message in (MESSAGE_A, MESSAGE_B))


def parse_records(data, chunk_size=1 << 16, max_bytes=1000):
    batches = iter_record_batches(partial(io.BytesIO(data).read, chunk_size), max_bytes)
    return [record for batch in batches for record in batch]


@given(st.sampled_from([b"\n", b"\r\n", b"\r"]), st.booleans(), st.booleans(), st.integers(1, 40))
def test_line_endings_bom_and_blank_lines_are_ignored(line_ending, has_bom, has_final_line_ending, chunk_size):
    data = line_ending.join([b"\xef\xbb\xbf" * has_bom, LINE_A, b" \t", LINE_B]) + line_ending * has_final_line_ending
    assert parse_records(data, chunk_size) == [(2, LINE_A), (4, LINE_B)]


@pytest.mark.parametrize(
    ("text", "expected_line_numbers"),
    [
        (json.dumps([MESSAGE_A, MESSAGE_B]), [1, 1]),
        (json.dumps([MESSAGE_A, MESSAGE_B], indent=2), [2, 5]),
        (f"[\n{json.dumps(MESSAGE_A)},\n\n{json.dumps(MESSAGE_B)}\n]", [2, 4]),
        (f"{json.dumps(MESSAGE_A, indent=2)}\n{json.dumps(MESSAGE_B, indent=2)}", [1, 4]),
        (json.dumps(MESSAGE_A, indent=2), [1]),
        ("[]", []),
        ("\n", []),
    ],
)
def test_json_document_yields_objects_with_line_numbers(text, expected_line_numbers):
    records = parse_records(text.encode(), chunk_size=7, max_bytes=40)
    assert [(line_number, json.loads(data)) for line_number, data in records] == list(
        zip(expected_line_numbers, [MESSAGE_A, MESSAGE_B], strict=False)
    )


@pytest.mark.parametrize("first_line", [b'{"text": ', b"[1, 2]", b"[]", b"[INFO] started", b"text", b"[" * 900])
def test_invalid_first_line_does_not_affect_later_lines(first_line):
    assert parse_records(first_line + b"\n" + LINE_B) == [(1, first_line), (2, LINE_B)]


def test_two_invalid_lines_are_not_parsed_as_one_document():
    assert parse_records(b"{bad\n{worse\n" + LINE_B)[2] == (3, LINE_B)


@pytest.mark.parametrize(
    ("data", "expected_error"),
    [
        (b'[\n{"a": 1}\n\n{"a": 2}\n]', "line 4, column 1"),
        (b'// Today\n[\n{"a": 1},\n{"a": 2}\n]', "line 1, column 1.*no comments"),
        (b'[{"a": ' + b"[" * 100_000, "nested too deeply"),
        ("{}".encode("utf-16"), "Save it as UTF-8"),
    ],
    ids=["comma", "comment", "nesting", "utf-16"],
)
def test_malformed_document_raises_value_error(data, expected_error):
    with pytest.raises(ValueError, match=expected_error):
        parse_records(data)


def test_line_over_max_bytes_is_truncated():
    (_, long_line), second_record = parse_records(b'{"text": "' + b"x" * 100_000 + b'"}\n' + LINE_B, chunk_size=100)
    assert 1000 < len(long_line) < 1300
    assert second_record == (2, LINE_B)


def test_json_output_escapes_terminal_control_characters():
    assert encode_json_line("\x1b\x9bé") == '"\\u001b\\u009bé"\n'.encode()


def assign_run_ids(directory, messages, resume, batch_key="input"):
    with open_checkpoint(directory, batch_key, resume=resume) as checkpoint:
        return checkpoint.assign_run_ids(messages)


@given(*[st.lists(st.sampled_from([b"1", b"2", b"3"]), max_size=6)] * 3)
def test_each_occurrence_of_message_keeps_run_id_across_input_edits(
    tmp_path_factory, first_batch, second_batch, third_batch
):
    directory, known_run_ids = tmp_path_factory.mktemp("batches"), {}
    for messages in (first_batch, second_batch, third_batch):
        assignments = assign_run_ids(directory, messages, resume=True)
        assert len({run_id for run_id, _ in assignments}) == len(messages)
        for index, (message, (run_id, is_new_id)) in enumerate(zip(messages, assignments, strict=True)):
            occurrence = (message, messages[:index].count(message))
            assert is_new_id == (occurrence not in known_run_ids) == (run_id not in known_run_ids.values())
            assert known_run_ids.setdefault(occurrence, run_id) == run_id


def test_checkpoint_matches_only_same_content_and_key_with_resume(tmp_path):
    ((run_id, _),) = assign_run_ids(tmp_path, [b'{"a":"\\u00e9","b":0.1}'], resume=False)
    assert assign_run_ids(tmp_path, ['{ "b": 0.1, "a": "é" }'.encode()], resume=True) == [(run_id, False)]
    assert assign_run_ids(tmp_path, ['{"a":"é","b":0.10000000000000000001}'.encode()], resume=True)[0][1]
    assert assign_run_ids(tmp_path, [b'{"a":"\\u00e9","b":0.1}'], resume=True, batch_key="other")[0][1]
    assert assign_run_ids(tmp_path, [b'{"a":"\\u00e9","b":0.1}'], resume=False)[0][0] != run_id


def test_truncated_checkpoint_resumes_from_complete_entries(tmp_path):
    first_assignment, _ = assign_run_ids(tmp_path, [b"1", b"2"], resume=False)
    (checkpoint_path,) = tmp_path.iterdir()
    checkpoint_path.write_bytes(checkpoint_path.read_bytes()[:-5])
    resumed = assign_run_ids(tmp_path, [b"1", b"2"], resume=True)
    assert [resumed[0], resumed[1][1]] == [(first_assignment[0], False), True]
    assert not assign_run_ids(tmp_path, [b"2"], resume=True)[0][1]
