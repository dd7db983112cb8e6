"""Runs `examples/batch.py` on Ray with a real embedding model. `make test-model` sets it up and runs this."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from tests.support.paths import REPOSITORY_ROOT

SENTENCES_BY_SUBJECT = {
    "cooking": [
        "Simmer the onions in butter, then add stock and season the soup.",
        "Knead the dough, let it rise overnight and bake it in a hot oven.",
    ],
    "astronomy": [
        "The telescope resolved a faint galaxy behind the nebula.",
        "Jupiter's moons orbit the planet, far from the Sun and other stars.",
    ],
    "finance": [
        "The central bank raised interest rates, and bond prices fell.",
        "Investors sold shares after the company reported lower earnings.",
    ],
}
ENCODE_SEPARATELY = """
import json, sys
from sentence_transformers import SentenceTransformer
encoder = SentenceTransformer(sys.argv[1])
print(json.dumps([encoder.encode(text, normalize_embeddings=True).tolist() for text in sys.argv[2:]]))
"""


def compute_similarity(first_vector, second_vector):
    return sum(first * second for first, second in zip(first_vector, second_vector, strict=True))


@pytest.mark.timeout(600)
def test_each_document_gets_the_vector_that_the_model_gives_it_alone(tmp_path):
    venv_directory = Path(os.environ.get("MODEL_VENV", REPOSITORY_ROOT / ".venv-model")).resolve()
    model, environment = venv_directory / "embedding-model", {**os.environ, "HF_HUB_OFFLINE": "1"}

    def run_python(*arguments):
        command = [venv_directory / "bin/python", *arguments]
        return subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)

    texts_by_name = {
        f"{subject}-{index}.txt": sentence
        for subject, sentences in SENTENCES_BY_SUBJECT.items()
        for index, sentence in enumerate(sentences)
    }
    (directory := tmp_path / "documents").mkdir()
    for name, text in texts_by_name.items():
        (directory / name).write_text(text)

    output = run_python(REPOSITORY_ROOT / "examples/batch.py", directory, "--embedding-model", model)
    vectors = {digest["name"]: digest["embedding"] for digest in map(json.loads, output.splitlines())}
    expected_vectors = json.loads(run_python("-c", ENCODE_SEPARATELY, model, *texts_by_name.values()))
    for name, expected_vector in zip(texts_by_name, expected_vectors, strict=True):
        assert vectors[name] == pytest.approx(expected_vector, abs=1e-4)
        nearest_name = max(vectors.keys() - {name}, key=lambda other: compute_similarity(vectors[name], vectors[other]))
        assert nearest_name.split("-")[0] == name.split("-")[0]
