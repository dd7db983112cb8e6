"""Times an app of one agent from launch to exit, and compares it with a plain Ray script that starts three actors."""

import argparse
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

from scratch import create_scratch_directory

MAX_OVERHEAD_SECONDS = 2.0

RAYBUS_SCRIPT = """
from raybus import Agent, App, Message, on

class Question(Message):
    text: str

class Answer(Message):
    text: str

class Uppercaser(Agent):
    @on
    async def answer(self, question: Question) -> Answer:
        return Answer(text=question.text.upper())

print(App("uppercase", Uppercaser, outputs=[Answer]).run(Question(text="hi")).output)
"""

PLAIN_RAY_SCRIPT = """
import ray

@ray.remote
class Uppercaser:
    def answer(self, text):
        return text.upper()

ray.init(address="local", include_dashboard=False)
actors = [Uppercaser.remote() for _ in range(3)]
print(ray.get([actor.answer.remote("hi") for actor in actors])[-1])
"""


def time_script(source: str) -> float:
    with create_scratch_directory() as directory:
        Path(directory, "script.py").write_text(source)
        # Without this file, Ray queries the cloud metadata address to detect the provider.
        Path(directory, "ray_bootstrap_config.yaml").write_text("{}")
        environment = {
            **os.environ,
            "HOME": str(directory),
            "RAYBUS_JOURNAL": str(Path(directory, "journal")),
            "RAY_ADDRESS": "local",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        }
        started_at = time.monotonic()
        process = subprocess.run([sys.executable, "script.py"], cwd=directory, env=environment, capture_output=True)
        seconds = time.monotonic() - started_at
    if process.returncode or b"HI" not in process.stdout:
        sys.exit(
            f"Expected exit status 0 and 'HI' on stdout, got status {process.returncode}:\n"
            f"{process.stdout.decode()}{process.stderr.decode()}"
        )
    return seconds


def main(round_count: int) -> int:
    scripts = {"raybus": RAYBUS_SCRIPT, "bare Ray": PLAIN_RAY_SCRIPT}
    durations: dict[str, list[float]] = {name: [] for name in scripts}
    for _ in range(round_count):
        for name, source in scripts.items():
            durations[name].append(time_script(source))
    print(f"{'seconds':10}{'p50':>7}{'min':>7}{'max':>7}")
    for name, seconds in durations.items():
        print(f"{name:10}{statistics.median(seconds):7.2f}{min(seconds):7.2f}{max(seconds):7.2f}")
    overhead_seconds = statistics.median(durations["raybus"]) - statistics.median(durations["bare Ray"])
    print(f"{'extra':10}{overhead_seconds:+7.2f}")
    return 0 if overhead_seconds <= MAX_OVERHEAD_SECONDS else 1


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    sys.exit(main(parser.parse_args().rounds))
