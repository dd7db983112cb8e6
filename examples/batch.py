"""Digest every text and Markdown file in a directory, as a job that can be stopped and resumed.

    python examples/batch.py ~/notes > digests.jsonl
    python examples/batch.py ~/notes --model openai:gpt-6.1-terra
    python examples/batch.py ~/notes --embedding-model sentence-transformers/all-MiniLM-L6-v2

Each document is split into pieces, which are processed concurrently. A digest is one JSON line with the word count, the
keywords and, with a model, a summary. The run id is a hash of the file's name and text, so a second job skips the files
that the first one finished and processes only those that changed.

With an embedding model, which needs `pip install sentence-transformers`, a digest also has a unit vector. A batch
handler embeds the passages of all documents in flight, 64 in each call of the model.
"""

import argparse
import asyncio
import hashlib
import json
import math
import sys
import unicodedata
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from rich.console import Console
from rich.progress import Progress

from raybus import Agent, App, Context, Limits, Message, RaybusError, System, on

SUFFIXES = {".md", ".markdown", ".txt"}
MAX_FILE_BYTES = 2 * 2**20
WORDS_PER_PIECE = 400
WORDS_PER_PASSAGE = 100
"""Small embedding models truncate a text after 256 tokens."""
MAX_BATCH_SIZE = 64


class Document(Message):
    name: str
    text: str


class Piece(Message):
    text: str


class Notes(Message):
    counts: dict[str, int]
    summary: str


class Passage(Message):
    text: str


class Embedding(Message):
    vector: list[float]


class Digest(Message):
    name: str
    words: int
    keywords: list[str]
    summary: str
    embedding: list[float] = []


def split_words(text: str) -> list[str]:
    """Return the case-folded words of `text`: sequences of letters, combining marks, digits and inner apostrophes."""
    text = text.casefold().replace("\u2019", "'")
    filtered_text = "".join(char if char == "'" or unicodedata.category(char)[0] in "LMN" else " " for char in text)
    return [word for token in filtered_text.split() if (word := token.strip("'"))]


def split_text(text: str, word_count: int) -> list[str]:
    """Return the consecutive parts of `text`, each of up to `word_count` words."""
    words = text.split()
    return [" ".join(words[offset : offset + word_count]) for offset in range(0, len(words), word_count)]


def compute_unit_mean(vectors: list[list[float]]) -> list[float]:
    """Return the mean of `vectors`, scaled to length 1, so that a dot product is a cosine similarity."""
    total = [sum(components) for components in zip(*vectors, strict=True)]
    length = math.hypot(*total) or 1
    return [round(component / length, 6) for component in total]


class Editor(Agent):
    def __init__(self, should_embed: bool = False) -> None:
        self.should_embed = should_embed

    @on
    async def digest(self, document: Document, ctx: Context) -> Digest:
        notes = await ctx.gather([Piece(text=text) for text in split_text(document.text, WORDS_PER_PIECE)], Notes)
        counts: Counter[str] = Counter()
        for piece_notes in notes:
            counts.update(piece_notes.counts)
        keywords = [word for word, _ in counts.most_common() if len(word) > 4][:5]
        summary = " ".join(piece_notes.summary for piece_notes in notes if piece_notes.summary)
        embedding = []
        if self.should_embed:
            passages = [Passage(text=text) for text in split_text(document.text, WORDS_PER_PASSAGE)]
            embedding = compute_unit_mean([reply.vector for reply in await ctx.gather(passages, Embedding)])
        return Digest(name=document.name, words=counts.total(), keywords=keywords, summary=summary, embedding=embedding)


class Reader(Agent):
    def __init__(self, model: str | None) -> None:
        self.summarizer = None
        if model:
            import pydantic_ai

            self.summarizer = pydantic_ai.Agent(model, instructions="Sum up this text in one sentence.")

    @on
    async def read(self, piece: Piece, ctx: Context) -> Notes:
        summary = ""
        if self.summarizer is not None:
            from raybus import llm

            summary = (await llm.run(ctx, self.summarizer, piece.text, stream=False)).output
        return Notes(counts=Counter(split_words(piece.text)), summary=summary)


class Embedder(Agent):
    def __init__(self, embedding_model: str) -> None:
        from sentence_transformers import SentenceTransformer

        self.encoder = SentenceTransformer(embedding_model)

    @on(max_batch_size=MAX_BATCH_SIZE)
    def embed(self, passages: list[Passage]) -> list[Embedding]:
        texts = [passage.text for passage in passages]
        vectors = self.encoder.encode(texts, batch_size=MAX_BATCH_SIZE, show_progress_bar=False)
        return [Embedding(vector=vector) for vector in vectors.tolist()]


def build_app(model: str | None = None, embedding_model: str | None = None) -> App:
    agents = [Editor.bind(bool(embedding_model)), Reader.options(replicas=2, concurrency=8).bind(model)]
    if embedding_model:
        agents.append(Embedder.bind(embedding_model))
    # A document's length bounds its run, so a long one needs no limit on steps.
    return App("batch", *agents, outputs=[Digest], limits=Limits(max_steps=None))


def find_text_files(directory: Path) -> dict[str, Path]:
    """Return the text files under `directory` by relative path, excluding hidden files."""
    paths_by_name = (
        {directory.name: directory}
        if directory.is_file()
        else {str(entry.relative_to(directory)): entry for entry in directory.rglob("*")}
    )
    return {
        name: path
        for name, path in sorted(paths_by_name.items())
        if path.suffix.lower() in SUFFIXES and path.is_file() and not any(part[0] == "." for part in Path(name).parts)
    }


def read_document(name: str, path: Path) -> Document:
    if path.stat().st_size > MAX_FILE_BYTES:
        raise ValueError(f"The file is larger than {MAX_FILE_BYTES:,} bytes. Split it.")
    text = path.read_text("utf-8-sig", errors="replace")
    if "\ufffd" in text or "\0" in text:
        raise ValueError("The file contains NUL bytes or invalid UTF-8. Save it as UTF-8 text.")
    return Document(name=name.encode(errors="replace").decode(), text=unicodedata.normalize("NFC", text))


async def digest_files(system: System, files: dict[str, Path], *models: str | None) -> list[str]:
    """Print the digest of each file, and return an error message for each file that failed. `models` are the app's."""
    errors: list[str] = []
    names_by_run_id: dict[str, str] = {}

    def read_documents() -> Iterator[Document]:
        for name, path in files.items():
            try:
                yield read_document(name, path)
            except (OSError, ValueError) as error:
                errors.append(f"{name!r} was not read. {error}")
                progress.advance(progress_task)

    def get_run_id(document: Document) -> str:
        run_id = hashlib.sha256(json.dumps([*models, document.name, document.text]).encode()).hexdigest()
        names_by_run_id[run_id] = document.name
        return run_id

    console = Console(stderr=True)
    with Progress(console=console, redirect_stdout=sys.stdout.isatty(), disable=not console.is_terminal) as progress:
        progress_task = progress.add_task("Reading", total=len(files))
        async for result in system.map(read_documents(), id=get_run_id, concurrency=32):
            if result.status == "failed":  # Possibly in an earlier job. A retry reuses the completed pieces.
                run = await system.get(result.id)
                await run.retry()
                result = await run.result(check=False)
            if result.status == "done":
                print(json.dumps(result.one(Digest).model_dump()), flush=True)
            else:
                cause = "".join(f" {error.reason}: {error.detail!r:.500}" for error in result.errors[:1])
                errors.append(f"{names_by_run_id[result.id]!r} {result.status}.{cause}")
            progress.advance(progress_task)
    return errors


async def main() -> None:
    parser = argparse.ArgumentParser(description="Digest the text and Markdown files in a directory.")
    parser.add_argument("directory", nargs="?", type=Path, default=Path(__file__).resolve().parent.parent / "docs")
    parser.add_argument("--model", help="a Pydantic AI model to write summaries, such as openai:gpt-6.1-terra")
    parser.add_argument("--embedding-model", help="the name or directory of a Sentence Transformers model")
    args = parser.parse_args()
    if not (files := find_text_files(args.directory)):
        parser.error(f"There is no .md or .txt file at {str(args.directory)!r}. Pass a directory that has some.")
    async with build_app(args.model, args.embedding_model).start() as system:
        errors = await digest_files(system, files, args.model, args.embedding_model)
    if errors:
        sys.exit("\n".join(errors))


if __name__ == "__main__":
    try:
        asyncio.run(main())
    except (KeyboardInterrupt, BrokenPipeError):
        sys.exit("Stopped. Run it again to resume.")
    except RaybusError as error:
        sys.exit(str(error))
