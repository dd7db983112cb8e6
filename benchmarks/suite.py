"""Runs every system on every workload that it implements, and writes the tables and the chart in docs/.

python benchmarks/suite.py                       # every workload, as in `make bench`
python benchmarks/suite.py --resume              # continue an interrupted run, or retry its failed trials
python benchmarks/suite.py pipeline state        # selected workloads; nothing is saved, and docs/ is not updated
"""

import argparse
import dataclasses
import json
import sys
import time
from collections.abc import Callable
from pathlib import Path

import uvloop

import recovery
import report
import trial
from catalog import INTERFACES, PEERS, RAYBUS, SUITE_WORKLOADS, SystemSpec
from harness import Measurement

RESULTS_PATH = Path(__file__).with_name("results.json")


class Suite:
    """Runs each trial that has no result in `results`, and saves that dict to `results_path` after each one."""

    def __init__(self, results: dict, results_path: Path | None) -> None:
        self._results, self._results_path = results, results_path
        self.settings = results["settings"]
        self.failed_trials: list[str] = []
        self._started_at = time.perf_counter()

    def _run_trial(self, key: str, measure: Callable[[], object]):
        """Return the saved result for `key`, or else that of `measure`, or None if that fails."""
        if key not in self._results:
            print(f"{time.perf_counter() - self._started_at:4.0f} s  {key}", file=sys.stderr, flush=True)
            try:
                self._results[key] = measure()
            except trial.TrialError as error:
                print(error, file=sys.stderr, flush=True)
                self.failed_trials.append(key)
            if self._results_path:
                temporary_path = self._results_path.with_suffix(".tmp")
                temporary_path.write_text(json.dumps(self._results, indent=1))
                temporary_path.replace(self._results_path)
        return self._results.get(key)

    def _measure_adapter(
        self, adapter: str, workload: str, pass_index: int = 0, in_flight: int | None = None
    ) -> Measurement | None:
        spec = trial.TrialSpec(
            adapter,
            workload,
            self.settings["seconds"],
            self.settings["rounds"],
            include_latency=workload == "pipeline" and pass_index == 0,
            in_flight=in_flight,
        )
        fields = self._run_trial(
            f"{workload}, pass {pass_index + 1}: {adapter}",
            lambda: dataclasses.asdict(trial.measure_in_subprocess(spec)),
        )
        return fields and Measurement(**fields)

    def compare_systems(self, systems: list[SystemSpec], workload: str) -> dict[SystemSpec, Measurement]:
        """Interleave the systems, so that a temporary slowdown of the machine affects all of them.

        The first pass finds each system's fastest concurrency, and the later ones, of the frameworks only, reuse it.
        """
        passes: dict[SystemSpec, list[Measurement]] = {system: [] for system in systems if workload in system.adapters}
        for pass_index in range(self.settings["passes"] if workload == "pipeline" else 1):
            for system, measurements in passes.items():
                in_flight = measurements[0].in_flight if measurements else None
                is_due = len(measurements) == pass_index and (pass_index == 0 or system.is_framework)
                if is_due and (
                    measurement := self._measure_adapter(system.adapters[workload], workload, pass_index, in_flight)
                ):
                    measurements.append(measurement)
        return {
            system: Measurement.from_passes(measurements) for system, measurements in passes.items() if measurements
        }

    def compare_interfaces(self, baseline: Measurement) -> dict[str, Measurement | None]:
        """Measure each interface at the concurrency of `baseline`, which is that of `system.run`."""
        return {"`system.run`": baseline} | {
            title: self._measure_adapter(adapter, "pipeline", in_flight=baseline.in_flight)
            for title, adapter in INTERFACES.items()
        }

    def measure_outages(self, node_kind: str) -> list[float]:
        return self._run_trial(
            f"recovery: {node_kind}", lambda: uvloop.run(recovery.measure_outages(node_kind, self.settings["rounds"]))
        )

    def measure_chats(self) -> list[dict]:
        script = str(Path(__file__).with_name("chats.py"))
        return self._run_trial("chats", lambda: trial.run_script([script, "--json"], "chats.py"))


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", help=f"any of: {', '.join(SUITE_WORKLOADS)}")
    parser.add_argument("--seconds", type=float, default=1, help="for each round")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--passes", type=int, default=3, help="over the frameworks, for the pipeline")
    parser.add_argument("--resume", action="store_true", help=f"keep the results and settings in {RESULTS_PATH.name}")
    options = parser.parse_args()
    if unknown_workloads := set(options.workloads) - set(SUITE_WORKLOADS):
        parser.error(f"unknown workload {unknown_workloads.pop()!r}; expected one of: {', '.join(SUITE_WORKLOADS)}")
    if options.resume and options.workloads:
        parser.error("--resume continues the whole suite, and takes no workloads")
    if options.resume and not RESULTS_PATH.exists():
        parser.error(f"--resume found no {RESULTS_PATH}; run without it")
    return options


def main() -> None:
    options = _parse_arguments()
    settings = {"seconds": options.seconds, "rounds": options.rounds, "passes": options.passes}
    saved_results = json.loads(RESULTS_PATH.read_text()) if options.resume else {"settings": settings}
    suite = Suite(saved_results, None if options.workloads else RESULTS_PATH)
    systems = [system for system in (RAYBUS, *PEERS) if system.is_installed]
    skip_notes = [
        f"{system.title} is skipped: `{system.server}` is not on the `PATH`."
        for system in PEERS
        if not system.is_installed
    ]
    print(*skip_notes, sep="\n", file=sys.stderr)

    results = {name: suite.compare_systems(systems, name) for name in options.workloads or SUITE_WORKLOADS}
    if has_pipeline := RAYBUS in results.get("pipeline", ()):
        interfaces = suite.compare_interfaces(results["pipeline"][RAYBUS])
        outages = {kind: suite.measure_outages(kind) for kind in ("agent", "broker")}
    chats = None if options.workloads else suite.measure_chats()
    if suite.failed_trials:
        sys.exit("\n".join(["These trials failed, so no table was written:", *suite.failed_trials]))

    sections = {"workloads": report.format_workload_table(results, RAYBUS)}
    if has_pipeline:
        sections["peers"] = report.format_peer_table(results["pipeline"], RAYBUS)
        sections["interfaces"] = report.format_interface_table(interfaces)
        sections["recovery"] = report.format_recovery_table(outages)
    if chats:
        sections["chats"] = report.format_chat_table(chats)
    sections["machine"] = " ".join([report.describe_machine(**suite.settings), *skip_notes])
    print("\n\n".join(sections.values()))
    if not options.workloads:
        report.write_sections(sections)
        report.write_chart(results["pipeline"], RAYBUS)


if __name__ == "__main__":
    main()
