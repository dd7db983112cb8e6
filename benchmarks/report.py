"""Formats the suite's measurements as Markdown tables and an SVG chart."""

import os
import platform
import re
import statistics
from html import escape
from importlib.metadata import version
from pathlib import Path

from harness import Measurement
from workloads import WORKLOADS

DOCS_DIRECTORY = Path(__file__).parents[1] / "docs"
_PACKAGES = (
    "ray",
    "autogen-core",
    "agent-framework-core",
    "langgraph",
    "pydantic-ai-slim",
    "dbos",
    "restate-sdk",
    "temporalio",
    "faststream",
    "nats-py",
)


def format_row(cells: list[str]) -> str:
    return f"| {' | '.join(cells)} |"


def format_table(header: list[str], rows: list[list[str]], text_column_count: int = 1) -> str:
    separator = ["---"] * text_column_count + ["--:"] * (len(header) - text_column_count)
    return "\n".join(map(format_row, [header, separator, *rows]))


def _format_rate(measurement: Measurement) -> str:
    return f"{measurement.rate:,.0f} ±{(measurement.max_rate - measurement.min_rate) / 2 / measurement.rate:.0%}"


def _format_ratio(raybus_measurement: Measurement, peer_measurement: Measurement) -> str:
    ratio = raybus_measurement.rate / peer_measurement.rate
    return f"{ratio:,.0f}x" if ratio >= 20 else f"{ratio:.1f}x" if ratio >= 1 else f"**{ratio:.2f}x**"


def _format_costs(measurement: Measurement) -> list[str]:
    latencies = [f"{p50:.2f} / {p99:.2f}" for p50, p99 in (measurement.idle_latency_ms, measurement.loaded_latency_ms)]
    return [
        *latencies,
        f"{measurement.cpu_microseconds:,.0f}",
        f"{measurement.journal_bytes:,.0f}",
        f"{measurement.memory_mb:,.0f}",
        f"{measurement.startup_seconds:.1f}",
    ]


_COST_COLUMNS = ["hop when idle, ms", "hop at half load, ms", "CPU, µs", "disk, B", "memory, MB", "start, s"]


def format_peer_table(results: dict, raybus_system) -> str:
    rows = [
        [
            system.title,
            system.durability,
            _format_rate(measurement),
            "" if system is raybus_system else _format_ratio(results[raybus_system], measurement),
            *_format_costs(measurement),
        ]
        for system, measurement in sorted(results.items(), key=lambda item: -item[1].rate)
    ]
    return format_table(["system", "survives a crash", "turns/s", "raybus is", *_COST_COLUMNS], rows, 2)


def format_interface_table(results: dict[str, Measurement]) -> str:
    baseline = next(iter(results.values()))
    rows = [
        [title, _format_rate(measurement), f"{measurement.rate / baseline.rate:.0%}", *_format_costs(measurement)]
        for title, measurement in results.items()
    ]
    return format_table(["interface", "turns/s", "share", *_COST_COLUMNS], rows)


def format_workload_table(results: dict[str, dict], raybus_system) -> str:
    rows = []
    for name, measurements in results.items():
        raybus_measurement = measurements[raybus_system]
        row = [
            WORKLOADS[name].title,
            _format_rate(raybus_measurement),
            f"{raybus_measurement.cpu_microseconds:,.0f}",
            f"{raybus_measurement.journal_bytes:,.0f}",
        ]
        for is_durable in (False, True):
            peers = [
                system
                for system in measurements
                if system is not raybus_system and system.is_framework and system.is_durable == is_durable
            ]
            fastest = max(peers, key=lambda system: measurements[system].rate, default=None)
            row += (
                [
                    f"{fastest.title}: {_format_rate(measurements[fastest])}",
                    _format_ratio(raybus_measurement, measurements[fastest]),
                ]
                if fastest
                else ["", ""]
            )
        rows.append(row)
    header = ["workload", "raybus, turns/s", "CPU, µs", "disk, B"]
    return format_table([*header, "fastest non-durable", "raybus is", "fastest durable", "raybus is"], rows)


def format_recovery_table(outages: dict[str, list[float]]) -> str:
    rows = [
        [kind, f"{statistics.median(durations):.2f}", f"{max(durations):.2f}"] for kind, durations in outages.items()
    ]
    return format_table(["killed", "no results for, s", "at worst, s"], rows)


def format_chat_table(measurements: list[dict]) -> str:
    rows = [
        [
            f"{row['chat_count']:,}, " + (f"over {row['ramp_seconds']:g} s" if row["ramp_seconds"] else "all at once"),
            *(f"{p50:,.0f} / {p99:,.0f}" for p50, p99 in (row["first_chunk_ms"], row["chunk_delay_ms"])),
            f"{row['gateway_cpu_microseconds']:,.0f}",
        ]
        for row in measurements
    ]
    return format_table(["chats started", "first chunk, ms", "delay of a chunk, ms", "gateway CPU, µs"], rows)


def describe_machine(rounds: int, seconds: float, passes: int) -> str:
    cpuinfo_path = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo_path.read_text()) if cpuinfo_path.exists() else None
    packages = ", ".join(f"{name} {version(name)}" for name in _PACKAGES)
    return (
        f"Measured on {os.cpu_count()} cores ({model[1] if model else platform.machine()}), {platform.system()}, "
        f"Python {platform.python_version()}, with {packages}. A rate is the median of {rounds} rounds of "
        f"{seconds:g} s or more, ± half of their range. The pipeline takes the median of {passes} such passes "
        "over the frameworks."
    )


def write_chart(results: dict, raybus_system) -> None:
    """Write the frameworks' rates on the pipeline as a bar chart in SVG."""
    bars = sorted(
        ((measurement.rate, system) for system, measurement in results.items() if system.is_framework),
        key=lambda bar: -bar[0],
    )
    left, width, row_height, top = 200, 370, 30, 44
    height = top + row_height * len(bars) + 8
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 760 {height}" font-family="sans-serif" font-size="14">',
        f'<rect width="760" height="{height}" rx="8" fill="#fff"/>',
        '<text x="16" y="26" font-weight="bold" fill="#1f2430">Turns per second, pipeline of four agents</text>',
    ]
    for index, (rate, system) in enumerate(bars):
        y, length = top + row_height * index, max(2, width * rate / bars[0][0])
        note = "survives a crash" if system.is_durable else ""
        parts += [
            f'<text x="{left - 10}" y="{y + 15}" text-anchor="end" fill="#1f2430">{escape(system.title)}</text>',
            f'<rect x="{left}" y="{y}" width="{length:.1f}" height="20" rx="2" '
            f'fill="{"#3b5bdb" if system is raybus_system else "#adb5bd"}"/>',
            f'<text x="{left + length + 8:.1f}" y="{y + 15}" fill="#1f2430">{rate:,.0f} '
            f'<tspan fill="#5c6370">{note}</tspan></text>',
        ]
    (DOCS_DIRECTORY / "benchmarks.svg").write_text("\n".join([*parts, "</svg>\n"]))


def write_sections(sections: dict[str, str]) -> None:
    """Replace the text between each section's markers in docs/benchmarks.md."""
    page = DOCS_DIRECTORY / "benchmarks.md"
    text = page.read_text()
    for name, body in sections.items():
        opening, closing = f"<!-- {name} -->", f"<!-- /{name} -->"
        text = f"{text[: text.index(opening)]}{opening}\n{body}\n{text[text.index(closing) :]}"
    page.write_text(text)
