"""Rows of results, as a CSV file and as aligned text."""

import csv
import dataclasses
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any


def write_csv(path: Path, kind: type, rows: Iterable[Any]) -> None:
    """Write instances of the dataclass `kind`, with a column for each field."""
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(field.name for field in dataclasses.fields(kind))
        writer.writerows(map(_cell, dataclasses.astuple(row)) for row in rows)


def _cell(value: Any) -> Any:
    if isinstance(value, float):
        return f"{value:.5g}"
    # A spreadsheet would take such a name or message for a formula.
    is_formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if is_formula else value


def aligned(rows: Sequence[Sequence[Any]]) -> str:
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def headline(error: BaseException) -> str:
    """An exception, short enough for a cell."""
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"[:300]
