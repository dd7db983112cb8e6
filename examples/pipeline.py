"""Answer a question from a directory of text and Markdown files, and show the path that the events took.

    python examples/pipeline.py "What happens when an agent crashes?" ~/notes
    python examples/pipeline.py --model openai:gpt-6.1-terra

A router classifies the question, a searcher finds passages, a writer drafts an answer, and a reviewer checks each
sentence against the passages. An auditor observes the search. Each agent is a Ray actor. Without --model the
writer quotes the passages, and no key is needed.
"""

import argparse
import asyncio
import re
import sqlite3
import sys
import textwrap
import unicodedata
from collections import Counter
from collections.abc import Iterator
from importlib import import_module
from itertools import zip_longest
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import BaseModel

from raybus import Agent, App, Chunk, Context, Event, Message, RaybusError, System, on

if TYPE_CHECKING:
    import pydantic_ai

PROJECT_ROOT = Path(__file__).resolve().parent.parent
SUFFIXES = {".md", ".markdown", ".txt"}
MAX_QUESTION_LENGTH = 2000
MAX_PASSAGE_LENGTH = 1000
STOP_WORD = re.compile(
    r"a|about|an|and|are|as|at|be|by|can|could|did|do|does|for|from|happens?|has|have|how|i|if|in|is|it|its|long|many|"
    r"me|much|my|of|on|or|s|should|so|that|the|their|there|they|this|to|was|we|were|what|when|where|which|who|why|"
    r"will|with|would|you|your"
)
NEGATION = re.compile(r"\b(?:no|not|never|nothing|cannot|without)\b|n['\u2019]t\b", re.IGNORECASE)


class Passage(BaseModel):
    location: str
    heading: str
    text: str


class Question(Message):
    text: str


class Search(Message, topic="search.words"):
    """A keyword query. A passage must contain at least half of the terms."""

    question: str
    terms: list[str]


class Lookup(Message, topic="search.exact"):
    """A query for identifiers or quoted phrases. A passage must contain every phrase."""

    question: str
    terms: list[str]
    phrases: list[str]


class Hits(Message, topic="search.hits"):
    question: str
    sources: list[Passage]


class Draft(Message):
    text: str
    sources: list[Passage]
    is_quotation: bool = False
    unsupported: list[str] = []


class Rejected(Message):
    sources: list[Passage]
    unsupported: list[str]


class Claim(BaseModel):
    text: str
    location: str


class Answer(Message):
    claims: list[Claim] = []
    unsupported: list[str] = []
    """The sentences of the draft that no source supports."""


def extract_keywords(text: str) -> list[str]:
    """Return the distinct words of `text`, excluding stop words."""
    all_words = re.findall(r"[^\W_]+", unicodedata.normalize("NFC", text).lower())
    return [word for word in dict.fromkeys(all_words) if not STOP_WORD.fullmatch(word)]


def split_sentences(text: str) -> list[str]:
    return [
        sentence.strip()
        for sentence in re.split(r"(?<=\D[.!?])\s+|(?<=\d[.!?])\s+(?=[A-Z])|\n", text)
        if sentence.strip()
    ]


def iter_paragraphs(text: str) -> Iterator[tuple[int, str, str]]:
    """Yield the line, heading and text of each paragraph, list item and table row. Fenced code is left out."""
    heading, start_line, is_in_code_block = "", 0, False
    block: list[str] = []
    columns: list[str] = []
    for line_number, line in enumerate([*text.split("\n"), ""], 1):
        line = re.sub(r"\[([^][]*)\]\([^()]*\)", r"\1", " ".join(line.split()))
        columns = columns if line.startswith("|") else []
        is_fence, title = line.startswith(("```", "~~~")), re.match(r"#+ (.*)", line)
        item = re.match(r"([-*+]|\d+\.) |\|", line)
        if block and (not line or is_fence or title or item):
            yield start_line, heading, " ".join(block)
            block = []
        if is_fence or is_in_code_block:
            is_in_code_block ^= is_fence
        elif title:
            heading = title[1]
        elif line.startswith("|"):
            cells = [cell.strip() for cell in re.split(r"(?<!\\)\|", line.strip("|"))]
            if not columns:
                columns = cells
            elif extract_keywords(line):
                labelled_cells = (
                    f"{name}: {cell}" if name else cell for name, cell in zip_longest(columns, cells) if cell
                )
                yield line_number, heading, "; ".join(labelled_cells)
        elif extract_keywords(line):
            start_line = start_line if block else line_number
            block.append(line[item.end() if item else 0 :])


def find_text_files(paths: list[Path]) -> Iterator[tuple[Path, str]]:
    """Yield each text file that is not hidden, with the name to cite it by."""
    for path in paths:
        for file in sorted(path.rglob("*")) if path.is_dir() else [path]:
            name = file.relative_to(path.parent)
            is_hidden = any(part.startswith(".") for part in name.parts[1:])
            if file.suffix.lower() in SUFFIXES and file.is_file() and not is_hidden:
                yield file, name.as_posix()


def escape_for_terminal(text: str) -> str:
    """Escape control characters, and characters that stdout cannot encode."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    text = text.encode(encoding, "backslashreplace").decode(encoding)
    return "".join(char if char.isprintable() or char == "\n" else ascii(char)[1:-1] for char in text)


class Router(Agent):
    @on
    async def classify(self, question: Question) -> Search | Lookup | Answer:
        terms = extract_keywords(question.text)
        phrase_matches = re.findall(r'"([^"]+)"|`([^`]+)`|\b([^\W_]+(?:_\w+)+)', question.text)
        if phrases := [phrase for groups in phrase_matches if extract_keywords(phrase := "".join(groups))]:
            return Lookup(question=question.text, terms=terms, phrases=phrases)
        return Search(question=question.text, terms=terms) if terms else Answer()


class Searcher(Agent):
    def __init__(self, paths: list[Path]) -> None:
        self.index = sqlite3.connect(":memory:", check_same_thread=False)
        self.index.execute(
            "CREATE VIRTUAL TABLE passages USING fts5(location UNINDEXED, heading, text, tokenize=porter)"
        )
        for file, name in find_text_files(paths):
            try:
                text = unicodedata.normalize("NFC", file.read_text(encoding="utf-8-sig"))
            except (OSError, UnicodeError) as error:
                reason = error.strerror if isinstance(error, OSError) else "Invalid UTF-8. Save it as UTF-8"
                print(escape_for_terminal(f"Skipped {file}: {reason}."), file=sys.stderr)
                continue
            rows = (
                (f"{escape_for_terminal(name)}:{line}", heading, part)
                for line, heading, paragraph in iter_paragraphs(text)
                for part in textwrap.wrap(paragraph, MAX_PASSAGE_LENGTH, break_on_hyphens=False)
            )
            self.index.executemany("INSERT INTO passages VALUES (?, ?, ?)", rows)

    async def stop(self) -> None:
        self.index.close()

    def score_passages(self, phrase: str) -> dict[int, float]:
        """Return the score of each passage that contains `phrase`, by row id.

        The query is quoted and reduced to letters and digits, so that FTS5 does not parse it as query syntax.
        """
        query = '"' + re.sub(r"[\W_]+", " ", unicodedata.normalize("NFC", phrase)) + '"'
        return dict(self.index.execute("SELECT rowid, -rank FROM passages WHERE passages MATCH ?", [query]))

    @on
    def search(self, query: Search | Lookup) -> Hits:
        term_counts: Counter[int] = Counter()
        scores: dict[int, float] = {}
        for term in query.terms:
            for row, score in self.score_passages(term).items():
                term_counts[row] += 1
                scores[row] = scores.get(row, 0) + score
        if isinstance(query, Lookup):
            rows = set(term_counts).intersection(*map(self.score_passages, query.phrases))
        else:
            rows = {row for row in term_counts if 2 * term_counts[row] >= len(query.terms)}
        passages = []
        for row in sorted(rows, key=lambda row: (-term_counts[row], -scores[row], row))[:3]:
            location, heading, text = self.index.execute("SELECT * FROM passages WHERE rowid = ?", [row]).fetchone()
            passages.append(Passage(location=location, heading=heading, text=text))
        return Hits(question=query.question, sources=passages)


def load_model(name: str) -> "pydantic_ai.Agent[None, str]":
    import_module("raybus.llm")  # Imported lazily, so that the example runs without the llm extra.
    from pydantic_ai import Agent

    return Agent(name, instructions="Answer the question in at most three sentences, in the words of the passages.")


def build_quoted_draft(sources: list[Passage], unsupported: list[str]) -> Draft:
    return Draft(
        text="\n".join(source.text for source in sources), sources=sources, is_quotation=True, unsupported=unsupported
    )


class Writer(Agent):
    def __init__(self, model: str | None) -> None:
        self.model = None if model is None else load_model(model)

    @on
    async def write(self, hits: Hits, ctx: Context) -> Draft:
        if self.model is None or not hits.sources:
            return build_quoted_draft(hits.sources, [])
        from raybus import llm

        passages = "\n".join(f"- {source.text}" for source in hits.sources)
        result = await llm.run(ctx, self.model, f"Passages:\n{passages}\n\nQuestion: {hits.question}")
        return Draft(text=result.output, sources=hits.sources)

    @on
    async def quote(self, rejected: Rejected) -> Draft:
        return build_quoted_draft(rejected.sources, rejected.unsupported)


def supports_sentence(source: Passage, sentence: str) -> bool:
    """Return whether `source` has all of the sentence's numbers, 75% of its words, and the same negation."""
    sentence_words, source_words = (
        set(extract_keywords(sentence)),
        set(extract_keywords(f"{source.heading} {source.text}")),
    )
    if (
        not sentence_words
        or len(sentence_words & source_words) < 0.75 * len(sentence_words)
        or any(word[0].isdigit() for word in sentence_words - source_words)
    ):
        return False
    closest = max(
        split_sentences(source.text),
        key=lambda candidate: (candidate == sentence, len(sentence_words.intersection(extract_keywords(candidate)))),
    )
    return bool(NEGATION.search(closest)) == bool(NEGATION.search(sentence))


class Reviewer(Agent):
    @on
    async def review(self, draft: Draft) -> Answer | Rejected:
        answer = Answer(unsupported=draft.unsupported)
        for sentence in dict.fromkeys(filter(extract_keywords, split_sentences(draft.text))):
            supporting_sources = [source for source in draft.sources if supports_sentence(source, sentence)]
            if supporting_sources:
                source = max(supporting_sources, key=lambda candidate: sentence in candidate.text)
                answer.claims.append(Claim(text=sentence, location=source.location))
            else:
                answer.unsupported.append(sentence)
        return (
            answer
            if answer.claims or draft.is_quotation
            else Rejected(sources=draft.sources, unsupported=answer.unsupported)
        )


class Auditor(Agent):
    @on("search.*", observe=True)
    async def log(self, event: Event) -> None:
        details = event.payload.get("terms") or [passage["location"] for passage in event.payload["sources"]]
        print(escape_for_terminal(f"audit: {event.topic}: {', '.join(details) or 'nothing'}"))


def build_app(paths: list[Path] | None = None, model: str | None = None) -> App:
    """Return the app. Without `paths`, it searches this project's docs."""
    searcher = Searcher.bind(paths or [PROJECT_ROOT / "README.md", PROJECT_ROOT / "docs"])
    return App("pipeline", Router, searcher, Writer.bind(model), Reviewer, Auditor, outputs=[Answer])


async def answer_question(system: System, question: str) -> str:
    """Run `question`, stream the model's draft to stdout, and return the report."""
    run = await system.publish(Question(text=question))
    attempt = 0
    async for item in run.stream():
        if isinstance(item, Chunk):
            if item.attempt > attempt:
                print("\nDraft, again: " if attempt else "Draft: ", end="")
                attempt = item.attempt
            print(escape_for_terminal(item.text), end="", flush=True)
    if attempt:
        print()
    result = await run.result()
    answer = result.one(Answer)
    pids = {agent.name: agent.pid for agent in await system.agents()}
    lines = ["", "Path of the events"]
    for event in await run.events():
        source = f"{event.source} (pid {pids[event.source]})" if event.source else "you"
        lines.append(f"  {source:<24} -> {event.topic}")
    if result.tokens:
        lines.append(f"  {result.tokens} tokens")
    lines += ["", f"Q: {question}", ""]
    for location in dict.fromkeys(claim.location for claim in answer.claims):
        text = " ".join(claim.text for claim in answer.claims if claim.location == location)
        lines += [textwrap.fill(text, 100), f"  [{location}]", ""]
    if not answer.claims:
        lines.append("I found nothing on that in these files.")
    lines += (f"Removed, since no source supports it: {sentence}" for sentence in answer.unsupported)
    return escape_for_terminal("\n".join(lines).rstrip())


async def main() -> None:
    parser = argparse.ArgumentParser(description="Answer a question from your text and Markdown files.")
    parser.add_argument("question", nargs="?", default="What happens when an agent crashes?")
    parser.add_argument(
        "paths", nargs="*", type=Path, help="directories or files to read (default: this project's docs)"
    )
    parser.add_argument("--model", help="a Pydantic AI model to write the draft, such as openai:gpt-6.1-terra")
    args = parser.parse_intermixed_args()
    paths = [path.resolve() for path in args.paths]
    if len(args.question) > MAX_QUESTION_LENGTH:
        parser.error(f"The question is longer than {MAX_QUESTION_LENGTH:,} characters. Shorten it.")
    for path in paths:
        if not any(find_text_files([path])):
            parser.error(
                escape_for_terminal(f"There is no .md or .txt file at {path}. Pass a directory that has some.")
            )
    if args.model is not None:
        try:
            load_model(args.model)
        except (ImportError, RuntimeError, ValueError) as error:
            parser.error(escape_for_terminal(f"--model: {error}"))
    async with build_app(paths, args.model).start() as system:
        report = await answer_question(system, args.question)
    print(report)


if __name__ == "__main__":
    try:
        asyncio.run(main())
    except RaybusError as error:
        sys.exit(str(error))
