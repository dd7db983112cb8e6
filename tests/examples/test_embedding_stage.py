"""The embedding stage of `examples/batch.py`, with a substitute for the model."""

import json
import sys
from types import SimpleNamespace

from examples import batch
from raybus import testing


async def test_passages_of_several_documents_share_a_call_and_are_averaged(tmp_path, monkeypatch, capsys):
    calls = []

    class WordCounter:
        def __init__(self, name):
            assert name == "counter"

        def encode(self, texts, **options):
            calls.append(texts)
            return SimpleNamespace(tolist=lambda: [[text.count("cat"), text.count("dog")] for text in texts])

    monkeypatch.setitem(sys.modules, "sentence_transformers", SimpleNamespace(SentenceTransformer=WordCounter))
    (tmp_path / "cats.txt").write_text("cat " * 150)
    (tmp_path / "pets.txt").write_text("cat " * 150 + "dog " * 200)
    (tmp_path / "empty.txt").write_text("")
    async with testing.start(batch.build_app(embedding_model="counter")) as system:
        assert await batch.digest_files(system, batch.find_text_files(tmp_path), "counter") == []
    digests = map(json.loads, capsys.readouterr().out.splitlines())
    vectors = {digest["name"]: digest["embedding"] for digest in digests}
    assert vectors == {"cats.txt": [1, 0], "pets.txt": [0.6, 0.8], "empty.txt": []}
    assert sum(map(len, calls)) == 6
    assert len(calls) <= 2
