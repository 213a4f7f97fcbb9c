"""The rows of a run, summed up as text and drawn as a chart."""

from __future__ import annotations

import statistics
from collections import Counter
from collections.abc import Sequence

from benchmarks.charts import COLOURS, Bar, bar_chart
from benchmarks.models.jobs import Row
from benchmarks.models.settings import BACKENDS
from benchmarks.tables import aligned

_COLOURS = dict(zip(BACKENDS, COLOURS, strict=True))


def describe(row: Row) -> str:
    """A row's outcome, for the progress line."""
    parts = [row.status]
    if row.speedup is not None:
        parts.append(f"{row.speedup:.2f}x, compiled in {row.compile_seconds:.1f} s")
    if row.tolerance_needed is not None:
        parts.append(f"error {row.error:.1e}, eager's {row.eager_error:.1e}")
        parts.append(f"needs tolerance {row.tolerance_needed:.1e}")
    parts += [row.detail] if row.status != "pass" else []
    return "; ".join(filter(None, [*parts, row.reproducer]))


def summarize(rows: Sequence[Row]) -> str:
    """A line for each mode, backend and suite. Means are geometric, over the models that pass."""
    is_timed = any(row.speedup for row in rows)
    timings = ("speed-up", "compile s", "peak MB") if is_timed else ()
    table = [("mode", "backend", "suite", "passed", *timings, "others")]
    suites = list(dict.fromkeys(row.suite for row in rows))
    for mode, backend in dict.fromkeys((row.mode, row.backend) for row in rows):
        for suite in suites + ["all"] * (len(suites) > 1):
            group = [x for x in rows if (x.mode, x.backend) == (mode, backend)]
            group = [x for x in group if suite in (x.suite, "all")]
            statuses = Counter(x.status for x in group)
            passed = f"{statuses.pop('pass', 0)}/{len(group) - statuses['skipped']}"
            fields = ("speedup", "compile_seconds", "peak_megabytes")[: len(timings)]
            means = [_geometric_mean([getattr(x, field) for x in group]) for field in fields]
            others = ", ".join(f"{count} {status}" for status, count in statuses.items())
            table.append((mode, backend, suite, passed, *means, others))
    return aligned(table)


def _geometric_mean(values: Sequence[float | None]) -> str:
    known = [value for value in values if value]
    return f"{statistics.geometric_mean(known):.2f}" if known else "-"


def chart(rows: Sequence[Row]) -> str:
    """An SVG image with a bar for each row: its speed-up, or the part of its tolerance it needs."""
    is_timed = any(row.speedup for row in rows)
    values = [row.speedup if is_timed else _tolerance_used(row) for row in rows]
    title = "Speed-up over eager" if is_timed else "Tolerance needed, over that allowed"
    bars = [
        Bar(
            f"{row.suite}/{row.model}, {row.mode}, {row.backend}",
            value or 0,
            row.status if value is None or row.status != "pass" else f"{value:.2f}",
            _COLOURS[row.backend],
        )
        for row, value in zip(rows, values, strict=True)
    ]
    return bar_chart(title, bars, max([1.0, *filter(None, values)]) if is_timed else 2.0)


def _tolerance_used(row: Row) -> float | None:
    if row.tolerance_needed is None or not row.tolerance:
        return None
    return row.tolerance_needed / row.tolerance
