"""Turns the JSON of `compare` into the table and the chart of docs/performance.md."""

import argparse
import json
import statistics
from pathlib import Path
from typing import Any

from benchmarks.charts import COLOURS, Bar, bar_chart
from benchmarks.scoreboard.compare import accurate

HEADINGS = (
    "Workload", "Eager's step", "torch.compile, x eager", "Ours, x eager", "Ours, x torch.compile",
    "First step: torch.compile", "First step: ours", "Peak memory: eager", "Peak memory: ours",
)  # fmt: skip
# They gain far more than models do, and so get a mean of their own.
SMALL_FUNCTIONS = {"norm_gate_train", "lstm_loop_train", "tiny_call"}


def figures(run: dict[str, Any]) -> list[float]:
    inductor, ours = run["inductor"], run["ours"]
    speeds = [inductor["speedup"], ours["speedup"], inductor["step"] / ours["step"]]
    return [*speeds, inductor["first"], ours["first"]]


def cells(values: list[float]) -> list[str]:
    return [f"{x:.2f}" for x in values[:3]] + [f"{x:.1f} s" for x in values[3:]]


def table(runs: dict[str, Any]) -> str:
    rows = [list(HEADINGS), ["---"] * len(HEADINGS)]
    for group, is_small in (("real models", False), ("small functions", True)):
        members = {name: run for name, run in runs.items() if (name in SMALL_FUNCTIONS) is is_small}
        for name, run in members.items():
            label = name if accurate(run["ours"], run["eager"]) else f"{name} (inaccurate)"
            step = f"{float(format(run['eager']['step'] * 1e3, '.3g')):g} ms"
            peaks = [f"{run[system]['peak']:.0f} MB" for system in ("eager", "ours")]
            rows.append([label, step, *cells(figures(run)), *peaks])
        if columns := list(zip(*map(figures, members.values()), strict=True)):
            means = cells([statistics.geometric_mean(column) for column in columns])
            rows.append([f"Geometric mean of the {group}", "", *means, "", ""])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def chart(runs: dict[str, Any]) -> str:
    systems = {"inductor": ("torch.compile", COLOURS[2]), "ours": ("thunder_like", COLOURS[1])}
    bars = [
        Bar(f"{name}, {label}", run[system]["speedup"], f"{run[system]['speedup']:.2f}", colour)
        for name, run in runs.items()
        for system, (label, colour) in systems.items()
    ]
    return bar_chart("Speed-up over eager", bars, min(8.0, max(bar.value for bar in bars)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("json", type=Path)
    parser.add_argument("--chart", type=Path, help="where to write the SVG")
    options = parser.parse_args()
    runs = json.loads(options.json.read_text())
    print(table(runs))
    if options.chart:
        options.chart.write_text(chart(runs))


if __name__ == "__main__":
    main()
