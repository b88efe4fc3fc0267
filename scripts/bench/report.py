"""The results of a run: one table, the raw samples, and a chart of them."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from statistics import median

from matplotlib.figure import Figure

from bench.measure import Row

Results = Mapping[str, Sequence[Row]]

PLAIN, MET, MISSED = "#9aa5b1", "#3f9d6b", "#d1495b"


def _number(value: float) -> str:
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f}"


def _cells(row: Row) -> list[str]:
    return [
        row.label,
        str(len(row.samples)),
        f"{_number(median(row.samples))} {row.unit:<3}",
        f"{_number(min(row.samples))} to {_number(max(row.samples))}",
        row.note,
        "; ".join(f"{target.text}: {'met' if target.met else 'MISSED'}" for target in row.targets),
    ]


def format_table(results: Results) -> str:
    lines = [["", "Runs", "Median", "Range", "Ratios", "Targets"]]
    lines += [_cells(row) for rows in results.values() for row in rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    layout = "  ".join(f"{{:{side}{width}}}" for side, width in zip("<>>><<", widths, strict=True))
    return "\n".join(layout.format(*line).rstrip() for line in lines)


def write_samples(results: Results, machine: str, path: Path) -> None:
    benchmarks = {name: [asdict(row) for row in rows] for name, rows in results.items()}
    path.write_text(json.dumps({"machine": machine, "benchmarks": benchmarks}, indent=1) + "\n")


def _colour(row: Row) -> str:
    return PLAIN if not row.targets else MET if all(target.met for target in row.targets) else MISSED


def write_chart(results: Results, machine: str, path: Path) -> None:
    """A panel for each benchmark and unit, with a bar for each median and a dot for each sample."""
    panels: dict[tuple[str, str], list[Row]] = {}
    for name, rows in results.items():
        for row in rows:
            panels.setdefault((name, row.unit), []).append(row)
    heights = [len(rows) + 0.5 for rows in panels.values()]
    figure = Figure(figsize=(11, 0.26 * sum(heights) + 0.6 * len(panels) + 0.4), layout="constrained")
    figure.suptitle(f"{machine}. Green met its targets; red missed one.", fontsize=10)
    grid = figure.subplots(len(panels), squeeze=False, height_ratios=heights)
    for [axes], ((name, unit), rows) in zip(grid, panels.items(), strict=True):
        medians = [median(row.samples) for row in rows]
        axes.barh(range(len(rows)), medians, color=[_colour(row) for row in rows])
        for place, row in enumerate(rows):
            axes.plot(row.samples, [place] * len(row.samples), ".", color="black", markersize=3)
        labels = [f"{row.label.strip()}: {_number(median(row.samples))}" for row in rows]
        axes.set_yticks(range(len(rows)), labels, fontsize=8)
        axes.invert_yaxis()
        axes.set_title(f"{name} ({unit})" if unit else name, loc="left", fontsize=9)
    figure.savefig(path)
