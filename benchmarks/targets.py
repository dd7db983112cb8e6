"""Measures raybus's performance targets, each beside its baseline in alternating rounds, with default settings.

python benchmarks/targets.py                            # every target
python benchmarks/targets.py pipeline --baseline main   # one target, against a git ref or another checkout

The exit code is 1 if a target is missed or an answer is wrong.
"""

import argparse
import contextlib
import statistics
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import uvloop

import report
import state_growth
from paired_rounds import Contender, measure_pairs
from scratch import create_scratch_directory
from trial import TrialError
from workloads import WORKLOADS

_RELEASE_COMMIT = "bbb9e52"
"""Release 0.1.0."""
_RAYBUS, _AUTOGEN = "raybus_adapters.start_default", "autogen.start_in_process"
_BLOBS = "raybus_blobs.start_blob_pipeline"


class Target(NamedTuple):
    title: str
    bound: float | None
    """The lowest acceptable ratio, or the highest if `is_cost`. None marks a comparison without a target."""
    subject: Contender | None = None
    baseline: Contender | None = None
    is_cost: bool = False
    """Whether the ratio is of the cost of a run, and not of turns per second."""
    round_scale: float = 1
    """Multiplies the duration of a round."""


def _compare_with_autogen(title: str, workload_name: str, bound: float | None) -> Target:
    subject, baseline = Contender(_RAYBUS, workload_name), Contender(_AUTOGEN, workload_name)
    return Target(f"{title} / in-process AutoGen", bound, subject, baseline)


def _compare_checkpointers(title: str, workload_name: str) -> Target:
    adapters = ("raybus_langgraph.start_graph", "langgraph.start_with_checkpoints")
    if workload_name == "chat":
        adapters = ("raybus_langgraph.start_chat", "langgraph_chat.start_chat")
    subject, baseline = (Contender(adapter, workload_name) for adapter in adapters)
    return Target(f"LangGraph's {title}, `run_graph` / SQLite checkpointer", 1, subject, baseline, round_scale=2)


TARGETS = {
    "conversation": _compare_with_autogen("conversations", "conversation", 1),
    "journal": Target("journal growth at 5 MB of state / text added", 3, is_cost=True),
    "20kb": _compare_with_autogen("texts of 20 KB", "20kb", 2),
    "blob": Target(
        "a 10 MB `Blob` through four agents / through one",
        2,
        Contender(_BLOBS, "blob"),
        Contender(_BLOBS, "blob-once"),
        is_cost=True,
        round_scale=0.3,  # Limits the disk space that the blobs take.
    ),
    "tracing": Target(
        "pipeline, every run traced / untraced",
        0.4,
        Contender("raybus_adapters.start_with_tracing", "pipeline"),
        Contender(_RAYBUS, "pipeline"),
    ),
    "pipeline": Target(
        "pipeline / commit {baseline}", 1.25, Contender(_RAYBUS, "pipeline"), Contender(_RAYBUS, "pipeline")
    ),
    "autogen": _compare_with_autogen("pipeline", "pipeline", None),
    "langgraph-state": _compare_checkpointers("pipeline with state", "state"),
    "langgraph-conversation": _compare_checkpointers("conversations", "conversation"),
    "langgraph-chat": _compare_checkpointers("streaming chats", "chat"),
}
_HEADER = ["measured / baseline", "measured", "baseline", "ratio", "quartiles", "target"]


@contextlib.contextmanager
def _check_out(baseline: str) -> Iterator[Path]:
    """Yield `baseline` if it is a checkout of raybus, and otherwise a temporary export of that git ref."""
    if Path(baseline, "raybus", "__init__.py").exists():
        yield Path(baseline).resolve()
        return
    archive = subprocess.run(["git", "archive", baseline], cwd=Path(__file__).parents[1], capture_output=True)
    if archive.returncode:
        raise TrialError(f"--baseline {baseline!r} is neither a checkout of raybus nor a git ref")
    with create_scratch_directory() as directory:
        subprocess.run(["tar", "-x", "-C", directory], input=archive.stdout, check=True)
        yield directory


def _measure_target(name: str, options: argparse.Namespace) -> tuple[list[tuple[float, float]], str]:
    """Return the subject's and the baseline's value in each pair of rounds, and their unit."""
    if name == "journal":
        return [(uvloop.run(state_growth.measure_bytes_per_turn()), state_growth.ADDED_BYTES)], "B/turn"
    target = TARGETS[name]
    with contextlib.ExitStack() as stack:
        baseline = target.baseline
        if name == "pipeline":
            baseline = baseline._replace(source_directory=stack.enter_context(_check_out(options.baseline)))
        pairs = measure_pairs(target.subject, baseline, options.rounds, options.seconds * target.round_scale)
    if not target.is_cost:
        return pairs, "turns/s"
    subject_turns, baseline_turns = (WORKLOADS[each.workload_name].turns for each in (target.subject, baseline))
    return [(1e3 * subject_turns / first, 1e3 * baseline_turns / second) for first, second in pairs], "ms"


def _summarize_pairs(target: Target, pairs: list[tuple[float, float]], unit: str) -> tuple[list[str], bool]:
    """Return the cells that follow the title in the target's row, and whether the median ratio meets the target."""
    ratios = [subject / baseline for subject, baseline in pairs]
    ratio, quartiles, outcome, is_met = statistics.median(ratios), "", "", True
    if len(ratios) > 1:
        lower, _, upper = statistics.quantiles(ratios, method="inclusive")
        quartiles = f"{lower:.2f} to {upper:.2f}"
    if target.bound is not None:
        is_met = ratio <= target.bound if target.is_cost else ratio >= target.bound
        outcome = f"{'≤' if target.is_cost else '≥'} {target.bound:g}, {'met' if is_met else '**missed**'}"
    medians = [f"{statistics.median(values):,.0f} {unit}" for values in zip(*pairs, strict=True)]
    return [*medians, f"{ratio:.2f}", quartiles, outcome], is_met


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("targets", nargs="*", help=f"any of: {', '.join(TARGETS)}")
    parser.add_argument("--baseline", default=_RELEASE_COMMIT, help="for `pipeline`: a git ref or a checkout's path")
    parser.add_argument("--seconds", type=float, default=1, help="for each round")
    parser.add_argument("--rounds", type=int, default=10, help="of each system")
    parser.add_argument("--write-docs", action="store_true", help="replace the table in docs/benchmarks.md")
    options = parser.parse_args()
    if unknown_targets := set(options.targets) - TARGETS.keys():
        parser.error(f"unknown target {unknown_targets.pop()!r}; expected one of: {', '.join(TARGETS)}")
    if options.write_docs and options.targets:
        parser.error("--write-docs writes the whole table, and takes no targets")

    names, rows, met_count = options.targets or list(TARGETS), [], 0
    print(report.format_table(_HEADER, []), flush=True)
    for name in names:
        try:
            cells, is_met = _summarize_pairs(TARGETS[name], *_measure_target(name, options))
        except TrialError as error:
            print(f"{name}: {error}", file=sys.stderr, flush=True)
            continue
        rows.append([TARGETS[name].title.format(baseline=options.baseline), *cells])
        met_count += is_met
        print(report.format_row(rows[-1]), flush=True)
    if options.write_docs and len(rows) == len(names):
        report.write_sections({"targets": report.format_table(_HEADER, rows)})
    sys.exit(met_count < len(names))


if __name__ == "__main__":
    main()
