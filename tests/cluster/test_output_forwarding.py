from raybus.cluster.worker.output_forwarding import FileTailer


def test_tailer_returns_only_appended_text_and_decodes_across_reads(tmp_path):
    path = tmp_path / "log"
    path.write_bytes(b"old\n")
    tailer = FileTailer(str(path))
    with path.open("ab") as file:
        file.write("aé".encode() + b"\xff")
    assert [tailer.read(2) for _ in range(3)] == ["a", "é\\xff", ""]


def test_tailer_restarts_at_offset_zero_of_a_new_or_overwritten_file(tmp_path):
    path = tmp_path / "log"
    tailer = FileTailer(str(path))
    assert tailer.read(100) == ""
    for text in ("first", "a longer one", "short"):
        path.write_text(text)
        assert tailer.read(100) == text
