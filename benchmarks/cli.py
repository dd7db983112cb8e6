"""Compares `raybus run --input` with `system.map`, on the same input and app, each in a separate process.

Usage: python benchmarks/cli.py [--lines 200000] [--rounds 3]

Both read the file and write one JSON line per result. The rate is measured from the first result to the last, so it
excludes Ray's start-up. Memory is the peak of the process that reads and writes. A run with a tenth of the lines shows
whether it depends on the input size.
"""

import argparse
import asyncio
import json
import statistics
import subprocess
import sys
import time
from pathlib import Path

import psutil

from raybus import Agent, App, Message, on
from scratch import create_scratch_directory
from texts import iterate_texts

SCRIPT_PATH = str(Path(__file__).resolve())


class Question(Message):
    number: int
    text: str


class Answer(Message):
    number: int
    text: str


class Uppercaser(Agent):
    @on
    async def answer(self, question: Question) -> Answer:
        return Answer(number=question.number, text=question.text.upper())


app = App("cli_benchmark", Uppercaser, outputs=[Answer])


async def run_with_map(path: str, journal: str) -> None:
    async with app.start(journal) as system:
        with open(path, "rb") as lines, open(sys.stdout.fileno(), "w", closefd=False) as output_file:
            async for result in system.map(map(Question.model_validate_json, lines)):
                output_file.write(f'{{"output":{result.output.model_dump_json()}}}\n')


def measure_interface(interface: str, line_count: int) -> tuple[float, float]:
    """Check every answer, and return lines per second and peak memory in MiB."""
    with create_scratch_directory() as directory:
        input_path, journal = directory / "in.jsonl", f"{directory}/journal"
        with input_path.open("w") as file:
            file.writelines(
                json.dumps({"number": n, "text": text}) + "\n"
                for n, text in zip(range(line_count), iterate_texts(110), strict=False)
            )
        arguments = {
            "system.map": [SCRIPT_PATH, "--map", str(input_path), journal],
            "raybus run": [
                "-m",
                "raybus",
                "run",
                SCRIPT_PATH,
                "--input",
                str(input_path),
                "--journal",
                journal,
                "--quiet",
            ],
        }[interface]
        chunks, first_output_at, last_output_at, peak_memory, sampled_at = [], 0.0, 0.0, 0, 0.0
        with subprocess.Popen([sys.executable, *arguments], stdout=subprocess.PIPE, bufsize=0) as child:
            process = psutil.Process(child.pid)
            while chunk := child.stdout.read(1 << 20):
                chunks.append(chunk)
                last_output_at = time.perf_counter()
                first_output_at = first_output_at or last_output_at
                if last_output_at - sampled_at > 0.05:
                    sampled_at, peak_memory = last_output_at, max(peak_memory, process.memory_info().rss)
    answers = [json.loads(line)["output"] for line in b"".join(chunks).splitlines()]
    assert child.returncode == 0
    assert answers == [
        {"number": n, "text": text.upper()} for n, text in zip(range(line_count), iterate_texts(110), strict=False)
    ]
    return line_count / (last_output_at - first_output_at), peak_memory / 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--lines", type=int, default=200_000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--map", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.map:
        asyncio.run(run_with_map(*options.map))
        return
    measurements = {"system.map": [], "raybus run": []}
    for _ in range(options.rounds):
        for interface, samples in measurements.items():
            samples.append(measure_interface(interface, options.lines))
    rates = {interface: statistics.median(rate for rate, _ in samples) for interface, samples in measurements.items()}
    print(f"{'':12}{'lines':>10}{'lines/s':>10}{'of map':>8}{'peak MiB':>10}")
    for interface, rate in rates.items():
        peak_memory = max(peak_memory for _, peak_memory in measurements[interface])
        print(f"{interface:12}{options.lines:>10,}{rate:>10,.0f}{rate / rates['system.map']:>8.0%}{peak_memory:>10.0f}")
    small_line_count = options.lines // 10
    _, peak_memory = measure_interface("raybus run", small_line_count)
    print(f"{'raybus run':12}{small_line_count:>10,}{'':18}{peak_memory:>10.0f}")


if __name__ == "__main__":
    main()
